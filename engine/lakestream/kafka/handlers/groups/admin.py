"""FindCoordinator, ListGroups, DescribeGroups and DeleteGroups."""

from typing import TYPE_CHECKING

from lakestream.api.access import Access
from lakestream.api.overview import GroupState
from lakestream.api.users import Operation
from lakestream.groups.classic import MAX_GROUP_BYTES, Group, GroupError, GroupErrorCode
from lakestream.groups.sql import groups
from lakestream.groups.sql.groups import Listed
from lakestream.kafka.handlers.groups.checks import check_group, check_name, outcome
from lakestream.kafka.wire.codec import Message, Reply, Rows
from lakestream.kafka.wire.errors import Code

if TYPE_CHECKING:
    from lakestream.kafka.context import Context

_GROUP, _TRANSACTION = 0, 1
_TYPE = "classic"
_PAGE = 1000
_ENTRY_BYTES = 300  # What Python spends on a group or a member, besides its texts.
_OPERATION_BITS = {Operation.READ: 3, Operation.DELETE: 6, Operation.DESCRIBE: 8}


async def find_coordinator(context: "Context", request: Message, version: int) -> Reply:
    if version < 4:
        return _coordinator(context, request.key_type, request.key)
    return {
        "coordinators": [
            {"key": key, **_coordinator(context, request.key_type, key)}
            for key in request.coordinator_keys
        ]
    }


def _coordinator(context: "Context", key_type: int, key: str) -> Reply:
    """Any broker would do. Naming the same one lets a group's requests share transactions."""
    if key_type == _TRANSACTION:
        # The one code at which every client stops instead of asking again.
        code = Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
        why = "Lakestream does not support transactions: unset transactional.id"
    elif key_type != _GROUP:
        code, why = Code.INVALID_REQUEST, "Lakestream coordinates consumer groups only"
    elif not context.access.group(Operation.DESCRIBE, key, None):
        code, why = Code.GROUP_AUTHORIZATION_FAILED, "No rule of this user names the group"
    else:
        node = context.node_for(key)
        return {"node_id": node.id, "host": node.host, "port": node.port, "error_message": None}
    return {"error_code": code, "error_message": why, "node_id": -1, "port": -1}


async def list_groups(context: "Context", request: Message, version: int) -> Reply:
    access = context.access
    states = {state.lower() for state in request.states_filter}
    if request.types_filter and _TYPE not in {kind.lower() for kind in request.types_filter}:
        return {}
    # Clients ask each broker they know and join the answers, so each lists its own share.
    known_to_client = any(node.id == context.node_id for node in context.all_nodes())
    namespace, limit = (
        access.namespace if access.user else None,
        context.broker.limits.listing_bytes,
    )
    listed: list[Listed] = []
    size, after = 0, ""
    await context.reserve(limit)
    with outcome() as result:
        while True:
            page = await context.engine.metadata.read(groups.listed, namespace, after, _PAGE)
            for group in page:
                if (
                    access.group(Operation.DESCRIBE, group.name, group.namespace)
                    and (not states or group.state.lower() in states)
                    and (not known_to_client or context.node_for(group.name).id == context.node_id)
                ):
                    listed.append(group)
                    size += _ENTRY_BYTES + len(group.name) + len(group.protocol_type)
            if size > limit:
                raise GroupError(GroupErrorCode.POLICY_VIOLATION)
            if len(page) < _PAGE:
                return {"groups": Rows(listed, _listing)}
            after = page[-1].name
    return {"error_code": result.code}


def _listing(group: Listed) -> Reply:
    return {
        "group_id": group.name,
        "protocol_type": group.protocol_type,
        "group_state": group.state.value,
        "group_type": _TYPE,
    }


async def describe_groups(context: "Context", request: Message, version: int) -> Reply:
    described, size = [], 0
    for name in dict.fromkeys(request.groups):
        # Bounds the answer. Clients ask again for the groups that get this code.
        entry: Reply = {"error_code": Code.COORDINATOR_LOAD_IN_PROGRESS}
        if size <= MAX_GROUP_BYTES:
            with outcome() as result:
                entry, added = await _describe(context, request, version, name)
                size += added
            if result.code:
                entry = {"error_code": result.code}
            context.listing_hold.resize(size)
        described.append({"group_id": name, **entry})
    return {"groups": described}


async def _describe(
    context: "Context", request: Message, version: int, name: str
) -> tuple[Reply, int]:
    """A group's part of the answer, and its size."""
    access = context.access
    check_name(access, Operation.DESCRIBE, name)
    await context.reserve(MAX_GROUP_BYTES)
    group, _ = await context.engine.metadata.read(groups.load, name)
    check_group(access, Operation.DESCRIBE, name, group)
    entry = dict(_description(group))
    if request.include_authorized_operations:
        entry["authorized_operations"] = _operations(access, name)
    if group.state is GroupState.DEAD and version >= 6:
        entry |= {"error_code": Code.GROUP_ID_NOT_FOUND, "error_message": "Group not found."}
    size = sum(
        _ENTRY_BYTES + member.size + len(member.assignment) + len(member.instance_id or "")
        for member in group.members.values()
    )
    return entry, size + len(group.protocol_type)


def _description(group: Group) -> Reply:
    protocol = group.protocol if group.state is GroupState.STABLE else None
    members = [
        {
            "member_id": member_id,
            "group_instance_id": member.instance_id,
            "client_id": member.client_id,
            "client_host": member.client_host,
            "member_metadata": b"" if protocol is None else member.protocols[protocol],
            "member_assignment": b"" if protocol is None else member.assignment,
        }
        for member_id, member in group.members.items()
    ]
    return {
        "group_state": group.state.value,
        "protocol_type": group.protocol_type,
        "protocol_data": protocol or "",
        "members": members,
    }


def _operations(access: Access, name: str) -> int:
    return sum(1 << bit for op, bit in _OPERATION_BITS.items() if access.group(op, name, None))


async def delete_groups(context: "Context", request: Message, version: int) -> Reply:
    return {
        "results": [
            {"group_id": name, "error_code": await _delete(context, name)}
            for name in dict.fromkeys(request.groups_names)
        ]
    }


async def _delete(context: "Context", name: str) -> Code:
    access = context.access
    with outcome() as result:
        check_name(access, Operation.DELETE, name)
        await context.engine.metadata.write(groups.delete, access, name, watermark=False)
    return result.code
