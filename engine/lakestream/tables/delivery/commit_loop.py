"""One visit to one stream: brings its table up to the records that are ready for it.

A block is committed in this order, and a crash may fall between any two steps:
1. Its range is recorded, under the lease. Whoever comes next can repeat exactly that range.
2. Its bad records go to the queue topic, then to the dead-letter table, which has its own offsets.
3. The table is made or evolved.
4. The rows and the new offsets are committed together, on the state that was loaded.
5. The progress is saved, which lets retention pass the block.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from lakestream.api.logs import Bounds
from lakestream.api.policy import ErrorMode, TableIdentifier, WriteMode, retention_of
from lakestream.api.resolution import Resolution
from lakestream.api.status import MaterializationState as State
from lakestream.api.streams import Stream
from lakestream.storage.engine import Engine
from lakestream.tables.delivery import dead_letters, metrics, rebuild
from lakestream.tables.delivery.block_budget import BlockBudget, Share
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.delivery.progress import ProgressTracker
from lakestream.tables.prepare import last_per_key
from lakestream.tables.prepare.block import Block, first_offsets, read_block
from lakestream.tables.prepare.former_schemas import Decoders
from lakestream.tables.prepare.prepare import PreparedBlock, most_rows, prepare
from lakestream.tables.prepare.row_moves import follow
from lakestream.tables.sink import Offsets, Sink, TableUnusable
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.sql import PendingBlock, digest, table_of
from lakestream.tables.toolkit.claim import Claim, Lineage
from lakestream.tables.toolkit.settings import EffectivePolicy

log = logging.getLogger(__name__)

_TURN_SECONDS = 10
_PROBE_BYTES = 1 << 20
_STOPPED = "stopped at"


@dataclass(frozen=True)
class Job:
    stream: Stream
    table: Resolution
    wanted: EffectivePolicy
    atomic: bool


class Delivery:
    def __init__(
        self, engine: Engine, job: Job, ledger: ProgressTracker, sink: Sink, decoders: Decoders
    ) -> None:
        self._engine = engine
        self._job = job
        self._stream = job.stream
        self._wanted = job.wanted
        self._ledger = ledger
        self._sink = sink
        self._decoders = decoders
        self._claim = Claim(
            cluster=engine.cluster_id,
            namespace=job.stream.namespace,
            topic=job.stream.logical_name,
            generation="",
            stream_id=job.stream.id,
            rebuild_token=ledger.progress.rebuild_token,
            write_mode=job.wanted.mode,
            key=job.wanted.layout.key,
            adopted=False,
        )
        key = job.wanted.layout.key or (ledger.progress.key if job.wanted.debezium else ())
        layout = replace(job.wanted.layout, key=key)
        self._table = ClaimedTable(sink, job.table.table, layout, self._claim)
        self._letters: ClaimedTable | None = None
        self._committed = False

    async def run(self, bounds: Mapping[int, Bounds], budget: BlockBudget) -> bool:
        """Whether records are left that were ready. Raises `TableUnusable` to suspend."""
        await self._open(bounds)
        self._recover()
        ledger, deadline = self._ledger, time.monotonic() + _TURN_SECONDS
        # Only the ends, all read at one moment, show which record of a key came last.
        whole = self._wanted.keyed and len(bounds) > 1
        goal = {p: known.end if whole else known.compacted for p, known in bounds.items()}
        while ledger.progress.pending or any(ledger.position[p] < goal[p] for p in goal):
            if time.monotonic() > deadline or self._changed():
                return True
            with budget.share() as share:
                await self._advance(goal, share)
        if self._table.outdated:
            await ledger.save()
            await run_in_own_thread(self._table.empty)
            ledger.note(superseded=None)
        elif self._table.claim and self._table.held:
            await run_in_own_thread(self._table.arrange)
        return False

    async def upkeep(self, idle: bool) -> None:
        """`idle`: the visit was for upkeep, whether or not anything was committed."""
        if idle and self._ledger.progress.dead_letters:
            await self._open_letters()
        if idle or self._committed:
            await run_in_own_thread(self._table.upkeep)
            if self._letters:
                await run_in_own_thread(self._letters.upkeep)

    async def _open(self, bounds: Mapping[int, Bounds]) -> None:
        """Loads the table, and brings what is remembered into line with it."""
        ledger, table = self._ledger, self._table
        known = ledger.progress
        await run_in_own_thread(
            table.open,
            len(bounds),
            adopt=self._wanted.adopt,
            in_use=lambda claim: self._in_use(claim, self._job.table.table),
            seen_before=bool(known.generation),
            inherit=known.inheriting,
        )
        ledger.note(hold={})
        if table.claim and known.rebuild_token in table.claim.former_tokens:
            # The dead letters go by the same token as the table.
            token = table.claim.rebuild_token
            self._claim = msgspec.structs.replace(self._claim, rebuild_token=token)
        if known.inheriting:
            with contextlib.suppress(TableUnusable):  # Then that table is not this stream's.
                await self._open_letters(adopt=False)
            ledger.note(inheriting=False)
        if table.claim is None:
            await self._begin()
            return
        if table.claim.generation == known.generation:
            for partition, offset in known.offsets.items():
                if (held := table.held.get(partition, 0)) < offset:
                    raise TableUnusable(
                        f"{table} was rolled back: partition {partition} went from offset "
                        f"{offset} to {held}; set a new rebuildToken to fill it again"
                    )
        if table.claim.stream_id != self._stream.id and not known.generation:
            # The table has its start behind it; a recreated topic goes in whole.
            ledger.note(origin={partition: known.start for partition, known in bounds.items()})
        ledger.note(
            generation=table.claim.generation,
            key=table.claim.key,
            offsets=dict(table.held),
            superseded=None,
            rebuild_refused=False,
        )
        await self._count_expiring()

    async def _begin(self) -> None:
        """Prepares to make the table, or to empty it."""
        ledger, table = self._ledger, self._table
        ledger.note(offsets={})
        letters = None
        if ledger.progress.rebuild_token:
            with contextlib.suppress(TableUnusable):  # Then that table is not this stream's.
                letters = await self._open_letters(adopt=False)
        # Who asks to fill a dropped table again has given up what it had.
        if table.outdated:
            await self._refuse_loss(table)
        elif letters and letters.outdated and not self._had_table():
            await self._refuse_loss(letters)
        if letters and letters.outdated:
            await run_in_own_thread(letters.empty)  # A rebuild judges every record anew.
        if not table.outdated:
            ledger.note(superseded=None)
        if not ledger.progress.dead_letters:
            # There are no rows yet that a mistyped retention could delete.
            retention = retention_of(self._job.table.policy)
            self._wanted = self._wanted.with_retention(retention)
            table.set_retention(retention)
            ledger.note(retention=retention, deferred=None, first=dict(ledger.position))

    def _had_table(self) -> bool:
        old = self._ledger.progress.superseded
        return bool(old and old.generation)

    async def _refuse_loss(self, outdated: ClaimedTable) -> None:
        ledger, claim = self._ledger, outdated.stored_claim
        token, missing = ledger.progress.rebuild_token, ""
        if claim and self._job.table.policy.allow_row_loss != token:
            # Retention has waited since the origin was saved, so these bounds will last.
            bounds, adopts = await ledger.bounds(), self._wanted.adopt
            missing = await rebuild.missing_rows(
                self._engine, self._stream, claim, ledger.progress, bounds, adopts
            )
        ledger.note(rebuild_refused=bool(missing))
        if missing:
            raise TableUnusable(
                f"rebuildToken: the rebuild would lose rows of {outdated}, since {missing}; go "
                f"back to the last token to keep them, or set allowRowLoss: {token!r}"
            )

    async def _count_expiring(self) -> None:
        """Counts, once, the rows that a deferred edit of the retention will delete."""
        deferred = self._ledger.progress.deferred
        if deferred and deferred.rows is None and (age := deferred.wanted.row_retention_ms):
            rows = await run_in_own_thread(self._table.rows_before, max(deferred.until_ms - age, 0))
            self._ledger.note(deferred=msgspec.structs.replace(deferred, rows=rows))

    def _recover(self) -> None:
        """A block that was interrupted is repeated as it was, if part of it may have arrived."""
        ledger, block = self._ledger, self._ledger.progress.pending
        if block is None:
            return
        is_next = all(ledger.position[p] == offset for p, offset in block.start.items())
        if all(self._table.held.get(p, -1) >= offset for p, offset in block.end.items()):
            ledger.settle(last_commit_ms=ledger.now_ms)
        elif not is_next or (self._job.atomic and not block.dead_letters):
            ledger.note(pending=None)

    async def _advance(self, goal: Offsets, share: Share) -> None:
        repeated = self._ledger.progress.pending
        if self._ledger.progress.message.startswith(_STOPPED):
            share.size = _PROBE_BYTES  # Most likely it stops at the same record again.
        block = await self._read(goal, repeated, share)
        share.size = block.records.nbytes
        shaped = await self._shape(block, may_cut=not repeated)
        stop = None
        while found := self._stop(shaped):
            position, stop = found
            if repeated and not self._job.atomic:
                # Part of it may have arrived, and only the same block is recognised again.
                raise TableUnusable(stop)
            shaped = await self._shape(block.head(position), may_cut=False)
        if shaped.block.end != block.start:
            await self._commit(shaped, repeated)
        if stop:
            self._ledger.note(pending=None)
            raise TableUnusable(stop)

    async def _read(self, goal: Offsets, repeated: PendingBlock | None, share: Share) -> Block:
        wanted, schema = self._wanted, self._table.schema
        most = wanted.batch_size if schema is None else min(wanted.batch_size, most_rows(schema))
        return await read_block(
            self._engine.reader.records,
            self._stream.log_ids,
            repeated.start if repeated else self._ledger.position,
            repeated.end if repeated else self._decoders.clip(self._ledger.position, goal),
            max_bytes=None if repeated else share.size,
            max_records=None if repeated else most,
            merged=wanted.keyed or wanted.errors == ErrorMode.SUSPEND,
        )

    async def _shape(self, block: Block, may_cut: bool) -> PreparedBlock:
        claim, wanted = self._table.claim, self._wanted
        if claim and claim.key:
            wanted = replace(wanted, layout=replace(wanted.layout, key=claim.key))
        lineage = claim.lineage if claim else Lineage()
        table = self._table.schema
        decoder = await self._decoders.of(block.start, block.end)
        known = self._ledger.progress.record_keys
        return await prepare(
            block, decoder, table, lineage, wanted, self._sink, may_cut=may_cut, record_keys=known
        )

    def _stop(self, shaped: PreparedBlock) -> tuple[int, str] | None:
        """The first record that the table must not pass, and why."""
        stops = []
        if shaped.truncate is not None:
            advice = "set a new rebuildToken, with a startPosition after this record"
            stops.append((shaped.truncate, f"the source table was truncated; {advice}"))
        if shaped.bad and self._wanted.errors == ErrorMode.SUSPEND:
            stops.append(min(shaped.bad.items()))
        if not stops:
            return None
        position, cause = min(stops)
        return position, f"{_STOPPED} {shaped.block.place(position)}: {cause}"

    async def _commit(self, shaped: PreparedBlock, repeated: PendingBlock | None) -> None:
        block = shaped.block
        ledger, logged = self._ledger, self._wanted.errors == ErrorMode.LOG
        version = repeated.version if repeated else max(ledger.progress.version + 1, ledger.now_ms)
        needs_table = self._table.claim is not None or len(shaped.writes.positions) > 0
        if needs_table:
            self._table.check_columns(shaped.schema, self._wanted.sort_key)
        missed, gap = await self._gap(block)
        dead, skipped = (len(shaped.bad), 0) if logged else (0, len(shaped.bad))
        pending = PendingBlock(
            dict(block.start),
            dict(block.end),
            version,
            dead,
            skipped,
            missed,
            gap,
            shaped.record_keys,
        )
        await ledger.save(pending=pending, version=version)
        if dead:
            await self._log(block, shaped.bad, version)

        if not needs_table:
            ledger.settle(origin=pending.end)
        else:
            with metrics.COMMITS.labels(self._job.table.catalog.name).time():
                await run_in_own_thread(self._write, shaped, version)
            assert self._table.claim is not None
            self._committed = True
            ledger.settle(
                offsets=dict(self._table.held),
                generation=self._table.claim.generation,
                key=shaped.key,
                superseded=None,
                last_commit_ms=ledger.now_ms,
                state=State.RUNNING,
                message="",
            )
        applied = len(block) - len(shaped.bad)
        metrics.RECORDS.labels(self._job.table.catalog.name, "applied").inc(applied)
        if gap:
            log.warning("%s: %s", self._job.table.full_name, gap)
        await ledger.save()

    def _write(self, shaped: PreparedBlock, version: int) -> None:
        table, block, writes, deletes = self._table, shaped.block, shaped.writes, None
        table.prepare(shaped.schema, shaped.steps, shaped.lineage, shaped.key)
        rows = writes.rows
        if shaped.key and self._wanted.mode == WriteMode.CDC:
            rows, deletes = follow(shaped, lambda k: table.lookup(k, shaped.schema), self._sink)
        elif shaped.key:
            rows, deletes = last_per_key.last_changes(writes, shaped.deletes, shaped.key)
        elif names := self._wanted.sort_key:
            rows = rows.sort_by([(rows.schema.get_field_index(n), "ascending") for n in names])
        table.commit(rows, deletes, block.end, digest(block.start, block.end), version)

    async def _gap(self, block: Block) -> tuple[int, str]:
        """The offsets that an explicit deletion took before the table had them."""
        first = {**block.end, **first_offsets(block.records)}
        skipping = [p for p, offset in block.start.items() if first[p] > offset]
        bounds = await self._ledger.bounds() if skipping else {}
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

    async def _log(self, block: Block, bad: Mapping[int, str], version: int) -> None:
        letters = await asyncio.to_thread(dead_letters.letters_of, block, bad)
        destination = await self._open_letters()
        if self._wanted.dlq_topic:
            await dead_letters.forward(self._engine, self._stream, self._wanted.dlq_topic, letters)
        await run_in_own_thread(
            dead_letters.store, destination, self._sink, block, letters, version
        )
        self._committed = True
        position, reason = min(bad.items())
        log.warning(
            "%s: %d bad record(s) went to %s; the first is at %s: %.300s",
            self._job.table.full_name,
            len(bad),
            destination,
            block.place(position),
            reason,
        )

    async def _open_letters(self, adopt: bool = True) -> ClaimedTable:
        if self._letters is None:
            name = dead_letters.table_name(self._job.table.table)
            layout = replace(self._wanted.layout, key=(), partition_by=(), sort_by=())
            claim = msgspec.structs.replace(
                self._claim, dead_letters=True, write_mode=WriteMode.APPEND, key=()
            )
            destination = ClaimedTable(self._sink, name, layout, claim)
            await run_in_own_thread(
                destination.open,
                len(self._stream.log_ids),
                adopt=adopt and self._wanted.adopt,
                in_use=lambda other: self._in_use(other, name),
                inherit=self._ledger.progress.inheriting,
            )
            self._letters = destination
        return self._letters

    def _in_use(self, claim: Claim, name: TableIdentifier) -> bool:
        catalog = self._engine.catalog.current
        for other in catalog.streams.values():
            if (other.namespace, other.logical_name) != (claim.namespace, claim.topic):
                continue
            table = table_of(catalog, other)
            if table and _same_catalog(table, self._job.table):
                theirs = dead_letters.table_name(table.table) if claim.dead_letters else table.table
                if theirs == name:
                    return True
        return False

    def _changed(self) -> bool:
        catalog = self._engine.catalog.current
        stream = catalog.by_id.get(self._stream.id)
        return stream != self._stream or table_of(catalog, self._stream) != self._job.table


def _same_catalog(one: Resolution, other: Resolution) -> bool:
    """Two TableCatalogs may lead to one place, as all that use the built-in catalog do."""
    first, second = ((r.catalog.type, r.connection) for r in (one, other))
    return one.catalog.name == other.catalog.name or first == second
