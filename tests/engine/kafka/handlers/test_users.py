"""StreamUsers, as Kafka's ACLs and SCRAM credentials."""

import pytest

from lakestream.api.users import Operation, Rule
from lakestream.kafka.wire.errors import Code
from tests.support.api_cases import ANY_ACL
from tests.support.brokers import ThreadBroker
from tests.support.security import log_in, user
from tests.support.stores import Stores
from tests.support.wire import Wire

READ, WRITE, CREATE, DELETE, DESCRIBE, ALTER = Operation
USERS = [
    user("shop.reader", [Rule((READ,), topic="orders-*"), Rule((READ, WRITE), group="*")]),
    user(
        "shop.writer", [Rule((WRITE, ALTER), topic="orders-eu"), Rule((WRITE,), topic="orders-eu")]
    ),
    user("shop.payer", [Rule((WRITE,), transactional_id="pay")]),
    user("bank.anything"),
]
# The type of resource, its name, the type of pattern, the user and the operation.
PREFIX = {(2, "orders-", 4, "User:shop.reader", 3)}
GROUPS = {(3, "*", 3, "User:shop.reader", 3)}
LITERAL = {(2, "orders-eu", 3, "User:shop.writer", operation) for operation in (4, 7, 11)}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    stores = Stores.embedded(tmp_path_factory.mktemp("stores"))
    with ThreadBroker(stores, authentication=True) as broker, Wire(broker.address) as wire:
        broker.edit(lambda draft: [draft.put_user(each) for each in USERS])
        yield log_in(wire, "shop.reader")


@pytest.mark.parametrize(
    ("narrowed", "expected"),
    [
        ({}, PREFIX | GROUPS | LITERAL | {(5, "pay", 3, "User:shop.payer", 4)}),
        ({"principal_filter": "User:bank.anything"}, set()),
        ({"principal_filter": "User:shop.writer"}, LITERAL),
        ({"resource_type_filter": 3}, GROUPS),
        ({"operation": 3}, PREFIX | GROUPS),
        ({"permission_type": 2}, set()),
        ({"host_filter": "10.0.0.1"}, set()),
        ({"pattern_type_filter": 4}, PREFIX),
        ({"resource_name_filter": "orders-eu"}, LITERAL),
        ({"resource_name_filter": "orders-us", "pattern_type_filter": 2}, PREFIX | GROUPS),
    ],
)
def test_acls_are_the_rules_of_the_callers_namespace(shop, narrowed, expected):
    found = [
        (each.resource_type, each.resource_name, each.pattern_type, acl.principal, acl.operation)
        for each in shop.call("DescribeAcls", 3, **ANY_ACL | narrowed).resources
        for acl in each.acls
    ]
    assert sorted(found) == sorted(expected)


def test_another_namespaces_user_looks_like_none(shop):
    def described(*names):
        users = [{"name": name} for name in names]
        results = shop.call("DescribeUserScramCredentials", 0, users=users).results
        return {r.user: (r.error_code, [c.iterations for c in r.credential_infos]) for r in results}

    assert described() == {each.name: (Code.NONE, [4096]) for each in USERS[:3]}
    hidden = "bank.anything", "bank.nobody"
    assert described(*hidden) == {name: (Code.RESOURCE_NOT_FOUND, []) for name in hidden}
