"""Defines committed offsets, and decides who may send a heartbeat or a commit to a group.

These checks need only a group's header, which is a few columns, and never its whole state.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lakestream.api.overview import GroupState
from lakestream.api.units import KIB, MIB
from lakestream.auth.acl import BoundAccess
from lakestream.groups.classic import GroupErrorCode, unknown_member_error

MAX_METADATA_BYTES = 4 * KIB
# One OffsetFetch returns all of a group's metadata, so the total is bounded too. Short metadata,
# such as Kafka Streams writes, is not counted.
MAX_GROUP_METADATA_BYTES = 4 * MIB
UNCOUNTED_METADATA_BYTES = 64
RETENTION_MS = 7 * 24 * 3_600_000


class Committed(NamedTuple):
    """A group's committed offset in one partition."""

    offset: int
    leader_epoch: int = -1
    metadata: str = ""


@dataclass(frozen=True, slots=True)
class MemberIdentity:
    """Who a request says it is from. A consumer that is no member has generation -1."""

    access: BoundAccess
    group: str
    member_id: str = ""
    instance_id: str | None = None
    generation: int = -1


@dataclass(frozen=True, slots=True)
class Commit:
    """One OffsetCommit request."""

    identity: MemberIdentity
    offsets: Mapping[int, Committed]  # By log id, so that a recreated topic starts with none.
    retention_ms: int = RETENTION_MS
    connection_id: int = 0  # One connection's commits are applied in the order sent.
    age_ms: Callable[[], float] = float  # Gives the time since the request arrived.
    repeated: bool = False  # A hint: its connection's last commit had the same offsets.


@dataclass(slots=True)
class GroupHeader:
    """The part of a group's state that heartbeats and commits are checked against."""

    namespace: str | None
    state: GroupState
    generation: int
    instances: dict[str, str | None]  # By member id: at least the members that requests name.

    def heartbeat_error(self, identity: MemberIdentity) -> GroupErrorCode | None:
        if not identity.access.group(identity.group, self.namespace):
            return GroupErrorCode.GROUP_AUTHORIZATION_FAILED
        member_id, instance_id = identity.member_id, identity.instance_id
        if member_id not in self.instances or instance_id not in (None, self.instances[member_id]):
            fenced = instance_id is not None and instance_id in self.instances.values()
            return unknown_member_error(fenced)
        return GroupErrorCode.ILLEGAL_GENERATION if identity.generation != self.generation else None

    def commit_error(self, identity: MemberIdentity) -> GroupErrorCode | None:
        if not identity.access.group(identity.group, self.namespace):
            return GroupErrorCode.GROUP_AUTHORIZATION_FAILED
        if identity.generation < 0 and self.state in (GroupState.DEAD, GroupState.EMPTY):
            return None
        if error := self.heartbeat_error(identity):
            return error
        # While preparing, members commit what they give up. While completing, nobody owns any.
        return GroupErrorCode.REBALANCE_IN_PROGRESS if self.state is GroupState.COMPLETING else None
