"""Kafka Connect's JSON: `{"schema": ..., "payload": ...}`, each value with its own schema."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.convert import FixedCodec
from lakestream.schemas.columns.types import (
    ColumnBudget,
    Field,
    List,
    Map,
    Scalar,
    Shape,
    Struct,
    unique_fields,
)
from lakestream.schemas.confluent_framing import Values
from lakestream.schemas.errors import BadValue, InvalidSchema, shorten
from lakestream.schemas.json import text
from lakestream.schemas.json.values import NUMBER, in_base64, typed_codec
from lakestream.schemas.limits import MAX_SCHEMA_BYTES


class _Wrapper(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    schema: msgspec.Raw
    payload: msgspec.Raw


_unwrap = msgspec.json.Decoder(_Wrapper).decode
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # Connect writes them as strings

_NUMBER = replace(NUMBER, read=lambda v: float(v) if v in _NOT_FINITE else NUMBER.read(v))
CARRIERS = {
    "boolean": scalars.BOOLEAN,
    "int8": scalars.INT,
    "int16": scalars.INT,
    "int32": scalars.INT,
    "int64": scalars.LONG,
    "float": _NUMBER,
    "double": _NUMBER,
    "string": scalars.STRING,
    "bytes": scalars.BINARY,
}
VARIABLE_DECIMAL = scalars.variable_decimal(in_base64(scalars.BINARY))


def by_schema(values: Values) -> Iterator[tuple[bytes | None, Values]]:
    """The payloads under each Connect schema; under None, all that is plain JSON."""
    opens_like_one = pc.match_substring_regex(values.data, r'^[^"]*"(?:schema|payload)"')
    if not opens_like_one.true_count:
        yield None, values
        return
    data = values.data.to_pylist()
    schemas: dict[bytes, bytes | None] = {}
    groups: dict[bytes | None, list[int]] = defaultdict(list)
    for index, likely in enumerate(opens_like_one.to_pylist()):
        schema = None
        if likely and (wrapper := _wrapper(data[index])):
            written = bytes(wrapper.schema)
            if written not in schemas:
                schemas[written] = written if _is_schema(written) else None
            schema = schemas[written]
            if schema or written == b"null":
                data[index] = bytes(wrapper.payload)
        groups[schema].append(index)
    for schema, indexes in groups.items():
        bodies = pa.array([data[index] for index in indexes], pa.binary())
        yield schema, Values(bodies, values.positions[np.array(indexes)])


def _wrapper(data: bytes) -> _Wrapper | None:
    try:
        return _unwrap(data.removeprefix(_BYTE_ORDER_MARK))
    except (ValueError, RecursionError):
        return None


def _is_schema(written: bytes) -> bool:
    try:
        schema = text.parse(written)
    except BadValue:
        return False
    return type(schema) is dict and schema.get("type") in (*CARRIERS, "struct", "array", "map")


def codec(schema: bytes) -> FixedCodec:
    if len(schema) > MAX_SCHEMA_BYTES:
        raise InvalidSchema(f"it is longer than {MAX_SCHEMA_BYTES} bytes")
    return _codec(schema)


@lru_cache(maxsize=128)
def _codec(schema: bytes) -> FixedCodec:
    return typed_codec(_shape(text.parse_schema(schema), ColumnBudget(), 0))


def logical_type(name: Any, parameters: Any, carrier: Scalar) -> Scalar:
    scalar = scalars.connect_type(name, parameters, carrier)
    return in_base64(scalar) if carrier is scalars.BINARY else scalar


def _shape(schema: Any, budget: ColumnBudget, depth: int) -> Shape:
    budget.step(depth)
    match schema:
        case {"type": "struct", "name": scalars.VARIABLE_DECIMAL}:
            return VARIABLE_DECIMAL
        case {"type": "struct", "fields": list(declared)}:
            fields = unique_fields([_field(member, budget, depth + 1) for member in declared])
            return Struct(fields) if fields or not depth else scalars.PRESENT
        case {"type": "array", "items": items}:
            return List(_shape(items, budget, depth + 1))
        case {"type": "map", "keys": keys, "values": items}:
            key = _shape(keys, budget, depth + 1)
            if not isinstance(key, Scalar):
                raise InvalidSchema("a map's keys cannot have members")
            return Map(key, _shape(items, budget, depth + 1), prepare=_entries)
        case {"type": str(kind)} if kind in CARRIERS:
            return logical_type(schema.get("name"), schema.get("parameters"), CARRIERS[kind])
    raise InvalidSchema(f"not a Connect schema: {shorten(schema)}")


def _field(schema: Any, budget: ColumnBudget, depth: int) -> Field:
    shape = _shape(schema, budget, depth)
    if type(schema.get("field")) is not str:
        raise InvalidSchema("a struct's member has no `field` name")
    return Field(
        schema["field"], shape, schema.get("optional") is False and "default" not in schema
    )


def _entries(value: Any) -> Any:
    """A map whose keys are not strings is written as an array of pairs."""
    if type(value) is not list:
        return value
    for pair in value:
        if type(pair) is not list or len(pair) != 2 or type(pair[0]) in (list, dict, type(None)):
            raise BadValue("expected pairs of a key and a value")
    return dict(value)
