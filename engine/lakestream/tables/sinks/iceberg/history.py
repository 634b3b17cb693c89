"""Walks a table's snapshots, and finds the files that none of them refers to any more.

Files are deleted only after the commit that expired their snapshots. The orphan sweep finds what
that misses. A table may keep many thousands of snapshots, so neither step reads them all.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from pyiceberg.manifest import ManifestFile
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Snapshot

from lakestream.tables.sinks.iceberg.snapshots import LIST_SUFFIX, entries_of, manifests_of
from lakestream.tables.sinks.iceberg.state import TableState


def sequence_of(snapshot: Snapshot) -> int:
    return snapshot.sequence_number or 0


def summary_of(snapshot: Snapshot | None) -> Mapping[str, str]:
    return snapshot.summary.additional_properties if snapshot and snapshot.summary else {}


def in_order(metadata: TableMetadata) -> list[Snapshot]:
    return sorted(metadata.snapshots, key=sequence_of)


def ancestors(metadata: TableMetadata, snapshot_id: int | None) -> list[Snapshot]:
    """Return a snapshot and its ancestors, newest first. PyIceberg's own walk is quadratic."""
    by_id: dict[int | None, Snapshot] = {s.snapshot_id: s for s in metadata.snapshots}
    line = []
    while (snapshot := by_id.pop(snapshot_id, None)) is not None:
        line.append(snapshot)
        snapshot_id = snapshot.parent_snapshot_id
    return line


def may_delete(metadata: TableMetadata) -> bool:
    """Return False for a table that shares another's files, as after Spark's `snapshot`."""
    return metadata.properties.get("gc.enabled", "true").lower() == "true"


def unused_schemas(metadata: TableMetadata, expired: Collection[int]) -> list[int]:
    """Return the schemas that no snapshot uses, but never the newest: readers cache by its id."""
    used = {s.schema_id for s in metadata.snapshots if s.snapshot_id not in expired}
    ids = sorted(schema.schema_id for schema in metadata.schemas)
    return [n for n in ids[:-1] if n not in used and n != metadata.current_schema_id]


def released_files(before: TableMetadata, after: TableState) -> list[str]:
    """Return the files under the table's folders that only the expired snapshots needed."""
    kept, line = in_order(after.metadata), in_order(before)
    ids = {snapshot.snapshot_id for snapshot in kept}
    expired = [snapshot for snapshot in line if snapshot.snapshot_id not in ids]
    if not expired:
        return []
    linear = (
        line[: len(expired)] == expired
        and [s.snapshot_id for s in line[len(expired) :]] == [s.snapshot_id for s in kept]
        and all(b.parent_snapshot_id == a.snapshot_id for a, b in itertools.pairwise(line))
    )
    # In a linear history, a dropped file never comes back. So only the oldest kept snapshot has to
    # be read, and a file that outlived its manifest is in a manifest written since.
    older = [s for s in kept if sequence_of(s) <= sequence_of(expired[-1])]
    needed = _manifests(after, kept[:1] if linear else [*older, *_entry_points(after)])
    dead = _manifests(after, expired) - needed
    successors = needed - _manifests(after, expired[:1]) if linear else needed
    released = _files(after, dead) - _files(after, successors) if dead else set()
    released |= {manifest.manifest_path for manifest in dead}
    released |= {snapshot.manifest_list for snapshot in expired}
    folders = (after.folder("data") + "/", after.folder("metadata") + "/")
    return [location for location in released if location.startswith(folders)]


def listed_files(state: TableState) -> list[str]:
    """List the table's folders, leaving out the metadata files that the table refers to."""
    logged = (entry.metadata_file for entry in state.metadata.metadata_log)
    known = {_name(location) for location in (state.metadata_location, *logged)}
    listed = (state.files.list(state.folder(kind)) for kind in ("data", "metadata"))
    return [path for paths in listed for path in paths if _name(path) not in known]


def orphan_files(state: TableState, listed: Iterable[str]) -> list[str]:
    """Return the listed files that we wrote for a past commit, and that no snapshot refers to."""
    commits = {
        path: sequence
        for path in listed
        if (sequence := state.written_for(path)) is not None
        and sequence < state.metadata.next_sequence_number()
    }
    # A commit that left just the files that its snapshot counts had no failed attempt.
    lists = Counter(n for path, n in commits.items() if path.endswith(LIST_SUFFIX))
    parquet = Counter(n for path, n in commits.items() if path.endswith(".parquet"))
    own = {sequence_of(s): s for s in state.metadata.snapshots if _is_own(state, s)}
    clean = {n for n, s in own.items() if lists[n] == 1 and parquet[n] == _added_files(s)}
    doubtful = {path: n for path, n in commits.items() if n not in clean}
    if not doubtful:
        return []
    holders = [*_entry_points(state), *(own[n] for n in own.keys() & doubtful.values())]
    manifests = _manifests(state, holders)
    known = {
        *(snapshot.manifest_list for snapshot in state.metadata.snapshots),
        *(manifest.manifest_path for manifest in manifests),
        *_files(state, manifests),
    }
    names = {_name(location) for location in known}
    return [path for path in doubtful if _name(path) not in names]


def _entry_points(state: TableState) -> list[Snapshot]:
    """Return the snapshots through which a file from an expired one can still be referenced.

    A snapshot of ours holds only what its parent held and what was written for it. Another
    writer's may bring any file back, as a cherry-pick does.
    """
    snapshots = state.metadata.snapshots
    ids = {snapshot.snapshot_id for snapshot in snapshots}
    return [s for s in snapshots if s.parent_snapshot_id not in ids or not _is_own(state, s)]


def _is_own(state: TableState, snapshot: Snapshot) -> bool:
    return state.written_for(snapshot.manifest_list) == snapshot.sequence_number


def _added_files(snapshot: Snapshot) -> int:
    summary = summary_of(snapshot)
    return sum(int(summary.get(name, 0)) for name in ("added-data-files", "added-delete-files"))


def _name(location: str) -> str:
    """Compare files by name, since another writer may spell the folder as s3a:// or file:/."""
    return location.rpartition("/")[2]


def _manifests(state: TableState, snapshots: Iterable[Snapshot]) -> set[ManifestFile]:
    return {manifest for snapshot in snapshots for manifest in manifests_of(state.files, snapshot)}


def _files(state: TableState, manifests: Iterable[ManifestFile]) -> set[str]:
    return {entry.data_file.file_path for m in manifests for entry in entries_of(state.files, m)}
