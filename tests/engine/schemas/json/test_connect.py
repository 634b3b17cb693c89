"""JSON values that carry a Kafka Connect schema."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.support.decoding import decode, outcomes, rescued_of, types

CONNECT, DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium.time."
SECOND = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)
LOCAL = SECOND.replace(tzinfo=None)
MONEY = {
    "type": "bytes",
    "name": CONNECT + "Decimal",
    "parameters": {"scale": "3", "connect.decimal.precision": "10"},
}


def struct(**fields):
    return {"type": "struct", "fields": [kind | {"field": name} for name, kind in fields.items()]}


def wrapped(schema, payload):
    return json.dumps({"schema": schema, "payload": payload})


def named(kind, name):
    return {"type": kind, "name": name}


@pytest.mark.parametrize(
    ("kind", "written", "arrow", "stored"),
    [
        ({"type": "int8"}, 1, pa.int32(), 1),
        ({"type": "float"}, 1.1, pa.float64(), 1.1),
        ({"type": "double"}, "Infinity", pa.float64(), float("inf")),
        ({"type": "bytes"}, "/w==", pa.binary(), b"\xff"),
        (MONEY, "AQ==", pa.decimal128(10, 3), Decimal("0.001")),
        (MONEY, "/w==", pa.decimal128(10, 3), Decimal("-0.001")),
        (MONEY, 1e2, pa.decimal128(10, 3), Decimal(100)),
        (MONEY | {"parameters": {"scale": "-2"}}, "AQ==", pa.string(), "100"),
        (named("int32", CONNECT + "Date"), 1, pa.date32(), date(1970, 1, 2)),
        (named("int32", CONNECT + "Time"), 1000, pa.time64("us"), time(0, 0, 1)),
        (named("int64", CONNECT + "Timestamp"), 1000, pa.timestamp("us", "UTC"), SECOND),
        (named("int32", DEBEZIUM + "Date"), -1, pa.date32(), date(1969, 12, 31)),
        (named("int32", DEBEZIUM + "Time"), 1000, pa.time64("us"), time(0, 0, 1)),
        (named("int64", DEBEZIUM + "MicroTime"), 1, pa.time64("us"), time(0, 0, 0, 1)),
        (named("int64", DEBEZIUM + "Timestamp"), 1000, pa.timestamp("us"), LOCAL),
        (named("int64", DEBEZIUM + "MicroTimestamp"), 10**6, pa.timestamp("us"), LOCAL),
        (named("int64", DEBEZIUM + "NanoTimestamp"), 1, pa.int64(), 1),
        (
            named("string", DEBEZIUM + "ZonedTimestamp"),
            "1970-01-01T00:00:01.000000Z",
            pa.timestamp("us", "UTC"),
            SECOND,
        ),
        (
            named("struct", "io.debezium.data.VariableScaleDecimal"),
            {"scale": 3, "value": "AQ=="},
            pa.string(),
            "0.001",
        ),
        ({"type": "array", "items": MONEY}, [None], pa.list_(pa.decimal128(10, 3)), [None]),
        (
            {"type": "map", "keys": {"type": "int32"}, "values": {"type": "string"}},
            [[1, "a"]],
            pa.map_(pa.int32(), pa.string()),
            {1: "a"},
        ),
    ],
)
def test_each_type_has_its_column(kind, written, arrow, stored):
    decoded = decode("JSON", None, [wrapped(struct(f=kind), {"f": written})])
    assert types(decoded) == {"f": arrow}
    assert outcomes(decoded) == [{"f": stored}]


def test_a_map_whose_keys_have_members_is_a_list_of_entries():
    kind = {"type": "map", "keys": struct(x={"type": "int32"}), "values": {"type": "string"}}
    decoded = decode("JSON", None, [wrapped(struct(f=kind), {"f": [[{"x": 1}, "a"]]})])
    assert outcomes(decoded) == [{"f": [{"key": {"x": 1}, "value": "a"}]}]
    assert (decoded.runs[0].declared, decoded.runs[0].version) == (True, None)


def test_what_the_schema_does_not_describe_is_rescued():
    by_day = {"type": "map", "keys": named("int32", CONNECT + "Date"), "values": {"type": "int8"}}
    payload = {"by_day": [[2**31 - 1, 1]], "empty": {"a": 1}, "more": [1]}
    decoded = decode("JSON", None, [wrapped(struct(by_day=by_day, empty=struct()), payload)])
    assert outcomes(decoded) == [{"by_day": None, "empty": True}]
    assert rescued_of(decoded.runs[0]) == [payload]


def test_wrapped_and_plain_values_may_be_mixed():
    schema = struct(id={"type": "int32", "optional": False})
    values = [
        wrapped(schema, {"id": 1}),
        '{"id": 2}',
        b"\xef\xbb\xbf" + json.dumps({"payload": {"id": 3}, "schema": schema}, indent=1).encode(),
        wrapped(schema, None),
        wrapped(None, None),
        wrapped(None, {"id": 4}),
        wrapped(schema, {}),
        wrapped(struct(id={"type": "what"}), {"id": 5}),
    ]
    *found, unusable = outcomes(decode("JSON", None, values))
    assert found == [{"id": 1}, {"id": 2}, {"id": 3}, None, None, {"id": 4}, {"id": None}]
    assert unusable.startswith("the value's Connect schema cannot be used")


@pytest.mark.parametrize(
    "value",
    [
        {"schema": "v1", "payload": {"id": 1}},
        {"schema": {"type": "order"}, "payload": {"id": 1}},
        {"schema": {"type": "string"}, "payload": "a", "more": 1},
        {"payload": {"id": 1}},
    ],
)
def test_a_value_that_only_has_those_names_is_plain_json(value):
    assert outcomes(decode("JSON", None, [json.dumps(value)])) == [value]


def test_a_change_event_is_read_in_bulk_and_named_as_the_table_is(singly):
    image = struct(ID={"type": "int64", "optional": False}, price=MONEY) | {"optional": True}
    schema = struct(before=image, after=image, op={"type": "string"})
    event = {"before": None, "after": {"ID": 1, "price": "AQ=="}, "op": "c"}
    columns = pa.schema({"id": pa.int64()})
    decoded = decode("JSON", None, [wrapped(schema, event)] * 100, columns, envelope=True)
    assert outcomes(decoded) == [event | {"after": {"ID__2": 1, "price": Decimal("0.001")}}] * 100
    assert singly == []


def test_schemas_together_cannot_widen_a_table_past_the_limit():
    columns = pa.schema({f"c{n}": pa.int64() for n in range(4095)})
    values = [wrapped(struct(**{name: {"type": "int64"}}), {name: 1}) for name in ("a", "b", "c0")]
    assert outcomes(decode("JSON", None, values, columns)) == [
        {"a": 1},
        "its schema would take the table past 4096 columns",
        {"c0": 1},
    ]
