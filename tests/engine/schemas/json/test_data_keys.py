"""Objects whose keys are data, and the limit of inferred columns."""

import json
import uuid

import pyarrow as pa
import pytest

from lakestream.schemas.columns.hints import Hint
from tests.support.decoding import outcomes, types
from tests.support.json_tables import causes, plain, rescued, table_of
from tests.support.reassembly import assert_restored

LONG, DOUBLE, STRING = pa.int64(), pa.float64(), pa.string()
SCORES = pa.map_(STRING, LONG)


def users(count, value=1, first=0):
    return {f"user{n}": value for n in range(first, first + count)}


def word(number):
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def width(arrow):
    return sum(width(member.type) for member in arrow) if pa.types.is_struct(arrow) else 1


@pytest.mark.parametrize("per_record", [1, 1000])
@pytest.mark.parametrize(
    ("value", "item"),
    [
        (1, LONG),
        ([0.5], pa.list_(DOUBLE)),
        ({"a": 1, "b": "x"}, pa.struct({"a": LONG, "b": STRING})),
    ],
    ids=str,
)
def test_a_thousand_keys_give_a_map(per_record, value, item):
    records = [{"scores": users(per_record, value, n)} for n in range(0, 1000, per_record)]
    decoded = plain(*records, {"later": "x"})
    assert types(decoded) == {"scores": pa.map_(STRING, item), "later": STRING}
    assert [row["scores"] for row in outcomes(decoded)[:-1]] == [r["scores"] for r in records]
    assert causes(decoded) == set()


def test_a_map_s_values_are_widened_and_rescued_as_any_others():
    decoded = plain({"scores": users(1000) | {"a.b": "none", "c": 0.5}})
    assert types(decoded) == {"scores": pa.map_(STRING, DOUBLE)}
    assert rescued(decoded) == [{'scores["a.b"]': "none"}]


def test_keys_at_two_levels_give_a_map_of_maps():
    records = [{"o": {f"user{n}": {f"item{n}": 1}}} for n in range(300)]
    assert types(plain(*records)) == {"o": pa.map_(STRING, SCORES)}


@pytest.mark.parametrize(("retype", "is_map"), [(True, True), (False, False)])
def test_a_struct_that_gains_keys_commit_by_commit_becomes_a_map(retype, is_map):
    columns = None
    for first in range(0, 120, 10):
        columns = types(plain({"scores": users(10, first=first)}, columns=columns, retype=retype))
    assert (columns["scores"] == SCORES) == is_map


@pytest.mark.parametrize("record", [{"later": "x"}, {"later": "x", "scores": {"user5000": 1}}])
def test_a_struct_that_has_filled_the_table_becomes_a_map(record):
    decoded = plain(record, columns={"id": LONG, "scores": pa.struct(users(999, LONG))})
    assert types(decoded) == {"id": LONG, "scores": SCORES, "later": STRING}


def test_a_struct_with_a_hinted_member_stays_one():
    decoded = plain({"o": users(1000)}, hints={"o.user999": Hint(DOUBLE)})
    assert types(decoded)["o"].field("user999").type == DOUBLE


@pytest.mark.parametrize(
    "wide", [users(300), {word(n): (1, "a", True)[n % 3] for n in range(800)}], ids=len
)
def test_an_ordinary_wide_object_keeps_its_struct(wide):
    assert types(plain({"o": wide}, {"o": wide}))["o"].names == list(wide)


def test_events_of_many_types_keep_their_struct():
    parts = {word(n): {word(n * 30 + m): m for m in range(30)} for n in range(1, 40)}
    records = [{"body": {name: part, "tags": ["a"]}} for name, part in parts.items()]
    assert pa.types.is_struct(types(plain(*records))["body"])


@pytest.mark.parametrize("per_record", [1, 1200])
@pytest.mark.parametrize("name", ["user{}".format, word, lambda n: str(uuid.UUID(int=n * 7**40))])
def test_data_keys_at_the_top_leave_room_for_an_ordinary_field(per_record, name):
    starts = range(0, 1200, per_record)
    texts = [json.dumps({name(n): n for n in range(at, at + per_record)}) for at in starts]
    first = plain(*texts)
    assert len(types(first)) == 900
    assert {cause for _, cause in causes(first)} == {"no column"}
    assert_restored([texts[-1]], table_of(first)[-1:])
    later = plain({name(1300): 1, "comment": "x"}, columns=types(first))
    assert list(types(later))[900:] == ["comment"]


def test_a_table_that_data_keys_have_filled_still_takes_an_ordinary_field():
    decoded = plain({"user5000": 1, "total": 2}, columns=users(1000, LONG))
    assert list(types(decoded))[1000:] == ["total"]
    assert rescued(decoded) == [{"user5000": 1}]


def test_a_record_with_as_many_fields_as_the_limit_gets_them_all():
    assert len(types(plain(users(1000)))) == 1000


def test_fields_past_the_limit_are_rescued_and_the_most_frequent_get_the_columns():
    rare = {word(n): {word(n * 50 + m): m for m in range(50)} for n in range(30)}
    often = {"often": {"n": 1}}
    texts = [json.dumps(record) for record in (rare, often, often, {"top": 1})]
    decoded = plain(*texts)
    assert width(pa.struct(types(decoded))) == 1000
    assert {"often", "top"} <= types(decoded).keys()
    assert_restored(texts, table_of(decoded))
