"""Defines a consumer group of Kafka's classic protocol, as a state machine without I/O or a clock.

    Empty -> PreparingRebalance -> CompletingRebalance -> Stable
               ^  (members join)      (the leader assigns)    |
               +----------------------------------------------+

A request is *parked* while it waits for the join phase to end, or for the leader to assign. Times
are in milliseconds. The field names of `Group` and `Member` are stored. Invariants:

- A refused step changes nothing, so one transaction can apply the steps of many clients.
- The generation grows by one each time a join phase ends, and only then.
- Every member supports at least one protocol that all the others support.
- A member whose request is parked cannot send heartbeats, so its session does not run meanwhile.
- Only `advance` acts on the passing of time.
"""

import enum
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from lakestream.api.overview import GroupState
from lakestream.api.units import KIB, MIB
from lakestream.auth.acl import BoundAccess
from lakestream.groups import embedded

MIN_SESSION_TIMEOUT_MS = 6_000
MAX_SESSION_TIMEOUT_MS = 30 * 60_000
MAX_GROUPS_OF_NAMESPACE = 10_000
MAX_NAME_BYTES = KIB
MAX_MEMBERS = 5_000
MAX_GROUP_BYTES = 4 * MIB  # For all subscriptions, and again for all assignments.
MAX_PROTOCOLS = 32
# A new group waits this long after each arrival, so members that start together rebalance once.
GATHERING_MS = 1_000


class GroupErrorCode(enum.Enum):
    """Says why a request about a group failed. The names are those of Kafka's error codes."""

    COORDINATOR_LOAD_IN_PROGRESS = enum.auto()
    FENCED_INSTANCE_ID = enum.auto()
    FENCED_MEMBER_EPOCH = enum.auto()
    GROUP_AUTHORIZATION_FAILED = enum.auto()
    GROUP_ID_NOT_FOUND = enum.auto()
    GROUP_MAX_SIZE_REACHED = enum.auto()
    ILLEGAL_GENERATION = enum.auto()
    INCONSISTENT_GROUP_PROTOCOL = enum.auto()
    INVALID_CONFIG = enum.auto()
    INVALID_GROUP_ID = enum.auto()
    INVALID_REGULAR_EXPRESSION = enum.auto()
    INVALID_REQUEST = enum.auto()
    INVALID_SESSION_TIMEOUT = enum.auto()
    NON_EMPTY_GROUP = enum.auto()
    NOT_COORDINATOR = enum.auto()
    OFFSET_METADATA_TOO_LARGE = enum.auto()
    POLICY_VIOLATION = enum.auto()
    REBALANCE_IN_PROGRESS = enum.auto()
    STALE_MEMBER_EPOCH = enum.auto()
    TOPIC_AUTHORIZATION_FAILED = enum.auto()
    UNKNOWN_MEMBER_ID = enum.auto()
    UNRELEASED_INSTANCE_ID = enum.auto()
    UNSUPPORTED_ASSIGNOR = enum.auto()
    UNSUPPORTED_VERSION = enum.auto()


class GroupType(enum.StrEnum):
    """The protocol by whose rules a group runs, as Kafka names it."""

    CLASSIC = "classic"
    CONSUMER = "consumer"


class GroupError(Exception):
    """Fails one request about a group."""

    def __init__(self, code: GroupErrorCode, message: str | None = None) -> None:
        super().__init__(message or code.name)
        self.code, self.message = code, message


def authorize(access: BoundAccess, name: str, owner: str | None) -> None:
    if not access.group(name, owner):
        raise GroupError(GroupErrorCode.GROUP_AUTHORIZATION_FAILED)


def unknown_member_error(fenced: bool) -> GroupErrorCode:
    """Returns the code for an unknown member id. It is `fenced` if another has its instance id."""
    return GroupErrorCode.FENCED_INSTANCE_ID if fenced else GroupErrorCode.UNKNOWN_MEMBER_ID


class GroupListing(NamedTuple):
    """What a list of groups shows of each."""

    name: str
    namespace: str
    state: GroupState
    protocol_type: str
    type: str


class Member(msgspec.Struct):
    """One member of a group. A static member has an instance id, which outlasts its restarts."""

    instance_id: str | None
    client_id: str
    client_host: str
    session_timeout_ms: int
    rebalance_timeout_ms: int
    protocols: dict[str, bytes]  # The preferred one first.
    heard_at: int = 0
    parked: bool = False
    synced: bool = False
    assignment: bytes = b""
    size: int = 0  # Bytes that it sent to join. Stored, as each join adds up the whole group.

    def __post_init__(self) -> None:
        if not self.size:
            offers = sum(len(name) + len(data) for name, data in self.protocols.items())
            self.size = offers + len(self.client_id)


class Group(msgspec.Struct):
    """The whole state of a group. One that does not exist is `DEAD`."""

    namespace: str = ""
    state: GroupState = GroupState.DEAD
    generation: int = 0
    protocol_type: str = ""
    protocol: str | None = None
    leader: str = ""
    members: dict[str, Member] = {}
    invited: dict[str, int] = {}  # Ids handed out but not yet used, and when each expires.
    assigned: bool = False  # The leader has assigned this generation.
    phase_started_at: int = 0
    gathering_until: int | None = None

    @property
    def owner(self) -> str | None:
        return None if self.state is GroupState.DEAD else self.namespace

    def member(self, member_id: str, instance_id: str | None) -> Member:
        member = self.members.get(member_id)
        if member is not None and instance_id in (None, member.instance_id):
            return member
        raise GroupError(unknown_member_error(self.holder_of(instance_id) is not None))

    def holder_of(self, instance_id: str | None) -> str | None:
        if instance_id is None:
            return None
        return next((i for i, m in self.members.items() if m.instance_id == instance_id), None)

    def invite(self, new_id: str, applicant: Member, protocol_type: str, now: int) -> None:
        """Reserves an id, so that a client that retries its join does not become two members."""
        self._check_join(new_id, applicant, protocol_type)
        self.invited[new_id] = now + applicant.session_timeout_ms
        if self.state is GroupState.DEAD:
            self.state = GroupState.EMPTY

    def join_new(self, new_id: str, applicant: Member, protocol_type: str, now: int) -> None:
        """Joins a client that has no id. A static one replaces the holder of its instance id."""
        old_id = self.holder_of(applicant.instance_id)
        self._check_join(old_id or new_id, applicant, protocol_type)
        if old_id is None:
            self._add(new_id, applicant, protocol_type, now)
            return
        previous = self.members[new_id] = self.members.pop(old_id)
        if self.leader == old_id:
            self.leader = new_id
        topics = self._topics_of(previous)
        member = self._update(new_id, applicant, now)
        # While completing, the leader may be assigning to the old id.
        settled = self.state is GroupState.STABLE and protocol_type == self.protocol_type
        if not (settled and self.vote() == self.protocol and topics == self._topics_of(member)):
            self._rebalance_with(member, protocol_type, now)

    def join(self, member_id: str, applicant: Member, protocol_type: str, now: int) -> None:
        """Joins a client that has an id. Unless it ends up parked, the generation stands."""
        if member_id in self.invited and applicant.instance_id is None:
            self._check_join(member_id, applicant, protocol_type)
            del self.invited[member_id]
            self._add(member_id, applicant, protocol_type, now)
            return
        previous = self.member(member_id, applicant.instance_id)
        self._check_join(member_id, applicant, protocol_type)
        member = self._update(member_id, applicant, now)
        changed = list(previous.protocols.items()) != list(member.protocols.items())
        # A leader rejoins a stable group when it has seen the subscribed topics change.
        reassigns = self.state is GroupState.STABLE and member_id == self.leader
        if self.state is GroupState.PREPARING or changed or reassigns:
            self._rebalance_with(member, protocol_type, now)

    def sync(
        self,
        member_id: str,
        instance_id: str | None,
        generation: int,
        assignments: Mapping[str, bytes],
        now: int,
    ) -> None:
        """Takes a SyncGroup. The leader's assigns; another member's is parked until then."""
        member = self.member(member_id, instance_id)
        if generation != self.generation:
            raise GroupError(GroupErrorCode.ILLEGAL_GENERATION)
        owed_assignment = self.assigned and not (member.synced or member.parked)
        if self.state is GroupState.PREPARING and not owed_assignment:
            raise GroupError(GroupErrorCode.REBALANCE_IN_PROGRESS)
        if self.state is GroupState.COMPLETING and member_id == self.leader:
            self._assign(assignments, now)
        member.heard_at, member.synced, member.parked = now, True, not self.assigned

    def assignment_of(
        self, member_id: str, instance_id: str | None, generation: int
    ) -> bytes | None:
        """Returns a synced member's assignment, or None while the leader has yet to assign.

        An assignment outlasts the start of the next rebalance: a member on another broker hears of
        it a moment later, and under the cooperative protocol must learn what to give up.
        """
        member = self.member(member_id, instance_id)
        if generation == self.generation and self.assigned:
            return member.assignment
        if generation == self.generation and self.state is GroupState.COMPLETING:
            return None
        raise GroupError(GroupErrorCode.REBALANCE_IN_PROGRESS)

    def leave(
        self, leavers: Sequence[tuple[str, str | None]], now: int
    ) -> list[GroupErrorCode | None]:
        """Removes members, by member and instance id. An administrator gives only the latter."""
        gone, errors = find_leavers(self.members, self.invited, leavers)
        for member_id in gone:
            del self.members[member_id]
        if gone:
            self._start_join_phase(now)
        self._end_join_phase_if_ready(now)
        return errors

    def advance(self, now: int, heartbeats: Mapping[str, int], resumed_at: int) -> list[str]:
        """Acts on every deadline that has passed, and returns the members that it expelled.

        Timeouts start afresh at `resumed_at`, the end of the last outage.
        """
        self.invited = {i: expiry for i, expiry in self.invited.items() if expiry > now}
        self.phase_started_at = max(self.phase_started_at, resumed_at)
        overdue = now >= self._phase_deadline()

        def gone(member_id: str, member: Member) -> bool:
            if member.parked:
                return False
            heard_at = max(member.heard_at, heartbeats.get(member_id, 0), resumed_at)
            if now >= heard_at + member.session_timeout_ms:
                return True
            if self.state is GroupState.PREPARING:
                return overdue and member.instance_id is None
            return overdue and not member.synced

        expelled = [i for i, member in self.members.items() if gone(i, member)]
        for member_id in expelled:
            del self.members[member_id]
        if self.state is GroupState.PREPARING and overdue:
            self._end_join_phase(now)
        elif expelled:
            self._start_join_phase(now)
        self._end_join_phase_if_ready(now)
        return expelled

    def due_at(self) -> int | None:
        """Returns when `advance` next has work, apart from session timeouts."""
        deadlines = list(self.invited.values())
        if self.gathering_until is not None:
            deadlines.append(self.gathering_until)
        if self.state is GroupState.PREPARING or not all(m.synced for m in self.members.values()):
            deadlines.append(self._phase_deadline())
        return min(deadlines, default=None)

    def subscribed_topics(self) -> set[str] | None:
        """Returns the topics that members consume, or None if the protocol does not tell."""
        topics: set[str] = set()
        for member in self.members.values():
            if (own := self._topics_of(member)) is None:
                return None
            topics |= own
        return topics

    def _topics_of(self, member: Member) -> set[str] | None:
        if self.protocol_type != embedded.PROTOCOL_TYPE:
            return None
        try:
            return embedded.read_topics(next(iter(member.protocols.values())))
        except ValueError:
            return None

    def _check_join(self, member_id: str, applicant: Member, protocol_type: str) -> None:
        others = [member for i, member in self.members.items() if i != member_id]
        fits = is_name(protocol_type) and (not self.members or protocol_type == self.protocol_type)
        check_offer(applicant, [member.protocols for member in others], fits)
        count = len(others) + len(self.invited) - (member_id in self.invited)
        size = applicant.size + sum(member.size for member in others)
        if count >= MAX_MEMBERS or size > MAX_GROUP_BYTES:
            raise GroupError(GroupErrorCode.GROUP_MAX_SIZE_REACHED)

    def _add(self, member_id: str, applicant: Member, protocol_type: str, now: int) -> None:
        if not self.members or self.gathering_until is not None:
            self.gathering_until = now + GATHERING_MS
        member = self.members[member_id] = msgspec.structs.replace(applicant, heard_at=now)
        self._rebalance_with(member, protocol_type, now)

    def _update(self, member_id: str, applicant: Member, now: int) -> Member:
        previous = self.members[member_id]
        member = self.members[member_id] = msgspec.structs.replace(
            applicant,
            instance_id=previous.instance_id,
            heard_at=now,
            synced=previous.synced,
            assignment=previous.assignment,
        )
        return member

    def _rebalance_with(self, member: Member, protocol_type: str, now: int) -> None:
        self.protocol_type = protocol_type
        self._start_join_phase(now)
        member.parked = True
        self._end_join_phase_if_ready(now)

    def _start_join_phase(self, now: int) -> None:
        if self.state is not GroupState.PREPARING:
            self.state, self.phase_started_at = GroupState.PREPARING, now
            self._unpark(now)

    def _end_join_phase_if_ready(self, now: int) -> None:
        if self.state is not GroupState.PREPARING:
            return
        if self.gathering_until is not None and now >= self.gathering_until:
            self.gathering_until = None
        expected = self.invited or self.gathering_until is not None
        if not self.members or (not expected and all(m.parked for m in self.members.values())):
            self._end_join_phase(now)

    def _end_join_phase(self, now: int) -> None:
        self.phase_started_at, self.gathering_until = now, None
        present = [i for i, member in self.members.items() if member.parked]
        if self.members and not present:
            return  # Only absent static members are left, and one of them must come back to lead.
        self.generation += 1
        self.assigned = False
        if not self.members:
            self.state, self.protocol, self.leader = GroupState.EMPTY, None, ""
            return
        self.state = GroupState.COMPLETING
        self.leader = self.leader if self.leader in present else present[0]
        self.protocol = self.vote()
        self._unpark(now)
        for member in self.members.values():
            member.synced, member.assignment = False, b""

    def _assign(self, assignments: Mapping[str, bytes], now: int) -> None:
        if sum(map(len, assignments.values())) > MAX_GROUP_BYTES:
            raise GroupError(GroupErrorCode.GROUP_MAX_SIZE_REACHED)
        for member_id, member in self.members.items():
            member.assignment = assignments.get(member_id, b"")
        self.state, self.assigned = GroupState.STABLE, True
        self._unpark(now)

    def _unpark(self, now: int) -> None:
        for member in self.members.values():
            if member.parked:
                member.parked, member.heard_at = False, now

    def _phase_deadline(self) -> int:
        timeouts = (member.rebalance_timeout_ms for member in self.members.values())
        return self.phase_started_at + max(timeouts, default=0)

    def vote(self) -> str:
        """Picks the shared protocol that most members prefer."""
        offers = [member.protocols for member in self.members.values()]
        shared = set(offers[0]).intersection(*offers)
        votes = Counter(next(name for name in offer if name in shared) for offer in offers)
        return votes.most_common(1)[0][0]


def is_name(text: str) -> bool:
    """Whether the text can be a group's, a member's or a protocol's name in any metadata store."""
    return 0 < len(text.encode()) <= MAX_NAME_BYTES and "\0" not in text


def check_offer(applicant: Member, others: Collection[Collection[str]], type_fits: bool) -> None:
    """Refuses a join for its session timeout, or for protocols that the other members lack."""
    if not MIN_SESSION_TIMEOUT_MS <= applicant.session_timeout_ms <= MAX_SESSION_TIMEOUT_MS:
        raise GroupError(GroupErrorCode.INVALID_SESSION_TIMEOUT)
    if (
        not type_fits
        or len(applicant.protocols) > MAX_PROTOCOLS
        or not any(all(name in offer for offer in others) for name in applicant.protocols)
    ):
        raise GroupError(GroupErrorCode.INCONSISTENT_GROUP_PROTOCOL)


class _AnyMember(Protocol):
    instance_id: str | None


def find_leavers(
    members: Mapping[str, _AnyMember],
    invited: dict[str, int],
    leavers: Sequence[tuple[str, str | None]],
) -> tuple[set[str], list[GroupErrorCode | None]]:
    """Returns the members that a LeaveGroup names, and each leaver's error. Ends invitations."""
    holders = {m.instance_id: i for i, m in members.items() if m.instance_id is not None}
    gone: set[str] = set()
    errors: list[GroupErrorCode | None] = []
    for named, instance_id in leavers:
        member_id = named or holders.get(instance_id or "", "")
        member = None if member_id in gone else members.get(member_id)
        if member is not None and instance_id in (None, member.instance_id):
            gone.add(member_id)
            holders.pop(member.instance_id or "", None)
        elif invited.pop(member_id, None) is None:
            errors.append(unknown_member_error(instance_id in holders))
            continue
        errors.append(None)
    return gone, errors
