"""Replaces index entries with compacted ones, each time in one transaction under a lease.

Above a log's compacted offset come its packed entries, and then the loose ones. The log's
`waiting_bytes` and `waiting_since` count the loose ones alone.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import LeaseLost
from lakestream.api.logs import IndexEntry, LogState, Tier, is_pack
from lakestream.api.units import INT64_MAX
from lakestream.metadata import dialect
from lakestream.metadata.cluster import leases
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import index, objects, pins, trim
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.ranges import Ranges, within
from lakestream.metadata.schema import log_index

_entry = log_index.c
_IS_INLINE = _entry.tier == int(Tier.INLINE)
_COUNTERS = ("compacted_offset", "waiting_bytes", "waiting_since", "inline_bytes")


class Head(NamedTuple):
    """Enough of an entry to put it in a window. Heads sort by time, and so by offset in a log."""

    append_time: int
    end: int
    log_id: int
    size: int
    inline: bool


class Packed(NamedTuple):
    """The range of a log that is in packs."""

    start: int
    end: int
    size: int
    entries: int


def first_append_times(connection: sa.Connection, offsets: Mapping[int, int]) -> dict[int, int]:
    """When each log's first entry above the offset was appended, for the logs that have one."""
    query = sa.select(_entry.log_id, _entry.first_append_time)
    return dict(connection.execute(query.where(within(connection, _above(offsets), 1))).all())


def packed(connection: sa.Connection, ranges: Ranges) -> dict[int, Packed]:
    """The packed entries with which each range begins, for the ranges that have any."""
    loose = within(connection, ranges, 1, packed=False)
    first_loose = connection.execute(sa.select(_entry.log_id, _entry.start_offset).where(loose))
    before = {**ranges, **{log_id: (ranges[log_id][0], start) for log_id, start in first_loose}}
    totals = sa.func.max(_entry.end_offset), sa.func.sum(_entry.size), sa.func.count()
    query = sa.select(_entry.log_id, *totals).where(within(connection, before))
    return {
        log_id: Packed(ranges[log_id][0], end, int(size), count)
        for log_id, end, size, count in connection.execute(query.group_by(_entry.log_id))
    }


def heads(connection: sa.Connection, ranges: Ranges, each: int) -> list[Head]:
    """The first `each` entries of each range, oldest first."""
    query = sa.select(_entry.append_time, _entry.end_offset, _entry.log_id, _entry.size, _IS_INLINE)
    found = connection.execute(query.where(within(connection, ranges, each))).all()
    return sorted(map(Head._make, found))


def entries(connection: sa.Connection, ranges: Ranges) -> list[IndexEntry]:
    """The entries of the ranges, by log and offset."""
    found = index.entries_of(connection, index.ENTRIES.where(within(connection, ranges)))
    return sorted(found, key=lambda entry: (entry.log_id, entry.end))


def publish_compacted(
    connection: sa.Connection, held: Collection[Lease], new: Sequence[IndexEntry]
) -> None:
    """Puts Parquet and packed entries, by offset in each log, in place of those that they cover."""
    first = {entry.log_id: entry for entry in reversed(new)}
    last = {entry.log_id: entry for entry in new}
    trim.take_turn(connection, last)
    leases.check(connection, *held)
    _publish(connection, new)
    # The long statement comes before the logs are locked, so that appends do not wait for it.
    loose, inline = _remove(connection, {i: (first[i].start, last[i].end) for i in last})
    rows = _lock_live(connection, last)
    for log_id, row in rows.items():
        if first[log_id].start < row.compacted_offset:
            raise LeaseLost(f"another worker has compacted log {log_id}")
        entry, waiting = last[log_id], max(row.waiting_bytes - loose[log_id], 0)
        rows[log_id] = row._replace(
            compacted_offset=entry.end if entry.tier is Tier.PARQUET else row.compacted_offset,
            waiting_bytes=waiting,
            # No entry that is left is older. `recount` makes it exact.
            waiting_since=max(row.waiting_since, entry.append_time) if waiting else 0,
            inline_bytes=row.inline_bytes - inline[log_id],
        )
    index.add(connection, [entry for entry in new if entry.log_id in rows])
    logs.save(connection, rows.values(), *_COUNTERS)


def recount(
    connection: sa.Connection, held: Collection[Lease], loose_from: Mapping[int, int]
) -> set[int]:
    """Counts each log's entries above the offset. Gives the logs whose compacted offset moved."""
    trim.take_turn(connection, loose_from)
    leases.check(connection, *held)
    # A long pass or damage leaves many entries. Appends wait only while the newest are counted.
    ends = {row.id: row.end_offset for row in logs.load(connection, loose_from).values()}
    left = _totals(connection, {log_id: (loose_from[log_id], end) for log_id, end in ends.items()})
    rows = _lock_live(connection, loose_from)
    grown = {row.id: ends[row.id] for row in rows.values() if row.end_offset > ends[row.id]}
    for log_id, (size, oldest, inline) in _totals(connection, _above(grown)).items():
        waiting, since, inline_bytes = left.get(log_id, (0, oldest, 0))
        left[log_id] = waiting + size, since, inline_bytes + inline
    behind = {
        row.id: (row.compacted_offset, row.decided_offset)
        for row in rows.values()
        if row.compacted_offset < row.decided_offset
        and (row.id not in left or row.decided_offset < row.end_offset)
    }
    # With no decided entry left, a log passes what a trim, an abort or a recovery skipped.
    firsts = sa.select(_entry.log_id).where(within(connection, behind, 1))
    empty = behind.keys() - set(connection.scalars(firsts))
    changed = []
    for row in rows.values():
        waiting, since, inline_bytes = left.get(row.id, (0, 0, 0))
        counted = row._replace(
            compacted_offset=row.decided_offset if row.id in empty else row.compacted_offset,
            waiting_bytes=waiting,
            waiting_since=since,
            inline_bytes=inline_bytes,
        )
        if counted != row:
            changed.append(counted)
    logs.save(connection, changed, *_COUNTERS)
    return empty


def publish_rewritten(
    connection: sa.Connection,
    lease: Lease,
    old: Sequence[IndexEntry],
    new: IndexEntry | None,
    removes: bool,
) -> None:
    """Replaces neighbouring Parquet entries with `new`, which is None if no record is left.

    `removes` says that key compaction has left records out.
    """
    leases.check(connection, lease)
    log_id = old[0].log_id
    _publish(connection, [new] if new else [])
    row = logs.lock(connection, [log_id]).get(log_id)
    if row and row.state != LogState.PURGED:
        index.remove(connection, log_id, old[0].start, old[-1].end)
        index.add(connection, [new] if new else [])
        if removes and row.aborted_records:
            logs.save(connection, [row._replace(aborted_records=0)], "aborted_records")


def publish_merged(
    connection: sa.Connection, lease: Lease, old: Sequence[IndexEntry], new: IndexEntry
) -> bool:
    """`publish_rewritten` for a merge, unless a zero-copy table could no longer follow it.

    Such a table may have taken some of `old` since the merge was planned.
    """
    leases.check(connection, lease)
    logs.lock(connection, [new.log_id])
    for table in pins.of_log(connection, new.log_id, old[0].start, old[-1].end):
        if any(map(table.holding, old)) and not table.holding(new):
            objects.tombstone_orphans(connection, [str(new.key)])
            return False
    publish_rewritten(connection, lease, old, new, removes=False)
    return True


def record_progress(
    connection: sa.Connection, lease: Lease, log_id: int, columns: Mapping[str, int]
) -> None:
    leases.check(connection, lease)
    rows = logs.lock(connection, [log_id]).values()
    logs.save(connection, [row._replace(**columns) for row in rows], *columns)


def record_merged(connection: sa.Connection, lease: Lease, offsets: Mapping[int, int]) -> None:
    leases.check(connection, lease)
    rows = logs.lock(connection, offsets).values()
    moved = [row._replace(merged_offset=offsets[row.id]) for row in rows]
    logs.save(connection, moved, "merged_offset")


def _publish(connection: sa.Connection, entries: Sequence[IndexEntry]) -> None:
    keys = {entry.key for entry in entries if entry.key}
    if refused := keys - objects.publish(connection, keys, dialect.now_ms(connection)):
        raise LeaseLost(f"object {min(refused)} took so long that it was given up")


def _remove(connection: sa.Connection, ranges: Ranges) -> tuple[Counter[int], Counter[int]]:
    """Removes the entries of the ranges, and gives each log's loose and inline bytes among them."""
    loose, inline = Counter[int](), Counter[int]()
    statement = log_index.delete().where(within(connection, ranges))
    removed = connection.execute(statement.returning(_entry.log_id, _entry.object_key, _entry.size))
    for log_id, key, size in removed.all():
        if key is None:
            inline[log_id] += size
        if not is_pack(key):
            loose[log_id] += size
    return loose, inline


def _totals(connection: sa.Connection, ranges: Ranges) -> dict[int, tuple[int, int, int]]:
    """The bytes, the oldest append time and the inline bytes of each range that has entries."""
    inline = sa.case((_IS_INLINE, _entry.size), else_=0)
    totals = sa.func.sum(_entry.size), sa.func.min(_entry.append_time), sa.func.sum(inline)
    query = sa.select(_entry.log_id, *totals).where(within(connection, ranges))
    found = connection.execute(query.group_by(_entry.log_id))
    return {log_id: (int(size), oldest, int(inline)) for log_id, size, oldest, inline in found}


def _lock_live(connection: sa.Connection, log_ids: Collection[int]) -> dict[int, logs.LogRow]:
    locked = logs.lock(connection, log_ids).values()
    return {row.id: row for row in locked if row.state != LogState.PURGED}


def _above(offsets: Mapping[int, int]) -> Ranges:
    return {log_id: (offset, INT64_MAX) for log_id, offset in offsets.items()}
