"""Decodes plain JSON, whose columns follow from the table's, from hints and from the values.

The table, or else the first records, give a guess at the columns. All records are read with it and
counted as they are read. They are read a second time only if the count calls for other columns.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lakestream.schemas import json_text
from lakestream.schemas.columns.convert import DecodedSlice
from lakestream.schemas.columns.decoded import RawValues
from lakestream.schemas.columns.hints import JSON, Rules
from lakestream.schemas.columns.names import ROW_IMAGES, value_columns
from lakestream.schemas.columns.rescued import Cause, Rescued
from lakestream.schemas.columns.types import Field, Struct
from lakestream.schemas.errors import OverLimit
from lakestream.schemas.json.bulk import Reading, convert_json, parse_step, steps, without
from lakestream.schemas.json.census import Census, Scope
from lakestream.schemas.json.inferred_types import row_type
from lakestream.schemas.json.parsed import Values, nested_beyond
from lakestream.schemas.limits import MAX_COLUMN_DEPTH, MAX_TEXT_DEPTH

_GUESS_ROWS = 64
_MAX_ROUNDS = 4  # Of leaving out the records that need rescue, when there is none.


def infer(
    values: RawValues, columns: pa.Schema | None, envelope: bool, rules: Rules
) -> list[DecodedSlice]:
    new_count = partial(_Count, pa.struct(value_columns(columns)), envelope, rules)
    return (_decode if rules.rescue else _decode_strictly)(values, new_count)


class _Count:
    """The census of a row, and in change events also that of the fields beside its images."""

    def __init__(self, stored: pa.DataType, envelope: bool, rules: Rules) -> None:
        self._rules = rules
        self._row = Census(Scope(rules), (), stored)
        self._event = Census(Scope(Rules()), (), pa.struct([])) if envelope else None
        self.knows_the_fields = len(stored) > 0 and not envelope and not rules.partial
        self.reading = Reading(MAX_COLUMN_DEPTH, self._check_depth, empties=True)

    def add(self, values: Values) -> None:
        if self._event is None:
            self._row.add(values)
        elif events := values.parts.get(dict):
            for name in events.values.names:
                member = events.values.member(name).values
                if name in ROW_IMAGES:
                    self._row.add(member)
                elif census := self._event.member(name, events.values):
                    census.add(member)

    def row_type(self) -> Struct:
        row = row_type(self._row)
        if self._event is None:
            return row
        images = tuple(Field(image, row) for image in ROW_IMAGES if row.fields)
        return Struct(images + row_type(self._event).fields, closed=True)

    def has_column(self, rescued: Rescued) -> bool:
        """Whether the values are of a field whose type was settled before this call."""
        census, names = self._row, rescued.field
        if self._event:
            if not names or names[0] not in ROW_IMAGES:
                return not names
            names = names[1:]
        for name in names:
            while inner := census.entries or census.items:
                census = inner
            if name not in census.members:
                return False
            census = census.members[name]
        return True

    def _check_depth(self, record: Any) -> None:
        if self._event and type(record) is dict:
            for name, item in record.items():
                is_image = name in ROW_IMAGES
                self._check_field(
                    item, () if is_image else (name,), MAX_COLUMN_DEPTH - (not is_image)
                )
        else:
            self._check_field(record, (), MAX_COLUMN_DEPTH)

    def _check_field(self, value: Any, path: tuple[str, ...], room: int) -> None:
        if not nested_beyond([value], room):
            return
        hint = self._rules.hints.get(".".join(path))
        if hint and hint.primitive == JSON:
            if nested_beyond([value], MAX_TEXT_DEPTH):
                raise OverLimit(json_text.TOO_DEEP)
        elif not room:
            error = OverLimit(f"the value is nested more than {MAX_COLUMN_DEPTH} deep")
            raise error.within(path[0]) if path else error
        elif type(value) is dict:
            for name, item in value.items():
                self._check_field(item, (*path, name), room - 1)
        else:
            for item in value:
                self._check_field(item, path, room - 1)


def _decode(values: RawValues, new_count: Callable[[], _Count]) -> list[DecodedSlice]:
    count, first = new_count(), next(steps(values, _GUESS_ROWS))
    is_all = len(first) == len(values)
    if is_all or not count.knows_the_fields:
        count.add(parse_step(first, count.reading).values)
    guess = count.row_type()
    if is_all:
        return convert_json(guess, values, count.reading)
    if not count.knows_the_fields:  # The first records are counted again as they are read.
        count = new_count()
    parts = convert_json(guess, values, replace(count.reading, observe=count.add))
    final = count.row_type()
    return parts if final.type == guess.type else convert_json(final, values, count.reading)


def _decode_strictly(values: RawValues, new_count: Callable[[], _Count]) -> list[DecodedSlice]:
    """Makes the records that need rescue bad, and decodes the others as if they had come alone."""
    table, bad = new_count(), []
    for round_ in range(_MAX_ROUNDS + 1):
        if round_ < _MAX_ROUNDS:
            parts = _decode(values, new_count)
        else:
            parts = convert_json(table.row_type(), values, table.reading)
        found = [[each for each in p.rescued if each.cause is not Cause.EMPTY] for p in parts]
        certain = [list(filter(table.has_column, each)) for each in found]
        # These go first, since their other fields may have outvoted those of good records.
        chosen = certain if any(certain) and not round_ else found
        parts = [replace(without(*pair), rescued=[]) for pair in zip(parts, chosen, strict=True)]
        kept = np.concatenate([part.positions for part in parts])
        if not any(found) or round_ == _MAX_ROUNDS or not len(kept):
            break
        bad += [replace(p, positions=p.positions[:0], rows=p.rows[:0]) for p in parts]
        values = values.take(np.searchsorted(values.positions, kept))
    return [*parts, *bad]
