"""Commits a stream's records to its table, block by block, until it has all that are due.

A block is committed in this order, and a crash may fall between any two steps:
1. Its range is recorded, under the lease. The next attempt can repeat exactly that range.
2. Its bad records go to the dead-letter topic, then to the dead-letter table, with its own offsets.
3. The table is created or evolved.
4. The rows and the new offsets are committed together, on the state that was loaded.
5. The progress is saved, which lets retention pass the block.

A block that retypes a column waits until the table has been rewritten, and is then read again.
"""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import pyarrow as pa

from lakestream.api.logs import Bounds
from lakestream.api.policy import ErrorMode, WriteMode
from lakestream.api.status import MaterializationState as State
from lakestream.api.units import MIB
from lakestream.metadata.cluster import formats
from lakestream.schemas.columns.rescued import Rescued
from lakestream.storage.logs import Logs
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.delivery import dead_letters, metrics, siblings, tally
from lakestream.tables.delivery.block_budget import FULL_BLOCK_BYTES, BlockBudget, Share
from lakestream.tables.delivery.overtaking import Overtakers
from lakestream.tables.delivery.redrive import rounds
from lakestream.tables.delivery.redrive.history import removal_ends
from lakestream.tables.delivery.rewriter import Rewriter
from lakestream.tables.delivery.sharing import SharedBlock, SharedBlocks
from lakestream.tables.delivery.stream_tables import StreamTables
from lakestream.tables.misfits import Tally
from lakestream.tables.prepare import keyless, last_per_key, reentry, row_moves
from lakestream.tables.prepare.block import Block, first_offsets, read_block
from lakestream.tables.prepare.block_builder import PreparedBlock
from lakestream.tables.prepare.documents import DOCUMENT_KEY
from lakestream.tables.prepare.former_schemas import Decoders
from lakestream.tables.prepare.prepare import most_rows, prepare
from lakestream.tables.sink import Offsets, TableUnusable
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.state import PendingBlock, digest
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import HEADERS, KEY
from lakestream.tables.toolkit.settings import EffectivePolicy

logger = logging.getLogger(__name__)

_ATTEMPT_SECONDS = 10  # Then the attempt ends, so that other streams get a turn.
_PROBE_BYTES = MIB
_TRUNCATED = (
    "the source table was truncated; set a new rebuildToken, with a startPosition after this record"
)


class StoppedAtRecord(TableUnusable):
    """The table must not pass a record: a bad one under SUSPEND, or one beyond its sink."""


@dataclass
class CommitLoop:
    """Does one delivery attempt's writing, to the stream's table and to its dead-letter table."""

    tables: StreamTables
    logs: Logs
    scanner: LogScanner
    decoders: Decoders
    shared: SharedBlocks

    def __post_init__(self) -> None:
        self.catalog, self.tracker, self.sink = (
            self.tables.catalog,
            self.tables.tracker,
            self.tables.sink,
        )
        self._stream, self._resolution = self.tracker.stream, self.tracker.table
        self._table, self._rewriter = self.tables.table, Rewriter(self.tables, _ATTEMPT_SECONDS)
        self._committed = False
        self._goal: Offsets = {}
        self._goal_ms = 0
        self._merged = self.policy.merged or siblings.merge_logs(
            self.catalog.current, self.tracker.declared
        )

    @property
    def policy(self) -> EffectivePolicy:
        return self.tables.policy

    @property
    def activity(self) -> str:
        """What the status says while the table takes no records."""
        return self._rewriter.activity

    async def run(
        self, bounds: Mapping[int, Bounds], goal: Offsets, read_ms: int, budget: BlockBudget
    ) -> bool:
        """Delivers up to `goal`, which is from `read_ms`. Returns True if it left what was due.

        Raises `TableUnusable` to suspend.
        """
        # Only the ends, all read at one moment, show which record of a key came last.
        self._goal, self._goal_ms = goal, read_ms
        await self.tables.open(bounds)
        self._recover()
        await self._note_reissued()
        tracker, deadline = self.tracker, time.monotonic() + _ATTEMPT_SECONDS
        self._rewriter.resume()
        while await self._has_work():
            if time.monotonic() > deadline or self._settings_changed():
                return True
            alike = (
                self._stream.id,
                self._merged,
                self.policy.batch_size,
                *tracker.position.values(),
            )
            with budget.share() as share, self.shared.using(alike) as shared:
                if self._rewriter.is_busy:
                    self._committed |= await self._rewriter.advance()
                else:
                    await self._deliver_block(share, shared)
        if self._table.outdated:
            await tracker.save()
            await run_in_own_thread(self._table.empty)
            tracker.update(superseded=None)
        elif self._table.claim and self._table.committed_offsets:
            await run_in_own_thread(self._table.arrange)
        return False

    async def redrive(self, budget: BlockBudget) -> bool:
        """Does a round of the redrive, once `run` has left nothing. Returns True if more is due."""
        if not self.policy.rewrites:
            raise TableUnusable(dead_letters.cannot_read_back(self._resolution))
        letters = await self.tables.open_dead_letters(may_adopt=False)
        delivery = rounds.Delivery(
            self.tables.applied_policy, self._rewriter.begin, self._write, self._settings_changed
        )
        self._committed = True
        parts = self.tracker, self.sink, self.scanner, self.decoders, self._table
        return await rounds.RedriveRound(*parts, letters, delivery).run(budget)

    async def upkeep(self, due: bool) -> None:
        """Has the sink maintain both tables, if that is `due` or if anything was committed."""
        if self._rewriter.is_busy:
            return  # Maintenance would change the rows under it.
        if due and (self.tracker.progress.dead_letters or self._stream.redrives):
            await self.tables.open_dead_letters()
        if due or self._committed:
            await run_in_own_thread(self._table.upkeep)
            if self.tables.dead_letters:
                await run_in_own_thread(self.tables.dead_letters.upkeep)

    async def _has_work(self) -> bool:
        """Whether a block or a step of a rewrite is due."""
        tracker, goal = self.tracker, self._goal
        if tracker.progress.pending or self._rewriter.is_busy:
            return True
        await self._rewriter.follow_hints()
        return self._rewriter.is_busy or bool(
            tracker.backlog(goal) and not tracker.is_resting(goal)
        )

    def _recover(self) -> None:
        """Leaves an interrupted block pending, to be repeated, only if part of it may be in."""
        tracker, block = self.tracker, self.tracker.progress.pending
        if block is None:
            return
        is_next = block.start.items() <= tracker.position.items()
        if all(self._table.committed_offsets.get(p, -1) >= end for p, end in block.end.items()):
            tracker.mark_committed(last_commit_ms=tracker.clock.now_ms())
        elif not is_next or (self.policy.atomic and not block.dead_letters):
            tracker.update(pending=None)

    async def _note_reissued(self) -> None:
        """Says in the status if the table has offsets that a restored log is yet to issue."""
        tracker, held = self.tracker, self._table.committed_offsets
        ahead = [p for p, end in self._goal.items() if held.get(p, 0) > end]
        ahead = [p for p in ahead if held[p] > tracker.progress.origin.get(p, 0)]
        bounds = await tracker.bounds() if ahead else {}  # Another worker may have seen later ends.
        if (p := next((p for p in ahead if held[p] > bounds[p].end), None)) is not None:
            tracker.update(
                gap=f"the table was ahead of partition {p}, which lost records in a restore: it "
                f"passes over new records below offset {held[p]}, until it is rebuilt"
            )

    async def _deliver_block(self, share: Share, shared: SharedBlock) -> None:
        repeated = self.tracker.progress.pending
        if self.tracker.progress.stopped_at_record:
            share.size = _PROBE_BYTES  # Most likely it stops at the same record again.
        block = await self._read(repeated, share, shared)
        share.size = block.records.nbytes
        prepared = await self._prepare(block, may_cut=not repeated)
        if prepared.retyping:
            await self._rewriter.begin(prepared.retyping)
            return
        stop = None
        while found := self._first_stop(prepared):
            position, stop = found
            if repeated and not self.policy.atomic:
                # Part of it may have arrived, and only the same block is recognised again.
                raise StoppedAtRecord(stop)
            prepared = await self._prepare(block.head(position), may_cut=False)
            if prepared.retyping:
                await self._rewriter.begin(prepared.retyping)
                return
        if prepared.block.end != block.start:
            await self._commit(prepared, repeated)
        if stop:
            self.tracker.update(pending=None)
            raise StoppedAtRecord(stop)

    @property
    def _most_records(self) -> int:
        most, schema = self.policy.batch_size, self._table.schema
        return most if schema is None else min(most, most_rows(schema))

    async def _read(
        self, repeated: PendingBlock | None, share: Share, shared: SharedBlock
    ) -> Block:
        read = partial(read_block, self.scanner, self._stream.log_ids)
        if repeated:
            again = partial(read, repeated.start, repeated.end, max_bytes=None, max_records=None)
            return await again(merged=self.policy.merged or repeated.merged)
        start, most = self.tracker.position, self._most_records
        goal = self.decoders.clip(start, self._goal)
        own = partial(
            read, start, goal, max_bytes=share.size, max_records=most, merged=self._merged
        )
        is_alone = not self._stream.additional or self.tracker.progress.stopped_at_record
        return await (own() if is_alone else shared.read(goal, most, own))

    async def _prepare(self, block: Block, may_cut: bool) -> PreparedBlock:
        claim, schema = self._table.claim, self._table.schema
        policy = self.tables.applied_policy()
        lineage = claim.lineage if claim else Lineage()
        decoder = await self.decoders.of(block.start, block.end)
        known = self.tracker.progress.record_keys
        prepared = await prepare(
            block, decoder, schema, lineage, policy, self.sink, may_cut=may_cut, record_keys=known
        )
        # What has arrived of a block that passed may have removed the rows that it needed.
        begun = None if policy.atomic else self.tracker.progress.pending
        passed = begun and not (begun.dead_letters or begun.skipped)
        if passed or not reentry.may_be_in(prepared, policy):
            return prepared
        held = schema if claim else None
        return await run_in_own_thread(
            reentry.refused, prepared, held, self._table.lookup, self.sink
        )

    def _first_stop(self, prepared: PreparedBlock) -> tuple[int, str] | None:
        """The position of the first record that the table must not pass, and why."""
        stops = []
        if prepared.truncate is not None and not self.policy.truncates:
            stops.append((prepared.truncate, _TRUNCATED))
        if prepared.bad and self.policy.errors == ErrorMode.SUSPEND:
            stops.append(min(prepared.bad.items()))
        if not stops:
            return None
        position, cause = min(stops)
        return position, f"stopped at {prepared.block.locate(position)}: {cause}"

    async def _commit(self, prepared: PreparedBlock, repeated: PendingBlock | None) -> None:
        """Takes the five steps at the top of this module."""
        tracker, block, now_ms = self.tracker, prepared.block, self.tracker.clock.now_ms
        version = repeated.version if repeated else max(tracker.progress.version + 1, now_ms())
        needs_table = self._table.claim is not None or len(prepared.writes.positions) > 0
        if needs_table:
            self._table.check_columns(prepared.schema, self.policy.sort_key)
        if prepared.truncation or prepared.befores or DOCUMENT_KEY in prepared.schema.names:
            await self._exclude_format_1()
        prepared = await self._spare_overtakers(prepared)
        matches = None
        if prepared.befores:
            if repeated and repeated.matches is not None:
                found: keyless.Matches = repeated.matches
            else:
                found = await run_in_own_thread(self._matches, prepared)
            prepared = await asyncio.to_thread(keyless.with_matches, prepared, found)
            matches = None if self.policy.atomic else dict(found)
        first = {**block.end, **first_offsets(block.records)}
        missed, gap = await self._gap(block, first)
        if not repeated:
            tracker.begin_at(first)
        bad, start, end = len(prepared.bad), dict(block.start), dict(block.end)
        dead, skipped = (bad, 0) if self.policy.errors == ErrorMode.LOG else (0, bad)
        keys = prepared.record_keys
        caught_up = self._goal_ms if all(end.get(p, 0) >= self._goal[p] for p in self._goal) else 0
        pending = PendingBlock(start, end, version, dead, skipped, missed, gap, keys, caught_up)
        rescued, counts = tally.values_in(prepared.rescued), await self._tally(prepared)
        pending = msgspec.structs.replace(pending, rescued=rescued, tally=counts, matches=matches)
        if repeated.merged if repeated else self._merged and not self.policy.merged:
            pending = msgspec.structs.replace(pending, merged=True)
        pending = msgspec.structs.replace(pending, filtered=len(prepared.filtered))
        # Part of a repeated block may have arrived under the former transform.
        if self.policy.atomic or not repeated:
            tracker.note_transform(self.policy.transform, start, prepared.seen)
        if self.policy.keyed:
            tracker.update(
                removals=tracker.progress.removals.after(start, end, removal_ends(prepared))
            )
        fitting = FULL_BLOCK_BYTES * len(block) // max(block.records.nbytes, 1)
        tracker.update(full_records=min(fitting or self._most_records, self._most_records))
        # A table that a recovery finds ahead tells its offsets, but not what its events showed.
        table_tells_all = self.policy.atomic and keys == tracker.progress.record_keys
        save = tracker.save if table_tells_all else tracker.save_for_good
        await save(pending=pending, version=version)
        if dead:
            await self._write_dead_letters(block, prepared.bad, version)

        if not needs_table:
            tracker.mark_committed(origin=end)
        else:
            with metrics.COMMITS.labels(self._resolution.catalog.name).time():
                await run_in_own_thread(
                    self._write, prepared, version, digest(block.start, block.end)
                )
            assert self._table.claim is not None
            self._committed = True
            tracker.set_state(State.RUNNING)
            tracker.mark_committed(
                offsets=dict(self._table.committed_offsets),
                generation=self._table.claim.generation,
                key=prepared.key,
                superseded=None,
                last_commit_ms=now_ms(),
            )
        applied = len(block) - bad - len(prepared.filtered)
        metrics.RECORDS.labels(self._resolution.catalog.name, "applied").inc(applied)
        if gap:
            logger.warning("%s: %s", self._resolution.full_name, gap)
        await tracker.save()

    async def _exclude_format_1(self) -> None:
        """Its compactors misread keyless tables and documents, and forget the last truncation."""
        metadata = self.tracker.metadata
        if (await metadata.read_cluster()).identity.format < 2:
            await metadata.write(formats.require, 2, watermark=True)

    async def _tally(self, prepared: PreparedBlock) -> Tally:
        unrescued: Sequence[Rescued] = ()
        if prepared.bad and not self.policy.rescue:
            # Reading a few with rescue on gives the values from which a hint is worked out.
            policy = replace(
                self.tables.applied_policy().with_key(prepared.key), rescue=True, rewrites=False
            )
            block = tally.some_bad(prepared)
            decoder = await self.decoders.of(block.start, block.end)
            table = prepared.schema, prepared.lineage
            again = await prepare(block, decoder, *table, policy, self.sink, may_cut=False)
            unrescued = [*again.rescued, *again.refused]
        return await asyncio.to_thread(tally.tally_of, prepared, unrescued)

    async def _spare_overtakers(self, prepared: PreparedBlock) -> PreparedBlock:
        """Where rows must outlast the block's truncation, removes the others now, in its place."""
        table, truncation = self._table, prepared.truncation
        if truncation is None or table.claim is None:
            return prepared
        overtakers = Overtakers(self.tracker, self.scanner, self.decoders)
        if (survivors := await overtakers.of(truncation, prepared.block)) is None:
            return prepared
        if not self.policy.rewrites:
            where = f"partition {truncation.partition}, offset {truncation.offset}"
            raise StoppedAtRecord(f"stopped at {where}: {_TRUNCATED}")
        removal, done = survivors.rewrite_of(table), False
        while not done:
            await self.tracker.save()  # It checks the lease.
            done = await run_in_own_thread(table.rewrite, removal, _ATTEMPT_SECONDS)
        return replace(prepared, truncation=None)

    def _matches(self, prepared: PreparedBlock) -> keyless.Matches:
        schema = pa.schema(f for f in prepared.schema if f.name not in (KEY, HEADERS))
        has_rows = self._table.claim and not prepared.truncation
        return keyless.matches_of(
            prepared, self._table.scan(schema, prepared.steps) if has_rows else ()
        )

    def _write(self, prepared: PreparedBlock, version: int, name: str) -> None:
        table, block, schema = self._table, prepared.block, prepared.schema
        table.ensure_schema(schema, prepared.steps, prepared.lineage, prepared.layout)
        rows, deletes, truncate = prepared.writes.rows, None, prepared.truncation is not None
        if prepared.key and truncate:
            rows, _ = row_moves.follow(prepared, lambda _: schema.empty_table(), self.sink)
        elif prepared.key and self.policy.mode == WriteMode.CDC:
            rows, deletes = row_moves.follow(prepared, lambda k: table.lookup(k, schema), self.sink)
        elif key := prepared.key:
            rows, deletes = last_per_key.last_changes(prepared.writes, prepared.deletes, key)
        elif names := self.policy.sort_key:
            rows = rows.sort_by([(rows.schema.get_field_index(n), "ascending") for n in names])
        table.commit(rows, deletes, block.end, name, version, truncate)

    async def _gap(self, block: Block, first: Offsets) -> tuple[int, str]:
        """Counts and describes the offsets that were deleted by hand before the table had them."""
        skipping = [p for p, offset in block.start.items() if first[p] > offset]
        bounds = await self.tracker.bounds() if skipping else {}
        gaps = [(p, block.start[p], min(first[p], bounds[p].start)) for p in skipping]
        gaps = [(partition, start, end) for partition, start, end in gaps if start < end]
        if not gaps:
            return 0, ""
        partition, start, end = gaps[0]
        others = f" (and more in {len(gaps) - 1} other partitions)" if len(gaps) > 1 else ""
        return (
            sum(end - start for _, start, end in gaps),
            f"offsets {start} to {end - 1} of partition {partition}{others} were deleted before "
            "they reached the table",
        )

    async def _write_dead_letters(self, block: Block, bad: Mapping[int, str], version: int) -> None:
        letters = await asyncio.to_thread(
            dead_letters.letters_of, block, bad, self.policy.transform
        )
        table = await self.tables.open_dead_letters()
        if topic := self.policy.dlq_topic:
            catalog = self.catalog.current
            await dead_letters.forward(self.logs, catalog, self._stream, topic, letters)
            await self.tracker.metadata.shipped()  # They are not sent again once a table is past.
        await run_in_own_thread(dead_letters.store, table, self.sink, block, letters, version)
        self._committed = True
        position, reason = min(bad.items())
        text = "%s: %d bad record(s) went to %s; the first is at %s: %.300s"
        name = self._resolution.full_name
        logger.warning(text, name, len(bad), table, block.locate(position), reason)

    def _settings_changed(self) -> bool:
        return self.tracker.is_outdated
