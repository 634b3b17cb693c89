"""Holds what the group handlers share: checks of access, and the error code of a failure."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lakestream.api.access import Access
from lakestream.api.users import Operation
from lakestream.auth.acl import BoundAccess
from lakestream.groups.classic import GroupError, GroupErrorCode, authorize, is_name
from lakestream.groups.topics import CatalogTopics
from lakestream.kafka.context import Context
from lakestream.kafka.wire.errors import OUTAGES, Code, Disconnect

_OPERATION_BITS = {Operation.READ: 1 << 3, Operation.DELETE: 1 << 6, Operation.DESCRIBE: 1 << 8}


@dataclass
class Outcome:
    """How an `outcome` block ended."""

    code: Code = Code.NONE
    message: str | None = None


@contextmanager
def outcome(outage: Code = Code.COORDINATOR_NOT_AVAILABLE) -> Iterator[Outcome]:
    """Ends the block at a `GroupError` or an outage, and keeps the error code.

    At the default code for an outage, clients look for a coordinator and try again.
    """
    result = Outcome()
    try:
        yield result
    except GroupError as error:
        result.code, result.message = Code[error.code.name], error.message
    except OUTAGES:
        result.code = outage


def check_name(access: BoundAccess, name: str) -> None:
    """Refuses what needs no look at the store. The coordinator then checks the group's owner."""
    authorize(access, name, None)
    if not is_name(name):
        raise GroupError(GroupErrorCode.INVALID_GROUP_ID)


def authorized_operations(access: BoundAccess, name: str) -> int:
    return sum(_OPERATION_BITS.get(each, 0) for each in access.group_operations(name))


def caller_of(context: Context) -> Access:
    """Returns the rights that decide which topics a group may show or assign to the caller."""
    if (access := context.client.login.access()) is None:
        raise Disconnect("it is not logged in")
    return access


def topics_of(context: Context) -> CatalogTopics:
    return CatalogTopics(context.broker.catalog.current, caller_of(context))
