"""Opens connections to PostgreSQL and SQLite, set up so that a commit is durable."""

import os
import sqlite3
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from lakestream.api.errors import InvalidArgument, StoreUnavailable
from lakestream.api.units import MIB
from lakestream.metadata import servers
from lakestream.metadata.address import settings_in
from lakestream.objects.folder import locked
from lakestream.objects.space import DiskReserve

POOL_SIZE = 8
_POOL = {"pool_size": POOL_SIZE, "max_overflow": -1, "pool_use_lifo": True, "hide_parameters": True}
# By `sslmode`, the file of CA certificates for a URL that names none. With `require` there is none,
# since libpq would then verify after all.
ROOT_CERTIFICATES: dict[str, str] = {}
_LIBPQ_DEFAULTS = {
    "application_name": "lakestream",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
# A write in a read-only transaction, and BEGIN READ WRITE on a standby.
READ_ONLY_STATES = ("25006", "0A000")
_RELEASED_PAGES = 256


def sqlite_file(url: str) -> Path | None:
    if url.startswith("sqlite:///") and url not in ("sqlite:///", "sqlite:///:memory:"):
        return Path(url.removeprefix("sqlite:///"))
    return None


def pool_for(url: str, session: str) -> sa.Engine:
    """Returns a connection pool. `session` is the default for libpq's `target_session_attrs`."""
    if file := sqlite_file(url):
        return _sqlite(file)
    if url.startswith(("postgresql://", "postgres://")):
        return _postgresql(url, session)
    raise InvalidArgument("the metadata URL must be sqlite:///FILE or postgresql://HOST/DATABASE")


def libpq_settings(url: str, session: str = "read-write") -> dict[str, Any]:
    """The URL's settings, with our defaults for those that it leaves out."""
    settings: dict[str, Any] = _LIBPQ_DEFAULTS | settings_in(url)
    settings.setdefault("target_session_attrs", os.environ.get("PGTARGETSESSIONATTRS", session))
    if roots := ROOT_CERTIFICATES.get(settings.get("sslmode", os.environ.get("PGSSLMODE", ""))):
        settings.setdefault("sslrootcert", os.environ.get("PGSSLROOTCERT", roots))
    return settings


def _postgresql(url: str, session: str) -> sa.Engine:
    import psycopg

    settings = libpq_settings(url, session)

    def connect() -> psycopg.Connection[Any]:
        # No prepared statements: PgBouncer may hand each transaction to another backend.
        connection = psycopg.connect(prepare_threshold=None, **settings)
        # That backend may be listening for somebody else, and psycopg would queue each NOTIFY.
        connection.add_notify_handler(lambda _: None)
        if settings["target_session_attrs"] in ("read-write", "primary"):
            # A standby refuses BEGIN READ WRITE. Its old rows would look like a restore.
            connection.read_only = False
        return connection

    def discard_if_read_only(failure: sa.engine.ExceptionContext) -> None:
        """As after a lost connection, every connection of the pool is then made anew."""
        if getattr(failure.original_exception, "sqlstate", None) in READ_ONLY_STATES:
            failure.is_disconnect = True

    def note_server(
        connection: psycopg.Connection[Any], entry: sa.pool.ConnectionPoolEntry
    ) -> None:
        [(entry.info[servers.KEY],)] = connection.execute(f"SELECT {servers.NAME}")
        connection.rollback()

    pool = sa.create_engine(
        "postgresql+psycopg://", creator=connect, isolation_level="READ COMMITTED", **_POOL
    )
    sa.event.listen(pool, "handle_error", discard_if_read_only)
    sa.event.listen(pool, "connect", note_server)
    return pool


def _sqlite(path: Path) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        # The store begins each transaction itself.
        connection = sqlite3.connect(
            path, timeout=20, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute(f"PRAGMA journal_size_limit = {64 * MIB}")
        # Debian's build zeroes freed pages, so deleting would need as much room as it frees.
        connection.execute("PRAGMA secure_delete = FAST")
        return connection

    try:
        _create_in_wal_mode(path)
    except (OSError, sqlite3.Error) as error:
        raise StoreUnavailable(f"cannot open the database {path}: {error}") from error
    return sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool, **_POOL)


def _create_in_wal_mode(path: Path) -> None:
    """Changing the journal mode does not wait for SQLite's lock, so this locks the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.parent):
        SqliteReserve(path).draw()
        connection = sqlite3.connect(path, timeout=20)
        try:
            if not path.stat().st_size:
                # So that the pages of deleted inline batches can go back to the volume.
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.execute("PRAGMA journal_mode = WAL")
        finally:
            connection.close()


class SqliteReserve(DiskReserve):
    """Keeps room on a SQLite file's volume, so that a full one can still be freed by deleting."""

    def __init__(self, file: Path) -> None:
        super().__init__(file.absolute().with_name(f"{file.name}-reserve"))
        self._file = file.absolute()

    def draw_for(self, error: sa.exc.DBAPIError, committing: bool) -> bool:
        """Whether SQLite failed for want of space, changed nothing, and has more now."""
        code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
        unwritten = () if committing else (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
        return code in (sqlite3.SQLITE_FULL, *unwritten) and self.draw()

    def release_pages(self, connection: sa.Connection, lock: AbstractContextManager[Any]) -> bool:
        """Gives back a few unused pages if that is worth it, and says whether more may follow.

        Few, since each step needs room itself. The file shrinks only in a checkpoint that no reader
        holds up, so it is the file's size that counts, and a later call completes the step.
        """
        unused, pages, page_size, releases = (
            connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
            for name in ("freelist_count", "page_count", "page_size", "auto_vacuum")
        )
        spare = self._file.stat().st_size - (pages - unused) * page_size
        if not releases or spare < self.worth_freeing():
            return False
        connection.rollback()
        steps = f"PRAGMA incremental_vacuum({_RELEASED_PAGES}); PRAGMA wal_checkpoint(PASSIVE)"
        driver: Any = connection.connection.driver_connection
        try:
            with lock:
                driver.executescript(steps)  # `execute` would stop after one page.
        except sqlite3.OperationalError as error:
            raise sa.exc.OperationalError(steps, None, error) from None
        return bool(unused > _RELEASED_PAGES)
