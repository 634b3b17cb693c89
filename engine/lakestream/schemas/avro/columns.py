"""Maps an Avro schema to columns, and builds its bulk parser where pyruhvro can read it.

pyruhvro panics on several types, cuts an `int` to 32 bits and ignores bytes after a value. So it
never sees the user's schema. It gets a simplified one with the same encoding, made of the few types
that it handles well. That ends in a field that must hold the marker appended to each value.
"""

import json
import secrets
from base64 import b64encode
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyruhvro

from lakestream.schemas.avro.binary import Cursor, parser
from lakestream.schemas.avro.schema import AvroField, AvroType, member_names
from lakestream.schemas.columns import convert, scalars
from lakestream.schemas.columns.connect_types import connect_type
from lakestream.schemas.columns.convert import BulkUnsupported, Codec
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue
from lakestream.schemas.limits import ColumnBudget

_Parents = tuple[AvroType, ...]  # The enclosing records, in which recursion shows.
_SCALARS = {
    "boolean": scalars.BOOLEAN,
    "int": scalars.INT,
    "long": scalars.LONG,
    "float": scalars.FLOAT,
    "double": scalars.DOUBLE,
    "bytes": scalars.BINARY,
    "fixed": scalars.BINARY,
    "string": scalars.STRING,
    "enum": scalars.STRING,
}
_LOGICAL = {
    ("int", "date"): scalars.DATE,
    ("int", "time-millis"): scalars.TIME_MILLIS,
    ("long", "time-micros"): scalars.TIME_MICROS,
    ("long", "timestamp-millis"): scalars.TIMESTAMP_MILLIS,
    ("long", "timestamp-micros"): scalars.TIMESTAMP_MICROS,
    ("long", "local-timestamp-millis"): scalars.LOCAL_TIMESTAMP_MILLIS,
    ("long", "local-timestamp-micros"): scalars.LOCAL_TIMESTAMP_MICROS,
}
_SAME_ENCODING = {"int": "long", "bytes": "string"}

# A varint of nine bytes that no producer can know, so none can fake the end of a value.
_MARKER = bytes(byte | 0x80 for byte in secrets.token_bytes(8)) + b"\x01"
_MARKER_VALUE = Cursor(_MARKER).long()

_ALWAYS_NULL = Scalar(pa.string(), scalars.unchanged)
_JSON = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=lambda raw: b64encode(raw).decode()
)
_RECURSIVE = Scalar(pa.string(), _JSON.encode)


def codec(root: AvroType, framed: bool = False) -> Codec:
    column_type = _type_of(root, ColumnBudget(), 0, ())
    if not isinstance(column_type, Struct):
        # Confluent's serializers write a value that is just bytes without Avro's length.
        raw = framed and root.kind == "bytes"
        return convert.payload_codec(column_type, scalars.unchanged if raw else parser(root))
    convert.checked_row(column_type)
    try:
        # A null value fails its whole slice, as only the one-by-one path can report it.
        value = {"name": "value", "type": _simplify(root, [], ())}
    except BulkUnsupported:
        return Codec(column_type, parser(root))
    fields = [value, {"name": "end", "type": "long"}]
    bulk_schema = json.dumps({"type": "record", "name": "marked", "fields": fields})
    return Codec(column_type, parser(root), partial(_parse_all, bulk_schema))


def _type_of(avro: AvroType, budget: ColumnBudget, depth: int, parents: _Parents) -> ColumnType:
    budget.step(depth)
    match avro.kind:
        case "record" if avro in parents:
            return _RECURSIVE
        case "record" if avro.attributes.get("connect.name") == scalars.VARIABLE_DECIMAL:
            return scalars.variable_decimal(scalars.BINARY)
        case "record":
            fields = [_field(member, budget, depth + 1, (*parents, avro)) for member in avro.fields]
            return Struct(tuple(fields)) if fields or not depth else scalars.PRESENT
        case "array":
            return List(_type_of(avro.members[0], budget, depth + 1, parents))
        case "map":
            return Map(scalars.STRING, _type_of(avro.members[0], budget, depth + 1, parents))
        case "union":
            named = zip(member_names(avro), avro.members, strict=True)
            typed = [(name, member) for name, member in named if member.kind != "null"]
            if len(typed) == 1:
                return _type_of(typed[0][1], budget, depth, parents)
            fields = [Field.branch(n, _type_of(m, budget, depth + 1, parents)) for n, m in typed]
            return Struct.of_unique(fields) if fields else _ALWAYS_NULL
        case "null":
            return _ALWAYS_NULL
    return _scalar(avro)


def _field(member: AvroField, budget: ColumnBudget, depth: int, parents: _Parents) -> Field:
    kinds = member.type.members if member.type.kind == "union" else [member.type]
    return Field(
        member.name,
        _type_of(member.type, budget, depth, parents),
        # With a default, earlier records may lack the field, so its column must allow null.
        required=not member.has_default and all(kind.kind != "null" for kind in kinds),
        metadata={"aliases": json.dumps(member.aliases)} if member.aliases else None,
    )


def _scalar(avro: AvroType) -> Scalar:
    """A logical type that is unknown or invalid is ignored, as the specification says."""
    attributes, plain = avro.attributes, _SCALARS[avro.kind]
    logical = str(attributes.get("logicalType"))
    if logical == "decimal" and plain is scalars.BINARY:
        precision, scale = attributes.get("precision"), attributes.get("scale", 0)
        if type(precision) is type(scale) is int and precision > 0 and abs(scale) < 2**31:
            return scalars.decimal(precision, scale)
    if (avro.kind, logical, attributes.get("size")) == ("fixed", "uuid", 16):
        return scalars.UUID_BYTES
    base = _LOGICAL.get((avro.kind, logical), plain)
    scalar = connect_type(
        attributes.get("connect.name"), attributes.get("connect.parameters"), base
    )
    return scalars.in_utf8(scalar) if avro.kind == "string" else scalar


def _simplify(avro: AvroType, made: list[AvroType], parents: _Parents) -> Any:
    made.append(avro)
    name = f"t{len(made)}"  # No two named types may share a name.
    match avro.kind:
        case "record" if avro.fields and avro not in parents:
            if avro.attributes.get("connect.name") == scalars.VARIABLE_DECIMAL:
                raise BulkUnsupported
            fields = [
                {"name": f"f{number}", "type": _simplify(member.type, made, (*parents, avro))}
                for number, member in enumerate(avro.fields)
            ]
            return {"type": "record", "name": name, "fields": fields}
        case "enum" if (symbols := avro.attributes["symbols"]) and all(
            symbol.isascii() and symbol.isidentifier() for symbol in symbols
        ):
            return {"type": "enum", "name": name, "symbols": symbols}
        case "array":
            return {"type": "array", "items": _simplify(avro.members[0], made, parents)}
        case "map":
            return {"type": "map", "values": _simplify(avro.members[0], made, parents)}
        case "union" if len(avro.members) == 2 and "null" in (m.kind for m in avro.members):
            return [
                "null" if m.kind == "null" else _simplify(m, made, parents) for m in avro.members
            ]
        case "boolean" | "int" | "long" | "float" | "double" | "bytes" | "string":
            return _SAME_ENCODING.get(avro.kind, avro.kind)
    raise BulkUnsupported


def _parse_all(bulk_schema: str, values: pa.Array) -> pa.Array:
    marked = pc.binary_join_element_wise(values, _MARKER, b"")
    rows, markers = pyruhvro.deserialize_array(marked.to_pylist(), bulk_schema).columns
    if rows.null_count or pc.equal(markers, _MARKER_VALUE).false_count:
        raise BadValue("a value is null, or does not end where its data does")
    return rows
