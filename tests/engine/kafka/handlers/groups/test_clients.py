"""Real clients in groups. Their `zone_id` puts the members of each group on different brokers."""

import contextlib
import signal
import subprocess

import pytest
from confluent_kafka import ConsumerGroupState, ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import AdminClient

from lakestream.api.records import Record
from lakestream.kafka import routing
from lakestream.records import batches
from tests.support.brokers import BrokerProcess, ThreadBroker
from tests.support.members import Aiokafka, Confluent, Cooperative, KafkaPython
from tests.support.programs import system_program
from tests.support.waiting import DEADLINE, until
from tests.support.wire import Wire

PARTITIONS = 4
LIBRARIES = [Confluent, Cooperative, Aiokafka, KafkaPython]


class Topic:
    def __init__(self, address, name):
        self.address, self.name, self.values = address, name, []
        with Wire(address) as wire:
            wire.create_topic(name, PARTITIONS)

    def add_one_to_each_partition(self):
        with Wire(self.address) as wire:
            for partition in range(PARTITIONS):
                self.values.append(b"%03d" % len(self.values))
                batch = batches.encode([Record(self.values[-1])])
                assert wire.produce(self.name, batch, partition).error_code == 0

    def wait_until_committed(self, group):
        def committed():
            with Wire(self.address) as wire:
                topics = wire.call("OffsetFetch", 7, group_id=group, topics=None).topics
            return [partition.committed_offset for t in topics for partition in t.partitions]

        until(lambda: committed() == [len(self.values) // PARTITIONS] * PARTITIONS)

    def members_of(self, group):
        with Wire(self.address) as wire:
            (described,) = wire.call("DescribeGroups", 5, groups=[group]).groups
        return {member.member_id for member in described.members}


@pytest.fixture
def topic(pair, name):
    return Topic(pair.brokers[0].address, name)


@pytest.mark.parametrize("library", LIBRARIES)
def test_members_share_partitions_and_hand_them_over_at_their_commits(pair, topic, name, library):
    with library(pair.bootstrap, name, name, "zone_id=a") as first:
        first.holds(4)
        topic.add_one_to_each_partition()
        topic.wait_until_committed(name)
        with library(pair.bootstrap, name, name, "zone_id=b") as second:
            second.holds(2)
            first.holds(2)
            assert first.partitions | second.partitions == set(range(PARTITIONS))
            if library is Cooperative:
                assert sorted(first.revoked) == sorted(second.partitions)
            topic.add_one_to_each_partition()
            topic.wait_until_committed(name)
        first.holds(4)
        topic.add_one_to_each_partition()
        topic.wait_until_committed(name)
    assert len(second.values) == 2
    assert sorted(first.values + second.values) == topic.values


def test_a_static_member_restarts_without_disturbing_the_other(pair, topic, name):
    def pod(number, zone):
        settings = {"group.instance.id": f"pod-{number}"}
        return Confluent(pair.bootstrap, name, name, f"zone_id={zone}", settings)

    with pod(0, "a") as steady:
        with pod(1, "b") as before:
            before.holds(2)
            steady.holds(2)
            held, revoked = before.partitions, list(steady.revoked)
        with pod(1, "a") as after:
            after.holds(2)
            topic.add_one_to_each_partition()
            topic.wait_until_committed(name)
            assert (after.partitions, steady.revoked) == (held, revoked)


def test_kcat_resumes_where_it_left_off(pair, topic, name):
    kcat = system_program("kcat")

    def read_to_the_end():
        settings = ["-X", "auto.offset.reset=earliest", "-X", "fetch.wait.max.ms=50"]
        command = [kcat, "-b", pair.bootstrap, *settings, "-q", "-e", "-G", name, name]
        done = subprocess.run(command, capture_output=True, timeout=2 * DEADLINE, check=True)
        return sorted(done.stdout.split())

    for start in (0, PARTITIONS):
        topic.add_one_to_each_partition()
        assert read_to_the_end() == topic.values[start:]


def test_an_admin_client_lists_describes_resets_and_deletes(pair, topic, name):
    admin = AdminClient({"bootstrap.servers": pair.bootstrap})
    patient = {"request_timeout": DEADLINE}

    def listed():
        groups = admin.list_consumer_groups(**patient).result().valid
        return [group.state for group in groups if group.group_id == name]

    with Confluent(pair.bootstrap, name, name, "reader") as member:
        member.holds(4)
        until(lambda: listed() == [ConsumerGroupState.STABLE])
        (described,) = admin.describe_consumer_groups([name], **patient)[name].result().members
        assert (described.client_id, len(described.assignment.topic_partitions)) == ("reader", 4)
    until(lambda: listed() == [ConsumerGroupState.EMPTY])
    reset = ConsumerGroupTopicPartitions(name, [TopicPartition(name, 1, 42)])
    admin.alter_consumer_group_offsets([reset], **patient)[name].result()
    found = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(name)], **patient)
    assert [(p.partition, p.offset) for p in found[name].result().topic_partitions] == [(1, 42)]
    admin.delete_consumer_groups([name], **patient)[name].result()
    assert listed() == []


def test_losing_a_groups_broker_loses_neither_the_group_nor_a_commit(server_stores):
    with (
        ThreadBroker(server_stores, id=0) as survivor,
        BrokerProcess(server_stores, 1, FLUSH_INTERVAL="10ms") as doomed,
        contextlib.ExitStack() as stack,
    ):
        topic = Topic(survivor.address, "orders")
        names = (f"group-{n}" for n in range(1000))
        on_doomed = (name for name in names if routing.choose(name, [0, 1]) == 1)
        groups = {next(on_doomed): library for library in LIBRARIES}
        bootstrap = f"{survivor.address},{doomed.address}"
        with Wire(survivor.address) as wire:
            until(lambda: wire.call("FindCoordinator", 3, key=min(groups)).port == doomed.port)
        pairs = {
            group: [stack.enter_context(library(bootstrap, group, "orders")) for _ in range(2)]
            for group, library in groups.items()
        }
        for members in pairs.values():
            for member in members:
                member.holds(2)
        topic.add_one_to_each_partition()
        for group in groups:
            topic.wait_until_committed(group)
        identities = {group: topic.members_of(group) for group in groups}

        doomed.end(signal.SIGKILL)
        for group in groups:
            topic.wait_until_committed(group)
        topic.add_one_to_each_partition()
        for group, (first, second) in pairs.items():
            topic.wait_until_committed(group)
            # A client commits from a thread of its own, which can be ahead of the one that reads.
            until(lambda a=first, b=second: len(a.values + b.values) >= len(topic.values))
            assert sorted(first.values + second.values) == topic.values
            assert topic.members_of(group) == identities[group]
