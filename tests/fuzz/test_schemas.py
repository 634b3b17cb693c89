"""Damaged framing, values and schemas give rows, bad records or a refusal, and nothing else."""

import base64
import contextlib
import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.schemas import definitions
from lakestream.schemas.decoder import StreamDecoder
from lakestream.schemas.definitions import Definition
from lakestream.schemas.errors import InvalidSchema
from lakestream.schemas.source import RegisteredSchema
from tests.support.decoding import accounted, avro, column, framed, message_class, outcomes, record
from tests.support.mutation import EDGES, mutate, rounds

AVRO = record(
    id="int",
    at=["null", {"type": "long", "logicalType": "timestamp-millis"}],
    money={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    tags={"type": "map", "values": {"type": "array", "items": "string"}},
    state={"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]},
)
AVRO_ROW = {
    "id": 1,
    "at": datetime(2026, 1, 1, tzinfo=UTC),
    "money": Decimal("1.50"),
    "tags": {"a": ["b"], "c": []},
    "state": "PAID",
}
TREE = record("Tree", value=["null", "long", "bytes"], below={"type": "array", "items": "Tree"})
TREE_ROW = {"value": 1, "below": [{"value": b"x", "below": []}]}
JSON_SCHEMA = {
    "$id": "order.json",
    "type": "object",
    "required": ["id"],
    "properties": {
        "id": {"type": "integer", "minimum": 0, "multipleOf": 1},
        "at": {"type": "string", "format": "date-time"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
        "either": {"oneOf": [{"enum": ["a"]}, {"allOf": [{"$ref": "#"}]}, {"type": "number"}]},
    },
    "$defs": {"line": {"properties": {"price": {"type": ["number", "null"]}}}},
}
JSON_ROW = {"id": 1, "at": "2026-01-01T00:00:00Z", "lines": [{"price": 1.5}], "either": "a"}
PROTO = """syntax = "proto3"; import "google/protobuf/timestamp.proto";
    message A { enum E { X = 0; Y = 1; } uint64 id = 1; repeated E e = 2; map<string, A> m = 3; }
    message B { message C { oneof o { string s = 1; google.protobuf.Timestamp t = 2; } } C c = 1; }
    """
CONNECT = {
    "type": "struct",
    "fields": [
        {"field": "day", "type": "int32", "optional": False, "name": "io.debezium.time.Date"},
        {"field": "m", "type": "map", "keys": {"type": "int8"}, "values": {"type": "double"}},
        {
            "field": "money",
            "type": "bytes",
            "name": "org.apache.kafka.connect.data.Decimal",
            "parameters": {"scale": "2"},
        },
    ],
}
WRAPPED = {"schema": CONNECT, "payload": {"day": 1, "m": [[1, 0.5]], "money": "AQ=="}}
KNOWN = {
    1: Definition("AVRO", json.dumps(AVRO)),
    2: Definition("AVRO", json.dumps(TREE)),
    3: Definition("JSON", json.dumps(JSON_SCHEMA)),
    4: Definition("PROTOBUF", PROTO),
}
TEXT_EDGES = [*EDGES, *(bytes([c]) for c in b'0-.e",:{}[]\\'), b"null", b"1e999", b"\\ud800"]
ODDITIES = [None, True, 0, -1, 2**70, 0.5, "", "#", "Row", "null", "string", "object", [], {}, [[]]]


class Registry:
    async def has_subject(self, subject, namespace):
        return True

    async def by_guids(self, guids, subject, namespace):
        return {}

    async def by_ids(self, ids, subject, namespace):
        return {i: RegisteredSchema(KNOWN[i], i) for i in ids if i in KNOWN}


def framed_values():
    a, c = message_class(PROTO), message_class(PROTO, 1, 0)
    return [
        framed(1, avro(AVRO, AVRO_ROW)),
        framed(2, avro(TREE, TREE_ROW)),
        framed(3, json.dumps(JSON_ROW).encode()),
        framed(4, b"\0" + a(id=1, e=[1], m={"k": a(id=2)}).SerializeToString()),
        framed(4, b"\2\2\x0a\0"),
        framed(4, b"\4\2\0" + c(t={"seconds": 1}).SerializeToString()),
    ]


async def decode(kind, values):
    decoder = StreamDecoder(Registry(), topic="t", namespace="n", schema=StreamSchema(kind))
    return outcomes(accounted(await decoder.values(column(values)), len(values)))


async def test_a_damaged_framed_value_never_changes_its_neighbours():
    valid = framed_values()
    expected = await decode(SchemaType.REGISTRY, valid)
    assert all(isinstance(row, dict) for row in expected)
    for rng in rounds(150):
        damaged = [mutate(rng, rng.choice(valid), TEXT_EDGES) for _ in range(4)]
        found = await decode(SchemaType.REGISTRY, [*valid, *damaged, *valid])
        assert found[: len(valid)] == found[-len(valid) :] == expected


async def test_damaged_json():
    valid = [json.dumps(value).encode() for value in (JSON_ROW, WRAPPED)]
    for rng in rounds(150):
        damaged = [mutate(rng, rng.choice(valid), TEXT_EDGES) for _ in range(4)]
        damaged += [json.dumps(reshaped(rng, value)).encode() for value in (JSON_ROW, WRAPPED)]
        first, second, *_ = await decode(SchemaType.JSON, [*valid, *damaged])
        assert (first["id"], second["money"]) == (1, Decimal("0.01"))


def reshaped(rng, node):
    """Still JSON, with one part replaced."""
    if not isinstance(node, dict | list) or not node or rng.random() < 0.1:
        return rng.choice(ODDITIES)
    copy = node.copy()
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    copy[key] = reshaped(rng, node[key])
    return copy


@pytest.mark.parametrize("schema_id", KNOWN)
def test_a_damaged_schema_is_usable_or_refused(schema_id):
    valid, usable = KNOWN[schema_id], 0
    for rng in rounds(500):
        if valid.format == "PROTOBUF":
            descriptor = base64.b64decode(definitions.parse(valid).serialized())
            text = base64.b64encode(mutate(rng, descriptor)).decode()
        else:
            text = json.dumps(reshaped(rng, json.loads(valid.text)))
        damaged = Definition(valid.format, text)
        with contextlib.suppress(InvalidSchema):
            definitions.fingerprint(damaged)
            definitions.canonical(damaged, normalize=True, as_printed=True)
            definitions.incompatibilities(damaged, valid)
            definitions.incompatibilities(valid, damaged)
            definitions.codec(damaged, (0,))
            usable += 1
    assert usable
