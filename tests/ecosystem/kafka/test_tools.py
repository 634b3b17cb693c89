"""Apache Kafka's command-line tools, which are its Java clients with their defaults."""

import json
import re

import pytest

from lakestream.api.users import Operation, Rule
from lakestream.kafka import features
from lakestream.kafka.handlers import fetch
from tests.support.apache_kafka import tool
from tests.support.batches import client_batch
from tests.support.brokers import ThreadBroker, unique
from tests.support.security import user
from tests.support.wire import Wire


@pytest.fixture
def run(bootstrap):
    def run(command, stdin=""):
        name, *arguments = command.split()
        first = [arguments.pop(0)] if name == "cluster" else []
        return tool(name, *first, "--bootstrap-server", bootstrap, *arguments, stdin=stdin)

    return run


def column(table, heading):
    head, *rows = (line.split() for line in table.strip().splitlines())
    return [row[head.index(heading)] for row in rows]


def test_records_go_from_the_console_producer_to_a_group(run):
    topic, group = unique(), unique()
    lines = [f"line-{n}" for n in range(100)]
    run(f"topics --create --topic {topic} --partitions 3")
    # Keys fill every partition. The consumer may end before it has a position in an empty one.
    keyed = "\n".join(f"{n}\t{line}" for n, line in enumerate(lines))
    run(f"console-producer --topic {topic} --reader-property parse.key=true", stdin=keyed)
    read = run(
        f"console-consumer --topic {topic} --group {group} --from-beginning --max-messages 100"
    )
    assert sorted(read.split()) == sorted(lines)
    described = run(f"consumer-groups --describe --group {group}")
    assert sum(map(int, column(described, "CURRENT-OFFSET"))) == 100
    assert column(described, "LAG") == ["0"] * 3


@pytest.mark.long
def test_a_topic_is_described_changed_trimmed_and_deleted(run, tmp_path):
    topic = unique()
    run(f"topics --create --topic {topic} --config retention.ms=3600000")
    run(f"console-producer --topic {topic}", stdin="a\nb\nc\n")
    run(f"topics --alter --topic {topic} --partitions 2")
    run(f"configs --alter --topic {topic} --add-config max.message.bytes=2000")
    described = run(f"topics --describe --topic {topic}")
    for part in ("PartitionCount: 2", "retention.ms=3600000", "max.message.bytes=2000"):
        assert part in described
    assert "max.message.bytes=2000" in run(f"configs --describe --topic {topic}")
    assert "max.message.bytes=2000" in run("configs --describe --entity-type topics")
    assert f'"{topic}-0"' in run(f"log-dirs --describe --topic-list {topic}")

    trim = tmp_path / "trim.json"
    trim.write_text(json.dumps({"partitions": [{"topic": topic, "partition": 0, "offset": 2}]}))
    assert "low_watermark: 2" in run(f"delete-records --offset-json-file {trim}")
    assert run(f"get-offsets --topic {topic} --time earliest").split()[0] == f"{topic}:0:2"
    assert run(f"get-offsets --topic {topic}").split() == [f"{topic}:0:3", f"{topic}:1:0"]
    run(f"topics --delete --topic {topic}")
    assert topic not in run("topics --list")


@pytest.mark.long
def test_a_group_is_listed_reset_and_deleted(run):
    topic, group = unique(), unique()
    run(f"topics --create --topic {topic}")
    run(f"console-producer --topic {topic}", stdin="a\nb\nc\n")
    run(f"consumer-groups --group {group} --topic {topic} --reset-offsets --to-offset 1 --execute")
    read = run(f"console-consumer --topic {topic} --group {group} --max-messages 2")
    assert read.split() == ["b", "c"]
    assert re.search(rf"{group}\s+Empty", run("consumer-groups --list --state"))
    assert "Successful" in run(f"consumer-groups --delete-offsets --group {group} --topic {topic}")
    assert "was successful" in run(f"consumer-groups --delete --group {group}")
    assert group not in run("consumer-groups --list")


@pytest.mark.long
def test_the_cluster_is_described(run):
    assert re.search(r"Cluster ID: \S+", run("cluster cluster-id"))
    assert "Produce(0): 0 to 13" in run("broker-api-versions")
    assert "All configs for broker 1" in run("configs --describe --broker 1 --all")


@pytest.mark.long
def test_a_wide_topic_is_described_in_pages_and_needs_no_election(lakestream):
    at = "--bootstrap-server", lakestream.bootstrap
    with Wire(lakestream.brokers[0].address) as wire:
        wire.create_topic(topic := unique(), 5)
    paged = "--partition-size-limit-per-response", 2
    described = tool("topics", *at, "--describe", "--topic", topic, *paged)
    assert re.findall(r"Partition: (\d)", described) == list("01234")
    assert "Elr: N/A" not in described  # As it prints after falling back to Metadata.
    election = "--election-type", "preferred", "--topic", topic, "--partition", 0
    assert "Valid replica already elected" in tool("leader-election", *at, *election)


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("reassign-partitions --list", "No partition reassignments found"),
        ("features describe", r"metadata.version.*FinalizedVersionLevel: 4\.\d"),
        ("metadata-quorum describe --status", r"MaxFollowerLag: +0"),
        ("configs --describe --entity-type users", r"\A\s*\Z"),
        ("configs --describe --entity-type groups", r"\A(Dynamic configs for group .*\n)*\Z"),
        ("configs --describe --entity-type broker-loggers --entity-name 1", "root="),
        ("client-metrics --list", r"\A\s*\Z"),
        ("groups --list", "GROUP +TYPE"),
    ],
)
def test_a_tool_reads_what_it_reads_from_kafka(run, command, printed):
    assert re.search(printed, run(command))


@pytest.mark.long
def test_java_reads_every_feature_level(lakestream):
    described = tool("features", "--bootstrap-server", lakestream.bootstrap, "describe")
    levels = dict(re.findall(r"Feature: (\S+).*FinalizedVersionLevel: (\S+)", described))
    expected = {name: str(level) for name, level in features.LEVELS.items()}
    assert levels == expected | {"metadata.version": "4.0-IV3"}


@pytest.mark.long
def test_a_tenant_lists_its_own_acls_and_users_and_changes_none(embedded_stores, tmp_path):
    with ThreadBroker(embedded_stores, authentication=True) as broker:
        for each in (
            user("shop.app", [Rule((Operation.READ,), topic="orders-*")], "secret"),
            user("bank.app"),
        ):
            broker.edit(lambda draft, each=each: draft.put_user(each))
        (login := tmp_path / "login.properties").write_text(
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-512\n"
            "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required "
            'username="shop.app" password="secret";\n'
        )
        at = "--bootstrap-server", broker.address, "--command-config", login
        acls = tool("acls", *at, "--list")
        assert re.findall(r"name=(\S+), patternType=(\w+)", acls) == [("orders-", "PREFIXED")]
        assert re.findall(r"principal=(\S+),.*operation=(\w+)", acls) == [("User:shop.app", "READ")]
        users = tool("configs", *at, "--describe", "--entity-type", "users")
        assert re.findall(r"'(\S+)' are (\S+)", users) == [
            ("shop.app", "SCRAM-SHA-512=iterations=4096")
        ]
        grant = "--add", "--allow-principal", "User:x", "--operation", "Read", "--topic", "t"
        assert "edit the StreamUser" in tool("acls", *at, *grant, fails=True)


@pytest.mark.long
def test_a_consumer_with_a_rack_gets_every_record_from_its_zone(lakestream, monkeypatch):
    with Wire(lakestream.brokers[0].address) as wire:
        wire.create_topic(topic := unique(), 16)
        for partition in range(16):
            wire.produce(topic, client_batch([(1, None, b"%d" % partition, ())]), partition)
    zones, handle = set(), fetch.handle

    async def noting_the_zone(context, request, version):
        if request.topics:
            zones.add(context.client.listener.node.rack)
        return await handle(context, request, version)

    monkeypatch.setattr(fetch, "handle", noting_the_zone)
    at = "--bootstrap-server", lakestream.bootstrap, "--command-property", "client.rack=b"
    read = tool("console-consumer", *at, "--topic", topic, "--from-beginning", "--max-messages", 16)
    assert (sorted(map(int, read.split())), zones) == (list(range(16)), {"b"})
