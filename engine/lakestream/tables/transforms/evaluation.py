"""Evaluates one expression over Arrow columns, and finds the rows for which it fails.

Invariant: no text of a failure comes from DuckDB once it has seen rows, since that quotes values.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.expressions import database
from lakestream.api.expressions.parsing import Expression
from lakestream.api.units import KIB
from lakestream.schemas.columns.rescued import spelled
from lakestream.schemas.columns.scalars import FIRST_MICROSECOND, LAST_MICROSECOND
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.cast import Mask, as_array, mask_of

MAX_SEARCHED_BYTES = 64 * KIB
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


class Result(NamedTuple):
    """An expression's value for each row. It is null where that failed."""

    values: pa.Array
    failures: list[tuple[Mask, str]]


def evaluate(expression: Expression, inputs: Sequence[pa.Array], count: int) -> Result:
    """Takes time in proportion to `count`, however many rows fail. Raises `Mistyped`."""
    if not (expression.is_costly and [each.type for each in inputs] == [pa.string()]):
        return _evaluate(expression, inputs, count)
    distinct = inputs[0].dictionary_encode("encode")
    values, failures = _evaluate(expression, [distinct.dictionary], len(distinct.dictionary))
    at = distinct.indices.to_numpy()
    return Result(values.take(at), [(mask[at], cause) for mask, cause in failures])


def _evaluate(expression: Expression, inputs: Sequence[pa.Array], count: int) -> Result:
    import duckdb

    types, type_ = _bound(expression, tuple(each.type for each in inputs))
    stored, failures = columns.mapped(type_, _stored), []
    if expression.searches and (long := _too_long(inputs, count)).any():
        failures.append((long, f"it searches a text of more than {MAX_SEARCHED_BYTES} bytes"))
        inputs = [without_rows(each, long) for each in inputs]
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


def _too_long(inputs: Sequence[pa.Array], count: int) -> Mask:
    texts = (each for each in inputs if each.type in (pa.string(), pa.binary()))
    lengths = (pc.binary_length(each).fill_null(0).to_numpy() for each in texts)
    return np.asarray(sum(lengths, np.zeros(count, np.int64)) > MAX_SEARCHED_BYTES)


def _beyond_the_years(values: pa.Array) -> Mask:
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
