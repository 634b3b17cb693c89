"""Protobuf's message indexes, which Confluent's serializers count in different ways.

Python's serializer is the real one. Java's and Go's are imitated, by what their sources send.
"""

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from google.protobuf import message_factory

from lakestream.schemas.protobuf.schema import ProtobufSchema
from tests.support.decoding import framed
from tests.support.registry import VALUE, as_client, serving_registry, table_rows

EVENTS = """syntax = "proto3"; package bank;
message E {
  map<string, string> labels = 1;
  message In { int64 credited = 1; }
  message Out { int64 debited = 1; }
  message Note { string text = 1; }
}"""
# What Java's serializer makes of the class that is generated from it.
FROM_JAVA = """syntax = "proto3";
package bank;

message E {
  repeated .bank.E.LabelsEntry labels = 1;

  message LabelsEntry {
    option map_entry = true;

    string key = 1;
    string value = 2;
  }
  message In {
    int64 credited = 1;
  }
  message Out {
    int64 debited = 1;
  }
  message Note {
    string text = 1;
  }
}
"""
HUNDRED, TEXT = b"\x08\x64", b"\x0a\x02hi"
ROWS = [{"credited": 100}, {"debited": 100}, {"text": "hi"}]


@pytest.fixture
async def url(embedded_engine):
    async with serving_registry(embedded_engine) as url:
        yield url


async def register(url, text, *references, subject="orders-value"):
    schema = Schema(text, "PROTOBUF", list(references))
    return await as_client(url, lambda client: client.register_schema(subject, schema))


def nested(schema_id, index, body):
    return framed(schema_id, bytes([4, 0, index * 2]) + body)


def from_python(client, options=None):
    types = ProtobufSchema(EVENTS, []).descriptor.message_types_by_name["E"].nested_types_by_name
    names = zip(("In", "Out", "Note"), ROWS, strict=True)
    messages = [message_factory.GetMessageClass(types[name])(**row) for name, row in names]
    return [ProtobufSerializer(type(m), client, options)(m, VALUE) for m in messages]


@pytest.mark.parametrize("declared", [False, True])
async def test_python_counts_a_maps_entry(embedded_engine, url, declared):
    if declared:
        await register(url, EVENTS)
    assert await table_rows(embedded_engine, await as_client(url, from_python)) == ROWS


@pytest.mark.parametrize("declared", [False, True])
async def test_java_spells_out_a_maps_entry_and_counts_it(embedded_engine, url, declared):
    if declared:
        await register(url, EVENTS)
    id_ = await register(url, FROM_JAVA)
    values = [nested(id_, 1, HUNDRED), nested(id_, 2, HUNDRED), nested(id_, 3, TEXT)]
    labelled = framed(id_, b"\0\x0a\x06\x0a\x01k\x12\x01v")
    assert await table_rows(embedded_engine, [*values, labelled]) == [*ROWS, {"labels": {"k": "v"}}]


async def test_under_a_text_with_a_map_the_bytes_decide_or_the_record_is_bad(embedded_engine, url):
    id_ = await register(url, EVENTS)
    java = [nested(id_, 0, HUNDRED), nested(id_, 1, HUNDRED), nested(id_, 2, TEXT)]
    python = await as_client(url, lambda c: from_python(c, {"auto.register.schemas": False}))
    assert python[0] == java[1], "In from one is Out from the other"
    credit, unclear, note, _, debit, note_too = await table_rows(embedded_engine, java + python)
    assert [credit, debit, note, note_too] == [*ROWS, ROWS[2]]
    assert "may be bank.E.In or bank.E.Out" in unclear


async def test_go_counts_only_the_maps_that_stood_before_the_message(embedded_engine, url):
    id_ = await register(url, EVENTS.replace("  message In", "map<int32, bool> b = 2; message In"))
    note, unclear = await table_rows(embedded_engine, [nested(id_, 3, TEXT), nested(id_, 2, b"")])
    assert (note, "bank.E.In or bank.E.Out or bank.E.Note" in unclear) == (ROWS[2], True)


async def test_messages_before_maps_have_one_index_and_one_id(embedded_engine, url):
    text = """syntax = "proto3"; message E {
      message In { int64 credited = 1; } message Out { int64 debited = 1; }
      map<string, string> labels = 1; }"""
    id_ = await register(url, text)
    assert await register(url, ProtobufSchema(text, []).serialized()) == id_
    values = [nested(id_, 0, HUNDRED), nested(id_, 1, HUNDRED)]
    assert await table_rows(embedded_engine, values) == ROWS[:2]


async def test_a_group_is_counted_like_a_map(embedded_engine, url):
    text = """syntax = "proto2"; message E { optional group G = 1 { optional bytes b = 2; }
      message In { optional int64 credited = 1; } }"""
    id_ = await register(url, text)
    values = [nested(id_, 0, HUNDRED), nested(id_, 1, HUNDRED)]
    assert await table_rows(embedded_engine, values) == [ROWS[0]] * 2


async def test_normalizing_turns_javas_entries_into_maps(url):
    def normalize(client):
        schema = Schema(FROM_JAVA, "PROTOBUF")
        id_ = client.register_schema("orders-value", schema, normalize_schemas=True)
        return id_, client.get_latest_version("orders-value").schema.schema_str

    id_, text = await as_client(url, normalize)
    assert "map<string, string> labels = 1;" in text
    assert await register(url, EVENTS) == id_


async def test_a_file_that_only_passes_on_another_has_its_messages(embedded_engine, url):
    await register(url, FROM_JAVA, subject="events")
    text = 'syntax = "proto3"; import public "events.proto";'
    id_ = await register(url, text, SchemaReference("events.proto", "events", 1))
    assert await table_rows(embedded_engine, [nested(id_, 1, HUNDRED)]) == [ROWS[0]]
