"""Moves a log's start offset. It never goes back, and never past the log's end."""

from collections.abc import Collection

import sqlalchemy as sa

from lakestream.api.logs import LogState, dropped_error
from lakestream.metadata import dialect
from lakestream.metadata.cluster import leases
from lakestream.metadata.log import index
from lakestream.metadata.log import rows as logs

_LOCK_SPACE = 0x4C535452  # Any number that sets these advisory locks apart from others.
_LOCKS = 16  # As many as compaction has shards, so that compactors do not wait for each other.
_TAKE_TURN = f"SELECT pg_advisory_xact_lock({_LOCK_SPACE}, n) FROM unnest(%s::int[]) AS n"


def take_turn(connection: sa.Connection, log_ids: Collection[int]) -> None:
    """Keeps compaction and erasing trims of the logs apart. It comes before any other lock.

    Compaction locks entries and then logs, and a trim a log and then entries. Without turns they
    would wait for each other, or deadlock, while holding logs that appends need.
    """
    if dialect.is_postgresql(connection):
        connection.exec_driver_sql(_TAKE_TURN, (sorted({i % _LOCKS for i in log_ids}),))


def trim(
    connection: sa.Connection,
    log_id: int,
    offset: int,
    *,
    erase: bool,
    for_table: bool = False,
    lease: leases.Lease | None = None,
) -> int:
    """Hides the records below `offset`, and returns the new start offset.

    `erase` also removes the entries wholly below it. `for_table` spares what the table still needs.
    """
    if erase:
        take_turn(connection, [log_id])
    if lease:
        leases.check(connection, lease)
    row = logs.lock(connection, [log_id]).get(log_id)
    if row is None or row.state == LogState.PURGED:
        raise dropped_error(log_id)
    if for_table:
        offset = min(offset, max(row.materialized_offset, row.start_offset))
    offset = min(offset, row.end_offset)
    waiting, inline = index.remove(connection, log_id, -1, offset) if erase else (0, 0)
    row = row._replace(
        start_offset=max(row.start_offset, offset),
        waiting_bytes=row.waiting_bytes - waiting,
        inline_bytes=row.inline_bytes - inline,
    )
    logs.save(connection, [row], "start_offset", "waiting_bytes", "inline_bytes")
    return row.start_offset
