"""The compactor: WAL objects become compacted objects and tables.

Compaction, upkeep and tables run side by side, and none waits for another.
"""

import contextlib
from collections.abc import AsyncIterator

from lakestream.metadata.cluster.processes import Member
from lakestream.registry import registry_of
from lakestream.roles.settings import CompactorSettings
from lakestream.runtime.tasks import repeat, running
from lakestream.storage.compaction import maintenance
from lakestream.storage.compaction.wal_to_parquet import Compaction
from lakestream.storage.engine import Engine
from lakestream.tables.delivery.scheduler import Materializer


@contextlib.asynccontextmanager
async def running_compactor(engine: Engine, settings: CompactorSettings) -> AsyncIterator[None]:
    interval = settings.interval
    async with registry_of(engine, settings.registry) as registry:
        tables = Materializer(engine, registry, interval=interval, secrets=settings.catalog_secrets)
        compaction = Compaction(engine, tables.wake)
        poll = min(1.0, interval / 2)
        async with (
            engine.members.join(Member("compactor")),
            contextlib.aclosing(tables),
            running(
                repeat("compaction", poll, lambda: compaction.run(older_than=interval - poll)),
                repeat(
                    "the upkeep of compacted objects", interval, lambda: maintenance.tend(engine)
                ),
                tables.run(),
            ),
        ):
            yield
