"""Chooses what a scan of many logs loads, and gathers its records within a size. No I/O.

Invariant: of each log it holds every record from the range's start to the log's reach, and no
other. A pass sets the reach to the end of its plan. Whatever is then left out, for its size or
because it is damaged, moves the reach back there and closes the log.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakestream.api.errors import DamagedObject
from lakestream.api.logs import IndexEntry
from lakestream.api.units import MIB
from lakestream.metadata.log.scans import LogRange
from lakestream.records.arrow import SCHEMA, numbers
from lakestream.storage.read.loader import Content, ReadUnit, tables_of, units_of

COLUMNS = ["offset", "timestamp", "key", "value", "headers"]

_Numbers = NDArray[np.int64]
_UNLIMITED = 1 << 60
_WAVE_BYTES = 16 * MIB
_JOINED_BYTES = MIB  # Each conversion to Arrow has a fixed cost, so small entries share one.
_FIXED_ROW_BYTES = 28
_MAX_SLICES = 256


class ScanBuffer:
    """The state of one scan. A log's place is the number of its range."""

    def __init__(self, wanted: Sequence[LogRange], max_bytes: int | None, from_each: bool) -> None:
        self.damage: DamagedObject | None = None
        self._wanted = wanted
        self._places = {each.log_id: place for place, each in enumerate(wanted)}
        self._limit = _UNLIMITED if max_bytes is None else max(max_bytes, 1)
        # What each log may give even to a full buffer.
        self._floor = self._limit // 4 // len(wanted) + 1 if from_each else 0
        self._start = np.array([each.start for each in wanted], np.int64)  # Of this pass.
        self._reach = self._start.copy()
        self._closed = np.zeros(len(wanted), bool)
        self._used = np.zeros(len(wanted), np.int64)
        self._caps: _Numbers | None = None
        self._size = 0
        self._tables = [SCHEMA.empty_table().select(COLUMNS)]
        self._owners = [np.empty(0, np.int32)]  # For each table, the place of each row.

    @property
    def ends(self) -> list[int]:
        ends: list[int] = self._reach.tolist()
        return ends

    def shares(self) -> dict[LogRange, int]:
        """What the next pass is to look up, and how many bytes of each. Furthest behind first."""
        left = [
            LogRange(each.log_id, reach, each.end)
            for place, (each, reach) in enumerate(zip(self._wanted, self.ends, strict=True))
            if reach < each.end and self._takes(place)
        ]
        left.sort(key=lambda each: each.start - each.end)
        room = max(self._limit - self._size, self._limit // 4)
        total = sum(each.end - each.start for each in left)
        # A quarter goes in equal parts, so that a quiet log is read to its end.
        return {
            each: 1 + room // 4 // len(left) + room * 3 // 4 * (each.end - each.start) // total
            for each in left
        }

    def plan(
        self, shares: Mapping[LogRange, int], entries: Mapping[int, list[IndexEntry]]
    ) -> list[ReadUnit]:
        """Begins a pass. Returns the units that fill the shares, in the order to load them in."""
        self._start = self._reach.copy()
        plans, sizes, fair = [], np.zeros_like(self._used), np.zeros_like(self._used)
        for (log_id, start, end), share in shares.items():
            if log_id not in entries:
                continue
            plan, size = [], 0
            for unit in units_of(entries[log_id], start):
                if unit.start >= end or size >= share:
                    break
                plan.append(unit)
                inside = min(unit.end, end) - max(unit.start, start)
                size += unit.plain_size * inside // (unit.end - unit.start)
            place = self._places[log_id]
            if (
                self._limit < _UNLIMITED
                and self._used[place]
                and (not plan or plan[0].start > start)
            ):
                # It may have been trimmed since the last pass. A reader sees that only at a start.
                self._closed[place] = True
                continue
            self._reach[place] = min(plan[-1].end, end) if plan else end
            sizes[place], fair[place] = size, share
            plans.append(plan)
        self._caps = None
        if self._floor and (total := int(sizes.sum())) > 2 * self._limit:
            # Units are so large that those of the first logs would leave the others no room.
            scaled = (sizes * (self._limit / total)).astype(np.int64)
            self._caps = self._used + np.maximum(scaled, fair)
        return _oldest_object_first(plans)

    def waves(self, units: Sequence[ReadUnit]) -> Iterator[list[ReadUnit]]:
        """Yields the units to load at once. Each wave must be added before the next is taken."""
        wave: list[ReadUnit] = []
        size = 0
        for unit in units:
            room = _WAVE_BYTES if self._floor else min(self._limit - self._size, _WAVE_BYTES)
            # A WAL object is finished first, unless it is a large one.
            shares_object = wave and unit.entry.key and unit.entry.key == wave[-1].entry.key
            slack = _WAVE_BYTES // 4 if shares_object and not unit.entry.groups else 0
            if wave and size >= room + slack:
                yield wave
                wave, size = [], 0
            if self._admits(unit):
                wave.append(unit)
                size += unit.plain_size
        if wave:
            yield wave

    def add(self, units: Sequence[ReadUnit], contents: Sequence["Content | DamagedObject"]) -> None:
        """Takes as many of a wave's records as there is room for."""
        joined: list[tuple[ReadUnit, memoryview]] = []
        size = 0
        for unit, content in zip(units, contents, strict=True):
            if joined and (size >= _JOINED_BYTES or not isinstance(content, memoryview)):
                self._add_batches(joined)
                joined, size = [], 0
            if not self._admits(unit):
                continue
            if isinstance(content, DamagedObject):
                self.damage = self.damage or content
                self._close_at(unit)
            elif isinstance(content, memoryview):
                joined.append((unit, content))
                size += len(content)
            else:
                self._add_group(unit, content.select(COLUMNS))
        if joined:
            self._add_batches(joined)

    def records(self) -> pa.Table:
        """Gives up the records, ordered by place and then by offset."""
        places, tables = np.concatenate(self._owners), self._tables
        self._tables, self._owners = [], []
        table = pa.concat_tables(tables).add_column(0, "range", pa.array(places))
        edges = [0, *(np.flatnonzero(np.diff(places)) + 1).tolist(), len(places)]
        if len(edges) + len(tables) > _MAX_SLICES:
            del tables
            table = table.combine_chunks()
            return table.take(np.argsort(places, kind="stable"))
        runs = sorted(pairwise(edges), key=lambda run: places[run[0]] if len(places) else 0)
        return pa.concat_tables(table.slice(start, end - start) for start, end in runs)

    def _takes(self, place: int) -> bool:
        has_room = self._size < self._limit or self._used[place] < self._floor
        return bool(has_room and not self._closed[place])

    def _admits(self, unit: ReadUnit) -> bool:
        """Whether the unit's log takes more. If not, the log ends before this unit."""
        if not (admitted := self._takes(self._places[unit.entry.log_id])):
            self._close_at(unit)
        return admitted

    def _close_at(self, unit: ReadUnit) -> None:
        place = self._places[unit.entry.log_id]
        self._reach[place] = min(self._reach[place], max(unit.start, self._start[place]))
        self._closed[place] = True

    def _add_group(self, unit: ReadUnit, table: pa.Table) -> None:
        place, size = self._places[unit.entry.log_id], table.nbytes
        places = np.full(len(table), place, np.int32)
        is_wanted = self._start[place] <= unit.start and unit.end <= self._reach[place]
        if not is_wanted or self._caps is not None or self._size + size > self._limit:
            self._add_rows(table, places)
            return
        self._used[place] += size
        self._size += size
        self._tables.append(table)
        self._owners.append(places)

    def _add_batches(self, joined: Sequence[tuple[ReadUnit, memoryview]]) -> None:
        data = joined[0][1] if len(joined) == 1 else memoryview(b"".join(d for _, d in joined))
        owners = np.array([self._places[unit.entry.log_id] for unit, _ in joined], np.int32)
        places = np.repeat(owners, [unit.entry.records for unit, _ in joined])
        for table in tables_of(data):
            refused = self._add_rows(table, places[: len(table)])
            places = places[len(table) :]
            if len(joined) == 1 and refused:
                return  # The rest of it may decompress to any size.
        assert not len(places), "the index counts more records than the batches hold"

    def _add_rows(self, table: pa.Table, places: NDArray[np.int32]) -> bool:
        """Keeps the rows that are wanted and fit. Returns whether any did not fit."""
        table, offsets = table.select(COLUMNS), numbers(table["offset"])
        wanted = (offsets >= self._start[places]) & (offsets < self._reach[places])
        sizes, kept = _row_sizes(table) * wanted, wanted
        if self._caps is not None or self._size + sizes.sum() > self._limit:
            own = self._used[places] + _sums_before(sizes, places)
            if self._caps is not None:
                kept = kept & (own < self._caps[places])
                sizes = sizes * kept
            before = self._size + np.cumsum(sizes) - sizes
            kept = kept & ((before < self._limit) | (own < self._floor))
            sizes = sizes * kept
        refused = wanted & ~kept
        np.minimum.at(self._reach, places[refused], offsets[refused])
        self._closed[places[refused]] = True
        np.add.at(self._used, places, sizes)
        self._size += int(sizes.sum())
        if not kept.all():
            # A slice would keep the memory of the rest.
            table, places = table.take(np.flatnonzero(kept)), places[kept]
        self._tables.append(table)
        self._owners.append(places)
        return bool(refused.any())


def _oldest_object_first(plans: Sequence[Sequence[ReadUnit]]) -> list[ReadUnit]:
    """Merges the logs' units so that those of a WAL object are together, and each log in order."""
    times: dict[str, int] = {}
    for plan in plans:
        for unit in plan:
            if unit.entry.key and not unit.entry.groups:
                times[unit.entry.key] = max(times.get(unit.entry.key, 0), unit.append_time)
    ranked = []
    for plan in plans:
        rank = 0, ""
        for unit in plan:
            key = unit.entry.key or ""
            rank = max(rank, (times.get(key, unit.append_time), key))
            ranked.append((rank, unit))
    ranked.sort(key=lambda pair: pair[0])
    return [unit for _, unit in ranked]


def _row_sizes(table: pa.Table) -> _Numbers:
    headers = table["headers"].nbytes // max(len(table), 1)
    sizes = np.full(len(table), _FIXED_ROW_BYTES + headers, np.int64)
    for name in ("key", "value"):
        sizes += numbers(pc.binary_length(table[name]).fill_null(0))
    return sizes


def _sums_before(sizes: _Numbers, places: NDArray[np.int32]) -> _Numbers:
    """For each row, the sum of the sizes of the earlier rows of the same place."""
    order = np.argsort(places, kind="stable")
    sums = np.cumsum(sizes[order]) - sizes[order]
    before = np.empty_like(sums)
    before[order] = sums - sums[np.searchsorted(places[order], places[order])]
    return before
