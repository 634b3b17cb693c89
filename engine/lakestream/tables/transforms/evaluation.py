"""Evaluates one expression over Arrow columns, and finds the rows for which it fails.

Invariant: no text of a failure comes from DuckDB once it has seen rows, since that quotes values.
"""

import functools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.expressions import database
from lakestream.api.expressions.parsing import Expression
from lakestream.api.expressions.sizes import FieldPath, Size
from lakestream.api.units import KIB
from lakestream.schemas.columns.rescued import spelled
from lakestream.schemas.columns.scalars import FIRST_MICROSECOND, LAST_MICROSECOND
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.cast import Mask, as_array, mask_of

MAX_SEARCHED_BYTES = 64 * KIB
# An expression that searches may take this much CPU time for a batch, and more for each byte.
MAX_SEARCH_SECONDS = 1
_SECONDS_PER_BYTE = 1e-6
_PIECE_BYTES = 256 * KIB  # Between two looks at the time.
_ROW_BYTES = 16  # What a row counts for, beside its values.
_DAY = 86_400_000_000
# Tried in turn for an input without a type, where DuckDB cannot choose among a function's forms.
_GUESSES = (pa.null(), pa.string(), pa.timestamp("us", "UTC"), pa.int64(), pa.list_(pa.string()))
_STORED = {
    **dict.fromkeys((pa.int8(), pa.int16(), pa.uint8(), pa.uint16()), pa.int32()),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
}
_CAUSES = {
    "ConversionException": "a value cannot be converted",
    "OutOfRangeException": "a value is out of range",
}


_Types = tuple[pa.DataType, ...]


class Mistyped(Exception):
    """The expression cannot be applied to inputs of these types, whatever their values."""


class TooSlow(Exception):
    """The expression takes far longer than the size of its inputs accounts for."""


class Result(NamedTuple):
    """An expression's value for each row. It is null where that failed."""

    values: pa.Array
    failures: list[tuple[Mask, str]]


def evaluate(expression: Expression, inputs: Sequence[pa.Array], count: int) -> Result:
    """Takes no longer when many rows fail. Raises `Mistyped` or `TooSlow`."""
    if not (expression.is_costly and [each.type for each in inputs] == [pa.string()]):
        return _paced(expression, inputs, count)
    distinct = inputs[0].dictionary_encode("encode")
    values, failures = _paced(expression, [distinct.dictionary], len(distinct.dictionary))
    at = distinct.indices.to_numpy()
    return Result(values.take(at), [(mask[at], cause) for mask, cause in failures])


def _paced(expression: Expression, inputs: Sequence[pa.Array], count: int) -> Result:
    """Searches piece by piece, since DuckDB cannot be interrupted within a function."""
    if not (expression.searches and count):
        return _evaluate(expression, inputs, count)
    sizes = dict(zip(expression.inputs, map(_bytes_of, inputs), strict=True))
    searched = _at_most(expression.searched, sizes, count)
    long = searched > MAX_SEARCHED_BYTES
    cause = f"it searches a text that may have more than {MAX_SEARCHED_BYTES} bytes"
    inputs = [without_rows(each, long) for each in inputs] if long.any() else inputs
    read = np.cumsum(sum(sizes.values(), np.full(count, _ROW_BYTES)))
    pieces = (read + np.cumsum(searched * ~long)) // _PIECE_BYTES
    ends = [*(np.flatnonzero(np.diff(pieces)) + 1).tolist(), count]
    _bound(expression, tuple(each.type for each in inputs))
    parts, failures, began = [], {cause: long}, time.thread_time()
    for start, end in zip([0, *ends], ends, strict=False):
        values, found = _evaluate(expression, [each[start:end] for each in inputs], end - start)
        parts.append(values)
        for mask, why in found:
            failures.setdefault(why, np.zeros(count, bool))[start:end] |= mask
        if time.thread_time() - began > MAX_SEARCH_SECONDS + read[end - 1] * _SECONDS_PER_BYTE:
            raise TooSlow("it takes too long to search these records; simplify its pattern")
    return Result(pa.concat_arrays(parts), [(mask, why) for why, mask in failures.items()])


def _evaluate(expression: Expression, inputs: Sequence[pa.Array], count: int) -> Result:
    import duckdb

    types, type_ = _bound(expression, tuple(each.type for each in inputs))
    stored, failures = columns.mapped(type_, _stored), []
    pairs = zip(inputs, types, strict=True)
    rows = _table([each if each.type == t else pa.nulls(count, t) for each, t in pairs], count)
    try:
        values = _run(expression.sql, rows)
    except (duckdb.Error, UnicodeDecodeError) as error:  # The latter, if a message quotes bytes.
        each_row = _tried(expression.sql, rows, type_)
        cause = _CAUSES.get(type(error).__name__, "a function does not take a value")
        failures.append((mask_of(each_row.is_null()), cause))
        (values,) = each_row.flatten()
    if (beyond := _beyond_the_years(values)).any():
        failures.append((beyond, "its value is outside the years 1 to 9999"))
        values = without_rows(values, beyond)
    return Result(values if values.type == stored else values.cast(stored, safe=False), failures)


@functools.lru_cache(maxsize=4096)
def _bound(expression: Expression, given: _Types) -> tuple[_Types, pa.DataType]:
    """Returns the types in which DuckDB takes these inputs, and that of the expression."""
    import duckdb

    problems = []
    for guess in _GUESSES if pa.null() in given else _GUESSES[:1]:
        types = tuple(guess if each == pa.null() else each for each in given)
        try:
            return types, _run(expression.sql, _table([pa.nulls(0, t) for t in types], 0)).type
        except duckdb.Error as error:
            problems.append(_worded(str(error), expression))
    raise Mistyped(problems[0])


def _table(inputs: Sequence[pa.Array], count: int) -> pa.Table:
    return pa.table({f"c{n}": each for n, each in enumerate(inputs or [pa.nulls(count)])})


def _run(sql: str, rows: pa.Table) -> pa.Array:
    with database.connect() as connection:
        # As a stream, since a table would take the detour through pyarrow.dataset.
        relation = connection.from_arrow(rows.__arrow_c_stream__()).project(sql)
        return as_array(relation.to_arrow_table().column(0))


def _tried(sql: str, rows: pa.Table, type_: pa.DataType) -> pa.Array:
    """Returns a struct for each row, which is null where it fails. TRY lets a few errors pass."""
    import duckdb

    try:
        return _run(f"TRY(struct_pack(v := {sql}))", rows)
    except (duckdb.OutOfMemoryException, duckdb.FatalException):
        raise  # No record is at fault.
    except (duckdb.Error, UnicodeDecodeError):
        if len(rows) <= 1:
            return pa.nulls(len(rows), pa.struct([("v", type_)]))
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        return pa.concat_arrays([_tried(sql, half, type_) for half in halves])


def without_rows(values: pa.Array, chosen: Mask) -> pa.Array:
    """Returns the values with nulls in place of the chosen ones."""
    return values.take(pa.array(np.arange(len(values)), mask=chosen))


def _stored(leaf: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(leaf):
        return pa.timestamp("us", leaf.tz and "UTC")
    if pa.types.is_interval(leaf):
        raise Mistyped("no table holds an interval; give its seconds with epoch(...)")
    return _STORED.get(leaf, leaf)


def _bytes_of(values: pa.Array) -> np.ndarray:
    """About the size of each value."""
    if columns.kind(values.type):
        return _summed(values, _bytes_of)
    if values.type in (pa.string(), pa.binary()):
        return np.asarray(pc.binary_length(values).fill_null(0).to_numpy(), np.int64)
    return np.full(len(values), 8)


def _summed(nested: pa.Array, of_members: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """Adds up a number over each value's members or items."""
    if columns.kind(nested.type) == "struct":
        return sum(map(of_members, nested.flatten()), np.zeros(len(nested), np.int64))
    totals = np.cumulative_sum(of_members(nested.values), include_initial=True)
    return np.diff(totals[nested.offsets.to_numpy()])


def _at_most(size: Size, inputs: Mapping[FieldPath, np.ndarray], count: int) -> np.ndarray:
    return sum((inputs[path] * n for path, n in size.factors.items()), np.full(count, size.fixed))


def _beyond_the_years(values: pa.Array) -> Mask:
    if columns.kind(values.type):
        return (_summed(values, _beyond_the_years) > 0) & mask_of(values.is_valid())
    if pa.types.is_date32(values.type):
        raw, micros = values.view(pa.int32()), _DAY
    elif pa.types.is_timestamp(values.type) and values.type.unit != "ns":
        raw, micros = values.view(pa.int64()), {"s": 10**6, "ms": 1000, "us": 1}[values.type.unit]
    else:
        return np.zeros(len(values), bool)
    first, last = FIRST_MICROSECOND // micros, LAST_MICROSECOND // micros
    return mask_of(pc.or_(pc.less(raw, first), pc.greater(raw, last)))


def _worded(message: str, expression: Expression) -> str:
    """Shortens what DuckDB says of types. A struct's members are left out: they may be data."""

    def field(found: re.Match[str]) -> str:
        paths = expression.inputs
        return spelled(paths[int(found[1])]) if int(found[1]) < len(paths) else found[0]

    line = message.partition("\n")[0].partition(" Error: ")[2]
    line = re.sub(r"STRUCT\(.*\)", "STRUCT", line.partition(". You might")[0])
    return re.sub(r"\bc([0-9]+)\b", field, line)[:300]
