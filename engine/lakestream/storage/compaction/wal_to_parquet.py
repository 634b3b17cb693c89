"""Turns WAL and inline entries into compacted objects.

Logs are shared out in shards, each claimed by lease for one pass. A pass works through windows of
bounded size; within a window each WAL object is read once for all of its logs. What is due is read
from the database, so any compactor takes over from one that died.
"""

import io
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow as pa
from prometheus_client import Counter, Gauge

from lakestream.api.errors import DamagedObject, LeaseLost, StoreUnavailable
from lakestream.api.logs import IndexEntry
from lakestream.api.safeguards import waits_for_table
from lakestream.api.units import MIB
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import compaction
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.objects import new_name
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.records.header import split_batches
from lakestream.runtime.tasks import map_bounded, run_cpu
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.cluster.leases import Leases
from lakestream.storage.cluster.processes import LiveProcesses
from lakestream.storage.formats import parquet
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.loader import DAMAGED, ReadUnitLoader, tables_of
from lakestream.storage.read.wal_entries import read_entries

logger = logging.getLogger(__name__)

SHARDS = 16
_MAX_WINDOW_ENTRIES = 20_000
_MAX_WINDOW_DIVISOR = 256
_INLINE_DUE_BYTES = 16 * MIB
_DAMAGE_PAUSE = 60
_CLOCK_SLACK_MS = 10_000
_RUN_BYTES = 2 * MIB

BYTES = Counter("lakestream_compacted_bytes_total", "Bytes of batches that became Parquet.")
LAG = Gauge("lakestream_compaction_lag_seconds", "Age of the oldest record not yet compacted.")
BACKLOG = Gauge("lakestream_compaction_backlog_bytes", "Bytes not yet compacted, in the cluster.")

Source = tuple[IndexEntry, memoryview]


def compacted_key(log_id: int, now_ms: int) -> str:
    return f"compacted/{log_id}/{new_name(now_ms)}.parquet"


@dataclass
class Compaction:
    """Compacts the logs that are due, and tells `advanced` whose compacted offset has moved."""

    metadata: MetadataStore
    objects: ObjectStore
    clock: DatabaseClock
    catalog: CatalogCache
    leases: Leases
    processes: LiveProcesses
    loader: ReadUnitLoader
    options: EngineOptions
    advanced: Callable[[set[int]], None]
    _paused_until: dict[int, float] = field(default_factory=dict, init=False)
    _window_divisor: int = field(default=1, init=False)

    async def run(self, older_than: float = 0) -> None:
        """One pass, if a record has waited that many seconds or a window's worth has gathered."""
        rows = list((await self.metadata.read(logs.waiting)).values())
        # The lag goes on growing between passes, so that a pass which hangs does not hide it.
        since = time.monotonic() - self._age(rows) if rows else None
        LAG.set_function(lambda: 0 if since is None else time.monotonic() - since)
        BACKLOG.set(sum(row.waiting_bytes for row in rows))
        self._paused_until = {i: t for i, t in self._paused_until.items() if t > time.monotonic()}
        rows = [row for row in rows if row.id not in self._paused_until]
        if not rows or not self._is_due(rows, older_than):
            return
        shards: dict[str, list[int]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: row.waiting_since):
            shards[f"compaction/{row.id % SHARDS}"].append(row.id)
        workers = max(1, sum(process.role == "compactor" for process in self.processes.live))
        share = math.ceil(len(shards) / workers)
        # Taking a share at a time leaves the rest to the others, and comes back if they did not.
        while shards:
            async with self.leases.hold_some(list(shards), share) as held:
                if not held:
                    return
                log_ids = {log_id for lease in held for log_id in shards.pop(lease.name)}
                await self._compact(held, log_ids)

    async def _compact(self, held: list[Lease], log_ids: set[int]) -> None:
        """Compacts in windows, which shrink after a failure: a large one may always time out."""
        began, more = self.clock.now_ms(), True
        while more:
            try:
                more = await self._compact_window(held, log_ids, began)
            except (StoreUnavailable, LeaseLost):
                self._window_divisor = min(self._window_divisor * 4, _MAX_WINDOW_DIVISOR)
                raise
            self._window_divisor = max(self._window_divisor // 2, 1)

    def _age(self, rows: list[logs.LogRow]) -> float:
        now = self.clock.now_ms()
        return max(0, now - min((r.waiting_since or now for r in rows), default=now)) / 1000

    def _is_due(self, rows: list[logs.LogRow], older_than: float) -> bool:
        # A time in the future is from before the clock was set back.
        ahead = min(row.waiting_since for row in rows) - self.clock.now_ms()
        return (
            self._age(rows) >= older_than
            or ahead > _CLOCK_SLACK_MS
            or not all(row.waiting_bytes for row in rows)
            or sum(row.waiting_bytes for row in rows) >= self.options.compaction_bytes
            or sum(row.inline_bytes for row in rows) >= _INLINE_DUE_BYTES
        )

    async def _compact_window(self, held: list[Lease], log_ids: set[int], began: int) -> bool:
        """Compacts and publishes a window. Says whether entries older than the pass remain."""
        entries, more = await self.metadata.read(
            compaction.oldest_uncompacted,
            log_ids - self._paused_until.keys(),
            math.ceil(self.options.compaction_bytes / self._window_divisor),
            _MAX_WINDOW_ENTRIES,
        )
        sources = await self._read(entries)
        written = await map_bounded(list(sources), lambda i: self._write(sources.pop(i)), 8)
        await self.metadata.write(
            compaction.publish_compacted, held, log_ids, written, watermark=True
        )
        BYTES.inc(sum(entry.size for entry in written))
        self.advanced({entry.log_id for entry in written} if more else set(log_ids))
        return more and all(entry.append_time <= began + 1000 for entry in entries[-1:])

    async def _read(self, entries: list[IndexEntry]) -> dict[int, list[Source]]:
        """Reads the batches of each log, up to its first damaged entry."""
        found = await read_entries(self.objects, entries)
        sources: dict[int, list[Source]] = defaultdict(list)
        for entry in entries:
            content = found[entry.log_id, entry.end]
            if entry.log_id in self._paused_until:
                continue
            if isinstance(content, DamagedObject):
                self._paused_until[entry.log_id] = time.monotonic() + _DAMAGE_PAUSE
                report_damage("compaction", entry.log_id, content)
            else:
                sources[entry.log_id].append((entry, content))
        return sources

    async def _write(self, sources: list[Source]) -> IndexEntry:
        first, last = sources[0][0], sources[-1][0]
        key, file = compacted_key(first.log_id, self.clock.now_ms()), io.BytesIO()
        groups: list[pa.Table] = []
        stream = self.catalog.current.by_log.get(first.log_id)
        has_table = stream and waits_for_table(self.catalog.current, stream)
        room = self.options.replay_cache_bytes // 4 if has_table else 0

        def keep(group: pa.Table) -> None:
            # Cache it for the stream's table, whose delivery reads these records next.
            nonlocal room
            if room > 0:
                groups.append(group)
                room -= group.nbytes

        def build() -> IndexEntry | None:
            builder = parquet.Builder(file, first.log_id, self.options.row_group_bytes, keep)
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
        for number, group in enumerate(groups):
            self.loader.replay_cache.keep((key, number), group)
        return entry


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
