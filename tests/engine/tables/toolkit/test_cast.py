"""`Caster` keeps a value exactly, or reports an error for its row."""

from datetime import date, datetime, time
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from lakestream.tables.toolkit.cast import Caster

SINK = SimpleNamespace(
    stored_type=lambda leaf: pa.string() if pa.types.is_time(leaf) else leaf,
    stored_range=lambda leaf: (0, 10) if leaf == pa.date32() else None,
)
BAD = object()
INT, LONG = pa.int32(), pa.int64()


@pytest.mark.parametrize(
    ("given", "wanted", "cases"),
    [
        (LONG, INT, [(1, 1), (2**31, BAD), (None, None), (-(2**31), -(2**31))]),
        (LONG, pa.float64(), [(2**53, 2.0**53), (2**53 + 1, BAD)]),
        (pa.float64(), LONG, [(2.0, 2), (2.5, BAD), (float("nan"), BAD), (1e30, BAD)]),
        (pa.float64(), pa.float32(), [(0.5, 0.5), (0.1, BAD), (1e300, BAD)]),
        (LONG, pa.decimal128(5, 2), [(999, Decimal(999)), (1000, BAD)]),
        (pa.float64(), pa.decimal128(5, 2), [(0.1, Decimal("0.1")), (0.001, BAD)]),
        (
            pa.decimal128(9, 3),
            pa.decimal128(5, 2),
            [(Decimal("1.230"), Decimal("1.23")), (Decimal("0.001"), BAD), (Decimal(1000), BAD)],
        ),
        (pa.decimal128(5, 2), pa.float64(), [(Decimal("0.1"), BAD), (None, None)]),
        (pa.binary(), pa.string(), [(b"a", "a"), (b"\xff", BAD)]),
        (pa.string(), LONG, [("1", BAD)]),
        (pa.bool_(), LONG, [(True, BAD)]),
        (pa.timestamp("us"), pa.timestamp("us", "UTC"), [(datetime.min, BAD)]),  # noqa: DTZ901
        (pa.time64("us"), pa.string(), [(time(1, 2, 3, 4), "01:02:03.000004")]),
        (pa.date32(), pa.date32(), [(date(1970, 1, 2),) * 2, (date(1971, 1, 1), BAD)]),
        (
            pa.list_(LONG),
            pa.list_(INT),
            [([1, None], [1, None]), (None, None), ([2, 2**40], BAD), ([], [])],
        ),
        (
            pa.map_(pa.string(), LONG),
            pa.map_(pa.string(), INT),
            [([("a", 2**40)], BAD), (None, None), ([("b", 1)], [("b", 1)])],
        ),
        (
            pa.struct([("a", LONG), ("extra", LONG)]),
            pa.struct([("new", LONG), pa.field("a", INT, nullable=False)]),
            [
                ({"a": 1}, {"new": None, "a": 1}),
                (None, None),
                ({"a": 1, "extra": 2}, BAD),
                ({}, BAD),
            ],
        ),
        (pa.list_(LONG), LONG, [([1], BAD), (None, None)]),
    ],
)
def test_a_value_is_cast_exactly_or_its_row_fails(given, wanted, cases):
    # A slice, since offsets into nested arrays are easy to forget.
    column = pa.array([cases[-1][0], *(value for value, _ in cases)], given)[1:]
    (array,), errors = Caster(SINK).columns({"c": column}, [pa.field("c", wanted)], len(cases))
    bad = np.logical_or.reduce([np.zeros(len(cases), bool), *(error.rows for error in errors)])
    assert array.type == wanted
    found = [BAD if failed else value for failed, value in zip(bad, array.to_pylist(), strict=True)]
    assert found == [expected for _, expected in cases]
