"""Retention by time and size, and the start offset, in both tiers."""

import pytest

from lakestream import OffsetOutOfRange, Record
from lakestream.api.errors import LeaseLost
from lakestream.api.logs import PartitionRead
from lakestream.metadata import dialect
from lakestream.metadata.cluster import leases
from lakestream.metadata.log.rows import set_materialized
from lakestream.records import batches
from lakestream.roles.compactor import maintenance_of
from lakestream.roles.gc import apply_retention
from tests.support.lifecycle import (
    HOUR,
    age,
    compact,
    give_table,
    objects_after_gc,
    offsets,
    open_log,
)
from tests.support.logs import read_all

in_both_tiers = pytest.mark.parametrize("compacted", [False, True], ids=["wal", "parquet"])


async def append_ten(engine, log, compacted, **fields):
    entry = await log.append([Record(bytes(100), **fields)] * 10)
    if compacted:
        await compact(engine)
    return entry


@in_both_tiers
async def test_records_expire_by_the_time_of_their_append(engine, compacted):
    log = await open_log(engine, {"retention.ms": str(3 * HOUR)})
    for _ in range(3):
        await age(engine, log.id, 2 * HOUR)
        await append_ten(engine, log, compacted, timestamp=0)
    await apply_retention(engine)
    assert await offsets(log) == list(range(10, 30))
    assert len(await objects_after_gc(engine)) == 2

    await age(engine, log.id, 4 * HOUR)
    await apply_retention(engine)
    assert (await log.get_first_offset(), await offsets(log)) == (30, [])
    assert await objects_after_gc(engine) == []
    assert (await append_ten(engine, log, compacted)).offset == 30


@in_both_tiers
async def test_retention_by_size_keeps_at_least_that_much(engine, compacted):
    log = await open_log(engine, {"retention.bytes": "2000"})
    for _ in range(5):
        assert 1000 < (await append_ten(engine, log, compacted)).size < 2000
    await apply_retention(engine)
    assert await offsets(log) == list(range(30, 50))
    assert len(await objects_after_gc(engine)) == 2


def after_the_survey(engine, act):
    """Runs `act` once, when retention has sized up every log and is about to trim."""
    read = engine.metadata.read

    async def reading(what, *arguments, **keywords):
        if what is dialect.now_ms:
            engine.metadata.read = read
            await act()
        return await read(what, *arguments, **keywords)

    engine.metadata.read = reading


async def test_retention_by_size_does_not_count_what_went_during_its_pass(engine):
    log = await open_log(engine, {"retention.bytes": "2000"})
    for _ in range(5):
        await append_ten(engine, log, False)
    after_the_survey(engine, lambda: log.hard_trim(20))
    await apply_retention(engine)
    assert await offsets(log) == list(range(30, 50))


async def test_a_retention_that_is_raised_during_a_pass_holds(embedded_engine):
    engine = embedded_engine
    log = await open_log(engine, {"retention.bytes": "0"})
    await append_ten(engine, log, False)

    def keep_all(draft):
        draft.update_stream(draft.streams["shop/orders"], config={})

    after_the_survey(engine, lambda: engine.catalog.edit(keep_all))
    await apply_retention(engine)
    assert await log.get_first_offset() == 0


async def test_a_gc_that_wakes_after_a_takeover_trims_nothing(engine):
    log = await open_log(engine, {"retention.bytes": "0"})
    await append_ten(engine, log, False)
    async with engine.leases.hold("gc") as lease:
        after_the_survey(
            engine, lambda: engine.metadata.write(leases.release, [lease.token], watermark=False)
        )
        with pytest.raises(LeaseLost):
            await apply_retention(engine, lease)
    assert await log.get_first_offset() == 0


async def test_retention_trims_inside_a_compacted_object(embedded_stores):
    async with embedded_stores.open(row_group_bytes=1200) as engine:
        log = await open_log(engine, {"retention.bytes": "3000"})
        await log.append([Record(bytes(100))] * 100)
        await compact(engine)
        await apply_retention(engine)
        first = await log.get_first_offset()
        assert 100 - 30 - 12 <= first <= 100 - 27
        assert await offsets(log) == list(range(first, 100))


@pytest.mark.parametrize(
    "config",
    [{"retention.ms": "-1"}, {"cleanup.policy": "compact", "retention.bytes": "1"}],
    ids=str,
)
async def test_some_logs_never_expire(embedded_engine, config):
    log = await open_log(embedded_engine, config)
    await log.append(Record(b"v", b"k"))
    await age(embedded_engine, log.id, 10_000 * HOUR)
    await apply_retention(embedded_engine)
    assert await offsets(log) == [0]


async def test_retention_waits_for_a_table_but_a_deletion_does_not(embedded_engine):
    engine = embedded_engine
    log = await open_log(engine, {"retention.ms": "0"})
    await give_table(engine)
    await append_ten(engine, log, True)
    await age(engine, log.id, HOUR)
    await apply_retention(engine)
    assert await log.get_first_offset() == 0
    await engine.metadata.write(set_materialized, {log.id: 4}, watermark=False)
    await apply_retention(engine)
    assert await log.get_first_offset() == 4
    assert await log.hard_trim(7) == 7


@in_both_tiers
async def test_no_read_reaches_below_a_start_offset_inside_a_batch(engine, compacted):
    log = await open_log(engine)
    await log.append(Record(b"v", timestamp=time) for time in (90, 10, 20, 30, 50, 40))
    if compacted:
        await compact(engine)
    await log.soft_trim(2)
    reader = engine.reader

    [below, at] = await reader.fetch(
        [PartitionRead(log.id, 2, 10**6), PartitionRead(log.id, 3, 10**6)], 10**6
    )
    assert isinstance(below.error, OffsetOutOfRange)
    assert [record.offset for record in batches.decode(at.batches)] == [3, 4, 5]
    assert (await reader.records(log.id, 0))[0]["offset"].to_pylist() == [3, 4, 5]
    assert await reader.offset_at_time(log.id, 0) == (3, 30)
    assert await reader.offset_at_time(log.id, 60) is None
    assert await reader.newest_record(log.id) == (4, 50)

    await compact(engine)
    await maintenance_of(engine).run()
    assert [offset for offset, _ in await read_all(engine, log.id)] == [3, 4, 5]
    assert await log.get_first_offset() == 3
