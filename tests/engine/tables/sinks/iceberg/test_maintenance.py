"""Compaction, expiry and the removal of orphan files in an Iceberg table."""

import contextlib
import math
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from lakestream.api.policy import PartitionField, SortDirection, SortField, Transform
from lakestream.tables.sink import AddColumn, CommitConflict
from lakestream.tables.sinks.iceberg import rewrites, snapshots
from lakestream.tables.sinks.iceberg.files import CatalogFiles
from tests.support.commits import SOURCE, commit, days_ago, orders, schema_of
from tests.support.iceberg_tables import DAY_MS, as_the_release_wrote


def test_a_table_stays_small_however_many_commits_it_takes(lake):
    table = lake.create(max_snapshots=5)
    for n in range(70):
        commit(table, orders([n]))
        table.upkeep()

    theirs = lake.theirs()
    assert lake.values_of("id") == [(n,) for n in range(70)]
    assert len(theirs.snapshots()) == 5
    assert len(lake.data_files()) < 8
    assert len(theirs.current_snapshot().manifests(theirs.io)) <= 8
    assert lake.on_disk() == lake.referenced()
    assert len(lake.on_disk()) < 40
    assert lake.load().offsets(SOURCE, 1) == {0: 70}


def test_manifests_are_merged_when_files_are_not(lake):
    table = lake.create(partition_by=(PartitionField(column="id", transform=Transform.IDENTITY),))
    for n in range(30):
        commit(table, orders([n]))
    theirs = lake.theirs()
    assert len(theirs.current_snapshot().manifests(theirs.io)) < 8
    assert lake.values_of("id") == [(n,) for n in range(30)]
    assert len(theirs.scan("id = 3").plan_files()) == 1


def test_maintenance_writes_nothing_when_nothing_is_due(lake):
    table = lake.create(row_retention_ms=DAY_MS)
    table.upkeep()
    commit(table, orders([1]))
    before = lake.on_disk()
    table.upkeep()
    assert lake.on_disk() == before


def test_a_merged_file_is_sorted_throughout(lake, monkeypatch):
    monkeypatch.setattr(rewrites, "PIECE_BYTES", 2000)
    order = (SortField(column="id", direction=SortDirection.ASC, nulls_first=False),)
    table, ids = lake.create(sort_by=order), random.Random(1).choices(range(500), k=800)
    for start in range(0, 800, 100):
        commit(table, orders(ids[start : start + 100]))
    table.upkeep()

    (file,) = lake.data_files()
    assert pq.read_table(file.file_path.removeprefix("file://"))["id"].to_pylist() == sorted(ids)
    assert file.sort_order_id == lake.theirs().sort_order().order_id
    assert lake.theirs().current_snapshot().summary.operation.value == "replace"


def test_a_partition_that_is_no_longer_written_ends_as_one_file(lake, monkeypatch):
    monkeypatch.setattr(rewrites, "_IDLE_AFTER", 2)
    table = lake.create(partition_by=(PartitionField(column="note", transform=Transform.IDENTITY),))
    for n, note in enumerate(["old", "old", "new", "new"]):
        commit(table, orders([n], note))
        table.upkeep()
    assert sorted(file.partition[0] for file in lake.data_files()) == ["new", "new", "old"]


def test_a_merge_that_raced_a_delete_does_not_bring_the_row_back(lake):
    table = lake.create(key=("id",))
    for n in range(8):
        commit(table, orders([2 * n, 2 * n + 1]))
    commit(lake.load(key=("id",)), deletes=[{"id": 0}])
    with pytest.raises(CommitConflict):
        table.upkeep()
    assert lake.values_of("id") == [(n,) for n in range(1, 16)]


def test_snapshots_expire_by_age_but_tags_stay_readable(lake):
    table = lake.create(key=("id",))
    for note in "abcd":
        commit(table, orders([1], note))
    tagged = lake.theirs().snapshots()[1].snapshot_id
    lake.theirs().manage_snapshots().create_tag(tagged, "audit").commit()

    lake.arranged(key=("id",), snapshot_retention_ms=DAY_MS).upkeep()
    assert len(lake.theirs().snapshots()) == 4
    lake.arranged(key=("id",), snapshot_retention_ms=0).upkeep()
    assert len(lake.theirs().snapshots()) == 2
    assert lake.theirs().scan(snapshot_id=tagged).to_arrow()["note"].to_pylist() == ["b"]
    assert lake.values_of("note") == [("d",)]
    assert lake.on_disk() == lake.referenced()


def test_schemas_go_with_the_snapshots_that_used_them(lake):
    table = lake.create(max_snapshots=2)
    for n in range(5):
        column = pa.field(f"extra{n}", pa.int64())
        table.evolve([AddColumn((), column)], table.schema.append(column))
        commit(table, [{"id": n, column.name: n}])
        table.upkeep()
    assert len(lake.theirs().schemas()) == 2
    assert lake.values_of("extra0", "extra4")[::4] == [(0, None), (None, 4)]


def test_rows_past_their_retention_leave_the_table_and_the_disk(lake):
    table = lake.create(row_retention_ms=10 * DAY_MS, max_snapshots=1)
    for ages in ([30, 20], [15, 5], [2, 1]):
        commit(table, {"id": ages, "__timestamp": [days_ago(age) for age in ages]})
    table.upkeep()

    assert lake.values_of("id") == [(5,), (2,), (1,)]
    stored = pq.read_table(lake.folder / "shop/orders/data")
    assert sorted(stored["id"].to_pylist()) == [1, 2, 5]
    assert lake.load().offsets(SOURCE, 1) == {0: 6}


def test_the_sweep_takes_only_what_failed_commits_left(lake, monkeypatch):
    table = lake.create()
    commit(table, orders([1]))
    foreign = lake.folder / "shop/orders/data/00000-0-in-flight.parquet"
    foreign.write_bytes(b"another writer's")
    before = lake.on_disk()
    with monkeypatch.context() as patched, pytest.raises(ConnectionError):
        patched.setattr(SqlCatalog, "commit_table", _raising(ConnectionError))
        commit(table, orders([2]))
    left = lake.on_disk() - before
    assert len(left) == 3

    # While the table has not moved, that commit could still be on its way.
    lake.restarted().load().upkeep()
    assert left <= lake.on_disk()

    table = lake.restarted().load()
    commit(table, orders([2]))
    table.upkeep()
    assert lake.on_disk() == lake.referenced() | {f"file://{foreign}"}
    assert lake.values_of("id") == [(1,), (2,)]


def test_files_that_could_not_be_deleted_go_with_the_next_sweep(lake, monkeypatch, caplog):
    table = lake.create(key=("id",), max_snapshots=1)
    commit(table, orders([1], "old"))
    commit(table, orders([1], "new"))
    with monkeypatch.context() as patched:
        patched.setattr(CatalogFiles, "remove", _raising(PermissionError))
        table.upkeep()
    assert "could not delete" in caplog.text
    assert lake.on_disk() > lake.referenced()

    lake.restarted().load().upkeep()
    assert lake.on_disk() == lake.referenced()


@pytest.mark.parametrize("release", [False, True], ids=["written now", "written by the release"])
def test_nans_are_counted(lake, release):
    point = pa.struct([("y", pa.float32()), ("z", pa.float64())])
    schema = schema_of(("list", pa.list_(pa.float64())), ("x", pa.float64()), ("at", point))
    table = lake.create(schema, max_snapshots=1)
    points = [{"y": math.nan, "z": 1}, None, {"y": 1}, {"y": math.nan}]
    with as_the_release_wrote() if release else contextlib.nullcontext():
        commit(table, {"list": [[math.nan]] * 4, "x": [1, math.nan, 2, None], "at": points})
    (written,) = lake.data_files()
    if release:
        table.upkeep()

    (file,), name = lake.data_files(), lake.theirs().schema().find_column_name
    members = {} if release else {"at.y": 2, "at.z": 0}  # They have no bounds to mislead.
    assert {name(n): c for n, c in file.nan_value_counts.items()} == {"x": 1, **members}
    assert (file.file_path, file.upper_bounds) == (written.file_path, written.upper_bounds)
    before = lake.on_disk()
    table.upkeep()
    assert lake.on_disk() == before == lake.referenced()


def test_booleans_that_the_release_wrote_are_written_again_once(lake):
    table = lake.create(schema_of(("flag", pa.bool_())))
    with as_the_release_wrote():
        commit(table, {"flag": [True, None, False]})
    for _ in range(2):
        table.upkeep()
    (file,) = lake.data_files()
    footer = pq.read_metadata(file.file_path.removeprefix("file://"))
    assert "PLAIN" in footer.row_group(0).column(0).encodings
    assert (lake.values_of("flag"), len(lake.snapshot_ids())) == ([(True,), (None,), (False,)], 2)


def test_the_rows_before_a_time_are_counted_without_the_deleted(lake):
    table = lake.create(key=("id",))
    for ages in ([30, 20, 21], [15, 14, 5], [2, 1]):
        commit(table, {"id": ages, "__timestamp": [days_ago(age) for age in ages]})
    commit(table, deletes=[{"id": 20}, {"id": 14}])
    assert table.rows_before(int(days_ago(10).timestamp() * 1000)) == 3


def test_a_sweep_reads_no_snapshot_of_a_commit_that_left_nothing(lake, monkeypatch):
    table = lake.create()
    for n in range(20):
        stale = lake.load()
        commit(table, orders([n]))
        table.upkeep()
        if n == 10:
            with pytest.raises(CommitConflict):
                commit(stale, orders([n]))
    snapshots.manifests_of.cache_clear()
    reads, read = [], CatalogFiles.read
    monkeypatch.setattr(CatalogFiles, "read", lambda *a: reads.append(a[1]) or read(*a))
    lake.restarted().load().upkeep()
    # The current snapshot, the oldest, and the one that the failed commit lost to.
    assert len([path for path in reads if path.endswith("-list.avro")]) == 3
    assert lake.on_disk() == lake.referenced()


def test_maintenance_goes_on_with_credentials_that_may_not_list(lake, monkeypatch, caplog):
    table = lake.create(max_snapshots=1)
    monkeypatch.setattr(CatalogFiles, "list", _raising(PermissionError))
    for n in range(3):
        commit(table, orders([n]))
        table.upkeep()
    assert caplog.text.count("could not list") == 1
    assert lake.on_disk() == lake.referenced()


def _raising(error):
    def call(*_):
        raise error

    return call
