"""Defines committed offsets, and decides who may send a heartbeat or a commit to a group.

These checks need only a group's header, which is a few columns. The exception is a commit from a
member's earlier epoch, for which `GroupHeader.commit_error` asks about its partitions.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lakestream.api.overview import GroupState
from lakestream.api.units import KIB, MIB
from lakestream.auth.acl import BoundAccess
from lakestream.groups.classic import GroupErrorCode, GroupType, unknown_member_error
from lakestream.groups.configs import GroupConfig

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
    """Who a request says it is from. A consumer that is no member has generation -1.

    In a group of the consumer protocol, the generation is the member's epoch.
    """

    access: BoundAccess
    group: str
    member_id: str = ""
    instance_id: str | None = None
    generation: int = -1
    is_classic: bool = True  # Only a classic member may send this request, in this version.


@dataclass(frozen=True, slots=True)
class Commit:
    """One OffsetCommit request."""

    identity: MemberIdentity
    offsets: Mapping[int, Committed]  # By log id, so that a recreated topic starts with none.
    retention_ms: int = RETENTION_MS
    connection_id: int = 0  # One connection's commits are applied in the order sent.
    age_ms: Callable[[], float] = float  # Gives the time since the request arrived.
    repeated: bool = False  # A hint: its connection's last commit had the same offsets.


class MemberHeader(NamedTuple):
    """The part of a member's state that its heartbeats and commits are checked against."""

    instance_id: str | None
    generation: int
    is_classic: bool = True
    digest: int | None = None
    session_timeout_ms: int | None = None


class Heard(NamedTuple):
    """The result of a heartbeat that the rules of the consumer protocol must answer.

    With a digest, the member has nothing to do unless the topics of that subscription have changed.
    Without one, only the group's whole state can tell.
    """

    digest: int | None = None
    heartbeat_interval_ms: int = 0


@dataclass(slots=True)
class GroupHeader:
    """The part of a group's state that heartbeats and commits are checked against."""

    namespace: str | None = None
    state: GroupState = GroupState.DEAD
    generation: int = -1
    type: GroupType = GroupType.CLASSIC
    members: dict[str, MemberHeader] = field(default_factory=dict)  # At least those asked about.
    config: GroupConfig = field(default_factory=GroupConfig)

    def heartbeat(self, identity: MemberIdentity) -> GroupErrorCode | Heard | None:
        if not identity.access.group(identity.group, self.namespace):
            return GroupErrorCode.GROUP_AUTHORIZATION_FAILED
        error = self._member_error(identity)
        if self.type is GroupType.CLASSIC and identity.is_classic:
            stale = identity.generation != self.generation
            return error or (GroupErrorCode.ILLEGAL_GENERATION if stale else None)
        if error:
            return Heard()
        member, timing = self.members[identity.member_id], self.config.timing
        same = (identity.generation, identity.is_classic) == (member.generation, member.is_classic)
        timed = member.is_classic or member.session_timeout_ms == timing.session_timeout_ms
        if same and timed and member.generation == self.generation:
            return Heard(member.digest, timing.heartbeat_interval_ms)
        return Heard()

    def commit_error(
        self, identity: MemberIdentity, transactional: bool, held_since: Callable[[], bool]
    ) -> GroupErrorCode | None:
        """Decides whether offsets may be committed, by themselves or in a transaction.

        `held_since` says whether the member has held all of their partitions since the epoch that
        it names. Then a commit that crossed the response with its new epoch is good (KIP-1251).
        """
        if not identity.access.group(identity.group, self.namespace):
            return GroupErrorCode.GROUP_AUTHORIZATION_FAILED
        if identity.generation < 0 and self.state in (GroupState.DEAD, GroupState.EMPTY):
            return None
        if self.state is GroupState.DEAD:
            return GroupErrorCode.GROUP_ID_NOT_FOUND
        anonymous = not identity.member_id and identity.instance_id is None
        if transactional and anonymous and identity.generation < 0:
            return None  # A producer need not say which member it works for.
        if self.type is GroupType.CLASSIC:
            if error := self._member_error(identity):
                return error
            if identity.generation != self.generation:
                return GroupErrorCode.ILLEGAL_GENERATION
            # While preparing, members commit what they give up. While completing, nobody owns any.
            completing = self.state is GroupState.COMPLETING and not transactional
            return GroupErrorCode.REBALANCE_IN_PROGRESS if completing else None
        member = self.members.get(identity.member_id)
        if member and identity.is_classic and not (member.is_classic or transactional):
            return GroupErrorCode.UNSUPPORTED_VERSION
        if member and identity.generation < member.generation and held_since():
            return None
        return self._epoch_error(identity)

    def counts_as_heartbeat(self, identity: MemberIdentity) -> bool:
        """Whether an accepted commit renews its sender's session.

        In the consumer protocol only a heartbeat tells a member what to give up. So one that has
        not reached its target must send them, or it would keep those partitions for good.
        """
        if identity.generation < 0:
            return False
        if self.type is GroupType.CLASSIC:
            return True
        member = self.members[identity.member_id]
        return member.digest is not None and member.generation == self.generation

    def fetch_error(self, identity: MemberIdentity) -> GroupErrorCode | None:
        """Checks the member that an OffsetFetch names. A classic group does not."""
        if not identity.access.group(identity.group, self.namespace):
            return GroupErrorCode.GROUP_AUTHORIZATION_FAILED
        return self._epoch_error(identity) if self.type is GroupType.CONSUMER else None

    def _member_error(self, identity: MemberIdentity) -> GroupErrorCode | None:
        member, instance_id = self.members.get(identity.member_id), identity.instance_id
        if member is not None and instance_id in (None, member.instance_id):
            return None
        instances = (each.instance_id for each in self.members.values())
        return unknown_member_error(instance_id is not None and instance_id in instances)

    def _epoch_error(self, identity: MemberIdentity) -> GroupErrorCode | None:
        if (member := self.members.get(identity.member_id)) is None:
            return GroupErrorCode.UNKNOWN_MEMBER_ID
        if identity.generation == member.generation:
            return None
        if member.is_classic:
            return GroupErrorCode.ILLEGAL_GENERATION
        return GroupErrorCode.STALE_MEMBER_EPOCH
