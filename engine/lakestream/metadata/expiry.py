"""Removes the rows that nothing needs any more, so that no table grows without bound."""

import sqlalchemy as sa

from lakestream.api.logs import LogState
from lakestream.metadata import dialect, logs, objects, tables

PRODUCER_LIFETIME_MS = 7 * 86_400_000
_DEAD_PROCESS_MS = 10 * 60_000
_PAGE = 10_000


def purge_logs(connection: sa.Connection) -> bool:
    """Erases some of what purged logs left; says whether there may be more."""
    purged = sa.select(tables.logs.c.id).where(tables.logs.c.state == int(LogState.PURGED))
    ids = list(connection.scalars(purged.limit(_PAGE)))
    if not ids:
        return False
    index = tables.log_index
    key = (index.c.log_id, index.c.end_offset)
    some = sa.select(*key).where(dialect.among(connection, index.c.log_id, ids)).limit(_PAGE)
    if connection.execute(index.delete().where(sa.tuple_(*key).in_(some))).rowcount == _PAGE:
        return True
    logs.lock(connection, ids)
    for column in (tables.producers.c.log_id, tables.cursors.c.log_id, tables.logs.c.id):
        connection.execute(column.table.delete().where(dialect.among(connection, column, ids)))
    return True


def expire_rows(connection: sa.Connection, producer_lifetime_ms: int) -> None:
    now = dialect.now_ms(connection)
    for column, lifetime in (
        (tables.producers.c.append_time, producer_lifetime_ms),
        (tables.writers.c.commit_time, 6 * _DEAD_PROCESS_MS),
        (tables.leases.c.expires, _DEAD_PROCESS_MS),
        (tables.members.c.expires, _DEAD_PROCESS_MS),
    ):
        connection.execute(column.table.delete().where(column < now - lifetime))
    objects.forget_deleted(connection)
