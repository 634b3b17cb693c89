"""Holds the transactions that let a recovered database go on, and an unused one change buckets."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import StoreUnavailable
from lakestream.api.logs import IndexEntry
from lakestream.api.pins import Pin
from lakestream.api.policy import TableIdentifier
from lakestream.metadata import dialect, migrations, schema
from lakestream.metadata.cluster import owner, processes
from lakestream.metadata.journal import position, rebuild
from lakestream.metadata.journal.position import Position
from lakestream.metadata.log import index, objects, pins, producers
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.producers import States
from lakestream.registry import sql as registry_sql
from lakestream.tables.sinks.iceberg.sql import pointers
from lakestream.tables.sql import materializations

_PINS_REVISION = "0012"


class Log(NamedTuple):
    """The columns of `logs` that every release has, since a backup may lack later migrations."""

    id: int
    state: int
    start_offset: int
    end_offset: int


class Resumption(NamedTuple):
    """All that the last transaction of a recovery writes."""

    fence: int
    generation: int
    journal: Position | None  # Set if the journal begins anew.
    counters: Mapping[str, int]
    ends: Mapping[int, int]
    unread: Mapping[int, int]  # By log: how many of the offsets that it passes no table can have.
    lost: Sequence[tuple[int, int, int]]  # The ranges to unindex: a log, a start and an end.
    unpinned: Collection[str]  # The keys of lost objects that tables had.
    entries: Sequence[IndexEntry]  # Salvaged, and below `ends`.
    producers: States


def load_logs(connection: sa.Connection, log_id: int | None = None) -> dict[int, Log]:
    query = sa.select(*schema.logs.c[Log._fields]).order_by(schema.logs.c.id)
    rows = connection.execute(query if log_id is None else query.where(schema.logs.c.id == log_id))
    return {row.id: Log._make(row) for row in rows}


def indexed(connection: sa.Connection, keys: Collection[str]) -> list[str]:
    """Those of the keys that an index row or a pin names."""
    found = (
        sa.select(key).where(dialect.among(connection, key, keys)) for key in _keys(connection)
    )
    return list(connection.scalars(sa.union(*found)))


def indexed_after(connection: sa.Connection, after: str, limit: int) -> list[str]:
    """A page of the keys that index rows or pins name."""
    pages = (
        sa.select(key).where(key > after).distinct().order_by(key).limit(limit).subquery().select()
        for key in _keys(connection)
    )
    return list(connection.scalars(sa.union(*pages).order_by("object_key").limit(limit)))


def pinned(connection: sa.Connection, keys: Collection[str]) -> list[tuple[TableIdentifier, Pin]]:
    return pins.naming(connection, keys) if _has_pins(connection) else []


def _has_pins(connection: sa.Connection) -> bool:
    """A recovery is planned before a backup is migrated."""
    return migrations.revision(connection) >= _PINS_REVISION


def _keys(connection: sa.Connection) -> list[sa.Column[str]]:
    tables = (schema.log_index, schema.pins) if _has_pins(connection) else (schema.log_index,)
    return [table.c.object_key for table in tables]


def ranges_in(connection: sa.Connection, keys: Collection[str]) -> list[tuple[int, int, int, str]]:
    """The log, start, end and key of each index row that names one of the objects."""
    entry = schema.log_index.c
    query = sa.select(entry.log_id, entry.start_offset, entry.end_offset, entry.object_key)
    return list(connection.execute(query.where(dialect.among(connection, entry.object_key, keys))))


def count_objects(connection: sa.Connection) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(schema.objects)).scalar_one()


def last_append_time(connection: sa.Connection) -> int:
    return int(connection.scalar(sa.select(sa.func.max(schema.logs.c.append_time))) or 0)


def repoint(connection: sa.Connection, key: str, copy: str) -> None:
    """Makes the index and the pins name an object's copy in its place."""
    if not objects.publish(connection, [copy], dialect.now_ms(connection)):
        raise StoreUnavailable(f"copying {key} took too long")
    connection.execute(
        schema.log_index.update()
        .where(schema.log_index.c.object_key == key)
        .values(object_key=copy)
    )
    pins.repoint(connection, key, copy)


def resume(connection: sa.Connection, new: Resumption) -> None:
    """Raises the counters and the logs' ends, and mends the index."""
    rebuild.check_turn(connection, new.fence)
    counters, ends, lost = new.counters, new.ends, new.lost
    if new.journal:
        position.restart(connection, new.journal)
    connection.execute(schema.journal_position.update().values(generation=new.generation))
    connection.execute(schema.cluster.update().values(dict(counters)))
    # Whoever remembers a version from before reads the whole catalog again.
    connection.execute(schema.catalog_entries.update().values(version=counters["catalog_version"]))
    connection.execute(schema.leases.delete().where(~schema.leases.c.name.startswith(owner.LEASE)))
    for table in (schema.members, schema.writers):
        connection.execute(table.delete())
    producers.save(connection, new.producers)
    producers.outdate(connection, {log_id for log_id, _, _ in lost})
    registry_sql.skip_schema_ids(connection)
    if connection.scalar(sa.select(sa.exists().select_from(schema.pins))):
        # A zero-copy table compares itself with its pins at its next attempt, which is now.
        connection.execute(materializations.update().values(due=0))
        lost_pins = dialect.among(connection, schema.pins.c.object_key, new.unpinned)
        connection.execute(schema.pins.delete().where(lost_pins))
    rows = logs.lock(connection, {*ends, *(log_id for log_id, _, _ in lost)})
    for log_id, start, end in lost:
        waiting, inline = index.remove(connection, log_id, start, end)
        row = rows[log_id]
        rows[log_id] = row._replace(
            waiting_bytes=row.waiting_bytes - waiting, inline_bytes=row.inline_bytes - inline
        )
    objects.adopt(connection, {entry.key for entry in new.entries if entry.key})
    index.add(connection, new.entries)
    for entry in new.entries:
        row = rows[entry.log_id]
        rows[row.id] = row._replace(
            append_time=entry.append_time,
            appended_bytes=row.appended_bytes + entry.size,
            waiting_bytes=row.waiting_bytes + entry.size,
            waiting_since=row.waiting_since if row.waiting_bytes else entry.append_time,
        )
    for log_id in {*(ends.keys() - new.unread.keys()), *(log_id for log_id, _, _ in lost)}:
        rows[log_id] = rows[log_id]._replace(aborted_records=0)
    for log_id, count in new.unread.items():  # Or a table's rebuild would take them for lost rows.
        rows[log_id] = rows[log_id]._replace(aborted_records=rows[log_id].aborted_records + count)
    moved = [r._replace(end_offset=max(r.end_offset, ends.get(r.id, 0))) for r in rows.values()]
    counted = "appended_bytes", "waiting_bytes", "waiting_since", "inline_bytes", "aborted_records"
    logs.save(connection, moved, "end_offset", "append_time", *counted)


def unpair(connection: sa.Connection, cluster_id: str, name: str) -> bool:
    """Frees the database from its bucket, if the cluster is empty, idle and owned by `name`.

    Returns whether it did. The cluster gets a new id, so the old marker no longer fits it.
    """
    stored = (
        sa.exists().where(schema.logs.c.end_offset > 0),
        sa.exists().select_from(schema.objects),
        sa.exists().select_from(pointers),
    )
    if owner.holder(connection) != name or processes.live(connection):
        return False
    unused = schema.cluster.update().where(
        schema.cluster.c.cluster_id == cluster_id, *(~each for each in stored)
    )
    if not connection.execute(unused.values(cluster_id=uuid.uuid4().hex, watermark=0)).rowcount:
        return False
    position.restart(connection, Position(position.load(connection).triggers))
    return True
