"""Crashes between the steps of a commit, and races, on every sink.

Faults inside a step, at each call of the cluster's own stores, are in tests/chaos.
"""

import dataclasses
import itertools
from unittest import mock

import pytest

from lakestream.api.capabilities import BUILT_IN
from lakestream.tables.delivery import claimed_table
from lakestream.tables.delivery.claimed_table import ClaimedTable
from tests.support.crashing import LOGGED, Crash, Worker
from tests.support.lake import record
from tests.support.stalling import stalled_worker


async def test_a_crash_at_each_step_of_the_first_commit(lake):
    for chance in itertools.count():
        topic = f"crash_{chance}"
        await lake.declare(topic, partitions=2, framework=LOGGED)
        await lake.produce({"id": 1}, b"bad", topic=topic)
        worker = Worker(chance, BUILT_IN[lake.harness.type].atomic)
        with worker.running():
            await lake.deliver({"id": 3}, topic=topic, partition=1)
        # The next worker finds more records, so its block would not be the same by itself.
        await lake.deliver({"id": 2}, b"worse", topic=topic)

        assert await lake.column("id", table=topic) == [1, 2, 3], chance
        assert await lake.letters("payload", table=topic) == [b"bad", b"worse"], chance
        assert (await lake.status(topic)).dead_letters == 2, chance
        if not worker.dead:
            break
    assert chance >= 7


@pytest.mark.parametrize("mode", ["APPEND", "UPSERT"])
async def test_a_crash_at_each_step_of_a_commit_that_evolves(lake, mode):
    key = {"primaryKey": ["id"]} if mode == "UPSERT" else {}
    await lake.declare(framework={"writeMode": mode, **LOGGED}, **key)
    await lake.deliver({"id": 0, "v": "first"})
    sent = [(0, "first")]
    for chance in itertools.count():
        worker = Worker(chance, BUILT_IN[lake.harness.type].atomic)
        with worker.running():
            await lake.deliver(
                {"id": 0, "v": f"early {chance}", f"new_{chance}": 1},
                b"bad",
                {"id": chance + 1, "v": "kept"},
            )
        await lake.deliver({"id": 0, "v": f"late {chance}"})
        sent += [(0, f"early {chance}"), (chance + 1, "kept"), (0, f"late {chance}")]
        if not worker.dead:
            break
    assert chance >= 6
    expected = sent if mode == "APPEND" else dict(sent).items()
    assert sorted(await lake.column("id", "v")) == sorted(expected)
    assert await lake.letters("__offset") == [2 + 4 * n for n in range(chance + 1)]
    assert (await lake.status()).dead_letters == chance + 1


@pytest.mark.parametrize("mode", ["APPEND", "UPSERT"])
@pytest.mark.parametrize("stalls_in", ["orders", "orders_dlt"])
async def test_two_workers_commit_one_range(lake, embedded_stores, mode, stalls_in):
    key = {"primaryKey": ["id"]} if mode == "UPSERT" else {}
    await lake.declare(framework={"writeMode": mode, **LOGGED}, **key)
    await lake.deliver({"id": 1, "v": "a"}, b"bad")
    await lake.produce({"id": 1, "v": "b"}, b"worse", {"id": 2, "v": "c"})
    async with stalled_worker(
        lake,
        embedded_stores,
        ClaimedTable,
        "commit",
        lambda table, *_: str(table).endswith(stalls_in),
    ):
        await lake.deliver({"id": 1, "v": "d"}, record(None, b"2"))

    await lake.deliver({"id": 3, "v": "e"})
    expected = ["a", "b", "c", "d", None, "e"] if mode == "APPEND" else ["d", "e"]
    assert await lake.column("v") == expected
    assert await lake.letters("payload") == [b"bad", b"worse"]
    status = await lake.status()
    assert (status.state, status.dead_letters) == ("RUNNING", 2)


@pytest.mark.parametrize("rebuilding", [False, True])
async def test_two_workers_begin_one_table(lake, embedded_stores, rebuilding):
    await lake.declare(framework=LOGGED)
    await lake.produce({"id": 1})
    if rebuilding:
        await lake.deliver()
        await lake.set_policy(framework=LOGGED, rebuildToken="1")
    async with stalled_worker(lake, embedded_stores, ClaimedTable, "ensure_schema"):
        await lake.deliver({"id": 2})
    assert await lake.column("id") == [1, 2]


async def test_an_interrupted_block_is_not_doubled_by_another_way_to_the_table(lake):
    def without_offsets(*fields, make=claimed_table.Change):
        change = make(*fields)
        atomic = BUILT_IN[lake.harness.type].atomic
        return change if atomic else dataclasses.replace(change, end=change.start)

    def crashing(*args, commit=ClaimedTable.commit):
        commit(*args)
        raise Crash

    await lake.declare(framework=LOGGED)
    await lake.deliver({"id": 1})
    with (
        mock.patch.object(claimed_table, "Change", without_offsets),
        mock.patch.object(ClaimedTable, "commit", crashing),
    ):
        await lake.deliver({"id": 2})
    await lake.add_catalog(
        "again", lake.harness.type, lake.harness.connection, lake.harness.secrets
    )
    await lake.set_policy(catalogRef="again", framework=LOGGED)
    await lake.deliver({"id": 3})
    assert await lake.column("id") == [1, 2, 3]
