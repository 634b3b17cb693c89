"""Changes PostgreSQL's tables beside running brokers.

Such a change needs a table to itself, and while it waits for that, every commit queues behind it.
So it does not ask while a long transaction, such as a backup, is in the way, and it waits briefly.
"""

import time
from collections.abc import Callable, Collection

import sqlalchemy as sa

from lakestream.metadata import dialect

_LOCK_NOT_AVAILABLE = "55P03"
_LOCK_SECONDS = 0.1
_LOOK_SECONDS = 0.05
_PAUSE_SECONDS = 0.5  # After an attempt that has made commits wait.
# Every login sees all of `pg_locks`, unlike the start times in `pg_stat_activity`.
_HOLDERS = """
SELECT virtualtransaction FROM pg_locks
WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND relation IN (SELECT to_regclass(name) FROM unnest(%s::text[]) AS name)
    AND granted AND pid IS DISTINCT FROM pg_backend_pid()
"""
_WRITERS = f"{_HOLDERS} AND mode NOT IN ('AccessShareLock', 'RowShareLock')"


def alter(
    connection: sa.Connection, tables: Collection[str], change: Callable[[], None], seconds: float
) -> bool:
    """Runs `change`, which alters the tables. False if they stayed in use for that many seconds.

    Its locks last as long as the transaction, and so does the limit on every wait for another.
    """
    deadline = time.monotonic() + seconds
    while _outlast(connection, _HOLDERS, tables, deadline):
        if _attempt(connection, change, _LOCK_SECONDS):
            return True
        if time.monotonic() > deadline:
            break
        time.sleep(_PAUSE_SECONDS)
    return False


def alter_beside_readers(
    connection: sa.Connection, table: str, change: Callable[[], None], seconds: float
) -> bool:
    """One try at a change that only writers stand in the way of, such as a new trigger."""
    is_free = _outlast(connection, _WRITERS, [table], time.monotonic() + seconds)
    return is_free and _attempt(connection, change, seconds)


def _attempt(connection: sa.Connection, change: Callable[[], None], seconds: float) -> bool:
    """Runs `change`, or undoes it and returns False if it waits that long for a lock."""
    try:
        with connection.begin_nested():
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = {round(seconds * 1000)}")
            change()
    except sa.exc.DBAPIError as error:
        if dialect.state_of(error) != _LOCK_NOT_AVAILABLE:
            raise
        return False
    return True


def _outlast(
    connection: sa.Connection, query: str, tables: Collection[str], deadline: float
) -> bool:
    """Waits, holding nothing, until the transactions that use the tables now have ended."""

    def holders() -> set[str]:
        return set(connection.exec_driver_sql(query, (list(tables),)).scalars())

    left = holders()
    while left and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
        left &= holders()
    return not left
