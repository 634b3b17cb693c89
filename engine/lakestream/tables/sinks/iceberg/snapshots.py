"""Reads manifests, and writes the snapshot that follows a table's current one.

PyIceberg's own snapshot producers write no delete manifests and retry by themselves.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cachetools import LRUCache, cached
from pyiceberg import manifest as avro
from pyiceberg.manifest import DataFile, DataFileContent, ManifestContent, ManifestFile
from pyiceberg.table import snapshots
from pyiceberg.table.snapshots import Operation, Snapshot, Summary

from lakestream.api.errors import MissingObject
from lakestream.tables.sinks.iceberg.files import Files
from lakestream.tables.sinks.iceberg.pyiceberg_patches import DeleteManifestWriter
from lakestream.tables.sinks.iceberg.state import TableState
from lakestream.tables.sinks.iceberg.updates import next_timestamp_ms
from lakestream.tables.toolkit.maintenance import FAN_IN, tier

LIST_SUFFIX = "-list.avro"
MISSING = (FileNotFoundError, MissingObject)
_DELETES_SUFFIX = "-deletes.avro"
_FULL_MANIFEST = FAN_IN**3  # A manifest with this many entries is not merged again.
_MAX_MANIFEST = FAN_IN**4
_CACHED_ENTRIES = 10_000

_Kind = tuple[ManifestContent, int]  # what one manifest may hold: a content and a spec id


@dataclass
class FileChanges:
    """The data and delete files that one snapshot adds and removes."""

    operation: Operation
    added: list[DataFile] = field(default_factory=list)
    removed: set[DataFile] = field(default_factory=set)
    new_metrics: dict[DataFile, DataFile] = field(default_factory=dict)  # Only the entry changes.
    from_empty: bool = False  # Keep none of the parent snapshot's files.


@cached(
    LRUCache(_CACHED_ENTRIES, lambda items: len(items) + 1),
    key=lambda _, snapshot: snapshot and snapshot.manifest_list,
    lock=threading.Lock(),
)
def manifests_of(files: Files, snapshot: Snapshot | None) -> Sequence[ManifestFile]:
    if snapshot is None:
        return ()
    return tuple(avro.read_manifest_list(files.new_input(snapshot.manifest_list)))


@cached(
    LRUCache(_CACHED_ENTRIES, lambda items: len(items) + 1),
    key=lambda _, manifest: manifest.manifest_path,
    lock=threading.Lock(),
)
def entries_of(files: Files, manifest: ManifestFile) -> Sequence[avro.ManifestEntry]:
    """Return a manifest's live entries. Manifests never change, so they are cached by path."""
    return manifest.fetch_manifest_entry(files) if _holds_files(manifest) else ()


def _holds_files(manifest: ManifestFile) -> bool:
    return manifest.has_added_files() or manifest.has_existing_files()


def _has_equality_deletes(files: Files, manifest: ManifestFile) -> bool:
    return manifest.content == ManifestContent.DELETES and any(
        entry.data_file.content == DataFileContent.EQUALITY_DELETES
        for entry in entries_of(files, manifest)
    )


def damaged_manifests(state: TableState) -> set[ManifestFile]:
    """Find where release 0.1.0 wrote `equality_ids` as longs. Any new snapshot repairs those."""
    return {
        manifest
        for manifest in manifests_of(state.files, state.metadata.current_snapshot())
        if state.written_for(manifest.manifest_path) is not None
        and not manifest.manifest_path.endswith(_DELETES_SUFFIX)
        and _has_equality_deletes(state.files, manifest)
    }


def write_snapshot(state: TableState, changes: FileChanges, summary: Mapping[str, str]) -> Snapshot:
    """Write the manifests and the manifest list of the next snapshot, without committing it."""
    metadata, files = state.metadata, state.files
    parent = metadata.current_snapshot()
    snapshot_id, sequence = metadata.new_snapshot_id(), metadata.next_sequence_number()
    base = None if changes.from_empty else parent
    manifests = [manifest for manifest in manifests_of(files, base) if _holds_files(manifest)]
    # Manifests with equality deletes are another writer's to change, whatever else they hold.
    frozen = {manifest for manifest in manifests if _has_equality_deletes(files, manifest)}
    staying = {entry.data_file for manifest in frozen for entry in entries_of(files, manifest)}
    changes = replace(changes, removed=changes.removed - staying)
    writable = [manifest for manifest in manifests if manifest not in frozen]
    reopened = _mergeable(writable) | damaged_manifests(state)
    if changed := changes.removed | changes.new_metrics.keys():
        reopened |= {
            manifest
            for manifest in writable
            if any(entry.data_file in changed for entry in entries_of(files, manifest))
        }

    entries: dict[_Kind, list[avro.ManifestEntry]] = defaultdict(list)
    for file in changes.added:
        data = file.content == DataFileContent.DATA
        entries[ManifestContent.DATA if data else ManifestContent.DELETES, file.spec_id].append(
            avro.ManifestEntry.from_args(status=avro.ManifestEntryStatus.ADDED, data_file=file)
        )
    for manifest in manifests:
        if manifest in reopened:
            entries[manifest.content, manifest.partition_spec_id] += entries_of(files, manifest)
    written = [
        manifest
        for kind, group in entries.items()
        for manifest in _write_manifests(state, snapshot_id, kind, group, changes)
    ]

    listed = written + [manifest for manifest in manifests if manifest not in reopened]
    return Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent.snapshot_id if parent else None,
        sequence_number=sequence,
        timestamp_ms=next_timestamp_ms(metadata),
        manifest_list=_write_list(state, snapshot_id, listed),
        summary=_summary(changes, base, summary),
        schema_id=metadata.current_schema_id,
    )


def write_staged_list(
    state: TableState, snapshot_id: int, earlier: str, added: Sequence[DataFile]
) -> str:
    """Write a manifest list for the next snapshot: the `earlier` one, if any, and these files."""
    metadata, files = state.metadata, state.files
    manifests = list(avro.read_manifest_list(files.new_input(earlier))) if earlier else []
    status = avro.ManifestEntryStatus.ADDED
    entries = [avro.ManifestEntry.from_args(status=status, data_file=file) for file in added]
    kind = ManifestContent.DATA, metadata.default_spec_id
    manifests += _write_manifests(state, snapshot_id, kind, entries, FileChanges(Operation.APPEND))
    return _write_list(state, snapshot_id, manifests)


def _write_list(state: TableState, snapshot_id: int, manifests: list[ManifestFile]) -> str:
    location = state.new_location("metadata", LIST_SUFFIX)
    parent_id, sequence = state.metadata.current_snapshot_id, state.metadata.next_sequence_number()
    output = state.files.new_output(location)
    with avro.write_manifest_list(2, output, snapshot_id, parent_id, sequence, "deflate") as writer:
        if manifests:
            writer.add_manifests(manifests)
    return location


def check_files_exist(state: TableState, snapshot: Snapshot) -> None:
    """Raise one of `MISSING` if a manifest or a data file of the snapshot is gone."""
    files, listed = state.files, set[str]()
    with contextlib.suppress(
        OSError
    ):  # Listing saves a request for each file, where it is allowed.
        listed.update(() if state.in_s3_tables else files.list(state.folder("data")))
    for manifest in manifests_of(files, snapshot):
        for file in (entry.data_file for entry in manifest.fetch_manifest_entry(files)):
            if file.file_path not in listed:
                files.open(file.file_path, file.file_size_in_bytes).read(1)


def _mergeable(manifests: Sequence[ManifestFile]) -> set[ManifestFile]:
    tiers = defaultdict(list)
    for manifest in manifests:
        count = (manifest.added_files_count or 0) + (manifest.existing_files_count or 0)
        if 0 < count < _FULL_MANIFEST:
            tiers[manifest.content, manifest.partition_spec_id, tier(count)].append(manifest)
    return {manifest for group in tiers.values() if len(group) >= FAN_IN for manifest in group}


def _write_manifests(
    state: TableState,
    snapshot_id: int,
    kind: _Kind,
    entries: Sequence[avro.ManifestEntry],
    changes: FileChanges,
) -> Iterator[ManifestFile]:
    content, spec_id = kind
    data = content == ManifestContent.DATA
    writer_class = avro.ManifestWriterV2 if data else DeleteManifestWriter
    suffix = ".avro" if data else _DELETES_SUFFIX
    spec, schema = state.metadata.specs()[spec_id], state.metadata.schema()
    for start in range(0, len(entries), _MAX_MANIFEST):
        output = state.files.new_output(state.new_location("metadata", suffix))
        with writer_class(spec, schema, output, snapshot_id, "deflate") as writer:
            for entry in entries[start : start + _MAX_MANIFEST]:
                if entry.snapshot_id is None:
                    writer.add(entry)
                elif entry.data_file in changes.removed:
                    writer.delete(entry)
                elif described := changes.new_metrics.get(entry.data_file):
                    restated = avro.ManifestEntry(*(entry[n] for n in range(len(entry))))
                    restated.data_file = described
                    writer.existing(restated)
                else:
                    writer.existing(entry)
        yield writer.to_manifest_file()


def _summary(changes: FileChanges, base: Snapshot | None, summary: Mapping[str, str]) -> Summary:
    metrics = snapshots.UpdateMetrics()
    for file in changes.added:
        metrics.add_file(file)
    for file in changes.removed:
        metrics.remove_file(file)
    # PyIceberg keeps no totals for a `replace`.
    counted = snapshots.update_snapshot_summaries(
        Summary(Operation.OVERWRITE, **metrics.to_dict()), base.summary if base else None
    )
    return Summary(changes.operation, **counted.additional_properties, **summary)
