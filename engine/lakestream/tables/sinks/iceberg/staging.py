"""Stages a rewrite of every row as the table's next snapshot, some files at a time.

The staged files are named for the next sequence number. So the orphan sweep spares them until a
snapshot takes that number, and removes them if it is another snapshot, after which the staged
one can no longer be committed. A table property says how far the work has come. Each value of it
describes files that are complete, so a stalled worker that overwrites it can only cost time.
"""

import copy
import dataclasses
import hashlib
import time
from collections.abc import Iterator

import msgspec
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.table.snapshots import Operation, Snapshot, Summary

from lakestream.tables.sink import Layout, Rewrite
from lakestream.tables.sinks.iceberg import layout as layouts
from lakestream.tables.sinks.iceberg import snapshots
from lakestream.tables.sinks.iceberg.reader import SnapshotReader
from lakestream.tables.sinks.iceberg.schema import retyped
from lakestream.tables.sinks.iceberg.state import TableState
from lakestream.tables.sinks.iceberg.updates import apply_updates, next_timestamp_ms
from lakestream.tables.sinks.iceberg.writer import Writer
from lakestream.tables.toolkit import maintenance

PROGRESS = "lakestream.rewrite"  # a table property
REWRITTEN = "lakestream.rewritten"  # in the summary of a rewrite's snapshot: its name

_HELD_FILES = 64  # Rows of at most so many files are held: each may be of another partition.


class Progress(msgspec.Struct):
    """How far a rewrite has come, and the snapshot that holds its rows so far."""

    plan: str  # a digest of all that the staged files depend on
    sequence: int
    snapshot_id: int
    updated_ms: int = 0
    next_file: int = 0
    next_row: int = 0  # a position in that file
    manifest_list: str = ""
    files: int = 0
    records: int = 0
    size: int = 0

    def properties(self) -> dict[str, str]:
        return {PROGRESS: msgspec.json.encode(self).decode()}


def staged(state: TableState) -> Progress | None:
    """Return the progress of the rewrite whose snapshot can still be committed, if any."""
    try:
        found = msgspec.json.decode(state.metadata.properties.get(PROGRESS, ""), type=Progress)
    except msgspec.DecodeError:
        return None
    return found if found.sequence == state.metadata.next_sequence_number() else None


def under_way(state: TableState) -> bool:
    return (progress := staged(state)) is not None and not maintenance.is_abandoned(
        progress.updated_ms
    )


class Staging:
    """One spell of work at a rewrite."""

    def __init__(self, state: TableState, layout: Layout, rewrite: Rewrite) -> None:
        old = state.metadata
        schema = retyped(rewrite.schema, layout.key, old.schema(), old.last_column_id)
        self.updates = layouts.schema_updates(old, schema)
        self.updates += layouts.retyping_updates(old, schema, layout)
        new = apply_updates(old, state.metadata_location, self.updates)
        self._target = dataclasses.replace(state, metadata=new)
        self._rewrite, self._reader = rewrite, SnapshotReader(state)
        self._sources = sorted(
            self._reader.files, key=lambda f: (f.spec_id, repr(f.partition), f.file_path)
        )
        parts = [rewrite.name, str(old.current_snapshot_id)]
        parts += (p.model_dump_json() for p in (old.schema(), schema, new.spec(), new.sort_order()))
        plan = hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]
        self._start = Progress(plan, old.next_sequence_number(), old.new_snapshot_id())
        found = staged(state)
        self._resumed = found is not None and found.plan == plan
        self.progress = found if found and self._resumed else copy.copy(self._start)

    def work(self, seconds: float) -> bool:
        """Stage more rows, at least one piece of them. Return whether all are staged."""
        deadline, progress = time.monotonic() + seconds, self.progress
        writer = Writer(self._target)
        added: list[DataFile] = []
        held: list[pa.Table] = []
        size, first = 0, progress.next_file
        for rows in self._remaining():
            if rows.num_rows:
                held.append(self._rewrite.convert(rows))
                size += held[-1].nbytes
            full = size >= maintenance.STAGED_BYTES or progress.next_file - first >= _HELD_FILES
            if held and full:
                added += writer.rows(pa.concat_tables(held))
                held, size, first = [], 0, progress.next_file
            if time.monotonic() >= deadline:
                break
        if held:
            added += writer.rows(pa.concat_tables(held))
        complete = progress.next_file == len(self._sources)
        try:
            self._record(added)
            if complete and self._resumed:
                snapshots.check_files_exist(self._target, self.snapshot({}))
        except snapshots.MISSING:  # Another engine took staged files for orphans.
            if not self._resumed:
                raise
            self.progress, complete = self._start, False
        self.progress.updated_ms = int(time.time() * 1000)
        return complete

    def _remaining(self) -> Iterator[pa.Table]:
        """Yield the live rows that are not staged yet, moving the progress past each piece."""
        progress, size = self.progress, maintenance.CONVERTED_BYTES
        for n in range(progress.next_file, len(self._sources)):
            file = self._sources[n]
            for end, rows in self._reader.rows_from(file, progress.next_row, size):
                last = end == file.record_count
                progress.next_file, progress.next_row = (n + 1, 0) if last else (n, end)
                yield rows
            progress.next_file, progress.next_row = n + 1, 0

    def _record(self, added: list[DataFile]) -> None:
        progress = self.progress
        progress.manifest_list = snapshots.write_staged_list(
            self._target, progress.snapshot_id, progress.manifest_list, added
        )
        progress.files += len(added)
        progress.records += sum(file.record_count for file in added)
        progress.size += sum(file.file_size_in_bytes for file in added)

    def snapshot(self, summary: dict[str, str]) -> Snapshot:
        """Return the snapshot of the staged files, which keeps none of its parent's."""
        progress, metadata = self.progress, self._target.metadata
        counts = {"data-files": progress.files, "records": progress.records}
        counts["files-size"] = progress.size
        totals = {
            f"{kind}-{name}": str(n) for kind in ("added", "total") for name, n in counts.items()
        }
        totals |= {
            f"total-{n}": "0" for n in ("delete-files", "position-deletes", "equality-deletes")
        }
        return Snapshot(
            snapshot_id=progress.snapshot_id,
            parent_snapshot_id=metadata.current_snapshot_id,
            sequence_number=progress.sequence,
            timestamp_ms=next_timestamp_ms(metadata),
            manifest_list=progress.manifest_list,
            summary=Summary(Operation.OVERWRITE, **totals, **summary),
            schema_id=metadata.current_schema_id,
        )

    def reader(self, snapshot: Snapshot) -> SnapshotReader:
        """Return a reader of the table as it will be once `snapshot` is committed."""
        current = {"snapshots": [snapshot], "current_snapshot_id": snapshot.snapshot_id}
        metadata = self._target.metadata.model_copy(update=current)
        return SnapshotReader(dataclasses.replace(self._target, metadata=metadata))
