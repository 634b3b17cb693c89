"""Does a redrive in rounds, under the table's lease, while the table has no block pending.

A round takes these steps, and a crash may fall between any two:
1. The dead-letter table is surveyed, which gives its count and the next letters in order.
2. Those letters are prepared as blocks. The ones that pass are committed to the table, whose
   offsets stay as they are. `verdicts` looks into the table first, so a repeat adds nothing.
3. The round's counts are saved, with one of the letters that are to leave as their witness.
4. One rewrite of the dead-letter table removes the letters that passed, and gives the others their
   new reasons.
5. The counts are added, and the cursor moves. After a crash they are added if the witness is gone.
"""

import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import structs

from lakestream.api.status import RedriveStatus
from lakestream.api.units import MIB
from lakestream.schemas.columns.decoded import Positions
from lakestream.schemas.columns.rescued import among
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.delivery import dead_letters, metrics, tally
from lakestream.tables.delivery.block_budget import BlockBudget
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.delivery.progress import ProgressTracker
from lakestream.tables.delivery.redrive import letters, verdicts
from lakestream.tables.delivery.redrive.history import History, removal_ends
from lakestream.tables.delivery.redrive.verdicts import Verdict
from lakestream.tables.prepare import reentry
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.block_builder import PreparedBlock
from lakestream.tables.prepare.former_schemas import Decoders
from lakestream.tables.prepare.key_changes import KeyChanges
from lakestream.tables.prepare.prepare import prepare
from lakestream.tables.sink import Rewrite, Sink
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.state import RecordKeys, Redrive, Round
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import KEY, TIMESTAMP
from lakestream.tables.toolkit.evolution import Retyping
from lakestream.tables.toolkit.settings import EffectivePolicy

ROUND_LETTERS = 500_000
BLOCK_LETTERS = 50_000
_MAX_UNCONFIRMED = 8
_ROUND_REASON_BYTES = 32 * MIB
_ROUND_SECONDS = 10  # Then new records get their turn,
_ROUND_SURVEYS = 10  # unless a round would spend most of its time on passes over all the letters.
_PASSED = (Verdict.APPLY, Verdict.APPLIED)
_NOT_IN_LOG = "the letter lacks what a transform hides, and the log no longer has its record"


class Delivery(NamedTuple):
    """What a redrive borrows from the commit loop, so that a letter is treated as any record is."""

    policy: Callable[[], EffectivePolicy]  # With what the table's claim settles by now.
    begin_rewrite: Callable[[Retyping], Awaitable[None]]
    write: Callable[[PreparedBlock, int, str], None]  # With the change's version and name.
    settings_changed: Callable[[], bool]


@dataclass
class _Outcomes:
    """What has become of a round's letters so far."""

    parts: list[pa.Table] = field(default_factory=list)  # As `letters.settling` takes them.
    counts: Round = field(default_factory=lambda: Round(b""))
    changed: bool = False
    reason_bytes: int = 0

    def add(self, tried: pa.Table, reasons: dict[int, str], superseded: int, rescued: int) -> None:
        """The letters without one of `reasons`, which are by position, are to leave."""
        texts = (reasons.get(position) for position in range(len(tried)))
        new = pa.array((t if t is None else dead_letters.as_stored(t) for t in texts), pa.string())
        self.parts.append(pa.table({"place": tried["place"], "reason": new}))
        self.changed |= not pa.chunked_array([new]).equals(tried["reason"])
        self.reason_bytes += new.nbytes
        leaving, before = tried["place"].filter(new.is_null()), self.counts
        self.counts = Round(
            leaving[0].as_py() if len(leaving) else before.witness,
            before.passed + len(leaving) - superseded,
            before.superseded + superseded,
            before.rescued + rescued,
        )


def end(tracker: ProgressTracker, failure: str = "") -> None:
    """Marks the redrive that was asked for as done, in memory."""
    _begin(tracker)
    _update_status(tracker, done=True, stayed=tracker.progress.dead_letters, failure=failure)


@dataclass
class RedriveRound:
    """One round of a stream's redrive."""

    tracker: ProgressTracker
    sink: Sink
    scanner: LogScanner
    decoders: Decoders
    table: ClaimedTable
    dead_letters: ClaimedTable
    delivery: Delivery

    def __post_init__(self) -> None:
        self._outcomes = _Outcomes()
        self._dated = False

    @property
    def policy(self) -> EffectivePolicy:
        return self.delivery.policy()

    async def run(self, budget: BlockBudget) -> bool:
        """Takes the five steps at the top of this module. Returns True if letters are left."""
        tracker, began = self.tracker, time.monotonic()
        _begin(tracker)
        if self.dead_letters.claim is None:
            tracker.update(dead_letters=0, redrive=Redrive(tracker.progress.redrive.status))
            end(tracker)
            return False
        survey = await self._survey()
        deadline = began + max(_ROUND_SECONDS, _ROUND_SURVEYS * (time.monotonic() - began))
        tried = 0
        while tried < len(survey.places) and self._outcomes.reason_bytes < _ROUND_REASON_BYTES:
            if tried and (time.monotonic() > deadline or self.delivery.settings_changed()):
                break
            with budget.share() as share:
                sizes = np.cumsum(survey.sizes[tried : tried + BLOCK_LETTERS])
                count = max(int(np.searchsorted(sizes, share.size // 2)), 1)
                if not await self._try(survey.places[tried : tried + count]):
                    break
            tried += count
        await self._settle()
        if tried:
            _update(tracker, cursor=survey.places[tried - 1].as_py())
        if done := survey.complete and tried == len(survey.places):
            _update(tracker, unconfirmed=())
            end(tracker)
        await tracker.save()
        return not done

    async def _survey(self) -> letters.Survey:
        tracker, redrive = self.tracker, self.tracker.progress.redrive
        witness = redrive.closing.witness if redrive.closing else None
        arguments = self.dead_letters, redrive.cursor, ROUND_LETTERS, witness
        survey = await run_in_own_thread(letters.survey, *arguments)
        if redrive.closing and not survey.has_witness:
            self._count(redrive.closing)
        _update(tracker, closing=None)
        await tracker.save(dead_letters=survey.total)
        return survey

    async def _try(self, places: pa.Array) -> bool:
        """Tries these letters. Returns False if the table must be rewritten first."""
        left = await run_in_own_thread(letters.read, self.dead_letters, places)
        left = await letters.with_exact_times(left, self.tracker.stream, self.scanner, self.sink)
        left, gone = await letters.with_withheld_parts(left, self.tracker.stream, self.scanner)
        if len(gone):
            self._outcomes.add(gone, dict.fromkeys(range(len(gone)), _NOT_IN_LOG), 0, 0)
        while len(left):
            # One block is of one definition of the schema.
            block = _block_of(left)
            ends = self.decoders.clip(block.start, block.end)
            limits = np.array([ends[p] for p in left["partition"].to_pylist()])
            chosen = np.flatnonzero(left["offset"].to_numpy() < limits)
            prepared = await self._prepare(_block_of(left.take(chosen)))
            if await self._date_schema(prepared):
                continue
            if prepared.retyping:
                await self.delivery.begin_rewrite(prepared.retyping)
                return False
            if prepared.truncate is None:
                chosen = chosen[: len(prepared.block)]
                await self._apply(prepared, left.take(chosen))
            else:
                chosen = chosen[[prepared.truncate]]
                self._outcomes.add(left.take(chosen), {0: Verdict.TRUNCATES.value}, 0, 0)
            left = left.take(np.setdiff1d(np.arange(len(left)), chosen))
        return True

    async def _date_schema(self, prepared: PreparedBlock) -> bool:
        """Before letters change the table's schema, notes that it held as late as the newest row.

        Otherwise a letter's schema would pass for the latest, and drop or retype the columns of
        later rows. Returns True if the letters must be prepared again.
        """
        table, claim = self.table, self.table.claim
        goes_by_time = (prepared.retyping or prepared).lineage.since_ms > 0
        if self._dated or not (claim and goes_by_time and (prepared.retyping or prepared.steps)):
            return False
        self._dated = True
        newest = await run_in_own_thread(table.loaded.newest, 1)
        micros = max(newest[TIMESTAMP].cast(pa.int64()).drop_null().to_pylist(), default=0)
        since_ms = min(micros // 1000, self.tracker.clock.now_ms())
        if since_ms <= claim.lineage.since_ms:
            return False
        await self.tracker.save()  # It checks the lease.
        lineage = structs.replace(claim.lineage, since_ms=since_ms)
        await run_in_own_thread(table.set_lineage, lineage)
        return True

    async def _prepare(self, block: Block, may_retype: bool = True) -> PreparedBlock:
        policy = self.policy if may_retype else replace(self.policy, rewrites=False)
        claim, known = self.table.claim, self.tracker.progress.record_keys
        # Every letter is older than the last event, and would pass for one that was sent again.
        source = structs.replace(known.source, last_event=None)
        return await prepare(
            block,
            await self.decoders.of(block.start, block.end),
            self.table.schema,
            claim.lineage if claim else Lineage(),
            policy,
            self.sink,
            may_cut=True,
            record_keys=RecordKeys(known.shared, selected=True, source=source),
        )

    async def _apply(self, prepared: PreparedBlock, tried: pa.Table) -> None:
        tracker, table, found = self.tracker, self.table, {}
        if reentry.may_be_in(prepared, self.policy):
            held = table.schema if table.claim else None, table.lookup, self.sink
            prepared = await run_in_own_thread(reentry.refused, prepared, *held)
        changes = len(prepared.writes.positions) or (table.claim and prepared.deletes)
        if changes and len(prepared.bad) < len(tried):
            table.check_columns(prepared.schema, self.policy.sort_key)
            await tracker.save()  # It checks the lease.
            shape = prepared.schema, prepared.steps, prepared.lineage, prepared.layout
            await run_in_own_thread(table.ensure_schema, *shape)
            found = await self._verdicts(prepared)
        if self.policy.keyed:
            position, ends = tracker.position, removal_ends(prepared)
            tracker.update(removals=tracker.progress.removals.after(position, position, ends))
        if applied := [p for p, verdict in found.items() if verdict is Verdict.APPLY]:
            await self._write_once(_only(prepared, np.array(applied)))
        reasons = prepared.bad | {p: verdict.value for p, verdict in found.items() if verdict.stays}
        leaving = np.setdiff1d(prepared.writes.positions, list(reasons))
        # One without a verdict changes nothing: it is from before a truncation, say.
        superseded = (
            len(tried) - len(reasons) - sum(verdict in _PASSED for verdict in found.values())
        )
        rescued = tally.values_in(among(prepared.rescued, leaving))
        self._outcomes.add(tried, reasons, superseded, rescued)

    async def _verdicts(self, prepared: PreparedBlock) -> dict[int, Verdict]:
        policy, stream = self.policy, self.tracker.stream
        if not policy.keyed:
            return await verdicts.of_appends(self.table, prepared)
        claims = [claim for claim in (self.table.claim, self.dead_letters.claim) if claim]
        history = History(
            self.tracker,
            self.scanner,
            self.decoders,
            self.dead_letters,
            partial(self._prepare, may_retype=False),
            self.sink,
            by_record_key=policy.debezium or prepared.key == (KEY,),
            mixed=any(claim.adopted or claim.stream_id != stream.id for claim in claims),
        )
        return await verdicts.KeyedVerdicts(self.table, prepared, history, policy.debezium).all()

    async def _write_once(self, prepared: PreparedBlock) -> None:
        """On a sink that is not atomic, an interrupted append may still land, whole or in part.

        So rows first go under its name, which the sink takes once: either that append brings a row,
        or it no longer can. What the table then still lacks goes under a new name.
        """
        tracker = self.tracker
        earlier = tracker.progress.redrive.unconfirmed
        for name in earlier:
            await self._write(prepared, name)
            found = await verdicts.of_appends(self.table, prepared)
            if not (lacking := [p for p, verdict in found.items() if verdict is Verdict.APPLY]):
                return
            prepared = _only(prepared, np.array(lacking))
        name = uuid.uuid4().hex
        if not (self.policy.atomic or self.policy.keyed):
            _update(tracker, unconfirmed=(*earlier, name)[-_MAX_UNCONFIRMED:])
        await self._write(prepared, name)
        _update(tracker, unconfirmed=earlier)

    async def _write(self, prepared: PreparedBlock, name: str) -> None:
        tracker, position = self.tracker, self.tracker.position
        version = max(tracker.progress.version + 1, tracker.clock.now_ms())
        await tracker.save_for_good(version=version)
        prepared = replace(prepared, block=Block(prepared.block.records, position, position))
        await run_in_own_thread(self.delivery.write, prepared, version, name)
        assert self.table.claim is not None
        tracker.update(
            offsets=dict(self.table.committed_offsets),
            generation=self.table.claim.generation,
            key=prepared.key,
            last_commit_ms=tracker.clock.now_ms(),
        )

    async def _settle(self) -> None:
        tracker, table, outcomes = self.tracker, self.dead_letters, self._outcomes
        if not outcomes.changed:
            return
        assert table.schema is not None and table.claim is not None
        counts, convert = outcomes.counts, letters.settling(pa.concat_tables(outcomes.parts))
        rewrite = Rewrite(uuid.uuid4().hex, table.schema, convert, table.claim.text())
        _update(tracker, closing=counts if counts.witness else None)
        await tracker.save_for_good()
        while not await run_in_own_thread(table.rewrite, rewrite, _ROUND_SECONDS):
            await tracker.save()
        _update(tracker, closing=None)
        self._count(counts)
        left = counts.passed + counts.superseded
        tracker.update(dead_letters=tracker.progress.dead_letters - left)

    def _count(self, counts: Round) -> None:
        tracker, status = self.tracker, self.tracker.progress.redrive.status
        passed, superseded = status.passed + counts.passed, status.superseded + counts.superseded
        _update_status(tracker, passed=passed, superseded=superseded)
        tracker.update(rescued=tracker.progress.rescued + counts.rescued)
        catalog = tracker.table.catalog.name
        metrics.RECORDS.labels(catalog, "redriven").inc(counts.passed + counts.superseded)
        metrics.RESCUED.labels(catalog).inc(counts.rescued)


def _begin(tracker: ProgressTracker) -> None:
    """A new request starts again from the first letter."""
    if tracker.progress.redrive.status.request != tracker.stream.redrives:
        _update(tracker, status=RedriveStatus(tracker.stream.redrives), cursor=b"")


def _update(tracker: ProgressTracker, **changes: Any) -> None:
    tracker.update(redrive=structs.replace(tracker.progress.redrive, **changes))


def _update_status(tracker: ProgressTracker, **changes: Any) -> None:
    _update(tracker, status=structs.replace(tracker.progress.redrive.status, **changes))


def _block_of(tried: pa.Table) -> Block:
    spans = (
        tried.group_by("partition").aggregate([("offset", "min"), ("offset", "max")]).to_pylist()
    )
    start = {span["partition"]: span["offset_min"] for span in spans}
    end = {span["partition"]: span["offset_max"] + 1 for span in spans}
    return Block(tried.drop_columns(["place", "reason"]), start, end)


def _only(prepared: PreparedBlock, positions: Positions) -> PreparedBlock:
    """The changes of these records, for a table that has its columns already.

    The two events of a change of key are applied each by itself, as each was judged.
    """
    writes, deletes, source = prepared.writes, prepared.deletes, prepared.source
    if source:
        source = replace(
            source,
            removals=source.removals.part(np.isin(source.removals.positions, positions)),
            updates=np.intersect1d(source.updates, positions),
            changes=KeyChanges(),
            awaiting=False,
        )
    return replace(
        prepared,
        steps=[],
        writes=writes.part(np.isin(writes.positions, positions)),
        deletes=deletes and deletes.part(np.isin(deletes.positions, positions)),
        source=source,
        befores=None,
    )
