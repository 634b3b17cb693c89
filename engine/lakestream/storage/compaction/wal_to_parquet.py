"""Turns WAL and inline entries into compacted objects, by way of packs where logs are small.

Logs are shared out in shards, each claimed by lease for one pass. A pass works through windows of
bounded size; within a window each WAL object is read once for all of its logs. A log that is due,
or large, becomes Parquet, and the others share packs until they are. What is due is read from the
database, so any compactor takes over from one that died.
"""

import io
import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from prometheus_client import Counter, Gauge

from lakestream.api.errors import DamagedObject, LeaseLost, StoreUnavailable
from lakestream.api.logs import IndexEntry
from lakestream.api.units import MIB
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import compaction
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.compaction import Packed
from lakestream.metadata.log.objects import new_name
from lakestream.metadata.log.ranges import Ranges
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.records.header import split_batches
from lakestream.runtime.budget import Budget
from lakestream.runtime.tasks import map_bounded, run_cpu
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.cluster.leases import Leases
from lakestream.storage.cluster.processes import LiveProcesses
from lakestream.storage.compaction import packs, schedule
from lakestream.storage.compaction.packs import Source
from lakestream.storage.compaction.windows import Windows
from lakestream.storage.formats import parquet
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.loader import DAMAGED, tables_of
from lakestream.storage.read.wal_entries import read_entries

logger = logging.getLogger(__name__)

SHARDS = 16
_DAMAGE_PAUSE = 60
_RUN_BYTES = 2 * MIB
_FILES_AT_ONCE = 32
_FILE_BYTES_AT_ONCE = 48 * MIB
_PACKS_AT_ONCE = 3
# With this share of `file_bytes` in one window, a log is not worth writing twice.
_UNPACKED_SHARE = 4

BYTES = Counter("lakestream_compacted_bytes_total", "Bytes of batches that became Parquet.")
PACKED = Counter("lakestream_packed_bytes_total", "Bytes of batches that were copied into packs.")
LAG = Gauge("lakestream_compaction_lag_seconds", "How long a record has waited for a compactor.")
BACKLOG = Gauge("lakestream_compaction_backlog_bytes", "Bytes neither compacted nor packed.")


def compacted_key(log_id: int, now_ms: int) -> str:
    return f"compacted/{log_id}/{new_name(now_ms)}.parquet"


@dataclass
class _Pass:
    """What a pass knows of its logs. While it holds their leases, only a trim can outdate that."""

    held: list[Lease]
    packed: dict[int, Packed]
    loose_from: dict[int, int]
    # Nothing of a log may be published past an entry that could not be read.
    damaged_loose: set[int] = field(default_factory=set)
    damaged_packed: set[int] = field(default_factory=set)

    def note(self, entry: IndexEntry) -> None:
        """Takes in an entry that was published in place of loose ones."""
        self.loose_from[entry.log_id] = entry.end
        if not entry.groups:
            start, _, size, count = self.packed.get(entry.log_id, Packed(entry.start, 0, 0, 0))
            self.packed[entry.log_id] = Packed(start, entry.end, size + entry.size, count + 1)


@dataclass
class Compaction:
    """Compacts the logs that are due."""

    metadata: MetadataStore
    objects: ObjectStore
    clock: DatabaseClock
    catalog: CatalogCache
    leases: Leases
    processes: LiveProcesses
    options: EngineOptions
    _paused_until: dict[int, float] = field(default_factory=dict, init=False)
    # When a log's oldest uncompacted record was appended, by log id, start and compacted offset.
    _oldest: dict[tuple[int, int, int], int] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._windows = Windows(self.metadata, self.options.compaction_bytes)

    async def run(self, older_than: float = 0) -> None:
        """One pass over what is due at an interval of that many seconds. At 0, everything is."""
        waiting, now = await self._waiting(), self.clock.now_ms()
        # The lag goes on growing between passes, so that a pass which hangs does not hide it.
        lag = schedule.lag(waiting, now, older_than)
        since = math.inf if lag is None else time.monotonic() - lag
        LAG.set_function(lambda: max(0, time.monotonic() - since))
        BACKLOG.set(sum(max(row.waiting_bytes, 0) for row, _ in waiting))
        self._paused_until = {i: t for i, t in self._paused_until.items() if t > time.monotonic()}
        waiting = [log for log in waiting if log.row.id not in self._paused_until]
        window_bytes = self.options.compaction_bytes
        plan = schedule.plan(waiting, self.catalog.current, now, older_than, window_bytes)
        shards: dict[str, list[logs.LogRow]] = defaultdict(list)
        for row in sorted(plan.rows, key=lambda row: row.waiting_since):
            shards[f"compaction/{row.id % SHARDS}"].append(row)
        workers = max(1, sum(process.role == "compactor" for process in self.processes.live))
        share = math.ceil(len(shards) / workers)
        # Taking a share at a time leaves the rest to the others, and comes back if they did not.
        while shards:
            async with self.leases.hold_some(list(shards), share) as held:
                if not held:
                    return
                rows = [row for lease in held for row in shards.pop(lease.name)]
                try:
                    await self._compact(held, plan._replace(rows=rows))
                except (StoreUnavailable, LeaseLost):
                    self._windows.shrink()
                    raise

    async def _waiting(self) -> list[schedule.Waiting]:
        found = (await self.metadata.read(logs.waiting)).values()
        rows = {(row.id, row.start_offset, row.compacted_offset): row for row in found}
        oldest = {key: self._oldest[key] for key in rows if key in self._oldest}
        if new := {row.id: row.compacted_offset for key, row in rows.items() if key not in oldest}:
            times = await self.metadata.read(compaction.first_append_times, new)
            oldest |= {key: times[row.id] for key, row in rows.items() if row.id in times}
        self._oldest = oldest
        return [schedule.Waiting(row, oldest.get(key)) for key, row in rows.items()]

    async def _compact(self, held: list[Lease], plan: schedule.Plan) -> None:
        """Works on what is decided now, and leaves the rest to a later pass."""
        # GC may have erased the oldest entry of a log that is due, so it is looked up again.
        self._oldest = {key: at for key, at in self._oldest.items() if key[0] not in plan.due}
        current = await self.metadata.read(logs.load, [row.id for row in plan.rows])
        rows = [current[row.id] for row in plan.rows if schedule.is_as_planned(row, current)]
        if not rows:
            return
        ranges = {row.id: (row.compacted_offset, row.decided_offset) for row in rows}
        packed = await self.metadata.read(compaction.packed, ranges)
        ranges |= {log_id: (each.end, ranges[log_id][1]) for log_id, each in packed.items()}
        work = _Pass(held, packed, {log_id: low for log_id, (low, _) in ranges.items()})
        async for window, last in self._windows.by_time(ranges, plan.may_stay_after):
            # In a long pass over many logs, those that are due get one file each at its end.
            due = plan.due if last or len(window) <= schedule.FEW_LOGS else ()
            await self._compact_loose(work, window, due)
            await self._compact_packed(work, ())
        await self._compact_packed(work, plan.due)
        await self.metadata.write(compaction.recount, held, work.loose_from, watermark=bool)

    async def _compact_loose(self, work: _Pass, window: Ranges, due: Collection[int]) -> None:
        sources = await self._read(window, work.damaged_loose)
        enough = self.options.file_bytes // _UNPACKED_SHARE
        alone = {
            log_id: sources.pop(log_id)
            for log_id in list(sources)
            if log_id not in work.packed and (log_id in due or _size(sources[log_id]) >= enough)
        }
        files = await self._write_files(alone)
        in_packs = await self._write_packs(sources)
        await self._publish(work, files, in_packs)
        for entry in (*files, *in_packs):
            work.note(entry)

    async def _compact_packed(self, work: _Pass, due: Collection[int]) -> None:
        """Makes Parquet of the packed logs that are due, or large enough."""
        chosen = {
            log_id: packed
            for log_id, packed in work.packed.items()
            if log_id not in work.damaged_packed
            and (log_id in due or packed.size >= self.options.file_bytes)
        }
        for group in self._windows.by_log(chosen):
            async for window, _ in self._windows.by_time(group):
                files = await self._write_files(await self._read(window, work.damaged_packed))
                await self._publish(work, files, [])
            for log_id in group.keys() - work.damaged_packed:
                del work.packed[log_id]

    async def _read(self, window: Ranges, damaged: set[int]) -> dict[int, list[Source]]:
        """Reads the batches of each log, in the order of their ids, up to its first damage."""
        readable = {log_id: window[log_id] for log_id in window.keys() - damaged}
        entries = await self.metadata.read(compaction.entries, readable)
        found = await read_entries(self.objects, entries)
        sources: dict[int, list[Source]] = defaultdict(list)
        for entry in entries:
            content = found[entry.log_id, entry.end]
            if entry.log_id in damaged:
                continue
            if isinstance(content, DamagedObject):
                damaged.add(entry.log_id)
                self._paused_until[entry.log_id] = time.monotonic() + _DAMAGE_PAUSE
                report_damage("compaction", entry.log_id, content)
            else:
                sources[entry.log_id].append((entry, content))
        return sources

    async def _publish(
        self, work: _Pass, files: list[IndexEntry], in_packs: list[IndexEntry]
    ) -> None:
        if new := files + in_packs:
            await self.metadata.write(compaction.publish_compacted, work.held, new, watermark=True)
        BYTES.inc(sum(entry.size for entry in files))
        PACKED.inc(sum(entry.size for entry in in_packs))

    async def _write_packs(self, sources: dict[int, list[Source]]) -> list[IndexEntry]:
        """Empties `sources` as it goes, so that the batches of a pack are freed once it is made."""
        each_log = (sources.pop(log_id) for log_id in list(sources))
        sizes = self.options.row_group_bytes, self.options.pack_bytes

        async def write(runs: list[packs.Run]) -> list[IndexEntry]:
            key = packs.pack_key(self.clock.now_ms())
            data, entries = await run_cpu(packs.encode, key, runs)
            runs.clear()
            await self.objects.put(key, data)
            return entries

        written = await map_bounded(packs.share_out(each_log, *sizes), write, _PACKS_AT_ONCE)
        return [entry for entries in written for entry in entries]

    async def _write_files(self, sources: dict[int, list[Source]]) -> list[IndexEntry]:
        """Writes a file for each log, and empties `sources` as it goes."""
        budget = Budget(_FILE_BYTES_AT_ONCE)

        async def write(log_id: int) -> IndexEntry:
            async with budget.holding(_size(sources[log_id])):
                return await self._write(sources.pop(log_id))

        return await map_bounded(list(sources), write, min(len(sources), _FILES_AT_ONCE))

    async def _write(self, sources: list[Source]) -> IndexEntry:
        first, last = sources[0][0], sources[-1][0]
        key, file = compacted_key(first.log_id, self.clock.now_ms()), io.BytesIO()

        def build() -> IndexEntry | None:
            builder = parquet.Builder(file, first.log_id, self.options.row_group_bytes)
            for data, append_time in _runs(sources):
                records, size = sum(b.header.record_count for b in split_batches(data)), len(data)
                for table in tables_of(data):
                    share = size * table.num_rows // records
                    builder.add(table, share, append_time)
                    records, size = records - table.num_rows, size - share
            return builder.finish(key, first.start, last.end, first.append_time)

        entry = await run_cpu(build)
        assert entry
        await self.objects.put(key, file.getvalue())
        return entry


def _size(sources: list[Source]) -> int:
    return sum(len(data) for _, data in sources)


def _runs(sources: list[Source]) -> list[tuple[memoryview, int]]:
    """Joins small entries, since each conversion to Arrow has a fixed cost."""
    runs: list[tuple[memoryview, int]] = []
    parts: list[memoryview] = []
    size = 0
    for place, (entry, data) in enumerate(sources, 1):
        parts.append(data)
        size += len(data)
        if size >= _RUN_BYTES or place == len(sources):
            joined = data if len(parts) == 1 else memoryview(b"".join(parts))
            runs.append((joined, entry.append_time))
            parts, size = [], 0
    return runs


def report_damage(work: str, log_id: int, error: DamagedObject) -> None:
    DAMAGED.inc()
    logger.error(
        f"{work} of log {log_id} has stopped: {error}. Restore the object, or delete the records "
        "up to its end; `lakestream verify --deep` lists all damage"
    )
