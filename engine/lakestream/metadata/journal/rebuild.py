"""Replaces the database's rows with the journal's, in transactions of bounded size.

Between the first and the last, the database has its cluster's id, a watermark of 0 and no journal.
So no role starts on it, and the next recovery begins again.
"""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from lakestream.api.errors import StoresNotPaired
from lakestream.metadata import dialect, primary_keys, schema
from lakestream.metadata.journal import position, triggers
from lakestream.metadata.journal.position import Position
from lakestream.metadata.journal.tables import JOURNALLED, Page

_own = schema.journal_position


def take_over(connection: sa.Connection, fence: int) -> None:
    """Makes the recovery with this fence the only one that writes here, unless a later one is."""
    connection.execute(_own.update().where(_own.c.recovery < fence).values(recovery=fence))


def check_turn(connection: sa.Connection, fence: int) -> None:
    if connection.scalar(sa.select(_own.c.recovery).with_for_update()) != fence:
        raise StoresNotPaired("another `lakestream recover` has begun on this database")


def begin(connection: sa.Connection, fence: int, cluster: Mapping[str, Any]) -> sa.MetaData:
    """Empties the tables. Returns their definitions, for `add`."""
    check_turn(connection, fence)
    if dialect.is_postgresql(connection):
        connection.exec_driver_sql(f"TRUNCATE {', '.join(JOURNALLED)}")
    else:
        for name in JOURNALLED:
            connection.exec_driver_sql(f"DELETE FROM {name}")
    connection.execute(schema.cluster.insert().values({**cluster, "watermark": 0}))
    position.restart(connection, Position())
    primary_keys.extend(connection)
    tables = sa.MetaData()
    tables.reflect(connection, only=list(JOURNALLED))
    return tables


def add(connection: sa.Connection, fence: int, tables: sa.MetaData, page: Page) -> None:
    check_turn(connection, fence)
    table, rows = tables.tables[page.table], page.rows
    is_flag = [isinstance(table.c[name].type, sa.Boolean) for name in page.columns]
    if any(is_flag):  # SQLite has numbers for them.
        rows = [
            [bool(v) if flag and v is not None else v for v, flag in zip(row, is_flag, strict=True)]
            for row in rows
        ]
    dialect.put_rows(connection, table, tuple(page.columns), rows)


def finish(connection: sa.Connection, fence: int, at: Position) -> None:
    """Says that the rows are those of that cut, from which the journal goes on."""
    check_turn(connection, fence)
    # The journal does not follow a commit of the same offset again, which delays its expiry.
    now = dialect.NOW_MS[connection.dialect.name]
    connection.exec_driver_sql(f"UPDATE group_offsets SET committed_at = {now}")
    position.restart(connection, at)
    triggers.create(connection)
    if dialect.is_postgresql(connection):
        connection.exec_driver_sql(f"ANALYZE {', '.join(JOURNALLED)}")
