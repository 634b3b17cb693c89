"""Holds the transactions that let a restored database go on, and an unused one change buckets."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import StoreUnavailable
from lakestream.metadata import dialect, schema
from lakestream.metadata.cluster import owner, processes
from lakestream.metadata.log import index, objects, producers
from lakestream.metadata.log import rows as logs
from lakestream.registry import sql as registry_sql
from lakestream.tables.sinks.iceberg.sql import pointers


class Log(NamedTuple):
    """The columns of `logs` that every release has, since a backup may lack later migrations."""

    id: int
    state: int
    start_offset: int
    end_offset: int


def load_logs(connection: sa.Connection, log_id: int | None = None) -> dict[int, Log]:
    query = sa.select(*schema.logs.c[Log._fields]).order_by(schema.logs.c.id)
    rows = connection.execute(query if log_id is None else query.where(schema.logs.c.id == log_id))
    return {row.id: Log._make(row) for row in rows}


def indexed(connection: sa.Connection, keys: Collection[str]) -> list[str]:
    """Those of the keys that an index row names."""
    key = schema.log_index.c.object_key
    query = sa.select(key).where(dialect.among(connection, key, keys)).distinct()
    return list(connection.scalars(query))


def repoint(connection: sa.Connection, key: str, copy: str) -> None:
    """Makes the index name an object's copy in its place."""
    if not objects.publish(connection, [copy], dialect.now_ms(connection)):
        raise StoreUnavailable(f"copying {key} took too long")
    rows = schema.log_index.update().where(schema.log_index.c.object_key == key)
    connection.execute(rows.values(object_key=copy))


def resume(
    connection: sa.Connection,
    counters: Mapping[str, int],
    ends: Mapping[int, int],
    lost: Sequence[tuple[int, int, int]],
) -> None:
    """Raises the counters and log ends, and unindexes the `lost` (log, start, end) ranges."""
    connection.execute(schema.cluster.update().values(dict(counters)))
    # A process that outlived the restore reads the whole catalog again.
    connection.execute(schema.catalog_entries.update().values(version=counters["catalog_version"]))
    connection.execute(schema.leases.delete().where(~schema.leases.c.name.startswith(owner.LEASE)))
    for table in (schema.members, schema.writers):
        connection.execute(table.delete())
    producers.outdate(connection, {log_id for log_id, _, _ in lost})
    registry_sql.skip_schema_ids(connection)
    rows = logs.lock(connection, {*ends, *(log_id for log_id, _, _ in lost)})
    for log_id, start, end in lost:
        waiting, inline = index.remove(connection, log_id, start, end)
        row = rows[log_id]
        rows[log_id] = row._replace(
            waiting_bytes=row.waiting_bytes - waiting, inline_bytes=row.inline_bytes - inline
        )
    moved = [r._replace(end_offset=max(r.end_offset, ends.get(r.id, 0))) for r in rows.values()]
    logs.save(connection, moved, "end_offset", "waiting_bytes", "inline_bytes")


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
    return connection.execute(unused.values(cluster_id=uuid.uuid4().hex, watermark=0)).rowcount > 0
