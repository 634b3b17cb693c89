"""What is accepted from a producer, and why the rest is refused."""

import gzip
import struct
import subprocess
import sys

import lz4.frame
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakestream.api.errors import BatchTooLarge, CorruptBatch, InvalidRecord, UnsupportedBatch
from lakestream.api.records import Record
from lakestream.records import batches, compression
from tests.support.batches import CODECS, client_batch, client_records, resealed, with_body

RECORDS = [(1000, b"k", b"v", (("name", b"x"),)), (3000, b"k", None, ()), (2000, None, b"w", ())]
GOOD = client_batch(RECORDS)
ONE = client_batch([(0, None, None, ())])
COMPRESSED = [name for name in CODECS if name != "none"]


def validate(data, max_batch_bytes=2**30, **options):
    return batches.validate(data, max_batch_bytes=max_batch_bytes, **options)


def edited(position, layout, value, batch=GOOD):
    data = bytearray(batch)
    struct.pack_into(layout, data, position, value)
    return resealed(data)


def with_record(fields):
    """A batch of one record, given from its attributes byte on."""
    return with_body(ONE, bytes([2 * len(fields)]) + fields)


def test_each_batch_is_described():
    second = client_batch(RECORDS[:1], "gzip", producer=(7, 2, 40))
    found = validate(memoryview(GOOD + second))
    assert [(b.position, b.size, b.record_count, b.max_timestamp) for b in found] == [
        (0, len(GOOD), 3, 3000),
        (len(GOOD), len(second), 1, 1000),
    ]
    assert (found[1].producer_id, found[1].producer_epoch, found[1].base_sequence) == (7, 2, 40)


REFUSED = {
    "nothing": (b"", InvalidRecord, "no record batch"),
    "flipped bit": (GOOD[:-1] + b"\x01", CorruptBatch, "CRC"),
    "bytes after": (GOOD + b"\x00", CorruptBatch, "cut short"),
    "negative length": (GOOD[:8] + b"\xff" * 4 + GOOD[12:], CorruptBatch, "claims"),
    "format v1": (edited(16, "b", 1)[:34], UnsupportedBatch, "v1"),
    "format v3": (edited(16, "b", 3), CorruptBatch, "unknown format"),
    "unknown codec": (edited(21, ">h", 5), CorruptBatch, "codec 5"),
    "append time": (edited(21, ">h", 0x08), InvalidRecord, "attribute"),
    "transactional": (edited(21, ">h", 0x10), InvalidRecord, "no producer id"),
    "control": (edited(21, ">h", 0x20), InvalidRecord, "control"),
    "offsets claimed": (edited(23, ">i", 9), InvalidRecord, "claim 10 offsets"),
    "no records": (edited(57, ">i", 0), InvalidRecord, "no records"),
    "too many records": (edited(57, ">i", 2**31 - 1), BatchTooLarge, "limit is 1000000"),
    "a record too few": (with_body(GOOD, ONE[61:]), InvalidRecord, "record 1 is cut short"),
    "a record too many": (with_body(ONE, GOOD[61:]), InvalidRecord, "no record"),
    "no sequence": (edited(43, ">q", 5), InvalidRecord, "no sequence"),
    "offset delta": (with_record(b"\0\0\2\1\1\0"), InvalidRecord, "offset"),
    "key length -2": (with_record(b"\0\0\0\3\1\0"), InvalidRecord, "lengths"),
    "long value": (with_record(b"\0\0\0\1\x7e\0"), InvalidRecord, "lengths"),
    "negative headers": (with_record(b"\0\0\0\1\1\1"), InvalidRecord, "lengths"),
    "padded record": (with_record(b"\0\0\0\1\1\0\0"), InvalidRecord, "lengths"),
    "wide varint": (with_record(b"\0\0\x80\x80\x80\x80\x10\1\1\0"), InvalidRecord, "lengths"),
    "null header name": (with_record(b"\0\0\0\1\1\2\1\1"), InvalidRecord, "without a name"),
    "before 1970": (edited(27, ">q", -2), InvalidRecord, "timestamp"),
    "delta overflows": (edited(27, ">q", 2**63 - 1), InvalidRecord, "timestamp"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_batch_is_refused_with_its_cause(case):
    data, error, cause = REFUSED[case]
    with pytest.raises(error, match=cause):
        validate(data)


def test_every_truncation_is_refused():
    for size in range(1, len(GOOD)):
        with pytest.raises(CorruptBatch):
            validate(GOOD[:size])


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_compressed_stream_must_be_whole_and_alone(name):
    batch, codec = client_batch(RECORDS, name), CODECS[name][0]
    for body in [batch[61:size] for size in range(61, len(batch))] + [batch[61:] + b"\0"]:
        with pytest.raises((CorruptBatch, InvalidRecord)):
            validate(with_body(batch, body, codec))


def test_lz4_that_java_consumers_cannot_read_is_refused():
    big = client_batch([(0, None, bytes(200_000), ())])
    with pytest.raises(CorruptBatch, match="independent"):
        validate(with_body(big, lz4.frame.compress(big[61:], block_linked=True), 3))
    halves = [lz4.frame.compress(half, block_linked=False) for half in (big[61:99], big[99:])]
    with pytest.raises(CorruptBatch, match="one whole frame"):
        validate(with_body(big, b"".join(halves), 3))
    checked = lz4.frame.compress(
        big[61:], block_linked=False, block_checksum=True, content_checksum=True
    )
    assert validate(with_body(big, checked, 3))[0].record_count == 1


@pytest.mark.parametrize("name", COMPRESSED)
def test_the_decompressed_size_is_limited_to_the_byte(name, monkeypatch):
    records = [(0, None, bytes(300_000), ())]
    size = len(client_batch(records)) - 61
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", size)
    assert validate(client_batch(records, name))
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", size - 1)
    with pytest.raises(BatchTooLarge, match="decompresses"):
        validate(client_batch(records, name))


def test_a_claimed_size_is_refused_unread():
    with pytest.raises(BatchTooLarge):
        validate(with_body(ONE, b"\xff\xff\xff\xff\x07\x00a", 2))


def test_the_size_limit_is_for_each_batch():
    assert len(validate(GOOD * 2, len(GOOD))) == 2
    with pytest.raises(BatchTooLarge, match=f"limit is {len(GOOD) - 1}"):
        validate(GOOD, len(GOOD) - 1)


def test_compression_does_not_let_in_a_larger_record():
    def batch(size):
        return client_batch([(0, None, b"v", ()), (0, None, bytes(size), ())], "zstd")

    assert validate(batch(batches.MAX_RECORD_BYTES - 20), 2**20)
    with pytest.raises(BatchTooLarge, match="a record has"):
        validate(batch(batches.MAX_RECORD_BYTES), 2**20)


def test_headers_are_limited(monkeypatch):
    monkeypatch.setattr(batches, "MAX_HEADERS", 0)
    with pytest.raises(BatchTooLarge, match="headers"):
        validate(GOOD)


def test_a_compacted_log_needs_keys_though_they_may_be_empty():
    assert validate(client_batch([(0, b"", None, ())]), require_keys=True)
    with pytest.raises(InvalidRecord, match="record 2 has no key"):
        validate(GOOD, require_keys=True)


@given(
    st.lists(st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xed\xf0\xf4\xf5"), max_size=4)
    | st.text(max_size=4).map(str.encode)
)
def test_header_names_are_utf8_exactly_as_python_sees_it(name):
    name = bytes(name)
    data = with_record(b"\0\0\0\1\1\2" + bytes([2 * len(name)]) + name + b"\1")
    if name.decode(errors="ignore").encode() == name:
        assert validate(data)
    else:
        with pytest.raises(InvalidRecord, match="UTF-8"):
            validate(data)


@pytest.mark.parametrize("claimed", [-1, 2**62])
def test_the_max_timestamp_comes_from_the_records(claimed):
    data = GOOD + edited(35, ">q", claimed)
    accepted = validate(data)
    assert [batch.max_timestamp for batch in accepted] == [3000, 3000]
    assert batches.corrected(data, accepted) == GOOD * 2


def test_a_true_header_costs_no_copy():
    assert batches.corrected(GOOD, validate(GOOD)) is GOOD


def test_stamp_replaces_the_offset_and_leader_epoch_that_a_client_sent():
    data = batches.stamp(edited(0, ">q", 77, edited(12, ">i", -1)) * 2, 10, None)
    assert [record[0] for record in client_records(data)] == list(range(10, 16))
    assert data[12:16] == bytes(4)


def test_stored_damage_is_noticed_on_decode():
    with pytest.raises(CorruptBatch, match="CRC"):
        batches.decode(GOOD[:-2] + b"x" + GOOD[-1:])


@pytest.mark.parametrize(
    "fields",
    [{"value": "text"}, {"key": 5}, {"headers": ((b"n", b"v"),)}, {"timestamp": 2**70}],
    ids=str,
)
def test_encode_names_what_a_record_may_hold(fields):
    with pytest.raises(InvalidRecord, match="timestamp"):
        batches.encode([Record(**{"value": b"", **fields})])


def test_batches_do_not_load_arrow():
    code = "import sys, lakestream.records.batches; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("size", [4 * 2**20, 8 * 2**20, 9 * 2**20 + 1, 64 * 2**20])
def test_gzip_is_inflated_whole_across_its_steps(size):
    plain = (b"0123456" * (size // 7 + 1))[:size]
    packed = gzip.compress(plain, 1)
    assert bytes(compression.decompress(1, memoryview(packed))) == plain
    for broken in (packed[:-1], packed + b"x"):
        with pytest.raises(CorruptBatch):
            compression.decompress(1, memoryview(broken))
