"""Apache Kafka's command-line tools, which are its Java clients with their defaults."""

import json
import re

import pytest

from tests.support.apache_kafka import tool
from tests.support.brokers import unique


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
    run(f"console-producer --topic {topic}", stdin="\n".join(lines))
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
