"""The rules of the record format and of a topic, which every writer's batches must pass."""

import random
import threading
import time

import pytest

from lakestream.api import errors
from lakestream.api.records import Record
from lakestream.api.topics import TopicSettings
from lakestream.records import batches, header
from lakestream.storage.write.validation import validate
from tests.support.batches import CODECS, client_batch, client_records
from tests.support.lifecycle import HOUR
from tests.support.logs import new_logs, read_all
from tests.support.snappy import kafka_python_reads_snappy  # noqa: F401

COMPACT = {"cleanup.policy": "compact"}
BEFORE = {"message.timestamp.before.max.ms": str(HOUR)}
AFTER = {"message.timestamp.after.max.ms": str(HOUR)}


def check(config, *records):
    return validate(batches.encode(records), TopicSettings.of(config))


def hours_from_now(*hours):
    now = time.time_ns() // 1_000_000
    return [Record(b"v", timestamp=now + int(each * HOUR)) for each in hours]


def test_valid_batches_come_back_described_and_unchanged():
    data = batches.encode([Record(b"a"), Record(b"b")]) + batches.encode([Record(b"c")])
    valid = validate(data, settings := TopicSettings.of({}))
    assert (valid.data, valid.settings) == (data, settings)
    assert [batch.record_count for batch in valid.batches] == [2, 1]


@pytest.mark.parametrize("config", [{}, COMPACT])
def test_a_changed_byte_is_refused(config):
    data = batches.encode([Record(b"value", b"key")]).replace(b"value", b"valve")
    with pytest.raises(errors.CorruptBatch):
        validate(data, TopicSettings.of(config))


def test_a_batch_may_be_exactly_as_large_as_the_topic_allows():
    record = Record(bytes(2000))
    size = len(batches.encode([record]))
    check({"max.message.bytes": str(size)}, record)
    with pytest.raises(errors.BatchTooLarge):
        check({"max.message.bytes": str(size - 1)}, record)


def test_a_compacted_topic_names_the_records_without_a_key():
    records = [Record(b"v", key) for key in (b"k", None, b"", None)]
    check({}, *records)
    with pytest.raises(errors.BadRecords) as refused:
        check(COMPACT, *records)
    assert list(refused.value.indexes) == [1, 3]


@pytest.mark.parametrize(
    ("config", "outside"),
    [
        (BEFORE, [0]),
        (AFTER, [3]),
        (BEFORE | AFTER, [0, 3]),
        ({"message.timestamp.difference.max.ms": str(HOUR)}, [0, 3]),
    ],
)
def test_timestamps_too_far_from_now_are_named(config, outside):
    check(config, *hours_from_now(-0.5, 0.5))
    with pytest.raises(errors.BadTimestamps) as refused:
        check(config, *hours_from_now(-2, -0.5, 0.5, 2))
    assert list(refused.value.indexes) == outside


def test_a_record_without_a_timestamp_is_not_too_old():
    check(BEFORE, Record(b"v", timestamp=-1))


@pytest.mark.parametrize(
    "config", [{}, BEFORE | AFTER | {"message.timestamp.type": "LogAppendTime"}]
)
def test_any_timestamp_passes_without_limits_or_when_the_broker_sets_it(config):
    check(config, *hours_from_now(-2, 2))


async def test_waiving_the_rules_stores_what_the_topic_refuses(embedded_engine):
    config = COMPACT | BEFORE | AFTER | {"max.message.bytes": "1024"}
    [log_id] = await new_logs(embedded_engine, 1, config)
    appends = [(log_id, [Record(bytes(2000)), *hours_from_now(-2, 2)])]
    with pytest.raises(errors.InvalidBatch):
        await embedded_engine.logs.append_records(appends)
    await embedded_engine.logs.append_records(appends, waive_rules=True)
    assert len(await read_all(embedded_engine, log_id)) == 3


async def test_dead_letters_are_encoded_off_the_event_loop(embedded_engine, monkeypatch):
    [log_id] = await new_logs(embedded_engine, 1)
    encode, threads = batches.encode, []

    def watched(records):
        threads.append(threading.current_thread())
        return encode(records)

    monkeypatch.setattr(batches, "encode", watched)
    await embedded_engine.logs.append_records([(log_id, [Record(b"x")])], waive_rules=True)
    [thread] = threads
    assert thread is not threading.current_thread()


WORDS = [b"%x" % random.Random(n % 300).getrandbits(40) for n in range(300)]
SENT = [(9 - n, b"k", b" ".join(random.Random(n).choices(WORDS, k=900)), ()) for n in range(9)]


@pytest.mark.parametrize("source", ["none", "raw snappy", "zstd"])
@pytest.mark.parametrize(
    ("name", "codec"), [("uncompressed", 0), ("gzip", 1), ("snappy", 2), ("lz4", 3), ("zstd", 4)]
)
def test_a_topics_codec_replaces_the_producers_and_nothing_else(source, name, codec):
    data = client_batch(SENT, source, producer=(7, 1, 40))
    valid = validate(data * 2, TopicSettings.of({"compression.type": name}))
    assert valid.batches == batches.validate(valid.data, max_batch_bytes=len(valid.data))
    [before], [after, _] = header.split_batches(data), header.split_batches(valid.data)
    assert after.header._replace(length=0, crc=0) == before.header._replace(
        length=0, crc=0, attributes=codec
    )
    assert client_records(after.data) == client_records(data)
    assert (after.data == data) == (CODECS[source][0] == codec)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("gzip", 1, 9), ("lz4", 9, 12), ("zstd", -131072, 12)]
)
def test_a_stronger_level_stores_less(name, low, high):
    def size(level):
        config = {"compression.type": name, f"compression.{name}.level": str(level)}
        return len(validate(client_batch(SENT), TopicSettings.of(config)).data)

    assert size(high) < size(low)


def test_a_batch_must_fit_both_as_sent_and_in_the_topics_codec():
    for source, name in (("zstd", "uncompressed"), ("none", "zstd")):
        settings = TopicSettings.of({"compression.type": name, "max.message.bytes": "1000"})
        with pytest.raises(errors.BatchTooLarge):
            validate(client_batch([(0, None, bytes(2000), ())], source), settings)
