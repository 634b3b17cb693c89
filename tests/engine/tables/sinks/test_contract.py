"""Scans, rewrites and truncates on every sink, as readers that share no code with it see them."""

import contextlib
import dataclasses

import pyarrow as pa
import pytest

from lakestream.api.capabilities import BUILT_IN
from lakestream.api.policy import PartitionField, SortDirection, SortField, Transform
from lakestream.tables.sink import CommitConflict, TableUnusable
from tests.support.commits import (
    ORDERS,
    SOURCE,
    Background,
    orders,
    schema_of,
)
from tests.support.lake_fixtures import harness  # noqa: F401
from tests.support.rewrites import Tables, as_text, finish, rewrite_of

KEYED = {"key": ("id",)}


@pytest.fixture
def tables(harness, embedded_stores):  # noqa: F811
    with Background() as background, contextlib.ExitStack() as stack:
        connection = background.connection(background.enter(embedded_stores.open()))
        values = harness.connection | harness.secrets
        yield Tables(harness, dataclasses.replace(connection, values=values), stack)


def counting(rewrite, seen):
    def convert(rows):
        seen.extend(rows["__offset"].to_pylist())
        return rewrite.convert(rows)

    return dataclasses.replace(rewrite, convert=convert)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("lakestream.tables.toolkit.maintenance.CONVERTED_BYTES", 100)


def test_a_keyed_table_is_scanned_and_retyped_and_goes_on(tables):
    table = tables.create(**KEYED)
    tables.commit(table, orders(range(4)))
    tables.commit(table, orders([1], "new"))
    tables.delete(table, 2)
    scanned = pa.concat_tables(table.scan(["note", "id"])).sort_by("id")
    assert scanned.to_pydict() == {"note": ["n", "new", "n"], "id": [0, 1, 3]}
    assert scanned.column_names == ["note", "id"]

    rewrite = rewrite_of(table, id=as_text("id"), __rescued=(pa.string(), lambda row: row["note"]))
    finish(table, rewrite)
    assert tables.values("id", "__rescued") == [("0", "n"), ("3", "n"), ("1", "new")]
    for state in (table, tables.load()):
        assert (state.schema, state.claim) == (rewrite.schema, "rewritten")
        assert state.offsets(SOURCE, 1) == {0: 6}

    table.arrange()
    tables.commit(table, orders(["0", "2"], "later"))
    tables.delete(table, "3")
    table.upkeep()
    assert tables.values("id", "note") == [("1", "new"), ("0", "later"), ("2", "later")]
    assert tables.load().offsets(SOURCE, 1) == {0: 9}


def test_types_change_at_any_depth(tables):
    def items(price):
        return pa.list_(pa.struct([("price", price), ("name", pa.string())]))

    scores = pa.struct([("ann", pa.int64()), ("bob", pa.int64())])
    schema = schema_of(("items", items(pa.int64())), ("scores", scores), ("tag", pa.string()))
    table = tables.create(schema)
    row = {"items": [{"price": 10, "name": "a"}], "scores": {"ann": 1, "bob": 2}, "tag": "t"}
    tables.commit(table, [row])
    rewrite = rewrite_of(
        table,
        items=(items(pa.float64()), lambda row: [i | {"price": 10.5} for i in row["items"]]),
        scores=(pa.map_(pa.string(), pa.int64()), lambda row: list(row["scores"].items())),
        tag=(pa.list_(pa.string()), lambda row: [row["tag"]]),
    )
    finish(table, rewrite)
    ((found, by_name, tags),) = tables.values("items", "scores", "tag")
    assert (found, tags) == ([{"price": 10.5, "name": "a"}], ["t"])
    assert dict(by_name) == {"ann": 1, "bob": 2}


def test_partition_and_sort_columns_are_retyped_where_the_transform_applies(tables):
    layout = {"partition_by": (PartitionField(column="id", transform=Transform.IDENTITY),)}
    if "table.sortBy" in BUILT_IN[tables.type].table_fields:
        by_id = SortField(column="id", direction=SortDirection.ASC, nulls_first=False)
        layout["sort_by"] = (by_id,)
    table = tables.create(**layout)
    tables.commit(table, orders([1, 2, 1]))
    listed = rewrite_of(table, id=(pa.list_(pa.int64()), lambda row: [row["id"]]))
    with pytest.raises(TableUnusable, match=r"table\.(partition|sort)By"):
        table.rewrite(listed, 60)
    table = tables.load()
    finish(table, rewrite_of(table, id=(pa.string(), lambda row: f"#{row['id']}")))
    table = tables.load()
    table.arrange()
    tables.commit(table, orders(["#2"]))
    assert tables.values("id") == ["#1", "#2", "#1", "#2"]


def test_each_step_may_be_taken_by_another_process(tables, small_pieces):
    table = tables.create()
    for start in (0, 4):
        tables.commit(table, orders(range(start, start + 4)))
    seen, steps = [], 0
    rewrite = counting(rewrite_of(table, id=as_text("id")), seen)
    while not (table := tables.load()).rewrite(rewrite, 0):
        steps += 1
        table.upkeep()
        assert (tables.values("id"), table.claim) == (list(range(8)), "claim")
    assert steps >= 1 and sorted(seen) == list(range(8))
    # As after a lost reply, the finished rewrite is asked for again.
    assert tables.load().rewrite(rewrite, 0) and len(seen) == 8
    assert tables.values("id") == [str(n) for n in range(8)]


def test_a_rewrite_takes_in_the_rows_that_changed_meanwhile(tables, small_pieces):
    table = tables.create(**KEYED)
    for start in (0, 3):
        tables.commit(table, orders(range(start, start + 3)))
    rewrite = rewrite_of(table, note=(pa.string(), lambda row: row["note"] + "!"))
    assert not table.rewrite(rewrite, 0)
    tables.commit(table, orders([0, 3, 9], "new"))
    tables.delete(table, 1, 4)
    finish(table, rewrite)
    expected = [(2, "n!"), (5, "n!"), (0, "new!"), (3, "new!"), (9, "new!")]
    assert tables.values("id", "note") == expected


def test_rows_are_left_out_and_not_missed(tables):
    table = tables.create()
    tables.commit(table, orders([0, 1]))
    tables.commit(table, orders([2, 3]))
    finish(table, rewrite_of(table, name="first", keep=lambda row: row["id"] == 1))
    assert tables.values("id") == [1]
    table = tables.load()
    table.upkeep()
    finish(table, rewrite_of(table, name="second", keep=lambda row: False))
    assert tables.values("id") == []
    finish(table, rewrite_of(table, name="third", id=as_text("id")))
    tables.commit(tables.load(), orders(["4"]))
    assert tables.values("id", "__offset") == [("4", 4)]


def test_a_stalled_worker_cannot_undo_what_its_successor_did(tables, small_pieces):
    stalled = tables.create()
    for start in (0, 3):
        tables.commit(stalled, orders(range(start, start + 3)))
    rewrite = rewrite_of(stalled, id=as_text("id"))
    assert not stalled.rewrite(rewrite, 0)
    table = tables.load()
    finish(table, rewrite)
    tables.commit(table, orders(["six"]))
    with contextlib.suppress(CommitConflict):
        finish(stalled, rewrite)
    assert tables.values("id") == [*"012345", "six"]
    assert tables.load().offsets(SOURCE, 1) == {0: 7}


@pytest.mark.parametrize("layout", [{}, KEYED], ids=["append", "keyed"])
def test_a_truncate_empties_the_table_at_its_place_in_the_log(tables, layout):
    table = tables.create(**layout)
    tables.commit(table, orders([1, 2]))
    tables.commit(table, orders([2, 3], "after"), truncate=True)
    assert tables.values("id", "note") == [(2, "after"), (3, "after")]
    table = tables.load()
    tables.commit(table, truncate=True)
    assert tables.values("id") == []
    table = tables.load()
    assert (table.offsets(SOURCE, 1), table.claim, table.schema) == ({0: 5}, "claim", ORDERS)
    table.upkeep()
    tables.commit(table, orders([1]))
    assert tables.values("id", "__offset") == [(1, 5)]
