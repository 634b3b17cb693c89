"""Maintains a Delta table, deciding what is due from the sizes and statistics of its files.

Checkpoints are written by delta-rs after every tenth commit.
"""

import re
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import deltalake
import pyarrow as pa

from lakestream.tables.sink import CommitConflict, Layout
from lakestream.tables.sinks.delta import layout as layouts
from lakestream.tables.sinks.delta import retention
from lakestream.tables.sinks.delta.history import CommitChain, commit_options
from lakestream.tables.sinks.delta.staging import FOLDER_PREFIX
from lakestream.tables.sinks.delta.storage import TableStorage
from lakestream.tables.toolkit import maintenance
from lakestream.tables.toolkit.files import HOUR_MS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Where Delta's writers put files: in partition folders, under a random prefix of two characters, or
# with the change feed. Trino gives its data files no extension. A rewrite has a folder of its own.
_TABLE_FILE = re.compile(
    rf"{FOLDER_PREFIX}[0-9a-f]{{16}}/.+|"
    r"(_change_data/)?([A-Za-z0-9]{2}/|([^/]+=[^/]*/)*)"
    r"([^/]+\.parquet|deletion_vector_[^/]+\.bin|[0-9]{8}_[^/.]+)"
)


class _File(NamedTuple):
    partition: str
    size: int
    rows: int | None
    oldest: int | None  # __timestamp, in microseconds


def _files(handle: deltalake.DeltaTable) -> list[_File]:
    adds = pa.table(handle.get_add_actions(flatten=True))
    names = [name for name in adds.column_names if name.startswith("partition.")]
    partitions = [str(row) for row in adds.select(names).to_pylist()] if names else [""] * len(adds)
    oldest = [None] * len(adds)
    for name in {"min.__timestamp", "partition.__timestamp"} & set(adds.column_names):
        oldest = adds[name].cast(pa.int64()).to_pylist()
    sizes, rows = adds["size_bytes"].to_pylist(), adds["num_records"].to_pylist()
    return list(map(_File, partitions, sizes, rows, oldest))


def _timestamp(microseconds: int) -> str:
    return f"'{(_EPOCH + timedelta(microseconds=microseconds)).isoformat()}'"


def newest_predicate(handle: deltalake.DeltaTable, limit: int) -> str | None:
    """Return a predicate that the `limit` newest rows satisfy, and that skips most files."""
    if handle.protocol().min_reader_version > 2 and "deletionVectors" in str(handle.protocol()):
        return None  # Row counts would include deleted rows.
    dated = [(file.oldest, file.rows or 0) for file in _files(handle) if file.oldest is not None]
    for oldest, rows in sorted(dated, reverse=True):
        limit -= rows
        if limit <= 0:
            return f"__timestamp >= {_timestamp(oldest)}"
    return None


def count_before(handle: deltalake.DeltaTable, microseconds: int) -> int:
    predicate = f"__timestamp < {_timestamp(max(0, microseconds))}"
    return sum(batch.num_rows for batch in handle.scan(["__timestamp"], predicate))


def maintain(
    handle: deltalake.DeltaTable,
    storage: TableStorage,
    layout: Layout,
    schedule: maintenance.MaintenanceSchedule,
    chain: CommitChain,
) -> None:
    """Run what is due: row expiry, OPTIMIZE, VACUUM and log cleanup."""
    metadata, files = handle.metadata(), _files(handle)
    writing = layouts.writer_properties(layout)
    hourly = schedule.is_due((metadata.id, "hourly"), HOUR_MS / 1000)

    if layout.row_retention_ms is not None:
        cutoff, overdue = maintenance.row_cutoffs(layout.row_retention_ms)
        if any(hourly if file.oldest is None else file.oldest < overdue for file in files):
            with chain.commit(handle) as options:
                handle.delete(f"__timestamp < {_timestamp(cutoff)}", writing, **options)
            files = _files(handle)

    if size := _merge_size(files, layouts.file_size(metadata.configuration)):
        last = chain.last
        with chain.commit(handle) as options:
            merged = handle.optimize.compact(
                target_size=size, max_concurrent_tasks=1, writer_properties=writing, **options
            )
        if not merged["numFilesRemoved"]:
            chain.last = last  # It made no commit, though the handle may have moved to another's.

    retention.check_durations(metadata.configuration)
    retention_ms = retention.duration_ms(metadata.configuration, retention.FILE_RETENTION)
    if retention_ms < HOUR_MS and schedule.is_due((metadata.id, "vacuum"), retention_ms / 1000):
        # It commits before it deletes, so a handle that is out of date deletes nothing.
        handle.vacuum(dry_run=False, **commit_options())
        schedule.mark_done((metadata.id, "vacuum"))
    if hourly:
        _delete_unused_files(handle, storage)
        if metadata.configuration.get("delta.enableExpiredLogCleanup", "").lower() != "false":
            handle.cleanup_metadata()
        schedule.mark_done((metadata.id, "hourly"))


def _delete_unused_files(handle: deltalake.DeltaTable, storage: TableStorage) -> None:
    """Delete the table's files that were replaced, or that a failed commit left.

    The full VACUUM of delta-rs only names them here. It would also delete all else that it finds,
    such as the Iceberg metadata that UniForm and XTable keep in `metadata/`.
    """
    version, properties = handle.version(), handle.metadata().configuration
    retention_ms = retention.duration_ms(properties, retention.FILE_RETENTION)
    hours = max(1, -(-retention_ms // HOUR_MS))  # An hour spares the files being written.
    unused = [p for p in handle.vacuum(hours, dry_run=True, full=True) if _TABLE_FILE.fullmatch(p)]
    if unused:
        handle.update_incremental()
        if handle.version() != version:
            raise CommitConflict("the table was changed by another writer")
        storage.delete(unused)


def _merge_size(files: list[_File], target: int) -> int | None:
    """Pick the least target size that helps, since OPTIMIZE rewrites every file below it."""
    tiers = defaultdict(list)
    for file in files:
        if 2 * file.size < target:
            tiers[file.partition, maintenance.file_tier(file.size)].append(file.size)
    due = [sum(t) for t in tiers.values() if len(t) >= maintenance.FAN_IN or sum(t) >= target]
    return min(target, 2 * max(due)) if due else None
