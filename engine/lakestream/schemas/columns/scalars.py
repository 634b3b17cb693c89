"""Defines the scalar column types that all formats share.

A type raises `Inexact` for a value of its own kind that it cannot hold, with the nearest true value
if there is one. A count of days or seconds is rescued as ISO text, and a decimal as a number.
"""

import uuid
from base64 import b64encode
from collections.abc import Callable
from dataclasses import replace
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, ROUND_HALF_UP, Context, Decimal, InvalidOperation
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.policy import TimeUnit
from lakestream.api.units import KIB
from lakestream.schemas.columns import iso_text
from lakestream.schemas.columns.buffers import spans
from lakestream.schemas.columns.bulk_rescue import (
    RescueAll,
    Result,
    each_distinct,
    either,
    exactly,
    strictly,
    texts_where,
)
from lakestream.schemas.columns.iso_text import DAY_MICROS
from lakestream.schemas.columns.rescued import Cause, Inexact
from lakestream.schemas.columns.types import Scalar
from lakestream.schemas.errors import BadValue, OverLimit, expected

MAX_PRECISION = 38
_UNITS = {3: TimeUnit.MILLISECONDS, 6: TimeUnit.MICROSECONDS}
MAX_UNSCALED_BYTES = 64 * KIB  # Holds the longest `numeric` of PostgreSQL.
_UNROUNDED = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)

# Only the years 1 to 9999, because table writers turn column statistics into Python dates.
FIRST_DAY, LAST_DAY = -719_162, 2_932_896
FIRST_MICROSECOND, LAST_MICROSECOND = FIRST_DAY * DAY_MICROS, (LAST_DAY + 1) * DAY_MICROS - 1
OUTSIDE_YEARS = "the value is outside the years 1 to 9999"
OUTSIDE_DAY = "the value is outside one day"
TOO_FINE = "the time is finer than a microsecond, which a table cannot hold"
LEAP_SECOND = "the time is in a leap second, which a table cannot hold"
_NO_ZONE = "the time has no zone, and its column is in UTC"
_HAS_ZONE = "the time has a zone, and its column has none"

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


def _integer(arrow: pa.DataType) -> Scalar:
    low, high = -(2 ** (arrow.bit_width - 1)), 2 ** (arrow.bit_width - 1) - 1
    problem = f"the value is outside the range of a {arrow.bit_width}-bit integer"

    def read(value: Any) -> int:
        if type(value) is not int and type(value) is not Decimal:
            raise expected("an integer", value)
        if not low <= value <= high:
            raise Inexact(problem, Cause.RANGE)
        whole = int(value)
        if whole != value:
            raise BadValue("expected an integer, found a fraction")
        return whole

    return Scalar(arrow, read, pa.int64(), lambda array: check_range(array, low, high).cast(arrow))


def _count(
    arrow: pa.DataType, first: int, last: int, text: Callable[[int], str], unit: int = 1
) -> Scalar:
    """A date or time that is stored as a count times `unit`, from `first` to `last`."""
    low, high = -(-first // unit), last // unit
    storage = pa.int32() if arrow.bit_width == 32 else pa.int64()

    def read(value: Any) -> int:
        count = value if type(value) is int and low <= value <= high else LONG.read(value)
        if low <= count <= high:
            return count * unit
        if pa.types.is_time(arrow):
            raise outside_day(count * unit, text(count))
        raise Inexact(OUTSIDE_YEARS, Cause.RANGE, first if count < low else last, text(count))

    def read_all(array: pa.Array) -> pa.Array:
        counts = check_range(array, low, high).cast(storage)
        return (counts if unit == 1 else pc.multiply(counts, unit)).view(arrow)

    def fits(array: pa.Array) -> pa.Array:
        return pc.and_(pc.greater_equal(array, low), pc.less_equal(array, high))

    mixed = either(fits, exactly(read_all), each_distinct(arrow, read))
    return Scalar(arrow, read, pa.int64(), read_all, exactly(read_all, mixed))


def outside_day(micros: int, text: str) -> Inexact:
    """Only 24:00:00 is near a time of day. A longer or negative time is a duration."""
    return Inexact(OUTSIDE_DAY, Cause.RANGE, micros - 1 if micros == DAY_MICROS else None, text)


def _time(digits: int) -> Scalar:
    text = partial(iso_text.time_text, digits=digits)
    counted = _count(pa.time64("us"), 0, DAY_MICROS - 1, text, 10 ** (6 - digits))
    return replace(counted, unit=_UNITS[digits])


def _timestamp(arrow: pa.DataType, digits: int) -> Scalar:
    text = partial(iso_text.moment_text, digits=digits, zone="Z" if arrow.tz else "")
    counted = _count(arrow, FIRST_MICROSECOND, LAST_MICROSECOND, text, 10 ** (6 - digits))
    return replace(counted, unit=_UNITS[digits])


BOOLEAN = _as_is(pa.bool_(), bool, "a boolean")
STRING = _as_is(pa.string(), str, "a string")
BINARY = _as_is(pa.binary(), bytes, "bytes")
FLOAT = _as_is(pa.float32(), float, "a float")
DOUBLE = _as_is(pa.float64(), float, "a double")
INT = _integer(pa.int32())
LONG = _integer(pa.int64())
DATE = _count(pa.date32(), FIRST_DAY, LAST_DAY, iso_text.date_text)
TIME_MILLIS, TIME_MICROS = _time(3), _time(6)
TIMESTAMP_MILLIS, TIMESTAMP_MICROS = _timestamp(UTC_TIMESTAMP, 3), _timestamp(UTC_TIMESTAMP, 6)
LOCAL_TIMESTAMP_MILLIS = _timestamp(LOCAL_TIMESTAMP, 3)
LOCAL_TIMESTAMP_MICROS = _timestamp(LOCAL_TIMESTAMP, 6)
UUID_BYTES = Scalar(pa.string(), lambda value: str(uuid.UUID(bytes=value)))

# A record without fields becomes true where it is present: no table holds an empty struct.
PRESENT = Scalar(
    pa.bool_(),
    lambda _: True,
    read_all=lambda array: pc.if_else(array.is_valid(), True, pa.scalar(None, pa.bool_())),
)


def as_base64(data: bytes) -> dict[str, str]:
    """The form in which bytes are rescued from a field that does not hold bytes."""
    return {"base64": b64encode(data).decode()}


def in_utf8(scalar: Scalar) -> Scalar:
    """The same type, for a parser that gives `as_base64` in place of a string that is not UTF-8."""

    def read(value: Any) -> Any:
        if type(value) is dict:
            raise Inexact("the string is not UTF-8", Cause.TYPE)
        return scalar.read(value)

    return replace(scalar, read=read)


def _not_iso(value: Any, example: str, first: int | None, last: int | None) -> BadValue:
    if type(value) is not str:
        return expected("a string", value)
    if first is not None and value.lower() in ("infinity", "+infinity", "-infinity"):
        return Inexact(OUTSIDE_YEARS, Cause.RANGE, first if value[0] == "-" else last)
    return BadValue(f"expected text like {example}")


# What Debezium writes for PostgreSQL's infinite dates: its own, and those that it makes of the
# JDBC driver's in the time zone of its process. Their signs say nothing.
INFINITE_DATES = {
    "infinity": ("-5877611-06-21", "+5877611-06-21", "+292278994-08-16", "+292278994-08-17"),
    "-infinity": ("-5877611-06-22", "+292269055-12-02", "+292269055-12-03"),
}
_INFINITY_OF = {text: name for name, texts in INFINITE_DATES.items() for text in texts}


def _iso_date(value: Any) -> int:
    days = None
    if type(value) is str:
        value = value.removesuffix("Z")  # Debezium ends a date with it.
        days = iso_text.parse_date(value := _INFINITY_OF.get(value, value))
    if days is None:
        raise _not_iso(value, "2026-01-31", FIRST_DAY, LAST_DAY)
    if not FIRST_DAY <= days <= LAST_DAY:
        raise Inexact(OUTSIDE_YEARS, Cause.RANGE, FIRST_DAY if days < 0 else LAST_DAY)
    return days


def _iso_time(value: Any) -> int:
    time = iso_text.parse_time(value) if type(value) is str else None
    if time is None:
        raise _not_iso(value, "23:59:59", None, None)
    if time.offset:
        raise Inexact(_HAS_ZONE, Cause.TYPE, (time.micros - time.offset) % DAY_MICROS)
    if time.micros == DAY_MICROS:
        raise outside_day(time.micros, value)
    return _whole_microseconds(time, time.micros)


def _iso_moment(zoned: bool, value: Any) -> int:
    moment = iso_text.parse_moment(value) if type(value) is str else None
    if moment is None:
        example = "2026-01-31T23:59:59" + "Z" * zoned
        raise _not_iso(value, example, FIRST_MICROSECOND, LAST_MICROSECOND)
    micros = moment.micros - (moment.offset or 0)
    if not FIRST_MICROSECOND <= micros <= LAST_MICROSECOND:
        nearest = FIRST_MICROSECOND if micros < 0 else LAST_MICROSECOND
        raise Inexact(OUTSIDE_YEARS, Cause.RANGE, nearest)
    if zoned == (moment.offset is None):
        raise Inexact(_NO_ZONE if zoned else _HAS_ZONE, Cause.TYPE, micros)
    return _whole_microseconds(moment, micros)


def _whole_microseconds(reading: iso_text.Reading, micros: int) -> int:
    if reading.is_leap_second:
        raise Inexact(LEAP_SECOND, Cause.RANGE, micros)
    if reading.is_floored:
        raise Inexact(TOO_FINE, Cause.FLOORED, micros)
    return micros


# The forms that Arrow parses. In these years, a count of nanoseconds fits in 64 bits.
_NEAR_YEAR = "(?:1[7-9]|2[01])[0-9]{2}"
_DAY = "-[0-9]{2}-[0-9]{2}"
_TIME = r"[T ](?:[01][0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:\.[0-9]{1,9})?)?"
_ZONE = "(?:Z|[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)"


def _matches(pattern: str) -> Callable[[pa.Array], pa.Array]:
    return partial(pc.match_substring_regex, pattern=f"^{pattern}$")


def _near_moments(arrow: pa.DataType, zoned: bool, texts: pa.Array) -> Result:
    nanos = texts.cast(pa.timestamp("ns", "UTC" if zoned else None)).view(pa.int64())
    counts = nanos.fill_null(0).to_numpy()
    micros = counts // 1000
    mask = texts.is_null().to_numpy(zero_copy_only=False) if texts.null_count else None
    values = pa.array(micros, mask=mask).view(arrow)
    if zoned != bool(arrow.tz):
        problem = _HAS_ZONE if zoned else _NO_ZONE
        return values, texts_where(texts.is_valid(), texts, Cause.TYPE, problem)
    return values, texts_where(pa.array(micros * 1000 != counts), texts, Cause.FLOORED, TOO_FINE)


def _from_text(arrow: pa.DataType, read: Callable[[Any], int], rescue_all: RescueAll) -> Scalar:
    return Scalar(arrow, read, pa.string(), strictly(rescue_all), rescue_all)


def _moment_type(arrow: pa.DataType) -> Scalar:
    read = partial(_iso_moment, bool(arrow.tz))
    rescue_all = each_distinct(arrow, read)
    for zoned in not arrow.tz, bool(arrow.tz):  # The column's own form is tried first.
        form = _matches(_NEAR_YEAR + _DAY + _TIME + _ZONE * zoned)
        rescue_all = either(form, partial(_near_moments, arrow, zoned), rescue_all)
    return _from_text(arrow, read, rescue_all)


_dates = either(
    _matches("[1-9][0-9]{3}" + _DAY),
    exactly(lambda texts: texts.cast(pa.date32())),
    each_distinct(pa.date32(), _iso_date),
)
ISO_DATE = _from_text(pa.date32(), _iso_date, _dates)
ISO_TIME = _from_text(pa.time64("us"), _iso_time, each_distinct(pa.time64("us"), _iso_time))
ISO_TIMESTAMP = _moment_type(UTC_TIMESTAMP)
ISO_LOCAL_TIMESTAMP = _moment_type(LOCAL_TIMESTAMP)


def unscaled_decimal(unscaled: Any, scale: int) -> Decimal:
    """Reads a big-endian two's complement integer, as Avro, Connect and Protobuf write it."""
    if type(unscaled) is not bytes:
        raise expected("bytes", unscaled)
    if len(unscaled) > MAX_UNSCALED_BYTES:
        raise OverLimit(f"the decimal is longer than {MAX_UNSCALED_BYTES} bytes")
    return _UNROUNDED.scaleb(_whole_number(unscaled, signed=True), -scale)


def _whole_number(data: bytes, signed: bool) -> Decimal:
    # Python takes quadratic time to make a Decimal of an int, and far less to multiply Decimals.
    if len(data) <= KIB:
        return Decimal(int.from_bytes(data, signed=signed))
    half = len(data) // 2
    high, low = _whole_number(data[:-half], signed), _whole_number(data[-half:], signed=False)
    return _UNROUNDED.fma(high, _UNROUNDED.power(256, half), low)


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
    rounding = Context(prec=arrow.precision, rounding=ROUND_HALF_UP, traps=[InvalidOperation])
    step = Decimal(f"1E{-scale}")
    problem = f"the number does not fit decimal({arrow.precision}, {scale})"

    def read(value: Any) -> Decimal:
        exact = number(value)
        try:
            nearest = rounding.quantize(exact, step)
        except InvalidOperation:
            raise Inexact(problem, Cause.RANGE, None, exact) from None
        if nearest != exact:
            raise Inexact(problem, Cause.RANGE, nearest, exact)
        return nearest

    read_all = partial(_unscaled_decimals, arrow)
    return Scalar(arrow, read, pa.binary(), read_all, exactly(read_all, each_distinct(arrow, read)))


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


# The names of Kafka Connect's and Debezium's logical types for decimals.
CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"
VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"


def variable_decimal(unscaled: Scalar) -> Scalar:
    """A decimal sent as `scale` and `value`. Scales differ by row, so the column is text."""

    def read(value: Any) -> str:
        if type(value) is not dict:
            raise expected("an object", value)
        digits = unscaled.read(value.get("value"))
        return decimal_text(unscaled_decimal(digits, INT.read(value.get("scale"))))

    return Scalar(pa.string(), read)
