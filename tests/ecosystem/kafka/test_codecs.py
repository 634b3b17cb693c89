"""The Java consumer reads what the broker compresses, at produce and after compaction."""

from tests.support.brokers import unique
from tests.support.clients import produce
from tests.support.kafka_clients import client
from tests.support.wire import Wire

VALUES = [f"{number:04}" + " order" * 500 for number in range(60)]  # Several blocks of a codec.


def test_java_reads_each_codec(lakestream):
    with Wire(lakestream.brokers[0].address) as wire, client("java", lakestream.bootstrap) as java:
        for codec in ("gzip", "snappy", "lz4", "zstd"):
            wire.create_topic(topic := unique(), config={"compression.type": codec})
            produce(lakestream.bootstrap, topic, VALUES)
            assert java.call("consume", unique(), topic, len(VALUES)) == VALUES
            lakestream.compact(topic)
            assert java.call("consume", unique(), topic, len(VALUES)) == VALUES
