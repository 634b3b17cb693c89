"""Finds the snapshot that keeps PostgreSQL from reusing the space of deleted rows."""

import sqlalchemy as sa

from lakestream.metadata import dialect

# Every login may read these columns. Autovacuum has no user, and its snapshot keeps nothing.
_OLDEST = """
SELECT horizon::text FROM (
    SELECT backend_xmin FROM pg_stat_activity
    WHERE usesysid IS NOT NULL AND (datname IS NULL OR datname = current_database())
    UNION ALL SELECT xmin FROM pg_replication_slots
) AS held (horizon) WHERE horizon IS NOT NULL ORDER BY age(horizon) DESC LIMIT 1
"""


def oldest(connection: sa.Connection) -> str | None:
    """Names the oldest open snapshot, such as that of `pg_dump`. SQLite has no such readers."""
    if dialect.is_postgresql(connection):
        return connection.exec_driver_sql(_OLDEST).scalar()
    return None
