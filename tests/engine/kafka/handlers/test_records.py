"""Producing and reading through two brokers on PostgreSQL and MinIO, from every tier."""

import time
from unittest import mock

import pytest

from lakestream.api.idempotence import Producer, RecentBatch
from lakestream.kafka.limits import Limits
from lakestream.kafka.wire.errors import Code
from lakestream.metadata.log import producers
from lakestream.storage.read.tail import Watch
from tests.support.batches import client_batch, client_records, resealed
from tests.support.brokers import running_cluster, unique
from tests.support.stores import Stores
from tests.support.wire import Wire, fetch_fields, produce_fields

EARLIEST, LATEST, NEWEST = -2, -1, -3


@pytest.fixture(scope="module")
def cluster(postgres, minio):
    bucket, database = minio.new_bucket(), postgres.new_database()
    stores = Stores(database, bucket.url, bucket.environment)
    # A Fetch that should have been woken then fails its test, and does not merely come late.
    with running_cluster(stores, limits=Limits(fetch_wait_seconds=600)) as cluster:
        yield cluster
    postgres.drop_database(database)


@pytest.fixture(params=["inline", "wal", "parquet"])
def settle(request, cluster, monkeypatch):
    """Moves what was produced to the tier under test."""
    if request.param == "wal":
        monkeypatch.setattr("lakestream.storage.write.writer.MAX_INLINE_APPEND", 0)
    return cluster.compact if request.param == "parquet" else lambda topic: None


def batch(*values, time=1000, **options):
    return client_batch([(time, None, value, ()) for value in values], **options)


def values(fetched):
    assert fetched.error_code == Code.NONE
    return [(record[0], record[3]) for record in client_records(fetched.records)]


def test_headers_keep_their_order_nulls_and_repeats(a, b, topic, settle):
    headers = (("h", b"1"), ("h", None), ("other", b"x"), ("h", b""))
    records = [(5, None, b"", headers), (3, b"", None, ())]
    a.produce(topic, client_batch(records))
    settle(topic)
    assert client_records(b.fetch(topic, 0).records) == [(0, *records[0]), (1, *records[1])]


def test_a_fetch_from_inside_a_batch_gets_the_rest_of_it(a, b, topic, settle):
    a.produce(topic, batch(b"0", b"1"))
    a.produce(topic, batch(b"2", b"3"))
    settle(topic)
    wanted = [each for each in values(b.fetch(topic, 1)) if each[0] >= 1]
    assert wanted == [(1, b"1"), (2, b"2"), (3, b"3")]


def test_another_broker_has_the_record_right_after_the_acknowledgement(a, b, topic, settle):
    for offset in range(8):
        assert a.produce(topic, batch(b"%d" % offset)).base_offset == offset
        settle(topic)
        if offset % 2:
            assert values(b.fetch(topic, offset + 1)) == []
        assert values(b.fetch(topic, offset)) == [(offset, b"%d" % offset)]


def test_a_large_minimum_size_is_answered_at_the_maximum_wait(a, b, topic, settle):
    a.produce(topic, batch(b"one"))
    settle(topic)
    asked = time.monotonic()
    assert values(b.fetch(topic, 0, min_bytes=10**6, max_wait_ms=300)) == [(0, b"one")]
    assert time.monotonic() - asked > 0.25


def test_a_fetch_outside_the_log_is_out_of_range(a, b, topic, settle):
    a.produce(topic, batch(b"0", b"1", b"2"))
    settle(topic)
    assert len(values(b.fetch(topic, 0))) == 3
    partitions = [{"partition_index": 0, "offset": 2}]
    reply = a.call("DeleteRecords", 2, topics=[{"name": topic, "partitions": partitions}])
    assert reply.topics[0].partitions[0].low_watermark == 2
    assert b.list_offset(topic, EARLIEST).offset == 2
    for offset in (-1, 0, 1, 4):
        assert b.fetch(topic, offset, max_wait_ms=600_000).error_code == Code.OFFSET_OUT_OF_RANGE
    assert values(b.fetch(topic, 2))[-1] == (2, b"2")
    assert b.list_offset(topic, 0).offset == 2


GOOD = batch(b"value")
BAD_BATCHES = {
    "checksum": (GOOD[:-1] + b"\x01", Code.CORRUPT_MESSAGE),
    "cut short": (GOOD[:-3], Code.CORRUPT_MESSAGE),
    "inner record": (resealed(GOOD[:61] + b"\x7e" + GOOD[62:]), Code.INVALID_RECORD),
    "two batches": (GOOD + GOOD, Code.INVALID_RECORD),
    "empty": (b"", Code.INVALID_RECORD),
    "null": (None, Code.INVALID_RECORD),
    "old format": (GOOD[:16] + b"\x01" + GOOD[17:], Code.UNSUPPORTED_FOR_MESSAGE_FORMAT),
    "too large": (batch(bytes(2**20 + 1)), Code.MESSAGE_TOO_LARGE),
}


def test_a_failed_produce_has_offset_minus_one_and_stores_nothing(a, b, topic, settle):
    a.produce(topic, batch(b"before"))
    settle(topic)
    for name, (records, code) in BAD_BATCHES.items():
        failed = a.produce(topic, records)
        assert (name, failed.error_code, failed.base_offset) == (name, code, -1)
        assert failed.error_message
    for where in ((topic, GOOD, 99), (topic, GOOD, -1), ("absent", GOOD, 0)):
        failed = a.produce(*where)
        assert (failed.error_code, failed.base_offset) == (Code.UNKNOWN_TOPIC_OR_PARTITION, -1)
    a.produce(topic, batch(b"after"))
    settle(topic)
    assert values(b.fetch(topic, 0)) == [(0, b"before"), (1, b"after")]


def test_a_bad_partition_does_not_fail_the_others_of_its_request(a, topic):
    parts = [{"index": 0, "records": GOOD[:-1] + b"\x01"}, {"index": 1, "records": GOOD}]
    reply = a.call("Produce", 9, acks=1, topic_data=[{"name": topic, "partition_data": parts}])
    outcomes = [
        (p.index, p.error_code, p.base_offset) for p in reply.responses[0].partition_responses
    ]
    assert outcomes == [(0, Code.CORRUPT_MESSAGE, -1), (1, Code.NONE, 0)]


def test_a_retry_through_another_broker_gets_the_first_offset(a, b, topic, settle):
    producer = a.call("InitProducerId", 4, transactional_id=None).producer_id
    a.produce(topic, batch(b"plain"))
    sent = batch(b"x", b"y", producer=(producer, 0, 0))
    assert a.produce(topic, sent).base_offset == 1
    settle(topic)
    retried = b.produce(topic, sent)
    assert (retried.error_code, retried.base_offset) == (Code.NONE, 1)
    assert b.produce(topic, batch(b"z", producer=(producer, 0, 2))).base_offset == 3
    settle(topic)
    assert values(a.fetch(topic, 0)) == list(enumerate([b"plain", b"x", b"y", b"z"]))


def test_a_gap_is_retriable_and_an_old_epoch_is_fenced(a, b, topic):
    producer = a.call("InitProducerId", 4, transactional_id=None).producer_id
    assert a.produce(topic, batch(b"0", producer=(producer, 1, 0))).base_offset == 0
    early = batch(b"2", producer=(producer, 1, 2))
    assert b.produce(topic, early).error_code == Code.NOT_ENOUGH_REPLICAS
    assert a.produce(topic, batch(b"1", producer=(producer, 1, 1))).base_offset == 1
    assert b.produce(topic, early).base_offset == 2
    stale = a.produce(topic, batch(b"old", producer=(producer, 0, 3)))
    assert (stale.error_code, stale.base_offset) == (Code.INVALID_PRODUCER_EPOCH, -1)


def test_offsets_by_time(a, b, topic, settle):
    assert [b.list_offset(topic, when).offset for when in (EARLIEST, LATEST, NEWEST, 0)] == [
        0,
        0,
        -1,
        -1,
    ]
    for times in ((100, 300), (200, 900, 900), (400,)):
        a.produce(topic, client_batch([(each, None, b"v", ()) for each in times], "gzip"))
    settle(topic)
    expected = {
        EARLIEST: (0, -1),
        LATEST: (6, -1),
        NEWEST: (3, 900),
        0: (0, 100),
        101: (1, 300),
        300: (1, 300),
        301: (3, 900),
        901: (-1, -1),
    }
    found = {when: b.list_offset(topic, when) for when in expected}
    assert {when: (each.offset, each.timestamp) for when, each in found.items()} == expected


def test_log_append_time_replaces_the_producers(a, b, settle):
    a.create_topic(topic := unique(), config={"message.timestamp.type": "LogAppendTime"})
    appended_at = a.produce(topic, batch(b"x", b"y", time=5)).log_append_time_ms
    settle(topic)
    assert appended_at > 1_700_000_000_000
    assert [record[1] for record in client_records(b.fetch(topic, 0).records)] == [appended_at] * 2
    assert b.list_offset(topic, 6).timestamp == appended_at


def test_timestamps_outside_the_topics_window_are_refused(a):
    day = 86_400_000
    window = {"message.timestamp.before.max.ms": day, "message.timestamp.after.max.ms": day}
    a.create_topic(topic := unique(), config=window)
    now = int(time.time() * 1000)

    def code(*times):
        return a.produce(topic, client_batch([(t, None, b"v", ()) for t in times])).error_code

    assert code(now, now + 2 * day) == code(now, now - 2 * day) == Code.INVALID_TIMESTAMP
    assert code(now - day // 2, now + day // 2) == Code.NONE


def test_a_compacted_topic_refuses_a_record_without_a_key(a):
    a.create_topic(topic := unique(), config={"cleanup.policy": "compact"})
    refused = a.produce(
        topic, client_batch([(1, key, b"v", ()) for key in (b"", None, b"k", None)])
    )
    assert refused.error_code == Code.INVALID_RECORD
    assert [each.batch_index for each in refused.record_errors] == [1, 3]
    assert a.produce(topic, BAD_BATCHES["inner record"][0]).record_errors == []


def test_an_oversized_first_batch_is_granted_once_in_the_order_asked(a, b, topic, settle):
    for partition in (0, 1):
        a.produce(topic, batch(bytes(5000)), partition)
    settle(topic)
    for limit in ({"partition_max_bytes": 100}, {"max_bytes": 100}, {"max_bytes": 0}):
        for order in ((2, 0, 1), (2, 1, 0)):
            reply = b.call("Fetch", 12, **fetch_fields(topic, dict.fromkeys(order, 0), **limit))
            got = [(p.partition_index, len(values(p))) for p in reply.responses[0].partitions]
            assert got == list(zip(order, (0, 1, 0), strict=True))


def test_small_limits_are_respected_and_deliver_everything(a, b, topic, settle):
    for number in range(30):
        a.send("Produce", 9, **produce_fields(topic, batch(b"%0500d" % number), number % 3))
    for _ in range(30):
        a.receive()
    settle(topic)
    positions = {0: 0, 1: 0, 2: 0}
    while sum(positions.values()) < 30:
        fields = fetch_fields(topic, positions, partition_max_bytes=1300, max_bytes=2000)
        partitions = b.call("Fetch", 12, **fields).responses[0].partitions
        sizes = [len(partition.records) for partition in partitions]
        assert 0 < sum(sizes) <= 2000
        assert max(sizes) <= 1300
        for partition in partitions:
            for offset, value in values(partition):
                assert offset == positions[partition.partition_index]
                assert int(value) == offset * 3 + partition.partition_index
                positions[partition.partition_index] += 1


def test_a_waiting_fetch_is_woken_once_it_has_its_minimum(a, b, topic):
    b.send("Fetch", 12, **fetch_fields(topic, {0: 0, 1: 0}, min_bytes=1500, max_wait_ms=600_000))
    for partition in (0, 1):
        a.produce(topic, batch(bytes(1000)), partition)
    assert [len(values(each)) for each in b.receive().responses[0].partitions] == [1, 1]


def test_a_fetch_does_not_wait_while_a_partition_that_it_left_out_has_records(a, topic):
    for partition in (0, 1):
        a.produce(topic, batch(bytes(1000)), partition)
    limits = {"min_bytes": 1400, "max_bytes": 1500, "max_wait_ms": 600_000}
    waits = mock.patch.object(Watch, "wait", autospec=True, side_effect=Watch.wait)
    with waits as wait:
        a.send("Fetch", 12, **fetch_fields(topic, {0: 0, 1: 0}, **limits))
        assert [len(values(each)) for each in a.receive().responses[0].partitions] == [1, 0]
    assert not wait.called


def test_a_fetch_goes_on_past_a_batch_that_was_trimmed(a, topic):
    for first in 0, 3, 6:
        a.produce(topic, batch(*(b"%d" % n for n in range(first, first + 3))))
    trimmed = [{"name": topic, "partitions": [{"partition_index": 0, "offset": 1}]}]
    a.call("DeleteRecords", 2, topics=trimmed)
    assert values(a.fetch(topic, 1)) == [(n, b"%d" % n) for n in range(1, 9)]


def test_pipelined_requests_keep_their_order(a, topic):
    # Compressed batches this large are validated on a thread; the others are not.
    large = bytes(range(256)) * 100
    sent = [large + b"%d" % n if n % 7 == 0 else b"%d" % n for n in range(200)]
    for value in sent:
        codec = "zstd" if len(value) > 100 else "none"
        a.send("Produce", 9, **produce_fields(topic, batch(value, compression=codec)))
    a.send("Fetch", 12, **fetch_fields(topic, {0: 0}))
    offsets = [a.receive().responses[0].partition_responses[0].base_offset for _ in sent]
    assert offsets == list(range(200))
    assert values(a.receive().responses[0].partitions[0]) == list(enumerate(sent))


def test_acks_zero_gets_no_answer_and_survives_a_hang_up(cluster, a, topic):
    a.send("Produce", 9, **produce_fields(topic, batch(b"first"), acks=0))
    assert a.list_offset(topic, LATEST).offset == 1
    with Wire(cluster.brokers[1].address) as hasty:
        hasty.send("Produce", 9, **produce_fields(topic, batch(b"second"), acks=0))
    assert values(a.fetch(topic, 1, max_wait_ms=600_000)) == [(1, b"second")]
    a.send("Produce", 9, **produce_fields("absent", GOOD, acks=0))
    assert a.is_closed_by_broker()


def test_one_leader_epoch_everywhere(a, b, topic, settle):
    a.produce(topic, batch(b"0", b"1"))
    settle(topic)
    described = b.call("Metadata", 12, topics=[{"name": topic}]).topics[0]
    asked = [{"topic": topic, "partitions": [{"partition": 0, "leader_epoch": 0}]}]
    end = b.call("OffsetForLeaderEpoch", 4, topics=asked).topics[0].partitions[0]
    records = b.fetch(topic, 0).records
    assert (end.error_code, end.end_offset) == (Code.NONE, 2)
    epochs = {end.leader_epoch, described.partitions[0].leader_epoch}
    epochs |= {b.list_offset(topic, LATEST).leader_epoch, int.from_bytes(records[12:16])}
    assert epochs == {0}


def test_a_recreated_topic_has_a_new_id_and_an_empty_log(a, b):
    old_id = a.create_topic(topic := unique())
    b.produce(topic, GOOD)

    def fetch(topic_id):
        return b.call("Fetch", 16, **fetch_fields(topic_id, {0: 0})).responses[0].partitions[0]

    assert len(values(fetch(old_id))) == 1
    deleted = a.call("DeleteTopics", 6, topics=[{"topic_id": old_id}]).responses[0]
    assert (deleted.error_code, deleted.name) == (Code.NONE, topic)
    new_id = a.create_topic(topic)
    assert new_id != old_id
    assert values(fetch(new_id)) == []
    assert fetch(old_id).error_code == Code.UNKNOWN_TOPIC_ID
    assert b.produce(topic, GOOD).base_offset == 0


def test_producers_and_sizes_are_described(a, b, topic, settle):
    producer = a.call("InitProducerId", 4, transactional_id=None).producer_id
    sent = batch(b"x", b"y", b"z", producer=(producer, 2, 0))
    a.produce(topic, sent)
    settle(topic)
    reply = b.call("DescribeProducers", 0, topics=[{"name": topic, "partition_indexes": [0, 1, 9]}])
    used, unused, absent = reply.topics[0].partitions
    states = [(p.producer_id, p.producer_epoch, p.last_sequence) for p in used.active_producers]
    assert (states, unused.active_producers) == ([(producer, 2, 2)], [])
    assert absent.error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    asked = [{"topic": topic, "partitions": [0, 1]}]
    sizes = [
        (partition.partition_index, partition.partition_size)
        for wire in (a, b)
        for each in wire.call("DescribeLogDirs", 4, topics=asked).results[0].topics
        for partition in each.partitions
    ]
    assert sorted(sizes) == [(0, len(sent)), (1, 0)]


def test_sequences_wrap_around(cluster, a, b, topic):
    producer, last = a.call("InitProducerId", 4, transactional_id=None).producer_id, 2**31 - 1
    log_id = cluster.edit(lambda draft: draft.topics[topic].log_ids[0])
    state = {(log_id, producer): Producer(0, (RecentBatch(last - 2, 2, 0, 1),))}
    cluster.brokers[0].run(
        lambda engine: engine.metadata.write(producers.save, state, watermark=False)
    )
    across = batch(b"last", b"zero", producer=(producer, 0, last))
    assert a.produce(topic, across).base_offset == b.produce(topic, across).base_offset == 0
    assert b.produce(topic, batch(b"one", producer=(producer, 0, 1))).base_offset == 2
