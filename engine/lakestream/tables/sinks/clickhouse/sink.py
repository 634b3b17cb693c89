"""The entry point of the ClickHouse sink, which loads and creates tables."""

import pyarrow as pa

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import CommitConflict, Connection, Layout, Sink, Table, TableUnusable
from lakestream.tables.sinks.clickhouse import types
from lakestream.tables.sinks.clickhouse.ddl import check_partitions, definition
from lakestream.tables.sinks.clickhouse.offsets import OWN_PREFIX, OffsetsTable
from lakestream.tables.sinks.clickhouse.server import Server, identifier, literal, qualified
from lakestream.tables.sinks.clickhouse.state import TableState
from lakestream.tables.sinks.clickhouse.table import ClickHouseTable
from lakestream.tables.toolkit.maintenance import MaintenanceSchedule

_DAY = 86_400_000_000  # microseconds
_DAY_1900, _DAY_2300 = -25_567, 120_530
_MAX_NAME_BYTES = 1024
# Names that MergeTree keeps for columns and subcolumns of its own. It accepts a column with one of
# the last three, and then crashes when the table is read.
_RESERVED = (
    *("_row_exists", "_block_number", "_block_offset", "null"),
    *("_part_offset", "_part_granule_offset", "_distance"),
)


class ClickHouseSink(Sink):
    """Treats one ClickHouse server as a catalog, in which a namespace is a database."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._server = Server(connection.values)
        self._schedule = MaintenanceSchedule()

    def check(self) -> None:
        self._server.rows("SELECT 1")

    def load(self, name: TableIdentifier, layout: Layout) -> Table | None:
        if name.name.startswith(OWN_PREFIX):
            raise TableUnusable(f"tableIdentifier: names that start with {OWN_PREFIX} are reserved")
        state = TableState.read(self._server, name)
        # A table that seems to be missing may be on another server, and must not be made twice.
        self._server.check_single_server(at_once=state is None)
        if state is None:
            return None
        properties = self.connection.properties
        return ClickHouseTable(self._server, name, layout, properties, state, self._schedule)

    def create(self, name: TableIdentifier, schema: pa.Schema, layout: Layout, claim: str) -> Table:
        body = definition(schema, layout, claim, self.connection.properties)
        check_partitions(layout, self._server)
        # Asked first, since a user who may not create databases is refused even IF NOT EXISTS.
        query = f"SELECT 1 FROM system.databases WHERE name = {literal(name.namespace)}"
        if not self._server.rows(query):
            self._server.execute(f"CREATE DATABASE IF NOT EXISTS {identifier(name.namespace)}")
        OffsetsTable(self._server, name).create()
        self._server.execute(f"CREATE TABLE {qualified(name.namespace, name.name)} {body}")
        table = self.load(name, layout)
        if table is None or table.claim != claim:
            raise CommitConflict("the table was replaced meanwhile")
        return table

    def stored_type(self, leaf: pa.DataType) -> pa.DataType:
        if pa.types.is_timestamp(leaf):
            return types.TIMESTAMP  # without a zone, the server would show it in its own
        return pa.string() if pa.types.is_time(leaf) else leaf

    def stored_range(self, leaf: pa.DataType) -> tuple[int, int] | None:
        if self._server.holds_any_year:
            return None
        if leaf == pa.date32():
            return _DAY_1900, _DAY_2300 - 1
        return (_DAY_1900 * _DAY, _DAY_2300 * _DAY - 1) if leaf == types.TIMESTAMP else None

    def refuse_name(self, name: str) -> str | None:
        if name in _RESERVED:
            return "ClickHouse reserves that name"
        if "\0" in name or types.ESCAPED_DOT in name:
            return f"a name in ClickHouse cannot hold a NUL, or {types.ESCAPED_DOT}"
        if len(name.encode()) > _MAX_NAME_BYTES:
            return f"a name in ClickHouse has at most {_MAX_NAME_BYTES} bytes"
        return None

    def close(self) -> None:
        self._server.close()
