"""Generates crds/ and docs/resources.md from the models: `make crds`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from lakestream_operator.resources.base import GROUP, VERSION, Column, Model, Resource, Rule
from lakestream_operator.resources.cluster import DEFAULT_BROKERS, LakestreamCluster
from lakestream_operator.resources.parsing import KINDS

Schema = dict[str, Any]

_READY = '.status.conditions[?(@.type=="Ready")]'
_LAST_COLUMNS = (
    Column("Ready", f"{_READY}.status"),
    Column("Reason", f"{_READY}.reason"),
    Column("Message", f"{_READY}.message", wide=True),
    Column("Age", ".metadata.creationTimestamp", "date"),
)


def generated_files() -> dict[str, str]:
    """The text of each generated file, by its path in the repository."""
    files = {"docs/resources.md": "\n".join(_reference())}
    for model in KINDS.values():
        text = yaml.safe_dump(definition(model), sort_keys=False, width=100)
        files[f"crds/{model.plural}.yaml"] = f"# Generated from the models by `make crds`.\n{text}"
    return files


def definition(model: type[Resource]) -> Schema:
    """The CustomResourceDefinition of one kind."""
    subresources: Schema = {"status": {}}
    if model is LakestreamCluster:
        subresources["scale"] = {
            "specReplicasPath": ".spec.broker.replicas",
            "statusReplicasPath": ".status.replicas",
            "labelSelectorPath": ".status.selector",
        }
    columns = [
        {"name": column.name, "type": column.type, "jsonPath": column.path}
        | ({"priority": 1} if column.wide else {})
        for column in (*model.columns, *_LAST_COLUMNS)
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{model.plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "names": {
                "kind": model.kind,
                "listKind": f"{model.kind}List",
                "plural": model.plural,
                "singular": model.kind.lower(),
                "shortNames": [model.short_name],
                "categories": ["lakestream"],
            },
            "scope": "Namespaced",
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": subresources,
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": _object_schema(model)},
                }
            ],
        },
    }


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        generated = super().model_schema(schema)
        if rules := schema["cls"].rules:
            generated["x-kubernetes-validations"] = [_validation(rule) for rule in rules]
        return generated

    def nullable_schema(self, schema: core_schema.NullableSchema) -> Schema:
        return self.generate_inner(schema["schema"])  # the API server drops nulls

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> Schema:
        return self.generate_inner(schema["schema"])  # a default in a CRD is stored for ever


def _validation(rule: Rule) -> Schema:
    placed = rule.field and not rule.field.startswith("metadata.")
    return {"rule": rule.cel, "message": rule.message} | (
        {"fieldPath": f".{rule.field}"} if placed else {}
    )


def _structural(model: type[Model]) -> Schema:
    """A model's JSON schema as Kubernetes takes it: no references, titles or closed objects."""
    whole = model.model_json_schema(schema_generator=_WithRules)

    def inline(node: Schema) -> Schema:
        if "$ref" in node:
            node = whole["$defs"][node["$ref"].rpartition("/")[2]] | node
        result: Schema = {}
        if "description" in node:
            result["description"] = " ".join(node["description"].split())
        for key, value in node.items():
            if key == "properties":
                result[key] = {name: inline(field) for name, field in value.items()}
            elif key in ("items", "additionalProperties") and value:
                result[key] = inline(value)
            elif key not in ("$ref", "$defs", "title", "description", "additionalProperties"):
                result[key] = value
        if result.get("maximum", 0) > 2**53:  # bounds are doubles there; int64 is the limit anyway
            del result["maximum"]
        return result

    return inline(whole)


def _object_schema(model: type[Resource]) -> Schema:
    schema = _structural(model)
    spec = {"description": "What is wanted.", **schema["properties"]["spec"]}
    # Until the operator has seen a resource, kstatus must not take it for current.
    status = {"description": "What the operator found.", **_structural(model.status_model)}
    status["default"] = {"observedGeneration": -1}
    status["properties"]["conditions"] |= {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }
    schema["properties"] = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        "spec": spec,
        "status": status,
    }
    schema["required"].remove("metadata")
    if model is LakestreamCluster:
        # /scale, and so an HPA, fails on an object that stores no count.
        del schema["required"]
        spec["default"] = {"broker": {"replicas": DEFAULT_BROKERS}}
        spec["properties"]["broker"]["default"] = {"replicas": DEFAULT_BROKERS}
        spec["properties"]["broker"]["properties"]["replicas"]["default"] = DEFAULT_BROKERS
    return schema


_PREFACE = f"""\
# Resource reference

<!-- Generated from the models by `make crds`. -->

Every kind has `apiVersion: {GROUP}/{VERSION}` and is namespaced. `kubectl get lakestream` lists
them all, and `kubectl explain` shows these descriptions. Durations read as `200ms`, `30s`, `1h30m`
or `7d`. Sizes are Kubernetes quantities or plain byte counts.

The API server enforces each kind's rules, and `lakestream validate` checks them offline, except
those that compare with an earlier version.
"""


def _reference() -> Iterator[str]:
    yield _PREFACE
    for model in KINDS.values():
        schema = _object_schema(model)
        yield f"## {model.kind}\n\n{schema['description']} Short name: `{model.short_name}`.\n"
        seen: dict[str, str] = {}
        for part in ("spec", "status"):
            yield f"| `{part}` field | Type | Meaning |\n|---|---|---|"
            yield from _rows(schema["properties"][part], "", seen)
            yield ""
        yield "Rules:\n"
        yield from (f"- {message}." for message in dict.fromkeys(_rules(schema, "")))
        yield ""


def _rows(schema: Schema, prefix: str, seen: dict[str, str]) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        inner, suffix = _element(field)
        required = ", required" if name in schema.get("required", ()) else ""
        meaning = field.get("description", "")
        fields = inner.get("properties", {})
        first = seen.setdefault(json.dumps(fields), prefix + name)
        repeated = len(fields) > 2 and first != prefix + name
        if repeated:
            meaning += f" Has the fields of `{first}`."
        yield f"| `{prefix}{name}` | {_type(field)}{required} | {meaning} |"
        if not repeated:
            yield from _rows(inner, f"{prefix}{name}{suffix}.", seen)


def _rules(schema: Schema, path: str) -> Iterator[str]:
    for rule in schema.get("x-kubernetes-validations", ()):
        yield (f"`{path}`: " if path else "") + rule["message"]
    for name, field in schema.get("properties", {}).items():
        inner, suffix = _element(field)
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
    return str(field.get("type", "size"))


if __name__ == "__main__":
    for name, content in generated_files().items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
