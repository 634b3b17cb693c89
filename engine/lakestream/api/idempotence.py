"""Decides whether an idempotent producer's batch is the next one, a retry, or out of order."""

from enum import IntEnum
from typing import NamedTuple

REMEMBERED_BATCHES = 5
_SEQUENCES = 1 << 31


class AppendStatus(IntEnum):
    """What a commit did with one append. The numbers are stored in the writer's row."""

    STORED = 0
    DUPLICATE = 1
    GAP = 2
    UNKNOWN_PRODUCER = 3
    STALE_EPOCH = 4
    FENCED = 5
    DROPPED = 6
    OBJECT_REFUSED = 7
    SKIPPED = 8  # An earlier append of its session was refused with its object.
    MIRRORING = 9


class ProducerSequence(NamedTuple):
    """A batch's place in its producer's order."""

    producer_id: int
    epoch: int
    first_sequence: int


class RecentBatch(NamedTuple):
    """A stored batch, remembered so that a retry gets the same offset and time."""

    first_sequence: int
    records: int
    offset: int
    append_time: int

    @property
    def last_sequence(self) -> int:
        return (self.first_sequence + self.records - 1) % _SEQUENCES


class Producer(NamedTuple):
    """What one log remembers of one idempotent producer."""

    epoch: int
    batches: tuple[RecentBatch, ...]  # Oldest first, never empty.
    outdated: bool = False  # Restored from a backup: later batches may have been acknowledged.

    def retried(self, sequence: ProducerSequence, records: int) -> RecentBatch | None:
        first = sequence.first_sequence
        same = (b for b in self.batches if b.first_sequence == first and b.records == records)
        return next(same, None) if sequence.epoch == self.epoch else None


def precedes(sequence: ProducerSequence, other: ProducerSequence) -> bool:
    """Whether `sequence` comes before `other` in the same epoch. Sequences wrap around."""
    ahead = (other.first_sequence - sequence.first_sequence) % _SEQUENCES
    return sequence.epoch == other.epoch and 0 < ahead < _SEQUENCES // 2


def check_sequence(
    producer: Producer | None, sequence: ProducerSequence, records: int, oldest: bool = False
) -> AppendStatus:
    """Decides what to do with a batch, given what the log remembers of its producer.

    `oldest` says that the producer has no earlier batch under way. As in Kafka, a producer that the
    log has forgotten may then go on from any sequence.
    """
    expected = 0
    if producer and sequence.epoch < producer.epoch:
        return AppendStatus.STALE_EPOCH
    if producer and sequence.epoch == producer.epoch:
        if producer.retried(sequence, records):
            return AppendStatus.DUPLICATE
        expected = (producer.batches[-1].last_sequence + 1) % _SEQUENCES
    if sequence.first_sequence == expected:
        return AppendStatus.STORED
    if producer and not producer.outdated:
        return AppendStatus.GAP
    return AppendStatus.STORED if oldest else AppendStatus.UNKNOWN_PRODUCER


def remember(producer: Producer | None, epoch: int, batch: RecentBatch) -> Producer:
    earlier = producer.batches if producer and producer.epoch == epoch else ()
    return Producer(epoch, (*earlier, batch)[-REMEMBERED_BATCHES:])
