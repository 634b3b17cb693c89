"""Lets a live group move from classic members to those of the consumer protocol, and back.

The first member of the consumer protocol converts the group. Classic members stay in it: a
JoinGroup reports what they own, a SyncGroup fetches their assignment, a Heartbeat tells them when
to join again, and their generation is their epoch. None of them leads. The group converts back once
only classic members are left. These rules are as pure as the two state machines that they connect.
"""

import msgspec

from lakestream.api.overview import GroupState
from lakestream.groups import classic, embedded
from lakestream.groups.classic import Group, GroupError, GroupErrorCode, Member
from lakestream.groups.consumer import AWAY, JOINING, ConsumerGroup, ConsumerMember
from lakestream.groups.subscriptions import TopicSource

AnyGroup = Group | ConsumerGroup

# What these add to an assignment can be lost. Any other assignor's, such as Streams', cannot.
_PLAIN_ASSIGNORS = {"range", "roundrobin", "sticky", "cooperative-sticky"}


def as_consumer(group: AnyGroup, namespace: str, source: TopicSource, now: int) -> ConsumerGroup:
    """Returns the group for a member of the consumer protocol to join. `group` is left as it is.

    `source` shows every topic. A classic member's own access applies from its next request.
    """
    if isinstance(group, ConsumerGroup):
        return group
    if not group.members:
        return ConsumerGroup(group.namespace or namespace)
    if group.protocol_type != embedded.PROTOCOL_TYPE:
        raise _stays_classic(f"its protocol type is {group.protocol_type!r}")
    try:
        offers = {i: _subscription(member.protocols) for i, member in group.members.items()}
        given = {i: embedded.read_assignment(m.assignment) for i, m in group.members.items()}
    except ValueError:
        raise _stays_classic("a member's subscription or assignment is malformed") from None
    if group.protocol not in _PLAIN_ASSIGNORS and any(extra for _, extra in given.values()):
        raise _stays_classic(f"its assignor {group.protocol!r} gives members data of its own")

    converted = ConsumerGroup(group.namespace, invited=dict(group.invited))
    for member_id, old in group.members.items():
        member = _updated(ConsumerMember(old.instance_id), old, offers[member_id].rack, now)
        member.epoch = member.previous_epoch = group.generation
        converted.admit(member_id, member, offers[member_id].topics, "", source, replaces=None)
    # A cooperative member reads on in what it owned when it joined, whatever it was assigned since.
    newest_first = sorted(offers, key=lambda member_id: -offers[member_id].generation)
    claims = [(i, partitions) for i, (partitions, _) in given.items()]
    claims += [(i, offers[i].owned) for i in newest_first]
    topics = {t.name: t for t in source.find([*{name for _, c in claims for name in c}], "")}
    converted.topics |= {topic.id: topic for topic in topics.values()}
    taken = {-1}
    for member_id, claim in claims:
        logs = converted.logs_of((topics[name].id, claim[name]) for name in claim.keys() & topics)
        member, logs = converted.members[member_id], logs - taken
        member.target += sorted(logs)
        member.assigned |= dict.fromkeys(sorted(logs), group.generation)
        taken |= logs
    converted.assignment_epoch = group.generation
    converted.epoch = group.generation + 1  # Every classic member joins again.
    return converted


def as_classic(group: AnyGroup) -> AnyGroup:
    """Returns the group for a classic member to join: an empty one becomes classic."""
    if isinstance(group, ConsumerGroup) and not group.members:
        return Group(group.namespace, GroupState.EMPTY, invited=dict(group.invited))
    return group


def settled(group: AnyGroup, now: int) -> AnyGroup:
    """Ends a transaction's steps, and returns the group, which may have become classic again.

    That waits until all members have one epoch, which becomes the generation. A member with any
    other would lose its partitions without a chance to commit.
    """
    if isinstance(group, Group):
        return group
    group.settle(now)
    members = group.members.values()
    epochs = {member.epoch for member in members}
    if len(epochs) != 1 or not all(m.is_classic and m.synced and not m.revoking for m in members):
        return group
    converted = Group(group.namespace, GroupState.PREPARING, epochs.pop(), embedded.PROTOCOL_TYPE)
    converted.invited, converted.assigned, converted.phase_started_at = group.invited, True, now
    for member_id, m in group.members.items():
        timeouts = m.session_timeout_ms, m.rebalance_timeout_ms
        member = Member(m.instance_id, m.client_id, m.client_host, *timeouts, m.protocols or {})
        member.heard_at, member.synced, member.assignment = now, True, _assignment(group, m)
        converted.members[member_id] = member
    converted.protocol = converted.vote()
    return converted


def invite(group: ConsumerGroup, new_id: str, applicant: Member, kind: str, now: int) -> None:
    """Reserves an id for a classic member. `kind` is its protocol type."""
    _check_join(group, new_id, applicant, kind)
    if len(group.members) + len(group.invited) >= classic.MAX_MEMBERS:
        raise GroupError(GroupErrorCode.GROUP_MAX_SIZE_REACHED)
    group.invited[new_id] = now + applicant.session_timeout_ms


def join(
    group: ConsumerGroup,
    member_id: str,
    is_new: bool,
    applicant: Member,
    kind: str,
    source: TopicSource,
    now: int,
) -> None:
    """Takes a JoinGroup. If the id `is_new`, a static member replaces its instance id's holder."""
    old_id = member_id
    if is_new:
        old_id = group.holder_of(applicant.instance_id) or member_id
    elif member_id not in group.invited or applicant.instance_id is not None:
        classic_member(group, member_id, applicant.instance_id)
    offer = _check_join(group, old_id, applicant, kind)
    old = group.members.get(old_id) or ConsumerMember(applicant.instance_id)
    member = _updated(old, applicant, offer.rack, now)
    member.synced, member.asked_at = False, now
    if is_new:
        member.epoch = member.previous_epoch = JOINING
    group.admit(member_id, member, offer.topics, "", source, replaces=old_id)
    group.invited.pop(member_id, None)
    named = (topic for topic in group.topics.values() if topic.name in offer.owned)
    owned = group.logs_of((topic.id, offer.owned[topic.name]) for topic in named)
    group.reports[member_id] = set() if is_new else owned


def sync(
    group: ConsumerGroup,
    who: tuple[str, str | None, int],
    kind: str | None,
    protocol: str | None,
    now: int,
) -> bytes:
    """Takes a SyncGroup from a member id, instance id and generation. Returns the assignment."""
    member = _in_generation(group, *who)
    if kind not in (None, embedded.PROTOCOL_TYPE) or protocol not in (None, protocol_of(member)):
        raise GroupError(GroupErrorCode.INCONSISTENT_GROUP_PROTOCOL)
    # One that must revoke learns that from this response, and joins again by itself.
    if who[0] in group.reports or (_is_behind(group, member) and not member.revoking):
        raise GroupError(GroupErrorCode.REBALANCE_IN_PROGRESS)
    member.heard_at, member.synced, member.asked_at = now, True, None
    group.note_progress(member)
    return _assignment(group, member)


def heartbeat(
    group: ConsumerGroup, who: tuple[str, str | None, int], source: TopicSource, now: int
) -> bool:
    """Takes a classic Heartbeat, and says whether the member must join again."""
    member = msgspec.structs.replace(_in_generation(group, *who), heard_at=now)
    group.admit(who[0], member, group.subscription_of(member).names, "", source, replaces=who[0])
    group.note_progress(member)
    must_join = _is_behind(group, member) or member.may_gain
    if must_join and member.asked_at is None:
        member.asked_at = now
    return must_join


def classic_member(group: ConsumerGroup, member_id: str, instance_id: str | None) -> ConsumerMember:
    member = group.member(member_id, instance_id)
    if not member.is_classic:
        raise GroupError(GroupErrorCode.UNKNOWN_MEMBER_ID)
    return member


def protocol_of(member: ConsumerMember) -> str:
    """The assignor that a classic member is told of, though the group's own does the work."""
    return next(iter(member.protocols or ()))


def _is_behind(group: ConsumerGroup, member: ConsumerMember) -> bool:
    """Whether it has a newer target, or must join to have one computed as nobody else will."""
    if member.epoch < group.assignment_epoch:
        return True
    members = group.members.values()
    return member.epoch < group.epoch and all(m.is_classic or m.epoch == AWAY for m in members)


def _in_generation(
    group: ConsumerGroup, member_id: str, instance_id: str | None, generation: int
) -> ConsumerMember:
    member = classic_member(group, member_id, instance_id)
    if generation != member.epoch:
        raise GroupError(GroupErrorCode.ILLEGAL_GENERATION)
    return member


def _check_join(
    group: ConsumerGroup, member_id: str, applicant: Member, kind: str
) -> embedded.ClassicSubscription:
    """Classic members must share an assignor, as they will need one when the group is theirs."""
    others = [m.protocols for i, m in group.members.items() if m.protocols and i != member_id]
    classic.check_offer(applicant, others, kind == embedded.PROTOCOL_TYPE)
    if applicant.size > classic.MAX_GROUP_BYTES:
        raise GroupError(GroupErrorCode.GROUP_MAX_SIZE_REACHED)
    try:
        return _subscription(applicant.protocols)
    except ValueError:
        raise GroupError(GroupErrorCode.INCONSISTENT_GROUP_PROTOCOL) from None


def _updated(old: ConsumerMember, new: Member, rack: str | None, now: int) -> ConsumerMember:
    return msgspec.structs.replace(
        old,
        rack=rack,
        client_id=new.client_id,
        client_host=new.client_host,
        session_timeout_ms=new.session_timeout_ms,
        rebalance_timeout_ms=new.rebalance_timeout_ms,
        assignor=None,
        heard_at=now,
        protocols=new.protocols,
    )


def _subscription(protocols: dict[str, bytes]) -> embedded.ClassicSubscription:
    return embedded.read_subscription(next(iter(protocols.values())))


def _assignment(group: ConsumerGroup, member: ConsumerMember) -> bytes:
    partitions = {topic.name: indexes for topic, indexes in group.partitions_of(member.assigned)}
    return embedded.write_assignment(_subscription(member.protocols or {}).version, partitions)


def _stays_classic(reason: str) -> GroupError:
    why = f"the group is classic, and cannot change while it has members: {reason}"
    return GroupError(GroupErrorCode.GROUP_ID_NOT_FOUND, why)
