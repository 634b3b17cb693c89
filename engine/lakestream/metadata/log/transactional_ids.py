"""Stores each transactional id as one row, which holds its whole state as a document.

The row's lock covers all that its transaction writes, and comes before those of groups and logs.
The other columns repeat what searches need.

On PostgreSQL a plain lookup or search may visit every old version of a row, for the reason that
`primary_keys` gives. Those that a transaction or a sweep makes do not.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from lakestream.api import transactions as rules
from lakestream.api.transactions import State, Transaction
from lakestream.metadata import dialect, primary_keys
from lakestream.metadata.schema import transactional_ids as ids

_decode = msgspec.msgpack.Decoder(Transaction).decode
_CHANGING = ("producer_id", "state", "started_at", "due_at", "document")
_OPEN = (State.ONGOING.value, State.ABORTING.value)
_NEWEST = (
    f"FROM transactional_ids AS ids, {primary_keys.IN_KEY_ORDER} "
    "WHERE id = wanted.id ORDER BY version DESC LIMIT 1"
)
_LOCK_ON_POSTGRESQL = f"""
SELECT found.document FROM unnest(%s::text[]) AS wanted(id),
LATERAL (SELECT document {_NEWEST} FOR UPDATE OF ids) AS found
"""
_SAVE_ON_POSTGRESQL = f"""
UPDATE transactional_ids
SET version = version + 1, {", ".join(f"{name} = wanted.{name}" for name in _CHANGING)}
FROM unnest(%b::bigint[], %b::text[], %b::bigint[], %b::bigint[], %b::bytea[], %b::text[])
    AS wanted({", ".join(_CHANGING)}, id)
WHERE transactional_ids.ctid = (SELECT ids.ctid {_NEWEST})
"""
_SAVE_ON_SQLITE = f"UPDATE transactional_ids SET {' = ?, '.join(_CHANGING)} = ? WHERE id = ?"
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
        rows = connection.exec_driver_sql(_LOCK_ON_POSTGRESQL, (sorted(names),))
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
    """Adds the row, unless another process has just done so. The caller holds the cluster's row."""
    if load(connection, new.id) is None:
        values = dict(zip(_CHANGING, _changing(new), strict=True))
        fixed = {"id": new.id, "version": 0, "namespace": new.namespace}
        connection.execute(ids.insert().values(fixed | values))


def save(connection: sa.Connection, locked: Iterable[Transaction]) -> None:
    if not (rows := [(*_changing(each), each.id) for each in locked]):
        return
    if dialect.is_postgresql(connection):
        connection.exec_driver_sql(_SAVE_ON_POSTGRESQL, tuple(map(list, zip(*rows, strict=True))))
    else:
        connection.exec_driver_sql(_SAVE_ON_SQLITE, rows)


def make_room(connection: sa.Connection, namespace: str, now: int) -> bool:
    """Whether the namespace can take another id. A full one loses those idle for longest."""
    every = primary_keys.every_row(connection, ids)
    own = every.c.namespace == namespace
    count = connection.execute(sa.select(sa.func.count()).where(own)).scalar_one()
    if count < rules.MAX_IDS_OF_NAMESPACE:
        return True
    idle = every.c.due_at <= now + rules.ID_LIFETIME_MS - rules.SHORTEST_LIFETIME_MS
    return _remove_idle(connection, every, own & idle, count - rules.MAX_IDS_OF_NAMESPACE + 1) > 0


def expire(connection: sa.Connection, limit: int) -> int:
    """Removes ids that have been idle for their lifetime, and counts them."""
    every = primary_keys.every_row(connection, ids)
    return _remove_idle(connection, every, every.c.due_at <= dialect.now_ms(connection), limit)


def open_names(connection: sa.Connection, limit: int, *, due: bool) -> list[str]:
    """The ids with an open transaction, or only those whose abort is `due`."""
    every = primary_keys.every_row(connection, ids).c
    query = sa.select(every.id).where(every.state.in_(_OPEN)).order_by(every.due_at).limit(limit)
    if due:
        query = query.where(every.due_at <= dialect.now(connection))
    return list(connection.scalars(query))


def survey(connection: sa.Connection) -> Survey:
    every = primary_keys.every_row(connection, ids).c
    first_due = sa.select(sa.func.min(every.due_at)).correlate(None).scalar_subquery()
    totals = sa.func.count(), sa.func.min(every.started_at), first_due, dialect.now(connection)
    query = sa.select(*totals).where(every.state.in_(_OPEN))
    count, started_at, due_at, now = connection.execute(query).one()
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


def _remove_idle(
    connection: sa.Connection, every: sa.Subquery, which: sa.ColumnElement[bool], limit: int
) -> int:
    idle = sa.select(every.c.id, every.c.due_at).where(which, every.c.state.not_in(_OPEN))
    if not (found := dict(connection.execute(idle.order_by(every.c.due_at).limit(limit)).all())):
        return 0
    chosen = sa.select(ids.c.id, ids.c.due_at, ids.c.state)
    chosen = chosen.where(dialect.among(connection, ids.c.id, found))
    # An id that was used since the search stays.
    locked = connection.execute(chosen.with_for_update(skip_locked=True))
    names = [name for name, due_at, state in locked if due_at == found[name] and state not in _OPEN]
    connection.execute(ids.delete().where(dialect.among(connection, ids.c.id, names)))
    return len(names)


def _changing(each: Transaction) -> tuple[object, ...]:
    searched = each.producer.producer_id, each.state.value, each.started_at, each.due_at
    return *searched, msgspec.msgpack.encode(each)
