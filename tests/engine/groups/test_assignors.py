"""The two assignors, and the patterns that choose their topics."""

import random

import pytest

from lakestream.groups import patterns
from lakestream.groups.assignors import Subscriber, by_range, uniformly
from lakestream.groups.classic import GroupError, GroupErrorCode
from tests.support.consumer_groups import Topics


def by_id(**partitions):
    return {topic.id: topic for topic in Topics(**partitions).by_name.values()}


def test_range_gives_a_member_the_same_runs_of_equal_topics():
    topics = by_id(a=5, b=5, c=1)
    a, b, c = topics
    members = [Subscriber([a, b], [9]), Subscriber([a, b, c], []), Subscriber([c], [])]
    assert by_range(members, topics) == [[0, 1, 2, 5, 6, 7], [3, 4, 8, 9, 10], []]


def test_uniform_moves_only_what_a_join_or_a_leave_must():
    topics, shares = by_id(a=40, b=17, c=3), []
    for count in range(1, 70):
        after = uniformly([Subscriber(list(topics), each) for each in [*shares, []]], topics)
        assert all(set(new) <= set(old) for old, new in zip(shares, after, strict=False))
        assert len(after[-1]) == 60 // count
        assert max(map(len, after)) - min(map(len, after)) <= 1
        shares = after
    while shares := shares[1:]:
        after = uniformly([Subscriber(list(topics), each) for each in shares], topics)
        assert all(set(old) <= set(new) for old, new in zip(shares, after, strict=True))
        assert max(map(len, after)) - min(map(len, after)) <= 1
        shares = after


def test_uniform_hands_over_a_part_of_each_topic():
    topics = by_id(a=4, b=4)
    _, second = uniformly(
        [Subscriber(list(topics), range(8)), Subscriber(list(topics), [])], topics
    )
    assert sorted(second) == [2, 3, 6, 7]


def test_uniform_balances_subscriptions_that_differ_and_then_moves_nothing():
    chance = random.Random(0)
    for _ in range(300):
        topics = by_id(**{name: chance.randint(1, 30) for name in "abcdef"})
        wishes = [chance.sample(list(topics), chance.randint(0, 4)) for _ in range(8)]
        logs = [log for topic in topics.values() for log in topic.logs]
        owners = {log: chance.choice([0, 0, 1, 2, None]) for log in logs}
        previous = [[log for log in logs if owners[log] == n] for n in range(8)]
        shares = uniformly(list(map(Subscriber, wishes, previous)), topics)
        allowed = [{log for i in wish for log in topics[i].logs} for wish in wishes]
        assert sorted(log for share in shares for log in share) == sorted(set().union(*allowed))
        for share, may in zip(shares, allowed, strict=True):
            assert set(share) <= may
            assert all(len(other) <= len(share) + 1 for other in shares if may & set(other))
        again = uniformly(list(map(Subscriber, wishes, shares)), topics)
        assert list(map(set, again)) == list(map(set, shares))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("orders", ["orders"]),
        ("^orders.*", ["orders", "orders.eu"]),
        ("old|orders", ["orders"]),
        (r"(?i)OLD-\pL+", ["old-orders"]),
        (r"\Qorders.eu", ["orders.eu"]),
        ("[[:alpha:]]{6}([.{(][a-z]{2,249})?", ["orders", "orders.eu"]),
        ("(a+)+b", []),  # A matcher that backtracks would never finish.
    ],
)
def test_a_pattern_matches_whole_names(pattern, expected):
    assert patterns.matching(pattern, ["orders", "orders.eu", "old-orders", "a" * 249]) == expected


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a(", "missing"),
        ("a)|(b", "unexpected"),
        ("a(?=b)", "perl operator"),
        (r"(a)\1", "escape"),
        ("a" * 4097, "longer"),
        ("(.?.?.?){1000}", "longer"),
        (r"(abcde)(?i)\Q\E{1000}", "longer"),
    ],
)
def test_a_pattern_that_re2_lacks_or_that_is_too_long_is_refused(pattern, cause):
    with pytest.raises(GroupError, match=cause) as caught:
        patterns.matching(pattern, [])
    assert caught.value.code is GroupErrorCode.INVALID_REGULAR_EXPRESSION
