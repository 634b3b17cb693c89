"""The read path, over every tier.

Each read asks the database, so it sees every acknowledged record and the current trim marker. An
object that cannot be read fails only the read that needs it first: what lies before it is returned.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from lakestream.api import errors
from lakestream.api.logs import Bounds, Fetched, IndexEntry, Want
from lakestream.api.units import INT64_MAX, MIB
from lakestream.metadata import index, reads
from lakestream.metadata.store import MetadataStore
from lakestream.records import arrow, batches
from lakestream.records.arrow import numbers
from lakestream.storage.parquet import plain_size
from lakestream.storage.pieces import DAMAGED, Piece, Pieces, pieces_of, tables_of
from lakestream.storage.tail import Tail

Loaded = list[tuple[Piece, "memoryview | pa.Table"]]

_MAX_REPLAYED_BATCH = MIB
# A piece is loaded whole, however little of it a fetch takes.
_SPARE_BYTES = 4 * MIB


class LogReader:
    def __init__(self, metadata: MetadataStore, pieces: Pieces, tail: Tail) -> None:
        self._metadata, self._pieces, self._tail = metadata, pieces, tail

    async def bounds(self, log_ids: Collection[int]) -> dict[int, Bounds]:
        """Leaves out a log that is gone."""
        return await self._metadata.read(reads.bounds, list(log_ids))

    async def wait(self, positions: Mapping[int, int], timeout: float) -> bool:
        """Whether a log grew past its position, or was dropped, within `timeout` seconds."""
        return await self._tail.wait(positions, timeout)

    async def fetch(self, wants: Sequence[Want], max_bytes: int) -> list[Fetched]:
        """Whole batches within both limits; only the very first may exceed them."""
        fetched = await self._fetch(wants, max_bytes)
        if any(isinstance(one.error, errors.MissingObject) for one in fetched):
            # It may have been compacted and collected since the index was read.
            fetched = await self._fetch(wants, max_bytes)
        DAMAGED.inc(sum(isinstance(one.error, errors.DamagedObject) for one in fetched))
        return fetched

    async def records(
        self, log_id: int, start: int, end: int = INT64_MAX, max_bytes: int = 8 * MIB
    ) -> tuple[pa.Table, int]:
        """About `max_bytes` of records from `start` or the trim marker, and the next offset."""
        try:
            return await self._records(log_id, start, end, max_bytes)
        except errors.MissingObject:
            return await self._records(log_id, start, end, max_bytes)

    async def offset_at_time(self, log_id: int, timestamp: int) -> tuple[int, int] | None:
        """The offset and timestamp of the first record at or after the time."""
        start = (await self._required_bounds(log_id)).start
        while entry := await self._metadata.read(index.reaching_time, log_id, start, timestamp):
            for piece in pieces_of([entry], start):
                if piece.max_timestamp < timestamp:
                    continue
                for offsets, times in await self._times(piece, start):
                    if len(matches := np.flatnonzero(times >= timestamp)):
                        return int(offsets[matches[0]]), int(times[matches[0]])
            start = entry.end
        return None

    async def newest_record(self, log_id: int) -> tuple[int, int] | None:
        """The offset and timestamp of the first record with the highest timestamp."""
        start = (await self._required_bounds(log_id)).start
        entries: list[IndexEntry] = await self._metadata.read(index.newest, log_id, start)
        candidates = sorted(pieces_of(entries, start), key=lambda p: (-p.max_timestamp, p.start))
        found = []
        # Only the piece that holds the trim marker can have lost its newest record.
        for piece in candidates[:2]:
            for offsets, times in await self._times(piece, start):
                found.append((int(offsets[times.argmax()]), int(times.max())))
        return min(found, key=lambda record: (-record[1], record[0]), default=None)

    async def _fetch(self, wants: Sequence[Want], max_bytes: int) -> list[Fetched]:
        located = await self._metadata.read(reads.locate, wants, raised=False)
        plans: list[list[Piece]] = []
        planned = held = 0
        for want, (bounds, entries) in zip(wants, located, strict=True):
            room = min(want.max_bytes, max_bytes - planned)
            has_room = not held or (room > 0 and held < max_bytes + _SPARE_BYTES)
            in_range = bounds and want.offset >= bounds.start
            plan = _plan(entries or [], want.offset, room) if has_room and in_range else []
            # A row group that would fit a later answer is not cut up to fill this one.
            is_cut = plan and room < _size_from(plan[0], want.offset) <= min(
                want.max_bytes, max_bytes
            )
            plans.append([] if is_cut and plan[0].entry.groups else plan)
            held += sum(piece.plain_size for piece in plans[-1])
            planned += min(sum(_size_from(p, want.offset) for p in plans[-1]), max(room, 0))
        loads = iter(await asyncio.gather(*(self._load(plan) for plan in plans if plan)))

        fetched, used = [], 0
        for want, (bounds, entries), plan in zip(wants, located, plans, strict=True):
            loaded, error = next(loads) if plan else ([], None)
            data, following = b"", want.offset
            if bounds is None:
                error = _gone(want.log_id)
            elif not bounds.start <= want.offset <= bounds.end:
                error = errors.OffsetOutOfRange(
                    f"offset {want.offset} is outside {bounds.start} to {bounds.end}"
                )
            elif loaded:
                room = min(want.max_bytes, max_bytes - used)
                data, following = _batches(loaded, want.offset, bounds.start, room, not used)
                self._moved_on(loaded, following)
            elif entries == [] and want.offset < bounds.end:
                data, following = _encoded(arrow.SCHEMA.empty_table(), MIB, bounds.end), bounds.end
            used += len(data)
            fetched.append(Fetched(bounds, data, following, None if loaded else error))
        return fetched

    async def _records(
        self, log_id: int, start: int, end: int, max_bytes: int
    ) -> tuple[pa.Table, int]:
        want = Want(log_id, start, max_bytes)
        [(bounds, entries)] = await self._metadata.read(reads.locate, [want], raised=True)
        if bounds is None:
            raise _gone(log_id)
        start, end = max(start, bounds.start), min(end, bounds.end)
        plan = [piece for piece in _plan(entries or [], start, max_bytes) if piece.start < end]
        if start >= end or not plan:
            # Entries that all lie below `start` were overtaken by a trim: the next call sees it.
            overtaken = entries and entries[-1].end <= start
            return arrow.SCHEMA.empty_table(), start if overtaken else max(start, end)
        loaded, error = await self._load(plan)
        if error and not loaded:
            raise error
        tables, size = [arrow.SCHEMA.empty_table()], 0
        for _, content in loaded:
            for table in tables_of(content):
                if size >= max(max_bytes, 1):
                    whole = pa.concat_tables(tables)
                    return whole, int(numbers(whole["offset"])[-1]) + 1
                if (table := _between(table, start, end)).num_rows:
                    tables.append(table)
                    size += plain_size(table)
        self._moved_on(loaded, end)
        return pa.concat_tables(tables), min(loaded[-1][0].end, end)

    def _moved_on(self, loaded: Loaded, offset: int) -> None:
        for piece, _ in loaded:
            if piece.end <= offset:
                self._pieces.passed(piece)

    async def _load(self, plan: list[Piece]) -> tuple[Loaded, Exception | None]:
        """The pieces up to the first that fails, and that failure."""
        contents = await asyncio.gather(*map(self._pieces.load, plan), return_exceptions=True)
        loaded: Loaded = []
        for piece, content in zip(plan, contents, strict=True):
            if isinstance(content, errors.LakestreamError):
                return loaded, content
            if isinstance(content, BaseException):
                raise content
            loaded.append((piece, content))
        return loaded, None

    async def _times(self, piece: Piece, start: int) -> list[tuple[np.ndarray, np.ndarray]]:
        content = await self._pieces.load(piece)
        tables = (_between(table, start, INT64_MAX) for table in tables_of(content))
        return [(numbers(t["offset"]), numbers(t["timestamp"])) for t in tables if t.num_rows]

    async def _required_bounds(self, log_id: int) -> Bounds:
        if bounds := (await self.bounds([log_id])).get(log_id):
            return bounds
        raise _gone(log_id)


def _gone(log_id: int) -> Exception:
    return errors.StreamPermanentlyDeleted(f"the stream of log {log_id} was dropped")


def _size_from(piece: Piece, offset: int) -> int:
    return piece.plain_size * (piece.end - max(offset, piece.start)) // (piece.end - piece.start)


def _plan(entries: list[IndexEntry], offset: int, room: int) -> list[Piece]:
    """The pieces that fill `room`, and at least one. No other row group is opened in part."""
    plan: list[Piece] = []
    size = 0
    for piece in pieces_of(entries, offset):
        if plan and size + (piece.plain_size if piece.entry.groups else 1) > room:
            break
        plan.append(piece)
        size += _size_from(piece, offset)
    return plan


def _between(table: pa.Table, start: int, end: int) -> pa.Table:
    first, last = np.searchsorted(numbers(table["offset"]), [start, end]).tolist()
    return table.slice(first, last - first)


def _encoded(table: pa.Table, room: int, next_offset: int | None) -> bytes:
    limit = max(128, min(room, _MAX_REPLAYED_BATCH))
    return arrow.from_arrow(table, max_batch_bytes=limit, next_offset=next_offset)


def _batches(loaded: Loaded, offset: int, marker: int, room: int, first: bool) -> tuple[bytes, int]:
    """The batches from the one that holds `offset`, and the offset after the last."""
    parts: list[memoryview] = []
    for piece, content in loaded:
        whole = True
        if not isinstance(content, memoryview):
            rows = _between(content, offset, INT64_MAX)
            most = 1 + 2 * max(room, 0) * content.num_rows // max(piece.plain_size, 1)
            whole = rows.num_rows <= most
            content = memoryview(_encoded(rows.slice(0, most), room, piece.end if whole else None))
        for batch in batches.headers(content):
            if batch.last_offset < offset:
                continue
            part = content[batch.position : batch.position + batch.size]
            if batch.base_offset < marker:
                # It holds trimmed records: what is left of it is sent like a row group.
                rest = _between(arrow.to_arrow(part), offset, INT64_MAX)
                left = piece._replace(end=batch.last_offset + 1, plain_size=plain_size(rest))
                return _batches([(left, rest)], offset, marker, room, first)
            if len(part) > room and (parts or not first):
                return _joined(parts), offset
            parts.append(part)
            room, offset = room - len(part), batch.last_offset + 1
        if not whole:
            break
    return _joined(parts), offset


def _joined(parts: list[memoryview]) -> bytes:
    """Without a copy when the parts are all of one buffer, as a row group's batches are."""
    whole = parts[0].obj if parts else None
    is_whole = isinstance(whole, bytes) and len(whole) == sum(map(len, parts))
    if is_whole and all(part.obj is whole for part in parts):
        return whole  # type: ignore[return-value]
    return b"".join(parts)
