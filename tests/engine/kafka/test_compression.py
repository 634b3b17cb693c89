"""Real clients read what the broker compresses, at produce and after compaction."""

import kafka
import pytest

from lakestream.records.header import CODEC, split_batches
from tests.support.brokers import unique
from tests.support.clients import consume, produce
from tests.support.snappy import kafka_python_reads_snappy  # noqa: F401
from tests.support.waiting import DEADLINE

CODECS = {"uncompressed": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
VALUES = [b"%04d" % number + b" order" * 500 for number in range(60)]  # Several blocks of a codec.


def read_with_kafka_python(bootstrap, topic):
    consumer = kafka.KafkaConsumer(bootstrap_servers=bootstrap, consumer_timeout_ms=1000 * DEADLINE)
    try:
        consumer.assign([partition := kafka.TopicPartition(topic, 0)])
        consumer.seek(partition, 0)
        return [message.value for _, message in zip(VALUES, consumer, strict=False)]
    finally:
        consumer.close()


@pytest.mark.parametrize("codec", CODECS)
def test_clients_read_the_topics_codec(cluster, a, codec):
    a.create_topic(topic := unique(), config={"compression.type": codec})
    other = "lz4" if codec == "gzip" else "gzip"
    produce(
        cluster.bootstrap, topic, VALUES, {"compression.type": other, "enable.idempotence": True}
    )
    for _ in ("as stored", "compacted"):
        found = split_batches(a.fetch(topic, 0).records)
        assert {raw.header.attributes & CODEC for raw in found} == {CODECS[codec]}
        assert consume(cluster.bootstrap, topic, len(VALUES), offsets={0: 0}) == VALUES
        assert read_with_kafka_python(cluster.bootstrap, topic) == VALUES
        cluster.compact(topic)
