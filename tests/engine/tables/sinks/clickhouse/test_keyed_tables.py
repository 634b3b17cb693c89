"""Under FINAL, a keyed table never shows a row that was replaced or deleted."""

import time
from unittest import mock

import pytest

from lakestream.tables.sinks.clickhouse import server as clickhouse_server
from lakestream.tables.sinks.clickhouse.ddl import time_to_live
from lakestream.tables.sinks.clickhouse.server import Server
from lakestream.tables.toolkit.maintenance import MaintenanceSchedule
from tests.support.clickhouse import problem
from tests.support.lake import UPSERT, record

DAY = 86_400_000
BY_REGION = {"partitionBy": [{"column": "region", "transform": "IDENTITY"}]}
BY_DAY = {"partitionBy": [{"column": "__timestamp", "transform": "DAY"}]}
A_MONTH = {"retention": {"rowRetentionMs": 30 * DAY}}


def aged(days, value, key=None):
    return record(value, key, round(time.time() * 1000) - days * DAY)


@pytest.fixture
def maintenance_is_due():
    with mock.patch.object(MaintenanceSchedule, "is_due", return_value=True):
        yield


@pytest.mark.parametrize("layout", [{}, BY_DAY], ids=["whole", "by day"])
async def test_an_expired_change_does_not_bring_back_what_it_replaced(
    lake, sql, maintenance_is_due, layout
):
    await lake.declare(**UPSERT, table=layout | A_MONTH)
    await lake.deliver(*(aged(1, {"id": n, "v": "first"}) for n in range(1, 5)))
    await lake.deliver(
        aged(60, {"id": 1, "v": "late"}), aged(60, None, b"2"), aged(60, {"id": 3, "v": "late"})
    )
    await lake.deliver(aged(0, {"id": 3, "v": "last"}))
    await sql("OPTIMIZE TABLE $db.orders")
    assert (await problem(lake), await lake.by_id()) == (("RUNNING", ""), {3: "last", 4: "first"})
    assert await sql("SELECT id FROM $db.orders ORDER BY id") == [[3], [4]]


async def test_nor_does_it_for_a_user_whose_profile_sets_final(lake, maintenance_is_due):
    with mock.patch.object(
        clickhouse_server, "_SETTINGS", {"final": 1} | clickhouse_server._SETTINGS
    ):
        await lake.declare(**UPSERT, table=BY_DAY | A_MONTH)
        await lake.deliver(aged(1, {"id": 1, "v": "first"}), aged(1, {"id": 2, "v": "first"}))
        await lake.deliver(aged(60, {"id": 1, "v": "late"}))
        assert await lake.by_id() == {2: "first"}
        await lake.deliver(aged(0, None, b"2"))
        await lake.deliver(aged(0, {"id": 3, "v": "new"}))
    assert (await problem(lake), await lake.by_id()) == (("RUNNING", ""), {3: "new"})


async def test_nor_does_an_expiry_that_is_cut_short(lake, maintenance_is_due):
    await lake.declare(**UPSERT, table=BY_DAY | A_MONTH)
    await lake.deliver(aged(1, {"id": 1, "v": "first"}))
    execute, deletions = Server.execute, []

    def failing(server, statement, **settings):
        deletions.extend([statement] if " DELETE " in statement else [])
        assert len(deletions) < 2, "cut short"
        execute(server, statement, **settings)

    with mock.patch.object(Server, "execute", failing):
        await lake.deliver(aged(60, {"id": 1, "v": "late"}))
    assert ("cut short" in (await problem(lake))[1], await lake.by_id()) == (True, {1: "late"})
    await lake.deliver(aged(0, {"id": 2, "v": "new"}))
    assert await lake.by_id() == {2: "new"}


async def test_a_keyed_table_of_the_first_release_loses_its_ttl(lake, sql, maintenance_is_due):
    await lake.declare(**UPSERT, table=BY_DAY | A_MONTH)
    await lake.deliver(aged(1, {"id": 1, "v": "first"}))
    await sql(f"ALTER TABLE $db.orders MODIFY {time_to_live(30 * DAY)}")
    await lake.deliver(aged(60, {"id": 1, "v": "late"}))
    ((engine,),) = await sql(
        "SELECT engine_full FROM system.tables WHERE database = '$db' AND name = 'orders'"
    )
    assert (" TTL " in engine, await lake.by_id()) == (False, {})


async def test_an_older_server_gets_only_partitions_of_the_key(lake):
    """tests/ecosystem/clickhouse runs the older engine itself."""
    older = mock.patch.object(Server, "version", (25, 8), create=True)
    await lake.declare(**UPSERT, table=BY_REGION)
    with older:
        await lake.deliver({"id": 1, "region": "eu"})
    state, message = await problem(lake)
    assert (state, await lake.rows()) == ("SUSPENDED", None)
    assert message.startswith("table.partitionBy: 'region' is not in the primaryKey")

    await lake.deliver()
    with older:
        await lake.deliver({"id": 1, "region": "us"})
        assert await problem(lake) == (state, message)
        await lake.set_policy(**UPSERT, table=BY_REGION, rebuildToken="1")
        await lake.deliver()
        assert (await problem(lake), await lake.by_id("region")) == ((state, message), {1: "eu"})

        by_key = {"partitionBy": [{"column": "id", "transform": "BUCKET", "parameter": "4"}]}
        await lake.set_policy(**UPSERT, table=by_key, rebuildToken="1")
        await lake.deliver()
    assert (await problem(lake), await lake.by_id("region")) == (("RUNNING", ""), {1: "us"})
