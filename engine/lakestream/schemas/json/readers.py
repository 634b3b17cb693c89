"""Reads JSON values into a column whose type is given: by the table, or by a hint.

A reader takes every value that means something of its type, so the text "12" is the number 12.
`writers` turns each type into JSON that its reader gives back unchanged.
"""

import base64
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from decimal import ROUND_HALF_UP, Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.policy import TimeUnit
from lakestream.schemas import json_text
from lakestream.schemas.columns import iso_text, scalars
from lakestream.schemas.columns.hints import DIGITS, JSON, Hint, Hints
from lakestream.schemas.columns.iso_text import DAY_MICROS
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.rescued import Cause, Inexact
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue, expected
from lakestream.schemas.json.values import JSON_TEXT, NUMBER

_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,400})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,9})?")
_LOOSE_NUMBER = re.compile(r"\s*[+-]?(?:[0-9]{1,400}(?:\.[0-9]*)?|\.[0-9]+)\s*")
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_TRUTHS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_ROUNDED = "the number has more digits than its column"
_LIMIT = Decimal("1e30")  # Beyond any integer or time, and small enough to compute with.

_Read = Callable[[Any], Any]


def reader_of(hint: Hint, members: Hints | None = None, *, faithful: bool = False) -> ColumnType:
    """Returns the column type for a hint. `members` are hints for the fields within it.

    If `faithful`, a value that changes its kind is also rescued, so that its JSON can be restored.
    """
    return _Readers(members or {}, faithful).of(hint, ())


class _Readers:
    def __init__(self, members: Hints, faithful: bool) -> None:
        self._members, self._faithful = members, faithful

    def of(self, hint: Hint, field: tuple[str, ...]) -> ColumnType:
        arrow = hint.type
        if pa.types.is_struct(arrow):
            return Struct(tuple(self._member(hint, field, m) for m in arrow), closed=True)
        if pa.types.is_map(arrow):
            item = self.of(hint._replace(type=arrow.item_type), field)
            return _Entries(_key(arrow.key_type), item)
        if pa.types.is_list(arrow):
            item = self.of(hint._replace(type=arrow.value_type), field)
            return List(item) if self._faithful else _OneOrMany(item)
        scalar = _scalar(hint)
        if self._faithful and arrow != JSON:
            return replace(scalar, read=partial(_faithfully, scalar))
        return scalar

    def _member(self, struct: Hint, field: tuple[str, ...], member: pa.Field) -> Field:
        name = field_name(member.name)
        if own := self._members.get(".".join((*field, name))):
            return Field(name, reader_of(own))
        return Field(name, self.of(struct._replace(type=member.type), (*field, name)))


class _OneOrMany(List):
    def read(self, value: Any) -> list[Any]:
        if type(value) is list:
            return super().read(value)
        try:
            return super().read([value])
        except Inexact as error:
            nearest = None if error.nearest is None or error.is_nested else [error.nearest]
            raise Inexact(error.problem, error.cause, nearest) from None


class _Entries(Map):
    def read(self, value: Any) -> list[tuple[Any, Any]]:
        try:
            return super().read(value)
        except Inexact as error:  # Its nearest value is an entry's, and not the map's.
            raise Inexact(error.problem, error.cause) from None


def _key(arrow: pa.DataType) -> Scalar:
    """A map's key. A number or a boolean has one spelling, so that no key occurs twice."""
    scalar = _scalar(Hint(arrow))
    if not (pa.types.is_integer(arrow) or pa.types.is_boolean(arrow)):
        return scalar

    def read(key: Any) -> Any:
        if str(result := scalar.read(key)).lower() != key:
            raise BadValue(f"the map's keys are of the type {arrow}")
        return result

    return Scalar(scalar.type, read)


def _scalar(hint: Hint) -> Scalar:
    arrow, types = hint.type, pa.types
    if arrow == JSON:
        return JSON_TEXT
    if types.is_boolean(arrow):
        return replace(scalars.BOOLEAN, read=_boolean)
    if types.is_integer(arrow):
        integer = scalars.INT if arrow == pa.int32() else scalars.LONG
        return replace(integer, read=_from_number(partial(_integer, integer)))
    if arrow == pa.float64():
        return replace(NUMBER, read=_from_number(NUMBER.read))
    if types.is_floating(arrow):
        return Scalar(pa.float32(), _from_number(_float))
    if types.is_decimal(arrow):
        decimal = scalars.decimal(arrow.precision, arrow.scale)
        return Scalar(decimal.type, _from_number(decimal.read))
    if types.is_temporal(arrow):
        return _temporal(arrow, hint.unit)
    if types.is_binary(arrow) or types.is_fixed_size_binary(arrow):
        return Scalar(pa.binary(), _binary)
    return replace(scalars.STRING, read=_text)


def _faithfully(scalar: Scalar, value: Any) -> Any:
    arrow, result = scalar.type, scalar.read(value)
    if pa.types.is_boolean(arrow):
        kinds: tuple[type, ...] = (bool,)
    elif pa.types.is_integer(arrow) or pa.types.is_floating(arrow) or pa.types.is_decimal(arrow):
        kinds = (str,) if value in _NOT_FINITE else (int, Decimal, float)
    else:
        kinds = (str,)
    if type(value) in kinds:
        return result
    nearest = None if type(value) in (dict, list) else result
    raise Inexact(expected(f"a value of the type {arrow}", value).problem, Cause.TYPE, nearest)


def _text(value: Any) -> str:
    if type(value) is str:
        return value
    return json_text.exact(value).strip('"')  # NaN is written as a string.


def _binary(value: Any) -> bytes:
    if type(value) is not str:
        raise expected("base64", value)
    try:
        return base64.b64decode(value, validate=True)
    except ValueError:
        raise BadValue("expected base64") from None


def _boolean(value: Any) -> bool:
    if type(value) is bool:
        return value
    if type(value) in (str, int) and (truth := _TRUTHS.get(str(value).lower())) is not None:
        return truth
    nearest = bool(value) if type(value) is int else None
    raise Inexact(expected("a boolean", value).problem, Cause.TYPE, nearest)


def _from_number(read: _Read) -> _Read:
    """Lets a reader of numbers take booleans, and numbers that are written as strings."""

    def read_any(value: Any) -> Any:
        if type(value) is bool:
            return read(int(value))
        if type(value) is not str:
            return read(value)
        if value in _NOT_FINITE:
            return read(float(value))
        if _JSON_NUMBER.fullmatch(value):
            return read(Decimal(value))
        nearest = None
        if _LOOSE_NUMBER.fullmatch(value):  # The number does not say how it was spelled.
            with suppress(BadValue):
                nearest = read(Decimal(value))
        raise Inexact(expected("a number", value).problem, Cause.TYPE, nearest)

    return read_any


def _integer(integer: Scalar, value: Any) -> Any:
    if type(value) is Decimal and -_LIMIT < value < _LIMIT:
        whole = value.to_integral_value(ROUND_HALF_UP)
        if whole != value:
            raise Inexact("expected an integer, found a fraction", Cause.TYPE, integer.read(whole))
    return integer.read(value)


def _float(value: Any) -> float:
    if type(value) is float:
        return value
    if type(value) is not int and type(value) is not Decimal:
        raise expected("a number", value)
    with np.errstate(over="ignore"):
        single = np.float32(Decimal(value))
    if not math.isfinite(single):
        raise Inexact("the number is too large for a float", Cause.RANGE)
    if Decimal(str(single)) != value and Decimal(repr(float(single))) != value:
        raise Inexact(_ROUNDED, Cause.RANGE, float(single))
    return float(single)


def _temporal(arrow: pa.DataType, unit: TimeUnit | None) -> Scalar:
    read_text: _Read
    if pa.types.is_date(arrow):
        iso, counted, read_text = scalars.ISO_DATE, scalars.DATE, _date
    elif pa.types.is_time(arrow):
        iso, counted, read_text = scalars.ISO_TIME, scalars.TIME_MICROS, scalars.ISO_TIME.read
    else:
        zoned = arrow.tz is not None
        iso = scalars.ISO_TIMESTAMP if zoned else scalars.ISO_LOCAL_TIMESTAMP
        counted = scalars.TIMESTAMP_MICROS if zoned else scalars.LOCAL_TIMESTAMP_MICROS
        read_text = partial(_moment, iso)
    is_date = counted is scalars.DATE
    # A count is multiplied by the first and divided by the second. Without a unit, a date is days.
    nanos = 10 ** (9 - DIGITS[unit]) if unit else 1
    step = (DAY_MICROS * 1000 if is_date else 1000) if unit else 1
    read_count = _from_number(partial(_count, counted, nanos, step))

    def read(value: Any) -> Any:
        if type(value) is str and not (unit and _JSON_NUMBER.fullmatch(value)):
            return read_text(value)
        if type(value) is bool or not (unit or is_date):
            raise expected("ISO text, as no hint gives a unit", value)
        return read_count(value)

    if unit is None:
        return replace(iso, read=read)

    def read_all(counts: pa.Array) -> pa.Array:
        scaled = pc.multiply_checked(counts, max(nanos // step, 1))
        whole = pc.divide(scaled, max(step // nanos, 1))
        if pc.not_equal(pc.multiply(whole, max(step // nanos, 1)), scaled).true_count:
            raise BadValue(scalars.TOO_FINE)
        return counted.read_array(whole)

    return Scalar(counted.type, read, pa.int64(), read_all)


def _count(counted: Scalar, factor: int, divisor: int, value: Any) -> Any:
    if type(value) is not int and type(value) is not Decimal:
        raise expected("a number or ISO text", value)
    whole, rest = divmod(math.floor(max(-_LIMIT, min(value, _LIMIT)) * factor), divisor)
    try:
        stored = counted.read(max(-(2**62), min(whole, 2**62)))
    except Inexact as error:
        raise Inexact(error.problem, error.cause, error.nearest) from None  # Rescues the number.
    if rest or whole * divisor != value * factor:
        if counted is scalars.DATE:
            raise Inexact("the date has a time of day", Cause.RANGE, stored)
        raise Inexact(scalars.TOO_FINE, Cause.FLOORED, stored)
    return stored


def _date(text: str) -> Any:
    if (moment := iso_text.parse_moment(text)) is None:
        return scalars.ISO_DATE.read(text)
    days, rest = divmod(moment.micros - (moment.offset or 0), DAY_MICROS)
    if rest or moment.is_floored or not scalars.FIRST_DAY <= days <= scalars.LAST_DAY:
        nearest = max(scalars.FIRST_DAY, min(days, scalars.LAST_DAY))
        raise Inexact("the date has a time of day", Cause.RANGE, nearest)
    return days


def _moment(iso: Scalar, text: str) -> Any:
    if iso_text.parse_date(text) is not None:
        text += "T00:00Z" if iso.type.tz else "T00:00"
    return iso.read(text)
