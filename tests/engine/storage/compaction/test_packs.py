"""Small logs of a wide cluster share packs, and each gets its Parquet file at its own pace."""

import asyncio
import contextlib
import threading

import psycopg
import pytest
from prometheus_client import REGISTRY

from lakestream import Record
from lakestream.api.logs import PartitionRead, Tier, is_pack
from lakestream.api.units import KIB, MIB
from lakestream.metadata.log import compaction, trim
from lakestream.metadata.log import rows as logs
from lakestream.records import batches
from lakestream.roles.compactor import compaction_of
from lakestream.storage.compaction import packs, schedule, windows
from tests.support.lifecycle import damage, objects_after_gc
from tests.support.logs import append, keys_in, new_logs, read_all
from tests.support.waiting import eventually
from tests.support.wide import INTERVAL, STANDARD, let_pass, steady_puts_per_gib

INLINE = {"lakestream.profile": "LowLatency"}
UNLOCKED_LOGS = "SELECT id FROM logs ORDER BY id FOR UPDATE SKIP LOCKED"
WAITING = """
SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'
AND query NOT LIKE '%leases%'
"""
SLOW = 600  # An interval at which even one log is packed before it gets its file.


async def after(engine, seconds, interval=SLOW):
    await let_pass(engine, seconds)
    await compaction_of(engine).run(interval)


async def row_of(engine, log_id):
    return (await engine.metadata.read(logs.load, [log_id]))[log_id]


async def layout(engine, log_id):
    return [
        ("pack" if is_pack(entry.key) else entry.tier.name.lower(), entry.start, entry.end)
        for entry in await engine.logs.entries(log_id)
    ]


async def fetched(engine, log_id):
    [data] = await engine.reader.fetch([PartitionRead(log_id, 0, MIB)], MIB)
    return batches.decode(data.batches)


def lag():
    return REGISTRY.get_sample_value("lakestream_compaction_lag_seconds")


async def test_many_small_logs_share_one_pack_and_later_get_a_file_each(engine):
    log_ids = await new_logs(engine, 40, STANDARD) + await new_logs(engine, 24, INLINE, "inline")
    for n in range(3):
        await asyncio.gather(*(append(engine, i, b"%d/%d" % (i, n)) for i in log_ids))
    sent = {i: [(n, b"%d/%d" % (i, n)) for n in range(3)] for i in log_ids}
    await after(engine, 30, INTERVAL)

    [pack] = await objects_after_gc(engine)
    assert packs.log_ends(pack, await engine.objects.get(pack)) == dict.fromkeys(log_ids, 3)
    assert await engine.metadata.read(logs.inline_backlog) == (0, None)
    assert await layout(engine, log_ids[0]) == await layout(engine, log_ids[-1]) == [("pack", 0, 3)]
    assert {i: await read_all(engine, i) for i in log_ids} == sent
    assert await damage(engine) == []

    await after(engine, 30, INTERVAL)
    left = await objects_after_gc(engine)
    assert sorted(int(key.split("/")[1]) for key in left) == sorted(log_ids)
    assert {i: await read_all(engine, i) for i in log_ids} == sent
    assert await engine.metadata.read(logs.waiting) == {}


async def test_a_busy_log_does_not_give_a_quiet_one_a_file(embedded_stores):
    async with embedded_stores.open(compaction_bytes=50 * KIB, file_bytes=64 * KIB) as engine:
        busy, quiet = await new_logs(engine, 2, STANDARD)
        files = []
        for _ in range(26):
            await asyncio.gather(append(engine, quiet, b"q"), append(engine, busy, bytes(60 * KIB)))
            await after(engine, 50)
            files.append(len(await keys_in(engine, f"compacted/{quiet}")))
        assert (files[10], files[11], files[21], files[25]) == (0, 1, 1, 2)
        assert await layout(engine, busy) == [("parquet", n, n + 1) for n in range(26)]


async def test_a_packed_log_gets_its_file_once_it_is_large(embedded_stores):
    async with embedded_stores.open(file_bytes=50 * KIB, row_group_bytes=7 * KIB) as engine:
        [log_id] = await new_logs(engine, 1, INLINE)
        seen = []
        for _ in range(6):
            for _ in range(3):
                await append(engine, log_id, bytes(3 * KIB))
            await after(engine, 61)
            seen.append(await layout(engine, log_id))
        assert seen[0] == [("pack", 0, 2), ("pack", 2, 3)]
        assert {tier for tier, _, _ in seen[4]} == {"pack"}
        assert seen[5] == [("parquet", 0, 18)]


async def test_joined_entries_keep_their_log_append_times(embedded_engine):
    engine = embedded_engine
    [log_id] = await new_logs(engine, 1, INLINE | {"message.timestamp.type": "LogAppendTime"})
    for _ in range(3):
        await append(engine, log_id, Record(b"v", timestamp=5))
        await let_pass(engine, 1)
    await let_pass(engine, 60)
    before = await fetched(engine, log_id)
    assert len({record.timestamp for record in before}) == 3
    await compaction_of(engine).run(SLOW)
    assert await layout(engine, log_id) == [("pack", 0, 3)]
    assert await fetched(engine, log_id) == before
    assert await engine.reader.offset_at_time(log_id, before[2].timestamp) == (
        2,
        before[2].timestamp,
    )
    await after(engine, SLOW)
    assert await layout(engine, log_id) == [("parquet", 0, 3)]
    assert await fetched(engine, log_id) == before


async def test_entries_are_not_joined_across_a_gap(embedded_engine):
    engine = embedded_engine
    [log_id] = await new_logs(engine)

    def leap(connection):
        row = logs.lock(connection, [log_id])[log_id]
        logs.save(connection, [row._replace(end_offset=row.end_offset + 100)], "end_offset")

    for value in (b"a", b"b"):
        await append(engine, log_id, value)
        await engine.metadata.write(leap, watermark=False)
    await after(engine, 61)
    assert await layout(engine, log_id) == [("pack", 0, 1), ("pack", 101, 102)]
    assert (await row_of(engine, log_id)).compacted_offset == 0
    await after(engine, SLOW)
    assert await read_all(engine, log_id) == [(0, b"a"), (101, b"b")]
    assert (await row_of(engine, log_id)).compacted_offset == 202


async def test_a_trim_during_the_upload_or_after_it_leaves_the_counts_right(engine, monkeypatch):
    [log_id] = await new_logs(engine, 1, INLINE)
    for value in (b"a", b"b", b"c"):
        await append(engine, log_id, value)
    put = engine.objects.put

    async def erase(offset):
        await engine.metadata.write(
            lambda c: trim.trim(c, log_id, offset, erase=True), watermark=False
        )

    async def overtaken(key, data):
        await erase(2)
        await append(engine, log_id, b"d")
        await put(key, data)

    monkeypatch.setattr(engine.objects, "put", overtaken)
    await after(engine, 61)
    assert await read_all(engine, log_id) == [(2, b"c"), (3, b"d")]
    _, loose = await engine.logs.entries(log_id)
    for offset in (2, 3):
        await erase(offset)
        row = await row_of(engine, log_id)
        assert (row.waiting_bytes, row.inline_bytes) == (loose.size, loose.size)
        assert row.waiting_since == loose.append_time


def select(engine, query):
    with psycopg.connect(engine.metadata.url) as connection:
        return connection.execute(query).fetchall()


@contextlib.asynccontextmanager
async def pass_held_after(engine, monkeypatch, step):
    """For the block, a packing pass stands still in its transaction, just after that step."""
    act, reached, resumed = getattr(compaction, step), threading.Event(), threading.Event()

    def held(*arguments):
        result = act(*arguments)
        reached.set()
        resumed.wait()
        return result

    monkeypatch.setattr(compaction, step, held)
    passing = asyncio.create_task(after(engine, 61))
    try:
        await eventually(reached.is_set)
        yield
        assert not passing.done()
    finally:
        resumed.set()
        await passing


async def test_a_trim_that_meets_compaction_holds_up_no_append(server_engine, monkeypatch):
    engine = server_engine
    [log_id] = await new_logs(engine, 1, INLINE)
    for value in (b"a", b"b"):
        await append(engine, log_id, value)

    async with pass_held_after(engine, monkeypatch, "_remove"):
        trimming = asyncio.create_task(engine.logs.trim(log_id, 1))
        await eventually(lambda: select(engine, WAITING))
        assert select(engine, UNLOCKED_LOGS) == [(log_id,)]
        await append(engine, log_id, b"c")
    assert await trimming == 1
    assert await layout(engine, log_id) == [("pack", 0, 2), ("inline", 2, 3)]
    assert await read_all(engine, log_id) == [(1, b"b"), (2, b"c")]


async def test_appends_go_on_while_what_a_pass_left_is_counted(server_engine, monkeypatch):
    engine = server_engine
    busy, quiet = await new_logs(engine, 2, INLINE)
    await asyncio.gather(append(engine, busy, b"a"), append(engine, quiet, b"a"))
    put = engine.objects.put

    async def overtaken(key, data):
        if is_pack(key):
            await append(engine, busy, b"b")
        await put(key, data)

    monkeypatch.setattr(engine.objects, "put", overtaken)
    async with pass_held_after(engine, monkeypatch, "_totals"):
        assert select(engine, UNLOCKED_LOGS) == [(busy,), (quiet,)]
        await asyncio.gather(append(engine, busy, b"c"), append(engine, quiet, b"c"))
    for log_id, count in ((busy, 2), (quiet, 1)):
        _, *loose = await engine.logs.entries(log_id)
        row, size = await row_of(engine, log_id), sum(entry.size for entry in loose)
        assert (len(loose), row.waiting_bytes, row.inline_bytes) == (count, size, size)
        assert row.waiting_since == loose[0].append_time


async def test_a_window_holds_fewer_inline_bytes_than_wal_bytes(embedded_engine):
    engine, counts = embedded_engine, []
    for name, config in (("wal", STANDARD), ("inline", INLINE)):
        [log_id] = await new_logs(engine, 1, config, name)
        for _ in range(6):
            await append(engine, log_id, bytes(100 * KIB))
        cut = windows.Windows(engine.metadata, 600 * KIB).by_time({log_id: (0, 6)})
        counts.append(len([window async for window in cut]))
    assert counts == [1, 3]


async def test_packed_records_do_not_make_later_inline_ones_look_stale(embedded_engine):
    engine = embedded_engine
    [log_id] = await new_logs(engine, 1, INLINE)
    await append(engine, log_id, b"a")
    await after(engine, 61, 3600)
    await after(engine, 1800, 3600)
    appended = await append(engine, log_id, b"b")
    assert await layout(engine, log_id) == [("pack", 0, 1), ("inline", 1, 2)]
    assert (await engine.metadata.read(logs.inline_backlog))[1] == appended.append_time


async def test_a_lost_pack_holds_back_its_own_logs_and_shows_as_lag(embedded_engine):
    engine = embedded_engine
    lost, healthy = await new_logs(engine, 2, INLINE)
    await append(engine, lost, b"a")
    await after(engine, 61)
    await engine.objects.delete(await keys_in(engine, "wal"))
    await asyncio.gather(append(engine, lost, b"b"), append(engine, healthy, b"c"))
    await after(engine, 61)
    await after(engine, 400)
    assert lag() == 0
    await after(engine, 2 * schedule.MAX_FILE_WAIT)
    assert lag() > schedule.MAX_FILE_WAIT
    assert await layout(engine, lost) == [("pack", 0, 1), ("pack", 1, 2)]
    assert await layout(engine, healthy) == [("parquet", 0, 1)]


async def test_a_long_backlog_is_looked_up_once_and_ends_in_one_file_a_log(engine, monkeypatch):
    monkeypatch.setattr(windows, "_MAX_HEADS", 100)
    monkeypatch.setattr(schedule, "FEW_LOGS", 2)
    log_ids = await new_logs(engine, 10, INLINE)
    for n in range(30):
        await asyncio.gather(*(append(engine, i, b"%d" % n) for i in log_ids))
    entries = sum([len(await engine.logs.entries(i)) for i in log_ids])
    heads, looked_up = windows.compaction.heads, []

    def counted(*arguments):
        found = heads(*arguments)
        looked_up.append(len(found))
        return found

    monkeypatch.setattr(windows.compaction, "heads", counted)
    await compaction_of(engine).run()
    assert max(looked_up) <= 100
    assert entries <= sum(looked_up) <= 1.2 * entries
    for log_id in log_ids:
        assert await layout(engine, log_id) == [("parquet", 0, 30)]
        assert await read_all(engine, log_id) == [(n, b"%d" % n) for n in range(30)]


async def test_a_topic_with_a_short_key_compaction_lag_does_not_wait(embedded_engine):
    engine = embedded_engine
    hurried = {"cleanup.policy": "compact", "max.compaction.lag.ms": "1000"}
    log_ids = await new_logs(engine, 1, hurried, "keyed") + await new_logs(engine, 64)
    await asyncio.gather(*(append(engine, i, Record(b"v", b"k")) for i in log_ids))
    await after(engine, 30, INTERVAL)
    tiers = [(await engine.logs.entries(i))[0].tier for i in log_ids]
    assert tiers == [Tier.PARQUET] + 64 * [Tier.WAL]


@pytest.mark.parametrize(
    ("interval", "waiting", "seconds"),
    [(32, 16, 32), (32, 200, 200), (32, 20_000, 900), (600, 500, 600), (3600, 20_000, 3600)],
)
def test_the_wait_for_a_file_grows_with_the_cluster_up_to_a_bound(interval, waiting, seconds):
    assert schedule.file_wait(interval, waiting) == seconds


@pytest.mark.long
async def test_a_steady_wide_load_takes_at_most_300_puts_a_gib(embedded_stores):
    assert await steady_puts_per_gib(embedded_stores, seconds=200) <= 300
