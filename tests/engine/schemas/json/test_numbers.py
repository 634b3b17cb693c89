"""A column of numbers is read as each of them is on its own."""

from decimal import Decimal

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from lakestream.schemas.columns.rescued import Inexact
from lakestream.schemas.json.numbers import read_double, read_texts

DOUBLES = st.one_of(
    st.floats(-1e15, 1e15).filter(lambda double: abs(double) > 1e-9),
    st.builds(lambda n, places: n / 2**places, st.integers(1, 2**40), st.integers(0, 14)),
)
LONG_TEXTS = st.one_of(
    st.builds("{:.{}{}}".format, DOUBLES, st.integers(12, 40), st.sampled_from("efE")),
    st.builds("{:.{}f}{:0{}}".format, DOUBLES, *(st.integers(1, 20),) * 3),
)


@given(st.lists(LONG_TEXTS, min_size=1, max_size=20))
def test_long_numbers_are_inexact_in_bulk_if_they_are_one_by_one(texts):
    def outcome(text):
        try:
            return read_double(Decimal(text)), False
        except Inexact as error:
            return error.nearest, True

    values, settled, inexact = read_texts(pa.float64(), pa.array(texts))
    assert settled.all()
    assert list(zip(values.to_pylist(), inexact, strict=True)) == list(map(outcome, texts))
