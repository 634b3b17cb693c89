"""What every request about a group is checked for, and how a failure becomes an error code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lakestream.api.access import Access
from lakestream.api.errors import Closed, MustStop, StoreUnavailable
from lakestream.api.overview import GroupState
from lakestream.api.users import Operation
from lakestream.groups.classic import Group, GroupError, GroupErrorCode, is_name
from lakestream.kafka.wire.errors import Code


@dataclass
class Outcome:
    code: Code = Code.NONE


@contextmanager
def outcome(outage: Code = Code.COORDINATOR_NOT_AVAILABLE) -> Iterator[Outcome]:
    """Ends the block at a refusal or an outage, and keeps its code.

    Clients answer the default code by finding a coordinator and trying again.
    """
    result = Outcome()
    try:
        yield result
    except GroupError as error:
        result.code = Code[error.refusal.name]
    except (StoreUnavailable, MustStop, Closed):
        result.code = outage


def check_name(access: Access, operation: Operation, name: str) -> None:
    """What can be refused without the store."""
    check_owner(access, operation, name, None)
    if not is_name(name):
        raise GroupError(GroupErrorCode.INVALID_GROUP_ID)


def check_owner(access: Access, operation: Operation, name: str, owner: str | None) -> None:
    if not access.group(operation, name, owner):
        raise GroupError(GroupErrorCode.GROUP_AUTHORIZATION_FAILED)


def check_group(access: Access, operation: Operation, name: str, group: Group) -> None:
    check_owner(
        access, operation, name, None if group.state is GroupState.DEAD else group.namespace
    )
