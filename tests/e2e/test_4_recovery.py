"""The quickstart's cluster loses PostgreSQL, and gets it back as docs/guides/recovery.md says."""

import contextlib
import re

from confluent_kafka import Consumer, TopicPartition

from tests.support import manifests
from tests.support.live import PATIENCE
from tests.support.manual import blocks
from tests.support.orders import assert_replays, assert_table_has, produce_orders

PAGE = manifests.ROOT / "docs/guides/recovery.md"
EXAMPLE_TOKEN = "ab12cd34-1"


def test_a_topic_a_group_and_a_table_outlive_the_database_and_its_volume(quickstart, reader):
    look, recover, read_log, tidy = blocks(PAGE, "sh", "On Kubernetes")
    json = {"schema": {"type": "JSON"}, "clusterRef": {"name": "demo"}}
    quickstart.apply(manifests.stream("kept", partitions=2, **json))
    topic_id = quickstart.ready("stream/kept")["status"]["topicId"]
    iceberg, bootstrap = quickstart.get("lsc/demo")["status"]["icebergUrl"], quickstart.bootstrap

    def group():
        return contextlib.closing(Consumer({"bootstrap.servers": bootstrap, "group.id": "kept"}))

    def assert_in_the_table(sent):
        assert_table_has(iceberg, sent, quickstart.s3, table="lakestream.kept", timeout=PATIENCE)

    sent = produce_orders(bootstrap, 500, topic="kept")
    offsets = [TopicPartition("kept", 0, 17), TopicPartition("kept", 1, 42)]
    with group() as consumer:
        consumer.commit(offsets=offsets, asynchronous=False)
    # A table takes only records that the journal has, so it then has the earlier commit too.
    sent |= produce_orders(bootstrap, 500, topic="kept", first=500)
    assert_in_the_table(sent)
    brokers = {name: uid for name, uid in quickstart.pods().items() if "broker" in name}

    quickstart.kubectl("scale", "statefulset/demo-db", "--replicas=0")
    quickstart.kubectl("delete", "pvc/data-demo-db-0", f"--timeout={PATIENCE}s")
    quickstart.kubectl("scale", "statefulset/demo-db", "--replicas=1")

    said = reader.type(look)
    assert "the database is empty" in said
    (token,) = re.findall(r'set spec\.recover: "(.*)"', said)
    reader.type(recover.replace(EXAMPLE_TOKEN, token))
    assert "kept partition 1" in reader.type(read_log)
    assert brokers.items() <= quickstart.pods().items()

    assert_replays(bootstrap, sent, topic="kept", timeout=PATIENCE)
    with group() as consumer:
        assert [each.offset for each in consumer.committed(offsets, PATIENCE)] == [17, 42]
    sent |= produce_orders(bootstrap, 100, topic="kept", first=1000)
    assert len(sent) == 1100
    assert_in_the_table(sent)
    assert quickstart.ready("stream/kept")["status"]["topicId"] == topic_id
    reader.type(tidy)
    assert "lastCheckpointTime" in quickstart.ready("lsc/demo")["status"]["journal"]
