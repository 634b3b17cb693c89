"""Rows are not doubled or lost unnoticed, whatever happens to the table or to its address."""

import asyncio
import itertools
import time
from unittest import mock

import pytest

from lakestream.tables.sinks.clickhouse.server import Server
from tests.support.clickhouse import ClickHouse, problem
from tests.support.lake import UPSERT, record
from tests.support.proxy import Proxies, Proxy
from tests.support.stalling import stalled_worker

DAY = 86_400_000
RUNNING = ("RUNNING", "")


def inserts_rows(_, table, *__):
    return table.endswith("`orders`")


async def assert_loss_is_noticed(lake):
    state, message = await problem(lake)
    assert (state, message.startswith("the table was truncated")) == ("SUSPENDED", True)


async def as_the_first_release_left_it(sql):
    for (fence,) in await sql(
        "SELECT name FROM system.columns WHERE database = '$db' AND default_kind = 'EPHEMERAL'"
    ):
        await sql(f"ALTER TABLE $db.orders DROP COLUMN {fence}")
    await sql("ALTER TABLE $db.__lakestream_offsets DROP COLUMN IF EXISTS witness")


@pytest.mark.parametrize("released", [False, True])
async def test_an_insert_that_stalls_across_a_rebuild_adds_nothing(
    lake, sql, embedded_stores, released
):
    await lake.declare()
    await lake.deliver({"id": 1})
    if released:
        await as_the_first_release_left_it(sql)
    await lake.produce({"id": 2})
    async with stalled_worker(lake, embedded_stores, Server, "insert", inserts_rows):
        await lake.set_policy(rebuildToken="1")
        await lake.deliver({"id": 3})
    assert (await problem(lake), await lake.column("id")) == (RUNNING, [1, 2, 3])


@pytest.mark.parametrize(
    ("policy", "more"),
    [({}, {}), (UPSERT, {}), ({}, {"_part": "hides the server's column"})],
    ids=["append", "upsert", "a field named _part"],
)
@pytest.mark.parametrize("when", ["at rest", "before an insert", "after an insert"])
async def test_a_truncate_suspends_the_stream_until_a_rebuild(
    lake, server, sql, policy, more, when
):
    await lake.declare(**policy)
    await lake.deliver({"id": 1, **more})
    truncate, insert = f"TRUNCATE TABLE {lake.namespace}.orders", Server.insert

    def racing(*arguments, **settings):
        if when == "before an insert" and inserts_rows(*arguments):
            server.execute(truncate)
        insert(*arguments, **settings)
        if when == "after an insert" and inserts_rows(*arguments):
            server.execute(truncate)

    if when == "at rest":
        await sql(truncate)
    with mock.patch.object(Server, "insert", racing):
        await lake.deliver({"id": 2})
    await assert_loss_is_noticed(lake)
    await lake.deliver({"id": 3})
    await assert_loss_is_noticed(lake)

    await lake.set_policy(**policy, rebuildToken="1")
    await lake.deliver()
    assert (await problem(lake), await lake.column("id")) == (RUNNING, [1, 2, 3])


async def test_so_it_does_when_only_the_last_commit_has_expired(lake, sql):
    now = round(time.time() * 1000)
    await lake.declare(table={"retention": {"rowRetentionMs": DAY}})
    for number, age in enumerate([0, 10 * DAY, 10 * DAY]):
        await lake.deliver(record({"id": number}, at=now - age))
    await sql("ALTER TABLE $db.orders MATERIALIZE TTL SETTINGS mutations_sync = 1")
    await lake.deliver(record({"id": 3}, at=now - 10 * DAY))
    assert await problem(lake) == RUNNING
    await sql("TRUNCATE TABLE $db.orders")
    await lake.deliver(record({"id": 4}, at=now))
    await assert_loss_is_noticed(lake)


async def test_so_it_does_when_a_name_only_looks_like_a_ttl(lake, sql):
    order = {"column": "dns TTL seconds", "direction": "ASC", "nullsFirst": False}
    await lake.declare(table={"sortBy": [order]})
    await lake.deliver({"id": 1, "dns TTL seconds": 60})
    await sql("TRUNCATE TABLE $db.orders")
    await lake.deliver({"id": 2})
    await assert_loss_is_noticed(lake)


async def test_a_table_of_the_first_release_is_watched_from_its_next_commit(lake, sql):
    await lake.declare()
    await lake.deliver({"id": 1})
    await as_the_first_release_left_it(sql)
    await lake.deliver({"id": 2})
    assert (await problem(lake), await lake.column("id")) == (RUNNING, [1, 2])
    await sql("TRUNCATE TABLE $db.orders")
    await lake.deliver({"id": 3})
    await assert_loss_is_noticed(lake)


async def test_only_a_backup_that_lacks_rows_suspends_the_stream(lake, sql):
    async def restore(backup):
        await sql("DROP TABLE $db.orders SYNC")
        await sql(f"RESTORE TABLE $db.orders FROM File('$db-{backup}')")

    await lake.declare()
    for number in (1, 2):
        await lake.deliver({"id": number})
        await sql(f"BACKUP TABLE $db.orders TO File('$db-{number}')")
    await restore(1)
    await lake.deliver({"id": 3})
    await assert_loss_is_noticed(lake)
    await restore(2)
    await lake.deliver()
    assert (await problem(lake), await lake.column("id")) == (RUNNING, [1, 2, 3])


@pytest.mark.parametrize("field", ["note", "_part"])
async def test_merges_a_restart_and_deleting_some_rows_are_no_loss(lake, server, sql, field):
    await lake.declare(table={"partitionBy": [{"column": "v", "transform": "IDENTITY"}]})
    for number, part in enumerate("aabbc"):
        await lake.deliver({"id": number, "v": part, field: "text"})
    await sql("OPTIMIZE TABLE $db.orders FINAL")
    await sql("ALTER TABLE $db.orders DROP PARTITION 'a'")
    await sql("DELETE FROM $db.orders WHERE id = 4")
    await asyncio.to_thread(server.restart)
    await lake.deliver({"id": 5, "v": "c"})
    assert (await problem(lake), await lake.column("id")) == (RUNNING, [2, 3, 5])


OWNERS_TTLS = {
    "an age": "toDateTime(__timestamp) + INTERVAL 1 DAY",
    "an age in whole days": "toDate(__timestamp) + INTERVAL 1 WEEK",
    "a condition": "toDateTime(__timestamp) + INTERVAL 1 YEAR, toDate(__timestamp) WHERE id = 1",
}


@pytest.mark.parametrize("by", ["the policy", "a policy since lifted", *OWNERS_TTLS])
async def test_a_table_that_expiry_has_emptied_goes_on(lake, sql, by):
    now = round(time.time() * 1000)
    await lake.declare()
    await lake.deliver(record({"id": 1}, at=now - 10 * DAY))
    if by in OWNERS_TTLS:
        await sql(f"ALTER TABLE $db.orders MODIFY TTL {OWNERS_TTLS[by]}")
    else:
        await lake.set_policy(table={"retention": {"rowRetentionMs": DAY}})
        await lake.deliver()
    await sql("ALTER TABLE $db.orders MATERIALIZE TTL SETTINGS mutations_sync = 1")
    assert await lake.column("id") == []
    if by == "a policy since lifted":
        await lake.set_policy()
        await lake.deliver()
    await lake.deliver(record({"id": 2}, at=now))
    assert (await problem(lake), await lake.column("id")) == (RUNNING, [2])

    if by != "a condition":
        await sql("TRUNCATE TABLE $db.orders")
        await lake.deliver(record({"id": 3}, at=now))
        await assert_loss_is_noticed(lake)


async def test_an_address_of_two_servers_is_refused(lake, server):
    """Behind a balancer of connections, as a Kubernetes Service is."""
    good, ports = lake.harness, [server.port]
    turns = itertools.count()
    balanced = property(lambda _: ports[next(turns) % len(ports)], lambda *_: None)
    with (
        ClickHouse() as other,
        mock.patch.object(Proxy, "_target", balanced, create=True),
        Proxies() as proxies,
    ):
        dsn = f"http://127.0.0.1:{proxies.to(server.port).port}"

        async def connect_anew(attempt):
            connection = good.connection | {"dsn": dsn + "/" * attempt}
            await lake.add_catalog("lake", good.type, connection, good.secrets)

        await lake.declare()
        for attempt, (servers, expected) in enumerate([(2, []), (1, [0, 1]), (2, [0, 1])]):
            ports[:] = [server.port, other.port][:servers]
            await connect_anew(attempt)
            await lake.deliver({"id": attempt})
            state, message = await problem(lake)
            assert state == ("RUNNING" if servers == 1 else "SUSPENDED")
            assert message.startswith("connection.dsn: it reaches several") == (servers == 2)
            assert await lake.column("id") == expected
        assert other.read(lake.namespace, "orders") is None
