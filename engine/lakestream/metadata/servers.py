"""Names the PostgreSQL server that a connection leads to, and notices when that changes.

A connection can outlive its server behind a pooler, and its tables through `pg_restore --clean`.
So every write asks for the name again, in a statement that it sends anyway.
"""

import sqlalchemy as sa

from lakestream.metadata.dialect import is_postgresql

# Differs on a standby, after a restart, in another database, and when the tables were made anew.
NAME = (
    "concat(extract(epoch FROM pg_postmaster_start_time()), '/', "
    "pg_relation_filepath(to_regclass('cluster')))"
)
# To mention the table locks it, so no restore can come between the name and the statement's work.
LOCKED_NAME = f"coalesce((SELECT '' FROM cluster WHERE false), {NAME})"
KEY = "server"  # In a connection's `info`.


class ServerChanged(Exception):
    """The call has committed nothing, and may run again once the new server is admitted."""


def name(connection: sa.Connection) -> sa.ColumnElement[str]:
    """Names one run of one server. Transaction ids, and what was visible, hold for that alone."""
    return sa.literal_column(NAME, sa.Text) if is_postgresql(connection) else sa.literal("")


def last_seen(connection: sa.Connection) -> str:
    return str(connection.info.get(KEY, ""))


def confirm(connection: sa.Connection, found: str) -> None:
    """Raises unless the connection still leads to the server that it last led to."""
    if found != last_seen(connection):
        connection.info[KEY] = found
        raise ServerChanged(found)
