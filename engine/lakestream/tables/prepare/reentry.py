"""Finds the change events whose unchanged values a transform has kept from the table.

A row that comes back into the filter has no previous version there. Nor has one whose masked key
changed, if the delete came a commit before the insert. Such an event is a bad record.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from lakestream.api.transforms import Action
from lakestream.schemas.columns.rescued import among
from lakestream.schemas.errors import shorten
from lakestream.tables.prepare import row_moves
from lakestream.tables.prepare.block_builder import PreparedBlock
from lakestream.tables.prepare.last_per_key import groups_of
from lakestream.tables.sink import RenameColumn, Sink
from lakestream.tables.toolkit.cast import Caster
from lakestream.tables.toolkit.settings import EffectivePolicy

Lookup = Callable[[pa.Table, pa.Schema], pa.Table]  # Gives the rows of some keys, in a schema.


def may_be_in(prepared: PreparedBlock, policy: EffectivePolicy) -> bool:
    if not (prepared.key and prepared.writes.unchanged) or prepared.befores or prepared.retyping:
        return False
    filters = any(step.action is Action.FILTER for step in policy.transform.steps)
    return filters or policy.with_key(prepared.key).computes_key


def refused(
    prepared: PreparedBlock, table: pa.Schema | None, lookup: Lookup, sink: Sink
) -> PreparedBlock:
    """Returns the block with those events as bad records. The table need not be evolved yet."""
    stored = partial(_stored, prepared, None if prepared.truncation else table, lookup, sink)
    lacking = _lasting(prepared, row_moves.without_origin(prepared, stored))
    if not lacking:
        return prepared
    reasons = {
        position: (
            f"transform: the change event leaves out {shorten(name)} as unchanged, and the table "
            "has no earlier version of its row, as when a row comes back into the filter; have "
            "the source log whole rows (REPLICA IDENTITY FULL), or drop that column"
        )
        for position, name in lacking.items()
    }
    writes, deletes = (
        part and part.part(~np.isin(part.positions, list(lacking)))
        for part in (prepared.writes, prepared.deletes)
    )
    assert writes is not None
    rescued = among(prepared.rescued, writes.positions)
    bad = prepared.bad | reasons
    return replace(prepared, writes=writes, deletes=deletes, rescued=rescued, bad=bad)


def _lasting(prepared: PreparedBlock, lacking: Mapping[int, str]) -> dict[int, str]:
    """Leaves out the events whose rows a later one of the block deletes or writes whole."""
    parts = [part for part in (prepared.deletes, prepared.writes) if part]
    groups = groups_of([part.rows for part in parts], prepared.key).tolist() if lacking else []
    positions = np.concatenate([part.positions for part in parts]).tolist()
    events = sorted(zip(positions, groups, strict=False))
    settled = {group: position for position, group in events if position not in lacking}
    return {p: lacking[p] for p, group in events if p in lacking and p > settled.get(group, -1)}


def _stored(
    prepared: PreparedBlock, table: pa.Schema | None, lookup: Lookup, sink: Sink, keys: pa.Table
) -> pa.Table:
    """Looks keys up in the names and types that the table has before the block."""
    former = {s.name: s.path[0] for s in prepared.steps if isinstance(s, RenameColumn)}
    names = [former.get(name, name) for name in keys.column_names]
    if table is None or not set(names) <= set(table.names):
        return prepared.schema.empty_table()
    held = pa.schema(table.field(name).with_nullable(True) for name in names)
    asked, _ = Caster(sink, discard=True).table(keys.rename_columns(names), held)
    schema = prepared.schema
    before = pa.schema(f.with_name(former.get(f.name, f.name)) for f in schema)
    if not len(asked := asked.drop_null()):
        return schema.empty_table()
    return lookup(asked, before).rename_columns(schema.names)
