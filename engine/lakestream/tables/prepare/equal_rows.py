"""Finds a row for each `before` of a table without a key, among rows that come in pieces.

A row that was written before its source table was altered may differ from its `before`: it lacks
the default of an added column, and the source converted a retyped one by rules of its own. Only
such a row is matched loosely, in only those columns, and only if no row is equal.

MySQL spells a JSON value in one way in a snapshot, and in another in its log. So where no row is
equal, such texts are compared by their values.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.names import field_name
from lakestream.schemas.json.writers import json_of
from lakestream.tables.prepare.placeholders import entries_of, has_rescued
from lakestream.tables.source_history import Column
from lakestream.tables.state import digest
from lakestream.tables.toolkit.cast import as_array, mask_of
from lakestream.tables.toolkit.columns import METADATA_NAMES, POSITION, RESCUED, TIMESTAMP, kind
from lakestream.tables.toolkit.keys import KeySet

# The tiers of likeness. A sink may give a null list, map or struct back as an empty one,
# which is a difference of form, as is another spelling of JSON.
_EXACT, _BUT_FOR_FORM, _BUT_FOR_ADDED, _BUT_FOR_RETYPED = range(4)
_EMPTY_MEMBER = re.compile(r'"[^"]*":null,|,?"[^"]*":null')
_ROWS_AT_ONCE = 8192

RowKey = tuple[int, int, int]  # The position columns, with the time in microseconds.
# By column: a value as JSON, and what `__rescued` holds for it.
Cells = dict[str, tuple[str | None, bytes]]
_View = tuple[int, tuple[str, ...], frozenset[str]]  # A tier, the columns, and the ignored ones.


class Wanted(NamedTuple):
    """The row that one update or delete removes."""

    names: tuple[str, ...]  # The columns that it is known by.
    cells: Cells
    time: int  # The record's, in microseconds.
    keeps_values: bool  # It is an update to the same values, as fills an added column.


def cells_of(rows: pa.Table) -> Iterator[Cells]:
    names = [name for name in rows.column_names if name not in METADATA_NAMES]
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows.slice(start, _ROWS_AT_ONCE)
        columns = [json_of(as_array(part[name])).to_pylist() for name in names]
        rescued = part[RESCUED].to_pylist() if has_rescued(part) else [None] * len(part)
        for text, *values in zip(rescued, *columns, strict=True):
            cells = {name: (value, b"") for name, value in zip(names, values, strict=True)}
            entries = entries_of(text)
            for name in names if entries else ():
                paths = sorted(entries.get(field_name(name), {}).items())
                cells[name] = cells[name][0], b"".join(p.encode() + bytes(v) for p, v in paths)
            yield cells


def digest_of(cells: Cells) -> str:
    """It is the same for a row in a table that has gained columns since."""
    return digest({name: cell for name, cell in cells.items() if cell != (None, b"")})[:16]


def keys_of(rows: pa.Table) -> list[RowKey]:
    return list(zip(*(rows[name].cast(pa.int64()).to_pylist() for name in POSITION), strict=True))


def _is_json(column: pa.ChunkedArray) -> bool:
    """Whether it has texts, and all are JSON. Events without a schema do not say more."""
    if column.type != pa.string() or column.null_count == len(column):
        return False
    return all(_in_one_spelling(text.as_py()) for text in column.drop_null())


def _in_one_spelling(text: str) -> str | None:
    """None if it is not JSON. The log has all the digits of a large double."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    try:
        return json.dumps([json.loads(text, parse_float=number)], sort_keys=True)
    except (ValueError, RecursionError):
        return None


@dataclass(eq=False)
class _Bucket:
    """The `before`s that look alike in one view, and the rows that look like them."""

    wanted: list[int] = field(default_factory=list)
    time: int = 0  # That of the latest.
    stored: list[RowKey] = field(default_factory=list)
    written: list[RowKey] = field(default_factory=list)  # By the block itself.
    # The buckets that have any of its stored rows, itself too, and how many they may take in all.
    sharers: set["_Bucket"] = field(default_factory=set)
    room: int = 0

    def store(self, row: RowKey, sharers: Sequence["_Bucket"]) -> None:
        self.room += sum(len(each.wanted) for each in sharers if each not in self.sharers)
        self.sharers.update(sharers)
        self.stored.append(row)
        if len(self.stored) > 2 * self.room:
            self.trim()

    def trim(self) -> None:
        """Keeps as many as can be needed, the likeliest first: the last before the event."""
        self.stored.sort(key=lambda row: (row[2] > self.time, abs(row[2] - self.time), -row[1]))
        del self.stored[self.room :]


class Matcher:
    """Is shown all rows, of which it keeps no more than its `before`s can need."""

    def __init__(
        self,
        befores: pa.Table,
        wanted: Sequence[Wanted],
        columns: Mapping[str, Column],
        *,
        respelled: bool,
    ) -> None:
        self._wanted = wanted
        self._altered = {name: c for name, c in columns.items() if c.added_ms or c.retyped_ms}
        self._shapes: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for number, each in enumerate(wanted):
            self._shapes[each.names].append(number)
        self._views: dict[_View, dict[tuple[object, ...], _Bucket]] = {}
        self._buckets: list[list[tuple[int, _Bucket]]] = [[] for _ in wanted]
        self._containers = {f.name for f in befores.schema if kind(f.type)}
        self._json = {n for n in befores.column_names if respelled and _is_json(befores[n])}
        # Columns by which Arrow can rule rows out.
        self._steady = [
            column.name
            for column in befores.schema
            if not kind(column.type) and not pa.types.is_floating(column.type)
            if column.name not in self._json
            if column.name not in self._altered and all(column.name in n for n in self._shapes)
        ]
        self._candidates = KeySet(befores.select(self._steady)) if self._steady else None

    def look_at(self, rows: pa.Table, *, stored: bool) -> None:
        chosen = mask_of(as_array(pc.is_valid(rows[TIMESTAMP])))
        if self._candidates and len(rows):
            chosen &= mask_of(as_array(self._candidates.holds(rows)))
        rows = rows.take(np.flatnonzero(chosen))
        views: dict[tuple[object, ...], list[_View]] = {}
        for key, cells in zip(keys_of(rows), cells_of(rows), strict=True):
            time_ms = key[2] // 1000
            added = (n for n, c in self._altered.items() if time_ms <= c.added_ms and n in cells)
            lacking = frozenset(n for n in added if not self._unless_empty(n, cells[n][0]))
            # An old row may also have a value from a dropped column of the same name.
            older = (
                n for n, c in self._altered.items() if time_ms < max(c.added_ms, c.retyped_ms + 1)
            )
            if (age := (lacking, lacking.union(older))) not in views:
                views[age] = self._views_of(*age)
            alike = (self._index(view).get(self._seen_in(view, cells)) for view in views[age])
            buckets = [bucket for bucket in alike if bucket]
            for bucket in buckets:
                if stored:
                    bucket.store(key, buckets)
                else:
                    bucket.written.append(key)

    def rows(
        self, order: Sequence[int], precedes: Callable[[RowKey, int], bool]
    ) -> dict[int, RowKey]:
        """Gives each `before` that has one a row of its own, taking them in this order.

        The block's own rows must have been shown in that order too.
        """
        for buckets in self._views.values():
            for bucket in buckets.values():
                bucket.trim()
        found, loose = self._assign(order, precedes, filling=False)
        if any(map(self._fills, loose)):
            # An added column is being filled, so of equal rows each old one is to have its turn.
            found, _ = self._assign(order, precedes, filling=True)
        return found

    def _assign(
        self, order: Sequence[int], precedes: Callable[[RowKey, int], bool], *, filling: bool
    ) -> tuple[dict[int, RowKey], list[int]]:
        found: dict[int, RowKey] = {}
        taken: set[RowKey] = set()
        passed: dict[tuple[int, bool], int] = defaultdict(int)  # Taken rows at a list's start.

        def take(number: int, tier: int) -> bool:
            for bucket in (b for t, b in self._buckets[number] if t == tier):
                for is_stored, rows in (False, bucket.written), (True, bucket.stored):
                    at = id(bucket), is_stored
                    while passed[at] < len(rows) and rows[passed[at]] in taken:
                        passed[at] += 1
                    if passed[at] < len(rows) and (is_stored or precedes(rows[passed[at]], number)):
                        found[number] = rows[passed[at]]
                        taken.add(found[number])
                        return True
            return False

        for number in order:
            if not (filling and self._fills(number) and take(number, _BUT_FOR_ADDED)):
                take(number, _EXACT)
        for number in order:
            if number not in found:
                take(number, _BUT_FOR_FORM)
        loose = [n for n in order if n not in found and take(n, _BUT_FOR_ADDED)]
        for number in order:
            if number not in found:
                take(number, _BUT_FOR_RETYPED)
        return found, loose

    def _fills(self, number: int) -> bool:
        wanted = self._wanted[number]
        added = (n for n in wanted.names if n in self._altered and self._altered[n].added_ms)
        return wanted.keeps_values and any(wanted.cells[name][0] for name in added)

    def _views_of(self, lacking: frozenset[str], altered: frozenset[str]) -> list[_View]:
        """The ways to compare a row that is older than these columns, or than their types."""
        views: list[_View] = []
        for names in self._shapes:
            views.append((_EXACT, names, frozenset()))
            if self._containers or self._json or altered:
                views.append((_BUT_FOR_FORM, names, frozenset()))
            if not lacking.isdisjoint(names):
                views.append((_BUT_FOR_ADDED, names, lacking))
            if not (altered - lacking).isdisjoint(names):
                views.append((_BUT_FOR_RETYPED, names, altered))
        return views

    def _seen_in(self, view: _View, cells: Cells) -> tuple[object, ...]:
        tier, names, ignored = view
        if tier == _EXACT:
            return tuple(cells[name] for name in names)
        seen: list[object] = []
        for name in (name for name in names if name not in ignored):
            value, rescued = cells[name]
            if value and name in self._json:
                value = _in_one_spelling(json.loads(value)) or value
            # A retyped column's nearest value may be the very one that the source made.
            is_near = value and name in self._altered and self._altered[name].retyped_ms
            seen += (self._unless_empty(name, value), b"" if is_near else rescued)
        return tuple(seen)

    def _unless_empty(self, name: str, text: str | None) -> str | None:
        while name in self._containers and text and ("[]" in text or "{}" in text):
            text = _EMPTY_MEMBER.sub("", text.replace("[]", "null").replace("{}", "null"))
        return None if text == "null" else text

    def _index(self, view: _View) -> dict[tuple[object, ...], _Bucket]:
        if view not in self._views:
            buckets = self._views[view] = {}
            for number in self._shapes[view[1]]:
                wanted = self._wanted[number]
                bucket = buckets.setdefault(self._seen_in(view, wanted.cells), _Bucket())
                bucket.wanted.append(number)
                bucket.time = max(bucket.time, wanted.time)
                self._buckets[number].append((view[0], bucket))
        return self._views[view]
