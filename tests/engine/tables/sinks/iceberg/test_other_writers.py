"""Tables that hold files which this sink would not have written."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent
from pyiceberg.table.snapshots import Operation

from lakestream.tables.sink import TableUnusable
from lakestream.tables.sinks.iceberg.snapshots import FileChanges, write_snapshot
from lakestream.tables.sinks.iceberg.writer import Writer
from tests.support.commits import change_for, commit, orders


def add_delete_file(table, file, position, content):
    """Without bounds, as one that speaks of a whole partition is."""
    deletes = Writer(table._state).deletes(file, np.array([position]))
    deletes.lower_bounds.clear()
    deletes[0] = content
    table._publish(write_snapshot(table._state, FileChanges(Operation.DELETE, [deletes]), {}), [])


def test_an_imported_file_is_merged_and_never_deleted(lake, tmp_path):
    table = lake.create(key=("id",))
    imported = tmp_path / "imported.parquet"  # It has no field ids.
    pq.write_table(change_for(table, orders([1, 2], "imported")).rows, imported)
    lake.theirs().add_files([f"file://{imported}"])

    table = lake.load(key=("id",), max_snapshots=1)
    commit(table, orders([2]))
    table.upkeep()
    assert lake.query("id, note", "ORDER BY id") == [*orders([1], "imported"), *orders([2])]
    assert imported.exists() and f"file://{imported}" not in lake.referenced()


def test_a_merge_respects_position_deletes_of_a_whole_partition(lake):
    table = lake.create()
    commit(table, orders([0, 1]))
    add_delete_file(table, lake.data_files()[0], 0, DataFileContent.POSITION_DELETES)
    for n in range(2, 9):
        commit(table, orders([n]))
    table.upkeep()
    assert len(lake.data_files()) == 1
    assert lake.values_of("id") == [(n,) for n in range(1, 9)]


def test_equality_deletes_stop_whatever_would_have_to_read_them(lake):
    table = lake.create()
    commit(table, orders([0]))
    add_delete_file(table, lake.data_files()[0], 0, DataFileContent.EQUALITY_DELETES)
    for n in range(1, 9):
        commit(table, orders([n]))
    table.upkeep()
    assert lake.theirs().current_snapshot().summary["total-data-files"] == "9"
    with pytest.raises(TableUnusable, match="equality deletes"):
        commit(lake.load(key=("id",)), orders([0]))


def test_manifests_with_equality_deletes_are_not_merged(lake):
    table = lake.create()
    commit(table, orders([0]))
    (file,) = lake.data_files()
    for _ in range(8):
        add_delete_file(table, file, 0, DataFileContent.EQUALITY_DELETES)
    theirs = lake.theirs()
    before = set(theirs.current_snapshot().manifests(theirs.io))
    commit(table, orders([1]))
    assert before < set(lake.theirs().current_snapshot().manifests(theirs.io))


@pytest.mark.parametrize(
    ("properties", "kept"),
    [({"gc.enabled": "false"}, 4), ({"history.expire.min-snapshots-to-keep": "3"}, 3)],
)
def test_a_table_that_asks_to_keep_its_history_does(lake, properties, kept):
    table = lake.restarted(properties).create(max_snapshots=1)
    for n in range(4):
        commit(table, orders([n]))
    table.upkeep()
    assert len(lake.theirs().snapshots()) == kept
