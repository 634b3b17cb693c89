"""Each field of a policy, by its effect on an Iceberg table as DuckDB reads it."""

import json
import random
import time
from pathlib import Path

import pytest

from lakestream.api.policy import MaterializationPolicy, TableNaming
from lakestream.api.streams import Namespace
from lakestream.roles.compactor import maintenance_of
from lakestream.roles.gc import apply_retention
from tests.support import duck
from tests.support.harnesses.iceberg import metadata_location
from tests.support.lake import T0, UPSERT, record, values_of
from tests.support.logs import read_all

DAY = 86_400_000


@pytest.fixture(scope="module")
def db():
    return duck.connect()


@pytest.fixture
def table(iceberg, embedded_stores, db):
    class Table:
        def location(self):
            return metadata_location(embedded_stores, iceberg.namespace, "orders")

        def metadata(self):
            return json.loads(Path(self.location().removeprefix("file://")).read_text())

        def files(self):
            query = f"""SELECT file_path FROM iceberg_metadata({duck.literal(self.location())})
                WHERE status != 'DELETED' AND manifest_content = 'DATA'"""
            return [path.removeprefix("file://") for (path,) in db.execute(query).fetchall()]

        def each_file(self, select):
            return [db.execute(select, [path]).fetchall() for path in self.files()]

    return Table()


async def suspended(lake, topic="orders"):
    status = await lake.status(topic)
    assert status.state == "SUSPENDED", status
    return status.message


async def test_catalog_ref_none_and_enabled_false_give_no_table(iceberg):
    await iceberg.add_catalog("nowhere", "NONE")
    config = {"retention.ms": "0"}
    await iceberg.declare(config=config, catalogRef="nowhere")
    await iceberg.declare("off", config=config, enabled=False)
    await iceberg.produce({"id": 1}, topic="off")
    await iceberg.deliver({"id": 1})
    assert (await iceberg.catalog_status("nowhere")).reachable
    for topic in ("orders", "off"):
        assert (await iceberg.rows(topic), await iceberg.status(topic)) == (None, None)
        assert (await iceberg.bounds(topic)).compacted == 1
    await apply_retention(iceberg.engine)
    assert (await iceberg.bounds()).start == 1


async def test_table_naming_and_table_identifier(iceberg):
    naming = TableNaming("raw-${stream.logicalName}", "Analytics")
    baseline = MaterializationPolicy("lake", table_naming=naming)
    await iceberg.declare("Orders.v2")
    await iceberg.declare("other", tableIdentifier={"namespace": "marts", "name": "facts"})
    await iceberg.engine.catalog.edit(
        lambda draft: draft.put_namespace(Namespace(iceberg.namespace, materialization=baseline))
    )
    await iceberg.produce({"id": 1}, topic="Orders.v2")
    await iceberg.deliver({"id": 2}, topic="other")
    assert values_of(iceberg.harness.read("analytics", "raw_orders_v2"), "id") == [1]
    assert values_of(iceberg.harness.read("marts", "facts"), "id") == [2]


async def test_another_table_is_filled_from_the_start_and_the_first_is_left(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"id": 1})
    await iceberg.set_policy(tableIdentifier={"namespace": iceberg.namespace, "name": "moved"})
    await iceberg.deliver({"id": 2})
    assert (await iceberg.column("id"), await iceberg.column("id", table="moved")) == ([1], [1, 2])

    await iceberg.set_policy()
    await iceberg.deliver()
    assert await iceberg.column("id") == [1, 2]


async def test_connection_overrides(iceberg, tmp_path, db):
    connection = {
        "type": "sql",
        "uri": f"sqlite:///{tmp_path}/c.db",
        "warehouse": f"file://{tmp_path}/a",
    }
    await iceberg.add_catalog("sql", "ICEBERG", connection)
    overrides = {"warehouse": f"file://{tmp_path}/finance"}
    await iceberg.declare(catalogRef="sql", connectionOverrides=overrides)
    await iceberg.deliver({"id": 1})
    newest = max((tmp_path / "finance").rglob("*.metadata.json"))
    assert db.execute(f"SELECT id FROM {duck.iceberg_scan(newest)}").fetchall() == [(1,)]
    assert not (tmp_path / "a").exists()


async def test_a_catalog_keeps_a_namespace_to_its_own_tables(iceberg):
    await iceberg.add_catalog("lake", "ICEBERG", access={})
    await iceberg.declare(tableIdentifier={"namespace": "finance", "name": "orders"})
    await iceberg.deliver({"id": 1})
    assert "table namespace finance" in await suspended(iceberg)
    assert iceberg.harness.read("finance", "orders") is None


async def test_a_refused_field_suspends_by_name(iceberg):
    await iceberg.declare(evolution={"narrowType": True, "nullabilityTighten": True})
    await iceberg.deliver({"id": 1})
    message = await suspended(iceberg)
    assert "evolution.narrowType" in message
    assert "evolution.nullabilityTighten" in message
    assert await iceberg.rows() is None


async def test_paused_holds_the_table_and_retention(iceberg):
    await iceberg.declare(config={"retention.ms": "0"})
    await iceberg.deliver({"id": 1})
    await iceberg.set_policy(framework={"paused": True})
    await iceberg.deliver({"id": 2})
    await apply_retention(iceberg.engine)
    status = await iceberg.status()
    assert (status.state, await iceberg.column("id")) == ("PAUSED", [1])
    assert status.message == "retention and key compaction wait for the table"
    assert (await iceberg.bounds()).start == 1

    await iceberg.set_policy(framework={"paused": False})
    await iceberg.deliver()
    await apply_retention(iceberg.engine)
    assert await iceberg.column("id") == [1, 2]
    assert (await iceberg.bounds()).start == 2


async def test_key_compaction_waits_for_a_rebuild_that_cannot_start(iceberg):
    config = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"}
    await iceberg.declare(config=config)
    await iceberg.deliver(*(record({"v": n}, b"same") for n in range(3)))
    await iceberg.set_policy(rebuildToken="1")
    with iceberg.harness.outage():
        await iceberg.deliver()
    await maintenance_of(iceberg.engine).run()
    await iceberg.deliver()
    assert await iceberg.column("v") == [0, 1, 2]

    await maintenance_of(iceberg.engine).run()
    await iceberg.set_policy(rebuildToken="2", allowRowLoss="2")
    await iceberg.deliver()
    assert await iceberg.column("v") == [2]
    assert (await iceberg.status()).missed == 0


async def test_an_explicit_deletion_wins_and_the_gap_is_reported(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"id": 0})
    await iceberg.produce(*({"id": n} for n in range(1, 5)))
    await iceberg.engine.logs.trim(iceberg.stream().log_ids[0], 3)
    await iceberg.deliver()
    status = await iceberg.status()
    assert await iceberg.column("id") == [0, 3, 4]
    assert (status.state, status.missed) == ("RUNNING", 2)
    assert status.message.startswith("offsets 1 to 2 of partition 0 were deleted")


@pytest.mark.parametrize(
    ("framework", "expected"),
    [
        ({"startPosition": "EARLIEST"}, [0, 1, 2, 3, 4]),
        ({"startPosition": "LATEST"}, [3, 4]),
        ({"startPosition": "OFFSET", "startOffset": 1}, [1, 2, 3, 4]),
        ({"startPosition": "OFFSET", "startOffset": 4}, [4]),
        ({"startPosition": "TIMESTAMP", "startTimestamp": "2026-01-02T13:00:00+01:00"}, [2, 3, 4]),
    ],
)
async def test_start_position(iceberg, framework, expected):
    await iceberg.declare(framework=framework)
    await iceberg.deliver(*(record({"id": n}, at=T0 + n * DAY) for n in range(3)))
    await iceberg.deliver({"id": 3}, {"id": 4})
    assert await iceberg.column("id") == expected


async def test_start_position_counts_only_while_the_table_holds_no_offsets(iceberg):
    await iceberg.declare(framework={"startPosition": "LATEST"})
    await iceberg.deliver({"id": 0})
    assert (await iceberg.status()).state == "PENDING"
    await iceberg.set_policy()
    await iceberg.deliver({"id": 1})
    await iceberg.set_policy(framework={"startPosition": "LATEST"})
    await iceberg.update(partitions=2)
    await iceberg.produce({"id": 3}, partition=1)
    await iceberg.deliver({"id": 2})
    assert await iceberg.column("id") == [0, 1, 2, 3]


async def test_another_way_to_a_table_keeps_what_it_lacks_until_it_is_opened(iceberg):
    latest = {"startPosition": "LATEST", "commit": {"maxRetries": 0}}
    await iceberg.declare(config={"retention.ms": "0"}, framework=latest)
    await iceberg.deliver()
    await iceberg.deliver({"id": 0})
    await iceberg.produce({"id": 1})
    with iceberg.harness.outage():
        for name in ("second", "third"):
            await iceberg.add_catalog(name, "ICEBERG")
            await iceberg.set_policy(catalogRef=name, framework=latest)
            await iceberg.deliver()
            await apply_retention(iceberg.engine)
            assert (await iceberg.bounds()).start == 1
    await iceberg.deliver({"id": 2})
    await apply_retention(iceberg.engine)
    assert await iceberg.column("id") == [0, 1, 2]
    assert (await iceberg.bounds()).start == 3


async def test_another_way_to_a_table_keeps_its_start_before_the_first_commit(iceberg):
    latest = {"startPosition": "LATEST", "commit": {"maxRetries": 0}}
    await iceberg.declare(config={"retention.ms": "0"}, framework=latest)
    await iceberg.deliver()
    await iceberg.produce({"id": 0})
    with iceberg.harness.outage():
        await iceberg.add_catalog("second", "ICEBERG")
        await iceberg.set_policy(catalogRef="second", framework=latest)
        await iceberg.deliver()
        await apply_retention(iceberg.engine)
    assert (await iceberg.bounds()).start == 0


async def test_retention_waits_while_a_policy_names_a_catalog_that_is_gone(iceberg):
    await iceberg.declare(config={"retention.ms": "0"})
    await iceberg.deliver({"id": 0})
    await iceberg.produce({"id": 1})
    [name] = iceberg.engine.catalog.current.table_catalogs
    await iceberg.engine.catalog.edit(lambda draft: draft.remove_table_catalog(name))
    await apply_retention(iceberg.engine)
    assert (await iceberg.bounds()).start == 1
    await iceberg.set_policy(enabled=False)
    await apply_retention(iceberg.engine)
    assert (await iceberg.bounds()).start == 2


async def test_skip_counts_and_passes(iceberg):
    await iceberg.declare(framework={"errorHandling": {"mode": "SKIP"}})
    await iceberg.deliver(b"bad")
    await iceberg.deliver({"id": 1}, b"bad")
    status = await iceberg.status()
    assert (status.state, status.skipped, status.dead_letters) == ("RUNNING", 2, 0)
    assert (await iceberg.column("id"), await iceberg.rows("orders_dlt")) == ([1], None)


async def test_suspend_stops_before_the_record_until_the_policy_changes(iceberg):
    await iceberg.declare(partitions=2, **UPSERT)
    await iceberg.produce({"id": 1, "v": "a"})
    await iceberg.produce({"id": 2, "v": "b"}, {"v": "no key"}, partition=1)
    await iceberg.deliver({"id": 3, "v": "c", "late": True})
    await iceberg.deliver()
    message = await suspended(iceberg)
    assert message.startswith(
        "stopped at partition 1, offset 1: field id: its column needs a value"
    )
    assert await iceberg.by_id() == {1: "a", 2: "b"}
    assert "late" not in (await iceberg.rows())[0]

    framework = {"writeMode": "UPSERT", "errorHandling": {"mode": "LOG"}}
    await iceberg.set_policy(primaryKey=["id"], framework=framework)
    await iceberg.deliver()
    assert await iceberg.by_id() == {1: "a", 2: "b", 3: "c"}
    assert await iceberg.letters("__partition", "__offset") == [(1, 1)]


async def test_dlq_topic_gets_the_record_and_its_reason(iceberg):
    def queue(topic):
        return {"framework": {"errorHandling": {"mode": "LOG", "dlqTopic": topic}}}

    await iceberg.declare(**queue("failed"))
    await iceberg.deliver({"id": 1}, record(b"bad", b"k", headers=[("h", b"1")]))
    status = await iceberg.status()
    assert (status.state, "dlqTopic" in status.message) == ("DEGRADED", True)

    # Its own bad records go back to the first topic, and must not circle.
    await iceberg.declare("failed", **queue("orders"))
    await iceberg.deliver()
    await iceberg.deliver()
    assert await read_all(iceberg.engine, iceberg.stream("failed").log_ids[0]) == [(0, b"bad")]
    ((key, headers),) = await iceberg.letters("__key", "__headers", table="failed")
    (reason,) = await iceberg.letters("failure_reason")
    assert key == b"k"
    assert {header["name"]: header["value"] for header in headers} == {
        "h": b"1",
        "lakestream.error.reason": reason.encode(),
        "lakestream.error.topic": b"orders",
        "lakestream.error.partition": b"0",
        "lakestream.error.offset": b"1",
    }
    assert (await iceberg.bounds()).end == 2


async def test_batch_size_bounds_each_commit(iceberg, table):
    await iceberg.declare(partitions=2, framework={"commit": {"batchSize": 3}})
    await iceberg.produce(*({"id": n} for n in range(4)))
    await iceberg.deliver(*({"id": n} for n in range(4, 8)), partition=1)
    summaries = [snapshot["summary"] for snapshot in table.metadata()["snapshots"]]
    added = [int(s.get("added-records", 0)) for s in summaries if s["operation"] == "append"]
    assert (added, await iceberg.column("id")) == ([3, 3, 2], list(range(8)))


async def test_a_primary_key_changes_only_with_a_rebuild(iceberg):
    await iceberg.declare(**UPSERT)
    await iceberg.deliver({"id": 1, "v": "a"}, {"id": 1, "v": "b"})
    wider = {**UPSERT, "primaryKey": ["id", "v"]}
    await iceberg.set_policy(**wider)
    await iceberg.deliver(
        {"id": 1, "v": "a"}, {"id": 2, "v": "a"}, record(None, {"v": "a", "id": 2})
    )
    assert (await suspended(iceberg)).startswith("primaryKey: ")

    await iceberg.set_policy(**wider, rebuildToken="wider")
    await iceberg.deliver()
    assert await iceberg.column("__offset", "v") == [(1, "b"), (2, "a")]


async def test_removing_the_rebuild_token_keeps_the_table(iceberg):
    await iceberg.declare(config={"retention.ms": "0"}, rebuildToken="1")
    await iceberg.deliver({"id": 1}, b"bad")
    await apply_retention(iceberg.engine)
    for token in ({}, {"rebuildToken": "1"}):
        await iceberg.set_policy(**token)
        await iceberg.deliver(b"bad")
    assert (await iceberg.column("id"), await iceberg.letters("__offset")) == ([1], [1, 2, 3])


async def test_the_dead_letter_table_is_not_another_streams_to_take(iceberg):
    await iceberg.declare()
    await iceberg.deliver(b"bad")
    await iceberg.declare("orders_dlt", adoptExisting=True)
    await iceberg.deliver({"id": 1}, topic="orders_dlt")
    assert "holds the dead letters of" in await suspended(iceberg, "orders_dlt")


async def test_partition_by(iceberg, table):
    parts = [
        {"column": "__timestamp", "transform": "DAY"},
        {"column": "v", "transform": "TRUNCATE", "parameter": "1"},
    ]
    await iceberg.declare(table={"partitionBy": parts})
    await iceberg.deliver(
        *(record({"v": v}, at=T0 + day * DAY) for day in (0, 1) for v in ("ant", "bee", "ape"))
    )
    groups = table.each_file("SELECT day(__timestamp), v FROM read_parquet(?) ORDER BY v")
    assert sorted(groups) == [
        [(1, "ant"), (1, "ape")],
        [(1, "bee")],
        [(2, "ant"), (2, "ape")],
        [(2, "bee")],
    ]


async def test_a_layout_that_names_no_column_suspends_until_a_record_has_it(iceberg):
    await iceberg.declare(table={"partitionBy": [{"column": "region", "transform": "IDENTITY"}]})
    await iceberg.deliver({"id": 1})
    assert (await suspended(iceberg)).startswith("table.partitionBy: ")
    await iceberg.deliver({"id": 2, "region": "eu"})
    assert await iceberg.column("region") == [None, "eu"]


async def test_sort_by(iceberg, table):
    order = [{"column": "id", "direction": "DESC", "nullsFirst": True}]
    await iceberg.declare(table={"sortBy": order})
    await iceberg.deliver(*({"id": id_} for id_ in (2, None, 3, 1)))
    assert table.each_file("SELECT id FROM read_parquet(?)") == [[(None,), (3,), (2,), (1,)]]


async def test_compression_applies_to_a_live_table(iceberg, table):
    await iceberg.declare()
    await iceberg.deliver({"id": 1})
    await iceberg.set_policy(table={"compression": "GZIP"})
    await iceberg.deliver({"id": 2})
    codecs = table.each_file("SELECT DISTINCT compression FROM parquet_metadata(?)")
    assert sorted(codecs) == [[("GZIP",)], [("ZSTD",)]]


async def test_target_file_size(iceberg, table):
    await iceberg.declare(schema="NONE", table={"targetFileSizeBytes": 1 << 20})
    noise = random.Random(1)
    await iceberg.deliver(*(noise.randbytes(1024) for _ in range(4096)))
    sizes = [Path(path).stat().st_size for path in table.files()]
    assert 3 <= len(sizes) <= 8
    assert max(sizes) < 1.5 * (1 << 20)


@pytest.mark.parametrize("retention", [{"maxSnapshots": 2}, {"snapshotRetentionMs": 0}])
async def test_snapshot_retention(iceberg, table, retention):
    await iceberg.declare(table={"retention": retention})
    for n in range(4):
        await iceberg.deliver({"id": n})
    assert len(table.metadata()["snapshots"]) <= 2
    assert await iceberg.column("id") == [0, 1, 2, 3]


async def test_row_retention(iceberg):
    now = int(time.time() * 1000)
    await iceberg.declare(table={"retention": {"rowRetentionMs": 10 * DAY}})
    await iceberg.deliver(record({"id": 1}, at=now - 30 * DAY), record({"id": 2}, at=now))
    assert await iceberg.column("id") == [2]
