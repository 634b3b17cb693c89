"""The vectorised merge against a dictionary that takes one record at a time."""

import numpy as np
import pyarrow as pa
from hypothesis import example, given
from hypothesis import strategies as st

from lakestream.schemas.columns.decoded import DecodedRun
from lakestream.tables.prepare.last_per_key import keep_unchanged, last_changes
from lakestream.tables.prepare.placeholders import UNCHANGED, taken_out
from lakestream.tables.prepare.write_modes import BlockRows

SAME, DELETE = UNCHANGED.decode(), "delete"
SCHEMA = pa.schema([("a", pa.int64()), ("b", pa.string()), ("v", pa.string())])
KEYS = st.tuples(st.integers(0, 2), st.sampled_from(["", "x"]))
VALUES = st.sampled_from([None, "p", "q"])


def table_of(pairs):
    return pa.Table.from_pylist([{"a": a, "b": b, "v": v} for (a, b), v in pairs], SCHEMA)


def placed(events, deleting):
    positions = [n for n, (_, v) in enumerate(events) if (v == DELETE) == deleting]
    return BlockRows(table_of(events[n] for n in positions), np.array(positions, np.int64))


@given(st.lists(st.tuples(KEYS, VALUES | st.just(DELETE))))
def test_the_last_change_of_each_key_is_kept(events):
    rows, deletes = last_changes(placed(events, False), placed(events, True), ["a", "b"])
    kept = rows.to_pylist() + (deletes.to_pylist() if deletes else [])
    assert len(kept) == len(dict(events))
    assert {(row["a"], row["b"]): row["v"] for row in kept} == dict(events)


CHANGES = st.tuples(KEYS, VALUES | st.sampled_from([SAME, SAME, DELETE]), st.none() | KEYS)


@given(st.dictionaries(KEYS, VALUES), st.lists(CHANGES))
@example({(0, ""): "p"}, [((0, ""), DELETE, None), ((0, ""), SAME, None)])
@example({(0, ""): "p"}, [((1, ""), SAME, (0, "")), ((2, ""), SAME, (1, ""))])
def test_a_placeholder_takes_the_previous_value_of_its_row(held, changes):
    state, expected, writes, deletes = dict(held), [], {}, {}
    for position, (key, value, moved_from) in enumerate(changes):
        old = moved_from or key
        previous = state.pop(old, None)
        if value == DELETE or old != key:
            deletes[position] = (old, None)
        if value != DELETE:
            writes[position] = (key, value)
            state[key] = previous if value == SAME else value
            expected.append(state[key])

    def lookup(keys):
        asked = {(row["a"], row["b"]) for row in keys.to_pylist()}
        return table_of(pair for pair in held.items() if pair[0] in asked)

    written, deleted = (
        BlockRows(table_of(p.values()), np.array(list(p), np.int64)) for p in (writes, deletes)
    )
    run, unchanged = taken_out(DecodedRun(written.positions, written.rows), ["a", "b"])
    written = BlockRows(run.rows, run.positions, unchanged)
    assert keep_unchanged(written, deleted, ["a", "b"], lookup)["v"].to_pylist() == expected
