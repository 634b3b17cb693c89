"""Begins transactions: with limits, durably, and only on the database that this process knows."""

import contextlib
import functools
from typing import Any, NamedTuple

import sqlalchemy as sa

from lakestream.metadata import servers
from lakestream.metadata.cluster.identity import Identity, check_identity
from lakestream.metadata.connections import READ_ONLY_STATES
from lakestream.metadata.dialect import is_postgresql

# For each kind of call, in seconds: the whole call, and the longest pause inside a transaction.
LIMITS = {
    "read": (30, 0),
    "write": (30, 10),
    "commit": (8, 4),
    "scan": (300, 30),
    "bulk": (300, 10),
}
READS = ("read", "scan")
# A scan looks rows up by key, and stale statistics must not make each lookup read a whole table.
_SCAN = f"""
SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
SET LOCAL idle_in_transaction_session_timeout = '{LIMITS["scan"][1]}s'; SET LOCAL jit = off;
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off
"""
_IDENTITY = "cluster_id, format, watermark FROM cluster"


@functools.cache
def settings(kind: str) -> str:
    """What a write on PostgreSQL selects first."""
    whole, pause = LIMITS[kind]
    return (
        f"set_config('statement_timeout', '{whole}s', true), "
        f"set_config('idle_in_transaction_session_timeout', '{pause}s', true), "
        # `off` would acknowledge before the disk has the commit; stronger settings stay.
        "set_config('synchronous_commit', "
        "replace(current_setting('synchronous_commit'), 'off', 'on'), true), "
        # BEGIN READ WRITE must not override an administrator who has stopped all writes.
        "set_config('transaction_read_only', "
        "current_setting('default_transaction_read_only'), true)"
    )


def begin(connection: sa.Connection, kind: str, expected: Identity | None) -> None:
    if kind in READS:
        if not is_postgresql(connection):
            connection.exec_driver_sql("BEGIN")
        elif kind == "scan":
            connection.exec_driver_sql(_SCAN)
        return
    selected = []
    if is_postgresql(connection):
        selected += [settings(kind), servers.NAME]
    else:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    if expected:
        row = connection.exec_driver_sql(f"SELECT {', '.join([*selected, _IDENTITY])}").first()
        check_identity(Identity._make(row[-3:]) if row else None, expected)
        if row and selected:
            servers.confirm(connection, row[-4])
    elif selected:
        connection.exec_driver_sql(f"SELECT {selected[0]}")


class CommitConnection(NamedTuple):
    """A connection with no transaction yet, since a commit begins its own to save round trips."""

    connection: sa.Connection
    identity: Identity | None  # What the commit must check the database against.

    def exchange(
        self, sql: bytes | None, *parameters: bytes, prepare: bool = False
    ) -> bytes | None:
        """One round trip to PostgreSQL, straight through libpq. Returns the last result's value.

        The last parameter is binary, and the others are text. With none, `sql` may be several
        statements. With `prepare` it is only parsed, and the next exchange gives None for it.
        """
        import psycopg

        driver: Any = self.connection.connection.driver_connection
        try:
            formats = [0] * (len(parameters) - 1) + [1]
            if prepare:
                result = driver.pgconn.prepare(b"", sql)
            elif sql is None:
                result = driver.pgconn.exec_prepared(b"", parameters, formats)
            elif parameters:
                result = driver.pgconn.exec_params(sql, parameters, None, formats)
            else:
                result = driver.pgconn.exec_(sql)
            if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        except psycopg.Error as error:
            raise self._as_sqlalchemy_would(error, driver) from None
        # A pooler's backend may be listening for somebody else, and libpq keeps each notice.
        while driver.pgconn.notifies():
            pass
        return bytes(value) if result.ntuples and (value := result.get_value(0, 0)) else None

    def _as_sqlalchemy_would(self, error: Any, driver: Any) -> Exception:
        import psycopg

        lost = driver.closed or error.sqlstate in READ_ONLY_STATES
        if lost:
            driver.close()
            # When SQLAlchemy itself meets a closed connection, it discards the whole pool.
            with contextlib.suppress(sa.exc.DBAPIError):
                self.connection.exec_driver_sql("SELECT 1")
        wrapped: Exception = sa.exc.DBAPIError.instance(
            None, None, error, psycopg.Error, connection_invalidated=lost
        )
        return wrapped
