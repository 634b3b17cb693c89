"""Reads a log's records, whichever tier holds them.

Each read asks the database, so it sees every acknowledged record and the current start offset. An
object that cannot be read fails only the read that needs it first: what lies before it is returned.
"""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from lakestream.api import errors
from lakestream.api.logs import Bounds, PartitionData, PartitionRead, dropped_error
from lakestream.api.units import INT64_MAX, MIB
from lakestream.metadata.log import index, locate
from lakestream.metadata.store import MetadataStore
from lakestream.records import arrow
from lakestream.records.arrow import numbers
from lakestream.runtime.tasks import run_cpu
from lakestream.storage.formats.parquet import plain_size
from lakestream.storage.read import batches, planner
from lakestream.storage.read.consumers import Consumer
from lakestream.storage.read.loader import DAMAGED, ReadUnit, ReadUnitLoader, tables_of, units_of
from lakestream.storage.read.read_ahead import ReadAhead
from lakestream.storage.read.tail import Tail


class LogReader:
    """Serves Kafka fetches as record batches, and other readers as Arrow tables."""

    def __init__(self, metadata: MetadataStore, loader: ReadUnitLoader, tail: Tail) -> None:
        self._metadata, self._loader, self._tail = metadata, loader, tail
        self._read_ahead = ReadAhead(metadata, loader)

    async def bounds(self, log_ids: Collection[int]) -> dict[int, Bounds]:
        """Returns each log's bounds, leaving out a log that is gone."""
        return await self._metadata.read(locate.bounds, list(log_ids))

    async def bounds_of(self, log_id: int) -> Bounds:
        if bounds := (await self.bounds([log_id])).get(log_id):
            return bounds
        raise dropped_error(log_id)

    async def wait(self, positions: Mapping[int, int], timeout: float) -> bool:
        """Whether a log's stable offset passed its position, or it was dropped, in that time."""
        return await self._tail.wait(positions, timeout)

    async def fetch(
        self, reads: Sequence[PartitionRead], max_bytes: int, committed: bool = False
    ) -> list[PartitionData]:
        """Returns whole batches within both limits. Only one batch, taken first, may exceed them.

        Logs are served in the order of the reads, after those that the last fetches passed over.
        With `committed`, each stops at its stable offset.
        """
        fetched = await self._fetch(reads, max_bytes, committed)
        missed = [
            at for at, one in enumerate(fetched) if isinstance(one.error, errors.MissingObject)
        ]
        if missed:
            # It may have been compacted and collected since the index was read. The other logs
            # keep what they got, as they have had their turn.
            used = sum(len(one.batches) for one in fetched)
            room = max(max_bytes - used, 0)
            again = await self._fetch([reads[at] for at in missed], room, committed)
            for at, one in zip(missed, again, strict=True):
                fits = not used or len(one.batches) <= min(reads[at].max_bytes, room)
                fetched[at] = (
                    one if fits else PartitionData(one.bounds, b"", reads[at].offset, None)
                )
        DAMAGED.inc(sum(isinstance(one.error, errors.DamagedObject) for one in fetched))
        return fetched

    async def records(
        self, log_id: int, start: int, end: int = INT64_MAX, max_bytes: int = 8 * MIB
    ) -> tuple[pa.Table, int]:
        """Returns about `max_bytes` of committed records from `start` on, and the next offset."""
        try:
            return await self._records(log_id, start, end, max_bytes)
        except errors.MissingObject:
            return await self._records(log_id, start, end, max_bytes)

    async def offset_at_time(self, log_id: int, timestamp: int) -> tuple[int, int] | None:
        """The offset and timestamp of the first record at or after the time."""
        start = (await self.bounds_of(log_id)).start
        while entry := await self._metadata.read(index.reaching_time, log_id, start, timestamp):
            for unit in units_of([entry], start):
                if unit.max_timestamp < timestamp:
                    continue
                for offsets, times in await self._times(unit, start):
                    if len(matches := np.flatnonzero(times >= timestamp)):
                        return int(offsets[matches[0]]), int(times[matches[0]])
            start = entry.end
        return None

    async def newest_record(self, log_id: int) -> tuple[int, int] | None:
        """The offset and timestamp of the first record with the highest timestamp."""
        start = (await self.bounds_of(log_id)).start
        entries = await self._metadata.read(index.newest, log_id, start)
        candidates = sorted(units_of(entries, start), key=lambda u: (-u.max_timestamp, u.start))
        found = []
        # Only the unit that holds the start offset can have lost its newest record.
        for unit in candidates[:2]:
            for offsets, times in await self._times(unit, start):
                found.append((int(offsets[times.argmax()]), int(times.max())))
        return min(found, key=lambda record: (-record[1], record[0]), default=None)

    async def _fetch(
        self, reads: Sequence[PartitionRead], max_bytes: int, committed: bool
    ) -> list[PartitionData]:
        with self._loader.consumers.fetching(reads) as consumer:
            places = consumer.in_turn(reads)
            fetched = await self._serve(
                consumer, [reads[place] for place in places], max_bytes, committed
            )
            self._read_ahead.start(consumer)
        by_place = dict(zip(places, fetched, strict=True))
        return [by_place[place] for place in range(len(reads))]

    async def _serve(
        self, consumer: Consumer, reads: list[PartitionRead], max_bytes: int, committed: bool
    ) -> list[PartitionData]:
        """Fills the response in the order of the reads."""
        limited, left_out, early = await consumer.offer(reads, max_bytes)
        located = await self._metadata.read(
            locate.locate_together, limited, max_bytes, left_out, committed
        )

        def is_cold(unit: ReadUnit) -> bool:
            return unit.name not in early and self._loader.is_cold(unit.entry)

        plans = planner.plan_fetch(limited, located, max_bytes, is_cold, consumer.shrinks)
        loads = await self._load(plans, early)

        fetched, used = [], 0
        for read, (bounds, entries), (loaded, error) in zip(reads, located, loads, strict=True):
            data, following = b"", read.offset
            if bounds is None:
                error = dropped_error(read.log_id)
            elif not bounds.start <= read.offset <= bounds.end:
                error = errors.OffsetOutOfRange(
                    f"offset {read.offset} is outside {bounds.start} to {bounds.end}"
                )
            elif loaded:
                room = min(read.max_bytes, max_bytes - used)
                cut = partial(batches.batches_of, loaded, read.offset, bounds.start, room, not used)
                data, following = await run_cpu(cut) if batches.compresses(loaded) else cut()
                self._loader.mark_consumed((unit for unit, _ in loaded), following)
            elif entries == [] and read.offset < (
                end := bounds.stable if committed else bounds.end
            ):
                data, following = batches.gap_until(end), end
            used += len(data)
            fetched.append(PartitionData(bounds, data, following, None if loaded else error))
            plain_size = _group_bytes(loaded, read.offset, following) if data else 0
            cold = any(map(self._loader.is_cold, entries)) if entries else None
            consumer.note(read, fetched[-1], cold, plain_size, committed)
        return fetched

    async def _records(
        self, log_id: int, start: int, end: int, max_bytes: int
    ) -> tuple[pa.Table, int]:
        read = PartitionRead(log_id, start, max_bytes)
        bounds, entries = await self._metadata.read(locate.locate, read)
        if bounds is None:
            raise dropped_error(log_id)
        start, end = max(start, bounds.start), min(end, bounds.stable)
        plan = [u for u in planner.plan_log(entries or [], start, max_bytes) if u.start < end]
        if start >= end or not plan:
            # Entries that all lie below `start` were overtaken by a trim: the next call sees it.
            overtaken = entries and entries[-1].end <= start
            return arrow.SCHEMA.empty_table(), start if overtaken else max(start, end)
        [(loaded, error)] = await self._load([plan], {})
        if error and not loaded:
            raise error
        tables, size = [arrow.SCHEMA.empty_table()], 0
        for _, content in loaded:
            for table in tables_of(content):
                if size >= max(max_bytes, 1):
                    whole = pa.concat_tables(tables)
                    return whole, int(numbers(whole["offset"])[-1]) + 1
                if (table := batches.between(table, start, end)).num_rows:
                    tables.append(table)
                    size += plain_size(table)
        self._loader.mark_consumed(plan[: len(loaded)], end)
        return pa.concat_tables(tables), min(loaded[-1][0].end, end)

    async def _load(
        self, plans: list[list[ReadUnit]], early: Mapping[Hashable, memoryview]
    ) -> list[tuple[batches.Loaded, Exception | None]]:
        """For each plan, the units up to the first that fails, and that failure."""
        contents = iter(await self._loader.load_all([*itertools.chain(*plans)], early))
        loads: list[tuple[batches.Loaded, Exception | None]] = []
        for plan in plans:
            loaded: batches.Loaded = []
            error = None
            for unit, content in zip(plan, contents, strict=False):
                if isinstance(content, errors.LakestreamError):
                    error = error or content
                elif not error:
                    loaded.append((unit, content))
            loads.append((loaded, error))
        return loads

    async def _times(self, unit: ReadUnit, start: int) -> list[tuple[np.ndarray, np.ndarray]]:
        content = await self._loader.load(unit)
        tables = (batches.between(table, start, INT64_MAX) for table in tables_of(content))
        return [(numbers(t["offset"]), numbers(t["timestamp"])) for t in tables if t.num_rows]


def _group_bytes(loaded: batches.Loaded, start: int, end: int) -> int:
    """About the uncompressed size of the records from `start` to `end` that are in row groups."""
    groups = (unit for unit, _ in loaded if unit.entry.groups)
    return sum(planner.size_from(unit, start) - planner.size_from(unit, end) for unit in groups)
