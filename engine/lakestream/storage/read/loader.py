"""Loads records from any tier through the caches. No byte is used before its checksum passes."""

import asyncio
from collections.abc import AsyncIterator, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import google_crc32c
import pyarrow as pa
from prometheus_client import Counter

from lakestream.api.errors import DamagedObject, LakestreamError
from lakestream.api.logs import Extent, IndexEntry, Tier
from lakestream.api.units import MIB
from lakestream.metadata.log.objects import time_of
from lakestream.objects.store import ObjectStore
from lakestream.records import arrow, batches
from lakestream.runtime.budget import Budget
from lakestream.runtime.tasks import run_cpu
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.formats import parquet
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.caches import ReplayCache, SharedReads, TailCache
from lakestream.storage.read.consumers import Consumers
from lakestream.storage.read.spans import Span, coalesce

_UNUSED_SECONDS = 60
_TAIL_AGE_MS = 5_000  # Up to this age, others are likely to want the rest of an entry's object.
_CLOCK_ERROR_MS = 1_000
_REPLAY_READ_BYTES = 16 * MIB
_TAIL_READ_BYTES = 16 * MIB
_EARLY_READ_BYTES = 16 * MIB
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

    @property
    def name(self) -> Hashable:
        """What caches know a unit of an object by."""
        entry = self.entry
        return (entry.key, self.number) if entry.groups else (entry.key, entry.log_id, entry.end)

    @property
    def extent(self) -> Extent:
        """Where it lies in its object."""
        if groups := self.entry.groups:
            return Extent(groups[self.number].position, groups[self.number].length)
        start = self.entry.extents[0].position
        return Extent(start, self.entry.stored_size - start)


Outcomes: TypeAlias = "dict[Hashable, Content | LakestreamError]"  # By the unit's name.


def spans_of(units: Iterable[ReadUnit]) -> list[Span[ReadUnit]]:
    """The requests that read these units, leaving out the inline ones."""
    return coalesce((unit.entry.key, unit.extent, unit) for unit in units if unit.entry.key)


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


def _outcome(entry: IndexEntry, data: memoryview, position: int = 0) -> memoryview | DamagedObject:
    try:
        return stamped(entry, data, position)
    except DamagedObject as error:
        return error


async def _decode(
    footer: parquet.Footer, unit: ReadUnit, data: memoryview
) -> "Content | LakestreamError":
    try:
        if unit.plain_size <= _LOOP_DECODE_BYTES:
            return _decoded(footer, unit, data)
        return await run_cpu(_decoded, footer, unit, data)
    except DamagedObject as error:
        return error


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
        self.consumers = Consumers(options.read_ahead_bytes)
        self._objects, self._clock = objects, clock
        self._spans = SharedReads[Outcomes]()
        self._replay_reads, self._early_reads = (
            Budget(_REPLAY_READ_BYTES),
            Budget(_EARLY_READ_BYTES),
        )
        self._tail_reads, self._object_bytes = Budget(_TAIL_READ_BYTES), options.flush_size

    async def expire_caches(self) -> None:
        """Runs for good, so that a quiet process gives back what it no longer reads."""
        try:
            while True:
                await asyncio.sleep(_UNUSED_SECONDS)
                self.drop_unused()
        finally:
            await self.consumers.close()

    def drop_unused(self) -> None:
        """Drops what nobody has asked for since the last call."""
        self.tail_cache.drop_unused()
        self.replay_cache.drop_unused()
        self.consumers.drop_idle()

    def is_cold(self, entry: IndexEntry) -> bool:
        """Whether the entry is in an object, and not one that belongs in the tail cache."""
        if (key := entry.key) is None or key in self.tail_cache:
            return False
        if entry.groups or entry.first_append_time < self._clock.now_ms() - _TAIL_AGE_MS:
            return True
        # A writer names an object before it commits it. A later name is that of a copy.
        named = time_of(key)
        is_original = named is not None and named <= entry.first_append_time + _CLOCK_ERROR_MS
        return not (is_original and self.tail_cache.admits(key))

    async def load(self, unit: ReadUnit) -> Content:
        [content] = await self.load_all([unit], {})
        if isinstance(content, LakestreamError):
            raise content
        return content

    async def load_all(
        self, units: Sequence[ReadUnit], early: Mapping[Hashable, memoryview]
    ) -> "list[Content | LakestreamError]":
        """Gives each unit's content, or why it cannot be read. `early` is from `read_early`."""
        found: Outcomes = {}
        recent: dict[str, list[ReadUnit]] = {}
        cold, loads = [], []
        for unit in units:
            key, name = unit.entry.key, unit.name
            if key is None:
                found[name] = _outcome(unit.entry, memoryview(unit.entry.inline or b""))
            elif name in early:
                if unit.entry.groups:
                    loads.append(self._decode_early(unit, early[name]))
                else:
                    found[name] = early[name]
            elif key in recent or not self.is_cold(unit.entry):
                recent.setdefault(key, []).append(unit)
            elif (content := self.replay_cache.find(name)) is not None:
                found[name] = content
            else:
                cold.append(unit)
        loads += map(self._load_recent, recent.values())
        for span in spans_of(cold):
            names = tuple(unit.name for unit in span.items)
            loads.append(self._spans.join(names, partial(self._load_span, span)))
        for outcomes in await asyncio.gather(*loads):
            found |= outcomes
        return [found[unit.name] for unit in units]

    async def read_early(self, span: Span[ReadUnit]) -> list[memoryview | None]:
        """Reads WAL entries' batches, or row groups as they are stored. None for what fails.

        The caller accounts for the units' own bytes. A failure is left for their reader to meet.
        """
        outcomes: Iterable[object]
        if not self.is_cold(span.items[0].entry):
            recent = await self._load_recent(span.items)
            outcomes = (recent[unit.name] for unit in span.items)
        else:
            gaps = span.length - sum(unit.extent.length for unit in span.items)
            try:
                async with self._early_reads.holding(max(gaps, _REQUEST_COST // 2)):
                    if span.items[0].entry.groups:
                        outcomes, _ = await self._read_stored(span.items)
                    else:
                        outcomes = await self._read_entries(span)
            except LakestreamError:
                outcomes = [None] * len(span.items)
        return [each if isinstance(each, memoryview) else None for each in outcomes]

    def mark_consumed(self, units: Iterable[ReadUnit], offset: int) -> None:
        """Evicts first the row groups that a reader at `offset` is past."""
        for unit in units:
            if unit.entry.groups and unit.end <= offset:
                self.replay_cache.demote(unit.name)

    async def row_groups(
        self, units: Iterable[ReadUnit]
    ) -> AsyncIterator[tuple[ReadUnit, pa.Table]]:
        """Scans row groups a few MiB at a time, without caching them."""
        for run in _read_together(units):
            for pair in zip(run, await self.read_groups(run), strict=True):
                yield pair

    async def read_groups(self, run: Sequence[ReadUnit]) -> list[pa.Table]:
        """Reads neighbouring row groups of one object in one request, without caching them."""
        size = sum(unit.extent.length + unit.plain_size for unit in run)
        async with self._replay_reads.holding(max(size, _REQUEST_COST)):
            stored, footer = await self._read_stored(run)
            return await run_cpu(lambda: [*map(partial(_decoded, footer), run, stored)])

    async def _load_recent(self, units: list[ReadUnit]) -> Outcomes:
        """Loads entries of one WAL object through the tail cache."""
        entry = units[0].entry
        try:
            data = await self.tail_cache.get(entry.key, partial(self._wal_object, entry))
        except LakestreamError as error:
            return {unit.name: error for unit in units}
        found: Outcomes = {unit.name: _outcome(unit.entry, data) for unit in units}
        if any(isinstance(each, DamagedObject) for each in found.values()):
            self.tail_cache.discard(entry.key)
        return found

    async def _load_span(self, span: Span[ReadUnit]) -> Outcomes:
        """Loads units with one request, and keeps them in the replay cache."""
        units = span.items
        size = span.length + sum(unit.plain_size for unit in units)
        try:
            async with self._replay_reads.holding(max(size, _REQUEST_COST)):
                if units[0].entry.groups:
                    stored, footer = await self._read_stored(units)
                    pairs = zip(units, stored, strict=True)
                    contents = [await _decode(footer, unit, data) for unit, data in pairs]
                else:
                    contents = await self._read_entries(span)
        except LakestreamError as error:
            return {unit.name: error for unit in units}
        return self._keep(units, contents)

    async def _decode_early(self, unit: ReadUnit, data: memoryview) -> Outcomes:
        if (table := self.replay_cache.find(unit.name)) is not None:
            return {unit.name: table}
        try:
            footer = await self.footer(unit.entry)
        except LakestreamError as error:
            return {unit.name: error}
        async with self._replay_reads.holding(unit.plain_size):
            return self._keep([unit], [await _decode(footer, unit, data)])

    def _keep(self, units: list[ReadUnit], contents: "list[Content | LakestreamError]") -> Outcomes:
        found = {unit.name: content for unit, content in zip(units, contents, strict=True)}
        for name, content in found.items():
            if not isinstance(content, LakestreamError):
                self.replay_cache.keep(name, content)
        return found

    async def _read_entries(self, span: Span[ReadUnit]) -> "list[Content | LakestreamError]":
        data = await self._objects.get_range(span.key, span.position, span.length)
        return [_outcome(unit.entry, data, span.position) for unit in span.items]

    async def _read_stored(
        self, run: Sequence[ReadUnit]
    ) -> tuple[list[memoryview], parquet.Footer]:
        """The unchecked bytes of row groups of one object, which are in order, and its footer."""
        entry, start, end = run[0].entry, run[0].extent.position, run[-1].extent.end
        assert entry.key
        # The footer follows the last group, so a small file takes one request.
        if end == entry.extents[0].position and entry.key not in self.replay_cache:
            data = await self._objects.get_range(entry.key, start, entry.stored_size - start)
            footer = await self.footer(entry, data[end - start :])
        else:
            data, footer = await asyncio.gather(
                self._objects.get_range(entry.key, start, end - start), self.footer(entry)
            )
        return [data[unit.extent.position - start :][: unit.extent.length] for unit in run], footer

    async def footer(self, entry: IndexEntry, at_hand: memoryview | None = None) -> parquet.Footer:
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
