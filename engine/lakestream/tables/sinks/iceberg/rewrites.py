"""Maintenance of data files: compacts small ones, drops deleted and expired rows, repairs metrics.

Each job writes its new files and returns the changes to commit, or None if nothing is due.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DATA_FILE_TYPE, DataFile
from pyiceberg.table.snapshots import Operation
from pyiceberg.types import BooleanType

from lakestream.api.units import MIB
from lakestream.tables.sink import TableUnusable
from lakestream.tables.sinks.iceberg import layout
from lakestream.tables.sinks.iceberg.reader import PIECE_BYTES, SnapshotReader
from lakestream.tables.sinks.iceberg.schema import find_column, floating_ids
from lakestream.tables.sinks.iceberg.snapshots import FileChanges
from lakestream.tables.sinks.iceberg.state import TableState
from lakestream.tables.sinks.iceberg.writer import DATA_SUFFIX, Writer
from lakestream.tables.toolkit.maintenance import FAN_IN, file_tier, row_cutoffs
from lakestream.tables.toolkit.ordering import merge_sorted, sort_rows

_MAX_INPUTS = 64
_IDLE_AFTER = 100  # Small files are merged, however few, once the newest is this many commits old.
_DELETED_SHARE = 0.3  # A file with more of its rows deleted is rewritten.
_MAX_BYTES_PER_RUN = 512 * MIB  # Bounds what a job reads, so that commits do not wait long.
_MAX_METRICS_UPDATES = 256
_NAN_COUNTS = [field.name for field in DATA_FILE_TYPE[2].fields].index("nan_value_counts")


def merge_files(state: TableState, reader: SnapshotReader) -> FileChanges | None:
    """Compact small files, and rewrite those with many deleted rows."""
    changes, spent = FileChanges(Operation.REPLACE), 0
    for group in _file_groups(state, reader):
        _rewrite(state, reader, group, changes)
        spent += sum(file.file_size_in_bytes for file in group)
        if spent >= _MAX_BYTES_PER_RUN:
            break
    return changes if changes.removed else None


def _file_groups(state: TableState, reader: SnapshotReader) -> Iterator[list[DataFile]]:
    metadata = state.metadata
    target = layout.number(metadata.properties, layout.FILE_SIZE)
    small: dict[object, list[DataFile]] = defaultdict(list)
    newest: dict[object, int] = defaultdict(int)
    booleans = {f.field_id for f in reader.schema.fields if f.field_type == BooleanType()}
    for entry in reader.entries:
        file = entry.data_file
        deleted = sum(deletes.record_count for deletes in reader.delete_files(file))
        # Spark cannot read a boolean column as release 0.1.0 wrote it.
        outdated = _from_first_release(state, file) and booleans & set(file.column_sizes or ())
        if outdated or deleted > _DELETED_SHARE * file.record_count:
            yield [file]
        elif 2 * file.file_size_in_bytes < target and file.spec_id == metadata.default_spec_id:
            group = (file.partition, file.sort_order_id == metadata.default_sort_order_id)
            small[group].append(file)
            newest[group] = max(newest[group], entry.sequence_number or 0)
    for key, files in small.items():
        if metadata.next_sequence_number() - newest[key] > _IDLE_AFTER:
            yield from _bin_pack(files, target)
            continue
        tiers = defaultdict(list)
        for file in files:
            tiers[file_tier(file.file_size_in_bytes)].append(file)
        for peers in tiers.values():
            if len(peers) >= FAN_IN or sum(f.file_size_in_bytes for f in peers) >= target:
                yield from _bin_pack(peers, target)


def _from_first_release(state: TableState, file: DataFile) -> bool:
    path = file.file_path
    return not path.endswith(DATA_SUFFIX) and state.written_for(path) is not None


def _bin_pack(files: Sequence[DataFile], target: int) -> Iterator[list[DataFile]]:
    """Group the files, oldest first, so that each group fills at most one new file."""
    bins: list[list[DataFile]] = [[]]
    for file in reversed(files):
        size = sum(held.file_size_in_bytes for held in bins[-1]) + file.file_size_in_bytes
        if size > target or len(bins[-1]) == _MAX_INPUTS:
            bins.append([])
        bins[-1].append(file)
    return (group for group in bins if len(group) > 1)


def expire_rows(state: TableState, reader: SnapshotReader, retention_ms: int) -> FileChanges | None:
    """Drop the files whose rows have all expired, and rewrite those with overdue rows."""
    column = find_column(reader.schema, "__timestamp")
    if column is None:
        raise TableUnusable("table.retention.rowRetentionMs needs the column __timestamp")
    cutoff, overdue = row_cutoffs(retention_ms)
    changes, spent = FileChanges(Operation.DELETE), 0
    for file in reader.files:
        oldest, newest = reader.bounds(file, column.field_id)
        nulls = (file.null_value_counts or {}).get(column.field_id)
        if newest is not None and newest < cutoff and nulls == 0:
            changes.removed.update([file, *reader.delete_files(file)])
            continue
        if oldest is None and nulls != file.record_count:
            oldest = reader.min_value(file, column)
        if oldest is not None and oldest < overdue and spent < _MAX_BYTES_PER_RUN:
            _rewrite(state, reader, [file], changes, cutoff)
            spent += file.file_size_in_bytes
    if changes.added:
        changes.operation = Operation.OVERWRITE
    return changes if changes.removed else None


def add_nan_counts(state: TableState, reader: SnapshotReader) -> FileChanges | None:
    """Add NaN counts to the entries of files that release 0.1.0 described only by bounds."""
    floating = set(floating_ids(reader.schema.fields))
    changes, spent = FileChanges(Operation.REPLACE), 0
    for file in reader.files if floating else ():
        if file.nan_value_counts or not _from_first_release(state, file):
            continue
        if bounded := floating.intersection(file.lower_bounds or ()):
            described = DataFile(*(file[n] for n in range(len(file))))
            described[_NAN_COUNTS] = reader.nan_counts(file, bounded)
            changes.new_metrics[file] = described
            spent += file.file_size_in_bytes
            if spent >= _MAX_BYTES_PER_RUN or len(changes.new_metrics) == _MAX_METRICS_UPDATES:
                break
    return changes if changes.new_metrics else None


def _rewrite(
    state: TableState,
    reader: SnapshotReader,
    files: Sequence[DataFile],
    changes: FileChanges,
    since: int | None = None,
) -> None:
    """Replace `files`, all of one partition, keeping their live rows from the time `since` on."""
    writer = Writer(state)
    ordered = writer.order_id is not None and all(f.sort_order_id == writer.order_id for f in files)
    pieces: Iterable[pa.Table]
    if ordered and len(files) > 1:
        runs = [reader.rows(file, 2 * PIECE_BYTES // len(files)) for file in files]
        pieces = merge_sorted(runs, writer.sort_keys)
    else:
        pieces = itertools.chain.from_iterable(reader.rows(file) for file in files)
    if since is not None:
        pieces = (_since(piece, since) for piece in pieces)
    if files[0].spec_id == state.metadata.default_spec_id:
        if not ordered:
            pieces = (sort_rows(piece, writer.sort_keys) for piece in pieces)
        changes.added += writer.partition(files[0].partition, pieces, in_order=ordered)
    else:
        changes.added += (file for piece in pieces for file in writer.rows(piece))
    for file in files:
        changes.removed.update([file, *reader.delete_files(file)])


def _since(rows: pa.Table, microseconds: int) -> pa.Table:
    recent = pc.greater_equal(rows["__timestamp"].cast(pa.int64()), microseconds)
    return rows.filter(recent.fill_null(True))
