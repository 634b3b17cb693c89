"""Consumers that name their zone in `client.rack`. The brokers 0 and 1 are in the zones a and b."""

from lakestream.kafka.handlers import fetch
from lakestream.kafka.wire.errors import Code
from tests.support.batches import client_batch
from tests.support.brokers import unique
from tests.support.clients import consume
from tests.support.wire import Wire

BATCH = client_batch([(1, None, b"v", ())])


def test_metadata_lists_a_replica_in_each_zone_with_the_leader_first(a):
    a.create_topic(name := unique(), 32)
    (topic,) = a.call("Metadata", 12, topics=[{"name": name}]).topics
    placed = {(p.leader_id, *p.replica_nodes, *p.isr_nodes) for p in topic.partitions}
    assert placed == {(0, 0, 1, 0, 1), (1, 1, 0, 1, 0)}


def test_only_a_broker_of_another_zone_sends_the_consumer_on(cluster, a, b, topic):
    def outcome(wire, rack, offset=0):
        got = wire.fetch(topic, offset, rack_id=rack)
        return got.error_code, got.preferred_read_replica, bool(got.records)

    a.produce(topic, BATCH)
    served = Code.NONE, -1, True
    assert outcome(a, "b") == (Code.NONE, 1, False)
    assert outcome(b, "b") == outcome(a, "") == outcome(a, "no-such-zone") == served
    assert outcome(a, "b", offset=5) == (Code.OFFSET_OUT_OF_RANGE, -1, False)
    assert a.fetch(unique(), 0, rack_id="b").error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    with Wire(cluster.brokers[0].address, client_id="zone_id=a") as wire:
        assert outcome(wire, "b") == served


def test_librdkafka_gets_every_record_from_its_zone(cluster, a, monkeypatch):
    a.create_topic(topic := unique(), 16)
    for partition in range(16):
        a.produce(topic, BATCH, partition)
    zones, handle = set(), fetch.handle

    async def noting_the_zone(context, request, version):
        zones.add(context.client.listener.node.rack)
        return await handle(context, request, version)

    monkeypatch.setattr(fetch, "handle", noting_the_zone)
    read = consume(cluster.bootstrap, topic, 16, {"client.rack": "b"}, dict.fromkeys(range(16), 0))
    assert (read, zones) == ([b"v"] * 16, {"b"})
