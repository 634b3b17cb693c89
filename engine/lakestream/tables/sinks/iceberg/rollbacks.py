"""Tells whether a table still descends from the last commit that moved its offsets.

The line of snapshots says so for as long as it reaches that commit. Once another engine has
compacted the table and expired that line, a rollback shows only in the rows. So each commit names a
few of them as witnesses, by partition, offset and time: rows that it added, or else rows that it
deleted.
"""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.table.snapshots import Operation, Snapshot

from lakestream.tables.sinks.iceberg.contents import Contents
from lakestream.tables.sinks.iceberg.history import ancestors, sequence_of, summary_of
from lakestream.tables.sinks.iceberg.schema import find_column, to_arrow
from lakestream.tables.sinks.iceberg.state import State
from lakestream.tables.toolkit.ordering import newest_rows

ADVANCE = "lakestream.sequence-number"  # of the last snapshot that moved an offset
WITNESSES = "lakestream.witnesses"
NOTICED = "lakestream.rolled-back"  # the ADVANCE that the table was found not to descend from
PROPERTIES = (ADVANCE, WITNESSES, NOTICED)

_COLUMNS = ("__partition", "__offset", "__timestamp")
_SAMPLE = 16

Row = tuple[int, int, int]


class Witnesses(msgspec.Struct, frozen=True, omit_defaults=True):
    sequence: int  # the ADVANCE that they speak for: an older release moves that one alone
    snapshot: int | None = None
    present: list[Row] = []  # The table holds at least one of these,
    absent: list[Row] = []  # and none of these.

    def properties(self) -> dict[str, str]:
        return {ADVANCE: str(self.sequence), WITNESSES: msgspec.json.encode(self).decode()}


def rolled_back(state: State) -> bool:
    metadata = state.metadata
    if ADVANCE not in metadata.properties:
        return False
    advance, witnesses = int(metadata.properties[ADVANCE]), _witnesses(state)
    line = ancestors(metadata, metadata.current_snapshot_id)
    for snapshot in line:
        if sequence_of(snapshot) <= advance:
            return snapshot.sequence_number != advance
        if summary_of(snapshot).get(ADVANCE) == str(advance):
            return False
    # The line ends early. Either that snapshot has expired, or it is no ancestor.
    if not line:
        return True
    if witnesses and witnesses.snapshot and line[-1].parent_snapshot_id == witnesses.snapshot:
        return False
    if metadata.properties.get(NOTICED) == str(advance):
        return True
    if witnesses and (witnesses.present or witnesses.absent):
        contents = Contents(state)
        if not contents.unreadable:
            lost = bool(witnesses.present) and not _holds_any(contents, witnesses.present)
            return lost or _holds_any(contents, witnesses.absent)
    tagged = {ref.snapshot_id for ref in metadata.refs.values()}
    return any(
        s.sequence_number == advance and s.snapshot_id not in tagged for s in metadata.snapshots
    )


def after_commit(
    state: State, snapshot: Snapshot, added: pa.Table, deleted: list[Row]
) -> Witnesses:
    """`deleted` is needed only if no rows were added."""
    sequence = sequence_of(snapshot)
    if added.num_rows:
        return Witnesses(sequence, snapshot.snapshot_id, sample(added))
    old = _witnesses(state) or Witnesses(sequence)
    present = [row for row in old.present if row not in deleted]
    return Witnesses(sequence, snapshot.snapshot_id, present, deleted or old.absent)


def renewed(state: State, contents: Contents) -> Witnesses | None:
    """New witnesses for a table that is not rolled back, if all of its own have been deleted."""
    metadata = state.metadata
    if ADVANCE not in metadata.properties or contents.unreadable:
        return None
    known = _witnesses(state)
    old = known or Witnesses(int(metadata.properties[ADVANCE]))
    if old.present and (
        _nothing_deleted_since(state, old.sequence) or _holds_any(contents, old.present)
    ):
        return None
    new = msgspec.structs.replace(old, present=_newest(contents))
    return None if new == known else new


def sample(rows: pa.Table) -> list[Row]:
    """A few rows, spread evenly from the first to the last."""
    if not rows.num_rows or not set(_COLUMNS) <= set(rows.column_names):
        return []
    picks = np.unique(np.linspace(0, rows.num_rows - 1, _SAMPLE, dtype=np.int64))
    picked = rows.select(_COLUMNS).take(picks).drop_null()
    return list(zip(*(c.cast(pa.int64()).to_pylist() for c in picked.columns), strict=True))


def sample_at(contents: Contents, file: DataFile, positions: np.ndarray) -> list[Row]:
    return sample(contents.take(file, _COLUMNS, positions[:_SAMPLE]))


def _newest(contents: Contents) -> list[Row]:
    """The likeliest row to be from the last commit. At most one file is read for it."""
    fields = [field for field in contents.schema.fields if field.name in _COLUMNS]
    column = find_column(contents.schema, "__timestamp")
    ends = {f: contents.bounds(f, column.field_id)[1] for f in contents.files} if column else {}
    file = max((f for f in ends if ends[f] is not None), key=ends.__getitem__, default=None)
    if file is None:
        return []
    none = to_arrow(contents.schema).empty_table().select([field.name for field in fields])
    return sample(newest_rows(none, contents.rows(file, fields=fields), 1))


def _witnesses(state: State) -> Witnesses | None:
    properties = state.metadata.properties
    try:
        found = msgspec.json.decode(properties.get(WITNESSES, ""), type=Witnesses)
    except msgspec.DecodeError:
        return None
    return found if str(found.sequence) == properties.get(ADVANCE) else None


def _nothing_deleted_since(state: State, sequence: int) -> bool:
    """Whether the line shows that the commit added rows, and that they are all still there."""
    for snapshot in ancestors(state.metadata, state.metadata.current_snapshot_id):
        if snapshot.sequence_number == sequence:
            return "added-records" in summary_of(snapshot)
        if not snapshot.summary or snapshot.summary.operation not in (
            Operation.APPEND,
            Operation.REPLACE,
        ):
            break
    return False


def _holds_any(contents: Contents, rows: Sequence[Row]) -> bool:
    schema = to_arrow(contents.schema)
    if not rows or not set(_COLUMNS) <= set(schema.names):
        return False
    columns = zip(_COLUMNS, zip(*rows, strict=True), strict=True)
    keys = pa.table({name: pa.array(values, schema.field(name).type) for name, values in columns})
    return any(
        np.setdiff1d(positions, contents.deleted(file)).size
        for file, positions in contents.find(keys)
    )
