"""The group APIs request by request, with the members of each group on different brokers."""

import math
import signal
import socket
import struct
import sys
import time

import psutil
import pytest

from lakestream.groups.sql.offsets import OVERTAKING_MS
from lakestream.kafka.handlers import apis
from lakestream.kafka.handlers.groups.request_age import age_of_request
from lakestream.kafka.wire.errors import Code
from tests.support.brokers import BrokerProcess, ThreadBroker, running_cluster
from tests.support.servers import Postgres
from tests.support.stores import Stores
from tests.support.waiting import until
from tests.support.wire import Wire

NEWEST = {api.name: api.max_version for api in apis.APIS}
# The last that name topics. test_consumer_protocol.py has those with topic ids.
NEWEST |= {"OffsetCommit": 9, "OffsetFetch": 9}
OLDEST = {api.name: api.min_version for api in apis.APIS}


class Client:
    """A member that does only what it is told."""

    def __init__(self, wire, name, instance=None, versions=NEWEST, session=600_000):
        self.wire, self.name, self.instance, self.versions = wire, name, instance, versions
        self.id, self.generation, self.session = "", -1, session
        self.subscription = struct.pack(">hih", 0, 1, len(name)) + name.encode()

    def send(self, api, **fields):
        self.wire.send(api, self.versions[api], group_id=self.name, **fields)

    def call(self, api, **fields):
        self.send(api, **fields)
        return self.wire.receive()

    @property
    def identity(self):
        return {"member_id": self.id, "group_instance_id": self.instance}

    def start_join(self):
        fields = {
            "session_timeout_ms": self.session,
            "rebalance_timeout_ms": 600_000,
            "protocol_type": "consumer",
            "protocols": [{"name": "range", "metadata": self.subscription}],
        }
        if not self.id and not self.instance and self.versions["JoinGroup"] >= 4:
            invitation = self.call("JoinGroup", **self.identity, **fields)
            assert invitation.error_code == Code.MEMBER_ID_REQUIRED
            self.id = invitation.member_id
        self.send("JoinGroup", **self.identity, **fields)

    def finish_join(self):
        joined = self.wire.receive()
        assert joined.error_code == 0
        self.id, self.generation = joined.member_id, joined.generation_id
        return joined

    def join(self):
        self.start_join()
        return self.finish_join()

    def start_sync(self, shares=()):
        assignments = [{"member_id": i, "assignment": share} for i, share in dict(shares).items()]
        self.send(
            "SyncGroup", generation_id=self.generation, assignments=assignments, **self.identity
        )

    def sync(self, shares=()):
        self.start_sync(shares)
        return self.wire.receive()

    def heartbeat(self):
        return self.call("Heartbeat", generation_id=self.generation, **self.identity).error_code

    def leave(self):
        left = self.call("LeaveGroup", member_id=self.id, members=[self.identity])
        return left.error_code or max((member.error_code for member in left.members), default=0)

    def commit(self, offsets, metadata=None, topic=None):
        partitions = [
            {
                "partition_index": index,
                "committed_offset": offset,
                "committed_leader_epoch": 0,
                "committed_metadata": metadata,
            }
            for index, offset in offsets.items()
        ]
        reply = self.call(
            "OffsetCommit",
            generation_id_or_member_epoch=self.generation,
            topics=[{"name": topic or self.name, "partitions": partitions}],
            **self.identity,
        )
        return [partition.error_code for partition in reply.topics[0].partitions]

    def committed(self, *indexes):
        """With no indexes, everything that the group has committed."""
        topics = [{"name": self.name, "partition_indexes": indexes}] if indexes else None
        reply = self.call(
            "OffsetFetch", topics=topics, groups=[{"group_id": self.name, "topics": topics}]
        )
        reply = reply.groups[0] if reply.groups else reply
        assert reply.error_code == 0
        partitions = [partition for topic in reply.topics for partition in topic.partitions]
        assert not any(partition.error_code for partition in partitions)
        return {p.partition_index: (p.committed_offset, p.metadata) for p in partitions}

    def describe(self):
        version = self.versions["DescribeGroups"]
        return self.wire.call("DescribeGroups", version, groups=[self.name]).groups[0]

    def delete(self):
        reply = self.wire.call(
            "DeleteGroups", self.versions["DeleteGroups"], groups_names=[self.name]
        )
        return reply.results[0].error_code

    def delete_offset(self, topic, index=0):
        topics = [{"name": topic, "partitions": [{"partition_index": index}]}]
        reply = self.call("OffsetDelete", topics=topics)
        return reply.error_code or reply.topics[0].partitions[0].error_code


@pytest.fixture
def client(pair, name):
    """Makes clients of a fresh group, on each broker in turn. A topic has the group's name."""
    wires = []

    def make(**options):
        wires.append(Wire(pair.brokers[len(wires) % 2].address))
        return Client(wires[-1], options.pop("name", name), **options)

    with Wire(pair.brokers[0].address) as wire:
        wire.create_topic(name, partitions=2)
    yield make
    for wire in wires:
        wire.socket.close()


def form(leader, follower):
    leader.join()
    leader.sync()
    follower.start_join()
    until(lambda: leader.heartbeat() == Code.REBALANCE_IN_PROGRESS)
    joined = leader.join()
    assert follower.finish_join().members == []
    assert joined.leader == leader.id
    assert {m.member_id: m.metadata for m in joined.members} == dict.fromkeys(
        (leader.id, follower.id), leader.subscription
    )
    follower.start_sync()
    assert leader.sync({leader.id: b"first", follower.id: b"second"}).assignment == b"first"
    assert follower.wire.receive().assignment == b"second"


@pytest.mark.parametrize("versions", [OLDEST, NEWEST], ids=["oldest", "newest"])
def test_a_group_lives_its_whole_life_across_two_brokers(client, versions):
    a, b = client(versions=versions), client(versions=versions)
    form(a, b)
    assert (a.heartbeat(), b.heartbeat()) == (0, 0)
    described = b.describe()
    assert (described.group_state, described.protocol_data) == ("Stable", "range")
    assert {(m.member_assignment, m.client_id, m.client_host) for m in described.members} == {
        (b"first", "test", "/127.0.0.1"),
        (b"second", "test", "/127.0.0.1"),
    }
    assert a.commit({0: 7}, "naïve\0'note'") == [0]
    assert b.committed(0, 1) == {0: (7, "naïve\0'note'"), 1: (-1, "")}
    assert a.delete() == Code.NON_EMPTY_GROUP
    assert (b.leave(), b.leave()) == (0, Code.UNKNOWN_MEMBER_ID)
    assert a.heartbeat() == Code.REBALANCE_IN_PROGRESS
    assert a.leave() == 0
    assert b.describe().group_state == "Empty"
    assert (b.delete(), a.delete()) == (0, Code.GROUP_ID_NOT_FOUND)
    assert a.describe().group_state == "Dead"
    assert a.committed(0) == {0: (-1, "")}


def test_commits_are_fenced_through_every_stage_of_a_rebalance(client):
    a, b, outsider = client(), client(), client()
    form(a, b)
    assert outsider.commit({0: 99}) == [Code.UNKNOWN_MEMBER_ID]
    a.start_join()
    until(lambda: b.heartbeat() == Code.REBALANCE_IN_PROGRESS)
    assert b.commit({0: 1}) == [0]
    stale = b.generation
    b.join()
    a.finish_join()
    assert b.commit({0: 99}) == [Code.REBALANCE_IN_PROGRESS]
    a.sync()
    b.generation = stale
    assert b.commit({0: 99}) == [Code.ILLEGAL_GENERATION]
    assert b.heartbeat() == b.sync().error_code == Code.ILLEGAL_GENERATION
    assert outsider.committed() == {0: (1, "")}


def test_a_silent_member_is_expelled_and_the_rest_go_on(client):
    a, b = client(), client(session=6_000)
    a.join()
    a.sync()
    b.start_join()
    until(lambda: a.heartbeat() == Code.REBALANCE_IN_PROGRESS)
    a.join()
    until(lambda: a.heartbeat() == Code.REBALANCE_IN_PROGRESS)
    assert [member.member_id for member in a.join().members] == [a.id]
    b.wire.receive()
    assert b.heartbeat() == Code.UNKNOWN_MEMBER_ID


@pytest.mark.parametrize("join_version", [5, 9])
def test_a_static_leader_returns_without_a_rebalance(client, join_version):
    old, other = client(instance="pod-0"), client(instance="pod-1")
    form(old, other)
    new = client(instance="pod-0", versions=NEWEST | {"JoinGroup": join_version})
    joined = new.join()
    assert joined.generation_id == old.generation
    assert (joined.leader == new.id) is joined.skip_assignment is (join_version == 9)
    assert new.sync().assignment == b"first"
    assert other.heartbeat() == 0
    assert old.heartbeat() == old.commit({0: 1})[0] == old.leave() == Code.FENCED_INSTANCE_ID


def test_a_join_that_lost_its_connection_is_taken_up_on_another_broker(client):
    a, b = client(), client()
    form(a, b)
    a.start_join()
    until(lambda: b.heartbeat() == Code.REBALANCE_IN_PROGRESS)
    a.wire.socket.close()
    b.join()
    client()
    a.wire = client().wire
    assert a.join().generation_id == b.generation


def test_each_partition_of_a_commit_gets_its_own_answer(client):
    a = client()
    assert a.commit({0: 5, 2: 5, -1: 5}) == [0, *[Code.UNKNOWN_TOPIC_OR_PARTITION] * 2]
    assert a.commit({0: 6}, topic="absent") == [Code.UNKNOWN_TOPIC_OR_PARTITION]
    assert a.commit({0: 6}, "x" * 4097) == [Code.OFFSET_METADATA_TOO_LARGE]
    assert a.commit({1: 2**63 - 1}, "x" * 4096) == [0]
    assert client().committed() == {0: (5, ""), 1: (2**63 - 1, "x" * 4096)}


def test_a_recreated_topic_starts_without_offsets(client, name):
    a, b = client(), client()
    assert a.commit({0: 5}) == [0]
    assert b.committed() == {0: (5, "")}
    assert a.wire.call("DeleteTopics", 5, topic_names=[name]).responses[0].error_code == 0
    a.wire.create_topic(name)
    assert (b.committed(), b.committed(0)) == ({}, {0: (-1, "")})


def test_offsets_are_deleted_unless_members_read_the_topic(client, name):
    a, b = client(), client()
    assert b.delete_offset(name) == Code.GROUP_ID_NOT_FOUND
    a.wire.create_topic(f"{name}-old")
    a.join()
    a.sync()
    assert a.commit({0: 1, 1: 2}) + a.commit({0: 3}, topic=f"{name}-old") == [0, 0, 0]
    assert b.delete_offset(name) == Code.GROUP_SUBSCRIBED_TO_TOPIC
    assert b.delete_offset(f"{name}-old") == 0
    assert b.committed() == {0: (1, ""), 1: (2, "")}
    a.leave()
    assert b.delete_offset(name) == 0
    assert a.committed() == {1: (2, "")}


def test_each_group_is_listed_once_by_the_broker_that_is_named_its_coordinator(client, name):
    names = [f"{name} '/{number}" for number in range(12)]
    for each in names:
        assert client(name=each).commit({0: 1}, topic=name) == [0]
    wires = [client().wire, client().wire]

    def listed(wire, **filters):
        reply = wire.call("ListGroups", 5, **filters)
        return {group.group_id for group in reply.groups} & set(names)

    def agree():
        found = wires[0].call("FindCoordinator", 4, coordinator_keys=names).coordinators
        for wire in wires:
            assert listed(wire) == {c.key for c in found if c.port == wire.socket.getpeername()[1]}
        return True

    until(agree)
    until(lambda: set().union(*(listed(w, states_filter=["EMPTY"]) for w in wires)) == set(names))
    for wire in wires:
        assert not listed(wire, states_filter=["Stable"]) | listed(wire, types_filter=["consumer"])


@pytest.mark.parametrize("bad", ["", "a\0b", "é" * 513], ids=["empty", "nul", "long"])
def test_an_unusable_group_id_is_refused(client, name, bad):
    a = client(name=bad, instance="pod")
    a.start_join()
    codes = {a.wire.receive().error_code, a.sync().error_code, a.heartbeat(), a.leave(), a.delete()}
    assert codes | {*a.commit({0: 1}, topic=name), a.describe().error_code} == {
        Code.INVALID_GROUP_ID
    }


@pytest.mark.parametrize(("committed", "fetched"), [(-1, -1), (0, 0), (1, -1), (7, -1)])
def test_no_leader_epoch_above_ours_is_handed_back(client, name, committed, fetched):
    member = client()
    offset = {"committed_offset": 5, "committed_leader_epoch": committed}
    member.call("OffsetCommit", topics=[{"name": name, "partitions": [offset]}])
    for asked in (None, [{"name": name, "partition_indexes": [0]}]):
        (group,) = member.call("OffsetFetch", groups=[{"group_id": name, "topics": asked}]).groups
        (found,) = group.topics[0].partitions
        assert (found.committed_offset, found.committed_leader_epoch) == (5, fetched)


def test_offsets_can_be_set_at_once_in_a_topic_that_another_broker_recreated(client, name):
    other, member = client().wire, client()
    for offset in range(3):
        assert member.committed(0) == {0: (offset - 1, "")}
        other.call("DeleteTopics", 5, topic_names=[name])
        other.create_topic(name)
        assert member.commit({0: offset}) == [0]


def test_a_group_rides_out_a_database_outage_and_a_brokers_shutdown(embedded_stores):
    with (
        Postgres() as database,
        running_cluster(Stores(database.new_database(), embedded_stores.storage)) as cluster,
        Wire(cluster.brokers[0].address) as first,
        Wire(cluster.brokers[1].address) as second,
    ):
        first.create_topic("orders")
        a, b = Client(first, "orders"), Client(second, "orders")
        form(a, b)
        assert a.commit({0: 1}) == [0]
        with database.down():
            assert a.heartbeat() == b.commit({0: 2})[0] == Code.COORDINATOR_NOT_AVAILABLE
            fetched = a.call("OffsetFetch", groups=[{"group_id": "orders", "topics": None}])
            assert fetched.groups[0].error_code == Code.COORDINATOR_LOAD_IN_PROGRESS
        until(lambda: a.heartbeat() == b.heartbeat() == 0 and b.committed() == {0: (1, "")})

        a.start_join()
        until(lambda: b.heartbeat() == Code.REBALANCE_IN_PROGRESS)
        cluster.brokers[0].stop()
        assert first.receive().error_code == Code.NOT_COORDINATOR
        assert b.join().generation_id == a.generation + 1
        a.wire = second
        assert a.join().generation_id == b.generation


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP_INFO")


@linux_only
def test_a_commit_that_sat_in_a_frozen_broker_does_not_move_the_offset_back(
    postgres_url, embedded_stores
):
    stores = Stores(postgres_url, embedded_stores.storage)
    with (
        ThreadBroker(stores) as lively,
        BrokerProcess(stores, 1) as frozen,
        Wire(lively.address) as second,
        Wire(frozen.address) as first,
    ):
        first.create_topic("orders")
        stale, fresh = Client(first, "orders"), Client(second, "orders")
        assert stale.commit({0: 1}) == [0]
        frozen.process.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(frozen.process.pid).status() == psutil.STATUS_STOPPED)
        partitions = [{"partition_index": 0, "committed_offset": 100}]
        stale.send("OffsetCommit", topics=[{"name": "orders", "partitions": partitions}])
        time.sleep(4 * OVERTAKING_MS / 1000)  # The client's timeout.
        assert fresh.commit({0: 200}) == [0]
        frozen.process.send_signal(signal.SIGCONT)
        (refused,) = first.receive().topics[0].partitions
        assert refused.error_code == Code.COORDINATOR_LOAD_IN_PROGRESS
        assert stale.committed() == {0: (200, "")}
        assert stale.commit({0: 201}) == [0]


@linux_only
def test_a_request_is_infinitely_old_once_its_client_has_hung_up():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        with server.accept()[0] as accepted:
            age = age_of_request(accepted)
            assert age() < math.inf
            client.close()
            until(lambda: age() == math.inf)
