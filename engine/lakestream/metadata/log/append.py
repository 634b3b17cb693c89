"""Commits appends: one transaction makes them durable and gives them their offsets.

A writer has one commit in flight, and keeps its outcomes in its own row. Sending the same commit
again, after a lost reply, waits on that row and then gets the same outcomes.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import sqlalchemy as sa

from lakestream.api import idempotence
from lakestream.api.errors import StoreUnavailable
from lakestream.api.idempotence import AppendStatus, ProducerSequence, RecentBatch
from lakestream.api.logs import Extent, IndexEntry, LogState, Tier
from lakestream.api.values import Bytes
from lakestream.metadata import dialect
from lakestream.metadata.log import index, objects, producers
from lakestream.metadata.log import rows as logs

CHANNEL = "lakestream_appends"
_MAX_NOTIFICATION = 7900  # PostgreSQL refuses 8000 bytes.
_OUTCOME = struct.Struct(">Bqqq")
# The columns of a log's row that an append changes.
_MOVED = (
    *("end_offset", "append_time", "appended_bytes"),
    *("waiting_bytes", "waiting_since", "inline_bytes"),
)


class Append(NamedTuple):
    """Batches for one log, as they go into a commit."""

    log_id: int
    data: Bytes
    records: int
    max_timestamp: int
    log_append_time: bool
    sequence: ProducerSequence | None
    session: int  # The id of its `WriteSession`.
    key: str | None = None  # The WAL object that holds it at `position`; None keeps it inline.
    position: int = 0
    oldest: bool = False  # Its producer has no earlier batch under way.


class Outcome(NamedTuple):
    """What became of one append: an `AppendStatus` and, if it is stored, where and when."""

    status: int
    offset: int = -1
    append_time: int = -1
    log_start: int = -1


def commit(
    connection: sa.Connection, writer: str, number: int, appends: Sequence[Append]
) -> list[Outcome]:
    """Runs the writer's commit `number`. `appends` are in the order that each log takes them."""
    done, saved, now = connection.execute(_lock_writer(connection), {"id": writer}).one()
    if done == number:
        return list(map(Outcome._make, _OUTCOME.iter_unpack(saved)))
    if done > number:
        raise StoreUnavailable("a later commit of this writer has overtaken this one")
    published = objects.publish(connection, {a.key for a in appends if a.key}, now)
    rows = logs.lock(connection, {append.log_id for append in appends})
    known = {}
    if ids := {append.sequence.producer_id for append in appends if append.sequence}:
        known = producers.load(connection, rows, ids)
    assignment = _Assignment(rows, known, published, now)
    outcomes = [assignment.assign(append) for append in appends]
    index.add(connection, assignment.entries())
    logs.save(connection, assignment.moved.values(), *_MOVED)
    producers.save(connection, assignment.producers)
    packed = b"".join(_OUTCOME.pack(*outcome) for outcome in outcomes)
    ends = ",".join(f"{row.id}:{row.end_offset}" for row in assignment.moved.values())
    values = {"id": writer, "sequence": number, "now": now, "outcomes": packed}
    values["ends"] = ends if len(ends) < _MAX_NOTIFICATION else ""
    connection.execute(_record(connection), values)
    return outcomes


@dialect.built_once
def _lock_writer(connection: sa.Connection) -> sa.Executable:
    return sa.text(
        "INSERT INTO writers (id, outcomes) VALUES (:id, '') "
        "ON CONFLICT (id) DO UPDATE SET id = excluded.id "
        f"RETURNING sequence, outcomes, {dialect.now(connection)}"
    )


@dialect.built_once
def _record(connection: sa.Connection) -> sa.Executable:
    notify = f" RETURNING pg_notify('{CHANNEL}', :ends)"
    return sa.text(
        "UPDATE writers SET sequence = :sequence, commit_time = :now, outcomes = :outcomes "
        f"WHERE id = :id{notify if dialect.is_postgresql(connection) else ''}"
    )


class _Assignment:
    """Works out one commit's offsets, index entries and producer states, without any I/O."""

    def __init__(
        self, rows: dict[int, logs.LogRow], known: producers.States, published: set[str], now: int
    ) -> None:
        self.moved: dict[int, logs.LogRow] = {}
        self.producers: producers.States = {}
        self._rows, self._known, self._published, self._now = rows, known, published, now
        self._runs: dict[int, list[tuple[int, list[Append]]]] = {}
        self._ends = {log_id: row.end_offset for log_id, row in rows.items()}
        self._broken: set[int] = set()

    def assign(self, append: Append) -> Outcome:
        if append.session in self._broken:
            return Outcome(AppendStatus.SKIPPED)
        if append.key and append.key not in self._published:
            self._broken.add(append.session)
            return Outcome(AppendStatus.OBJECT_REFUSED)
        row = self._rows.get(append.log_id)
        if row is None or row.state >= LogState.RETIRED:
            return Outcome(AppendStatus.DROPPED)
        offset, time = self._ends[row.id], max(self._now, row.append_time)
        status, producer = AppendStatus.STORED, None
        if sequence := append.sequence:
            producer = self._known.get((row.id, sequence.producer_id))
            status = idempotence.check_sequence(producer, sequence, append.records, append.oldest)
            if producer and (first := producer.retried(sequence, append.records)):
                return Outcome(status, first.offset, first.append_time, row.start_offset)
        if row.state == LogState.FENCED:
            status = AppendStatus.FENCED
        if status is not AppendStatus.STORED:
            return Outcome(status, log_start=row.start_offset)
        if sequence:
            key = (row.id, sequence.producer_id)
            batch = RecentBatch(sequence.first_sequence, append.records, offset, time)
            producer = idempotence.remember(producer, sequence.epoch, batch)
            self._known[key] = self.producers[key] = producer
        self._ends[row.id] += append.records
        runs = self._runs.setdefault(row.id, [])
        head = runs[-1][1][0] if runs else None
        if head and (head.key, head.log_append_time) == (append.key, append.log_append_time):
            runs[-1][1].append(append)
        else:
            runs.append((offset, [append]))
        return Outcome(status, offset, time, row.start_offset)

    def entries(self) -> list[IndexEntry]:
        found: list[IndexEntry] = []
        for log_id, runs in self._runs.items():
            row = self._rows[log_id]
            time = max(self._now, row.append_time)
            entries = [_entry(start, run, time) for start, run in runs]
            size = sum(entry.size for entry in entries)
            self.moved[log_id] = row._replace(
                end_offset=self._ends[log_id],
                append_time=time,
                appended_bytes=row.appended_bytes + size,
                waiting_bytes=row.waiting_bytes + size,
                waiting_since=row.waiting_since if row.waiting_bytes else time,
                inline_bytes=row.inline_bytes + sum(e.size for e in entries if e.inline),
            )
            found += entries
        return found


def _entry(start: int, run: list[Append], time: int) -> IndexEntry:
    head, checksum = run[0], 0
    extents: list[Extent] = []
    for append in run:
        checksum = google_crc32c.extend(checksum, append.data)
        if extents and extents[-1].end == append.position:
            extents[-1] = Extent(extents[-1].position, extents[-1].length + len(append.data))
        elif head.key:
            extents.append(Extent(append.position, len(append.data)))
    records = sum(append.records for append in run)
    return IndexEntry(
        log_id=head.log_id,
        start=start,
        end=start + records,
        tier=Tier.WAL if head.key else Tier.INLINE,
        records=records,
        size=sum(len(append.data) for append in run),
        max_timestamp=time if head.log_append_time else max(a.max_timestamp for a in run),
        first_append_time=time,
        append_time=time,
        log_append_time=head.log_append_time,
        key=head.key,
        extents=tuple(extents),
        checksum=checksum,
        inline=None if head.key else b"".join(append.data for append in run),
    )
