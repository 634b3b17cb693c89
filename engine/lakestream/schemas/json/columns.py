"""Maps a JSON Schema to columns. A part that has no fixed type is kept as JSON text."""

from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.convert import Codec
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue, shorten
from lakestream.schemas.json import connect, plain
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
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "boolean": (bool,),
    "integer": (int, Decimal),
    "number": (int, Decimal, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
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
        if plain.DOUBLE in by_type:
            by_type.pop(plain.LONG, None)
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
        logical = connect.logical_type(node.get("title"), node.get("connect.parameters"), scalar)
        return plain.BY_ARROW_TYPE[logical.type] if logical in _SCALARS.values() else logical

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
        return Struct(tuple(fields), closed=True)

    def _union(self, by_type: dict[ColumnType, _Member]) -> Struct:
        arms: dict[str, _Arm] = {}
        for number, (column_type, member) in enumerate(by_type.items(), 1):
            name = member.name
            while name in arms:
                name = f"{name}_{number}"
            properties = member.node.get("properties", {}) if member.kind == "object" else {}
            tags = {
                key: values
                for key, child in properties.items()
                if (values := allowed_values(self._schema.flat(child))) is not None
            }
            arms[name] = _Arm(
                Field.branch(name, column_type), _PYTHON_TYPES[str(member.kind)], tags
            )
        chooser = _Chooser(tuple(arms.values()))
        fields = tuple(arm.field for arm in arms.values())
        return _Union(fields, prepare=chooser.as_members, chooser=chooser)


class _Arm(NamedTuple):
    """A union's member, and what a value must be like to be of it."""

    field: Field
    kinds: tuple[type, ...]
    tags: dict[str, list[Any]]  # The properties whose `const` or `enum` tell an object apart.


class _Chooser(NamedTuple):
    """Chooses the first member of a union that holds a value, or else that keeps the most of it."""

    arms: tuple[_Arm, ...] = ()

    def candidates(self, value: Any) -> list[Field]:
        arms = [arm for arm in self.arms if type(value) in arm.kinds]
        if type(value) is dict:
            arms = [a for a in arms if all(value[k] in t for k, t in a.tags.items() if k in value)]
            arms.sort(key=lambda arm: _undeclared(arm.field.column_type, value))
        if not arms:
            names = ", ".join(arm.field.name for arm in self.arms)
            raise BadValue(f"the value fits none of the types {shorten(names)}")
        return [arm.field for arm in arms]

    def read(self, value: Any) -> tuple[Field, Any]:
        *others, last = self.candidates(value)
        for member in others:
            with suppress(BadValue):
                return member, member.column_type.read(value)
        return last, last.column_type.read(value)

    def as_members(self, value: Any) -> dict[str, Any]:
        chosen, *others = self.candidates(value)
        if others:
            with suppress(BadValue):
                chosen = self.read(value)[0]
        return {chosen.name: value}


@dataclass(frozen=True, eq=False)
class _Union(Struct):
    """A union: a struct with one member set."""

    chooser: _Chooser = field(default_factory=_Chooser)

    def read(self, value: Any) -> tuple[Any, ...]:
        chosen, item = self.chooser.read(value)
        return tuple(item if member is chosen else None for member in self.fields)


def _undeclared(column_type: ColumnType, value: dict[str, Any]) -> int:
    return len(value.keys() - column_type.by_name.keys()) if isinstance(column_type, Struct) else 0
