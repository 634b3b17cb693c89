"""The columns that are inferred from plain JSON."""

import json
import math
import random
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from lakestream.api.policy import TimeUnit
from lakestream.schemas.columns.hints import EXACT_NUMBER, JSON, Hint
from lakestream.schemas.json import parsed
from tests.support.decoding import outcomes, types
from tests.support.json_tables import causes, plain, rescued, table_of
from tests.support.reassembly import assert_restored

LONG, DOUBLE, STRING = pa.int64(), pa.float64(), pa.string()


def test_a_column_takes_its_type_from_the_values_that_show_one():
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
    decoded = plain(*[{"id": 1, "later": empty}] * 100)
    assert outcomes(decoded) == [{"id": 1}] * 100
    assert rescued(decoded) == [{} if empty is None else {"later": empty}] * 100
    assert causes(decoded) <= {("later", "empty")}
    assert outcomes(plain({"later": empty})) == [{}]
    assert outcomes(plain({"later": empty}, rescue=False)) == [{}]


@pytest.mark.parametrize(
    ("empty", "real", "stored"),
    [([], [1], []), ([None], ["a"], [None]), ({}, {"a": 1}, {"a": None}), (None, True, None)],
)
def test_an_empty_value_is_kept_once_its_batch_shows_the_type(empty, real, stored):
    assert outcomes(plain(*[{"f": empty}] * 100, {"f": real})) == [{"f": stored}] * 100 + [
        {"f": real}
    ]


def test_a_table_s_columns_of_any_type_are_read():
    columns = {
        "n": (LONG, "2.0", 2),
        "i": (pa.int32(), "7", 7),
        "x": (DOUBLE, "1", 1.0),
        "f": (pa.float32(), "0.5", 0.5),
        "money": (pa.decimal128(6, 3), "1E+2", Decimal(100)),
        "day": (pa.date32(), '"2026-01-31"', datetime(2026, 1, 31, tzinfo=UTC).date()),
        "at": (
            pa.timestamp("us", "UTC"),
            '"2026-01-31T01:00:00+01:00"',
            datetime(2026, 1, 31, tzinfo=UTC),
        ),
        "bytes": (pa.binary(), '"AAE="', b"\0\1"),
        "m": (pa.map_(STRING, LONG), '{"k": 1}', {"k": 1}),
        "by_id": (pa.map_(LONG, STRING), '{"5": "a"}', {5: "a"}),
    }
    text = "{" + ",".join(f'"{name}": {each[1]}' for name, each in columns.items()) + "}"
    stored = {name: each[0] for name, each in columns.items()}
    decoded = plain(*[text] * 70, {"by_id": {"05": "a"}}, columns=stored | {"__offset": LONG})
    assert types(decoded) == stored
    assert outcomes(decoded)[:70] == [{name: each[2] for name, each in columns.items()}] * 70
    assert rescued(decoded) == [{}] * 70 + [{"by_id": {"05": "a"}}]


SHAPES = {
    "%s": lambda t: t,
    "[%s]": pa.list_,
    '{"k": %s}': lambda t: pa.struct({"k": t}),
    '{"key": %s}': lambda t: pa.map_(STRING, t),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("stored", "numbers", "chosen"),
    [
        (LONG, ["10", "10.5"], DOUBLE),
        (LONG, ["10", "1e30"], DOUBLE),
        (LONG, ["10", "2.0", "1e400", '"1.5"'], LONG),
        (LONG, [str(2**53 + 1), "0.5"], EXACT_NUMBER),
        (LONG, [str(2**64 - 1)], EXACT_NUMBER),
        (LONG, [str(10**30)], LONG),
        (pa.int32(), [str(2**31)], LONG),
        (DOUBLE, [str(2**53 + 1)], DOUBLE),
        (None, ["0.5", str(2**53 + 1)], EXACT_NUMBER),
        (None, [str(2**64 - 1)], EXACT_NUMBER),
        (None, [str(10**30 + 1)], pa.decimal128(38, 0)),
        (None, [str(10**50 + 1)], LONG),
    ],
    ids=str,
)
def test_a_column_of_numbers_follows_its_values(shape, stored, numbers, chosen):
    texts = ['{"x": %s}' % (shape % number) for number in [numbers[0]] * 70 + numbers]
    wrap = SHAPES[shape if stored or "key" not in shape else "%s"]
    decoded = plain(*texts, columns=stored and {"x": wrap(stored)})
    if stored or "key" not in shape:
        assert types(decoded) == {"x": wrap(chosen)}
    assert_restored(texts, table_of(decoded))


def test_without_retyping_a_fraction_is_rescued():
    decoded = plain({"n": 1}, {"n": 1.5}, columns={"n": LONG}, retype=False)
    assert outcomes(decoded) == [{"n": 1}, {"n": None}]
    assert rescued(decoded) == [{}, {"n": Decimal("1.5")}]


@pytest.mark.parametrize(
    ("text", "stored", "is_rescued"),
    [
        ("0.001", 0.001, False),
        ("1E+2", 100.0, False),
        ("0.10000000000000001", 0.1, False),
        ("1.50000000000000000000", 1.5, False),
        ("1.2345678901234567E-5", 1.2345678901234567e-5, False),
        ("1e300", 1e300, False),
        ("5e-324", 5e-324, False),
        ("9007199254740992", 2.0**53, False),
        # Java before 19.
        ("3.0029327960829212E25", 3.0029327960829212e25, False),
        ("1.9999999999999998E23", 2e23, False),
        ("2.82879384806159008E17", 2.82879384806159e17, False),
        ("4.9E-324", 5e-324, False),
        # JavaScript and Go.
        ("123456789012345680000", 1.2345678901234568e20, False),
        ("1152921504606847000", 2.0**60, False),
        # C's `%.22g` and `%.20e`, and Java's BigDecimal.
        ("0.1000000000000000055511", 0.1, False),
        ("1.00000000000000005250e300", 1e300, False),
        (str(Decimal.from_float(0.1)), 0.1, False),
        ("0.1000000000000000055512", 0.1, True),
        ("9007199254740993", 2.0**53, True),
        ("9007199254740993.0", 2.0**53, True),
        ("0.12345678901234567890", 0.12345678901234568, True),
        ("1234567890123.456789", 1234567890123.4568, True),
        ("1e400", None, True),
        ("1e-400", 0.0, True),
        ("0." + "0" * 400 + "1", 0.0, True),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_double_column_has_the_nearest_double_and_any_other_number_is_rescued(
    text, stored, is_rescued
):
    decoded = plain(*[f'{{"x": {text}}}'] * 70, columns={"x": DOUBLE})
    assert outcomes(decoded) == [{"x": stored}] * 70
    assert rescued(decoded) == [{"x": Decimal(text)} if is_rescued else {}] * 70


def test_a_doubles_own_digits_need_no_rescue_however_many_they_are():
    rng = random.Random(0)
    doubles = [rng.uniform(-1, 1) * 10.0 ** rng.randrange(-299, 16) for _ in range(500)]
    doubles += [10.0**-n for n in range(-15, 299)]
    numbers = [format(x, f".{rng.randrange(18, 30)}{rng.choice('eg')}") for x in doubles]
    texts = [f'{{"x": {number}}}' for number in numbers]
    assert outcomes(plain(*texts, rescue=False)) == [{"x": x} for x in doubles]


def test_a_decimal_column_has_the_nearest_number():
    sent = ["1.25", "1.2345", "-1.2345", "0.00049", "99.9999", "999.9999", "1e-9", "7", "1000"]
    sent.append("12." + "3" * 60)
    near = ["1.25", "1.235", "-1.235", "0", "100", None, "0", "7", None, "12.333"]
    decoded = plain(*(f'{{"x": {text}}}' for text in sent), columns={"x": pa.decimal128(6, 3)})
    assert outcomes(decoded) == [{"x": text and Decimal(text)} for text in near]
    assert rescued(decoded) == [
        {} if text == stored else {"x": Decimal(text)}
        for text, stored in zip(sent, near, strict=True)
    ]


@pytest.mark.parametrize(
    ("stored", "text", "evident"),
    [
        (STRING, "1.50", "1.50"),
        (STRING, "12", "12"),
        (STRING, "true", "true"),
        (STRING, '{"k": 1}', None),
        (LONG, '"12"', 12),
        (LONG, '"-1e2"', -100),
        (LONG, '"012"', None),
        (LONG, '" 12"', None),
        (LONG, '"1.5"', None),
        (LONG, "true", None),
        (DOUBLE, '"1.5"', 1.5),
        (DOUBLE, '"NaN"', None),
        (DOUBLE, "[\n1]", None),
        (EXACT_NUMBER, '"1.5"', Decimal("1.5")),
        (pa.bool_(), "1", None),
        (pa.list_(LONG), "1", None),
        (pa.struct({"k": LONG}), "[]", None),
    ],
    ids=str,
)
def test_a_stray_value_is_rescued_and_its_column_has_what_it_evidently_means(stored, text, evident):
    decoded = plain(*[f'{{"x": {text}}}'] * 70, columns={"x": stored})
    assert types(decoded) == {"x": stored}
    assert outcomes(decoded) == [{"x": evident}] * 70
    assert rescued(decoded) == [{"x": json.loads(text, parse_float=Decimal)}] * 70
    assert causes(decoded) == {("x", "type")}


@pytest.mark.parametrize("strays", [1, 100])
def test_a_new_column_takes_the_kind_of_most_of_its_values(strays):
    decoded = plain(*[{"n": "n/a"}] * strays, *[{"n": 1}] * (strays + 1))
    assert types(decoded) == {"n": LONG}
    assert rescued(decoded) == [{"n": "n/a"}] * strays + [{}] * (strays + 1)


def test_of_kinds_that_are_equally_frequent_the_first_decides():
    decoded = plain({"data": "x"}, {"data": {"k": 1}}, {"data": 1.5})
    assert outcomes(decoded) == [{"data": "x"}, {"data": None}, {"data": "1.5"}]
    assert rescued(decoded) == [{}, {"data": {"k": 1}}, {"data": Decimal("1.5")}]


def test_empty_arrays_do_not_outvote_an_object():
    assert types(plain({"o": []}, {"o": []}, {"o": {"k": 1}})) == {"o": pa.struct({"k": LONG})}


def test_a_value_that_is_no_object_is_a_row():
    decoded = plain("[1]", {"id": 1}, '"a"', "2")
    assert outcomes(decoded) == [{"id": None}, {"id": 1}, {"id": None}, {"id": None}]
    assert rescued(decoded) == [{"$": [1]}, {}, {"$": "a"}, {"$": 2}]


def test_a_number_with_a_vast_exponent_is_rescued():
    decoded = plain({"id": 1}, '{"id": 1e99999999999999999999999}', columns={"id": LONG})
    assert table_of(decoded)["__rescued"].to_pylist() == [None, '{"id":1e99999999999999999999999}']


def test_a_hint_gives_a_field_its_type_once_a_record_has_its_parent():
    hints = {
        "at": Hint(pa.timestamp("us", "UTC"), TimeUnit.MILLISECONDS),
        "meta.n": Hint(LONG),
        "context": Hint(JSON),
    }
    deep = "[" * 50 + "]" * 50
    decoded = plain(f'{{"at": 1000, "context": {deep}}}', columns={"at": LONG}, hints=hints)
    assert outcomes(decoded) == [{"at": datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC), "context": deep}]
    assert rescued(decoded) == [{}]
    decoded = plain({"meta": {}}, {"meta": {"n": "12"}}, hints=hints)
    assert [row["meta"] for row in outcomes(decoded)] == [{"n": None}, {"n": 12}]


def test_without_rescue_a_record_that_needs_it_adds_no_column_and_changes_no_type():
    bad = {"id": "one", "n": 1.5, "new": 1, "other": 1}
    decoded = plain(bad, bad, {"id": 1, "new": "a"}, columns={"id": LONG, "n": LONG}, rescue=False)
    assert types(decoded) == {"id": LONG, "n": LONG, "new": STRING}
    reason = "field id: expected an integer, found a string"
    assert outcomes(decoded) == [reason, reason, {"id": 1, "n": None, "new": "a"}]


def test_a_long_key_above_many_misfits_does_not_multiply():
    texts = [json.dumps({"id": 1, "o": {"k" * 10_000: [1] * 3000 + [True] * 2000}})]
    table = table_of(plain(*texts))
    assert len(table["__rescued"][0].as_py()) < len(texts[0])
    assert_restored(texts, table)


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
        ('{"id": ' + "9" * 100_000 + "}", "too many digits"),
        ('{"a":' * 33 + "1" + "}" * 33, "nested more than 32 deep"),
        ('{"a":' + "[" * 500_000, "nested more than 128 deep"),
        ('{"id":' + "[" * 33 + "1" + "]" * 33 + "}", "nested more than 32 deep"),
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


def test_in_change_events_both_images_are_retyped_and_rescued():
    events = [{"op": "u", "before": {"n": "one"}, "after": {"n": 1.5, "l": []}}] * 70
    decoded = plain(*events, columns={"n": LONG}, envelope=True)
    assert outcomes(decoded) == [{"before": {"n": None}, "after": {"n": 1.5}, "op": "u"}] * 70
    assert rescued(decoded) == [{"before.n": "one", "after.l": []}] * 70


@pytest.mark.parametrize("every", [1, 1000])
def test_dirty_records_leave_the_rest_to_the_typed_parser(monkeypatch, every):
    seen, parse = [], parsed._decode
    monkeypatch.setattr(parsed, "_decode", lambda text: seen.append(text) or parse(text))
    values = [b'{"n": %d, "x": 0.5, "none": null, "l": [null]}' % n for n in range(20_000)]
    values[::every] = [b'{"n": "%d", "x": 0.5}' % n for n in range(0, 20_000, every)]
    decoded = plain(*values, columns={"n": LONG})
    assert decoded.runs[0].rows["n"].to_pylist() == list(range(20_000))
    assert sum("n" in each for each in rescued(decoded)) == 20_000 // every
    assert len(seen) < 200


def test_a_null_among_records_with_ever_new_names_is_no_row():
    records = [{"n": n, f"name{n}": None} for n in range(100)]
    decoded = plain(*records, b"null", columns={"n": LONG})
    assert decoded.nulls.tolist() == [100]
