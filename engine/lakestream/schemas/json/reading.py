"""Reads parsed JSON into Arrow one column at a time, and rescues what the columns cannot hold.

It gives what a `Rescuer` gives, and leaves to a type's own `read` whatever it has no rule for.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from msgspec import Raw

from lakestream.schemas import json_text
from lakestream.schemas.columns.names import ROW_IMAGES
from lakestream.schemas.columns.rescue import MISSING, NO_COLUMN, Rescuer
from lakestream.schemas.columns.rescued import Cause, Inexact, Positions, Rescued, steps_of
from lakestream.schemas.columns.types import ColumnType, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue, OverLimit, expected
from lakestream.schemas.json import numbers
from lakestream.schemas.json.parsed import NotFinite, Part, Shape, Values, for_reading
from lakestream.schemas.json.plain import Plain
from lakestream.schemas.json.shapes import is_read_in_bulk

_Read: TypeAlias = tuple[pa.Array, list[Rescued]]
_MAX_NAMED = 16  # Of one struct's members without a column. With more, the first stands for all.
_NO_TYPE = "it shows no type yet"
_VAST = "the number's exponent has too many digits"


class Refused(Rescued):
    """Values that are past a limit. They are not rescued: their records are bad."""


class _PathsTooLong(Exception):
    pass


class ColumnReader:
    """Reads the values of one step. The paths of what it rescues take at most `path_bytes`.

    Beyond that, a top-level field with anything to rescue in it is rescued whole. `empties` tells
    arrays and objects that show no type from other values without a column.
    """

    def __init__(self, path_bytes: int, empties: bool) -> None:
        self._path_bytes, self._empties = path_bytes, empties
        self._spells_paths = True

    def rows(self, row: Struct, values: Values) -> _Read:
        """Returns a struct for each value, whose members are null if the value is no object."""
        return self._read(row, values, top=2)

    def _read(self, column_type: ColumnType, values: Values, top: int = 0) -> _Read:
        """`top` is 2 for the records themselves, and 1 for the rows of a change event."""
        if isinstance(column_type, Scalar):
            array = values.array
            if array is not None and array.type == column_type.bulk_type:
                rescued: list[Rescued] = []
                with suppress(BadValue, pa.ArrowException):
                    return column_type.read_array(array, rescued), rescued
        return _by_parts(
            column_type.type,
            len(values),
            [
                (rows, self._of_kind(column_type, kind, part, top))
                for kind, (rows, part) in values.parts.items()
            ],
        )

    def _of_kind(self, column_type: ColumnType, kind: type, values: Values, top: int) -> _Read:
        if isinstance(column_type, Scalar):
            return _scalars(column_type, kind, values)
        if is_read_in_bulk(column_type):
            if kind is dict and isinstance(column_type, Struct):
                return self._structs(column_type, values, top)
            if not isinstance(column_type, Struct) and kind is _kind_of(column_type):
                return self._containers(column_type, values)
            if type(column_type) in (Struct, List, Map):
                wanted = "an array" if isinstance(column_type, List) else "an object"
                return _strays(column_type.type, values, expected(wanted, values.items[0]).problem)
        return _with_rescuer(column_type, values)

    def _containers(self, column_type: List | Map, values: Values) -> _Read:
        items, inner = self._read(column_type.item, values.elements)
        offsets = values.offsets.astype(np.int32)
        if isinstance(column_type, List):
            array = pa.ListArray.from_arrays(offsets, items, column_type.type)
            for each in inner:
                self._spend(len(each.rows) * len("[1]"))
        else:
            keys = pa.array(values.keys, pa.string())
            array = pa.MapArray.from_arrays(offsets, keys, items, column_type.type)
            for each in inner:
                self._spend(sum(map(len, map(values.keys.__getitem__, each.rows.tolist()))))
        if self._spells_paths:
            return array, [each.within_items(array) for each in inner]
        return array, [each.at(values.owners) for each in inner]

    def _structs(self, struct: Struct, values: Values, top: int) -> _Read:
        columns, names, count = [], values.names, len(values)
        rescued: list[Rescued] = []
        for member in struct.fields:
            name, column_type = member.name, member.column_type
            found: list[Rescued] = []
            if name in names:
                rows, part = values.member(name)
                if top == 2 and name in ROW_IMAGES and isinstance(column_type, Struct):
                    read = self._read(column_type, part, top=1)
                elif top and not isinstance(column_type, Scalar):
                    read = self._bounded(name, column_type, part)
                else:
                    read = self._read(column_type, part)
                    self._spend(0 if top else sum(len(each.rows) for each in read[1]) * len(name))
                column, found = _by_parts(column_type.type, count, [(rows, read)])
            else:
                column = pa.nulls(count, column_type.type)
            if member.required and column.null_count:
                found += _missing(values, name)
                self._spend(0 if top else column.null_count * len(name))
            columns.append(column)
            rescued += (self._within(each, name) for each in found)
        if struct.closed and (others := [name for name in names if name not in struct.by_name]):
            rescued += self._undeclared(values, others)
        if not columns:
            return pa.array([()] * count, struct.type), rescued
        return pa.StructArray.from_arrays(columns, type=struct.type), rescued

    def _bounded(self, name: str, column_type: ColumnType, values: Values) -> _Read:
        """Reads a top-level field. One long key above many small misfits is in all their paths."""
        with suppress(_PathsTooLong):
            array, found = self._read(column_type, values)
            self._spend(sum(len(each.rows) for each in found) * len(name))
            return array, found
        self._spells_paths = False
        array, found = self._read(column_type, values)
        self._spells_paths = True
        refused: list[Rescued] = [each for each in found if isinstance(each, Refused)]
        if kept := [each for each in found if not isinstance(each, Refused)]:
            rows = np.unique(np.concatenate([each.rows for each in kept]))
            worst = min(kept, key=lambda each: each.cause.is_expected)
            return array, [
                *refused,
                Rescued(rows, values.texts.take(rows), worst.cause, worst.problem),
            ]
        return array, refused

    def _spend(self, count: int) -> None:
        if count and self._spells_paths:
            self._path_bytes -= count
            if self._path_bytes < 0:
                raise _PathsTooLong

    def _within(self, rescued: Rescued, name: str) -> Rescued:
        return rescued.within(name) if self._spells_paths else rescued

    def _undeclared(self, values: Values, names: list[str]) -> list[Rescued]:
        if values.shape.members or len(names) <= _MAX_NAMED:
            result: list[Rescued] = []
            for name in names:
                rows, part = values.member(name)
                found = self._without_column(part)
                result += (self._within(_at(each, rows), name) for each in found)
            return result
        places = values.places_of(names)
        keys = pa.array(list(map(values.keys.__getitem__, places)), pa.string())
        part = Values(list(map(values.elements.items.__getitem__, places)))
        owners = values.owners[places]
        return [
            replace(
                each.at(owners),
                field=(keys[each.rows[0]].as_py(),),
                paths=steps_of(keys.take(each.rows)),
            )
            for each in self._without_column(part)
        ]

    def _without_column(self, values: Values) -> list[Rescued]:
        result = []
        for kind, (rows, part) in values.parts.items():
            found = Rescued(np.arange(len(part)), part.texts, Cause.NO_COLUMN, NO_COLUMN)
            found = _at(found, rows)
            if self._empties and kind in (list, dict):
                typed = np.fromiter(map(_shows_a_type, part.items), bool, len(part))
                result.append(replace(found, cause=Cause.EMPTY, problem=_NO_TYPE).part(~typed))
                found = found.part(typed)
            result.append(found)
        return [each for each in result if len(each.rows)]


def _kind_of(container: List | Map) -> type:
    return list if isinstance(container, List) else dict


def _shows_a_type(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_shows_a_type, value.values()))
    return any(map(_shows_a_type, value)) if type(value) is list else value is not None


def _missing(objects: Values, name: str) -> list[Rescued]:
    absent = np.ones(len(objects), bool)
    if name in objects.names:
        rows, part = objects.member(name)
        absent[slice(None) if rows is None else rows] = [item is None for item in part.items]
    rows = np.flatnonzero(absent)
    return (
        [Rescued(rows, pa.repeat("null", len(rows)), Cause.MISSING, MISSING)] if len(rows) else []
    )


def _at(rescued: Rescued, rows: Positions | None) -> Rescued:
    return rescued if rows is None else rescued.at(rows)


def _by_parts(arrow: pa.DataType, count: int, parts: list[tuple[Positions | None, _Read]]) -> _Read:
    """Puts the parts of a column in their rows. A row that is in no part is null."""
    if not parts:
        return pa.nulls(count, arrow), []
    if parts[0][0] is None:
        return parts[0][1]
    places, taken = np.full(count, -1), 0
    rescued: list[Rescued] = []
    for rows, (array, found) in parts:
        places[rows] = np.arange(taken, taken + len(array))
        taken += len(array)
        rescued += (_at(each, rows) for each in found)
    arrays = [array for _, (array, _) in parts]
    joined = pa.concat_arrays(arrays) if len(arrays) > 1 else arrays[0]
    return joined.take(pa.array(places, mask=places < 0)), rescued


def _strays(arrow: pa.DataType, values: Values, problem: str, near: pa.Array = None) -> _Read:
    found = Rescued(np.arange(len(values)), values.texts, Cause.TYPE, problem)
    return pa.nulls(len(values), arrow) if near is None else near, [found]


def _scalars(scalar: Scalar, kind: type, values: Values) -> _Read:
    """Reads values of one kind, none of them null."""
    arrow, array, is_plain = scalar.type, values.array, isinstance(scalar, Plain)
    if array is not None and array.type == scalar.bulk_type:
        rescued: list[Rescued] = []
        with suppress(BadValue, pa.ArrowException):
            return scalar.read_array(array, rescued), rescued
    is_number = arrow not in (pa.string(), pa.bool_())
    if kind in (int, Raw) and (
        (is_plain and is_number) or arrow == scalar.bulk_type == pa.float64()
    ):
        return _numbers(scalar, kind, values)
    if not is_plain or kind is NotFinite:
        return _each(scalar, values)
    near = None
    if kind is str and is_number:
        near = _numbers_in_strings(scalar, values)
    elif kind in (int, Raw, bool) and arrow == pa.string():
        near = values.texts
    return _strays(arrow, values, _refusal(scalar.read, _EXAMPLES[kind]).problem, near)


_EXAMPLES = {bool: True, int: 0, Raw: 0, str: "", list: [], dict: {}}


def _refusal(read: Callable[[Any], Any], value: Any) -> BadValue:
    try:
        read(value)
    except BadValue as error:
        return error
    raise AssertionError("the bulk reader and a column type disagree")


def _numbers(scalar: Scalar, kind: type, values: Values) -> _Read:
    texts = values.texts
    array, settled, inexact = numbers.read_texts(scalar.type, texts)
    rescued = []
    if len(rows := np.flatnonzero(inexact)):
        error = _refusal(scalar.read, for_reading(values.items[rows[0]]))
        cause = error.cause if isinstance(error, Inexact) else Cause.TYPE
        exact = texts if len(rows) == len(texts) else texts.take(rows)
        rescued.append(Rescued(rows, exact, cause, error.problem))
    if settled.all():
        return array, rescued
    rest = values.where(~settled, kind)
    done: _Read = array.filter(settled), []
    parts = [(np.flatnonzero(settled), done), (rest.rows, _each(scalar, rest.values))]
    array, found = _by_parts(scalar.type, len(values), parts)
    return array, rescued + found


def _numbers_in_strings(scalar: Scalar, strings: Values) -> pa.Array | None:
    chosen = numbers.are_numbers(strings.array)
    if not chosen.any():
        return None
    rows, part = Part(None, strings) if chosen.all() else strings.where(chosen, str)
    array, settled, _ = numbers.read_texts(scalar.type, part.array)
    if not settled.all():
        array, _ = _each(scalar, Values(list(map(Raw, part.items)), Shape(Any, Raw)))
    return _by_parts(scalar.type, len(strings), [(rows, (array, []))])[0]


def _each(scalar: Scalar, values: Values) -> _Read:
    """Reads values that are not null with the type's own `read`."""
    results, read = [], scalar.read
    found: dict[tuple[type[Rescued], Cause, str], list[int]] = defaultdict(list)
    exact: dict[int, str] = {}
    for row, item in enumerate(values.items):
        try:
            results.append(read(for_reading(item)))
        except Inexact as error:
            results.append(error.nearest)
            found[Rescued, error.cause, error.problem].append(row)
            if error.exact is not None:
                exact[row] = json_text.exact(error.exact)
        except BadValue as error:
            results.append(None)
            outcome = Refused if isinstance(error, OverLimit) else Rescued
            found[outcome, Cause.TYPE, error.problem].append(row)
        except ArithmeticError:
            results.append(None)
            found[Rescued, Cause.RANGE, _VAST].append(row)
    texts: pa.Array = values.texts if found else None
    if exact:
        texts = pa.array([exact.get(n, text) for n, text in enumerate(values.texts.to_pylist())])
    return pa.array(results, scalar.type), [
        outcome(np.array(rows), texts.take(rows), cause, problem)
        for (outcome, cause, problem), rows in found.items()
    ]


def _with_rescuer(column_type: ColumnType, values: Values) -> _Read:
    rescuer, results, found = Rescuer(), [], []
    for row, (item, text) in enumerate(zip(values.items, values.texts.to_pylist(), strict=True)):
        try:
            results.append(rescuer.read(column_type, for_reading(item), row, len(text)))
        except (OverLimit, ArithmeticError) as error:
            results.append(None)
            problem = str(error) if isinstance(error, OverLimit) else _VAST
            outcome = Refused if isinstance(error, OverLimit) else Rescued
            found.append(outcome(np.array([row]), pa.array([text]), Cause.RANGE, problem))
    return pa.array(results, column_type.type), [*rescuer.rescued(), *found]
