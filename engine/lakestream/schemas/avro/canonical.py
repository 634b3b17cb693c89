"""Writes an Avro schema in the one spelling that stands for all that Java's parser takes as equal.

Unlike Avro's Parsing Canonical Form, it keeps docs, defaults, aliases and properties, as
Confluent's registry does.
"""

import math
from decimal import Decimal
from typing import Any

from lakestream.schemas.avro.schema import NAMED, AvroField, AvroType

# Java keeps none of these as a property, even on a type that has no use for it.
_TYPE_KEYS = frozenset(
    ("type", "name", "namespace", "doc", "aliases", "fields", "symbols", "size", "items", "values")
)
_FIELD_KEYS = frozenset(("name", "type", "doc", "aliases", "order"))


def document(root: AvroType, inline: bool = False) -> Any:
    """Returns the schema as JSON. With `inline` it also defines the types that it imports."""
    defined: set[str] = set()

    def of_type(avro: AvroType, namespace: str) -> Any:
        if avro.kind == "union":
            return [of_type(member, namespace) for member in avro.members]
        if avro.name in defined or (avro.imported and not inline):
            return _relative(avro.name, namespace)
        if avro.kind in NAMED:
            defined.add(avro.name)
            node = of_named(avro, namespace)
        else:
            node = {"type": avro.kind}
            if avro.members:
                key = "items" if avro.kind == "array" else "values"
                node[key] = of_type(avro.members[0], namespace)
        node |= _properties(avro.attributes, _TYPE_KEYS)
        return node if len(node) > 1 else avro.kind

    def of_named(avro: AvroType, namespace: str) -> dict[str, Any]:
        given, own = avro.attributes, avro.name.rpartition(".")[0]
        node = {"type": given["type"], "name": avro.short_name}
        if own != namespace:
            node["namespace"] = own
        node |= _described(given, [_relative(alias, own) for alias in given.get("aliases", ())])
        if avro.kind == "record":
            return node | {"fields": [of_field(member, own) for member in avro.fields]}
        key = "symbols" if avro.kind == "enum" else "size"
        return node | {key: given[key]}

    def of_field(member: AvroField, namespace: str) -> dict[str, Any]:
        given = member.attributes
        node = {"name": member.name, "type": of_type(member.type, namespace)}
        node |= _described(given, member.aliases) | _properties(given, _FIELD_KEYS)
        if (order := str(given.get("order") or "ascending").lower()) != "ascending":
            node["order"] = order
        first = (member.type.members or [member.type])[0]
        if first.kind in ("float", "double") and type(given.get("default")) is int:
            node["default"] = _value(Decimal(given["default"]))
        return node

    return of_type(root, "")


def _relative(name: str, namespace: str) -> str:
    own, _, short = name.rpartition(".")
    return short if own == namespace else name


def _described(given: dict[str, Any], aliases: list[str]) -> dict[str, Any]:
    described = {"doc": given.get("doc"), "aliases": sorted(set(aliases)) or None}
    return {key: value for key, value in described.items() if value is not None}


def _properties(given: dict[str, Any], reserved: frozenset[str]) -> dict[str, Any]:
    return {key: _value(given[key]) for key in sorted(given.keys() - reserved)}


def _value(value: Any) -> Any:
    """Java reads a number with a fraction or an exponent as a double."""
    match value:
        case Decimal() if math.isfinite(double := float(value)):
            return Decimal(repr(double))
        case list():
            return [_value(item) for item in value]
        case dict():
            return _properties(value, frozenset())
    return value
