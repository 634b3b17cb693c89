"""Keeps commits fast on PostgreSQL while a snapshot is held, as `pg_dump` holds one.

Each commit updates rows of `logs`, `producers` and `writers`, and the server must keep every
version that the snapshot might need. A lookup by id, and the check that an id is unique, would
visit them all. So each table's primary key ends in a column that a commit raises, and a row is
found by `ORDER BY` that column `DESC LIMIT 1`, which meets its newest version first. Only one
version is ever visible, so that order decides speed alone.

Locks then keep the ids unique: the cluster's row for a log, the log's row for a producer, and an
advisory lock for a writer. A process that reads only format 1 needs the keys without that column.

The key of `transactional_ids` has always had such a column, and the cluster's row keeps it unique.
"""

import sqlalchemy as sa

from lakestream.metadata import dialect, table_locks

FORMAT = 2  # The cluster's format from which the keys may be extended.

_WAIT_SECONDS = 0.5
_IS_EXTENDED = (
    "SELECT indnatts > 1 FROM pg_index WHERE indrelid = 'logs'::regclass AND indisprimary"
)
_KEY_NAME = "SELECT conname FROM pg_constraint WHERE conrelid = %s::regclass AND contype = 'p'"
_KEYS = {
    "writers": ("id", "sequence"),
    "logs": ("id", "end_offset"),
    "producers": ("log_id", "producer_id", "append_time"),
}
# Inline batches are soon deleted. So compressing them is a waste, and autovacuum must keep up: by
# default it waits until a fifth of the rows are dead, and then cleans at most 40 MB a second in
# all tables together. The TOAST table takes these settings too.
_TUNE_FOR_INLINE = """
ALTER TABLE log_index ALTER inline SET STORAGE EXTERNAL,
SET (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_limit = 1000)
"""
# Joined to a table under a LIMIT. It has one row, but the planner expects a thousand. So it takes
# the plan that starts soonest, down the primary key, and never visits every version to sort them.
IN_KEY_ORDER = "generate_series(1, (SELECT 1))"
# A step costs about as much as a page of a plain scan. Stale statistics cost speed, within bounds.
_IS_SPARSE = """
SELECT indnatts = %s AND pg_relation_size(oid) / 8192 > 16 + 2 * reltuples
FROM pg_class JOIN pg_index ON indrelid = oid WHERE oid = %s::regclass AND indisprimary
"""


def select_all(connection: sa.Connection, table: sa.Table) -> str:
    """A query for every row of one of those tables, whose old versions add little to its cost.

    When those are most of the table, it steps down the key from each newest version to the next.
    """
    key = _KEYS.get(table.name) or tuple(table.primary_key.columns.keys())
    names = ", ".join(table.c.keys())
    plain = f"SELECT {names} FROM {table.name}"
    if not dialect.is_postgresql(connection):
        return plain
    if not connection.exec_driver_sql(_IS_SPARSE, (len(key), table.name)).scalar():
        return plain
    ids, last_ids = ", ".join(key[:-1]), ", ".join(f"walk.{name}" for name in key[:-1])
    newest = f"ORDER BY {', '.join(f'{name} DESC' for name in key)} LIMIT 1"
    return f"""
        WITH RECURSIVE walk AS (
            ({plain}, {IN_KEY_ORDER} {newest})
            UNION ALL
            SELECT next.* FROM walk,
            LATERAL ({plain}, {IN_KEY_ORDER} WHERE ({ids}) < ({last_ids}) {newest}) AS next
        ) SELECT * FROM walk
    """


def every_row(connection: sa.Connection, table: sa.Table) -> sa.Subquery:
    """`select_all`, as something to select from."""
    columns = (sa.column(column.name, column.type) for column in table.c)
    return sa.text(select_all(connection, table)).columns(*columns).subquery()


def are_short(connection: sa.Connection) -> bool:
    """Whether the keys are still to be extended."""
    return (
        dialect.is_postgresql(connection) and not connection.exec_driver_sql(_IS_EXTENDED).scalar()
    )


def extend(connection: sa.Connection) -> None:
    """Extends the keys. Does nothing while the tables are in long use, as by a backup."""
    if not are_short(connection):
        return
    run, tables = connection.exec_driver_sql, ("logs", "producers", "writers", "log_index")

    def change() -> None:
        run(f"LOCK TABLE {', '.join(tables)}")
        if not are_short(connection):
            return
        for table, key in _KEYS.items():
            columns = ", ".join(key)
            name = connection.dialect.identifier_preparer.quote(
                run(_KEY_NAME, (table,)).scalar_one()
            )
            run(f"ALTER TABLE {table} DROP CONSTRAINT {name}, ADD PRIMARY KEY ({columns})")
        run(_TUNE_FOR_INLINE)  # Here, since it needs the same lock.

    table_locks.alter(connection, tables, change, _WAIT_SECONDS)
