"""Reads the Protobuf messages that become one value: times, decimals, wrappers and JSON text."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

from lakestream.schemas.columns import iso_text, scalars
from lakestream.schemas.columns.buffers import spans
from lakestream.schemas.columns.bulk_rescue import Result, each_distinct, either, strictly
from lakestream.schemas.columns.names import UNKNOWN
from lakestream.schemas.columns.rescued import Cause, Inexact, Rescued
from lakestream.schemas.columns.types import ColumnType, Scalar, Struct
from lakestream.schemas.errors import OverLimit

AS_JSON = ("google.protobuf.Struct", "google.protobuf.Value", "google.protobuf.ListValue")
_WRAPPED = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
_WRAPPERS = {"google.type.Decimal", *(f"google.protobuf.{kind}Value" for kind in _WRAPPED)}
_HAS_UNKNOWN = "it has fields that its schema does not declare"
_SECOND = 10**9
_NEAR_SECONDS = 2**63 // _SECOND - 1  # Up to here, a count of nanoseconds fits in 64 bits.


def _timestamp(value: dict[str, int]) -> int:
    nanos = value["seconds"] * _SECOND + value["nanos"]
    micros = min(max(nanos // 1000, scalars.FIRST_MICROSECOND), scalars.LAST_MICROSECOND)
    if not 0 <= value["nanos"] < _SECOND:
        raise Inexact("`nanos` is outside one second", Cause.RANGE, micros)
    if micros * 1000 == nanos:
        return micros
    text = iso_text.moment_text(nanos, 9, "Z")
    if micros != nanos // 1000:
        raise Inexact(scalars.OUTSIDE_YEARS, Cause.RANGE, micros, text)
    raise Inexact(scalars.TOO_FINE, Cause.FLOORED, micros, text)


def _is_near(timestamps: pa.Array) -> pa.Array:
    seconds, nanos = (part.fill_null(0).to_numpy() for part in timestamps.flatten())
    in_years = (seconds >= -_NEAR_SECONDS) & (seconds <= _NEAR_SECONDS)
    return pa.array(in_years & (nanos >= 0) & (nanos < _SECOND))


def _near_timestamps(timestamps: pa.Array) -> Result:
    seconds, nanos = timestamps.flatten()
    counts = pc.add(pc.multiply(seconds, _SECOND), nanos).fill_null(0).to_numpy()
    micros = counts // 1000
    mask = timestamps.is_null().to_numpy(zero_copy_only=False) if timestamps.null_count else None
    values = pa.array(micros, mask=mask).view(scalars.UTC_TIMESTAMP)
    if not len(rows := np.flatnonzero(micros * 1000 != counts)):
        return values, []
    return values, [Rescued(rows, _quoted_moments(counts[rows]), Cause.FLOORED, scalars.TOO_FINE)]


def _quoted_moments(nanos: Any) -> pa.Array:
    """Arrow writes a time without a zone quickly, and always as `2026-01-31 23:59:59.123456789`."""
    written = pa.array(nanos).view(pa.timestamp("ns")).cast(pa.string())
    texts = np.empty((len(nanos), 32), np.uint8)
    texts[:, 1:30] = spans(written)[1][: 29 * len(nanos)].reshape(-1, 29)
    for place, character in (0, '"'), (11, "T"), (30, "Z"), (31, '"'):
        texts[:, place] = ord(character)
    offsets = np.arange(0, texts.size + 1, 32, dtype=np.int32)
    return pa.StringArray.from_buffers(len(nanos), pa.py_buffer(offsets), pa.py_buffer(texts))


def _date(value: dict[str, int]) -> Any:
    """A zero stands for a part that is left out, as the year of a birthday may be."""
    days = iso_text.days_of(value["year"], value["month"], value["day"])
    if days is None or not value["year"]:
        raise Inexact("it is not a whole, valid date", Cause.RANGE)
    return scalars.DATE.read(days)


def _time(value: dict[str, int]) -> int:
    hours, minutes, seconds, nanos = (value[n] for n in ("hours", "minutes", "seconds", "nanos"))
    if not (hours >= 0 and 0 <= minutes < 60 and 0 <= seconds <= 60 and 0 <= nanos < _SECOND):
        raise Inexact("it is not a time of day", Cause.RANGE)
    micros = ((hours * 60 + minutes) * 60 + seconds) * 10**6 + nanos // 1000
    if hours < 24 and seconds < 60 and not nanos % 1000:
        return micros
    text = f"{hours:02}:{minutes:02}:{seconds:02}" + (f".{nanos:09}" if nanos else "")
    if hours >= 24:
        raise scalars.outside_day(micros, text)
    if seconds == 60:
        raise Inexact(scalars.LEAP_SECOND, Cause.RANGE, micros - nanos // 1000 - 1, text)
    raise Inexact(scalars.TOO_FINE, Cause.FLOORED, micros, text)


_timestamps = either(_is_near, _near_timestamps, each_distinct(scalars.UTC_TIMESTAMP, _timestamp))
# By name and fields: a lookalike with other fields stays a struct.
_BY_SIGNATURE = {
    ("google.protobuf.Timestamp", "seconds:int64 nanos:int32"): Scalar(
        scalars.UTC_TIMESTAMP, _timestamp, rescue_all=_timestamps
    ),
    ("google.type.Date", "year:int32 month:int32 day:int32"): Scalar(pa.date32(), _date),
    ("google.type.TimeOfDay", "hours:int32 minutes:int32 seconds:int32 nanos:int32"): Scalar(
        pa.time64("us"), _time
    ),
    ("confluent.type.Decimal", "value:binary precision:int64 scale:int32"): (
        scalars.variable_decimal(scalars.BINARY)
    ),
}


def logical_type(message: Any, struct: Struct) -> ColumnType:
    """The column type of a nested message, which `struct` reads field by field."""
    name = message.full_name
    if not struct.fields:
        present = scalars.PRESENT
        read = partial(_whole, present.read)
        return Scalar(
            present.type, read, read_all=lambda a: present.read_array(struct.read_array(a))
        )
    if any(field.has_presence or field.is_repeated for field in message.fields):
        return struct
    if name in _WRAPPERS and list(struct.by_name) == ["value"]:
        inner = struct.fields[0].column_type
        read = partial(_whole, lambda value: inner.read(value["value"]))
        return Scalar(
            inner.type, read, read_all=lambda array: struct.read_array(array).flatten()[0]
        )
    signature = " ".join(f"{member.name}:{member.column_type.type}" for member in struct.fields)
    known = _BY_SIGNATURE.get((name, signature))
    if known is None:
        return struct
    of_named = known.rescue_all or each_distinct(known.type, known.read)

    def rescue_all(array: pa.Array) -> Result:
        return of_named(struct.read_array(array))

    return Scalar(known.type, partial(_whole, known.read), None, strictly(rescue_all), rescue_all)


def _whole(read: Any, value: dict[str, Any]) -> Any:
    """Reads a message as one value. One that has unknown fields is rescued with them."""
    if UNKNOWN not in value:
        return read(value)
    try:
        nearest = read(value)
    except Inexact as error:
        nearest = error.nearest
    raise Inexact(_HAS_UNKNOWN, Cause.NO_COLUMN, nearest)


def as_json(message_class: Any) -> Scalar:
    """The type that stores a serialized message of this class as JSON text."""
    read = partial(_json_text, message_class)
    return Scalar(pa.string(), read, rescue_all=each_distinct(pa.string(), read))


def _json_text(message_class: Any, data: bytes) -> str:
    try:
        message = message_class.FromString(data)
    except DecodeError:
        raise OverLimit("the message is malformed or too deep") from None
    size = len(message.SerializePartialToString())
    message.DiscardUnknownFields()
    has_unknown = len(message.SerializePartialToString()) < size
    text = _written(_as_python(message))
    if text is not None and not has_unknown:
        return text
    if has_unknown:
        raise Inexact(_HAS_UNKNOWN, Cause.NO_COLUMN, text, scalars.as_base64(data))
    numbers = list(_not_finite(message))
    for number in numbers:
        number.string_value = json.dumps(number.number_value)
    if (exact := _as_python(message)) is _NO_FORM:
        raise Inexact("the message has no JSON form", Cause.TYPE, None, scalars.as_base64(data))
    for number in numbers:
        number.null_value = 0
    problem = "JSON text cannot hold NaN or Infinity"
    raise Inexact(problem, Cause.RANGE, _written(_as_python(message)), exact)


_NO_FORM = object()


def _as_python(message: Any) -> Any:
    pool = message.DESCRIPTOR.file.pool
    with suppress(json_format.Error, DecodeError, ValueError, TypeError, AttributeError):
        try:
            return json_format.MessageToDict(
                message, preserving_proto_field_name=True, descriptor_pool=pool
            )
        except RecursionError:
            raise OverLimit("the message is too deep") from None
    return _NO_FORM


def _written(value: Any) -> str | None:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    except TypeError:  # `_NO_FORM`, or bytes where a string is not UTF-8.
        return None


def _not_finite(message: Any) -> Iterator[Any]:
    """Yields each `Value` in the message that holds NaN or an infinity."""
    for field, value in message.ListFields():
        if field.full_name == "google.protobuf.Value.number_value":
            if type(value) is float and not math.isfinite(value):
                yield message
        elif field.message_type:
            items: Any = value if field.is_repeated else [value]
            for item in items.values() if field.message_type.GetOptions().map_entry else items:
                if isinstance(item, Message):
                    yield from _not_finite(item)
