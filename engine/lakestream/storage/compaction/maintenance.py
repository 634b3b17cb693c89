"""Maintains compacted objects: key compaction, then merging. A lease gives each log one worker."""

from collections import defaultdict
from dataclasses import dataclass

from prometheus_client import Counter

from lakestream.api.catalog import Catalog
from lakestream.api.errors import DamagedObject
from lakestream.api.safeguards import deletable_below, settings_in_force
from lakestream.api.topics import TopicSettings
from lakestream.metadata import dialect
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.compaction import record_progress
from lakestream.metadata.log.rows import LogRow
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.leases import Leases
from lakestream.storage.compaction.by_key import KeyCompaction, may_be_due
from lakestream.storage.compaction.merge_policy import merges
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.storage.compaction.wal_to_parquet import SHARDS, report_damage
from lakestream.storage.logs import Logs
from lakestream.storage.options import EngineOptions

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
                for log_id in log_ids:
                    try:
                        await self._maintain(lease, log_id)
                    except DamagedObject as error:
                        report_damage("upkeep", log_id, error)

    async def _maintain(self, lease: Lease, log_id: int) -> None:
        more = True
        while row := (await self.metadata.read(logs.load, [log_id])).get(log_id):
            settings, limit = _settings_and_limit(self.catalog.current, row)
            if not (more and settings.compact):
                await self._merge(lease, row, settings)
                return
            now = await self.metadata.read(dialect.now_ms)
            more = await self.by_key.run_round(lease, row, settings, limit, now)

    async def _merge(self, lease: Lease, row: LogRow, settings: TopicSettings) -> None:
        if row.merged_offset >= row.compacted_offset:
            return
        entries = await self.logs.entries(row.id, row.start_offset, row.compacted_offset)
        # Cleaned and dirty records stay apart, so that the dirty share of a log is known.
        edge = row.cleaned_offset if settings.compact else 0
        for side in ([e for e in entries if e.end <= edge], [e for e in entries if e.end > edge]):
            for run in merges(side, settings, self.options):
                await self.rewriter.rewrite(lease, run, row.start_offset)
                MERGED.inc(len(run))
        progress = {"merged_offset": row.compacted_offset}
        await self.metadata.write(record_progress, lease, row.id, progress, watermark=False)


def _settings_and_limit(catalog: Catalog, row: LogRow) -> tuple[TopicSettings, int]:
    """The log's settings, and the offset that key compaction may not pass."""
    stream = catalog.by_log.get(row.id)
    if stream is None:
        return TopicSettings.of({"retention.ms": "-1"}), 0
    held = deletable_below(catalog, stream, row.id, row.bounds)
    return settings_in_force(stream), min(held, row.compacted_offset)
