"""What expressions give for plain JSON as people write it."""

from unittest import mock

import pyarrow as pa
import pytest

from lakestream.api.errors import InvalidArgument
from lakestream.api.expressions import database
from lakestream.api.expressions.parsing import parse
from lakestream.tables.sink import TableUnusable
from lakestream.tables.transforms import evaluation, fields
from tests.support.transforms import effects, results, transform

CONVERSION = "bad: a value cannot be converted"


@pytest.mark.parametrize(
    ("expression", "values", "expected"),
    [
        ("upper(a)", [{}, {"a": None}], [None, None]),
        ("coalesce(a, 'none')", [{}], ["none"]),
        ("coalesce(a.b.c, 0) + 1", [{}, {"a": {"x": 1}}], [1, 1]),
        ("year(a)", [{}], [None]),
        ("strftime(a, '%Y')", [{}], [None]),
        ("a->>'x'", [{}], [None]),
        ("cast(a as int)", [{"a": 1}, {"a": "2"}, {"a": "x"}, {"a": 3}], [1, 2, CONVERSION, 3]),
        ("cast(a as text)", [{"a": 1}, {"a": "x"}, {"a": True}], ["1", "x", "true"]),
        ("a is null", [{"a": 1}, {"a": "x"}, {"a": {"b": 1}}, {}], [False, False, False, True]),
        ("a.b", [{"a": "x"}, {"a": "y"}, {"a": {"b": 1}}], [None, None, 1]),
        ("userid", [{"userId": 1}, {"UserID": 2}, {"userid": 3}], [1, 2, 3]),
        ('"ID"', [{"id": 1, "ID": 2}], [2]),
        ('"a b" || "c.d" || "e""f"', [{"a b": "1", "c.d": "2", 'e"f': "3"}], ["123"]),
        ("c1 || c0", [{"c0": "a", "c1": "b"}], ["ba"]),
        ("items[-1].sku", [{"items": [{"sku": "a"}, {"sku": "b"}]}, {"items": []}], ["b", None]),
        ("items[1].sku", [{"items": [{"n": 1}]}], [None]),
        ("len(tags)", [{"tags": []}, {}], [0, None]),
        ("list_contains(tags, 'a')", [{"tags": []}], [False]),
        ("a like '%x%y_'", [{"a": "-x-yz"}, {"a": "xy"}], [True, False]),
        ("a not ilike '%X!%%Y' escape '!'", [{"a": "x%y"}, {"a": "xy"}], [False, True]),
        (
            "a * 9223372036854775807",
            [{"a": 1}, {"a": 2}],
            [2**63 - 1, "bad: a value is out of range"],
        ),
        ("case when a = 'x' then 0 else a::int end", [{"a": "x"}, {"a": "1"}], [0, 1]),
        ("unhex(a)::uuid is null", [{"a": "ff"}], ["bad: a function does not take a value"]),
        ("hour(a::timestamptz at time zone 'Asia/Tokyo')", [{"a": "2026-01-01T00:00:00Z"}], [9]),
        ("1 / a", [{"a": 0}, {"a": 2}], [None, 0.5]),
        ("a::date", [{"a": "infinity"}], ["bad: its value is outside the years 1 to 9999"]),
        ("__topic || __partition || year(__timestamp)", [{}], ["orders02026"]),
        ("lpad(right(a, 2), length(a)::int, '*')", [{"a": "12345"}], ["***45"]),
        ("lpad(right(a, 2), length(a), '*')", [{"a": "12345"}], ["***45"]),
    ],
)
def test_an_expression_gives(expression, values, expected):
    assert results(expression, *values) == expected


def test_only_the_records_with_a_field_of_the_wrong_type_are_bad():
    text, also_text, number, absent = results("a * 2", {"a": "x"}, {"a": "y"}, {"a": 2}, {})
    assert (number, absent) == (4, None)
    assert text == also_text and "*(VARCHAR, INTEGER_LITERAL)" in text


def test_a_value_that_does_not_fit_its_hint_is_not_taken_for_null():
    hints = [{"name": "a", "type": "long"}]
    good, bad = effects([{"a": 1}, {"a": "x"}], columns=hints, **transform("a is not null"))
    assert good.row["a"] == 1 and "it reads a" in bad.bad


def test_without_rescue_a_dropped_field_makes_no_record_bad():
    found = effects([{"a": 1}, {"a": "x"}], evolution={"rescue": False}, **transform(drop=["a"]))
    assert [each.bad for each in found] == [None, None]


def test_members_are_masked_and_dropped_in_objects_lists_and_maps():
    value = {
        "User": {"Mail": "m", "age": 3},
        "items": [{"sku": "a", "code": "m"}],
        "labels": {"pin": "m", "mail": "m", "ok": "1"},
        "only": {"pin": "m"},
        "text": '{"pin": "m", "n": 1.50}',
    }
    masks = {"user.mail": "upper(user.mail)", "labels.mail": "'*'"}
    hints = [{"name": "labels", "type": "map<string,string>"}]
    drop = ["items.code", "labels.pin", "only.pin", "text.pin"]
    (effect,) = effects([value], columns=hints, **transform(None, drop, **masks))
    assert {name: v for name, v in effect.row.items() if not name.startswith("__")} == {
        "User": {"mail": "M", "age": 3},
        "items": [{"sku": "a"}],
        "labels": {"mail": "*", "ok": "1"},
        "text": '{"n":1.50}',
    }


def test_a_column_sees_those_before_it():
    (effect,) = effects([{"a": 1}], **transform(a="a + 1", b="a * 10"))
    assert (effect.row["a"], effect.row["b"]) == (2, 20)


def test_failures_take_no_more_queries_when_there_are_more():
    assert results("a::int", {"a": "x"}) == [CONVERSION]
    with mock.patch.object(database, "connect", wraps=database.connect) as connect:
        assert results("a::int", *[{"a": "x"}] * 5000) == [CONVERSION] * 5000
    assert connect.call_count == 2


def test_a_search_for_every_match_refuses_a_long_text():
    long = "1" * (evaluation.MAX_SEARCHED_BYTES + 1)
    refused, short = results("regexp_replace(a, '\\d', '*', 'g')", {"a": long}, {"a": "a1"})
    assert "it searches a text" in refused and short == "a*"


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("regexp_replace(repeat(a, 8), 'x', '', 'g')", "a" * 10_000),
        ("regexp_replace(array_to_string(a, ''), 'x', '', 'g')", ["a" * 70_000]),
        ("regexp_matches(a, '(a[ab]{30}){30}c')", "a" * 70_000),
        (f"a like '%{'_' * 600}b'", "a" * 70_000),
        ("nfc_normalize(a)", "a" * 70_000),
    ],
    ids=["repeated", "joined", "counted", "like", "normalized"],
)
def test_a_slow_search_refuses_a_text_that_is_long_or_is_made_so(expression, value):
    refused, absent = results(expression, {"a": value}, {})
    assert "it searches a text" in refused and absent is None


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("json_extract(a, '$..*')", "takes no path with"),
        ("a ->> '$.**'", "takes no path with"),
        (f"regexp_matches(a, '{'[ab]{999}' * 9}')", "longer than 8192"),
    ],
)
def test_a_pattern_without_bounds_is_refused(expression, message):
    with pytest.raises(InvalidArgument, match=message):
        parse(expression)


def test_a_search_goes_piece_by_piece_and_stops_the_table_once_it_is_too_slow(monkeypatch):
    values = [{"a": f"{n}" + "-" * 50_000} for n in (*range(9), "x")]
    expression = "regexp_extract(a, '[^-]+')::int"
    assert results(expression, *values) == [*range(9), CONVERSION]
    clock = mock.Mock(thread_time=mock.Mock(side_effect=[0, 60]))
    monkeypatch.setattr(evaluation, "time", clock)
    with pytest.raises(TableUnusable, match=r"columns\[0\] \(out\): it takes too long"):
        results(expression, *values)


def test_a_date_in_a_list_is_within_the_years_too():
    beyond, within = results("[{'d': a::date}]", {"a": "infinity"}, {"a": "2026-01-01"})
    assert "outside the years" in beyond and within == [{"d": "2026-01-01"}]


def test_a_drop_takes_each_level_of_nested_maps_once():
    maps = pa.array(["text"])
    for _ in range(40):
        maps = pa.MapArray.from_arrays([0, 1], pa.array(["k"]), maps)
    assert fields.without({"m": maps}, ("m", *"x" * 40))["m"].equals(maps)
