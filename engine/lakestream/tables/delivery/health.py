"""Checks that each table catalog can be reached, and records when that changes."""

import asyncio
import logging

from lakestream.api.policy import CatalogType, TableCatalog
from lakestream.api.status import CatalogStatus
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.tables import sql
from lakestream.tables.delivery import metrics
from lakestream.tables.sinks.pool import SinkPool
from lakestream.tables.sinks.threads import run_in_own_thread

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0


async def check(
    metadata: MetadataStore, cache: CatalogCache, sinks: SinkPool, catalog: TableCatalog
) -> None:
    """Checks one catalog. Returns only when its sink does, so that checks do not pile up."""

    async def reach() -> str:
        try:
            if catalog.type != CatalogType.NONE:
                async with sinks.using(catalog) as sink:
                    await run_in_own_thread(sink.check)
        except Exception as error:
            return sinks.redactor.describe(error)
        return ""

    async def record(failure: str) -> None:
        metrics.CATALOG_UP.labels(catalog.name).set(not failure)
        before = (await metadata.read(sql.catalog_statuses, cache.current)).get(catalog.name)
        if before == CatalogStatus(not failure, failure):
            return
        if failure and (before is None or before.reachable):
            logger.warning("table catalog %s cannot be reached: %s", catalog.name, failure)
        await metadata.write(sql.record_check, catalog, failure, watermark=False)

    reaching = asyncio.create_task(reach())
    try:
        await asyncio.wait([reaching], timeout=PATIENCE_SECONDS)
        if not reaching.done():
            await record(f"no answer in {PATIENCE_SECONDS:g} seconds")
        await record(await reaching)
    finally:
        reaching.cancel()
        await asyncio.wait([reaching])
