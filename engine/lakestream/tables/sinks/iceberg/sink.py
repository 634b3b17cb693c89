"""Opens, creates and replaces Iceberg tables."""

from __future__ import annotations

import pyarrow as pa

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import Layout, Sink, Table
from lakestream.tables.sinks.iceberg.builtin import BuiltInCatalog
from lakestream.tables.sinks.iceberg.external import ExternalCatalog
from lakestream.tables.sinks.iceberg.layout import (
    AT_CREATION,
    ORIGIN,
    declared_properties,
    partition_spec,
    sort_order,
)
from lakestream.tables.sinks.iceberg.schema import to_iceberg
from lakestream.tables.sinks.iceberg.state import CLAIM, Catalog, State
from lakestream.tables.sinks.iceberg.table import IcebergTable
from lakestream.tables.toolkit import files as lakehouse


class IcebergSink(Sink):
    def __init__(self, connection: lakehouse.ClusterConnection) -> None:
        super().__init__(connection)
        self._catalog: Catalog = (ExternalCatalog if connection.values else BuiltInCatalog)(
            connection
        )
        self._chores = lakehouse.Chores()

    def check(self) -> None:
        self._catalog.check()

    def load(self, name: TableIdentifier, layout: Layout) -> IcebergTable | None:
        state = self._catalog.load(name)
        return self._table(state, layout) if state else None

    def create(self, name: TableIdentifier, schema: pa.Schema, layout: Layout, claim: str) -> Table:
        columns = to_iceberg(schema, layout.key)
        properties = declared_properties(layout, self.connection.properties)
        state = self._catalog.create(
            name,
            columns,
            partition_spec(layout, columns, None),
            sort_order(layout, columns),
            {**AT_CREATION, **properties, "format-version": "2", ORIGIN: "created", CLAIM: claim},
        )
        return self._table(state, layout)

    def refuse_name(self, name: str) -> str | None:
        return None if name else "an Iceberg column needs a name"

    def close(self) -> None:
        self._catalog.close()

    def _table(self, state: State, layout: Layout) -> IcebergTable:
        return IcebergTable(self._catalog, state, layout, self.connection.properties, self._chores)
