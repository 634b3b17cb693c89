"""A sink without tables, which gives values the types that they have before they are stored."""

import pyarrow as pa

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import Connection, Layout, Sink, Table, TableUnusable


class _PlainSink(Sink):
    def check(self) -> None:
        pass

    def load(self, name: TableIdentifier, layout: Layout) -> Table | None:
        return None

    def create(self, name: TableIdentifier, schema: pa.Schema, layout: Layout, claim: str) -> Table:
        raise TableUnusable("this sink has no tables")


PLAIN = _PlainSink(Connection("", {}, {}))
