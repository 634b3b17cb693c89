"""Polls the metadata store, to learn of catalog edits, of outages and of reasons to stop."""

import asyncio
import time

from lakestream.api.errors import MustStop, StoreUnavailable
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.pairing import Pairing

_OUTAGE_AFTER_SECONDS = 10


class StoreMonitor:
    """Knows whether this process can use the metadata store."""

    def __init__(self, metadata: MetadataStore, pairing: Pairing, catalog: CatalogCache) -> None:
        self._metadata, self._pairing, self._catalog = metadata, pairing, catalog
        self._answered = time.monotonic()
        self._outage = ""

    @property
    def outage(self) -> str | None:
        """Why the database has not answered for some time, or None while it does."""
        silent = time.monotonic() - self._answered > _OUTAGE_AFTER_SECONDS
        return self._outage if silent and self._outage else None

    async def failure(self) -> MustStop:
        """Waits for a reason to stop. From then on the database is not called."""
        while self._metadata.failure is None:
            await asyncio.sleep(0.5)
        return self._metadata.failure

    async def poll(self) -> None:
        """Checks the pairing, and refreshes the catalog if another process has edited it."""
        try:
            row = await self._pairing.check()
        except StoreUnavailable as error:
            self._outage = str(error)
            raise
        self._answered, self._outage = time.monotonic(), ""
        if row.catalog_version != self._catalog.current.version:
            await self._catalog.refresh()
