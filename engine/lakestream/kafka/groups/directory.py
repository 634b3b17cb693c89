"""FindCoordinator, ListGroups, DescribeGroups and DeleteGroups."""

from typing import TYPE_CHECKING

from lakestream.api.access import Access
from lakestream.api.groups import MAX_GROUP_BYTES, Group, State
from lakestream.api.users import Operation
from lakestream.kafka.codec import Message, Reply
from lakestream.kafka.errors import Code
from lakestream.kafka.groups.checks import check_group, check_name, outcome
from lakestream.metadata import groups

if TYPE_CHECKING:
    from lakestream.kafka.context import Context

_GROUP, _TRANSACTION = 0, 1
_TYPE = "classic"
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
    with outcome() as result:
        listed = [
            {
                "group_id": name,
                "protocol_type": protocol_type,
                "group_state": state.value,
                "group_type": _TYPE,
            }
            for name, owner, state, protocol_type in await context.engine.metadata.read(
                groups.names
            )
            if access.group(Operation.DESCRIBE, name, owner)
            and (not states or state.lower() in states)
            and (not known_to_client or context.node_for(name).id == context.node_id)
        ]
        return {"groups": listed}
    return {"error_code": result.code}


async def describe_groups(context: "Context", request: Message, version: int) -> Reply:
    described, size = [], 0
    for name in dict.fromkeys(request.groups):
        if size > MAX_GROUP_BYTES:
            # Bounds the answer. Clients ask again for the groups that get this code.
            described.append({"group_id": name, "error_code": Code.COORDINATOR_LOAD_IN_PROGRESS})
            continue
        access, entry = context.access, {}
        with outcome() as result:
            check_name(access, Operation.DESCRIBE, name)
            group, _ = await context.engine.metadata.read(groups.load, name)
            check_group(access, Operation.DESCRIBE, name, group)
            entry = dict(_description(group))
            size += sum(m.size + len(m.assignment) for m in group.members.values())
            if request.include_authorized_operations:
                entry["authorized_operations"] = _operations(access, name)
            if group.state is State.DEAD and version >= 6:
                result.code = Code.GROUP_ID_NOT_FOUND
                entry["error_message"] = f"Group {name} not found."
        described.append({"group_id": name, "error_code": result.code, **entry})
    return {"groups": described}


def _description(group: Group) -> Reply:
    protocol = group.protocol if group.state is State.STABLE else None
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
        await context.engine.metadata.write(groups.delete, access, name)
    return result.code
