"""Appends to, reads and trims one partition of a stream."""

from collections.abc import AsyncIterator, Callable, Iterable

from lakestream.api.errors import InvalidArgument
from lakestream.api.records import Record
from lakestream.api.units import INT64_MAX
from lakestream.library.cursor import LogCursor
from lakestream.library.handles import Handle, check_range, record_list
from lakestream.library.reading import DEFAULT_BYTES, DEFAULT_RECORDS, LogView
from lakestream.library.values import EntryMetadata, LogEntry, ReadResult
from lakestream.metadata import dialect
from lakestream.metadata.log import cursors
from lakestream.storage.engine import Engine

_NAME_LENGTH = 255


class Log(Handle):
    """One partition of a stream. Get one from `StreamCatalog.open_log`.

    Offsets count records from 0, and ranges leave out their end unless a call says otherwise. A
    read raises `DamagedObject` for an object that is missing or corrupt, and
    `StreamPermanentlyDeleted` once the stream is purged. See `Handle` for other errors.

    Only committed records are read: while a Kafka producer has a transaction open in the log, the
    log ends where that begins.
    """

    def __init__(self, engine: Engine, log_id: int, parent: Handle) -> None:
        super().__init__(f"log {log_id}", parent)
        self._view, self._logs, self._store = LogView(engine, log_id), engine.logs, engine.metadata

    @property
    def id(self) -> int:
        """The log's number in its stream's layout."""
        return self._view.id

    async def append(self, records: Record | Iterable[Record]) -> EntryMetadata:
        """Stores the records as one entry, all or none, and returns its metadata once durable.

        Raises `InvalidRecord` or `BatchTooLarge` if the topic's rules refuse them, and `LogFenced`.
        After `StoreUnavailable` they may have been stored, unless it is the subclass `NotStored`.
        """
        self._check_open()
        batch = record_list(records)
        [(at, size)] = await self._logs.append_records([(self.id, batch)])
        return EntryMetadata(at.offset, at.offset + len(batch), len(batch), size, at.append_time)

    async def read_entries(
        self,
        start: int = 0,
        *,
        end: int = INT64_MAX,
        max_records: int = DEFAULT_RECORDS,
        max_bytes: int = DEFAULT_BYTES,
    ) -> ReadResult:
        """Returns records from `start`, or from the log's first offset if that is higher.

        The first record may exceed `max_bytes`. Raises `OffsetOutOfRange` beyond the log's end.
        """
        self._check_open()
        return await self._view.read(start, end, max_records, max_bytes)

    async def read_entry(self, offset: int) -> LogEntry | None:
        """Returns the records from `offset` to the end of their batch, or None at the log's end."""
        return next(iter((await self.read_entries(offset)).entries), None)

    async def records(
        self, start: int = 0, end: int | None = None, *, follow: bool = False
    ) -> AsyncIterator[Record]:
        """Yields the records that the log holds now and, with `follow`, those that come later."""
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
        """Returns the start offset. In an empty log it is the one that the next record gets."""
        self._check_open()
        return (await self._view.bounds()).start

    async def get_last_offset(self) -> int:
        """Returns the last offset that was assigned, trimmed or not; -1 before the first append."""
        self._check_open()
        return (await self._view.bounds()).end - 1

    async def get_message_count(self) -> int:
        """Returns the number of records, which key compaction makes fewer than the offsets."""
        return sum(entry.record_count for entry in await self.get_entry_metadata_range())

    async def get_entry_metadata(self, offset: int) -> EntryMetadata | None:
        """Returns the entry that spans the offset, or None if it is trimmed or not yet written."""
        check_range("offset", offset, 0, INT64_MAX - 1)
        return next(iter(await self.get_entry_metadata_range(offset, offset + 1)), None)

    async def get_entry_metadata_range(
        self, start: int = 0, end: int = INT64_MAX
    ) -> list[EntryMetadata]:
        """Returns the entries that overlap the range, in order, without their trimmed part."""
        self._check_open()
        check_range("start", start, 0)
        check_range("end", end, 0)
        return [entry async for entry in self._view.index(start, end)]

    async def binary_search_offset(
        self, min_offset: int, max_offset: int, predicate: Callable[[EntryMetadata], bool]
    ) -> int:
        """Returns the highest offset in the inclusive range whose entry passes, or -1.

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
        """Returns what to `soft_trim` so that no entry is older, nor the rest larger, than allowed.

        It is at most `max_offset`, and -1 if nothing has to go. A negative limit is none.
        """
        self._check_open()
        check_range("max_offset", max_offset, -1)
        if 0 in (retention_ms, retention_bytes):
            return max_offset
        entries = await self.get_entry_metadata_range()
        now, size = await self._store.read(dialect.now_ms), 0
        for entry in reversed(entries):
            size += entry.size
            if 0 < retention_ms < now - entry.timestamp or 0 < retention_bytes < size:
                return min(max_offset, entry.end - 1)
        return -1

    async def soft_trim(self, offset: int) -> int:
        """Hides the records up to and including `offset`, and returns the new first offset."""
        self._check_open()
        check_range("offset", offset, -1)
        return await self._logs.trim(self.id, offset + 1, erase=False)

    async def hard_trim(self, offset: int) -> int:
        """Hides the records below `offset` and unindexes them. Returns the new first offset."""
        self._check_open()
        check_range("offset", offset, 0)
        return await self._logs.trim(self.id, offset)

    async def fence(self) -> None:
        """Makes every later append raise `LogFenced`, for good and in every process."""
        self._check_open()
        await self._logs.fence(self.id)

    async def open_cursor(self, name: str, mark_delete: int = -1) -> LogCursor:
        """Returns the durable cursor of this name. A new one has acknowledged up to `mark_delete`.

        Raises `OffsetOutOfRange` if that is beyond the log, and `LogFenced` for a dropped stream.
        """
        self._check_cursor(name)
        check_range("mark_delete", mark_delete, -1)
        await self._view.check_offset(mark_delete)
        acks = await self._store.write(cursors.create, self.id, name, mark_delete, watermark=False)
        return LogCursor(self._view, name, acks, self, durable=True)

    async def open_ephemeral_cursor(self, name: str, start: int = 0) -> LogCursor:
        """Returns an in-memory cursor at `start`, or raises `OffsetOutOfRange` past the end."""
        self._check_cursor(name)
        check_range("start", start, 0)
        await self._view.check_offset(start - 1)
        return LogCursor(self._view, name, cursors.Acks(start - 1), self, durable=False)

    async def load_cursor(self, name: str) -> LogCursor | None:
        """Returns the durable cursor of this name, or None."""
        self._check_cursor(name)
        return next(iter(await self._load_cursors(name)), None)

    async def load_all_cursors(self) -> list[LogCursor]:
        """Returns the log's durable cursors, sorted by name."""
        self._check_open()
        return await self._load_cursors(None)

    async def delete_cursor(self, name: str) -> bool:
        """Deletes a durable cursor, and returns whether it existed."""
        self._check_cursor(name)
        return await self._store.write(cursors.delete, self.id, name, watermark=False)

    async def _load_cursors(self, name: str | None) -> list[LogCursor]:
        found = await self._store.read(cursors.load, self.id, name)
        return [LogCursor(self._view, n, found[n], self, durable=True) for n in sorted(found)]

    def _check_cursor(self, name: str) -> None:
        self._check_open()
        if not isinstance(name, str) or not 0 < len(name) <= _NAME_LENGTH or not name.isprintable():
            raise InvalidArgument(
                f"{name!r:.80} is not a cursor name: use 1 to {_NAME_LENGTH} printable characters"
            )
