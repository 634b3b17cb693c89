"""Handles the APIs for ACLs, SCRAM credentials, client quotas and delegation tokens.

Users and their rules come from StreamUsers. They are described here, each only to the users of its
own namespace, and never changed.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lakestream.api.users import Operation, User
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.topic_view import TopicView, reserved_view
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code, refusal

# Kafka's numbers for what a rule allows. Its DescribeConfigs and AlterConfigs follow ours.
TOPIC_OPERATIONS: dict[Operation, tuple[int, ...]] = {
    Operation.READ: (3,),
    Operation.WRITE: (4,),
    Operation.CREATE: (5,),
    Operation.DELETE: (6,),
    Operation.ALTER: (7, 11),
    Operation.DESCRIBE: (8, 10),
}
# For each field of a rule that names resources: Kafka's type of resource, and its operations.
_RESOURCES: dict[str, tuple[int, dict[Operation, tuple[int, ...]]]] = {
    "topic": (2, TOPIC_OPERATIONS),
    "group": (3, {Operation.READ: (3,), Operation.DELETE: (6,), Operation.DESCRIBE: (8,)}),
    "transactional_id": (5, {Operation.WRITE: (4,), Operation.DESCRIBE: (8,)}),
}
_UNKNOWN, _ANY = 0, 1  # In each of a filter's enumerations.
_MATCH, _LITERAL, _PREFIXED = 2, 3, 4  # Types of pattern.
_ALLOW = 3
_EVERY = "*"  # As a literal name, and as a host.
_SCRAM_SHA_512 = 2
_USER_BYTES, _RULE_BYTES = 400, 2000  # What Python spends on each, on the way to a response.

_NO_RULES = {
    "error_code": Code.SECURITY_DISABLED,
    "error_message": "authentication is off, so no access rule applies",
}
_RULES_ARE_DECLARED = refusal("ACLs are not changed through Kafka; edit the StreamUser's rules")


class _Pattern(NamedTuple):
    """The resources that an ACL is about, in the fields of Kafka's response."""

    resource_type: int
    resource_name: str
    pattern_type: int

    def passes(self, wanted: Message) -> bool:
        name, kind = wanted.resource_name_filter, wanted.pattern_type_filter
        if wanted.resource_type_filter not in (_ANY, self.resource_type):
            return False
        if kind != _MATCH:
            return kind in (_ANY, self.pattern_type) and name in (None, self.resource_name)
        if name is None or self.resource_name in (name, _EVERY):
            return True
        return self.pattern_type == _PREFIXED and name.startswith(self.resource_name)


def _visible_users(view: TopicView) -> list[User]:
    access, users = view.access, view.catalog.users.values()
    return [user for user in users if access.unrestricted or user.namespace == access.namespace]


def _acls(user: User) -> Iterator[tuple[_Pattern, int]]:
    """Yields the user's rules as Kafka's patterns and operations."""
    for rule in user.rules:
        for field, (resource_type, numbers) in _RESOURCES.items():
            if (name := getattr(rule, field)) is None:
                continue
            pattern = _Pattern(resource_type, name, _LITERAL)
            if name != _EVERY and name.endswith("*"):
                pattern = _Pattern(resource_type, name[:-1], _PREFIXED)
            yield from ((pattern, n) for each in rule.operations for n in numbers.get(each, ()))


async def describe_acls(context: Context, request: Message, version: int) -> Response:
    if context.access.unrestricted:
        return _NO_RULES
    kinds = request.resource_type_filter, request.pattern_type_filter
    if _UNKNOWN in (*kinds, request.operation, request.permission_type):
        return {"error_code": Code.INVALID_REQUEST, "error_message": "the filter is incomplete"}
    if request.host_filter not in (None, _EVERY) or request.permission_type not in (_ANY, _ALLOW):
        return {"error_message": None}
    view = await reserved_view(
        context, lambda view: _RULE_BYTES * sum(len(user.rules) for user in _visible_users(view))
    )
    found: dict[_Pattern, set[tuple[str, int]]] = {}
    for user in _visible_users(view):
        if request.principal_filter in (None, principal := f"User:{user.name}"):
            for pattern, operation in _acls(user):
                if request.operation in (_ANY, operation) and pattern.passes(request):
                    found.setdefault(pattern, set()).add((principal, operation))

    def resource(pattern: _Pattern) -> Response:
        acls = [
            {"principal": who, "host": _EVERY, "operation": what, "permission_type": _ALLOW}
            for who, what in sorted(found[pattern])
        ]
        return {**pattern._asdict(), "acls": acls}

    return {"error_message": None, "resources": LazyArray(sorted(found), resource)}


async def create_acls(context: Context, request: Message, version: int) -> Response:
    result = _NO_RULES if context.access.unrestricted else _RULES_ARE_DECLARED
    return {"results": [result] * len(request.creations)}


async def delete_acls(context: Context, request: Message, version: int) -> Response:
    result = _NO_RULES if context.access.unrestricted else _RULES_ARE_DECLARED
    return {"filter_results": [result] * len(request.filters)}


async def describe_credentials(context: Context, request: Message, version: int) -> Response:
    view = await reserved_view(context, lambda view: _USER_BYTES * len(_visible_users(view)))
    users = {user.name: user for user in _visible_users(view)}
    mentions = Counter([user.name for user in request.users or ()] or sorted(users))

    def result(name: str) -> Response:
        if mentions[name] > 1:
            why = "the request names the user more than once"
            return {"user": name, "error_code": Code.DUPLICATE_RESOURCE, "error_message": why}
        if name not in users:
            why = "there is no such user"
            return {"user": name, "error_code": Code.RESOURCE_NOT_FOUND, "error_message": why}
        credential = {"mechanism": _SCRAM_SHA_512, "iterations": users[name].verifier.iterations}
        return {"user": name, "error_message": None, "credential_infos": [credential]}

    return {"error_message": None, "results": LazyArray(mentions, result)}


async def alter_credentials(context: Context, request: Message, version: int) -> Response:
    refused = refusal("users are not changed through Kafka; edit the StreamUser or its Secret")
    names = dict.fromkeys(each.name for each in (*request.deletions, *request.upsertions))
    return {"results": [{"user": name, **refused} for name in names]}


async def describe_quotas(context: Context, request: Message, version: int) -> Response:
    return {"error_message": None, "entries": ()}


async def alter_quotas(context: Context, request: Message, version: int) -> Response:
    refused = refusal("Lakestream has no quotas for users, client ids or addresses")

    def entity(entry: Message) -> list[Response]:
        return [{"entity_type": e.entity_type, "entity_name": e.entity_name} for e in entry.entity]

    return {"entries": [{"entity": entity(entry), **refused} for entry in request.entries]}


async def refuse_tokens(context: Context, request: Message, version: int) -> Response:
    """Responds as a Kafka does that has no key for delegation tokens."""
    if context.access.unrestricted:
        return {"error_code": Code.DELEGATION_TOKEN_REQUEST_NOT_ALLOWED}
    return {"error_code": Code.DELEGATION_TOKEN_AUTH_DISABLED}
