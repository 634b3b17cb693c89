"""Groups of the classic protocol: members come and go, and strangers send what they should not."""

import struct

from tests.ecosystem.kafka.differential.compare import Known, with_request
from tests.ecosystem.kafka.differential.offsets import commit, committed, forget

DIFFERENCES = [
    Known("Authorized operations", "DescribeGroups", "authorized_operations", 3400, 328),
    Known(
        "Rebalancing groups",
        "DescribeGroups",
        "member_assignment",
        ours=b"",
        when=with_request("rebalancing"),
    ),
]


class Member:
    def __init__(self, group, static):
        self.client_id = group.run.name()
        self.connection = group.run.connect(self.client_id)
        self.id, self.instance_id = "", self.client_id if static else None

    @property
    def fields(self):
        return {"member_id": self.id, "group_instance_id": self.instance_id}


class Group:
    """Its first member leads it. It leaves last, since Kafka picks a successor at random."""

    def __init__(self, run, topic):
        self.run, self.topic, self.name = run, topic, run.name()
        self.members, self.generation = [], 0

    def join_fields(self, **fields):
        topic = self.topic.encode()
        subscription = struct.pack(f">hih{len(topic)}si", 0, 1, len(topic), topic, -1)
        return {
            "group_id": self.name,
            "session_timeout_ms": 300_000,
            "rebalance_timeout_ms": 300_000,
            "protocol_type": "consumer",
            "protocols": [{"name": name, "metadata": subscription} for name in ("range", "other")],
            **fields,
        }

    def send_join(self, member):
        version = self.run.version("JoinGroup", 5 if member.instance_id else 0)
        if version >= 4 and not (member.id or member.instance_id):
            invitation = member.connection.ask("JoinGroup", version, **self.join_fields())
            member.id = invitation["member_id"]
        member.connection.send("JoinGroup", version, **self.join_fields(**member.fields))

    def receive_join(self, member):
        response = member.connection.receive()
        assert response["error_code"] == "NONE"
        member.id, self.generation = response["member_id"], response["generation_id"]

    def wait_for_rebalance(self):
        def preparing(wire):
            (group,) = wire.call("DescribeGroups", 5, groups=[self.name]).groups
            return group.group_state == "PreparingRebalance"

        self.run.wait_for(preparing)

    def add(self):
        newcomer = Member(self, static=self.run.random.random() < 0.4)
        self.send_join(newcomer)
        if self.members:
            self.wait_for_rebalance()
            self.probe()
        self.members.append(newcomer)
        self.rebalance(joined=newcomer)

    def remove(self):
        leaver = self.members.pop(
            self.run.random.randrange(1, len(self.members) or 1) if self.members[1:] else 0
        )
        self.leave(leaver.fields, since=3 if leaver.instance_id else 0)
        self.probe()
        if self.members:
            self.rebalance()

    def leave(self, member, since):
        version = self.run.version("LeaveGroup", since)
        fields = {"member_id": member["member_id"], "members": [member]}
        self.run.ask("LeaveGroup", version, group_id=self.name, **fields)

    def rebalance(self, joined=None):
        for member in self.members:
            if member is not joined:
                self.send_join(member)
            if not joined and member is self.members[0] and self.members[1:]:
                self.wait_for_rebalance()  # A follower that overtook the leader would start none.
        for member in reversed(self.members):  # A newcomer's id is learnt before it is listed.
            self.receive_join(member)
        self.probe()
        shares = [{"member_id": m.id, "assignment": m.client_id.encode()} for m in self.members]
        for member in self.members:
            self.sync(member.fields, assignments=shares[: self.run.random.randint(1, 3)])
        self.probe(stable=True)

    def sync(self, member, since=3, **fields):
        since = since if member["group_instance_id"] or fields.keys() - {"assignments"} else 0
        protocol = {"protocol_type": "consumer", "protocol_name": "range"}
        fields = {"generation_id": self.generation, **protocol, **member, **fields}
        self.run.ask(
            "SyncGroup", self.run.version("SyncGroup", since), group_id=self.name, **fields
        )

    def probe(self, stable=False):
        """Sends requests that leave the members as they are, whatever the group's state."""
        run, pick = self.run, self.run.random.choice
        stranger = {"member_id": "stranger", "group_instance_id": None}
        who = pick([member.fields for member in self.members] or [stranger])
        for member in (who, pick([stranger, who | {"member_id": "impostor"}])):
            static, generation = member["group_instance_id"], self.generation + pick([0, 0, 1, -1])
            version = run.version("Heartbeat", 3 if static else 0)
            run.ask("Heartbeat", version, group_id=self.name, generation_id=generation, **member)
            offset = {"committed_offset": run.random.randrange(100)}
            fields = {"generation_id_or_member_epoch": generation, **member}
            commit(run, self.name, self.topic, offset, since=7 if static else 0, **fields)
        self.sync(who, generation_id=self.generation + 1)
        self.leave(member, since=3 if static else 0)
        commit(run, self.name, self.topic, {"committed_offset": 0})
        committed(run, self.name)
        # The second name tells the known difference from one in a stable group.
        names = [self.name] if stable else [self.name, "rebalancing"]
        run.ask("DescribeGroups", groups=names, include_authorized_operations=True)
        states = pick([[], ["Stable"], ["empty", "PreparingRebalance"], ["nope"]])
        types = pick([[], ["Classic"], ["share"]])
        run.ask("ListGroups", states_filter=states, types_filter=types, listing=True)

    def refusals(self):
        """For a stable group."""
        run, leader = self.run, self.members[0]
        for fields in run.shuffled(
            {"session_timeout_ms": 5999},
            {"session_timeout_ms": 1_800_001},
            {"protocol_type": "connect"},
            {"protocol_type": ""},
            {"protocols": []},
            {"protocols": [{"name": "unshared"}]},
            {"member_id": "stranger"},
            {"member_id": "stranger", "group_id": run.name()},
            {"group_id": ""},
        ):
            run.ask("JoinGroup", **self.join_fields(**fields))
        for fields in ({"protocol_type": "connect"}, {"protocol_name": "other"}):
            self.sync(leader.fields, since=5, **fields)
        self.sync(leader.fields)
        forget(run, self.name, self.topic, 0)
        run.ask("DeleteGroups", groups_names=[self.name, run.name()])

    def restart_static(self):
        for member in self.members:
            if member.instance_id:
                former, member.id = member.fields, ""
                fields = self.join_fields(**member.fields)
                member.connection.send("JoinGroup", self.run.version("JoinGroup", 9), **fields)
                self.receive_join(member)
                self.sync(former)
                self.sync(member.fields)


def missing_groups(run):
    for name in (run.name(), ""):
        who = {"group_id": name, "member_id": "x"}
        run.ask("Heartbeat", **who)
        run.ask("SyncGroup", run.version("SyncGroup", up_to=4), **who)
        for since, up_to in ((0, 2), (3, 99)):
            version = run.version("LeaveGroup", since, up_to)
            run.ask("LeaveGroup", version, **who, members=[{"member_id": "x"}])
        run.ask("DescribeGroups", run.version("DescribeGroups", up_to=5), groups=[name])
        run.ask("DescribeGroups", run.version("DescribeGroups", 6), groups=[name])
    for _ in run.versions["FindCoordinator"]:
        keys = run.shuffled(run.name(), "")
        run.ask("FindCoordinator", key=keys[0], coordinator_keys=keys)
    for since, up_to in ((1, 3), (4, 99)):
        version = run.version("FindCoordinator", since, up_to)
        run.ask("FindCoordinator", version, key_type=9, key="x", coordinator_keys=["x"])


def play(run):
    missing_groups(run)
    group = Group(run, run.topic()[0])
    group.add()
    group.add()
    steps = group.add, group.add, group.remove, group.rebalance, group.refusals
    for step in run.shuffled(*steps, group.restart_static):
        step()
    while group.members:
        group.remove()
    forget(run, group.name, group.topic, 0)
    run.ask("DeleteGroups", groups_names=[group.name])
    run.ask("DescribeGroups", groups=[group.name])
