import pytest

from lakestream.api.idempotence import Remembered, Turn, Verdict, judge, remember

LAST = 2**31 - 1


@pytest.mark.parametrize(("first", "records", "following"), [(LAST, 1, 0), (LAST - 1, 5, 3)])
def test_sequences_wrap_around(first, records, following):
    producer = remember(None, 0, Remembered(first, records, 0, 0))
    assert judge(producer, Turn(1, 0, following), 1) is Verdict.STORED
    assert judge(producer, Turn(1, 0, first), records) is Verdict.DUPLICATE
    assert judge(producer, Turn(1, 0, following + 1), 1) is Verdict.GAP


def test_five_batches_are_remembered():
    producer = None
    for sequence in range(6):
        producer = remember(producer, 0, Remembered(sequence, 1, sequence, 0))
    verdicts = [judge(producer, Turn(1, 0, sequence), 1) for sequence in range(7)]
    assert verdicts == [Verdict.GAP, *[Verdict.DUPLICATE] * 5, Verdict.STORED]
