"""Writes compacted objects again as one, streaming, so memory does not grow with their size."""

import asyncio
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from lakestream.api.logs import IndexEntry
from lakestream.api.units import MIB
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import compaction
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.runtime.tasks import run_cpu
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.compaction.scan import scan
from lakestream.storage.compaction.wal_to_parquet import compacted_key
from lakestream.storage.formats import parquet
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.loader import ReadUnit, ReadUnitLoader, units_of

_Kept = Callable[[ReadUnit, pa.Table], pa.Table]


@dataclass
class Rewriter:
    """Replaces compacted objects of a log with a new one."""

    metadata: MetadataStore
    objects: ObjectStore
    clock: DatabaseClock
    loader: ReadUnitLoader
    options: EngineOptions

    async def rewrite(
        self,
        lease: Lease,
        old: Sequence[IndexEntry],
        log_start: int,
        kept: _Kept = lambda _, table: table,
    ) -> None:
        """Rewrites `old`, without row groups below `log_start` or the rows that `kept` drops."""
        new, removes = await self.write(old, log_start, kept)
        await self.metadata.write(
            compaction.publish_rewritten, lease, old, new, removes, watermark=True
        )

    async def merge(self, lease: Lease, old: Sequence[IndexEntry], log_start: int) -> bool:
        """Joins `old`, which ends above `log_start`. False if a zero-copy table came between."""
        new, _ = await self.write(old, log_start)
        assert new
        return await self.metadata.write(compaction.publish_merged, lease, old, new, watermark=bool)

    async def write(
        self, old: Sequence[IndexEntry], log_start: int, kept: _Kept = lambda _, table: table
    ) -> tuple[IndexEntry | None, bool]:
        """Stores the new object, unpublished. Also says whether `kept` has dropped rows."""
        log_id, units = old[0].log_id, list(units_of(old, log_start))
        removes = False

        def add(unit: ReadUnit, table: pa.Table) -> None:
            nonlocal removes
            rest = kept(unit, table)
            removes |= len(rest) < len(table)
            size = unit.size * parquet.plain_size(rest) // parquet.plain_size(table)
            builder.add(rest, size, unit.append_time)

        with tempfile.SpooledTemporaryFile(16 * MIB) as file:
            builder = parquet.Builder(file, log_id, self.options.row_group_bytes)
            try:
                await scan(self.loader, units, add)
                key = compacted_key(log_id, self.clock.now_ms())
                start = units[0].start if units else old[0].start
                end, first_append_time = old[-1].end, old[0].first_append_time
                new = await run_cpu(builder.finish, key, start, end, first_append_time)
            finally:
                await asyncio.to_thread(builder.close)
            if new:
                await self.objects.put_file(key, file)
        return new, removes
