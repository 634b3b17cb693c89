"""Parses an Avro schema into a graph of types, checking it on the way."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from lakestream.schemas.errors import InvalidSchema, shorten
from lakestream.schemas.json_text import parse_schema

PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
NAMED = ("record", "enum", "fixed")

_NAME = re.compile(r"[^\W\d]\w*")
_NUMBERS = (int, Decimal, float, str)  # "NaN" is written as a string
_DEFAULT_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    **dict.fromkeys(("int", "long"), (int,)),
    **dict.fromkeys(("float", "double"), _NUMBERS),
    **dict.fromkeys(("bytes", "string", "enum", "fixed"), (str,)),
    "array": (list,),
    **dict.fromkeys(("map", "record"), (dict,)),
}


@dataclass(eq=False)
class AvroField:
    """A field of an Avro record."""

    name: str
    type: AvroType
    has_default: bool
    aliases: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class AvroType:
    """A node of the graph. A named type is one object, so a recursive schema is a cycle."""

    kind: str  # One of PRIMITIVES or NAMED, or array, map or union.
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""  # With its namespace.
    fields: list[AvroField] = field(default_factory=list)
    members: list[AvroType] = field(default_factory=list)  # A union's types, or the item type.
    imported: bool = False  # A named type that a referenced schema defines.

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2] or self.kind


def parse(definition: str, imports: Iterable[str]) -> AvroType:
    """Returns the root type. `imports` define named types, each after those that it uses."""
    named: dict[str, AvroType] = {}
    for source in imports:
        _type(parse_schema(source), "", named)
    for each in named.values():
        each.imported = True
    return _type(parse_schema(definition), "", named)


def check_defaults(root: AvroType) -> None:
    """Refuses a default that is not of its field's type. Decoding needs no writer's default."""
    types, seen = [root], {root}
    for each in types:
        for member in each.fields:
            kinds = member.type.members if member.type.kind == "union" else [member.type]
            given = type(member.attributes.get("default"))
            if member.has_default and all(given not in _DEFAULT_TYPES[k.kind] for k in kinds):
                name = shorten(member.name)
                raise InvalidSchema(f"the default of the field {name} is not of its type")
        for inner in (*each.members, *(member.type for member in each.fields)):
            if inner not in seen:
                seen.add(inner)
                types.append(inner)


def _type(node: Any, namespace: str, named: dict[str, AvroType]) -> AvroType:
    match node:
        case str() if node in PRIMITIVES:
            return AvroType(node)
        case str():
            found = named.get(_full_name(node, namespace)) or named.get(node)
            if found is None:
                raise InvalidSchema(f"the type {shorten(node)} is not defined")
            return found
        case list():
            members = [_type(member, namespace, named) for member in node]
            distinct = {member.name or member.kind for member in members}
            if len(distinct) < len(members) or any(m.kind == "union" for m in members):
                raise InvalidSchema("a union holds a union, or one type twice")
            return AvroType("union", members=members)
        case {"type": "array", "items": item} | {"type": "map", "values": item}:
            return AvroType(node["type"], node, members=[_type(item, namespace, named)])
        case {"type": "array" | "map"}:
            raise InvalidSchema("an array needs `items`, and a map needs `values`")
        case {"type": "record" | "error" | "enum" | "fixed"}:
            return _named(node, namespace, named)
        case {"type": str(kind)} if kind in PRIMITIVES:
            return AvroType(kind, node)
        case {"type": inner}:
            return _type(inner, namespace, named)
    raise InvalidSchema(f"expected an Avro type, found {shorten(node)}")


def _named(node: dict[str, Any], namespace: str, named: dict[str, AvroType]) -> AvroType:
    kind = "record" if node["type"] == "error" else node["type"]
    name, own = node.get("name"), node.get("namespace", namespace) or ""
    if type(name) is not str or type(own) is not str:
        raise InvalidSchema(f"a {kind} needs a name")
    _check_name(name.rpartition(".")[2])
    result = AvroType(kind, node, _full_name(name, own))
    if named.setdefault(result.name, result).attributes != node:
        raise InvalidSchema(f"the type {shorten(result.name)} is defined twice")
    result.imported = named[result.name].imported
    _names(node, "aliases")
    if kind == "enum":
        symbols = _names(node, "symbols")
        if "symbols" not in node or len(set(symbols)) < len(symbols):
            raise InvalidSchema(f"the enum {shorten(name)} needs `symbols` that all differ")
    elif kind == "fixed":
        if type(node.get("size")) is not int or node["size"] < 0:
            raise InvalidSchema(f"the fixed {shorten(name)} needs a `size`")
    else:
        if type(node.get("fields")) is not list:
            raise InvalidSchema(f"the record {shorten(name)} needs `fields`")
        inner = result.name.rpartition(".")[0]
        result.fields = [_field(member, inner, named) for member in node["fields"]]
        if len({member.name for member in result.fields}) < len(result.fields):
            raise InvalidSchema(f"the record {shorten(name)} has two fields of one name")
    return result


def _field(node: Any, namespace: str, named: dict[str, AvroType]) -> AvroField:
    if type(node) is not dict or type(node.get("name")) is not str or "type" not in node:
        raise InvalidSchema(f"a field needs a name and a type: {shorten(node)}")
    name = node["name"]
    _check_name(name)
    declared = _type(node["type"], namespace, named)
    return AvroField(name, declared, "default" in node, _names(node, "aliases"), node)


def _names(node: dict[str, Any], key: str) -> list[str]:
    names = node.get(key, [])
    if type(names) is not list or any(type(name) is not str for name in names):
        raise InvalidSchema(f"`{key}` must list names")
    return names


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidSchema(f"{shorten(name)!r} is not a name: use letters, digits and underscores")


def _full_name(name: str, namespace: str) -> str:
    return name if "." in name or not namespace else f"{namespace}.{name}"


def member_names(union: AvroType) -> list[str]:
    """The field name of each member, for a union that becomes a struct."""
    short = [member.short_name for member in union.members]
    if len(set(short)) == len(short):
        return short
    return [(member.name or member.kind).replace(".", "_") for member in union.members]
