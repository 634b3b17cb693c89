"""Detects that a table was rolled back to before the last commit that moved its offsets.

Snapshot ancestry shows this as long as it reaches that commit. Once another engine has compacted
the table and expired those snapshots, a rollback shows only in the rows. So each commit records a
few witnesses, by partition, offset and time: rows that it added, or else rows that it deleted.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.table.snapshots import Operation, Snapshot

from lakestream.tables.sinks.iceberg.history import ancestors, sequence_of, summary_of
from lakestream.tables.sinks.iceberg.reader import SnapshotReader
from lakestream.tables.sinks.iceberg.schema import find_column, to_arrow
from lakestream.tables.sinks.iceberg.state import TableState
from lakestream.tables.toolkit.columns import POSITION
from lakestream.tables.toolkit.ordering import newest_rows

LAST_COMMIT = "lakestream.sequence-number"  # of the last snapshot that moved an offset
WITNESSES = "lakestream.witnesses"
ROLLED_BACK = "lakestream.rolled-back"  # the LAST_COMMIT that a detected rollback undid
PROPERTIES = (LAST_COMMIT, WITNESSES, ROLLED_BACK)

_SAMPLE = 16

Row = tuple[int, int, int]


class Witnesses(msgspec.Struct, frozen=True, omit_defaults=True):
    """Sample rows that show whether the table still reflects the last commit."""

    sequence: int  # Their LAST_COMMIT. An older release moves that without updating them.
    snapshot: int | None = None
    present: list[Row] = []  # The table holds at least one of these,
    absent: list[Row] = []  # and none of these.

    def properties(self) -> dict[str, str]:
        return {LAST_COMMIT: str(self.sequence), WITNESSES: msgspec.json.encode(self).decode()}


def rolled_back(state: TableState) -> bool:
    """Return whether the table has lost the last commit that moved its offsets."""
    metadata = state.metadata
    if LAST_COMMIT not in metadata.properties:
        return False
    last_commit, witnesses = int(metadata.properties[LAST_COMMIT]), _witnesses(state)
    line = ancestors(metadata, metadata.current_snapshot_id)
    for snapshot in line:
        if sequence_of(snapshot) <= last_commit:
            return snapshot.sequence_number != last_commit
        if summary_of(snapshot).get(LAST_COMMIT) == str(last_commit):
            return False
    # The ancestry ends before that commit: its snapshot has expired, or is not an ancestor.
    if not line:
        return True
    if witnesses and witnesses.snapshot and line[-1].parent_snapshot_id == witnesses.snapshot:
        return False
    if metadata.properties.get(ROLLED_BACK) == str(last_commit):
        return True
    if witnesses and (witnesses.present or witnesses.absent):
        reader = SnapshotReader(state)
        if not reader.unreadable:
            lost = bool(witnesses.present) and not _holds_any(reader, witnesses.present)
            return lost or _holds_any(reader, witnesses.absent)
    tagged = {ref.snapshot_id for ref in metadata.refs.values()}
    return any(
        s.sequence_number == last_commit and s.snapshot_id not in tagged for s in metadata.snapshots
    )


def after_commit(
    state: TableState, snapshot: Snapshot, added: pa.Table, deleted: list[Row]
) -> Witnesses:
    """Return the witnesses of a new commit. `deleted` is needed only if no rows were added."""
    sequence = sequence_of(snapshot)
    if added.num_rows:
        return Witnesses(sequence, snapshot.snapshot_id, sample(added))
    old = _witnesses(state) or Witnesses(sequence)
    present = [row for row in old.present if row not in deleted]
    return Witnesses(sequence, snapshot.snapshot_id, present, deleted or old.absent)


def after_truncate(state: TableState, snapshot: Snapshot, added: pa.Table) -> Witnesses:
    """Return the witnesses of a commit that kept none of the table's rows."""
    old = _witnesses(state) or Witnesses(0)
    gone = [] if added.num_rows else old.present or old.absent
    return Witnesses(sequence_of(snapshot), snapshot.snapshot_id, sample(added), gone)


def after_rewrite(state: TableState, snapshot: Snapshot, reader: SnapshotReader) -> Witnesses:
    """Return the witnesses of a rewrite, whose rows `reader` reads.

    A rewrite counts as a commit: a rollback past it would leave the retyped columns empty.
    """
    old = _witnesses(state) or Witnesses(0)
    sequence, snapshot_id = sequence_of(snapshot), snapshot.snapshot_id
    if _holds_any(reader, old.present):
        return Witnesses(sequence, snapshot_id, old.present, old.absent)
    return Witnesses(sequence, snapshot_id, _newest(reader), old.present or old.absent)


def renewed(state: TableState, reader: SnapshotReader) -> Witnesses | None:
    """Return new witnesses for a table that is not rolled back, if the old were all deleted."""
    metadata = state.metadata
    if LAST_COMMIT not in metadata.properties or reader.unreadable:
        return None
    known = _witnesses(state)
    old = known or Witnesses(int(metadata.properties[LAST_COMMIT]))
    if old.present and (
        _nothing_deleted_since(state, old.sequence) or _holds_any(reader, old.present)
    ):
        return None
    new = msgspec.structs.replace(old, present=_newest(reader))
    return None if new == known else new


def sample(rows: pa.Table) -> list[Row]:
    """Pick a few rows, spread evenly from the first to the last."""
    if not rows.num_rows or not set(POSITION) <= set(rows.column_names):
        return []
    picks = np.unique(np.linspace(0, rows.num_rows - 1, _SAMPLE, dtype=np.int64))
    picked = rows.select(POSITION).take(picks).drop_null()
    return list(zip(*(c.cast(pa.int64()).to_pylist() for c in picked.columns), strict=True))


def sample_at(reader: SnapshotReader, file: DataFile, positions: np.ndarray) -> list[Row]:
    return sample(reader.take(file, POSITION, positions[:_SAMPLE]))


def _newest(reader: SnapshotReader) -> list[Row]:
    """Pick the row likeliest to be from the last commit, reading at most one file."""
    fields = [field for field in reader.schema.fields if field.name in POSITION]
    column = find_column(reader.schema, "__timestamp")
    ends = {f: reader.bounds(f, column.field_id)[1] for f in reader.files} if column else {}
    file = max((f for f in ends if ends[f] is not None), key=ends.__getitem__, default=None)
    if file is None:
        return []
    none = to_arrow(reader.schema).empty_table().select([field.name for field in fields])
    return sample(newest_rows(none, reader.rows(file, fields=fields), 1))


def _witnesses(state: TableState) -> Witnesses | None:
    properties = state.metadata.properties
    try:
        found = msgspec.json.decode(properties.get(WITNESSES, ""), type=Witnesses)
    except msgspec.DecodeError:
        return None
    return found if str(found.sequence) == properties.get(LAST_COMMIT) else None


def _nothing_deleted_since(state: TableState, sequence: int) -> bool:
    """Whether the ancestry shows that the commit added rows, and that they are all still there."""
    for snapshot in ancestors(state.metadata, state.metadata.current_snapshot_id):
        if snapshot.sequence_number == sequence:
            return "added-records" in summary_of(snapshot)
        operation = snapshot.summary.operation if snapshot.summary else None
        if operation not in (Operation.APPEND, Operation.REPLACE):
            break
    return False


def _holds_any(reader: SnapshotReader, rows: Sequence[Row]) -> bool:
    schema = to_arrow(reader.schema)
    if not rows or not set(POSITION) <= set(schema.names):
        return False
    columns = zip(POSITION, zip(*rows, strict=True), strict=True)
    keys = pa.table({name: pa.array(values, schema.field(name).type) for name, values in columns})
    return any(
        np.setdiff1d(positions, reader.deleted(file)).size for file, positions in reader.find(keys)
    )
