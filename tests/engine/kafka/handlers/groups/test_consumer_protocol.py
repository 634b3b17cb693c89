"""The consumer protocol over the wire. Each member sends its requests to the brokers in turn."""

import contextlib
import itertools

import pytest
import sqlalchemy as sa

from lakestream.api.users import Operation, Rule
from lakestream.groups.sql import groups, offsets
from lakestream.kafka.wire.errors import Code
from lakestream.metadata.cluster import processes
from lakestream.metadata.schema import cluster
from tests.support import consumer_groups as classic_bytes
from tests.support.api_cases import codes
from tests.support.brokers import ThreadBroker, running_cluster
from tests.support.security import log_in, user
from tests.support.stores import Stores
from tests.support.wire import Wire

JOIN = {"member_epoch": 0, "rebalance_timeout_ms": 60_000, "topic_partitions": []}


class Consumer:
    """`assigned` is what it was last told, as partition numbers by topic id."""

    def __init__(self, wires, group, member_id, **fields):
        self.wires, self.group, self.id, self.fields = (
            itertools.cycle(wires),
            group,
            member_id,
            fields,
        )
        self.epoch, self.assigned = 0, {}

    def call(self, api, version, **fields):
        return next(self.wires).call(api, version, **fields)

    def beat(self, **fields):
        known = {"group_id": self.group, "member_id": self.id, "member_epoch": self.epoch}
        reply = self.call("ConsumerGroupHeartbeat", 1, **known | self.fields | fields)
        if not reply.error_code:
            self.epoch = reply.member_epoch
        if reply.assignment:
            self.assigned = {t.topic_id: t.partitions for t in reply.assignment.topic_partitions}
        return reply

    def join(self, *names, **fields):
        return self.beat(**JOIN | {"subscribed_topic_names": names} | fields)

    def acknowledge(self, **fields):
        owned = [{"topic_id": i, "partitions": each} for i, each in self.assigned.items()]
        return self.beat(topic_partitions=owned, **fields)

    def commit(self, topic, partition, epoch, version=10):
        key = {"topic_id" if version >= 10 else "name": topic}
        topics = [key | {"partitions": [{"partition_index": partition, "committed_offset": 5}]}]
        who = {"member_id": self.id, "generation_id_or_member_epoch": epoch}
        return codes(self.call("OffsetCommit", version, group_id=self.group, topics=topics, **who))

    def described(self):
        return self.call("ConsumerGroupDescribe", 1, group_ids=[self.group]).groups[0]


@pytest.fixture
def wires(pair):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Wire(broker.address)) for broker in pair.brokers]


@pytest.fixture
def topic(wires, name):
    return wires[0].create_topic(name, 4)


def test_a_partition_moves_only_once_its_owner_has_given_it_up(wires, name, topic):
    a, b = Consumer(wires, name, "a"), Consumer(wires, name, "b")
    assert (a.join(name).member_epoch, a.assigned) == (2, {topic: [0, 1, 2, 3]})
    assert (b.join(name).member_epoch, b.assigned) == (3, {})
    assert (a.beat().member_epoch, a.assigned) == (2, {topic: [0, 1]})
    assert (b.beat().member_epoch, b.assigned) == (3, {})
    assert a.beat().assignment is b.beat().assignment is None
    group = a.described()
    assert group.group_state == "Reconciling"
    assert group.members[0].assignment.topic_partitions[0].partitions == [0, 1, 2, 3]
    assert a.commit(topic, 3, epoch=2) == set()
    assert a.acknowledge().member_epoch == 3
    assert (b.beat().member_epoch, b.assigned) == (3, {topic: [2, 3]})

    # It may have missed the response with its epoch, unless it owns what it has lost.
    assert a.acknowledge(member_epoch=2).member_epoch == 3
    everything = [{"topic_id": topic, "partitions": [0, 1, 2, 3]}]
    for epoch in 2, 4:
        reply = a.beat(member_epoch=epoch, topic_partitions=everything)
        assert reply.error_code == Code.FENCED_MEMBER_EPOCH
    assert a.commit(topic, 0, epoch=2) == a.commit(name, 0, epoch=3, version=9) == set()
    for member, partition, epoch in (a, 3, 2), (b, 3, 2), (a, 0, 4):
        assert member.commit(topic, partition, epoch) == {Code.STALE_MEMBER_EPOCH}
    assert a.commit(name, 0, epoch=3, version=8) == {Code.UNSUPPORTED_VERSION}
    assert a.commit(b"no topic has it!", 0, epoch=3) == {Code.UNKNOWN_TOPIC_ID}

    def fetched(**who):
        return a.call("OffsetFetch", 10, groups=[{"group_id": name, "topics": None, **who}]).groups[
            0
        ]

    for who in {}, {"member_id": "a", "member_epoch": 3}:
        (found,) = fetched(**who).topics
        assert (found.topic_id, [p.partition_index for p in found.partitions]) == (topic, [0, 3])
    assert fetched(member_id="a", member_epoch=2).error_code == Code.STALE_MEMBER_EPOCH
    assert fetched(member_id="c", member_epoch=3).error_code == Code.UNKNOWN_MEMBER_ID

    assert a.beat(member_epoch=-1).member_epoch == -1
    assert a.beat(member_epoch=3).error_code == Code.UNKNOWN_MEMBER_ID
    assert b.described().group_state == "Assigning"
    assert (b.beat().member_epoch, b.assigned) == (4, {topic: [0, 1, 2, 3]})


def test_a_heartbeat_that_is_repeated_on_a_new_connection_gets_what_was_lost(
    pair, wires, name, topic
):
    def told_again(member):
        with Wire(pair.brokers[0].address) as lost:
            Consumer([lost], name, member.id).beat(member_epoch=member.epoch)
        with Wire(pair.brokers[0].address) as wire:
            again = Consumer([wire], name, member.id)
            again.beat(member_epoch=member.epoch)
            assert again.beat().assignment is None
        return again.assigned

    a, b = Consumer(wires, name, "a"), Consumer(wires, name, "b")
    a.join(name)
    b.join(name)
    a.assigned = told_again(a)
    assert a.assigned == {topic: [0, 1]}
    a.acknowledge()
    assert told_again(b) == {topic: [2, 3]}


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"group_id": ""}, Code.INVALID_REQUEST),
        ({"member_id": ""}, Code.INVALID_REQUEST),
        ({"member_id": "nul\0"}, Code.INVALID_REQUEST),
        ({"instance_id": "i" * 1025}, Code.INVALID_REQUEST),
        ({"member_epoch": -2}, Code.INVALID_REQUEST),
        ({"member_epoch": -3}, Code.INVALID_REQUEST),
        ({"rebalance_timeout_ms": -1}, Code.INVALID_REQUEST),
        ({"topic_partitions": None}, Code.INVALID_REQUEST),
        ({"subscribed_topic_names": None}, Code.INVALID_REQUEST),
        ({"server_assignor": "sticky"}, Code.UNSUPPORTED_ASSIGNOR),
        ({"subscribed_topic_regex": "["}, Code.INVALID_REGULAR_EXPRESSION),
        ({"member_epoch": 1}, Code.GROUP_ID_NOT_FOUND),
    ],
)
def test_a_bad_heartbeat_is_told_why_and_makes_no_group(wires, name, fields, code):
    member = Consumer(wires, name, "a")
    reply = member.join("topic", **fields)
    assert (reply.error_code, bool(reply.error_message)) == (code, True)
    assert member.described().error_code == Code.GROUP_ID_NOT_FOUND


def test_a_static_member_comes_back_to_its_partitions_without_a_rebalance(wires, name, topic):
    old, new = (Consumer(wires, name, i, instance_id="pod-0") for i in ("old", "new"))
    old.join(name)
    assert old.join(name).member_epoch == 2  # As after a response that died with its broker.
    assert new.join(name).error_code == Code.UNRELEASED_INSTANCE_ID
    assert old.beat(member_epoch=-2).member_epoch == -2
    assert (new.join(name).member_epoch, new.assigned) == (2, {topic: [0, 1, 2, 3]})
    assert old.beat(member_epoch=2).error_code == Code.FENCED_INSTANCE_ID
    removed = new.call("LeaveGroup", 5, group_id=name, members=[{"group_instance_id": "pod-0"}])
    assert (codes(removed), new.described().group_state) == (set(), "Empty")


def test_members_follow_their_topics_as_they_come_grow_and_go(pair, wires, name):
    def heard(member):
        pair.edit(lambda draft: None)
        member.beat()
        member.acknowledge()
        return member.assigned

    named, matching = Consumer(wires, name, "a"), Consumer(wires, f"{name}-2", "a")
    named.join(f"{name}-x")
    matching.join(subscribed_topic_regex=f"{name}-[xy]")
    assert heard(named) == heard(matching) == {}
    x, _ = (wires[0].create_topic(f"{name}-{suffix}") for suffix in ("x", "xx"))
    assert heard(named) == heard(matching) == {x: [0]}
    grown = [{"name": f"{name}-x", "count": 2, "assignments": None}]
    assert not codes(wires[0].call("CreatePartitions", 3, topics=grown))
    assert heard(named) == heard(matching) == {x: [0, 1]}
    assert not codes(wires[0].call("DeleteTopics", 5, topic_names=[f"{name}-x"]))
    again = wires[0].create_topic(f"{name}-x")
    assert heard(named) == heard(matching) == {again: [0]}
    matching.beat(subscribed_topic_regex="")
    assert heard(matching) == {}


def test_tools_list_describe_and_delete_a_group(wires, name, topic):
    def listed(**filters):
        replies = [wire.call("ListGroups", 5, **filters) for wire in wires]
        found = [each for reply in replies for each in reply.groups if each.group_id == name]
        return [(each.group_type, each.protocol_type, each.group_state) for each in found]

    def delete_offset():
        topics = [{"name": name, "partitions": [{}]}]
        return codes(a.call("OffsetDelete", 0, group_id=name, topics=topics))

    a = Consumer(wires, name, "a")
    a.join(subscribed_topic_regex=name, server_assignor="range", rack_id="r")
    assert listed(types_filter=["Consumer"]) == [("consumer", "consumer", "Stable")]
    assert listed(types_filter=["classic"]) == []
    group = a.described()
    (member,) = group.members
    assert (group.group_epoch, group.assignment_epoch, group.assignor_name) == (2, 2, "range")
    assert (member.rack_id, member.subscribed_topic_regex, member.member_type) == ("r", name, 1)
    for assignment in member.assignment, member.target_assignment:
        (each,) = assignment.topic_partitions
        assert (each.topic_id, each.topic_name, each.partitions) == (topic, name, [0, 1, 2, 3])
    assert codes(a.call("DescribeGroups", 6, groups=[name])) == {Code.GROUP_ID_NOT_FOUND}
    assert delete_offset() == {Code.GROUP_SUBSCRIBED_TO_TOPIC}
    assert codes(a.call("DeleteGroups", 2, groups_names=[name])) == {Code.NON_EMPTY_GROUP}
    a.beat(member_epoch=-1)
    assert (listed(), delete_offset()) == ([("consumer", "consumer", "Empty")], set())
    assert (a.described().group_epoch, a.described().assignment_epoch) == (3, 3)
    assert (codes(a.call("DeleteGroups", 2, groups_names=[name])), listed()) == (set(), [])


def join_classic(wire, name, protocol_type="consumer", protocol="range", assignment=b""):
    """Forms a classic group of one, and returns the fields of its heartbeat."""
    protocols = [{"name": protocol, "metadata": classic_bytes.subscription([name])}]
    fields = {"session_timeout_ms": 60_000, "rebalance_timeout_ms": 60_000, "protocols": protocols}
    joined = wire.call("JoinGroup", 3, group_id=name, protocol_type=protocol_type, **fields)
    who = {"group_id": name, "member_id": joined.member_id, "generation_id": joined.generation_id}
    shares = [{"member_id": joined.member_id, "assignment": assignment}]
    assert not codes(wire.call("SyncGroup", 3, assignments=shares, **who))
    return who


@pytest.mark.parametrize(
    "fields",
    [
        {"protocol_type": "connect"},
        {"protocol": "stream", "assignment": classic_bytes.assignment([], b"tasks")},
    ],
)
def test_a_group_that_only_its_own_assignor_understands_stays_classic(wires, name, fields):
    who = join_classic(wires[0], name, **fields)
    assert Consumer(wires, name, "a").join(name).error_code == Code.GROUP_ID_NOT_FOUND
    assert not codes(wires[1].call("Heartbeat", 3, **who))


def test_an_idle_heartbeat_runs_the_statements_of_a_classic_one(
    pair, wires, name, topic, monkeypatch
):
    statements, heartbeat = [], offsets.heartbeat

    def counted(connection, batch):
        sa.event.listen(connection, "before_cursor_execute", lambda *a: statements.append(a[2]))
        return heartbeat(connection, batch)

    who = join_classic(wires[0], f"{name}-classic")
    member = Consumer(wires[:1], name, "a")
    member.join(name, subscribed_topic_regex="nothing.*")
    wires[0].create_topic(f"{name}-unrelated")
    change, steps = groups.change, []
    monkeypatch.setattr(offsets, "heartbeat", counted)
    monkeypatch.setattr(groups, "change", lambda c, n, *a: steps.append(n) or change(c, n, *a))
    assert not codes(wires[0].call("Heartbeat", 3, **who))
    of_classic, statements[:] = statements[:], []
    assert member.beat().member_epoch == 2
    assert (statements, len(statements)) == (of_classic, 2)
    assert name not in steps


def test_a_pattern_reaches_only_topics_that_the_member_may_describe(tmp_path):
    rules = [Rule((Operation.READ,), group="*"), Rule((Operation.READ,), topic="open*")]
    users = user("shop.reader", rules), user("shop.owner"), user("bank.owner")
    with (
        running_cluster(Stores.embedded(tmp_path), count=1, authentication=True) as running,
        contextlib.ExitStack() as stack,
    ):
        running.edit(lambda draft: [draft.put_user(each) for each in users])
        reader, owner, bank = (
            log_in(stack.enter_context(Wire(running.bootstrap)), each.name) for each in users
        )
        member, other = Consumer([reader], "g", "a"), Consumer([owner], "g", "b")
        member.join("open-later", subscribed_topic_regex=".*")
        allowed, secret = owner.create_topic("open"), owner.create_topic("secret")
        bank.create_topic("open-later")
        member.beat()
        other.join(subscribed_topic_regex=".*")
        member.beat()
        assert (member.assigned, other.assigned) == ({allowed: [0]}, {secret: [0]})
        assert member.described().error_code == Code.TOPIC_AUTHORIZATION_FAILED
        assert member.join("secret").error_code == Code.TOPIC_AUTHORIZATION_FAILED
        running.edit(lambda draft: draft.put_user(user("shop.reader", rules[:1])))
        member.beat()
        assert member.assigned == {}


def test_the_protocol_waits_until_no_older_release_runs(tmp_path):
    def write(act, *arguments):
        return broker.run(lambda engine: engine.metadata.write(act, *arguments, watermark=False))

    with ThreadBroker(Stores.embedded(tmp_path)) as broker, Wire(broker.address) as wire:
        write(processes.beat, "old", processes.Process("gc", format=1), 600_000)
        write(lambda connection: connection.execute(cluster.update().values(format=1)).rowcount)
        member = Consumer([wire], "g", "a")
        reply = member.join("t")
        assert reply.error_code == Code.COORDINATOR_LOAD_IN_PROGRESS
        assert "a gc" in reply.error_message
        assert member.described().error_code == Code.GROUP_ID_NOT_FOUND
        write(processes.leave, "old")
        assert member.join("t").error_code == Code.NONE
        assert write(lambda connection: connection.scalar(sa.select(cluster.c.format))) == 2
