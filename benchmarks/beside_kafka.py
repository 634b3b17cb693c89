"""Lakestream beside Apache Kafka on one machine, both driven by Kafka's own performance tools.

python -m benchmarks.beside_kafka [--runs 3] [--seconds 6] [--scale 1] [MEASURE...]

Kafka is one node with one replica. With its defaults it acknowledges records that are only in the
page cache; with flush.messages=1 it syncs them first. Only one of the two systems runs at a time.
"""

import contextlib
import os
import time

from confluent_kafka.admin import ConfigResource, ResourceType

from benchmarks import perf_tools, rig
from benchmarks.perf_tools import Intake, flood
from lakestream.api.units import GIB, MIB
from tests.support.apache_kafka import ApacheKafka
from tests.support.jvm import KAFKA

FLUSHED = {"flush.messages": "1"}
# A batch stays under the default max.message.bytes, and a request holds several batches.
TUNED = {
    "batch.size": 1_000_000,
    "linger.ms": 50,
    "max.request.size": 8 * MIB,
    "buffer.memory": 128 * MIB,
}


class MeasuredKafka(ApacheKafka):
    def command(self):
        quick = super().command()
        return perf_tools.java(*quick[quick.index("kafka.Kafka") :])


def _led_topic(server, partitions=16, config=None):
    """A new topic, once it has leaders, so that no producer starts with retries."""
    topic = rig.new_topic(server, partitions, config)
    assert rig.stored(server, topic) == 0
    return topic


@contextlib.contextmanager
def _kafka(options):
    """A broker whose JVM has compiled the path of a produce request."""
    with MeasuredKafka() as kafka:
        with flood(kafka, [_led_topic(kafka)]):
            time.sleep(2 * options.seconds)
        yield kafka


def _settings(name, kafka, topic):
    """As Kafka itself reports them."""
    admin = rig.admin(kafka)
    [described] = admin.describe_configs([ConfigResource(ResourceType.TOPIC, topic)]).values()
    config = described.result(60)
    replicas = admin.list_topics(topic, 60).topics[topic].partitions[0].replicas
    flushing = (f"{key}={config[key].value}" for key in ("flush.messages", "flush.ms"))
    return name, ", ".join([KAFKA, f"replication factor {len(replicas)}", *flushing])


@contextlib.contextmanager
def _warm_flood(server, topic, options, settings=None):
    os.sync()  # What an earlier load left in the page cache is not this one's to write.
    with flood(server, [topic], settings):
        time.sleep(2 * options.seconds)  # The tool's JVM compiles meanwhile.
        yield


def _steady_rate(server, topic, options, settings=None):
    """MiB/s, and the broker's CPU seconds for each GiB."""
    with _warm_flood(server, topic, options, settings):
        return _timed(server, topic, options)[:2]


def _timed(server, topic, options):
    with Intake(server, [topic]) as intake:
        before = rig.cpu_seconds(server)
        time.sleep(options.seconds)
        cpu = rig.cpu_seconds(server) - before
    return intake.mib_a_second, cpu / (intake.bytes / GIB), intake.bytes / GIB


def _compared(name, ours, theirs, kafka):
    for system, (rate, cpu) in (("Lakestream", ours), (kafka, theirs)):
        yield f"{name}: {system}, MiB/s", rate
        yield f"{name}: {system}, broker CPU, s/GiB", cpu
    yield f"{name}: Lakestream / {kafka}", ours[0] / theirs[0]


def untuned(servers, options):
    theirs = {}
    with _kafka(options) as kafka:
        for partitions in (1, 16):
            topic = _led_topic(kafka, partitions)
            theirs[partitions] = _steady_rate(kafka, topic, options)
        yield _settings("Kafka", kafka, topic)
    for partitions, name in ((1, "Untuned, 1 partition"), (16, "Untuned, 16 partitions")):
        with servers.lakestream() as broker:
            ours = _steady_rate(broker, _led_topic(broker, partitions), options)
        yield from _compared(name, ours, theirs[partitions], "Kafka")


def tuned(servers, options):
    with _kafka(options) as kafka:
        topic = _led_topic(kafka, 16, FLUSHED)
        theirs = _steady_rate(kafka, topic, options, TUNED)
        yield _settings("Kafka that flushes", kafka, topic)
    with servers.lakestream() as broker:
        topic = _led_topic(broker)
        with (
            _warm_flood(broker, topic, options, TUNED),
            rig.store_traffic(broker.stores) as traffic,
            servers.cpu(broker) as used,
        ):
            *ours, gib = _timed(broker, topic, options)
        yield from _compared("Tuned ingest", ours, theirs, "Kafka that flushes")
        yield "Tuned ingest: PUTs/GiB", traffic.requests("PUT") / gib
        yield "Tuned ingest: broker peak, MiB", rig.peak_mib(broker)
        for party in ("MinIO", "proxy", "PostgreSQL"):
            yield f"Tuned ingest: {party} CPU, s/GiB", used[party] / gib


def acknowledgement(servers, options):
    """1,000 records a second from a producer with its defaults, which linger for 5 ms."""
    waits = {}

    def measure(name, server, topic):
        os.sync()
        waits[name] = perf_tools.latency(server, topic, 1000, options.seconds)

    with _kafka(options) as kafka:
        for name, config in (("Kafka", None), ("Kafka that flushes", FLUSHED)):
            topic = _led_topic(kafka, 16, config)
            measure(name, kafka, topic)
            yield _settings(name, kafka, topic)
    with servers.lakestream() as broker:
        measure("Lakestream", broker, _led_topic(broker))
    for name, (p50, p99) in waits.items():
        yield f"Acknowledgement p50: {name}, ms", p50
        yield f"Acknowledgement p99: {name}, ms", p99
    for name in ("Kafka that flushes", "Kafka"):
        yield f"Acknowledgement p99: Lakestream / {name}", waits["Lakestream"][1] / waits[name][1]


def untuned_replay(servers, options):
    """Kafka reads from its page cache, and Lakestream from Parquet files in the store."""
    records = round(1_000_000 * options.scale)

    def filled(server):
        topic = _led_topic(server)
        assert not perf_tools.burst(server, topic, records, TUNED).failed
        return topic

    def replayed(server, topic):
        os.sync()
        before = rig.cpu_seconds(server)
        rate = perf_tools.consume(server, topic, records)
        return rate, (rig.cpu_seconds(server) - before) / (records / 2**20)

    with MeasuredKafka() as kafka:
        topic = filled(kafka)
        replayed(kafka, topic)  # Warms the broker's JVM.
        theirs = replayed(kafka, topic)
        yield _settings("Kafka", kafka, topic)
    with servers.lakestream() as broker:
        topic = filled(broker)
        rig.compact(broker.stores, topic)
        ours = replayed(broker, topic)
    yield from _compared("Untuned replay", ours, theirs, "Kafka")


MEASURES = (untuned, acknowledgement, untuned_replay, tuned)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__)
