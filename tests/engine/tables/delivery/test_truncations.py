"""A truncate event empties a CDC table at its place in the source's log."""

import itertools
from unittest import mock

import msgspec
import pytest

from lakestream.api.capabilities import BUILT_IN
from lakestream.metadata.cluster import processes
from lakestream.metadata.schema import cluster
from tests.engine.tables.delivery.test_redrive import CDC, STRICT, redriven
from tests.support.crashing import Worker
from tests.support.debezium import UNCHANGED, SourceLog, sent_by
from tests.support.lake import DEBEZIUM, T0, change, record


async def test_the_table_is_emptied_and_goes_on(lake):
    def row(id_, v):
        return change("c", after={"id": id_, "v": v})

    await lake.declare(**DEBEZIUM)
    await lake.deliver(change("t"))
    await lake.deliver(row(1, "a"), row(2, "b"))
    await lake.deliver(row(3, "c"), change("t"), row(4, "d"), change("t"), row(1, UNCHANGED))
    assert await lake.by_id() == {1: None}
    await lake.deliver(change("t"))
    assert await lake.by_id() == {}
    await lake.deliver(row(2, "e"))
    assert (await lake.by_id(), (await lake.status()).state) == ({2: "e"}, "RUNNING")


async def test_other_partitions_are_judged_by_the_sources_order(lake):
    log = SourceLog()
    old, older, late, truncate = log.insert(1), log.insert(2), log.insert(3), log.event("t")
    new = [log.insert(n) for n in range(10, 30)]
    await lake.declare(partitions=3, **DEBEZIUM)
    await lake.produce(old)
    await lake.deliver(older, *new[1:], partition=1)
    await lake.deliver(truncate)
    assert sorted(await lake.by_id()) == list(range(11, 30))
    await lake.deliver(late, new[0], partition=2)
    assert sorted(await lake.by_id()) == list(range(10, 30))


@pytest.mark.parametrize("connector", ["postgresql", "mysql"])
async def test_one_block_is_judged_by_the_sources_order_too(iceberg, connector):
    log = SourceLog(connector)
    old, truncate, new = log.insert(1), log.event("t"), log.insert(2)
    await iceberg.declare(partitions=3, **DEBEZIUM)
    for partition, event in enumerate([new, truncate, old]):
        await iceberg.produce(event, partition=partition)
    await iceberg.deliver()
    assert await iceberg.by_id() == {2: "a"}


async def test_events_without_a_place_in_a_log_go_by_their_times(iceberg):
    def event(op, id_, at):
        return record({"op": op, "id": id_, "v": "a"}, at=T0 + at)

    framework = {"writeMode": "CDC", "cdc": {"format": "FLAT"}}
    await iceberg.declare(partitions=3, primaryKey=["id"], framework=framework)
    await iceberg.deliver(event("c", 1, 1), event("c", 2, 9), partition=1)
    await iceberg.deliver(event("t", None, 5), event("c", 3, 0))
    await iceberg.deliver(event("c", 4, 4), event("c", 5, 6), partition=2)
    assert sorted(await iceberg.by_id()) == [2, 3, 5]


@pytest.mark.parametrize("again_in", [0, 1])
async def test_truncates_that_connect_sends_again_remove_nothing(iceberg, again_in):
    log = SourceLog()
    events = [log.event("t"), log.insert(1), log.event("t"), log.insert(2)]
    await iceberg.declare(partitions=2, **DEBEZIUM)
    await iceberg.deliver(*events)
    for event in sent_by("second", *events, later_ms=60_000):
        await iceberg.deliver(event, partition=0 if event.key else again_in)
        assert await iceberg.by_id() == {2: "a"}


async def test_mysql_dates_a_truncation_from_before_its_wait_for_a_lock(iceberg):
    log = SourceLog("mysql")
    events = [log.insert(1), log.event("t", ts_ms=T0 - 30_000), log.insert(2)]
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*events)
    for event in sent_by("second", *events, later_ms=60_000):
        await iceberg.deliver(event)
        assert await iceberg.by_id() == {2: "a"}


async def test_a_replica_with_gtids_goes_on_while_the_connector_is_behind(iceberg):
    log, replica = SourceLog("mysql"), SourceLog("mysql", at=T0 + 5000)
    events = log.event("t", number=9, gtid="a:1"), replica.insert(1, gtid="a:2")
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*sent_by("", *events, later_ms=60_000))
    assert await iceberg.by_id() == {1: "a"}


@pytest.mark.parametrize("connector", ["postgresql", "mysql"])
async def test_a_database_that_starts_its_log_anew_is_not_taken_for_the_past(iceberg, connector):
    log, restored = SourceLog(connector), SourceLog(connector, at=T0 + 60_000)
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*(log.insert(n) for n in range(5)), log.event("t"))
    await iceberg.deliver(restored.insert(7))
    assert await iceberg.by_id() == {7: "a"}
    await iceberg.deliver(restored.event("t"), restored.insert(8))
    assert await iceberg.by_id() == {8: "a"}


@pytest.mark.parametrize("overtaken", [False, True])
@pytest.mark.long
async def test_a_crash_at_each_step_of_a_truncation(lake, overtaken):
    log = SourceLog()
    await lake.declare(partitions=2, framework={"writeMode": "CDC", "commit": {"maxRetries": 0}})
    await lake.deliver(log.insert(0))
    for chance in itertools.count():
        first = 10 * (chance + 1)
        late, truncate, *new = (
            log.insert(1),
            log.event("t"),
            *map(log.insert, range(first, first + 3)),
        )
        if overtaken:
            await lake.deliver(new[0], partition=1)
        worker = Worker(chance, BUILT_IN[lake.harness.type].atomic)
        with worker.running():
            await lake.deliver(truncate, *new[overtaken:2])
        await lake.produce(new[2])
        await lake.deliver(*sent_by("", late, later_ms=1), partition=1)
        assert sorted(await lake.by_id()) == [first, first + 1, first + 2], chance
        if not worker.dead:
            break
    assert chance >= 4


async def test_a_sink_that_cannot_truncate_stops_whatever_the_error_mode(iceberg):
    unable = msgspec.structs.replace(BUILT_IN["ICEBERG"], truncates=False)
    framework, log = {"writeMode": "CDC", "errorHandling": {"mode": "SKIP"}}, SourceLog()
    await iceberg.declare(framework=framework)
    with mock.patch.dict(BUILT_IN, ICEBERG=unable):
        await iceberg.deliver(log.insert(1), log.event("t"), log.insert(2))
        status = await iceberg.status()
        assert (status.state, await iceberg.by_id()) == ("SUSPENDED", {1: "a"})
        assert "partition 0, offset 1: the source table was truncated" in status.message

        framework |= {"startPosition": "OFFSET", "startOffset": 2}
        await iceberg.set_policy(framework=framework, rebuildToken="after the truncate")
        await iceberg.deliver()
        assert await iceberg.by_id() == {2: "a"}


@pytest.mark.parametrize(
    "events",
    [
        [change("t"), change("c", after={"id": 1})],
        [record({"op": "c", "after": {"id": 1}})],
        [record({"op": "c", "after": '{"_id": 1, "id": 1}'}, {"id": "1"})],
    ],
    ids=["truncation", "keyless", "document"],
)
async def test_what_the_release_would_misread_waits_for_format_2(iceberg, events):
    metadata, old = iceberg.engine.metadata, processes.Process("compactor", format=1)
    await metadata.write(lambda c: c.execute(cluster.update().values(format=1)), watermark=False)
    await metadata.write(processes.beat, "old", old, 600_000, watermark=False)
    await iceberg.declare(framework={"writeMode": "CDC", "commit": {"maxRetries": 0}})
    await iceberg.deliver(*events)
    status = await iceberg.status()
    assert (status.state, await iceberg.column("id")) == ("DEGRADED", [])
    assert "older release: a compactor" in status.message

    await metadata.write(processes.leave, "old", watermark=False)
    await iceberg.deliver()
    assert await iceberg.column("id") == [1]
    assert (await metadata.read_cluster()).identity.format == 2


async def test_a_redrive_does_not_bring_back_what_was_truncated(iceberg):
    log = SourceLog()
    first, old, truncate, new = log.insert(0, 0), log.insert(1), log.event("t"), log.insert(2)
    await iceberg.declare(partitions=2, **CDC, **STRICT)
    await iceberg.deliver(first)
    await iceberg.deliver(old, new, partition=1)
    await iceberg.deliver(truncate)
    assert await redriven(iceberg, CDC) == (1, 1, 0)
    assert (await iceberg.column("id"), await iceberg.letters("payload")) == ([2], [])
