"""Says which of a block's declared schemas are newer than those that its table has seen.

A subject's versions give the order. Kafka Connect's JSON has none, and a source table that is
altered back gets a former version again, so there the records' timestamps give it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from lakestream.schemas.columns.decoded import DecodedRun, Positions
from lakestream.tables.toolkit.claim import Lineage


@dataclass(frozen=True)
class SchemaOrder:
    """The order of the schemas in one block."""

    before: Lineage
    after: Lineage  # With the block's versions.
    timestamps: Positions  # By position.
    change_events: bool

    def is_outdated(self, run: DecodedRun) -> bool:
        """Whether the table has seen a newer schema than the run's."""
        if self._goes_by_time(run):
            return self._time(run, -1) < self.before.since_ms
        # Versions start again when a subject is deleted for good; ids do not.
        older = run.version is not None and run.version < self.after.version
        return older and (run.schema_id or 0) <= self.after.schema_id

    def is_dropped(self, run: DecodedRun) -> bool:
        """Whether, under `dropColumn`, the fields that only this run has were dropped since."""
        return (self.change_events or run.version is not None) and self.is_outdated(run)

    def is_new(self, run: DecodedRun) -> bool:
        """Whether the run's schema replaces the table's, and does not just stand beside it."""
        if self._goes_by_time(run):
            return not self.is_outdated(run)
        return (run.version or 0) > self.before.version

    def newest(self, runs: Sequence[DecodedRun]) -> DecodedRun | None:
        """The run with the latest schema, unless that is outdated too."""
        timed = [run for run in runs if self._goes_by_time(run) and not self.is_outdated(run)]
        if timed:
            return max(timed, key=lambda run: (self._time(run, -1), run.positions[-1]))
        current = (run for run in runs if run.version == self.after.version)
        return next((run for run in current if not self._goes_by_time(run)), None)

    def may_drop(self, newest: DecodedRun) -> bool:
        """Whether columns that the newest run lacks are gone from the source."""
        if not self._goes_by_time(newest):
            return True
        # Within one millisecond, a record of another partition may be the older one.
        return self.change_events and self._time(newest, -1) > self.before.since_ms

    def since_ms(self, newest: DecodedRun | None) -> int:
        """The table's `Lineage.since_ms` once it has taken on the newest run's schema."""
        timed = newest is not None and self._goes_by_time(newest)
        return max(self.before.since_ms, self._time(newest, 0) if newest and timed else 0)

    def _goes_by_time(self, run: DecodedRun) -> bool:
        by_time = self.change_events or run.schema_id is None
        return run.declared and len(run.positions) > 0 and by_time

    def _time(self, run: DecodedRun, index: int) -> int:
        # One timestamp far in the future must not make every later record look outdated.
        return max(1, min(int(self.timestamps[run.positions[index]]), int(time.time() * 1000)))
