"""Groups of the consumer protocol: members come, go and change their minds, beside classic ones."""

from tests.ecosystem.kafka.differential.compare import ABSENT, Known, known_code, with_request
from tests.ecosystem.kafka.differential.offsets import commit, forget
from tests.ecosystem.kafka.differential.pair import OURS, Connection
from tests.ecosystem.kafka.differential.transactional import Producer
from tests.support import consumer_groups as classic
from tests.support.waiting import until

LEAVING, AWAY = -1, -2
_BEAT = "ConsumerGroupHeartbeat"
_EPOCHS = {
    "member_epoch",
    "group_epoch",
    "assignment_epoch",
    "generation_id",
    "generation_id_or_member_epoch",
}
DIFFERENCES = [
    Known("Authorized operations", "ConsumerGroupDescribe", "authorized_operations", 3400, 328),
    known_code(
        "Repeated joins", _BEAT, "UNRELEASED_INSTANCE_ID", "NONE", with_request("repeated'")
    ),
    Known(
        "Regular expressions",
        _BEAT,
        r"topic_partitions\[.*\]",
        kafka=ABSENT,
        when=with_request("pattern'"),
    ),
    Known("Regular expressions", _BEAT, "member_epoch", 3, 2, with_request("pattern'")),
    Known("Growing topics", _BEAT, "member_epoch", 4, 3, with_request("growing'")),
    Known("Revoking members", _BEAT, "assignment", ours=None, when=with_request("revoking'")),
    Known("Converted groups", _BEAT, "member_epoch", 2, 3, with_request("plain'")),
    known_code("Converted groups", _BEAT, "GROUP_ID_NOT_FOUND", "NONE", with_request("data'")),
    known_code(
        "Converted groups", "JoinGroup", "NONE", "UNKNOWN_MEMBER_ID", with_request("'stranger'")
    ),
]


class Converted(Connection):
    """For a group that was converted in generation 1. Our later epochs are Kafka's plus one."""

    def _send(self, side, api, version, fields):
        super()._send(side, api, version, _shifted(fields, 1) if side == OURS else fields)

    def _receive(self, side):
        response = super()._receive(side)
        return _shifted(response, -1) if side == OURS else response


def _shifted(value, step, field=""):
    if isinstance(value, dict):
        return {name: _shifted(each, step, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_shifted(each, step) for each in value]
    return value + step if field in _EPOCHS and value > 1 else value


class Member:
    """It asks for `range`, which gives the same assignments on both sides."""

    def __init__(self, group, topics, static=False):
        self.run, self.group, self.topics = group.run, group, topics
        self.id = self.run.name()
        self.instance_id = self.id if static else None
        self.epoch, self.owned = 0, []
        self.ask = self.run.connect(self.id, group.kind).ask

    def send(self, since=0, **fields):
        who = {"member_id": self.id, "member_epoch": self.epoch, "instance_id": self.instance_id}
        version = self.run.version("ConsumerGroupHeartbeat", since)
        return self.ask(
            "ConsumerGroupHeartbeat", version, **{"group_id": self.group.name, **who, **fields}
        )

    @property
    def everything(self):
        return {
            "rebalance_timeout_ms": 300_000,
            "subscribed_topic_names": self.topics,
            "server_assignor": "range",
            "topic_partitions": self.owned,
        }

    def beat(self, **fields):
        response = self.send(**fields)
        assert response["error_code"] == "NONE", response
        self.id, self.epoch = response["member_id"], response["member_epoch"]
        if response["assignment"]:
            self.owned = response["assignment"]["topic_partitions"]

    def join(self, **fields):
        self.epoch, self.owned = 0, []
        self.beat(**self.everything | fields)
        return self

    def acknowledge(self):
        self.beat(topic_partitions=self.owned)


class Group:
    def __init__(self, run, suffix="", kind=Connection):
        self.run, self.name, self.members, self.kind = run, run.name() + suffix, [], kind
        self.ask = run.connect(kind=kind).ask

    def add(self, topics, static=False, **fields):
        self.members.append(member := Member(self, topics, static).join(**fields))
        return member

    def remove(self, member):
        self.members.remove(member)
        member.send(member_epoch=LEAVING)

    def converge(self):
        for member in self.members * 3:
            member.acknowledge()

    def describe(self):
        names = [self.name]
        self.ask("ConsumerGroupDescribe", group_ids=names, include_authorized_operations=True)

    def listed(self, **filters):
        self.run.ask("ListGroups", 5, listing=self.name, **filters)


def changing_group(run):
    topics, group, pick = [run.topic(6)[0], run.topic(3)[0]], Group(run), run.random.choice
    group.add(topics)
    group.add(topics, static=True)
    group.add(topics)
    moves = ["acknowledge"] * 10 + ["idle", "full", "join", "commit"] * 3
    for move in run.shuffled(*moves, "leave", "rejoin", "restart", "subscribe", "grow"):
        member = pick(group.members)
        if move == "acknowledge":
            member.acknowledge()
        elif move in ("idle", "full"):
            member.beat(**member.everything if move == "full" else {})
        elif move == "join":
            group.add(topics, static=pick([False, True]))
        elif move == "leave":
            group.remove(member)
        elif move == "rejoin" and not member.instance_id:
            member.join()
        elif move == "restart" and member.instance_id:
            member.send(member_epoch=AWAY)
            group.describe()
            member.id = run.name()
            member.join()
        elif move == "subscribe":
            group.converge()  # See `change_while_revoking`.
            member.topics = [topics[0], run.name()]
            member.beat(subscribed_topic_names=member.topics)
        elif move == "grow":
            group.converge()
            run.ask(
                "CreatePartitions", topics=[{"name": topics[1], "count": 5, "assignments": None}]
            )
            next(each for each in group.members if each.topics == topics).acknowledge()
        elif move == "commit":
            commits(member, topics[0])
        group.describe()
    for member in run.shuffled(*group.members):
        group.remove(member)
    group.describe()
    group.listed(types_filter=["Consumer"], states_filter=["Empty"])
    run.ask("DeleteGroups", groups_names=[group.name])
    group.describe()


def commits(member, topic):
    run, name = member.run, member.group.name
    producer = Producer(run, joins=run.random.random() < 0.5).init()
    who = [(member.id, member.epoch + step) for step in (0, -1, 1)]
    for member_id, epoch in run.shuffled(*who, ("stranger", member.epoch), ("", -1)):
        offset = {"partition_index": run.random.randrange(3), "committed_offset": epoch + 5}
        fields = {"member_id": member_id, "generation_id_or_member_epoch": epoch}
        commit(run, name, topic, offset, since=run.random.choice([0, 9, 9]), **fields)
        asked = {"group_id": name, "member_id": member_id or None, "member_epoch": epoch}
        run.ask("OffsetFetch", run.version("OffsetFetch", 9), groups=[asked | {"topics": None}])
        producer.commit(name, topic, offset, since=3, member_id=member_id, generation_id=epoch)
    producer.end(False)


def refusals(run):
    topic, group = run.topic(3)[0], Group(run)
    member = group.add([topic], static=True)
    group.converge()
    newcomer = Member(group, [topic])
    for fields in run.shuffled(
        {"group_id": ""},
        {"member_id": "", "since": 1},
        {"member_epoch": -3},
        {"member_epoch": AWAY},
        {"member_epoch": LEAVING},
        {"member_epoch": 1},
        {"member_epoch": 1, "group_id": run.name()},
        {"member_epoch": LEAVING, "group_id": run.name()},
        {"instance_id": ""},
        {"instance_id": member.instance_id},
        {"instance_id": member.instance_id, "member_epoch": member.epoch},
        {"instance_id": member.instance_id, "member_epoch": AWAY},
        {"instance_id": "stranger", "member_epoch": member.epoch},
        {"rack_id": ""},
        {"rebalance_timeout_ms": -1},
        {"subscribed_topic_names": None},
        {"subscribed_topic_regex": "(", "since": 1},
        {"server_assignor": "nope"},
        {"topic_partitions": None},
        {"topic_partitions": member.owned},
    ):
        newcomer.send(**newcomer.everything | fields)
    for fields in ({"member_epoch": member.epoch + 1}, {"instance_id": "stranger"}):
        member.send(**fields)
    commits(member, topic)
    forget(run, group.name, topic, 0)
    run.ask("DeleteGroups", groups_names=[group.name])
    for since, up_to in ((0, 5), (6, 99)):
        run.ask("DescribeGroups", run.version("DescribeGroups", since, up_to), groups=[group.name])
    run.ask("ConsumerGroupDescribe", group_ids=[group.name, run.name()])
    group.listed(states_filter=["stable"])
    leavers = [{"group_instance_id": name} for name in ("stranger", member.instance_id)]
    run.ask("LeaveGroup", run.version("LeaveGroup", 3), group_id=group.name, members=leavers)
    member.send()
    group.describe()


def lone_member(run):
    """With the default assignor, and an id that the broker makes up. Its topics come and go."""
    topic, group = run.topic(2)[0], Group(run)
    member = Member(group, [topic, late := f"{run.prefix}-late"])
    fields = member.everything | {"server_assignor": None, "rack_id": "a"}
    joined = member.ask("ConsumerGroupHeartbeat", 0, group_id=group.name, **fields)
    member.id, member.epoch = joined["member_id"], joined["member_epoch"]
    member.owned = joined["assignment"]["topic_partitions"]
    group.members.append(member)
    run.ask(
        "CreateTopics", 7, topics=[{"name": late, "num_partitions": 2, "replication_factor": 1}]
    )
    group.converge()
    group.describe()
    run.ask("DeleteTopics", 5, topic_names=[topic])
    group.converge()
    group.describe()
    group.remove(member)


def repeated_join(run):
    member = Group(run, "repeated").add([run.topic()[0]], static=True)
    member.send(**member.everything | {"member_epoch": 0, "topic_partitions": []})


def pattern(run):
    group = Group(run, "pattern")
    run.topic(2, suffix="match")
    run.topic(suffix="match-too-long")
    member, regex = Member(group, None), f"{run.prefix}-[0-9]+match"
    until(lambda: member.join(since=1, subscribed_topic_regex=regex).owned, ignoring=())


def change_while_revoking(run):
    topics, group = [run.topic(2)[0], run.topic(2)[0]], Group(run, "revoking")
    member = group.add(topics)
    for names in (topics[:1], []):
        member.send(subscribed_topic_names=names)


def growth_of_anothers_topic(run):
    topics, group = [run.topic()[0], run.topic()[0]], Group(run, "growing")
    bystander, _ = (group.add([topic]) for topic in topics)
    group.converge()
    run.ask("CreatePartitions", topics=[{"name": topics[1], "count": 2, "assignments": None}])
    bystander.send()


class Classic:
    """A member of the classic protocol, with an eager assignor."""

    def __init__(self, group, topic, user_data=None):
        self.run, self.group, self.topic, self.user_data = group.run, group, topic, user_data
        self.id, self.generation = "", -1

    def ask_to_join(self, **fields):
        offer = {"name": "range", "metadata": classic.subscription([self.topic])}
        timeouts = {"session_timeout_ms": 300_000, "rebalance_timeout_ms": 300_000}
        fields = {"member_id": self.id, "protocol_type": "consumer", "protocols": [offer], **fields}
        version = self.run.version("JoinGroup", 4)
        return self.group.ask("JoinGroup", version, group_id=self.group.name, **timeouts, **fields)

    def join(self):
        self.id = self.id or self.ask_to_join()["member_id"]
        self.generation = self.ask_to_join()["generation_id"]
        share = classic.assignment([(self.topic, 0), (self.topic, 1)], self.user_data)
        shares = [{"member_id": self.id, "assignment": share}]
        self.ask("SyncGroup", protocol_type="consumer", protocol_name="range", assignments=shares)
        return self

    def ask(self, api, **fields):
        who = {"member_id": self.id, "generation_id": self.generation}
        self.group.ask(api, group_id=self.group.name, **who, **fields)


def migration(run):
    """Both members are alone on their topics, since the order of their ids differs by side."""
    topics, group = [run.topic(2)[0], run.topic(2)[0]], Group(run, "migrating", Converted)
    old = Classic(group, topics[0]).join()
    group.describe()
    new = group.add(topics[1:])
    for _ in range(2):
        group.describe()
        group.listed(states_filter=["Reconciling", "Stable"])
        old.ask("Heartbeat")
        who = {"member_id": old.id, "generation_id_or_member_epoch": old.generation}
        offsets = [{**run.named(topics[0]), "partitions": [{"committed_offset": 1}]}]
        group.ask("OffsetCommit", group_id=group.name, topics=offsets, **who)
        old.join()
    Classic(group, topics[0]).ask_to_join(protocol_type="connect")
    group.remove(new)
    group.listed(types_filter=["classic"])
    old.ask("Heartbeat")
    old.join()
    group.listed(types_filter=["classic"])
    group.ask("DescribeGroups", groups=[group.name])


def odd_migrations(run):
    topic = run.topic(2)[0]
    for suffix, user_data in (("plain", None), ("data", b"mine")):
        group = Group(run, suffix)
        Classic(group, topic, user_data).join()
        newcomer = Member(group, [run.name()])
        newcomer.send(**newcomer.everything)
    group = Group(run, "uninvited")
    group.add([topic])
    Classic(group, topic).ask_to_join(member_id="stranger")


def play(run):
    steps = changing_group, refusals, lone_member, repeated_join, pattern, change_while_revoking
    for step in run.shuffled(*steps, growth_of_anothers_topic, migration, odd_migrations):
        step(run)
