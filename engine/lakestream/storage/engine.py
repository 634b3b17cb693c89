"""Puts the storage services together on one pair of stores, and runs their background work.

Only the entry points (roles, commands, the library and repair) see an `Engine`. They hand each part
the services that it uses.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from lakestream.api.errors import LakestreamError
from lakestream.metadata.store import MetadataStore
from lakestream.objects import open_object_store
from lakestream.objects.folder import FolderStore
from lakestream.objects.store import ObjectStore
from lakestream.runtime.tasks import repeat, running
from lakestream.storage.cluster import failover
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.cluster.leases import Leases
from lakestream.storage.cluster.monitor import StoreMonitor
from lakestream.storage.cluster.pairing import Pairing
from lakestream.storage.cluster.processes import LiveProcesses
from lakestream.storage.journal.checkpoints import Checkpoints
from lakestream.storage.journal.shipper import Shipper
from lakestream.storage.logs import Logs
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.loader import ReadUnitLoader
from lakestream.storage.read.reader import LogReader
from lakestream.storage.read.tail import Tail
from lakestream.storage.write.writer import WalWriter

_LAST_CUT_SECONDS = 5


class Engine:
    """The storage services of one process."""

    cluster_id: str

    def __init__(
        self,
        metadata: MetadataStore,
        objects: ObjectStore,
        storage_url: str,
        options: EngineOptions,
    ) -> None:
        self.clock = DatabaseClock()
        self.pairing = Pairing(metadata, objects, self.clock)
        volume = objects.reserve if isinstance(objects, FolderStore) else None
        self.unfenced_objects, objects = objects, self.pairing.objects
        self.metadata, self.objects, self.options = metadata, objects, options
        self.metadata_url, self.storage_url = metadata.url, storage_url
        self.catalog = CatalogCache(metadata)
        self.monitor = StoreMonitor(metadata, self.pairing, self.catalog)
        self.leases = Leases(metadata, options.lease_duration)
        self.processes = LiveProcesses(metadata, options.process_lifetime)
        self.tail = Tail(metadata)
        self.loader = ReadUnitLoader(objects, self.clock, options)
        self.reader = LogReader(metadata, self.loader, self.tail)
        fence, cache = self.pairing.fence, self.loader.tail_cache
        self.shipper = Shipper(metadata, objects, options, volume)
        self.checkpoints = Checkpoints(
            metadata, self.pairing, self.clock, self.leases, self.shipper
        )
        self.writer = WalWriter(
            metadata, objects, self.clock, fence, self.shipper, self.tail, cache, options
        )
        self.logs = Logs(metadata, self.catalog, self.writer)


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
        store.shipped = engine.shipper.wait
        await store.read_cluster()  # The server's name has changed if the tables are new.
        store.check_server = partial(failover.check_server, store, engine.pairing)

        async def poll() -> None:
            await engine.monitor.poll()
            await engine.writer.inline_budget.measure_backlog()

        sqlite = not store.is_postgresql
        async with running(
            *([repeat("keeping room for SQLite", 1, store.keep_room)] if sqlite else []),
            engine.writer.object_lane.run(),
            engine.writer.inline_lane.run(),
            engine.pairing.fence.renew_while_busy(),
            engine.shipper.run(),
            repeat("taking a checkpoint", 1, engine.checkpoints.take_if_due),
            engine.tail.follow(),
            engine.loader.expire_caches(),
            repeat("reading the cluster's state", 1, poll),
            repeat("recording the watermark", 1, engine.pairing.record_changes),
            repeat("renewing leases", options.lease_duration / 4, engine.leases.renew),
        ):
            try:
                await engine.checkpoints.take_first()
                yield engine
            finally:
                await engine.writer.close()
            with contextlib.suppress(LakestreamError, TimeoutError):
                await asyncio.wait_for(engine.shipper.wait(at_once=True), _LAST_CUT_SECONDS)
        with contextlib.suppress(LakestreamError):
            await engine.pairing.record_changes(at_once=True)
