"""A mirror beside MirrorMaker 2 and beside tuned ingest. Both copy one backlog of Apache Kafka.

python -m benchmarks.mirror [--runs 3] [--seconds 6] [--scale 1] [MEASURE...]

A rate is taken from the first tenth of the backlog to its end, so that no start-up counts.
MirrorMaker's CPU includes that of the broker to which it writes.
"""

import asyncio
import contextlib
import time

from benchmarks import perf_tools, rig
from benchmarks.beside_kafka import TUNED, MeasuredKafka, _led_topic, _steady_rate
from lakestream.api.mirrors import Mirror, Selection, Source
from lakestream.api.units import GIB, KIB, MIB
from tests.support.apache_kafka import mirror_maker
from tests.support.roles import RoleProcess
from tests.support.servers import Server
from tests.support.waiting import until

_TIMEOUT = 900
_STORES = ("config", "offset", "status")


class MirrorMaker(Server):
    """Copies the topic under its own name, with the producer settings of tuned ingest."""

    def __init__(self, kafka, broker, topic):
        super().__init__()
        properties = {
            "clusters": "kafka,lake",
            "kafka.bootstrap.servers": kafka.address,
            "lake.bootstrap.servers": broker.address,
            "kafka->lake.enabled": "true",
            "kafka->lake.topics": topic,
            "tasks.max": 2,
            "replication.policy.class": "org.apache.kafka.connect.mirror.IdentityReplicationPolicy",
            "replication.factor": 1,
            "offset-syncs.topic.replication.factor": 1,
            "emit.heartbeats.enabled": "false",
            **{f"{store}.storage.replication.factor": 1 for store in _STORES},
            **{f"lake.producer.{name}": value for name, value in TUNED.items()},
        }
        quick = mirror_maker(properties, self.folder)
        measured = perf_tools.java()
        self._command = [*measured[: measured.index("-cp")], *quick[quick.index("-cp") :]]

    def command(self):
        return self._command

    def answers(self):
        return True


@contextlib.contextmanager
def _backlog(options, partitions):
    records = int(options.scale * GIB / KIB)
    with MeasuredKafka() as kafka:
        topic = _led_topic(kafka, partitions)
        assert perf_tools.burst(kafka, topic, records, TUNED).failed == 0
        yield kafka, topic, records


def _copying(broker, topic, records, *workers):
    """MiB/s, and the workers' CPU seconds for each GiB."""
    client = rig.admin(broker)

    def at(least):
        def count():
            exists = topic in client.list_topics(timeout=60).topics
            stored = rig.stored(broker, topic, client=client) if exists else 0
            return stored >= least and stored

        stored = until(count, timeout=_TIMEOUT, pause=0.2)
        return stored * KIB, time.monotonic(), sum(map(rig.cpu_seconds, workers))

    before, after = at(records // 10), at(records)
    size, seconds, cpu = (b - a for a, b in zip(before, after, strict=True))
    return size / MIB / seconds, cpu / (size / GIB)


def _mirrored(servers, kafka, topic, records):
    async def declare(stores):
        async with stores.open() as engine:
            mirror = Mirror("old", Source(kafka.address), "default", Selection((topic,)))
            await engine.catalog.edit(lambda draft: draft.put_mirror(mirror))

    with servers.lakestream() as broker, RoleProcess("mirror", broker.stores) as mirror:
        asyncio.run(declare(broker.stores))
        rate, cpu = _copying(broker, topic, records, mirror)
        assert mirror.metric("lakestream_mirror_copied_records_total") == records
        return rate, cpu, rig.peak_mib(mirror)


def _figures(name, rate, cpu, peak):
    yield f"{name}, MiB/s", rate
    yield f"{name}, CPU, s/GiB", cpu
    yield f"{name}, peak, MiB", peak


def backlog(servers, options):
    with _backlog(options, 16) as (kafka, topic, records):
        ours = _mirrored(servers, kafka, topic, records)
        with servers.lakestream() as broker, MirrorMaker(kafka, broker, topic) as maker:
            theirs = *_copying(broker, topic, records, maker, broker), rig.peak_mib(maker)
    with servers.lakestream() as broker:
        tuned, cpu = _steady_rate(broker, _led_topic(broker), options, TUNED)
    yield from _figures("Mirror", *ours)
    yield from _figures("MirrorMaker 2", *theirs)
    yield "Tuned ingest, MiB/s", tuned
    yield "Tuned ingest, broker CPU, s/GiB", cpu
    yield "Mirror / tuned ingest", ours[0] / tuned
    yield "Mirror / MirrorMaker 2", ours[0] / theirs[0]


def wide_backlog(servers, options):
    with _backlog(options, 1000) as (kafka, topic, records):
        yield from _figures("Mirror, 1,000 partitions", *_mirrored(servers, kafka, topic, records))


MEASURES = [backlog]
ON_REQUEST = [wide_backlog]

if __name__ == "__main__":
    rig.main(MEASURES, __doc__, ON_REQUEST)
