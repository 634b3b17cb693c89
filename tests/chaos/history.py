"""What the clients of a run saw, and the rules that it must obey.

A record is known by its `id`, which is unique and rises in the order in which its producer sent it.
"""

import collections
import itertools
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Partition = tuple[str, int]

MAX_CUT_AGE = 10  # Seconds. It is about one, unless the machine is busy.


@dataclass(eq=False)
class Transaction:
    producer: str
    # It counts as aborted until its commit is asked for.
    outcome: Literal["committed", "aborted", "unknown"] = "aborted"
    fenced: bool = False  # Another producer had taken its id before the commit was asked for.
    offsets: dict[Partition, int] = field(default_factory=dict)  # Those of `copying_group`.
    error: str | None = None
    began: float = 0
    asked_to_commit: bool = False
    ended: float = math.inf  # When its producer was told that it is committed.


@dataclass
class Write:
    id: int
    producer: str
    idempotent: bool
    partition: Partition
    key: int
    sent: float
    outcome: Literal["acknowledged", "failed", "unknown"] = "unknown"
    answered: float = 0
    offset: int | None = None
    transaction: Transaction | None = None
    source: tuple[Partition, int] | None = None  # The record of which it is a copy.

    @property
    def is_promised(self):
        """Whether its producer was told that it is stored for good."""
        if self.transaction:
            return self.transaction.outcome == "committed"
        return self.outcome == "acknowledged"


class Read(NamedTuple):
    reader: str
    partition: Partition
    offset: int
    id: int


class Look(NamedTuple):
    """A group's committed offset, and a time by which it was that."""

    group: str
    partition: Partition
    offset: int
    time: float = 0


@dataclass
class Loss:
    """A loss of the database, and what the report of its recovery says."""

    name: str
    cut: float  # Everything up to this time is exact.
    time: float  # By then the database was gone.
    recovered: float
    # The offsets between a partition's exact records and its next ones. None is ever used again.
    gaps: dict[Partition, range] = field(default_factory=dict)
    salvaged: dict[Partition, range] = field(default_factory=dict)

    def took(self, write):
        """Whether the write was acknowledged in the tail that no cut had."""
        in_gap = write.offset is None or write.offset in self.gaps.get(write.partition, ())
        return in_gap and write.answered > self.cut and write.sent < self.time

    def may_undo(self, transaction):
        """Whether the transaction may have been committed in that tail."""
        overlaps = transaction.ended > self.cut and transaction.began < self.time
        return transaction.asked_to_commit and overlaps


@dataclass
class History:
    writes: list[Write] = field(default_factory=list)
    transactions: list[Transaction] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)  # All with `read_committed`.
    # Each look at a group's committed offset, in the order taken.
    commits: list[Look] = field(default_factory=list)
    # Commits of a lower offset than the group had, which the client asked for and saw succeed.
    rewinds: set[tuple[str, Partition, int]] = field(default_factory=set)
    # At rest: each partition's trim marker and (offset, id) pairs, and the tables.
    starts: dict[Partition, int] = field(default_factory=dict)
    logs: dict[Partition, list[tuple[int, int]]] = field(default_factory=dict)
    expiring_topics: set[str] = field(default_factory=set)
    groups: dict[str, set[str]] = field(default_factory=dict)  # The topics that each must read.
    # The group that copies records in transactions, and its offsets at rest.
    copying_group: str = ""
    copied_up_to: dict[Partition, int] = field(default_factory=dict)
    append_tables: dict[str, list[tuple[int, int, int]]] = field(default_factory=dict)
    upsert_tables: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    leftovers: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    standard_topics: set[str] = field(default_factory=set)  # Every record is in a WAL object.

    def may_be_undone(self, transaction):
        return bool(transaction) and any(loss.may_undo(transaction) for loss in self.losses)

    def is_in_gap(self, partition, offset):
        return any(offset in loss.gaps.get(partition, ()) for loss in self.losses)

    def is_salvaged(self, partition, offset):
        return any(offset in loss.salvaged.get(partition, ()) for loss in self.losses)


def check(history):
    """Every breach, as (kind, detail)."""
    rules = (_writes, _order, _offsets, _groups, _tables, _transactions, _copies, _losses)
    found = [breach for rule in rules for breach in rule(history)]
    return found + [("left over", what) for what in history.leftovers]


def _places(history):
    places = collections.defaultdict(list)
    for partition, log in history.logs.items():
        for offset, record_id in log:
            places[record_id].append((partition, offset))
    return places


def _writes(history):
    places = _places(history)
    for partition, start in history.starts.items():
        if start and partition[0] not in history.expiring_topics:
            yield "trimmed", (partition, start)
    for write in history.writes:
        found = places.pop(write.id, [])
        # A WAL object does not say that its batch was refused.
        if write.outcome == "failed" and not all(history.is_salvaged(*at) for at in found):
            yield "failed but present", (write, found)
        if write.idempotent and len(found) > 1:
            yield "doubled", (write, found)
        if not write.is_promised or write.partition not in history.logs:
            continue
        if history.may_be_undone(write.transaction) and not found:
            continue
        if not write.transaction and any(loss.took(write) for loss in history.losses):
            continue  # `_losses` judges it.
        start = history.starts.get(write.partition, 0)
        if write.offset is None:
            present = bool(found) or start > 0
        else:
            present = (write.partition, write.offset) in found or write.offset < start
        if not present:
            yield "lost", (write, found)
    for record_id, found in places.items():
        yield "never sent", (record_id, found)


def _losses(history):
    places = _places(history)
    for loss in history.losses:
        if loss.time - loss.cut > MAX_CUT_AGE:
            yield "stale cut", loss
        for partition, gap in loss.gaps.items():
            if used := [at for at, _ in history.logs.get(partition, ()) if at in gap]:
                yield "offset used again", (partition, used[:5])
        for write in history.writes:
            salvaged = loss.salvaged.get(write.partition, range(0))
            is_back = any(at in salvaged for _, at in places.get(write.id, ()))
            if write.transaction:
                if is_back:
                    yield "salvaged from a transaction", write
            elif write.is_promised and loss.took(write):
                may_have_expired = salvaged and salvaged.start < history.starts[write.partition]
                is_owed = write.partition[0] in history.standard_topics
                if is_owed and not (is_back or may_have_expired):
                    yield "not salvaged", write
            # Another producer's earlier try may be in a WAL object that was never committed.
            elif is_back and write.producer == "once" and write.offset is not None:
                yield "salvaged though exact", write


def _revocable(history):
    """Says of an offset whether a loss may have taken its record after a consumer had read it."""
    undone = {
        (write.partition, write.offset)
        for write in history.writes
        if history.may_be_undone(write.transaction)
    }
    return lambda *place: place in undone or history.is_in_gap(*place)


def _order(history):
    """An idempotent producer's records keep its order.

    Any other record follows those that were acknowledged before it was sent, but two that were in
    flight together may have gone to different brokers.
    """
    writes = {write.id: write for write in history.writes}
    for log in history.logs.values():
        last = {}
        for _, record_id in log:
            if (write := writes.get(record_id)) and write.idempotent:
                if last.get(write.producer, -1) > record_id:
                    yield "out of order", (write, last[write.producer])
                last[write.producer] = record_id
    placed = [w for w in history.writes if w.outcome == "acknowledged" and w.offset is not None]
    placed.sort(key=lambda write: (write.partition, write.offset))
    for _, run in itertools.groupby(placed, lambda write: write.partition):
        sent_last = None
        for write in run:
            if sent_last and write.answered < sent_last.sent:
                yield "overtaken", (write, sent_last)
            if sent_last is None or write.sent > sent_last.sent:
                sent_last = write


def _offsets(history):
    seen = [(p, offset, i) for p, log in history.logs.items() for offset, i in log]
    seen += [read[1:] for read in history.reads]
    seen += [(w.partition, w.offset, w.id) for w in history.writes if w.offset is not None]
    values = {}
    for partition, offset, record_id in seen:
        if values.setdefault((partition, offset), record_id) != record_id:
            yield "two values at one offset", (partition, offset)
    kept = {(partition, offset) for partition, log in history.logs.items() for offset, _ in log}
    is_revocable = _revocable(history)
    for read in history.reads:
        held = read.partition in history.logs and read.offset >= history.starts.get(
            read.partition, 0
        )
        if held and read[1:3] not in kept and not is_revocable(*read[1:3]):
            yield "read, then lost", read


def _groups(history):
    looks = collections.defaultdict(list)
    for look in history.commits:
        earlier, kind = looks[look[:2]], "commit went back"
        for loss in history.losses:
            if earlier and earlier[-1].time < loss.recovered <= look.time:
                earlier[:] = [each for each in earlier if each.time <= loss.cut]
                kind = "group offset older than the cut"
        if earlier and look.offset < earlier[-1].offset and look[:3] not in history.rewinds:
            yield kind, (earlier[-1], look)
        earlier.append(look)
    delivered = {read[:3] for read in history.reads}
    for group, topics in history.groups.items():
        for partition, log in history.logs.items():
            skipped = [at for at, _ in log if (group, partition, at) not in delivered]
            if skipped and partition[0] in topics:
                yield "skipped by a group", (group, partition, skipped[:5])


def _tables(history):
    keys = {write.id: write.key for write in history.writes}

    def records(topic):
        logs = ((p[1], log) for p, log in history.logs.items() if p[0] == topic)
        return [(number, offset, i) for number, log in logs for offset, i in log]

    pairs = [(topic, records(topic), rows) for topic, rows in history.append_tables.items()]
    for topic, rows in history.upsert_tables.items():
        pairs.append((topic, list({keys.get(i): i for _, _, i in records(topic)}.items()), rows))
    for topic, expected, rows in pairs:
        wanted, found = collections.Counter(expected), collections.Counter(rows)
        if wanted != found:
            yield "table differs", (topic, list(wanted - found)[:5], list(found - wanted)[:5])


def _views(history):
    """For the stream and the append tables: whether each write is there, or None if unknowable."""
    stored = {i for log in history.logs.values() for _, i in log}
    read = {each.id for each in history.reads}
    rows = {i for table in history.append_tables.values() for _, _, i in table}

    def in_stream(write):
        start = history.starts.get(write.partition, 0)
        may_have_expired = start > (write.offset or 0)
        was_read = write.id in read and not history.may_be_undone(write.transaction)
        return write.id in stored or was_read or (None if may_have_expired else False)

    def in_table(write):
        return write.id in rows if write.partition[0] in history.append_tables else None

    return {"stream": in_stream, "table": in_table}


def _writes_by_transaction(history):
    writes = collections.defaultdict(list)
    for write in history.writes:
        if write.transaction:
            writes[write.transaction].append(write)
    return writes


def _transactions(history):
    views = _views(history)
    upserted = {i for table in history.upsert_tables.values() for _, i in table}
    for transaction, writes in _writes_by_transaction(history).items():
        if transaction.fenced and transaction.outcome == "committed":
            yield "committed though fenced", transaction
        is_void = transaction.fenced or transaction.outcome == "aborted"
        if is_void and any(write.id in upserted for write in writes):
            yield "aborted read in the table", writes
        is_owed = transaction.outcome == "committed" and not history.may_be_undone(transaction)
        for view, has in views.items():
            found = {has(write) for write in writes} - {None}
            if is_void and True in found:
                yield f"aborted read in the {view}", writes
            elif found == {True, False}:
                yield f"torn transaction in the {view}", writes
            elif found == {False} and is_owed:
                yield f"lost transaction in the {view}", writes


def _copies(history):
    """The records below the copying group's offsets have one copy each, and no other has any."""
    views = _views(history)
    consumed = collections.Counter(
        (partition, offset)
        for partition, end in history.copied_up_to.items()
        for offset, _ in history.logs[partition]
        if offset < end
    )
    is_revocable = _revocable(history)
    # A copier may have held a record while a loss took it.
    copies = [
        write
        for write in history.writes
        if write.source and (write.source in consumed or not is_revocable(*write.source))
    ]
    for view, has in views.items():
        copied = collections.Counter(write.source for write in copies if has(write))
        if copied != consumed:
            uncopied, surplus = list(consumed - copied)[:5], list(copied - consumed)[:5]
            yield f"offsets parted from records in the {view}", (uncopied, surplus)
    with_records = {
        position
        for transaction, writes in _writes_by_transaction(history).items()
        if any(map(views["stream"], writes))
        for position in transaction.offsets.items()
    }
    shown_until = {
        position: loss.recovered
        for loss in history.losses
        for transaction in filter(loss.may_undo, history.transactions)
        for position in transaction.offsets.items()
    }
    seen = {look[1:3]: look.time for look in history.commits if look.group == history.copying_group}
    for position in seen.keys() - with_records:
        if position[1] >= 0 and seen[position] >= shown_until.get(position, 0):
            yield "offset of no committed transaction", position
