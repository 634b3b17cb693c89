"""Migrates the schema. Migrations only add, so the previous release runs beside a newer one."""

import threading
from pathlib import Path

import sqlalchemy as sa

from lakestream.metadata.dialect import is_postgresql

_FOLDER = Path(__file__).parent
_LOCK = 0x4C414B45
_ALEMBIC = threading.Lock()  # It keeps the running migration in module globals.
VERSION_TABLE = "lakestream_version"
# Revisions are the zero-padded numbers that begin the file names.
NEWEST = max(path.name[:4] for path in _FOLDER.glob("versions/[0-9]*.py"))


def revision(connection: sa.Connection) -> str:
    """The database's revision, which is empty if it was never migrated."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return ""
    return str(connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar())


def migrate(connection: sa.Connection) -> None:
    """Runs in the caller's write transaction; of two processes, the second finds nothing to do."""
    if is_postgresql(connection):
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK)))
    if revision(connection) >= NEWEST:
        return
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    with _ALEMBIC:
        command.upgrade(settings, "head")
