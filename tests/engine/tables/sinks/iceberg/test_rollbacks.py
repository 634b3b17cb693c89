"""Rollbacks, told apart from maintenance by other engines after they have erased the history."""

import pytest

from lakestream.tables.sink import Layout, TableUnusable
from lakestream.tables.sinks.iceberg import rollbacks
from tests.support.commits import ORDERS, SOURCE, commit, days_ago, orders
from tests.support.iceberg_tables import DAY_MS

KEYED = {"key": ("id",)}


def compact_and_expire(lake, keep="id >= 0"):
    theirs = lake.theirs()
    theirs.overwrite(theirs.scan(keep).to_arrow())
    theirs.maintenance.expire_snapshots().by_ids(lake.snapshot_ids()[:-1]).commit()


def roll_back(lake, commits):
    lake.theirs().manage_snapshots().rollback_to_snapshot(
        lake.snapshot_ids()[-1 - commits]
    ).commit()


def unset(lake, name):
    with lake.theirs().transaction() as edit:
        edit.remove_properties(name)


def is_suspended(lake):
    try:
        lake.load().offsets(SOURCE, 1)
    except TableUnusable as error:
        assert "rolled back" in str(error)
        return True
    return False


# Commits after one of rows 1 and 2: the ids to write, and the ids to delete.
HISTORIES = {
    "an insert": [([3], [])],
    "an update": [([2], [])],
    "a delete": [([], [2])],
    "an insert, then no rows": [([3], []), ([], [])],
    "a delete, then no rows": [([], [2]), ([], [])],
    "an insert, then a delete": [([3], []), ([], [1])],
    "two inserts, and a delete of the last": [([3], []), ([4], []), ([], [4])],
}


@pytest.mark.parametrize("undone", [True, False], ids=["rolled back", "intact"])
@pytest.mark.parametrize("history", HISTORIES)
def test_the_rows_tell_whether_there_was_a_rollback(lake, history, undone):
    table = lake.create(**KEYED)
    commit(table, orders([1, 2, 10, 11, 12, 13, 14]))
    for written, deleted in HISTORIES[history]:
        commit(table, orders(written), [{"id": n} for n in deleted] or None)
        table.upkeep()
    if undone:
        roll_back(lake, len(lake.snapshot_ids()) - 1)
    compact_and_expire(lake)
    assert is_suspended(lake) == undone


def test_a_table_of_the_release_stays_suspended(lake):
    table = lake.create()
    commit(table, orders([1]))
    commit(table, orders([2]))
    unset(lake, rollbacks.WITNESSES)
    roll_back(lake, 1)
    assert is_suspended(lake)
    compact_and_expire(lake)
    assert is_suspended(lake)

    lake.load().replace(ORDERS, Layout(), "again")
    assert not is_suspended(lake)


def test_a_table_of_the_release_gets_witnesses_at_its_first_maintenance(lake):
    table = lake.create()
    commit(table, orders([1]))
    commit(table, orders([2]))
    unset(lake, rollbacks.WITNESSES)
    lake.load().upkeep()
    roll_back(lake, 1)
    compact_and_expire(lake)
    assert is_suspended(lake)


def test_a_rollback_that_was_undone_is_forgotten(lake):
    table = lake.create()
    commit(table, orders([1]))
    commit(table, orders([2]))
    roll_back(lake, 1)
    assert is_suspended(lake)
    lake.theirs().manage_snapshots().set_current_snapshot(lake.snapshot_ids()[-1]).commit()
    assert not is_suspended(lake)
    compact_and_expire(lake)
    assert not is_suspended(lake)


def test_another_engine_may_delete_rows(lake):
    table = lake.create()
    commit(table, orders([1]))
    commit(table, orders([2, 3]))
    compact_and_expire(lake, keep="id != 3")
    assert not is_suspended(lake)

    commit(lake.load(), orders([4]))
    lake.theirs().delete("id = 4")
    lake.load().upkeep()
    compact_and_expire(lake)
    assert not is_suspended(lake)


def test_rows_that_expire_are_no_rollback(lake):
    table = lake.create(row_retention_ms=DAY_MS, max_snapshots=1)
    commit(table, orders([1]))
    commit(table, {"id": [2], "__timestamp": [days_ago(9)]})
    table.upkeep()
    assert not is_suspended(lake)
    compact_and_expire(lake)
    assert not is_suspended(lake)
