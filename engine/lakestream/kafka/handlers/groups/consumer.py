"""Handles ConsumerGroupHeartbeat and ConsumerGroupDescribe, the requests of KIP-848.

A heartbeat without news shares the transaction of the classic ones. Any other is a step of its
group, whose rules are in `lakestream.groups.consumer`.

A response names the assignment when it has changed, and whenever the last response may have been
lost. librdkafka repeats a heartbeat that timed out as it was, without asking for the assignment.
It does so on a new connection, so the first response on each connection has the assignment.
"""

import math
import secrets
from collections.abc import Iterable

from lakestream.api.topics import topic_id_text
from lakestream.api.units import MIB
from lakestream.api.users import Operation
from lakestream.groups import mixed
from lakestream.groups.assignors import ASSIGNORS
from lakestream.groups.classic import (
    MAX_GROUP_BYTES,
    MAX_NAME_BYTES,
    GroupError,
    GroupErrorCode,
    authorize,
    is_name,
)
from lakestream.groups.consumer import AWAY, JOINING, LEAVING, ConsumerGroup, Heartbeat
from lakestream.groups.mixed import AnyGroup
from lakestream.groups.offsets import MemberIdentity
from lakestream.groups.topics import Unmatched
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.groups.checks import (
    authorized_operations,
    caller_of,
    check_name,
    outcome,
    topics_of,
)
from lakestream.kafka.handlers.groups.request_age import age_of_request
from lakestream.kafka.handlers.topic_view import cached_view
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError

# Bytes that a description holds for a member or a topic, and for a partition, besides their texts.
_ENTRY_BYTES, _PARTITION_BYTES = 300, 250
_MAX_DESCRIPTION_BYTES = 64 * MIB  # Each member repeats its subscription, which is stored once.


async def heartbeat(context: Context, request: Message, version: int) -> Response:
    name = request.group_id
    with outcome() as result:
        authorize(context.access, name, None)
        if request.subscribed_topic_names is not None or request.subscribed_topic_regex is not None:
            await context.broker.catalog.refresh()
            _require_topics(context, request.subscribed_topic_names or ())
        beat = _parse(context, request, version)
        if beat.epoch in (LEAVING, AWAY):
            return await _depart(context, name, beat)
        groups = context.broker.groups
        sender = hash((context.client.connection_id, name, beat.member_id))
        informed = groups.informed.pop(sender, False)
        response = await _if_idle(context, name, beat) if informed else None
        response = response or await _take(context, name, beat, informed)
        groups.informed[sender] = True
        return {"member_id": beat.member_id, **response}
    return {"error_code": result.code, "error_message": result.message}


def _require_topics(context: Context, names: Iterable[str]) -> None:
    view = cached_view(context)
    try:
        for name in names:
            view.require(name, view.catalog.topics.get(name))
    except KafkaError as error:
        raise GroupError(GroupErrorCode.TOPIC_AUTHORIZATION_FAILED, str(error)) from None


def _parse(context: Context, request: Message, version: int) -> Heartbeat:
    epoch, names, owned = (
        request.member_epoch,
        request.subscribed_topic_names,
        request.topic_partitions,
    )
    member_id, pattern = request.member_id, request.subscribed_topic_regex
    if not member_id and version == 0 and epoch == JOINING:  # Later, clients choose (KIP-1082).
        member_id = topic_id_text(secrets.token_bytes(16))
    texts = {
        "MemberId": member_id,
        "GroupId": request.group_id,
        "InstanceId": request.instance_id,
        "RackId": request.rack_id,
    }
    for field, text in texts.items():
        if text is not None and not (text.strip() and is_name(text)):
            raise _invalid(f"{field} must have 1 to {MAX_NAME_BYTES} bytes, and no NUL")
    if epoch < AWAY:
        raise _invalid(f"MemberEpoch cannot be {epoch}")
    if epoch == AWAY and request.instance_id is None:
        raise _invalid("only a member with an InstanceId can leave for a while")
    timeout = None if request.rebalance_timeout_ms == -1 else request.rebalance_timeout_ms
    if epoch == JOINING and (timeout is None or owned != [] or (names is None and pattern is None)):
        raise _invalid("a join needs RebalanceTimeoutMs, a subscription and empty TopicPartitions")
    assignor = request.server_assignor
    if assignor is not None and assignor not in ASSIGNORS:
        why = f"there is no assignor {assignor[:100]!r}; use {' or '.join(ASSIGNORS)}"
        raise GroupError(GroupErrorCode.UNSUPPORTED_ASSIGNOR, why)
    return Heartbeat(
        member_id,
        epoch,
        request.instance_id,
        request.rack_id,
        timeout,
        None if names is None else tuple(sorted(set(names))),
        pattern,
        assignor,
        None if owned is None else [(topic.topic_id, topic.partitions) for topic in owned],
        context.client.id,
        f"/{context.client.host}",
    )


def _invalid(why: str) -> GroupError:
    return GroupError(GroupErrorCode.INVALID_REQUEST, why)


def _consumer_group(group: AnyGroup) -> ConsumerGroup:
    if not isinstance(group, ConsumerGroup):
        why = "no group of the consumer protocol has this id"
        raise GroupError(GroupErrorCode.GROUP_ID_NOT_FOUND, why)
    return group


async def _depart(context: Context, name: str, beat: Heartbeat) -> Response:
    def step(group: AnyGroup, now: int) -> None:
        _consumer_group(group).depart(beat, now)

    await context.broker.groups.submit(context.access, name, step, lambda _: None)
    return {"member_id": beat.member_id, "member_epoch": beat.epoch}


async def _if_idle(context: Context, name: str, beat: Heartbeat) -> Response | None:
    """Answers without the group's lock, if neither the member nor the group has news.

    What a member owns is no news once it has its target.
    """
    news = beat.rack, beat.rebalance_timeout_ms, beat.names, beat.pattern, beat.assignor
    if any(each is not None for each in news):
        return None
    groups, who = context.broker.groups, (beat.member_id, beat.instance_id, beat.epoch)
    heard = await groups.heartbeat(MemberIdentity(context.access, name, *who, is_classic=False))
    if heard is None or heard.digest is None:
        return None
    if not await groups.subscriptions.is_current(heard.digest, topics_of(context)):
        return None
    return {"member_epoch": beat.epoch, "heartbeat_interval_ms": heard.heartbeat_interval_ms}


async def _take(context: Context, name: str, beat: Heartbeat, informed: bool) -> Response:
    access, groups, topics = context.access, context.broker.groups, topics_of(context)
    age = age_of_request(context.client.socket)
    before: set[int] = set()

    def step(group: AnyGroup, now: int) -> AnyGroup:
        nonlocal before
        # The client has gone on through another broker, so what it said it owns is out of date.
        if math.isinf(age()):
            raise GroupError(GroupErrorCode.NOT_COORDINATOR)
        if beat.epoch == JOINING:
            group = mixed.as_consumer(group, access.namespace, topics.unrestricted(), now)
        group = _consumer_group(group)
        group.heartbeat(beat, topics, now)
        before = set(group.members[beat.member_id].assigned)
        return group

    def respond(group: AnyGroup) -> Response:
        if not isinstance(group, ConsumerGroup):
            raise GroupError(GroupErrorCode.UNKNOWN_MEMBER_ID)
        member = group.member(beat.member_id, beat.instance_id)
        groups.subscriptions.remember(group.subscription_of(member))
        # A client sends all fields when it joins, and after a response that it may have missed.
        subscribes = beat.names is not None or beat.pattern is not None
        full = subscribes and beat.rebalance_timeout_ms is not None and beat.owned is not None
        response = {
            "member_epoch": member.epoch,
            "heartbeat_interval_ms": group.heartbeat_interval_ms,
        }
        if informed and not full and member.assigned.keys() == before:
            return response
        assigned = group.partitions_of(member.assigned)
        partitions = [{"topic_id": topic.id, "partitions": indexes} for topic, indexes in assigned]
        return {**response, "assignment": {"topic_partitions": partitions}}

    if beat.pattern:
        await groups.subscriptions.match(topics, beat.pattern)
    if beat.epoch == JOINING:
        await groups.allow_consumer_protocol()
    while True:
        try:
            return await groups.submit(access, name, step, respond)
        except Unmatched as error:
            await groups.subscriptions.match(topics, error.pattern)


async def describe(context: Context, request: Message, version: int) -> Response:
    described, size = [], 0
    for name in dict.fromkeys(request.group_ids):
        # Bounds the response. Clients ask again for the groups that get this code.
        entry: dict[str, object] = {"error_code": Code.COORDINATOR_LOAD_IN_PROGRESS}
        if size <= MAX_GROUP_BYTES:
            with outcome() as result:
                access = context.access
                check_name(access, name)
                await context.client.reserve(MAX_GROUP_BYTES)
                group = _consumer_group(await context.broker.groups.describe(access, name))
                await context.broker.catalog.refresh()
                _require_described_topics(context, group)
                if (needed := _size(group)) > _MAX_DESCRIPTION_BYTES:
                    raise GroupError(GroupErrorCode.POLICY_VIOLATION, "the description is too long")
                entry, size = _description(group), size + needed
                if request.include_authorized_operations:
                    entry["authorized_operations"] = authorized_operations(access, name)
            if result.code:
                entry = {"error_code": result.code, "error_message": result.message}
            context.client.listing_reservation.resize(size)
        described.append({"group_id": name, **entry})
    return {"groups": described}


def _require_described_topics(context: Context, group: ConsumerGroup) -> None:
    caller, streams = caller_of(context), context.broker.catalog.current.topics
    for topic in group.topics.values():
        if not caller.topic(Operation.DESCRIBE, topic.name, streams.get(topic.name)):
            why = "no rule allows Describe on one of the group's topics"
            raise GroupError(GroupErrorCode.TOPIC_AUTHORIZATION_FAILED, why)


def _size(group: ConsumerGroup) -> int:
    names = {key: sum(len(n) + 2 for n in s.names) for key, s in group.subscriptions.items()}
    topics = sum(_ENTRY_BYTES + _PARTITION_BYTES * len(t.logs) for t in group.topics.values())
    return topics + sum(
        _ENTRY_BYTES + m.size + len(group.subscription_of(m).pattern) + names[m.subscription]
        for m in group.members.values()
        if m.subscription is not None
    )


def _description(group: ConsumerGroup) -> dict[str, object]:
    def assignment(logs: Iterable[int]) -> Response:
        return {
            "topic_partitions": [
                {"topic_id": topic.id, "topic_name": topic.name, "partitions": indexes}
                for topic, indexes in group.partitions_of(logs)
            ]
        }

    def described(member_id: str) -> Response:
        member = group.members[member_id]
        subscription = group.subscription_of(member)
        return {
            "member_id": member_id,
            "instance_id": member.instance_id,
            "rack_id": member.rack,
            "member_epoch": member.epoch,
            "client_id": member.client_id,
            "client_host": member.client_host,
            "subscribed_topic_names": subscription.names,
            "subscribed_topic_regex": subscription.pattern,
            "assignment": assignment([*member.assigned, *member.revoking]),
            "target_assignment": assignment(member.target),
            "member_type": 0 if member.is_classic else 1,
        }

    return {
        "group_state": group.state.value,
        "group_epoch": group.epoch,
        "assignment_epoch": group.assignment_epoch,
        "assignor_name": group.assignor,
        "members": LazyArray(group.members, described),
    }
