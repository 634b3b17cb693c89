"""Tracks each object of the object store from its publication to its deletion.

An object gains references only in the transaction that publishes it, or while the index names it:
see `pins`. Publishing and tombstoning insert the same key, so exactly one of them wins.
"""

import re
import uuid
from collections.abc import Collection
from enum import IntEnum

import sqlalchemy as sa

from lakestream.metadata import dialect
from lakestream.metadata.schema import log_index, objects, pins

MAX_KEY_AGE_MS = 10 * 60_000  # An older key is never published...
TOMBSTONE_MS = 12 * 60_000  # ...so its tombstone need not be kept much longer.
_INSERT_NEW = dialect.built_once(
    lambda c: dialect.insert(c, objects).on_conflict_do_nothing().returning(objects.c.key)
)


class ObjectState(IntEnum):
    """The stages of an object's life, in order. Its row is removed some time after the last."""

    PUBLISHED = 0
    UNREFERENCED = 1  # No index entry or pin names it, and its grace period is running.
    TOMBSTONED = 2  # GC is going to delete it.
    DELETED = 3


def new_name(now: int) -> str:
    return f"{now:013d}-{uuid.uuid4().hex[:20]}"


def time_of(key: str) -> int | None:
    """When the object was named, in ms, or None for a name that this engine did not make."""
    match = re.match(r"([0-9]{13})-[0-9a-f]{20}", key.rpartition("/")[2])
    return int(match[1]) if match else None


def recent(keys: Collection[str], now: int) -> set[str]:
    """Those of the keys that are not too old to be published."""
    return {key for key in keys if (time_of(key) or 0) > now - MAX_KEY_AGE_MS}


def publish(connection: sa.Connection, keys: Collection[str], now: int) -> set[str]:
    """Publishes the keys that are recent and not tombstoned. Only those returned may be indexed."""
    return _insert_new(connection, recent(keys, now), ObjectState.PUBLISHED, now)


def adopt(connection: sa.Connection, keys: Collection[str]) -> None:
    """Publishes unknown objects of any age. It is for a recovery, beside which no GC runs."""
    _insert_new(connection, keys, ObjectState.PUBLISHED, dialect.now_ms(connection))


def tombstone_orphans(connection: sa.Connection, keys: Collection[str]) -> None:
    """Marks unpublished objects for deletion, even one that a late upload has brought back."""
    _insert_new(connection, keys, ObjectState.TOMBSTONED, dialect.now_ms(connection))
    move(connection, keys, ObjectState.DELETED, ObjectState.TOMBSTONED)


def unpublished(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    live = objects.c.state < int(ObjectState.TOMBSTONED)
    query = sa.select(objects.c.key).where(dialect.among(connection, objects.c.key, keys), live)
    return set(keys) - set(connection.scalars(query))


def unknown(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    query = sa.select(objects.c.key).where(dialect.among(connection, objects.c.key, keys))
    return set(keys) - set(connection.scalars(query))


def tombstoned(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    """Those of the keys that are still to be deleted."""
    query = sa.select(objects.c.key).where(dialect.among(connection, objects.c.key, keys))
    return set(connection.scalars(query.where(objects.c.state == int(ObjectState.TOMBSTONED))))


def unreferenced(connection: sa.Connection, limit: int) -> list[str]:
    """The published objects that have lost their last reference."""
    alone = ~sa.exists().where(log_index.c.object_key == objects.c.key)
    alone &= ~sa.exists().where(pins.c.object_key == objects.c.key)
    query = sa.select(objects.c.key).where(objects.c.state == int(ObjectState.PUBLISHED), alone)
    return list(connection.scalars(query.limit(limit)))


def in_state(connection: sa.Connection, limit: int, state: ObjectState, for_ms: int) -> list[str]:
    """The objects that have been in the state for that long."""
    query = sa.select(objects.c.key).where(objects.c.state == int(state))
    if for_ms:
        query = query.where(objects.c.since <= dialect.now_ms(connection) - for_ms)
    return list(connection.scalars(query.limit(limit)))


def move(
    connection: sa.Connection, keys: Collection[str], old: ObjectState, new: ObjectState | None
) -> None:
    """Moves those of the keys that are in state `old` to `new`. None removes their rows."""
    chosen = (objects.c.state == int(old), dialect.among(connection, objects.c.key, keys))
    if new is None:
        connection.execute(objects.delete().where(*chosen))
    else:
        moved = objects.update().values(state=int(new), since=dialect.now(connection))
        connection.execute(moved.where(*chosen))


def _insert_new(
    connection: sa.Connection, keys: Collection[str], state: ObjectState, now: int
) -> set[str]:
    if not keys:
        return set()
    rows = [{"key": key, "state": int(state), "since": now} for key in sorted(keys)]
    return set(connection.scalars(_INSERT_NEW(connection), rows))
