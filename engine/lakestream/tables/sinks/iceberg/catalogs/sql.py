"""The SQL of catalogs: the built-in one's commits, and timeouts for an external one's database."""

from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.policy import TableIdentifier
from lakestream.metadata.log import pins
from lakestream.tables.sinks.iceberg import sql as pointers


class Pinning(NamedTuple):
    """What a commit of the built-in catalog does to its table's pins."""

    sequence: int  # Of the table's newest snapshot.
    change: pins.PinChange | None
    drops_all: bool  # That snapshot has none of the files that were pinned.
    oldest: int | None  # The sequence number of the oldest snapshot, if some have expired.


def create(connection: sa.Connection, pointer: pointers.Pointer) -> bool:
    """Add a table's entry. One that was removed by hand may have left pins under its name."""
    if created := pointers.create(connection, pointer):
        pins.forget(connection, TableIdentifier(pointer.namespace, pointer.name))
    return created


def swap(
    connection: sa.Connection, expected_key: str, pointer: pointers.Pointer, pinning: Pinning
) -> bool:
    """Move a table's pointer and its pins together. Returns False if another commit came first."""
    if not pointers.swap(connection, expected_key, pointer):
        return False
    table = TableIdentifier(pointer.namespace, pointer.name)
    if pinning.drops_all:
        pins.drop_all(connection, table, pinning.sequence)
    if pinning.oldest is not None:
        pins.release(connection, table, pinning.oldest)
    if pinning.change:
        pins.apply(connection, table, pinning.change, pinning.sequence)
    return True


def with_timeouts(uri: str, seconds: float) -> str:
    """Give a PostgreSQL URI our driver, and the connection timeouts that it does not set."""
    url = sa.make_url(uri)
    if url.drivername.startswith("postgres"):
        limits = {
            "connect_timeout": str(max(2, int(seconds))),
            "tcp_user_timeout": str(int(seconds * 1000)),
            "keepalives_idle": "10",
        }
        url = url.set(drivername="postgresql+psycopg", query={**limits, **url.query})
    return url.render_as_string(hide_password=False)


def limit_statements(engine: sa.Engine, seconds: float) -> None:
    """Make PostgreSQL cancel any statement of `engine` that runs longer than this."""
    if engine.dialect.name == "postgresql":
        limit = f"SET LOCAL statement_timeout = {int(seconds * 1000)}"
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(limit))
