"""The columns that are inferred from plain JSON."""

import json
import math
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakestream.schemas.columns import convert
from lakestream.schemas.json import inference
from tests.support.decoding import decode, outcomes, types


def plain(*values, columns=None, envelope=False):
    texts = [json.dumps(v) if isinstance(v, dict) else v for v in values]
    return decode("JSON", None, texts, columns and pa.schema(columns), envelope)


def test_a_column_takes_its_type_from_the_first_value_that_shows_one():
    row = {"n": 2**63 - 1, "x": 0.5, "b": True, "day": "2026-01-31", "o": {"l": [{"s": "a"}]}}
    decoded = plain({"n": None}, row)
    assert types(decoded) == {
        "n": pa.int64(),
        "x": pa.float64(),
        "b": pa.bool_(),
        "day": pa.string(),
        "o": pa.struct({"l": pa.list_(pa.struct({"s": pa.string()}))}),
    }
    assert outcomes(decoded) == [dict.fromkeys(row), row]


@pytest.mark.parametrize("distance", [1, 9000])
def test_integers_and_fractions_in_the_first_batch_give_a_double(distance):
    decoded = plain(*[{"x": 1}] * distance, {"x": 1.5})
    assert types(decoded) == {"x": pa.float64()}
    assert outcomes(decoded) == [{"x": 1.0}] * distance + [{"x": 1.5}]


@pytest.mark.parametrize("empty", [None, [], {}, [None], {"a": None}, [[]], [{}]], ids=str)
def test_a_column_waits_for_a_type_and_its_row_is_kept(empty):
    assert outcomes(plain(*[{"id": 1, "later": empty}] * 40)) == [{"id": 1}] * 40
    assert outcomes(plain({"later": empty})) == [{}]


@pytest.mark.parametrize(
    ("empty", "real", "stored"),
    [([], [1], []), ([None], ["a"], [None]), ({}, {"a": 1}, {"a": None}), (None, True, None)],
)
def test_an_empty_value_is_kept_once_its_batch_shows_the_type(empty, real, stored):
    assert outcomes(plain(*[{"f": empty}] * 100, {"f": real})) == [{"f": stored}] * 100 + [
        {"f": real}
    ]


def test_the_table_fixes_the_types():
    columns = {
        "n": pa.int64(),
        "x": pa.float64(),
        "money": pa.decimal128(6, 3),
        "at": pa.timestamp("us", "UTC"),
        "__offset": pa.int64(),
    }
    first = '{"n": 2.0, "x": 1, "money": 1E+2, "at": "2026-01-31T01:00:00+01:00", "new": "a"}'
    assert outcomes(plain(first, {"n": 1.5}, {"n": "1"}, '{"money": 0.0001}', columns=columns)) == [
        {
            "n": 2,
            "x": 1.0,
            "money": Decimal(100),
            "at": datetime(2026, 1, 31, tzinfo=UTC),
            "new": "a",
        },
        "field n: expected an integer, found a fraction",
        "field n: expected an integer, found a string",
        "field money: the number does not fit decimal(6, 3)",
    ]


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("0.001", 0.001),
        ("1E+2", 100.0),
        ("0.10000000000000001", 0.1),
        ("0.1000000000000000055511", 0.1),
        ("1.50000000000000000000", 1.5),
        ("1e300", 1e300),
        ("5e-324", 5e-324),
        ("9007199254740992", 2.0**53),
        ("9007199254740993", None),
        ("9007199254740993.0", None),
        ("0.12345678901234567890", None),
        ("1234567890123.456789", None),
        ("1e400", None),
        ("1e-400", None),
        ("0." + "0" * 400 + "1", None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_number_is_a_double_or_a_bad_record(text, stored):
    (outcome,) = outcomes(plain(f'{{"x": {text}}}', columns={"x": pa.float64()}))
    refused = "field x: a double cannot hold the number exactly"
    assert outcome == (refused if stored is None else {"x": stored})


def test_an_integer_that_the_new_double_would_round_is_a_bad_record():
    assert [bad.position for bad in plain({"x": 2**53 + 1}, {"x": 0.5}).bad] == [0]


def test_nan_and_infinity_as_python_writes_them_are_doubles():
    first, second = outcomes(plain({"x": math.nan}, {"x": -math.inf}))
    assert math.isnan(first["x"])
    assert second == {"x": -math.inf}


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("", "not JSON"),
        ('{"id": 1', "not JSON"),
        ('{"id": 1}{"id": 2}', "not JSON: Extra data"),
        ('{"id": 1}\n{"id": 2}', "not JSON: Extra data"),
        (b'{"s": "\xff"}', "not valid Unicode"),
        (r'{"s": "\udc00"}', "not valid Unicode"),
        ("[1]", "expected an object, found an array"),
        ('{"new": 1, "id": "1"}', "field id: expected an integer, found a string"),
        ('{"id": true}', "field id: expected an integer, found a boolean"),
        ('{"new": [1, "a"]}', "field new: expected an integer, found a string"),
        ('{"id": 9223372036854775808}', "outside the range of a 64-bit integer"),
        ('{"id": 1e999999999}', "a double cannot hold"),
        ('{"id": 1e99999999999999999999999}', "too many digits"),
        ('{"id": ' + "9" * 100_000 + "}", "too many digits"),
        ('{"a":' * 33 + "1" + "}" * 33, "nested more than 32 deep"),
        ('{"a":' + "[" * 500_000, "nested more than 128 deep"),
        ({f"f{n}": 1 for n in range(1000)}, "past 1000 columns"),
        ({f"f{n}": {"a": 1, "b": 1} for n in range(500)}, "past 1000 columns"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_record_has_its_reason_and_leaves_no_column(value, reason):
    good = {"id": 1, "s": "a"}
    found = outcomes(plain(*[good] * 40, value, good))
    assert reason in found.pop(40)
    assert found == [good] * 41


def test_a_small_record_cannot_fill_a_huge_table():
    columns = {"l": pa.list_(pa.struct({f"f{n}": pa.int64() for n in range(900)}))}
    (bad,) = plain({"l": [{}] * 1000}, {"l": [{}] * 3}, columns=columns).bad
    assert (bad.position, "too many absent fields" in bad.reason) == (0, True)


def test_null_values():
    assert outcomes(plain(None, "null", " null\n", {"a": 1})) == [None, None, None, {"a": 1}]


ROW = {"id": 1, "name": 'é😀/"', "tags": ["a"], "price": 100.0}


@pytest.mark.parametrize(
    "written",
    [
        json.dumps(ROW, ensure_ascii=False).encode("utf-8-sig"),
        json.dumps(ROW, ensure_ascii=False).encode("utf-16"),
        json.dumps(ROW, ensure_ascii=False).encode("utf-16-be"),
        json.dumps(ROW, indent=2),
        json.dumps(ROW, indent="\t").replace("\n", "\r\n") + "\r\n",
        json.dumps(ROW).replace("/", r"\/").replace("id", r"\u0069d"),
        json.dumps(ROW).replace("100.0", "1E+2"),
        json.dumps(dict(reversed(ROW.items()))),
        f"\n {json.dumps(ROW)}\n\n",
    ],
)
def test_json_as_programs_write_it_gives_the_same_row(written):
    assert outcomes(plain(*[written] * 70)) == [ROW] * 70
    assert outcomes(plain(*[ROW] * 40, written, ROW)) == [ROW] * 42


def test_names_that_clash_get_a_suffix_and_keep_it():
    value = {"ID": 1, "id": 2, "__offset": 3, "id__2": 4, "": 5, "o": [{"A": 6, "a": 7}]}
    first = plain(value)
    stored = {"ID": 1, "id__2": 2, "__offset__2": 3, "id__2__2": 4, "__2": 5}
    stored["o"] = [{"A": 6, "a__2": 7}]
    assert outcomes(first) == [stored]
    turned = dict(reversed((value | {"o": [{"a": 7, "A": 6}]}).items()))
    later = plain({"Id": 8} | turned, columns=first.runs[0].rows.schema)
    assert outcomes(later) == [stored | {"Id__3": 8}]


def test_before_and_after_share_the_tables_columns():
    decoded = plain(
        {"op": "c", "before": None, "after": {"ID": 1, "price": 1}},
        {"op": "d", "before": {"ID": 1, "price": 1.5}, "after": None},
        columns={"id": pa.string()},
        envelope=True,
    )
    image = pa.struct({"id": pa.string(), "ID__2": pa.int64(), "price": pa.float64()})
    assert types(decoded) == {"before": image, "after": image, "op": pa.string()}
    assert outcomes(decoded)[1]["before"] == {"id": None, "ID__2": 1, "price": 1.5}


def test_one_bad_record_leaves_the_rest_to_the_bulk_parser(singly):
    values = [b'{"n": %d, "x": 0.5, "none": null, "l": [null]}' % n for n in range(100_000)]
    values[61_234] = b'{"n": "one", "other": 1}'
    decoded = decode("JSON", None, values)
    assert [bad.position for bad in decoded.bad] == [61_234]
    assert decoded.runs[0].rows["n"].to_pylist() == decoded.runs[0].positions.tolist()
    assert len(singly) == 32 + 32  # the first slice shows the types


NUMBERS = st.one_of(
    st.integers(-(2**64), 2**64).map(str),
    st.floats().map(json.dumps),
    st.from_regex(r"-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,3})?", fullmatch=True),
)
STRINGS = st.text(max_size=3).map(json.dumps) | st.sampled_from([r'"\ud800"', r'"\udc00"', '"1"'])


def objects(values):
    pairs = st.lists(st.tuples(st.sampled_from("abA"), values), max_size=3)
    return pairs.map(lambda found: "{" + ",\n".join(f'"{k}": {v}' for k, v in found) + "}")


VALUES = st.recursive(
    NUMBERS | STRINGS | st.sampled_from(["null", "true", "1", "0.5"]),
    lambda inner: objects(inner) | st.lists(inner, max_size=3).map(lambda v: f"[{','.join(v)}]"),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.lists(objects(VALUES) | VALUES, min_size=1, max_size=4))
def test_the_bulk_parser_changes_no_result(values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "_SLICE_SIZES", (4, 2, 1))
        in_bulk = outcomes(plain(*values * 2))
        patch.setattr(inference, "bulk_parser", lambda row: None)
        patch.setattr(convert, "_SLICE_SIZES", (1,))
        assert repr(outcomes(plain(*values * 2))) == repr(in_bulk)
