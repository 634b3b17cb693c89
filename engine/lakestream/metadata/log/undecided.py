"""Keeps the records of open transactions from readers, and then lets them pass or removes them.

An index entry holds the batches of one transaction, and then names its producer, or of none. A row
of `open_ranges` says where an open transaction begins in a log, and the log's `open_offset` is the
lowest of those. The log's lock covers both. Below that offset the index holds only committed
records, so nothing else needs to know of transactions.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from lakestream.api.logs import LogState, Tier
from lakestream.api.transactions import Transaction
from lakestream.api.units import INT64_MAX
from lakestream.metadata import dialect, primary_keys
from lakestream.metadata.log import index, transactional_ids, trim
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.append_state import Undecided
from lakestream.metadata.log.ranges import within
from lakestream.metadata.schema import log_index, open_ranges

# What one step of an abort takes on. Appends to those logs wait for it.
ABORTED_LOGS, ABORTED_ENTRIES = 200, 2000

_RANGE = ("log_id", "producer_id", "first_offset")
# No range begins below its log's `open_offset`. Searching from there passes over the ranges of
# ended transactions, which PostgreSQL keeps while a snapshot is held.
_WANTED = "unnest(%b::bigint[], %b::bigint[]) AS wanted(log, low)"
_FIRST = (
    f"FROM open_ranges, {primary_keys.IN_KEY_ORDER} "
    "WHERE log_id = wanted.log AND first_offset >= wanted.low {} ORDER BY first_offset LIMIT 1"
)
_CLOSE = f"""
DELETE FROM open_ranges WHERE ctid = ANY(ARRAY(
    SELECT found.ctid FROM {_WANTED},
    LATERAL (SELECT open_ranges.ctid {_FIRST.format("AND producer_id = %s")}) AS found
))
"""
_LOWEST = f"""
SELECT log, first_offset FROM {_WANTED}, LATERAL (SELECT first_offset {_FIRST.format("")}) AS found
"""

Released = dict[int, int]  # The new stable offset of each log in which it has moved.


def add(connection: sa.Connection, new: Undecided) -> None:
    """Writes what a commit of appends adds to transactions. It holds their locks and the logs'."""
    index.add(connection, new.entries, new.producer_ids)
    transactional_ids.save(connection, new.transactions)
    dialect.put_rows(connection, open_ranges, _RANGE, new.ranges)
    # A log's ranges come in the order of their offsets, so the first is the lowest.
    logs.hold(connection, {log_id: first for log_id, _, first in reversed(new.ranges)})


def commit(connection: sa.Connection, transaction: Transaction) -> Released:
    """Lets readers have all of the transaction's records."""
    written = transaction.written
    return _release(connection, transaction.written_by, written, logs.lock(connection, written))


def abort_some(connection: sa.Connection, transaction: Transaction) -> Released:
    """Removes some of the transaction's entries, and notes in it how far that has come.

    A log's stable offset passes them only once the last is gone.
    """
    starts = dict(itertools.islice(transaction.written.items(), ABORTED_LOGS))
    if not starts:
        return {}
    trim.take_turn(connection, starts)
    rows = logs.lock(connection, starts)
    # GC erases the entries of a purged log, and takes its locks in the other order.
    live = {i: (starts[i], INT64_MAX) for i, row in rows.items() if row.state != LogState.PURGED}
    each = max(ABORTED_ENTRIES // len(starts), 1)
    chosen = within(connection, live, each, producer_id=transaction.written_by)
    returned = log_index.c["log_id", "end_offset", "tier", "size", "records"]
    removed: dict[int, list[Any]] = defaultdict(list)
    if live:
        for entry in connection.execute(log_index.delete().where(chosen).returning(*returned)):
            removed[entry.log_id].append(entry)
    for log_id, entries in removed.items():
        rows[log_id] = _without(rows[log_id], entries)
        transaction.logs[log_id] = max(entry.end_offset for entry in entries)
    counters = "waiting_bytes", "waiting_since", "inline_bytes", "aborted_records"
    logs.save(connection, [rows[log_id] for log_id in removed], *counters)
    done = {log_id for log_id in starts if len(removed[log_id]) < each}
    for log_id in done:
        del transaction.logs[log_id]
    return _release(connection, transaction.written_by, done, rows)


def first_offsets(
    connection: sa.Connection, log_ids: Collection[int], limit: int
) -> dict[tuple[int, int], int]:
    """Where each open transaction begins, by log id and producer id."""
    query = sa.select(*open_ranges.c[_RANGE])
    query = query.where(dialect.among(connection, open_ranges.c.log_id, log_ids))
    return {(log, producer): at for log, producer, at in connection.execute(query.limit(limit))}


def _without(row: logs.LogRow, entries: list[Any]) -> logs.LogRow:
    sizes = Counter[int]()
    for entry in entries:
        sizes[entry.tier] += entry.size
    waiting = row.waiting_bytes - sizes.total()
    return row._replace(
        waiting_bytes=waiting,
        waiting_since=row.waiting_since if waiting else 0,
        inline_bytes=row.inline_bytes - sizes[Tier.INLINE],
        aborted_records=row.aborted_records + sum(entry.records for entry in entries),
    )


def _release(
    connection: sa.Connection,
    producer_id: int,
    log_ids: Collection[int],
    locked: Mapping[int, logs.LogRow],
) -> Released:
    if not log_ids:
        return {}
    lows = {log_id: locked[log_id].open_offset if log_id in locked else 0 for log_id in log_ids}
    still_open = _close_ranges(connection, producer_id, lows)
    moved = [
        row._replace(open_offset=offset)
        for log_id, row in locked.items()
        if log_id in log_ids and (offset := still_open.get(log_id, INT64_MAX)) != row.open_offset
    ]
    logs.save(connection, moved, "open_offset")
    return {row.id: row.bounds.stable for row in moved}


def _close_ranges(
    connection: sa.Connection, producer_id: int, lows: Mapping[int, int]
) -> dict[int, int]:
    """Removes the producer's ranges, and gives the lowest that is left in each log."""
    if dialect.is_postgresql(connection):
        wanted = list(lows), list(lows.values())
        connection.exec_driver_sql(_CLOSE, (*wanted, producer_id))
        return dict(connection.exec_driver_sql(_LOWEST, wanted).all())
    in_logs = dialect.among(connection, open_ranges.c.log_id, lows)
    own = open_ranges.c.producer_id == producer_id
    connection.execute(open_ranges.delete().where(in_logs, own))
    lowest = sa.select(open_ranges.c.log_id, sa.func.min(open_ranges.c.first_offset))
    return dict(connection.execute(lowest.where(in_logs).group_by(open_ranges.c.log_id)).all())
