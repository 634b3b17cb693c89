"""Handles FindCoordinator, ListGroups, DescribeGroups and DeleteGroups."""

from lakestream.api.overview import GroupState
from lakestream.groups.classic import MAX_GROUP_BYTES, Group, GroupListing
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.groups.checks import authorized_operations, check_name, outcome
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code

_GROUP, _TRANSACTION = 0, 1  # Key types of FindCoordinator.
_NOT_FOUND = {
    "error_code": Code.GROUP_ID_NOT_FOUND,
    "error_message": "No classic group has this id.",
}
_ENTRY_BYTES = 300  # Bytes that Python spends on a group or a member, besides its texts.


async def find_coordinator(context: Context, request: Message, version: int) -> Response:
    if version < 4:  # From v4 on, a request names many keys (KIP-699).
        return _coordinator(context, request.key_type, request.key)
    key_type, keys = request.key_type, request.coordinator_keys
    return {"coordinators": [{"key": key, **_coordinator(context, key_type, key)} for key in keys]}


def _coordinator(context: Context, key_type: int, key: str) -> Response:
    """Any broker would do, but naming one for a group lets its requests share transactions."""
    if key_type not in (_GROUP, _TRANSACTION):
        code, why = Code.INVALID_REQUEST, "Lakestream coordinates groups and transactions only"
    elif key_type == _TRANSACTION and not context.access.transaction(key, None):
        code = Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
        why = "No rule of this user names the transactional id"
    elif key_type == _GROUP and not context.access.group(key, None):
        code, why = Code.GROUP_AUTHORIZATION_FAILED, "No rule of this user names the group"
    else:
        node = context.client.coordinator_of(key)
        return {"node_id": node.id, "host": node.host, "port": node.port, "error_message": None}
    return {"error_code": code, "error_message": why, "node_id": -1, "port": -1}


async def list_groups(context: Context, request: Message, version: int) -> Response:
    access, client, limit = context.access, context.client, context.broker.limits.listing_bytes
    states = {state.lower() for state in request.states_filter}
    types = {kind.lower() for kind in request.types_filter}
    # Clients ask each broker they know and join the responses, so each lists its own share.
    this_node = client.listener.node.id
    known_to_client = any(node.id == this_node for node in client.all_nodes())
    listed, size = [], 0
    await client.reserve(limit)
    with outcome() as result:
        async for group in context.broker.groups.listings(access):
            if (states and group.state.lower() not in states) or (
                types and group.type not in types
            ):
                continue
            if not known_to_client or client.coordinator_of(group.name).id == this_node:
                listed.append(group)
                size += _ENTRY_BYTES + len(group.name) + len(group.protocol_type)
                if size > limit:
                    return {"error_code": Code.POLICY_VIOLATION}
        return {"groups": LazyArray(listed, _listing)}
    return {"error_code": result.code}


def _listing(group: GroupListing) -> Response:
    return {
        "group_id": group.name,
        "protocol_type": group.protocol_type,
        "group_state": group.state.value,
        "group_type": group.type,
    }


async def describe_groups(context: Context, request: Message, version: int) -> Response:
    described, size = [], 0
    for name in dict.fromkeys(request.groups):
        # Bounds the response. Clients ask again for the groups that get this code.
        entry: dict[str, object] = {"error_code": Code.COORDINATOR_LOAD_IN_PROGRESS}
        if size <= MAX_GROUP_BYTES:
            with outcome() as result:
                access = context.access
                check_name(access, name)
                await context.client.reserve(MAX_GROUP_BYTES)
                group = await context.broker.groups.describe(access, name)
                if not isinstance(group, Group):
                    group = Group()  # As in Kafka, only ConsumerGroupDescribe shows it.
                entry, size = _description(group, version), size + _size(group)
                if request.include_authorized_operations:
                    entry["authorized_operations"] = authorized_operations(access, name)
            if result.code:
                entry = {"error_code": result.code}
            context.client.listing_reservation.resize(size)
        described.append({"group_id": name, **entry})
    return {"groups": described}


def _size(group: Group) -> int:
    return len(group.protocol_type) + sum(
        _ENTRY_BYTES + member.size + len(member.assignment) + len(member.instance_id or "")
        for member in group.members.values()
    )


def _description(group: Group, version: int) -> dict[str, object]:
    not_found = group.state is GroupState.DEAD and version >= 6  # No error before v6 (KIP-1043).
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
        **(_NOT_FOUND if not_found else {}),
        "group_state": group.state.value,
        "protocol_type": group.protocol_type,
        "protocol_data": protocol or "",
        "members": members,
    }


async def delete_groups(context: Context, request: Message, version: int) -> Response:
    results = []
    for name in dict.fromkeys(request.groups_names):
        with outcome() as result:
            check_name(context.access, name)
            await context.broker.groups.delete(context.access, name)
        results.append({"group_id": name, "error_code": result.code})
    return {"results": results}
