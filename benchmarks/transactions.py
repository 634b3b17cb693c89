"""Transactions beside Apache Kafka: the time of a commit, and the rate of a Streams pipeline.

python -m benchmarks.transactions [--runs 3] [--seconds 6] [--scale 1] [MEASURE...]

Kafka is one node with its defaults, so it syncs nothing. Only one of the systems runs at a time.
"""

import subprocess
import tempfile
import time
from pathlib import Path

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaException, Producer

from benchmarks import rig
from benchmarks.beside_kafka import MeasuredKafka
from tests.support.apache_kafka import LOGGER
from tests.support.jvm import KAFKA, classpath
from tests.support.programs import system_program
from tests.support.waiting import until

PARTITIONS = 4


def _systems(servers):
    with MeasuredKafka() as kafka:
        yield "Kafka", kafka
    with servers.lakestream() as broker:
        yield "Lakestream", broker


def _topic(server):
    topic = rig.new_topic(server, PARTITIONS)
    assert rig.stored(server, topic) == 0  # Waits for its leaders.
    return topic


def _transact(producer, topic, seconds):
    """The ms of each commit, and of each whole transaction."""
    commits, wholes, deadline = [], [], time.monotonic() + seconds
    while (began := time.monotonic()) < deadline:
        producer.begin_transaction()
        for partition in range(PARTITIONS):
            producer.produce(topic, rig.RANDOM_VALUES[partition], None, partition)
        assert producer.flush(60) == 0
        flushed = time.monotonic()
        producer.commit_transaction(60)
        commits.append(1000 * (time.monotonic() - flushed))
        wholes.append(1000 * (time.monotonic() - began))
    return commits, wholes


def commit_latency(servers, options):
    """One librdkafka producer, whose transactions have a record in each partition."""
    for name, server in _systems(servers):
        topic = _topic(server)
        producer = Producer({"bootstrap.servers": server.address, "transactional.id": topic})
        producer.init_transactions(120)
        _transact(producer, topic, options.seconds)  # Kafka's JVM compiles meanwhile.
        timed = _transact(producer, topic, options.seconds)
        del producer
        for what, samples in zip(("Commit", "Whole transaction"), timed, strict=True):
            for label, share in (("p50", 0.5), ("p99", 0.99)):
                yield f"{what} {label}: {name}, ms", rig.percentile(samples, share)


def _pipeline_rate(server, records):
    source, sink, admin = _topic(server), _topic(server), rig.admin(server)
    *_, sent = rig.produce(server, source, PARTITIONS, records=records)

    def committed():
        [found] = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(sink)]).values()
        return sum(max(each.offset, 0) for each in found.result(60).topic_partitions)

    jars = classpath(f"org.apache.kafka:kafka-streams:{KAFKA}", LOGGER)
    java = system_program("java"), "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp", jars
    with tempfile.TemporaryDirectory() as state:
        program = Path(__file__).with_name("Pipeline.java"), server.address, source, sink, state
        with subprocess.Popen([*java, *program], stdin=subprocess.PIPE):
            waiting = {"timeout": 600, "ignoring": (KafkaException,), "pause": 0.1}
            first, began = until(committed, **waiting), time.monotonic()
            until(lambda: committed() == sent, **waiting)
            return (sent - first) / (time.monotonic() - began)


def streams_rate(servers, options):
    """Streams with `exactly_once_v2` copies a topic of 1 KiB records, after its first commit."""
    for name, server in _systems(servers):
        rate = _pipeline_rate(server, round(300_000 * options.scale))
        yield f"Streams, exactly once: {name}, records/s", rate


MEASURES = (commit_latency, streams_rate)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__)
