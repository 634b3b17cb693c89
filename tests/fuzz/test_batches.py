"""Whole batches, codecs included: each is refused cleanly, or can be compacted and replayed."""

import pytest

from lakestream.api.errors import BatchTooLarge, CorruptBatch, InvalidRecord, UnsupportedBatch
from lakestream.records import arrow, batches
from tests.support.batches import CODECS, client_batch, client_records, resealed
from tests.support.mutation import mutate, rounds

RECORDS = [
    (1_700_000_000_000, b"key", b"value" * 9, (("né", b"x"), ("", None))),
    (1_700_000_000_007, None, b"", ()),
    (-1, b"", None, ()),
]


@pytest.mark.parametrize("compression", CODECS)
def test_what_is_accepted_can_be_replayed(compression):
    valid = client_batch(RECORDS, compression, producer=(5, 0, 2**31 - 2))
    replays = 0
    for rng in rounds(1500):
        data = mutate(rng, valid)
        if len(data) > 21 and rng.random() < 0.95:
            data = resealed(data)
        try:
            accepted = batches.validate(data, max_batch_bytes=2**20)
        except (BatchTooLarge, CorruptBatch, InvalidRecord, UnsupportedBatch):
            continue
        stamped = batches.stamp(batches.corrected(data, accepted), 40, None)
        table = arrow.to_arrow(stamped)
        table.validate(full=True)
        replayed = client_records(arrow.from_arrow(table, max_batch_bytes=100))
        decoded = batches.decode(stamped)
        assert replayed == [(r.offset, r.timestamp, r.key, r.value, r.headers) for r in decoded]
        assert [record.offset for record in decoded] == [40, 41, 42], data.hex()
        replays += 1
    assert replays > 10
