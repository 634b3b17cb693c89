"""Publishes copied records. A log's end is the only checkpoint, and moves with its entries."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import LeaseLost
from lakestream.api.logs import IndexEntry, LogState
from lakestream.metadata import dialect
from lakestream.metadata.cluster import leases
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import index, objects
from lakestream.metadata.log import rows as logs
from lakestream.metadata.schema import leases as lease_rows
from lakestream.metadata.schema import mirror_logs

_MOVED = ("end_offset", "compacted_offset", "append_time", "appended_bytes", "aborted_records")


class MirrorLog(NamedTuple):
    """A row of `mirror_logs`: how to know the source's log again, and what is wrong with it."""

    log_id: int
    leader_epoch: int = -1  # The source's, of the last batch that was copied.
    last_offset: int = -1  # This and the next are of the last record that was copied.
    last_timestamp: int = -1
    complete_at: int = 0  # The copy has all that the source had then, or was only beginning.
    missed: int = 0
    problem: str = ""
    stopped: bool = False  # For good, as the source's log is no longer the one that was copied.
    may_lack_tombstones: bool = False


class Copy(NamedTuple):
    """A range of the source's offsets that is ready to be published."""

    start: int
    end: int
    entry: IndexEntry | None  # None if the range is all gaps.
    state: MirrorLog  # As of `end`.


def load(
    connection: sa.Connection, log_ids: Collection[int]
) -> dict[int, tuple[logs.LogRow, MirrorLog]]:
    """Needs one snapshot if the two rows of a log are to be of one moment."""
    query = mirror_logs.select().where(dialect.among(connection, mirror_logs.c.log_id, log_ids))
    known = {row.log_id: MirrorLog._make(row) for row in connection.execute(query)}
    rows = logs.load(connection, log_ids)
    return {log_id: (row, known.get(log_id, MirrorLog(log_id))) for log_id, row in rows.items()}


def publish(connection: sa.Connection, held: Collection[Lease], copies: Sequence[Copy]) -> set[int]:
    """Publishes each copy whose log is still mirroring, and ends where it starts. Returns those."""
    leases.check(connection, *held)
    keys = {copy.entry.key for copy in copies if copy.entry and copy.entry.key}
    if refused := keys - objects.publish(connection, keys, dialect.now_ms(connection)):
        raise LeaseLost(f"object {min(refused)} took so long that it was given up")
    rows = logs.lock(connection, [copy.state.log_id for copy in copies])
    fitting = [
        copy
        for copy in copies
        if (row := rows.get(copy.state.log_id))
        and (row.state, row.end_offset) == (LogState.MIRRORING, copy.start)
    ]
    index.add(connection, [copy.entry for copy in fitting if copy.entry])
    moved = [_after(rows[copy.state.log_id], copy) for copy in fitting if copy.end > copy.start]
    logs.save(connection, moved, *_MOVED)
    states = [copy.state for copy in fitting]
    dialect.put_rows(connection, mirror_logs, MirrorLog._fields, states, replace=True)
    return {state.log_id for state in states}


def _after(row: logs.LogRow, copy: Copy) -> logs.LogRow:
    entry = copy.entry
    gaps = copy.end - copy.start - (entry.records if entry else 0)
    return row._replace(
        end_offset=copy.end,
        compacted_offset=copy.end,
        append_time=max(row.append_time, entry.append_time if entry else 0),
        appended_bytes=row.appended_bytes + (entry.size if entry else 0),
        # No table has had these offsets, so a rebuild must not take them for lost rows.
        aborted_records=row.aborted_records + gaps,
    )


def live_leases(connection: sa.Connection, names: Collection[str]) -> Mapping[str, str]:
    """The token of each of these leases that has not expired."""
    live = lease_rows.c.expires > dialect.now(connection)
    query = sa.select(lease_rows.c.name, lease_rows.c.token)
    named = dialect.among(connection, lease_rows.c.name, names)
    return dict(connection.execute(query.where(named, live)).all())
