"""Takes a table through a rewrite, a step at a time, and keeps its plan in the progress."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence

import numpy as np

from lakestream.tables.delivery import rewrite
from lakestream.tables.delivery.stream_tables import StreamTables
from lakestream.tables.sink import CommitConflict, TableUnusable
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.evolution import Retyping, evolve

logger = logging.getLogger(__name__)


class Rewriter:
    """One delivery attempt's part in the rewrites of a stream's table."""

    def __init__(self, tables: StreamTables, step_seconds: float) -> None:
        self._table, self._tracker, self._sink = tables.table, tables.tracker, tables.sink
        self._policy, self._step_seconds = tables.applied_policy, step_seconds
        self._plan: rewrite.Plan | None = None

    @property
    def is_busy(self) -> bool:
        return self._plan is not None

    @property
    def activity(self) -> str:
        """What the status says while the table takes no records."""
        names = ", ".join(repr(name[:80]) for name in self._plan.fields[:5]) if self._plan else ""
        return names and f"the table is being rewritten, to retype {names}"

    def resume(self) -> None:
        """Takes up the saved plan, if it still holds for the table as it was opened."""
        saved = self._tracker.progress.rewrite
        self._plan = rewrite.saved_plan(saved, self._table, self._policy())
        self._tracker.update(rewrite=saved if self._plan else "")

    async def follow_hints(self) -> None:
        """Begins the rewrite that new hints call for, which needs no record."""
        table, policy = self._table, self._policy()
        if table.claim and policy.with_hints(lineage := table.claim.lineage) != lineage:
            times = np.empty(0, np.int64)
            if wanted := evolve(table.schema, lineage, [], times, policy, self._sink).retyping:
                await self.begin(wanted)

    async def begin(self, wanted: Retyping) -> None:
        """Plans a retyping. One that changes no row is complete at once."""
        table, policy = self._table, self._policy()
        if wanted.renames:
            renaming = wanted.schema, wanted.renames, wanted.lineage, policy.layout
            await run_in_own_thread(table.ensure_schema, *renaming)
            return
        async with self._rescuing_if_refused(wanted.lineage, wanted.fields):
            self._plan = await run_in_own_thread(rewrite.plan, wanted, table, policy, self._sink)
        if self._plan:
            await self._tracker.save(rewrite=self._plan.text())
            logger.info("%s: %s", self._tracker.table.full_name, self.activity)
        else:
            await run_in_own_thread(table.set_lineage, wanted.lineage)

    async def advance(self) -> bool:
        """Takes one step. Returns whether the rewrite is complete."""
        plan = self._plan
        assert plan is not None
        arguments = plan, self._table, self._policy(), self._sink, self._step_seconds
        async with self._rescuing_if_refused(plan.lineage, plan.fields):
            done = await run_in_own_thread(rewrite.advance, *arguments)
        if done:
            self._plan = None
            await self._tracker.save(rewrite="")
        return done

    @contextlib.asynccontextmanager
    async def _rescuing_if_refused(
        self, lineage: Lineage, fields: Sequence[str]
    ) -> AsyncIterator[None]:
        """Lets the table keep its types if it refuses a rewrite that no hint has asked for."""
        claim, known = self._table.claim, self._tracker.progress.refused_retypes
        try:
            yield
        except TableUnusable as error:
            if claim is None or claim.lineage.hints != lineage.hints or known.keys() >= {*fields}:
                raise
            refused = known | dict.fromkeys(fields, str(error)[:300])
            await self._tracker.save(rewrite="", refused_retypes=refused)
            raise CommitConflict(f"{error}; values that do not fit are rescued") from None
