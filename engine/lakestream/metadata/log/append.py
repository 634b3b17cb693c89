"""Commits appends: one transaction makes them durable and gives them their offsets.

A writer has one commit in flight, and keeps its outcomes in its own row. Sending the same commit
again, after a lost reply, waits for the writer's lock and then gets the same outcomes.
"""

import math
import struct
from collections.abc import Sequence
from itertools import starmap
from time import monotonic
from typing import NamedTuple

import google_crc32c

from lakestream.api import idempotence
from lakestream.api.errors import StoreUnavailable
from lakestream.api.idempotence import AppendStatus, ProducerSequence, RecentBatch
from lakestream.api.logs import Extent, IndexEntry, LogState, Tier
from lakestream.api.transactions import (
    UNWRITTEN,
    Caller,
    ProducerEpoch,
    Refusal,
    Transaction,
    TransactionRefused,
)
from lakestream.api.units import KIB
from lakestream.api.values import Bytes
from lakestream.metadata import dialect
from lakestream.metadata.log import append_postgresql as postgresql
from lakestream.metadata.log import append_sqlite as sqlite
from lakestream.metadata.log import producers, undecided
from lakestream.metadata.log.append_state import Changes, Found, Growth, Subject, Undecided
from lakestream.metadata.transactions import CommitConnection
from lakestream.records import header

_OUTCOME = struct.Struct(">Bqqq")
_QUICK_TO_READ = 8 * KIB  # Up to here, a checksum of the bytes is cheaper than joining two.
_SLOWEST_REPLY = 1.0  # Seconds from the store's reading of its clock until that is known here.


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
    one_batch: bool = False  # `data` is a single batch, whose CRC has been checked.
    transaction: Caller | None = None  # Set for a transactional batch, which has a `sequence`.
    queued_at: float = math.inf  # By this process's monotonic clock.

    def extend_checksum(self, checksum: int) -> int:
        """Extends a CRC-32C over `data`."""
        if self.one_batch and len(self.data) > _QUICK_TO_READ:
            return header.extend_checksum(checksum, self.data)
        return int(google_crc32c.extend(checksum, self.data))


class Outcome(NamedTuple):
    """What became of one append: an `AppendStatus` or a `Refusal`, and where it is stored."""

    status: int
    offset: int = -1
    append_time: int = -1
    log_start: int = -1


def commit(
    through: CommitConnection, writer: str, number: int, appends: Sequence[Append]
) -> list[Outcome]:
    """Runs the writer's commit `number`. `appends` are in the order that each log takes them."""
    subject = Subject(
        writer,
        number,
        sorted({append.log_id for append in appends}),
        sorted({(a.log_id, a.sequence.producer_id) for a in appends if a.sequence}),
        sorted({append.key for append in appends if append.key}),
        sorted({append.transaction.id for append in appends if append.transaction}),
    )
    lock, write, asked = sqlite.lock, sqlite.write, monotonic()
    if dialect.is_postgresql(through.connection):
        lock, write = postgresql.lock, postgresql.write
        starting = {
            (a.log_id, a.sequence.producer_id)
            for a in appends
            if a.sequence and not a.sequence.first_sequence
        }
        if not subject.transactional_ids and (
            guessed := postgresql.guess(through, subject, starting)
        ):
            outcomes, changes = _decide(guessed, appends, asked)
            if postgresql.try_write(through, subject, guessed, changes):
                return outcomes
    found = lock(through, subject)
    if found.done > number:
        raise StoreUnavailable("a later commit of this writer has overtaken this one")
    if found.done == number:
        # Writing them again waits for the standbys, which may still lack the first attempt.
        outcomes = list(map(Outcome._make, _OUTCOME.iter_unpack(found.outcomes)))
        changes = Changes(found.outcomes)
    else:
        outcomes, changes = _decide(found, appends, max(asked, monotonic() - _SLOWEST_REPLY))
    if changes.undecided:
        undecided.add(through.connection, changes.undecided)
    write(through, subject, found, changes)
    return outcomes


def _decide(found: Found, appends: Sequence[Append], at: float) -> tuple[list[Outcome], Changes]:
    """`at` is the monotonic time of `found.now`, or a little earlier."""
    assignment = _Assignment(found, at)
    outcomes = [assignment.assign(append) for append in appends]
    return outcomes, assignment.changes(outcomes)


class _Assignment:
    """Works out one commit's offsets, index entries and producer states, without any I/O."""

    def __init__(self, found: Found, at: float) -> None:
        self._at = at
        self._heads, self._publishable, self._now = found.heads, found.publishable, found.now
        self._known = dict(found.producers)
        self._changed: producers.States = {}
        self._runs: dict[int, list[tuple[int, list[Append]]]] = {}
        self._ends = {log_id: head.end_offset for log_id, head in found.heads.items()}
        self._broken: set[int] = set()
        self._transactions, self._grown_transactions = found.transactions, set[str]()

    def assign(self, append: Append) -> Outcome:
        if append.session in self._broken:
            return Outcome(AppendStatus.SKIPPED)
        if append.key and append.key not in self._publishable:
            self._broken.add(append.session)
            return Outcome(AppendStatus.OBJECT_REFUSED)
        log_id = append.log_id
        row = self._heads.get(log_id)
        if row is None or row.state >= LogState.RETIRED:
            return Outcome(AppendStatus.DROPPED)
        if row.state == LogState.MIRRORING:
            return Outcome(AppendStatus.MIRRORING, log_start=row.start_offset)
        if append.transaction and (refusal := self._admit(append.transaction, append)):
            return Outcome(refusal, log_start=row.start_offset)
        offset, time = self._ends[log_id], max(self._now, row.append_time)
        status, producer = AppendStatus.STORED, None
        if sequence := append.sequence:
            producer = self._known.get((log_id, sequence.producer_id))
            status = idempotence.check_sequence(producer, sequence, append.records, append.oldest)
            if producer and (first := producer.retried(sequence, append.records)):
                if append.transaction and self._is_of_another(append.transaction, log_id, first):
                    return Outcome(Refusal.REUSED_SEQUENCE, log_start=row.start_offset)
                return Outcome(status, first.offset, first.append_time, row.start_offset)
        if row.state == LogState.FENCED:
            status = AppendStatus.FENCED
        if status is not AppendStatus.STORED:
            return Outcome(status, log_start=row.start_offset)
        if sequence:
            key = (log_id, sequence.producer_id)
            batch = RecentBatch(sequence.first_sequence, append.records, offset, time)
            producer = idempotence.remember(producer, sequence.epoch, batch)
            self._known[key] = self._changed[key] = producer
        self._ends[log_id] += append.records
        runs = self._runs.setdefault(log_id, [])
        head = runs[-1][1][0] if runs else None
        if head and (head.key, head.log_append_time, head.transaction) == (
            append.key,
            append.log_append_time,
            append.transaction,
        ):
            runs[-1][1].append(append)
        else:
            runs.append((offset, [append]))
        return Outcome(status, offset, time, row.start_offset)

    def changes(self, outcomes: list[Outcome]) -> Changes:
        entries, grown = [], {}
        added = Undecided([], [], [], []) if self._transactions else None
        for log_id, runs in self._runs.items():
            time, size, inline = max(self._now, self._heads[log_id].append_time), 0, 0
            for start, run in runs:
                entry = _entry(start, run, time)
                if added and (caller := run[0].transaction):
                    self._add_undecided(added, self._transactions[caller.id], entry)
                else:
                    entries.append(entry)
                size += entry.size
                inline += 0 if entry.key else entry.size
            grown[log_id] = Growth(self._ends[log_id], time, size, inline)
        packed = b"".join(starmap(_OUTCOME.pack, outcomes))
        if added:
            added.transactions.extend(self._transactions[name] for name in self._grown_transactions)
        return Changes(packed, self._publishable, entries, grown, self._changed, added)

    def _admit(self, caller: Caller, append: Append) -> Refusal | None:
        """Checks a transactional batch here, where nothing can end its transaction meanwhile."""
        assert append.sequence
        if (transaction := self._transactions.get(caller.id)) is None:
            return Refusal.UNKNOWN_PRODUCER
        producer, is_new = (
            ProducerEpoch(*append.sequence[:2]),
            append.log_id not in transaction.logs,
        )
        age_ms = (self._at - append.queued_at) * 1000
        try:
            transaction.authorize(caller)
            transaction.admit_batch(producer, append.log_id, caller.joins, self._now, age_ms)
        except TransactionRefused as error:
            return error.refusal
        if is_new:
            self._grown_transactions.add(caller.id)
        return None

    def _is_of_another(self, caller: Caller, log_id: int, batch: RecentBatch) -> bool:
        """Whether a stored batch is from before the open transaction, so that none repeats it.

        At an abort, librdkafka discards the batches that wait to be retried, and gives their
        sequences to the next records. Those would be acknowledged and never stored.
        """
        start = self._transactions[caller.id].logs[log_id]
        return batch.offset < (self._heads[log_id].end_offset if start == UNWRITTEN else start)

    def _add_undecided(self, added: Undecided, transaction: Transaction, entry: IndexEntry) -> None:
        added.entries.append(entry)
        added.producer_ids.append(transaction.written_by)
        if transaction.logs[entry.log_id] == UNWRITTEN:
            transaction.logs[entry.log_id] = entry.start
            added.ranges.append((entry.log_id, transaction.written_by, entry.start))
            self._grown_transactions.add(transaction.id)


def _entry(start: int, run: list[Append], time: int) -> IndexEntry:
    head, checksum, records, size, newest = run[0], 0, 0, 0, run[0].max_timestamp
    extents: list[Extent] = []
    for append in run:
        checksum = append.extend_checksum(checksum)
        records, size = records + append.records, size + len(append.data)
        newest = max(newest, append.max_timestamp)
        if extents and extents[-1].end == append.position:
            extents[-1] = Extent(extents[-1].position, extents[-1].length + len(append.data))
        elif head.key:
            extents.append(Extent(append.position, len(append.data)))
    return IndexEntry(
        log_id=head.log_id,
        start=start,
        end=start + records,
        tier=Tier.WAL if head.key else Tier.INLINE,
        records=records,
        size=size,
        max_timestamp=time if head.log_append_time else newest,
        first_append_time=time,
        append_time=time,
        log_append_time=head.log_append_time,
        key=head.key,
        extents=tuple(extents),
        checksum=checksum,
        inline=None if head.key else b"".join(append.data for append in run),
    )
