"""Manages a table's spares: the tables that are made to be exchanged with it, or to be read from.

A spare also serves as a lock. Each worker makes or renames its own, drops those of all others, and
only then checks the table. So one that stalls after its check has lost its spare before a
successor can go on.
"""

import secrets
from hashlib import sha256

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sinks.clickhouse.offsets import OWN_PREFIX
from lakestream.tables.sinks.clickhouse.server import Server, literal, qualified


class Spares:
    """The spares of one table."""

    def __init__(self, server: Server, table: TableIdentifier) -> None:
        self._server, self._database = server, table.namespace
        self.prefix = f"{OWN_PREFIX}spare_{sha256(table.name.encode()).hexdigest()[:24]}_"

    def new_name(self, group: str = "") -> str:
        return self.prefix + group + secrets.token_hex(8)

    def sql(self, name: str) -> str:
        return qualified(self._database, name)

    def names(self, group: str = "") -> list[str]:
        found = self._server.rows(
            f"SELECT name FROM system.tables WHERE database = {literal(self._database)}"
            f" AND startsWith(name, {literal(self.prefix + group)})"
        )
        return [name for (name,) in found]

    def drop_all(self, but: str | None = None) -> None:
        """Drop the spares, but none whose name begins with `but`."""
        for name in self.names():
            if but is None or not name.startswith(but):
                self.drop(name)

    def drop(self, name: str) -> None:
        self._server.execute(f"DROP TABLE IF EXISTS {self.sql(name)}", max_table_size_to_drop=0)
