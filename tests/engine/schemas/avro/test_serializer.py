"""Where Confluent's Avro serializer does not write the plain encoding."""

import json
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry.avro import AvroSerializer

from tests.support.decoding import decode, outcomes
from tests.support.registry import VALUE, as_client, serving_registry, table_rows


@pytest.mark.parametrize(
    ("schema", "sent", "stored"),
    [
        ("bytes", [b"\x06abc", b"", b"\xff"], [b"\x06abc", b"", b"\xff"]),
        ({"type": "bytes"}, [b"\x06abc"], [b"\x06abc"]),
        (
            {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2},
            [b"\x02\x01"],
            [Decimal("5.13")],
        ),
        (["null", "bytes"], [b"\x06abc"], [b"\x06abc"]),
        ("string", ["abc"], ["abc"]),
    ],
)
async def test_avro_bytes_alone_have_no_length(embedded_engine, schema, sent, stored):
    def produce(client):
        return [AvroSerializer(client, json.dumps(schema))(value, VALUE) for value in sent]

    async with serving_registry(embedded_engine) as url:
        rows = await table_rows(embedded_engine, await as_client(url, produce))
    assert rows == [{"payload": value} for value in stored]


def test_bare_avro_bytes_keep_their_length():
    assert outcomes(decode("AVRO", '"bytes"', [b"\x06abc"])) == [{"payload": b"abc"}]
