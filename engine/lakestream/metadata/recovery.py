"""The one transaction that lets a restored database go on."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from lakestream.metadata import cluster, index, logs, ownership, registry, tables
from lakestream.metadata.cluster import ClusterRow


def resume(
    connection: sa.Connection,
    counters: Mapping[str, int],
    ends: Mapping[int, int],
    lost: Sequence[tuple[int, int, int]],
) -> ClusterRow:
    """Raises the counters and log ends, and unindexes the `lost` (log, start, end) ranges."""
    connection.execute(tables.cluster.update().values(dict(counters)))
    # A process that outlived the restore reads the whole catalog again.
    connection.execute(tables.catalog_entries.update().values(version=counters["catalog_version"]))
    connection.execute(tables.leases.delete().where(tables.leases.c.name != ownership.LEASE))
    for table in (tables.members, tables.writers):
        connection.execute(table.delete())
    # What they remember is behind what producers have sent; one that is unknown starts afresh.
    connection.execute(tables.producers.delete())
    registry.skip_schema_ids(connection)
    rows = logs.lock(connection, {*ends, *(log_id for log_id, _, _ in lost)})
    for log_id, start, end in lost:
        waiting, inline = index.remove(connection, log_id, start, end)
        row = rows[log_id]
        rows[log_id] = row._replace(
            waiting_bytes=row.waiting_bytes - waiting, inline_bytes=row.inline_bytes - inline
        )
    moved = [r._replace(end_offset=max(r.end_offset, ends.get(r.id, 0))) for r in rows.values()]
    logs.save(connection, moved, "end_offset", "waiting_bytes", "inline_bytes")
    return cluster.advance(connection)
