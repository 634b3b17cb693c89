"""A mirror copies records and topics, from a Lakestream broker."""

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions
from prometheus_client import REGISTRY

from lakestream.api import admin
from lakestream.api.errors import OlderProcesses, TopicHasRecords, TopicIsMirrored
from lakestream.api.mirrors import Mirror, Selection, Source
from lakestream.api.records import Record
from lakestream.api.streams import Origin, Owner
from lakestream.metadata.cluster import processes
from lakestream.mirror import topics
from lakestream.mirror.shares import MAX_MIRROR_REPLICAS
from lakestream.mirror.sql.logs import live_leases
from lakestream.repair.verify import verify
from lakestream.roles.gc import apply_retention
from tests.support.clients import CheckedProducer, produce
from tests.support.mirrors import Kafka, Target
from tests.support.recovery import begin_as_released, emptied, recovered
from tests.support.waiting import DEADLINE, until


def configure(broker, topic, **fields):
    broker.edit(lambda draft: draft.update_stream(draft.topics[topic], **fields))


def test_records_keep_all_that_they_have_and_aborted_ones_leave_gaps(source, stores, tmp_path):
    source.create("orders", 2)
    source.create("stamped", config={"message.timestamp.type": "LogAppendTime"})
    for n, codec in enumerate(("none", "gzip", "snappy", "lz4", "zstd")):
        options = {"key": b"k%d" % n, "headers": [("h", b"1"), ("h", None)], "timestamp": 1000 - n}
        settings = {"compression.type": codec}
        produce(source.address, "orders", [b"v" * 200, b"", None], settings, partition=0, **options)
    produce(source.address, "stamped", [b"now"])
    writer = CheckedProducer(source.address, {"transactional.id": "w"})
    writer.client.init_transactions(DEADLINE)
    for value in (b"aborted", b"kept", b"aborted"):
        writer.client.begin_transaction()
        writer.send("orders", value, partition=1)
        writer.flush()
        (
            writer.client.commit_transaction
            if value == b"kept"
            else writer.client.abort_transaction
        )()

    with Target(stores, tmp_path) as target:
        target.add_replica()
        target.mirror(source.address)
        target.reaches("orders", 15, 3)
        target.reaches("stamped", 1)
        here = Kafka(target.address)
        for topic in ("orders", "stamped"):
            assert here.records(topic) == source.records(topic)
        assert [(r[1], r[4]) for r in here.records("orders") if r[0] == 1] == [(1, b"kept")]
        log_id = target.stream("orders").log_ids[1]
        table, _ = target.run(lambda engine: engine.reader.records(log_id, 0))
        assert table.select(["producer_id", "flags"]).to_pylist() == [
            {"producer_id": -1, "flags": 0}
        ]

        # On PostgreSQL the broker now remembers the log as mirroring, and must notice the change.
        append = lambda engine: engine.logs.append_records([(log_id, [Record(b"x")])])  # noqa: E731
        with pytest.raises(TopicIsMirrored):
            target.run(append)
        target.change(promote=("ord*",))
        target.topic("orders", "Promoted")
        assert target.run(append)[0][0].offset == 3


def test_later_topics_partitions_and_configs_follow_over_two_replicas(source, origin, target, here):
    target.add_replica()
    target.mirror(source.address, "a*", "_schemas", "_c*")
    target.change(topics=Selection(("*",), ("*-skip",)))
    for name in ("a-skip", "__own", "_schemas"):
        source.create(name)
    source.create("a", 1, {"retention.ms": "-1", "cleanup.policy": "compact"})
    produce(source.address, "a", [b"1"], key=b"k")
    target.reaches("a", 1)
    assert target.stream("a").config == {"retention.ms": "-1", "cleanup.policy": "compact"}

    source.admin.create_partitions([NewPartitions("a", 4)])["a"].result(DEADLINE)
    configure(target, "a", config=target.stream("a").config | {"max.message.bytes": "500"})
    configure(origin, "a", config={"max.message.bytes": "9000", "retention.bytes": "99999"})
    for partition in range(4):
        produce(source.address, "a", [b"2"], key=b"k", partition=partition)
    target.reaches("a", 2, 1, 1, 1)
    own = {"max.message.bytes": "500", "retention.bytes": "99999"}
    until(lambda: target.stream("a").config == own)
    assert here.records("a") == source.records("a")
    assert [topic.name for topic in target.status().topics] == ["a"]

    def shares():
        names = [f"mirror/old/shard/{n}" for n in range(MAX_MIRROR_REPLICAS)]
        held = target.run(lambda engine: engine.metadata.read(live_leases, names))
        return len(held) == len(names) and held[names[0]] != held[names[1]]

    until(shares)
    with pytest.raises(KafkaException, match="is mirrored"):
        here.admin.create_partitions([NewPartitions("a", 5)])["a"].result(DEADLINE)


@pytest.mark.parametrize("settings", [{}, {"enable.idempotence": True}, {"transactional.id": "w"}])
def test_a_producer_is_refused_at_once_and_told_why(source, target, settings):
    source.create("orders")
    target.mirror(source.address)
    target.topic("orders")
    errors, producer = [], Producer({"bootstrap.servers": target.address, **settings})
    producer.list_topics("orders", DEADLINE)
    if "transactional.id" in settings:
        producer.init_transactions(DEADLINE)
        producer.begin_transaction()
    producer.produce("orders", b"x", on_delivery=lambda error, _: errors.append(error))
    assert producer.flush(DEADLINE) == 0
    assert [error.code() for error in errors] == [KafkaError.POLICY_VIOLATION]
    assert target.bounds("orders")[0].end == 0


@pytest.mark.parametrize("settings", [{"enable.idempotence": True}, {"transactional.id": "w"}])
def test_a_producer_that_was_refused_goes_on_after_the_promotion(source, target, here, settings):
    produce(source.address, source.create("orders"), [b"copied"], {"enable.idempotence": True})
    target.mirror(source.address)
    target.reaches("orders", 1)
    errors, producer = [], Producer({"bootstrap.servers": target.address, **settings})
    producer.list_topics("orders", DEADLINE)
    if is_transactional := "transactional.id" in settings:
        producer.init_transactions(DEADLINE)

    def send(value, end):
        if is_transactional:
            producer.begin_transaction()
        producer.produce("orders", value, on_delivery=lambda error, _: errors.append(bool(error)))
        assert producer.flush(DEADLINE) == 0
        if is_transactional:
            end(DEADLINE)

    send(b"early", producer.abort_transaction)
    target.change(promote=("orders",))
    target.topic("orders", "Promoted")
    for value in (b"1", b"2"):
        send(value, producer.commit_transaction)
    assert errors == [True, False, False]
    assert [(r[1], r[4]) for r in here.records("orders")] == [(0, b"copied"), (1, b"1"), (2, b"2")]


def test_only_a_topic_without_records_is_taken_over(source, target, here):
    for name in ("written", "wider", "empty", "foreign"):
        source.create(name, 2, {"retention.ms": "5000000", "delete.retention.ms": "7"})
        produce(source.address, name, [b"theirs"], partition=0)
    here.create("written", 2)
    produce(target.address, "written", [b"ours"], partition=1)
    here.create("wider", 3)
    target.edit(lambda draft: draft.create_topic("other", "foreign"))
    owner, config = Owner("empty", config_keys=("retention.ms",)), {"retention.ms": "-1"}
    target.edit(lambda draft: draft.create_topic("default", "empty", 1, config, owner=owner))
    target.mirror(source.address)

    target.topic("written", "Conflict", "records of its own")
    target.topic("wider", "Conflict", "3 partitions, and the source's 2")
    target.topic("foreign", "Conflict", "another namespace")
    target.reaches("empty", 1, 0)
    stream = target.stream("empty")
    assert (stream.owner, stream.config) == (owner, config | {"delete.retention.ms": "7"})
    assert [record[4] for record in here.records("written")] == [b"ours"]
    refusal = target.edit(lambda draft: admin.apply(draft, admin.SetStream(stream, 3)))
    assert "until it is promoted" in refusal.message
    with pytest.raises(TopicHasRecords):  # As when a record lands just after the mirror looked.
        configure(target, "written", origin=Origin("old"))


def test_a_removed_mirror_leaves_writable_topics_and_resumes_the_unwritten(source, target, here):
    for name in ("kept", "written"):
        produce(source.address, source.create(name), [b"1", b"2"])
    source.commit("app", "written", {0: 50})
    target.mirror(source.address)
    target.reaches("kept", 2)
    target.reaches("written", 2)
    until(lambda: here.committed("app") == {("written", 0): 50})

    target.edit(lambda draft: admin.apply(draft, admin.SetMirror("old")))
    assert here.committed("app") == {("written", 0): 2}  # Or it would skip the new records.
    produce(target.address, "written", [b"ours"])
    for name in ("kept", "written"):
        produce(source.address, name, [b"3"])
    target.mirror(source.address)
    target.reaches("kept", 3)
    target.topic("written", "Conflict", "records of its own")
    assert [record[4] for record in here.records("written")] == [b"1", b"2", b"ours"]


def test_promotion_says_what_it_waits_for_and_later_growth_is_reported(source, target, here):
    produce(source.address, source.create("orders"), [b"1"])
    writer = CheckedProducer(source.address, {"transactional.id": "w"})
    writer.client.init_transactions(DEADLINE)
    writer.client.begin_transaction()
    writer.send("orders", b"2")
    writer.flush()
    member = source.consumer("app", **{"auto.offset.reset": "earliest"})
    member.subscribe(["orders"])
    assert member.poll(DEADLINE).value() == b"1"
    target.mirror(source.address, promote=("orders", "typo"))

    target.topic(
        "orders", "Promoting", "transaction that is open at offset 1 of partition 0", lag=1
    )
    target.topic("typo", "Failed", "promote names it")
    writer.client.commit_transaction(DEADLINE)
    target.topic("orders", "Promoting", "the members of group app to stop")
    assert member.poll(DEADLINE).value() == b"2"
    member.close()
    target.topic("orders", "Promoted", grown_after_promotion=0)
    assert here.committed("app") == {("orders", 0): 2}

    target.change(promote=())
    produce(target.address, "orders", [b"here"])
    produce(source.address, "orders", [b"late", b"late"])
    target.topic("orders", "Promoted", "grown by 2 offsets", grown_after_promotion=2)
    labels = {"mirror": "old", "topic": "orders"}
    assert REGISTRY.get_sample_value("lakestream_mirror_grown_after_promotion_offsets", labels) == 2
    assert [record[4] for record in here.records("orders")] == [b"1", b"2", b"here"]


def test_old_records_of_a_lakestream_source_outlive_a_removal_and_a_promotion(source, target, here):
    """The source ages records from their append, so it keeps these for another week."""
    for name in ("promoted", "released"):
        produce(source.address, source.create(name), [b"1", b"2"], timestamp=1000)
    target.mirror(source.address, promote=("promoted",))
    target.topic("promoted", "Promoted")
    target.reaches("released", 2)
    target.edit(lambda draft: draft.remove_mirror("old"))
    target.run(apply_retention)
    for name in ("promoted", "released"):
        assert len(here.records(name)) == 2


def test_the_copy_expires_with_the_source_and_by_its_timestamps_once_promoted(
    source, target, here, monkeypatch
):
    monkeypatch.setattr(topics, "_ONLY_OURS", "")  # The source now passes for Apache Kafka.
    for name in ("follows", "own"):
        produce(source.address, source.create(name), [b"1", b"2", b"3"], timestamp=1000)
    target.mirror(source.address)
    target.reaches("own", 3)
    target.reaches("follows", 3)
    configure(target, "own", config={"retention.ms": "-1"})
    target.run(apply_retention)
    assert len(here.records("follows")) == 3

    for name in ("own", "follows"):
        [trimmed] = source.admin.delete_records([TopicPartition(name, 0, 2)]).values()
        trimmed.result(DEADLINE)
    until(lambda: target.bounds("follows")[0].start == 2)
    target.change(promote=("*",))
    target.topic("follows", "Promoted")
    target.run(apply_retention)
    assert (len(here.records("follows")), len(here.records("own"))) == (0, 3)


async def test_a_recovered_database_goes_on_at_the_sources_offsets(source, target, monkeypatch):
    monkeypatch.setattr("lakestream.storage.cluster.fence.FENCE_TIMEOUT", 0.5)
    for name in ("orders", "done"):
        produce(source.address, source.create(name), [b"1", b"2"])
    source.commit("app", "orders", {0: 1})
    target.mirror(source.address, promote=("done",))
    target.topic("done", "Promoted")
    target.reaches("orders", 2)
    target.stop()
    produce(source.address, "orders", [b"3"])

    await recovered(stores := emptied(target.stores))
    with Target(stores, target.secrets) as again:
        assert again.bounds("orders")[0].end == 2
        assert again.stream("done").origin == target.engine.catalog.current.topics["done"].origin
        again.add_replica()
        source.commit("app", "orders", {0: 3})
        again.reaches("orders", 3)
        here = Kafka(again.address)
        assert here.records("orders") == source.records("orders")
        until(lambda: here.committed("app") == {("orders", 0): 3})
        produce(again.address, "done", [b"3"])
        again.topic("done", "Promoted", grown_after_promotion=0)

        async def damage(engine):
            return [each async for each in verify(engine, deep=True)]

        assert again.run(damage) == []


async def test_a_mirror_raises_the_format_once_no_older_process_runs(new_stores):
    await begin_as_released(stores := new_stores())
    async with stores.open() as engine:
        mirror, write = Mirror("old", Source("127.0.0.1:1"), "default"), engine.metadata.write
        older = processes.Process("broker", 7, format=1)
        await write(processes.beat, "older", older, 600_000, watermark=False)
        with pytest.raises(OlderProcesses, match="broker 7"):
            await engine.catalog.edit(lambda draft: draft.put_mirror(mirror))
        await write(processes.leave, "older", watermark=False)
        await engine.catalog.edit(lambda draft: draft.put_mirror(mirror))
        assert (await engine.metadata.read_cluster()).identity.format == 2
