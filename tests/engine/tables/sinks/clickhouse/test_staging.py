"""What is particular to ClickHouse in a rewrite or a truncate: repeats, races, adopted tables."""

import contextlib
import dataclasses
from unittest import mock

import pyarrow as pa
import pytest

from lakestream.api.policy import PartitionField, Transform
from lakestream.tables.sink import (
    CommitConflict,
    Layout,
    SinkUnavailable,
    TableUnusable,
    WidenColumn,
)
from lakestream.tables.sinks.clickhouse.offsets import OffsetsTable
from lakestream.tables.sinks.clickhouse.server import Server
from lakestream.tables.sinks.clickhouse.state import TableState
from tests.support.commits import ORDERS, SOURCE, orders, outside, schema_of
from tests.support.harnesses.clickhouse import harness_of
from tests.support.iceberg_tables import DAY_MS, Clock
from tests.support.rewrites import Tables, as_text, finish, rewrite_of


@pytest.fixture
def tables(server):
    for harness in harness_of(server):
        with contextlib.ExitStack() as stack:
            yield Tables(harness, outside(harness.connection | harness.secrets), stack)


def interrupted(table, change):
    """Commits the rows, and dies before the offsets."""
    killed = mock.patch.object(OffsetsTable, "write", side_effect=SinkUnavailable("killed"))
    with killed, pytest.raises(SinkUnavailable):
        table.commit(change)


@contextlib.contextmanager
def stalling(beginning, meanwhile):
    """Runs `meanwhile` just before the first statement with that beginning."""
    execute, pending = Server.execute, [meanwhile]

    def late(self, statement, **settings):
        if statement.startswith(beginning) and pending:
            pending.pop()()
        execute(self, statement, **settings)

    with mock.patch.object(Server, "execute", late):
        yield
    assert not pending


def spares(server):
    return server.query("SELECT name FROM system.tables WHERE name LIKE '%lakestream_spare%'")


def test_a_block_that_is_repeated_after_a_rewrite_is_not_doubled(tables):
    table = tables.create()
    tables.commit(table, orders([0]))
    change = tables.change(table, orders([1, 2]))
    interrupted(table, dataclasses.replace(change, rows=change.rows.slice(0, 1)))
    table = tables.load()
    finish(table, rewrite_of(table, id=as_text("id")))
    table.commit(dataclasses.replace(change, rows=change.rows.cast(table.schema)))
    assert tables.values("id") == ["0", "1", "2"]


def test_a_repeated_truncate_neither_doubles_its_rows_nor_deletes_later_ones(tables):
    stalled = tables.create()
    tables.commit(stalled, orders([0]))
    change = tables.change(stalled, orders([1]), truncate=True)

    def successors():
        interrupted(tables.load(), change)
        table = tables.load()
        table.commit(change)
        tables.commit(table, orders([2]))

    with stalling("EXCHANGE", successors), pytest.raises(CommitConflict):
        stalled.commit(change)
    assert tables.values("id") == [1, 2]
    assert tables.load().offsets(SOURCE, 1) == {0: 3}


def test_a_worker_that_stalls_before_the_exchange_loses_no_later_rows(tables, server):
    stalled = tables.create()
    tables.commit(stalled, orders([0]))
    successor = stalling("EXCHANGE", lambda: tables.commit(tables.load(), orders([1])))
    with successor, pytest.raises(CommitConflict):
        stalled.rewrite(rewrite_of(stalled, id=as_text("id")), 60)
    assert (tables.values("id"), spares(server)) == ([0, 1], [])


def test_a_late_alter_does_not_reach_the_successor(tables):
    stalled = tables.create()
    successor = stalling("ALTER", lambda: finish(tables.load(), rewrite_of(stalled)))
    with successor, pytest.raises(SinkUnavailable, match="fence"):
        stalled.set_claim("late")
    assert tables.load().claim == "rewritten"


def test_a_piece_is_copied_once_despite_a_crash_and_a_merge_and_later_loss_is_found(tables, server):
    table = tables.create(schema_of(("id", pa.int64()), ("_part", pa.string())))
    for n in range(2):
        tables.commit(table, [{"id": n}])
    rewrite, insert = rewrite_of(table, id=as_text("id")), Server.insert

    def dying(*arguments, **settings):
        insert(*arguments, **settings)
        raise SinkUnavailable("killed")

    with mock.patch.object(Server, "insert", dying), pytest.raises(SinkUnavailable):
        table.rewrite(rewrite, 60)
    server.execute("OPTIMIZE TABLE shop.orders FINAL")
    assert tables.load().rewrite(rewrite, 60)
    assert tables.values("id") == ["0", "1"]
    server.execute("TRUNCATE TABLE shop.orders")
    with pytest.raises(TableUnusable, match="truncated"):
        tables.load().offsets(SOURCE, 1)


def test_the_spares_of_an_abandoned_rewrite_are_dropped(tables, server, monkeypatch):
    table = tables.create()
    for n in range(2):
        tables.commit(table, orders([n]))
    assert not table.rewrite(rewrite_of(table, id=as_text("id")), 0)
    assert len(spares(server)) == 2
    Clock(monkeypatch).ahead_ms = DAY_MS
    tables.load().upkeep()
    assert (tables.values("id"), spares(server)) == ([0, 1], [])


def test_an_adopted_table_keeps_its_definition_and_its_other_columns(tables, server):
    server.execute("CREATE DATABASE shop")
    server.execute(
        """CREATE TABLE shop.orders (id Int32, note Nullable(String) COMMENT 'a, (b',
        token UUID DEFAULT generateUUIDv4(), day Date DEFAULT '2026-01-02',
        luck UInt64 MATERIALIZED rand64(), label String MATERIALIZED toString(id),
        __partition Int32, __offset Int64, __timestamp DateTime64(6, 'UTC'),
        INDEX by_offset __offset TYPE minmax) ENGINE = MergeTree PARTITION BY id % 2 ORDER BY id
        TTL toDateTime(__timestamp) + INTERVAL 1 YEAR"""
    )
    tables.layout = Layout()
    table = tables.load()
    table.set_claim("claim")
    tables.commit(table, orders(range(5)))
    others = "SELECT __offset, token, day, luck FROM shop.orders WHERE __offset != 2 ORDER BY 1"
    before = server.query(others)
    with pytest.raises(TableUnusable, match=r"table\.partitionBy"):
        table.rewrite(rewrite_of(table, id=as_text("id")), 60)

    finish(table, rewrite_of(table, keep=lambda row: row["id"] != 2))
    wider = table.schema.set(0, table.schema.field(0).with_type(pa.int64()))
    table.evolve([WidenColumn(("id",), pa.int64())], wider)
    assert tables.load().schema == wider and server.query(others) == before
    assert server.query("SELECT label FROM shop.orders ORDER BY 1") == [["0"], ["1"], ["3"], ["4"]]
    ((text,),) = server.query("SELECT create_table_query FROM system.tables WHERE name = 'orders'")
    assert all(
        part in text
        for part in ("INDEX by_offset", "id % 2", " TTL ", "MATERIALIZED rand64()", "'a, (b'")
    )


def test_a_key_that_moved_between_partitions_is_copied_once(tables):
    by_note = PartitionField(column="note", transform=Transform.IDENTITY)
    table = tables.create(key=("id",), partition_by=(by_note,))
    tables.commit(table, orders([1, 2], "a"))
    tables.commit(table, orders([1], "b"))
    tables.delete(table, 2)
    finish(table, rewrite_of(table, id=as_text("id")))
    assert tables.values("id", "note") == [("1", "b")]


def test_a_keyed_table_is_not_read_again_for_each_of_its_parts(tables, server):
    by_note = PartitionField(column="note", transform=Transform.IDENTITY)
    table = tables.create(key=("id",), partition_by=(by_note,))
    count, parts = 20_000, 20  # Each part has keys from all over the table.
    tables.commit(table, {"id": range(count), "note": [str(n % parts) for n in range(count)]})
    arrow, read = Server.arrow, []

    def rows_read():
        ((total,),) = server.query("SELECT value FROM system.events WHERE event = 'SelectedRows'")
        return int(total)

    def counted(self, query):
        before, found = rows_read(), arrow(self, query)
        read.append(rows_read() - before)
        return found

    with mock.patch.object(Server, "arrow", counted):
        finish(table, rewrite_of(table, id=as_text("id")))
    assert tables.values("id") == [str(n) for n in range(count)]
    assert count <= sum(read) < count * parts / 2


@pytest.mark.parametrize("loss", ["TRUNCATE", "DROP"])
def test_a_rewrite_begins_again_if_its_list_of_current_rows_is_lost(tables, server, loss):
    table = tables.create(schema_of(*list(ORDERS)[:2], ("_part", pa.string())), key=("id",))
    server.execute("SYSTEM STOP MERGES shop.orders")
    tables.commit(table, orders([1, 2], "a"))
    tables.commit(table, orders([2, 3], "b"))
    rewrite = rewrite_of(table, id=as_text("id"))
    assert not table.rewrite(rewrite, 0)
    (current,) = (name for (name,) in spares(server) if name.endswith("_current"))
    server.execute(f"{loss} TABLE shop.{current}")
    finish(tables.load(), rewrite)
    assert tables.values("id", "note") == [("1", "a"), ("2", "b"), ("3", "b")]
    assert spares(server) == []


def test_a_table_whose_other_replicas_would_not_follow_is_not_exchanged(tables):
    tables.commit(tables.create(), orders([0]))
    read = TableState.read

    def replicated(*arguments):
        return dataclasses.replace(read(*arguments), engine="ReplicatedMergeTree")

    with mock.patch.object(TableState, "read", replicated):
        table = tables.load()
        with pytest.raises(TableUnusable, match="other replicas"):
            table.rewrite(rewrite_of(table, id=as_text("id")), 60)
    assert tables.values("id") == [0]
