"""Defines the scalar column types that all formats share. A value is kept exactly or refused."""

import re
import uuid
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.units import KIB
from lakestream.schemas.columns.decoded import spans
from lakestream.schemas.columns.types import Scalar
from lakestream.schemas.errors import BadValue, expected

MAX_PRECISION = 38
_MAX_UNSCALED_BYTES = KIB

# Only the years 1 to 9999, because table writers turn column statistics into Python dates.
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_896
_DAY_MICROS = 86_400_000_000
FIRST_MICROSECOND, LAST_MICROSECOND = _FIRST_DAY * _DAY_MICROS, (_LAST_DAY + 1) * _DAY_MICROS - 1
_YEARS = "the years 1 to 9999"
TOO_FINE = "the time is finer than a microsecond, which a table cannot hold"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

UTC_TIMESTAMP = pa.timestamp("us", "UTC")
LOCAL_TIMESTAMP = pa.timestamp("us")


def unchanged(value: Any) -> Any:
    return value


def _as_is(arrow: pa.DataType, python: type, kind: str) -> Scalar:
    def read(value: Any) -> Any:
        if type(value) is not python:
            raise expected(kind, value)
        return value

    return Scalar(arrow, read, arrow, unchanged)


def check_range(array: pa.Array, low: float, high: float) -> pa.Array:
    bounds = pc.min_max(array).as_py()
    if bounds["min"] is not None and (bounds["min"] < low or bounds["max"] > high):
        raise BadValue("a value is out of range")
    return array


def _integer(arrow: pa.DataType, low: int, high: int, limits: str, unit: int = 1) -> Scalar:
    """A type that stores an integer times `unit`. `low` and `high` bound the stored value."""
    low, high = -(-low // unit), high // unit
    storage = pa.int32() if arrow.bit_width == 32 else pa.int64()

    def read(value: Any) -> int:
        if type(value) is not int and type(value) is not Decimal:
            raise expected("an integer", value)
        if not low <= value <= high:
            raise BadValue(f"the value is outside {limits}")
        whole = int(value)
        if whole != value:
            raise BadValue("expected an integer, found a fraction")
        return whole * unit

    def read_all(array: pa.Array) -> pa.Array:
        counts = check_range(array, low, high).cast(storage)
        return (counts if unit == 1 else pc.multiply(counts, unit)).view(arrow)

    return Scalar(arrow, read, pa.int64(), read_all)


BOOLEAN = _as_is(pa.bool_(), bool, "a boolean")
STRING = _as_is(pa.string(), str, "a string")
BINARY = _as_is(pa.binary(), bytes, "bytes")
FLOAT = _as_is(pa.float32(), float, "a float")
DOUBLE = _as_is(pa.float64(), float, "a double")
INT = _integer(pa.int32(), -(2**31), 2**31 - 1, "the range of a 32-bit integer")
LONG = _integer(pa.int64(), -(2**63), 2**63 - 1, "the range of a 64-bit integer")
DATE = _integer(pa.date32(), _FIRST_DAY, _LAST_DAY, _YEARS)
TIME_MILLIS = _integer(pa.time64("us"), 0, _DAY_MICROS - 1, "one day", 1000)
TIME_MICROS = _integer(pa.time64("us"), 0, _DAY_MICROS - 1, "one day")
_timestamp = partial(_integer, low=FIRST_MICROSECOND, high=LAST_MICROSECOND, limits=_YEARS)
TIMESTAMP_MILLIS = _timestamp(UTC_TIMESTAMP, unit=1000)
TIMESTAMP_MICROS = _timestamp(UTC_TIMESTAMP)
LOCAL_TIMESTAMP_MILLIS = _timestamp(LOCAL_TIMESTAMP, unit=1000)
LOCAL_TIMESTAMP_MICROS = _timestamp(LOCAL_TIMESTAMP)
UUID_BYTES = Scalar(pa.string(), lambda value: str(uuid.UUID(bytes=value)))

# A record without fields becomes true where it is present: no table holds an empty struct.
PRESENT = Scalar(
    pa.bool_(),
    lambda _: True,
    read_all=lambda array: pc.if_else(array.is_valid(), True, pa.scalar(None, pa.bool_())),
)


_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = (
    r"(?P<time>(?:[01][0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:\.[0-9]{1,6}(?P<fine>[0-9]*))?)?)"
)
_ZONE = "(?:[Zz]|[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)"


def _iso(
    stored: Scalar, pattern: str, example: str, count: Callable[[re.Match[str]], int]
) -> Scalar:
    form = re.compile(pattern)

    def read(value: Any) -> Any:
        if type(value) is not str:
            raise expected("a string", value)
        match = form.fullmatch(value)
        if match and (match.groupdict().get("fine") or "").strip("0"):
            raise BadValue(TOO_FINE)
        try:
            if match:
                return stored.read(count(match))
        except ValueError:  # No such day.
            pass
        raise BadValue(f"expected text like {example}")

    def read_all(array: pa.Array) -> pa.Array:
        well_formed = pc.match_substring_regex(array, f"^{pattern}$")
        if pc.and_not(well_formed, pc.starts_with(array, "0000")).false_count:
            raise BadValue(f"expected text like {example}")
        storage = pa.int32() if stored is DATE else pa.int64()
        return stored.read_array(array.cast(stored.type).view(storage))

    return Scalar(stored.type, read, pa.string(), None if stored is TIME_MICROS else read_all)


def _microseconds(text: str) -> int:
    moment = datetime.fromisoformat(text.upper())
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


ISO_DATE = _iso(
    DATE, _DATE, "2026-01-31", lambda m: (date.fromisoformat(m[0]) - _EPOCH.date()).days
)
ISO_TIME = _iso(
    TIME_MICROS,
    f"{_TIME}(?:[Zz]|[+-]00:00)?",
    "23:59:59, in UTC or without a zone",
    lambda m: _microseconds(f"1970-01-01T{m['time']}"),
)
_MOMENT = f"{_DATE}[Tt ]{_TIME}"
_moment = partial(_iso, count=lambda m: _microseconds(m[0]))
ISO_TIMESTAMP = _moment(TIMESTAMP_MICROS, _MOMENT + _ZONE, "2026-01-31T23:59:59Z, with its zone")
ISO_LOCAL_TIMESTAMP = _moment(
    LOCAL_TIMESTAMP_MICROS, _MOMENT, "2026-01-31T23:59:59, without a zone"
)


def unscaled_decimal(unscaled: Any, scale: int) -> Decimal:
    """Reads a big-endian two's complement integer, as Avro, Connect and Protobuf write it."""
    if type(unscaled) is not bytes:
        raise expected("bytes", unscaled)
    if len(unscaled) > _MAX_UNSCALED_BYTES:
        raise BadValue(f"the decimal is longer than {_MAX_UNSCALED_BYTES} bytes")
    return Decimal(f"{int.from_bytes(unscaled, signed=True)}E{-scale}")


def decimal_text(number: Decimal) -> str:
    return format(number, "f") if abs(number.adjusted()) <= 100 else str(number)


def decimal(precision: int, scale: int) -> Scalar:
    """A decimal, from unscaled bytes or a number. It is exact text if no table has its scale."""

    def number(value: Any) -> Decimal:
        if type(value) is int or type(value) is Decimal:
            return Decimal(value)
        if type(value) is not bytes:
            raise expected("a decimal number", value)
        return unscaled_decimal(value, scale)

    if not 0 <= scale <= MAX_PRECISION:
        return Scalar(pa.string(), lambda value: decimal_text(number(value)), pa.binary())
    arrow = pa.decimal128(min(max(precision, scale, 1), MAX_PRECISION), scale)
    exactly = Context(prec=arrow.precision, traps=[Inexact, InvalidOperation])
    step = Decimal(f"1E{-scale}")

    def read(value: Any) -> Decimal:
        try:
            return exactly.quantize(number(value), step)
        except DecimalException:
            raise BadValue(f"the number does not fit decimal({arrow.precision}, {scale})") from None

    return Scalar(arrow, read, pa.binary(), partial(_unscaled_decimals, arrow))


def _unscaled_decimals(arrow: pa.DataType, array: pa.Array) -> pa.Array:
    offsets, data = spans(array.fill_null(b"\0"))
    lengths = np.diff(offsets)
    if not len(lengths):
        return pa.array([], arrow)
    if lengths.min() < 1 or lengths.max() > 16:
        raise BadValue("a decimal has an unusual length")
    signs = np.where(data[offsets[:-1]] >= 0x80, 0xFF, 0).astype(np.uint8)
    little_endian = np.repeat(signs, 16).reshape(-1, 16)
    for place in range(lengths.max()):
        reaching = lengths > place
        little_endian[reaching, place] = data[offsets[1:][reaching] - 1 - place]
    validity = array.is_valid().buffers()[1]
    numbers = pa.Array.from_buffers(arrow, len(array), [validity, pa.py_buffer(little_endian)])
    numbers.validate(full=True)  # Checks the precision.
    return numbers


# Kafka Connect's and Debezium's logical types, by name.
# Nanosecond types are left out: they stay integers, since a table's times hold microseconds.
CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"
VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
_CONNECT_TYPES = {
    "org.apache.kafka.connect.data.Date": DATE,
    "org.apache.kafka.connect.data.Time": TIME_MILLIS,
    "org.apache.kafka.connect.data.Timestamp": TIMESTAMP_MILLIS,
    "io.debezium.time.Date": DATE,
    "io.debezium.time.Time": TIME_MILLIS,
    "io.debezium.time.MicroTime": TIME_MICROS,
    "io.debezium.time.Timestamp": LOCAL_TIMESTAMP_MILLIS,
    "io.debezium.time.MicroTimestamp": LOCAL_TIMESTAMP_MICROS,
    "io.debezium.time.ZonedTimestamp": ISO_TIMESTAMP,
}


def connect_type(name: Any, parameters: Any, base: Scalar) -> Scalar:
    """The logical type of that name if it is encoded as `base` is; otherwise `base`."""
    if name == CONNECT_DECIMAL and base is BINARY and type(parameters) is dict:
        scale = str(parameters.get("scale"))
        precision = str(parameters.get("connect.decimal.precision", MAX_PRECISION))
        if re.fullmatch("-?[0-9]{1,9} [0-9]{1,9}", f"{scale} {precision}"):
            return decimal(int(precision), int(scale))
    logical = _CONNECT_TYPES.get(name) if type(name) is str else None
    return logical if logical and logical.bulk_type == base.bulk_type else base


def variable_decimal(unscaled: Scalar) -> Scalar:
    """A decimal sent as `scale` and `value`. Scales differ by row, so the column is text."""

    def read(value: Any) -> str:
        if type(value) is not dict:
            raise expected("an object", value)
        digits = unscaled.read(value.get("value"))
        return decimal_text(unscaled_decimal(digits, INT.read(value.get("scale"))))

    return Scalar(pa.string(), read)
