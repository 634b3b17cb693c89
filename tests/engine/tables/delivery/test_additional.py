"""Several tables of one stream: each goes its own way."""

import asyncio
import contextlib
import threading
from unittest import mock

import pytest

from lakestream.admin.redrives import ask_for_redrive
from lakestream.api.capabilities import BUILT_IN
from lakestream.api.policy import MaterializationPolicy
from lakestream.roles.compactor import materializer_of, preview_table
from lakestream.roles.gc import apply_retention
from lakestream.tables import sql
from lakestream.tables.delivery import scheduler, siblings
from lakestream.tables.delivery.claimed_table import ClaimedTable
from tests.support.crashing import LOGGED, Worker
from tests.support.lake import UPSERT, record
from tests.support.scheduling import step_until_idle
from tests.support.waiting import eventually

SHORT_LIVED = {"retention.ms": "0"}
STRICT = {"columns": [{"name": "v", "type": "long"}], "evolution": {"rescue": False}}


async def start_after_retention(lake):
    await apply_retention(lake.engine)
    return (await lake.bounds()).start


async def test_a_history_stands_beside_the_current_rows(lake):
    await lake.declare(partitions=2, **UPSERT)
    await lake.deliver({"id": 1, "v": "a"}, {"id": 2, "v": "b"})
    await lake.add_table("history")
    await lake.produce({"id": 1, "v": "c"}, partition=1)
    await lake.deliver(record(None, key={"id": 2}))

    assert await lake.by_id() == {1: "c"}
    assert await lake.column("v", table="history") == ["a", "b", None, "c"]
    newest = await preview_table(lake.engine, lake.stream(), 9, lake.secrets, "history")
    assert len(newest) == 4
    statuses = [await lake.status(), await lake.status(of="history")]
    assert [(s.state, s.materialized) for s in statuses] == [("RUNNING", 4)] * 2


async def test_events_are_routed_by_their_type(lake):
    await lake.declare(enabled=False)
    for kind in "paid", "sent":
        await lake.add_table(kind, transform={"filter": f"kind = '{kind}'", "drop": ["kind"]})
    await lake.deliver({"kind": "paid", "total": 5}, {"kind": "sent", "by": "ship"}, {"kind": "?"})
    assert await lake.column("__offset", "total", table="paid") == [(0, 5)]
    assert await lake.column("__offset", "by", table="sent") == [(1, "ship")]
    assert (await lake.status(of="paid")).filtered == 2


async def test_each_has_its_own_dead_letters_redrive_and_rebuild(lake):
    await lake.declare(**STRICT)
    await lake.add_table("strict", **STRICT)
    await lake.deliver({"v": 1}, {"v": "two"})
    assert await lake.letters("__offset") == await lake.letters("__offset", table="strict") == [1]

    text = {"columns": [{"name": "v", "type": "string"}]}
    await lake.set_policy(**text)
    await lake.add_table("strict", **text)
    await ask_for_redrive(lake.engine.catalog, "orders", "strict")
    await lake.deliver()
    assert (await lake.column("v"), await lake.column("v", table="strict")) == (["1"], ["1", "two"])
    main, strict = await lake.status(), await lake.status(of="strict")
    assert (main.dead_letters, main.redrive) == (1, None)
    assert (strict.dead_letters, strict.redrive.passed) == (0, 1)

    later = {"startPosition": "OFFSET", "startOffset": 1}
    await lake.add_table("strict", rebuildToken="second", framework=later)
    await lake.deliver()
    assert (await lake.column("v"), await lake.column("v", table="strict")) == (["1"], ["two"])


@pytest.mark.parametrize("stopped", ["", "strict"])
async def test_a_stopped_table_delays_no_other_and_holds_retention(iceberg, stopped):
    stopping = {**STRICT, "framework": {"errorHandling": {"mode": "SUSPEND"}}}
    await iceberg.declare(config=SHORT_LIVED, **({} if stopped else stopping))
    await iceberg.add_table("strict", **(stopping if stopped else {}))
    for value in 1, "two", 3:
        await iceberg.deliver({"v": value})
    behind, ahead = [await iceberg.status(of=n) for n in (stopped, "" if stopped else "strict")]
    assert (behind.state, behind.materialized) == ("SUSPENDED", 1)
    assert (ahead.state, ahead.materialized, ahead.message) == ("RUNNING", 3, "")
    assert await start_after_retention(iceberg) == 1

    with mock.patch.object(
        ClaimedTable, "open", autospec=True, side_effect=ClaimedTable.open
    ) as opened:
        await iceberg.deliver()
    assert [str(call.args[0]).rpartition(".")[2] for call in opened.call_args_list] == [
        stopped or "orders"
    ]

    await (iceberg.add_table("strict") if stopped else iceberg.set_policy())
    await iceberg.deliver()
    assert await iceberg.column("__offset", table=stopped or "orders") == [0, 1, 2]
    assert await start_after_retention(iceberg) == 3


async def test_retention_waits_for_a_new_table_until_it_is_filled_or_gone(iceberg):
    await iceberg.declare(config=SHORT_LIVED)
    await iceberg.deliver({"id": 1})
    await iceberg.add_table("late", catalogRef="missing")
    assert await start_after_retention(iceberg) == 0
    await iceberg.deliver({"id": 2})
    assert (await iceberg.column("id"), await start_after_retention(iceberg)) == ([1, 2], 0)

    await iceberg.add_table("late")
    await iceberg.add_table("paused", framework={"paused": True})
    await iceberg.deliver()
    assert await iceberg.column("id", table="late") == [1, 2]
    assert await start_after_retention(iceberg) == 0
    await iceberg.update(additional={"late": iceberg.stream().additional["late"]})
    await iceberg.deliver()
    assert await start_after_retention(iceberg) == 2


async def test_a_commit_under_way_does_not_release_what_a_new_table_needs(iceberg):
    await iceberg.declare(config=SHORT_LIVED)
    commit, loop = ClaimedTable.commit, asyncio.get_running_loop()
    before = iceberg.engine.catalog.current

    def adding_a_table(*args):
        commit(*args)
        asyncio.run_coroutine_threadsafe(iceberg.add_table("late"), loop).result()

    def unaware(connection, lease, _, *rest, save=sql.save):
        save(connection, lease, before, *rest)

    with (
        mock.patch.object(ClaimedTable, "commit", adding_a_table),
        mock.patch.object(sql, "save", unaware),
    ):
        await iceberg.deliver({"id": 1})
    assert (await iceberg.column("id"), await start_after_retention(iceberg)) == ([1], 0)


async def test_a_main_table_that_comes_after_the_last_additional_one_is_filled(iceberg):
    await iceberg.declare(enabled=False)
    await iceberg.add_table("only")
    await iceberg.deliver({"id": 1})
    assert (await iceberg.rows(), await iceberg.column("id", table="only")) == (None, [1])
    await iceberg.update(additional={})
    await iceberg.deliver()
    await iceberg.set_policy()
    await iceberg.deliver()
    assert await iceberg.column("id") == [1]


@pytest.mark.parametrize("order", [list, reversed])
async def test_a_table_keeps_its_progress_when_it_changes_policies(lake, order):
    """The main table and an additional one change places, each with a block half committed."""
    await lake.declare(framework=LOGGED)
    await lake.add_table("other", framework=LOGGED)
    await lake.deliver({"id": 0}, b"bad")
    await ask_for_redrive(lake.engine.catalog, "orders")
    await lake.deliver()
    await lake.produce({"id": 1})
    worker = Worker(2, BUILT_IN[lake.harness.type].atomic)
    with worker.running():
        await lake.deliver()
    assert worker.dead

    other = lake.stream().additional["other"]
    await lake.add_table("orders", framework=LOGGED)
    await lake.update(policy=other, additional={"renamed": lake.stream().additional["orders"]})
    tables_of = scheduler.tables_of
    with mock.patch.object(scheduler, "tables_of", lambda *of: order(tables_of(*of))):
        await lake.deliver({"id": 2})
    assert await lake.column("id") == await lake.column("id", table="other") == [0, 1, 2]
    statuses = [await lake.status(), await lake.status(of="renamed")]
    assert [(s.table.rpartition(".")[2], s.dead_letters) for s in statuses] == [
        ("other", 1),
        ("orders", 1),
    ]


@pytest.mark.parametrize("it_shows", [True, False])
async def test_one_table_under_two_catalogs_is_written_once(iceberg, monkeypatch, it_shows):
    if not it_shows:  # As with two addresses of one server.
        monkeypatch.setattr(siblings, "same_place", lambda *_: False)
    await iceberg.add_catalog("alias", "ICEBERG")
    await iceberg.declare()
    await iceberg.deliver({"id": 1})
    await iceberg.add_table("orders", catalogRef="alias", rebuildToken="new", allowRowLoss="new")
    await iceberg.deliver({"id": 2})
    status = await iceberg.status(of="orders")
    assert status.state == "SUSPENDED"
    assert f"already writes as lake.{iceberg.namespace}.orders" in status.message
    assert ((await iceberg.status()).state, await iceberg.column("id")) == ("RUNNING", [1, 2])


async def test_a_table_cannot_be_another_s_dead_letters(iceberg):
    await iceberg.declare(enabled=False)
    await iceberg.add_table("paid")
    await iceberg.deliver({"id": 1}, b"bad")
    await iceberg.add_table("paid_dlt", adoptExisting=True)
    await iceberg.deliver()
    assert "holds the dead letters of" in (await iceberg.status(of="paid_dlt")).message
    assert await iceberg.letters("payload", table="paid") == [b"bad"]


async def test_tables_that_began_apart_come_into_step(iceberg):
    hourly = {"commit": {"interval": "1h"}}
    await iceberg.declare(framework=hourly)
    clock, seconds = iceberg.engine.clock, [0]
    rows, began = [], clock.now_ms()
    with mock.patch.object(clock, "now_ms", lambda: began + seconds[0] * 1000):
        await iceberg.deliver({"id": 0})
        for step in range(1, 12):
            seconds[0] = step * 1200
            if step == 1:
                await iceberg.add_table("late", framework=hourly)
            await iceberg.deliver({"id": step})
            rows.append((len(await iceberg.rows()), len(await iceberg.rows("late"))))
    # The main table may finish the rest that it began alone, and the next beat is within an hour.
    assert all(main == late for main, late in rows[5:])
    assert len(set(rows[5:])) in (2, 3)


async def test_a_table_that_hangs_in_a_shared_block_delays_no_other(iceberg):
    await iceberg.declare()
    await iceberg.add_table("slow")
    wake, commit = threading.Event(), ClaimedTable.commit

    def hanging(table, *args):
        if str(table).endswith(".slow"):
            wake.wait()
        commit(table, *args)

    async def has(table, ids):
        await tables.step()
        return await iceberg.column("id", table=table) == ids

    tables = materializer_of(iceberg.engine, iceberg.registry, 0.05, iceberg.secrets)
    async with contextlib.aclosing(tables):
        with mock.patch.object(ClaimedTable, "commit", hanging):
            try:
                for count in 1, 2, 3:
                    await iceberg.produce({"id": count})
                    await eventually(lambda n=count: has("orders", [1, 2, 3][:n]))
            finally:
                wake.set()
            await eventually(lambda: has("slow", [1, 2, 3]))


async def test_a_dropped_stream_leaves_no_progress(iceberg):
    await iceberg.declare()
    await iceberg.update(additional={"waiting": MaterializationPolicy("nowhere")})
    await iceberg.add_table("history")
    await iceberg.deliver({"id": 1})
    assert len(await iceberg.engine.metadata.read(sql.last_attempts)) == 2
    await iceberg.drop()
    await step_until_idle(iceberg.engine, iceberg.materializer)
    assert await iceberg.engine.metadata.read(sql.last_attempts) == {}
