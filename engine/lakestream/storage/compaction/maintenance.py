"""Maintains compacted objects: key compaction, then merging. A lease gives each log one worker."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_client import Counter

from lakestream.api.catalog import Catalog
from lakestream.api.errors import DamagedObject
from lakestream.api.logs import IndexEntry
from lakestream.api.pins import Standing
from lakestream.api.safeguards import deletable_below, settings_in_force
from lakestream.api.topics import TopicSettings
from lakestream.api.units import MIB
from lakestream.metadata import dialect
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import pins
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.compaction import record_merged
from lakestream.metadata.log.rows import LogRow
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.budget import Budget
from lakestream.runtime.tasks import map_bounded
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.leases import Leases
from lakestream.storage.compaction.by_key import KeyCompaction, may_be_due
from lakestream.storage.compaction.merge_policy import merges
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.storage.compaction.wal_to_parquet import SHARDS, report_damage
from lakestream.storage.logs import Logs
from lakestream.storage.options import EngineOptions

_LOGS_AT_ONCE = 4
_BYTES_AT_ONCE = 16 * MIB  # A log that needs more is worked on alone.
_RECORD_COST = 130

MERGED = Counter("lakestream_merged_objects_total", "Compacted objects merged into larger ones.")


@dataclass
class Maintenance:
    """Keeps compacted objects few, and free of superseded records."""

    metadata: MetadataStore
    catalog: CatalogCache
    leases: Leases
    logs: Logs
    by_key: KeyCompaction
    rewriter: Rewriter
    options: EngineOptions

    async def run(self) -> None:
        """Makes one pass over the logs that are due, and whose shard no other worker holds."""
        catalog = await self.catalog.refresh()
        due = set(await self.metadata.read(logs.unmerged))
        keyed = [
            log_id
            for stream in catalog.streams.values()
            if settings_in_force(stream).compact
            for log_id in stream.log_ids
        ]
        if keyed:
            now = await self.metadata.read(dialect.now_ms)
            for row in (await self.metadata.read(logs.load, keyed)).values():
                if may_be_due(row, *_settings_and_limit(catalog, row), now):
                    due.add(row.id)
        shards: dict[int, list[int]] = defaultdict(list)
        for log_id in sorted(due):
            shards[log_id % SHARDS].append(log_id)
        for shard, log_ids in shards.items():
            # Every release must use this name, so that they exclude each other.
            async with self.leases.hold(f"upkeep/{shard}") as lease:
                if lease is None:
                    continue
                await self._maintain_all(lease, log_ids)

    async def _maintain_all(self, lease: Lease, log_ids: list[int]) -> None:
        """Small logs are worked on side by side, since they mostly wait for the stores."""
        budget, merged = Budget(_BYTES_AT_ONCE), dict[int, int]()

        async def maintain(row: LogRow) -> None:
            try:
                cleaned = await self._compact_keys(lease, row, budget)
                if cleaned and cleaned.merged_offset < cleaned.compacted_offset:
                    is_done = await self._merge(lease, cleaned, budget)
                    merged[row.id] = cleaned.compacted_offset if is_done else row.merged_offset
            except DamagedObject as error:
                report_damage("upkeep", row.id, error)

        rows = await self.metadata.read(logs.load, log_ids)
        await map_bounded(rows.values(), maintain, _LOGS_AT_ONCE)
        if merged:
            await self.metadata.write(record_merged, lease, merged, watermark=False)

    async def _compact_keys(self, lease: Lease, first: LogRow, budget: Budget) -> LogRow | None:
        """Returns the log's row as it is afterwards, or None if the log is gone."""
        if not _settings_and_limit(self.catalog.current, first)[0].compact:
            return first
        entries = await self.logs.entries(first.id, first.start_offset, first.compacted_offset)
        more = True
        async with budget.holding(_memory_for(entries)):
            while row := (await self.metadata.read(logs.load, [first.id])).get(first.id):
                settings, limit = _settings_and_limit(self.catalog.current, row)
                if not (more and settings.compact):
                    break
                # The log may have grown since its memory was counted.
                limit = min(limit, first.compacted_offset)
                now = await self.metadata.read(dialect.now_ms)
                more = await self.by_key.run_round(lease, row, settings, limit, now)
        return row

    async def _merge(self, lease: Lease, row: LogRow, budget: Budget) -> bool:
        """Returns False if a merge has to be planned again."""
        entries = await self.logs.entries(row.id, row.start_offset, row.compacted_offset)
        if len(entries) < 2:
            return True
        tables = await self.metadata.read(pins.of_log, row.id, entries[0].start)
        settings, _ = _settings_and_limit(self.catalog.current, row)
        # Cleaned and dirty records stay apart, so that the dirty share of a log is known.
        edge = row.cleaned_offset if settings.compact else 0

        # No table could follow a merge across a file that only it still has.
        neighbours = itertools.pairwise(entries)
        gaps = [b.start for a, b in neighbours if any(t.has_between(a, b) for t in tables)]

        def kind(entry: IndexEntry) -> tuple[bool, int, list[Standing]]:
            standings = [table.standing(entry) for table in tables]
            return entry.end <= edge, bisect.bisect(gaps, entry.start), standings

        for (_, _, standings), alike in itertools.groupby(entries, kind):
            # A zero-copy table keeps the records that the topic has trimmed.
            start = 0 if Standing.HELD in standings else row.start_offset
            for run in merges(list(alike), settings, self.options):
                async with budget.holding(_memory_for(run)):
                    if not await self.rewriter.merge(lease, run, start):
                        return False
                MERGED.inc(len(run))
        return True


def _memory_for(entries: Sequence[IndexEntry]) -> int:
    """About the most that work on the entries can hold: their records, and a map of their keys."""
    groups = (group for entry in entries for group in entry.groups)
    return sum(group.plain_size + group.records * _RECORD_COST for group in groups)


def _settings_and_limit(catalog: Catalog, row: LogRow) -> tuple[TopicSettings, int]:
    """The log's settings, and the offset that key compaction may not pass."""
    stream = catalog.by_log.get(row.id)
    if stream is None:
        return TopicSettings.of({"retention.ms": "-1"}), 0
    held = deletable_below(catalog, stream, row.id, row.bounds)
    return settings_in_force(stream), min(held, row.compacted_offset)
