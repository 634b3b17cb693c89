"""The kernel against an independent client's encoder and decoder."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakestream.api.records import Record
from lakestream.records import arrow, batches
from lakestream.records.header import split_batches
from tests.support.batches import CODECS, client_batch, client_records

LIMIT = 2**20

cells = st.none() | st.binary(max_size=20) | st.sampled_from([b"x" * n for n in (63, 64, 8192)])
# From -1 to the very last, the delta wraps around, which the Python client cannot do.
LATEST = batches.MAX_TIMESTAMP - 1
timestamps = st.sampled_from([-1, 0, LATEST]) | st.integers(0, LATEST)
headers = st.lists(st.tuples(st.text(max_size=5), cells), max_size=3).map(tuple)
records = st.lists(st.tuples(timestamps, cells, cells, headers), min_size=1, max_size=6)
producers = st.just((-1, -1, -1)) | st.tuples(
    st.integers(0, 2), st.integers(0, 1), st.sampled_from([0, 1, 2**31 - 2])
)
produced = st.lists(
    st.tuples(records, st.sampled_from(list(CODECS)), producers), min_size=1, max_size=3
)


def stamped(sent, base_offset=0, log_append_time=None):
    data = b"".join(client_batch(*batch) for batch in sent)
    accepted = batches.validate(data, max_batch_bytes=LIMIT)
    return batches.stamp(batches.corrected(data, accepted), base_offset, log_append_time)


def tuples(decoded):
    return [(r.offset, r.timestamp, r.key, r.value, r.headers) for r in decoded]


@settings(max_examples=120)
@given(produced, st.integers(0, 2**62), st.none() | st.integers(0, 2**41), st.integers(1, 400))
def test_what_a_client_produces_is_what_it_replays(sent, base, append_time, max_batch_bytes):
    flat = [record for batch, _, _ in sent for record in batch]
    expected = [
        (base + i, timestamp if append_time is None else append_time, *rest)
        for i, (timestamp, *rest) in enumerate(flat)
    ]
    data = stamped(sent, base, append_time)
    assert tuples(batches.decode(data)) == expected

    table = arrow.to_arrow(data)
    table.validate(full=True)
    assert table.schema == arrow.SCHEMA
    assert table.select(["producer_id", "producer_epoch", "sequence"]).to_pylist() == [
        {"producer_id": p, "producer_epoch": e, "sequence": -1 if s < 0 else (s + i) % 2**31}
        for batch, _, (p, e, s) in sent
        for i in range(len(batch))
    ]

    replayed = arrow.from_arrow(table, max_batch_bytes=max_batch_bytes)
    assert client_records(replayed) == expected
    assert arrow.to_arrow(replayed) == table
    for _, head, whole in split_batches(replayed):
        assert len(whole) <= max_batch_bytes or head.record_count == 1
        covered = expected[head.base_offset - base :][: head.last_offset_delta + 1]
        assert head.max_timestamp == max(record[1] for record in covered)


@settings(max_examples=50)
@given(records)
def test_a_client_reads_what_we_encode(sent):
    data = batches.encode([Record(timestamp=t, key=k, value=v, headers=h) for t, k, v, h in sent])
    [batch] = batches.validate(data, max_batch_bytes=LIMIT)
    assert (batch.record_count, batch.max_timestamp) == (len(sent), max(r[0] for r in sent))
    assert client_records(data) == [(i, *record) for i, record in enumerate(sent)]


@settings(max_examples=50)
@given(produced, st.data())
def test_slices_and_gaps_replay_at_their_offsets(sent, data):
    table = arrow.to_arrow(stamped(sent, 100))
    kept = data.draw(st.lists(st.booleans(), min_size=len(table), max_size=len(table)))
    rows = table.filter(pa.array(kept)).slice(data.draw(st.integers(0, 9)))
    end = 100 + len(table) + data.draw(st.sampled_from([0, 5, 2**31, 2**40]))
    replayed = arrow.from_arrow(rows, max_batch_bytes=LIMIT, next_offset=end)
    assert arrow.to_arrow(replayed) == rows
    assert [record[0] for record in client_records(replayed)] == rows["offset"].to_pylist()
    *_, last = split_batches(replayed)
    assert last.header.base_offset + last.header.last_offset_delta == end - 1


def test_a_gap_too_wide_for_one_batch_opens_another():
    one = [([(5, None, b"v", ())],)]
    table = arrow.to_arrow(stamped(one, 0) + stamped(one, 2**31 - 1) + stamped(one, 2**31))
    replayed = arrow.from_arrow(table, max_batch_bytes=LIMIT)
    assert [batch.header.record_count for batch in split_batches(replayed)] == [2, 1]
    assert [record[0] for record in client_records(replayed)] == [0, 2**31 - 1, 2**31]


@pytest.mark.parametrize("compression", CODECS)
def test_large_batches_take_the_path_without_the_gil(compression):
    sent = [(i, b"k%d" % i, b"v" * 1000, (("h", b"%d" % i),)) for i in range(900)]
    table = arrow.to_arrow(stamped([(sent, compression)]))
    replayed = arrow.from_arrow(table, max_batch_bytes=LIMIT)
    assert client_records(replayed) == [(i, *record) for i, record in enumerate(sent)]


def test_chunks_bound_what_compressed_batches_grow_to():
    data = stamped([([(0, None, bytes(100_000), ())], "zstd")] * 10)
    assert [len(chunk) for chunk in arrow.chunks(data, max_bytes=250_000)] == [3, 3, 3, 1]


def test_nothing_is_an_empty_table_and_back():
    table = arrow.to_arrow(b"")
    assert table == arrow.SCHEMA.empty_table()
    assert arrow.from_arrow(table, max_batch_bytes=LIMIT) == b""


def test_rows_out_of_order_are_refused():
    table = arrow.to_arrow(stamped([([(0, None, b"v", ())] * 2,)]))
    with pytest.raises(ValueError, match="ascend"):
        arrow.from_arrow(table.take([1, 0]), max_batch_bytes=LIMIT)
