"""The library and Kafka clients share every stream."""

import pytest
from confluent_kafka import Consumer, KafkaError, TopicPartition

from lakestream import Record
from tests.support.brokers import running_cluster
from tests.support.clients import CheckedProducer
from tests.support.waiting import DEADLINE, until

RECORDS = [
    Record(
        value=None if n == 7 else b"value %d" % n * 20,
        key=b"key %d" % n,
        headers=(("h", b"%d" % n), ("h", None)),
        timestamp=1_700_000_000_000 + n,
    )
    for n in range(40)
]


@pytest.fixture
def cluster(stores, engine):
    with running_cluster(stores, count=1) as running:
        yield running


def consumed(bootstrap, topic, count):
    consumer = Consumer({"bootstrap.servers": bootstrap, "group.id": "g", "check.crcs": True})
    consumer.assign([TopicPartition(topic, partition, 0) for partition in range(3)])
    messages = []
    try:
        until(lambda: messages.extend(consumer.consume(count, 0.1)) or len(messages) >= count)
    finally:
        consumer.close()
    return {
        (m.partition(), m.offset()): Record(
            m.value(), m.key(), tuple(m.headers()), m.timestamp()[1]
        )
        for m in messages
    }


async def test_a_consumer_reads_what_the_library_wrote(catalog, cluster, tiers):
    stream = await catalog.create_stream("shop/orders", partitions=3)
    positions = await (await catalog.open_writer("shop/orders")).write(RECORDS)
    cluster.edit(lambda _: None)
    places = [(stream.layout.log_ids.index(log_id), offset) for log_id, offset in positions]
    async for _ in tiers():
        found = consumed(cluster.bootstrap, stream.topic, len(RECORDS))
        assert found == dict(zip(places, RECORDS, strict=True))


async def test_the_library_reads_routes_and_fences_what_a_producer_writes(catalog, cluster, tiers):
    cluster.edit(lambda draft: draft.create_topic("shop", "orders", 3))
    settings = {"partitioner": "murmur2_random", "compression.type": "lz4"}
    producer = CheckedProducer(cluster.bootstrap, settings)
    producer.client.list_topics("orders", timeout=DEADLINE)
    for r in RECORDS:
        producer.send("orders", r.value, key=r.key, headers=list(r.headers), timestamp=r.timestamp)
    producer.flush()

    stream = await catalog.load_topic("orders")
    reader = await catalog.open_reader(stream.identifier)
    async for _ in tiers():
        for log_id in stream.layout.log_ids:
            found = (await reader.read(log_id)).records
            assert [Record(r.value, r.key, r.headers, r.timestamp) for r in found] == [
                r for r in RECORDS if stream.layout.resolve_for_write(r.key) == log_id
            ]

    log = await catalog.open_log(stream.identifier, 0)
    last = await log.get_last_offset()
    await log.fence()
    producer.send("orders", b"late", partition=0)
    assert producer.client.flush(DEADLINE) == 0
    [error] = producer.errors
    assert error.code() != KafkaError._MSG_TIMED_OUT
    assert await log.get_last_offset() == last
