"""Parses an object's body into its model, or into a list of everything that is wrong with it."""

import difflib
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lakestream_operator.resources import base
from lakestream_operator.resources.base import Key, Metadata, Model, Resource
from lakestream_operator.resources.catalog import TableCatalog
from lakestream_operator.resources.cluster import LakestreamCluster
from lakestream_operator.resources.mirror import StreamMirror
from lakestream_operator.resources.policy import MaterializationPolicy
from lakestream_operator.resources.stream import Stream
from lakestream_operator.resources.user import StreamUser

KINDS: dict[str, type[Resource]] = {
    model.kind: model
    for model in (
        LakestreamCluster,
        Stream,
        TableCatalog,
        MaterializationPolicy,
        StreamUser,
        StreamMirror,
    )
}

FieldPath = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Problem:
    """What is wrong with one field of a resource."""

    path: FieldPath
    message: str

    @property
    def field(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return "".join(steps).removeprefix(".")

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.path else self.message


@dataclass(frozen=True, slots=True)
class Invalid:
    """An object that is not a valid resource. It keeps enough to protect what it once declared."""

    key: Key
    metadata: Metadata
    cluster_key: Key
    suspended: bool
    problems: tuple[Problem, ...]
    topic: str = ""  # For a Stream, the topic that it claims.
    # For a main policy that has a transform: the Stream that it names, or "" for a baseline.
    transforms: str | None = None

    def secret_keys(self) -> Iterator[tuple[str, str]]:
        return iter(())


Parsed = Resource | Invalid


def parse(body: Mapping[str, Any]) -> Parsed:
    """Checks an object of one of `KINDS` by the rules that its CRD has."""
    model = KINDS[body["kind"]]
    metadata = body.get("metadata")
    if isinstance(metadata, Mapping):
        metadata = {name: metadata.get(name) for name in _METADATA_FIELDS}
    plain = as_stored({"metadata": metadata, "spec": body.get("spec")})
    try:
        resource = model.model_validate(plain)
    except ValidationError as error:
        # pydantic also calls a list too short when all its items are refused.
        errors = [e for e in error.errors() if not (e["type"] == "too_short" and e["input"])]
        problems = [explain(model, details) for details in errors]
    else:
        problems = list(_broken_rules(resource, ()))
        if not problems:
            return resource
    return _invalid(model.kind, plain, problems)


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """A hint to append to a message about an unknown word, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""


_METADATA_FIELDS = [field.alias or name for name, field in Metadata.model_fields.items()]


def as_stored(value: Any) -> Any:
    """What the API server would keep: no null fields, and whole numbers as integers."""
    if isinstance(value, Mapping):
        return {key: as_stored(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [as_stored(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _broken_rules(model: Model, path: FieldPath) -> Iterator[Problem]:
    for rule in model.rules:
        if rule.holds and not rule.holds(model):
            yield Problem((*path, *filter(None, rule.field.split("."))), rule.message)
    for name, field in type(model).model_fields.items():
        value = getattr(model, name)
        if isinstance(value, Model):
            yield from _broken_rules(value, (*path, field.alias or name))
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                if isinstance(item, Model):
                    yield from _broken_rules(item, (*path, field.alias or name, index))


def _invalid(kind: str, body: dict[str, Any], problems: list[Problem]) -> Invalid:
    def text(*path: str) -> str:
        value = _at(body, *path)
        return "" if value is None else str(value)

    metadata = Metadata.model_construct(
        name=text("metadata", "name"),
        namespace=text("metadata", "namespace") or "default",
        uid=text("metadata", "uid"),
        generation=_at(body, "metadata", "generation") or 0,
        creation_timestamp=text("metadata", "creationTimestamp"),
        deletion_timestamp=text("metadata", "deletionTimestamp") or None,
    )
    key = Key(kind, metadata.namespace, metadata.name)
    cluster = Key(
        LakestreamCluster.kind,
        text("spec", "clusterRef", "namespace") or key.namespace,
        text("spec", "clusterRef", "name"),
    )
    hides = _at(body, "spec", "transform") and _at(body, "spec", "additional") is not True
    return Invalid(
        key,
        metadata,
        key if kind == LakestreamCluster.kind else cluster,
        _at(body, "spec", "suspend") is True,
        tuple(dict.fromkeys(problems)),
        (text("spec", "topicName") or key.name) if kind == Stream.kind else "",
        text("spec", "streamRef", "name") if hides else None,
    )


def _at(value: Any, *path: str) -> Any:
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    return value


_EXPECTED = {
    "missing": "is required",
    "model_type": "must be a mapping",
    "dict_type": "must be a mapping",
    "tuple_type": "must be a list",
    "int_type": "must be a whole number, without quotes",
    "bool_type": "must be true or false, without quotes",
    "string_type": "must be a string; put quotes around a number or a boolean",
    "string_too_short": "must not be empty",
    "too_short": "must not be empty",
}
_PATTERNS = {
    f"{base.DURATION}|unlimited": "a duration such as 12h or 7d, or unlimited",
    base.DURATION: "a duration such as 200ms, 30s, 1h30m or 7d",
    f"{base.LABEL}/{base.LABEL}": "a cluster's namespace and name, as in streaming/main",
    base.LABEL: "a Kubernetes name: lower-case letters, digits and -",
    "https?": "an http:// or https:// address without credentials",
    "s3|gs|az": "an s3://, gs:// or az:// address without credentials",
    r"\*?$": "a name, with * only at its end",
    "[a-zA-Z0-9._-]": "a topic name: letters, digits, ., _ and -",
    "[a-zA-Z0-9._*-]": "a topic name, in which * matches any run of characters",
    base.USERNAME: "a user name: letters, digits and _, and after the first also ., @, + and -",
    base.PORT: "host:port, with a port from 1 to 65535",
    "[A-Z0-9_]": "ICEBERG, DELTA, DELTA_UC, CLICKHOUSE, NONE or an installed sink, in upper case",
}


def explain(model: type[Model], error: ErrorDetails) -> Problem:
    """Words pydantic's error in the manifest's terms, without the value, which may be a secret."""
    path, kind, context = error["loc"], error["type"], error.get("ctx", {})
    if kind == "extra_forbidden":
        return Problem(path, "unknown field" + suggestion(str(path[-1]), _fields(model, path[:-1])))
    if kind == "literal_error":
        expected = context["expected"].replace("'", "")
        hint = suggestion(str(error["input"]), expected.replace(" or ", ", ").split(", "))
        return Problem(path, f"must be {expected}{hint}")
    if kind == "string_pattern_mismatch":
        for part, meaning in _PATTERNS.items():
            if part in context["pattern"]:
                return Problem(path, f"must be {meaning}")
    if kind == "value_error":
        return Problem(path, str(context["error"]))
    _, should, rest = error["msg"].partition(" should ")
    return Problem(path, _EXPECTED.get(kind) or (f"must {rest}" if should else error["msg"]))


def _fields(model: type[Model], path: FieldPath) -> list[str]:
    """The field names of the model at `path`."""
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    for position, step in enumerate(path):
        if step in fields and (inner := _model_in(fields[step].annotation)):
            return _fields(inner, path[position + 1 :])
    return list(fields)


def _model_in(annotation: Any) -> type[Model] | None:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
