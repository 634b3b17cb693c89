"""The built-in catalog, which keeps pointers in the cluster's database and files in its bucket.

A commit writes a metadata file, then swaps the table's pointer if it is still at the file that the
commit built on. That check is stronger than any Iceberg requirement, so those are ignored. The
pins of a zero-copy table change in the same transaction.
"""

import copy
import io
import re
import uuid
from collections.abc import Sequence

from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil, new_table_metadata

from lakestream.api.errors import MissingObject
from lakestream.api.policy import TableIdentifier
from lakestream.metadata.log.pins import PinChange
from lakestream.tables.sink import CommitConflict, TableUnusable
from lakestream.tables.sinks.iceberg import history, sql
from lakestream.tables.sinks.iceberg.catalogs import sql as commits
from lakestream.tables.sinks.iceberg.files import PREFIX, ClusterFiles, wait_on
from lakestream.tables.sinks.iceberg.state import CLAIM, NewTable, Requirements, TableState, Updates
from lakestream.tables.sinks.iceberg.updates import apply_updates
from lakestream.tables.toolkit.claim import read_claim
from lakestream.tables.toolkit.files import ClusterConnection

_VERSIONED = re.compile(r"/(\d+)-[0-9a-f-]{36}\.metadata\.json$")


class BuiltInCatalog:
    """Implements `state.Catalog` on the cluster's own stores."""

    removes_schemas = True

    def __init__(self, connection: ClusterConnection) -> None:
        self._store = connection.metadata
        self._loop = connection.loop
        self._files = ClusterFiles(connection)
        self.pins: PinChange | None = None

    def pinning(self, change: PinChange) -> "BuiltInCatalog":
        """Return the catalog for one commit, whose snapshot makes this change of pinned files."""
        catalog = copy.copy(self)
        catalog.pins = change
        return catalog

    def check(self) -> None:
        wait_on(self._loop, self._store.read(sql.find, "", ""))

    def load(self, name: TableIdentifier) -> TableState | None:
        pointer = wait_on(self._loop, self._store.read(sql.find, name.namespace, name.name))
        if pointer is None:
            return None
        try:
            return self._read(name, self._files.location(pointer.metadata_key))
        except MissingObject:
            return self._recover_pointer(name, pointer.metadata_key)

    def _read(self, name: TableIdentifier, location: str) -> TableState:
        metadata = TableMetadataUtil.parse_raw(self._files.read(location).decode())
        return TableState(name, metadata, location, self._files)

    def _recover_pointer(self, name: TableIdentifier, key: str) -> TableState | None:
        """Repair the pointer of a restored database, whose metadata file has since been deleted.

        Any later version holds rows and offsets that agree, so the newest takes its place. A
        zero-copy table then finds that it differs from its pins, and goes back to those.
        """
        lost = self._files.location(key)
        listed = self._files.list(lost.rpartition("/")[0])
        version, newest = max(((_version(path) or 0, path) for path in listed), default=(0, ""))
        if version <= (_version(lost) or 0):
            raise MissingObject(key)
        state = self._read(name, newest)
        swap = self._store.write(sql.swap, key, self._pointer(state), watermark=False)
        return state if wait_on(self._loop, swap) else self.load(name)

    def create(self, name: TableIdentifier, table: NewTable) -> TableState:
        table_id = uuid.uuid4()
        # The folder only hints at the name; the id keeps it apart from every other.
        hints = [re.sub(r"[^A-Za-z0-9_-]", "_", part)[:64] for part in (name.namespace, name.name)]
        location = self._files.location(f"{PREFIX}{hints[0]}/{hints[1]}-{table_id.hex[-12:]}")
        schema, spec, order, properties = table
        metadata = new_table_metadata(schema, spec, order, location, properties, table_id)
        state = self._write_metadata(name, metadata, 0)
        insert = self._store.write(commits.create, self._pointer(state), watermark=False)
        if not wait_on(self._loop, insert):
            self._files.remove([state.metadata_location])
            raise CommitConflict("the table exists")
        return state

    def commit(self, state: TableState, requirements: Requirements, updates: Updates) -> TableState:
        metadata = apply_updates(state.metadata, state.metadata_location, updates)
        pinning = self._pinning(state.metadata, metadata)
        version = _version(state.metadata_location) or 0
        after = self._write_metadata(state.name, metadata, version + 1)
        move = self._files.key(state.metadata_location), self._pointer(after), pinning
        # A restore that undoes the publication of an object must be noticed, as for a merge.
        publishes = bool(self.pins and not all(pin.shared for pin in self.pins.added))
        if not wait_on(self._loop, self._store.write(commits.swap, *move, watermark=publishes)):
            raise CommitConflict("the table was changed by another writer")
        return after

    def renew(self, state: TableState) -> TableState:
        return state

    def orphan_metadata(self, state: TableState, locations: Sequence[str]) -> list[str]:
        current = _version(state.metadata_location) or 0
        return [path for path in locations if (v := _version(path)) is not None and v <= current]

    def close(self) -> None:
        pass

    def _pinning(self, before: TableMetadata, after: TableMetadata) -> commits.Pinning:
        was, now = _zero_copy_generation(before), _zero_copy_generation(after)
        summary = history.summary_of(after.current_snapshot())
        if was not in (None, now) and int(summary.get("total-data-files", 0)):
            raise TableUnusable("zeroCopy: the table has its stream's files, and takes no others")
        kept = {snapshot.snapshot_id for snapshot in after.snapshots}
        expires = any(snapshot.snapshot_id not in kept for snapshot in before.snapshots)
        oldest = min(map(history.sequence_of, after.snapshots)) if expires else None
        # A copy has pins only if its pointer was recovered past the rebuild that made it one.
        drops_all = was != now or (now is None and expires)
        return commits.Pinning(after.next_sequence_number() - 1, self.pins, drops_all, oldest)

    def _write_metadata(
        self, name: TableIdentifier, metadata: TableMetadata, version: int
    ) -> TableState:
        location = f"{metadata.location}/metadata/{version:05d}-{uuid.uuid4()}.metadata.json"
        self._files.write(location, io.BytesIO(metadata.model_dump_json().encode()))
        return TableState(name, metadata, location, self._files)

    def _pointer(self, state: TableState) -> sql.Pointer:
        claim = read_claim(state.metadata.properties.get(CLAIM))
        stream = (claim.namespace, claim.topic) if claim else ("", "")
        key = self._files.key(state.metadata_location)
        return sql.Pointer(state.name.namespace, state.name.name, key, *stream)


def _zero_copy_generation(metadata: TableMetadata) -> str | None:
    claim = read_claim(metadata.properties.get(CLAIM))
    return claim.generation if claim and claim.zero_copy else None


def _version(location: str) -> int | None:
    match = _VERSIONED.search(location)
    return int(match[1]) if match else None
