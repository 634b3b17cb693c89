"""Any JSON record can be put together again from its row."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakestream.schemas import json_text
from lakestream.schemas.columns.convert import Codec, convert
from lakestream.schemas.columns.decoded import RawValues
from lakestream.schemas.columns.hints import Rules
from lakestream.schemas.columns.rescued import column_of
from lakestream.schemas.json import bulk, inference
from tests.support.decoding import column
from tests.support.json_tables import plain, table_of
from tests.support.reassembly import COMMITS, RECORDS, WITH_DATA_KEYS, assert_restored


@pytest.fixture(autouse=True, scope="module")
def short_steps():
    """A few records then go through the guess, the typed parser and its learning."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inference, "_GUESS_ROWS", 2)
        patch.setattr(bulk, "_EXAMPLES", 3)
        yield


@settings(max_examples=70)
@given(COMMITS, st.booleans())
def test_each_record_is_a_row_that_gives_it_back(commits, retype):
    columns = None
    for texts in commits:
        table = table_of(plain(*texts * 2, columns=columns, retype=retype))
        assert_restored(texts * 2, table)
        columns = table.schema


@settings(max_examples=8)
@given(st.lists(st.tuples(WITH_DATA_KEYS, RECORDS, WITH_DATA_KEYS), min_size=2, max_size=2))
def test_so_is_one_whose_keys_are_data(commits):
    columns = None
    for texts in commits:
        table = table_of(plain(*texts, columns=columns))
        assert_restored(texts, table)
        columns = table.schema


@settings(max_examples=60)
@given(st.lists(RECORDS, min_size=1, max_size=6))
def test_reading_in_bulk_rescues_what_reading_one_by_one_does(texts):
    values = RawValues(column(texts * 2), np.arange(2 * len(texts)))
    (part,) = inference.infer(values, None, False, Rules())
    (single,) = convert(Codec(part.row_type, json_text.parse), values)

    def rescued(each):
        texts = column_of(each.rescued, each.positions).to_pylist()
        return [text and json_text.parse(text.encode()) for text in texts]

    assert rescued(part) == rescued(single)


@settings(max_examples=40)
@given(COMMITS)
def test_without_rescue_the_rows_are_whole_and_the_bad_records_leave_no_trace(commits):
    *_, texts = commits
    columns = table_of(plain(*commits[0])).schema
    decoded = plain(*texts, columns=columns, rescue=False)
    for run in decoded.runs:
        good = plain(*(texts[n] for n in run.positions), columns=columns)
        assert run.rows.equals(good.runs[0].rows)
        assert all(each.cause == "empty" for each in good.runs[0].rescued)
