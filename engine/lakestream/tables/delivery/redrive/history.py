"""Finds out whether a row that a keyed table lacks was removed after a dead letter's record.

A table keeps no trace of a deleted row. So its progress notes where the removals end, and up to
there the log is read again. Between partitions, only the times of the appends give an order.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.logs import IndexEntry
from lakestream.api.units import INT64_MAX
from lakestream.metadata.log import index
from lakestream.schemas.columns.decoded import Positions
from lakestream.storage.read.loader import units_of
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.delivery.progress import ProgressTracker
from lakestream.tables.delivery.redrive import letters
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.block_builder import PreparedBlock
from lakestream.tables.prepare.former_schemas import Decoders
from lakestream.tables.prepare.last_per_key import groups_of
from lakestream.tables.prepare.rereading import read_again
from lakestream.tables.prepare.run_caster import metadata_of
from lakestream.tables.prepare.write_modes import BlockRows
from lakestream.tables.sink import Sink
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.toolkit.cast import Mask, mask_of
from lakestream.tables.toolkit.columns import OFFSET, PARTITION, POSITION

_NONE = -1


def removal_ends(prepared: PreparedBlock) -> dict[int, int]:
    """Returns, by partition, the offset after the block's last record that may remove a row."""
    records, source = prepared.block.records, prepared.source
    # That includes a deletion which came while the table had no key column, and so named no row.
    removes = np.ones(len(records), bool)
    removes[prepared.writes.positions] = removes[list(prepared.bad)] = False
    if prepared.deletes:
        removes[prepared.deletes.positions] = True
    if source:
        removes[source.updates.astype(np.int64)] = True  # They may leave their row's former key.
    partitions, offsets = (records[name].to_numpy()[removes] for name in ("partition", "offset"))
    ends = np.zeros(partitions.max(initial=0) + 1, np.int64)
    np.maximum.at(ends, partitions, offsets + 1)
    return {partition: int(ends[partition]) for partition in np.flatnonzero(ends).tolist()}


def deletions_by(prepared: PreparedBlock, names: Sequence[str]) -> BlockRows | None:
    """The block's deletions with these columns: the table's key, or else the record's."""
    if set(names) == set(prepared.key):
        return prepared.deletes
    return prepared.source.removals if prepared.source else prepared.deletes


class Findings(NamedTuple):
    """What became of each of some rows after its record."""

    removed: Mask
    unknown: Mask


class _Timeline:
    """Bounds the times at which a log's records were appended, and finds those that it has lost.

    The gaps of a log that is `whole` are those of aborts and recoveries, and hide no record.
    """

    def __init__(self, entries: Sequence[IndexEntry], start: int, until: int, whole: bool) -> None:
        self.lost_below = reached = start  # It has every record from here to `until`.
        self.lost = 0
        spans = []
        for unit in units_of(entries, start):
            entry, number = unit.entry, unit.number
            earliest = entry.groups[number - 1].append_time if number else entry.first_append_time
            spans.append((max(unit.start, start), unit.end, earliest, unit.append_time))
            records = entry.groups[number].records if entry.groups else entry.records
            within = unit.end - unit.start - records
            if reached < until and (lost := within + max(unit.start - reached, 0)):
                self.lost_below, self.lost = unit.end if within else unit.start, self.lost + lost
            reached = unit.end
        if reached < until:
            self.lost_below, self.lost = until, self.lost + until - reached
        if whole:
            self.lost_below, self.lost = start, 0
        self.lost_below = min(self.lost_below, until)
        spans.append((INT64_MAX, INT64_MAX, _NONE, INT64_MAX))
        self._starts, self._ends, self._earliest, self._latest = np.array(spans, np.int64).T

    def not_before(self, offsets: Positions) -> Positions:
        at = np.searchsorted(self._ends, offsets, side="right")
        return np.where(offsets >= self._starts[at], self._earliest[at], _NONE)

    def not_after(self, offsets: Positions | int) -> Positions:
        return np.asarray(self._latest[np.searchsorted(self._ends, offsets, side="right")])

    def first_since(self, time_ms: int) -> int:
        """The first offset that may have been appended at that time or later."""
        return int(self._starts[np.searchsorted(self._latest, time_ms)])


class _Asked:
    """The rows in question, and what has been found out about them so far."""

    def __init__(self, rows: pa.Table, names: Sequence[str]) -> None:
        self.keys, self.places = rows.select(names), letters.places_of(rows)
        self.partitions, self.offsets = rows[PARTITION].to_numpy(), rows[OFFSET].to_numpy()
        self.since = np.full(len(rows), _NONE)  # Its record was not appended before this time.
        self.removed, self.unknown, self.in_log = np.zeros((3, len(rows)), bool)

    def note(self, partition: int, log: _Timeline, offsets: Positions | int, sure: bool) -> None:
        """Notes the last record of a partition that removes each row, or that may do so."""
        own = self.partitions == partition
        later = own & (offsets > self.offsets)
        self.removed |= later & sure
        self.unknown |= later | (~own & (offsets != _NONE) & (log.not_after(offsets) >= self.since))


@dataclass
class History:
    """Answers for one delivery attempt, during which the table takes no new records."""

    tracker: ProgressTracker
    scanner: LogScanner
    decoders: Decoders
    dead_letters: ClaimedTable
    prepare: Callable[[Block], Awaitable[PreparedBlock]]
    sink: Sink
    by_record_key: bool  # A row is removed only by a record with the key of the one that wrote it.
    mixed: bool  # A letter may be of an earlier topic of this name, whose offsets mean nothing.

    async def of(self, rows: pa.Table, names: Sequence[str]) -> Findings:
        """Looks for later records that delete these rows by the columns `names`, or truncate."""
        tracker, asked = self.tracker, _Asked(rows, names)
        below = tracker.progress.removals.at(tracker.position)
        own = np.unique(asked.partitions).tolist()
        for partition in (p for p in own if p in tracker.position):
            chosen = asked.partitions == partition
            log = await self._timeline(partition, 0)
            asked.since[chosen] = log.not_before(asked.offsets[chosen])
        for partition, position in tracker.position.items():
            offsets, until = asked.offsets[asked.partitions == partition], below.get(partition, 0)
            if until <= tracker.progress.first.get(partition, 0):
                until = 0
            last = int(offsets.max(initial=_NONE)) if self.mixed else _NONE
            end = min(max(until, last + 1), position)
            if end:
                await self._search(asked, partition, until, end)
        foreign = ~asked.in_log & self.mixed
        return Findings(asked.removed & ~foreign, (asked.unknown & ~asked.removed) | foreign)

    async def _search(self, asked: _Asked, partition: int, until: int, end: int) -> None:
        own, before = asked.partitions == partition, await self._timeline(partition, until)
        start = int(asked.offsets[own].min(initial=end))
        if not own.all():
            start = min(start, before.first_since(int(asked.since[~own].min())))
        while start < end:
            start = await self._read_on(asked, partition, before, start, end)
        # Retention and key compaction go on meanwhile.
        log = await self._timeline(partition, until)
        if log.lost_below > self.tracker.progress.first.get(partition, 0):
            # Key compaction would have taken a letter's record before a later one of its key.
            spared = own & asked.in_log & (self.by_record_key and log.lost == before.lost)
            spared &= log.not_before(asked.offsets) != _NONE
            asked.unknown |= own & ~spared & (log.lost_below > asked.offsets + 1)
            asked.unknown |= ~own & (log.not_after(log.lost_below) >= asked.since)

    async def _read_on(
        self, asked: _Asked, partition: int, log: _Timeline, start: int, end: int
    ) -> int:
        """Notes what one block removes, and returns the offset at which to go on."""
        log_ids = self.tracker.stream.log_ids
        block = await read_again(self.scanner, log_ids, self.decoders, partition, start, end)
        if not len(block):
            return block.end[partition]
        prepared = await self.prepare(block)
        return await run_in_own_thread(self._note, asked, partition, log, prepared)

    def _note(self, asked: _Asked, partition: int, log: _Timeline, prepared: PreparedBlock) -> int:
        block = prepared.block
        offsets, metadata = (
            block.records["offset"].to_numpy(),
            metadata_of(block.records, self.sink),
        )
        places = letters.places_of(pa.table({n: metadata[n] for n in POSITION}))
        asked.in_log |= mask_of(pc.is_in(asked.places, places))
        deletes = deletions_by(prepared, asked.keys.column_names)
        if prepared.befores:  # Without a key, a change names its row only by its values.
            removing = offsets[prepared.befores.rows.positions]
            asked.note(partition, log, int(removing.max(initial=_NONE)), sure=False)
        elif deletes and len(deletes.positions):
            at = offsets[deletes.positions]
            try:
                keys = deletes.rows.select(asked.keys.column_names).cast(asked.keys.schema)
            except (KeyError, ValueError, pa.ArrowException):
                asked.note(partition, log, int(at.max()), sure=False)
            else:
                groups, count = groups_of([asked.keys, keys], keys.column_names), len(asked.keys)
                last = np.full(len(groups), _NONE)
                np.maximum.at(last, groups[count:], at)
                asked.note(partition, log, last[groups[:count]], sure=True)
        if prepared.bad:
            # One that is no dead letter was applied, under a policy that could read it.
            bad = np.array(sorted(prepared.bad))
            applied = bad[~letters.holds(self.dead_letters, places.take(bad))]
            asked.note(partition, log, int(offsets[applied].max(initial=_NONE)), sure=False)
        # The letters from before a truncation that the progress knows are void, and not asked.
        if prepared.truncate is None or self.tracker.progress.record_keys.source.truncation:
            return block.end[partition]
        asked.note(partition, log, int(offsets[prepared.truncate]), sure=True)
        return int(offsets[prepared.truncate]) + 1

    async def _timeline(self, partition: int, until: int) -> _Timeline:
        log_id = self.tracker.stream.log_ids[partition]
        entries = await self.tracker.metadata.read(index.between, log_id)
        start = (await self.tracker.reader.bounds([log_id]))[log_id].start
        removed = until and await self.tracker.metadata.scan(index.removed_from, log_id, start)
        return _Timeline(entries, start, until, whole=not removed)
