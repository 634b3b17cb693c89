"""Protobuf messages as columns, and the agreement of the two parsers."""

import json
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st

from lakestream.schemas import definitions
from lakestream.schemas.definitions import Definition, check_definition
from lakestream.schemas.errors import InvalidSchema
from tests.support.decoding import (
    decode,
    message_class,
    outcomes,
    rescued_of,
    taken_in_bulk,
    types,
)
from tests.support.mutation import mutate

ORDER = """
syntax = "proto3";
package shop;
import "google/protobuf/any.proto";
import "google/protobuf/duration.proto";
import "google/protobuf/empty.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "google/type/date.proto";
import "google/type/timeofday.proto";
import "confluent/meta.proto";
import "confluent/type/decimal.proto";

message Order {
  enum State { NEW = 0; PAID = 1; }
  message Line {
    string sku = 1;
    repeated sint32 sizes = 2;
    map<int32, string> notes = 3;
    oneof price { int64 cents = 4; google.protobuf.Empty free = 5; }
  }
  int32 small = 1;
  sfixed64 id = 2;
  uint32 count = 3;
  uint64 huge = 4;
  float ratio = 5;
  double total = 6;
  bool gift = 7;
  string name = 8;
  bytes blob = 9;
  State state = 10;
  optional int32 maybe = 11;
  repeated Line lines = 12;
  map<string, Line> by_name = 13;
  oneof payment { string card = 14; int64 account = 15; Line voucher = 16; }
  google.protobuf.Timestamp at = 17;
  google.protobuf.Int32Value wrapped = 18;
  google.protobuf.Duration took = 19;
  google.protobuf.Struct extra = 20;
  google.protobuf.Any anything = 21;
  google.type.Date day = 22;
  google.type.TimeOfDay opens = 23;
  confluent.type.Decimal money = 24 [(confluent.field_meta) = {doc: "net"}];
  Order parent = 25;
  repeated State history = 26;
  repeated google.protobuf.Timestamp times = 27;
}
"""


def order(**fields):
    return json_format.ParseDict(fields, message_class(ORDER)()).SerializeToString()


def row(data):
    (outcome,) = outcomes(decode("PROTOBUF", ORDER, [data]))
    return outcome


LINE = pa.struct(
    {
        "sku": pa.string(),
        "sizes": pa.list_(pa.int32()),
        "notes": pa.map_(pa.int32(), pa.string()),
        "cents": pa.int64(),
        "free": pa.bool_(),
    }
)
FREE = {"sku": "a", "sizes": [-1], "notes": {1: "x"}, "cents": None, "free": True}
FREE_JSON = {"sku": "a", "sizes": [-1], "notes": {"1": "x"}, "free": {}}


@pytest.mark.parametrize(
    ("name", "written", "arrow", "stored", "unset"),
    [
        ("small", -(2**31), pa.int32(), -(2**31), 0),
        ("id", -(2**63), pa.int64(), -(2**63), 0),
        ("count", 2**32 - 1, pa.int64(), 2**32 - 1, 0),
        ("huge", 2**64 - 1, pa.decimal128(20, 0), Decimal(2**64 - 1), 0),
        ("ratio", 1.5, pa.float32(), 1.5, 0),
        ("total", 0.1, pa.float64(), 0.1, 0),
        ("gift", True, pa.bool_(), True, False),
        ("name", "żółć", pa.string(), "żółć", ""),
        ("blob", "/w==", pa.binary(), b"\xff", b""),
        ("state", "PAID", pa.string(), "PAID", "NEW"),
        ("state", 7, pa.string(), "7", "NEW"),
        ("maybe", 0, pa.int32(), 0, None),
        ("lines", [FREE_JSON], pa.list_(LINE), [FREE], []),
        ("by_name", {"k": FREE_JSON}, pa.map_(pa.string(), LINE), {"k": FREE}, {}),
        (
            "at",
            "1969-12-31T23:59:59.000001Z",
            pa.timestamp("us", "UTC"),
            datetime(1969, 12, 31, 23, 59, 59, 1, UTC),
            None,
        ),
        ("wrapped", 0, pa.int32(), 0, None),
        (
            "took",
            "1.000000001s",
            pa.struct({"seconds": pa.int64(), "nanos": pa.int32()}),
            {"seconds": 1, "nanos": 1},
            None,
        ),
        ("extra", {"a": [True, None]}, pa.string(), '{"a":[true,null]}', None),
        ("day", {"year": 2026, "month": 1, "day": 31}, pa.date32(), date(2026, 1, 31), None),
        ("opens", {"hours": 9, "nanos": 1000}, pa.time64("us"), time(9, 0, 0, 1), None),
        ("money", {"value": "AQ==", "scale": 3}, pa.string(), "0.001", None),
        ("money", {"value": "AQ==", "scale": -2}, pa.string(), "100", None),
        ("parent", {"parent": {"small": 1}}, pa.string(), '{"parent":{"small":1}}', None),
    ],
)
def test_each_type_has_its_column(name, written, arrow, stored, unset):
    values = [order(**{name: written}), b""]
    decoded = decode("PROTOBUF", ORDER, values)
    assert types(decoded)[name] == arrow
    assert [outcome[name] for outcome in outcomes(decoded)] == [stored, unset]
    assert taken_in_bulk(definitions.codec(Definition("PROTOBUF", ORDER), (0,)), values)


def test_a_oneof_leaves_its_other_arms_null_and_the_last_arm_written_wins():
    arms = ("card", "account", "voucher")
    assert [row(order(account=0))[arm] for arm in arms] == [None, 0, None]
    assert [row(order(account=1) + order(card="c"))[arm] for arm in arms] == ["c", None, None]


def test_a_null_value_is_not_a_message_of_defaults():
    assert outcomes(decode("PROTOBUF", ORDER, [None]))[0] is None


def test_a_column_carries_its_field_number():
    (run,) = decode("PROTOBUF", ORDER, [b""]).runs
    assert run.rows.schema.field("at").metadata == {b"number": b"17"}


def test_proto2_has_presence_groups_and_enums_that_lose_nothing():
    text = """
        syntax = "proto2";
        message M {
          enum E { A = 1; }
          required int32 a = 1;
          optional int32 b = 2 [default = 5];
          optional E e = 3;
          optional group G = 4 { optional int32 c = 5; }
        }"""
    assert outcomes(decode("PROTOBUF", text, [b"\x08\x00\x18\x09\x23\x28\x01\x24"])) == [
        {"a": 0, "b": None, "e": "9", "g": {"c": 1}}
    ]


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def delimited(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def ancestors(count):
    data = b""
    for _ in range(count):
        data = delimited(25, data)
    return data


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x42\x05ab", "not a valid Protobuf message"),
        (b"\x42\xff\xff\xff\xff\x07", "not a valid Protobuf message"),
        (b"\xfb\x07" * 100_000, "not a valid Protobuf message"),
        (ancestors(2000), "field parent: the message is malformed or too deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_is_malformed_or_past_a_limit_is_a_bad_record(data, reason):
    assert reason in row(data)


def message(**fields):
    return message_class(ORDER)(**fields).SerializeToString()


def with_nan():
    value = message_class(ORDER)()
    value.extra.update({"a": [float("nan"), 1.5], "b": float("-inf")})
    return value.SerializeToString()


NOT_TEXT = {"base64": "/w=="}
NEW_FIELD, NEW_FIELD_TEXT = b"\xa0\x06\x07", "oAYH"  # Field 100 is 7.
EPOCH, LAST = datetime(1970, 1, 1, tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
BEFORE_EPOCH = datetime(1969, 12, 31, 23, 59, 59, 999999, UTC)
EMPTY_LINE = {"sku": "", "sizes": [], "notes": {}, "cents": None, "free": None}


@pytest.mark.parametrize(
    ("data", "held", "rescued"),
    [
        (
            message(at={"seconds": -1, "nanos": 999_999_999}),
            {"at": BEFORE_EPOCH},
            {"at": "1969-12-31T23:59:59.999999999Z"},
        ),
        (
            message(times=[{}, {"nanos": 100}, {"seconds": 253_402_300_799, "nanos": 10**9 - 1}]),
            {"times": [EPOCH, EPOCH, LAST]},
            {
                "times[1]": "1970-01-01T00:00:00.000000100Z",
                "times[2]": "9999-12-31T23:59:59.999999999Z",
            },
        ),
        (message(at={"seconds": 253_402_300_800}), {"at": LAST}, {"at": "+10000-01-01T00:00:00Z"}),
        (
            message(at={"nanos": -1000}),
            {"at": BEFORE_EPOCH},
            {"at": {"seconds": 0, "nanos": -1000}},
        ),
        (
            message(day={"month": 2, "day": 29}),
            {"day": None},
            {"day": {"year": 0, "month": 2, "day": 29}},
        ),
        (message(day={"year": 2026}), {"day": None}, {"day": {"year": 2026, "month": 0, "day": 0}}),
        (
            message(day={"year": 10_000, "month": 1, "day": 1}),
            {"day": date.max},
            {"day": "+10000-01-01"},
        ),
        (
            message(opens={"hours": 9, "nanos": 1}),
            {"opens": time(9)},
            {"opens": "09:00:00.000000001"},
        ),
        (message(opens={"hours": 24}), {"opens": time.max}, {"opens": "24:00:00"}),
        (
            message(opens={"hours": 23, "minutes": 59, "seconds": 60}),
            {"opens": time.max},
            {"opens": "23:59:60"},
        ),
        (
            with_nan(),
            {"extra": '{"a":[null,1.5],"b":null}'},
            {"extra": {"a": ["NaN", Decimal("1.5")], "b": "-Infinity"}},
        ),
        (b"\x42\x01\xff\x08\x01", {"name": None, "small": 1}, {"name": NOT_TEXT}),
        (
            delimited(13, delimited(1, b"\xff")),
            {"by_name": None},
            {"by_name": [[NOT_TEXT, EMPTY_LINE]]},
        ),
        (NEW_FIELD + b"\x08\x01", {"small": 1}, {"unknown fields": NEW_FIELD_TEXT}),
        (
            delimited(12, NEW_FIELD),
            {"lines": [EMPTY_LINE]},
            {"lines[0].unknown fields": NEW_FIELD_TEXT},
        ),
        (
            delimited(18, b"\x08\x05" + NEW_FIELD),
            {"wrapped": 5},
            {"wrapped": {"value": 5, "unknown fields": NEW_FIELD_TEXT}},
        ),
        (delimited(25, NEW_FIELD), {"parent": "{}"}, {"parent": {"base64": NEW_FIELD_TEXT}}),
        (
            delimited(25, delimited(21, delimited(1, b"x"))),
            {"parent": None},
            {"parent": {"base64": "qgEDCgF4"}},
        ),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_a_value_that_its_column_cannot_hold_is_rescued(data, held, rescued):
    values = [data, b"", data]
    decoded = decode("PROTOBUF", ORDER, values)
    unset = row(b"")
    assert outcomes(decoded) == [unset | held, unset, unset | held]
    assert rescued_of(decoded.runs[0]) == [rescued, None, rescued]
    taken_in_bulk(definitions.codec(Definition("PROTOBUF", ORDER), (0,)), values)


def test_streams_with_nanoseconds_or_a_new_field_are_read_in_bulk(singly):
    values = [message(at={"seconds": n, "nanos": 1}) + NEW_FIELD for n in range(60)]
    (run,) = decode("PROTOBUF", ORDER, values).runs
    assert rescued_of(run) == [
        {"unknown fields": NEW_FIELD_TEXT, "at": f"1970-01-01T00:00:{n:02}.000000001Z"}
        for n in range(60)
    ]
    assert singly == []


def test_a_new_field_of_a_nested_message_is_read_in_bulk():
    line = b"\x0a\x01a" + NEW_FIELD
    values = [
        delimited(12, b"") + delimited(12, line),
        b"",
        NEW_FIELD + delimited(16, line) + delimited(16, NEW_FIELD) + message(wrapped={"value": 5}),
        delimited(19, NEW_FIELD) + message(by_name={"a": {"sku": "b"}}),
    ]
    assert taken_in_bulk(definitions.codec(Definition("PROTOBUF", ORDER), (0,)), values)


@pytest.mark.parametrize(
    "data",
    [
        delimited(17, NEW_FIELD),
        delimited(12, delimited(5, NEW_FIELD)),
        delimited(13, delimited(1, b"a") + delimited(2, NEW_FIELD)),
    ],
    ids=["time", "empty message", "map's value"],
)
def test_beside_it_a_new_field_of_any_other_message_is_rescued_too(data):
    values = [data + delimited(16, NEW_FIELD)]
    assert len(rescued_of(decode("PROTOBUF", ORDER, values).runs[0])[0]) == 2


@pytest.mark.parametrize(
    "unknown",
    [NEW_FIELD, b"\x0d\x01\x02\x03\x04", b"\x10\x07", b"\x2b\x08\x09\x2c"],
    ids=["new number", "fixed for a varint", "varint for a string", "group"],
)
def test_a_flat_message_with_unknown_fields_is_read_in_bulk(unknown):
    text = 'syntax = "proto3"; message M { int64 n = 1; string s = 2; optional bool b = 3; }'
    n, s, b = b"\x08\x05", b"\x12\x01a", b"\x18\x00"
    values = [unknown, n + s + b, n + unknown + s, unknown + b + n + unknown + b"\x08\x06", b""]
    assert taken_in_bulk(definitions.codec(Definition("PROTOBUF", text), (0,)), values)


def test_one_bad_record_leaves_the_rest_to_the_bulk_parser(singly):
    text = 'syntax = "proto3"; message M { fixed32 n = 1; }'
    values = [b"\x0d" + n.to_bytes(4, "little") for n in range(100_000)]
    values[61_234] = b"\x0d\x01"
    decoded = decode("PROTOBUF", text, values)
    assert [bad.position for bad in decoded.bad] == [61_234]
    assert decoded.runs[0].rows["n"].to_pylist() == decoded.runs[0].positions.tolist()
    assert len(singly) == 32


DOUBLING = "".join(f"message T{n} {{ T{n + 1} a = 1; T{n + 1} b = 2; }}" for n in range(30))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("\nmessage M { int32 a = 1 }", 'line 2: Expected ";"'),
        ("message M { Nope a = 1; }", '"Nope" is not defined'),
        ('import "other.proto"; message M {}', "other.proto"),
        ('import "../imports"; message M {}', "imports"),
        ("enum E { A = 0; }", "no message"),
        ("message M {" * 20_000, "nest|protoc ended"),
        (DOUBLING + "message T30 {}", "more than 4096 columns"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unusable_definition_is_refused_with_the_cause(text, reason):
    with pytest.raises(InvalidSchema, match=reason):
        check_definition("PROTOBUF", f'syntax = "proto3"; {text}')


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


def one_of(**arms):
    return st.one_of(st.just({}), *(st.fixed_dictionaries({k: v}) for k, v in arms.items()))


INT32, INT64 = st.integers(-(2**31), 2**31 - 1), st.integers(-(2**63), 2**63 - 1)
TEXT = st.text(max_size=4)
MOMENT = st.builds(
    lambda moment, finer: f"{moment.isoformat(timespec='microseconds')}{finer}Z",
    st.datetimes(),
    st.sampled_from(["", "1", "999"]),
)
LINES = st.builds(
    dict.__or__,
    some(sku=TEXT, sizes=st.lists(INT32, max_size=3), notes=st.dictionaries(INT32.map(str), TEXT)),
    one_of(cents=INT64, free=st.just({})),
)
ORDERS = st.builds(
    dict.__or__,
    some(
        small=INT32,
        id=INT64,
        count=st.integers(0, 2**32 - 1),
        huge=st.integers(0, 2**64 - 1),
        ratio=st.floats(-1e9, 1e9, width=32),
        total=st.floats(allow_nan=False, allow_infinity=False),
        gift=st.booleans(),
        name=TEXT,
        state=st.integers(-1, 3),
        maybe=INT32,
        lines=st.lists(LINES, max_size=3),
        by_name=st.dictionaries(TEXT, LINES, max_size=3),
        at=MOMENT,
        wrapped=INT32,
        extra=st.dictionaries(TEXT, TEXT, max_size=2),
        day=st.dates().map(lambda d: {"year": d.year, "month": d.month, "day": d.day}),
        parent=some(small=INT32),
        history=st.lists(st.integers(0, 2), max_size=3),
        times=st.lists(MOMENT, max_size=2),
    ),
    one_of(card=TEXT, account=INT64, voucher=LINES),
)


@settings(max_examples=80)
@given(st.lists(ORDERS, min_size=1, max_size=3), st.integers(0, 2**32).map(random.Random))
def test_both_parsers_agree_on_messages_their_merges_and_damage(orders, rng):
    codec = definitions.codec(Definition("PROTOBUF", ORDER), (0,))
    written = [order(**fields) for fields in json.loads(json.dumps(orders))]
    assert taken_in_bulk(codec, [*written, b"".join(written)])
    for _ in range(5):
        taken_in_bulk(codec, [mutate(rng, rng.choice(written)), *written])


KINDS = "int32 int64 uint32 uint64 sint32 sint64 bool fixed32 sfixed64 float double string bytes"
FLAT_FIELDS = " ".join(
    f"{kind} a{n} = {2 * n + 1}; optional {kind} b{n} = {2 * n + 2};"
    for n, kind in enumerate(KINDS.split())
)
FLAT = f'syntax = "proto3"; enum E {{ A = 0; }} message M {{ E e = 27; {FLAT_FIELDS} }}'
WIRE_FIELDS = st.builds(
    lambda number, typed: varint(number << 3 | typed[0]) + typed[1],
    st.integers(1, 30),
    st.one_of(
        st.tuples(st.just(0), st.integers(0, 2**64 - 1).map(varint)),
        st.tuples(st.just(1), st.binary(min_size=8, max_size=8)),
        st.tuples(st.just(2), TEXT.map(lambda text: varint(len(text.encode())) + text.encode())),
        st.tuples(st.just(5), st.binary(min_size=4, max_size=4)),
    ),
)


@settings(max_examples=80)
@given(
    st.lists(st.lists(WIRE_FIELDS, max_size=40).map(b"".join), min_size=1, max_size=3),
    st.integers(0, 2**32).map(random.Random),
)
def test_both_parsers_agree_on_a_flat_message_with_any_fields_in_any_wire_type(written, rng):
    codec = definitions.codec(Definition("PROTOBUF", FLAT), (0,))
    assert taken_in_bulk(codec, [*written, b"".join(written)])
    for _ in range(5):
        taken_in_bulk(codec, [mutate(rng, rng.choice(written)), *written])


@pytest.mark.parametrize("size", [0, 125, 126, 16_380, 16_381, 2**21])
def test_the_bulk_parser_takes_messages_of_any_length(size):
    codec = definitions.codec(Definition("PROTOBUF", "message M { optional bytes b = 1; }"), (0,))
    assert taken_in_bulk(codec, [b"", delimited(1, bytes(size)), delimited(1, b"x")])


def test_the_highest_field_number_is_read_without_the_bulk_parser(singly):
    text = f'syntax = "proto3"; message M {{ string s = {2**29 - 1}; }}'
    assert outcomes(decode("PROTOBUF", text, [delimited(2**29 - 1, b"far")])) == [{"s": "far"}]
    assert len(singly) == 1


def test_fields_that_are_not_declared_in_the_order_of_their_numbers_keep_their_values(singly):
    text = """syntax = "proto3"; message M {
        message Pair { string second = 2; string first = 1; }
        string c = 7; string a = 1; Pair pair = 9; repeated Pair pairs = 3; string b = 2;
        map<string, Pair> named = 8; }"""
    pair = {"second": "2nd", "first": "1st"}
    fields = {"c": "c", "a": "a", "pair": pair, "pairs": [pair], "b": "b", "named": {"k": pair}}
    flat = 'syntax = "proto3"; message M { string second = 2; string first = 1; }'
    for definition, value in (flat, pair), (text, fields):
        data = message_class(definition)(**value).SerializeToString()
        decoded = decode("PROTOBUF", definition, [data])
        assert outcomes(decoded) == [value]
        assert (list(types(decoded)), singly) == (list(value), [])
