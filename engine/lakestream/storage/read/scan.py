"""Reads a range of each of many logs into one Arrow table, whichever tiers hold them.

A scan goes in passes. Each looks up the next entries of every log at once, and loads them oldest
object first, some MiB at a time. So its cost follows the objects and the bytes, not the logs.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from lakestream.api.errors import DamagedObject, MissingObject
from lakestream.api.logs import IndexEntry, dropped_error
from lakestream.api.units import KIB, MIB
from lakestream.metadata.log import locate, scans
from lakestream.metadata.log.scans import LogRange
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.runtime.budget import Budget
from lakestream.runtime.tasks import map_bounded, run_cpu
from lakestream.storage.read.loader import DAMAGED, Content, ReadUnit, ReadUnitLoader, stamped
from lakestream.storage.read.scan_buffer import ScanBuffer
from lakestream.storage.read.spans import coalesce
from lakestream.storage.read.wal_entries import read_entries

_AT_ONCE = 32
_IN_FLIGHT_BYTES = 16 * MIB
_GAP_BYTES = MIB  # More of other logs' bytes than this are not worth saving a request.
# An object's first bytes are cached, so that the scans of many quiet streams share one request.
_SHARED_BYTES = 128 * KIB


class Scanned(NamedTuple):
    """The records that a scan found, by range and then by offset."""

    records: pa.Table  # `range`, which numbers the ranges, then `scan_buffer.COLUMNS`.
    ends: list[int]  # For each range, the offset to go on from.
    damage: DamagedObject | None  # Why a range was cut short, if an object cannot be read.


class LogScanner:
    """Serves readers that take many logs at once, such as a stream's table."""

    def __init__(
        self, metadata: MetadataStore, objects: ObjectStore, loader: ReadUnitLoader
    ) -> None:
        self._metadata, self._objects, self._loader = metadata, objects, loader
        self._in_flight = Budget(_IN_FLIGHT_BYTES)

    async def scan(
        self, wanted: Sequence[LogRange], max_bytes: int | None, from_each: bool
    ) -> Scanned:
        """Returns the first untrimmed records of the ranges: about `max_bytes` of them, or all.

        No range may pass its log's stable offset. With `from_each`, every range that has a record
        gives one.
        """
        scanned = await self._scan(wanted, max_bytes, from_each)
        if isinstance(scanned.damage, MissingObject):
            del scanned  # It may have been compacted and collected since the index was read.
            scanned = await self._scan(wanted, max_bytes, from_each)
        DAMAGED.inc(scanned.damage is not None)
        return scanned

    async def _scan(
        self, wanted: Sequence[LogRange], max_bytes: int | None, from_each: bool
    ) -> Scanned:
        bounds = await self._metadata.read(locate.bounds, [each.log_id for each in wanted])
        untrimmed = []
        for log_id, start, end in wanted:
            if log_id not in bounds:
                raise dropped_error(log_id)
            untrimmed.append(LogRange(log_id, min(max(start, bounds[log_id].start), end), end))
        buffer = ScanBuffer(untrimmed, max_bytes, from_each)
        while shares := buffer.shares():
            entries = await self._metadata.read(scans.first_entries, shares)
            for units in buffer.waves(await run_cpu(buffer.plan, shares, entries)):
                await run_cpu(buffer.add, units, await self._load(units))
        return Scanned(await run_cpu(buffer.records), buffer.ends, buffer.damage)

    async def _load(self, units: Sequence[ReadUnit]) -> list["Content | DamagedObject"]:
        """Gives each unit's content, or why it cannot be read."""
        found: dict[tuple[int, int], Content | DamagedObject] = {}

        async def load(run: list[ReadUnit]) -> None:
            if run[0].entry.groups:
                names = [(unit.entry.log_id, unit.end) for unit in run]
                found.update(zip(names, await self._read_groups(run), strict=True))
            else:
                found.update(await self._read_entries([unit.entry for unit in run]))

        stored = ((unit.entry.key, unit.extent, unit) for unit in units if unit.entry.key)
        runs = [span.items for span in coalesce(stored, _GAP_BYTES)]
        if inline := [unit for unit in units if not unit.entry.key]:
            runs.append(inline)
        await map_bounded(runs, load, min(len(runs), _AT_ONCE))
        return [found[unit.entry.log_id, unit.end] for unit in units]

    async def _read_groups(self, run: list[ReadUnit]) -> Sequence["Content | DamagedObject"]:
        """Reads neighbouring row groups. All from the first damaged one on count as damaged."""
        with contextlib.suppress(DamagedObject):  # The reads below tell where it begins.
            return await self._loader.read_groups(run)
        whole: list[Content | DamagedObject] = []
        try:
            for unit in run:
                whole.append(await self._loader.load(unit))
        except DamagedObject as error:
            whole += [error] * (len(run) - len(whole))
        return whole

    async def _read_entries(
        self, entries: list[IndexEntry]
    ) -> dict[tuple[int, int], memoryview | DamagedObject]:
        """Reads inline entries, or neighbours in one WAL object."""
        if (key := entries[0].key) is None:
            return await read_entries(self._objects, entries)
        end = max(entry.stored_size for entry in entries)
        if end <= _SHARED_BYTES:
            cache, name = self._loader.replay_cache, (key, "head")
            try:
                data = await cache.get(name, lambda: self._objects.get_range(key, 0, _SHARED_BYTES))
                return {(entry.log_id, entry.end): stamped(entry, data) for entry in entries}
            except DamagedObject:
                cache.discard(name)  # The read below tells which entries are whole.
        async with self._in_flight.holding(end - entries[0].extents[0].position):
            return await read_entries(self._objects, entries)
