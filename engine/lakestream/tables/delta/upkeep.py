"""Upkeep of a Delta table, decided from the sizes and statistics of its files.

Checkpoints are written by delta-rs after every tenth commit.
"""

from __future__ import annotations

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import deltalake
import pyarrow as pa

from lakestream.tables.delta import layout as layouts
from lakestream.tables.lakehouse import FAN_IN, Chores, file_tier, row_cutoffs
from lakestream.tables.sink import Layout

_HOUR_MS = 3_600_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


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


def holding_the_newest(handle: deltalake.DeltaTable, limit: int) -> str | None:
    """A predicate that at least the `limit` newest rows satisfy, and most files do not."""
    if handle.protocol().min_reader_version > 2 and "deletionVectors" in str(handle.protocol()):
        return None  # Row counts would include deleted rows.
    dated = [(file.oldest, file.rows or 0) for file in _files(handle) if file.oldest is not None]
    for oldest, rows in sorted(dated, reverse=True):
        limit -= rows
        if limit <= 0:
            return f"__timestamp >= {_timestamp(oldest)}"
    return None


def tend(
    handle: deltalake.DeltaTable, layout: Layout, chores: Chores, options: dict[str, Any]
) -> None:
    metadata, files = handle.metadata(), _files(handle)
    writing = {"writer_properties": layouts.writer_properties(layout), **options}
    hourly = chores.is_due((metadata.id, "hourly"), _HOUR_MS / 1000)

    if layout.row_retention_ms is not None:
        cutoff, overdue = row_cutoffs(layout.row_retention_ms)
        if any(hourly if file.oldest is None else file.oldest < overdue for file in files):
            handle.delete(f"__timestamp < {_timestamp(cutoff)}", **writing)
            files = _files(handle)

    if size := _merge_size(files, layouts.file_size(metadata.configuration)):
        handle.optimize.compact(target_size=size, max_concurrent_tasks=1, **writing)

    # A vacuum commits before it deletes, so a handle that is out of date deletes nothing.
    retention_ms = layouts.file_retention_ms(metadata.configuration)
    if retention_ms < _HOUR_MS and chores.is_due((metadata.id, "vacuum"), retention_ms / 1000):
        handle.vacuum(dry_run=False, **options)
        chores.done((metadata.id, "vacuum"))
    if hourly:
        # This one also takes files that no commit names, so it spares those being written.
        hours = max(1, -(-retention_ms // _HOUR_MS))
        handle.vacuum(hours, dry_run=False, full=True, **options)
        handle.cleanup_metadata()
        chores.done((metadata.id, "hourly"))


def _merge_size(files: list[_File], target: int) -> int | None:
    """OPTIMIZE rewrites every file under the size it is given, so it gets the least that helps."""
    tiers = defaultdict(list)
    for file in files:
        if 2 * file.size < target:
            tiers[file.partition, file_tier(file.size)].append(file.size)
    due = [sum(sizes) for sizes in tiers.values() if len(sizes) >= FAN_IN or sum(sizes) >= target]
    return min(target, 2 * max(due)) if due else None
