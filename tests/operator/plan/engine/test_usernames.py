"""A StreamUser's own `username`, which must never cost another tenant its login."""

import pytest

from lakestream.auth.authenticator import Authenticator
from lakestream_operator.resources import Invalid, parse
from tests.support.manifests import cluster, user

READS = [{"topic": "*", "operations": ["Read"]}]


@pytest.fixture
def login(operator):
    def declare(name, namespace, password="pw", **spec):
        if password:
            operator.secrets[namespace, f"{name}-lakestream"] = {"password": password.encode()}
        return user(name, namespace, access=READS, **spec)

    return declare


async def namespace_of(operator, name, password):
    authenticator = Authenticator(operator.engine.catalog, required=True, secret=None)
    access = await authenticator.by_password("127.0.0.1", name, password.encode())
    return access and access.namespace


async def test_a_user_logs_in_by_its_username_alone_and_a_rename_ends_the_old_one(operator, login):
    await operator.apply(app := login("app", "shop", username="Legacy_App@corp"))
    assert operator.condition(app).details["username"] == "Legacy_App@corp"
    assert await namespace_of(operator, "Legacy_App@corp", "pw") == "shop"
    assert set(operator.catalog.users) == {"Legacy_App@corp"}
    await operator.apply(login("app", "shop"))
    assert set(operator.catalog.users) == {"shop.app"}
    await operator.apply(app)
    await operator.remove(app)
    assert not operator.catalog.users


async def test_the_incumbent_keeps_a_name_from_an_older_resource_even_while_suspended(
    operator, login
):
    await operator.apply(login("old", "bank"), holder := login("app", "shop", username="etl"))
    for suspend in (False, True):
        operator.restart()
        rival = login("old", "bank", "theirs", username="etl")
        await operator.apply(rival, login("app", "shop", username="etl", suspend=suspend))
        assert operator.reasons(rival) == ["UsernameConflict"]
        assert "shop" not in operator.condition(rival).message
        assert await namespace_of(operator, "etl", "pw") == "shop"
    await operator.remove(holder)
    assert await namespace_of(operator, "etl", "theirs") == "bank"


async def test_a_refused_rename_keeps_the_login_and_still_takes_access_away(operator, login):
    await operator.apply(login("holder", "bank", username="etl"), login("app", "shop"))
    before = operator.catalog.users["shop.app"]
    await operator.apply(renamed := user("app", "shop", username="etl"))
    assert operator.reasons(renamed) == ["UsernameConflict"]
    after = operator.catalog.users["shop.app"]
    assert (after.verifier, after.rules) == (before.verifier, ())


async def test_an_heir_without_a_password_does_not_inherit_the_last_holders(operator, login):
    holder, heir = login("a", "shop", username="etl"), login("b", "bank", None, username="etl")
    await operator.apply(holder, heir)
    await operator.remove(holder)
    assert operator.reasons(heir) == ["SecretNotFound"]
    assert not operator.catalog.users


@pytest.mark.parametrize("name", ["bank.app", "data.admin"])
async def test_a_tenant_cannot_take_a_name_of_another_namespace(operator, login, name):
    await operator.apply(thief := login("x", "shop", username=name))
    assert operator.reasons(thief) == ["UsernameConflict"]
    assert not operator.catalog.users


@pytest.mark.parametrize("suspend", [False, True])
async def test_a_later_tenant_gets_its_name_from_whoever_had_it(operator, login, suspend):
    early = login("x", "shop", username="svc.orders")
    await operator.apply(cluster(allowedNamespaces=["*"]), early)
    await operator.apply(login("other", "svc"))
    assert await namespace_of(operator, "svc.orders", "pw") == "shop"
    operator.put(login("x", "shop", username="svc.orders", suspend=suspend))
    await operator.apply(rightful := login("orders", "svc", "theirs"))
    assert operator.reasons(rightful) == ["Applied"]
    assert await namespace_of(operator, "svc.orders", "theirs") == "svc"
    assert await namespace_of(operator, "svc.orders", "pw") is None


@pytest.mark.parametrize("name", ["", "a:b", 'a"b', "a\\b", "../x", "a b", "a\n"])
def test_a_name_that_would_break_a_login_line_is_refused(name):
    assert isinstance(parse(user(username=name)), Invalid)
