"""Responses that can be far larger than their requests: each has a cap, and waits for memory."""

import select
import socket

import pytest

from lakestream.api.idempotence import Producer, RecentBatch
from lakestream.api.streams import ClusterSettings
from lakestream.api.units import KIB
from lakestream.groups import coordinator
from lakestream.kafka.handlers import catalog_edits
from lakestream.kafka.wire.errors import Code
from lakestream.metadata.log import producers
from tests.support.brokers import buffered_bytes, dropped
from tests.support.waiting import until
from tests.support.wire import request_frame

ALL_OFFSETS = {"groups": [{"group_id": "g", "topics": None}]}
LISTINGS = {
    "Metadata": (9, {"topics": None}),
    "DescribeLogDirs": (2, {"topics": None}),
    "DescribeConfigs": (
        4,
        {"resources": [{"resource_type": 2, "resource_name": str(n)} for n in range(40)]},
    ),
    "DescribeProducers": (0, {"topics": [{"name": "wide", "partition_indexes": [0]}]}),
    "ListGroups": (4, {}),
    "DescribeGroups": (5, {"groups": ["g"]}),
    "OffsetFetch": (8, ALL_OFFSETS),
}


def commit(wire, group, topic, partitions=1, note=""):
    offsets = [
        {"partition_index": index, "committed_offset": 1, "committed_metadata": note}
        for index in range(partitions)
    ]
    topics = [{"name": topic, "partitions": offsets}]
    (answer,) = wire.call("OffsetCommit", 8, group_id=group, topics=topics).topics
    assert {each.error_code for each in answer.partitions} == {Code.NONE}


def test_every_listing_waits_for_memory_that_stalled_readers_hold(start):
    connect = start(listing_memory=1024 * KIB, stall_seconds=600)
    wire = connect()
    wire.create_topic("wide", 2000)
    commit(wire, "g", "wide", 300, "x" * 4000)
    sleepers = [connect(), connect()]
    for sleeper in sleepers:
        sleeper.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sleeper.socket.sendall(request_frame("OffsetFetch", 8, ALL_OFFSETS) * 20)

    def all_wait():
        """False while the kernel still takes the sleepers' responses."""
        for api, (version, fields) in LISTINGS.items():
            askers[api] = connect()
            askers[api].send(api, version, **fields)
        for _ in range(20):
            assert wire.call("Metadata", 9, topics=[]).brokers
            assert wire.list_offset("wide", -1).offset == 0
        return not select.select([each.socket for each in askers.values()], [], [], 0)[0]

    askers = {}
    until(lambda: buffered_bytes("listing") > 300 * 4000 and all_wait())
    for sleeper in sleepers:
        sleeper.socket.close()
    answers = {api: asker.receive() for api, asker in askers.items()}
    assert len(answers["Metadata"].topics[0].partitions) == 2000
    assert len(answers["OffsetFetch"].groups[0].topics[0].partitions) == 300
    until(lambda: buffered_bytes("listing") == 0)


def test_a_reader_that_leaves_small_answers_unread_is_closed_once_memory_is_overdrawn(start):
    connect = start(listing_overdraft=-1)
    connect().create_topic("t", 1000)
    sleeper, before = connect(), dropped("refused")
    sleeper.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sleeper.socket.sendall(request_frame("Metadata", 9, {"topics": None}) * 400)
    until(lambda: dropped("refused") > before)
    until(lambda: buffered_bytes("listing") == 0)


def test_configs_past_the_cap_are_refused(start):
    wire = start(listing_bytes=3 * KIB)()
    for name in "abcde":
        wire.create_topic(name)
    resources = [{"resource_type": 2, "resource_name": name} for name in "abcde"]
    results = wire.call("DescribeConfigs", 4, resources=resources).results
    assert [each.error_code for each in results] == [Code.NONE] * 3 + [Code.INVALID_REQUEST] * 2
    assert "ask for fewer" in results[-1].error_message


def test_groups_are_listed_in_pages_and_up_to_the_cap(start, monkeypatch):
    monkeypatch.setattr(coordinator, "_PAGE", 2)
    wire = start(listing_bytes=2 * KIB)()
    wire.create_topic("t")
    for name in "abcde":
        commit(wire, name, "t")
    assert [each.group_id for each in wire.call("ListGroups", 4).groups] == list("abcde")
    commit(wire, "f" * 1000, "t")
    assert wire.call("ListGroups", 4).error_code == Code.POLICY_VIOLATION


def test_groups_whose_offsets_pass_the_cap_are_left_for_the_next_request(start):
    wire = start(listing_bytes=2 * KIB)()
    wire.create_topic("t")
    for name in "ab":
        commit(wire, name, "t", note="x" * 4000)
    groups = [{"group_id": name, "topics": None} for name in "ab"]
    codes = [each.error_code for each in wire.call("OffsetFetch", 8, groups=groups).groups]
    assert codes == [Code.NONE, Code.COORDINATOR_LOAD_IN_PROGRESS]


@pytest.mark.parametrize(("asked", "code"), [([1], Code.NONE), ([0, 1], Code.POLICY_VIOLATION)])
def test_producers_past_the_cap_are_refused(start, asked, code):
    connect = start(listing_bytes=4 * KIB)
    logs = connect.broker.edit(lambda draft: draft.create_topic("default", "t", 2)).log_ids
    state = Producer(0, (RecentBatch(first_sequence=0, records=1, offset=0, append_time=1),))
    states = {(log, producer): state for log in logs for producer in range(4)}
    connect.broker.run(
        lambda engine: engine.metadata.write(producers.save, states, watermark=False)
    )
    topics = [{"name": "t", "partition_indexes": asked}]
    last = connect().call("DescribeProducers", 0, topics=topics).topics[0].partitions[-1]
    assert (last.error_code, len(last.active_producers)) == (code, 0 if code else 4)


def test_clients_cannot_grow_the_catalog_past_its_limit(start, monkeypatch):
    monkeypatch.setattr(catalog_edits, "MAX_TOPICS_BYTES", 2500)
    connect = start()
    connect.broker.edit(lambda draft: draft.set_settings(ClusterSettings(auto_create_topics=True)))
    wire = connect()
    topics = [{"name": name, "num_partitions": 1, "replication_factor": 1} for name in "abc"]
    codes = [each.error_code for each in wire.call("CreateTopics", 7, topics=topics).topics]
    assert codes == [Code.NONE, Code.NONE, Code.POLICY_VIOLATION]

    def look_up():
        return wire.call("Metadata", 9, topics=[{"name": "c"}]).topics[0].error_code

    def configure(value):
        configs = [{"name": "leader.replication.throttled.replicas", "value": value}]
        resources = [{"resource_type": 2, "resource_name": "a", "configs": configs}]
        return wire.call("AlterConfigs", 2, resources=resources).responses[0].error_code

    assert look_up() == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert (configure("0:0," * 200), configure("0:0")) == (Code.POLICY_VIOLATION, Code.NONE)
    wire.call("DeleteTopics", 5, topic_names=["b"])
    assert look_up() == Code.NONE
