"""Converts JSON values to rows in bulk, however dirty they are.

The typed parser takes the records that it can, and the others are parsed as they come. Both kinds
are then read one column at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lakestream.api.units import MIB
from lakestream.schemas import json_text
from lakestream.schemas.columns.buffers import spans
from lakestream.schemas.columns.convert import DecodedSlice, can_outgrow, check_cells
from lakestream.schemas.columns.decoded import BadRecord, Positions, RawValues
from lakestream.schemas.columns.half_pairs import Cut
from lakestream.schemas.columns.rescue import Rescuer
from lakestream.schemas.columns.rescued import Cause, Rescued, among
from lakestream.schemas.columns.types import Struct
from lakestream.schemas.errors import BadValue, OverLimit
from lakestream.schemas.json import parsed
from lakestream.schemas.json.parsed import NeedsAnotherParser, Shape, Values
from lakestream.schemas.json.reading import ColumnReader, Refused
from lakestream.schemas.json.shapes import TypedParser
from lakestream.schemas.limits import MAX_TEXT_DEPTH

# A step's parsed values take several times its bytes, and are best read while in the cache.
_STEP_ROWS, _STEP_BYTES, _TYPED_STEP_BYTES = 2048, 2 * MIB, 8 * MIB
_SLICE_ROWS = 8 * _STEP_ROWS
_MOSTLY_CLEAN = 16  # The typed parser learns when it refuses more than one record in these.
_EXAMPLES = 32
_PATH_BYTES_PER_BYTE, _FREE_PATH_BYTES = 8, 64 * 1024


def _check_depth(value: Any) -> None:
    if parsed.nested_beyond([value], MAX_TEXT_DEPTH):
        raise OverLimit(json_text.TOO_DEEP)


@dataclass(frozen=True)
class Reading:
    """How plain JSON is read otherwise than JSON with a schema."""

    depth: int = MAX_TEXT_DEPTH
    check_depth: Callable[[Any], None] = _check_depth  # For a record that may be deeper than that.
    observe: Callable[[Values], None] | None = None  # Is shown each record once.
    empties: bool = False  # As for `ColumnReader`.


def convert_json(
    row: Struct, values: RawValues, reading: Reading | None = None
) -> list[DecodedSlice]:
    converter = _Converter(row, reading or Reading())
    starts = range(0, len(values), _SLICE_ROWS)
    return [converter.convert(_slice(values, start, _SLICE_ROWS)) for start in starts]


def steps(
    values: RawValues, first: int = _STEP_ROWS, size: int = _STEP_BYTES
) -> Iterator[RawValues]:
    """Cuts values into parts that are small enough to be parsed at once."""
    offsets, start, most = spans(values.data)[0], 0, first
    while start < len(values):
        fitting = np.searchsorted(offsets, int(offsets[start]) + size, "right") - 1 - start
        count = min(most, max(int(fitting), 1))
        yield _slice(values, start, count)
        start, most = start + count, _STEP_ROWS


def _size(values: RawValues) -> int:
    offsets = spans(values.data)[0]
    return int(offsets[-1] - offsets[0])


def _slice(values: RawValues, start: int, count: int) -> RawValues:
    return RawValues(values.data.slice(start, count), values.positions[start : start + count])


@dataclass
class Parsed:
    """One step's records, parsed as they come."""

    values: Values
    kept: list[int]  # The index of each of `values`.
    nulls: list[int]
    bad: list[BadRecord]
    cuts: dict[int, list[Cut]] = field(default_factory=dict)  # By index.


def parse_step(step: RawValues, reading: Reading, row: Struct | None = None) -> Parsed:
    """Parses records, and checks their depth and, given `row`, the cells that they would fill."""
    offsets, data = spans(step.data)
    brackets = np.flatnonzero(data[offsets[0] : offsets[-1]] | 0x20 == ord("{"))
    may_be_deep = np.diff(np.searchsorted(brackets, offsets - offsets[0])) > reading.depth
    texts = step.data.to_pylist()
    whole = None if row or may_be_deep.any() else parsed.parse_all(texts)
    if whole and all(whole):
        return Parsed(Values(whole), list(range(len(whole))), [], [])
    records, kept, nulls, bad, cuts = [], [], [], [], {}
    for index, text in enumerate(texts):
        try:
            record, replaced = parsed.parse(text)
            if may_be_deep[index]:
                reading.check_depth(record)
            if row:
                check_cells(row, _readable(record), len(text))
        except BadValue as error:
            bad.append(BadRecord(int(step.positions[index]), str(error)))
            continue
        if record is None:
            nulls.append(int(step.positions[index]))
        else:
            records.append(record)
            kept.append(index)
        if replaced:
            cuts[index] = replaced
    return Parsed(Values(records), kept, nulls, bad, cuts)


def _readable(record: Any) -> Any:
    try:
        return parsed.for_reading(record)
    except ArithmeticError:
        raise OverLimit("a number has too many digits") from None


class _Converter:
    def __init__(self, row: Struct, reading: Reading) -> None:
        self._row, self._reading = row, reading
        self._parser = TypedParser(row, reading.depth)
        self._may_outgrow = can_outgrow(row)
        self._is_tried = False

    def convert(self, values: RawValues) -> DecodedSlice:
        parts, left = [], []
        for step in steps(values, size=_TYPED_STEP_BYTES):
            part, refused = self._typed(step)
            parts += [part] if part else []
            left.append(step.positions[refused])
        if len(others := np.concatenate(left)):
            parts += map(self._untyped, steps(values.at(others)))
        return _merged(parts)

    def _typed(self, step: RawValues) -> tuple[DecodedSlice | None, list[int] | slice]:
        """Reads the records that the typed parser takes, and returns the indexes of the others."""
        # It fills in every field, which does not pay when records have few of them.
        is_sparse = self._row.width * len(step) > _size(step)
        if self._may_outgrow or is_sparse or not self._parser.is_useful:
            return None, slice(None)
        try:
            step.data.cast(pa.string())  # Checks UTF-8, also in the values that are passed over.
            if not self._is_tried:  # A few records show the parser what to expect.
                self._is_tried = True
                self._parse(_slice(step, 0, _EXAMPLES))
                if not self._parser.is_useful:
                    return None, slice(None)
            records, shape, refused = self._parse(step)
            if not records:
                return None, refused
            positions = np.delete(step.positions, refused) if refused else step.positions
            return self._read(Values(records, shape), step, positions), refused
        except (NeedsAnotherParser, ValueError, RecursionError):
            self._parser.keep_texts_of_doubles()
            return None, slice(None)

    def _parse(self, step: RawValues) -> tuple[list[Any], Shape, list[int]]:
        records, shape, refused = self._parser.parse(step.data)
        if len(refused) * _MOSTLY_CLEAN > len(step) and len(refused) > 1:
            examples = step.take(refused[:_EXAMPLES])
            self._parser.learn(parse_step(examples, self._reading).values.items)
        return records, shape, refused

    def _untyped(self, step: RawValues) -> DecodedSlice:
        found = parse_step(step, self._reading, self._row if self._may_outgrow else None)
        part = self._read(found.values, step, step.positions[found.kept])
        part.nulls.extend(found.nulls)
        part.bad.extend(found.bad)
        return self._with_cuts(part, step, found.cuts) if found.cuts else part

    def _with_cuts(
        self, part: DecodedSlice, step: RawValues, cuts: dict[int, list[Cut]]
    ) -> DecodedSlice:
        rescuer, sizes = Rescuer(), np.diff(spans(step.data)[0]).tolist()
        refused: list[Rescued] = []
        for index, own in cuts.items():
            try:
                rescuer.keep_cuts(self._row, own, int(step.positions[index]), sizes[index])
            except OverLimit as error:
                rows = step.positions[[index]]
                refused.append(Refused(rows, pa.array(["null"]), Cause.RANGE, str(error)))
        # They go first, since the reader has rescued only what took their place.
        rescued = among(rescuer.rescued(), part.positions) + part.rescued
        return without(replace(part, rescued=rescued), among(refused, part.positions))

    def _read(self, values: Values, step: RawValues, positions: Positions) -> DecodedSlice:
        path_bytes = _FREE_PATH_BYTES + _PATH_BYTES_PER_BYTE * _size(step)
        rows, found = ColumnReader(path_bytes, self._reading.empties).rows(self._row, values)
        if self._reading.observe:
            self._reading.observe(values)
        part = DecodedSlice(self._row, positions, rows, rescued=[f.at(positions) for f in found])
        return without(part, [each for each in part.rescued if isinstance(each, Refused)])


def without(part: DecodedSlice, rescued: list[Rescued]) -> DecodedSlice:
    """Makes the records of these values bad."""
    if not rescued:
        return part
    reasons = {row: each.reason for each in reversed(rescued) for row in each.rows.tolist()}
    good = ~np.isin(part.positions, list(reasons))
    positions, bad = part.positions[good], [*part.bad, *map(BadRecord._make, reasons.items())]
    rows, kept = part.rows.filter(good), among(part.rescued, positions)
    return DecodedSlice(part.row_type, positions, rows, part.nulls, bad, kept)


def _merged(parts: list[DecodedSlice]) -> DecodedSlice:
    if len(parts) == 1:
        return parts[0]
    positions = np.concatenate([part.positions for part in parts])
    rows = pa.concat_arrays([part.rows for part in parts])
    if (np.diff(positions) < 0).any():
        order = np.argsort(positions, kind="stable")
        positions, rows = positions[order], rows.take(order)
    return DecodedSlice(
        parts[0].row_type,
        positions,
        rows,
        [position for part in parts for position in part.nulls],
        [record for part in parts for record in part.bad],
        [each for part in parts for each in part.rescued],
    )
