"""What is wrong with a source is named in the status, and harms no other topic."""

import json
import sqlite3

from confluent_kafka import TopicPartition
from msgspec.structs import replace

from lakestream.api.mirrors import NO_MIRROR_PROCESS, Mechanism
from lakestream.api.users import Operation, Rule
from lakestream.metadata.connections import sqlite_file
from lakestream.mirror import partition
from lakestream.registry.builtin import BuiltinRegistry
from lakestream.roles.compactor import maintenance_of
from lakestream.schemas.definitions import Definition
from tests.support import security
from tests.support.brokers import Cluster, ThreadBroker, running_cluster
from tests.support.clients import CheckedProducer, produce
from tests.support.mirrors import Kafka, avro
from tests.support.waiting import DEADLINE, free_port, until


def test_a_secure_source_names_each_mistake_and_needs_only_reading(
    new_stores, target, authority, tmp_path, caplog
):
    tls = authority.issue_into(tmp_path / "tls")
    reader, describe = (Operation.READ,), (Operation.DESCRIBE,)
    rules = [Rule(reader, topic="open"), Rule(describe, topic="seen"), Rule(describe, group="*")]
    name, password = "default.mirror=,", security.password_of("default.mirror=,")
    with ThreadBroker(new_stores(), tls_dir=tls, authentication=True) as origin:
        origin.edit(lambda draft: draft.put_user(security.user(name, rules)))
        for topic in ("open", "seen", "hidden"):
            origin.edit(lambda draft, topic=topic: draft.create_topic("default", topic))
        good = {"username": name, "password": password, "ca.crt": authority.file.read_text()}
        secure = {"tls": True, "mechanism": Mechanism.SCRAM_SHA_512}

        def declare(secrets=good, address=origin.address, **source):
            target.mirror(address, "o*", "seen", "hidden", secrets=secrets, source=secure | source)

        declare(address=f"127.0.0.1:{free_port()}")
        assert not target.says("Connection refused").reachable
        declare({"username": name, "password": password})
        target.says("its certificate is not trusted")
        declare(address=origin.address.replace("127.0.0.1", "localhost"))
        target.says("Hostname mismatch")
        declare(mechanism=Mechanism.PLAIN)
        target.says("does not offer PLAIN, but SCRAM-SHA-512")
        declare(good | {"password": "not-the-password"})
        target.says("the username or the password is wrong")
        (target.secrets / "old.json").unlink()
        target.says("have not reached its process")

        (target.secrets / "old.json").write_text(json.dumps(good))
        target.topic("seen", "Failed", "allow the mirror's user Read")
        target.topic("hidden", "Failed", "denies access")
        target.topic("open")
        assert target.status().reachable

        definition = Definition("AVRO", json.dumps(avro("Open")))
        origin.run(
            lambda e: BuiltinRegistry(e.metadata).declare("open-value", "default", definition)
        )
        of_registry = {f"registry.{key}": value for key, value in good.items()}
        url = f"{origin.url}/registry"
        declare(good, registry_url=url)
        target.says("CERTIFICATE_VERIFY_FAILED", "schemas_message")
        declare(good | of_registry | {"registry.password": "not-the-password"}, registry_url=url)
        target.says("check its credentials", "schemas_message")
        as_on_windows = "\ufeff" + good["ca.crt"].replace("\n", "\r\n")
        file = good | of_registry | {"registry.ca.crt": as_on_windows}
        (target.secrets / "old.json").write_text(json.dumps(file))
        until(lambda: target.status().schemas == 1)
    with sqlite3.connect(sqlite_file(target.stores.metadata)) as database:
        everything = "\n".join(database.iterdump()) + caplog.text
    assert "not-the-password" not in everything and password not in everything


def test_an_outage_and_retention_are_reported_and_copying_goes_on(source, origin, target, here):
    produce(source.address, source.create("orders"), [b"0"])
    assert target.status().message == NO_MIRROR_PROCESS
    origin.edit(lambda draft: draft.set_settings(replace(draft.settings, auto_create_topics=True)))
    target.mirror(source.address, "orders", "absent")
    target.reaches("orders", 1)
    target.topic("absent", "Failed", "no such topic")
    origin.stop()
    assert [topic.name for topic in target.says("cannot be reached").topics] == ["absent", "orders"]

    target.stop_replicas()
    origin.start()
    produce(source.address, "orders", [b"1", b"2", b"3"])
    [trimmed] = source.admin.delete_records([TopicPartition("orders", 0, 3)]).values()
    trimmed.result(DEADLINE)
    target.add_replica()
    target.topic("orders", "Mirroring", "deleted 2 offsets", missed=2, lag=0)
    until(lambda: here.records("orders") == source.records("orders"))
    assert list(origin.engine.catalog.current.topics) == ["orders"]


def test_a_recreated_or_truncated_topic_stops_alone(source, origin, target, here):
    names = "recreated", "shorter", "replaced", "sound"
    for name in names:
        produce(source.address, source.create(name), [b"1"], timestamp=1)
        produce(source.address, name, [b"2"], timestamp=2)
    target.mirror(source.address)
    for name in names:
        target.reaches(name, 2)
    target.stop_replicas()

    source.admin.delete_topics(["recreated"])["recreated"].result(DEADLINE)
    source.create("recreated")
    # No call cuts a log short, as an unclean election does.
    with sqlite3.connect(sqlite_file(origin._stores.metadata)) as database:
        for name, end in (("shorter", 0), ("replaced", 1)):
            cut = end, origin.engine.catalog.current.topics[name].log_ids[0]
            database.execute("DELETE FROM log_index WHERE end_offset > ? AND log_id = ?", cut)
            database.execute("UPDATE logs SET end_offset = ? WHERE id = ?", cut)
    origin.stop()
    origin.start()
    for name in ("recreated", "replaced", "sound"):
        produce(source.address, name, [b"new"] * 3)
    target.add_replica()
    target.change(promote=("re*", "shorter"))

    target.topic("recreated", "Failed", "deleted and recreated")
    target.topic("shorter", "Failed", "it ends at offset 0, and the copy at 2")
    target.topic("replaced", "Failed", "no longer has the record that was copied at offset 1")
    produce(source.address, "shorter", [b"new"] * 3)
    target.reaches("sound", 5)
    for name in names[:3]:
        assert [record[4] for record in here.records(name)] == [b"1", b"2"]

    target.change(promote=())
    here.admin.delete_topics(["recreated"])["recreated"].result(DEADLINE)
    target.reaches("recreated", 3)


def test_a_copy_that_may_have_missed_a_tombstone_is_not_promoted(
    source, origin, target, monkeypatch
):
    monkeypatch.setattr(partition, "MIN_TOMBSTONE_LAG_MS", 0)
    eager = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"}
    source.create("brief", config=eager | {"delete.retention.ms": "1"})
    source.create("patient", config=eager)
    for name in ("brief", "patient"):
        produce(source.address, name, [b"1"], key=b"gone")
    target.mirror(source.address)
    target.reaches("brief", 1)
    target.reaches("patient", 1)
    target.stop_replicas()
    for name in ("brief", "patient"):
        produce(source.address, name, [None], key=b"gone")
        produce(source.address, name, [b"1", b"2"], key=b"kept")
        Cluster([origin]).compact(name)

    def cleaned():
        origin.run(lambda engine: maintenance_of(engine).run())
        return (len(source.records("brief")), len(source.records("patient"))) == (1, 2)

    until(cleaned)
    target.change(promote=("*",))
    target.add_replica()
    target.topic("brief", "Failed", "may keep keys that the source has deleted")
    target.topic("patient", "Promoted")
    assert Kafka(target.address).records("patient")[1:] == source.records("patient")
    assert target.stream("brief").is_mirroring


def test_partitions_follow_their_leaders_when_a_broker_goes(new_stores, target):
    with running_cluster(new_stores(), zone="a") as cluster:
        first, second = cluster.brokers
        source = Kafka(second.address)
        source.create("orders", 12)
        target.mirror(first.address)
        for end in (1, 2):
            writer = CheckedProducer(second.address)
            for number in range(12):
                writer.send("orders", b"v", partition=number)
            writer.flush()
            target.reaches("orders", *[end] * 12)
            first.stop()
        target.topic("orders", lag=0)


def test_a_cluster_cannot_mirror_itself(target):
    target.mirror(target.address)
    target.says("the source is this cluster itself")
