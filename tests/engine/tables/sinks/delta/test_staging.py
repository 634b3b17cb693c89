"""What is particular to Delta in a rewrite, and maps whose values gain members."""

import dataclasses
from datetime import datetime
from unittest import mock

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakestream.tables.sink import AddColumn, CommitConflict, Layout, SinkUnavailable, TableUnusable
from lakestream.tables.sinks.delta.sink import DeltaSink
from lakestream.tables.sinks.delta.table import DeltaTable
from tests.support import duck
from tests.support.commits import (
    NAME,
    ORDERS,
    SOURCE,
    change_for,
    commit,
    keys_of,
    orders,
    outside,
    schema_of,
)
from tests.support.delta import DeltaFolder, by
from tests.support.iceberg_tables import DAY_MS, Clock
from tests.support.rewrites import as_text, finish, rewrite_of

KEYED = {"key": ("id",)}
TEXT = pa.string()
OLD = pa.struct([("a", pa.int64())])
NEW = pa.struct([*OLD, ("b", TEXT)])
# A type around a struct, a value around one of the struct, and the path to it.
NESTINGS = {
    "map": (lambda t: pa.map_(TEXT, t), lambda v: {"k": v}, ("value",)),
    "list": (pa.list_, lambda v: [v], ("element",)),
    "deep": (
        lambda t: pa.list_(pa.struct([("m", pa.map_(TEXT, pa.list_(t)))])),
        lambda v: [{"m": {"k": [v]}}],
        ("element", "m", "value", "element"),
    ),
}


@pytest.fixture
def lake(tmp_path):
    return DeltaFolder(tmp_path)


def filled(lake, **layout):
    table = lake.create(**layout)
    for n in range(3):
        commit(table, orders([n]))
    return table


def nested(lake, nesting, **layout):
    around, value, _ = NESTINGS[nesting]
    table = lake.create(schema_of(("id", pa.int64()), ("c", around(OLD))), **layout)
    rows = [{"id": 1, "c": value({"a": 1})}, {"id": 2, "c": value({"a": 2})}, {"id": 3}]
    commit(table, rows)
    return table


def grown_by_the_release(lake, nesting):
    grown = pa.schema([("c", NESTINGS[nesting][0](NEW))])
    lake.theirs().alter.add_columns(deltalake.Schema.from_arrow(grown).fields)


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("by_release", [False, True])
def test_an_old_row_is_updated_after_a_nested_struct_gained_a_member(lake, nesting, by_release):
    table, (_, value, path) = nested(lake, nesting, **KEYED), NESTINGS[nesting]
    if by_release:
        grown_by_the_release(lake, nesting)
        table = lake.load(**KEYED)
        assert table.newest(1)["id"].to_pylist() == [3]
        assert table.lookup(pa.table({"id": [2]}))["__offset"].to_pylist() == [1]
    else:
        table.evolve([AddColumn(("c", *path), NEW.field("b"))], table.schema)
        assert pa.table(lake.theirs().scan()).num_rows == 3
    commit(table, [{"id": 1, "c": value({"a": 9, "b": "x"})}])
    commit(table, [{"id": 4}])
    lake.theirs().optimize.compact()
    found = [row["c"] for row in lake.query()]
    assert found == [value({"a": 2, "b": None}), None, value({"a": 9, "b": "x"}), None]
    assert lake.load().offsets(SOURCE, 1) == {0: 5}


def test_maintenance_mends_a_table_that_optimize_cannot_read(lake):
    nested(lake, "map")
    grown_by_the_release(lake, "map")
    table = lake.load()
    for n in range(4, 12):
        commit(table, [{"id": n}])
    table.upkeep()
    assert lake.ids() == list(range(1, 12)) and len(lake.live()) == 1


def test_a_lookup_by_offset_reads_no_file_of_other_offsets(lake):
    table = lake.create()
    commit(table, orders([0]))
    (first,) = lake.live()
    commit(table, orders([1, 2]))
    first.unlink()
    assert table.lookup(pa.table({"__partition": [0], "__offset": [2]}))["id"].to_pylist() == [2]


def test_the_table_keeps_its_id_its_history_and_its_comments(lake):
    filled(lake)
    lake.theirs().alter.set_column_metadata("note", {"comment": "kept"})
    before, table = lake.theirs(), lake.load()
    local = pa.timestamp("us"), lambda row: datetime(2026, 1, 1)  # noqa: DTZ001
    finish(table, rewrite_of(table, note=local))
    after = lake.theirs()
    assert after.metadata().id == before.metadata().id
    assert after.schema().fields[1].metadata == {"comment": "kept"}
    assert "timestampNtz" in after.protocol().reader_features
    assert [row["note"] for row in lake.query()] == [local[1](None)] * 3
    after.load_as_version(before.version())
    assert pa.table(after.scan())["note"].to_pylist() == ["n"] * 3
    lake.theirs().restore(before.version(), protocol_downgrade_allowed=True)
    with pytest.raises(TableUnusable, match="rolled back"):
        lake.load().offsets(SOURCE, 1)


def test_the_claim_changes_with_the_rows_though_the_worker_dies(lake):
    table = filled(lake)
    rewrite = rewrite_of(table, id=as_text("id"))
    settle = DeltaTable._settle

    def die(self):
        if self.claim == "rewritten":
            raise SinkUnavailable("killed")
        settle(self)

    with mock.patch.object(DeltaTable, "_settle", die), pytest.raises(SinkUnavailable):
        table.rewrite(rewrite, 60)
    table = lake.load()
    assert (table.claim, lake.ids()) == ("rewritten", ["0", "1", "2"])
    table.set_claim("later")
    assert lake.load().claim == "later"


def test_partition_values_that_need_escaping_are_rewritten(lake):
    table = lake.create(partition_by=by("note"))
    notes = ["a b", "50%/x=é", "%2F", None]
    commit(table, {"id": range(4), "note": notes})
    for name in ("first", "second"):
        finish(table, rewrite_of(table, name=name, id=as_text("id")))
    assert [row["note"] for row in lake.query()] == notes
    with pytest.raises(TableUnusable, match=r"table\.partitionBy: .* as null"):
        table.rewrite(rewrite_of(table, note=(TEXT, lambda row: "")), 60)
    ((column, mask, _),) = lake.sink.refuse_values(
        pa.table({"note": ["", "a", None]}), Layout(partition_by=by("note"))
    )
    assert (column, mask.to_pylist()) == ("note", [True, False, False])


def test_staged_files_are_spared_while_wanted_and_removed_when_abandoned(lake, monkeypatch):
    table = filled(lake, snapshot_retention_ms=1000)
    rewrite = rewrite_of(table, id=as_text("id"))
    assert not table.rewrite(rewrite, 0)
    (folder,) = lake.folder.glob("lakestream-rewrite-*")
    lake.age(days=1)
    lake.restarted().load(snapshot_retention_ms=1000).upkeep()
    assert list(folder.glob("*.parquet"))
    Clock(monkeypatch).ahead_ms = DAY_MS
    lake.restarted().load(snapshot_retention_ms=1000).upkeep()
    assert not [path for path in folder.rglob("*") if path.is_file()]
    finish(lake.load(), rewrite)
    lake.age(days=1)
    lake.restarted().load(snapshot_retention_ms=1000).upkeep()
    assert lake.ids() == ["0", "1", "2"]


def test_staged_files_that_another_engine_vacuumed_are_written_again(lake):
    table = filled(lake)
    rewrite = rewrite_of(table, id=as_text("id"))
    assert not table.rewrite(rewrite, 0)
    (staged,) = lake.folder.glob("lakestream-rewrite-*/*.parquet")
    staged.unlink()
    finish(lake.load(), rewrite)
    assert lake.ids() == ["0", "1", "2"]


def test_a_stalled_worker_neither_commits_its_rewrite_nor_truncates(lake):
    stalled = filled(lake)
    rewrite = rewrite_of(stalled, id=as_text("id"))
    assert not stalled.rewrite(rewrite, 0)
    truncating = lake.load()
    change = change_for(truncating)
    commit(lake.load(), orders([3]))
    with pytest.raises(CommitConflict):
        stalled.rewrite(rewrite, 60)
    with pytest.raises(CommitConflict):
        truncating.commit(dataclasses.replace(change, truncate=True))
    assert lake.ids() == [0, 1, 2, 3]


@pytest.mark.parametrize("mode", ["name", "id"])
def test_an_adopted_table_with_column_mapping_is_rewritten(lake, mode):
    schema = schema_of(("id", pa.int64()), ("note", TEXT), ("c", OLD))
    mapping = {"delta.columnMapping.mode": mode}
    deltalake.DeltaTable.create(lake.folder, schema, partition_by=["note"], configuration=mapping)
    table = lake.load()
    table.set_claim("claim")
    commit(table, [{"id": 1, "note": "n", "c": {"a": 2}}])
    grown = NEW, lambda row: row["c"] | {"b": "x"}
    finish(table, rewrite_of(table, id=as_text("id"), c=grown, more=(TEXT, lambda row: "m")))
    assert lake.query("id, c, more") == [{"id": "1", "c": {"a": 2, "b": "x"}, "more": "m"}]
    # DuckDB gives nulls for a mapped partition column, whoever wrote it.
    assert pa.table(lake.theirs().scan())["note"].to_pylist() == ["n"]
    assert lake.theirs().metadata().configuration["delta.columnMapping.maxColumnId"] == "9"
    (file,) = lake.live()
    assert pq.read_schema(file)[0].metadata[b"PARQUET:field_id"] == b"1"


def test_a_rewrite_on_s3_goes_on_in_another_process(s3):
    def sink():
        return DeltaSink(outside({"warehouse": f"{s3.url}/lake", **keys_of(s3)}))

    table = sink().create(NAME, ORDERS, Layout(partition_by=by("note")), "claim")
    commit(table, {"id": [1, 2], "note": ["a b", "50%"]})
    rewrite = rewrite_of(table, id=as_text("id"))
    assert not table.rewrite(rewrite, 0)
    finish(sink().load(NAME, Layout()), rewrite)
    with duck.connect("delta", s3=s3.environment) as db:
        scan = duck.delta_scan(f"{s3.url}/lake/shop/orders")
        found = db.sql(f"SELECT id, note FROM {scan} ORDER BY id").fetchall()
    assert found == [("1", "a b"), ("2", "50%")]
