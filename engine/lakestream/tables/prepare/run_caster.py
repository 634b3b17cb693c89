"""Turns one run of decoded records into rows of a table, and says what is rescued or refused."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.decoded import DecodedRun
from lakestream.schemas.columns.hints import field_of
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.rescued import RECORD_TIMESTAMP, Cause, Rescued, among
from lakestream.schemas.columns.scalars import FIRST_MICROSECOND, LAST_MICROSECOND, UTC_TIMESTAMP
from lakestream.tables.prepare.write_modes import BlockRows
from lakestream.tables.sink import Sink
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.cast import Caster, clamped, rescued_where
from lakestream.tables.toolkit.columns import METADATA_NAMES, TIMESTAMP
from lakestream.tables.toolkit.evolution import Evolved
from lakestream.tables.toolkit.restore import Restorer
from lakestream.tables.toolkit.settings import EffectivePolicy

_EVERY_YEAR = FIRST_MICROSECOND, LAST_MICROSECOND


def timestamp_range(sink: Sink) -> tuple[int, int]:
    """Returns the first and the last millisecond that `__timestamp` can hold."""
    first, last = sink.stored_range(sink.stored_type(UTC_TIMESTAMP)) or _EVERY_YEAR
    return -(-first // 1000), last // 1000


def metadata_of(records: pa.Table, sink: Sink) -> dict[str, pa.ChunkedArray]:
    """Returns the columns that every table has beside its records' fields, such as `__offset`.

    A timestamp beyond the years that the table holds becomes the nearest one within them.
    """
    millis = clamped(records["timestamp"], *timestamp_range(sink))
    times = pc.multiply(millis, 1000).cast(UTC_TIMESTAMP)
    given = (records["partition"], records["offset"], times, records["key"], records["headers"])
    return dict(zip(columns.METADATA.names, given, strict=True))


class RunCaster:
    """Casts the runs of one block, to the table's rows or to the keys of its deletions."""

    def __init__(
        self, records: pa.Table, evolved: Evolved, policy: EffectivePolicy, sink: Sink
    ) -> None:
        self._records = records.drop_columns("value")
        self._evolved, self._policy, self._sink = evolved, policy, sink
        self.hints = policy.hints(evolved.lineage)

    def cast(
        self, run: DecodedRun, schema: pa.Schema
    ) -> tuple[BlockRows, list[Rescued], list[Rescued]]:
        """Returns the rows, the values that they rescue, and those that make a record bad."""
        policy, records = self._policy, self._records_at(run)
        given = {n: c for n, c in metadata_of(records, self._sink).items() if n in schema.names}
        given |= dict(zip(run.rows.column_names, run.rows.columns, strict=True))
        is_row = len(schema) == len(self._evolved.schema)
        keys = list(policy.layout.key) if is_row else schema.names
        discard = "dropColumn" in policy.switches and self._evolved.order.is_dropped(run)
        hints = {n: h.with_json_as_text() for n, h in self.hints.items()}
        # The row of plain JSON says what kind each value was. A key need not.
        faithful, units = is_row and not run.declared, self._evolved.lineage.units
        caster = Caster(self._sink, self._evolved.refused, discard, hints, faithful, units)
        restorer = Restorer(caster, () if faithful else list(hints))
        # A sink may report a key column as nullable; a row still needs its key.
        fields = [f.with_nullable(f.nullable and f.name not in policy.layout.key) for f in schema]
        decoded = [
            replace(each, rows=np.searchsorted(run.positions, each.rows))
            for each in among(run.rescued, run.positions)
        ]
        if discard:
            known = {field_name(name) for name in schema.names}
            decoded = [each for each in decoded if not each.field or each.field[0] in known]
        arrays, staying, found = restorer.columns(given, fields, len(run.positions), decoded)

        lacking = [each for each in found if each.cause is Cause.MISSING]
        rescued = [*staying, *(each for each in found if each.cause is not Cause.MISSING)]
        # The copy of a key member is made before a hint brings back its exact value.
        copies = [name for name in keys if name in policy.key_members]
        refused = [*self._of_keys(rescued, keys), *self._of_keys(decoded, copies), *lacking]
        if is_row:
            rescued += _odd_timestamps(records["timestamp"], given[TIMESTAMP])
        if is_row and not policy.rescue:
            refused, rescued = [*(r for r in rescued if r.cause is not Cause.EMPTY), *lacking], []
        rows = BlockRows(pa.Table.from_arrays(arrays, schema=schema), run.positions)
        return rows, [r.at(run.positions) for r in rescued], [r.at(run.positions) for r in refused]

    def _records_at(self, run: DecodedRun) -> pa.Table:
        first, last = int(run.positions.min()), int(run.positions.max())
        records = self._records.slice(first, last + 1 - first)
        if np.array_equal(run.positions, np.arange(first, last + 1)):
            return records
        if 2 * len(run.positions) > len(records) and (np.diff(run.positions) > 0).all():
            chosen = np.zeros(len(records), bool)
            chosen[run.positions - first] = True
            return records.filter(chosen)  # It copies whole stretches, which `take` does not.
        return records.take(run.positions - first)

    def _of_keys(self, rescued: Iterable[Rescued], keys: Iterable[str]) -> list[Rescued]:
        """A key is never approximated."""
        members = self._policy.key_members
        names = {field_name(name) for name in keys if name not in METADATA_NAMES}
        names |= {field_of(members[name]) for name in keys if name in members}
        return [each for each in rescued if ".".join(each.field) in names]


def _odd_timestamps(millis: pa.ChunkedArray, stored: pa.ChunkedArray) -> list[Rescued]:
    moved = pc.not_equal(pc.divide(stored.cast(pa.int64()), 1000), millis)
    problem = "the record's timestamp is outside the years that the table can hold"
    found = rescued_where(moved, millis, Cause.RANGE, problem)
    return [replace(each, field=(TIMESTAMP,), paths=RECORD_TIMESTAMP) for each in found]
