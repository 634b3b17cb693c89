"""Commits pinned objects to a table of the built-in Iceberg catalog.

The pins say what the table has. Each snapshot bears a digest of them, so one that a recovery has
outdated is noticed, and written again from the pins.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
from pyiceberg.conversions import to_bytes
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table import update
from pyiceberg.table.name_mapping import MappedField, NameMapping
from pyiceberg.table.snapshots import Operation
from pyiceberg.typedef import Record
from pyiceberg.types import IntegerType, LongType

from lakestream.api.pins import Pin
from lakestream.api.policy import PartitionField, TableIdentifier, Transform
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log.pins import PinChange
from lakestream.records import arrow
from lakestream.tables.sink import Layout, Offsets
from lakestream.tables.sinks.iceberg import history, snapshots
from lakestream.tables.sinks.iceberg.catalogs.builtin import BuiltInCatalog
from lakestream.tables.sinks.iceberg.files import ClusterFiles
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from lakestream.tables.sinks.iceberg.snapshots import FileChanges
from lakestream.tables.sinks.iceberg.state import TableState
from lakestream.tables.sinks.iceberg.table import _OFFSETS, _ORPHAN_SWEEP_SECONDS, IcebergTable
from lakestream.tables.state import digest
from lakestream.tables.toolkit.files import ClusterConnection

# No file has this column. Readers take it from the file's partition value, and PyIceberg does that
# only for a column that may be null.
PARTITION = pa.field("partition", pa.int32())
STORED = ("offset", "timestamp", "key", "value", "headers")
SCHEMA = pa.schema([PARTITION, *map(arrow.SCHEMA.field, STORED)])
PARTITION_BY = (PartitionField(PARTITION.name, Transform.IDENTITY),)

_NAME_MAPPING = "schema.name-mapping.default"
_PINS = "lakestream.pins"
# The files' other columns are mapped to ids that no column has, as some readers need an id for all.
_UNUSED_ID = 1_000_000
# The vectorized reader of older Iceberg releases for Spark fails on delta-encoded integers.
_PROPERTIES = {"read.parquet.vectorization.enabled": "false"}


class ZeroCopySink(IcebergSink):
    """The built-in catalog's sink, for the time of one attempt on a zero-copy table."""

    def __init__(self, shared: IcebergSink) -> None:
        connection = shared.connection
        assert isinstance(connection, ClusterConnection)
        super().__init__(replace(connection, properties={**_PROPERTIES, **connection.properties}))
        self._schedule = shared._schedule

    def _table(self, state: TableState, layout: Layout) -> "ZeroCopyTable":
        properties = self.connection.properties
        return ZeroCopyTable(self._catalog, state, layout, properties, self._schedule)


class ZeroCopyTable(IcebergTable):
    """An Iceberg table that writes no data file, and deletes none. Its methods block."""

    @property
    def name(self) -> TableIdentifier:
        return self._state.name

    def shows(self, pins: Collection[Pin]) -> bool:
        """Says whether the current snapshot can be read, and has just these files."""
        current = self._state.metadata.current_snapshot()
        try:
            snapshots.manifests_of(self._state.files, current)
        except snapshots.MISSING:
            return False
        return history.summary_of(current).get(_PINS, _digest(())) == _digest(pins)

    def change_files(
        self,
        operation: Operation,
        lease: Lease,
        before: Collection[Pin],
        added: Sequence[Pin],
        dropped: Collection[Pin] = (),
        offsets: tuple[str, Offsets] | None = None,
    ) -> list[Pin]:
        """Commits a snapshot with its pins, and returns the table's files after it.

        `offsets` are a source and how far the table has then come in it.
        """
        gone = {pin.key for pin in dropped}
        after = [*(pin for pin in before if pin.key not in gone), *added]
        changes = FileChanges(operation, self._data_files(added), set(self._data_files(dropped)))
        self._commit_pins(changes, PinChange(lease, added, gone), after, offsets)
        return after

    def restate(self, lease: Lease, pins: Collection[Pin], offsets: tuple[str, Offsets]) -> None:
        """Puts one snapshot of these files in the place of all, which may name lost ones."""
        changes = FileChanges(Operation.OVERWRITE, self._data_files(pins), from_empty=True)
        outdated = [snapshot.snapshot_id for snapshot in self._state.metadata.snapshots]
        self._commit_pins(changes, PinChange(lease), pins, offsets)
        self._commit([update.RemoveSnapshotsUpdate(snapshot_ids=outdated)])

    def upkeep(self) -> None:
        """Expires snapshots, which releases their pins, and removes unused metadata files."""
        metadata = self._begin().metadata
        if history.may_delete(metadata):
            self._expire_snapshots()
            if self._schedule.is_due(metadata.table_uuid, _ORPHAN_SWEEP_SECONDS):
                self._remove_orphans()

    def _carried_summary(self, *, intact: bool) -> dict[str, str]:
        summary = history.summary_of(self._state.metadata.current_snapshot())
        return super()._carried_summary(intact=intact) | {_PINS: summary.get(_PINS, _digest(()))}

    def _commit_pins(
        self,
        changes: FileChanges,
        change: PinChange,
        after: Collection[Pin],
        offsets: tuple[str, Offsets] | None,
    ) -> None:
        state, catalog, moved = self._begin(), self._catalog, {}
        assert isinstance(catalog, BuiltInCatalog)
        if offsets:
            source, ends = offsets
            moved[_OFFSETS + source] = json.dumps(dict(sorted(ends.items())), separators=(",", ":"))
        summary = self._carried_summary(intact=False) | moved | {_PINS: _digest(after)}
        snapshot = snapshots.write_snapshot(state, changes, summary)
        properties = update.SetPropertiesUpdate(updates={**moved, _NAME_MAPPING: self._mapping()})
        self._catalog = catalog.pinning(change)
        try:
            self._publish(snapshot, [properties])
        finally:
            self._catalog = catalog

    def _mapping(self) -> str:
        """Compacted objects have no field ids, so readers find the columns by name."""
        columns = self._state.metadata.schema().name_mapping
        others = (name for name in arrow.SCHEMA.names if name not in STORED)
        unused = (
            MappedField.model_validate({"field-id": field_id, "names": [name]})
            for field_id, name in enumerate(others, _UNUSED_ID)
        )
        stored = (field for field in columns if PARTITION.name not in field.names)
        return NameMapping([*stored, *unused]).model_dump_json()

    def _data_files(self, pins: Iterable[Pin]) -> list[DataFile]:
        metadata, files = self._state.metadata, self._state.files
        assert isinstance(files, ClusterFiles)
        bounded = [metadata.schema().find_field(n) for n in (PARTITION.name, "offset", "timestamp")]

        def bounds(*values: int) -> dict[int, bytes]:
            typed = zip(bounded, (IntegerType(), LongType(), LongType()), values, strict=True)
            return {field.field_id: to_bytes(kind, value) for field, kind, value in typed}

        def described(pin: Pin) -> DataFile:
            entry = pin.entry
            file = DataFile.from_args(
                content=DataFileContent.DATA,
                file_path=files.location(pin.key),
                file_format=FileFormat.PARQUET,
                file_size_in_bytes=entry.stored_size,
                partition=Record(pin.partition),
                record_count=entry.records,
                value_counts={field.field_id: entry.records for field in bounded},
                null_value_counts={field.field_id: 0 for field in bounded},
                lower_bounds=bounds(pin.partition, pin.min_offset, pin.min_timestamp),
                upper_bounds=bounds(pin.partition, pin.max_offset, entry.max_timestamp),
            )
            file.spec_id = metadata.default_spec_id
            return file

        return [described(pin) for pin in pins]


def _digest(pins: Iterable[Pin]) -> str:
    return digest(sorted(pin.key for pin in pins))
