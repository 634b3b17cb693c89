"""confluent-kafka with `group.protocol=consumer`, alone and beside classic members."""

import contextlib
import signal

import pytest
from confluent_kafka import ConsumerGroupType
from confluent_kafka.admin import AdminClient

from lakestream.groups import consumer
from lakestream.kafka import routing
from tests.engine.kafka.handlers.groups.test_clients import PARTITIONS, Topic
from tests.support.brokers import BrokerProcess, ThreadBroker
from tests.support.members import HEARTBEAT_MS, Confluent, Cooperative, Modern
from tests.support.waiting import DEADLINE, until
from tests.support.wire import Wire


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(consumer, "HEARTBEAT_INTERVAL_MS", HEARTBEAT_MS)


def each_is_read_once(topic, group, *members):
    topic.add_one_to_each_partition()
    topic.wait_until_committed(group)
    until(lambda: sum(len(member.values) for member in members) >= len(topic.values))
    assert sorted(value for member in members for value in member.values) == topic.values


@pytest.mark.parametrize("library", [Confluent, Cooperative])
def test_a_live_group_moves_to_the_consumer_protocol_and_back(pair, name, library):
    topic, admin = (
        Topic(pair.brokers[0].address, name),
        AdminClient({"bootstrap.servers": pair.bootstrap}),
    )

    def described():
        group = admin.describe_consumer_groups([name], request_timeout=DEADLINE)[name].result()
        return group.type, sorted(len(m.assignment.topic_partitions) for m in group.members)

    first = library(pair.bootstrap, name, name, "zone_id=a")
    modern = Modern(pair.bootstrap, name, f"^{name}$", "zone_id=b")
    last = library(pair.bootstrap, name, name, "zone_id=a")
    with contextlib.ExitStack() as with_first, contextlib.ExitStack() as with_modern:
        with_first.enter_context(first).holds(PARTITIONS)
        each_is_read_once(topic, name, first)
        with_modern.enter_context(modern).holds(2)
        first.holds(2)
        each_is_read_once(topic, name, first, modern)
        assert described() == (ConsumerGroupType.CONSUMER, [2, 2])
        if library is Cooperative:
            assert sorted(first.revoked) == sorted(modern.partitions)
        with_first.close()
        modern.holds(PARTITIONS)
        with last:
            last.holds(2)
            each_is_read_once(topic, name, first, modern, last)
            with_modern.close()
            last.holds(PARTITIONS)
            each_is_read_once(topic, name, first, modern, last)
            assert described() == (ConsumerGroupType.CLASSIC, [PARTITIONS])


def test_members_keep_their_partitions_when_their_broker_is_killed(server_stores):
    with (
        ThreadBroker(server_stores, id=0) as survivor,
        BrokerProcess(server_stores, 1, FLUSH_INTERVAL="10ms") as doomed,
        Wire(survivor.address) as wire,
    ):
        topic, bootstrap = Topic(survivor.address, "orders"), f"{survivor.address},{doomed.address}"
        group = next(f"g{n}" for n in range(1000) if routing.choose(f"g{n}", [0, 1]) == 1)
        until(lambda: wire.call("FindCoordinator", 3, key=group).port == doomed.port)
        with (
            Modern(bootstrap, group, "orders") as first,
            Modern(bootstrap, group, "orders") as second,
        ):
            first.holds(2)
            second.holds(2)
            each_is_read_once(topic, group, first, second)
            before = wire.call("ConsumerGroupDescribe", 1, group_ids=[group]).groups
            revoked = first.revoked + second.revoked
            doomed.end(signal.SIGKILL)
            each_is_read_once(topic, group, first, second)
            assert wire.call("ConsumerGroupDescribe", 1, group_ids=[group]).groups == before
            assert first.revoked + second.revoked == revoked
