"""An edit of a resource that would delete stored data waits, says how much, and can be reverted."""

import json
import time
from pathlib import Path

import pytest

from lakestream.roles.compactor import maintenance_of
from lakestream.roles.gc import apply_retention, running_gc
from lakestream.roles.settings import GcSettings
from lakestream.tables import sql as materializations
from tests.support.harnesses.iceberg import metadata_location
from tests.support.lake import record
from tests.support.lifecycle import HOUR
from tests.support.logs import read_all
from tests.support.manifests import baseline, cluster, policy, stream
from tests.support.waiting import eventually

MINUTE = 60_000
WEEK = {"retention": {"time": "7d"}}
COMPACT = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": 0}
SLIPS = {
    "time": (WEEK, {"retention": {"time": "6s"}}, "retention.ms deletes 3", 0),
    "size": ({}, {"retention": {"size": 0}}, "retention.bytes deletes 3", 0),
    "compaction": ({}, {"config": COMPACT}, "cleanup.policy deletes up to 3", 1),
    "lag": (
        {"config": COMPACT | {"min.compaction.lag.ms": 24 * HOUR}},
        {"config": COMPACT},
        "min.compaction.lag.ms deletes up to 3",
        1,
    ),
    "no compaction": (
        {"config": {"cleanup.policy": "compact", "retention.ms": 1, "min.compaction.lag.ms": 9**9}},
        {"config": {"retention.ms": 1, "min.compaction.lag.ms": 9**9}},
        "cleanup.policy deletes 3",
        0,
    ),
}


async def fill(lake):
    await lake.deliver(*(record({"id": n}, b"same") for n in range(3)))


async def left(lake):
    await apply_retention(lake.engine)
    await maintenance_of(lake.engine).run()
    start = (await lake.bounds()).start
    return len(await read_all(lake.engine, lake.stream().log_ids[0], start))


@pytest.mark.parametrize(("good", "slip", "warning", "survivors"), SLIPS.values(), ids=SLIPS)
async def test_a_config_that_deletes_more_waits_and_can_be_reverted(
    operator, lake, wait, good, slip, warning, survivors
):
    await operator.apply(stream(**good))
    await fill(lake)
    await operator.apply(stream(**slip))
    condition = operator.condition(stream())
    assert condition.reason == "DeletionPending"
    assert f"the edit of {warning} of the records" in condition.message
    wait(MINUTE)
    assert await left(lake) == 3

    await operator.apply(stream(**good))
    wait(HOUR)
    assert (await left(lake), operator.reasons(stream())) == (3, ["Applied"])

    await operator.apply(stream(**slip))
    wait(HOUR - MINUTE)
    assert await left(lake) == 3
    wait(MINUTE)
    assert await left(lake) == survivors
    await operator.apply()
    assert operator.reasons(stream()) == ["Applied"]


async def test_a_second_slip_gets_a_grace_period_of_its_own(operator, lake, wait):
    await operator.apply(stream(**WEEK))
    await fill(lake)
    await operator.apply(stream(retention={"time": "1d"}))
    assert operator.reasons(stream()) == ["Applied"], "nothing is that old"
    wait(HOUR - MINUTE)
    await operator.apply(stream(retention={"time": "1s"}))
    wait(2 * MINUTE)
    assert await left(lake) == 3


async def test_a_removed_field_and_an_adopting_stream_wait_too(operator, lake, wait):
    await operator.apply(stream(retention={"time": "unlimited"}))
    await fill(lake)
    wait(30 * 24 * HOUR)
    await operator.apply(stream())
    assert (await left(lake), operator.reasons(stream())) == (3, ["DeletionPending"])
    await operator.apply(stream(retention={"time": "unlimited"}))
    await operator.remove(stream())
    await operator.apply(adopter := stream("other", topicName="orders", **WEEK))
    assert (await left(lake), operator.reasons(adopter)) == (3, ["DeletionPending"])


async def test_pruning_the_stream_that_made_a_slip_reverts_it(operator, lake, wait):
    await operator.engine.catalog.edit(lambda draft: draft.create_topic(lake.namespace, "orders"))
    await fill(lake)
    await operator.apply(stream(retention={"time": "6s"}))
    await operator.remove(stream())
    wait(2 * HOUR)
    assert (await left(lake), operator.topic().config) == (3, {})


async def test_another_problem_does_not_hide_the_warning(operator, lake):
    await operator.apply(stream(partitions=2))
    await fill(lake)
    await operator.apply(stream(partitions=1, retention={"time": "6s"}))
    condition = operator.condition(stream())
    assert (condition.reason, condition.warns) == ("TooFewPartitions", True)
    assert "deletes 3 of the records" in condition.message


async def test_a_config_that_a_client_sets_acts_at_once(operator, lake):
    await operator.apply(stream(**WEEK))
    await fill(lake)
    await operator.apply(stream(retention={"time": "1d"}))
    await lake.update(config={"retention.ms": "0"})
    assert await left(lake) == 0


async def test_the_grace_period_is_the_one_that_gc_runs_with(operator, lake):
    await operator.apply(stream(**WEEK))
    await fill(lake)
    async with running_gc(lake.engine, GcSettings(interval=0.01, grace_period=0.05)):
        await eventually(lambda: operator.catalog.settings.grace_period_ms == 50)
        await operator.apply(stream(retention={"time": "1ms"}))

        async def emptied():
            return (await lake.bounds()).start == 3

        await eventually(emptied)


def keeping(milliseconds):
    return {"catalogRef": "lake", "table": {"retention": {"rowRetentionMs": milliseconds}}}


def default(**spec):
    return cluster(defaultMaterialization=spec)


@pytest.mark.parametrize("make", [policy, baseline, default])
async def test_a_shorter_row_retention_waits_and_can_be_reverted(operator, lake, wait, make):
    good, now = make(**keeping(30 * 24 * HOUR)), int(time.time() * 1000)
    await operator.apply(stream(schema={"type": "JSON"}), good)
    await lake.deliver(*(record({"id": n}, at=now - HOUR) for n in range(3)))

    await operator.apply(make(**keeping(30)))
    await lake.deliver(record({"id": 3}, at=now + 99 * HOUR))
    await operator.apply()
    assert operator.reasons(stream(), good) == ["DeletionPending"] * 2
    assert "deletes 3 rows from before" in operator.condition(good).message
    await operator.apply(good)
    assert operator.reasons(stream(), good) == ["Applied"] * 2
    wait(HOUR)
    await lake.deliver()
    assert await lake.column("id") == [0, 1, 2, 3]

    await operator.apply(make(**keeping(30)))
    await lake.deliver()
    wait(HOUR - MINUTE)
    await lake.deliver()
    assert await lake.column("id") == [0, 1, 2, 3]
    wait(MINUTE)
    await lake.deliver()
    assert await lake.column("id") == [3]


async def test_a_table_that_gets_a_policy_again_waits_and_a_new_one_does_not(operator, lake):
    old = int(time.time() * 1000) - HOUR
    await operator.apply(stream(schema={"type": "JSON"}), policy(catalogRef="lake"))
    await lake.deliver(record({"id": 1}, at=old), record({"id": 2}, at=old + 99 * HOUR))
    elsewhere = {"namespace": lake.namespace, "name": "recent"}
    await operator.apply(policy(tableIdentifier=elsewhere, **keeping(30)))
    await lake.deliver()
    assert await lake.column("id", table="recent") == [2]
    await operator.apply(policy(**keeping(30)))
    await lake.deliver(record({"id": 3}, at=old + 99 * HOUR))
    assert await lake.column("id") == [1, 2, 3]


async def with_an_old_row(operator, lake):
    await operator.apply(stream(schema={"type": "JSON"}), policy(catalogRef="lake"))
    await lake.deliver(record({"id": 1}, at=int(time.time() * 1000) - HOUR))


async def test_a_table_whose_retention_was_never_recorded_waits_too(operator, lake):
    await with_an_old_row(operator, lake)
    rows = materializations.materializations

    def as_the_release_stored_it(connection):
        body = json.loads(connection.execute(rows.select()).one().body)
        del body["retention"]
        connection.execute(rows.update().values(body=json.dumps(body)))

    await lake.engine.metadata.write(as_the_release_stored_it, watermark=False)
    await operator.apply(policy(**keeping(30)))
    await lake.deliver(record({"id": 2}, at=0))
    assert await lake.column("id") == [1, 2]


@pytest.mark.parametrize("between", ["absent", "paused"])
async def test_a_slip_that_comes_again_waits_again(operator, lake, wait, between):
    await with_an_old_row(operator, lake)
    await operator.apply(slip := policy(**keeping(30)))
    await lake.deliver()
    if between == "absent":
        await operator.remove(slip)
    else:
        await operator.apply(policy(catalogRef="lake", framework={"paused": True}))
    await lake.deliver()
    wait(24 * HOUR)
    await operator.apply(slip)
    await lake.deliver(record({"id": 2}, at=0))
    assert await lake.column("id") == [1, 2]


@pytest.mark.parametrize("retention", [{"maxSnapshots": 1}, {"snapshotRetentionMs": 0}])
async def test_a_shorter_history_waits(operator, lake, wait, embedded_stores, retention):
    def snapshots():
        location = metadata_location(embedded_stores, lake.namespace, "orders")
        return len(json.loads(Path(location.removeprefix("file://")).read_text())["snapshots"])

    await operator.apply(stream(), baseline())
    for _ in range(3):
        await lake.deliver(b"row")
    await operator.apply(baseline(table={"retention": retention}))
    await lake.deliver(b"row")
    await operator.apply()
    assert (snapshots(), operator.reasons(baseline())) == (4, ["DeletionPending"])
    wait(HOUR)
    await lake.deliver()
    assert snapshots() == 1
