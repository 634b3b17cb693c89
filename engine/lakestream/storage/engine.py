"""One process's handle on a cluster's stores. The roles and the library are all built on it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from lakestream.api.errors import LakestreamError, MustStop, StoreUnavailable
from lakestream.metadata.cluster import identity
from lakestream.metadata.store import MetadataStore
from lakestream.objects import open_object_store
from lakestream.objects.store import ObjectStore
from lakestream.runtime.tasks import repeat, running
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.leases import Leases
from lakestream.storage.cluster.pairing import Pairing
from lakestream.storage.cluster.processes import Members
from lakestream.storage.logs import Logs
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.loader import Pieces
from lakestream.storage.read.reader import LogReader
from lakestream.storage.read.tail import Tail
from lakestream.storage.write.writer import WalWriter

__all__ = ["Engine", "EngineOptions", "open_engine"]

_PRODUCER_ID_BLOCK = 100
_OUTAGE_AFTER = 10


class Engine:
    cluster_id: str

    def __init__(
        self,
        metadata: MetadataStore,
        objects: ObjectStore,
        storage_url: str,
        options: EngineOptions,
    ) -> None:
        self.pairing = Pairing(metadata, objects)
        self.unfenced_objects, objects = objects, self.pairing.objects
        self.metadata, self.objects, self.options = metadata, objects, options
        self.metadata_url, self.storage_url = metadata.url, storage_url
        self.catalog = CatalogCache(metadata, self.pairing)
        self.leases = Leases(metadata, options.lease_duration)
        self.members = Members(metadata, options.member_lifetime)
        self.logs = Logs(metadata)
        self.tail = Tail(metadata)
        self.pieces = Pieces(objects, self.pairing, options)
        self.reader = LogReader(metadata, self.pieces, self.tail)
        cache = self.pieces.tail_cache
        self.writer = WalWriter(metadata, objects, self.pairing, self.tail, cache, options)
        self._producer_ids: Iterator[int] = iter(())
        self._answered = time.monotonic()
        self._outage = ""

    @property
    def outage(self) -> str | None:
        """Why the database has not answered for some time."""
        silent = time.monotonic() - self._answered > _OUTAGE_AFTER
        return self._outage if silent and self._outage else None

    async def new_producer_id(self) -> int:
        while (producer_id := next(self._producer_ids, None)) is None:
            row = await self.metadata.write_for_good(
                identity.advance, next_producer_id=_PRODUCER_ID_BLOCK
            )
            end = row.next_producer_id
            self._producer_ids = iter(range(end - _PRODUCER_ID_BLOCK, end))
        return producer_id

    async def failure(self) -> MustStop:
        """Waits for a reason to stop. From then on the database is not called."""
        while self.metadata.failure is None:
            await asyncio.sleep(0.5)
        return self.metadata.failure

    async def _follow_cluster(self) -> None:
        try:
            row = await self.pairing.check()
        except StoreUnavailable as error:
            self._outage = str(error)
            raise
        self._answered, self._outage = time.monotonic(), ""
        if row.catalog_version != self.catalog.current.version:
            await self.catalog.refresh()
        await self.writer.check_inline_backlog()


@contextlib.asynccontextmanager
async def open_engine(
    *, metadata: str, storage: str, options: EngineOptions | None = None
) -> AsyncIterator[Engine]:
    """Initialises empty stores and migrates older ones. Leaving answers every queued append."""
    options = options or EngineOptions()
    objects = open_object_store(storage)
    async with contextlib.aclosing(MetadataStore(metadata)) as store:
        engine = Engine(store, objects, storage, options)
        engine.cluster_id = await engine.pairing.establish()
        await engine.catalog.refresh()
        room = (
            [] if store.is_postgresql else [repeat("keeping room for SQLite", 1, store.keep_room)]
        )
        async with running(
            *room,
            engine.writer.commit_objects(),
            engine.writer.commit_inline(),
            engine.pairing.fence.stay_ahead(),
            engine.tail.follow(),
            engine.pieces.expire_caches(),
            repeat("reading the cluster's state", 1, engine._follow_cluster),
            repeat("recording the watermark", 1, engine.pairing.record_changes),
            repeat("renewing leases", options.lease_duration / 4, engine.leases.renew),
        ):
            try:
                yield engine
            finally:
                await engine.writer.close()
        with contextlib.suppress(LakestreamError):
            await engine.pairing.record_changes(at_once=True)
