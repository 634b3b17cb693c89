"""Stores every journalled row now and then, so that the segments before can go.

A checkpoint is read a page at a time, with no snapshot to hold and no lock. Its pages are thus of
different moments, but each row that changed meanwhile is in a later segment. So it is stored only
once those segments are, and is exact together with them.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from lakestream.api.errors import StoreUnavailable
from lakestream.api.units import MIB
from lakestream.metadata import dialect, migrations
from lakestream.metadata.journal import position, rows
from lakestream.metadata.journal.position import Position
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.objects import new_name
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.cluster.leases import Leases
from lakestream.storage.cluster.pairing import Pairing
from lakestream.storage.formats import journal
from lakestream.storage.formats.journal import CHECKPOINTS, SEGMENTS, Header, Pages
from lakestream.storage.journal.segments import BYTES
from lakestream.storage.journal.shipper import Shipper

INTERVAL_MS = 3_600_000
# One is also due when the segments since the last are this large, and that many times its size.
MIN_SEGMENT_BYTES = 256 * MIB
_SIZE_FACTOR = 4
_DEFERENCE = 1.25  # A process that is not preferred waits for so many times as much.
_REST_FACTOR = 10  # After a failure, the stores rest for so many times as long as it took.
_KEPT = 2
_DELETED_AT_ONCE = 1000


def is_due(at: Position, now_ms: int, slack: float = 1) -> bool:
    """An idle cluster takes checkpoints until those that it keeps have nothing that was deleted."""
    if not (at.triggers and at.checkpoint_time):
        return bool(at.triggers)
    is_old = now_ms - at.checkpoint_time >= slack * INTERVAL_MS and at.cut > at.kept_cut
    most = max(MIN_SEGMENT_BYTES, _SIZE_FACTOR * at.checkpoint_size)
    return is_old or at.shipped_size >= slack * most


@dataclass
class Checkpoints:
    """Takes the cluster's checkpoints, and deletes what they replace."""

    metadata: MetadataStore
    pairing: Pairing
    clock: DatabaseClock
    leases: Leases
    shipper: Shipper
    _taking: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)
    _rest_until: float = field(default=0, init=False)
    _is_pruned: bool | None = field(default=None, init=False)  # None until this process has tried.

    async def take_first(self) -> None:
        """Gives a new cluster its checkpoint before it is used, however soon this process ends."""
        row = await self.metadata.read_cluster()
        if row.next_log_id == 1 and not (await self.metadata.read(position.load)).checkpoint_time:
            await self._take_unless_taken(partial(self.shipper.wait, at_once=True))

    async def take_if_due(self) -> None:
        await asyncio.sleep(self._rest_until - time.monotonic())
        began = time.monotonic()
        try:
            await self._do_what_is_due()
        except Exception:
            self._rest_until = time.monotonic() + _REST_FACTOR * (time.monotonic() - began)
            raise

    async def _do_what_is_due(self) -> None:
        slack = 1 if self.shipper.preferred else _DEFERENCE
        if is_due(self.shipper.position, self.clock.now_ms(), slack):
            await self._take_unless_taken(self.shipper.wait)
        elif await self._would_free_room(self.shipper.position):
            async with self._taking, self.leases.hold("checkpoint") as lease:
                if lease and await self._would_free_room(await self.metadata.read(position.load)):
                    await self.take(self.shipper.wait)
        # GC also looks once, since the taker of the last checkpoint may have died before it pruned.
        elif self._is_pruned is False or (self._is_pruned is None and self.shipper.preferred):
            async with self._taking:
                await self._prune()

    async def _would_free_room(self, at: Position) -> bool:
        """Whether the volume is tight, and most of the journal is inline batches that are gone."""
        volume = self.shipper.volume
        # Checkpoints must not cost more than they free.
        least = _KEPT * (at.checkpoint_size - at.checkpoint_inline)
        if not volume or at.replaceable_size < max(least, volume.worth_freeing()):
            return False
        return at.replaceable_size >= _SIZE_FACTOR * await self.metadata.read(logs.inline_bytes)

    async def _take_unless_taken(self, shipped: Callable[[], Awaitable[object]]) -> None:
        async with self._taking, self.leases.hold("checkpoint") as lease:
            if lease and is_due(await self.metadata.read(position.load), self.clock.now_ms()):
                await self.take(shipped)

    async def take(self, shipped: Callable[[], Awaitable[object]]) -> None:
        """`shipped` returns once the bucket has every change that was committed before its call."""
        metadata = self.metadata
        assert metadata.identity
        await self.pairing.check_marker()  # Nothing is read for a bucket that is down.
        before, server = await metadata.read(position.load_with_server)
        inline = await metadata.read(logs.inline_bytes)
        with contextlib.closing(Pages()) as pages:
            place: rows.Place | None = rows.START
            while place:
                place = await metadata.scan(rows.following, place, pages.add)
            await shipped()
            after, last_server = await metadata.read(position.load_with_server)
            # The earlier pages may have rows that a replica lacks, and that no segment removes.
            if last_server != server:
                raise StoreUnavailable(
                    "the metadata store moved to another server during a checkpoint"
                )
            whole_at, now = after.cut, await metadata.read(dialect.now_ms)
            origin = metadata.identity.cluster_id, migrations.NEWEST, before.cut, before.cut_id
            key = journal.checkpoint_key(before.cut, new_name(now))
            await self.pairing.check_marker()
            await pages.create(self.pairing.objects, key, Header(*origin, now, whole_at=whole_at))
        BYTES.labels("checkpoint").inc(pages.size)
        # First, or a bucket that refuses deletions would get one checkpoint after another.
        await metadata.write(
            position.record_checkpoint, before, pages.size, inline, watermark=False
        )
        await self._prune()

    async def _prune(self) -> None:
        self._is_pruned = False
        await self._delete_replaced()
        self._is_pruned = True

    async def _delete_replaced(self) -> None:
        objects = self.pairing.objects
        kept = list((await journal.listed(objects, CHECKPOINTS)).items())[-_KEPT:]
        if len(kept) < _KEPT:
            return
        oldest, cut = kept[0]
        keys = [
            key for key in await journal.listed(objects, CHECKPOINTS, every=True) if key < oldest
        ]
        segments = await journal.listed(objects, SEGMENTS, every=True)
        if keys := keys + [key for key, number in segments.items() if number <= cut]:
            # A database from before these segments could no longer tell by them that it is behind.
            await self.pairing.advance()
        for start in range(0, len(keys), _DELETED_AT_ONCE):
            await objects.delete(keys[start : start + _DELETED_AT_ONCE])
