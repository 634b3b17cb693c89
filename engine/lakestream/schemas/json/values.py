"""Defines the column types that only JSON needs, and the codec of a JSON value with a schema."""

import base64
import math
from decimal import Decimal
from functools import partial
from typing import Any

import pyarrow as pa

from lakestream.schemas import json_text
from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.convert import Codec, checked_row, payload_codec
from lakestream.schemas.columns.types import ColumnType, Scalar, Struct
from lakestream.schemas.errors import BadValue, expected
from lakestream.schemas.json.bulk import bulk_parser

_DOUBLE_DIGITS = 17
_WHOLE_DOUBLES = 2**53


def _read_number(value: Any) -> float:
    """Rounds a fraction of up to 17 digits to a double. Any other number must fit one exactly."""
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


_read_numbers = partial(scalars.check_range, low=1 - _WHOLE_DOUBLES, high=_WHOLE_DOUBLES - 1)
NUMBER = Scalar(pa.float64(), _read_number, pa.float64(), _read_numbers)
JSON_TEXT = Scalar(pa.string(), json_text.write)


def in_base64(scalar: Scalar) -> Scalar:
    """Lets a type that is encoded as bytes be read from base64, since JSON has no bytes."""

    def read(value: Any) -> Any:
        if type(value) is not str:
            return scalar.read(value)
        try:
            return scalar.read(base64.b64decode(value, validate=True))
        except ValueError:
            raise BadValue("expected base64") from None

    return Scalar(scalar.type, read, pa.string())


def typed_codec(column_type: ColumnType) -> Codec:
    """An object gives a column for each property; any other type gives the one payload column."""
    if isinstance(column_type, Struct):
        return Codec(checked_row(column_type), json_text.parse, bulk_parser(column_type))
    return payload_codec(column_type, json_text.parse)
