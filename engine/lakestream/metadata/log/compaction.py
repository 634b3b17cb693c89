"""Replaces index entries with compacted ones, each time in one transaction under a lease."""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa

from lakestream.api.errors import LeaseLost
from lakestream.api.logs import IndexEntry, LogState, Tier
from lakestream.metadata import dialect
from lakestream.metadata.cluster import leases
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import index, objects
from lakestream.metadata.log import rows as logs
from lakestream.metadata.schema import log_index
from lakestream.metadata.schema import logs as log_rows

_OF_ITS_LOG = log_index.c.log_id == log_rows.c.id
_UNCOMPACTED = log_index.c.end_offset > log_rows.c.compacted_offset


def oldest_uncompacted(
    connection: sa.Connection, log_ids: Collection[int], max_bytes: int, max_entries: int
) -> tuple[list[IndexEntry], bool]:
    """Returns the oldest entries that are not Parquet yet, and whether more are left.

    Every log is cut at the same append time, so that a WAL object is read once for all of its logs.
    """
    chosen = (_OF_ITS_LOG, _UNCOMPACTED, dialect.among(connection, log_rows.c.id, log_ids))
    order = (log_index.c.append_time, log_index.c.end_offset, log_index.c.log_id)
    heads = sa.select(*order, log_index.c.size).where(*chosen).order_by(*order)
    rows = connection.execute(heads.limit(max_entries + 1)).all()
    count = size = 0
    while count < min(len(rows), max_entries) and size < max_bytes:
        size += rows[count].size
        count += 1
    if not count:
        return [], False
    *position, _ = rows[count - 1]
    last = sa.tuple_(*(sa.literal(value, sa.BigInteger) for value in position))
    query = index.ENTRIES.where(*chosen, sa.tuple_(*order) <= last).order_by(*order)
    return index.entries_of(connection, query), count < len(rows)


def publish_compacted(
    connection: sa.Connection,
    held: Collection[Lease],
    log_ids: Collection[int],
    entries: Sequence[IndexEntry],
) -> None:
    """Puts each entry in place of those that it covers, and recounts every log's backlog."""
    leases.check(connection, *held)
    _publish(connection, entries)
    locked = logs.lock(connection, log_ids).values()
    rows = {row.id: row for row in locked if row.state != LogState.PURGED}
    entries = [
        e for e in entries if e.log_id in rows and e.start >= rows[e.log_id].compacted_offset
    ]
    for entry in entries:
        rows[entry.log_id] = rows[entry.log_id]._replace(compacted_offset=entry.end)
    logs.save(connection, rows.values(), "compacted_offset")

    mine = dialect.among(connection, log_index.c.log_id, rows)
    compacted = sa.select(log_rows.c.compacted_offset).where(_OF_ITS_LOG).scalar_subquery()
    covered = (log_index.c.tier != int(Tier.PARQUET), log_index.c.end_offset <= compacted)
    connection.execute(log_index.delete().where(mine, *covered))
    index.add(connection, entries)

    size = log_index.c.size
    inline = sa.case((log_index.c.tier == int(Tier.INLINE), size), else_=0)
    totals = sa.func.sum(size), sa.func.sum(inline), sa.func.min(log_index.c.append_time)
    query = sa.select(log_index.c.log_id, *totals).where(mine, _OF_ITS_LOG, _UNCOMPACTED)
    grouped = connection.execute(query.group_by(log_index.c.log_id))
    left = {log_id: rest for log_id, *rest in grouped}
    for log_id, row in rows.items():
        waiting, inline_bytes, since = map(int, left.get(log_id, (0, 0, 0)))
        rows[log_id] = row._replace(
            # With nothing left, this also passes what a trim or a recovery skipped.
            compacted_offset=row.compacted_offset if waiting else row.end_offset,
            waiting_bytes=waiting,
            waiting_since=since,
            inline_bytes=inline_bytes,
        )
    columns = ("compacted_offset", "waiting_bytes", "waiting_since", "inline_bytes")
    logs.save(connection, rows.values(), *columns)


def publish_rewritten(
    connection: sa.Connection, lease: Lease, old: Sequence[IndexEntry], new: IndexEntry | None
) -> None:
    """Replaces neighbouring Parquet entries with `new`, which is None if no record is left."""
    leases.check(connection, lease)
    log_id = old[0].log_id
    _publish(connection, [new] if new else [])
    row = logs.lock(connection, [log_id]).get(log_id)
    if row and row.state != LogState.PURGED:
        index.remove(connection, log_id, old[0].start, old[-1].end)
        index.add(connection, [new] if new else [])


def record_progress(
    connection: sa.Connection, lease: Lease, log_id: int, columns: Mapping[str, int]
) -> None:
    leases.check(connection, lease)
    connection.execute(log_rows.update().where(log_rows.c.id == log_id).values(**columns))


def _publish(connection: sa.Connection, entries: Sequence[IndexEntry]) -> None:
    keys = {entry.key for entry in entries if entry.key}
    if refused := keys - objects.publish(connection, keys, dialect.now_ms(connection)):
        raise LeaseLost(f"object {min(refused)} took so long that it was given up")
