"""The entry point of the Iceberg sink, which loads and creates tables."""

import pyarrow as pa

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import Layout, Sink, Table
from lakestream.tables.sinks.iceberg import layout as layouts
from lakestream.tables.sinks.iceberg.catalogs.builtin import BuiltInCatalog
from lakestream.tables.sinks.iceberg.catalogs.external import ExternalCatalog
from lakestream.tables.sinks.iceberg.schema import to_iceberg
from lakestream.tables.sinks.iceberg.state import CLAIM, Catalog, NewTable, TableState
from lakestream.tables.sinks.iceberg.table import IcebergTable
from lakestream.tables.toolkit.files import ClusterConnection
from lakestream.tables.toolkit.maintenance import MaintenanceSchedule


class IcebergSink(Sink):
    """Writes to the external catalog that the connection names, or else to the built-in one."""

    def __init__(self, connection: ClusterConnection) -> None:
        super().__init__(connection)
        catalog = ExternalCatalog if connection.values else BuiltInCatalog
        self._catalog: Catalog = catalog(connection)
        self._schedule = MaintenanceSchedule()

    def check(self) -> None:
        self._catalog.check()

    def load(self, name: TableIdentifier, layout: Layout) -> IcebergTable | None:
        state = self._catalog.load(name)
        return self._table(state, layout) if state else None

    def create(self, name: TableIdentifier, schema: pa.Schema, layout: Layout, claim: str) -> Table:
        columns = to_iceberg(schema, layout.key)
        declared = layouts.declared_properties(layout, self.connection.properties)
        own = {"format-version": "2", layouts.ORIGIN: "created", CLAIM: claim}
        spec = layouts.partition_spec(layout, columns, None)
        order = layouts.sort_order(layout, columns)
        table = NewTable(columns, spec, order, layouts.AT_CREATION | declared | own)
        return self._table(self._catalog.create(name, table), layout)

    def stored_type(self, leaf: pa.DataType) -> pa.DataType:
        # Spark cannot read a table that has a column of Iceberg's type `time`.
        return pa.string() if pa.types.is_time(leaf) else leaf

    def hinted_type(self, leaf: pa.DataType) -> pa.DataType:
        return leaf

    def refuse_name(self, name: str) -> str | None:
        return None if name else "an Iceberg column needs a name"

    def close(self) -> None:
        self._catalog.close()

    def _table(self, state: TableState, layout: Layout) -> IcebergTable:
        properties = self.connection.properties
        return IcebergTable(self._catalog, state, layout, properties, self._schedule)
