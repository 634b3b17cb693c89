"""The types that only JSON has."""

import base64
import math
from decimal import Decimal
from typing import Any

import pyarrow as pa

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.convert import FixedCodec
from lakestream.schemas.columns.types import (
    PAYLOAD,
    Field,
    Scalar,
    Shape,
    Struct,
    checked_row,
    expected,
)
from lakestream.schemas.errors import BadValue
from lakestream.schemas.json import text
from lakestream.schemas.json.bulk import bulk_parser

_DOUBLE_DIGITS = 17
_WHOLE_DOUBLES = 2**53


def _read_number(value: Any) -> float:
    """A fraction of up to 17 digits means the nearest double. Any other number must be a double."""
    if type(value) is float:
        return value
    if type(value) is not int and type(value) is not Decimal:
        raise expected("a number", value)
    number = Decimal(value)
    double = float(number)
    digits = len(number.as_tuple().digits)
    if not number or (digits <= _DOUBLE_DIGITS and 1e-300 < abs(double) < _WHOLE_DOUBLES):
        return double
    if math.isfinite(double) and (
        number == Decimal(repr(double)) or number == Decimal(f"{double:.{digits - 1}e}")
    ):
        return double
    raise BadValue("a double cannot hold the number exactly")


def _read_numbers(array: pa.Array) -> pa.Array:
    return scalars.check_range(array, 1 - _WHOLE_DOUBLES, _WHOLE_DOUBLES - 1)


NUMBER = Scalar(pa.float64(), _read_number, pa.float64(), _read_numbers)
JSON_TEXT = Scalar(pa.string(), text.write)


def in_base64(scalar: Scalar) -> Scalar:
    """A type that is carried by bytes, for JSON, which has none."""

    def read(value: Any) -> Any:
        if type(value) is not str:
            return scalar.read(value)
        try:
            return scalar.read(base64.b64decode(value, validate=True))
        except ValueError:
            raise BadValue("expected base64") from None

    return Scalar(scalar.type, read, pa.string())


def typed_codec(shape: Shape) -> FixedCodec:
    """A schema of something other than an object gives one column."""
    if isinstance(shape, Struct):
        return FixedCodec(checked_row(shape), text.parse, bulk_parser(shape))
    row = Struct((Field(PAYLOAD, shape),), prepare=lambda value: {PAYLOAD: value})
    return FixedCodec(checked_row(row), text.parse)
