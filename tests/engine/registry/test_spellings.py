"""One schema in all its spellings. Java's are imitated, by what its sources print."""

import base64
import hashlib
import json

import avro.schema
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from lakestream.registry import sql
from lakestream.schemas.definitions import Definition, canonical, normalized, parse
from lakestream.schemas.errors import InvalidSchema
from tests.support.decoding import framed, record
from tests.support.registry import as_client, ask, code_of, serving_registry, table_rows


def field(**attributes):
    return record() | {"fields": [{"name": "a", "type": "double"} | attributes]}


SUIT = {"type": "enum", "name": "Suit", "symbols": ["A", "B"]}
DOTTED = record("x.y.R", a="long")
SPACED = record("R", a={"type": "long"}) | {"namespace": "x.y"}
BOTH = record("x.y.R", a={"type": "long"}) | {"namespace": "ignored"}


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (DOTTED, SPACED, True),
        (DOTTED, BOTH, True),
        (
            record("x.R", a=SUIT, b="Suit"),
            record("x.R", a=SUIT | {"name": "x.Suit"}, b="x.Suit"),
            True,
        ),
        (record(a=SUIT, b=SUIT), record(a=SUIT, b={"type": "Suit"}), True),
        (record("x.R") | {"aliases": ["B", "A"]}, record("x.R") | {"aliases": ["x.A", "B"]}, True),
        (field(order="ascending", aliases=[], doc=None), field(), True),
        (field(default=1), field(default=1.0), True),
        (field(type={"type": "double", "doc": "dropped"}), field(), True),
        (DOTTED, record("x.z.R", a="long"), False),
        (record("x.R", a=SUIT), record("x.R", a=SUIT | {"namespace": ""}), False),
        (record(a="int", b="int"), record(b="int", a="int"), False),
        (["null", "int"], ["int", "null"], False),
        (SUIT, SUIT | {"symbols": ["B", "A"]}, False),
        (SUIT, SUIT | {"default": "A"}, False),
        ("long", {"type": "long", "logicalType": "timestamp-millis"}, False),
        *((field(), field(**{k: "ignore"}), False) for k in ("doc", "order", "own")),
        (field(default=1), field(default=2), False),
    ],
)
def test_avro(one, other, same):
    one, other = (Definition("AVRO", json.dumps(schema)) for schema in (one, other))
    assert (canonical(one, False) == canonical(other, False)) == same
    assert (normalized(one) == normalized(other)) == same
    assert canonical(Definition("AVRO", normalized(one)), False) == canonical(one, False)


def proto(body):
    return Definition("PROTOBUF", f'syntax = "proto3"; {body}')


def test_protobuf_by_confluents_order_and_by_normalization():
    meta = '[(confluent.field_meta) = {params: [{key: "%s" value: ""}, {key: "%s" value: ""}]}]'
    written = proto(
        'import "confluent/meta.proto"; package p; enum E { Z = 0; B = 2; A = 1; }'
        "message M { oneof o { E e = 3; int32 n = 1; } optional int32 late = 5;"
        f"int32 d = 4 {meta % ('b', 'a')}; reserved 9, 8; }}"
    )
    printed = proto(
        f"package p; message M {{ reserved 9, 8; optional int32 late = 5;"
        f"int32 d = 4 {meta % ('a', 'b')};"
        "oneof o { .p.E e = 3; int32 n = 1; } } enum E { Z = 0; B = 2; A = 1; }"
    )
    ordered = proto(
        f"package p; message M {{ reserved 8; reserved 9; int32 d = 4 {meta % ('a', 'b')};"
        "optional int32 late = 5; oneof o { int32 n = 1; E e = 3; } }"
        "enum E { Z = 0; A = 1; B = 2; }"
    )
    assert canonical(written, False) == canonical(printed, False) != canonical(ordered, False)
    assert canonical(written, True) == canonical(ordered, True)
    for different in (
        ("message A {} message B {}", "message B {} message A {}"),
        (
            "message A { oneof o { bool a = 1; } bool b = 2; }",
            "message A { bool a = 1; oneof o { bool b = 2; } }",
        ),
    ):
        assert len({canonical(proto(body), True) for body in different}) == 2


async def test_every_spelling_has_one_id_under_any_subject(engine):
    inner = record("x.y.R", a="long", b=["null", record("In", c=SUIT)], d="Suit")
    texts = [json.dumps(inner), str(avro.schema.parse(json.dumps(inner)))]
    assert json.loads(texts[0]) != json.loads(texts[1])

    def act(client):
        ids = [client.register_schema(s, Schema(text)) for s, text in zip("ab", texts, strict=True)]
        ids += [client.register_schema("a", Schema(texts[1]))]
        client.clear_caches()
        ids += [client.lookup_schema("a", Schema(texts[1])).schema_id]
        return ids, client.get_versions("a")

    async with serving_registry(engine) as url:
        assert await as_client(url, act) == ([1] * 4, [1])


async def test_avro_with_its_references_written_out_finds_the_version_that_refers(url):
    def act(client):
        client.register_schema("suit", Schema(json.dumps(SUIT)))
        referring = Schema(
            json.dumps(record(a="Suit")), "AVRO", [SchemaReference("Suit", "suit", 1)]
        )
        inlined = Schema(json.dumps(record(a=SUIT)))
        assert client.register_schema("s", referring) == 2
        assert (
            client.lookup_schema("s", inlined).schema_id
            == client.register_schema("s", inlined)
            == 2
        )

    await as_client(url, act)


async def test_java_finds_the_text_that_it_printed_with_maps_first(url):
    declared = proto("message E { message In {} oneof o { bool a = 1; } map<bool, bool> m = 2; }")
    printed = proto("message E { map<bool, bool> m = 2; oneof o { bool a = 1; } message In {} }")

    def act(client):
        client.register_schema("s", Schema(declared.text, "PROTOBUF"))
        assert client.lookup_schema("s", Schema(printed.text, "PROTOBUF")).version == 1
        # A class that was generated from that text gives In another index.
        generated = Schema(parse(printed).serialized(), "PROTOBUF")
        assert code_of(client.lookup_schema, "s", generated) == 40403

    await as_client(url, act)


async def test_maps_first_finds_no_version_under_which_its_indexes_name_another_message(url):
    nested, entry = "message A {} message B {}", "map<bool, bool> m = 1;"
    declared, gos = (proto(f"message E {{ {x} }}").text for x in (nested + entry, entry + nested))

    def act(client):
        client.register_schema("s", Schema(declared, "PROTOBUF"))
        # Go counts the map, so its index of A may be the index that B has in that version.
        assert code_of(client.lookup_schema, "s", Schema(gos, "PROTOBUF")) == 40403

    await as_client(url, act)


async def test_normalize_as_a_parameter_and_as_a_config(url):
    one, other = (
        Schema(proto(f"message M {{ {fields} }}").text, "PROTOBUF")
        for fields in ("bool a = 1; bool b = 2;", "bool b = 2; bool a = 1;")
    )

    def before(client):
        client.register_schema("s", one)
        assert code_of(client.lookup_schema, "s", other) == 40403
        assert client.lookup_schema("s", other, normalize_schemas=True).schema_id == 1
        assert client.register_schema("t", other, normalize_schemas=True) == 1
        client.register_schema("j", Schema('{"type": "object", "title": "T"}', "JSON"), True)
        return client.get_latest_version("j").schema.schema_str

    assert await as_client(url, before) == '{"title":"T","type":"object"}'
    assert await ask(f"{url}/config", "PUT", {"normalize": True}) == {"normalize": True}
    await ask(f"{url}/config/s", "PUT", {"compatibility": "FULL"})
    assert await ask(f"{url}/config/s") == {"compatibilityLevel": "FULL", "normalize": True}
    assert await as_client(url, lambda client: client.register_schema("s", other)) == 1
    await ask(f"{url}/config/s", "PUT", {"normalize": False})
    assert await as_client(url, lambda client: client.register_schema("s", other)) == 3


def released_fingerprint(schema):
    def digest(value):
        text = json.dumps(value, sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()

    return digest(["AVRO", digest(schema), []])


def store_as_released(connection, subject, *schemas):
    connection.execute(sql.subjects.insert().values(name=subject))
    for number, schema in enumerate(schemas, 1):
        schema_id = sql.skip_schema_ids(connection, 1)
        row = schema_id, released_fingerprint(schema), "AVRO", json.dumps(schema)
        connection.execute(sql.schemas.insert().values(row))
        connection.execute(sql.versions.insert().values((subject, number, schema_id, False)))


async def test_ids_that_format_1_stored_keep_their_meaning(engine):
    def act(client):
        for schema, expected in (DOTTED, 1), (SPACED, 2), (BOTH, 2):
            for normalize in False, True:
                for call in client.lookup_schema, client.register_schema_full_response:
                    client.clear_caches()
                    assert call("s", Schema(json.dumps(schema)), normalize).schema_id == expected
        client.clear_caches()
        assert [json.loads(client.get_schema(n).schema_str) for n in (1, 2)] == [DOTTED, SPACED]
        assert client.get_versions("s") == [1, 2]
        assert client.register_schema("new", Schema(json.dumps(field(order="ascending")))) == 3
        assert client.register_schema("newer", Schema(json.dumps(SUIT))) == 4

    async with serving_registry(engine) as url:
        for subject, *schemas in ("s", DOTTED, SPACED), ("other", field()):
            await engine.metadata.write(store_as_released, subject, *schemas, watermark=False)
        await as_client(url, act)
    (added,) = (await engine.metadata.read(sql.subject, "newer")).versions
    assert added.fingerprint == released_fingerprint(SUIT), "a released broker finds it"


FROM_CONNECT = """syntax = "proto3";

message ConnectDefault1 {
  option (confluent.message_meta) = { doc: "An order" };
  // import "confluent/meta.proto";
  int32 small = 1 [(confluent.field_meta) = {
    params: [
      {
        key: "connect.type",
        value: "int8"
      }
    ]
  }];
  google.protobuf.StringValue note = 2 [(confluent.field_meta).tags = "PII"];
  .google.type.Date day = 3 [(confluent.field_meta) = { rules: [{ name: "r", expr: "true" }] }];
  confluent.type.Decimal price = 4;
  confluent.type.Variant extra = 5;
}
"""


async def test_well_known_types_and_options_need_no_import(embedded_engine, url):
    def act(client):
        schema_id = client.register_schema("orders-value", Schema(FROM_CONNECT, "PROTOBUF"))
        client.clear_caches()
        return schema_id, client.get_schema(schema_id, fmt="serialized").schema_str

    schema_id, serialized = await as_client(url, act)
    (row,) = await table_rows(embedded_engine, [framed(schema_id, b"\0\x08\x07\x12\x03\x0a\x01x")])
    assert (row["small"], row["note"]) == (7, "x")
    file = FileDescriptorProto.FromString(base64.b64decode(serialized))
    assert "google/type/date.proto" in file.dependency
    del file.dependency[:]
    bare = Definition("PROTOBUF", base64.b64encode(file.SerializeToString()).decode())
    assert "google/type/date.proto" in parse(bare).file.dependency


def test_a_name_that_is_not_well_known_is_refused_at_its_line():
    with pytest.raises(InvalidSchema, match=r'^line 2: "google\.protobuf\.Nope" is not defined\.$'):
        parse(proto("message M { google.protobuf.Empty a = 1;\n google.protobuf.Nope b = 2; }"))
