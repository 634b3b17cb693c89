"""This release beside a later one, which is played by JSON with fields that do not exist yet."""

import json
from contextlib import aclosing

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from msgspec.structs import asdict, replace

from lakestream.api import admin
from lakestream.api.errors import FormatTooNew
from lakestream.api.policy import MaterializationPolicy
from lakestream.api.streams import ClusterSettings
from lakestream.metadata.schema import catalog_entries as entries
from lakestream.metadata.schema import cluster as cluster_row
from lakestream_operator.admin_client import AdminClient, AdminUnavailable, HttpAdminApi
from lakestream_operator.plan.conditions import Health
from lakestream_operator.plan.engine import convert
from tests.support.admin import TOKEN, serving
from tests.support.manifests import HOME, catalog, cluster, policy, stream, user


class LaterPolicy(MaterializationPolicy, frozen=True):
    masked_columns: tuple[str, ...] = ()


async def stored(engine, kind):
    query = entries.select().where(entries.c.kind == kind)
    return json.loads(await engine.metadata.read(lambda c: c.execute(query).one().body))


async def store_as_a_later_release(engine, kind, edit):
    body = await stored(engine, kind)
    edit(body)

    def write(connection):
        version = connection.execute(cluster_row.select()).one().catalog_version + 1
        text = json.dumps(body | ({"version": version} if kind == "streams" else {}))
        connection.execute(cluster_row.update().values(catalog_version=version))
        connection.execute(
            entries.update().where(entries.c.kind == kind).values(body=text, version=version)
        )

    await engine.metadata.write(write, watermark=False)


def new_topic(name="a", **fields):
    body = {"namespace": HOME, "name": name, "topic": name, **fields}
    return {"type": "SetStream", "stream": body, "partitions": 1}


SORTED = {"column": "id", "direction": "ASC", "nullsFirst": False}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {
                "type": "SetSettings",
                "settings": {"quota": 1, "gcPaused": True},
                "fields": ["gcPaused"],
            },
            "settings.quota",
        ),
        ({"type": "SetSettings", "settings": {}, "fields": ["quota"]}, "quota"),
        ({"type": "SetQuota"}, "SetQuota"),
        (new_topic() | {"placement": "near"}, "placement"),
        (new_topic(schema={"type": "THRIFT"}), "THRIFT"),
        (
            new_topic(policy={"table": {"sortBy": [SORTED, SORTED | {"collation": "sv"}]}}),
            "stream.policy.table.sortBy[1].collation",
        ),
    ],
)
async def test_a_change_that_is_too_new_is_refused_by_name_and_alone(
    embedded_engine, change, named
):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    async with serving(embedded_engine) as url, aiohttp.ClientSession(headers=headers) as http:
        answer = await http.post(f"{url}/v1/apply", json={"changes": [change, new_topic("b")]})
        ((position, refusal),) = (await answer.json())["refusals"].items()
    assert (position, refusal["kind"]) == ("0", "unsupported")
    assert named in refusal["message"]
    current = embedded_engine.catalog.current
    assert (list(current.topics), current.settings) == (["b"], ClusterSettings())


async def test_a_newer_operator_says_which_field_its_brokers_lack(operator, monkeypatch):
    declared = convert.declared_policy

    def with_a_later_field(spec):
        return LaterPolicy(**asdict(declared(spec)), masked_columns=("card",))

    async with serving(operator.engine) as url, aclosing(HttpAdminApi(url, TOKEN)) as operator.api:
        operator.restart()
        with monkeypatch.context() as patch:
            patch.setattr(convert, "declared_policy", with_a_later_field)
            default = cluster(defaultMaterialization={"catalogRef": "lake"})
            await operator.apply(default, catalog(), stream())
        condition = operator.condition(default)
        assert (condition.reason, condition.health) == ("BrokerTooOld", Health.RECONCILING)
        assert "settings.materialization.maskedColumns" in condition.message
        assert (operator.reasons(stream()), operator.table()) == (["Applied"], None)
        await operator.apply()
    assert (operator.reasons(default), operator.table()) == (["Applied"], "lake.data.orders")


async def test_an_operator_reads_every_stream_again_from_another_release(operator, monkeypatch):
    await operator.apply(stream())
    state, asked = operator.api.state, []

    async def upgraded(known):
        asked.append(known.version)
        return replace(await state(known), release="9.0.0")

    monkeypatch.setattr(operator.api, "state", upgraded)
    for _ in range(2):
        await operator.apply()
    version = operator.catalog.version
    assert (asked, operator.client.last.release) == ([version, 0, version], "9.0.0")


async def test_an_older_operator_sends_only_the_fields_that_it_changes(operator, monkeypatch):
    await operator.apply(catalog(), stream(), policy(catalogRef="lake"))
    apply, sent = operator.api.apply, []

    async def watched(changes, known):
        sent.extend(change.fields for change in changes)
        return await apply(changes, known)

    monkeypatch.setattr(operator.api, "apply", watched)
    await operator.apply(cluster(gc={"paused": True}), stream(profile="LowLatency"))
    assert sent == [("gcPaused",), ("config", "owner")]

    unseen = replace(operator.topic(), policy=None, properties={"a": "b"})
    settings = admin.SetSettings(ClusterSettings(default_partitions=3), ("defaultPartitions",))
    await apply([settings, admin.SetStream(unseen, 1, ("properties",))], admin.Known())
    assert (operator.table(), operator.topic().properties["a"]) == ("lake.data.orders", "b")
    assert operator.catalog.settings.gc_paused


async def test_an_older_operator_passes_over_new_fields_and_names_an_answer_it_cannot_read():
    answer = {"known": {}, "release": "9.0.0", "settings": {"quota": 1}, "streams": [], "more": 1}
    maps = ("namespaces", "tableCatalogs", "users", "versions", "progress", "catalogStatuses")
    answer |= {name: {} for name in maps}

    async def state(request):
        assert request.headers["User-Agent"].startswith("lakestream-operator/0.")
        return web.json_response(answer)

    async with (
        RawTestServer(state) as server,
        aclosing(HttpAdminApi(str(server.make_url("")), "t")) as api,
    ):
        assert (await AdminClient(api).report()).release == "9.0.0"
        answer["progress"] = {"id": {"table": {"state": "MIGRATING", "table": "t"}}}
        with pytest.raises(AdminUnavailable, match=r"MIGRATING.*upgrade the operator"):
            await AdminClient(api).report()


async def test_an_older_process_keeps_what_it_does_not_know_in_the_entries_it_edits(operator):
    def reading(*names):
        return user(access=[{"topic": name, "operations": ["Read"]} for name in names])

    def extend_stream(body):
        body |= {"quota": 1, "schema": {"subject": "s"}, "config": {"later.config": "on"}}
        body["policy"]["framework"]["maskedColumns"] = ["card"]

    operator.secrets[HOME, "app-lakestream"] = {"password": b"secret"}
    paused = policy(catalogRef="lake", framework={"paused": True})
    await operator.apply(catalog(), stream(), paused, reading("a", "b"))
    engine = operator.engine
    await store_as_a_later_release(engine, "streams", extend_stream)
    await store_as_a_later_release(engine, "cluster", lambda body: body.update(quota=2))
    await store_as_a_later_release(engine, "users", lambda body: body["rules"][1].update(host="h"))

    resumed = policy(catalogRef="lake", framework={"paused": False})
    edits = [cluster(gc={"paused": True}), stream(partitions=2, profile="LowLatency"), resumed]
    await operator.apply(*edits, reading("b", "c"))
    assert operator.reasons(*edits, user()) == ["Applied"] * 4
    topic, settings = await stored(engine, "streams"), await stored(engine, "cluster")
    assert (topic["quota"], topic["schema"], len(topic["logIds"])) == (1, {"subject": "s"}, 2)
    assert topic["config"] == {"later.config": "on", "lakestream.profile": "LowLatency"}
    assert topic["policy"]["framework"] == {"paused": False, "maskedColumns": ["card"]}
    assert (settings["quota"], settings["gcPaused"]) == (2, True)
    rules = (await stored(engine, "users"))["rules"]
    assert [(rule["topic"], rule.get("host")) for rule in rules] == [("b", "h"), ("c", None)]


async def test_a_process_that_cannot_read_an_entry_stops_and_says_so(stores):
    async with stores.open() as engine:
        await engine.catalog.edit(lambda draft: draft.create_topic(HOME, "orders"))
        later = {"schema": {"type": "THRIFT"}}
        await store_as_a_later_release(engine, "streams", lambda body: body.update(later))
        with pytest.raises(FormatTooNew, match=r"data/orders.*THRIFT.*upgrade"):
            await engine.catalog.refresh()
        assert isinstance(await engine.monitor.failure(), FormatTooNew)
