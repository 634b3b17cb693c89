"""Checks that each table catalog can be reached, and records when that changes."""

import asyncio
import logging

from lakestream.api.policy import CatalogType, TableCatalog
from lakestream.api.status import CatalogStatus
from lakestream.storage.engine import Engine
from lakestream.tables import sql as materializations
from lakestream.tables.delivery import metrics
from lakestream.tables.sinks.pool import SinkPool
from lakestream.tables.sinks.threads import run_in_own_thread

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0


async def check(engine: Engine, catalogs: SinkPool, catalog: TableCatalog) -> None:
    """Returns only when the sink does, so that a hung catalog has one check and not many."""

    async def reach() -> str:
        try:
            if catalog.type != CatalogType.NONE:
                async with catalogs.using(catalog) as sink:
                    await run_in_own_thread(sink.check)
        except Exception as error:
            return catalogs.describe(error)
        return ""

    reaching = asyncio.create_task(reach())
    try:
        await asyncio.wait([reaching], timeout=PATIENCE_SECONDS)
        if not reaching.done():
            await _record(engine, catalog, f"no answer in {PATIENCE_SECONDS:g} seconds")
        await _record(engine, catalog, await reaching)
    finally:
        reaching.cancel()
        await asyncio.wait([reaching])


async def _record(engine: Engine, catalog: TableCatalog, failure: str) -> None:
    metrics.CATALOG_UP.labels(catalog.name).set(not failure)
    known = await engine.metadata.read(materializations.catalog_statuses, engine.catalog.current)
    before = known.get(catalog.name)
    if before == CatalogStatus(not failure, failure):
        return
    if failure and (before is None or before.reachable):
        log.warning("table catalog %s cannot be reached: %s", catalog.name, failure)
    settings = materializations.digest(catalog)
    await engine.metadata.write(
        materializations.record_check, catalog.name, settings, failure, watermark=False
    )
