"""A small request cannot fill the broker's memory by growing in its topic's codec."""

from lakestream.kafka.wire.errors import Code
from tests.support.batches import client_batch
from tests.support.brokers import unique


def test_partitions_past_the_allowed_growth_are_sent_again(a):
    a.create_topic(topic := unique(), 20, {"compression.type": "uncompressed"})
    batch = client_batch([(0, None, bytes(1_000_000), ())], "zstd")

    def send(partitions):
        data = [{"index": index, "records": batch} for index in partitions]
        topics = [{"name": topic, "partition_data": data}]
        reply = a.call("Produce", 9, acks=-1, timeout_ms=60_000, topic_data=topics)
        return [
            (each.error_code, each.base_offset) for each in reply.responses[0].partition_responses
        ]

    assert send(range(20)) == [(0, 0)] * 17 + [(Code.NOT_ENOUGH_REPLICAS, -1)] * 3
    assert send(range(17, 20)) == [(0, 0)] * 3
