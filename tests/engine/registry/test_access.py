import base64
import json

import aiohttp
import pytest

from lakestream.api.users import Operation, Rule
from tests.support.decoding import record
from tests.support.registry import serving_registry
from tests.support.security import password_of, user

SECRET = {"schema": json.dumps(record("Secret", salary="long"))}
ORDER = {
    "schema": json.dumps(record(secret="Secret")),
    "references": [{"name": "Secret", "subject": "part", "version": 1}],
}


@pytest.fixture
async def call(embedded_engine):
    """`shop` has the subjects part (id 1), orders-value (2) and private-value (3)."""

    def declare(draft):
        draft.create_topic("shop", "orders", grants={"finance": (Operation.READ,)})
        draft.create_topic("shop", "private")
        for name in "shop.admin", "finance.admin", "rival.admin":
            draft.put_user(user(name))
        draft.put_user(user("shop.reader", [Rule((Operation.READ,), topic="orders")]))

    async def call(name, method, path, body=None):
        login = base64.b64encode(f"{name}:{password_of(name)}".encode()).decode()
        headers = {"Authorization": f"Basic {login}"}
        async with session.request(method, url + path, json=body, headers=headers) as answer:
            found = await answer.json(content_type=None)
        return found if answer.status == 200 else found["error_code"]

    await embedded_engine.catalog.edit(declare)
    async with (
        serving_registry(embedded_engine, authentication=True) as url,
        aiohttp.ClientSession() as session,
    ):
        for subject, body in (
            ("part", SECRET),
            ("orders-value", ORDER),
            ("private-value", {"schema": '"int"'}),
        ):
            assert "id" in await call("shop.admin", "POST", f"/subjects/{subject}/versions", body)
        yield call


async def test_another_namespace_sees_and_changes_nothing(call):
    assert await call("rival.admin", "GET", "/subjects?deleted=true") == []
    for tail in "", "/schema", "/subjects", "/versions":
        assert await call("rival.admin", "GET", f"/schemas/ids/1{tail}") == 40403
    for subject in "part", "orders-value":
        for method, path, code in [
            ("GET", "/subjects/{}/versions", 40401),
            ("GET", "/subjects/{}/versions/1", 40401),
            ("GET", "/subjects/{}/versions/latest/schema", 40401),
            ("GET", "/subjects/{}/versions/1/referencedby", 40401),
            ("GET", "/config/{}?defaultToGlobal=true", 40401),
            ("POST", "/subjects/{}", 40401),
            ("POST", "/compatibility/subjects/{}/versions/1?verbose=true", 40401),
            ("POST", "/compatibility/subjects/{}/versions", 40401),
            ("POST", "/subjects/{}/versions", 40301),
            ("DELETE", "/subjects/{}", 40301),
            ("DELETE", "/subjects/{}/versions/1", 40301),
            ("PUT", "/config/{}", 40301),
        ]:
            body = {"POST": SECRET, "PUT": {"compatibility": "NONE"}}.get(method)
            assert await call("rival.admin", method, path.format(subject), body) == code, path
    assert await call("rival.admin", "POST", "/subjects/mine/versions", ORDER) == 42201
    assert await call("rival.admin", "POST", "/subjects/orders-key/versions", SECRET) == 40301


async def test_listings_guids_and_metadata_show_only_what_the_caller_may_read(call):
    tagged = SECRET | {"metadata": {"properties": {"owner": "hr"}}}
    guid = (await call("shop.admin", "POST", "/subjects/part/versions", tagged))["guid"]
    paths = {
        f"/schemas/guids/{guid}": 40403,
        f"/schemas/guids/{guid}/ids": 40403,
        "/subjects/part/metadata?key=owner&value=hr": 40401,
        "/schemas?subjectPrefix=part&deleted=true": [],
    }
    for path, hidden in paths.items():
        assert await call("shop.reader", "GET", path) not in (hidden, 404)
        for stranger in "rival.admin", "finance.admin":
            assert await call(stranger, "GET", path) == hidden
    assert [s["subject"] for s in await call("finance.admin", "GET", "/schemas")] == [
        "orders-value"
    ]
    assert await call("rival.admin", "POST", "/subjects/part/versions", {"metadata": {}}) == 40301


async def test_another_namespaces_spelling_and_defaults_stay_its_own(call):
    await call("shop.admin", "PUT", "/config", {"defaultMetadata": {"properties": {"a": "b"}}})
    respelled = json.dumps(record("Secret", salary={"type": "long"}))
    own = await call("rival.admin", "POST", "/subjects/mine/versions", {"schema": respelled})
    assert (own["id"], own["schema"], own.get("metadata")) == (4, respelled, None)
    assert await call("rival.admin", "GET", "/config") == {"compatibilityLevel": "BACKWARD"}


async def test_another_namespaces_protobuf_comments_stay_its_own(call):
    def body(comment):
        return {"schemaType": "PROTOBUF", "schema": f'syntax = "proto3"; message M {{}} {comment}'}

    theirs = await call("shop.admin", "POST", "/subjects/theirs/versions", body("// Secret"))
    own = await call("rival.admin", "POST", "/subjects/own/versions", body(""))
    assert (own["schema"], own["id"]) == (body("")["schema"], theirs["id"] + 1)
    assert await call("rival.admin", "GET", f"/schemas/guids/{theirs['guid']}") == 40403
    for path in "own", "own/versions", "second/versions":
        for comment in "", "// Another":
            found = await call("rival.admin", "POST", f"/subjects/{path}", body(comment))
            assert (found["id"], found["version"]) == (own["id"], 1)
    again = await call("shop.admin", "POST", "/subjects/again/versions", body(""))
    assert again["id"] == theirs["id"]


async def test_a_grant_opens_the_topics_subjects_and_what_they_refer_to(call):
    assert await call("finance.admin", "GET", "/subjects") == ["orders-value"]
    assert (await call("finance.admin", "GET", "/schemas/ids/2"))["schema"] == ORDER["schema"]
    assert (await call("finance.admin", "GET", "/subjects/part/versions/1"))["id"] == 1
    assert await call("finance.admin", "GET", "/subjects/part/versions/latest") == 40401
    assert await call("finance.admin", "GET", "/schemas/ids/3") == 40403
    assert await call("finance.admin", "POST", "/subjects/orders-value/versions", SECRET) == 40301


async def test_a_user_is_held_to_its_rules(call):
    assert await call("shop.reader", "GET", "/subjects") == ["orders-value", "part"]
    assert await call("shop.reader", "GET", "/schemas/ids/3") == 40403
    for subject in "orders-value", "part", "new":
        assert await call("shop.reader", "POST", f"/subjects/{subject}/versions", SECRET) == 40301
    assert await call("shop.reader", "PUT", "/config", {"compatibility": "NONE"}) == 40301
    assert await call("shop.nobody", "GET", "/subjects") == 401


async def test_a_default_level_stays_in_its_namespace(call):
    await call("rival.admin", "PUT", "/config", {"compatibility": "NONE"})
    assert await call("rival.admin", "GET", "/config") == {"compatibilityLevel": "NONE"}
    assert await call("shop.admin", "POST", "/subjects/private-value/versions", SECRET) == 409
