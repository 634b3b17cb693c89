"""`Caster` keeps a value exactly, in its column or as a rescued one."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pytest

from lakestream.api.policy import ColumnHint
from lakestream.schemas.columns.hints import Hint, hints_of
from lakestream.schemas.columns.rescued import Cause, column_of
from lakestream.schemas.json.readers import reader_of
from lakestream.schemas.json.writers import json_of
from lakestream.tables.toolkit.cast import Caster, read_json

SINK = SimpleNamespace(
    stored_type=lambda leaf: leaf,
    hinted_type=lambda leaf: pa.string() if pa.types.is_time(leaf) else leaf,
    stored_range=lambda leaf: None,
)
INT, LONG, DOUBLE, TEXT = pa.int32(), pa.int64(), pa.float64(), pa.string()
LOCAL, ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
NOON_SECONDS = int(NOON.timestamp())


class Kept(NamedTuple):
    """What the column has, and what is rescued at which path."""

    nearest: Any
    exact: Any
    path: str = "c"


def check(caster, given, wanted, cases):
    # A slice, since offsets into nested arrays are easy to forget.
    column = pa.array([cases[-1][0], *(value for value, _ in cases)], given)[1:]
    (array,), rescued = caster.columns({"c": column}, [pa.field("c", wanted)], len(cases))
    assert array.type == wanted
    found = []
    for value, text in zip(
        array.to_pylist(), column_of(rescued, np.arange(len(cases))), strict=True
    ):
        kept = json.loads(text.as_py() or "{}", parse_float=Decimal)
        found += [Kept(value, exact, path) for path, exact in kept.items()] or [value]
    assert found == [expected for _, expected in cases]


@pytest.mark.parametrize(
    ("given", "wanted", "cases"),
    [
        (LONG, INT, [(1, 1), (2**31, Kept(None, 2**31)), (None, None), (-(2**31), -(2**31))]),
        (LONG, DOUBLE, [(2**53, 2.0**53), (2**53 + 1, Kept(2.0**53, 2**53 + 1))]),
        (DOUBLE, LONG, [(2.0, 2), (2.5, Kept(3, 2.5)), (float("nan"), Kept(None, "NaN"))]),
        (DOUBLE, pa.float32(), [(0.5, 0.5), (1e300, Kept(None, Decimal("1e300")))]),
        (LONG, pa.decimal128(5, 2), [(999, Decimal(999)), (1000, Kept(None, 1000))]),
        (
            DOUBLE,
            pa.decimal128(5, 2),
            [(0.1, Decimal("0.1")), (0.125, Kept(Decimal("0.13"), 0.125))],
        ),
        (pa.decimal128(5, 2), DOUBLE, [(Decimal("0.1"), 0.1), (None, None)]),
        (pa.decimal128(20, 10), TEXT, [(Decimal("1e-10"), "0.0000000001")]),
        (pa.binary(), TEXT, [(b"a", "a"), (b"\xff", Kept(None, "/w=="))]),
        (TEXT, LONG, [("1", 1), ("007", Kept(7, "007")), ("one", Kept(None, "one"))]),
        (pa.bool_(), LONG, [(True, 1)]),
        (LONG, pa.bool_(), [(0, False), (2, Kept(True, 2))]),
        (LOCAL, ZONED, [(NOON.replace(tzinfo=None), NOON)]),
        (ZONED, pa.date32(), [(NOON, Kept(NOON.date(), "2026-01-01T12:00:00Z"))]),
        (ZONED, TEXT, [(NOON, "2026-01-01T12:00:00Z")]),
        (LONG, ZONED, [(5, Kept(None, 5))]),
        (pa.time64("us"), TEXT, [(time(1, 2, 3, 4), "01:02:03.000004")]),
        (
            pa.list_(LONG),
            pa.list_(INT),
            [([1, None], [1, None]), (None, None), ([2, 2**40], Kept([2, None], 2**40, "c[1]"))],
        ),
        (
            pa.map_(TEXT, LONG),
            pa.map_(TEXT, INT),
            [
                ([("a.b", 2**40)], Kept([("a.b", None)], 2**40, 'c["a.b"]')),
                ([("b", 1)], [("b", 1)]),
            ],
        ),
        (pa.map_(INT, LONG), pa.map_(TEXT, LONG), [([(1, 2)], [("1", 2)])]),
        (
            pa.struct([("a", LONG), ("extra__2", LONG)]),
            pa.struct([("new", LONG), ("a", INT)]),
            [(None, None), ({"a": 1, "extra__2": 2}, Kept({"new": None, "a": 1}, 2, "c.extra"))],
        ),
        (pa.struct([("a", LONG), ("b", LONG)]), pa.map_(TEXT, LONG), [({"a": 1}, [("a", 1)])]),
        (pa.list_(LONG), LONG, [([1], Kept(None, [1])), (None, None)]),
    ],
)
def test_a_value_is_cast_exactly_or_rescued(given, wanted, cases):
    check(Caster(SINK), given, wanted, cases)


def test_plain_json_that_changes_its_kind_is_rescued_too():
    given = pa.struct([("a", TEXT), ("b", LONG)])
    cases = [({"a": "12", "b": 1}, Kept([("a", 12), ("b", 1)], "12", "c.a"))]
    check(Caster(SINK, faithful=True), given, pa.map_(TEXT, LONG), cases)


def test_a_date_beyond_the_range_of_a_sink_is_its_last():
    sink = SimpleNamespace(stored_range=lambda leaf: (0, 10))
    cases = [(date(1970, 1, 2),) * 2, (date(1971, 1, 1), Kept(date(1970, 1, 11), "1971-01-01"))]
    check(Caster(sink), pa.date32(), pa.date32(), [*cases, (None, None)])


@pytest.mark.parametrize(
    ("hint", "given", "wanted", "cases"),
    [
        (("timestamptz", "s"), LONG, ZONED, [(NOON_SECONDS, NOON), (None, None)]),
        (
            ("timestamptz", "s"),
            DOUBLE,
            ZONED,
            [(NOON_SECONDS + 0.5, NOON.replace(microsecond=500_000))],
        ),
        (
            ("timestamptz", "ms"),
            TEXT,
            ZONED,
            [(f"{NOON_SECONDS}000", NOON), ("2026-01-01 12:00Z", NOON)],
        ),
        (
            ("timestamptz", "ns"),
            LONG,
            ZONED,
            [(NOON_SECONDS * 10**9 + 1, Kept(NOON, NOON_SECONDS * 10**9 + 1))],
        ),
        (
            ("timestamptz", "s"),
            LONG,
            ZONED,
            [(2**62, Kept(datetime.max.replace(tzinfo=UTC), 2**62))],
        ),
        (("timestamptz", None), TEXT, ZONED, [("2026-01-01", NOON.replace(hour=0))]),
        (
            ("date", "ms"),
            LONG,
            pa.date32(),
            [(-86_400_000, date(1969, 12, 31)), (-1, Kept(date(1969, 12, 31), -1))],
        ),
        (("time", "ms"), LONG, TEXT, [(1000, "00:00:01.000000")]),
        (("binary", None), TEXT, pa.binary(), [("/w==", b"\xff"), ("?", Kept(None, "?"))]),
        (
            ("json", None),
            pa.struct([("a", pa.list_(DOUBLE))]),
            TEXT,
            [({"a": [0.5]}, '{"a":[0.5]}')],
        ),
    ],
)
def test_a_hint_says_what_a_value_means(hint, given, wanted, cases):
    check(Caster(SINK, hints=hints_of((ColumnHint("c", *hint),))), given, wanted, cases)


def test_a_null_in_a_required_column_is_marked():
    _, (found,) = Caster(SINK).columns({"c": pa.array([1, None])}, [pa.field("c", INT, False)], 2)
    assert (found.cause, found.rows.tolist()) == (Cause.MISSING, [1])


def test_every_type_comes_back_from_its_json():
    values = {
        "bool": (pa.bool_(), False),
        "long": (LONG, -(2**63)),
        "floats": (pa.list_(pa.float32()), [0.1, 3.4e38, float("-inf"), None]),
        "doubles": (pa.list_(DOUBLE), [0.1, 5e-324, 1.7976931348623157e308, 1e22, float("inf")]),
        "decimal": (pa.decimal128(38, 18), Decimal("-1e-18")),
        'te"xt\n': (TEXT, '"\\\x00é'),
        "binary": (pa.binary(), b"\x00\xff"),
        "date": (pa.date32(), date.min),
        "time": (pa.time64("us"), time.max),
        "local": (LOCAL, datetime.max),  # noqa: DTZ901
        "zoned": (ZONED, NOON),
        "map": (pa.map_(INT, pa.list_(TEXT)), [(1, []), (2, None)]),
    }
    struct = pa.struct((name, type_) for name, (type_, _) in values.items())
    array = pa.array([None, {name: value for name, (_, value) in values.items()}, {}], struct)
    for faithful in False, True:
        read, rescued = read_json(json_of(array), reader_of(Hint(struct), faithful=faithful))
        assert (read.to_pylist(), rescued) == (array.to_pylist(), [])
