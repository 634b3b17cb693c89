"""Applies a commit's updates to table metadata, for catalogs that have no server to do it.

PyIceberg applies them, but the table's history is hidden from it: it would copy every snapshot,
trust this machine's clock, and leave gaps in the snapshot log.
"""

import time
from collections.abc import Sequence
from typing import TypeVar

from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.table import update
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import MetadataLogEntry, SnapshotLogEntry

from lakestream.tables.sink import CommitConflict

_Entry = TypeVar("_Entry", SnapshotLogEntry, MetadataLogEntry)


def next_timestamp_ms(metadata: TableMetadata) -> int:
    """Return the current time, or a later one if a writer with a faster clock has committed.

    Java refuses to load a table whose times go back by more than a minute.
    """
    logged = (e.timestamp_ms for log in (metadata.snapshot_log, metadata.metadata_log) for e in log)
    return max(int(time.time() * 1000), max(logged, default=0) + 1, metadata.last_updated_ms + 1)


def apply_updates(
    base: TableMetadata, location: str, updates: Sequence[update.TableUpdate]
) -> TableMetadata:
    """Return the metadata that follows `base`, whose file is at `location`."""
    heads = {ref.snapshot_id for ref in base.refs.values()}
    shown = [snapshot for snapshot in base.snapshots if snapshot.snapshot_id in heads]
    removals = [u for u in updates if isinstance(u, update.RemoveSnapshotsUpdate)]
    expired = {snapshot_id for removal in removals for snapshot_id in removal.snapshot_ids}
    # PyIceberg logs the previous file only if one of the updates that it saw changed something.
    others = [u for u in updates if not isinstance(u, update.RemoveSnapshotsUpdate)]
    after = update.update_table_metadata(
        base.model_copy(update={"snapshots": shown, "snapshot_log": []}),
        (*others, *(update.RemoveSnapshotsUpdate(snapshot_ids=[]) for _ in removals)),
        True,
        location,
    )
    if any(ref.snapshot_id in expired for ref in after.refs.values()):
        raise CommitConflict("a snapshot that was to expire has been given a tag or a branch")

    # With a gap in the log, a query for a time in it would be given an older snapshot.
    log = [*base.snapshot_log, *after.snapshot_log]
    start = max((n + 1 for n, entry in enumerate(log) if entry.snapshot_id in expired), default=0)
    added = after.snapshots[len(shown) :]
    return after.model_copy(
        update={
            "snapshots": [s for s in base.snapshots if s.snapshot_id not in expired] + added,
            "snapshot_log": _ascending(log[start:]),
            "metadata_log": _ascending(after.metadata_log),
            "last_updated_ms": max([next_timestamp_ms(base), *(s.timestamp_ms for s in added)]),
            "partition_specs": _without_clashes(after),
            "statistics": [s for s in after.statistics if s.snapshot_id not in expired],
            "partition_statistics": [
                s for s in after.partition_statistics if s.snapshot_id not in expired
            ],
        }
    )


def _without_clashes(metadata: TableMetadata) -> list[PartitionSpec]:
    """Rename each former partition field whose source is gone, and whose name a column now has.

    Java binds every spec to the current schema, and its older releases refuse to load a table
    with such a field. Manifests are read by field id, so the old snapshots do not change.
    """
    schema = metadata.schema()
    columns = set(schema.column_names)

    def renamed(field: PartitionField) -> PartitionField:
        if field.name not in columns or field.source_id in schema.field_ids:
            return field
        return field.model_copy(update={"name": f"{field.name}__{field.field_id}"})

    specs = metadata.partition_specs
    return [spec.model_copy(update={"fields": tuple(map(renamed, spec.fields))}) for spec in specs]


def _ascending(log: Sequence[_Entry]) -> list[_Entry]:
    """Repair a log in which an earlier writer's timestamps went backwards."""
    mended: list[_Entry] = []
    for entry in log:
        if mended and entry.timestamp_ms < mended[-1].timestamp_ms:
            entry = entry.model_copy(update={"timestamp_ms": mended[-1].timestamp_ms})
        mended.append(entry)
    return mended
