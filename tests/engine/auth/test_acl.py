"""A request's access answers for the operations that its API declares, and for no other."""

from lakestream.api.access import Access
from lakestream.api.users import Operation, Rule
from lakestream.auth.acl import BoundAccess, RequiredAcl
from tests.support.security import user

READ, WRITE, CREATE, DELETE, DESCRIBE, ALTER = Operation


def allowed(access, **acl):
    bound = BoundAccess(access, RequiredAcl(**acl))
    return bound.topic("t", None), bound.group("g", None), bound.auto_create("t")


def test_what_is_not_declared_is_denied_even_without_authentication():
    anyone = Access("default")
    assert allowed(anyone) == (False, False, False)
    assert allowed(anyone, topic=READ) == (True, False, False)
    assert allowed(anyone, group=READ) == (False, True, False)
    assert allowed(anyone, auto_create=CREATE) == (False, False, True)


def test_the_declared_operation_is_the_one_that_is_checked():
    rules = [Rule((READ,), topic="*"), Rule((READ,), group="*")]
    reader = Access("shop", user("shop.reader", rules))
    assert allowed(reader, topic=READ, group=READ, auto_create=CREATE) == (True, True, False)
    assert allowed(reader, topic=WRITE, group=DELETE) == (False, False, False)
    assert BoundAccess(reader, RequiredAcl()).group_operations("g") == [READ, DESCRIBE]
