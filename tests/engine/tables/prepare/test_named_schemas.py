"""A table reads each record with the schema that it names, as Confluent's serializers name it."""

import json

from confluent_kafka.schema_registry import (
    header_schema_id_serializer,
    record_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from lakestream.api.records import Record
from tests.support.decoding import avro, message_class, record
from tests.support.registry import as_client, serving_registry


async def test_guids_in_headers_under_record_names_upsert_and_delete(iceberg):
    await iceberg.declare(schema="REGISTRY", framework={"writeMode": "UPSERT"}, primaryKey=["id"])
    text = 'syntax = "proto3"; message A {} message Paid { int64 id = 1; string v = 2; }'
    paid = message_class(text, 1)
    settings = {
        "schema.id.serializer": header_schema_id_serializer,
        "subject.name.strategy": record_subject_name_strategy,
    }

    def written(client):
        keys = AvroSerializer(client, json.dumps(record("Key", id="long")), conf=settings)
        values = ProtobufSerializer(paid, client, settings)
        records = []
        for number, value in (1, paid(id=1, v="a")), (2, paid(id=2, v="b")), (1, None):
            headers = []
            key = keys({"id": number}, SerializationContext("orders", MessageField.KEY, headers))
            data = values(value, SerializationContext("orders", MessageField.VALUE, headers))
            records.append(Record(data, key, tuple(headers)))
        return records

    async with serving_registry(iceberg.engine) as url:
        *writes, delete = await as_client(url, written)
    assert (delete.key, [name for name, _ in delete.headers]) == (b"\2", ["__key_schema_id"])
    await iceberg.deliver(*writes)
    await iceberg.deliver(delete)
    assert await iceberg.column("id", "v") == [(2, "b")]


async def test_a_table_of_binary_values_keeps_them_and_gains_the_columns(iceberg):
    await iceberg.declare(schema="REGISTRY")
    await iceberg.deliver(b"\0\0\0\0\x63old")
    schema = record("Paid", amount="long")
    frame = await iceberg.register("AVRO", json.dumps(schema), "orders-Paid")
    await iceberg.deliver(value := frame + avro(schema, {"amount": 5}))
    rows = [(row["payload"], row["amount"]) for row in await iceberg.rows()]
    assert dict(rows) == {b"\0\0\0\0\x63old": None, value: 5}
