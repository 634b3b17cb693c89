"""Commits rows and offsets to an Iceberg table, and runs the table's maintenance.

Invariants:
- Every commit asserts the table, snapshot, schema and spec it builds on, and is sent once.
- Offsets are written with the rows, both to the snapshot's summary and to the table's properties.
  The properties outlive the snapshots, and a rollback leaves them as they are.
- A keyed table deletes by position, with at most one delete file of ours for each data file.
"""

import contextlib
import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyiceberg.table import update
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Operation, Snapshot

from lakestream.tables import sink
from lakestream.tables.sink import Change, Layout, Offsets, Rewrite, Step, TableUnusable
from lakestream.tables.sinks.iceberg import expiry, history, rewrites, rollbacks, snapshots, staging
from lakestream.tables.sinks.iceberg import layout as layouts
from lakestream.tables.sinks.iceberg.reader import SnapshotReader
from lakestream.tables.sinks.iceberg.rollbacks import LAST_COMMIT, PROPERTIES, ROLLED_BACK
from lakestream.tables.sinks.iceberg.schema import find_column, to_arrow, to_iceberg
from lakestream.tables.sinks.iceberg.snapshots import FileChanges
from lakestream.tables.sinks.iceberg.state import CLAIM, Catalog, TableState
from lakestream.tables.sinks.iceberg.updates import apply_updates
from lakestream.tables.sinks.iceberg.writer import Writer
from lakestream.tables.toolkit.keys import KeySet
from lakestream.tables.toolkit.maintenance import MaintenanceSchedule

logger = logging.getLogger(__name__)

_OFFSETS = "lakestream.offsets."  # The source's name follows.
_ORPHAN_SWEEP_SECONDS = 6 * 3600


@dataclass(eq=False, repr=False)
class IcebergTable(sink.Table):
    """An Iceberg table that receives a stream."""

    _catalog: Catalog
    _state: TableState
    _layout: Layout
    _properties: Mapping[str, str]  # The TableCatalog's.
    _schedule: MaintenanceSchedule

    @property
    def schema(self) -> pa.Schema:
        return to_arrow(self._state.metadata.schema())

    @property
    def claim(self) -> str | None:
        return self._state.metadata.properties.get(CLAIM)

    def set_claim(self, claim: str) -> None:
        # Add an empty snapshot, so that a writer that loaded the old claim gets a conflict.
        state = self._begin()
        properties = {CLAIM: claim} if self.claim else {CLAIM: claim, layouts.ORIGIN: "adopted"}
        summary = self._carried_summary(intact=not rollbacks.rolled_back(state))
        empty = snapshots.write_snapshot(state, FileChanges(Operation.APPEND), summary)
        self._publish(empty, [_set(properties)])

    def offsets(self, source: str, partitions: int) -> Offsets:
        self._refuse_rolled_back()
        metadata = self._state.metadata
        name = _OFFSETS + source
        summaries = (s.summary for s in history.ancestors(metadata, metadata.current_snapshot_id))
        text = metadata.properties.get(name) or next(
            (found for s in summaries if s and (found := s.get(name))), "{}"
        )
        return {int(partition): offset for partition, offset in json.loads(text).items()}

    def _refuse_rolled_back(self) -> None:
        if self._check_rollback():
            raise TableUnusable(
                "the table was rolled back or replaced, and no longer holds rows that were "
                f"committed: restore the snapshot with sequence number "
                f"{self._state.metadata.properties[LAST_COMMIT]}, or set a new rebuildToken; to "
                f"go on without those rows, unset the table property {LAST_COMMIT}"
            )

    def _check_rollback(self) -> bool:
        """Detect a rollback, and record it in a property: other engines may erase the evidence."""
        properties, found = self._state.metadata.properties, rollbacks.rolled_back(self._state)
        if found and properties.get(ROLLED_BACK) != properties[LAST_COMMIT]:
            self._begin()
            self._commit([_set({ROLLED_BACK: properties[LAST_COMMIT]})])
        elif not found and ROLLED_BACK in properties:
            self._begin()
            self._commit([update.RemovePropertiesUpdate(removals=[ROLLED_BACK])])
        return found

    def arrange(self) -> None:
        metadata = self._state.metadata
        schema, properties = metadata.schema(), self._properties
        if updates := layouts.layout_updates(metadata, schema, self._layout, properties):
            self._begin()
            self._commit(updates)

    def evolve(self, steps: Sequence[Step], schema: pa.Schema) -> None:
        metadata = self._begin().metadata
        old, key = metadata.schema(), self._layout.key
        evolved = to_iceberg(schema, key, old, metadata.last_column_id, steps)
        manifests = snapshots.manifests_of(self._state.files, metadata.current_snapshot())
        specs = {metadata.default_spec_id, *(m.partition_spec_id for m in manifests)}
        needed = {field.source_id for spec in specs for field in metadata.specs()[spec].fields}
        needed |= {field.source_id for field in metadata.sort_order().fields}
        for field_id in needed - evolved.field_ids:
            raise TableUnusable(
                f"evolution.dropColumn: the table's files are partitioned or sorted by column "
                f"{old.find_column_name(field_id)!r}; set a new rebuildToken"
            )
        if updates := layouts.schema_updates(metadata, evolved):
            self._commit(updates)

    def replace(self, schema: pa.Schema, layout: Layout, claim: str) -> None:
        """Empty the table and give it a new schema, layout and claim, in one commit."""
        metadata, self._layout = self._begin().metadata, layout
        # A column keeps its id only with its type: older snapshots are still read by it.
        changed = [sink.DropColumn((old.name,)) for old in self.schema if old not in list(schema)]
        fresh = to_iceberg(schema, layout.key, metadata.schema(), metadata.last_column_id, changed)
        updates = layouts.schema_updates(metadata, fresh)
        updates += layouts.layout_updates(metadata, fresh, layout, self._properties, replacing=True)
        if stale := [k for k in metadata.properties if k.startswith((_OFFSETS, *PROPERTIES))]:
            updates.append(update.RemovePropertiesUpdate(removals=stale))
        after = apply_updates(metadata, self._state.metadata_location, updates)
        truncate = FileChanges(Operation.DELETE, from_empty=True)
        empty = snapshots.write_snapshot(self._state, truncate, {})
        empty = empty.model_copy(update={"schema_id": after.current_schema_id})
        self._publish(empty, [*updates, _set({CLAIM: claim})])

    def commit(self, change: Change) -> None:
        writer = Writer(self._begin())
        changes = FileChanges(Operation.APPEND, from_empty=change.truncate)
        deleted: list[rollbacks.Row] = []
        if (key := list(self._layout.key)) and not change.truncate:
            keys = change.rows.select(key)
            if change.deletes is not None:
                keys = pa.concat_tables([keys, change.deletes.select(key).cast(keys.schema)])
            deleted = self._delete(keys, writer, changes, sampled=not change.rows.num_rows)
        if changes.added or changes.removed or change.truncate:
            changes.operation = Operation.OVERWRITE if change.rows.num_rows else Operation.DELETE
        changes.added += writer.rows(change.rows)
        end = json.dumps(dict(sorted(change.end.items())), separators=(",", ":"))
        summary = {_OFFSETS + change.source: end}
        snapshot = snapshots.write_snapshot(self._state, changes, summary)
        if change.truncate:
            witnesses = rollbacks.after_truncate(self._state, snapshot, change.rows)
        else:
            witnesses = rollbacks.after_commit(self._state, snapshot, change.rows, deleted)
        self._publish(snapshot, [_set({**summary, **witnesses.properties()})])

    def _delete(
        self, keys: pa.Table, writer: Writer, changes: FileChanges, *, sampled: bool
    ) -> list[rollbacks.Row]:
        """Add position deletes for `keys`. With `sampled`, return a few of the deleted rows."""
        reader = SnapshotReader(self._state)
        sample: list[rollbacks.Row] = []
        for file, positions in reader.find(keys):
            before = reader.deleted(file)
            after = np.union1d(before, positions)
            if len(after) == len(before):
                continue
            if sampled and not sample:
                sample = rollbacks.sample_at(reader, file, np.setdiff1d(after, before))
            changes.removed.update(reader.delete_files(file))
            if len(after) == file.record_count:
                changes.removed.add(file)
            else:
                changes.added.append(writer.deletes(file, after))
        return sample

    def lookup(self, keys: pa.Table) -> pa.Table:
        reader, wanted = SnapshotReader(self._begin()), KeySet(keys)
        pieces = (piece for file, _ in reader.find(keys) for piece in reader.rows(file))
        found = [piece.filter(wanted.holds(piece)) for piece in pieces]
        return pa.concat_tables([self.schema.empty_table(), *found])

    def newest(self, limit: int) -> pa.Table:
        return SnapshotReader(self._state).newest(limit)

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        reader = SnapshotReader(self._begin())
        fields = [field for field in reader.schema.fields if field.name in columns]
        for file in reader.files:
            yield from (rows.select(columns) for rows in reader.rows(file, fields=fields))

    def rewrite(self, rewrite: Rewrite, seconds: float) -> bool:
        self._refuse_rolled_back()
        state = self._begin()
        last = history.summary_of(state.metadata.current_snapshot()).get(staging.REWRITTEN)
        if (last, self.claim, self.schema) == (rewrite.name, rewrite.claim, rewrite.schema):
            return True
        work = staging.Staging(state, self._layout, rewrite)
        if not work.work(seconds):
            self._commit([_set(work.progress.properties())])
            return False
        summary = self._carried_summary(intact=False) | {staging.REWRITTEN: rewrite.name}
        snapshot = work.snapshot(summary)
        witnesses = rollbacks.after_rewrite(state, snapshot, work.reader(snapshot))
        properties = _set({CLAIM: rewrite.claim, **witnesses.properties()})
        self._publish(snapshot, [*work.updates, properties, *self._without_progress()])
        return True

    def _without_progress(self) -> list[update.TableUpdate]:
        if staging.PROGRESS not in self._state.metadata.properties:
            return []
        return [update.RemovePropertiesUpdate(removals=[staging.PROGRESS])]

    def rows_before(self, timestamp_ms: int) -> int | None:
        reader = SnapshotReader(self._begin())
        column = find_column(reader.schema, "__timestamp")
        if column is None or reader.unreadable:
            return None
        return reader.count_before(column, timestamp_ms * 1000)

    def upkeep(self) -> None:
        # After a rollback, expiry would delete the snapshot that the user has to restore.
        if self._check_rollback():
            return
        self._begin()
        if not staging.under_way(self._state):  # Any snapshot would make it begin again.
            self._maintain_files()
        if history.may_delete(self._state.metadata):
            self._expire_snapshots()
            if self._schedule.is_due(self._state.metadata.table_uuid, _ORPHAN_SWEEP_SECONDS):
                self._remove_orphans()

    def _maintain_files(self) -> None:
        if staging.staged(self._state):  # It was abandoned. A snapshot makes its files orphans.
            self._maintain(FileChanges(Operation.APPEND))
        if updates := self._without_progress():
            self._commit(updates)
        reader = SnapshotReader(self._state)
        age_ms = self._layout.row_retention_ms
        if age_ms is not None and self._maintain(rewrites.expire_rows(self._state, reader, age_ms)):
            reader = SnapshotReader(self._state)
        if witnesses := rollbacks.renewed(self._state, reader):
            self._commit([_set(witnesses.properties())])
        if snapshots.damaged_manifests(self._state):
            self._maintain(FileChanges(Operation.REPLACE))
        if not reader.unreadable:
            if self._maintain(rewrites.add_nan_counts(self._state, reader)):
                reader = SnapshotReader(self._state)
            self._maintain(rewrites.merge_files(self._state, reader))

    def _maintain(self, changes: FileChanges | None) -> bool:
        if changes:
            summary = self._carried_summary(intact=True)
            self._publish(snapshots.write_snapshot(self._state, changes, summary), [])
        return changes is not None

    def _carried_summary(self, *, intact: bool) -> dict[str, str]:
        """Return the offsets for a snapshot that moves none. `intact`: there was no rollback."""
        metadata = self._state.metadata
        summary = history.summary_of(metadata.current_snapshot())
        carried = {name: text for name, text in summary.items() if name.startswith(_OFFSETS)}
        if intact and LAST_COMMIT in metadata.properties:
            carried[LAST_COMMIT] = metadata.properties[LAST_COMMIT]
        return carried

    def _expire_snapshots(self) -> None:
        before, limit = self._state.metadata, self._layout.max_snapshots
        # S3 Tables expires by a setting that is not in the table, unless the table has its own.
        if self._state.in_s3_tables and limit is None and not expiry.states_retention(before):
            return
        if (due := expiry.due(before, int(time.time() * 1000), limit)) is None:
            return
        updates: list[update.TableUpdate] = []
        updates += (update.RemoveSnapshotRefUpdate(ref_name=name) for name in due.refs)
        if due.snapshots:
            updates.append(update.RemoveSnapshotsUpdate(snapshot_ids=due.snapshots))
        unused = history.unused_schemas(before, set(due.snapshots))
        if unused and self._catalog.removes_schemas:
            updates.append(update.RemoveSchemasUpdate(schema_ids=unused))
        self._commit(updates, before.refs.keys() - {MAIN_BRANCH})
        if not self._state.in_s3_tables:
            self._remove(history.released_files(before, self._state), "expired")

    def _remove_orphans(self) -> None:
        state, listed = self._state, []
        with self._tolerating(OSError, "list", "the"):
            listed = [] if state.in_s3_tables else history.listed_files(state)
        orphans = history.orphan_files(state, listed) + self._catalog.orphan_metadata(state, listed)
        self._remove(orphans, "stray")
        self._schedule.mark_done(state.metadata.table_uuid)

    def _remove(self, locations: Sequence[str], reason: str) -> None:
        with self._tolerating(Exception, "delete", reason):
            self._state.files.remove(locations)

    @contextlib.contextmanager
    def _tolerating(self, expected: type[Exception], verb: str, which: str) -> Iterator[None]:
        try:
            yield
        except expected as error:
            text = (
                f"could not {verb} {which} files of Iceberg table %s (%s); the table is intact, "
                f"and the next sweep tries again: check that its credentials may {verb}"
            )
            logger.warning(text, self._state.name, type(error).__name__)

    def _begin(self) -> TableState:
        """Check that the table can be written, and renew its storage credentials."""
        layouts.check_writable(self._state.metadata)
        self._state = self._catalog.renew(self._state)
        return self._state

    def _publish(self, snapshot: Snapshot, updates: Sequence[update.TableUpdate]) -> None:
        main = self._state.metadata.refs.get(MAIN_BRANCH)
        move = update.SetSnapshotRefUpdate(
            ref_name=MAIN_BRANCH,
            type=SnapshotRefType.BRANCH,
            snapshot_id=snapshot.snapshot_id,
            max_ref_age_ms=main and main.max_ref_age_ms,
            max_snapshot_age_ms=main and main.max_snapshot_age_ms,
            min_snapshots_to_keep=main and main.min_snapshots_to_keep,
        )
        try:
            self._commit([*updates, update.AddSnapshotUpdate(snapshot=snapshot), move])
        except Exception:
            # The reply may have been lost, or a proxy's repeat may have conflicted with the
            # original. If this cannot tell either, the offsets will when the table is next loaded.
            now = self._catalog.load(self._state.name)
            if now is None or now.metadata.current_snapshot_id != snapshot.snapshot_id:
                raise
            self._state = now

    def _commit(self, updates: Sequence[update.TableUpdate], refs: Iterable[str] = ()) -> None:
        """Commit on the loaded state. `refs` are those besides main that must not have moved."""
        before = self._state.metadata
        requirements: list[update.TableRequirement] = [
            update.AssertTableUUID(uuid=before.table_uuid),
            update.AssertRefSnapshotId(ref=MAIN_BRANCH, snapshot_id=before.current_snapshot_id),
            update.AssertCurrentSchemaId(current_schema_id=before.current_schema_id),
            update.AssertLastAssignedFieldId(last_assigned_field_id=before.last_column_id),
            update.AssertDefaultSpecId(default_spec_id=before.default_spec_id),
        ]
        requirements += (
            update.AssertRefSnapshotId(ref=r, snapshot_id=before.refs[r].snapshot_id) for r in refs
        )
        self._state = self._catalog.commit(self._state, requirements, updates)
        after = self._state.metadata
        deletes = after.properties.get(layouts.DELETE_OLD_METADATA, "").lower() == "true"
        if deletes and not self._state.in_s3_tables:
            logs = [{entry.metadata_file for entry in m.metadata_log} for m in (before, after)]
            self._remove(list(logs[0] - logs[1]), "expired")


def _set(properties: dict[str, str]) -> update.SetPropertiesUpdate:
    return update.SetPropertiesUpdate(updates=properties)
