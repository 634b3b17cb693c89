"""The compactor role, which turns WAL objects into compacted objects, and logs into tables.

Compaction, maintenance and tables run side by side, and none waits for another.
"""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import pyarrow as pa

from lakestream.api.overview import DeadLetters
from lakestream.api.resolution import Resolution
from lakestream.api.streams import Stream
from lakestream.api.tables import chosen_table
from lakestream.metadata.cluster.processes import Process
from lakestream.registry.connect import open_registry
from lakestream.roles.settings import CompactorSettings
from lakestream.runtime.tasks import repeat, running
from lakestream.schemas.source import SchemaRegistry
from lakestream.storage.compaction.by_key import KeyCompaction
from lakestream.storage.compaction.maintenance import Maintenance
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.storage.compaction.wal_to_parquet import Compaction
from lakestream.storage.engine import Engine
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.delivery.attempt import DeliveryAttempt
from lakestream.tables.delivery.scheduler import Materializer
from lakestream.tables.letter_reasons import dead_letters_of
from lakestream.tables.preview import preview
from lakestream.tables.sinks.pool import SinkPool


def compaction_of(engine: Engine) -> Compaction:
    """Builds the compaction of WAL objects."""
    return Compaction(
        engine.metadata,
        engine.objects,
        engine.clock,
        engine.catalog,
        engine.leases,
        engine.processes,
        engine.options,
    )


def rewriter_of(engine: Engine) -> Rewriter:
    return Rewriter(engine.metadata, engine.objects, engine.clock, engine.loader, engine.options)


def maintenance_of(engine: Engine) -> Maintenance:
    """Builds the key compaction and the merging of compacted objects."""
    metadata, options, rewriter = engine.metadata, engine.options, rewriter_of(engine)
    by_key = KeyCompaction(metadata, engine.clock, engine.logs, rewriter, options)
    return Maintenance(
        metadata, engine.catalog, engine.leases, engine.logs, by_key, rewriter, options
    )


def sinks_of(engine: Engine, secrets: Path | None) -> SinkPool:
    return SinkPool(engine.metadata, engine.objects, engine.storage_url, secrets)


def materializer_of(
    engine: Engine, registry: SchemaRegistry, interval: float, secrets: Path | None = None
) -> Materializer:
    """Builds the scheduler that keeps tables up to date. The caller runs and closes it."""
    attempt = DeliveryAttempt(
        engine.cluster_id,
        engine.metadata,
        engine.clock,
        engine.catalog,
        engine.leases,
        engine.reader,
        LogScanner(engine.metadata, engine.objects, engine.loader),
        engine.logs,
        registry,
        sinks_of(engine, secrets),
        rewriter_of(engine),
        interval,
    )
    return Materializer(attempt)


async def preview_table(
    engine: Engine, stream: Stream, limit: int = 20, secrets: Path | None = None, name: str = ""
) -> pa.Table | None:
    """Returns the newest rows of the stream's table of that name; None if it is not there."""
    table = chosen_table(engine.catalog.current, stream, name).resolution
    sinks = sinks_of(engine, secrets)
    try:
        return await preview(sinks, stream, table, limit)
    finally:
        await sinks.close()


async def list_dead_letters(
    engine: Engine, stream: Stream, table: Resolution, secrets: Path | None = None
) -> DeadLetters:
    sinks = sinks_of(engine, secrets)
    try:
        return await dead_letters_of(sinks, stream, table)
    finally:
        await sinks.close()


@contextlib.asynccontextmanager
async def running_compactor(engine: Engine, settings: CompactorSettings) -> AsyncIterator[None]:
    """Runs the compactor in the background for as long as the context is open."""
    interval = settings.interval
    async with open_registry(engine.metadata, settings.registry) as registry:
        tables = materializer_of(engine, registry, interval, settings.catalog_secrets)
        compaction = compaction_of(engine)
        poll = min(1.0, interval / 2)
        async with (
            engine.processes.join(Process("compactor")),
            contextlib.aclosing(tables),
            running(
                repeat("compaction", poll, lambda: compaction.run(older_than=interval - poll)),
                repeat(
                    "the maintenance of compacted objects", interval, maintenance_of(engine).run
                ),
                tables.run(),
            ),
        ):
            yield
