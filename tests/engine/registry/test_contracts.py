"""`metadata`, `ruleSet`, guids and listings, through confluent-kafka's own client."""

import json
from uuid import UUID, uuid4

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from confluent_kafka.schema_registry import Schema, ServerConfig, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.rule_registry import RuleRegistry
from confluent_kafka.schema_registry.serde import FieldRuleExecutor
from confluent_kafka.serialization import MessageField, SerializationContext

from lakestream.api.streams import StreamSchema
from lakestream.metadata.cluster import processes
from lakestream.metadata.schema import cluster
from lakestream.registry.connect import open_registry
from lakestream.registry.settings import RegistrySettings
from lakestream.schemas.decoder import StreamDecoder
from lakestream.schemas.definitions import Definition
from lakestream.schemas.errors import RegistryUnavailable
from tests.support.decoding import column, framed, outcomes, record
from tests.support.registry import VALUE, as_client, ask, code_of, serving_registry

INT, LONG, TEXT = (json.dumps(record(a=kind)) for kind in ("int", "long", "string"))


def schema(text, **contract):
    return Schema.from_dict({"schema": text} | contract)


def properties(**given):
    return {"properties": given}


def rules(*names, **attributes):
    rule = {"kind": "TRANSFORM", "mode": "WRITE", "type": "SHOUT", "disabled": False} | attributes
    return {"domainRules": [rule | {"name": name} for name in names]}


def filled(part):
    """The client turns each list that is absent into an empty one."""
    if not isinstance(part, dict):
        return part
    return {key: filled(value) for key, value in part.items() if value != []}


def registered(client, text, subject="s", **contract):
    """The version, and its contract as a client without a cache reads it."""
    client.clear_caches()
    version = client.register_schema_full_response(subject, schema(text, **contract))
    client.clear_caches()
    stored = client.get_schema(version.schema_id).to_dict()
    return version.version, filled(stored.get("metadata")), filled(stored.get("ruleSet"))


class Shout(FieldRuleExecutor):
    def type(self):
        return "SHOUT"

    def new_transform(self, ctx):
        return lambda ctx, field, value: value.upper()


async def test_a_serializer_applies_the_rules_that_the_registry_keeps(url):
    def act(client):
        metadata = {"tags": {"Row.a": ["LOUD"]}} | properties(major="1")
        text = json.dumps(record(a="string", b="string"))
        registered(
            client, text, "orders-value", metadata=metadata, ruleSet=rules("r", tags=["LOUD"])
        )
        registered(client, text, "orders-value", metadata=properties(major="2"), ruleSet={})
        executors = RuleRegistry()
        executors.register_executor(Shout())
        options = {"auto.register.schemas": False, "use.latest.with.metadata": {"major": "1"}}
        serialize = AvroSerializer(client, conf=options, rule_registry=executors)
        assert code_of(client.get_latest_with_metadata, "orders-value", {"major": "3"}) == 40403
        return AvroDeserializer(client)(serialize({"a": "x", "b": "y"}, VALUE), VALUE)

    assert await as_client(url, act) == {"a": "X", "b": "y"}


async def test_a_contract_is_part_of_a_schema_and_is_inherited(engine):
    def act(client):
        me, you, rule = properties(owner="me"), properties(owner="you"), rules("r")
        assert registered(client, INT) == (1, None, None)
        assert registered(client, INT, metadata={}, ruleSet={"domainRules": []})[0] == 1
        assert registered(client, INT, metadata=me, ruleSet=rule) == (2, me, rule)
        assert registered(client, INT)[0] == 1
        assert registered(client, LONG) == registered(client, LONG) == (3, me, rule)
        assert client.lookup_schema("s", schema(LONG)).version == 3
        assert code_of(client.lookup_schema, "s", schema(LONG, metadata=you)) == 40403
        assert registered(client, None, metadata=you) == (4, you, rule)
        assert client.get_latest_version("s").schema.schema_str == LONG
        assert registered(client, LONG, ruleSet={}) == (5, you, {})
        assert registered(client, LONG, "t", metadata={}) == (1, {}, None)
        assert registered(client, INT, "u", metadata=me, ruleSet=rule)[0] == 1
        assert client.get_subjects_by_schema_id(2) == ["s", "u"]

    async with serving_registry(engine) as url, open_registry(engine.metadata) as registry:
        await as_client(url, act)
        assert await registry.declare("u", "shop", Definition("AVRO", INT)) == 2


async def test_an_empty_part_clears_even_if_an_older_version_had_none(url):
    def act(client):
        registered(client, INT)
        registered(client, INT, ruleSet=rules("r"))
        return [registered(client, INT, ruleSet={}) for _ in range(2)]

    assert await as_client(url, act) == [(3, None, {})] * 2


async def test_defaults_and_overrides_and_groups(engine):
    config = {
        "compatibilityGroup": "major",
        "defaultMetadata": properties(major="1", team="any"),
        "overrideMetadata": properties(site="eu"),
        "defaultRuleSet": rules("a", "b"),
        "overrideRuleSet": rules("c"),
    }

    def act(client):
        client.set_config(None, ServerConfig.from_dict(config))
        client.set_compatibility(level="FULL")
        assert filled(client.get_config().to_dict()) == config | {"compatibilityLevel": "FULL"}
        own = {"metadata": properties(team="x", site="us"), "ruleSet": rules("a", expr="own")}
        merged = (
            rules("b")["domainRules"] + own["ruleSet"]["domainRules"] + rules("c")["domainRules"]
        )
        expected = 1, properties(major="1", team="x", site="eu"), {"domainRules": merged}
        assert registered(client, INT, **own) == registered(client, INT) == expected
        assert code_of(client.register_schema, "s", schema(TEXT)) == 409
        assert registered(client, TEXT, metadata=properties(major="2"))[0] == 2
        assert not client.test_compatibility("s", schema(INT))
        client.set_config("t", ServerConfig.from_dict({"defaultMetadata": properties(own="1")}))
        assert registered(client, INT, "t") == (1, properties(own="1"), None)
        client.delete_config()
        assert registered(client, INT, "u") == (1, None, None)

    async with serving_registry(engine) as url:
        await as_client(url, act)
        await ask(f"{url}/config/t", "PUT", {"defaultMetadata": None})
        assert (await ask(f"{url}/config/t"))["error_code"] == 40408


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({}, 42203),
        ({"alias": "other"}, 42203),
        ({"normalize": "yes"}, 42203),
        ({"defaultRuleSet": rules("a", "a")}, 42210),
        ({"overrideRuleSet": rules("a", mode="UPGRADE")}, 42210),
    ],
)
async def test_a_bad_config_is_refused(url, body, code):
    assert (await ask(f"{url}/config", "PUT", body))["error_code"] == code
    assert await ask(f"{url}/config") == {"compatibilityLevel": "BACKWARD"}


async def test_a_version_that_is_asked_for_is_repeated_in_the_metadata(url):
    async def register(text, **body):
        answer = await ask(f"{url}/subjects/s/versions", "POST", {"schema": text} | body)
        return answer.get("error_code") or answer["metadata"]["properties"]["confluent:version"]

    assert await register(INT, version=2) == 42201
    assert [await register(INT, version=1), await register(INT, version=1)] == ["1", "1"]
    assert [await register(LONG), await register(LONG), await register(INT)] == ["2", "2", "1"]
    await ask(f"{url}/config/s", "PUT", {"compatibility": "NONE"})
    assert [await register(INT, version=-1), await register(INT, version=-1)] == ["3", "3"]


async def test_a_contract_waits_until_no_process_would_ignore_it(embedded_engine, url):
    metadata, older = embedded_engine.metadata, processes.Process("compactor", format=1)
    await metadata.write(lambda c: c.execute(cluster.update().values(format=1)), watermark=False)
    await metadata.write(processes.beat, "old", older, 60_000, watermark=False)
    versions, tagged = f"{url}/subjects/s/versions", {"schema": INT, "metadata": properties(a="b")}
    assert (await ask(versions, "POST", {"schema": INT, "metadata": {}}))["version"] == 1
    assert "error_code" not in await ask(f"{url}/config", "PUT", {"normalize": False})
    for refused in (
        await ask(versions, "POST", tagged),
        await ask(f"{url}/config/s", "PUT", {"normalize": True}),
    ):
        assert (refused["error_code"], "a compactor" in refused["message"]) == (50301, True)
    assert (await metadata.read_cluster()).identity.format == 1
    await metadata.write(processes.leave, "old", watermark=False)
    assert (await ask(versions, "POST", tagged))["version"] == 2
    assert (await metadata.read_cluster()).identity.format == 2


async def test_a_guid_in_a_header_reaches_consumers_and_decoders(engine):
    row = {"a": "six bytes or more"}
    context = SerializationContext("orders", MessageField.VALUE, {})

    def produce(client):
        options = {"schema.id.serializer": header_schema_id_serializer}
        value = AvroSerializer(client, TEXT, conf=options)(row, context)
        assert code_of(client.get_schema_by_guid, "no guid") == 40403
        return value

    await engine.catalog.edit(lambda draft: draft.create_topic("shop", "orders"))
    async with serving_registry(engine) as url:
        value = await as_client(url, produce)
        assert await as_client(url, lambda c: AvroDeserializer(c)(value, context)) == row
        guid = UUID(bytes=context.headers["__value_schema_id"][1:])
        for settings in None, RegistrySettings(url):
            async with open_registry(engine.metadata, settings) as registry:
                found = await registry.by_guids([guid, uuid4()], "orders-value", "shop")
                assert found == {guid: (1, (Definition("AVRO", TEXT), 1))}
    async with open_registry(engine.metadata) as registry:
        assert await registry.by_guids([guid], "orders-value", "rival") == {}


async def test_all_schemas_are_listed(url):
    def act(client):
        for subject, text in ("a", INT), ("a", LONG), ("ab", INT), ("b", INT):
            registered(client, text, subject)
        registered(client, LONG, "b", ruleSet=rules("r"))
        client.delete_subject("ab")

    await as_client(url, act)
    for query, expected in {
        "": "a1 a2 b1 b2",
        "subjectPrefix=a&deleted=true": "a1 a2 ab1",
        "latestOnly=true": "a2 b2",
        "offset=1&limit=2": "a2 b1",
        "ruleType=SHOUT": "b2",
    }.items():
        listed = await ask(f"{url}/schemas?{query}")
        assert " ".join(f"{each['subject']}{each['version']}" for each in listed) == expected
    assert listed == [await ask(f"{url}/subjects/b/versions/2")]


async def test_an_older_registry_that_has_an_invalid_default_and_no_guids(url):
    lax = json.dumps(record() | {"fields": [{"name": "a", "type": "string", "default": None}]})
    answers = {
        "/subjects/orders-value/versions": [1],
        "/schemas/ids/1": {"schema": lax},
        "/schemas/ids/1/versions": [],
        "/schemas/types": ["AVRO"],
    }

    async def answer(request):
        if request.path in answers:
            return web.json_response(answers[request.path])
        return web.json_response({"error_code": 404, "message": "Not Found"}, status=404)

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with (
        Server(app, host="127.0.0.1") as server,
        open_registry(None, RegistrySettings(f"http://127.0.0.1:{server.port}")) as registry,
    ):
        decoder = StreamDecoder(registry, topic="orders", namespace="shop", schema=StreamSchema())
        assert outcomes(await decoder.values(column([framed(1, b"\2x")]))) == [{"a": "x"}]
        assert await registry.by_guids([uuid4()], "orders-value", "shop") == {}
        answers.clear()
        with pytest.raises(RegistryUnavailable):
            await registry.by_guids([uuid4()], "orders-value", "shop")
    assert await as_client(url, lambda c: code_of(c.register_schema, "s", Schema(lax))) == 42201
