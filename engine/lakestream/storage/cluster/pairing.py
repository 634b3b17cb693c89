"""Makes sure that the database and the object store belong together, and notices a restore.

The marker, the object `cluster.json`, names the cluster and a watermark: a counter that the
database has reached. The database's watermark rises first, so the marker is always read first: a
database below it went back in time. The marker is replaced only if it is still as it was read, so
it never goes back, and a recovery's fence stays up.

The watermark rises only every few seconds. A database that lacks less is known by the journal: its
next segment exists already, and came from elsewhere.
"""

import asyncio
import math
import time
import uuid
from typing import ClassVar

from lakestream.api.errors import DamagedObject, StoresNotPaired, StoreUnavailable
from lakestream.api.values import Value
from lakestream.metadata.cluster import identity
from lakestream.metadata.cluster.identity import ClusterRow, Identity
from lakestream.metadata.journal import position
from lakestream.metadata.journal.position import Position
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore, Versioned
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.cluster.fence import Fence, FencedStore
from lakestream.storage.formats import journal
from lakestream.storage.formats.checked_json import decode_document, find_document, replace_document

MARKER = "cluster.json"
DATA_FOLDERS = ("wal", "compacted")
WATERMARK_INTERVAL: float = 5
_ATTEMPTS = 8


class Marker(Value, frozen=True):
    """The content of `cluster.json`. A recovery leaps past its counters."""

    COPIED: ClassVar = ("cluster_id", "format", "next_log_id", "next_producer_id")  # From the row.

    cluster_id: str
    format: int
    watermark: int
    next_log_id: int
    next_producer_id: int
    generation: int = 0
    cut: int = 0  # The journal has come at least so far.

    @classmethod
    def of(cls, row: ClusterRow, at: Position) -> "Marker":
        return cls(*row.identity, row.next_log_id, row.next_producer_id, at.generation, at.cut)

    @property
    def recovery_token(self) -> str:
        """Names this cluster's next recovery, so that asking for one asks for no later one."""
        return f"{self.cluster_id[:8]}-{self.generation + 1}"

    @property
    def identity(self) -> Identity:
        return Identity(self.cluster_id, self.format, self.watermark)


async def read_marker(objects: ObjectStore) -> Marker | None:
    return marker_in(await find_document(objects, MARKER))


def marker_in(stored: Versioned | None) -> Marker | None:
    try:
        return decode_document(MARKER, stored.data, Marker) if stored else None
    except DamagedObject as error:
        raise StoresNotPaired(f"{error}; remove it and run `lakestream recover`") from None


async def holds_data(objects: ObjectStore) -> bool:
    for folder in (*DATA_FOLDERS, journal.SEGMENTS, journal.CHECKPOINTS):
        async for _ in objects.list(folder):
            return True
    return False


async def require_cuts_after(cut: int, metadata: MetadataStore, objects: ObjectStore) -> None:
    """Raises `BehindTheJournal` if the bucket has a later cut that the database lacks."""
    while header := await journal.find_header(objects, journal.segment_key(cut := cut + 1)):
        await metadata.check(position.require, header.cut, header.cut_id)


class Pairing:
    """Checks the two stores against each other, and raises the watermark in both."""

    def __init__(self, metadata: MetadataStore, objects: ObjectStore, clock: DatabaseClock) -> None:
        self.fence = Fence(self.check_marker)
        self.objects: ObjectStore = FencedStore(objects, self.fence)
        self._metadata = metadata
        metadata.check_fence = self.fence.check
        self._clock = clock
        self._raised_at = -math.inf  # When the database's watermark was last seen to rise.
        self._recorded = 0  # The marker's watermark, as last read or written.
        self._needed = 0  # A marker with this watermark covers the changes of this process.
        self._advancing = asyncio.Lock()
        self._generation = 0

    async def establish(self) -> str:
        """Initialises empty stores and migrates older ones. Gives the cluster's id."""
        with self.fence.reading():
            marker = await read_marker(self.objects)
            row, migrated = await self._metadata.read(identity.inspect)
            if marker is None and (
                row.identity.watermark if row else await holds_data(self.objects)
            ):
                # Another process may have initialised both between the two reads.
                marker = _required(await read_marker(self.objects))
                row, migrated = await self._metadata.read(identity.inspect)
            if marker:
                identity.check_identity(row.identity if row else None, marker.identity)
            if row is None or not migrated:
                row = await self._metadata.write(
                    identity.initialise, uuid.uuid4().hex, watermark=False
                )
            self._observe(row)
            at = await self._metadata.read(position.load)
            self._generation = at.generation
            await self._check_journal(at)
            if marker is None:
                await replace_document(self.objects, MARKER, Marker.of(row, at), None)
            if marker is None or marker.generation < at.generation:
                await self.advance()
        return row.identity.cluster_id

    async def check(self) -> ClusterRow:
        """Checks the database against what this process has seen of it."""
        changed, self._metadata.changed = self._metadata.changed, False
        try:
            row = await self._metadata.read_cluster()
        except BaseException:
            self._metadata.changed |= changed
            raise
        if changed:
            self._needed = max(self._needed, row.identity.watermark + 1)
        self._observe(row)
        return row

    async def check_marker(self) -> Versioned | None:
        """Checks the database against the object store, and gives the marker as it is stored."""
        with self.fence.reading():
            stored = await find_document(self.objects, MARKER)
            try:
                marker = _required(marker_in(stored))
                self._observe(await self._metadata.check(identity.load_checked, marker.identity))
                await self._check_journal(await self._metadata.check(position.load))
            except StoresNotPaired as error:
                self._metadata.failure = error
                raise
        # A store without conditional writes, or an older release, can put the marker back.
        self._needed, self._recorded = max(self._needed, self._recorded), marker.watermark
        return stored

    async def record_changes(self, *, at_once: bool = False) -> None:
        """Raises the watermark if a write asked for it. One process does so for all."""
        if at_once and self._metadata.changed:
            await self.check()
        due = at_once or time.monotonic() - self._raised_at >= WATERMARK_INTERVAL
        if not due or self._needed <= self._recorded:
            return
        assert self._metadata.identity
        unless_past = None if at_once else self._metadata.identity.watermark
        async with self._advancing:
            stored = await self.check_marker()
            if self._needed > self._recorded:
                await self._raise_watermark(stored, unless_past)

    async def advance(self) -> None:
        """Raises the watermark now, so that a restore which loses any earlier commit is noticed."""
        async with self._advancing:
            await self._raise_watermark(await self.check_marker(), None)

    async def _check_journal(self, at: Position) -> None:
        if at.generation != self._generation:
            raise StoresNotPaired(
                "the database was recovered while this process ran: start it again"
            )
        await require_cuts_after(at.cut, self._metadata, self.objects)

    async def _raise_watermark(self, stored: Versioned | None, unless_past: int | None) -> None:
        at = await self._metadata.read(position.load)
        for _ in range(_ATTEMPTS):
            row = await self._metadata.write(identity.raise_watermark, unless_past, watermark=False)
            if row is None:
                return
            self._observe(row)
            if await replace_document(self.objects, MARKER, Marker.of(row, at), stored):
                self._recorded = row.identity.watermark
                return
            stored, unless_past = await self.check_marker(), None
            # An equal one may come from a copy of this database, which must be left behind.
            if self._recorded > row.identity.watermark:
                return
        raise StoreUnavailable(f"cannot write {MARKER}: it was refused {_ATTEMPTS} times")

    def _observe(self, row: ClusterRow) -> None:
        known = self._metadata.identity
        if known and row.identity.watermark > known.watermark:
            self._raised_at = time.monotonic()
        if known is None or row.identity.watermark >= known.watermark:
            self._metadata.identity = row.identity
        self._clock.set(row.now)


def _required(marker: Marker | None) -> Marker:
    if marker is None:
        raise StoresNotPaired(
            f"the stores are in use, but the object store has no {MARKER}: correct the storage "
            "URL or, if only that object was lost, run `lakestream recover`"
        )
    return marker
