"""JSON Schemas as columns, and the agreement of the two parsers."""

import json
import random
from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakestream.schemas import definitions, json_text
from lakestream.schemas.columns.convert import convert
from lakestream.schemas.columns.decoded import RawValues
from lakestream.schemas.columns.rescued import column_of
from lakestream.schemas.definitions import Definition, check_definition
from lakestream.schemas.errors import InvalidSchema
from tests.support.decoding import column, decode, outcomes, types
from tests.support.json_tables import causes, rescued
from tests.support.mutation import mutate

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
MOMENT = STRING | {"format": "date-time"}
NOON = datetime(2026, 1, 31, 12, 0, 0, 123456, UTC)
DECIMAL = {
    "type": "number",
    "title": "org.apache.kafka.connect.data.Decimal",
    "connect.type": "bytes",
    "connect.parameters": {"scale": "3"},
}


def an_object(**properties):
    return {"type": "object", "properties": properties}


def one_field(kind, text):
    schema = an_object(f=kind) | {"$defs": {"n": INTEGER, "p": an_object(x=INTEGER)}}
    return decode("JSON_SCHEMA", schema, [f'{{"f": {text}}}'])


@pytest.mark.parametrize(
    ("kind", "text", "arrow", "stored"),
    [
        (INTEGER, "9223372036854775807", pa.int64(), 2**63 - 1),
        (INTEGER, "1E+2", pa.int64(), 100),
        ({"type": "number"}, "0.001", pa.float64(), 0.001),
        ({"type": ["integer", "number"]}, "1", pa.float64(), 1.0),
        ({"type": ["null", "boolean"]}, "false", pa.bool_(), False),
        (STRING | {"format": "uuid"}, '"a-b"', pa.string(), "a-b"),
        ({"enum": ["a", "b", None]}, '"a"', pa.string(), "a"),
        ({"oneOf": [{"const": 1}, {"const": 2}]}, "2", pa.int64(), 2),
        (STRING | {"format": "date"}, '"2026-01-31"', pa.date32(), date(2026, 1, 31)),
        (STRING | {"format": "time"}, '"01:02:03.5Z"', pa.time64("us"), time(1, 2, 3, 500000)),
        (MOMENT, '"2026-01-31T14:00:00.123456+02:00"', pa.timestamp("us", "UTC"), NOON),
        (MOMENT, '"2026-01-31t12:00:00.123456000z"', pa.timestamp("us", "UTC"), NOON),
        ({"anyOf": [MOMENT, {"type": "null"}]}, "null", pa.timestamp("us", "UTC"), None),
        (DECIMAL, "0.001", pa.decimal128(38, 3), Decimal("0.001")),
        (DECIMAL, "1E+2", pa.decimal128(38, 3), Decimal(100)),
        ({"$ref": "#/$defs/n", "description": "d"}, "1", pa.int64(), 1),
        (
            {"type": "array", "items": {"$ref": "#/$defs/p"}},
            '[{"x": 1}, null]',
            pa.list_(pa.struct({"x": pa.int64()})),
            [{"x": 1}, None],
        ),
        (
            {"allOf": [{"$ref": "#/$defs/p"}, an_object(y=STRING)]},
            '{"y": "a", "undeclared": 1}',
            pa.struct({"x": pa.int64(), "y": pa.string()}),
            {"x": None, "y": "a"},
        ),
        (
            {"type": "object", "additionalProperties": INTEGER},
            '{"a": 1}',
            pa.map_(pa.string(), pa.int64()),
            {"a": 1},
        ),
        (
            {"type": ["string", "integer"]},
            "7",
            pa.struct({"string": pa.string(), "integer": pa.int64()}),
            {"string": None, "integer": 7},
        ),
        ({"type": "object"}, '{"a": [0.10, "é"]}', pa.string(), '{"a":[0.10,"é"]}'),
        ({}, "0.12345678901234567890123", pa.string(), "0.12345678901234567890123"),
        ({"$ref": "#"}, '{"f": {"f": null}}', pa.string(), '{"f":{"f":null}}'),
    ],
)
def test_each_type_has_its_column(kind, text, arrow, stored):
    decoded = one_field(kind, text)
    assert types(decoded) == {"f": arrow}
    assert outcomes(decoded) == [{"f": stored}]


def test_a_union_of_objects_goes_by_its_tags_and_then_by_what_is_kept():
    schema = {
        "oneOf": [
            an_object(kind={"const": "cat"}) | {"title": "Cat"},
            an_object(kind={"const": "dog"}) | {"title": "Dog"},
            an_object(kind=STRING, legs=INTEGER),
        ]
    }
    values = ['{"kind": "dog"}', '{"kind": "cat", "legs": 3}', '{"legs": "4", "tail": 1}', "1"]
    decoded, unset = decode("JSON_SCHEMA", schema, values), dict.fromkeys(["Cat", "Dog", "object"])
    assert outcomes(decoded) == [
        unset | {"Dog": {"kind": "dog"}},
        unset | {"object": {"kind": "cat", "legs": 3}},
        unset | {"object": {"kind": None, "legs": 4}},
        unset,
    ]
    assert rescued(decoded) == [{}, {}, {"object.legs": "4", "object.tail": 1}, {"$": 1}]


def test_a_required_property_is_a_required_column_until_a_row_lacks_it():
    schema = an_object(a=INTEGER, b={"type": ["integer", "null"]}, c=INTEGER)
    schema["required"] = ["a", "b"]
    whole = decode("JSON_SCHEMA", schema, ['{"a": 1}'])
    assert [field.nullable for field in whole.runs[0].rows.schema] == [False, True, True]
    decoded = decode("JSON_SCHEMA", schema, ['{"a": 1}', "{}"])
    assert decoded.runs[0].rows.schema.field("a").nullable
    assert (rescued(decoded), causes(decoded)) == ([{}, {"a": None}], {("a", "missing")})


@pytest.mark.parametrize(
    "others",
    [
        {},
        {"additionalProperties": False},
        {"additionalProperties": INTEGER},
        {"patternProperties": {"^x": INTEGER}},
    ],
)
@pytest.mark.parametrize("names", [1, 100])
def test_a_property_without_a_column_is_rescued(others, names):
    schema = an_object(id=INTEGER, o=an_object(a=INTEGER) | others) | others
    values = [json.dumps({"id": n, f"x{n % names}": n, "o": {"y": []}}) for n in range(200)]
    decoded = decode("JSON_SCHEMA", schema, values)
    assert outcomes(decoded) == [{"id": n, "o": {"a": None}} for n in range(200)]
    assert rescued(decoded) == [{f"x{n % names}": n, "o.y": []} for n in range(200)]
    assert {cause for _, cause in causes(decoded)} == {"no column"}


@pytest.mark.parametrize(
    ("kind", "text", "stored"),
    [
        (INTEGER, '"1"', 1),
        (INTEGER, "1.5", None),
        (INTEGER, "1e999999999", None),
        (STRING, "1", "1"),
        (MOMENT, '"2026-01-31T12:00:00.123456"', NOON),
        (MOMENT, '"2026-02-31T12:00:00Z"', None),
        (MOMENT, '"2026-01-31T12:00:00.1234567Z"', NOON),
        (DECIMAL, "0.0001", Decimal(0)),
        ({"type": ["integer", "number"]}, str(2**53 + 1), 2.0**53),
        ({"type": ["integer", "string"]}, "[true]", None),
        ({"type": "array", "items": INTEGER}, '{"a": 1}', None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_value_that_its_column_cannot_hold_is_rescued(kind, text, stored):
    decoded = one_field(kind, text)
    assert outcomes(decoded) == [{"f": stored}]
    assert rescued(decoded) == [{"f": json.loads(text, parse_float=Decimal)}]


def test_nan_in_json_text_is_rescued_as_a_string():
    assert rescued(one_field({}, "[NaN]")) == [{"f": ["NaN"]}]


@pytest.mark.parametrize("name", ["f", "undeclared"])
def test_a_value_that_is_nested_too_deeply_is_a_bad_record(name):
    values = [f'{{"{name}": [1]}}'] * 100 + [f'{{"{name}": {"[" * 200 + "]" * 200}}}']
    (bad,) = decode("JSON_SCHEMA", an_object(f={}), values).bad
    assert bad == (100, "the JSON is nested more than 128 deep")


def test_a_long_key_above_many_misfits_in_a_union_is_a_bad_record():
    lists = {"type": "object", "additionalProperties": {"type": "array", "items": INTEGER}}
    (bad,) = one_field({"oneOf": [STRING, lists]}, json.dumps({"k" * 9000: [True] * 900})).bad
    assert "paths of its rescued values are too long" in bad.reason


def test_a_pattern_is_never_run():
    text = "a" * 100 + "!"
    assert outcomes(one_field(STRING | {"pattern": "^(a+)+$"}, f'"{text}"')) == [{"f": text}]


def doubling(keyword):
    def level(n):
        below = {"$ref": f"#/$defs/{n + 1}"}
        return an_object(a=below, b=below) if keyword == "properties" else {keyword: [below, below]}

    last = an_object(a=INTEGER) | {"required": ["a"]}
    return {"$ref": "#/$defs/0", "$defs": {**{str(n): level(n) for n in range(30)}, "30": last}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ([], "expected a schema"),
        ({"type": "int"}, "int is not a type"),
        ({"properties": {"a": "string"}}, "expected a schema"),
        ({"required": "a"}, "`required` cannot be"),
        (an_object(a={"$ref": "other.json"}), "neither in the schema nor among its references"),
        ({"$ref": "#"}, "in a circle"),
        (doubling("properties"), "more than 4096 columns"),
        (doubling("oneOf"), "more than 4096 columns"),
        (doubling("allOf"), "unfold into too much"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_definition_is_refused_with_the_cause(schema, reason):
    with pytest.raises(InvalidSchema, match=reason):
        check_definition("JSON_SCHEMA", json.dumps(schema))


EVENT = an_object(
    id=INTEGER,
    x={"type": "number"},
    s=STRING,
    m={"type": "object", "additionalProperties": INTEGER},
    at=MOMENT,
    day=STRING | {"format": "date"},
    lines={"type": "array", "items": an_object(b={"type": "boolean"}) | {"required": ["b"]}},
) | {"required": ["id"]}
EVENTS = st.fixed_dictionaries(
    {"id": st.integers(-(2**63), 2**63 - 1)},
    optional={
        "x": st.floats(1e-9, 1e9),
        "s": st.none() | st.text(max_size=4),
        "at": st.builds(
            lambda moment, zone: moment.isoformat() + zone,
            st.datetimes(
                datetime.fromisoformat("0002-01-01"), datetime.fromisoformat("9998-01-01")
            ),
            st.sampled_from(["Z", "+05:30", "-0100", "+01"]),
        ),
        "m": st.dictionaries(st.text(max_size=2), st.none() | st.integers(0, 9), max_size=2),
        "day": st.dates().map(str),
        "lines": st.lists(st.none() | st.fixed_dictionaries({"b": st.booleans()}), max_size=3),
        "undeclared": st.lists(st.text(max_size=2), max_size=2),
    },
)
EDGES = [*(bytes([c]) for c in b'09-.e",:{}[]\\ \n\0\xff'), b"null", b"\\ud800", b"\\udc00", b"}{"]


def outcome(codec, values):
    (part,) = convert(codec, RawValues(column(values), np.arange(len(values))))
    texts = column_of(part.rescued, part.positions).to_pylist()
    kept = [text and json_text.parse(text.encode()) for text in texts]
    return [each.to_pylist() for each in part.rows.flatten()], kept, part.nulls, sorted(part.bad)


@settings(max_examples=40)
@given(st.lists(EVENTS, min_size=1, max_size=3), st.integers(0, 2**32).map(random.Random))
def test_both_parsers_agree_on_values_and_damage(events, rng):
    codec = definitions.codec(Definition("JSON", json.dumps(EVENT)), (0,))
    written = [json.dumps(event, indent=rng.choice([None, 1])).encode() for event in events]
    values = [*written, *(mutate(rng, rng.choice(written), EDGES) for _ in range(100))]
    assert outcome(codec, values) == outcome(replace(codec, convert_all=None), values)


def test_lists_and_maps_keep_their_rows_in_a_long_slice():
    members = {
        "list": {"type": "array", "items": {"properties": {"n": INTEGER}}},
        "map": {"type": "object", "additionalProperties": STRING},
    }
    rows = [
        {"list": [{"n": n}] * (n % 3) if n % 7 else None, "map": {"k": str(n)} if n % 5 else None}
        for n in range(2500)
    ]
    assert (
        outcomes(decode("JSON_SCHEMA", {"properties": members}, list(map(json.dumps, rows))))
        == rows
    )
