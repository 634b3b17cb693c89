"""Tracks a reader's position in a log, and the offsets that it has acknowledged.

A read never returns an acknowledged record. An offset that was trimmed, or whose record key
compaction removed, needs no acknowledgement. A cursor holds back neither of the two.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from types import MappingProxyType

from lakestream.api.errors import Closed, InvalidArgument
from lakestream.api.records import Record
from lakestream.api.units import INT64_MAX
from lakestream.library.handles import Handle, check_range
from lakestream.library.reading import DEFAULT_BYTES, DEFAULT_RECORDS, LogView, offset_of
from lakestream.library.values import ReadResult
from lakestream.metadata.log import cursors
from lakestream.metadata.log.cursors import Acks, Range


class LogCursor(Handle):
    """A read position and a set of acknowledged offsets. Get one from `Log.open_cursor`.

    To seek or acknowledge beyond the log's end raises `OffsetOutOfRange`. To acknowledge on a
    cursor that was deleted raises `Closed`. Reads raise what those of `Log` do.
    """

    def __init__(self, log: LogView, name: str, acks: Acks, parent: Handle, durable: bool) -> None:
        super().__init__(f"cursor {name!r} of log {log.id}", parent)
        self._log, self._name, self._acks, self._durable = log, name, acks, durable
        self._position = acks.mark_delete + 1
        self._moving, self._acknowledging = asyncio.Lock(), asyncio.Lock()

    @property
    def name(self) -> str:
        """The name under which the cursor was opened."""
        return self._name

    @property
    def read_offset(self) -> int:
        """The offset at which the next read starts."""
        return max(self._position, self._acks.mark_delete + 1)

    @property
    def mark_delete_offset(self) -> int:
        """The offset up to which, inclusive, everything is acknowledged."""
        return self._acks.mark_delete

    @property
    def properties(self) -> Mapping[str, int]:
        """The properties that `mark_delete` last stored."""
        return MappingProxyType(self._acks.properties)

    def is_offset_individually_deleted(self, offset: int) -> bool:
        """Returns whether the offset is acknowledged although an earlier one is not."""
        return offset > self._acks.mark_delete and self._acks.covers(offset)

    async def seek(self, offset: int) -> None:
        """Moves the read position. Acknowledged records are still passed over."""
        self._check_open()
        check_range("offset", offset, 0)
        async with self._moving:
            await self._log.check_offset(offset - 1)
            self._position = offset

    async def read_entries(
        self,
        *,
        end: int = INT64_MAX,
        max_records: int = DEFAULT_RECORDS,
        max_bytes: int = DEFAULT_BYTES,
        skip: Callable[[Record], bool] | None = None,
    ) -> ReadResult:
        """Returns the next records below `end` that are neither acknowledged nor `skip`ped.

        The position moves past those that it returns or skips. Neither kind is acknowledged.
        """

        def unwanted(record: Record) -> bool:
            return self._acks.covers(offset_of(record)) or bool(skip and skip(record))

        self._check_open()
        async with self._moving:
            result = await self._log.read(self.read_offset, end, max_records, max_bytes, unwanted)
            self._position = result.next_offset
            return result

    async def __aiter__(self) -> AsyncIterator[Record]:
        """Yields the unacknowledged records up to the log's end. Leaving early skips none."""
        while True:
            self._check_open()
            expected = self.read_offset
            result = await self._log.read(expected)
            for record in result.records:
                self._check_open()
                if self.read_offset != expected:
                    break  # The loop's body has moved the cursor.
                self._position = expected = offset_of(record) + 1
                if not self._acks.covers(offset_of(record)):
                    yield record
            if not result.entries:
                return

    async def has_more_entries(self) -> bool:
        """Returns whether an unacknowledged record lies at or after the read position."""
        self._check_open()
        return await self._first_missing(self._acks, self.read_offset) is not None

    async def first_non_deleted_offset(self) -> int | None:
        """Returns the offset of the oldest record that is not acknowledged, or None."""
        self._check_open()
        return await self._first_missing(self._acks, 0)

    async def get_number_of_entries_in_backlog(self) -> int:
        """Returns how many records are not acknowledged, whether or not they have been read."""
        self._check_open()
        acks, total = self._acks, 0
        async for entry in self._log.index(acks.mark_delete + 1):
            for start, end in acks.missing(entry.offset, entry.end):
                if entry.record_count == entry.end - entry.offset:
                    total += end - start
                elif (start, end) == (entry.offset, entry.end):
                    total += entry.record_count
                else:
                    total += await self._log.count(start, end)
        return total

    async def mark_delete(self, offset: int, properties: Mapping[str, int] | None = None) -> None:
        """Acknowledges all up to and including `offset`. Any `properties` replace the old ones."""
        check_range("offset", offset, -1)
        for name, value in (properties or {}).items():
            if not isinstance(name, str) or not name.isprintable():
                raise InvalidArgument(f"{name!r:.80} is not a property name: use printable text")
            check_range(f"property {name[:80]!r}", value, -INT64_MAX - 1)
        numbers = None if properties is None else {k: int(v) for k, v in properties.items()}
        await self._acknowledge((0, offset + 1), numbers)

    async def individual_delete(self, offset: int, count: int = 1) -> None:
        """Acknowledges `count` offsets. Past 10,000 separate ranges it raises `InvalidArgument`."""
        check_range("offset", offset, 0)
        check_range("count", count, 1)
        await self._acknowledge((offset, offset + count), None)

    async def _acknowledge(self, acked: Range, properties: Mapping[str, int] | None) -> None:
        self._check_open()
        async with self._acknowledging:
            await self._log.check_offset(acked[1] - 1)
            ranges, acks = [acked], self._acks.plus([acked])
            if acks.ranges:
                # Also acknowledge the offsets that have no record, since no caller would.
                last = acks.ranges[-1][1]
                first = await self._first_missing(acks, 0, last)
                ranges.append((0, last if first is None else first))
            if not self._durable:
                self._acks = self._acks.plus(ranges, properties)
            elif stored := await self._log.engine.metadata.write(
                cursors.acknowledge, self._log.id, self._name, ranges, properties, watermark=False
            ):
                self._acks = stored
            else:
                raise Closed(f"{self._label} was deleted")

    async def _first_missing(self, acks: Acks, start: int, end: int = INT64_MAX) -> int | None:
        start = max(start, acks.mark_delete + 1)
        found = await self._log.read(start, end, 1, skip=lambda r: acks.covers(offset_of(r)))
        return found.entries[0].offset if found.entries else None
