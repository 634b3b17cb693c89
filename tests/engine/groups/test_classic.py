"""The group's state machine, with time as an argument."""

import copy
import struct

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from lakestream.api.overview import GroupState
from lakestream.groups import classic
from lakestream.groups.classic import GATHERING_MS, Group, GroupError, GroupErrorCode, Member

SESSION, REBALANCE = 10_000, 60_000


def subscription(*topics, tail=b""):
    names = b"".join(struct.pack(">h", len(topic)) + topic.encode() for topic in topics)
    return struct.pack(">hi", 1, len(topics)) + names + tail


def applicant(instance=None, protocols=("range",), metadata=None, session=SESSION):
    offers = dict.fromkeys(protocols, metadata or subscription("orders"))
    return Member(instance, "client", "/127.0.0.1", session, REBALANCE, offers)


def stable(*names, static=False):
    """A group at generation 1 and time GATHERING_MS, led by the first name."""
    group = Group()
    for name in names:
        group.join_new(name, applicant(f"pod-{name}" if static else None), "consumer", 0)
    group.advance(GATHERING_MS, {}, 0)
    for name in names:
        group.sync(name, None, 1, {n: n.encode() for n in names}, GATHERING_MS)
    assert (group.state, group.generation, group.leader) == (GroupState.STABLE, 1, names[0])
    return group


def error_of(group, step, *arguments):
    before = copy.deepcopy(group)
    with pytest.raises(GroupError) as raised:
        step(*arguments)
    assert group == before
    return raised.value.code


def test_members_that_start_together_share_the_first_generation():
    group = Group()
    group.join_new("a", applicant(), "consumer", 0)
    group.join_new("b", applicant(), "consumer", GATHERING_MS - 1)
    group.advance(GATHERING_MS, {}, 0)
    assert (group.state, group.due_at()) == (GroupState.PREPARING, 2 * GATHERING_MS - 1)
    group.advance(group.due_at(), {}, 0)
    assert (group.state, group.generation, set(group.members)) == (
        GroupState.COMPLETING,
        1,
        {"a", "b"},
    )


def test_a_follower_waits_for_the_leaders_assignment():
    group = stable("a", "b")
    for name in "ab":
        group.join(name, applicant(), "consumer", 2000)
    group.sync("b", None, 2, {"b": b"its own idea"}, 2000)
    assert group.assignment_of("b", None, 2) is None
    group.sync("a", None, 2, {"b": b"one"}, 2000)
    assert [group.assignment_of(name, None, 2) for name in "ab"] == [b"", b"one"]
    assert group.due_at() is None


def test_an_assignment_still_reaches_a_slow_follower_after_the_leader_has_rejoined():
    group = stable("a", "b")
    for name in "ab":
        group.join(name, applicant(), "consumer", 2000)
    group.sync("a", None, 2, {"b": b"give up 3"}, 2000)
    group.join("a", applicant(), "consumer", 2001)
    group.sync("b", None, 2, {}, 2002)
    assert (group.state, group.assignment_of("b", None, 2)) == (GroupState.PREPARING, b"give up 3")
    assert not group.members["b"].parked


def test_a_rebalance_before_the_assignment_sends_followers_back_to_join():
    group = stable("a", "b")
    for name in "ab":
        group.join(name, applicant(), "consumer", 2000)
    group.sync("b", None, 2, {}, 2000)
    group.join_new("c", applicant(), "consumer", 2001)
    assert (
        error_of(group, group.assignment_of, "b", None, 2) is GroupErrorCode.REBALANCE_IN_PROGRESS
    )
    assert (
        error_of(group, group.sync, "a", None, 2, {}, 2002) is GroupErrorCode.REBALANCE_IN_PROGRESS
    )


@pytest.mark.parametrize(
    ("name", "metadata", "state"),
    [
        ("b", None, GroupState.STABLE),
        ("b", b"other", GroupState.PREPARING),
        ("a", None, GroupState.PREPARING),
    ],
)
def test_a_rejoin_rebalances_only_for_the_leader_or_a_change(name, metadata, state):
    group = stable("a", "b")
    group.join(name, applicant(metadata=metadata), "consumer", 2000)
    assert group.state is state


def test_the_protocol_is_the_shared_one_that_most_prefer():
    group = Group()
    offers = [("own", "range", "sticky"), ("sticky", "range"), ("sticky", "range")]
    for name, protocols in zip("abc", offers, strict=True):
        group.join_new(name, applicant(protocols=protocols), "consumer", 0)
    group.advance(GATHERING_MS, {}, 0)
    assert group.protocol == "sticky"


@pytest.mark.parametrize(
    ("member", "kind", "expected"),
    [
        (applicant(protocols=("sticky",)), "consumer", GroupErrorCode.INCONSISTENT_GROUP_PROTOCOL),
        (applicant(protocols=()), "consumer", GroupErrorCode.INCONSISTENT_GROUP_PROTOCOL),
        (applicant(), "connect", GroupErrorCode.INCONSISTENT_GROUP_PROTOCOL),
        (applicant(session=5_999), "consumer", GroupErrorCode.INVALID_SESSION_TIMEOUT),
        (applicant(session=1_800_001), "consumer", GroupErrorCode.INVALID_SESSION_TIMEOUT),
        (applicant(metadata=bytes(4 * 2**20)), "consumer", GroupErrorCode.GROUP_MAX_SIZE_REACHED),
    ],
    ids=["protocol", "none", "type", "short", "long", "large"],
)
def test_an_unfit_member_is_refused_and_disturbs_nobody(member, kind, expected):
    group = stable("a")
    assert error_of(group, group.join_new, "b", member, kind, 2000) is expected
    assert error_of(group, group.invite, "b", member, kind, 2000) is expected


def test_a_full_group_still_takes_its_own_members_back(monkeypatch):
    monkeypatch.setattr(classic, "MAX_MEMBERS", 2)
    group = stable("a")
    group.invite("b", applicant(), "consumer", 2000)
    full = error_of(group, group.invite, "c", applicant(), "consumer", 2000)
    assert full is GroupErrorCode.GROUP_MAX_SIZE_REACHED
    for name in "ba":
        group.join(name, applicant(), "consumer", 2000)
    assert (group.state, len(group.members)) == (GroupState.COMPLETING, 2)


def test_an_invitation_holds_up_a_rebalance_until_it_lapses():
    group = stable("a")
    group.invite("b", applicant(), "consumer", 2000)
    group.join("a", applicant(), "consumer", 2000)
    assert (group.state, group.due_at()) == (GroupState.PREPARING, 2000 + SESSION)
    group.advance(2000 + SESSION, {}, 0)
    assert group.state is GroupState.COMPLETING
    late = error_of(group, group.join, "b", applicant(), "consumer", 2000 + SESSION)
    assert late is GroupErrorCode.UNKNOWN_MEMBER_ID


def test_a_silent_member_is_expelled_at_its_session_timeout():
    group, deadline = stable("a", "b"), GATHERING_MS + SESSION
    assert group.advance(deadline - 1, {}, 0) == []
    assert group.advance(deadline, {"a": deadline - 1}, 0) == ["b"]
    assert group.state is GroupState.PREPARING


def test_timeouts_start_afresh_after_an_outage():
    group, resumed = stable("a", "b"), 1_000_000
    group.join("a", applicant(), "consumer", 2000)
    assert group.advance(resumed + SESSION - 1, {}, resumed) == []
    assert group.due_at() == resumed + REBALANCE
    assert group.advance(resumed + SESSION, {}, resumed) == ["b"]


def test_a_member_that_beats_but_never_rejoins_goes_at_the_rebalance_timeout():
    group, deadline = stable("a", "b"), 2000 + REBALANCE
    group.join_new("c", applicant(), "consumer", 2000)
    group.join("b", applicant(), "consumer", 2000)
    assert group.advance(deadline - 1, {"a": deadline - 1}, 0) == []
    assert group.advance(deadline, {"a": deadline}, 0) == ["a"]
    assert (group.state, group.generation, group.leader) == (GroupState.COMPLETING, 2, "b")


def test_a_leader_that_beats_but_never_assigns_goes_at_the_rebalance_timeout():
    group, deadline = stable("a", "b"), 2000 + REBALANCE
    for name in "ab":
        group.join(name, applicant(), "consumer", 2000)
    group.sync("b", None, 2, {}, 2000)
    assert group.advance(deadline, {"a": deadline}, 0) == ["a"]
    assert (group.state, group.members["b"].heard_at) == (GroupState.PREPARING, deadline)


def test_stale_generations_and_unknown_members_are_fenced():
    group = stable("a")
    assert error_of(group, group.sync, "a", None, 0, {}, 2000) is GroupErrorCode.ILLEGAL_GENERATION
    assert error_of(group, group.sync, "z", None, 1, {}, 2000) is GroupErrorCode.UNKNOWN_MEMBER_ID


def test_the_last_member_to_leave_empties_the_group():
    group = stable("a", "b")
    answers = group.leave([("a", None), ("z", None), ("b", None), ("a", None)], 2000)
    assert answers == [
        None,
        GroupErrorCode.UNKNOWN_MEMBER_ID,
        None,
        GroupErrorCode.UNKNOWN_MEMBER_ID,
    ]
    assert (group.state, group.generation, group.due_at()) == (GroupState.EMPTY, 2, None)


def test_a_static_member_returns_to_its_partitions_and_fences_its_old_self():
    group = stable("a", "b", static=True)
    fresh = applicant("pod-a", metadata=subscription("orders", tail=b"owns nothing"))
    group.join_new("a2", fresh, "consumer", 2000)
    group.sync("a2", "pod-a", 1, {"a2": b"everything"}, 2000)
    assert (group.state, group.generation, group.leader) == (GroupState.STABLE, 1, "a2")
    assert group.assignment_of("a2", "pod-a", 1) == b"a"
    assert error_of(group, group.member, "a", "pod-a") is GroupErrorCode.FENCED_INSTANCE_ID
    assert group.leave([("a", "pod-a")], 2000) == [GroupErrorCode.FENCED_INSTANCE_ID]


def test_a_static_member_that_returns_with_other_topics_rebalances():
    group = stable("a", "b", static=True)
    group.join_new("b2", applicant("pod-b", metadata=subscription("refunds")), "consumer", 2000)
    assert group.state is GroupState.PREPARING
    assert group.subscribed_topics() == {"orders", "refunds"}


def test_a_static_member_keeps_its_seat_through_a_rebalance_but_does_not_lead():
    group, deadline = stable("a", "b", static=True), 2000 + REBALANCE
    group.join("b", applicant("pod-b", metadata=b"new"), "consumer", 2000)
    assert group.advance(deadline, {"a": deadline}, 0) == []
    assert (group.generation, group.leader, set(group.members)) == (2, "b", {"a", "b"})


def test_an_administrator_removes_a_static_member_by_its_instance():
    group = stable("a", "b", static=True)
    assert group.leave([("", "pod-b"), ("", "pod-z")], 2000) == [
        None,
        GroupErrorCode.UNKNOWN_MEMBER_ID,
    ]
    assert set(group.members) == {"a"}


@pytest.mark.parametrize("metadata", [b"\0", subscription("orders")[:-1], b"\0\0\x7f\xff\xff\xff"])
def test_an_unreadable_subscription_tells_nothing(metadata):
    group = Group()
    group.join_new("a", applicant(metadata=metadata), "consumer", 0)
    assert group.subscribed_topics() is None


class AnyOrder(RuleBasedStateMachine):
    """Whatever clients do, the invariants hold, and silence always ends in an empty group."""

    members = st.builds(
        applicant,
        st.sampled_from([None, None, "pod-1", "pod-2"]),
        st.sampled_from([("x",), ("x", "y"), ("y", "x"), ("y",)]),
        st.sampled_from([None, subscription("other")]),
    )
    pick = st.integers(0, 5)

    def __init__(self):
        super().__init__()
        self.group, self.now, self.issued, self.given = Group(), 0, 0, {}

    def attempt(self, step, *arguments):
        before = copy.deepcopy(self.group)
        try:
            step(*arguments, self.now)
        except GroupError:
            assert self.group == before
        assert self.group.generation - before.generation in (0, 1)

    def someone(self, pick):
        known = [*self.group.members, *self.group.invited, "stranger"]
        return known[pick % len(known)]

    @rule(member=members, invited=st.booleans())
    def arrive(self, member, invited):
        self.issued += 1
        step = self.group.invite if invited else self.group.join_new
        self.attempt(step, f"m{self.issued}", member, "consumer")

    @rule(pick=pick, member=members)
    def join(self, pick, member):
        self.attempt(self.group.join, self.someone(pick), member, "consumer")

    @rule(pick=pick)
    def sync(self, pick):
        self.issued += 1
        shares = dict.fromkeys(self.group.members, b"%d" % self.issued)
        self.attempt(self.group.sync, self.someone(pick), None, self.group.generation, shares)

    @rule(pick=pick)
    def leave(self, pick):
        self.attempt(self.group.leave, [(self.someone(pick), None)])

    @rule(ms=st.sampled_from([1, GATHERING_MS, SESSION, REBALANCE]), beating=st.booleans())
    def wait(self, ms, beating):
        self.now += ms
        self.group.advance(self.now, dict.fromkeys(self.group.members, self.now * beating), 0)
        assert (self.group.due_at() or self.now + 1) > self.now

    @invariant()
    def holds(self):
        group, members = self.group, self.group.members.values()
        assert bool(members) == (group.state not in (GroupState.DEAD, GroupState.EMPTY))
        instances = [m.instance_id for m in members if m.instance_id]
        assert len(instances) == len(set(instances))
        if group.state in (GroupState.COMPLETING, GroupState.STABLE):
            assert group.leader in group.members
            assert all(group.protocol in member.protocols for member in members)
        if group.state is GroupState.STABLE:
            assert not any(member.parked for member in members)
            (share,) = {member.assignment for member in members}
            assert self.given.setdefault(group.generation, share) == share

    def teardown(self):
        for _ in range(4):
            self.now += REBALANCE
            self.group.advance(self.now, {}, 0)
        assert not self.group.members


AnyOrder.TestCase.settings = settings(max_examples=60, stateful_step_count=30)
test_any_order_of_requests = AnyOrder.TestCase
