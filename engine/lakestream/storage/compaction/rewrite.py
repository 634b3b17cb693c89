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
from lakestream.storage.compaction.wal_to_parquet import compacted_key
from lakestream.storage.formats import parquet
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.loader import ReadUnit, ReadUnitLoader, units_of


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
        marker: int,
        kept: Callable[[pa.Table], pa.Table] = lambda table: table,
    ) -> None:
        """Row groups below the trim marker are left out, and so are the rows that `kept` drops."""
        log_id, pieces = old[0].log_id, list(units_of(old, marker))

        def add(piece: ReadUnit, table: pa.Table) -> None:
            rest = kept(table)
            size = piece.size * parquet.plain_size(rest) // parquet.plain_size(table)
            builder.add(rest, size, piece.append_time)

        with tempfile.SpooledTemporaryFile(16 * MIB) as file:
            builder = parquet.Builder(file, log_id, self.options.row_group_bytes)
            try:
                async for piece, table in self.loader.row_groups(pieces):
                    await run_cpu(add, piece, table)
                key = compacted_key(log_id, self.clock.now_ms())
                start = pieces[0].start if pieces else old[0].start
                new = await run_cpu(
                    builder.finish, key, start, old[-1].end, old[0].first_append_time
                )
            finally:
                await asyncio.to_thread(builder.close)
            if new:
                await self.objects.put_file(key, file)
        await self.metadata.write(compaction.publish_rewritten, lease, old, new, watermark=True)
