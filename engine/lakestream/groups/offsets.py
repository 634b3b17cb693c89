"""Committed offsets, and who may send a heartbeat or commit to a group.

These checks need only a group's standing, which is a few columns, and never its whole state.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lakestream.api.access import Access
from lakestream.api.overview import GroupState
from lakestream.api.users import Operation
from lakestream.groups.classic import GroupErrorCode, unknown_member_error

MAX_METADATA_BYTES = 4096
# One OffsetFetch returns all of a group's. Short ones, as Kafka Streams writes, are not counted.
MAX_GROUP_METADATA_BYTES = 4 * 2**20
UNCOUNTED_METADATA_BYTES = 64
RETENTION_MS = 7 * 24 * 3_600_000


class Committed(NamedTuple):
    offset: int
    leader_epoch: int = -1
    metadata: str = ""


@dataclass(frozen=True, slots=True)
class MemberIdentity:
    """Who a request says it is from. A consumer that assigns itself partitions is no member."""

    access: Access
    group: str
    member_id: str = ""
    instance_id: str | None = None
    generation: int = -1


@dataclass(frozen=True, slots=True)
class Commit:
    claim: MemberIdentity
    offsets: Mapping[int, Committed]  # By log id, so that a recreated topic starts with none.
    retention_ms: int = RETENTION_MS
    connection_id: int = 0  # One connection's commits are applied in the order sent.
    age_ms: Callable[[], float] = float


@dataclass(slots=True)
class GroupHeader:
    namespace: str | None
    state: GroupState
    generation: int
    instances: dict[str, str | None]  # By member id: at least the members that claims name.

    def refuses_heartbeat(self, claim: MemberIdentity) -> GroupErrorCode | None:
        if not claim.access.group(Operation.READ, claim.group, self.namespace):
            return GroupErrorCode.GROUP_AUTHORIZATION_FAILED
        member_id, instance_id = claim.member_id, claim.instance_id
        if member_id not in self.instances or instance_id not in (None, self.instances[member_id]):
            return unknown_member_error(
                instance_id is not None and instance_id in self.instances.values()
            )
        return None if claim.generation == self.generation else GroupErrorCode.ILLEGAL_GENERATION

    def refuses_commit(self, claim: MemberIdentity) -> GroupErrorCode | None:
        if not claim.access.group(Operation.READ, claim.group, self.namespace):
            return GroupErrorCode.GROUP_AUTHORIZATION_FAILED
        if claim.generation < 0 and self.state in (GroupState.DEAD, GroupState.EMPTY):
            return None
        if refusal := self.refuses_heartbeat(claim):
            return refusal
        # Members commit what they give up while preparing; after that the partitions are in flux.
        return GroupErrorCode.REBALANCE_IN_PROGRESS if self.state is GroupState.COMPLETING else None
