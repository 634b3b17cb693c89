"""Batches as only Apache Kafka sends them, built by kafka-python."""

import io
import struct

import pyarrow.parquet as pq
import pytest
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.legacy_records import LegacyRecordBatchBuilder

from lakestream.api.errors import InvalidArgument
from lakestream.api.mirrors import Mirror, Source, check_mirror, matches
from lakestream.mirror import files
from lakestream.mirror.batches import sift
from lakestream.mirror.source.cluster import SourceConfig
from lakestream.mirror.topics import translate
from lakestream.records import header

NOW = 10_000


def batch(base, deltas, producer=-1, key=None, timestamp=5, attributes=0):
    builder = DefaultRecordBatchBuilder(2, 0, producer >= 0, producer, 0, 0, 2**26)
    for delta in deltas:
        builder.append(delta, timestamp, key, b"%d" % (base + delta), [])
    data = bytes(builder.build())
    head = header.Header._make(header.LAYOUT.unpack_from(data))
    head = head._replace(base_offset=base, attributes=head.attributes | attributes)
    return header.seal(head, data[header.SIZE :]) + data[header.SIZE :]


def marker(offset, producer, commit):
    return batch(offset, [0], producer, struct.pack(">hh", 0, commit), attributes=header.CONTROL)


def copied(data, start=0, aborted=()):
    sifted = sift(memoryview(data), start, aborted)
    built = files.build(files.Job(1, "key", start, sifted.end, [sifted.data], 0, NOW, 2**20, True))
    rows = pq.read_table(io.BytesIO(built.data)).to_pylist()
    assert all(row["value"] == b"%d" % row["offset"] for row in rows)
    return [row["offset"] for row in rows], built


def test_markers_aborts_and_a_cut_batch_are_left_out():
    data = b"".join(
        [
            *(batch(0, [0, 1], 7), batch(2, [0], 8), marker(3, 7, False), batch(4, [0], 7)),
            *(marker(5, 8, True), marker(6, 7, True), batch(7, [0], 7), marker(8, 7, False)),
            batch(9, [0])[:-1],
        ]
    )
    offsets, built = copied(data, aborted=[(7, 7), (0, 7)])
    assert (offsets, built.end) == ([2, 4], 9)
    assert not sift(memoryview(data), 0, [(7, 7), (0, 7)]).has_holes


def test_a_compacted_batch_is_copied_from_its_middle():
    data = batch(10, [0, 3, 5], attributes=0x40)  # With a delete horizon.
    assert copied(data, 11)[0] == [13, 15]
    assert sift(memoryview(data), 11, ()).has_holes


@pytest.mark.parametrize(("magic", "last"), [(0, (2, -1)), (1, (2, 77))])
@pytest.mark.parametrize("codec", [0, 1])
def test_the_formats_of_old_logs_are_converted(magic, last, codec):
    builder = LegacyRecordBatchBuilder(magic, codec, 2**20)
    for offset in range(3):
        builder.append(offset, 77, None, b"%d" % offset)
    data = bytes(builder.build())
    # A broker gives a compressed message the offset of its last record.
    offsets, built = copied((2).to_bytes(8) + data[8:] if codec else data, 1)
    assert (offsets, built.last) == ([1, 2], last)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [({"timestamp": -5}, "negative timestamp"), ({"key": bytes(2**24)}, "the limit is 16777216")],
    ids=["timestamp", "size"],
)
def test_a_record_that_cannot_be_stored_ends_the_copy_before_it(bad, cause):
    offsets, built = copied(batch(0, [0, 1]) + batch(2, [0], **bad) + batch(3, [0]))
    assert (offsets, built.end, built.entry.end) == ([0, 1], 2, 2)
    assert built.problem.startswith("the batch at offset 2") and cause in built.problem


@pytest.mark.parametrize(("timestamp", "appended"), [(5, 5), (NOW + 1, NOW), (-1, NOW)])
def test_the_append_time_is_the_records_unless_that_is_to_come_or_absent(timestamp, appended):
    assert copied(batch(0, [0], timestamp=timestamp))[1].entry.append_time == appended


def test_configs_include_the_sources_defaults_and_name_what_is_dropped():
    values = {
        "retention.ms": "-1",
        "cleanup.policy": "delete",
        "min.insync.replicas": "2",
        "segment.ms": "1000",
        "max.message.bytes": "52428800",
        "confluent.tier.enable": "true",
        "confluent.placement.constraints": "",
    }
    config, dropped, _ = translate(SourceConfig(values, {"segment.ms", "confluent.tier.enable"}))
    assert config == {"retention.ms": "-1", "segment.ms": "1000", "max.message.bytes": "16777216"}
    assert dropped == ("confluent.tier.enable", "max.message.bytes above 16777216")


def test_patterns_and_addresses():
    assert matches(("a*b*c",), "abc") and matches(("x", "*.b"), "a.b")
    assert not matches(("a*a", "a.b", "*b*b"), "a") and not matches(("a.b", "*b*b"), "axb")
    assert not matches(("*a" * 100 + "*b",), "a" * 249)
    assert Source(" SSL://a:1, [::1]:2,").addresses == [("a", 1), ("::1", 2)]
    with pytest.raises(InvalidArgument, match="HOST:PORT") as refused:
        check_mirror(Mirror("old", Source("user:secret@host:9092"), "default"))
    assert "secret" not in str(refused.value)
