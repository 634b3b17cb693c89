"""Rules of Kafka's that its clients rely on, shown on our brokers and on Kafka's own."""

import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from prometheus_client import REGISTRY

from lakestream.kafka import routing
from lakestream.repair.survey import INLINE_LEAP
from lakestream.roles.gc import collector_of
from tests.support.batches import client_batch
from tests.support.brokers import ThreadBroker, running_cluster, unique
from tests.support.clients import consume
from tests.support.kafka_clients import ClientError, client
from tests.support.logs import STANDARD
from tests.support.recovery import stop_shipping
from tests.support.waiting import DEADLINE, eventually, until
from tests.support.wire import Wire

IDEMPOTENT = [
    "java",
    "librdkafka",
    *(pytest.param(name, marks=pytest.mark.long) for name in ("java-3.8", "franz-go")),
]


def create(bootstrap, topic, config=None):
    admin = AdminClient({"bootstrap.servers": bootstrap})
    admin.create_topics([NewTopic(topic, 1, config=config or {})])[topic].result(DEADLINE)
    until(lambda: topic in admin.list_topics(timeout=DEADLINE).topics)
    return topic


def recreate(bootstrap, topic):
    admin = AdminClient({"bootstrap.servers": bootstrap})
    admin.delete_topics([topic])[topic].result(DEADLINE)
    create(bootstrap, topic)


def stored(bootstrap, topic, count, end=None):
    """The topic's records, of which there must be no more than `count`."""
    values = consume(bootstrap, topic, count, offsets={0: 0})
    with Wire(bootstrap.split(",")[0]) as wire:
        assert wire.list_offset(topic, -1).offset == (end or count)
    return [value.decode() for value in values]


@pytest.fixture(scope="module")
def java(bootstrap):
    with client("java", bootstrap) as app:
        yield app


@pytest.mark.parametrize("name", IDEMPOTENT[:-1])  # franz-go stops at a new topic id, on Kafka too.
def test_a_producer_goes_on_in_a_recreated_topic(bootstrap, name):
    topic = create(bootstrap, unique())
    with client(name, bootstrap) as app:
        app.call("produce", topic, "a", "b")
        recreate(bootstrap, topic)
        app.call("produce", topic, "c", "d")
        app.call("produce", topic, "e")
    assert stored(bootstrap, topic, 3) == ["c", "d", "e"]


@pytest.mark.parametrize("name", IDEMPOTENT)
def test_a_producer_goes_on_after_it_expired_and_after_a_recovery(embedded_stores, name):
    values = [f"{n:04}{'.' * 1000}" for n in range(60)]  # Several of Java's batches.
    with (
        ThreadBroker(embedded_stores) as broker,
        client(name, broker.address) as app,
        closing(sqlite3.connect(embedded_stores.metadata.removeprefix("sqlite:///"))) as database,
        closing(sqlite3.connect(":memory:")) as backup,
    ):
        topic = create(broker.address, unique())
        app.call("produce", topic, "first")
        broker.run(lambda engine: collector_of(engine).collect(3600, producer_lifetime_ms=0))
        app.call("produce", topic, *values)
        assert stored(broker.address, topic, 61) == ["first", *values]

        unanswered = client_batch([(1, None, b"once", ())], producer=(10**6, 0, 0))
        with Wire(broker.address) as wire:
            assert wire.produce(create(broker.address, "resent"), unanswered).base_offset == 0
        broker.run(lambda engine: engine.shipper.wait(at_once=True))
        stop_shipping(broker.engine)
        database.backup(backup)
        app.call("produce", topic, "lost")
        broker.stop()
        backup.backup(database)
        stores = ["--metadata", embedded_stores.metadata, "--storage", embedded_stores.storage]
        recover = [Path(sys.executable).with_name("lakestream"), "recover", "--yes", *stores]
        subprocess.run(recover, check=True)
        broker.start()
        app.call("produce", topic, *values)
        # The offset of the lost record is not issued again.
        assert stored(broker.address, topic, 121, end=121 + INLINE_LEAP) == [
            "first",
            *values,
            *values,
        ]
        with Wire(broker.address) as wire:
            assert wire.produce("resent", unanswered).base_offset == 0


@pytest.mark.long
def test_a_new_producers_second_batch_waits_for_its_first(embedded_stores, monkeypatch):
    def refusals():
        labels = {"error": "NOT_ENOUGH_REPLICAS"}
        return REGISTRY.get_sample_value("lakestream_kafka_produce_errors_total", labels) or 0

    with running_cluster(embedded_stores) as cluster, client("java", cluster.bootstrap) as app:
        slow = cluster.brokers[0]
        on_slow = {cluster.edit(lambda draft: draft.create_topic("default", "t", 1, STANDARD)).id}
        monkeypatch.setattr(routing, "leaders", lambda id, *_: (0 if id in on_slow else 1,))
        app.call("produce", create(cluster.bootstrap, "other"), "x")
        held, released, put = threading.Event(), threading.Event(), slow.engine.objects.put

        async def slow_put(key, *rest, **options):
            if key.startswith("wal/"):
                held.set()
                await eventually(released.is_set)
            return await put(key, *rest, **options)

        monkeypatch.setattr(slow.engine.objects, "put", slow_put)
        first = app.begin("produce", "t", "first")
        assert held.wait(DEADLINE)
        # An error for another topic has Java learn of the new leader.
        on_slow.clear()
        recreate(cluster.bootstrap, "other")
        app.call("produce", "other", "x")
        before = refusals()
        second = app.begin("produce", "t", "second")
        until(lambda: refusals() > before or second.done())
        for _ in range(10):  # Time for Java to resend it, if it would.
            app.call("produce", "other", "x")
        released.set()
        assert first.result(DEADLINE) == second.result(DEADLINE) == []
        assert stored(cluster.bootstrap, "t", 2) == ["first", "second"]


def test_records_of_a_compacted_topic_cannot_be_deleted(bootstrap, java):
    compacted = create(bootstrap, unique(), {"cleanup.policy": "compact"})
    both = create(bootstrap, unique(), {"cleanup.policy": "compact,delete"})
    for topic in (compacted, both):
        java.call("produce", topic, "a", "b")
    with pytest.raises(ClientError, match="PolicyViolationException"):
        java.call("delete-records", compacted, 1)
    java.call("delete-records", both, 1)
    assert java.call("consume", unique(), compacted, 1)[0] == "a"
    assert java.call("consume", unique(), both, 1) == ["b"]


@pytest.mark.parametrize("name", IDEMPOTENT)
def test_a_group_goes_on_from_an_offset_with_another_clusters_epoch(lakestream, name):
    topic, group = create(lakestream.bootstrap, unique()), unique()
    with client(name, lakestream.bootstrap) as app, Wire(lakestream.brokers[0].address) as wire:
        app.call("produce", topic, "a", "b")
        copied = {"committed_offset": 1, "committed_leader_epoch": 7}
        wire.call(
            "OffsetCommit", 8, group_id=group, topics=[{"name": topic, "partitions": [copied]}]
        )
        assert app.call("consume", group, topic, 1) == ["b"]
