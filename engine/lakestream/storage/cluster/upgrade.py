"""Completes an upgrade once the older processes are gone, which lets the journal begin."""

import logging
import time

from lakestream.api.errors import StoreUnavailable
from lakestream.metadata import primary_keys
from lakestream.metadata.cluster import formats, processes
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.catalog_cache import CatalogCache

logger = logging.getLogger(__name__)

# Seconds. An older process that is only restarting is not shut out. Until then there is no journal.
ROLLBACK_WINDOW: float = 60
STAND_IN_WINDOW: float = 600  # A broker's, for a cluster that runs no GC.


class Upgrade:
    """Raises the format when this process has seen no older one for the whole window.

    A pause of GC holds it back too, for those who may want to return to the older release.
    """

    def __init__(self, metadata: MetadataStore, catalog: CatalogCache) -> None:
        self._metadata, self._catalog = metadata, catalog
        self._older_seen = time.monotonic()
        self._complete = False

    async def _raise_format(self, window: float) -> bool:
        """Returns whether the cluster has the new format."""
        metadata = self._metadata
        try:
            if (await metadata.read_cluster()).identity.format >= primary_keys.FORMAT:
                return True
            live = await metadata.read(processes.live)
        except StoreUnavailable:
            self._older_seen = time.monotonic()  # Nor could an older process show that it lives.
            raise
        if any(process.format < primary_keys.FORMAT for process in live):
            self._older_seen = time.monotonic()
            return False
        if time.monotonic() - self._older_seen < window:
            return False
        if (await self._catalog.refresh()).settings.gc_paused:
            return False
        await metadata.write(formats.require, primary_keys.FORMAT, watermark=True)
        logger.info("The cluster now has format %d", primary_keys.FORMAT)
        return True

    async def stand_in(self) -> None:
        """A broker's step. It leaves the primary keys to GC, since each try holds appends up."""
        self._complete = self._complete or await self._raise_format(STAND_IN_WINDOW)

    async def step(self) -> None:
        metadata = self._metadata
        if self._complete or not await self._raise_format(ROLLBACK_WINDOW):
            return
        if await metadata.read(primary_keys.are_short):
            await metadata.write(primary_keys.extend, watermark=False)
        else:
            self._complete = True
