"""Fetches at the end of a log. On SQLite a broker hears nothing of another's appends."""

import contextlib

import pytest

from lakestream.kafka.wire.errors import Code
from lakestream.metadata.log import locate, rows
from lakestream.storage.read import tail
from lakestream.storage.read.reader import LogReader
from tests.support.batches import client_batch, client_records
from tests.support.brokers import ThreadBroker, unique
from tests.support.servers import Postgres
from tests.support.stores import Stores
from tests.support.waiting import until
from tests.support.wire import Wire, fetch_fields

INLINE = {"lakestream.profile": "LowLatency"}
RECORD = client_batch([(1000, None, b"x", ())])
WIDE = 100


@pytest.fixture
def reads(monkeypatch):
    """The number of logs in each call of a reader."""
    sizes, fetch = [], LogReader.fetch

    def counted(reader, reads, *others):
        sizes.append(len(reads))
        return fetch(reader, reads, *others)

    monkeypatch.setattr(LogReader, "fetch", counted)
    return sizes


def fetch(wire, topic, offsets, **fields):
    return wire.call("Fetch", 12, **fetch_fields(topic, offsets, **fields)).responses[0].partitions


def followed(a, b, partitions=1):
    """A new topic, whose ends the second broker remembers."""
    a.create_topic(topic := unique(), partitions, INLINE)
    fetch(b, topic, dict.fromkeys(range(partitions), 0))
    return topic


def waiting(broker):
    return until(lambda: broker.engine.tail._waiters)


@pytest.mark.parametrize("max_wait_ms", [0, 20, 400])
def test_an_empty_fetch_reads_nothing(a, b, reads, max_wait_ms):
    topic = followed(a, b)
    a.produce(topic, RECORD)
    assert b.fetch(topic, 0).high_watermark == 1
    reads.clear()
    empty = b.fetch(topic, 1, max_wait_ms=max_wait_ms)
    assert (empty.error_code, empty.high_watermark, empty.last_stable_offset) == (Code.NONE, 1, 1)
    assert (bytes(empty.records), reads) == (b"", [])


def test_waiting_fetches_share_their_polls(cluster, a, b, monkeypatch):
    topics, polls, load = [followed(a, b) for _ in range(20)], [], rows.load_offsets
    monkeypatch.setattr(rows, "load_offsets", lambda c, ids: polls.append(set(ids)) or load(c, ids))
    monkeypatch.setattr(locate, "locate_together", None)
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(cluster.brokers[1].address)) for _ in topics]
        for wire, topic in zip(wires, topics, strict=True):
            wire.send("Fetch", 12, **fetch_fields(topic, {0: 0}, max_wait_ms=1000))
        assert {wire.receive().responses[0].partitions[0].high_watermark for wire in wires} == {0}
    assert len(polls) < len(topics)


@pytest.mark.parametrize("partitions", [1, 3, WIDE])
def test_no_response_misses_what_another_broker_has_acknowledged(a, b, partitions):
    topic = followed(a, b, partitions)
    offsets = dict.fromkeys(range(partitions), 0)
    for round_ in range(10):
        grown = [partitions - 1]
        a.produce(topic, RECORD, partitions - 1)
        if partitions > 1 and round_ % 2:  # This one the broker knows of.
            b.produce(topic, RECORD, 0)
            grown.append(0)
        found = fetch(b, topic, offsets)
        for index in grown:
            offsets[index] += 1
        assert [each.high_watermark for each in found] == list(offsets.values())
        assert [len(client_records(each.records)) for each in found] == [
            index in grown for index in offsets
        ]


def test_a_wide_fetch_reads_once_and_only_the_log_that_grew(cluster, a, b, reads):
    topic = followed(a, b, WIDE)
    reads.clear()
    b.send("Fetch", 12, **fetch_fields(topic, dict.fromkeys(range(WIDE), 0), max_wait_ms=30_000))
    waiting(cluster.brokers[1])
    a.produce(topic, RECORD, 7)
    found = b.receive().responses[0].partitions
    assert [each.high_watermark for each in found] == [index == 7 for index in range(WIDE)]
    assert (len(client_records(found[7].records)), reads) == (1, [1])


def test_only_the_store_says_that_an_offset_is_out_of_range(a, b):
    topic = followed(a, b)
    for _ in range(2):
        a.produce(topic, RECORD)
    assert len(client_records(b.fetch(topic, 1).records)) == 1
    assert b.fetch(topic, 3).error_code == Code.OFFSET_OUT_OF_RANGE


def test_a_trim_through_another_broker_shows_at_once(a, b):
    topic = followed(a, b)
    b.produce(topic, RECORD)
    assert b.fetch(topic, 1).log_start_offset == 0
    trim = [{"name": topic, "partitions": [{"partition_index": 0, "offset": 1}]}]
    a.call("DeleteRecords", 2, topics=trim)
    assert b.fetch(topic, 1).log_start_offset == 1
    assert b.fetch(topic, 0).error_code == Code.OFFSET_OUT_OF_RANGE


def test_a_deleted_topic_shows_at_once_and_ends_a_wait(cluster, a, b):
    first, second = followed(a, b), followed(a, b)
    a.call("DeleteTopics", 5, topic_names=[first])
    assert b.fetch(first, 0).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    b.send("Fetch", 12, **fetch_fields(second, {0: 0}, max_wait_ms=30_000))
    waiting(cluster.brokers[1])
    a.call("DeleteTopics", 5, topic_names=[second])
    assert b.receive().responses[0].partitions[0].error_code == Code.UNKNOWN_TOPIC_OR_PARTITION


def test_an_outage_shows_in_a_fetch_at_the_tail(embedded_stores, monkeypatch):
    monkeypatch.setattr(tail, "_POLL_INTERVAL", 0.05)
    with Postgres() as postgres:
        stores = Stores(postgres.new_database(), embedded_stores.storage)
        with ThreadBroker(stores) as broker, Wire(broker.address) as wire:
            topic = followed(wire, wire)
            with postgres.down():
                codes = {wire.fetch(topic, 0, max_wait_ms=wait).error_code for wait in (0, 200)}
                assert codes == {Code.NOT_LEADER_OR_FOLLOWER}
            until(lambda: wire.fetch(topic, 0).error_code == Code.NONE)
