"""Commits, schema evolution, layout and maintenance of a Delta table."""

import os
import random
import socket
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from unittest import mock

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakestream.api.policy import Compression, TableIdentifier
from lakestream.tables import sink
from lakestream.tables.sink import CommitConflict, Layout, SinkUnavailable, TableUnusable
from lakestream.tables.sinks.delta import storage
from lakestream.tables.sinks.delta.sink import DeltaSink
from tests.support import duck
from tests.support.commits import (
    NAME,
    ORDERS,
    SOURCE,
    change_for,
    commit,
    days_ago,
    keys_of,
    orders,
    outside,
    schema_of,
)
from tests.support.delta import DeltaFolder, by
from tests.support.waiting import free_port

DAY_MS = 86_400_000


@pytest.fixture
def lake(tmp_path):
    return DeltaFolder(tmp_path)


def test_offsets_are_application_transactions(lake):
    assert lake.load() is None
    table = lake.create()
    commit(table, orders([1, 2]))
    commit(table)
    assert lake.ids() == [1, 2]
    assert lake.theirs().transaction_version(f"lakestream/{SOURCE}/0") == 3
    assert lake.load().offsets(SOURCE, 2) == {0: 3}
    with pytest.raises(CommitConflict):
        lake.create()


def test_the_offsets_of_many_partitions_are_read_together(lake):
    def offsets():
        one = deltalake.DeltaTable.transaction_version
        with mock.patch.object(
            deltalake.DeltaTable, "transaction_version", autospec=True, side_effect=one
        ) as lookups:
            return lake.load().offsets(SOURCE, 20), lookups.call_count

    table, ends = lake.create(), {n: n + 1 for n in range(20)}
    assert offsets() == ({}, 1)
    table.commit(replace(change_for(table, orders([1])), end=ends))
    moved = deltalake.CommitProperties(
        app_transactions=[deltalake.Transaction(f"lakestream/{SOURCE}/3", 99)]
    )
    lake.theirs().alter.set_table_properties({"a": "b"}, False, commit_properties=moved)
    assert offsets() == (ends | {3: 99}, 1)
    lake.theirs().create_checkpoint()
    for version in (0, 1):
        lake.entry(version).unlink()
    assert offsets() == (ends | {3: 99}, 21)


@pytest.mark.parametrize("key", [(), ("id",)])
@pytest.mark.parametrize("rows", [[], orders([1])])
def test_a_range_is_not_committed_twice_by_any_handle(lake, key, rows):
    first, stale = lake.create(key=key), lake.load(key=key)
    change = change_for(first, rows)
    first.commit(change)
    for table in (stale, first, lake.load(key=key)):
        with pytest.raises(CommitConflict):
            table.commit(change)
    assert lake.query() == rows


def test_maintenance_does_not_carry_a_writer_into_a_rebuilt_table(lake):
    stale = lake.create()
    for n in range(8):
        commit(stale, orders([n]))
    stale.upkeep()
    change = change_for(stale, orders([9]))
    lake.load().replace(ORDERS, Layout(), "again")
    stale._handle.update_incremental()  # As OPTIMIZE and VACUUM do when they end.
    with pytest.raises(CommitConflict):
        stale.commit(change)
    assert lake.query() == []


def test_a_rebuild_that_is_cut_short_does_not_pass_for_a_full_table(lake, monkeypatch):
    commit(lake.create(partition_by=by("note")), orders([1]))
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr("deltalake.table.TableAlterer.set_table_properties")
        lake.load().replace(ORDERS, Layout(), "again")
    with pytest.raises(TableUnusable, match="rolled back"):
        lake.load().offsets(SOURCE, 1)

    table = lake.load()
    table.replace(ORDERS, Layout(), "again")
    commit(table, orders([2]), source="second")
    assert (lake.ids(), lake.load().partition_columns) == ([2], [])


def test_a_merge_takes_any_column_name(lake):
    names = ['a`b"; DROP TABLE x', "A.b", "it's", "back\\slash", "select", "żółć", "source", "x--y"]
    key = tuple(names[:2])
    fields = [pa.field(name, pa.string(), name not in key) for name in names]
    table = lake.create(schema_of(*fields), key=key)

    def row(first, value):
        return dict(zip(names, [first, "k", *[value] * 6], strict=True))

    commit(table, [row("1", "old"), row("2", "old"), row("3", "old")])
    commit(table, [row("2", "new"), row("4", None)], [dict(zip(key, "3k", strict=True))])
    assert lake.query() == [row("1", "old"), row("2", "new"), row("4", None)]
    assert table.lookup(pa.table({key[0]: ["2"], key[1]: ["k"]}))["select"].to_pylist() == ["new"]


def test_a_keyed_table_holds_what_a_dict_would(lake):
    table, model, chance = lake.create(key=("id",), partition_by=by("note")), {}, random.Random(1)
    for _ in range(6):
        ids = chance.sample(range(100), 30)
        rows = [{"id": n, "note": chance.choice(["a", "../b %", None])} for n in ids[:20]]
        commit(table, rows, [{"id": n} for n in ids[20:]])
        model = {n: row for n, row in model.items() if n not in ids} | {r["id"]: r for r in rows}
    assert lake.query() == list(model.values())

    before = table.offsets(SOURCE, 1)[0]
    commit(table, deletes=[{"id": -1}])
    assert lake.load().offsets(SOURCE, 1) == {0: before + 1}
    assert len(lake.query()) == len(model)


def test_every_type_is_read_back_exactly(lake):
    values = {
        "flag": (pa.bool_(), True),
        "small": (pa.int32(), -(2**31)),
        "single": (pa.float32(), 1.5),
        "money": (pa.decimal128(38, 3), Decimal("-12345678901234567890123456789012345.001")),
        "day": (pa.date32(), date(1969, 12, 31)),
        "local": (pa.timestamp("us"), datetime.fromisoformat("9999-12-31T23:59:59.999999")),
        "instant": (pa.timestamp("us", "UTC"), datetime(2026, 3, 1, 0, 0, 0, 1, UTC)),
        "bytes": (pa.binary(), b"\xff\x00"),
        "items": (pa.list_(pa.struct([("a b", pa.string())])), [{"a b": "x"}, None]),
        "by_name": (pa.map_(pa.string(), pa.int64()), {"k": None}),
    }
    schema = schema_of(pa.field("id", pa.int64(), False), *((n, v[0]) for n, v in values.items()))
    table = lake.create(schema, key=("id",))
    assert lake.load().schema == schema
    full = {"id": 1, **{name: value for name, (_, value) in values.items()}}
    commit(table, [full])
    commit(table, [{"id": 2}, {"id": 3}])
    commit(table, deletes=[{"id": 3}])
    assert lake.query() == [full, {**dict.fromkeys(values), "id": 2}]


def test_columns_are_added_relaxed_and_widened(lake):
    points = pa.list_(pa.struct([("x", pa.float32())]))
    schema = schema_of(pa.field("id", pa.int32(), False), ("note", pa.string()), ("points", points))
    table = lake.create(schema, partition_by=by("note"))
    commit(table, [{"id": 1, "note": "a", "points": [{"x": 0.5}]}])
    files = lake.live()
    growth = [
        sink.AddColumn((), pa.field("at", pa.timestamp("us"))),
        sink.AddColumn(("points", "element"), pa.field("y", pa.string())),
        sink.RelaxColumn(("id",)),
    ]
    table.evolve(growth, None)
    assert lake.live() == files
    commit(table, [{"points": [{"y": "new"}]}])

    wider = [
        sink.WidenColumn(("id",), pa.int64()),
        sink.WidenColumn(("points", "element", "x"), pa.float64()),
    ]
    table.evolve(wider, None)
    commit(table, [{"id": 2**40, "points": [{"x": 0.1}]}])
    assert lake.query("id, note, points") == [
        {"id": 1, "note": "a", "points": [{"x": 0.5, "y": None}]},
        {"id": None, "note": None, "points": [{"x": None, "y": "new"}]},
        {"id": 2**40, "note": None, "points": [{"x": 0.1, "y": None}]},
    ]
    again = lake.load()
    assert (again.claim, again.offsets(SOURCE, 1), again.schema.names[-1]) == (
        "claim",
        {0: 3},
        "at",
    )


@pytest.mark.parametrize("key", [(), ("id",)])
def test_compression_and_file_size_follow_the_policy(lake, key):
    lake.create(key=key)
    for n, codec in enumerate([*Compression, None]):
        before = lake.live()
        commit(lake.arranged(key=key, compression=codec), orders([-1 - n]))
        (file,) = lake.live() - before
        stored = pq.read_metadata(file).row_group(0).column(0).compression
        assert stored.removesuffix("_RAW") == (codec or "ZSTD")

    before, chance = lake.live(), random.Random(1)
    notes = [chance.randbytes(30).hex() for _ in range(60_000)]
    table = lake.arranged(key=key, target_file_size_bytes=1_000_000)
    commit(table, {"id": range(60_000), "note": notes})
    sizes = [file.stat().st_size for file in lake.live() - before]
    assert len(sizes) > 1 and max(sizes) < 2_000_000
    assert lake.arranged(key=key).properties["delta.targetFileSize"] == str(256 * 2**20)


def test_partitioning_changes_only_by_a_rebuild(lake):
    commit(lake.create(partition_by=by("note")), orders([1], "a"))
    assert [path.parent.name for path in lake.live()] == ["note=a"]
    for partitions in ((), by("id")):
        with pytest.raises(TableUnusable, match=r"table\.partitionBy.*rebuildToken"):
            lake.arranged(partition_by=partitions)

    table = lake.load()
    table.replace(ORDERS, Layout(partition_by=by("__partition")), "again")
    commit(table, orders([2]), source="second")
    assert (lake.ids(), lake.load().claim) == ([2], "again")
    assert [path.parent.name for path in lake.live()] == ["__partition=0"]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (pa.bool_(), [True, False]),
        (pa.int64(), [-(2**63), 2**63 - 1]),
        (pa.decimal128(5, 2), [Decimal("-0.05"), Decimal("-1.50"), Decimal("100.00")]),
        (pa.date32(), [date(1, 1, 1), date(9999, 12, 31)]),
        (pa.timestamp("us"), [datetime.fromisoformat("1969-12-31T23:59:59.000001")]),
        (pa.timestamp("us", "UTC"), [datetime(2026, 3, 1, 0, 0, 0, 1, UTC)]),
        (pa.string(), [" a+b=c%2F", "null", "ż\n'\\", ".."]),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_partition_values_come_back_exactly(lake, kind, values):
    table = lake.create(schema_of(("p", kind)), partition_by=by("p"))
    commit(table, {"p": [*values, None]})
    assert [row["p"] for row in lake.query()] == [*values, None]
    assert table.newest(9)["p"].to_pylist()[::-1] == [*values, None]
    table.upkeep()


@pytest.mark.parametrize("column", ["../x", "blob", "missing"])
def test_a_column_that_cannot_name_a_folder_is_refused(lake, column):
    with pytest.raises(TableUnusable, match=r"table\.partitionBy"):
        lake.create(
            schema_of(("../x", pa.string()), ("blob", pa.binary())), partition_by=by(column)
        )


def test_a_name_cannot_leave_the_warehouse(lake):
    with pytest.raises(TableUnusable, match="cannot be part of a table's name"):
        lake.sink.create(TableIdentifier(namespace="..", name="wal"), ORDERS, Layout(), "claim")


def test_catalog_properties_are_set_and_may_not_expire_offsets(lake):
    lake.restarted({"team": "a"}).create()
    lake.restarted({"team": "b"}).arranged()
    assert lake.theirs().metadata().configuration["team"] == "b"
    with pytest.raises(TableUnusable, match="would expire its offsets"):
        lake.restarted({"delta.setTransactionRetentionDuration": "interval 1 day"}).arranged()


def test_maintenance_merges_checkpoints_and_vacuums(lake):
    table = lake.create(snapshot_retention_ms=0)
    for n in range(20):
        commit(table, orders([n]))
        table.upkeep()
    assert len(lake.live()) < 8
    assert len(lake.on_disk()) < 20
    assert list(lake.folder.glob("_delta_log/*.checkpoint.parquet"))

    # Once the files and the log are old, a sweep leaves only what the table needs.
    stray = lake.folder / "part-left-by-a-failed-commit.parquet"
    stray.write_bytes(b"")
    lake.restarted().load(snapshot_retention_ms=0).upkeep()
    assert stray.exists()
    lake.age(days=3)
    lake.restarted().load(snapshot_retention_ms=0).upkeep()
    assert lake.on_disk() == lake.live()
    assert not lake.entry(1).exists()
    assert (lake.ids(), lake.load().offsets(SOURCE, 1)) == (list(range(20)), {0: 20})


def test_replaced_files_stay_for_the_snapshot_retention(lake):
    table = lake.create(key=("id",))
    commit(table, orders([1], "old"))
    commit(table, orders([1], "new"))
    table.upkeep()
    earlier = deltalake.DeltaTable(lake.folder, version=1)
    assert pa.table(earlier.scan())["note"].to_pylist() == ["old"]


def test_old_rows_expire_and_the_newest_are_shown(lake):
    table = lake.create(row_retention_ms=10 * DAY_MS)
    assert table.newest(2).num_rows == 0
    table.upkeep()
    for ages in ([30, 20], [15, 1], [2, 5]):
        commit(table, {"id": ages, "__timestamp": [days_ago(age) for age in ages]})
    assert table.newest(2)["id"].to_pylist() == [1, 2]
    assert table.newest(99)["id"].to_pylist() == [1, 2, 5, 15, 20, 30]
    assert table.rows_before(int(days_ago(15).timestamp() * 1000)) == 2
    table.upkeep()
    assert lake.ids() == [1, 2, 5]


def test_a_restore_stops_the_table_until_it_is_undone(lake):
    table = lake.create(snapshot_retention_ms=0)
    commit(table, orders([1]))
    commit(table, orders([2]))
    lake.theirs().restore(1)
    with pytest.raises(TableUnusable, match=r"rolled back.*restore version 2"):
        lake.load().offsets(SOURCE, 1)
    lake.load().upkeep()

    lake.theirs().restore(2)
    assert (lake.load().offsets(SOURCE, 1), lake.ids()) == ({0: 2}, [1, 2])
    lake.theirs().restore(3)
    with pytest.raises(TableUnusable, match="rolled back"):
        lake.load().offsets(SOURCE, 1)
    table = lake.load()
    table.replace(ORDERS, Layout(), "again")
    assert table.offsets("second", 1) == {}


def test_another_writers_table_is_adopted_as_it_is(lake, tmp_path):
    rows = change_for(DeltaFolder(tmp_path / "other").create(), orders([1], "a")).rows
    deltalake.write_deltalake(lake.folder, rows, partition_by="note")
    table = lake.load()
    assert table.claim is None
    table.set_claim("ours")
    table.arrange()
    commit(table, orders([2, 3], "b"))
    assert sorted(lake.ids()) == [1, 2, 3]
    assert {path.parent.name for path in lake.live()} == {"note=a", "note=b"}


def test_a_commit_in_a_folder_is_synced(lake, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino))
    commit(lake.create(partition_by=by("note")), orders([1], "a b%"))
    assert {path.stat().st_ino for path in lake.folder.parent.rglob("*")} <= synced


@pytest.mark.parametrize("keys", ["the cluster's", "its own"])
@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_tables_on_s3(s3, monkeypatch, keys, variable):
    connection, prefix = outside({}, storage=f"{s3.url}/lakestream"), "lakestream/tables/delta"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv(variable, s3.endpoint)
    if keys == "its own":
        monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
        connection, prefix = outside({"warehouse": f"{s3.url}/delta", **keys_of(s3)}), "delta"
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "that of another store")
        monkeypatch.setenv("AWS_SESSION_TOKEN", "that of another store")
    delta, layout = DeltaSink(connection), Layout(key=("id",))
    delta.check()
    table, stale = delta.create(NAME, ORDERS, layout, "claim"), delta.load(NAME, layout)
    commit(table, orders([1, 2], "old"))
    with pytest.raises(CommitConflict):
        commit(stale, orders([3]))
    commit(table, orders([2], "new"))
    assert delta.load(NAME, layout).offsets(SOURCE, 9) == {0: 3}
    assert table._storage.transactions(2, 99) is None
    table.upkeep()

    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    with duck.connect("delta", s3=s3.environment) as db:
        scan = duck.delta_scan(f"{s3.url}/{prefix}/shop/orders")
        assert db.execute(f"SELECT id, note FROM {scan} ORDER BY id").fetchall() == [
            (1, "old"),
            (2, "new"),
        ]


def test_a_store_that_refuses_or_is_silent_is_reported(s3, monkeypatch):
    def check(**values):
        values = {"warehouse": s3.url, **keys_of(s3), **values}
        DeltaSink(outside(values)).check()

    with pytest.raises(SinkUnavailable, match="SignatureDoesNotMatch") as refused:
        check(**{"s3.secret-access-key": "hunter2"})
    assert "hunter2" not in str(refused.value)
    with pytest.raises(SinkUnavailable, match="NoSuchBucket"):
        check(warehouse="s3://no-such-bucket")

    monkeypatch.setattr(storage, "TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(SinkUnavailable):
        check(**{"s3.endpoint": f"http://127.0.0.1:{silent.getsockname()[1]}"})
