"""GC, the sharing of work by lease, and `verify`."""

import asyncio
import contextlib
import random
import sqlite3
import threading

import pytest
import sqlalchemy as sa

from lakestream import DamagedObject, Record, StreamCatalog
from lakestream.api.errors import LeaseLost, StoreUnavailable
from lakestream.metadata import dialect
from lakestream.metadata import schema as tables
from lakestream.metadata.cluster import leases
from lakestream.metadata.log import index, objects
from lakestream.roles.compactor import compaction_of
from lakestream.roles.gc import apply_retention, collector_of
from lakestream.storage.compaction.wal_to_parquet import SHARDS
from tests.support.batches import client_batch
from tests.support.lifecycle import HOUR, compact, damage, objects_after_gc, offsets, open_log
from tests.support.logs import append, keys_in, new_logs, queue, read_all
from tests.support.waiting import eventually

DAY = 24 * HOUR


async def count(engine, table):
    query = sa.select(sa.func.count()).select_from(table)
    return await engine.metadata.read(lambda connection: connection.scalar(query))


async def backdate(engine, column, ms):
    statement = column.table.update().values({column: column - ms})
    await engine.metadata.write(lambda connection: connection.execute(statement), watermark=False)


async def test_an_object_outlives_its_last_reference_by_the_grace_period(engine):
    log = await open_log(engine)
    await log.append(Record(b"v"))
    await backdate(engine, tables.objects.c.since, DAY)
    await compact(engine)
    assert await collector_of(engine).collect(grace_period=3600) == 0
    await backdate(engine, tables.objects.c.since, 2 * HOUR)
    assert await collector_of(engine).collect(grace_period=3600) == 1
    assert (await keys_in(engine, "wal"), await offsets(log)) == ([], [0])


async def test_a_shared_object_stays_until_its_last_log_lets_go(engine):
    first, second = await new_logs(engine, 2)
    await asyncio.gather(append(engine, first, b"a"), append(engine, second, b"b"))
    [shared] = await keys_in(engine, "wal")
    await append(engine, first, b"c")
    await engine.logs.trim(first, 2)
    assert await objects_after_gc(engine) == [shared]
    assert await read_all(engine, second) == [(0, b"b")]


async def test_orphans_go_and_can_never_be_published(engine):
    now = await engine.metadata.read(dialect.now_ms)
    old = [f"{folder}/{objects.new_name(now - 300_000)}" for folder in ("wal", "compacted/7")]
    spared = [f"wal/{objects.new_name(now + HOUR)}", "wal/notes.txt"]
    in_a_table = f"tables/{objects.new_name(now - DAY)}"
    for key in (*old, *spared, in_a_table):
        await engine.objects.put(key, b"x")
    await collector_of(engine).find_orphans(older_than=240)
    assert await engine.metadata.write(objects.publish, old, now, watermark=False) == set()
    assert await objects_after_gc(engine) == spared
    assert await keys_in(engine, "tables") == [in_a_table]


async def test_no_table_keeps_rows_that_nothing_needs(engine):
    kept, purged = await open_log(engine, name="kept"), await open_log(engine, name="purged")
    for log in (kept, purged):
        await queue(engine, log.id, client_batch([(0, None, b"v", ())], producer=(1, 0, 0)))
    await purged.open_cursor("c")
    await engine.metadata.write(leases.claim, ["of a worker that died"], 1, 1000, watermark=False)
    await StreamCatalog(engine).drop_stream("shop/purged", purge=True)
    await kept.hard_trim(1)
    assert await objects_after_gc(engine) == []
    assert [await count(engine, t) for t in (tables.cursors, tables.log_index)] == [0, 0]
    assert [await count(engine, t) for t in (tables.logs, tables.producers)] == [1, 1]

    expiring = (
        tables.producers.c.append_time,
        tables.objects.c.since,
        tables.leases.c.expires,
        tables.writers.c.commit_time,
    )
    for column in expiring:
        assert await count(engine, column.table)
        await backdate(engine, column, 8 * DAY)
    await collector_of(engine).collect(grace_period=0)
    assert [await count(engine, column.table) for column in expiring] == [0, 0, 0, 0]
    assert (await kept.append(Record(b"v"))).offset == 1


async def test_gc_scans_outside_the_lock_that_appends_take(embedded_engine):
    """SQLite has one lock for all writes, so none may walk a table that grows with the data."""
    engine = embedded_engine
    log = await open_log(engine, {"retention.bytes": "0"})
    await log.append(Record(b"v"))
    await compact(engine)
    written = []

    def record(connection, cursor, statement, parameters, context, many):
        if threading.current_thread().name.startswith("metadata-write") and not many:
            written.append((statement, parameters))

    sa.event.listen(engine.metadata._pool, "before_cursor_execute", record)
    await apply_retention(engine)
    await collector_of(engine).find_orphans(older_than=0)
    assert await objects_after_gc(engine) == []
    database = sqlite3.connect(engine.metadata_url.removeprefix("sqlite:///"))
    scans = [
        statement
        for statement, parameters in written
        for *_, step in database.execute(f"EXPLAIN QUERY PLAN {statement}", parameters)
        if step.split()[:2] in [["SCAN", table] for table in ("objects", "log_index", "producers")]
    ]
    database.close()
    assert written
    assert scans == []


async def test_compactors_at_once_compact_each_record_once(stores, engine):
    log_ids = await new_logs(engine, 20)
    await asyncio.gather(*(append(engine, log_id, b"%d" % log_id) for log_id in log_ids))
    async with stores.open(lease_duration=600) as one, stores.open(lease_duration=600) as other:
        await asyncio.gather(compact(one), compact(other))
    assert len(await keys_in(engine, "compacted")) == len(await objects_after_gc(engine)) == 20
    for log_id in log_ids:
        assert await read_all(engine, log_id) == [(0, b"%d" % log_id)]


async def test_a_dead_compactors_work_passes_on_when_its_lease_ends(engine):
    log = await open_log(engine)
    await log.append(Record(b"v"))
    await engine.metadata.write(
        leases.claim, [f"compaction/{log.id % SHARDS}"], 1, HOUR, watermark=False
    )
    await compact(engine)
    assert await keys_in(engine, "compacted") == []
    await backdate(engine, tables.leases.c.expires, HOUR)
    await compact(engine)
    assert len(await keys_in(engine, "compacted")) == 1


async def test_a_compactor_that_wakes_after_a_takeover_changes_nothing(stores, engine, monkeypatch):
    log = await open_log(engine)
    await log.append(Record(b"v"))
    paused, woken = asyncio.Event(), asyncio.Event()
    async with stores.open(lease_duration=3600) as sleeper:
        put = sleeper.objects.put

        async def slow(key, data):
            paused.set()
            await woken.wait()
            await put(key, data)

        monkeypatch.setattr(sleeper.objects, "put", slow)
        stale = asyncio.create_task(compact(sleeper))
        await eventually(paused.is_set)
        await log.append(Record(b"w"))

        async def taken_over():
            await backdate(engine, tables.leases.c.expires, DAY)
            await compact(engine)
            return await keys_in(engine, "compacted")

        published = await eventually(taken_over)
        woken.set()
        with pytest.raises(LeaseLost):
            await stale
    assert [entry.key for entry in await engine.logs.entries(log.id)] == published
    assert await offsets(log) == [0, 1]


async def test_a_backlog_is_compacted_a_window_at_a_time(embedded_stores):
    async with embedded_stores.open(compaction_bytes=20_000) as engine:
        log = await open_log(engine)
        for _ in range(6):
            await log.append(Record(bytes(10_000)))
        await compact(engine)
        assert [entry.records for entry in await engine.logs.entries(log.id)] == [2, 2, 2]


@pytest.mark.parametrize("too_slow", [StoreUnavailable, LeaseLost])
async def test_a_window_that_is_never_done_in_time_is_made_smaller(embedded_stores, too_slow):
    async with embedded_stores.open(compaction_bytes=100_000, flush_interval=0) as engine:
        log, put = await open_log(engine), engine.objects.put
        for n in range(8):
            await log.append(Record(random.Random(n).randbytes(10_000)))

        async def slow(key, data):
            if len(data) > 50_000:
                raise too_slow("it took too long")
            await put(key, data)

        engine.objects.put, compaction = slow, compaction_of(engine)
        for _ in range(20):
            with contextlib.suppress(too_slow):
                await compaction.run()
        assert (await engine.reader.bounds([log.id]))[log.id].compacted == 8


async def test_compaction_goes_on_after_the_clock_was_set_back(embedded_engine):
    engine = embedded_engine
    log = await open_log(engine)
    await log.append(Record(b"v"))
    await backdate(engine, tables.logs.c.waiting_since, -DAY)
    await compaction_of(engine).run(older_than=30)
    assert len(await keys_in(engine, "compacted")) == 1


@pytest.mark.parametrize("compacted", [False, True], ids=["wal", "parquet"])
async def test_verify_names_the_log_offsets_and_object(stores, engine, compacted):
    log = await open_log(engine)
    for _ in range(3):
        await log.append([Record(b"value")] * 2)
        if compacted:
            await compact(engine)
    assert await damage(engine) == []
    _, flipped, missing = (entry.key for entry in await engine.logs.entries(log.id))
    data = bytearray(await engine.objects.get(flipped))
    data[len(data) // 2] ^= 1
    await engine.objects.put(flipped, data)
    await engine.objects.delete([missing])

    assert [found[:4] for found in await damage(engine, deep=False)] == [(log.id, 4, 6, missing)]
    assert [found.describe("orders-0").split(" fails")[0] for found in await damage(engine)] == [
        f"orders-0, offsets 2 to 3: object {flipped}",
        f"orders-0, offsets 4 to 5: object {missing} is missing",
    ]
    async with stores.open() as uncached:
        damaged = await StreamCatalog(uncached).open_log("shop/orders")
        assert (await damaged.read_entries()).next_offset == 2
        with pytest.raises(DamagedObject, match=flipped):
            await damaged.read_entries(2)


async def test_verify_finds_ranges_that_overlap(embedded_engine):
    engine = embedded_engine
    log = await open_log(engine)
    await log.append([Record(b"v")] * 4)
    [entry] = await engine.logs.entries(log.id)
    await engine.metadata.write(index.add, [entry._replace(end=2)], watermark=False)
    [found] = await damage(engine, deep=False)
    assert found[:3] == (log.id, 0, 4)
    assert "overlaps" in found.cause
