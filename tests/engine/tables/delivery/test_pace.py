"""When a table commits: by its own interval, whatever compaction does."""

import contextlib
from unittest import mock

import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from lakestream.api.policy import Commit, Framework, MaterializationPolicy
from lakestream.api.streams import Namespace
from lakestream.metadata.log import rows as logs
from lakestream.metadata.schema import log_index
from lakestream.roles.compactor import materializer_of, running_compactor
from lakestream.roles.settings import CompactorSettings
from lakestream.tables.delivery import commit_loop
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from lakestream.tables.state import Progress
from lakestream.tables.status import lag_seconds
from tests.support.scheduling import step_until_idle
from tests.support.waiting import eventually

HOURLY = {"commit": {"interval": "1h"}}
STANDARD = {"lakestream.profile": "Standard"}


async def deliver(lake, *values, materializer=None, **where):
    """`Lake.deliver` without compaction."""
    if values:
        await lake.produce(*values, **where)
    await step_until_idle(lake.engine, materializer or lake.materializer)


@contextlib.contextmanager
def later(lake, seconds):
    clock = lake.engine.clock
    with mock.patch.object(clock, "now_ms", lambda now=clock.now_ms: now() + seconds * 1000):
        yield


async def test_a_table_takes_records_that_are_not_compacted(iceberg):
    await iceberg.declare(partitions=2, config=STANDARD)
    await deliver(iceberg, {"id": 1})
    await iceberg.update(config={"lakestream.profile": "LowLatency"})
    await deliver(iceberg, {"id": 2})
    bounds = await iceberg.bounds()
    assert (bounds.compacted, bounds.materialized) == (0, 2)
    with mock.patch.object(logs, "set_materialized", side_effect=logs.set_materialized) as saves:
        await iceberg.deliver({"id": 3})
    assert await iceberg.column("id") == [1, 2, 3]
    moved = [call.args[1] for call in saves.call_args_list if call.args[1]]
    assert moved == [{iceberg.stream().log_ids[0]: 3}]


async def test_the_interval_holds_for_every_compactor_and_is_no_lag(iceberg):
    await iceberg.declare(framework=HOURLY)
    await iceberg.deliver({"id": 1})
    assert await iceberg.column("id") == [1]
    other = materializer_of(iceberg.engine, iceberg.registry, 1, iceberg.secrets)
    await iceberg.produce({"id": 2})
    older = log_index.update().values(first_append_time=log_index.c.first_append_time - 1_800_000)
    await iceberg.engine.metadata.write(lambda c: c.execute(older), watermark=False)
    async with contextlib.aclosing(other):
        with later(iceberg, 3500), mock.patch.object(IcebergSink, "load") as load:
            await iceberg.deliver()
            await deliver(iceberg, materializer=other)
        assert not load.called
        status = await iceberg.status()
        assert (status.state, status.lag_seconds) == ("RUNNING", 0)
        assert REGISTRY.get_sample_value("lakestream_table_lag_seconds", {"catalog": "lake"}) == 0
        with later(iceberg, 3601):
            await deliver(iceberg, materializer=other)
            await iceberg.deliver({"id": 3})
    assert await iceberg.column("id") == [1, 2]


async def test_the_interval_holds_after_a_crash_that_follows_a_commit(iceberg):
    def crashing(*args, commit=ClaimedTable.commit):
        commit(*args)
        raise OSError

    await iceberg.declare(framework=HOURLY)
    with mock.patch.object(ClaimedTable, "commit", crashing):
        await deliver(iceberg, {"id": 1})
    await deliver(iceberg, {"id": 2})
    assert await iceberg.column("id") == [1]


async def test_an_edit_takes_effect_at_once_and_keeps_the_table(iceberg):
    baseline = MaterializationPolicy("lake", framework=Framework(commit=Commit(interval="1h")))
    namespace = Namespace(iceberg.namespace, {}, baseline)
    await iceberg.declare(framework={"commit": {"maxRetries": 1}})
    await iceberg.engine.catalog.edit(lambda draft: draft.put_namespace(namespace))
    await deliver(iceberg, {"id": 1})
    await iceberg.set_policy(framework={"commit": {"interval": "30m"}})
    with mock.patch.object(ClaimedTable, "commit") as commit:
        await deliver(iceberg, {"id": 2})
        await iceberg.set_policy()
        with later(iceberg, 1900):
            await deliver(iceberg)
    assert not commit.called
    await iceberg.set_policy(framework={"commit": {"interval": "1ms"}})
    with mock.patch.object(ClaimedTable, "_next_generation") as rebuilt:
        await deliver(iceberg)
    assert (await iceberg.column("id"), rebuilt.called) == ([1, 2], False)


async def test_a_shorter_interval_holds_for_a_compactor_that_did_not_apply_the_edit(iceberg):
    await iceberg.declare(framework=HOURLY)
    await deliver(iceberg, {"id": 1})
    await iceberg.set_policy(framework={"commit": {"interval": "1ms"}})
    other = materializer_of(iceberg.engine, iceberg.registry, 1, iceberg.secrets)
    async with contextlib.aclosing(other):
        await deliver(iceberg, materializer=other)
    await deliver(iceberg, {"id": 2})
    assert await iceberg.column("id") == [1, 2]


async def test_the_look_for_new_records_names_no_log_where_nearly_all_have_tables(iceberg):
    await iceberg.declare(partitions=9)
    await iceberg.declare("paused", framework={"paused": True})
    await iceberg.produce({"id": 0}, topic="paused")
    await deliver(iceberg, {"id": 1})
    await iceberg.produce({"id": 2})
    with mock.patch.object(logs, "unmaterialized", side_effect=logs.unmaterialized) as looks:
        await deliver(iceberg)
    assert looks.call_args.args[1] is None
    assert await iceberg.column("id") == [1, 2]


@pytest.mark.parametrize("limit", ["records", "bytes"])
async def test_full_blocks_do_not_wait(iceberg, monkeypatch, limit):
    commit = {"interval": "1h", "batchSize": 3 if limit == "records" else 100}
    if limit == "bytes":
        monkeypatch.setattr(commit_loop, "FULL_BLOCK_BYTES", 3500)
    await iceberg.declare(framework={"commit": commit})
    values = [{"id": n, "text": "x" * 1000} for n in range(8)]
    await deliver(iceberg, values[0])
    await deliver(iceberg, *values[1:3])
    assert await iceberg.column("id") == [0]
    await deliver(iceberg, *values[3:])
    assert await iceberg.column("id") == list(range(7 if limit == "records" else 8))


async def test_a_running_compactor_keeps_each_tables_own_pace(iceberg):
    await iceberg.declare("quick", framework={"commit": {"interval": "10ms"}})
    await iceberg.declare("plain")
    settings = CompactorSettings(interval=600, catalog_secrets=iceberg.secrets)

    async def reach(**offsets):
        async def reached():
            assert {t: (await iceberg.bounds(t)).materialized for t in offsets} == offsets
            return True

        await eventually(reached)

    async with running_compactor(iceberg.engine, settings):
        for count in (1, 2, 3):
            await iceberg.produce({"id": count}, topic="plain")
            await iceberg.produce({"id": count}, topic="quick")
            await reach(quick=count, plain=1)


async def test_an_interval_that_is_no_duration_is_named(iceberg):
    await iceberg.declare(framework={"commit": {"interval": "5 minutes"}})
    await deliver(iceberg, {"id": 1})
    status = await iceberg.status()
    assert status.state == "SUSPENDED"
    assert status.message.startswith("framework.commit.interval: it must be a duration")


def test_lag_begins_when_the_interval_is_over():
    progress = Progress("", "", state="RUNNING", caught_up_ms=10_000, interval_ms=60_000)
    assert [lag_seconds(progress, 15_000, now) for now in (69_000, 75_000)] == [0, 5]
    assert lag_seconds(progress, 100_000, 103_000) == 3
    assert lag_seconds(replace(progress, state="DEGRADED"), 15_000, 69_000) == 54


async def test_a_lost_object_stops_its_partition_and_is_named(iceberg):
    await iceberg.declare(partitions=2, config=STANDARD, framework={"commit": {"maxRetries": 0}})
    await iceberg.produce({"id": 1})
    [entry] = await iceberg.engine.logs.entries(iceberg.stream().log_ids[0])
    await iceberg.engine.objects.delete([entry.key])
    await deliver(iceberg, {"id": 2}, partition=1)
    status = await iceberg.status()
    assert (status.state, await iceberg.column("id")) == ("DEGRADED", [2])
    assert entry.key in status.message


async def test_a_table_that_is_ahead_of_its_restored_log_says_so(iceberg):
    await iceberg.declare()
    await deliver(iceberg, {"id": 1}, {"id": 2}, {"id": 3})

    def restore(connection):
        connection.execute(log_index.delete())
        rows = logs.lock(connection, iceberg.stream().log_ids).values()
        empty = [row._replace(end_offset=0, materialized_offset=0) for row in rows]
        logs.save(connection, empty, "end_offset", "materialized_offset")

    await iceberg.engine.metadata.write(restore, watermark=False)
    await deliver(iceberg, {"id": 4})
    assert "passes over new records below offset 3" in (await iceberg.status()).message
    assert await iceberg.column("id") == [1, 2, 3]
