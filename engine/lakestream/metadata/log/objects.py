"""The life of each object: published, unreferenced, tombstoned, forgotten.

An object gains references only in the transaction that publishes it. Publishing and tombstoning
insert the same key, so exactly one of them wins.
"""

import re
import uuid
from collections.abc import Collection
from enum import IntEnum

import sqlalchemy as sa

from lakestream.metadata import dialect
from lakestream.metadata.schema import log_index, objects

MAX_KEY_AGE_MS = 10 * 60_000  # An older key is never published...
TOMBSTONE_MS = 12 * 60_000  # ...so its tombstone need not be kept much longer.
_CLAIM = dialect.built_once(
    lambda c: dialect.insert(c, objects).on_conflict_do_nothing().returning(objects.c.key)
)


class ObjectState(IntEnum):
    PUBLISHED = 0
    UNREFERENCED = 1
    TOMBSTONED = 2
    DELETED = 3


def new_name(now: int) -> str:
    return f"{now:013d}-{uuid.uuid4().hex[:20]}"


def time_of(key: str) -> int | None:
    """None for a name that this engine did not make."""
    match = re.match(r"([0-9]{13})-[0-9a-f]{20}", key.rpartition("/")[2])
    return int(match[1]) if match else None


def publish(connection: sa.Connection, keys: Collection[str], now: int) -> set[str]:
    """Gives the keys that may be referenced: those that are recent and not tombstoned."""
    recent = [key for key in keys if (time_of(key) or 0) > now - MAX_KEY_AGE_MS]
    return _claim(connection, recent, ObjectState.PUBLISHED, now)


def tombstone_orphans(connection: sa.Connection, keys: Collection[str]) -> None:
    """A key that is listed again after its deletion, from a late upload, is deleted again."""
    _claim(connection, keys, ObjectState.TOMBSTONED, dialect.now_ms(connection))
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
    query = sa.select(objects.c.key).where(objects.c.state == int(ObjectState.PUBLISHED), alone)
    return list(connection.scalars(query.limit(limit)))


def resting(connection: sa.Connection, limit: int, state: ObjectState, for_ms: int) -> list[str]:
    """The objects that have been in the state for that long."""
    query = sa.select(objects.c.key).where(objects.c.state == int(state))
    if for_ms:
        query = query.where(objects.c.since <= dialect.now_ms(connection) - for_ms)
    return list(connection.scalars(query.limit(limit)))


def move(
    connection: sa.Connection, keys: Collection[str], old: ObjectState, new: ObjectState | None
) -> None:
    """None forgets them."""
    chosen = (objects.c.state == int(old), dialect.among(connection, objects.c.key, keys))
    if new is None:
        connection.execute(objects.delete().where(*chosen))
    else:
        moved = objects.update().values(state=int(new), since=dialect.now(connection))
        connection.execute(moved.where(*chosen))


def _claim(
    connection: sa.Connection, keys: Collection[str], state: ObjectState, now: int
) -> set[str]:
    if not keys:
        return set()
    rows = [{"key": key, "state": int(state), "since": now} for key in sorted(keys)]
    return set(connection.scalars(_CLAIM(connection), rows))
