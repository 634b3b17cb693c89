"""Loads records from any tier through the caches. No byte is used before its checksum passes."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import google_crc32c
import pyarrow as pa
from prometheus_client import Counter

from lakestream.api.errors import DamagedObject
from lakestream.api.logs import IndexEntry, Tier
from lakestream.api.units import MIB
from lakestream.metadata.log.objects import time_of
from lakestream.objects.store import ObjectStore
from lakestream.records import arrow, batches
from lakestream.runtime.budget import Budget
from lakestream.runtime.tasks import run_cpu
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.formats import parquet
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.caches import ReplayCache, TailCache
from lakestream.storage.read.read_ahead import ReadAhead

_TAIL_AGE_MS = 60_000
_REPLAY_READ_BYTES = 16 * MIB
_TAIL_READ_BYTES = 32 * MIB
_SCAN_BYTES = 4 * MIB
_REQUEST_COST = MIB // 2  # Also bounds the number of small reads at once.
# Up to here, handing a row group to a thread costs more than decoding it.
_LOOP_DECODE_BYTES = MIB
CHUNK_BYTES = 8 * MIB

DAMAGED = Counter("lakestream_damaged_reads_total", "Reads that met a missing or corrupt object.")

Content: TypeAlias = "memoryview | pa.Table"  # A WAL or inline entry's batches, or a row group.


class ReadUnit(NamedTuple):
    """The least that can be loaded: a whole WAL or inline entry, or one Parquet row group."""

    entry: IndexEntry
    number: int  # Of the row group.
    start: int
    end: int
    size: int
    plain_size: int
    max_timestamp: int
    append_time: int


def units_of(entries: Iterable[IndexEntry], after: int = 0) -> Iterator[ReadUnit]:
    """Splits entries into their read units, leaving out those that end at or before `after`."""
    for entry in entries:
        if entry.tier is not Tier.PARQUET and entry.end > after:
            times = entry.max_timestamp, entry.append_time
            yield ReadUnit(entry, 0, entry.start, entry.end, entry.size, entry.size, *times)
        start = entry.start
        for number, group in enumerate(entry.groups):
            if group.end > after:
                sizes = group.size, group.plain_size
                times = group.max_timestamp, group.append_time
                yield ReadUnit(entry, number, start, group.end, *sizes, *times)
            start = group.end


def stamped(entry: IndexEntry, data: memoryview, position: int = 0) -> memoryview:
    """Checks a WAL or inline entry's bytes, and returns its batches with their offsets set.

    `data` is the entry's object from `position` on, or its inline bytes.
    """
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


def _decoded(footer: parquet.Footer, unit: ReadUnit, data: memoryview) -> pa.Table:
    _check(unit.entry, data, unit.entry.groups[unit.number].checksum, unit.start, unit.end)
    return parquet.read_group(unit.entry, unit.number, footer, data)


def tables_of(content: Content) -> Iterable[pa.Table]:
    is_batches = isinstance(content, memoryview)
    return arrow.chunks(content, max_bytes=CHUNK_BYTES) if is_batches else [content]


class ReadUnitLoader:
    """Owns this process's read caches, and bounds the bytes of the reads in flight."""

    def __init__(self, objects: ObjectStore, clock: DatabaseClock, options: EngineOptions) -> None:
        self.tail_cache = TailCache(options.tail_cache_bytes)
        self.replay_cache = ReplayCache(options.replay_cache_bytes)
        self._read_ahead = ReadAhead(options.read_ahead_bytes)
        self._objects, self._clock = objects, clock
        self._replay_reads = Budget(_REPLAY_READ_BYTES)
        self._tail_reads, self._object_bytes = Budget(_TAIL_READ_BYTES), options.flush_size

    async def expire_caches(self) -> None:
        """Runs for good, so that a quiet process gives back what it no longer reads."""
        while True:
            await asyncio.sleep(_TAIL_AGE_MS / 1000)
            self.drop_unused()

    def drop_unused(self) -> None:
        """Drops what nobody has asked for since the last call."""
        self.tail_cache.drop_unused()
        self.replay_cache.drop_unused()
        self._read_ahead.drop_abandoned()

    async def load(self, unit: ReadUnit) -> Content:
        entry, key = unit.entry, unit.entry.key
        if key is None:
            return stamped(entry, memoryview(entry.inline or b""))
        if entry.tier is Tier.PARQUET:
            return await self.replay_cache.get((key, unit.number), lambda: self._row_group(unit))
        recent = (time_of(key) or 0) > self._clock.now_ms() - _TAIL_AGE_MS
        if key in self.tail_cache or (recent and self.tail_cache.admits(key)):
            data = await self.tail_cache.get(key, lambda: self._wal_object(entry))
            try:
                return stamped(entry, data)
            except DamagedObject:
                self.tail_cache.discard(key)
                raise
        read = partial(self._wal_range, entry)
        return await self.replay_cache.get((key, entry.log_id, entry.end), read)

    def mark_consumed(self, units: Iterable[ReadUnit], offset: int) -> None:
        """Evicts first the row groups that a reader at `offset` is past, and expects their next."""
        for unit in units:
            if unit.entry.tier is Tier.PARQUET and unit.end <= offset:
                self._read_ahead.expect(unit.entry.log_id, unit.end)
                self.replay_cache.demote((unit.entry.key, unit.number))

    async def row_groups(
        self, units: Iterable[ReadUnit]
    ) -> AsyncIterator[tuple[ReadUnit, pa.Table]]:
        """Scans row groups a few MiB at a time, without caching them."""
        for run in _read_together(units):
            for pair in zip(run, await self.read_groups(run), strict=True):
                yield pair

    async def read_groups(self, run: Sequence[ReadUnit]) -> list[pa.Table]:
        """Reads neighbouring row groups of one object in one request, without caching them."""
        entry, first, last = run[0].entry, run[0].number, run[-1].number
        size = sum(entry.groups[unit.number].length + unit.plain_size for unit in run)
        async with self._replay_reads.holding(max(size, _REQUEST_COST)):
            stored, footer = await self._read_stored(entry, first, last)
            return await run_cpu(lambda: [*map(partial(_decoded, footer), run, stored)])

    async def _row_group(self, unit: ReadUnit) -> pa.Table:
        entry, key = unit.entry, unit.entry.key
        assert key
        early = await self._read_ahead.take(key, unit.number)
        promises = self._read_ahead.reserve(entry, unit.number, unit.start) if early is None else []
        size = entry.groups[unit.number].length + unit.plain_size
        try:
            async with self._replay_reads.holding(max(size, _REQUEST_COST)):
                if early is None:
                    last = unit.number + len(promises)
                    (data, *later), footer = await self._read_stored(entry, unit.number, last)
                    for promise, group in zip(promises, later, strict=True):
                        promise.set_result(bytes(group))  # A view would keep the whole reply.
                else:
                    data, footer = memoryview(early), await self._footer(entry)
                if unit.plain_size <= _LOOP_DECODE_BYTES:
                    return _decoded(footer, unit, data)
                return await run_cpu(_decoded, footer, unit, data)
        finally:
            for promise in promises:
                if not promise.done():
                    promise.set_result(None)

    async def _read_stored(
        self, entry: IndexEntry, first: int, last: int
    ) -> tuple[list[memoryview], parquet.Footer]:
        """The unchecked bytes of each group from `first` to `last`."""
        assert entry.key
        groups = entry.groups[first : last + 1]
        start, end = groups[0].position, groups[-1].position + groups[-1].length
        # The footer follows the last group, so a small file takes one request.
        with_footer = last == len(entry.groups) - 1 and entry.key not in self.replay_cache
        length = (entry.stored_size if with_footer else end) - start
        data = await self._objects.get_range(entry.key, start, length)
        footer = await self._footer(entry, data[end - start :])
        return [data[group.position - start :][: group.length] for group in groups], footer

    async def _footer(self, entry: IndexEntry, at_hand: memoryview | None = None) -> parquet.Footer:
        async def read() -> parquet.Footer:
            assert entry.key
            data = at_hand or await self._objects.get_range(entry.key, *entry.extents[0])
            _check(entry, data, entry.checksum, entry.start, entry.end)
            return parquet.read_footer(entry.key, data)

        footer: parquet.Footer = await self.replay_cache.get(entry.key, read)
        return footer

    async def _wal_object(self, entry: IndexEntry) -> memoryview:
        """The index does not hold a WAL object's size, so the budget is charged for a full one."""
        assert entry.key
        async with self._tail_reads.holding(max(entry.stored_size, self._object_bytes)):
            return await self._objects.get(entry.key)

    async def _wal_range(self, entry: IndexEntry) -> memoryview:
        assert entry.key
        start, end = entry.extents[0].position, entry.stored_size
        async with self._replay_reads.holding(max(2 * (end - start), _REQUEST_COST)):
            data = await self._objects.get_range(entry.key, start, end - start)
            return stamped(entry, data, start)


def _read_together(units: Iterable[ReadUnit]) -> Iterator[list[ReadUnit]]:
    run: list[ReadUnit] = []
    for unit in units:
        if run and (
            (unit.entry.key, unit.number) != (run[-1].entry.key, run[-1].number + 1)
            or sum(u.plain_size for u in run) + unit.plain_size > _SCAN_BYTES
        ):
            yield run
            run = []
        run.append(unit)
    if run:
        yield run
