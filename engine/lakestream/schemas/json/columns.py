"""Maps a JSON Schema to columns. A part that has no fixed type is kept as JSON text."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.convert import Codec
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue, shorten
from lakestream.schemas.json import connect
from lakestream.schemas.json.schema import JsonSchema, Node, allowed_values, branches, types_of
from lakestream.schemas.json.values import JSON_TEXT, NUMBER, typed_codec
from lakestream.schemas.limits import MAX_TEXT_DEPTH, ColumnBudget

_FORMATS = {"date": scalars.ISO_DATE, "time": scalars.ISO_TIME, "date-time": scalars.ISO_TIMESTAMP}
_IMPLIED_TYPES = {"properties": "object", "items": "array"}
_SCALARS = {
    "boolean": scalars.BOOLEAN,
    "integer": scalars.LONG,
    "number": NUMBER,
    "string": scalars.STRING,
}


def codec(schema: JsonSchema) -> Codec:
    return typed_codec(_Columns(schema).type_of(schema.root, 0, ())[0])


@dataclass(frozen=True)
class _Member:
    """One type of a union."""

    name: str
    kind: str | None  # None allows any value.
    node: Node
    parents: tuple[int, ...]


class _Columns:
    def __init__(self, schema: JsonSchema) -> None:
        self._schema = schema
        self._budget = ColumnBudget()

    def type_of(self, node: Any, depth: int, parents: tuple[int, ...]) -> tuple[ColumnType, bool]:
        """The node's type, and whether it allows null. `parents` identifies enclosing nodes."""
        members = self._members(node, depth, parents)
        nullable = any(member.kind in ("null", None) for member in members)
        members = [member for member in members if member.kind != "null"]
        if not members or any(member.kind is None for member in members):
            return JSON_TEXT, nullable
        below = depth + (len(members) > 1)
        by_type: dict[ColumnType, _Member] = {}
        for member in members:
            by_type.setdefault(self._of_kind(member, below), member)
        if NUMBER in by_type:
            by_type.pop(scalars.LONG, None)
        if len(by_type) == 1:
            return next(iter(by_type)), nullable
        return self._union(by_type), nullable

    def _members(self, written: Any, depth: int, parents: tuple[int, ...]) -> list[_Member]:
        self._budget.step(depth)
        node = self._schema.flat(written)
        if id(node) in parents or len(parents) > MAX_TEXT_DEPTH:
            return [_Member("", None, node, parents)]
        parents = (*parents, id(node))
        kinds = types_of(node)
        if branches(node) and "properties" not in node:
            found = [m for branch in branches(node) for m in self._members(branch, depth, parents)]
            if kinds is None or all(member.kind for member in found):
                return found
        if kinds is None:
            kinds = [kind for keyword, kind in _IMPLIED_TYPES.items() if keyword in node]
        title = node.get("title")
        if type(written) is dict and "$ref" in written:
            title = written["$ref"].rpartition("/")[2].strip("#") or title
        return [
            _Member(title if title and kind == "object" else kind, kind, node, parents)
            for kind in kinds
        ] or [_Member("", None, node, parents)]

    def _of_kind(self, member: _Member, depth: int) -> ColumnType:
        node = member.node
        if member.kind == "object":
            return self._object(node, depth, member.parents)
        if member.kind == "array":
            items = True if "prefixItems" in node else node.get("items", True)
            return List(self.type_of(type(items) is list or items, depth + 1, member.parents)[0])
        # Connect's JSON Schema converter names a logical type in the title.
        scalar: Scalar = _SCALARS[str(member.kind)]
        if node.get("connect.type") == "bytes" and member.kind == "string":
            scalar = scalars.BINARY
        if node.get("title") == scalars.CONNECT_DECIMAL and "connect.parameters" in node:
            scalar = scalars.BINARY
        if scalar is NUMBER and node.get("connect.type") in ("float32", "float64"):
            return connect.FLOATING
        if scalar is scalars.STRING and node.get("format") in _FORMATS:
            return _FORMATS[node["format"]]
        return connect.logical_type(node.get("title"), node.get("connect.parameters"), scalar)

    def _object(self, node: Node, depth: int, parents: tuple[int, ...]) -> ColumnType:
        if node.get("title") == scalars.VARIABLE_DECIMAL:
            return connect.VARIABLE_DECIMAL
        properties = dict(node.get("properties", {}))
        for branch in branches(node):
            self._budget.step(depth)
            for name, member in self._schema.flat(branch).get("properties", {}).items():
                if name not in node.get("properties", ()):
                    either = name in properties
                    properties[name] = {"anyOf": [properties[name], member]} if either else member
        others = node.get("additionalProperties", True)
        if not properties:
            if type(others) is dict and others and "patternProperties" not in node:
                return Map(scalars.STRING, self.type_of(others, depth + 1, parents)[0])
            return JSON_TEXT
        required = set(node.get("required", ()))
        fields = []
        for name, member in properties.items():
            column_type, nullable = self.type_of(member, depth + 1, parents)
            needed = name in required and "default" not in self._schema.flat(member)
            fields.append(Field(name, column_type, needed and not nullable))
        return Struct(tuple(fields), closed=others is False and "patternProperties" not in node)

    def _union(self, by_type: dict[ColumnType, _Member]) -> Struct:
        fields: dict[str, Field] = {}
        tags: dict[str, dict[str, list[Any]]] = {}
        for number, (column_type, member) in enumerate(by_type.items(), 1):
            name = member.name
            while name in fields:
                name = f"{name}_{number}"
            fields[name] = Field(name, column_type)
            if member.kind == "object":
                tags[name] = {
                    key: values
                    for key, child in member.node.get("properties", {}).items()
                    if (values := allowed_values(self._schema.flat(child))) is not None
                }
        return _Union(tuple(fields.values()), prepare=partial(dict.fromkeys, fields), tags=tags)


@dataclass(frozen=True, eq=False)
class _Union(Struct):
    """A union. Of the members that fit a value, the first that keeps the most of it is set."""

    # For each member that is an object, the properties whose `const` or `enum` tell it apart.
    tags: dict[str, dict[str, list[Any]]] = field(default_factory=dict)

    def read(self, value: Any) -> tuple[Any, ...]:
        candidates = [m for m in self.fields if (m.name in self.tags) == (type(value) is dict)]
        if type(value) is dict:
            candidates = [
                member
                for member in candidates
                if all(value[k] in tag for k, tag in self.tags[member.name].items() if k in value)
            ]
            candidates.sort(key=lambda member: _lost_keys(member.column_type, value))
        for member in candidates:
            with suppress(BadValue):
                item = member.column_type.read(value)
                return tuple(item if other is member else None for other in self.fields)
        raise BadValue(f"the value fits none of the types {shorten(', '.join(self.by_name))}")


def _lost_keys(column_type: ColumnType, value: dict[str, Any]) -> int:
    return len(value.keys() - column_type.by_name.keys()) if isinstance(column_type, Struct) else 0
