"""Commits that another engine undoes. tests/ecosystem/delta has Spark itself do it."""

import json
import time

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from lakestream.tables.sink import AddColumn, CommitConflict, Layout, TableUnusable
from lakestream.tables.sinks.delta import history
from tests.support.commits import ORDERS, SOURCE, change_for, commit, orders
from tests.support.delta import DeltaFolder


@pytest.fixture
def lake(tmp_path):
    return DeltaFolder(tmp_path)


def overwrite(lake, version):
    """As a writer does whose PUT has no condition."""
    info = {"timestamp": int(time.time() * 1000), "operation": "WRITE", "operationParameters": {}}
    lake.entry(version).write_text(json.dumps({"commitInfo": info}) + "\n")


def expire_the_log(lake):
    """As another engine does, once the log's retention has passed."""
    lake.theirs().alter.set_table_description("one more commit")
    lake.theirs().create_checkpoint()
    lake.age(days=31)
    lake.theirs().cleanup_metadata()


def assert_stopped(lake, cause):
    with pytest.raises(TableUnusable, match=cause):
        lake.restarted().load().offsets(SOURCE, 1)


@pytest.mark.parametrize("key", [(), ("id",)])
@pytest.mark.parametrize("built_on", ["before the loss", "after the loss", "by another worker"])
def test_an_overwritten_commit_stops_the_table_until_a_rebuild(lake, key, built_on):
    table = lake.create(key=key)
    commit(table, orders([1]))
    commit(table, orders([2]))
    if built_on == "after the loss":
        overwrite(lake, 2)
    commit(lake.load(key=key) if built_on == "by another worker" else table, orders([3]))
    overwrite(lake, 2)
    assert lake.ids() == [1, 3]
    assert_stopped(lake, "overwrote version 2 ")

    files = lake.on_disk()
    expire_the_log(lake)
    lake.load(key=key).upkeep()
    assert lake.on_disk() == files
    assert_stopped(lake, "overwrote version 2 ")

    lake.load().replace(ORDERS, Layout(), "again")
    commit(lake.load(), orders([4]), source="second")
    assert lake.ids() == [4]


@pytest.mark.parametrize("operation", ["ADD COLUMN", "OPTIMIZE"])
def test_so_does_one_that_held_no_new_rows(lake, operation):
    table = lake.create()
    for number in range(8):
        commit(table, orders([number]))
    if operation == "OPTIMIZE":
        table.upkeep()
    else:
        table.evolve([AddColumn((), pa.field("extra", pa.string()))], None)
    assert next(lake.theirs().history(1))["operation"] == operation
    commit(lake.load(), orders([8]))
    overwrite(lake, 9)
    assert_stopped(lake, "overwrote version 9 ")


def test_a_loss_far_back_is_found_by_the_hourly_audit(lake, monkeypatch):
    table = lake.create()
    for number in range(15):
        commit(table, orders([number]))
    overwrite(lake, 2)
    monkeypatch.setattr(history, "_now_ms", lambda: int(time.time() + 3601) * 1000)
    assert_stopped(lake, "overwrote version 2 ")


def test_the_loss_can_be_accepted(lake):
    table = lake.create()
    for number in range(3):
        commit(table, orders([number]))
    overwrite(lake, 2)
    assert_stopped(lake, "remove the table property lakestream.overwritten")
    lake.theirs().alter.set_table_properties({"lakestream.overwritten": ""}, False)
    commit(lake.load(), orders([3]))
    assert (lake.load().offsets(SOURCE, 1), lake.ids()) == ({0: 4}, [0, 2, 3])


def test_other_writers_commits_and_an_expired_log_are_no_loss(lake, monkeypatch):
    lake.create()
    for number in range(4):
        commit(lake.load(), orders([2 * number, 2 * number + 1]))
        lake.theirs().delete(f"id = {2 * number}")
        lake.theirs().optimize.compact()
    expire_the_log(lake)
    monkeypatch.setattr(history, "_now_ms", lambda: int(time.time() + 3601) * 1000)
    for number in (9, 11):
        commit(lake.load(), orders([number]))
    assert lake.ids() == [1, 3, 5, 7, 9, 11]


def test_nor_is_an_optimize_that_meets_another_writer(lake):
    table = lake.create()
    for number in range(8):
        commit(table, orders([number]))
    lake.theirs().alter.set_table_description("changed meanwhile")
    with pytest.raises(CommitConflict):
        table.upkeep()

    table = lake.load()
    write_deltalake(lake.folder, change_for(table, orders([8])).rows, mode="append")
    table.upkeep()  # It is committed one version later than it asked for.
    assert next(lake.theirs().history(1))["operation"] == "OPTIMIZE"
    for number in (9, 10):
        commit(lake.load(), orders([number]))
    assert sorted(lake.ids()) == list(range(11))


@pytest.mark.parametrize("undone", [False, True])
def test_a_restore_is_remembered_when_the_log_has_forgotten_it(lake, undone):
    table = lake.create()
    commit(table, orders([1]))
    commit(table, orders([2]))
    lake.theirs().restore(1)
    assert_stopped(lake, "rolled back")
    if undone:
        lake.theirs().restore(2)
        lake.load().offsets(SOURCE, 1)
    expire_the_log(lake)
    if undone:
        assert (lake.load().offsets(SOURCE, 1), lake.ids()) == ({0: 2}, [1, 2])
    else:
        assert_stopped(lake, "rolled back")
