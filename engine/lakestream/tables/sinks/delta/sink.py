"""The entry point of the Delta sink, which loads and creates tables by path."""

import deltalake
import pyarrow as pa

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import Layout, Sink, Table
from lakestream.tables.sinks.delta.history import commit_options
from lakestream.tables.sinks.delta.layout import (
    CLAIM,
    initial_properties,
    null_partitions,
    partition_columns,
)
from lakestream.tables.sinks.delta.storage import TableStorage, storage_at, translated_errors
from lakestream.tables.sinks.delta.table import LAST_COMMIT, DeltaTable
from lakestream.tables.toolkit.files import ClusterConnection, check_folder_names
from lakestream.tables.toolkit.maintenance import MaintenanceSchedule

PREFIX = "tables/delta"


class DeltaSink(Sink):
    """Keeps each Delta table at <warehouse>/<namespace>/<name>."""

    def __init__(self, connection: ClusterConnection) -> None:
        super().__init__(connection)
        self._schedule = MaintenanceSchedule()
        self._own_warehouse = f"{connection.storage_url.rstrip('/')}/{PREFIX}"

    def check(self) -> None:
        self._storage(TableIdentifier(namespace="lakestream", name="check")).open()

    def load(self, name: TableIdentifier, layout: Layout) -> DeltaTable | None:
        storage = self._storage(name)
        handle = storage.open()
        return self._wrap(storage, handle, layout) if handle else None

    def create(self, name: TableIdentifier, schema: pa.Schema, layout: Layout, claim: str) -> Table:
        storage = self._storage(name)
        handle = self._create_at(storage, schema, layout, {CLAIM: claim})
        return self._wrap(storage, handle, layout)

    def stored_type(self, leaf: pa.DataType) -> pa.DataType:
        return pa.string() if pa.types.is_time(leaf) else leaf

    def refuse_name(self, name: str) -> str | None:
        return None if name else "a Delta column needs a name"

    def refuse_values(
        self, rows: pa.Table, layout: Layout
    ) -> list[tuple[str, pa.ChunkedArray, str]]:
        return null_partitions(rows, [field.column for field in layout.partition_by])

    def _storage(self, name: TableIdentifier) -> TableStorage:
        check_folder_names(name.namespace, name.name)
        values = self.connection.values
        warehouse = values.get("warehouse", self._own_warehouse).rstrip("/")
        return storage_at(f"{warehouse}/{name.namespace}/{name.name}", values)

    def _wrap(self, at: TableStorage, handle: deltalake.DeltaTable, layout: Layout) -> DeltaTable:
        return DeltaTable(lambda: at, handle, layout, self.connection.properties, self._schedule)

    def _create_at(
        self, storage: TableStorage, schema: pa.Schema, layout: Layout, own: dict[str, str]
    ) -> deltalake.DeltaTable:
        """Create an empty table in one commit, with `own` added to its properties."""
        with translated_errors():
            partitions = partition_columns(layout, schema)
            initial = initial_properties({}, layout, self.connection.properties)
            handle = deltalake.DeltaTable.create(
                storage.uri,
                schema,
                mode="error",
                partition_by=partitions or None,
                configuration=initial | own,
                storage_options=dict(storage.options),
                raise_if_key_not_exists=False,
                **commit_options({LAST_COMMIT: 0}),
            )
            storage.make_durable(0, handle.version())
        return handle
