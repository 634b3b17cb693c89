"""Producing and consuming with confluent-kafka, with its defaults unless a test says otherwise."""

import time

from confluent_kafka import Consumer, Producer, TopicPartition

from tests.support.brokers import unique
from tests.support.waiting import DEADLINE


class CheckedProducer:
    def __init__(self, bootstrap, settings=None):
        self.client = Producer({"bootstrap.servers": bootstrap, **(settings or {})})
        self.errors = []
        self.delivered = 0

    def send(self, topic, value, **options):
        self.client.produce(topic, value, on_delivery=self._report, **options)
        self.client.poll(0)

    def _report(self, error, _message):
        if error:
            self.errors.append(error)
        else:
            self.delivered += 1

    def flush(self):
        assert self.client.flush(2 * DEADLINE) == 0
        assert self.errors == []


def produce(bootstrap, topic, values, settings=None, **options):
    producer = CheckedProducer(bootstrap, settings)
    # Without this, the first lookup of a topic waits for librdkafka's next one-second scan.
    producer.client.list_topics(topic, timeout=DEADLINE)
    for value in values:
        producer.send(topic, value, **options)
    producer.flush()


def consume(bootstrap, topic, count, settings=None, offsets=None):
    """The values of the first `count` records, read in a new group or from `offsets`."""
    defaults = {"group.id": unique(), "auto.offset.reset": "earliest", "check.crcs": True}
    consumer = Consumer({"bootstrap.servers": bootstrap, **defaults, **(settings or {})})
    try:
        if offsets:
            consumer.assign([TopicPartition(topic, *position) for position in offsets.items()])
        else:
            consumer.subscribe([topic])
        values, deadline = [], time.monotonic() + 2 * DEADLINE
        while len(values) < count:
            assert time.monotonic() < deadline, f"got {len(values)} of {count} records"
            for message in consumer.consume(min(count - len(values), 10_000), 0.1):
                assert message.error() is None, message.error()
                values.append(message.value())
        return values
    finally:
        consumer.close()
