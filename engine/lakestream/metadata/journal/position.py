"""Records how far the journal has come, and which cuts came from this database.

A cut is announced after its snapshot and before its upload. So a copy of the database that has the
announcement has every row of the cut, and one that lacks it is behind the bucket.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import BehindTheJournal
from lakestream.metadata import dialect, migrations, servers
from lakestream.metadata.schema import journal_outbox as outbox
from lakestream.metadata.schema import journal_position as position
from lakestream.metadata.schema import journal_uploads as uploads

_FIRST_REVISION = "0011"
_UPLOAD_MS = 5000  # After that, another process may try. The bucket takes the first to arrive.


class Position(NamedTuple):
    """The row of `journal_position`. Times are the database's, in ms."""

    triggers: str = ""  # The revision whose triggers are installed. Empty while the journal is off.
    generation: int = 0  # How many recoveries the cluster has had.
    cut: int = 0  # The number of the newest cut that is in the bucket.
    cut_id: int = 0
    cut_time: int = 0
    checkpoint_time: int = 0  # 0 when one is due at once.
    checkpoint_size: int = 0
    checkpoint_cut: int = 0  # The cut after which the newest checkpoint began.
    kept_cut: int = 0  # The same for the checkpoint before it.
    shipped_size: int = 0  # Of the segments since the newest checkpoint.
    checkpoint_inline: int = 0  # The bytes of inline batches in the newest checkpoint.
    kept_size: int = 0  # The same for the checkpoint before it, and the segments between the two.

    @property
    def replaceable_size(self) -> int:
        """What new checkpoints would free, if no batch were inline any more."""
        return self.kept_size + self.checkpoint_inline + self.shipped_size


class Backlog(NamedTuple):
    """What waits for a cut."""

    position: Position
    now: int
    first: int | None  # The lowest and the highest transaction in the outbox, if it has any.
    last: int | None
    since: int | None  # When the first of them wrote.
    uploading: bool  # Some process is shipping a cut.

    @property
    def lag(self) -> float:
        """For how many seconds a change has been in the database alone."""
        # A change from before the clock was set back must not wait for that time to come.
        return 0 if self.since is None else abs(self.now - self.since) / 1000


class Cut(NamedTuple):
    """One snapshot of the database, as far as its shipper must remember it."""

    number: int
    id: int
    time: int
    server: str
    txns: Collection[int]  # Those whose rows of the outbox it covers.
    first_txn: int  # No transaction below this one was still running.


def unshipped(connection: sa.Connection) -> sa.ColumnElement[bool]:
    """Chooses every row of the outbox, past the deleted ones that a held snapshot keeps."""
    first = sa.case((position.c.server == servers.name(connection), position.c.first_txn), else_=0)
    return outbox.c.txn >= sa.select(first).correlate(None).scalar_subquery()


@dialect.built_once
def _backlog(connection: sa.Connection) -> sa.Select[Any]:
    def end(column: sa.Column[int], order: sa.ColumnElement[int]) -> sa.ScalarSelect[int]:
        rows = sa.select(column).where(unshipped(connection))
        return rows.order_by(order).limit(1).scalar_subquery()

    txn, now = outbox.c.txn, dialect.now(connection)
    ends = end(txn, txn), end(txn, txn.desc()), end(outbox.c.time, txn)
    return sa.select(*position.c[Position._fields], now, *ends, _is_uploading(now))


def _is_uploading(now: sa.ColumnElement[int]) -> sa.Exists:
    """A claim that ends much later than a new one would is from before the clock was set back."""
    return sa.exists().where(uploads.c.expires.between(now + 1, now + 2 * _UPLOAD_MS))


def load(connection: sa.Connection) -> Position:
    return Position._make(connection.execute(sa.select(*position.c[Position._fields])).one())


def inspect(connection: sa.Connection) -> Position:
    """`load`, for a database that may be empty, or older than the journal."""
    return load(connection) if migrations.revision(connection) >= _FIRST_REVISION else Position()


def backlog(connection: sa.Connection) -> Backlog:
    found: Any = connection.execute(_backlog(connection)).one()
    *row, now, first, last, since, uploading = found
    return Backlog(Position._make(row), now, first, last, since, bool(uploading))


def load_with_server(connection: sa.Connection) -> tuple[Position, str]:
    *row, name = connection.execute(
        sa.select(*position.c[Position._fields], servers.name(connection))
    ).one()
    return Position._make(row), name


def has_unshipped(connection: sa.Connection, table: str) -> bool:
    """Whether a change of that table waits for a cut."""
    waiting = sa.exists().where(outbox.c.name == table, unshipped(connection))
    return bool(connection.scalar(sa.select(waiting)))


def announce(connection: sa.Connection, cut: Cut) -> bool:
    """Claims the upload of the cut. False if it is overtaken, or another is being uploaded."""
    locked = sa.select(position.c.cut, servers.name(connection)).with_for_update()
    if tuple(connection.execute(locked).one()) != (cut.number - 1, cut.server):
        return False
    now = dialect.now(connection)
    if connection.scalar(sa.select(_is_uploading(now))):
        return False
    connection.execute(uploads.insert().values(cut_id=cut.id, expires=now + _UPLOAD_MS))
    return True


def give_up(connection: sa.Connection, cut_id: int | None = None) -> None:
    """Lets the next upload begin. This one, or for None any, stays announced: it may yet arrive."""
    chosen = sa.true() if cut_id is None else uploads.c.cut_id == cut_id
    connection.execute(uploads.update().where(chosen).values(expires=0))


def holds(connection: sa.Connection, number: int, cut_id: int) -> bool:
    """Whether the database has all that this cut has."""
    announced = sa.exists().where(uploads.c.cut_id == cut_id)
    return bool(connection.scalar(sa.select((position.c.cut >= number) | announced)))


def require(connection: sa.Connection, number: int, cut_id: int) -> None:
    if not holds(connection, number, cut_id):
        raise BehindTheJournal(
            f"the database is behind the object store (it lacks cut {number} of the journal), as "
            "after a restore or a failover: run `lakestream recover`"
        )


def record(connection: sa.Connection, cut: Cut, size: int) -> None:
    """Notes that the cut is in the bucket, and takes precisely its rows out of the outbox."""
    locked = sa.select(
        position.c.cut, position.c.cut_id, servers.name(connection)
    ).with_for_update()
    number, cut_id, name = connection.execute(locked).one()
    if number < cut.number:
        require(connection, cut.number, cut.id)
        connection.execute(uploads.delete())
        total = position.c.shipped_size + size
        values = {"cut": cut.number, "cut_id": cut.id, "cut_time": cut.time, "shipped_size": total}
        connection.execute(position.update().values(values))
    elif cut_id != cut.id:
        return
    if cut.txns and name == cut.server:
        connection.execute(outbox.delete().where(dialect.among(connection, outbox.c.txn, cut.txns)))
        connection.execute(position.update().values(server=name, first_txn=cut.first_txn))


def record_checkpoint(connection: sa.Connection, before: Position, size: int, inline: int) -> None:
    """Notes a checkpoint that began at `before`, unless a newer release has added triggers."""
    statement = position.update().where(position.c.triggers == before.triggers)
    connection.execute(
        statement.values(
            checkpoint_time=dialect.now(connection),
            checkpoint_size=size,
            checkpoint_cut=before.cut,
            checkpoint_inline=min(inline, size),
            kept_cut=position.c.checkpoint_cut,
            kept_size=position.c.checkpoint_inline + before.shipped_size,
            shipped_size=position.c.shipped_size - before.shipped_size,
        )
    )


def restart(connection: sa.Connection, at: Position) -> None:
    """Goes on from another place of the journal, or in another journal."""
    connection.execute(uploads.delete())
    connection.execute(outbox.delete())
    connection.execute(position.update().values(**at._asdict(), server="", first_txn=0))
