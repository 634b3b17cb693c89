"""Idempotent producers: whether a batch is the next one, a retry, or out of turn."""

from enum import IntEnum
from typing import NamedTuple

REMEMBERED_BATCHES = 5
_SEQUENCES = 1 << 31


class Verdict(IntEnum):
    STORED = 0
    DUPLICATE = 1
    GAP = 2
    UNKNOWN_PRODUCER = 3
    STALE_EPOCH = 4
    FENCED = 5
    DROPPED = 6
    OBJECT_REFUSED = 7
    SKIPPED = 8  # An earlier append of its session was refused with its object.


class Turn(NamedTuple):
    """A batch's place in its producer's order."""

    producer_id: int
    epoch: int
    first_sequence: int


class Remembered(NamedTuple):
    first_sequence: int
    records: int
    offset: int
    append_time: int

    @property
    def last_sequence(self) -> int:
        return (self.first_sequence + self.records - 1) % _SEQUENCES


class Producer(NamedTuple):
    epoch: int
    batches: tuple[Remembered, ...]  # Oldest first, never empty.

    def retried(self, turn: Turn, records: int) -> Remembered | None:
        same = (b for b in self.batches if b[:2] == (turn.first_sequence, records))
        return next(same, None) if turn.epoch == self.epoch else None


def judge(producer: Producer | None, turn: Turn, records: int) -> Verdict:
    if producer is None:
        return Verdict.STORED if turn.first_sequence == 0 else Verdict.UNKNOWN_PRODUCER
    if turn.epoch < producer.epoch:
        return Verdict.STALE_EPOCH
    if producer.retried(turn, records):
        return Verdict.DUPLICATE
    following = (producer.batches[-1].last_sequence + 1) % _SEQUENCES
    expected = following if turn.epoch == producer.epoch else 0
    return Verdict.STORED if turn.first_sequence == expected else Verdict.GAP


def remember(producer: Producer | None, epoch: int, batch: Remembered) -> Producer:
    earlier = producer.batches if producer and producer.epoch == epoch else ()
    return Producer(epoch, (*earlier, batch)[-REMEMBERED_BATCHES:])
