"""Compacts a topic by key: of the records with one key, only the latest stays, at its own offset.

A round maps the keys of a bounded range above the cleaned offset, and then rewrites every object
below that range's end that holds a superseded record. A tombstone goes in a later round than the
records it deletes, `delete.retention.ms` after them, so a reader that saw those also sees it.
"""

from dataclasses import dataclass, field

import pyarrow as pa

from lakestream.api.logs import IndexEntry
from lakestream.api.topics import TopicSettings
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log.compaction import record_progress
from lakestream.metadata.log.rows import LogRow
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.tasks import run_cpu
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.storage.logs import Logs
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.loader import ReadUnit, units_of

_KEY_OVERHEAD = 130  # What a Python dictionary spends on an entry.


@dataclass
class _Round:
    """Maps each key below `end` to its latest offset, and so tells which records stay."""

    end: int
    expired_below: int
    latest: dict[bytes, int] = field(default_factory=dict)
    key_bytes: int = 0
    tombstones_left: bool = False

    def learn(self, table: pa.Table, start: int) -> None:
        for key, offset in zip(table["key"].to_pylist(), table["offset"].to_pylist(), strict=True):
            if key is not None and start <= offset < self.end:
                self.key_bytes += 0 if key in self.latest else len(key) + _KEY_OVERHEAD
                self.latest[key] = offset

    def kept(self, table: pa.Table) -> pa.Table:
        columns = table["key"], table["offset"], table["value"].is_null()
        mask = []
        for key, offset, tombstone in zip(*(c.to_pylist() for c in columns), strict=True):
            # A record without a key is from before the topic was compacted, and has no successor.
            keep = key is None or self.latest.get(key, offset) <= offset
            if keep and tombstone and key is not None and offset < self.end:
                keep = offset >= self.expired_below
                self.tombstones_left |= keep
            mask.append(keep)
        return table.filter(mask)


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
        round_ = _Round(min(dirty[-1].end, limit) if dirty else cleaned, expired_below)
        more = False
        async for unit, table in self.rewriter.loader.row_groups(dirty):
            await run_cpu(round_.learn, table, cleaned)
            if round_.key_bytes >= self.options.key_map_bytes and unit.end < round_.end:
                round_.end, more = unit.end, True
                break
        for entry in entries:
            if entry.start < round_.end and await self._loses_records(entry, start, round_):
                await self.rewriter.rewrite(lease, [entry], start, round_.kept)

        progress = {"cleaned_offset": round_.end, "merged_offset": 0}
        if not round_.tombstones_left:
            progress |= {"tombstone_offset": 0, "tombstone_time": 0}
        elif expiring or not row.tombstone_time:
            progress |= {"tombstone_offset": round_.end, "tombstone_time": self.clock.now_ms()}
        await self.metadata.write(record_progress, lease, row.id, progress, watermark=False)
        return more

    async def _loses_records(self, entry: IndexEntry, log_start: int, round_: _Round) -> bool:
        async for _, table in self.rewriter.loader.row_groups(units_of([entry], log_start)):
            if (await run_cpu(round_.kept, table)).num_rows < table.num_rows:
                return True
        return False


def _tombstones_due(row: LogRow, settings: TopicSettings, now: int) -> bool:
    return 0 < row.tombstone_time <= now - settings.delete_retention_ms


def _dirty_enough(dirty: list[ReadUnit], clean: int, settings: TopicSettings, now: int) -> bool:
    """Whether the dirty records have waited too long, or are many beside the `clean` bytes."""
    dirty_size = sum(unit.size for unit in dirty)
    overdue = now - dirty[0].entry.first_append_time >= settings.max_compaction_lag_ms
    return overdue or dirty_size >= settings.min_dirty_ratio * (clean + dirty_size)
