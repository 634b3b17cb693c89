"""What the registry's routes add to the registry: worded errors, and bounded listings."""

import itertools

import aiohttp

from lakestream.api.errors import StoreUnavailable
from lakestream.registry import builtin
from lakestream.web import registry
from tests.support.registry import serving_registry


async def test_the_registry_does_not_show_a_tenant_what_a_store_said():
    async def outage():
        raise StoreUnavailable("no route to db.internal")

    response = await registry._respond(outage)
    assert (response.status, "db.internal" in response.text) == (503, False)


async def test_a_registry_listing_is_read_in_pages_and_has_a_cap(embedded_engine, monkeypatch):
    monkeypatch.setattr(builtin, "_PAGE", 2)
    monkeypatch.setattr(registry, "MAX_LISTING_BYTES", 200)
    async with serving_registry(embedded_engine) as url, aiohttp.ClientSession() as session:

        async def ask(path, **body):
            async with session.request("POST" if body else "GET", url + path, json=body) as answer:
                return await answer.json(content_type=None)

        for subject, schema in itertools.product("abcd", ('"int"', '"long"', '"double"')):
            await ask(f"/subjects/{subject}/versions", schema=schema)
        for listing in ("/subjects", "/schemas/ids/2/subjects"):
            assert "page it with" in (await ask(listing))["message"]
            assert await ask(f"{listing}?limit=3") == ["a", "b", "c"]
            assert await ask(f"{listing}?offset=1") == ["b", "c", "d"]
        monkeypatch.setattr(registry, "MAX_LISTING_BYTES", 1000)
        assert len(await ask("/schemas?limit=4")) == 4
        await ask("/subjects/a1/versions", schema='"int"', metadata={"sensitive": ["x" * 1000]})
        assert "page it with" in (await ask("/schemas?limit=4"))["message"]
        assert [each["subject"] for each in await ask("/schemas?offset=3&limit=1")] == ["a1"]
