"""A rebuild that the log cannot refill is refused, unless `allowRowLoss` names its token."""

import asyncio

import pytest

from lakestream.roles.compactor import maintenance_of, sinks_of
from lakestream.roles.gc import apply_retention
from lakestream.tables.sink import Layout
from tests.support.lake import T0, UPSERT, record

EXPIRING = {"retention.ms": "0"}
COMPACTED = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"}


async def refusal(lake, topic="orders"):
    status = await lake.status(topic)
    assert (status.state, status.rebuild_refused) == ("SUSPENDED", True), status
    return status.message


async def test_a_rebuild_of_an_expired_log_needs_its_token_allowed(lake):
    await lake.declare(partitions=2, config=EXPIRING)
    await lake.produce({"id": 3}, partition=1)
    await lake.deliver({"id": 1}, {"id": 2}, b"bad")
    await apply_retention(lake.engine)
    for allowed in ({}, {"allowRowLoss": "another"}):
        await lake.set_policy(**UPSERT, rebuildToken="keyed", **allowed)
        await lake.deliver({"id": 4})
        message = await refusal(lake)
        assert "offsets 0 to 2 of partition 0, offsets 0 to 0 of partition 1" in message
        assert "allowRowLoss: 'keyed'" in message
        assert (await lake.column("id"), await lake.letters("__offset")) == ([1, 2, 3], [2])

    await lake.set_policy(**UPSERT, rebuildToken="keyed", allowRowLoss="keyed")
    await lake.deliver()
    assert (await lake.column("id"), await lake.letters("__offset")) == ([4], [])
    await lake.set_policy(**UPSERT, rebuildToken="again")
    await lake.deliver()
    assert (await lake.column("id"), (await lake.status()).state) == ([4], "RUNNING")


@pytest.mark.parametrize("before", [{}, {"rebuildToken": "1"}])
@pytest.mark.parametrize("start", ["EARLIEST", "LATEST"])
async def test_taking_the_token_back_lets_the_table_go_on(iceberg, before, start):
    framework = {"framework": {"startPosition": start}}
    await iceberg.declare(config=EXPIRING, **framework, **before)
    await iceberg.deliver()
    await iceberg.deliver({"id": 1}, b"bad")
    await apply_retention(iceberg.engine)
    await iceberg.produce({"id": 2})
    for token in ("2", "3"):
        await iceberg.set_policy(**framework, rebuildToken=token)
        await iceberg.deliver()
        await apply_retention(iceberg.engine)
        await refusal(iceberg)
    await iceberg.set_policy(**framework, **before)
    await iceberg.deliver()
    status = await iceberg.status()
    assert (await iceberg.column("id"), status.state, status.dead_letters) == ([1, 2], "RUNNING", 1)


async def test_a_start_of_latest_does_not_empty_a_table_unasked(iceberg):
    latest = {"framework": {"startPosition": "LATEST"}}
    await iceberg.declare(**latest)
    await iceberg.deliver({"id": 0})
    await iceberg.deliver({"id": 1})
    await iceberg.set_policy(**latest, rebuildToken="1")
    await iceberg.deliver()
    assert "LATEST passes over offsets 1 to 1 of partition 0" in await refusal(iceberg)

    await iceberg.engine.logs.trim(iceberg.stream().log_ids[0], 1)
    await iceberg.set_policy(rebuildToken="1")
    await iceberg.deliver()
    assert (await iceberg.column("id"), (await iceberg.status()).state) == ([1], "RUNNING")


@pytest.mark.parametrize(
    ("policy", "rows", "refused"),
    [({}, [1, 2], True), (UPSERT, [1, 2], True), (UPSERT | {"primaryKey": ["__key"]}, [2], False)],
)
async def test_key_compaction_spares_only_a_table_keyed_as_the_log_is(
    iceberg, policy, rows, refused
):
    await iceberg.declare(config=COMPACTED, **policy)
    await iceberg.deliver(*(record({"id": n}, b"customer") for n in (1, 2)))
    await maintenance_of(iceberg.engine).run()
    await iceberg.set_policy(**policy, rebuildToken="1")
    await iceberg.deliver()
    assert (await iceberg.column("id"), (await iceberg.status()).rebuild_refused) == (rows, refused)


@pytest.mark.parametrize(
    "start", [{"startPosition": "LATEST"}, {"startPosition": "OFFSET", "startOffset": 1}]
)
async def test_only_a_start_that_comes_with_the_token_may_pass_over_rows(iceberg, start):
    await iceberg.declare()
    await iceberg.deliver({"id": 0})
    await iceberg.set_policy(framework=start)
    await iceberg.deliver()
    await iceberg.set_policy(framework=start, rebuildToken="1")
    await iceberg.deliver()
    assert "passes over offsets 0 to 0" in await refusal(iceberg)

    await iceberg.set_policy()
    await iceberg.deliver()
    await iceberg.set_policy(framework=start, rebuildToken="1")
    await iceberg.deliver()
    await iceberg.deliver({"id": 1})
    assert await iceberg.column("id") == [1]


async def test_the_rows_of_an_earlier_topic_are_kept(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"id": 1})
    await iceberg.drop()
    await iceberg.declare(rebuildToken="1")
    await iceberg.deliver({"id": 2})
    assert "an earlier topic" in await refusal(iceberg)
    await iceberg.set_policy()
    await iceberg.deliver()
    assert sorted(await iceberg.column("id")) == [1, 2]


async def test_the_rows_of_an_adopted_table_are_kept(iceberg):
    await iceberg.declare("first")
    await iceberg.deliver({"id": 1}, topic="first")
    await iceberg.drop("first")
    table = {"tableIdentifier": {"namespace": iceberg.namespace, "name": "first"}}
    await iceberg.declare(**table, adoptExisting=True)
    await iceberg.deliver({"id": 2})
    await iceberg.set_policy(**table, rebuildToken="1")
    await iceberg.deliver()
    assert "was adopted" in await refusal(iceberg)
    assert sorted(await iceberg.column("id", table="first")) == [1, 2]


async def test_dead_letters_whose_records_have_expired_are_kept(iceberg):
    await iceberg.declare(config=EXPIRING)
    await iceberg.deliver(b"bad")
    await apply_retention(iceberg.engine)
    await iceberg.set_policy(rebuildToken="1")
    await iceberg.deliver()
    assert "orders_dlt" in await refusal(iceberg)
    assert await iceberg.letters("payload") == [b"bad"]


async def test_a_sink_counts_the_rows_that_a_retention_would_delete(lake):
    await lake.declare(**UPSERT)
    await lake.deliver(*(record({"id": n}, at=T0 + n) for n in range(5)))
    await lake.deliver(record({"id": 0}, at=T0 + 9))
    sinks = sinks_of(lake.engine, lake.secrets)
    table = lake.engine.catalog.current.resolve(lake.stream())
    async with sinks.using(table.catalog, None) as sink:
        loaded = await asyncio.to_thread(sink.load, table.table, Layout(key=("id",)))
        counts = [await asyncio.to_thread(loaded.rows_before, T0 + n) for n in (0, 3, 10)]
    await sinks.close()
    assert counts == [0, 2, 5]
