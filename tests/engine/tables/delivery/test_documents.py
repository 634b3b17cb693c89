"""The events of Debezium's MongoDB connector give a row for each document."""

import json
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.support.lake import DEBEZIUM, record

OID = "596e275826f08b2730779e1f"
UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
NOON = datetime(2026, 1, 31, 12, 0, 0, 5000, UTC)
MILLIS = 1_769_860_800_005
# One document in each `json.serialization.mode`. The first is the default.
FORMS = {
    "strict": (
        {"$date": MILLIS},
        {"$numberLong": "9007199254740993"},
        1.5,
        {"$binary": "AP8=", "$type": "00"},
        {"$binary": "oO68mZwLTvi7bWu5vTgKEQ==", "$type": "04"},
        {"$regex": "^a", "$options": "i"},
    ),
    "extended": (
        {"$date": {"$numberLong": str(MILLIS)}},
        {"$numberLong": "9007199254740993"},
        {"$numberDouble": "1.5"},
        {"$binary": {"base64": "AP8=", "subType": "00"}},
        {"$binary": {"base64": "oO68mZwLTvi7bWu5vTgKEQ==", "subType": "04"}},
        {"$regularExpression": {"pattern": "^a", "options": "i"}},
    ),
}
FORMS["relaxed"] = ({"$date": "2026-01-31T12:00:00.005Z"}, 2**53 + 1, 1.5, *FORMS["extended"][3:])


def payload(op, id_, fields=None):
    after = None if fields is None else json.dumps({"_id": id_, **fields})
    source = {"connector": "mongodb", "collection": "orders"}
    return {"before": None, "after": after, "source": source, "op": op}, {"id": json.dumps(id_)}


def event(op, id_, fields=None):
    return record(*payload(op, id_, fields))


@pytest.mark.parametrize("form", FORMS)
async def test_extended_json_becomes_ordinary_columns(iceberg, form):
    fields = dict(zip(["at", "long", "double", "data", "uuid", "regex"], FORMS[form], strict=True))
    line = {"price": {"$numberDecimal": "12.30"}, "seen": [fields["at"]], "by": {"$oid": OID}}
    fields |= {"lines": [line], "clock": {"$timestamp": {"t": 5, "i": 1}}, "$odd": {"$x": 1}}
    await iceberg.declare(**DEBEZIUM)
    for op in "cu":  # The first makes the columns, and the second finds them.
        await iceberg.deliver(event(op, {"$oid": OID}, fields))
        (row,) = await iceberg.rows()
        assert {name: value for name, value in row.items() if not name.startswith("__")} == {
            "_id": OID,
            "at": NOON,
            "long": 2**53 + 1,
            "double": 1.5,
            "data": b"\0\xff",
            "uuid": UUID,
            "regex": {"pattern": "^a", "options": "i"},
            "lines": [{"price": Decimal("12.3"), "seen": [NOON], "by": OID}],
            "clock": {"t": 5, "i": 1},
            "$odd": {"$x": 1},
        }
        assert row["__rescued"] is None


# The default mode writes a bare NaN, which is no JSON.
@pytest.mark.parametrize("nan", [float("nan"), {"$numberDouble": "NaN"}])
async def test_values_beyond_their_columns_are_rescued(iceberg, nan):
    await iceberg.declare(**DEBEZIUM)
    odd = {"at": {"$date": 2**60}, "n": {"$numberDecimal": "1E+100"}, "x": nan}
    await iceberg.deliver(event("c", 1, odd), event("c", 2, {"n": {"$numberDecimal": "NaN"}}))
    first, second = (json.loads(t, parse_float=Decimal) for t in await iceberg.column("__rescued"))
    assert (first["at"][:9], first["n"], second) == ("+36536598", 10**100, {"n": "NaN"})
    assert str((await iceberg.column("x"))[0]) == "nan"


async def test_each_id_has_its_own_row_whatever_its_type(lake):
    ids = [1, "1", {"$oid": OID}, OID, {"a": 1, "b": {"$date": "2026-01-31T12:00:00.005Z"}}]
    await lake.declare(schema="REGISTRY", **DEBEZIUM)
    await lake.deliver(*(event("r", id_, {"v": n}) for n, id_ in enumerate(ids)))
    await lake.deliver(event("u", ids[1], {"v": 11}), event("d", ids[2]))
    assert await lake.column("v") == [0, 3, 4, 11]
    respelled = {"a": {"$numberLong": "1"}, "b": {"$date": MILLIS}}
    await lake.deliver(event("d", respelled), record(None, {"id": "1"}))
    assert (await lake.column("v"), (await lake.status()).state) == ([3, 11], "RUNNING")


async def test_binary_ids_differ_by_their_subtypes(iceberg):
    def event_of(op, subtype):
        """The key is relaxed JSON, while the document is strict."""
        value, _ = payload(op, {"$binary": "/w==", "$type": subtype}, {"v": subtype})
        key = {"id": json.dumps({"$binary": {"base64": "/w==", "subType": subtype}})}
        return record(value | {"after": None} if op == "d" else value, key)

    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*(event_of("r", subtype) for subtype in ("00", "03", "80")))
    await iceberg.deliver(event_of("d", "03"))
    assert await iceberg.column("v") == ["00", "80"]


async def test_text_in_a_field_of_bytes_is_not_taken_for_base64(iceberg):
    def fields(value):
        return {"v": value, "in": [{"v": value}], "hinted": "AP8="}

    texts = ["null", "", "é", {"$oid": OID}, {"$numberDecimal": "Infinity"}, FORMS["strict"][4]]
    await iceberg.declare(columns=[{"name": "hinted", "type": "binary"}], **DEBEZIUM)
    await iceberg.deliver(event("c", 0, fields(FORMS["strict"][3])))
    await iceberg.deliver(*(event("c", n, fields(text)) for n, text in enumerate(texts, 1)))
    held = [b"\0\xff", b"null", b"", "é".encode(), OID.encode(), b"Infinity", uuid.UUID(UUID).bytes]
    assert await iceberg.column("v", "in", "hinted") == [(v, [{"v": v}], b"\0\xff") for v in held]


@pytest.mark.parametrize("key", [["_id"], ["id"], ["__key"]])
async def test_a_declared_key(iceberg, key):
    await iceberg.declare(primaryKey=key, **DEBEZIUM)
    await iceberg.deliver(*(event("c", n, {"id": 10 + n}) for n in (1, 2)))
    await iceberg.deliver(event("u", 1, {"id": 2}), event("d", 2), record(None, {"id": "2"}))
    assert await iceberg.column("_id", "id") == [(1, 2)]


@pytest.mark.parametrize("converter", ["avro", "json"])
async def test_the_converters_that_send_a_schema(iceberg, converter):
    await iceberg.declare(schema="JSON" if converter == "json" else "REGISTRY", **DEBEZIUM)
    text = ["null", "string"]
    source = {
        "type": "record",
        "name": "Source",
        "fields": [{"name": "connector", "type": "string"}],
    }
    value = await iceberg.avro(("after", text), ("source", source), ("op", "string"))
    key = await iceberg.avro(("id", "string"), name="Key", part="key")

    def wrapped(fields):
        members = [{"field": n, "type": "string"} for n in fields if n != "source"]
        plain = {name: value for name, value in fields.items() if name != "source"}
        return {"schema": {"type": "struct", "fields": members}, "payload": plain}

    def encoded(parts):
        if converter == "json":
            return record(*map(wrapped, parts))
        return record(value(**parts[0]), key(**parts[1]))

    await iceberg.deliver(*(encoded(payload("c", n, {"at": {"$date": MILLIS}})) for n in (1, 2)))
    await iceberg.deliver(encoded(payload("d", 2)))
    assert await iceberg.column("_id", "at") == [(1, NOON)]


async def test_an_update_without_its_document(iceberg):
    await iceberg.declare(framework={"writeMode": "CDC", "errorHandling": {"mode": "LOG"}})
    await iceberg.deliver(*(event("c", n, {"v": 0}) for n in (1, 2, 3)))
    broken = record({"op": "c", "after": "{"}, {"id": "4"})
    await iceberg.deliver(event("u", 1), event("u", 2), event("d", 2), broken)
    await iceberg.deliver(event("u", 1, {"v": 1}))
    await iceberg.deliver(event("u", 3))
    await iceberg.deliver(event("d", 3))
    assert await iceberg.column("_id", "v") == [(1, 1)]
    patch, unreadable = await iceberg.letters("failure_reason")
    assert ("capture.mode" in patch, "document cannot be read" in unreadable) == (True, True)


async def test_documents_that_a_transform_has_flattened(iceberg):
    cdc = {"format": "FLAT", "operationField": "__deleted"}
    await iceberg.declare(primaryKey=["_id"], framework={"writeMode": "CDC", "cdc": cdc})
    rows = ({"_id": n, "id": 4 - n, "__deleted": False} for n in (1, 2, 3))
    await iceberg.deliver(*(record(row, {"id": row["_id"]}) for row in rows))
    await iceberg.deliver(record({"__deleted": True}, {"id": 1}), record(None, {"id": 2}))
    assert await iceberg.column("_id") == [3]
