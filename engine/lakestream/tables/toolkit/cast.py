"""Casts Arrow values to a table's types. A value is kept exactly, or its row gets an error."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.tables.sink import Path, Sink
from lakestream.tables.toolkit.columns import dotted, kind, leaves

Mask: TypeAlias = npt.NDArray[np.bool_]


class CastError(NamedTuple):
    """The rows that could not be cast for one reason. It is returned, not raised."""

    rows: Mask
    reason: str


_Result: TypeAlias = tuple[pa.Array, list[CastError]]


def mask_of(condition: pa.Array) -> Mask:
    """Convert a boolean array to a NumPy mask, in which null counts as false."""
    return np.asarray(condition.fill_null(False).to_numpy(zero_copy_only=False), dtype=bool)


def as_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one contiguous array, copying only if it has several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


@dataclass
class Caster:
    """Casts columns to a table's fields, within the sink's stored types and ranges."""

    sink: Sink
    refused: Mapping[Path, str] | None = None  # Why evolution left a column as it was, for errors.
    discard: bool = False  # A value for which the table has no column is dropped, and is no error.

    def table(self, rows: pa.Table, schema: pa.Schema) -> tuple[pa.Table, list[CastError]]:
        """Like `columns`, for all the columns of a table."""
        given = dict(zip(rows.column_names, rows.columns, strict=True))
        arrays, errors = self.columns(given, schema, len(rows))
        return pa.Table.from_arrays(arrays, schema=schema), errors

    def columns(
        self, given: Mapping[str, pa.Array], fields: Iterable[pa.Field], count: int, path: Path = ()
    ) -> tuple[list[pa.Array], list[CastError]]:
        """Return an array for each field, and the errors. A failed row's values are arbitrary."""
        arrays, errors, unmatched = [], [], dict(given)
        for field in fields:
            column = unmatched.pop(field.name, None)
            if column is None:
                column = pa.nulls(count, field.type)
            array, found = self._field(column, field, (*path, field.name))
            arrays.append(array)
            errors += found
        for name, column in unmatched.items():
            if column.null_count < count and not self.discard:
                reason = f"the table has no column {dotted((*path, name))}"
                errors.append(self._error(column.is_valid(), reason, (*path, name)))
        return arrays, errors

    def _field(self, column: pa.Array, field: pa.Field, path: Path) -> _Result:
        array, errors = self._array(column, field.type, path)
        if column.null_count and not field.nullable:
            reason = f"the column {dotted(path)} needs a value"
            errors.append(self._error(column.is_null(), reason, path))
        return array, errors

    def _array(self, column: pa.Array, type_: pa.DataType, path: Path) -> _Result:
        if column.type == type_ and not any(map(self.sink.stored_range, leaves(type_))):
            return column, []
        if column.null_count == len(column):
            return pa.nulls(len(column), type_), []
        array = as_array(column)
        nesting = kind(type_)
        if nesting != kind(array.type):
            return self._mismatch(array, type_, path)
        if nesting == "struct":
            return self._struct(array, type_, path)
        return self._leaf(array, type_, path) if nesting is None else self._list(array, type_, path)

    def _struct(self, array: pa.Array, type_: pa.DataType, path: Path) -> _Result:
        given = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        children, errors = self.columns(given, type_, len(array), path)
        present = mask_of(array.is_valid())
        return (
            pa.StructArray.from_arrays(children, fields=list(type_), mask=array.is_null()),
            [CastError(rows & present, reason) for rows, reason in errors],
        )

    def _list(self, array: pa.Array, type_: pa.DataType, path: Path) -> _Result:
        bounds = array.offsets.to_numpy()
        entries = array.values.slice(bounds[0], bounds[-1] - bounds[0])
        bounds = (bounds - bounds[0]).astype(np.int32)
        if kind(type_) == "map":
            keys, errors = self._array(entries.field(0), type_.key_type, (*path, "key"))
            if keys.null_count:
                return self._mismatch(array, type_, path)
            items, found = self._field(entries.field(1), type_.item_field, (*path, "value"))
            errors += found
            cast = pa.MapArray.from_arrays(bounds, keys, items, type_, mask=array.is_null())
        else:
            items, errors = self._field(entries, type_.value_field, (*path, "element"))
            cast = pa.ListArray.from_arrays(bounds, items, type_, mask=array.is_null())
        present = mask_of(array.is_valid())
        return cast, [
            CastError((np.diff(np.append(0, np.cumsum(rows))[bounds]) > 0) & present, reason)
            for rows, reason in errors
        ]

    def _leaf(self, array: pa.Array, type_: pa.DataType, path: Path) -> _Result:
        if not _related(array.type, type_) and self.sink.stored_type(array.type) != type_:
            return self._mismatch(array, type_, path)
        cast = array if array.type == type_ else cast_or_null(array, type_)
        lost = mask_of(array.is_valid()) & mask_of(cast.is_null())
        if pa.types.is_floating(array.type) and array.type != type_:
            back = cast_or_null(cast, array.type)
            lost |= mask_of(pc.not_equal(back, array)) & ~mask_of(pc.is_nan(array))
        if limits := self.sink.stored_range(type_):
            raw = cast.view(pa.int64() if type_.bit_width == 64 else pa.int32()).cast(pa.int64())
            lost |= mask_of(pc.or_(pc.less(raw, limits[0]), pc.greater(raw, limits[1])))
        if not lost.any():
            return cast, []
        reason = f"the value of {dotted(path)} cannot be stored exactly as {type_}"
        return cast, [self._error(pa.array(lost), reason, path)]

    def _mismatch(self, array: pa.Array, type_: pa.DataType, path: Path) -> _Result:
        theirs, ours = kind(array.type) or array.type, kind(type_) or type_
        reason = f"{dotted(path)} is {theirs} in the record and {ours} in the table"
        return pa.nulls(len(array), type_), [self._error(array.is_valid(), reason, path)]

    def _error(self, rows: pa.Array, reason: str, path: Path) -> CastError:
        why = (self.refused or {}).get(path)
        return CastError(mask_of(as_array(rows)), f"{reason} ({why})" if why else reason)


def cast_to_schema(rows: pa.Table, schema: pa.Schema, sink: Sink) -> pa.Table:
    """Cast rows to exactly the order and types of `schema`. Raises `TypeError` if any fails."""
    cast, errors = Caster(sink).table(rows, schema)
    for error in errors:
        if error.rows.any():
            raise TypeError(f"the table does not have the columns it was given: {error.reason}")
    return cast


def cast_or_null(array: pa.Array, type_: pa.DataType) -> pa.Array:
    """Cast an array, with null for each value that Arrow's checked cast refuses."""
    if pa.types.is_integer(array.type) and pa.types.is_decimal(type_):
        # Arrow judges this cast by the types alone.
        array = array.cast(pa.decimal128(20, 0))
    try:
        return array.cast(type_)
    except pa.ArrowNotImplementedError:
        return pa.nulls(len(array), type_)
    except pa.ArrowInvalid:
        if len(array) == 1:
            return pa.nulls(1, type_)
        halves = array[: len(array) // 2], array[len(array) // 2 :]
        return pa.concat_arrays([cast_or_null(half, type_) for half in halves])


def _related(given: pa.DataType, wanted: pa.DataType) -> bool:
    """Whether a value can mean the same in both types."""
    types = pa.types
    if types.is_timestamp(given) and types.is_timestamp(wanted):
        return (given.tz is None) == (wanted.tz is None)
    if types.is_decimal(given) and types.is_floating(wanted):
        return False
    families = (
        (types.is_integer, types.is_floating, types.is_decimal),
        (types.is_string, types.is_binary, types.is_large_string, types.is_large_binary),
        (types.is_binary, types.is_fixed_size_binary),
        (types.is_time,),
    )
    return given == wanted or any(
        all(any(test(type_) for test in family) for type_ in (given, wanted)) for family in families
    )
