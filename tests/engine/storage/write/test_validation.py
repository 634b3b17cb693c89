"""The rules of the record format and of a topic, which every writer's batches must pass."""

import threading
import time

import pytest

from lakestream.api import errors
from lakestream.api.records import Record
from lakestream.api.topics import TopicSettings
from lakestream.records import batches
from lakestream.storage.write.validation import validate
from tests.support.lifecycle import HOUR
from tests.support.logs import new_logs, read_all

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
