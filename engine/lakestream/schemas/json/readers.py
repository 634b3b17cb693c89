"""Reads JSON values into a column whose type is given: by the table, or by a hint."""

import pyarrow as pa

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.hints import JSON, Hint
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Struct
from lakestream.schemas.json.values import JSON_TEXT, NUMBER

_PRIMITIVES = scalars.BOOLEAN, scalars.STRING, scalars.INT, scalars.LONG, NUMBER
_TIMES = scalars.ISO_DATE, scalars.ISO_TIME, scalars.ISO_TIMESTAMP, scalars.ISO_LOCAL_TIMESTAMP
_BY_ARROW_TYPE = {scalar.type: scalar for scalar in (*_PRIMITIVES, *_TIMES)}


def reader_of(hint: Hint) -> ColumnType:
    """The column type that takes every JSON value which means something of the hint's type.

    So the text "12" is the number 12, and 12 the text "12". A struct's members are named as fields.
    """
    arrow = hint.type
    if arrow == JSON:
        return JSON_TEXT
    if pa.types.is_struct(arrow):
        members = (Field(field_name(m.name), reader_of(hint._replace(type=m.type))) for m in arrow)
        return Struct(tuple(members), closed=True)
    if pa.types.is_map(arrow):
        return Map(scalars.STRING, reader_of(hint._replace(type=arrow.item_type)))
    if pa.types.is_list(arrow):
        return List(reader_of(hint._replace(type=arrow.value_type)))
    if pa.types.is_decimal(arrow):
        return scalars.decimal(arrow.precision, arrow.scale)
    return _BY_ARROW_TYPE[arrow]
