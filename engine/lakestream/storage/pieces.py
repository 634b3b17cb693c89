"""The unit of reading: a WAL or inline entry, or one row group. No byte is used unchecked."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import google_crc32c
import pyarrow as pa
from prometheus_client import Counter

from lakestream.api.errors import DamagedObject
from lakestream.api.logs import IndexEntry, Tier
from lakestream.api.units import MIB
from lakestream.metadata.objects import time_of
from lakestream.objects.store import ObjectStore
from lakestream.records import arrow, batches
from lakestream.storage import parquet
from lakestream.storage.background import Allowance, compute
from lakestream.storage.caches import ReplayCache, TailCache
from lakestream.storage.options import EngineOptions
from lakestream.storage.pairing import Pairing

_TAIL_AGE_MS = 60_000
_REPLAY_READ_BYTES = 16 * MIB
_TAIL_READ_BYTES = 32 * MIB
_REQUEST_COST = MIB // 2  # Also bounds the number of small reads at once.
CHUNK_BYTES = 8 * MIB

DAMAGED = Counter("lakestream_damaged_reads_total", "Reads that met a missing or corrupt object.")


class Piece(NamedTuple):
    entry: IndexEntry
    number: int  # Of the row group.
    start: int
    end: int
    size: int
    plain_size: int
    max_timestamp: int
    append_time: int


def pieces_of(entries: Iterable[IndexEntry], after: int = 0) -> Iterator[Piece]:
    """The pieces that end after the offset."""
    for entry in entries:
        if entry.tier is not Tier.PARQUET and entry.end > after:
            times = entry.max_timestamp, entry.append_time
            yield Piece(entry, 0, entry.start, entry.end, entry.size, entry.size, *times)
        start = entry.start
        for number, group in enumerate(entry.groups):
            if group.end > after:
                yield Piece(entry, number, start, group.end, *group[2:6])
            start = group.end


def span_of(entry: IndexEntry) -> tuple[int, int]:
    """Where a WAL entry's first extent starts and its last one ends."""
    return entry.extents[0].position, sum(entry.extents[-1])


def stamped(entry: IndexEntry, data: memoryview, position: int = 0) -> memoryview:
    """The batches of a WAL or inline entry, from the bytes of its object at `position`."""
    parts = [data[at - position : at - position + length] for at, length in entry.extents] or [data]
    joined = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
    _check(entry, joined, entry.checksum, entry.start, entry.end)
    time = entry.append_time if entry.log_append_time else None
    return memoryview(batches.stamp(joined, entry.start, time))


def _check(entry: IndexEntry, data: memoryview, checksum: int, start: int, end: int) -> None:
    if google_crc32c.value(data) != checksum:
        raise DamagedObject(
            entry.key or "(inline)",
            f"fails its checksum for offsets {start} to {end - 1} of log {entry.log_id}",
        )


def tables_of(content: "memoryview | pa.Table") -> Iterator[pa.Table]:
    if isinstance(content, memoryview):
        yield from arrow.chunks(content, max_bytes=CHUNK_BYTES)
    else:
        yield content


class Pieces:
    def __init__(self, objects: ObjectStore, pairing: Pairing, options: EngineOptions) -> None:
        self.tail_cache = TailCache(options.tail_cache_bytes)
        self.replay_cache = ReplayCache(options.replay_cache_bytes)
        self._objects, self._pairing = objects, pairing
        self._replay_reads = Allowance(_REPLAY_READ_BYTES)
        self._tail_reads, self._object_bytes = Allowance(_TAIL_READ_BYTES), options.flush_size

    async def expire_caches(self) -> None:
        """Runs for good, so that a quiet process gives back what it no longer reads."""
        while True:
            await asyncio.sleep(_TAIL_AGE_MS / 1000)
            self.tail_cache.drop_unused()
            self.replay_cache.drop_unused()

    async def load(self, piece: Piece) -> "memoryview | pa.Table":
        """Stamped batches, or the rows of a row group."""
        entry, key = piece.entry, piece.entry.key
        if key is None:
            return stamped(entry, memoryview(entry.inline or b""))
        if entry.tier is Tier.PARQUET:
            return await self.replay_cache.get((key, piece.number), lambda: self.read_group(piece))
        recent = (time_of(key) or 0) > self._pairing.now() - _TAIL_AGE_MS
        if key in self.tail_cache or (recent and self.tail_cache.admits(key)):
            data = await self.tail_cache.get(key, lambda: self._whole(entry))
            try:
                return stamped(entry, data)
            except DamagedObject:
                self.tail_cache.discard(key)
                raise
        return await self.replay_cache.get((key, entry.log_id, entry.end), lambda: self._old(entry))

    async def read_group(self, piece: Piece) -> pa.Table:
        """Reads past the cache."""
        entry, key, group = piece.entry, piece.entry.key, piece.entry.groups[piece.number]
        assert key
        # The footer follows the last group, so a small file takes one request.
        with_footer = group is entry.groups[-1] and key not in self.replay_cache
        length = entry.stored_size - group.position if with_footer else group.length

        async def footer() -> parquet.Footer:
            rest = data[group.length :] or await self._objects.get_range(key, *entry.extents[0])
            _check(entry, rest, entry.checksum, entry.start, entry.end)
            return parquet.read_footer(key, rest)

        async with self._replay_reads.of(max(length + group.plain_size, _REQUEST_COST)):
            data = await self._objects.get_range(key, group.position, length)
            _check(entry, data[: group.length], group.checksum, piece.start, piece.end)
            described = await self.replay_cache.get(key, footer)
            return await compute(parquet.read_group, entry, piece.number, described, data)

    async def _whole(self, entry: IndexEntry) -> memoryview:
        """The index does not hold a WAL object's size, so it counts as a full one."""
        assert entry.key
        async with self._tail_reads.of(max(span_of(entry)[1], self._object_bytes)):
            return await self._objects.get(entry.key)

    async def _old(self, entry: IndexEntry) -> memoryview:
        assert entry.key
        start, end = span_of(entry)
        async with self._replay_reads.of(max(2 * (end - start), _REQUEST_COST)):
            data = await self._objects.get_range(entry.key, start, end - start)
            return stamped(entry, data, start)
