"""One partition of a stream. Offsets count records from 0, and ranges leave out their end."""

from collections.abc import AsyncIterator, Callable, Iterable

from lakestream.api.errors import InvalidArgument
from lakestream.api.records import Record
from lakestream.api.units import INT64_MAX
from lakestream.library import writing
from lakestream.library.cursor import LogCursor
from lakestream.library.handles import Handle, check_range
from lakestream.library.reading import DEFAULT_BYTES, DEFAULT_RECORDS, LogView
from lakestream.library.values import EntryMetadata, LogEntry, ReadResult
from lakestream.metadata import dialect
from lakestream.metadata.log import cursors
from lakestream.metadata.log.cursors import Acks
from lakestream.storage.engine import Engine

_NAME_LENGTH = 255


class Log(Handle):
    def __init__(self, engine: Engine, log_id: int, parent: Handle) -> None:
        super().__init__(f"log {log_id}", parent)
        self._engine, self._view = engine, LogView(engine, log_id)

    @property
    def id(self) -> int:
        return self._view.id

    async def append(self, records: Record | Iterable[Record]) -> EntryMetadata:
        """Stores the records as one entry, all or none, and returns once they are durable."""
        self._check_open()
        return (await writing.append(self._engine.logs, {self.id: writing.listed(records)}))[
            self.id
        ]

    async def read_entries(
        self,
        start: int = 0,
        *,
        end: int = INT64_MAX,
        max_records: int = DEFAULT_RECORDS,
        max_bytes: int = DEFAULT_BYTES,
    ) -> ReadResult:
        """From `start`, or the trim marker if that is higher. The first record may be any size."""
        self._check_open()
        return await self._view.read(start, end, max_records, max_bytes)

    async def read_entry(self, offset: int) -> LogEntry | None:
        """The records from `offset` to the end of their batch; None at the end of the log."""
        return next(iter((await self.read_entries(offset)).entries), None)

    async def records(
        self, start: int = 0, end: int | None = None, *, follow: bool = False
    ) -> AsyncIterator[Record]:
        """The records that the log holds now or, with `follow`, also those that come later."""
        self._check_open()
        end = INT64_MAX if end is None else end
        if not follow:
            end = min(end, (await self._view.bounds()).end)
        while True:
            result = await self.read_entries(start, end=end)
            for record in result.records:
                yield record
            if (start := result.next_offset) >= end:
                return
            if not result.entries:
                self._check_open()
                await self._view.wait(start)

    async def get_first_offset(self) -> int:
        """The trim marker. In an empty log it is the offset that the next record gets."""
        self._check_open()
        return (await self._view.bounds()).start

    async def get_last_offset(self) -> int:
        """The last offset that was assigned, trimmed or not; -1 before the first append."""
        self._check_open()
        return (await self._view.bounds()).end - 1

    async def get_message_count(self) -> int:
        return sum(entry.record_count for entry in await self.get_entry_metadata_range())

    async def get_entry_metadata(self, offset: int) -> EntryMetadata | None:
        """The entry that spans the offset; None where it is trimmed or not yet written."""
        check_range("offset", offset, 0, INT64_MAX - 1)
        return next(iter(await self.get_entry_metadata_range(offset, offset + 1)), None)

    async def get_entry_metadata_range(
        self, start: int = 0, end: int = INT64_MAX
    ) -> list[EntryMetadata]:
        self._check_open()
        check_range("start", start, 0)
        check_range("end", end, 0)
        return [entry async for entry in self._view.index(start, end)]

    async def binary_search_offset(
        self, min_offset: int, max_offset: int, predicate: Callable[[EntryMetadata], bool]
    ) -> int:
        """The highest offset in the inclusive range whose entry passes, or -1.

        Once an entry fails the predicate, every later one must.
        """
        self._check_open()
        check_range("min_offset", min_offset, 0)
        check_range("max_offset", max_offset, -1)
        bounds = await self._view.bounds()
        low, end, found = max(min_offset, bounds.start), min(max_offset + 1, bounds.end), -1
        high = end
        while low < high:
            middle = (low + high) // 2
            entry = await self._view.first_entry(middle, high)
            if entry and predicate(entry):
                low, found = entry.end, min(entry.end, end) - 1
            else:
                high = min(middle, entry.offset) if entry else middle
        return found

    async def compute_retention_trim_offset(
        self, max_offset: int, retention_ms: int = -1, retention_bytes: int = -1
    ) -> int:
        """What to `soft_trim` so that no entry is older, nor the rest larger, than the limits.

        A negative limit is none. Gives -1 when nothing has to go, and changes nothing.
        """
        self._check_open()
        check_range("max_offset", max_offset, -1)
        if 0 in (retention_ms, retention_bytes):
            return max_offset
        entries = await self.get_entry_metadata_range()
        now, size = await self._engine.metadata.read(dialect.now_ms), 0
        for entry in reversed(entries):
            size += entry.size
            if 0 < retention_ms < now - entry.timestamp or 0 < retention_bytes < size:
                return min(max_offset, entry.end - 1)
        return -1

    async def soft_trim(self, offset: int) -> int:
        """Hides the records up to and including `offset`. Gives the new first offset."""
        self._check_open()
        check_range("offset", offset, -1)
        return await self._engine.logs.trim(self.id, offset + 1, erase=False)

    async def hard_trim(self, offset: int) -> int:
        """Hides the records below `offset`, and frees the objects that hold no others."""
        self._check_open()
        check_range("offset", offset, 0)
        return await self._engine.logs.trim(self.id, offset)

    async def fence(self) -> None:
        """From its return on, for good and in every process, an append raises `LogFenced`."""
        self._check_open()
        await self._engine.logs.fence(self.id)

    async def open_cursor(self, name: str, mark_delete: int = -1) -> LogCursor:
        """A durable cursor; `mark_delete` applies only if it is new."""
        self._check_cursor(name)
        check_range("mark_delete", mark_delete, -1)
        await self._view.check_offset(mark_delete)
        acks = await self._engine.metadata.write(
            cursors.create, self.id, name, mark_delete, watermark=False
        )
        return LogCursor(self._view, name, acks, self, durable=True)

    async def open_ephemeral_cursor(self, name: str, start: int = 0) -> LogCursor:
        """A cursor that lives in this handle alone."""
        self._check_cursor(name)
        check_range("start", start, 0)
        await self._view.check_offset(start - 1)
        return LogCursor(self._view, name, Acks(start - 1), self, durable=False)

    async def load_cursor(self, name: str) -> LogCursor | None:
        self._check_cursor(name)
        return next(iter(await self._load_cursors(name)), None)

    async def load_all_cursors(self) -> list[LogCursor]:
        self._check_open()
        return await self._load_cursors(None)

    async def delete_cursor(self, name: str) -> bool:
        self._check_cursor(name)
        return await self._engine.metadata.write(cursors.delete, self.id, name, watermark=False)

    async def _load_cursors(self, name: str | None) -> list[LogCursor]:
        found = await self._engine.metadata.read(cursors.load, self.id, name)
        return [LogCursor(self._view, n, found[n], self, durable=True) for n in sorted(found)]

    def _check_cursor(self, name: str) -> None:
        self._check_open()
        if not isinstance(name, str) or not 0 < len(name) <= _NAME_LENGTH or not name.isprintable():
            raise InvalidArgument(
                f"{name!r:.80} is not a cursor name: use 1 to {_NAME_LENGTH} printable characters"
            )
