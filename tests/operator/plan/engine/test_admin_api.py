"""The admin API over HTTP, and its client when the engine or the registry is in trouble."""

import asyncio
from contextlib import aclosing

import aiohttp
import pytest

from lakestream.api import admin
from lakestream.api.streams import Stream
from lakestream.roles.admin import admin_of
from lakestream.schemas.errors import RegistryUnavailable
from lakestream_operator.admin_client import AdminClient, AdminUnavailable, HttpAdminApi
from tests.support.admin import TOKEN, serving
from tests.support.manifests import HOME, baseline, catalog, stream, user
from tests.support.stores import Stores
from tests.support.waiting import eventually, free_port

AVRO = {"type": "AVRO", "definition": '"string"'}


def create(topic, partitions=1):
    return admin.SetStream(Stream(HOME, topic, topic=topic), partitions)


async def test_a_refused_change_stops_no_other_and_every_broker_sees_the_rest(stores):
    async with (
        stores.open() as one,
        stores.open() as other,
        serving(one) as url,
        serving(other) as other_url,
        aclosing(HttpAdminApi(url, TOKEN)) as api,
        aclosing(HttpAdminApi(other_url, TOKEN)) as other_api,
    ):
        changes = [create("a"), create("no spaces"), create("b", 0), create("a"), create("c", 3)]
        report = await AdminClient(api).apply(changes)
        name, count, repeated, last = (report.refusal_of(change) for change in changes[1:])
        assert ("not a topic name" in name.message, name.retriable) == (True, False)
        assert ("partitions is 0" in count.message, count.retriable) == (True, False)
        assert (repeated.retriable, last) == (True, None)
        seen = await AdminClient(other_api).report()
        assert seen.catalog.topics == report.catalog.topics
        assert {name: len(s.log_ids) for name, s in seen.catalog.topics.items()} == {"a": 1, "c": 3}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("apply", b"{", "truncated"),
        ("apply", b'{"changes": [], "dryRun": true}', "dryRun"),
        ("apply", b'{"changes": [{"type": "SetUser", "name": "\xff"}]}', ""),
        (
            "apply",
            b'{"changes": [%s]}' % b",".join([b'{"type":"SetUser","name":"a"}'] * 2001),
            "2000",
        ),
        ("state?since=yesterday", None, "int"),
    ],
    ids=range(5),
)
async def test_a_bad_request_is_told_why(embedded_engine, path, body, words):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    async with serving(embedded_engine) as url, aiohttp.ClientSession(headers=headers) as http:
        answer = await http.request("POST" if body else "GET", f"{url}/v1/{path}", data=body)
        assert answer.status == 400
        assert words in (await answer.json())["message"]


async def test_a_wrong_token_is_reported_without_being_shown(embedded_engine):
    async with serving(embedded_engine) as url, aclosing(HttpAdminApi(url, "MARKER")) as api:
        with pytest.raises(AdminUnavailable, match="401") as caught:
            await AdminClient(api).report()
    assert "MARKER" not in str(caught.value)


async def test_an_outage_holds_edits_and_deletions_until_the_engine_is_back(operator):
    port, doomed = free_port(), stream("doomed", deletionPolicy="Delete")
    async with aclosing(HttpAdminApi(f"http://127.0.0.1:{port}", TOKEN)) as operator.api:
        operator.restart()
        async with serving(operator.engine, port):
            await operator.apply(stream(), stream("steady"), doomed)
        await operator.apply(stream(partitions=2))
        await operator.delete(doomed)
        assert operator.reasons(stream(), stream("steady")) == ["Applying", "Applied"]
        assert str(port) in operator.client.error
        assert operator.holds_finalizer(doomed)
        async with serving(operator.engine, port):
            await operator.apply(refresh=False)
    assert (operator.client.error, operator.holds_finalizer(doomed)) == (None, False)
    assert (len(operator.topic().log_ids), operator.topic("doomed")) == (2, None)


async def test_a_lost_answer_is_resolved_by_looking(operator, monkeypatch):
    apply = operator.api.apply

    async def unanswered(changes, known):
        await apply(changes, known)
        raise AdminUnavailable("the connection broke")

    await operator.apply()
    with monkeypatch.context() as patch:
        patch.setattr(operator.api, "apply", unanswered)
        await operator.apply(doomed := stream(deletionPolicy="Delete"))
        patch.setattr(operator.api, "state", lambda known: unanswered([], known))
        await operator.delete(doomed)
        assert operator.topic()
        assert operator.holds_finalizer(doomed)
    await operator.apply(refresh=False)
    assert (operator.topic(), operator.holds_finalizer(doomed)) == (None, False)


async def test_other_stores_behind_the_same_address_get_everything_again(operator, tmp_path):
    operator.secrets[HOME, "app-lakestream"] = {"password": b"secret"}
    await operator.apply(catalog(), baseline(), stream(), user())
    async with Stores.embedded(tmp_path).open() as operator.engine:
        operator.client.api = admin_of(operator.engine, None)
        await operator.apply()
        assert (operator.table(), list(operator.catalog.users)) == (
            "lake.data.orders",
            ["data.app"],
        )


async def test_a_registry_that_hangs_or_fails_delays_only_the_streams_that_need_it(operator):
    class Registry:
        answering, healthy = asyncio.Event(), False

        async def declare(self, subject, namespace, definition):
            await self.answering.wait()
            if not self.healthy:
                raise RegistryUnavailable("the registry answered 500")
            return 1

    async def reason_is(reason):
        await operator.apply()
        return operator.reasons(stream()) == [reason]

    operator.client.api = api = admin_of(operator.engine, registry := Registry())
    await operator.apply(stream(schema=AVRO), stream("plain"))
    assert operator.reasons(stream(), stream("plain")) == ["Applying", "Applied"]
    registry.answering.set()
    await eventually(lambda: reason_is("RegistryUnavailable"))
    assert operator.topic() is None
    registry.healthy = True
    await eventually(lambda: reason_is("Applied"))
    await api.close()
