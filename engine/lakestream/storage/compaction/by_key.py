"""Compacts a topic by key: of the records with one key, only the latest stays, at its own offset.

A round maps the keys of a bounded range above the cleaned offset, compares the keys below it with
them, and rewrites each object that holds a superseded record. So it reads an object once, and once
more if it rewrites it. A tombstone goes in a later round than the records it deletes,
`delete.retention.ms` after them, so a reader that saw those also sees it.
"""

import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

import pyarrow as pa

from lakestream.api.logs import IndexEntry
from lakestream.api.topics import TopicSettings
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log.compaction import record_progress
from lakestream.metadata.log.rows import LogRow
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.compaction import key_map
from lakestream.storage.compaction.key_map import KeyMap, Rules
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.storage.compaction.scan import scan
from lakestream.storage.logs import Logs
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.loader import ReadUnit, units_of

_T = TypeVar("_T")


def may_be_due(row: LogRow, settings: TopicSettings, limit: int, now: int) -> bool:
    return max(row.cleaned_offset, row.start_offset) < limit or _tombstones_due(row, settings, now)


@dataclass
class KeyCompaction:
    """Removes the records of a compacted topic that a later one with their key supersedes."""

    metadata: MetadataStore
    clock: DatabaseClock
    logs: Logs
    rewriter: Rewriter
    options: EngineOptions

    async def run_round(
        self, lease: Lease, row: LogRow, settings: TopicSettings, limit: int, now: int
    ) -> bool:
        """Cleans the records below `limit`. Says whether another round should follow at once."""
        start, cleaned = row.start_offset, max(row.cleaned_offset, row.start_offset)
        entries = await self.logs.entries(row.id, start, row.compacted_offset)
        units = [unit for unit in units_of(entries, start) if unit.start < limit]
        aged = now - settings.min_compaction_lag_ms
        dirty = [u for u in units if cleaned < min(u.end, limit) and u.append_time <= aged]
        expiring = _tombstones_due(row, settings, now)
        clean_size = sum(unit.size for unit in units if unit.end <= cleaned)
        if not expiring and not (dirty and _dirty_enough(dirty, clean_size, settings, now)):
            return False

        # A table that went back to rebuild still needs the tombstones above it.
        expired_below = min(row.tombstone_offset, limit) if expiring else 0
        most = key_map.capacity(self.options.key_map_bytes)
        taken = next(_parts(dirty, key_map.records_of, most), [])
        end = min(taken[-1].end, limit) if taken else cleaned
        rules = Rules(secrets.token_bytes(16), end, expired_below, self.options.key_map_bytes)
        clean_end = taken[0].start if taken else end
        async with self._mapped(taken, rules) as newer:
            tombstones_left = newer.keeps_tombstones()
            for part in _parts([e for e in entries if e.start < end], attrgetter("records"), most):
                clean = [unit for unit in units_of(part, start) if unit.start < clean_end]
                async with self._mapped(clean, rules, newer) as older:
                    tombstones_left |= older.keeps_tombstones()
                    await self._rewrite(lease, part, start, older, newer)

        progress = {"cleaned_offset": end, "merged_offset": 0}
        if not tombstones_left:
            progress |= {"tombstone_offset": 0, "tombstone_time": 0}
        elif expiring or not row.tombstone_time:
            progress |= {"tombstone_offset": end, "tombstone_time": self.clock.now_ms()}
        await self.metadata.write(record_progress, lease, row.id, progress, watermark=False)
        return len(taken) < len(dirty)

    @contextlib.asynccontextmanager
    async def _mapped(
        self, units: list[ReadUnit], rules: Rules, later: KeyMap | None = None
    ) -> AsyncIterator[KeyMap]:
        with contextlib.closing(KeyMap(units, rules)) as keys:
            await scan(self.rewriter.loader, units, keys.learn)
            await keys.resolve(later)
            yield keys

    async def _rewrite(
        self, lease: Lease, entries: list[IndexEntry], log_start: int, *maps: KeyMap
    ) -> None:
        def kept(unit: ReadUnit, table: pa.Table) -> pa.Table:
            return next((m.kept(unit, table) for m in maps if m.removes_from(unit)), table)

        for entry in entries:
            if any(m.removes_from(unit) for unit in units_of([entry], log_start) for m in maps):
                await self.rewriter.rewrite(lease, [entry], log_start, kept)


def _parts(items: list[_T], records: Callable[[_T], int], most: int) -> Iterator[list[_T]]:
    """Cuts the list into parts of at most that many records, or else of one item."""
    part: list[_T] = []
    count = 0
    for item in items:
        if part and count + records(item) > most:
            yield part
            part, count = [], 0
        part.append(item)
        count += records(item)
    if part:
        yield part


def _tombstones_due(row: LogRow, settings: TopicSettings, now: int) -> bool:
    return 0 < row.tombstone_time <= now - settings.delete_retention_ms


def _dirty_enough(dirty: list[ReadUnit], clean: int, settings: TopicSettings, now: int) -> bool:
    """Whether the dirty records have waited too long, or are many beside the `clean` bytes."""
    dirty_size = sum(unit.size for unit in dirty)
    overdue = now - dirty[0].entry.first_append_time >= settings.max_compaction_lag_ms
    return overdue or dirty_size >= settings.min_dirty_ratio * (clean + dirty_size)
