"""An Iceberg table that receives a stream.

Invariants:
- Every commit asserts the table, snapshot, schema and spec it builds on, and is sent once.
- Offsets are written with the rows, both to the snapshot's summary and to the table's properties.
  The properties outlive the snapshots; comparing the two shows a rollback.
- A keyed table deletes by position, with at most one delete file of ours for each data file.
"""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from pyiceberg.table import update
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Operation, ancestors_of

from lakestream.tables import sink
from lakestream.tables.iceberg import history, rewrites, snapshots
from lakestream.tables.iceberg.contents import Contents
from lakestream.tables.iceberg.layout import (
    DELETE_OLD_METADATA,
    check_writable,
    rearrangement,
    use_schema,
)
from lakestream.tables.iceberg.schema import find_column, to_arrow, to_iceberg
from lakestream.tables.iceberg.snapshots import Edit
from lakestream.tables.iceberg.state import CLAIM, Catalog, State
from lakestream.tables.iceberg.writer import Writer
from lakestream.tables.lakehouse import Chores
from lakestream.tables.matching import KeySet
from lakestream.tables.ordering import newest_rows
from lakestream.tables.sink import Change, Layout, Offsets, Step, TableUnusable

log = logging.getLogger(__name__)

_OFFSETS = "lakestream.offsets."  # and the source
_ADVANCE = "lakestream.sequence-number"  # of the last snapshot that moved an offset
_SWEEP_SECONDS = 6 * 3600


class IcebergTable(sink.Table):
    def __init__(
        self,
        catalog: Catalog,
        state: State,
        layout: Layout,
        properties: Mapping[str, str],
        chores: Chores,
    ) -> None:
        self._catalog = catalog
        self._state = state
        self._layout = layout
        self._properties = properties
        self._chores = chores

    @property
    def schema(self) -> pa.Schema:
        return to_arrow(self._state.metadata.schema())

    @property
    def claim(self) -> str | None:
        return self._state.metadata.properties.get(CLAIM)

    def set_claim(self, claim: str) -> None:
        # With a snapshot, so that whoever loaded the table under the old claim conflicts.
        self._begin()
        self._snapshot(Edit(Operation.APPEND), self._carried_offsets(), [_set({CLAIM: claim})])

    def offsets(self, source: str, partitions: int) -> Offsets:
        metadata = self._state.metadata
        if self._rolled_back():
            raise TableUnusable(
                "the table was rolled back or replaced, and no longer holds rows that were "
                f"committed: restore the snapshot with sequence number "
                f"{metadata.properties[_ADVANCE]}, or set a new rebuildToken"
            )
        name = _OFFSETS + source
        summaries = (s.summary for s in ancestors_of(metadata.current_snapshot(), metadata))
        text = metadata.properties.get(name) or next(
            (found for summary in summaries if summary and (found := summary.get(name))), "{}"
        )
        return {int(partition): offset for partition, offset in json.loads(text).items()}

    def _rolled_back(self) -> bool:
        metadata = self._state.metadata
        if _ADVANCE not in metadata.properties:
            return False
        advance = int(metadata.properties[_ADVANCE])
        for snapshot in ancestors_of(metadata.current_snapshot(), metadata):
            if (snapshot.sequence_number or 0) <= advance:
                return snapshot.sequence_number != advance
        # The line ends early. Either that snapshot has expired, or it is no ancestor.
        tagged = {ref.snapshot_id for ref in metadata.refs.values()}
        return metadata.current_snapshot_id is None or any(
            s.sequence_number == advance and s.snapshot_id not in tagged for s in metadata.snapshots
        )

    def arrange(self) -> None:
        metadata = self._state.metadata
        if updates := rearrangement(metadata, metadata.schema(), self._layout, self._properties):
            self._begin()
            self._commit(updates)

    def evolve(self, steps: Sequence[Step], schema: pa.Schema) -> None:
        metadata = self._begin().metadata
        evolved = to_iceberg(
            schema, self._layout.key, metadata.schema(), metadata.last_column_id, steps
        )
        manifests = snapshots.manifests_of(self._state.files, metadata.current_snapshot())
        specs = {metadata.default_spec_id, *(m.partition_spec_id for m in manifests)}
        needed = {field.source_id for spec in specs for field in metadata.specs()[spec].fields}
        needed |= {field.source_id for field in metadata.sort_order().fields}
        for field_id in needed - evolved.field_ids:
            raise TableUnusable(
                f"evolution.dropColumn: the table's files are partitioned or sorted by column "
                f"{metadata.schema().find_column_name(field_id)!r}; set a new rebuildToken"
            )
        if updates := use_schema(metadata, evolved):
            self._commit(updates)

    def replace(self, schema: pa.Schema, layout: Layout, claim: str) -> None:
        """Empty the table and give it a new schema, layout and claim, in one commit."""
        metadata, self._layout = self._begin().metadata, layout
        # A column keeps its id only with its type: older snapshots are still read by it.
        changed = [sink.DropColumn((old.name,)) for old in self.schema if old not in list(schema)]
        fresh = to_iceberg(
            schema, self._layout.key, metadata.schema(), metadata.last_column_id, changed
        )
        updates = use_schema(metadata, fresh)
        updates += rearrangement(metadata, fresh, self._layout, self._properties, whole=True)
        if stale := [k for k in metadata.properties if k == _ADVANCE or k.startswith(_OFFSETS)]:
            updates.append(update.RemovePropertiesUpdate(removals=stale))
        after = update.update_table_metadata(metadata, tuple(updates))
        edit = Edit(Operation.DELETE, from_empty=True)
        self._snapshot(edit, {}, [*updates, _set({CLAIM: claim})], after.current_schema_id)

    def commit(self, change: Change) -> None:
        writer = Writer(self._begin())
        edit = Edit(Operation.APPEND)
        if key := list(self._layout.key):
            keys = change.rows.select(key)
            if change.deletes is not None:
                keys = pa.concat_tables([keys, change.deletes.select(key).cast(keys.schema)])
            self._delete(keys, writer, edit)
        if edit.added or edit.removed:
            edit.operation = Operation.OVERWRITE if change.rows.num_rows else Operation.DELETE
        edit.added += writer.rows(change.rows)
        end = json.dumps(dict(sorted(change.end.items())), separators=(",", ":"))
        notes = {_OFFSETS + change.source: end}
        sequence = str(self._state.metadata.next_sequence_number())
        self._snapshot(edit, notes, [_set({**notes, _ADVANCE: sequence})])

    def _delete(self, keys: pa.Table, writer: Writer, edit: Edit) -> None:
        contents = Contents(self._state)
        for file, positions in contents.find(keys):
            before = contents.deleted(file)
            after = np.union1d(before, positions)
            if len(after) == len(before):
                continue
            edit.removed.update(contents.delete_files(file))
            if len(after) == file.record_count:
                edit.removed.add(file)
            else:
                edit.added.append(writer.deletes(file, after))

    def lookup(self, keys: pa.Table) -> pa.Table:
        contents, wanted = Contents(self._begin()), KeySet(keys)
        pieces = (piece for file, _ in contents.find(keys) for piece in contents.rows(file))
        found = [piece.filter(wanted.holds(piece)) for piece in pieces]
        return pa.concat_tables([self.schema.empty_table(), *found])

    def newest(self, limit: int) -> pa.Table:
        contents, best = Contents(self._state), self.schema.empty_table()
        column = find_column(contents.schema, "__timestamp")
        latest = {}
        for file in contents.files:
            bound = contents.bounds(file, column.field_id)[1] if column else None
            latest[file] = float("inf") if bound is None else bound
        for file in sorted(latest, key=latest.__getitem__, reverse=True):
            if best.num_rows >= limit:
                last = best["__timestamp"][-1].value if column and limit else float("inf")
                if last is not None and latest[file] < last:
                    break
            best = newest_rows(best, contents.rows(file), limit)
        return best

    def upkeep(self) -> None:
        # Expiry would erase both the evidence of a rollback and the way back.
        if self._rolled_back():
            return
        contents = Contents(self._begin())
        if (retention := self._layout.row_retention_ms) is not None and self._rewrite(
            rewrites.expire_rows(self._state, contents, retention)
        ):
            contents = Contents(self._state)
        if not contents.unreadable:
            self._rewrite(rewrites.merge_files(self._state, contents))
        if history.may_delete(self._state.metadata):
            self._expire()
            if self._chores.is_due(self._state.metadata.table_uuid, _SWEEP_SECONDS):
                self._sweep()

    def _rewrite(self, edit: Edit | None) -> bool:
        if edit:
            self._snapshot(edit, self._carried_offsets(), [])
        return edit is not None

    def _carried_offsets(self) -> dict[str, str]:
        current = self._state.metadata.current_snapshot()
        notes = current.summary.additional_properties if current and current.summary else {}
        return {name: text for name, text in notes.items() if name.startswith(_OFFSETS)}

    def _expire(self) -> None:
        before, now_ms = self._state.metadata, int(time.time() * 1000)
        if expired := history.expired_snapshots(before, now_ms, self._layout.max_snapshots):
            updates: list[update.TableUpdate] = [update.RemoveSnapshotsUpdate(snapshot_ids=expired)]
            if self._catalog.removes_schemas and (
                unused := history.unused_schemas(before, expired)
            ):
                updates.append(update.RemoveSchemasUpdate(schema_ids=unused))
            self._commit(updates)
            self._remove(history.released_files(before, self._state), "expired")

    def _sweep(self) -> None:
        state = self._state
        strays = history.unreferenced_files(state)
        settled = [location for location in strays if state.is_settled(location)]
        self._remove(settled + self._catalog.stray_metadata(state, strays), "stray")
        self._chores.done(state.metadata.table_uuid)

    def _remove(self, locations: Sequence[str], reason: str) -> None:
        try:
            self._state.files.remove(locations)
        except Exception as error:
            log.warning(
                "could not delete %s files of Iceberg table %s (%s); the table is intact, and "
                "the next sweep tries again: check that its credentials may delete",
                reason,
                self._state.name,
                type(error).__name__,
            )

    def _begin(self) -> State:
        check_writable(self._state.metadata)
        self._state = self._catalog.renew(self._state)
        return self._state

    def _snapshot(
        self,
        edit: Edit,
        notes: Mapping[str, str],
        updates: Sequence[update.TableUpdate],
        schema_id: int | None = None,
    ) -> None:
        snapshot = snapshots.write_snapshot(self._state, edit, notes)
        if schema_id is not None:
            snapshot = snapshot.model_copy(update={"schema_id": schema_id})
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

    def _commit(self, updates: Sequence[update.TableUpdate]) -> None:
        before = self._state.metadata
        requirements: list[update.TableRequirement] = [
            update.AssertTableUUID(uuid=before.table_uuid),
            update.AssertRefSnapshotId(ref=MAIN_BRANCH, snapshot_id=before.current_snapshot_id),
            update.AssertCurrentSchemaId(current_schema_id=before.current_schema_id),
            update.AssertLastAssignedFieldId(last_assigned_field_id=before.last_column_id),
            update.AssertDefaultSpecId(default_spec_id=before.default_spec_id),
        ]
        self._state = self._catalog.commit(self._state, requirements, updates)
        after = self._state.metadata
        if after.properties.get(DELETE_OLD_METADATA, "").lower() == "true":
            logs = [{entry.metadata_file for entry in m.metadata_log} for m in (before, after)]
            self._remove(list(logs[0] - logs[1]), "expired")


def _set(properties: dict[str, str]) -> update.SetPropertiesUpdate:
    return update.SetPropertiesUpdate(updates=properties)
