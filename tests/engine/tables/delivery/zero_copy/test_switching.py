"""Turning `zeroCopy` on and off, rebuilding, and what a zero-copy table refuses while it runs."""

import asyncio

import pytest

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import Layout, TableUnusable
from tests.support.lake import record
from tests.support.zero_copy import ONE_SNAPSHOT


async def assert_suspended(zero, *words, topic="orders"):
    status = await zero.status(topic)
    assert status.state == "SUSPENDED"
    assert all(word in status.message for word in words), status.message


async def test_a_copy_becomes_a_zero_copy_table_only_by_a_rebuild(zero):
    await zero.declare_zero_copy(zeroCopy=False, table=ONE_SNAPSHOT)
    await zero.add(0, 1)
    await zero.set_policy(zeroCopy=True, table=ONE_SNAPSHOT)
    await zero.add(2)
    await assert_suspended(zero, "zeroCopy: ", "is a copy of the records", "rebuildToken")
    assert await zero.query("SELECT id FROM t ORDER BY id") == [(0,), (1,)]

    await zero.set_policy(zeroCopy=True, rebuildToken="a", table=ONE_SNAPSHOT)
    await zero.deliver()
    assert await zero.ids() == [0, 1, 2]
    assert (await zero.table()).scan().to_arrow().num_rows == 3
    assert await zero.stored_files() == await zero.indexed_files()


async def test_a_zero_copy_table_becomes_a_copy_only_by_a_rebuild_that_may_lose_rows(zero):
    await zero.declare_zero_copy()
    await zero.add(0, 1)
    await zero.add(2)
    snapshot = (await zero.table()).current_snapshot().snapshot_id
    await zero.delete_records(2)
    await zero.set_policy()
    await zero.add(3)
    await assert_suspended(zero, "zeroCopy: ", "is the stream's own files", "rebuildToken")
    await zero.set_policy(zeroCopy=True)
    await zero.deliver()
    assert await zero.ids() == [0, 1, 2, 3]

    await zero.set_policy(rebuildToken="a")
    await zero.deliver()
    await assert_suspended(zero, "would lose rows", "offsets 0 to 1")
    await zero.set_policy(rebuildToken="a", allowRowLoss="a")
    await zero.deliver()
    await zero.collect()
    assert await zero.query("SELECT id FROM t ORDER BY id") == [(2,), (3,)]
    earlier = (await zero.table()).scan(snapshot_id=snapshot).to_arrow()
    assert sorted(earlier["offset"].to_pylist()) == [0, 1, 2]

    await zero.set_policy(rebuildToken="a", table=ONE_SNAPSHOT)
    await zero.upkeep()
    assert await zero.pinned_files() == []


async def test_a_rebuild_takes_the_same_files_again(zero):
    await zero.declare_zero_copy(table=ONE_SNAPSHOT)
    await zero.add(0, 1)
    await zero.set_policy(zeroCopy=True, rebuildToken="a", table=ONE_SNAPSHOT)
    await zero.deliver()
    await zero.delete_records(2)
    await zero.collect()
    assert await zero.ids() == [0, 1]

    # With nothing left in the log, this is how a table gives all its files back.
    await zero.set_policy(zeroCopy=True, rebuildToken="b", allowRowLoss="b", table=ONE_SNAPSHOT)
    await zero.deliver()
    await zero.upkeep()
    await zero.collect()
    assert await zero.ids() == await zero.stored_files() == []
    await zero.add(2)
    assert await zero.ids() == [2]


@pytest.mark.parametrize("first", [True, False])
async def test_no_other_stream_adopts_or_is_adopted(zero, first):
    await zero.declare_zero_copy(zeroCopy=first)
    await zero.add(0)
    before = await zero.location()
    await zero.drop()
    name = {"namespace": zero.namespace, "name": "orders"}
    await zero.declare_zero_copy(
        "other", zeroCopy=not first, adoptExisting=first, tableIdentifier=name
    )
    await zero.add(1, topic="other")
    await assert_suspended(zero, "zeroCopy: ", "another tableIdentifier", topic="other")
    assert await zero.location() == before


async def test_key_compaction_stops_the_table_and_takes_nothing_from_it(zero):
    await zero.declare_zero_copy()
    for n in range(3):
        await zero.deliver(record({"id": n}, key="same"))
    plain = zero.stream().config
    await zero.update(config=plain | {"cleanup.policy": "compact"})
    await zero.deliver(record({"id": 3}, key="same"))
    await assert_suspended(zero, "zeroCopy: ", "cleanup.policy")

    # Without a table, key compaction passes the table's end.
    await zero.set_policy(enabled=False)
    await zero.produce(record({"id": 4}, key="other"))
    await zero.compact()
    await zero.merge()
    assert await zero.replayed() == [3, 4]
    await zero.update(config=plain)
    await zero.set_policy(zeroCopy=True, table=ONE_SNAPSHOT)
    await zero.upkeep()
    await zero.collect()
    assert await zero.ids() == [0, 1, 2, 3, 4]


async def test_a_policy_that_no_operator_has_checked_is_refused_by_name(zero):
    await zero.declare_zero_copy(transform={"drop": ["id"]})
    await zero.add(0)
    await assert_suspended(zero, "transform.drop: a table with zeroCopy")
    assert await zero.location() is None


async def test_the_catalog_itself_keeps_the_files_from_losing_their_pins(zero):
    await zero.declare_zero_copy()
    await zero.add(0)
    name, catalog = TableIdentifier(zero.namespace, "orders"), zero.engine.catalog.current
    async with zero.materializer._sinks.using(catalog.table_catalogs["lake"]) as sink:
        with pytest.raises(TableUnusable, match="zeroCopy"):
            await asyncio.to_thread(lambda: sink.load(name, Layout()).set_claim("another's"))
