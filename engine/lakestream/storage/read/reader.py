"""The read path, over every tier.

Each read asks the database, so it sees every acknowledged record and the current trim marker. An
object that cannot be read fails only the read that needs it first: what lies before it is returned.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from lakestream.api import errors
from lakestream.api.logs import Bounds, IndexEntry, PartitionData, PartitionRead
from lakestream.api.units import INT64_MAX, MIB
from lakestream.metadata.log import index, locate
from lakestream.metadata.store import MetadataStore
from lakestream.records import arrow
from lakestream.records.arrow import numbers
from lakestream.storage.formats.parquet import plain_size
from lakestream.storage.read import planner
from lakestream.storage.read.loader import DAMAGED, ReadUnit, ReadUnitLoader, tables_of, units_of
from lakestream.storage.read.planner import Loaded, between
from lakestream.storage.read.tail import Tail


class LogReader:
    def __init__(self, metadata: MetadataStore, pieces: ReadUnitLoader, tail: Tail) -> None:
        self._metadata, self._pieces, self._tail = metadata, pieces, tail

    async def bounds(self, log_ids: Collection[int]) -> dict[int, Bounds]:
        """Leaves out a log that is gone."""
        return await self._metadata.read(locate.bounds, list(log_ids))

    async def wait(self, positions: Mapping[int, int], timeout: float) -> bool:
        """Whether a log grew past its position, or was dropped, within `timeout` seconds."""
        return await self._tail.wait(positions, timeout)

    async def fetch(self, wants: Sequence[PartitionRead], max_bytes: int) -> list[PartitionData]:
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
            for piece in units_of([entry], start):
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
        candidates = sorted(units_of(entries, start), key=lambda p: (-p.max_timestamp, p.start))
        found = []
        # Only the piece that holds the trim marker can have lost its newest record.
        for piece in candidates[:2]:
            for offsets, times in await self._times(piece, start):
                found.append((int(offsets[times.argmax()]), int(times.max())))
        return min(found, key=lambda record: (-record[1], record[0]), default=None)

    async def _fetch(self, wants: Sequence[PartitionRead], max_bytes: int) -> list[PartitionData]:
        located = await self._metadata.read(locate.locate, wants, max_bytes, raised=False)
        plans = planner.plan_fetch(wants, located, max_bytes)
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
                data, following = planner.batches_of(
                    loaded, want.offset, bounds.start, room, not used
                )
                self._moved_on(loaded, following)
            elif entries == [] and want.offset < bounds.end:
                data, following = planner.gap_until(bounds.end), bounds.end
            used += len(data)
            fetched.append(PartitionData(bounds, data, following, None if loaded else error))
        return fetched

    async def _records(
        self, log_id: int, start: int, end: int, max_bytes: int
    ) -> tuple[pa.Table, int]:
        want = PartitionRead(log_id, start, max_bytes)
        [(bounds, entries)] = await self._metadata.read(
            locate.locate, [want], max_bytes, raised=True
        )
        if bounds is None:
            raise _gone(log_id)
        start, end = max(start, bounds.start), min(end, bounds.end)
        plan = [
            piece
            for piece in planner.plan_log(entries or [], start, max_bytes)
            if piece.start < end
        ]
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
                if (table := between(table, start, end)).num_rows:
                    tables.append(table)
                    size += plain_size(table)
        self._moved_on(loaded, end)
        return pa.concat_tables(tables), min(loaded[-1][0].end, end)

    def _moved_on(self, loaded: Loaded, offset: int) -> None:
        for piece, _ in loaded:
            if piece.end <= offset:
                self._pieces.passed(piece)

    async def _load(self, plan: list[ReadUnit]) -> tuple[Loaded, Exception | None]:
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

    async def _times(self, piece: ReadUnit, start: int) -> list[tuple[np.ndarray, np.ndarray]]:
        content = await self._pieces.load(piece)
        tables = (between(table, start, INT64_MAX) for table in tables_of(content))
        return [(numbers(t["offset"]), numbers(t["timestamp"])) for t in tables if t.num_rows]

    async def _required_bounds(self, log_id: int) -> Bounds:
        if bounds := (await self.bounds([log_id])).get(log_id):
            return bounds
        raise _gone(log_id)


def _gone(log_id: int) -> Exception:
    return errors.StreamPermanentlyDeleted(f"the stream of log {log_id} was dropped")
