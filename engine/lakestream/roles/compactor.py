"""The compactor: WAL objects become compacted objects and tables.

Compaction, upkeep and tables run side by side, and none waits for another.
"""

import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import pyarrow as pa

from lakestream.api.streams import Stream
from lakestream.metadata.cluster.processes import Process
from lakestream.registry.connect import open_registry
from lakestream.roles.settings import CompactorSettings
from lakestream.runtime.tasks import repeat, running
from lakestream.storage.compaction.by_key import KeyCompaction
from lakestream.storage.compaction.maintenance import Maintenance
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.storage.compaction.wal_to_parquet import Compaction
from lakestream.storage.engine import Engine
from lakestream.tables.delivery.scheduler import Materializer
from lakestream.tables.preview import preview


def compaction_of(
    engine: Engine, advanced: Callable[[set[int]], None] = lambda _: None
) -> Compaction:
    return Compaction(
        engine.metadata,
        engine.objects,
        engine.clock,
        engine.catalog,
        engine.leases,
        engine.processes,
        engine.loader,
        engine.options,
        advanced,
    )


def maintenance_of(engine: Engine) -> Maintenance:
    metadata, options = engine.metadata, engine.options
    rewriter = Rewriter(metadata, engine.objects, engine.clock, engine.loader, options)
    by_key = KeyCompaction(metadata, engine.clock, engine.logs, rewriter, options)
    return Maintenance(
        metadata, engine.catalog, engine.leases, engine.logs, by_key, rewriter, options
    )


async def preview_table(
    engine: Engine, stream: Stream, limit: int = 20, secrets: Path | None = None
) -> pa.Table | None:
    return await preview(engine, stream, limit, secrets)


@contextlib.asynccontextmanager
async def running_compactor(engine: Engine, settings: CompactorSettings) -> AsyncIterator[None]:
    interval = settings.interval
    async with open_registry(engine.metadata, settings.registry) as registry:
        tables = Materializer(engine, registry, interval=interval, secrets=settings.catalog_secrets)
        compaction = compaction_of(engine, tables.wake)
        poll = min(1.0, interval / 2)
        async with (
            engine.processes.join(Process("compactor")),
            contextlib.aclosing(tables),
            running(
                repeat("compaction", poll, lambda: compaction.run(older_than=interval - poll)),
                repeat("the upkeep of compacted objects", interval, maintenance_of(engine).run),
                tables.run(),
            ),
        ):
            yield
