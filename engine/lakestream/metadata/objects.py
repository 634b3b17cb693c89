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
from lakestream.metadata.tables import log_index, objects

MAX_KEY_AGE_MS = 10 * 60_000  # An older key is never published...
TOMBSTONE_MS = 12 * 60_000  # ...so its tombstone need not be kept much longer.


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
    listed = dialect.among(connection, objects.c.key, keys)
    _move(connection, ObjectState.DELETED, ObjectState.TOMBSTONED, listed)


def unpublished(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    live = objects.c.state < int(ObjectState.TOMBSTONED)
    query = sa.select(objects.c.key).where(dialect.among(connection, objects.c.key, keys), live)
    return set(keys) - set(connection.scalars(query))


def unknown(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    query = sa.select(objects.c.key).where(dialect.among(connection, objects.c.key, keys))
    return set(keys) - set(connection.scalars(query))


def tombstone_unreferenced(connection: sa.Connection, grace_ms: int) -> None:
    unreferenced = ~sa.exists().where(log_index.c.object_key == objects.c.key)
    _move(connection, ObjectState.PUBLISHED, ObjectState.UNREFERENCED, unreferenced)
    aged = objects.c.since <= dialect.now(connection) - grace_ms
    _move(connection, ObjectState.UNREFERENCED, ObjectState.TOMBSTONED, aged)


def tombstoned(connection: sa.Connection, limit: int) -> list[str]:
    query = sa.select(objects.c.key).where(objects.c.state == int(ObjectState.TOMBSTONED))
    return list(connection.scalars(query.limit(limit)))


def mark_deleted(connection: sa.Connection, keys: Collection[str]) -> None:
    deleted = dialect.among(connection, objects.c.key, keys)
    _move(connection, ObjectState.TOMBSTONED, ObjectState.DELETED, deleted)


def forget_deleted(connection: sa.Connection) -> None:
    expired = objects.c.since < dialect.now(connection) - TOMBSTONE_MS
    connection.execute(objects.delete().where(objects.c.state == int(ObjectState.DELETED), expired))


def _claim(
    connection: sa.Connection, keys: Collection[str], state: ObjectState, now: int
) -> set[str]:
    if not keys:
        return set()
    statement = dialect.insert(connection, objects).on_conflict_do_nothing()
    rows = [{"key": key, "state": int(state), "since": now} for key in sorted(keys)]
    return set(connection.scalars(statement.returning(objects.c.key), rows))


def _move(
    connection: sa.Connection, old: ObjectState, new: ObjectState, chosen: sa.ColumnElement[bool]
) -> None:
    moved = objects.update().where(objects.c.state == int(old), chosen)
    connection.execute(moved.values(state=int(new), since=dialect.now(connection)))
