"""Keeps a database and an object store paired.

The marker object names the cluster and a watermark that the database has reached. The database's
watermark rises first, so the marker is always read first: a database below it went back in time.
"""

import asyncio
import time
import uuid

from lakestream.api.errors import DamagedObject, MissingObject, StoresNotPaired
from lakestream.api.values import Value
from lakestream.metadata import cluster
from lakestream.metadata.cluster import ClusterRow, Identity
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.storage.documents import read_document, write_document

MARKER = "cluster.json"
DATA_FOLDERS = ("wal", "compacted")
WATERMARK_INTERVAL = 5


class Marker(Value, frozen=True):
    cluster_id: str
    format: int
    watermark: int
    next_log_id: int
    next_producer_id: int

    @property
    def identity(self) -> Identity:
        return Identity(self.cluster_id, self.format, self.watermark)


async def read_marker(objects: ObjectStore) -> Marker | None:
    try:
        return await read_document(objects, MARKER, Marker)
    except MissingObject:
        return None
    except DamagedObject as error:
        raise StoresNotPaired(f"{error}; remove it and run `lakestream recover`") from None


async def write_marker(objects: ObjectStore, row: ClusterRow) -> None:
    marker = Marker(*row.identity, row.next_log_id, row.next_producer_id)
    await write_document(objects, MARKER, marker)


class Pairing:
    def __init__(self, metadata: MetadataStore, objects: ObjectStore) -> None:
        self._metadata, self._objects = metadata, objects
        self._clock_offset = 0.0
        self._advanced = -float(WATERMARK_INTERVAL)
        self._advancing = asyncio.Lock()

    def now(self) -> int:
        """About the database's clock, whatever this machine's says."""
        return int(time.monotonic() * 1000 + self._clock_offset)

    async def establish(self) -> str:
        """Initialises empty stores and migrates older ones. Gives the cluster's id."""
        marker = await read_marker(self._objects)
        row, migrated = await self._metadata.read(cluster.inspect)
        if marker is None and (row.identity.watermark if row else await self._holds_data()):
            # Another process may have initialised both between the two reads.
            marker = await self._required_marker()
            row, migrated = await self._metadata.read(cluster.inspect)
        if marker:
            cluster.check_identity(row.identity if row else None, marker.identity)
        if row is None or not migrated:
            row = await self._metadata.write(cluster.initialise, uuid.uuid4().hex)
        self._saw(row)
        if marker is None:
            await write_marker(self._objects, row)
            await self.advance()
        return row.identity.cluster_id

    async def check(self) -> ClusterRow:
        row = await self._metadata.read_cluster()
        self._saw(row)
        return row

    def note_change(self) -> None:
        """Something was committed that a restore must not lose unnoticed."""
        self._metadata.changed = True

    async def record_changes(self, *, at_once: bool = False) -> None:
        due = at_once or time.monotonic() - self._advanced >= WATERMARK_INTERVAL
        if self._metadata.changed and due:
            await self.advance()

    async def advance(self) -> None:
        async with self._advancing:
            changed, self._metadata.changed = self._metadata.changed, False
            try:
                marker = await self._required_marker()
                await self._metadata.read_cluster(marker.identity)
                row = await self._metadata.write(cluster.advance, watermark=1)
                self._saw(row)
                await write_marker(self._objects, row)
            except BaseException as error:
                self._metadata.changed |= changed
                if isinstance(error, StoresNotPaired):
                    self._metadata.failure = error
                raise
            self._advanced = time.monotonic()

    def _saw(self, row: ClusterRow) -> None:
        known = self._metadata.identity
        if known is None or row.identity.watermark >= known.watermark:
            self._metadata.identity = row.identity
        self._clock_offset = row.now - time.monotonic() * 1000

    async def _required_marker(self) -> Marker:
        marker = await read_marker(self._objects)
        if marker is None:
            raise StoresNotPaired(
                f"the stores are in use, but the object store has no {MARKER}: correct the storage "
                "URL or, if only that object was lost, run `lakestream recover`"
            )
        return marker

    async def _holds_data(self) -> bool:
        for folder in DATA_FOLDERS:
            async for _ in self._objects.list(folder):
                return True
        return False
