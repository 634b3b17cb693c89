"""Reads what the server says of a table: its engine, its comment and its columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import pyarrow as pa

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import TableUnusable
from lakestream.tables.sinks.clickhouse import ddl, types
from lakestream.tables.sinks.clickhouse.ddl import DELETED, VERSION, TableComment
from lakestream.tables.sinks.clickhouse.server import Server, literal


class Column(NamedTuple):
    """A row of `system.columns`."""

    name: str
    type: str
    comment: str
    default_kind: str
    is_in_sorting_key: str  # "1" or "0"


@dataclass(frozen=True)
class TableState:
    """A table as the server describes it."""

    uuid: str
    engine: str
    engine_full: str
    comment: str
    columns: list[Column]

    @classmethod
    def read(cls, server: Server, name: TableIdentifier) -> Self | None:
        database, table = literal(name.namespace), literal(name.name)
        found = server.rows(
            "SELECT uuid, engine, engine_full, comment, ("
            " SELECT arrayMap(c -> c.2, arraySort(groupArray((position,"
            " [name, type, comment, default_kind, toString(is_in_sorting_key)]))))"
            f" FROM system.columns WHERE database = {database} AND table = {table}"
            f") FROM system.tables WHERE database = {database} AND name = {table}"
        )
        if not found:
            return None
        uuid, engine, engine_full, comment, columns = found[0]
        return cls(uuid, engine, engine_full, comment, [Column(*column) for column in columns])

    @cached_property
    def own_comment(self) -> TableComment | None:
        return TableComment.read(self.comment)

    @property
    def ttl(self) -> str:
        return ddl.ttl_of(self.engine_full)

    @property
    def replacing(self) -> bool:
        versioned = f"{VERSION}, {DELETED})" in self.engine_full
        return versioned and self.engine.endswith("ReplacingMergeTree")

    @property
    def fence(self) -> str | None:
        ephemeral = (column.name for column in self.columns if column.default_kind == "EPHEMERAL")
        return next((name for name in ephemeral if name.startswith(ddl.FENCE_PREFIX)), None)

    @property
    def sorting_key(self) -> list[str]:
        return [types.field_name(c.name) for c in self.columns if c.is_in_sorting_key == "1"]

    @cached_property
    def schema(self) -> pa.Schema:
        """A column that the server computes, or whose type has no equal here, is left out."""
        fields = [
            types.parse(column.name, column.type, column.comment)
            for column in self.columns
            if column.name not in (VERSION, DELETED) and column.default_kind in ("", "DEFAULT")
        ]
        return pa.schema(field for field in fields if field is not None)

    def check_free(self, name: str) -> None:
        """Raise if a name that the schema lacks is that of a column all the same."""
        if any(types.field_name(column.name) == name for column in self.columns):
            raise TableUnusable(
                f"the column {name!r} is computed, or of a type that cannot be written"
            )
