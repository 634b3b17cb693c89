"""Reads one log's committed records. What a read returns does not depend on their tier."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from lakestream.api.errors import OffsetOutOfRange
from lakestream.api.logs import Bounds, LogState, PartitionRead, dropped_error
from lakestream.api.records import Record
from lakestream.api.units import INT64_MAX, KIB, MIB
from lakestream.library.handles import check_range
from lakestream.library.values import EntryMetadata, LogEntry, ReadResult
from lakestream.records import batches, header
from lakestream.storage.engine import Engine
from lakestream.storage.read.loader import units_of

DEFAULT_RECORDS = 1000
DEFAULT_BYTES = MIB

_INDEX_PAGE = 500
_WAIT_SECONDS = 0.5  # Also how soon a waiting reader notices that its handle was closed.


@dataclass(frozen=True)
class LogView:
    """The reads that logs, cursors and stream readers share."""

    engine: Engine
    id: int

    async def bounds(self) -> Bounds:
        """The log's bounds. It ends where the earliest open transaction begins."""
        return (await self.engine.reader.bounds_of(self.id)).committed

    async def read(
        self,
        start: int,
        end: int = INT64_MAX,
        max_records: int = DEFAULT_RECORDS,
        max_bytes: int = DEFAULT_BYTES,
        skip: Callable[[Record], bool] | None = None,
    ) -> ReadResult:
        """Reads up to a limit or to the end, so an empty result means that nothing is left."""
        check_range("start", start, 0)
        check_range("end", end, 0)
        check_range("max_records", max_records, 1)
        check_range("max_bytes", max_bytes, 1)
        fetch_bytes = max(16 * KIB, min(max_bytes, max_records * KIB, 8 * MIB))
        entries: list[LogEntry] = []
        while True:
            read = PartitionRead(self.id, start, fetch_bytes)
            [fetched] = await self.engine.reader.fetch([read], fetch_bytes, committed=True)
            if fetched.error and entries:
                return ReadResult(tuple(entries), start)  # The next read meets the error.
            if fetched.bounds and start < fetched.bounds.start:
                start = fetched.bounds.start
                continue
            if fetched.error or not fetched.bounds:
                raise fetched.error or dropped_error(self.id)
            # Records appended meanwhile are left to the next read, so that this one ends.
            end = min(end, fetched.bounds.stable)
            for batch in header.split_batches(fetched.batches):
                if batch.header.attributes & header.CONTROL:
                    continue
                taken: list[Record] = []
                stopped_at = None
                for record in batches.decode(batch.data):
                    offset = offset_of(record)
                    if not start <= offset < end or (skip and skip(record)):
                        continue
                    max_records, max_bytes = max_records - 1, max_bytes - _size(record)
                    if max_bytes < 0 and (taken or entries):
                        stopped_at = offset
                        break
                    taken.append(record)
                    if not max_records:
                        stopped_at = offset + 1
                        break
                if taken:
                    entries.append(LogEntry(tuple(taken), offset_of(taken[0])))
                if stopped_at is not None:
                    return ReadResult(tuple(entries), stopped_at)
            start = max(start, min(fetched.next_offset, end))
            if start >= end:
                return ReadResult(tuple(entries), start)

    async def wait(self, offset: int) -> None:
        """Returns when the log may have grown past the offset."""
        if await self.engine.reader.wait({self.id: offset}, _WAIT_SECONDS):
            bounds = await self.engine.reader.bounds_of(self.id)
            # If an open transaction made it grow, the next wait must not return at once too.
            self.engine.tail.learn_stable({self.id: bounds})
            if bounds.state >= LogState.RETIRED and offset >= bounds.stable:
                raise dropped_error(self.id)

    async def index(self, start: int, end: int = INT64_MAX) -> AsyncGenerator[EntryMetadata, None]:
        """Yields the entries that overlap the range, cut at the log's start offset."""
        bounds = await self.bounds()
        log_start, end = bounds.start, min(end, bounds.end)
        start, limit = max(start, log_start), 1
        while start < end and (page := await self.engine.logs.entries(self.id, start, end, limit)):
            seen = start if limit > 1 else log_start  # A merge may redraw entries between pages.
            for unit in units_of(page, start):
                if unit.start >= end:
                    return
                groups = unit.entry.groups
                count = groups[unit.number].records if groups else unit.entry.records
                first = max(unit.start, seen)
                if count == unit.end - unit.start:
                    count = unit.end - first
                elif first > unit.start:
                    count = await self.count(first, unit.end)
                yield EntryMetadata(first, unit.end, count, unit.size, unit.append_time)
            start, limit = page[-1].end, _INDEX_PAGE

    async def first_entry(self, start: int, end: int) -> EntryMetadata | None:
        async with contextlib.aclosing(self.index(start, end)) as entries:
            return await anext(entries, None)

    async def count(self, start: int, end: int) -> int:
        """Counts records by reading them, for a range in which some offsets have none."""
        total = 0
        while start < end:
            table, start = await self.engine.reader.records(self.id, start, end)
            total += table.num_rows
        return total

    async def check_offset(self, offset: int) -> None:
        if offset >= (end := (await self.bounds()).end):
            raise OffsetOutOfRange(f"offset {offset} is beyond the log's last, {end - 1}")


def offset_of(record: Record) -> int:
    assert record.offset is not None
    return record.offset


def _size(record: Record) -> int:
    headers = sum(len(name.encode()) + len(value or b"") for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers
