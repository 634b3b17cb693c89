"""How rows, offsets and claims are committed to an Iceberg table."""

import json

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import CommitFailedException

from lakestream.api.policy import PartitionField, Transform
from lakestream.tables.sink import AddColumn, CommitConflict, Layout, TableUnusable
from tests.support.commits import NAME, ORDERS, SOURCE, change_for, commit, orders, schema_of


def their_rows(lake, ids):
    """Their offsets are not among ours, since readers order equal ones as they like."""
    rows = {"id": ids, "note": ["theirs"] * len(ids), "__offset": [100 + n for n in ids]}
    return change_for(lake.load(), rows).rows


def expire_all_but_current(lake):
    table = lake.theirs()
    old = [s.snapshot_id for s in table.snapshots() if s != table.current_snapshot()]
    table.maintenance.expire_snapshots().by_ids(old).commit()


def test_rows_and_offsets_are_one_commit(lake):
    table = lake.create()
    assert lake.query() == []
    commit(table, orders([1, 2]))
    commit(table, orders([3]))

    assert lake.values_of("id", "__offset") == [(1, 0), (2, 1), (3, 2)]
    theirs = lake.theirs()
    summary = theirs.current_snapshot().summary
    assert json.loads(summary[f"lakestream.offsets.{SOURCE}"]) == {"0": 3}
    assert json.loads(theirs.properties[f"lakestream.offsets.{SOURCE}"]) == {"0": 3}
    assert (summary["total-records"], summary["total-data-files"]) == ("3", "2")
    assert lake.load().offsets(SOURCE, 1) == {0: 3}
    assert lake.load().offsets("another", 1) == {}


@pytest.mark.parametrize("winner", [[], [1]], ids=["empty winner", "winner"])
@pytest.mark.parametrize("loser", [[], [1]], ids=["empty loser", "loser"])
def test_a_stale_writer_conflicts(lake, winner, loser):
    first, second = lake.create(), lake.load()
    commit(first, orders(winner))
    with pytest.raises(CommitConflict):
        commit(second, orders(loser))
    assert lake.values_of("id") == [(n,) for n in winner]
    assert lake.load().offsets(SOURCE, 1) == {0: 1}


def test_a_new_claim_or_schema_fences_a_writer(lake):
    stale = lake.create()
    lake.load().set_claim("other")
    with pytest.raises(CommitConflict):
        commit(stale, orders([1]))

    stale, extra = lake.load(), pa.field("extra", pa.string())
    lake.load().evolve([AddColumn((), extra)], ORDERS.insert(2, extra))
    with pytest.raises(CommitConflict):
        commit(stale, orders([1]))
    assert lake.query() == []


def test_a_table_is_created_once(lake):
    lake.create()
    with pytest.raises(CommitConflict):
        lake.create()


def test_a_writer_does_not_continue_in_a_table_made_again(lake):
    stale = lake.create()
    lake.catalog.drop_table((NAME.namespace, NAME.name))
    assert lake.load() is None
    with pytest.raises(CommitConflict):
        commit(stale, orders([1]))
    lake.create()
    with pytest.raises(CommitConflict):
        commit(stale, orders([1]))


@pytest.mark.parametrize("error", [ConnectionResetError, CommitFailedException])
def test_a_commit_whose_reply_is_lost_counts_once(lake, monkeypatch, error):
    table, real = lake.create(), SqlCatalog.commit_table

    def unanswered(*args):
        real(*args)
        raise error

    with monkeypatch.context() as patched:
        patched.setattr(SqlCatalog, "commit_table", unanswered)
        commit(table, orders([1]))
    commit(table, orders([2]))
    assert lake.values_of("id", "__offset") == [(1, 0), (2, 1)]


def test_offsets_outlive_outside_maintenance(lake):
    commit(lake.create(), orders([1, 2]))
    theirs = lake.theirs()
    theirs.overwrite(theirs.scan().to_arrow())
    expire_all_but_current(lake)

    assert lake.load().offsets(SOURCE, 1) == {0: 2}
    commit(lake.load(), orders([3]))
    assert lake.values_of("id") == [(1,), (2,), (3,)]


def test_offsets_outlive_the_loss_of_the_properties(lake):
    commit(lake.create(), orders([1, 2]))
    with lake.theirs().transaction() as edit:
        edit.remove_properties(f"lakestream.offsets.{SOURCE}")
    assert lake.load().offsets(SOURCE, 1) == {0: 2}


@pytest.mark.parametrize("written_since", [False, True])
def test_a_rollback_stops_the_table_and_keeps_the_way_back(lake, written_since):
    table = lake.create()
    commit(table, orders([1]))
    commit(table, orders([2]))
    first, second = (snapshot.snapshot_id for snapshot in lake.theirs().snapshots())
    rows = their_rows(lake, [9])
    lake.theirs().manage_snapshots().rollback_to_snapshot(first).commit()
    if written_since:
        lake.theirs().append(rows)

    with pytest.raises(CommitConflict):
        commit(table, orders([3]))
    with pytest.raises(TableUnusable, match="rolled back"):
        lake.load().offsets(SOURCE, 1)

    lake.load(max_snapshots=1).upkeep()
    lake.theirs().manage_snapshots().set_current_snapshot(second).commit()
    assert lake.load().offsets(SOURCE, 1) == {0: 2}
    assert lake.values_of("id") == [(1,), (2,)]


def test_a_rebuild_is_one_commit_with_a_new_schema_and_layout(lake):
    by_note = (PartitionField(column="note", transform=Transform.IDENTITY),)
    stale = lake.create(partition_by=by_note)
    commit(stale, orders([1, 2]))
    before = lake.theirs()

    schema = schema_of(pa.field("id", pa.string(), False))
    table = lake.load()
    table.replace(schema, Layout(key=("id",)), "again")
    assert lake.theirs().metadata.metadata_log[-1].metadata_file == before.metadata_location
    assert (lake.load().claim, lake.load().schema, lake.query()) == ("again", schema, [])
    assert table.offsets("second", 1) == {}
    with pytest.raises(CommitConflict):
        commit(stale, orders([3]))

    commit(table, [{"id": "a"}], source="second")
    assert lake.values_of("id") == [("a",)]
    assert lake.theirs().spec().is_unpartitioned()
    assert lake.theirs().schema().identifier_field_names() == {"id"}
    old = lake.theirs().scan(snapshot_id=before.current_snapshot().snapshot_id).to_arrow()
    assert old["id"].to_pylist() == [1, 2]

    lake.load(max_snapshots=1).upkeep()
    assert lake.on_disk() == lake.referenced()


def test_an_adopted_table_keeps_its_rows_and_its_own_settings(lake):
    lake.catalog.create_namespace(NAME.namespace)
    theirs = lake.catalog.create_table(
        (NAME.namespace, NAME.name), ORDERS, properties={"write.parquet.compression-codec": "gzip"}
    )
    with theirs.update_spec() as spec:
        spec.add_identity("note")
    theirs.append(their_rows(lake, [1, 2]))

    table = lake.load(key=("id",))
    assert table.claim is None
    table.set_claim("ours")
    table.arrange()
    commit(table, orders([7, 8, 2], "ours"))

    assert sorted(lake.values_of("id")) == [(1,), (2,), (7,), (8,)]
    assert lake.query("note", "WHERE id < 3 ORDER BY id") == [{"note": "theirs"}, {"note": "ours"}]
    assert {file.partition[0] for file in lake.data_files()} == {"theirs", "ours"}
    assert lake.theirs().properties["write.parquet.compression-codec"] == "gzip"


def test_a_table_of_format_version_1_is_not_adopted(lake):
    lake.catalog.create_namespace(NAME.namespace)
    lake.catalog.create_table(("shop", "orders"), ORDERS, properties={"format-version": "1"})
    with pytest.raises(TableUnusable, match="format version 1"):
        lake.load().set_claim("ours")


def test_newest_rows_come_first(lake):
    table = lake.create(key=("id",))
    assert table.newest(3).num_rows == 0
    for times in ({1: 50, 2: 10}, {3: 40, 4: 40}, {5: 20, 1: 5}):
        commit(table, {"id": list(times), "__timestamp": list(times.values())})
    assert table.newest(3)["id"].to_pylist() == [4, 3, 5]
    assert table.newest(99)["id"].to_pylist() == [4, 3, 5, 2, 1]
