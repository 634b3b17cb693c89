"""Serves the groups among the resources of the config APIs.

Those APIs declare only what a topic requires. A group requires the same operation on itself.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lakestream.api.errors import LakestreamError
from lakestream.auth.acl import BoundAccess, RequiredAcl
from lakestream.groups.classic import MAX_GROUPS_OF_NAMESPACE, MAX_NAME_BYTES, GroupError
from lakestream.groups.configs import NAMES, GroupConfig
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.groups.checks import caller_of, check_name
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.errors import OUTAGES, Code, Disconnect, KafkaError, NamedTwice, failure

_DEFAULT, _SET_ON_GROUP = 5, 8  # Config sources.
_SET, _DELETE = 0, 1  # Operations of IncrementalAlterConfigs. The others are for lists.
_INT = 3  # A config type.
_ENTRY_BYTES = 300  # What Python spends on a listed group, besides its name.


async def describe(context: Context, name: str, synonyms: bool) -> list[Response]:
    with _access_to(context, name) as access:
        config = await context.broker.groups.config(access, name)
    entries: list[Response] = []
    for key, value, default in zip(NAMES, config, GroupConfig().timing, strict=True):
        sources = [] if value is None else [(value, _SET_ON_GROUP)]
        sources.append((default, _DEFAULT))
        listed = [{"name": key, "value": str(each), "source": source} for each, source in sources]
        entries.append(
            {
                "name": key,
                "value": listed[0]["value"],
                "config_source": listed[0]["source"],
                "synonyms": listed if synonyms else [],
                "config_type": _INT,
                "documentation": None,
            }
        )
    return entries


async def configured(context: Context) -> list[str]:
    """Lists the groups of the caller's namespace that have configs, and that it may describe."""
    access, reservation = _bound(context), context.client.listing_reservation
    reserved_before = reservation.size
    await context.client.reserve(MAX_GROUPS_OF_NAMESPACE * MAX_NAME_BYTES)
    names = await context.broker.groups.configured(access.namespace)
    reservation.resize(reserved_before + sum(_ENTRY_BYTES + len(name) for name in names))
    return [name for name in names if access.group(name, access.namespace)]


async def alter_each(
    context: Context, resources: Sequence[Message], incremental: bool, validate_only: bool
) -> dict[str, Response]:
    """Returns each group's response fields by its name."""
    mentions = Counter(resource.resource_name for resource in resources)
    outcomes: dict[str, Response] = {}
    for resource in resources:
        name = resource.resource_name
        try:
            if mentions[name] > 1:
                raise NamedTwice
            with _access_to(context, name) as access:
                changes = _changes(resource.configs, incremental)
                await context.broker.groups.configure(access, name, changes, validate_only)
            outcomes[name] = {"error_message": None}
        except LakestreamError as error:
            outcomes[name] = failure(error)
    return outcomes


def _changes(entries: Sequence[Message], incremental: bool) -> dict[str, str | None]:
    if len({entry.name for entry in entries}) < len(entries):
        raise KafkaError(Code.INVALID_REQUEST, "the request names a config more than once")
    changes: dict[str, str | None] = {} if incremental else dict.fromkeys(NAMES)
    for entry in entries:
        operation = entry.config_operation if incremental else _SET
        if operation not in (_SET, _DELETE):
            raise KafkaError(Code.INVALID_CONFIG, "a group's configs can only be set or deleted")
        if operation == _SET and entry.value is None:
            raise KafkaError(Code.INVALID_REQUEST, f"config {entry.name[:80]!r} has no value")
        changes[entry.name] = entry.value if operation == _SET else None
    return changes


def _bound(context: Context) -> BoundAccess:
    return BoundAccess(caller_of(context), RequiredAcl(group=context.access.acl.topic))


@contextmanager
def _access_to(context: Context, name: str) -> Iterator[BoundAccess]:
    """Turns a `GroupError` into a `KafkaError`. An outage closes the connection, as for a topic."""
    if not name:
        raise KafkaError(Code.INVALID_REQUEST, "the resource has no name")
    try:
        check_name(access := _bound(context), name)
        yield access
    except GroupError as error:
        raise KafkaError(Code[error.code.name], str(error)) from None
    except OUTAGES as error:
        raise Disconnect(str(error)) from None
