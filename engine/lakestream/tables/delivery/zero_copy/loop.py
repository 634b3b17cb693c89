"""Keeps a zero-copy table in step with its stream's index, for one delivery attempt.

The table follows the index, whoever wrote it. Each kind of change is a snapshot of its own, so a
reader of appends sees every record once:
- `append` takes the files beyond the table's offsets.
- `replace` swaps files for the one that the topic, or else the table itself, has merged them into.
- `delete` and `overwrite` apply `rowRetentionMs`.

Pointer and pins are in the database with the index, and a recovery takes all three back to the same
cut. So unlike a copy, this table need not wait for the journal.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pyiceberg.table.snapshots import Operation

from lakestream.api.errors import MissingObject
from lakestream.api.logs import Bounds, IndexEntry
from lakestream.api.pins import Pin
from lakestream.api.status import MaterializationState as State
from lakestream.api.units import MIB
from lakestream.metadata.log import index, pins, scans
from lakestream.runtime.tasks import map_bounded
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.compaction.maintenance import MERGED
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.tables.delivery import metrics
from lakestream.tables.delivery.block_budget import BlockBudget
from lakestream.tables.delivery.progress import ProgressTracker
from lakestream.tables.delivery.stream_tables import StreamTables
from lakestream.tables.delivery.zero_copy import plan
from lakestream.tables.delivery.zero_copy.files import TableFiles
from lakestream.tables.delivery.zero_copy.table import (
    PARTITION_BY,
    SCHEMA,
    ZeroCopySink,
    ZeroCopyTable,
)
from lakestream.tables.sink import Layout, Offsets, Sink, TableUnusable
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.state import PendingBlock
from lakestream.tables.toolkit.maintenance import row_cutoffs
from lakestream.tables.toolkit.settings import EffectivePolicy

logger = logging.getLogger(__name__)

_FOOTERS_AT_ONCE = 16
_WRITTEN_BYTES = 256 * MIB  # Of records, for one commit. Its objects must not age before it.
_WRITTEN_FILES = 100


class ZeroCopyLoop:
    """Does for a zero-copy table what `CommitLoop` does for a copy."""

    def __init__(
        self,
        cluster_id: str,
        catalog: CatalogCache,
        tracker: ProgressTracker,
        policy: EffectivePolicy,
        sink: Sink,
        rewriter: Rewriter,
    ) -> None:
        assert isinstance(sink, IcebergSink)
        # What a baseline says of copies does not apply.
        layout = Layout(
            partition_by=PARTITION_BY,
            snapshot_retention_ms=policy.layout.snapshot_retention_ms,
            max_snapshots=policy.layout.max_snapshots,
            row_retention_ms=policy.layout.row_retention_ms,
        )
        policy = replace(policy, layout=layout, adopt=False)
        self._tables = StreamTables(cluster_id, catalog, tracker, policy, ZeroCopySink(sink))
        self._tracker, self._claimed = tracker, self._tables.table
        self._files, self._options = TableFiles(rewriter), rewriter.options
        self._log_ids = tracker.stream.log_ids
        self._pins: list[Pin] = []
        self.activity = ""

    async def run(
        self, bounds: Mapping[int, Bounds], goal: Offsets, read_ms: int, budget: BlockBudget
    ) -> bool:
        """Takes the stream's new files. Returns True if it left some."""
        tracker, saved = self._tracker, self._tracker.position
        await self._tables.open(bounds)
        if self._claimed.claim:
            self._pins = await tracker.metadata.read(pins.of_table, self._table.name)
            if not await run_in_own_thread(self._table.shows, self._pins):
                await self._restate(saved)
        self._settle_pending()
        tracker.update(full_records=self._tables.policy.batch_size)
        more = False
        if tracker.backlog(goal) and not self._rests(goal):
            try:
                more = await self._take_files(read_ms)
            except pins.NoLongerIndexed:
                return True
        if self._claimed.outdated:
            await tracker.save()
            await run_in_own_thread(self._claimed.empty)
            tracker.update(superseded=None)
        elif self._claimed.claim:
            await run_in_own_thread(self._claimed.arrange)
        if not self._claimed.claim and tracker.backlog(goal):
            self.activity = "the table is made with the stream's first compacted file"
        return more

    async def redrive(self, budget: BlockBudget) -> bool:
        raise TableUnusable("a table with zeroCopy has no dead letters")

    async def upkeep(self, due: bool) -> None:
        """It never waits to be due, since a merge of the topic's files adds no record."""
        if not self._claimed.claim:
            if self._claimed.found_claim:  # A rebuild has emptied it, and its pins are to go.
                await run_in_own_thread(self._table.upkeep)
            return
        indexed = await self._indexed()
        try:
            await self._follow_merges(indexed)
        except pins.NoLongerIndexed:
            return  # It was merged again, or trimmed. The next attempt sees which.
        await self._expire_rows()
        await self._merge_own(indexed)
        await run_in_own_thread(self._claimed.upkeep)

    @property
    def _table(self) -> ZeroCopyTable:
        table = self._claimed.loaded
        assert isinstance(table, ZeroCopyTable)
        return table

    def _rests(self, goal: Offsets) -> bool:
        """Records wait for their file, so the table's rest may be over by the time it commits."""
        tracker, rest = self._tracker, self._tracker.rest
        if rest.until_ms and (interval_ms := self._tables.policy.interval_ms):
            committed_ms = tracker.progress.last_commit_ms or 0
            rest = rest._replace(until_ms=max(rest.until_ms, committed_ms + interval_ms))
        return rest.holds_back(tracker.backlog(goal), tracker.clock.now_ms())

    async def _indexed(self, after: Offsets | None = None) -> dict[int, list[IndexEntry]]:
        """Reads each log's Parquet entries, without their row groups."""
        starts = {log_id: (after or {}).get(p, 0) for p, log_id in enumerate(self._log_ids)}
        return await self._tracker.metadata.read(index.compacted, starts)

    async def _restate(self, saved: Offsets) -> None:
        """Makes the table say what its pins do, after a recovery from less than a whole journal."""
        pinned = plan.by_log(self._pins)
        ends = {p: pinned[log_id].end for p, log_id in enumerate(self._log_ids) if log_id in pinned}
        offsets = {p: max(offset, ends.get(p, 0)) for p, offset in saved.items()}
        moved = self._claimed.source, offsets
        await run_in_own_thread(self._table.restate, self._tracker.lease, self._pins, moved)
        self._claimed.committed_offsets = offsets
        self._tracker.update(offsets=offsets)
        name = self._tracker.table.full_name
        logger.warning("%s has a new history, since a recovery has changed its files", name)

    def _settle_pending(self) -> None:
        tracker, held = self._tracker, self._claimed.committed_offsets
        if block := tracker.progress.pending:
            if all(held.get(p, -1) >= end for p, end in block.end.items()):
                tracker.mark_committed(last_commit_ms=tracker.clock.now_ms())
            tracker.update(pending=None)

    async def _take_files(self, read_ms: int) -> bool:
        tracker, start = self._tracker, self._tracker.position
        bounds = await tracker.bounds()
        indexed = await self._indexed(start)
        intakes, room, more, written = {}, plan.MAX_FILES, False, list[int]()
        for partition, log_id in enumerate(self._log_ids):
            entries = indexed.get(log_id, [])
            taken = intakes[partition] = plan.intake(
                start[partition], bounds[partition], entries, room
            )
            room -= len(taken.entries)
            written += (entry.size for entry in taken.entries[:1] if entry.start < taken.start)
            if len(written) >= _WRITTEN_FILES or sum(written) >= _WRITTEN_BYTES:
                room = 0
            more |= bool(entries) and entries[-1].end > taken.end
        end = {partition: taken.end for partition, taken in intakes.items()}
        if end != start:
            await self._append(start, end, intakes)
        if more:
            tracker.update(caught_up_ms=0)  # It does not rest between these commits.
        elif self._claimed.claim:
            # Records that wait for their file count as lag, whatever holds compaction up.
            lacking = [
                scans.LogRange(self._log_ids[p], end[p], log.end)
                for p, log in bounds.items()
                if end[p] < log.end
            ]
            times = await tracker.metadata.read(scans.first_append_times, lacking)
            tracker.update(caught_up_ms=min([read_ms, *times.values()]))
        return more

    async def _append(
        self, start: Offsets, end: Offsets, intakes: Mapping[int, plan.Intake]
    ) -> None:
        tracker = self._tracker
        wanted = [(entry, p, each.start) for p, each in intakes.items() for entry in each.entries]
        added = await self._pins_of(wanted)
        missed, gap = _gap({partition: taken.missed for partition, taken in intakes.items()})
        tracker.begin_at({**end, **{pin.partition: pin.min_offset for pin in reversed(added)}})
        version = max(tracker.progress.version + 1, tracker.clock.now_ms())
        block = PendingBlock(dict(start), dict(end), version, missed=missed, gap=gap)
        await tracker.save(pending=block, version=version)
        if not added and not self._claimed.claim:
            tracker.mark_committed(origin=end)
        else:
            with metrics.COMMITS.labels(tracker.table.catalog.name).time():
                if not self._claimed.claim:
                    await run_in_own_thread(self._claimed.ensure_schema, SCHEMA)
                await self._commit(Operation.APPEND, added, offsets=end)
            assert self._claimed.claim
            self._claimed.committed_offsets = end
            tracker.set_state(State.RUNNING)
            tracker.mark_committed(
                offsets=end,
                generation=self._claimed.claim.generation,
                superseded=None,
                last_commit_ms=tracker.clock.now_ms(),
            )
        records = sum(pin.entry.records for pin in added)
        metrics.RECORDS.labels(tracker.table.catalog.name, "applied").inc(records)
        if gap:
            logger.warning("%s: %s", tracker.table.full_name, gap)
        await tracker.save()

    async def _pins_of(self, wanted: Sequence[tuple[IndexEntry, int, int]]) -> list[Pin]:
        """Describes entries, each with its partition and the offset from which it is wanted."""
        read, keys = self._tracker.metadata.read, [str(entry.key) for entry, _, _ in wanted]
        whole = await read(index.naming, keys)

        async def pin_of(item: tuple[IndexEntry, int, int]) -> Pin | None:
            outline, partition, start = item
            if (entry := whole.get(str(outline.key))) is None:
                raise pins.NoLongerIndexed(f"object {outline.key} has left the index")
            try:
                if entry.start >= start:
                    return await self._files.shared(entry, partition)
                return await self._files.written([entry], partition, start=start)
            except MissingObject as error:
                if await read(index.naming, [str(entry.key)]):
                    raise
                raise pins.NoLongerIndexed(str(error)) from None

        return [pin for pin in await map_bounded(wanted, pin_of, _FOOTERS_AT_ONCE) if pin]

    async def _follow_merges(self, indexed: Mapping[int, Sequence[IndexEntry]]) -> None:
        merged = [
            found
            for log_id, log in plan.by_log(self._pins).items()
            for found in plan.merged_in_index(indexed.get(log_id, ()), log)
        ][: plan.MAX_FILES]
        if merged:
            added = await self._pins_of([(entry, held[0].partition, 0) for entry, held in merged])
            await self._commit(Operation.REPLACE, added, [p for _, held in merged for p in held])

    async def _expire_rows(self) -> None:
        """Drops the files whose rows have all expired, and rewrites those with overdue rows."""
        if (age_ms := self._tables.policy.layout.row_retention_ms) is None:
            return
        cutoff, overdue = (micros // 1000 for micros in row_cutoffs(age_ms))
        dropped = [pin for pin in self._pins if pin.entry.max_timestamp < cutoff]
        staying, added = (pin for pin in self._pins if pin.entry.max_timestamp >= cutoff), []
        for run in _affordable([pin] for pin in staying if pin.min_timestamp < overdue):
            added += await self._rewritten(run, since_ms=cutoff)
            dropped += run
        if dropped:
            await self._commit(Operation.OVERWRITE if added else Operation.DELETE, added, dropped)

    async def _merge_own(self, indexed: Mapping[int, Sequence[IndexEntry]]) -> None:
        age_ms, added, dropped = self._tables.policy.layout.row_retention_ms, [], list[Pin]()
        runs = plan.own_merges(plan.by_log(self._pins), indexed, age_ms, self._options)
        for run in _affordable(runs):
            added += await self._rewritten(run)
            dropped += run
        if dropped:
            await self._commit(Operation.REPLACE, added, dropped)
            MERGED.inc(len(dropped))

    async def _rewritten(self, run: Sequence[Pin], **cutoffs: int) -> list[Pin]:
        keys = [pin.key for pin in run]
        old = await self._tracker.metadata.read(pins.entries, self._table.name, keys)
        new = await self._files.written(old, run[0].partition, **cutoffs)
        return [new] if new else []

    async def _commit(
        self,
        operation: Operation,
        added: Sequence[Pin],
        dropped: Sequence[Pin] = (),
        offsets: Offsets | None = None,
    ) -> None:
        moved = None if offsets is None else (self._claimed.source, offsets)
        change = operation, self._tracker.lease, self._pins, added, dropped, moved
        self._pins = await run_in_own_thread(self._table.change_files, *change)


def _affordable(runs: Iterable[Sequence[Pin]]) -> Iterator[Sequence[Pin]]:
    """Yields the first runs, as many as one commit rewrites."""
    spent = 0
    for count, run in enumerate(runs, 1):
        yield run
        spent += sum(pin.plain_size for pin in run)
        if spent >= _WRITTEN_BYTES or count == _WRITTEN_FILES:
            return


def _gap(missed: Mapping[int, range]) -> tuple[int, str]:
    """Counts and describes the offsets that were deleted by hand before the table had them."""
    gaps = [(partition, offsets) for partition, offsets in missed.items() if offsets]
    if not gaps:
        return 0, ""
    partition, first = gaps[0]
    others = f" (and more in {len(gaps) - 1} other partitions)" if len(gaps) > 1 else ""
    return (
        sum(len(offsets) for _, offsets in gaps),
        f"offsets {first[0]} to {first[-1]} of partition {partition}{others} were deleted before "
        "they reached the table",
    )
