"""Keeps commits fast on PostgreSQL while a snapshot is held, as `pg_dump` holds one.

Each commit updates rows of `logs`, `producers` and `writers`, and the server must keep every
version that the snapshot might need. A lookup by id, and the check that an id is unique, would
visit them all. So each table's primary key ends in a column that a commit raises, and a row is
found by `ORDER BY` that column `DESC LIMIT 1`, which meets its newest version first. Only one
version is ever visible, so that order decides speed alone.

Locks then keep the ids unique: the cluster's row for a log, the log's row for a producer, and an
advisory lock for a writer. A process that reads only format 1 needs the keys without that column.
"""

import sqlalchemy as sa

from lakestream.metadata import dialect

FORMAT = 2  # The cluster's format from which the keys may be extended.

_IS_EXTENDED = (
    "SELECT indnatts > 1 FROM pg_index WHERE indrelid = 'logs'::regclass AND indisprimary"
)
_KEY_NAME = "SELECT conname FROM pg_constraint WHERE conrelid = %s::regclass AND contype = 'p'"
_KEYS = {
    "writers": "id, sequence",
    "logs": "id, end_offset",
    "producers": "log_id, producer_id, append_time",
}


def are_short(connection: sa.Connection) -> bool:
    """Whether the keys are still to be extended."""
    return (
        dialect.is_postgresql(connection) and not connection.exec_driver_sql(_IS_EXTENDED).scalar()
    )


def extend(connection: sa.Connection) -> None:
    """Extends the keys. Does nothing while the tables are in long use, as by a backup."""
    if not are_short(connection):
        return
    run = connection.exec_driver_sql
    try:
        with connection.begin_nested():
            # Commits queue behind each of these waits.
            run("SET LOCAL lock_timeout = '100ms'")
            run("LOCK TABLE logs, producers, writers, log_index")
            if not are_short(connection):
                return
            for table, columns in _KEYS.items():
                name = connection.dialect.identifier_preparer.quote(
                    run(_KEY_NAME, (table,)).scalar_one()
                )
                run(f"ALTER TABLE {table} DROP CONSTRAINT {name}, ADD PRIMARY KEY ({columns})")
            # This needs the same lock. Inline batches are soon deleted, so compressing is a waste.
            run("ALTER TABLE log_index ALTER inline SET STORAGE EXTERNAL")
    except sa.exc.DBAPIError as error:
        if dialect.state_of(error) != "55P03":
            raise
