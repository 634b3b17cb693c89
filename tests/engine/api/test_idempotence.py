import pytest

from lakestream.api.idempotence import (
    AppendStatus,
    ProducerSequence,
    RecentBatch,
    check_sequence,
    remember,
)

LAST = 2**31 - 1


@pytest.mark.parametrize(("first", "records", "following"), [(LAST, 1, 0), (LAST - 1, 5, 3)])
def test_sequences_wrap_around(first, records, following):
    producer = remember(None, 0, RecentBatch(first, records, 0, 0))
    assert check_sequence(producer, ProducerSequence(1, 0, following), 1) is AppendStatus.STORED
    assert (
        check_sequence(producer, ProducerSequence(1, 0, first), records) is AppendStatus.DUPLICATE
    )
    assert check_sequence(producer, ProducerSequence(1, 0, following + 1), 1) is AppendStatus.GAP


def test_five_batches_are_remembered():
    producer = None
    for sequence in range(6):
        producer = remember(producer, 0, RecentBatch(sequence, 1, sequence, 0))
    statuses = [
        check_sequence(producer, ProducerSequence(1, 0, sequence), 1) for sequence in range(7)
    ]
    assert statuses == [AppendStatus.GAP, *[AppendStatus.DUPLICATE] * 5, AppendStatus.STORED]
