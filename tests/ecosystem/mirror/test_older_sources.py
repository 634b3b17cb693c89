"""Kafka 2 and 3 on ZooKeeper, with no topic ids at first, and logs in the old formats."""

import itertools
import socket

import pytest

from tests.support.apache_kafka import LOGGER
from tests.support.clients import CheckedProducer, produce
from tests.support.jvm import java
from tests.support.mirrors import Kafka, Target
from tests.support.servers import Server
from tests.support.waiting import DEADLINE, until

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

# The ZooKeeper that Kafka 2 names cannot resolve addresses on a current Java.
ZOOKEEPER = "org.apache.zookeeper:zookeeper:3.8.4", "org.xerial.snappy:snappy-java:1.1.10.5"
_OPTIONS = "-Dzookeeper.admin.enableServer=false", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"


class _Configured(Server):
    def __init__(self, artifacts, main, properties):
        super().__init__()
        self.address, file = f"127.0.0.1:{self.port}", self.folder / "properties"
        file.write_text(properties.format(port=self.port, data=self.folder / "data"))
        self._command = java(artifacts, *_OPTIONS, main, file)

    def command(self):
        return self._command

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture(params=["2.12:2.0.1", "2.13:2.8.2", "2.13:3.9.1"])
def source(request):
    logger = LOGGER, "org.slf4j:slf4j-api:1.7.36"  # First, or ZooKeeper's own logs every request.
    jars = *logger, f"org.apache.kafka:kafka_{request.param}", *ZOOKEEPER
    keeper = "clientPortAddress=127.0.0.1\nclientPort={port}\ndataDir={data}\n"
    metrics = "io.dropwizard.metrics:metrics-core:4.1.12.1"
    main = "org.apache.zookeeper.server.ZooKeeperServerMain"
    with _Configured((*logger, *ZOOKEEPER, metrics), main, keeper) as zookeeper:
        properties = f"""
            zookeeper.connect={zookeeper.address}
            zookeeper.session.timeout.ms=60000
            listeners=PLAINTEXT://127.0.0.1:{{port}}
            log.dirs={{data}}
            inter.broker.protocol.version=2.0
            log.cleaner.dedupe.buffer.size=8388608
            offsets.topic.num.partitions=1
            offsets.topic.replication.factor=1
            transaction.state.log.num.partitions=1
            transaction.state.log.replication.factor=1
            transaction.state.log.min.isr=1
        """
        with _Configured(jars, "kafka.Kafka", properties) as broker:
            yield Kafka(broker.address)


def test_records_offsets_and_promotion(source, embedded_stores, tmp_path):
    until(lambda: source.admin.list_topics(timeout=DEADLINE).brokers)
    source.create("old", config={"message.format.version": "0.10.2"})
    source.create("oldest", config={"message.format.version": "0.9.0"})
    for topic, codec in itertools.product(("old", "oldest"), ("none", "gzip", "snappy", "lz4")):
        produce(source.address, topic, [b"v" * 300, None], {"compression.type": codec}, key=b"k")
    source.create("paid")
    writer = CheckedProducer(source.address, {"transactional.id": "w"})
    writer.client.init_transactions(DEADLINE)
    for end in (writer.client.commit_transaction, writer.client.abort_transaction):
        writer.client.begin_transaction()
        writer.send("paid", b"1")
        writer.flush()
        end(DEADLINE)
    member = source.consumer("app", **{"auto.offset.reset": "earliest"})
    member.subscribe(["paid"])
    assert member.poll(DEADLINE).value() == b"1"
    produce(source.address, source.create("again"), [b"1"])

    with Target(embedded_stores, tmp_path) as target:
        target.add_replica()
        target.mirror(source.address, promote=("old*", "paid"))
        target.topic("paid", "Promoting", "the members of group app")
        member.close()
        here = Kafka(target.address)
        target.topic("oldest", "Promoted")
        untimed = [[(r[1], *r[3:]) for r in each.records("oldest")] for each in (here, source)]
        assert untimed[0] == untimed[1] and len(untimed[0]) == 8
        for topic, count in (("old", 8), ("paid", 1)):
            target.topic(topic, "Promoted")
            assert here.records(topic) == source.records(topic)
            assert len(here.records(topic)) == count
        assert here.committed("app") == source.committed("app") != {}

        target.stop_replicas()
        source.admin.delete_topics(["again"])["again"].result(DEADLINE)
        until(lambda: source.create("again"), ignoring=(Exception,))
        produce(source.address, "again", [b"2", b"3"])
        target.add_replica()
        target.topic("again", "Failed", "recreated")
        assert len(here.records("again")) == 1
