"""Handles JoinGroup, SyncGroup, Heartbeat and LeaveGroup: the requests of classic members.

A handler gives the coordinator a `step` that changes the group, and a `respond` that reads the
response off a later state of it. The rules of the protocol are in `lakestream.groups.classic`,
and in `lakestream.groups.mixed` for a group that also has members of the consumer protocol.
"""

import uuid

from lakestream.api.overview import GroupState
from lakestream.groups import mixed
from lakestream.groups.classic import Group, GroupError, GroupErrorCode, Member, is_name
from lakestream.groups.consumer import ConsumerGroup
from lakestream.groups.coordinator import NotYet
from lakestream.groups.mixed import AnyGroup
from lakestream.groups.offsets import MemberIdentity
from lakestream.groups.topics import CatalogTopics
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.groups.checks import caller_of, check_name, outcome, topics_of
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code


async def join_group(context: Context, request: Message, version: int) -> Response:
    access, name, instance_id = context.access, request.group_id, request.group_instance_id
    prefix = (instance_id or context.client.id)[:200].replace("\0", "")
    member_id = request.member_id or f"{prefix}-{uuid.uuid4()}"
    # From v4 on, a new dynamic member is first given an id, and then joins with it (KIP-394).
    by_invitation = not request.member_id and instance_id is None and version >= 4
    applicant = Member(
        instance_id,
        context.client.id,
        f"/{context.client.host}",
        request.session_timeout_ms,
        request.session_timeout_ms if version == 0 else request.rebalance_timeout_ms,  # New in v1.
        {protocol.name: protocol.metadata for protocol in request.protocols},
    )

    kind, caller = request.protocol_type, caller_of(context)
    joined_mixed = False

    def step(group: AnyGroup, now: int) -> AnyGroup:
        nonlocal joined_mixed
        group = mixed.as_classic(group)
        is_new = not request.member_id and member_id not in group.members
        joined_mixed = isinstance(group, ConsumerGroup)
        if isinstance(group, ConsumerGroup):
            if by_invitation:
                mixed.invite(group, member_id, applicant, kind, now)
            else:
                topics = CatalogTopics(context.broker.catalog.current, caller)
                mixed.join(group, member_id, is_new, applicant, kind, topics, now)
        elif by_invitation:
            group.invite(member_id, applicant, kind, now)
        elif is_new:
            group.join_new(member_id, applicant, kind, now)
        else:
            group.join(member_id, applicant, kind, now)
        group.namespace = group.namespace or access.namespace
        return group

    def respond(group: AnyGroup) -> Response | NotYet:
        if by_invitation:
            return {"error_code": Code.MEMBER_ID_REQUIRED, "member_id": member_id}
        if isinstance(group, ConsumerGroup):
            return _joined_mixed(group, member_id, instance_id) if joined_mixed else NotYet.REPEAT
        member = group.member(member_id, instance_id)
        if group.state is GroupState.PREPARING:
            return NotYet.WAIT if member.parked else NotYet.REPEAT
        return _joined(group, member_id, version)

    with outcome() as result:
        check_name(access, name)
        if instance_id is not None and not is_name(instance_id):
            raise GroupError(GroupErrorCode.INVALID_REQUEST)
        return await context.broker.groups.submit(access, name, step, respond)
    return {"error_code": result.code, "member_id": request.member_id}


def _joined_mixed(group: ConsumerGroup, member_id: str, instance_id: str | None) -> Response:
    member = mixed.classic_member(group, member_id, instance_id)
    return {
        "generation_id": member.epoch,
        "protocol_type": group.protocol_type,
        "protocol_name": mixed.protocol_of(member),
        "member_id": member_id,
    }


def _joined(group: Group, member_id: str, version: int) -> Response:
    response = {
        "generation_id": group.generation,
        "protocol_type": group.protocol_type,
        "protocol_name": group.protocol,
        "leader": group.leader,
        "member_id": member_id,
    }
    if member_id != group.leader:
        return response
    # A static leader that comes back to a stable group must not assign. Before v9 added
    # `skip_assignment` (KIP-814), the only way to say so is to name another leader.
    returned = group.state is GroupState.STABLE
    if returned and version < 9:
        return response | {"leader": f"{member_id}-previous"}

    def described(each_id: str) -> Response:
        member = group.members[each_id]
        metadata = member.protocols[group.protocol or ""]
        return {"member_id": each_id, "group_instance_id": member.instance_id, "metadata": metadata}

    return response | {"members": LazyArray(group.members, described), "skip_assignment": returned}


async def sync_group(context: Context, request: Message, version: int) -> Response:
    access, name = context.access, request.group_id
    who = request.member_id, request.group_instance_id, request.generation_id
    assignments = {entry.member_id: entry.assignment for entry in request.assignments}
    at_once: Response | None = None  # In a mixed group nobody waits for a leader.

    def step(group: AnyGroup, now: int) -> None:
        nonlocal at_once
        at_once = None
        if isinstance(group, ConsumerGroup):
            assignment = mixed.sync(group, who, request.protocol_type, request.protocol_name, now)
            at_once = {
                "protocol_type": request.protocol_type,
                "protocol_name": request.protocol_name,
                "assignment": assignment,
            }
            return
        group.member(request.member_id, request.group_instance_id)
        if request.generation_id == group.generation and (
            request.protocol_type not in (None, group.protocol_type)
            or request.protocol_name not in (None, group.protocol)
        ):
            raise GroupError(GroupErrorCode.INCONSISTENT_GROUP_PROTOCOL)
        group.sync(*who, assignments, now)

    def respond(group: AnyGroup) -> Response | NotYet:
        if at_once:
            return at_once
        if isinstance(group, ConsumerGroup):
            raise GroupError(GroupErrorCode.REBALANCE_IN_PROGRESS)
        if (assignment := group.assignment_of(*who)) is None:
            return NotYet.WAIT
        return {
            "protocol_type": group.protocol_type,
            "protocol_name": group.protocol,
            "assignment": assignment,
        }

    with outcome() as result:
        check_name(access, name)
        return await context.broker.groups.submit(access, name, step, respond)
    return {"error_code": result.code}


async def heartbeat(context: Context, request: Message, version: int) -> Response:
    access, name = context.access, request.group_id
    who = request.member_id, request.group_instance_id, request.generation_id
    with outcome() as result:
        check_name(access, name)
        if heard := await context.broker.groups.heartbeat(MemberIdentity(access, name, *who)):
            await _heartbeat_mixed(context, name, who, heard.digest)
    return {"error_code": result.code}


async def _heartbeat_mixed(
    context: Context, name: str, who: tuple[str, str | None, int], digest: int | None
) -> None:
    groups, topics = context.broker.groups, topics_of(context)
    if digest is not None and await groups.subscriptions.is_current(digest, topics):
        return
    must_join = False

    def step(group: AnyGroup, now: int) -> None:
        nonlocal must_join
        must_join = not isinstance(group, ConsumerGroup) or mixed.heartbeat(group, who, topics, now)

    def respond(group: AnyGroup) -> None:
        if must_join or not isinstance(group, ConsumerGroup):
            raise GroupError(GroupErrorCode.REBALANCE_IN_PROGRESS)
        groups.subscriptions.remember(group.subscription_of(group.member(*who[:2])))

    await groups.submit(context.access, name, step, respond)


async def leave_group(context: Context, request: Message, version: int) -> Response:
    access, name = context.access, request.group_id
    leavers = [(member.member_id, member.group_instance_id) for member in request.members]
    single = version < 3  # From v3 on, a request names many members (KIP-345).
    if single:
        leavers = [(request.member_id, None)]
    codes: list[Code] = []

    def step(group: AnyGroup, now: int) -> None:
        errors = group.leave(leavers, now)
        codes[:] = [Code[e.name] if e else Code.NONE for e in errors]  # A step may run again.

    with outcome() as result:
        check_name(access, name)
        await context.broker.groups.submit(access, name, step, lambda _: None)
        if single:
            return {"error_code": codes[0]}
        members = [
            {"member_id": member_id, "group_instance_id": instance_id, "error_code": code}
            for (member_id, instance_id), code in zip(leavers, codes, strict=True)
        ]
        return {"members": members}
    return {"error_code": result.code}
