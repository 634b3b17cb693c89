"""Writes the manual's resource reference from the CRDs' schemas."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from lakestream_operator.resources.base import DURATION, GROUP, VERSION, Resource

Schema = dict[str, Any]

# These are described elsewhere on the page.
_OF_EVERY_STATUS = ("observedGeneration", "conditions")
_DEFAULT_POLICY = "defaultMaterialization"

_PREFACE = f"""\
# Resource reference

<!-- Generated from the models by `make crds`. -->

Every kind has `apiVersion: {GROUP}/{VERSION}` and is namespaced. `kubectl get lakestream` lists
them all, and `kubectl explain` shows these descriptions. Durations read as `200ms`, `30s`, `1h30m`
or `7d`. Sizes are Kubernetes quantities or plain byte counts.

The API server enforces each kind's rules, and `lakestream validate` checks them offline, except
those that compare with an earlier version. [`examples/`](../../examples) has whole manifests.

Every status has `observedGeneration`, which is -1 until the operator has seen the resource, and
[`conditions`](../guides/gitops.md#health) with their \
[reasons](../guides/operations.md#when-a-resource-is-not-ready).

A MaterializationPolicy without `streamRef` is its namespace's *baseline*, and applies to every
topic there. One with `streamRef` overrides the baseline for that Stream.
"""


def reference(schemas: Mapping[type[Resource], Schema]) -> str:
    return "\n".join([_PREFACE, *(line for each in schemas.items() for line in _kind(*each))])


def _kind(model: type[Resource], schema: Schema) -> Iterator[str]:
    yield f"## {model.kind}\n\n{schema['description']} Short name: `{model.short_name}`.\n"
    seen: dict[str, str] = {}
    for part in ("spec", "status"):
        if rows := list(_rows(schema["properties"][part], "", seen)):
            yield from (f"| `{part}` field | Type | Meaning |\n|---|---|---|", *rows, "")
    yield "Rules:\n"
    yield from (f"- {message}." for message in dict.fromkeys(_rules(schema, "")))
    yield ""


def _rows(schema: Schema, prefix: str, seen: dict[str, str]) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        if not prefix and name in _OF_EVERY_STATUS:
            continue
        inner, suffix = _element(field)
        required = ", required" if name in schema.get("required", ()) else ""
        meaning = field.get("description", "")
        fields = inner.get("properties", {})
        first = seen.setdefault(json.dumps(fields), prefix + name)
        repeated = len(fields) > 2 and first != prefix + name
        if repeated:
            meaning += f" Has the fields of `{first}`."
        yield f"| `{prefix}{name}` | {_type(field)}{required} | {meaning} |"
        if not repeated and name != _DEFAULT_POLICY:
            yield from _rows(inner, f"{prefix}{name}{suffix}.", seen)


def _rules(schema: Schema, path: str) -> Iterator[str]:
    for rule in schema.get("x-kubernetes-validations", ()):
        yield (f"`{path}`: " if path else "") + rule["message"]
    for name, field in schema.get("properties", {}).items():
        inner, suffix = _element(field)
        if name != _DEFAULT_POLICY:
            yield from _rules(inner, f"{path}.{name}{suffix}".removeprefix("."))


def _element(field: Schema) -> tuple[Schema, str]:
    if "items" in field:
        return field["items"], "[]"
    if "additionalProperties" in field:
        return field["additionalProperties"], ".<key>"
    return field, ""


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "items" in field:
        return f"list of {_type(field['items'])}"
    if "additionalProperties" in field:
        return "map"
    if DURATION in field.get("pattern", ""):
        return "duration"
    return str(field.get("type", "size"))
