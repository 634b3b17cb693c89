"""Holds what the group handlers share: a first check, and turning a failure into an error code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lakestream.auth.acl import BoundAccess
from lakestream.groups.classic import GroupError, GroupErrorCode, authorize, is_name
from lakestream.kafka.wire.errors import OUTAGES, Code


@dataclass
class Outcome:
    """How an `outcome` block ended."""

    code: Code = Code.NONE


@contextmanager
def outcome(outage: Code = Code.COORDINATOR_NOT_AVAILABLE) -> Iterator[Outcome]:
    """Ends the block at a `GroupError` or an outage, and keeps the error code.

    At the default code for an outage, clients look for a coordinator and try again.
    """
    result = Outcome()
    try:
        yield result
    except GroupError as error:
        result.code = Code[error.code.name]
    except OUTAGES:
        result.code = outage


def check_name(access: BoundAccess, name: str) -> None:
    """Refuses what needs no look at the store. The coordinator then checks the group's owner."""
    authorize(access, name, None)
    if not is_name(name):
        raise GroupError(GroupErrorCode.INVALID_GROUP_ID)
