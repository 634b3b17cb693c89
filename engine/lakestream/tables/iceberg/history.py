"""Upkeep of history: which snapshots expire, and which files nothing refers to any more.

Files are deleted only after the commit that forgot them. What that misses, the sweep finds.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable

from pyiceberg.manifest import ManifestFile
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Snapshot, ancestors_of

from lakestream.tables.iceberg import layout
from lakestream.tables.iceberg.snapshots import entries_of, manifests_of
from lakestream.tables.iceberg.state import State

DEFAULT_MAX_SNAPSHOTS = 100


def _in_order(metadata: TableMetadata) -> list[Snapshot]:
    return sorted(metadata.snapshots, key=lambda snapshot: snapshot.sequence_number or 0)


def may_delete(metadata: TableMetadata) -> bool:
    """False for a table whose files belong to another, such as Spark's `snapshot` makes."""
    return metadata.properties.get("gc.enabled", "true").lower() == "true"


def expired_snapshots(metadata: TableMetadata, now_ms: int, limit: int | None) -> list[int]:
    """Tags, and the history of branches other than main, are left alone."""
    snapshots = _in_order(metadata)
    least = max(1, layout.number(metadata.properties, layout.MIN_SNAPSHOTS))
    limit = limit or DEFAULT_MAX_SNAPSHOTS
    # A tenth goes at once, so that not every commit is followed by an expiry.
    surplus = len(snapshots) - (limit - limit // 10) if len(snapshots) > limit else 0
    cutoff = now_ms - layout.number(metadata.properties, layout.SNAPSHOT_AGE)
    # A snapshot's age counts from when it stopped being the newest: it had readers until then.
    due = [
        snapshot.snapshot_id
        for n, snapshot in enumerate(snapshots[:-least])
        if n < surplus or snapshots[n + 1].timestamp_ms <= cutoff
    ]
    pinned = {ref.snapshot_id for ref in metadata.refs.values()}
    if due and len(metadata.refs) > 1:
        main = {s.snapshot_id for s in ancestors_of(metadata.current_snapshot(), metadata)}
        branches = (ref for ref in metadata.refs.values() if ref.snapshot_ref_type == "branch")
        heads = (metadata.snapshot_by_id(ref.snapshot_id) for ref in branches)
        pinned |= {s.snapshot_id for head in heads for s in ancestors_of(head, metadata)} - main
    return [snapshot_id for snapshot_id in due if snapshot_id not in pinned]


def unused_schemas(metadata: TableMetadata, expired: Collection[int]) -> list[int]:
    """Each new column adds a whole schema. The newest id stays taken, since readers cache by id."""
    used = {s.schema_id for s in metadata.snapshots if s.snapshot_id not in expired}
    ids = sorted(schema.schema_id for schema in metadata.schemas)
    return [n for n in ids[:-1] if n not in used and n != metadata.current_schema_id]


def released_files(before: TableMetadata, after: State) -> list[str]:
    """The files under the table's folders that only the expired snapshots needed."""
    kept, line = _in_order(after.metadata), _in_order(before)
    ids = {snapshot.snapshot_id for snapshot in kept}
    expired = [snapshot for snapshot in line if snapshot.snapshot_id not in ids]
    straight = (
        line[: len(expired)] == expired
        and [s.snapshot_id for s in line[len(expired) :]] == [s.snapshot_id for s in kept]
        and all(b.parent_snapshot_id == a.snapshot_id for a, b in itertools.pairwise(line))
    )
    # Along one line of history, nothing that was dropped comes back. So the oldest survivor
    # speaks for the rest, and a file that outlived its manifest is in one written since.
    needed = _manifests(after, kept[:1] if straight else kept)
    dead = _manifests(after, expired) - needed
    heirs = needed - _manifests(after, expired[:1]) if straight else needed
    released = _files(after, dead) - _files(after, heirs) if dead else set()
    released |= {manifest.manifest_path for manifest in dead}
    released |= {snapshot.manifest_list for snapshot in expired}
    folders = (after.folder("data") + "/", after.folder("metadata") + "/")
    return [location for location in released if location.startswith(folders)]


def unreferenced_files(state: State) -> list[str]:
    """What lies in the table's folders and is no part of it, or not yet."""
    metadata = state.metadata
    manifests = _manifests(state, metadata.snapshots)
    known = {
        state.metadata_location,
        *(entry.metadata_file for entry in metadata.metadata_log),
        *(snapshot.manifest_list for snapshot in metadata.snapshots),
        *(manifest.manifest_path for manifest in manifests),
        *_files(state, manifests),
    }
    # Another writer may spell the same folder differently: s3a:// or file:/, say.
    names = {location.rpartition("/")[2] for location in known}
    listed = (state.files.list(state.folder(kind)) for kind in ("data", "metadata"))
    return [path for paths in listed for path in paths if path.rpartition("/")[2] not in names]


def _manifests(state: State, snapshots: Iterable[Snapshot]) -> set[ManifestFile]:
    return {manifest for snapshot in snapshots for manifest in manifests_of(state.files, snapshot)}


def _files(state: State, manifests: Iterable[ManifestFile]) -> set[str]:
    return {
        e.data_file.file_path for manifest in manifests for e in entries_of(state.files, manifest)
    }
