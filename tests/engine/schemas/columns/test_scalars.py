import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from lakestream.schemas.columns import scalars as s
from lakestream.schemas.columns.rescue import Rescuer
from lakestream.schemas.columns.rescued import Cause, column_of
from lakestream.schemas.errors import OverLimit

FLOORED, RANGE, TYPE = Cause.FLOORED, Cause.RANGE, Cause.TYPE
SAME = object()  # The value is rescued as it was given.
LAST, FIRST = datetime.max.replace(tzinfo=UTC), datetime.min.replace(tzinfo=UTC)
MONEY = s.decimal(5, 2)


def local(*parts):
    return utc(*parts).replace(tzinfo=None)


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


# For each type: a value, what its column holds, the cause and what is rescued.
CASES = {
    s.ISO_TIMESTAMP: [
        ("2026-01-31T12:00:00.5+02:00", utc(2026, 1, 31, 10, 0, 0, 500000), None, None),
        ("2026-01-31t12:00z", utc(2026, 1, 31, 12), None, None),
        ("2026-01-31T12:00:00.123456000Z", utc(2026, 1, 31, 12, 0, 0, 123456), None, None),
        ("2026-01-31T24:00:00Z", utc(2026, 2, 1), None, None),
        ("1500-03-01T00:00:00-00:19:32", utc(1500, 3, 1, 0, 19, 32), None, None),
        ("2026-01-31T12:00:00.1234567Z", utc(2026, 1, 31, 12, 0, 0, 123456), FLOORED, SAME),
        ("1969-12-31T23:59:59.999999999Z", utc(1969, 12, 31, 23, 59, 59, 999999), FLOORED, SAME),
        ("2026-01-31T12:00:00.0000000001Z", utc(2026, 1, 31, 12), FLOORED, SAME),
        ("9999-12-31T23:59:59.9999999Z", LAST, FLOORED, SAME),
        ("2026-01-31 12:00:00", utc(2026, 1, 31, 12), TYPE, SAME),
        ("2026-01-31T12:00:00.1234567", utc(2026, 1, 31, 12, 0, 0, 123456), TYPE, SAME),
        ("2016-12-31T23:59:60.5Z", utc(2016, 12, 31, 23, 59, 59, 999999), RANGE, SAME),
        ("infinity", LAST, RANGE, SAME),
        ("-infinity", FIRST, RANGE, SAME),
        ("+294276-12-31T23:59:59Z", LAST, RANGE, SAME),
        ("-4712-01-01T00:00:00Z", FIRST, RANGE, SAME),
        ("0001-01-01T00:00:00+01:00", FIRST, RANGE, SAME),
    ],
    s.ISO_LOCAL_TIMESTAMP: [
        ("2026-01-31T12:00:00", local(2026, 1, 31, 12), None, None),
        ("2026-01-31T12:00:00.0000001", local(2026, 1, 31, 12), FLOORED, SAME),
        ("2026-01-31T12:00:00+02:00", local(2026, 1, 31, 10), TYPE, SAME),
    ],
    s.ISO_DATE: [
        ("2024-02-29", date(2024, 2, 29), None, None),
        ("0001-01-01", date.min, None, None),
        ("0000-02-29", date.min, RANGE, SAME),
        ("+10000-01-01", date.max, RANGE, SAME),
        ("infinity", date.max, RANGE, SAME),
        ("2024-02-29Z", date(2024, 2, 29), None, None),
        ("-5877611-06-21Z", date.max, RANGE, SAME),
        ("+292269055-12-03Z", date.min, RANGE, SAME),
    ],
    s.ISO_TIME: [
        ("12:00:00Z", time(12), None, None),
        ("01:00:00+02:00", time(23), TYPE, SAME),
        ("12:00:00.0000019", time(12, 0, 0, 1), FLOORED, SAME),
        ("23:59:60", time.max, RANGE, SAME),
        ("24:00:00", time.max, RANGE, SAME),
    ],
    s.DATE: [
        (1, date(1970, 1, 2), None, None),
        (2_932_897, date.max, RANGE, "+10000-01-01"),
        (-719_163, date.min, RANGE, "0000-12-31"),
        (-2_440_588, date.min, RANGE, "-4713-11-24"),  # Julian day 0.
    ],
    s.TIME_MILLIS: [
        (1, time(0, 0, 0, 1000), None, None),
        (86_400_000, time.max, RANGE, "24:00:00"),
        (3_020_399_000, None, RANGE, "838:59:59"),
        (-1500, None, RANGE, "-00:00:01.500"),
    ],
    s.TIMESTAMP_MILLIS: [
        (-1, utc(1969, 12, 31, 23, 59, 59, 999000), None, None),
        # As Java prints `Instant.ofEpochMilli` of the greatest and the least long.
        (2**63 - 1, LAST, RANGE, "+292278994-08-17T07:12:55.807Z"),
        (-(2**63), FIRST, RANGE, "-292275055-05-16T16:47:04.192Z"),
    ],
    s.LOCAL_TIMESTAMP_MICROS: [
        (2**63 - 1, local(9999, 12, 31, 23, 59, 59, 999999), RANGE, "+294247-01-10T04:00:54.775807")
    ],
    MONEY: [
        (b"\xff", Decimal("-0.01"), None, None),
        ((100_000).to_bytes(3), None, RANGE, Decimal("1000.00")),
        ((10**50 + 1).to_bytes(22), None, RANGE, Decimal(f"{10**48}.01")),
    ],
}


def outcomes(array, rescued):
    causes = {row: each.cause for each in rescued for row in each.rows.tolist()}
    texts = column_of(rescued, np.arange(len(array))).to_pylist()
    exact = [text and json.loads(text, parse_float=Decimal)["$"] for text in texts]
    return [(value, causes.get(row), exact[row]) for row, value in enumerate(array.to_pylist())]


def one_by_one(scalar, values):
    rescuer = Rescuer()
    read = [rescuer.read(scalar, value, row) for row, value in enumerate(values)]
    return outcomes(pa.array(read, scalar.type), rescuer.rescued())


def in_bulk(scalar, values):
    rescued = []
    return outcomes(scalar.read_array(pa.array(values, scalar.bulk_type), rescued), rescued)


@pytest.mark.parametrize("read", [one_by_one, in_bulk])
@pytest.mark.parametrize("scalar", CASES, ids=lambda scalar: str(scalar.type))
def test_a_column_holds_the_nearest_true_value_and_the_exact_one_is_rescued(scalar, read):
    cases = [*CASES[scalar], (None, None, None, None)]
    for chosen in cases * 2, *([case, cases[-1], case] for case in cases):
        wanted = [(held, cause, v if exact is SAME else exact) for v, held, cause, exact in chosen]
        assert read(scalar, [case[0] for case in chosen]) == wanted


@pytest.mark.parametrize(
    ("scalar", "value", "held", "cause"),
    [
        (MONEY, Decimal("1.006"), Decimal("1.01"), RANGE),
        (MONEY, Decimal("999.999"), None, RANGE),
        (MONEY, Decimal("1E+999999999"), None, RANGE),
        (s.INT, 2**31, None, RANGE),
        (s.DATE, 2**64, None, RANGE),
        (s.ISO_DATE, "2026-02-30", None, TYPE),
        (s.ISO_TIME, "24:00:01", None, TYPE),
        (s.ISO_TIME, "infinity", None, TYPE),
        (s.ISO_TIMESTAMP, "0000-00-00T00:00:00Z", None, TYPE),
    ],
)
def test_a_number_is_rounded_and_what_is_near_nothing_is_null(scalar, value, held, cause):
    assert one_by_one(scalar, [value]) == [(held, cause, value)]


def test_the_longest_numeric_of_postgresql_is_read_exactly():
    nines = -(10**147_455 - 1)
    number = s.unscaled_decimal(nines.to_bytes(61_230, signed=True), 16_383)
    assert str(number) == f"-{'9' * 131_072}.{'9' * 16_383}"
    with pytest.raises(OverLimit):
        s.unscaled_decimal(bytes(s.MAX_UNSCALED_BYTES + 1), 0)
