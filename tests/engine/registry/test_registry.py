"""The built-in registry through confluent-kafka's own client and serializers."""

import asyncio
import io
import itertools
import json

import aiohttp
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from google.protobuf import message_factory

from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.registry import sql as rows
from lakestream.registry.connect import open_registry
from lakestream.schemas.definitions import Definition
from lakestream.schemas.protobuf.schema import ProtobufSchema
from lakestream.schemas.source import register_definition
from tests.support.decoding import message_class, record
from tests.support.registry import VALUE, as_client, code_of, serving_registry, table_rows


def avro_schema(*references, **fields):
    return Schema(json.dumps(record(**fields)), "AVRO", list(references))


async def test_avro_with_a_reference_reaches_consumers_and_tables(embedded_engine, url):
    order = {"id": 1, "to": {"city": "Oslo"}}

    def produce(client):
        client.register_schema("address", Schema(json.dumps(record("a.Address", city="string"))))
        schema = avro_schema(SchemaReference("a.Address", "address", 1), id="long", to="a.Address")
        return AvroSerializer(client, schema)(order, VALUE)

    value = await as_client(url, produce)
    assert await as_client(url, lambda client: AvroDeserializer(client)(value, VALUE)) == order
    assert await table_rows(embedded_engine, [value]) == [order]


async def test_json_schema_with_a_reference_reaches_consumers_and_tables(embedded_engine, url):
    order = {"id": 1, "to": {"city": "Oslo"}}
    address = {
        "$defs": {"city": {"type": "string"}},
        "properties": {"city": {"$ref": "#/$defs/city"}},
    }
    fields = {"id": {"type": "integer"}, "to": {"$ref": "address.json"}}

    def produce(client):
        client.register_schema("address", Schema(json.dumps(address), "JSON"))
        text = json.dumps({"title": "Order", "type": "object", "properties": fields})
        schema = Schema(text, "JSON", [SchemaReference("address.json", "address", 1)])
        return JSONSerializer(schema, client)(order, VALUE)

    def consume(client):
        return JSONDeserializer(None, schema_registry_client=client)(value, VALUE)

    value = await as_client(url, produce)
    assert await as_client(url, consume) == order
    assert await table_rows(embedded_engine, [value]) == [order]


@pytest.mark.parametrize("skip_known_types", [True, False])
async def test_protobuf_with_imports_and_message_indexes(embedded_engine, url, skip_known_types):
    schema = ProtobufSchema(
        """syntax = "proto3"; package shop;
        import "shop/address.proto"; import "google/protobuf/timestamp.proto";
        message First { int32 a = 1; }
        message Order {
          message Line { string sku = 1; }
          Address to = 1;
          google.protobuf.Timestamp at = 2;
        }""",
        [("shop/address.proto", 'syntax = "proto3"; message Address { string city = 1; }')],
    )
    first, order, line = (
        message_factory.GetMessageClass(schema.message(p)) for p in [(0,), (1,), (1, 0)]
    )
    messages = [first(a=1), order(to={"city": "Oslo"}), line(sku="x")]

    def produce(client):
        options = {"skip.known.types": skip_known_types}
        return [ProtobufSerializer(type(m), client, options)(m, VALUE) for m in messages]

    def consume(client):
        return ProtobufDeserializer(order, {}, client)(values[1], VALUE).to.city

    values = await as_client(url, produce)
    assert await as_client(url, consume) == "Oslo"
    assert await table_rows(embedded_engine, values) == [
        {"a": 1},
        {"to": {"city": "Oslo"}, "at": None},
        {"sku": "x"},
    ]


async def test_generated_code_finds_the_streams_own_definition(embedded_engine, url):
    text = 'syntax = "proto3"; // An order.\nmessage Order { int64 order_id = 1; }'
    async with open_registry(embedded_engine.metadata) as registry:
        schema = StreamSchema(SchemaType.PROTOBUF, text)
        await register_definition(registry, topic="orders", namespace="shop", schema=schema)
    order = message_class(text)

    def produce(client):
        serializer = ProtobufSerializer(order, client, {"auto.register.schemas": False})
        return serializer(order(order_id=1), VALUE)

    def consume(client):
        assert client.get_version("orders-value", 1).schema.schema_str == text
        client.clear_caches()
        return ProtobufDeserializer(order, {}, client)(value, VALUE).order_id

    value = await as_client(url, produce)
    assert await as_client(url, consume) == 1


async def test_versions_ids_and_deletion(engine):
    one, two = avro_schema(a="int"), avro_schema(a="long")

    def act(client):
        assert [client.register_schema("s", schema) for schema in (one, two, one)] == [1, 2, 1]
        assert client.register_schema("a/b c", two) == 2
        assert (client.get_subjects(), client.get_versions("s")) == (["a/b c", "s"], [1, 2])
        assert client.get_subjects(offset=1, limit=1) == ["s"]
        assert client.get_subjects_by_schema_id(2) == ["a/b c", "s"]
        assert [place.version for place in client.get_schema_versions(2)] == [1, 2]
        assert client.get_latest_version("s").schema_id == 2
        assert code_of(client.get_version, "s", 3) == 40402
        assert code_of(client.get_version, "s", 0) == 42202
        assert code_of(client.get_versions, "other") == 40401
        assert code_of(client.lookup_schema, "a/b c", one) == 40403

        assert code_of(client.delete_version, "s", 1, permanent=True) == 40407
        assert client.delete_version("s", 1) == 1
        assert code_of(client.delete_version, "s", 1) == 40406
        assert (client.get_versions("s"), client.get_versions("s", deleted=True)) == ([2], [1, 2])
        client.clear_caches()
        assert client.get_schema(1).schema_str == one.schema_str

        assert code_of(client.delete_subject, "s", permanent=True) == 40405
        assert client.delete_subject("s") == [2]
        assert code_of(client.delete_subject, "s") == 40404
        assert client.get_subjects(deleted_only=True) == ["s"]
        assert client.delete_subject("s", permanent=True) == [1, 2]
        client.clear_caches()
        assert code_of(client.get_schema, 1) == 40403
        assert client.get_schema(2).schema_str == two.schema_str
        again = client.register_schema_full_response("s", one)
        assert (again.version, again.schema_id) == (1, 3)

    async with serving_registry(engine) as url:
        await as_client(url, act)
        await engine.metadata.write(rows.skip_schema_ids, watermark=False)
        assert await as_client(url, lambda c: c.register_schema("t", avro_schema())) > 1_000_000


async def test_a_version_that_is_referred_to_stays(engine):
    def act(client):
        client.register_schema("part", Schema(json.dumps(record("Part", a="int"))))
        whole = avro_schema(SchemaReference("Part", "part", -1), part="Part")
        schema_id = client.register_schema("whole", whole)
        assert client.get_referenced_by("part", 1) == [schema_id]
        assert code_of(client.delete_subject, "part") == 42206
        client.delete_subject("whole")
        client.delete_subject("part")
        assert code_of(client.delete_subject, "part", permanent=True) == 42206
        assert code_of(client.register_schema, "other", whole) == 42201
        client.delete_subject("whole", permanent=True)
        assert client.delete_subject("part", permanent=True) == [1]

    async with serving_registry(engine) as url:
        await as_client(url, act)


HISTORY = [avro_schema(a="int", b="string"), avro_schema(a="int")]
OPTIONAL_B = record(a="int", b="long")
OPTIONAL_B["fields"][1]["default"] = 0
CANDIDATES = {
    "wider": avro_schema(a="long"),
    "larger": avro_schema(a="int", c="int"),
    "b retyped": Schema(json.dumps(OPTIONAL_B)),
    "other": avro_schema(a="string"),
}


@pytest.mark.parametrize(
    ("level", "accepted"),
    [
        ("NONE", ["wider", "larger", "b retyped", "other"]),
        ("BACKWARD", ["wider", "b retyped"]),
        ("BACKWARD_TRANSITIVE", ["wider"]),
        ("FORWARD", ["larger", "b retyped"]),
        ("FORWARD_TRANSITIVE", []),
        ("FULL", ["b retyped"]),
        ("FULL_TRANSITIVE", []),
    ],
)
async def test_each_level(url, level, accepted):
    def act(client):
        for schema in HISTORY:
            client.register_schema("s", schema)
        client.set_compatibility("s", level)
        for name, schema in CANDIDATES.items():
            assert client.test_compatibility_all_versions("s", schema) == (name in accepted)
            if name not in accepted:
                assert code_of(client.register_schema, "s", schema) == 409

    await as_client(url, act)


async def test_a_subject_follows_the_default_until_it_has_a_level(url):
    def act(client):
        client.register_schema("s", HISTORY[1])
        assert client.get_compatibility() == "BACKWARD"
        assert code_of(client.get_compatibility, "s") == 40408
        assert code_of(client.set_compatibility, "s", "SIDEWAYS") == 42203
        client.set_compatibility(level="NONE")
        client.set_compatibility("s", "FULL")
        assert not client.test_compatibility("s", CANDIDATES["other"])
        client.delete_config("s")
        assert client.test_compatibility("s", CANDIDATES["other"])

    await as_client(url, act)


async def test_brokers_that_register_at_once_agree(engine):
    async def register(session, url, kind):
        body = {"schema": json.dumps(record(a=kind))}
        async with session.post(f"{url}/subjects/s/versions", json=body) as answer:
            return kind, (await answer.json(content_type=None)).get("id")

    async with (
        serving_registry(engine) as one,
        serving_registry(engine) as other,
        aiohttp.ClientSession() as session,
    ):
        kinds = ["int", "string"] * 6
        found = await asyncio.gather(
            *(register(session, u, k) for u in (one, other) for k in kinds)
        )
    # Neither can read the other, so whichever came first is the only version.
    assert dict(found) in ({"int": 1, "string": None}, {"int": None, "string": 1})
    assert len(set(found)) == 2


@pytest.mark.parametrize(
    ("path", "body", "code", "cause"),
    [
        ("s", b"{", 42201, "not valid"),
        ("s", b'{"metadata":' + b"[" * 100_000, 42201, "not valid"),
        ("s", {"schema": "nonsense"}, 42201, "not JSON"),
        ("s", {"schema": '"int"', "schemaType": "XML"}, 42201, "schemaType"),
        ("s", {"schema": '"int"', "ruleSet": {"domainRules": [{}]}}, 42210, "needs a name"),
        ("s", {"schema": '"int"', "metadata": {"tags": 1}}, 42201, "metadata.tags"),
        ("s", {"schema": '"int"', "metadata": {"sensitive": ["x" * 2**18]}}, 42201, "262144"),
        ("s", {"metadata": {}}, 42201, "empty"),
        ("s", {"schema": '"int"', "id": 7}, 42201, "`id`"),
        ("s", {"schema": '"int"' + " " * 2**20}, 42201, "longer than 1048576 bytes"),
        ("s", {"schema": "// \0", "schemaType": "PROTOBUF"}, 42201, "NUL"),
        (
            "s",
            {"schema": "{}", "references": [{"name": "a", "subject": "a", "version": 1}] * 101},
            42201,
            "more than 100 references",
        ),
        ("a%00b", {"schema": '"int"'}, 42208, "printable"),
        ("s" * 513, {"schema": '"int"'}, 42208, "512"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
async def test_a_bad_request_is_refused_with_its_cause(url, path, body, code, cause):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    async with aiohttp.ClientSession() as session:
        answer = await session.post(f"{url}/subjects/{path}/versions", data=io.BytesIO(data))
        found = await answer.json(content_type=None)
        assert await (await session.get(f"{url}/subjects")).read() == b"[]"
    assert (answer.status, found["error_code"]) == (422, code)
    assert cause in found["message"]


async def test_subject_versions_are_read_a_page_at_a_time(engine):
    async with open_registry(engine.metadata) as registry:
        for subject, field in itertools.product("ba", "xy"):
            schema = record() | {"fields": [{"name": field, "type": "long", "default": 0}]}
            await registry.declare(subject, "shop", Definition("AVRO", json.dumps(schema)))
    first = await engine.metadata.read(rows.subject_versions, limit=3)
    rest = await engine.metadata.read(rows.subject_versions, after=first[-1], limit=3)
    assert [(p.subject, p.version) for p in first] == [("a", 1), ("a", 2), ("b", 1)]
    assert [(p.subject, p.version) for p in rest] == [("b", 2)]
