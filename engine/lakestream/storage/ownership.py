"""Keeps a second LakestreamCluster off a pair of stores.

Its brokers would take the first one's ids, its GC would go by another grace period, and its
resources would withdraw the first one's. A newcomer takes over only after it has itself watched the
lease go unrenewed, so an outage of the database hands nothing over.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import sqlalchemy as sa

from lakestream.api.errors import MustStop
from lakestream.metadata import ownership
from lakestream.metadata.store import MetadataStore
from lakestream.storage.background import repeat, running


class StoresInUse(MustStop):
    def __init__(self, other: str) -> None:
        super().__init__(
            f"these stores are in use by {other}: delete one of the two clusters, or give this "
            "one a database and a storage prefix of its own"
        )


@contextlib.asynccontextmanager
async def owning(
    metadata: MetadataStore, owner: str, *, interval: float = 2, patience: float = 30
) -> AsyncIterator[None]:
    """Raises `StoresInUse` beside another owner, and stops the engine if one takes over."""
    first = seen = await metadata.write(ownership.claim, owner, None)
    deadline = time.monotonic() + patience
    while seen.owner != owner:
        if seen != first:
            raise StoresInUse(seen.owner)
        await asyncio.sleep(interval)
        abandoned = first if time.monotonic() >= deadline else None
        seen = await metadata.write(ownership.claim, owner, abandoned)

    def renew(connection: sa.Connection) -> None:
        if (holder := ownership.claim(connection, owner, None).owner) != owner:
            raise StoresInUse(holder)

    async with running(
        repeat("renewing the stores' lease", interval, lambda: metadata.write(renew))
    ):
        yield
