"""Defines a group of Kafka's consumer protocol (KIP-848), as a state machine without I/O.

Each change of members or topics raises the group's *epoch*, for which an assignor computes every
member's *target*. A member moves there with its own heartbeats, and waits for nobody else's:

    revoking: it keeps its epoch until it reports that it has given up what it must
    then:     it takes the group's epoch, and each partition of its target once that is free

A partition is known by its log id. Times are in milliseconds. The field names of `ConsumerGroup`
and its members are stored. `mixed.py` has the rules for classic members. Invariants:

- At most one member *holds* a partition: has it assigned, or is revoking it.
- A refused step changes nothing. `settle` follows the steps of a transaction, so that many joins
  cost one assignment, and only then does the group have the responses to them.
- A member's `epoch` and `digest` change only when it is heard from.
- Only `advance` acts on the passing of time.
"""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from lakestream.api.overview import GroupState
from lakestream.groups import assignors, classic, embedded, subscriptions
from lakestream.groups.classic import GroupError, GroupErrorCode, unknown_member_error
from lakestream.groups.holdings import Holdings
from lakestream.groups.subscriptions import Subscription, Topic, TopicSource

# The defaults of a group's configs.
HEARTBEAT_INTERVAL_MS = 5_000
SESSION_TIMEOUT_MS = 45_000
MAX_SUBSCRIBED_TOPICS = 1_000_000  # Of a group, where a topic counts once for each subscriber.
# The epochs with which a member joins, leaves, and leaves to come back as the same static member.
JOINING, LEAVING, AWAY = 0, -1, -2

_NOTHING = Subscription()

Owned = Iterable[tuple[bytes, Sequence[int]]]  # Partition numbers, by topic id.


class Timing(NamedTuple):
    """How long a member may be silent, and how often it is told to send a heartbeat."""

    session_timeout_ms: int
    heartbeat_interval_ms: int


class Heartbeat(NamedTuple):
    """One ConsumerGroupHeartbeat request. None stands for what has not changed."""

    member_id: str
    epoch: int
    instance_id: str | None = None
    rack: str | None = None
    rebalance_timeout_ms: int | None = None
    names: tuple[str, ...] | None = None  # Sorted.
    pattern: str | None = None
    assignor: str | None = None
    owned: Owned | None = None
    client_id: str = ""
    client_host: str = ""


class ConsumerMember(msgspec.Struct, omit_defaults=True):
    """One member. `assigned` and `revoking` give the epoch in which it got each partition."""

    instance_id: str | None = None
    rack: str | None = None
    client_id: str = ""
    client_host: str = ""
    session_timeout_ms: int = 0
    rebalance_timeout_ms: int = 0
    assignor: str | None = None
    subscription: int | None = None  # A key of the group's subscriptions.
    epoch: int = JOINING
    previous_epoch: int = JOINING
    target: list[int] = []
    assigned: dict[int, int] = {}
    revoking: dict[int, int] = {}
    heard_at: int = 0
    asked_at: int | None = None  # Since when it has owed a revocation, a JoinGroup or a SyncGroup.
    digest: int | None = None  # Its subscription's, if it had reached its target when last heard.
    # Only for a member that speaks the classic protocol:
    protocols: dict[str, bytes] | None = None
    synced: bool = True
    may_gain: bool = False  # All that its target still lacks is free.

    @property
    def is_classic(self) -> bool:
        return self.protocols is not None

    @property
    def size(self) -> int:
        offers = sum(len(name) + len(data) for name, data in (self.protocols or {}).items())
        return offers + len(self.client_id) + len(self.instance_id or "") + len(self.rack or "")

    def has_held_since(self, epoch: int, logs: Iterable[int]) -> bool:
        held = self.assigned | self.revoking
        return all(log in held and held[log] <= epoch for log in logs)


class ConsumerGroup(msgspec.Struct, dict=True):
    """The whole state of a group that has, or last had, a member of the consumer protocol."""

    namespace: str
    epoch: int = 1
    assignment_epoch: int = 1  # The epoch of the members' targets.
    assignor: str = assignors.DEFAULT
    members: dict[str, ConsumerMember] = {}
    subscriptions: dict[int, Subscription] = {}
    topics: dict[bytes, Topic] = {}  # Those that a member subscribes to, or has a part of.
    invited: dict[str, int] = {}  # Ids handed out to classic members, and when each expires.
    reports: dict[str, set[int] | None] = {}  # What members say they own, until `settle`.
    heartbeat_interval_ms: int = HEARTBEAT_INTERVAL_MS

    @property
    def owner(self) -> str:
        return self.namespace

    @property
    def generation(self) -> int:
        return self.epoch

    @property
    def protocol_type(self) -> str:
        return embedded.PROTOCOL_TYPE

    @property
    def state(self) -> GroupState:
        if not self.members:
            return GroupState.EMPTY
        if self.assignment_epoch < self.epoch:
            return GroupState.ASSIGNING
        stable = all(map(self._has_target, self.members.values()))
        return GroupState.STABLE if stable else GroupState.RECONCILING

    def member(self, member_id: str, instance_id: str | None) -> ConsumerMember:
        member = self.members.get(member_id)
        if member is not None and instance_id in (None, member.instance_id):
            return member
        raise GroupError(unknown_member_error(self.holder_of(instance_id) is not None))

    def holder_of(self, instance_id: str | None) -> str | None:
        if instance_id is None:
            return None
        return next((i for i, m in self.members.items() if m.instance_id == instance_id), None)

    def subscription_of(self, member: ConsumerMember) -> Subscription:
        return _NOTHING if member.subscription is None else self.subscriptions[member.subscription]

    def heartbeat(self, beat: Heartbeat, source: TopicSource, now: int) -> None:
        """Takes the heartbeat of a member that joins or stays."""
        owned = None if beat.owned is None else self.logs_of(beat.owned)
        old_id = self._identify(beat, owned)
        old = self.members.get(old_id) or ConsumerMember()
        timeout = beat.rebalance_timeout_ms
        member = msgspec.structs.replace(
            old,
            instance_id=beat.instance_id or old.instance_id,
            rack=beat.rack or old.rack,
            client_id=beat.client_id,
            client_host=beat.client_host,
            session_timeout_ms=SESSION_TIMEOUT_MS,
            rebalance_timeout_ms=old.rebalance_timeout_ms if timeout is None else timeout,
            assignor=beat.assignor or old.assignor,
            heard_at=now,
            asked_at=old.asked_at if old.revoking else None,
            protocols=None,
            synced=True,
        )
        if old_id != beat.member_id or old.epoch == AWAY:
            member.epoch = member.previous_epoch = JOINING
        before = self.subscription_of(old)
        names = before.names if beat.names is None else beat.names
        pattern = before.pattern if beat.pattern is None else beat.pattern
        self.admit(beat.member_id, member, names, pattern, source, replaces=old_id)
        self.reports[beat.member_id] = owned

    def set_timing(self, timing: Timing) -> None:
        """Applies to the members that are about to get a response, and so learn the interval."""
        self.heartbeat_interval_ms = timing.heartbeat_interval_ms
        for member_id in self.reports:
            if (member := self.members.get(member_id)) and not member.is_classic:
                member.session_timeout_ms = timing.session_timeout_ms

    def depart(self, beat: Heartbeat, now: int) -> None:
        """Takes a member's last heartbeat. One that is `AWAY` keeps its place for a session."""
        member = self.member(beat.member_id, beat.instance_id)
        if beat.epoch == LEAVING or member.is_classic:
            self._remove([beat.member_id])
            return
        member.epoch, member.heard_at, member.asked_at, member.digest = AWAY, now, None, None
        member.assigned, member.revoking = dict.fromkeys(member.assigned, JOINING), {}
        self.reports.pop(beat.member_id, None)

    def leave(
        self, leavers: Sequence[tuple[str, str | None]], now: int
    ) -> list[GroupErrorCode | None]:
        """Takes a LeaveGroup, with which an administrator may remove a member of either kind."""
        gone, errors = classic.find_leavers(self.members, self.invited, leavers)
        self._remove(gone)
        return errors

    def admit(
        self,
        member_id: str,
        member: ConsumerMember,
        names: tuple[str, ...],
        pattern: str,
        source: TopicSource,
        replaces: str | None,
    ) -> None:
        """Stores a new or changed member, and brings its subscription up to date.

        `replaces` is the id that it had so far, or else its own. With None, no limit is checked.
        """
        key = subscriptions.key_of(source, names, pattern)
        before, shared = self.subscription_of(member), self.subscriptions.get(key)
        after, found = shared, list[Topic]()
        if after is None or after.version < source.version:
            after, found = subscriptions.resolve(source, names, pattern)
        changed = not after.asks_the_same(before) or not after.asks_the_same(shared or after)
        if replaces is not None:
            old = self.members.get(member_id)
            if changed or old is None or member.size > old.size or key != member.subscription:
                self._check_room((member_id, replaces), member, key, after)
            if replaces != member_id:
                del self.members[replaces]
                changed |= old is not None
        for topic in found:
            known = self.topics.setdefault(topic.id, topic)
            if len(topic.logs) > len(known.logs):
                self.topics[topic.id], changed = topic, True
        member.subscription = key
        self.members[member_id], self.subscriptions[key] = member, after
        self.epoch += changed

    def advance(self, now: int, heartbeats: Mapping[str, int], resumed_at: int) -> list[str]:
        """Acts on every deadline that has passed, and returns the members that it expelled.

        Timeouts start afresh at `resumed_at`, the end of the last outage.
        """
        self.invited = {i: expiry for i, expiry in self.invited.items() if expiry > now}
        expelled = []
        for member_id, member in self.members.items():
            heard_at = max(member.heard_at, heartbeats.get(member_id, 0), resumed_at)
            deadline = heard_at + member.session_timeout_ms
            if member.asked_at is not None:
                member.asked_at = max(member.asked_at, resumed_at)
                deadline = min(deadline, member.asked_at + member.rebalance_timeout_ms)
            if now >= deadline:
                expelled.append(member_id)
        self._remove(expelled)
        return expelled

    def settle(self, now: int) -> None:
        """Moves the members that were heard from, for which it computes a new epoch's targets."""
        votes = Counter(member.assignor for member in self.members.values() if member.assignor)
        assignor = max(assignors.ASSIGNORS, key=lambda name: votes[name])  # The default wins a tie.
        if self.members and assignor != self.assignor:
            self.epoch = max(self.epoch, self.assignment_epoch + 1)
        self.assignor = assignor
        if (self.reports or not self.members) and self.assignment_epoch < self.epoch:
            self._assign()
        logs = (log for m in self.members.values() for log in (*m.assigned, *m.revoking))
        held = Holdings(logs, self.topics.values())
        for member_id, owned in self.reports.items():
            if member := self.members.get(member_id):
                self._reconcile(member, owned, held, now)
                self.note_progress(member)
        self.reports = {}
        for member in self.members.values():
            if member.is_classic:
                lacking = set(member.target) - member.assigned.keys()
                member.may_gain = bool(lacking) and all(map(held.is_free, lacking))
        self._forget_unused(held.logs)

    def note_progress(self, member: ConsumerMember) -> None:
        """Records whether the member's heartbeats can now be answered without this state."""
        idle = member.synced and self._has_target(member)
        member.digest = self.subscription_of(member).digest if idle else None

    def due_at(self) -> int | None:
        """Returns when `advance` next has work, apart from session timeouts."""
        members = self.members.values()
        owed = [m.asked_at + m.rebalance_timeout_ms for m in members if m.asked_at is not None]
        return min([*owed, *self.invited.values()], default=None)

    def subscribed_topics(self) -> set[str]:
        named = {name for each in self.subscriptions.values() for name in each.names}
        found = (self.topics[i] for each in self.subscriptions.values() for i in each.topics)
        return named | {topic.name for topic in found}

    def logs_of(self, partitions: Owned) -> set[int]:
        """Translates partitions to log ids. One that the group does not know becomes -1."""
        found: set[int] = set()
        for topic_id, indexes in partitions:
            logs = topic.logs if (topic := self.topics.get(topic_id)) else ()
            found.update(logs[index] if 0 <= index < len(logs) else -1 for index in indexes)
        return found

    def partitions_of(self, logs: Iterable[int]) -> list[tuple[Topic, list[int]]]:
        """Translates log ids to topics and partition numbers."""
        if not self._places.keys() >= (wanted := set(logs)):
            del self._places
        found: dict[bytes, list[int]] = {}
        for topic_id, index in sorted(self._places[log] for log in wanted):
            found.setdefault(topic_id, []).append(index)
        return [(self.topics[topic_id], indexes) for topic_id, indexes in found.items()]

    @functools.cached_property
    def _places(self) -> dict[int, tuple[bytes, int]]:
        return {log: (t.id, n) for t in self.topics.values() for n, log in enumerate(t.logs)}

    def _identify(self, beat: Heartbeat, owned: set[int] | None) -> str:
        """Returns the id under which the group knows the sender. For a new member it is its own."""
        if beat.epoch == JOINING:
            old_id = self.holder_of(beat.instance_id) or beat.member_id
            # The same id is the same client, which repeats a join whose response it never got.
            if old_id != beat.member_id:
                holder = self.members[old_id]
                if holder.epoch != AWAY and not holder.is_classic:
                    why = f"member {old_id} has this instance id, and has not left"
                    raise GroupError(GroupErrorCode.UNRELEASED_INSTANCE_ID, why)
            return old_id
        member = self.member(beat.member_id, beat.instance_id)
        # It may have missed the response with its epoch, but must own nothing that it has lost.
        missed = beat.epoch == member.previous_epoch < member.epoch
        missed = missed and owned is not None and owned <= member.assigned.keys()
        if beat.epoch != member.epoch and not missed:
            why = f"its epoch is {member.epoch}, not {beat.epoch}: it must give up all and rejoin"
            raise GroupError(GroupErrorCode.FENCED_MEMBER_EPOCH, why)
        return beat.member_id

    def _check_room(
        self, ids: Collection[str], member: ConsumerMember, key: int, wanted: Subscription
    ) -> None:
        others = [each for i, each in self.members.items() if i not in ids]
        users = Counter([key, *(m.subscription for m in others if m.subscription is not None)])
        shared = [(wanted if k == key else self.subscriptions[k], n) for k, n in users.items()]
        size = sum(each.size for each in (member, *others)) + sum(s.size for s, _ in shared)
        invited = len(self.invited.keys() - ids)
        if len(others) + invited >= classic.MAX_MEMBERS and self.members.keys().isdisjoint(ids):
            why = f"a group has at most {classic.MAX_MEMBERS} members"
        elif size > classic.MAX_GROUP_BYTES:
            why = f"a group's subscriptions have at most {classic.MAX_GROUP_BYTES} bytes"
        elif sum(len(each.topics) * count for each, count in shared) > MAX_SUBSCRIBED_TOPICS:
            why = f"a group's members subscribe to at most {MAX_SUBSCRIBED_TOPICS} topics in all"
        else:
            return
        raise GroupError(GroupErrorCode.GROUP_MAX_SIZE_REACHED, why)

    def _remove(self, member_ids: Collection[str]) -> None:
        for member_id in member_ids:
            del self.members[member_id]
        self.epoch += bool(member_ids)

    def _assign(self) -> None:
        # Static members by instance id, so that a restart does not change their ranges.
        order = sorted(
            (m.instance_id is None, m.instance_id or i, i) for i, m in self.members.items()
        )
        members = [self.members[member_id] for *_, member_id in order]
        asking = [assignors.Subscriber(self.subscription_of(m).topics, m.target) for m in members]
        targets = assignors.ASSIGNORS[self.assignor](asking, self.topics)
        for member, target in zip(members, targets, strict=True):
            member.target = target
        self.assignment_epoch = self.epoch

    def _forget_unused(self, held: set[int]) -> None:
        keys = {member.subscription for member in self.members.values()}
        self.subscriptions = {key: s for key, s in self.subscriptions.items() if key in keys}
        wanted = {topic for each in self.subscriptions.values() for topic in each.topics}
        used = held.union(*(member.target for member in self.members.values()))
        self.topics = {
            i: t for i, t in self.topics.items() if i in wanted or not used.isdisjoint(t.logs)
        }

    def _has_target(self, member: ConsumerMember) -> bool:
        # In the group's epoch a member revokes nothing, and has only partitions of its target.
        return member.epoch == self.epoch and len(member.assigned) == len(member.target)

    def _reconcile(
        self, member: ConsumerMember, owned: set[int] | None, held: Holdings, now: int
    ) -> None:
        def still_owns(logs: Collection[int]) -> bool:
            return bool(logs) and (owned is None or not owned.isdisjoint(logs))

        if self._has_target(member) or still_owns(member.revoking):
            return
        target = set(member.target)
        lost = {log: epoch for log, epoch in member.assigned.items() if log not in target}
        member.assigned = {log: epoch for log, epoch in member.assigned.items() if log in target}
        held.logs.difference_update(member.revoking)
        member.previous_epoch = member.epoch
        if still_owns(lost):
            member.revoking, member.asked_at = lost, now
            return
        held.logs.difference_update(lost)
        member.epoch, member.revoking = self.epoch, {}
        member.assigned |= {log: self.epoch for log in member.target if held.is_free(log)}
        held.logs.update(member.assigned)
        if member.synced:
            member.asked_at = None
