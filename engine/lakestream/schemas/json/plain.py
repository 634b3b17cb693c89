"""Defines the column types of JSON's own scalars, and what they make of a value of another kind.

Such a stray value is always rescued. Its column has it too where its meaning is evident.
"""

import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from typing import Any

import pyarrow as pa

from lakestream.schemas import json_text
from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.rescued import Cause, Inexact
from lakestream.schemas.columns.types import Scalar
from lakestream.schemas.errors import BadValue, expected
from lakestream.schemas.json.numbers import JSON_NUMBER, read_double

_is_number = re.compile(JSON_NUMBER).fullmatch


class Plain(Scalar):
    """A type of this module. The bulk reader knows their rules, and so rescues in bulk."""


def _read_text(value: Any) -> str:
    if type(value) is str:
        return value
    text = None if type(value) in (dict, list) else json_text.exact(value).strip('"')
    raise Inexact(expected("a string", value).problem, Cause.TYPE, text)


def _read_number(scalar: Scalar, value: Any) -> Any:
    try:
        return scalar.read(value)
    except BadValue as error:
        if type(value) is not str or not _is_number(value):
            raise
        problem, nearest = error.problem, None
    with suppress(BadValue):
        try:
            nearest = scalar.read(Decimal(value))
        except Inexact as error:
            nearest = error.nearest
    raise Inexact(problem, Cause.TYPE, nearest)


def _number(scalar: Scalar, bulk_type: pa.DataType | None) -> Plain:
    return Plain(scalar.type, partial(_read_number, scalar), bulk_type, scalar.read_all)


BOOLEAN = Plain(pa.bool_(), scalars.BOOLEAN.read, pa.bool_(), scalars.unchanged)
STRING = Plain(pa.string(), _read_text, pa.string(), scalars.unchanged)
INT = _number(scalars.INT, pa.int64())
LONG = _number(replace(scalars.LONG, read_all=scalars.unchanged), pa.int64())
DOUBLE = _number(Scalar(pa.float64(), read_double, read_all=scalars.unchanged), pa.float64())
BY_ARROW_TYPE = {scalar.type: scalar for scalar in (BOOLEAN, STRING, INT, LONG, DOUBLE)}


@cache
def decimal(precision: int, scale: int) -> Plain:
    return _number(scalars.decimal(precision, scale), None)
