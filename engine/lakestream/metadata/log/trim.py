"""Moves a log's start offset. It never goes back, and never past the log's end."""

import sqlalchemy as sa

from lakestream.api.logs import LogState, dropped_error
from lakestream.metadata.cluster import leases
from lakestream.metadata.log import index
from lakestream.metadata.log import rows as logs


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
