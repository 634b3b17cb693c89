"""Casts Arrow values to a table's types. A value that would not survive exactly is rescued."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.policy import TimeUnit
from lakestream.schemas import json_text
from lakestream.schemas.columns.hints import JSON, Hint, Hints, members_of
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.rescue import Rescuer
from lakestream.schemas.columns.rescued import Cause, Rescued
from lakestream.schemas.columns.types import ColumnType, null_mask
from lakestream.schemas.errors import BadValue
from lakestream.schemas.json.readers import reader_of
from lakestream.schemas.json.writers import counts_of, json_of, text_of
from lakestream.tables.sink import Path, Sink
from lakestream.tables.toolkit.columns import kind, leaves
from lakestream.tables.toolkit.type_changes import union_member

Mask: TypeAlias = npt.NDArray[np.bool_]
_Result: TypeAlias = tuple[pa.Array, list[Rescued]]


def mask_of(condition: pa.Array) -> Mask:
    """Convert a boolean array to a NumPy mask, in which null counts as false."""
    return np.asarray(condition.fill_null(False).to_numpy(zero_copy_only=False), dtype=bool)


def as_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one contiguous array, copying only if it has several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def rescued_where(chosen: pa.Array, values: pa.Array, cause: Cause, problem: str) -> list[Rescued]:
    rows = np.flatnonzero(mask_of(as_array(chosen)))
    texts = json_of(as_array(values).take(rows)).fill_null("null") if len(rows) else None
    return [] if texts is None else [Rescued(rows, texts, cause, problem)]


@dataclass
class Caster:
    """Casts columns to a table's fields, within the sink's stored types and ranges."""

    sink: Sink
    refused: Mapping[Path, str] | None = None  # Why evolution left a column as it was.
    discard: bool = False  # A value for which the table has no column is dropped, not rescued.
    hints: Hints = field(default_factory=dict)
    faithful: bool = False  # For plain JSON: see `reader_of`.
    units: Mapping[str, TimeUnit] = field(default_factory=dict)  # See `Lineage.units`.

    def table(self, rows: pa.Table, schema: pa.Schema) -> tuple[pa.Table, list[Rescued]]:
        """Like `columns`, for all the columns of a table."""
        given = dict(zip(rows.column_names, rows.columns, strict=True))
        arrays, rescued = self.columns(given, schema, len(rows))
        return pa.Table.from_arrays(arrays, schema=schema), rescued

    def columns(
        self,
        given: Mapping[str, pa.Array],
        fields: Iterable[pa.Field],
        count: int,
        path: Path = (),
        names: tuple[str, ...] = (),
    ) -> tuple[list[pa.Array], list[Rescued]]:
        """Return an array for each field, and what they lack.

        The cause `MISSING` marks a null in a field that forbids it. That row cannot be stored.
        """
        arrays, unmatched = [], dict(given)
        rescued: list[Rescued] = []
        for member in fields:
            column, name = unmatched.pop(member.name, None), field_name(member.name)
            if column is None:
                column = pa.nulls(count, member.type)
            array, found = self._field(column, member, (*path, member.name), (*names, name))
            arrays.append(array)
            rescued += (each.within(name) for each in found)
        for name, column in unmatched.items():
            if column.null_count < count and not self.discard:
                problem = self._explained("it has no column", (*path, name))
                found = rescued_where(column.is_valid(), column, Cause.NO_COLUMN, problem)
                rescued += (each.within(field_name(name)) for each in found)
        return arrays, rescued

    def _field(self, column: pa.Array, to: pa.Field, path: Path, names: tuple[str, ...]) -> _Result:
        array, rescued = self._array(column, to.type, path, names)
        if array.null_count and not to.nullable:
            problem = self._explained("its column needs a value", path)
            rescued += rescued_where(array.is_null(), array, Cause.MISSING, problem)
        return array, rescued

    def _array(
        self, column: pa.Array, type_: pa.DataType, path: Path, names: tuple[str, ...]
    ) -> _Result:
        if column.type == type_ and not any(map(self.sink.stored_range, leaves(type_))):
            return column, []
        if column.null_count == len(column):
            return pa.nulls(len(column), type_), []
        array, nesting = as_array(column), kind(type_)
        hint = self.hints.get(".".join(names))
        if nesting is None:
            if hint is None and (unit := self.units.get(".".join(names))):
                if pa.types.is_integer(array.type):
                    hint = Hint(pa.time64("us") if type_ == pa.string() else type_, unit)
                elif pa.types.is_integer(type_):
                    hint = Hint(type_, unit)
            return self._leaf(array, type_, hint, path)
        if not self.faithful and (member := union_member(type_, array.type)):
            union = pa.StructArray.from_arrays([array], [member], mask=null_mask(array))
            return self._struct(union, type_, path, names)
        if nesting == kind(array.type) == "struct":
            return self._struct(array, type_, path, names)
        if nesting == kind(array.type) and (nesting == "list" or _same_keys(array.type, type_)):
            return self._list(array, type_, path, names)
        faithful = self.faithful and hint is None
        wanted = Hint(type_, hint and hint.unit)
        reader = reader_of(wanted, members_of(self.hints, names), faithful=faithful)
        texts = json_of(array) if faithful else _with_embedded_json(array, type_)
        read, rescued = read_json(texts, reader)
        result, more = self._array(named_as(read, type_), type_, path, names)
        return result, [*self._all_explained(rescued, path), *more]

    def _struct(
        self, array: pa.Array, type_: pa.DataType, path: Path, names: tuple[str, ...]
    ) -> _Result:
        given = dict(zip((member.name for member in array.type), array.flatten(), strict=True))
        children, rescued = self.columns(given, type_, len(array), path, names)
        present = mask_of(array.is_valid())
        return (
            pa.StructArray.from_arrays(children, fields=list(type_), mask=array.is_null()),
            [each.part(present[each.rows]) for each in rescued],
        )

    def _list(
        self, array: pa.Array, type_: pa.DataType, path: Path, names: tuple[str, ...]
    ) -> _Result:
        bounds = array.offsets.to_numpy()
        entries = array.values.slice(bounds[0], bounds[-1] - bounds[0])
        bounds = (bounds - bounds[0]).astype(np.int32)
        if kind(type_) == "map":
            keys, at = entries.field(0).cast(type_.key_type), (*path, "value")
            items, rescued = self._field(entries.field(1), type_.item_field, at, names)
            cast = pa.MapArray.from_arrays(bounds, keys, items, type_, mask=array.is_null())
        else:
            items, rescued = self._field(entries, type_.value_field, (*path, "element"), names)
            cast = pa.ListArray.from_arrays(bounds, items, type_, mask=array.is_null())
        return cast, [each.within_items(cast) for each in rescued]

    def _leaf(self, array: pa.Array, type_: pa.DataType, hint: Hint | None, path: Path) -> _Result:
        rescued: list[Rescued] = []
        # The hint's type may be stored as another, as a time is as text.
        if hint and hint.primitive != JSON and self.sink.hinted_type(hint.primitive) == type_:
            array, rescued = _converted(array, Hint(hint.primitive, hint.unit), hinted=True)
        wanted = Hint(type_, hint and hint.unit)
        cast, more = _converted(array, wanted, faithful=self.faithful and hint is None)
        if limits := self.sink.stored_range(type_):
            raw = cast.view(pa.int64() if type_.bit_width == 64 else pa.int32())
            nearest = pc.if_else(raw.is_valid(), clamped(raw, *limits), raw).cast(raw.type)
            problem = "the value is outside the years that the table can hold"
            more += rescued_where(pc.not_equal(raw, nearest), array, Cause.RANGE, problem)
            cast = nearest.view(type_)
        return cast, self._all_explained([*rescued, *more], path)

    def _explained(self, problem: str, path: Path) -> str:
        why = (self.refused or {}).get(path)
        return f"{problem} ({why})" if why else problem

    def _all_explained(self, rescued: list[Rescued], path: Path) -> list[Rescued]:
        return [each.because(self._explained(each.problem, path)) for each in rescued]


def clamped(numbers: pa.Array, low: int, high: int) -> pa.Array:
    return pc.min_element_wise(pc.max_element_wise(numbers, low), high)


def read_json(texts: pa.Array, reader: ColumnType) -> _Result:
    """Read JSON texts into the reader's type."""
    rescuer = Rescuer()
    values = [
        None if text is None else rescuer.read(reader, json_text.parse(text), row)
        for row, text in enumerate(texts.view(pa.binary()).to_pylist())
    ]
    return pa.array(values, reader.type), rescuer.rescued()


def _with_embedded_json(array: pa.Array, type_: pa.DataType) -> pa.Array:
    """Like `json_of`, but text that is the JSON of an array or object stands for that."""
    texts = json_of(array)
    if array.type != pa.string():
        return texts
    wanted = list if kind(type_) == "list" else dict

    def embedded(text: str | None) -> str | None:
        with suppress(BadValue):
            if text and type(value := json_text.parse(text.encode())) is wanted:
                return json_text.exact(value)
        return None

    return pc.coalesce(pa.array(map(embedded, array.to_pylist()), pa.string()), texts)


def named_as(array: pa.Array, type_: pa.DataType) -> pa.Array:
    """Give what a reader made of `type_` the names of its columns in place of the fields'."""

    def named(read: pa.DataType, like: pa.DataType) -> pa.DataType:
        if kind(read) != kind(like):
            return read
        if kind(read) == "struct":
            return pa.struct(
                (b.name, named(a.type, b.type)) for a, b in zip(read, like, strict=True)
            )
        if kind(read) == "map":
            return pa.map_(read.key_type, named(read.item_type, like.item_type))
        return pa.list_(named(read.value_type, like.value_type)) if kind(read) else read

    return array.view(named(array.type, type_))


def cast_to_schema(rows: pa.Table, schema: pa.Schema, sink: Sink) -> pa.Table:
    """Cast rows to exactly the order and types of `schema`. Raises `TypeError` if any fails."""
    cast, rescued = Caster(sink).table(rows, schema)
    for each in rescued:
        if len(each.rows):
            raise TypeError(f"the table does not have the columns it was given: {each.reason}")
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


def _converted(
    array: pa.Array, to: Hint, *, hinted: bool = False, faithful: bool = False
) -> _Result:
    """Convert values to a type without members: by Arrow where it is exact, else through JSON."""
    given, types = array.type, pa.types
    if given == to.type:
        return array, []
    if _is_bytes(given) and _is_bytes(to.type) and not (hinted and types.is_binary(to.type)):
        return _cast_exactly(array, to.type)
    if types.is_string(to.type) and not faithful:
        return json_of(array) if kind(given) else text_of(array), []
    reader = reader_of(to, faithful=faithful)
    if types.is_integer(to.type) and types.is_temporal(given) and to.unit:
        return read_json(counts_of(array, to.unit), reader)
    if types.is_integer(to.type) and types.is_date32(given):
        return _converted(array.view(pa.int32()), to)
    try:
        if _arrow_is_exact(given, to.type):
            wide = types.is_integer(given) and types.is_decimal(to.type)
            return (array.cast(pa.decimal128(20, 0)) if wide else array).cast(to.type), []
        if getattr(reader, "bulk_type", None) == given and reader.type == to.type:
            found: list[Rescued] = []
            return reader.read_array(array, found), found
    except (pa.ArrowInvalid, BadValue):
        pass
    read, rescued = read_json(json_of(array), reader)
    # Only a table that another writer made has types for which there is no reader.
    cast, more = _cast_exactly(read, to.type)
    return cast, [*rescued, *more]


def _cast_exactly(array: pa.Array, type_: pa.DataType) -> _Result:
    cast = cast_or_null(array, type_)
    lost = pc.and_(array.is_valid(), cast.is_null())
    return cast, rescued_where(lost, array, Cause.TYPE, f"the value cannot be stored as {type_}")


def _is_bytes(type_: pa.DataType) -> bool:
    types = pa.types
    tests = types.is_string, types.is_binary, types.is_large_string, types.is_large_binary
    return any(test(type_) for test in (*tests, types.is_fixed_size_binary))


def _arrow_is_exact(given: pa.DataType, wanted: pa.DataType) -> bool:
    """Whether Arrow's checked cast gives the same value or raises."""
    types = pa.types
    if types.is_timestamp(wanted):
        return bool(types.is_timestamp(given) or types.is_date(given))
    if types.is_integer(given):
        return any(t(wanted) for t in (types.is_integer, types.is_floating, types.is_decimal))
    if types.is_decimal(given):
        return bool(types.is_decimal(wanted) or types.is_integer(wanted))
    if types.is_time(given):
        return bool(types.is_time(wanted))
    return (given, wanted) == (pa.float32(), pa.float64())


def _same_keys(given: pa.DataType, wanted: pa.DataType) -> bool:
    """Whether the keys of one map type are all keys of the other."""
    keys = given.key_type, wanted.key_type
    return bool(keys[0] == keys[1]) or keys in (
        (pa.int32(), pa.int64()),
        (pa.large_string(), pa.string()),
    )
