"""Stores each transactional id as one row, which holds its whole state as a document.

The row's lock covers all that its transaction writes, and comes before those of groups and logs.
The other columns repeat what searches need.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from lakestream.api import transactions as rules
from lakestream.api.transactions import State, Transaction
from lakestream.metadata import dialect
from lakestream.metadata.schema import transactional_ids as ids

_decode = msgspec.msgpack.Decoder(Transaction).decode
_COLUMNS = tuple(ids.c.keys())
_IS_OPEN = ids.c.state.in_([State.ONGOING.value, State.ABORTING.value])
_LOCK_ON_POSTGRESQL = (
    "SELECT document FROM transactional_ids WHERE id = ANY(%s::text[]) ORDER BY id FOR UPDATE"
)
_LOCK_ON_SQLITE = (
    "SELECT document FROM transactional_ids WHERE id IN (SELECT value FROM json_each(?))"
)


class Listing(NamedTuple):
    """What a list of transactional ids shows of each."""

    id: str
    namespace: str
    producer_id: int
    state: str


class Filter(NamedTuple):
    """Which ids to list. None, like a negative duration, lets all pass."""

    states: Collection[str] | None = None
    producer_ids: Collection[int] | None = None
    longer_than_ms: int = -1


class Survey(NamedTuple):
    """The state of all transactional ids."""

    open: int
    oldest_ms: int  # The age of the oldest open transaction.
    any_due: bool


def lock(connection: sa.Connection, names: Collection[str]) -> dict[str, Transaction]:
    if dialect.is_postgresql(connection):
        rows = connection.exec_driver_sql(_LOCK_ON_POSTGRESQL, (list(names),))
    else:
        listed = msgspec.json.encode(list(names)).decode()
        rows = connection.exec_driver_sql(_LOCK_ON_SQLITE, (listed,))
    return {each.id: each for each in map(_decode, rows.scalars())}


def load(connection: sa.Connection, name: str) -> Transaction | None:
    document = connection.scalar(sa.select(ids.c.document).where(ids.c.id == name))
    return _decode(document) if document else None


def name_of(connection: sa.Connection, producer_id: int) -> str | None:
    name: str | None = connection.scalar(
        sa.select(ids.c.id).where(ids.c.producer_id == producer_id)
    )
    return name


def create(connection: sa.Connection, new: Transaction) -> None:
    """Adds the row, unless another process has just done so."""
    values = dict(zip(_COLUMNS, _row(new), strict=True))
    connection.execute(dialect.insert(connection, ids).values(values).on_conflict_do_nothing())


def save(connection: sa.Connection, locked: Iterable[Transaction]) -> None:
    dialect.put_rows(connection, ids, _COLUMNS, [_row(each) for each in locked], replace=True)


def make_room(connection: sa.Connection, namespace: str, now: int) -> bool:
    """Whether the namespace can take another id. A full one loses those idle for longest."""
    own = ids.c.namespace == namespace
    count = connection.execute(sa.select(sa.func.count()).where(own)).scalar_one()
    if count < rules.MAX_IDS_OF_NAMESPACE:
        return True
    idle = ids.c.due_at <= now + rules.ID_LIFETIME_MS - rules.SHORTEST_LIFETIME_MS
    return _remove_idle(connection, own & idle, count - rules.MAX_IDS_OF_NAMESPACE + 1) > 0


def expire(connection: sa.Connection, limit: int) -> int:
    """Removes ids that have been idle for their lifetime, and counts them."""
    return _remove_idle(connection, ids.c.due_at <= dialect.now_ms(connection), limit)


def open_names(connection: sa.Connection, limit: int, *, due: bool) -> list[str]:
    """The ids with an open transaction, or only those whose abort is `due`."""
    query = sa.select(ids.c.id).where(_IS_OPEN).order_by(ids.c.due_at).limit(limit)
    if due:
        query = query.where(ids.c.due_at <= dialect.now(connection))
    return list(connection.scalars(query))


def survey(connection: sa.Connection) -> Survey:
    first_due = sa.select(sa.func.min(ids.c.due_at)).correlate(None).scalar_subquery()
    totals = sa.func.count(), sa.func.min(ids.c.started_at), first_due, dialect.now(connection)
    count, started_at, due_at, now = connection.execute(sa.select(*totals).where(_IS_OPEN)).one()
    oldest = max(now - started_at, 0) if count else 0
    return Survey(count, oldest, due_at is not None and due_at <= now)


def list_page(
    connection: sa.Connection, namespace: str | None, wanted: Filter, after: str, limit: int
) -> list[Listing]:
    """Reads a page of the namespace's ids, or of all ids, in order."""
    query = sa.select(*ids.c[Listing._fields]).where(ids.c.id > after)
    if namespace is not None:
        query = query.where(ids.c.namespace == namespace)
    for column, values in ((ids.c.state, wanted.states), (ids.c.producer_id, wanted.producer_ids)):
        if values is not None:
            query = query.where(dialect.among(connection, column, values))
    if wanted.longer_than_ms >= 0:
        query = query.where(dialect.now(connection) - ids.c.started_at > wanted.longer_than_ms)
    return list(map(Listing._make, connection.execute(query.order_by(ids.c.id).limit(limit))))


def _remove_idle(connection: sa.Connection, which: sa.ColumnElement[bool], limit: int) -> int:
    oldest = sa.select(ids.c.id).where(which, ~_IS_OPEN).order_by(ids.c.due_at).limit(limit)
    names = connection.scalars(oldest.with_for_update(skip_locked=True)).all()
    connection.execute(ids.delete().where(dialect.among(connection, ids.c.id, names)))
    return len(names)


def _row(each: Transaction) -> tuple[object, ...]:
    searched = each.producer.producer_id, each.state.value, each.started_at, each.due_at
    return each.id, each.namespace, *searched, msgspec.msgpack.encode(each)
