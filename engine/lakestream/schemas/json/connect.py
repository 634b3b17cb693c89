"""Decodes Kafka Connect's JSON, where each value is `{"schema": ..., "payload": ...}`."""

import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas import json_text
from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.connect_types import connect_type
from lakestream.schemas.columns.convert import Codec
from lakestream.schemas.columns.decoded import RawValues
from lakestream.schemas.columns.rescued import Cause, Inexact
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue, InvalidSchema, expected, shorten
from lakestream.schemas.json.values import NUMBER, in_base64, typed_codec
from lakestream.schemas.limits import MAX_SCHEMA_BYTES, ColumnBudget


class _Wrapper(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    schema: msgspec.Raw
    payload: msgspec.Raw


_unwrap = msgspec.json.Decoder(_Wrapper).decode
_ESCAPE, _MASK = re.compile(rb"\\(?:(u)|.)"), b"\xff"  # No UTF-8 has that byte.
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # Connect writes them as strings

FLOATING = replace(NUMBER, read=lambda v: float(v) if v in _NOT_FINITE else NUMBER.read(v))
_PRIMITIVES = {
    "boolean": scalars.BOOLEAN,
    "int8": scalars.INT,
    "int16": scalars.INT,
    "int32": scalars.INT,
    "int64": scalars.LONG,
    "float": FLOATING,
    "double": FLOATING,
    "string": scalars.STRING,
    "bytes": scalars.BINARY,
}
VARIABLE_DECIMAL = scalars.variable_decimal(in_base64(scalars.BINARY))


def by_schema(values: RawValues) -> Iterator[tuple[bytes | None, RawValues]]:
    """Groups the payloads by the text of their Connect schema. Plain JSON comes under None."""
    maybe_wrapped = pc.match_substring_regex(values.data, r'^[^"]*"(?:schema|payload)"')
    if not maybe_wrapped.true_count:
        yield None, values
        return
    data = values.data.to_pylist()
    schemas: dict[bytes, bytes | None] = {}
    groups: dict[bytes | None, list[int]] = defaultdict(list)
    for index, likely in enumerate(maybe_wrapped.to_pylist()):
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
        yield schema, RawValues(bodies, values.positions[np.array(indexes)])


def _wrapper(data: bytes) -> _Wrapper | None:
    data = data.removeprefix(BOM_UTF8)
    with suppress(ValueError, RecursionError):
        return _unwrap(data)
    if _MASK in data:
        return None
    # msgspec refuses half a surrogate pair even in what it passes over, so the escapes are hidden.
    with suppress(ValueError, RecursionError):
        found = _unwrap(_ESCAPE.sub(lambda match: _MASK if match[1] else match[0], data))
        parts = (bytes(part).replace(_MASK, b"\\u") for part in (found.schema, found.payload))
        return _Wrapper(*map(msgspec.Raw, parts))
    return None


def _is_schema(written: bytes) -> bool:
    try:
        schema = json_text.parse(written)
    except BadValue:
        return False
    return type(schema) is dict and schema.get("type") in (*_PRIMITIVES, "struct", "array", "map")


@lru_cache(maxsize=128)
def codec(schema: bytes) -> Codec:
    if len(schema) > MAX_SCHEMA_BYTES:
        raise InvalidSchema(f"it is longer than {MAX_SCHEMA_BYTES} bytes")
    return typed_codec(_type_of(json_text.parse_schema(schema), ColumnBudget(), 0))


def logical_type(name: Any, parameters: Any, base: Scalar) -> Scalar:
    scalar = connect_type(name, parameters, base)
    return in_base64(scalar) if base is scalars.BINARY else scalar


def _type_of(schema: Any, budget: ColumnBudget, depth: int) -> ColumnType:
    budget.step(depth)
    match schema:
        case {"type": "struct", "name": scalars.VARIABLE_DECIMAL}:
            return VARIABLE_DECIMAL
        case {"type": "struct", "fields": list(declared)}:
            fields = [_field(member, budget, depth + 1) for member in declared]
            if depth and not fields:
                return _PRESENT
            return replace(Struct.of_unique(fields), closed=True)
        case {"type": "array", "items": items}:
            return List(_type_of(items, budget, depth + 1))
        case {"type": "map", "keys": keys, "values": items}:
            key, item = (_type_of(part, budget, depth + 1) for part in (keys, items))
            if isinstance(key, Scalar):
                return Map(_never_approximated(key), item, prepare=_entries)
            # No table has such a map. Connect's other converters write it as this list.
            return List(Struct((Field("key", key), Field("value", item)), prepare=_entry))
        case {"type": str(kind)} if kind in _PRIMITIVES:
            return logical_type(schema.get("name"), schema.get("parameters"), _PRIMITIVES[kind])
    raise InvalidSchema(f"not a Connect schema: {shorten(schema)}")


def _field(schema: Any, budget: ColumnBudget, depth: int) -> Field:
    column_type = _type_of(schema, budget, depth)
    if type(schema.get("field")) is not str:
        raise InvalidSchema("a struct's member has no `field` name")
    required = schema.get("optional") is False and "default" not in schema
    return Field(schema["field"], column_type, required)


def _present(value: Any) -> bool:
    if type(value) is not dict:
        raise expected("an object", value)
    if value:
        raise Inexact("its members have no columns", Cause.NO_COLUMN, True)
    return True


_PRESENT = Scalar(pa.bool_(), _present)


def _never_approximated(key: Scalar) -> Scalar:
    """Two keys could have the same nearest value, so their whole map is rescued."""

    def read(value: Any) -> Any:
        try:
            return key.read(value)
        except Inexact as error:
            raise BadValue(f"a key does not fit: {error.problem}") from None

    return replace(key, read=read)


def _entry(pair: Any) -> dict[str, Any]:
    if type(pair) is not list or len(pair) != 2:
        raise BadValue("expected a pair of a key and a value")
    return {"key": pair[0], "value": pair[1]}


def _entries(value: Any) -> Any:
    """A map whose keys are not strings is written as an array of pairs."""
    if type(value) is not list:
        return value
    for pair in value:
        if type(pair) is not list or len(pair) != 2 or type(pair[0]) in (list, dict, type(None)):
            raise BadValue("expected pairs of a key and a value")
    return dict(value)
