"""Defines the column types that only JSON needs, and the codec of a JSON value with a schema."""

import base64
from functools import partial
from typing import Any

import pyarrow as pa

from lakestream.schemas import json_text
from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.convert import Codec, checked_row, payload_codec
from lakestream.schemas.columns.types import ColumnType, Scalar, Struct
from lakestream.schemas.errors import BadValue
from lakestream.schemas.json.bulk import convert_json
from lakestream.schemas.json.numbers import WHOLE_DOUBLES, read_double

_read_doubles = partial(scalars.check_range, low=1 - WHOLE_DOUBLES, high=WHOLE_DOUBLES - 1)
NUMBER = Scalar(pa.float64(), read_double, pa.float64(), _read_doubles)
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
        row = checked_row(column_type)
        in_bulk = None if row.prepare else partial(convert_json, row)
        return Codec(row, json_text.parse, convert_all=in_bulk)
    return payload_codec(column_type, json_text.parse)
