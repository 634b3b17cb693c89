"""Plain JSON: a column takes its type from the table, or else from the first value that shows one.

Shapes are immutable, and a record's lesson is kept only if the whole record fits. So a bad record
adds no column and changes no type.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.convert import FixedCodec, Piece, convert
from lakestream.schemas.columns.names import ROW_IMAGES, field_name, value_columns
from lakestream.schemas.columns.types import (
    Field,
    List,
    Map,
    Scalar,
    Shape,
    Struct,
    expected,
    null_mask,
    width,
)
from lakestream.schemas.confluent_framing import Values
from lakestream.schemas.errors import BadValue
from lakestream.schemas.json import text
from lakestream.schemas.json.bulk import bulk_parser
from lakestream.schemas.json.values import NUMBER
from lakestream.schemas.limits import MAX_COLUMN_DEPTH, MAX_INFERRED_COLUMNS


def _all_null(array: pa.Array) -> pa.Array:
    if array.null_count < len(array):
        raise BadValue("a value shows a type")
    return array


# Only nulls so far.
_WAITING = Scalar(pa.bool_(), scalars.unchanged, pa.bool_(), _all_null)
# Only integers so far, and not yet a column of the table: a fraction still makes it a double.
_NEW_INTEGER = replace(scalars.LONG)
_EMPTY = Struct((), closed=True)

_FIRST_SHAPES: dict[type, Shape] = {
    bool: scalars.BOOLEAN,
    str: scalars.STRING,
    int: _NEW_INTEGER,
    dict: _EMPTY,
    list: List(_WAITING),
}
_COLUMN_SHAPES = {
    scalar.type: scalar
    for scalar in (
        scalars.BOOLEAN,
        scalars.STRING,
        scalars.INT,
        scalars.LONG,
        NUMBER,
        scalars.ISO_DATE,
        scalars.ISO_TIME,
        scalars.ISO_TIMESTAMP,
        scalars.ISO_LOCAL_TIMESTAMP,
    )
}


def infer(values: Values, columns: pa.Schema | None, envelope: bool) -> list[Piece]:
    learner = _Learner(_struct_of(value_columns(columns)), envelope)
    pieces = convert(learner, values.data, values.positions)
    settled = FixedCodec(learner.shape, text.parse, learner.parse_all)
    final = _typed_part(settled.shape) or _EMPTY
    result = []
    for piece in pieces:
        if (_typed_part(piece.shape) or _EMPTY).type == final.type:
            result.append(piece)
            continue
        # Read before the types were known: read its rows again, and keep its other findings.
        early = values.take(np.searchsorted(values.positions, piece.positions))
        result += convert(settled, early.data, early.positions)
        result.append(replace(piece, positions=piece.positions[:0], rows=pa.array([], final.type)))
    return [replace(piece, shape=final, rows=_select(piece.rows, final)) for piece in result]


class _Learner:
    def __init__(self, row: Struct, envelope: bool) -> None:
        self._envelope = envelope
        self._adopt(row, _EMPTY)

    def _adopt(self, row: Struct, event: Struct) -> None:
        self._row, self._event = row, event
        images = tuple(Field(image, row) for image in ROW_IMAGES)
        self.shape = Struct(images + event.fields, closed=True) if self._envelope else row
        self._bulk: list[Callable[[pa.Array], pa.Array] | None] = []

    @property
    def parse_all(self) -> Callable[[pa.Array], pa.Array] | None:
        self._bulk = self._bulk or [bulk_parser(self.shape)]
        return self._bulk[0]

    def parse(self, data: bytes) -> Any:
        value = text.parse(data)
        if value is None:
            return None
        row, event = self._row, self._event
        if self._envelope and type(value) is dict:
            rest = {name: item for name, item in value.items() if name not in ROW_IMAGES}
            event = _learn_struct(event, rest, 0)
            for image in ROW_IMAGES:
                if value.get(image) is not None:
                    row = _learn_struct(row, value[image], 0)
        else:
            row = _learn_struct(row, value, 0)
        if row is not self._row or event is not self._event:
            for new, old in (row, self._row), (event, self._event):
                if width(new) > max(MAX_INFERRED_COLUMNS, width(old)):
                    raise _too_many_columns()
            self._adopt(row, event)
        return value


def _learn(shape: Shape, value: Any, depth: int) -> Shape:
    """The shape that also holds `value`; the same object if it already does."""
    if value is None:
        return shape
    if depth > MAX_COLUMN_DEPTH:
        raise BadValue(f"the value is nested more than {MAX_COLUMN_DEPTH} deep")
    if shape is _WAITING or shape is _NEW_INTEGER:
        shown = _FIRST_SHAPES.get(type(value), NUMBER)
        if shape is _WAITING or shown is NUMBER:
            shape = shown
    if isinstance(shape, Struct):
        return _learn_struct(shape, value, depth)
    if isinstance(shape, Scalar):
        shape.read(value)
        return shape
    if type(value) is not (list if isinstance(shape, List) else dict):
        raise expected("an array" if isinstance(shape, List) else "an object", value)
    item = shape.item
    for element in value.values() if isinstance(value, dict) else value:
        item = _learn(item, element, depth + 1)
    return shape if item is shape.item else replace(shape, item=item)


def _learn_struct(shape: Struct, value: Any, depth: int) -> Struct:
    if type(value) is not dict:
        raise expected("an object", value)
    known = shape.by_name
    changed: dict[str, Field] = {}
    added = 0
    for name, item in value.items():
        member = known.get(name)
        try:
            learnt = _learn(member.shape if member else _WAITING, item, depth + 1)
        except BadValue as error:
            raise error.within(name) from None
        if member is None or learnt is not member.shape:
            changed[name] = Field(name, learnt)
            added += member is None
            if added and len(known) + added > MAX_INFERRED_COLUMNS:
                raise _too_many_columns()
    return Struct(tuple((known | changed).values()), closed=True) if changed else shape


def _too_many_columns() -> BadValue:
    return BadValue(f"its new fields would take the table past {MAX_INFERRED_COLUMNS} columns")


def _struct_of(columns: list[pa.Field]) -> Struct:
    fields: dict[str, Field] = {}
    for column in columns:
        name = field_name(column.name)
        fields.setdefault(name, Field(name, _shape_of(column.type)))
    return Struct(tuple(fields.values()), closed=True)


def _shape_of(arrow: pa.DataType) -> Shape:
    if pa.types.is_struct(arrow):
        return _struct_of(list(arrow))
    if pa.types.is_map(arrow) and arrow.key_type == pa.string():
        return Map(scalars.STRING, _shape_of(arrow.item_type))
    if pa.types.is_list(arrow):
        return List(_shape_of(arrow.value_type))
    if pa.types.is_decimal(arrow):
        return scalars.decimal(arrow.precision, arrow.scale)
    return _COLUMN_SHAPES.get(arrow, _WAITING)


def _typed_part(shape: Shape) -> Any:
    """The shape without the members that still wait for a type; None if nothing is left."""
    if isinstance(shape, Scalar):
        return None if shape is _WAITING else shape
    if isinstance(shape, Struct):
        parts = [(member.name, _typed_part(member.shape)) for member in shape.fields]
        fields = tuple(Field(name, part) for name, part in parts if part)
        return Struct(fields) if fields else None
    item = _typed_part(shape.item)
    return item and replace(shape, item=item)


def _select(array: pa.Array, part: Shape) -> pa.Array:
    if array.type == part.type or isinstance(part, Scalar):
        return array
    mask = null_mask(array)
    if isinstance(part, List):
        return pa.ListArray.from_arrays(array.offsets, _select(array.values, part.item), mask=mask)
    if isinstance(part, Map):
        items = _select(array.items, part.item)
        return pa.MapArray.from_arrays(array.offsets, array.keys, items, mask=mask)
    if not part.fields:
        return pa.array([()] * len(array), part.type)
    columns = [_select(array.field(member.name), member.shape) for member in part.fields]
    return pa.StructArray.from_arrays(columns, fields=list(part.type), mask=mask)
