"""Seeded histories of one group, whose members of both kinds come, go, crash and miss responses.

Each client is a generator that follows its protocol, and yields wherever others may act. What the
clients believe they own is checked after every move, and what the group says is not consulted.
"""

import itertools
import random
from collections import Counter

import msgspec
import pytest

from lakestream.api.overview import GroupState
from lakestream.groups import consumer, mixed
from lakestream.groups.classic import Group, GroupError, GroupErrorCode, Member
from lakestream.groups.consumer import AWAY, JOINING, LEAVING, ConsumerGroup, Heartbeat
from tests.support import consumer_groups as wire
from tests.support.consumer_groups import Topics

TICK_MS, SESSION_MS, REBALANCE_MS = 250, 15_000, 300_000
NAMES = "a", "b", "c"


class World:
    def __init__(self, seed):
        self.random, self.group, self.now = random.Random(seed), Group(), 0
        self.topics, self.clients, self.ids = Topics(a=5, b=3), [], itertools.count()
        self.cooperative, self.assignor = seed % 2, ("uniform", "range")[seed // 2 % 2]
        self.loss, self.heard, self.seen = 0.1, {}, Counter()
        self.resting = []  # Instance ids of static members that have stopped.

    def step(self, act):
        """As one transaction does. A refused step must change nothing."""
        stored = msgspec.msgpack.encode(self.group)
        group = msgspec.msgpack.decode(stored, type=type(self.group))
        try:
            after = act(group)
        except GroupError:
            assert msgspec.msgpack.encode(group) == stored
            raise
        after = mixed.settled(after if isinstance(after, mixed.AnyGroup) else group, self.now)
        if self.group.members and after.members and type(after) is not type(self.group):
            self.seen[type(after)] += 1
        self.group = after

    def lost(self):
        return self.random.random() < self.loss

    def tick(self):
        self.now += TICK_MS
        for client in self.random.sample(self.clients, len(self.clients)):
            if self.random.random() < 0.7:
                client.move()
                owners = Counter(each for other in self.clients for each in other.owned)
                assert max(owners.values(), default=1) == 1, f"two owners: {owners}"
        if self.now % 2000 == 0 and self.group.state is not GroupState.DEAD:
            expelled = []
            self.step(lambda group: expelled.extend(group.advance(self.now, self.heard, 0)))
            assert not {client.id for client in self.clients} & set(expelled)

    def disturb(self, kind):
        choice, client = self.random.random(), self.random.choice(self.clients or [None])
        if choice < 0.4 and len(self.clients) < 6:
            fresh = f"instance-{next(self.ids)}" if self.random.random() < 0.3 else None
            self.clients.append(kind(self, self.resting.pop() if self.resting else fresh))
        elif choice < 0.7 and client:
            self.stop(client, crash=choice < 0.47)
        elif choice < 0.85 and client:
            client.subscribe()
        elif choice < 0.97:
            self.topics.grow(self.random.choice(NAMES), 1)
        else:
            self.topics.delete("c")

    def stop(self, client, crash=False):
        self.clients.remove(client)
        if not crash and client.id in self.group.members:
            client.leave()
            self.resting += filter(None, [client.instance])

    def converged(self):
        owned = {each for client in self.clients for each in client.owned}
        wanted = {each for client in self.clients for each in client.wanted()}
        rightful = all(client.owned <= client.wanted() for client in self.clients)
        present = self.group.members.keys() == {client.id for client in self.clients}
        kind = ConsumerGroup if any(isinstance(c, Modern) for c in self.clients) else Group
        stable = self.group.state is GroupState.STABLE and isinstance(self.group, kind)
        return owned == wanted and rightful and present and stable


class Client:
    pattern = ""

    def __init__(self, world, instance):
        self.world, self.instance, self.id, self.owned = world, instance, "", set()
        self.subscribe()
        self.move = self.run().__next__

    def subscribe(self):
        chance = self.world.random
        self.names = tuple(sorted(chance.sample(NAMES, chance.choice([1, 2, 3, 3]))))
        self.changed = True

    def wanted(self):
        topics = self.world.topics.find(self.names, self.pattern)
        return {self.partition(topic, n) for topic in topics for n in range(len(topic.logs))}

    def partition(self, topic, index):
        return topic.name, index


class Modern(Client):
    def subscribe(self):
        super().subscribe()
        self.pattern = self.world.random.choice(["", "", "[bc]"])

    def leave(self):
        beat = Heartbeat(self.id, AWAY if self.instance else LEAVING, self.instance)
        self.world.step(lambda group: group.depart(beat, self.world.now))

    def run(self):
        world, epoch, told, by_id = self.world, JOINING, set(), {}
        self.id, reported = f"modern-{next(world.ids)}", None
        while True:
            beat, full = Heartbeat(self.id, epoch, self.instance), self.changed
            if full or reported != told:
                beat = beat._replace(owned=[(by_id[name], [n]) for name, n in self.owned])
            if full:
                asked = {"names": self.names, "pattern": self.pattern, "assignor": world.assignor}
                beat = beat._replace(rebalance_timeout_ms=REBALANCE_MS, **asked)
            self.changed, reported = False, set(self.owned)
            before = self.assigned()
            try:
                world.step(lambda group, beat=beat: self.take(group, beat))
            except GroupError as error:
                assert error.code is GroupErrorCode.FENCED_MEMBER_EPOCH
                self.owned, told, epoch, self.changed = set(), set(), JOINING, True
                continue
            assigned, next_epoch = self.assigned(), world.group.members[self.id].epoch
            yield
            if world.lost():
                self.changed = True
                continue
            epoch = next_epoch
            if full or assigned != before:
                by_id |= {topic.name: topic.id for topic, _ in assigned}
                told = {(topic.name, n) for topic, indexes in assigned for n in indexes}
                reported = None
            self.owned |= told
            if world.random.random() < 0.5:  # Giving up takes a while, and heartbeats go on.
                self.owned &= told

    def assigned(self):
        group = self.world.group
        known = isinstance(group, ConsumerGroup) and self.id in group.members
        return group.partitions_of(group.members[self.id].assigned) if known else []

    def take(self, group, beat):
        world = self.world
        if beat.epoch == JOINING:
            group = mixed.as_consumer(group, "default", world.topics, world.now)
        group.heartbeat(beat, world.topics, world.now)
        return group


class Classic(Client):
    generation = -1

    def leave(self):
        if not self.instance:
            self.world.step(lambda group: group.leave([(self.id, None)], self.world.now))

    def run(self):
        while True:
            try:
                yield from self.rebalance()
            except GroupError as error:
                assert error.code is GroupErrorCode.REBALANCE_IN_PROGRESS
            yield

    def rebalance(self):
        world = self.world
        if not world.cooperative:
            self.owned = set()
        self.changed = False
        if not (yield from self.join()) or world.lost():
            return
        group, version = world.group, world.topics.version
        leads = isinstance(group, Group) and group.leader == self.id
        in_mixed = isinstance(group, ConsumerGroup)
        self.generation = group.members[self.id].epoch if in_mixed else group.generation
        shares = self.assign(group) if leads else {}
        yield
        given = wire.read_assignment((yield from self.sync(shares)))
        yield
        if world.lost():
            return
        revoked, self.owned = self.owned - given, given
        while not (revoked or self.changed or (leads and version != world.topics.version)):
            yield
            self.heartbeat()

    def join(self):
        world, is_new = self.world, not self.id
        self.id = self.id or f"classic-{next(world.ids)}"
        offer = {"range": wire.subscription(self.names, self.owned, self.generation)}
        applicant = Member(self.instance, "", "", SESSION_MS, REBALANCE_MS, offer)

        def act(group):
            group = mixed.as_classic(group)
            if isinstance(group, ConsumerGroup):
                mixed.join(group, self.id, is_new, applicant, "consumer", world.topics, world.now)
            else:
                (group.join_new if is_new else group.join)(
                    self.id, applicant, "consumer", world.now
                )
            return group

        world.step(act)
        while world.group.state is GroupState.PREPARING and world.group.members[self.id].parked:
            yield
            if isinstance(world.group, ConsumerGroup):
                return False
        return world.group.state is not GroupState.PREPARING

    def sync(self, shares):
        world, who, given = self.world, (self.id, self.instance, self.generation), []
        try:
            if isinstance(world.group, ConsumerGroup):
                world.step(
                    lambda group: given.append(mixed.sync(group, who, None, None, world.now))
                )
                return given[0]
            world.step(lambda group: group.sync(*who, shares, world.now))
        except GroupError as error:
            if error.code is GroupErrorCode.ILLEGAL_GENERATION:
                pytest.fail("a live member's generation was refused")
            raise
        while isinstance(world.group, Group):
            if (share := world.group.assignment_of(*who)) is not None:
                return share
            yield
        raise GroupError(GroupErrorCode.REBALANCE_IN_PROGRESS)

    def heartbeat(self):
        world, who = self.world, (self.id, self.instance, self.generation)
        world.heard[self.id] = world.now
        if isinstance(world.group, Group):
            assert self.generation == world.group.generation
            must_join = [world.group.state is GroupState.PREPARING]
        else:
            must_join = []
            world.step(lambda g: must_join.append(mixed.heartbeat(g, who, world.topics, world.now)))
        if must_join[0]:
            raise GroupError(GroupErrorCode.REBALANCE_IN_PROGRESS)

    def assign(self, group):
        """Round robin. A partition that another member still owns waits for the next round."""
        offers = {i: wire.read_subscription(m.protocols["range"]) for i, m in group.members.items()}
        shares = {member_id: set() for member_id in offers}
        for name, topic in self.world.topics.by_name.items():
            takers = sorted(i for i, (names, _) in offers.items() if name in names)
            for index, taker in zip(range(len(topic.logs)), itertools.cycle(takers), strict=False):
                if not any((name, index) in o for i, (_, o) in offers.items() if i != taker):
                    shares[taker].add((name, index))
        return {member_id: wire.assignment(share) for member_id, share in shares.items()}


def live_through(seed):
    world = World(seed)
    for kinds in [Classic], [Classic, Modern], [Modern], [Classic]:
        world.loss = 0.1
        for _ in range(60):
            if world.random.random() < 0.3:
                world.disturb(world.random.choice(kinds))
            world.tick()
        world.clients.append(kinds[-1](world, None))
        world.tick()
        for client in [each for each in world.clients if type(each) not in kinds]:
            world.stop(client)
        world.loss = 0
        for _ in range(1000):
            world.tick()
            if world.converged():
                break
        assert world.converged()
    return world.seen


@pytest.fixture(autouse=True)
def short_sessions(monkeypatch):
    monkeypatch.setattr(consumer, "SESSION_TIMEOUT_MS", SESSION_MS)


@pytest.mark.parametrize("seed", [*range(12), 245, 349])  # The last two recreate a topic in use.
def test_no_partition_ever_has_two_owners_and_every_group_converges(seed):
    conversions = live_through(seed)
    assert conversions[ConsumerGroup] and conversions[Group]


def test_the_simulation_notices_a_partition_that_is_handed_on_too_soon(monkeypatch):
    reconcile = ConsumerGroup._reconcile
    monkeypatch.setattr(
        ConsumerGroup,
        "_reconcile",
        lambda g, m, owned, held, now: reconcile(g, m, set(), held, now),
    )
    with pytest.raises(AssertionError, match="two owners"):
        live_through(0)
