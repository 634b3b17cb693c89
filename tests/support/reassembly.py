"""Puts JSON records together again from a table's rows, by the manual's rules alone.

It imports nothing of the product.
"""

import json
import os
import re
from decimal import Decimal

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

_OWN_COLUMNS = {"partition", "offset", "timestamp", "key", "headers", "rescued"}
_OWN_COLUMNS = {f"__{name}" for name in (*_OWN_COLUMNS, "row_version", "row_deleted")}
_read = json.JSONDecoder(parse_float=Decimal)


def reassembled(table):
    """The record of each row of an Arrow table that has the column `__rescued`."""
    fields = pa.struct(field for field in table.schema if field.name not in _OWN_COLUMNS)
    return [with_rescued(_value(fields, row), row["__rescued"]) for row in table.to_pylist()]


def with_rescued(record, text):
    """The record with each path set that the text of its `__rescued` has."""
    holder = [record]
    paths = [([0, *_steps(path)], value) for path, value in _read.decode(text or "{}").items()]
    for (*way, last), value in sorted(paths, key=lambda each: len(each[0])):
        place = holder
        for step in way:
            if isinstance(place, dict) and place.get(step) is None:
                place[step] = {}
            place = place[step]
        place[last] = value
    return holder[0]


def _value(arrow, value):
    if value is None:
        return None
    if pa.types.is_struct(arrow):
        return {re.sub(r"__[0-9]+\Z", "", f.name): _value(f.type, value[f.name]) for f in arrow}
    if pa.types.is_map(arrow):
        return {key: _value(arrow.item_type, item) for key, item in value}
    if isinstance(value, list):
        return [_value(arrow.value_type, item) for item in value]
    return value


def _steps(path):
    at = 1 if path == "$" else 0
    while at < len(path):
        if path[at] == "[":
            step, at = _read.raw_decode(path, at + 1)
            at += 1
        else:
            name = re.compile(r"\.?([^.\[]+)").match(path, at)
            step, at = name[1], name.end()
        yield step


def assert_restored(texts, table):
    """Asserts that the table's rows, in order, give these records."""
    records = reassembled(table)
    assert len(records) == len(texts)
    for text, record in zip(texts, records, strict=True):
        assert is_same(_read.decode(text), record), (text[:2000], str(record)[:2000])


def is_same(sent, found):
    """A null member is the same as an absent one, and a number the same however it is spelled."""
    if isinstance(sent, dict):
        return isinstance(found, dict) and all(
            is_same(sent.get(name), found.get(name)) for name in sent.keys() | found.keys()
        )
    if isinstance(sent, list):
        same_length = isinstance(found, list) and len(sent) == len(found)
        return same_length and all(map(is_same, sent, found))
    if type(sent) in (int, Decimal) and type(found) in (int, Decimal, float):
        return sent == found or (type(found) is float and sent == Decimal(repr(found)))
    return type(sent) is type(found) and sent == found


# Numbers of 16 or 17 digits are left to `floats`, since any such number is taken as its double.
_NUMBERS = st.one_of(
    st.integers(-3, 3).map(str),
    st.sampled_from([2**31, 2**53 + 1, 2**63 - 1, 2**63, -(2**64), 10**30 + 1, 10**50 + 1]).map(
        str
    ),
    st.floats(allow_nan=False, allow_infinity=False).map(repr),
    st.sampled_from(["0.5", "2.0", "1E+2", "-0.0", "0.12345678901234567890123", "1e400", "1e-400"]),
)
_ODD = ["12", "012", "1.5", "true", "", "a.b", 'q"\\', "é\n😀", "$", "[0]"]
_NAMES = st.sampled_from("aab") | st.sampled_from(["A", "a__2", "__offset", "__rescued", *_ODD])
_SCALARS = _NUMBERS | st.sampled_from(["null", "true", "false", *map(json.dumps, _ODD)])


def _object(members):
    return "{" + ",".join(f"{json.dumps(name)}:{text}" for name, text in members.items()) + "}"


def _containers(inner):
    arrays = st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
    return arrays | st.dictionaries(_NAMES, inner, max_size=3).map(_object)


def _keyed_by_data(first, count, items):
    return _object({f"user{first + n}": items[n % len(items)] for n in range(count)})


VALUES = st.recursive(_SCALARS, _containers, max_leaves=6)
OBJECTS = st.dictionaries(_NAMES, VALUES, max_size=4).map(_object)
_DATA = st.builds(
    _keyed_by_data,
    st.integers(0, 2000),
    st.sampled_from([2, 1001]),
    st.lists(_SCALARS, min_size=1, max_size=2),
)
RECORDS = st.one_of(*[OBJECTS] * 2, VALUES.filter(lambda text: text != "null"))
WITH_DATA_KEYS = _DATA.map(lambda text: f'{{"a":{text}}}')
# The texts of a stream's records, by commit.
COMMITS = st.lists(st.lists(RECORDS, min_size=1, max_size=5), min_size=1, max_size=3)


def some_commits():
    """Draws from `COMMITS` for a test that Hypothesis cannot drive. `FUZZ_SCALE` draws more."""
    examples, count = [], 5 * int(os.environ.get("FUZZ_SCALE", "1"))
    settings(max_examples=count)(given(COMMITS)(lambda each: examples.append(each)))()
    return examples
