"""Holds the rules of Kafka's transactions, as the state machine of one transactional id. No I/O.

The caller locks the id's row, takes a step, carries out what the step decided, and stores the row,
all in one transaction of the metadata store. A step that raises has changed nothing. Every step can
be repeated after a lost reply, and then gets the outcome that was recorded.

In the older protocol a producer names its partitions and groups before it writes to them, and keeps
its epoch. In that of KIP-890 a write *joins* the transaction, and each end brings a new epoch.
"""

from collections.abc import Callable, Collection
from enum import IntEnum, StrEnum
from typing import NamedTuple

import msgspec

from lakestream.api.errors import LakestreamError

FORMAT = 2  # Of the cluster. An older release would serve and compact undecided records.
MAX_TIMEOUT_MS = 15 * 60_000
MAX_ID_BYTES = 1024
MAX_PARTITIONS = 10_000  # In one transaction.
MAX_GROUPS = 100  # In one transaction.
MAX_IDS_OF_NAMESPACE = 100_000  # Each has at most one transaction open.
ID_LIFETIME_MS = 7 * 86_400_000
SHORTEST_LIFETIME_MS = 3_600_000  # Of an idle id, in a namespace that needs room for a new one.
UNWRITTEN = -1

_LAST_EPOCH = 2**15 - 2
_ARRIVAL_ERROR_MS = 20
_SUPERSEDED_CONNECTIONS = 8

NewId = Callable[[], int]  # Issues a producer id.


class State(StrEnum):
    """The states of a transactional id, under Kafka's names."""

    EMPTY = "Empty"
    ONGOING = "Ongoing"
    COMMITTING = "PrepareCommit"  # Never stored: a commit is decided and carried out at once.
    ABORTING = "PrepareAbort"  # Decided, and some of its records are still in the index.
    COMMITTED = "CompleteCommit"
    ABORTED = "CompleteAbort"


class Refusal(IntEnum):
    """Why a step is refused. A writer's row stores the numbers beside those of `AppendStatus`."""

    FORBIDDEN = 32
    UNKNOWN_PRODUCER = 33
    FENCED = 34
    STILL_ABORTING = 35
    NOT_ADDED = 36
    TOO_LARGE = 37
    WRONG_STATE = 38
    BAD_ID = 39
    BAD_TIMEOUT = 40
    TOO_MANY_IDS = 41
    LATE = 42
    LATE_BATCH = 43
    REUSED_SEQUENCE = 44


_CAUSES = {
    Refusal.FORBIDDEN: "no rule allows the transactional id, or it is another namespace's",
    Refusal.UNKNOWN_PRODUCER: "the transactional id has expired, or has another producer id",
    Refusal.FENCED: "the producer was replaced by a newer one, or its transaction timed out",
    Refusal.STILL_ABORTING: "the last transaction is still being aborted",
    Refusal.NOT_ADDED: "the partition or group was not added to an open transaction",
    Refusal.TOO_LARGE: (
        f"a transaction takes at most {MAX_PARTITIONS} partitions and {MAX_GROUPS} groups"
    ),
    Refusal.WRONG_STATE: "no transaction is open, and the last one did not end that way",
    Refusal.BAD_ID: f"a transactional id has 1 to {MAX_ID_BYTES} bytes, and no NUL",
    Refusal.BAD_TIMEOUT: f"transaction.timeout.ms must be from 1 to {MAX_TIMEOUT_MS}",
    Refusal.TOO_MANY_IDS: f"the namespace has {MAX_IDS_OF_NAMESPACE} transactional ids in use",
    Refusal.LATE: "the request may belong to an earlier transaction: send it again",
    Refusal.LATE_BATCH: "the batch may belong to an earlier transaction: send it again",
    Refusal.REUSED_SEQUENCE: "the batch has the sequence of one in an earlier transaction",
}


class TransactionRefused(LakestreamError):
    """A request breaks a rule of transactions, and has had no effect."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(_CAUSES[refusal])
        self.refusal = refusal


class ProducerEpoch(NamedTuple):
    """The producer that may use a transactional id. Any other is fenced."""

    producer_id: int
    epoch: int


class Caller(NamedTuple):
    """Whose transactional id a request names."""

    id: str
    namespace: str | None  # None for a caller that may use the ids of every namespace.
    joins: bool = False  # It speaks the protocol of KIP-890.


class Arrival(NamedTuple):
    """How a request reached its broker."""

    connection_id: int
    age_ms: float


def is_id(text: str) -> bool:
    return 0 < len(text.encode()) <= MAX_ID_BYTES and "\0" not in text


class Transaction(msgspec.Struct):
    """A transactional id, and its open or last transaction. Times are the database's, in ms."""

    id: str
    namespace: str
    producer: ProducerEpoch
    timeout_ms: int = 0
    state: State = State.EMPTY
    # The producer before the last new epoch, if it is entitled to learn that epoch.
    former: ProducerEpoch | None = None
    started_at: int = -1
    ended_at: int = 0
    written_by: int = -1  # The producer id on its records, which a new epoch may have replaced.
    # By log id: the offset from which its records lie there, or `UNWRITTEN`.
    logs: dict[int, int] = {}
    groups: set[str] = set()
    began_on: int = 0  # The connection that began it, in the older protocol.
    superseded: list[int] = []  # Connections that the producer left before it ended a transaction.

    @property
    def due_at(self) -> int:
        """When it needs work that no request may come for: an abort, or its removal."""
        if self.state is State.ONGOING:
            return self.started_at + self.timeout_ms
        return self.ended_at + (0 if self.state is State.ABORTING else ID_LIFETIME_MS)

    @property
    def written(self) -> dict[int, int]:
        return {log_id: first for log_id, first in self.logs.items() if first != UNWRITTEN}

    def authorize(self, caller: Caller) -> None:
        if caller.namespace not in (None, self.namespace):
            raise TransactionRefused(Refusal.FORBIDDEN)

    def initialise(
        self, known: ProducerEpoch | None, timeout_ms: int, now: int, new_id: NewId
    ) -> bool:
        """Hands the id to a new producer, or gives the `known` one its next epoch.

        Returns False if it has only decided to abort the open transaction: take it again after.
        """
        is_new = self.producer.epoch < 0
        if known and not is_new and known not in (self.producer, self.former):
            raise TransactionRefused(Refusal.FENCED)
        if self.state is State.ONGOING:
            self.force_abort(now, new_id, may_resume=known is not None)
            return False
        if is_new or known is None or known == self.producer:
            self._next_epoch(new_id, may_resume=known is not None and not is_new)
        self.state, self.timeout_ms = State.EMPTY, timeout_ms
        self.started_at, self.ended_at, self.superseded = -1, now, []
        return True

    def add(
        self,
        producer: ProducerEpoch,
        now: int,
        log_ids: Collection[int] = (),
        groups: Collection[str] = (),
        connection_id: int = 0,
    ) -> None:
        """Adds partitions or groups to the open transaction, or begins one with them."""
        self._check_writer(producer)
        logs = {log_id: UNWRITTEN for log_id in log_ids if log_id not in self.logs}
        too_many_groups = groups and len(self.groups.union(groups)) > MAX_GROUPS
        if too_many_groups or len(self.logs) + len(logs) > MAX_PARTITIONS:
            raise TransactionRefused(Refusal.TOO_LARGE)
        if self.state is not State.ONGOING:
            self.state, self.started_at, self.former = State.ONGOING, now, None
            self.written_by, self.began_on = producer.producer_id, connection_id
        self.superseded = [each for each in self.superseded if each != connection_id]
        self.logs.update(logs)
        self.groups.update(groups)

    def admit_batch(
        self, producer: ProducerEpoch, log_id: int, joins: bool, now: int, age_ms: float
    ) -> None:
        """Raises unless the producer may append to the log now."""
        self._check_writer(producer)
        if log_id not in self.logs:
            if not joins:
                raise TransactionRefused(Refusal.NOT_ADDED)
            self.add(producer, now, [log_id])
        elif not joins and self._began_after(age_ms, now):
            raise TransactionRefused(Refusal.LATE_BATCH)

    def admit_offsets(
        self, producer: ProducerEpoch, group: str, joins: bool, now: int, arrival: Arrival
    ) -> None:
        """Raises unless the producer may stage offsets of the group now."""
        self._check_writer(producer)
        if joins:
            self.add(producer, now, groups=[group])
        elif group not in self.groups:
            raise TransactionRefused(Refusal.NOT_ADDED)
        elif self._began_after(arrival.age_ms, now):
            raise TransactionRefused(Refusal.LATE)

    def end(self, producer: ProducerEpoch, commit: bool, now: int, arrival: Arrival) -> None:
        """Decides the transaction, in the older protocol.

        Nothing in such a request says which transaction it means, so one that was held up could
        end the next (KAFKA-17754). It is refused wherever its age or its connection shows that.
        """
        self._check_writer(producer)
        if self.state is not State.ONGOING:
            self._check_outcome(commit)
            return
        if arrival.connection_id in self.superseded or self._began_after(arrival.age_ms, now):
            raise TransactionRefused(Refusal.LATE)
        if self.began_on != arrival.connection_id:
            self.superseded = [*self.superseded, self.began_on][-_SUPERSEDED_CONNECTIONS:]
        self._decide(commit, now)

    def end_epoch(self, producer: ProducerEpoch, commit: bool, now: int, new_id: NewId) -> None:
        """Decides the transaction and raises the epoch, as in KIP-890."""
        if producer == self.former and self.state is not State.EMPTY:
            self._check_outcome(commit)
            return
        self._check_writer(producer)
        if self.state is not State.ONGOING:
            # A producer cannot know whether its writes began a transaction, so it may always abort.
            if commit:
                raise TransactionRefused(Refusal.WRONG_STATE)
            self.started_at = now
        self._decide(commit, now)
        self._next_epoch(new_id, may_resume=True)

    def force_abort(self, now: int, new_id: NewId, *, may_resume: bool) -> None:
        """Aborts the open transaction for its producer, whose later writes must not pass."""
        self._decide(False, now)
        self._next_epoch(new_id, may_resume)

    def complete(self) -> None:
        """Records that the decision has been carried out in every log and group."""
        self.state = State.COMMITTED if self.state is State.COMMITTING else State.ABORTED
        self.logs, self.groups = {}, set()

    def _decide(self, commit: bool, now: int) -> None:
        self.state, self.ended_at = State.COMMITTING if commit else State.ABORTING, now

    def _next_epoch(self, new_id: NewId, may_resume: bool) -> None:
        self.former = self.producer if may_resume else None
        producer_id, epoch = self.producer
        exhausted = epoch >= _LAST_EPOCH
        self.producer = ProducerEpoch(*((new_id(), 0) if exhausted else (producer_id, epoch + 1)))

    def _check_writer(self, producer: ProducerEpoch) -> None:
        if producer != self.producer:
            known = producer.producer_id == self.producer.producer_id or producer == self.former
            raise TransactionRefused(Refusal.FENCED if known else Refusal.UNKNOWN_PRODUCER)
        if self.state is State.ABORTING:
            raise TransactionRefused(Refusal.STILL_ABORTING)

    def _check_outcome(self, commit: bool) -> None:
        if self.state is not (State.COMMITTED if commit else State.ABORTED):
            raise TransactionRefused(Refusal.WRONG_STATE)

    def _began_after(self, age_ms: float, now: int) -> bool:
        # A start in the future is from before the clock was set back.
        return 0 <= now - self.started_at < age_ms - _ARRIVAL_ERROR_MS
