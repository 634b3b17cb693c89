"""Gives the logical types of Kafka Connect and Debezium their columns, whatever the converter.

A logical type that is not named here keeps the type in which it is encoded.
"""

import re
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.bulk_rescue import each_distinct, either, exactly
from lakestream.schemas.columns.iso_text import parse_date
from lakestream.schemas.columns.rescued import Cause, Inexact
from lakestream.schemas.columns.types import Scalar


def _with_infinities(plain: Scalar, positive: list[int], negative: list[int]) -> Scalar:
    """Knows the counts that Debezium sends for PostgreSQL's infinities. None is in range."""
    first, last = scalars.FIRST_MICROSECOND, scalars.LAST_MICROSECOND
    if plain.type == pa.date32():
        first, last = scalars.FIRST_DAY, scalars.LAST_DAY
    meanings = dict.fromkeys(positive, (last, "infinity"))
    meanings |= dict.fromkeys(negative, (first, "-infinity"))
    sentinels = pa.array(meanings.keys(), pa.int64())

    def read(value: Any) -> Any:
        if type(value) is int and value in meanings:
            raise Inexact(scalars.OUTSIDE_YEARS, Cause.RANGE, *meanings[value])
        return plain.read(value)

    def is_finite(array: pa.Array) -> pa.Array:
        return pc.invert(pc.is_in(array, sentinels))

    assert plain.rescue_all
    mixed = either(is_finite, plain.rescue_all, each_distinct(plain.type, read))
    return replace(plain, read=read, rescue_all=exactly(plain.read_array, mixed))


def _days_of(infinity: str) -> list[int]:
    """Debezium cuts the days to 32 bits, so that even those of `infinity` are negative."""
    days = (parse_date(text) or 0 for text in scalars.INFINITE_DATES[infinity])
    return [(each + 2**31) % 2**32 - 2**31 for each in days]


_DATE = _with_infinities(scalars.DATE, _days_of("infinity"), _days_of("-infinity"))
_POSITIVE, _NEGATIVE = 9_223_372_036_825_200_000, -9_223_372_036_832_400_000


def _timestamp(plain: Scalar) -> Scalar:
    positive = [_POSITIVE, _POSITIVE // 1000, 2**63 - 1]
    return _with_infinities(plain, positive, [_NEGATIVE, _NEGATIVE // 1000, -(2**63)])


# Each name's type, and the plain type that an Avro schema may declare beside the name.
_TYPES: dict[str, tuple[Scalar, Scalar | None]] = {
    "org.apache.kafka.connect.data.Date": (_DATE, scalars.DATE),
    "org.apache.kafka.connect.data.Time": (scalars.TIME_MILLIS, None),
    "org.apache.kafka.connect.data.Timestamp": (
        _timestamp(scalars.TIMESTAMP_MILLIS),
        scalars.TIMESTAMP_MILLIS,
    ),
    "io.debezium.time.Date": (_DATE, scalars.DATE),
    "io.debezium.time.Time": (scalars.TIME_MILLIS, None),
    "io.debezium.time.MicroTime": (scalars.TIME_MICROS, None),
    "io.debezium.time.Timestamp": (_timestamp(scalars.LOCAL_TIMESTAMP_MILLIS), None),
    "io.debezium.time.MicroTimestamp": (_timestamp(scalars.LOCAL_TIMESTAMP_MICROS), None),
    "io.debezium.time.ZonedTimestamp": (scalars.ISO_TIMESTAMP, None),
}
_ENCODINGS = scalars.INT, scalars.LONG, scalars.STRING


def connect_type(name: Any, parameters: Any, base: Scalar) -> Scalar:
    """The logical type of that name if it is encoded as `base` is; otherwise `base`."""
    if name == scalars.CONNECT_DECIMAL and base is scalars.BINARY and type(parameters) is dict:
        scale = str(parameters.get("scale"))
        precision = str(parameters.get("connect.decimal.precision", scalars.MAX_PRECISION))
        if re.fullmatch("-?[0-9]{1,9} [0-9]{1,9}", f"{scale} {precision}"):
            return scalars.decimal(int(precision), int(scale))
    if type(name) is not str or name not in _TYPES:
        return base
    logical, plain = _TYPES[name]
    is_encoding = base.type in (each.type for each in _ENCODINGS)
    fits = base is plain or (is_encoding and logical.bulk_type == base.bulk_type)
    return logical if fits else base
