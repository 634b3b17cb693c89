"""Upserts and deletes in a keyed Iceberg table."""

import random
import uuid

import pyarrow as pa
import pytest

from lakestream.api.policy import PartitionField, SortDirection, SortField, Transform
from lakestream.tables.sinks.iceberg import reader
from tests.support.commits import commit, orders, schema_of

LAYOUTS = {
    "plain": {},
    "rows move between partitions": {
        "partition_by": (PartitionField(column="note", transform=Transform.IDENTITY),),
        "sort_by": (SortField(column="id", direction=SortDirection.DESC, nulls_first=False),),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_three_readers_see_what_a_dict_would_hold(lake, layout, monkeypatch):
    monkeypatch.setattr(reader, "PIECE_BYTES", 256)
    table, model = lake.create(key=("id",), max_snapshots=3, **LAYOUTS[layout]), {}
    chance = random.Random(1)
    for step in range(20):
        ids = chance.sample(range(400), 60)
        rows = [{"id": n, "note": chance.choice(["a", "b", None])} for n in ids[:45]]
        commit(table, rows, [{"id": n} for n in ids[45:]])
        table.upkeep()
        model = {n: v for n, v in model.items() if n not in ids} | {
            r["id"]: r["note"] for r in rows
        }
        if step % 5 == 4:
            assert lake.values_of("id", "note") == list(model.items())

    files = lake.theirs().inspect.files()["content"].to_pylist()
    assert set(files) == {0, 1}  # data and position deletes
    assert files.count(1) <= files.count(0)
    assert lake.on_disk() == lake.referenced()


def test_a_key_of_several_columns_matches_only_whole(lake):
    schema = schema_of(("who", pa.uuid()), ("where", pa.string()), ("note", pa.string()))
    table = lake.create(schema, key=("who", "where"))
    ann, bob = uuid.UUID(int=1).bytes, uuid.UUID(int=2).bytes
    commit(table, {"who": [ann, ann, bob, bob], "where": ["x", None, "x", None], "note": [*"abcd"]})
    commit(table, {"who": [ann, bob], "where": ["x", None], "note": [*"AD"]})
    assert [row["note"] for row in lake.query()] == [*"bcAD"]

    keys = pa.table({"who": pa.array([ann], pa.uuid()), "where": ["x"]})
    assert table.lookup(keys)["note"].to_pylist() == ["A"]


def test_a_file_goes_with_its_last_row(lake):
    table = lake.create(key=("id",))
    commit(table, orders([1, 2]))
    commit(table, deletes=[{"id": 1}, {"id": 99}])
    assert lake.values_of("id") == [(2,)]
    commit(table, deletes=[{"id": 2}])
    assert lake.query() == []
    summary = lake.theirs().current_snapshot().summary
    assert (summary["total-data-files"], summary["total-delete-files"]) == ("0", "0")
    commit(table, orders([1]))
    assert lake.values_of("id") == [(1,)]


def test_files_whose_bounds_rule_a_key_out_are_not_read(lake):
    table = lake.create(key=("id",))
    commit(table, orders([1, 2]))
    (cold,) = (lake.folder / "shop/orders/data").iterdir()
    commit(table, orders([10, 11]))

    hidden = cold.rename(lake.folder / "hidden")
    commit(table, orders([11, 12], "new"))
    hidden.rename(cold)
    assert [n for (n,) in lake.values_of("id")] == [1, 2, 10, 11, 12]
