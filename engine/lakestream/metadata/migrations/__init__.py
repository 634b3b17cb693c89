"""Migrates the schema. Migrations only add, so the previous release runs beside a newer one."""

import threading
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from lakestream.api.errors import StoreUnavailable
from lakestream.metadata import table_locks
from lakestream.metadata.dialect import is_postgresql

_FOLDER = Path(__file__).parent
_LOCK = 0x4C414B45
_ALEMBIC = threading.Lock()  # It keeps the running migration in module globals.
# The tables that migrations alter while an older release uses them.
_ALTERED = ("logs", "log_index", "groups", "group_members", "registry_schemas", "registry_subjects")
_WAIT_SECONDS: float = 10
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
    if (found := revision(connection)) >= NEWEST:
        return
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    upgrade = partial(command.upgrade, settings, "head")
    with _ALEMBIC:
        if not (found and is_postgresql(connection)):
            upgrade()
        elif not table_locks.alter(connection, _ALTERED, upgrade, _WAIT_SECONDS):
            raise StoreUnavailable(
                "the metadata store cannot be migrated while a long transaction, such as that of "
                "pg_dump, uses its tables: start this process again when that has ended"
            )
