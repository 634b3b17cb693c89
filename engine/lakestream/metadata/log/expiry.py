"""Removes the rows that nothing needs any more, so that no table grows without bound."""

from collections.abc import Collection

import sqlalchemy as sa

from lakestream.metadata import dialect, primary_keys, schema
from lakestream.metadata.log import rows as logs

PRODUCER_LIFETIME_MS = 7 * 86_400_000
_DEAD_PROCESS_MS = 60 * 60_000
_PAGE = 10_000


def purged_logs(connection: sa.Connection) -> list[int]:
    return list(logs.purged(connection))[:_PAGE]


def erase_logs(connection: sa.Connection, ids: Collection[int]) -> None:
    """Deletes a page of the logs' index entries and, after the last page, their other rows."""
    index = schema.log_index
    key = (index.c.log_id, index.c.end_offset)
    some = sa.select(*key).where(dialect.among(connection, index.c.log_id, ids)).limit(_PAGE)
    if connection.execute(index.delete().where(sa.tuple_(*key).in_(some))).rowcount == _PAGE:
        return
    logs.lock(connection, ids)
    owned = schema.producers, schema.cursors, schema.mirror_logs
    for column in (*(table.c.log_id for table in owned), schema.logs.c.id):
        connection.execute(column.table.delete().where(dialect.among(connection, column, ids)))


def logs_with_idle_producers(connection: sa.Connection, lifetime_ms: int) -> list[int]:
    producers = primary_keys.every_row(connection, schema.producers)
    idle = producers.c.append_time < dialect.now_ms(connection) - lifetime_ms
    return list(connection.scalars(sa.select(producers.c.log_id).where(idle).distinct()))


def expire_producers(connection: sa.Connection, log_ids: Collection[int], lifetime_ms: int) -> None:
    logs.lock(connection, log_ids)
    idle = schema.producers.c.append_time < dialect.now_ms(connection) - lifetime_ms
    chosen = dialect.among(connection, schema.producers.c.log_id, log_ids)
    connection.execute(schema.producers.delete().where(chosen, idle))


def forget_dead_processes(connection: sa.Connection) -> None:
    long_ago = dialect.now_ms(connection) - _DEAD_PROCESS_MS
    writers, seen = schema.writers, primary_keys.every_row(connection, schema.writers)
    if ids := connection.scalars(sa.select(seen.c.id).where(seen.c.commit_time < long_ago)).all():
        chosen = dialect.among(connection, writers.c.id, ids)
        connection.execute(writers.delete().where(chosen, writers.c.commit_time < long_ago))
    for column in (schema.leases.c.expires, schema.members.c.expires):
        connection.execute(column.table.delete().where(column < long_ago))
