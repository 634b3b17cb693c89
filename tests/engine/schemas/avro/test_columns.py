"""Avro schemas as columns, and the agreement of the two parsers."""

import json
import random
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakestream.schemas import definitions
from lakestream.schemas.definitions import Definition, check_definition
from lakestream.schemas.errors import InvalidSchema
from tests.support.decoding import (
    avro,
    decode,
    outcomes,
    record,
    rescued_of,
    taken_in_bulk,
    types,
)
from tests.support.mutation import mutate

NOON = datetime(2026, 1, 31, 12, 0, 0, 123000, UTC)
LOCAL = NOON.replace(tzinfo=None)
ID = uuid.UUID(int=7)


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def connect(kind, name, **parameters):
    return {"type": kind, "connect.name": name, "connect.parameters": parameters}


def array(items):
    return {"type": "array", "items": items}


def long(number):
    return avro("long", number)


MONEY = logical("bytes", "decimal", precision=10, scale=3)
FIXED_MONEY = logical("fixed", "decimal", name="M", size=8, precision=10, scale=3)
SAME = object()


@pytest.mark.parametrize(
    ("kind", "written", "arrow", "stored"),
    [
        ("boolean", True, pa.bool_(), SAME),
        ("int", -(2**31), pa.int32(), SAME),
        ("long", 2**63 - 1, pa.int64(), SAME),
        ("float", 1.5, pa.float32(), SAME),
        ("double", 0.1, pa.float64(), SAME),
        ("string", "żółć", pa.string(), SAME),
        ("bytes", b"\xff\0", pa.binary(), SAME),
        ("null", None, pa.string(), SAME),
        ({"type": "fixed", "name": "F", "size": 2}, b"\xff\0", pa.binary(), SAME),
        ({"type": "enum", "name": "E", "symbols": ["A", "B"]}, "B", pa.string(), SAME),
        (MONEY, Decimal("0.001"), pa.decimal128(10, 3), SAME),
        (MONEY, Decimal("1E+2"), pa.decimal128(10, 3), Decimal("100.000")),
        (MONEY, Decimal("-9999999.999"), pa.decimal128(10, 3), SAME),
        (FIXED_MONEY, Decimal("-0.001"), pa.decimal128(10, 3), SAME),
        (MONEY | {"precision": 64}, Decimal("1.5"), pa.decimal128(38, 3), SAME),
        (MONEY | {"precision": 64, "scale": 40}, Decimal("1E-40"), pa.string(), f"0.{1:040}"),
        (logical("int", "date"), date(1, 1, 1), pa.date32(), SAME),
        (logical("int", "time-millis"), time(23, 59, 59, 999000), pa.time64("us"), SAME),
        (logical("long", "time-micros"), time(0, 0, 0, 1), pa.time64("us"), SAME),
        (["null", logical("long", "timestamp-millis")], NOON, pa.timestamp("us", "UTC"), SAME),
        (logical("long", "timestamp-micros"), NOON, pa.timestamp("us", "UTC"), SAME),
        (logical("long", "local-timestamp-millis"), LOCAL, pa.timestamp("us"), SAME),
        (logical("long", "local-timestamp-micros"), LOCAL, pa.timestamp("us"), SAME),
        (logical("long", "timestamp-nanos"), 1_000_000_001, pa.int64(), SAME),
        (logical("string", "uuid"), ID, pa.string(), str(ID)),
        (logical("fixed", "uuid", name="U", size=16), ID.bytes, pa.string(), str(ID)),
        (logical("string", "unheard-of"), "x", pa.string(), SAME),
        (array(record("I", n="int")), [{"n": 1}], pa.list_(pa.struct({"n": pa.int32()})), SAME),
        ({"type": "map", "values": "long"}, {"a": 1}, pa.map_(pa.string(), pa.int64()), SAME),
        (["null", record("Nothing")], {}, pa.bool_(), True),
        (
            ["null", "long", "string", record("x.Point", x="int")],
            "7",
            pa.struct(
                {"long": pa.int64(), "string": pa.string(), "Point": pa.struct({"x": pa.int32()})}
            ),
            {"long": None, "string": "7", "Point": None},
        ),
        (connect("int", "io.debezium.time.Date"), 1, pa.date32(), date(1970, 1, 2)),
        (connect("long", "io.debezium.time.MicroTime"), 1, pa.time64("us"), time(0, 0, 0, 1)),
        (
            connect("long", "io.debezium.time.MicroTimestamp"),
            -1,
            pa.timestamp("us"),
            datetime.fromisoformat("1969-12-31T23:59:59.999999"),
        ),
        (
            connect("string", "io.debezium.time.ZonedTimestamp"),
            "2026-01-31T14:00:00.123+02:00",
            pa.timestamp("us", "UTC"),
            NOON,
        ),
        (
            record("V", scale="int", value="bytes")
            | {"connect.name": "io.debezium.data.VariableScaleDecimal"},
            {"scale": 3, "value": b"\x01"},
            pa.string(),
            "0.001",
        ),
    ],
)
def test_each_type_has_its_column(kind, written, arrow, stored):
    schema = record(f=kind)
    decoded = decode("AVRO", schema, [avro(schema, {"f": written})])
    assert types(decoded) == {"f": arrow}
    assert outcomes(decoded) == [{"f": written if stored is SAME else stored}]


def test_only_fields_that_every_record_has_are_required():
    schema = record(a="int", b=["null", "int"], c="int")
    schema["fields"][2] |= {"default": 0, "aliases": ["old"]}
    (run,) = decode("AVRO", schema, [b"\x02\x00\x02"]).runs
    assert [field.nullable for field in run.rows.schema] == [False, True, True]
    assert run.rows.schema.field("c").metadata == {b"aliases": b'["old"]'}


def test_a_schema_that_is_not_a_record_gives_one_column():
    assert outcomes(decode("AVRO", ["null", "string"], [b"\x02\x02a", b"\0", None])) == [
        {"payload": "a"},
        None,
        None,
    ]


def test_the_null_of_a_nullable_record_is_a_null_value():
    assert outcomes(decode("AVRO", ["null", record(a="int")], [b"\2\2", b"\0"])) == [{"a": 1}, None]


NODE = record("Node", n="int", next=["null", "Node"])


def test_a_recursive_type_is_json_text_where_it_recurs():
    value = {"n": 1, "next": {"n": 2, "next": {"n": 3, "next": None}}}
    assert outcomes(decode("AVRO", NODE, [avro(NODE, value)])) == [
        {"n": 1, "next": '{"n":2,"next":{"n":3,"next":null}}'}
    ]


WIDE = record("Wide", **{f"f{n}": "long" for n in range(500)})


@pytest.mark.parametrize(
    ("kind", "data", "reason"),
    [
        ("long", long(1) + b"\0", "1 bytes follow"),
        ("long", b"", "ends too early"),
        ("long", b"\xff" * 11, "longer than ten bytes"),
        ("boolean", b"\2", "neither 0 nor 1"),
        ("string", long(2**62), "ends too early"),
        ("string", long(-1), "ends too early"),
        (["null", "long"], long(-1) + b"\0", "union has no member -1"),
        ({"type": "enum", "name": "E", "symbols": ["A"]}, long(-1), "enum has no member -1"),
        (MONEY, avro("bytes", b"\1" * 100_000), "longer than 65536 bytes"),
        (array("null"), long(2**62) + b"\0", "claims more values"),
        (array(array(record("Nothing"))), long(99) + (long(9999) + b"\0") * 99, "claims more"),
        (array(["null", WIDE]), long(5000) + b"\0" * 5001, "too many absent fields"),
        (NODE, b"\2\2" * 100_000, "nested more than 128 deep"),
        (record("Loop", again="Loop"), b"", "nested more than 128 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_is_malformed_or_past_a_limit_is_a_bad_record(kind, data, reason):
    (bad,) = decode("AVRO", record(f=kind), [data]).bad
    assert reason in bad.reason


NOT_TEXT = {"base64": "/w=="}
LAST = datetime.max.replace(tzinfo=UTC)
MILLIS = logical("long", "timestamp-millis")
FAR = "+10000-01-01T00:00:00Z"


@pytest.mark.parametrize(
    ("kind", "data", "held", "rescued"),
    [
        ("int", long(2**31), None, {"f": 2**31}),
        ("string", b"\2\xff", None, {"f": NOT_TEXT}),
        (array("string"), b"\4\2a\2\xff\0", ["a", None], {"f[1]": NOT_TEXT}),
        ({"type": "map", "values": "int"}, b"\2\2\xff\2\0", None, {"f": [[NOT_TEXT, 1]]}),
        (MONEY, avro("bytes", (10**10).to_bytes(5)), None, {"f": Decimal("10000000.000")}),
        (
            FIXED_MONEY,
            (-(10**10) - 1).to_bytes(8, signed=True),
            None,
            {"f": Decimal("-10000000.001")},
        ),
        (logical("int", "date"), long(-719_163), date.min, {"f": "0000-12-31"}),
        (logical("int", "time-millis"), long(86_400_000), time.max, {"f": "24:00:00"}),
        (logical("long", "time-micros"), long(-1), None, {"f": "-00:00:00.000001"}),
        (["null", MILLIS], b"\2" + long(253_402_300_800_000), LAST, {"f": FAR}),
        (
            logical("long", "local-timestamp-micros"),
            long(253_402_300_800_000_000),
            LAST.replace(tzinfo=None),
            {"f": FAR[:-1]},
        ),
        (
            ["string", MILLIS],
            b"\2" + long(253_402_300_800_000),
            {"string": None, "long": LAST},
            {"f.long": FAR},
        ),
        (
            {"type": "map", "values": MILLIS},
            b"\2\6a.b" + long(253_402_300_800_000) + b"\0",
            {"a.b": LAST},
            {'f["a.b"]': FAR},
        ),
    ],
)
def test_a_value_that_its_column_cannot_hold_is_rescued(kind, data, held, rescued):
    schema = record(f=kind, n="int")
    decoded = decode("AVRO", schema, [data + b"\2"] * 2)
    assert outcomes(decoded) == [{"f": held, "n": 1}] * 2
    assert rescued_of(decoded.runs[0]) == [rescued] * 2


def test_a_key_that_a_map_repeats_keeps_its_last_value():
    schema = record(f={"type": "map", "values": "long"})
    assert outcomes(decode("AVRO", schema, [b"\4\2a\2\2a\4\0"])) == [{"f": {"a": 2}}]


def test_one_bad_record_leaves_the_rest_to_the_bulk_parser(singly):
    values = [long(n) + b"\2a" for n in range(100_000)]
    values[61_234] += b"!"
    decoded = decode("AVRO", record(n="long", s="string"), values)
    assert [bad.position for bad in decoded.bad] == [61_234]
    assert decoded.runs[0].rows["n"].to_pylist() == decoded.runs[0].positions.tolist()
    assert len(singly) == 32


def doubling(levels):
    schema = record("T0", a="null")
    for n in range(1, levels):
        schema = record(f"T{n}", a=schema, b=f"T{n - 1}")
    return schema


def nested(levels):
    schema = "int"
    for _ in range(levels):
        schema = array(schema)
    return record(f=schema)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ("{", "not JSON"),
        ("[" * 100_000, "nested more than 128"),
        (" " * 2**20 + '"int"', "longer than 1048576 bytes"),
        (record(a="Nope"), "Nope is not defined"),
        (record(a=["int", "int"]), "one type twice"),
        (record(**{"a b": "int"}), "not a name"),
        ({"type": "record", "name": "R"}, "needs `fields`"),
        (record() | {"fields": [{"name": "a", "type": "int", "default": "1"}]}, "default of"),
        (doubling(30), "more than 4096 columns"),
        (record(**{f"f{n}": "int" for n in range(4097)}), "more than 4096 columns"),
        (nested(32), "nested more than 32"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_unusable_definition_is_refused_with_the_cause(schema, reason):
    with pytest.raises(InvalidSchema, match=reason):
        check_definition("AVRO", schema if isinstance(schema, str) else json.dumps(schema))


LEAVES = [
    ("boolean", st.booleans()),
    ("int", st.integers(-(2**31), 2**31 - 1)),
    ("long", st.integers(-(2**63), 2**63 - 1)),
    ("float", st.floats(width=32, allow_nan=False)),
    ("double", st.floats(allow_nan=False)),
    ("string", st.text(max_size=5)),
    ("bytes", st.binary(max_size=5)),
    (MONEY, st.decimals("-9999999", "9999999", places=3)),
    (logical("int", "date"), st.dates()),
    (logical("long", "time-micros"), st.times()),
    (logical("long", "timestamp-micros"), st.datetimes(timezones=st.just(UTC))),
]


@st.composite
def typed(draw, names, depth=0, nullable=True):
    """A type that the bulk parser takes, and the strategy of its values."""
    form = draw(st.integers(0, 7 if depth < 3 else 1)) if depth else 7
    names.append(name := f"T{len(names)}")
    if form == 1:
        return {"type": "enum", "name": name, "symbols": ["A", "B"]}, st.sampled_from("AB")
    if form in (2, 3) and nullable:
        kind, values = draw(typed(names, depth + 1, nullable=False))
        return (["null", kind] if form == 2 else [kind, "null"]), st.none() | values
    if form in (4, 5):
        kind, values = draw(typed(names, depth + 1))
        if form == 4:
            return array(kind), st.lists(values, max_size=3)
        return {"type": "map", "values": kind}, st.dictionaries(
            st.text(max_size=2), values, max_size=3
        )
    if form >= 6:
        fields = {f"f{n}": draw(typed(names, depth + 1)) for n in range(draw(st.integers(1, 4)))}
        schema = record(name, **{field: kind for field, (kind, _) in fields.items()})
        return schema, st.fixed_dictionaries({f: values for f, (_, values) in fields.items()})
    return draw(st.sampled_from(LEAVES))


@settings(max_examples=150)
@given(st.data(), st.integers(0, 2**32).map(random.Random))
def test_both_parsers_read_what_another_library_wrote_and_agree_on_damage(data, rng):
    schema, values = data.draw(typed([]))
    rows = data.draw(st.lists(values, min_size=1, max_size=4))
    written = [avro(schema, row) for row in rows]
    codec = definitions.codec(Definition("AVRO", json.dumps(schema)), (0,))
    assert taken_in_bulk(codec, written)
    assert outcomes(decode("AVRO", schema, written)) == rows
    for _ in range(10):
        taken_in_bulk(codec, [mutate(rng, rng.choice(written)), *written])
