"""Infers the columns of plain JSON: from the table, or else from the first value with a type.

Column types are immutable, and what a record would add is adopted only if the whole record fits.
So a bad record adds no column and changes no type.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from lakestream.schemas import json_text
from lakestream.schemas.columns import scalars, types
from lakestream.schemas.columns.convert import Codec, DecodedSlice, convert
from lakestream.schemas.columns.decoded import RawValues
from lakestream.schemas.columns.hints import Rules
from lakestream.schemas.columns.names import ROW_IMAGES, field_name, value_columns
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue, expected
from lakestream.schemas.json.bulk import bulk_parser
from lakestream.schemas.json.values import NUMBER
from lakestream.schemas.limits import MAX_COLUMN_DEPTH, MAX_INFERRED_COLUMNS


def _all_null(array: pa.Array) -> pa.Array:
    if array.null_count < len(array):
        raise BadValue("a value shows a type")
    return array


# The type of a field that has held only nulls so far.
_UNTYPED = Scalar(pa.bool_(), scalars.unchanged, pa.bool_(), _all_null)
# A new field that has held only integers: a fraction still makes it a double.
_NEW_INTEGER = replace(scalars.LONG)
_EMPTY = Struct((), closed=True)
_TOO_WIDE = f"its new fields would take the table past {MAX_INFERRED_COLUMNS} columns"

_BY_PYTHON_TYPE: dict[type, ColumnType] = {
    bool: scalars.BOOLEAN,
    str: scalars.STRING,
    int: _NEW_INTEGER,
    dict: _EMPTY,
    list: List(_UNTYPED),
}
_PRIMITIVES = scalars.BOOLEAN, scalars.STRING, scalars.INT, scalars.LONG, NUMBER
_TIMES = scalars.ISO_DATE, scalars.ISO_TIME, scalars.ISO_TIMESTAMP, scalars.ISO_LOCAL_TIMESTAMP
_BY_ARROW_TYPE = {scalar.type: scalar for scalar in (*_PRIMITIVES, *_TIMES)}


def infer(
    values: RawValues, columns: pa.Schema | None, envelope: bool, rules: Rules
) -> list[DecodedSlice]:
    inferring = _InferringCodec(_struct_of(value_columns(columns)), envelope)
    parts = convert(inferring, values)
    fixed = Codec(inferring.row_type, json_text.parse, inferring.parse_all)
    final = _drop_untyped(fixed.row_type) or _EMPTY
    result = []
    for part in parts:
        if (_drop_untyped(part.row_type) or _EMPTY).type == final.type:
            result.append(part)
            continue
        # Its rows predate the final types: read them again, and keep its nulls and bad records.
        early = values.take(np.searchsorted(values.positions, part.positions))
        result += convert(fixed, early)
        result.append(replace(part, positions=part.positions[:0], rows=pa.array([], final.type)))
    return [replace(part, row_type=final, rows=_select(part.rows, final)) for part in result]


class _InferringCodec(Codec):
    def __init__(self, row: Struct, envelope: bool) -> None:
        self._envelope = envelope
        self._adopt(row, _EMPTY)

    def _adopt(self, row: Struct, event: Struct) -> None:
        self._row, self._event = row, event
        images = tuple(Field(image, row) for image in ROW_IMAGES)
        self.row_type = Struct(images + event.fields, closed=True) if self._envelope else row
        vars(self).pop("parse_all", None)  # It is built again when it is next needed.

    @cached_property
    def parse_all(self) -> Callable[[pa.Array], pa.Array] | None:  # type: ignore[override]
        return bulk_parser(self.row_type)

    def parse(self, data: bytes) -> Any:
        value = json_text.parse(data)
        if value is None:
            return None
        row, event = self._row, self._event
        if self._envelope and type(value) is dict:
            rest = {name: item for name, item in value.items() if name not in ROW_IMAGES}
            event = _widen_struct(event, rest, 0)
            for image in ROW_IMAGES:
                if value.get(image) is not None:
                    row = _widen_struct(row, value[image], 0)
        else:
            row = _widen_struct(row, value, 0)
        if row is not self._row or event is not self._event:
            for new, old in (row, self._row), (event, self._event):
                if new.width > max(MAX_INFERRED_COLUMNS, old.width):
                    raise BadValue(_TOO_WIDE)
            self._adopt(row, event)
        return value


def _widen(column_type: ColumnType, value: Any, depth: int) -> ColumnType:
    """Returns the type that also holds `value`: the same object if it already does."""
    if value is None:
        return column_type
    if depth > MAX_COLUMN_DEPTH:
        raise BadValue(f"the value is nested more than {MAX_COLUMN_DEPTH} deep")
    if column_type is _UNTYPED or column_type is _NEW_INTEGER:
        shown = _BY_PYTHON_TYPE.get(type(value), NUMBER)
        if column_type is _UNTYPED or shown is NUMBER:
            column_type = shown
    if isinstance(column_type, Struct):
        return _widen_struct(column_type, value, depth)
    if isinstance(column_type, Scalar):
        column_type.read(value)
        return column_type
    if type(value) is not (list if isinstance(column_type, List) else dict):
        raise expected("an array" if isinstance(column_type, List) else "an object", value)
    item = column_type.item
    for element in value.values() if isinstance(value, dict) else value:
        item = _widen(item, element, depth + 1)
    return column_type if item is column_type.item else replace(column_type, item=item)


def _widen_struct(struct: Struct, value: Any, depth: int) -> Struct:
    if type(value) is not dict:
        raise expected("an object", value)
    known = struct.by_name
    changed: dict[str, Field] = {}
    added = 0
    for name, item in value.items():
        member = known.get(name)
        try:
            wider = _widen(member.column_type if member else _UNTYPED, item, depth + 1)
        except BadValue as error:
            raise error.within(name) from None
        if member is None or wider is not member.column_type:
            changed[name] = Field(name, wider)
            added += member is None
            if added and len(known) + added > MAX_INFERRED_COLUMNS:
                raise BadValue(_TOO_WIDE)
    return Struct(tuple((known | changed).values()), closed=True) if changed else struct


def _struct_of(columns: list[pa.Field]) -> Struct:
    fields: dict[str, Field] = {}
    for column in columns:
        name = field_name(column.name)
        fields.setdefault(name, Field(name, _type_of(column.type)))
    return Struct(tuple(fields.values()), closed=True)


def _type_of(arrow: pa.DataType) -> ColumnType:
    if pa.types.is_struct(arrow):
        return _struct_of(list(arrow))
    if pa.types.is_map(arrow) and arrow.key_type == pa.string():
        return Map(scalars.STRING, _type_of(arrow.item_type))
    if pa.types.is_list(arrow):
        return List(_type_of(arrow.value_type))
    if pa.types.is_decimal(arrow):
        return scalars.decimal(arrow.precision, arrow.scale)
    return _BY_ARROW_TYPE.get(arrow, _UNTYPED)


def _drop_untyped(column_type: ColumnType) -> Any:
    """The type without the members that are still untyped, or None if nothing is left."""
    if isinstance(column_type, Scalar):
        return None if column_type is _UNTYPED else column_type
    if isinstance(column_type, Struct):
        typed = [(member.name, _drop_untyped(member.column_type)) for member in column_type.fields]
        fields = tuple(Field(name, kept) for name, kept in typed if kept)
        return Struct(fields) if fields else None
    item = _drop_untyped(column_type.item)
    return item and replace(column_type, item=item)


def _select(array: pa.Array, kept: ColumnType) -> pa.Array:
    if array.type == kept.type or isinstance(kept, Scalar):
        return array
    mask = types.null_mask(array)
    if isinstance(kept, List):
        return pa.ListArray.from_arrays(array.offsets, _select(array.values, kept.item), mask=mask)
    if isinstance(kept, Map):
        items = _select(array.items, kept.item)
        return pa.MapArray.from_arrays(array.offsets, array.keys, items, mask=mask)
    if not kept.fields:
        return pa.array([()] * len(array), kept.type)
    columns = [_select(array.field(member.name), member.column_type) for member in kept.fields]
    return pa.StructArray.from_arrays(columns, fields=list(kept.type), mask=mask)
