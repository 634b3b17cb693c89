"""Keeps this process's copy of the catalog."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from lakestream.api.catalog import Catalog, Draft
from lakestream.metadata import catalog
from lakestream.metadata.journal.position import has_unshipped
from lakestream.metadata.store import MetadataStore

_T = TypeVar("_T")


class CatalogCache:
    """Reads and edits the catalog. `current` is the latest snapshot, and never goes back."""

    def __init__(self, metadata: MetadataStore) -> None:
        self.current = Catalog()
        self._metadata = metadata
        self._reading, self._editing = asyncio.Lock(), asyncio.Lock()
        self._begun = self._finished = 0

    async def refresh(self) -> Catalog:
        """Returns a snapshot with every edit committed before the call. Waiters share a read."""
        called_after = self._begun
        async with self._reading:
            if self._finished <= called_after:
                self._begun += 1
                self._keep(await self._metadata.read(catalog.refreshed, self.current))
                self._finished = self._begun
        return self.current

    async def edit(self, change: Callable[[Draft], _T]) -> _T:
        """Commits `change`, unless it raises. It runs on a thread, perhaps more than once.

        It returns only once the journal has the edit, so that a recovery knows the stream, the
        profile and the user of every record.
        """
        async with self._editing:
            before = self.current
            after, result = await self._metadata.write(
                catalog.edit, before, change, watermark=lambda edited: edited[0] is not before
            )
            self._keep(after)
        # An edit that changes nothing may repeat one whose wait has failed.
        if after is not before or await self._metadata.read(has_unshipped, "catalog_entries"):
            await self._metadata.shipped(at_once=True)
        return result

    def _keep(self, snapshot: Catalog) -> None:
        if snapshot.version > self.current.version:
            self.current = snapshot
