"""Rules, grants and namespaces."""

import pytest

from lakestream.api.access import Access
from lakestream.api.streams import Stream
from lakestream.api.users import Operation, Rule, User, Verifier

READ, WRITE, DESCRIBE = Operation.READ, Operation.WRITE, Operation.DESCRIBE


def access(*rules):
    return Access("shop", User("shop.app", "shop", Verifier(b"", 1, b"", b""), rules))


@pytest.mark.parametrize(
    ("rule", "operation", "owner", "grants", "allowed"),
    [
        (Rule((READ,), topic="orders"), READ, "shop", {}, True),
        (Rule((READ,), topic="orders"), DESCRIBE, "shop", {}, True),
        (Rule((READ,), topic="orders"), WRITE, "shop", {}, False),
        (Rule((DESCRIBE,), topic="orders"), READ, "shop", {}, False),
        (Rule((), topic="orders"), DESCRIBE, "shop", {}, False),
        (Rule((READ,), topic="order"), READ, "shop", {}, False),
        (Rule((READ,), topic="order*"), READ, "shop", {}, True),
        (Rule((READ,), topic="*ders"), READ, "shop", {}, False),
        (Rule((READ,), group="*"), READ, "shop", {}, False),
        (Rule((READ,), topic="*"), DESCRIBE, "bank", {}, False),
        (Rule((READ,), topic="*"), READ, "bank", {"shop": (READ,)}, True),
        (Rule((READ,), topic="*"), READ, "bank", {"other": (READ,)}, False),
        (Rule((READ, WRITE), topic="*"), WRITE, "bank", {"shop": (READ,)}, False),
        (Rule((READ,), topic="*"), WRITE, "bank", {"shop": (READ, WRITE)}, False),
    ],
)
def test_a_topic_needs_a_rule_and_across_namespaces_also_a_grant(
    rule, operation, owner, grants, allowed
):
    stream = Stream(owner, "orders", topic="orders", grants=grants)
    assert access(rule).topic(operation, "orders", stream) is allowed


def test_a_group_needs_a_rule_and_is_never_shared():
    caller = access(Rule((READ,), group="app-*"), Rule((READ,), topic="*"))
    owners = (None, "shop", "bank")
    assert [caller.group(READ, "app-1", owner) for owner in owners] == [True, True, False]
    assert not caller.group(READ, "other", "shop")
    assert not caller.group(Operation.DELETE, "app-1", "shop")
