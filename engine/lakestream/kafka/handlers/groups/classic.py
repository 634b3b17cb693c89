"""JoinGroup, SyncGroup, Heartbeat and LeaveGroup."""

import uuid
from typing import TYPE_CHECKING

from lakestream.api.overview import GroupState
from lakestream.api.users import Operation
from lakestream.groups.classic import Group, GroupError, GroupErrorCode, Member, is_name
from lakestream.groups.coordinator import NotYet
from lakestream.groups.offsets import MemberIdentity
from lakestream.kafka.handlers.groups.checks import check_group, check_name, outcome
from lakestream.kafka.wire.codec import Message, Reply, Rows
from lakestream.kafka.wire.errors import Code

if TYPE_CHECKING:
    from lakestream.kafka.context import Context


async def join_group(context: "Context", request: Message, version: int) -> Reply:
    access, name, instance_id = context.access, request.group_id, request.group_instance_id
    member_id = request.member_id or _new_member_id(instance_id or context.client_id)
    by_invitation = not request.member_id and instance_id is None and version >= 4
    applicant = Member(
        instance_id,
        context.client_id,
        f"/{context.client_host}",
        request.session_timeout_ms,
        request.rebalance_timeout_ms if version >= 1 else request.session_timeout_ms,
        {protocol.name: protocol.metadata for protocol in request.protocols},
    )

    def step(group: Group, now: int) -> None:
        check_group(access, Operation.READ, name, group)
        if by_invitation:
            group.invite(member_id, applicant, request.protocol_type, now)
        elif request.member_id or member_id in group.members:
            group.join(member_id, applicant, request.protocol_type, now)
        else:
            group.enter(member_id, applicant, request.protocol_type, now)
        group.namespace = group.namespace or access.namespace

    def answer(group: Group) -> Reply | NotYet:
        if by_invitation:
            return {"error_code": Code.MEMBER_ID_REQUIRED, "member_id": member_id}
        member = group.member(member_id, instance_id)
        if group.state is GroupState.PREPARING:
            return NotYet.WAIT if member.parked else NotYet.REPEAT
        return _joined(group, member_id, version)

    with outcome() as result:
        check_name(access, Operation.READ, name)
        if instance_id is not None and not is_name(instance_id):
            raise GroupError(GroupErrorCode.INVALID_REQUEST)
        reply: Reply = await context.groups.visit(name, step, answer)
        return reply
    return {"error_code": result.code, "member_id": request.member_id}


def _new_member_id(prefix: str) -> str:
    return f"{prefix[:200].replace(chr(0), '')}-{uuid.uuid4()}"


def _joined(group: Group, member_id: str, version: int) -> Reply:
    reply = {
        "generation_id": group.generation,
        "protocol_type": group.protocol_type,
        "protocol_name": group.protocol,
        "leader": group.leader,
        "member_id": member_id,
    }
    if member_id != group.leader:
        return reply
    # A static leader that comes back to a stable group must not assign. Before version 9 the only
    # way to say so is to name another leader.
    returned = group.state is GroupState.STABLE
    if returned and version < 9:
        return reply | {"leader": f"{member_id}-previous"}
    protocol = group.protocol or ""

    def described(identity: str) -> Reply:
        member = group.members[identity]
        return {
            "member_id": identity,
            "group_instance_id": member.instance_id,
            "metadata": member.protocols[protocol],
        }

    return reply | {"members": Rows(group.members, described), "skip_assignment": returned}


async def sync_group(context: "Context", request: Message, version: int) -> Reply:
    access, name = context.access, request.group_id
    who = request.member_id, request.group_instance_id, request.generation_id
    assignments = {entry.member_id: entry.assignment for entry in request.assignments}

    def step(group: Group, now: int) -> None:
        check_group(access, Operation.READ, name, group)
        group.member(request.member_id, request.group_instance_id)
        if request.generation_id == group.generation and (
            request.protocol_type not in (None, group.protocol_type)
            or request.protocol_name not in (None, group.protocol)
        ):
            raise GroupError(GroupErrorCode.INCONSISTENT_GROUP_PROTOCOL)
        group.sync(*who, assignments, now)

    def answer(group: Group) -> Reply | NotYet:
        if (assignment := group.assignment_of(*who)) is None:
            return NotYet.WAIT
        return {
            "protocol_type": group.protocol_type,
            "protocol_name": group.protocol,
            "assignment": assignment,
        }

    with outcome() as result:
        check_name(access, Operation.READ, name)
        reply: Reply = await context.groups.visit(name, step, answer)
        return reply
    return {"error_code": result.code}


async def heartbeat(context: "Context", request: Message, version: int) -> Reply:
    access, name = context.access, request.group_id
    with outcome() as result:
        check_name(access, Operation.READ, name)
        await context.groups.heartbeat(
            MemberIdentity(
                access, name, request.member_id, request.group_instance_id, request.generation_id
            )
        )
    return {"error_code": result.code}


async def leave_group(context: "Context", request: Message, version: int) -> Reply:
    access, name = context.access, request.group_id
    leavers = [(member.member_id, member.group_instance_id) for member in request.members]
    if version < 3:
        leavers = [(request.member_id, None)]
    codes: list[Code] = []

    def step(group: Group, now: int) -> None:
        check_group(access, Operation.READ, name, group)
        # A transaction may run twice.
        codes[:] = [
            Code[refusal.name] if refusal else Code.NONE for refusal in group.leave(leavers, now)
        ]

    with outcome() as result:
        check_name(access, Operation.READ, name)
        await context.groups.visit(name, step, lambda _: None)
        if version < 3:
            return {"error_code": codes[0]}
        members = [
            {"member_id": member_id, "group_instance_id": instance_id, "error_code": code}
            for (member_id, instance_id), code in zip(leavers, codes, strict=True)
        ]
        return {"members": members}
    return {"error_code": result.code}
