"""Reads and writes a commit of appends on PostgreSQL, usually in one round trip.

A process remembers the rows as its own commits left them. From that `guess`, `try_write` commits in
one statement, which changes nothing unless every row is as guessed. Otherwise `lock` takes the
locks and reads the rows, and `write` commits. Both lock the writer, and then the logs in id order.

A commit with transactional batches is never guessed, and locks their ids before all else.
"""

import struct
import time
import weakref
from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Any

import msgspec
import sqlalchemy as sa

from lakestream.api.errors import StoreUnavailable
from lakestream.metadata import dialect, servers, transactions
from lakestream.metadata.cluster.identity import Identity, check_identity
from lakestream.metadata.log import objects, producers, transactional_ids
from lakestream.metadata.log.append_state import Changes, Found, Head, Subject
from lakestream.metadata.transactions import CommitConnection

MAX_REMEMBERED = 10_000  # Logs, and as many producers: about 16 MiB when both are full.

_BEGIN = (
    f"BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; SELECT {transactions.settings('commit')}"
).encode()
_SERVER = servers.LOCKED_NAME.encode()
_LOCK = b"SELECT json_build_array(" + _SERVER + b", lakestream_lock_for_append(%b))"
_APPEND = b"SELECT lakestream_append(%b)" % b",".join(b"$%d" % n for n in range(1, 41))
_UNIQUE_VIOLATION = "23505"  # GC has tombstoned a key since it was looked up.
_EXTENT = struct.Struct(">qI")


class _Memory:
    """What a process last saw of a database. All of it is checked, so none of it need be true."""

    def __init__(self) -> None:
        self.heads: dict[int, Head] = {}
        self.producers: producers.States = {}
        # Logs whose end another process had moved, the last time that they were locked.
        self.shared: set[int] = set()
        self._clock_lead = 0.0

    def now(self) -> int:
        return round(time.time() * 1000 + self._clock_lead)

    def set_clock(self, now: float, asked: float) -> None:
        """Corrects the estimate as little as fits a reading that was asked for at `asked`."""
        least, most = now - time.time() * 1000, now - asked * 1000
        self._clock_lead = max(least, min(self._clock_lead, most))

    def note_locked(self, subject: Subject, found: Found) -> None:
        for log_id in subject.log_ids:
            known, head = self.heads.pop(log_id, None), found.heads.get(log_id)
            if known and head and known.end_offset != head.end_offset:
                self.shared.add(log_id)
            else:
                self.shared.discard(log_id)
        for key in subject.producers:
            self.producers.pop(key, None)

    def note_written(self, found: Found, changes: Changes) -> None:
        if len(self.heads) > MAX_REMEMBERED or len(self.shared) > MAX_REMEMBERED:
            self.heads.clear()
            self.shared.clear()
        if len(self.producers) > MAX_REMEMBERED:
            self.producers.clear()
        for log_id, head in found.heads.items():
            if grown := changes.grown.get(log_id):
                head = Head(head.state, head.start_offset, grown.end_offset, grown.append_time)
            self.heads[log_id] = head
        self.producers.update(found.producers)
        self.producers.update(changes.producers)


_MEMORIES: weakref.WeakKeyDictionary[sa.Engine, _Memory] = weakref.WeakKeyDictionary()


def _memory(through: CommitConnection) -> _Memory:
    pool = through.connection.engine
    return _MEMORIES.get(pool) or _MEMORIES.setdefault(pool, _Memory())


def guess(
    through: CommitConnection, subject: Subject, starting: set[tuple[int, int]]
) -> Found | None:
    """The likely state, if there is one. The producers that are `starting` may have no row yet."""
    memory = _memory(through)
    heads = {log_id: head for log_id in subject.log_ids if (head := memory.heads.get(log_id))}
    if len(heads) < len(subject.log_ids) or not memory.shared.isdisjoint(heads):
        return None
    known = {key: state for key in subject.producers if (state := memory.producers.get(key))}
    if len(known) < len(subject.producers) and set(subject.producers) - known.keys() - starting:
        return None
    now = memory.now()
    return Found(now, heads, known, objects.recent(subject.keys, now))


def try_write(through: CommitConnection, subject: Subject, found: Found, changes: Changes) -> bool:
    """Commits the changes if the state is `found`, and says whether it did."""
    arguments, data = _arguments(False, through.identity, subject, found, changes)
    server = _literals([servers.last_seen(through.connection).encode()])
    asked = time.time()
    try:
        now = through.exchange(b"%b WHERE %b = %b" % (_APPEND, _SERVER, server), *arguments, data)
    except sa.exc.DBAPIError as error:
        if error.connection_invalidated:
            raise
        return False  # A long wait for a lock, say. What is worse will fail `lock` or `write` too.
    if now is None:
        return False
    memory = _memory(through)
    memory.set_clock(float(now), asked)
    memory.note_written(found, changes)
    return True


def lock(through: CommitConnection, subject: Subject) -> Found:
    """Begins the transaction, takes its locks, and reads the state."""
    arrays: list[Sequence[Any]] = [subject.keys, subject.log_ids, *_columns(subject.producers, 2)]
    asked = time.time()
    locking = _LOCK % _literals([subject.writer.encode(), *map(_array, arrays)])
    if subject.transactional_ids:
        through.exchange(_BEGIN)
        open_ones = transactional_ids.lock(through.connection, subject.transactional_ids)
    else:
        locking, open_ones = b"%b; %b" % (_BEGIN, locking), {}
    answer = through.exchange(locking)
    assert answer
    server, (cluster, clock, last, taken, heads, states) = msgspec.json.decode(answer)
    if through.identity:
        check_identity(Identity._make(cluster) if cluster else None, through.identity)
    servers.confirm(through.connection, server)
    done, outcomes = last or (0, "")
    found = Found(
        round(clock),
        {log_id: Head._make(head) for log_id, *head in heads or ()},
        {
            (log_id, producer_id): producers.unpacked(epoch, bytes.fromhex(batches))
            for log_id, producer_id, epoch, batches in states or ()
        },
        objects.recent(subject.keys, round(clock)).difference(taken),
        done,
        bytes.fromhex(outcomes),
        open_ones,
    )
    memory = _memory(through)
    memory.set_clock(clock, asked)
    memory.note_locked(subject, found)
    return found


def write(through: CommitConnection, subject: Subject, found: Found, changes: Changes) -> None:
    """Commits the transaction that `lock` began.

    Batches go as a parameter, since the server logs the text of a statement that fails. That is
    prepared first: the server's limit on a pause lasts only until a trip's first message has come.
    """
    arguments, data = _arguments(True, through.identity, subject, found, changes)
    try:
        through.exchange(_APPEND, prepare=True)
        through.exchange(None, *arguments, data)
        through.exchange(b"COMMIT")
    except sa.exc.DBAPIError as error:
        if dialect.state_of(error) == _UNIQUE_VIOLATION:
            raise StoreUnavailable(f"the commit lost a race: {error.orig}") from None
        raise
    _memory(through).note_written(found, changes)


def _arguments(
    locked: bool, identity: Identity | None, subject: Subject, found: Found, changes: Changes
) -> tuple[list[bytes], bytes]:
    """The arguments of `lakestream_append` as text, and its last one, `data`."""
    pieces, size = [changes.outcomes], len(changes.outcomes)

    def placed(piece: bytes) -> tuple[int, int]:
        nonlocal size
        pieces.append(piece)
        size += len(piece)
        return size - len(piece) + 1, len(piece)

    logs = [
        (log_id, *found.heads[log_id], *changes.grown.get(log_id, (0, 0, 0, 0)))
        for log_id in sorted(found.heads)
    ]
    states = []
    for key in subject.producers:
        old, new = None if locked else found.producers.get(key), changes.producers.get(key)
        before = (old.epoch, *placed(producers.packed(old))) if old else (0, 1, 0)
        after = (0, 0, 1, 0)
        if new:
            after = (new.epoch, new.batches[-1].append_time, *placed(producers.packed(new)))
        states.append(key + before + after)
    entries = [
        (
            *(e.log_id, e.start, e.end, e.tier, e.size, e.max_timestamp, e.append_time),
            *(e.log_append_time, e.key, e.checksum),
            *placed(e.inline or b"".join(starmap(_EXTENT.pack, e.extents))),
        )
        for e in changes.entries
    ]
    scalars = (
        *(locked, *(identity or ("", 0, 0))),
        *(subject.writer, subject.number, found.now, len(changes.outcomes)),
    )
    arrays = sorted(changes.keys), *_columns(logs, 9), *_columns(states, 9), *_columns(entries, 12)
    return [*(str(value).encode() for value in scalars), *map(_array, arrays)], b"".join(pieces)


def _columns(rows: Sequence[tuple[Any, ...]], width: int) -> Iterable[Sequence[Any]]:
    return zip(*rows, strict=True) if rows else [()] * width


def _array(values: Sequence[Any]) -> bytes:
    """PostgreSQL reads numbers, booleans, null and printable strings as JSON writes them."""
    return b"{%b}" % msgspec.json.encode(values)[1:-1]


def _literals(values: Iterable[bytes]) -> bytes:
    escaped = (value.replace(b"\\", b"\\\\").replace(b"'", b"''") for value in values)
    return b"E'%b'" % b"',E'".join(escaped)
