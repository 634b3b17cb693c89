"""Key compaction, for cleanup.policy=compact and compact,delete."""

import asyncio
import errno
import random
import tempfile

import numpy as np
import pytest

from lakestream import InvalidRecord, Record
from lakestream.api.units import GIB, MIB
from lakestream.metadata.log.rows import load, set_materialized
from lakestream.records import arrow
from lakestream.roles.compactor import maintenance_of
from lakestream.roles.gc import apply_retention
from lakestream.storage.compaction import key_map
from lakestream.storage.options import EngineOptions
from tests.support.lifecycle import (
    HOUR,
    age,
    compact,
    damage,
    give_table,
    objects_after_gc,
    offsets,
    open_log,
)
from tests.support.logs import read_all
from tests.support.waiting import DEADLINE

EAGER = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"}


async def put(engine, log, keys):
    """A capital letter is the tombstone of its small one."""
    await log.append(Record(None if k.isupper() else b"v", k.lower().encode()) for k in keys)
    await compact(engine)
    await maintenance_of(engine).run()


async def test_the_latest_record_of_each_key_keeps_its_offset(engine):
    log = await open_log(engine, EAGER)
    await put(engine, log, "abca")
    assert await offsets(log) == [1, 2, 3]
    await put(engine, log, "bb")
    await put(engine, log, "ca")
    assert [offset for offset, _ in await read_all(engine, log.id)] == [5, 6, 7]
    assert (await log.get_first_offset(), await log.get_message_count()) == (0, 3)
    assert len(await objects_after_gc(engine)) == 2
    assert await damage(engine) == []


async def test_a_null_key_is_refused_and_an_empty_one_is_a_key(embedded_engine):
    log = await open_log(embedded_engine, EAGER)
    with pytest.raises(InvalidRecord, match="no key"):
        await log.append([Record(b"v", b"k"), Record(b"v")])
    await put(embedded_engine, log, ["", "a", ""])
    assert await offsets(log) == [1, 2]


async def test_a_tombstone_lasts_its_retention(engine):
    log = await open_log(engine, EAGER | {"delete.retention.ms": str(3 * HOUR)})
    await put(engine, log, "abA")
    await age(engine, log.id, 2 * HOUR)
    await put(engine, log, "B")
    assert await offsets(log) == [2, 3]
    await age(engine, log.id, 2 * HOUR)
    await maintenance_of(engine).run()
    assert await offsets(log) == [3]
    await age(engine, log.id, 4 * HOUR)
    await maintenance_of(engine).run()
    # A consumer still reaches the end of a log that has lost every record.
    assert await read_all(engine, log.id) == []
    assert await objects_after_gc(engine) == []
    assert (await log.append(Record(b"v", b"a"))).offset == 4


async def test_a_record_stays_for_the_minimum_lag(embedded_engine):
    engine = embedded_engine
    log = await open_log(engine, EAGER | {"min.compaction.lag.ms": str(HOUR)})
    await put(engine, log, "aa")
    assert await offsets(log) == [0, 1]
    await age(engine, log.id, 2 * HOUR)
    await put(engine, log, "bb")
    assert await offsets(log) == [1, 2, 3]


async def test_a_little_dirt_waits_for_the_ratio_or_the_maximum_lag(embedded_engine):
    engine = embedded_engine
    log = await open_log(engine, {"cleanup.policy": "compact", "max.compaction.lag.ms": str(HOUR)})
    await put(engine, log, "abcdefghijklmnopqrstuvwxyz")
    await put(engine, log, "a")
    assert await offsets(log) == list(range(27))
    await age(engine, log.id, 2 * HOUR)
    await maintenance_of(engine).run()
    assert await offsets(log) == list(range(1, 27))


async def test_compact_and_delete_both_apply(embedded_engine):
    engine = embedded_engine
    log = await open_log(engine, EAGER | {"cleanup.policy": "compact,delete"})
    await put(engine, log, "ab")
    await age(engine, log.id, 8 * 24 * HOUR)
    await put(engine, log, "cc")
    await apply_retention(engine)
    assert await offsets(log) == [3]


async def test_key_compaction_waits_for_a_table(embedded_engine):
    engine = embedded_engine
    log = await open_log(engine, EAGER)
    await give_table(engine)
    await put(engine, log, "aaaa")
    for materialized, left in ((0, [0, 1, 2, 3]), (2, [1, 2, 3]), (4, [3])):
        await engine.metadata.write(set_materialized, {log.id: materialized}, watermark=False)
        await maintenance_of(engine).run()
        assert await offsets(log) == left


async def test_more_keys_than_memory_holds_are_compacted(embedded_stores):
    async with embedded_stores.open(key_map_bytes=2000, row_group_bytes=300) as engine:
        log = await open_log(engine, EAGER)
        await put(engine, log, [f"key {n % 50}" for n in range(150)])
        assert await offsets(log) == list(range(100, 150))


@pytest.mark.parametrize("key_map_bytes", [300, 4000, 2**20])
@pytest.mark.parametrize("weak_hash", [False, True])
async def test_exactly_the_latest_records_stay(
    embedded_stores, monkeypatch, key_map_bytes, weak_hash
):
    """With maps that take several rounds, that spill and that fit, and hashes that half collide."""
    fingerprints = arrow.fingerprints
    if weak_hash:
        mask = np.array([3 << 62, 2**64 - 1], np.uint64)
        monkeypatch.setattr(arrow, "fingerprints", lambda *given: fingerprints(*given) & mask)
    options = {"key_map_bytes": key_map_bytes, "row_group_bytes": 400}
    async with embedded_stores.open(**options) as engine:
        log, choose, written = await open_log(engine, EAGER), random.Random(1), []
        for _ in range(3):
            keys = [f"{choose.choice('kkK')}{choose.randrange(150)}" for _ in range(110)]
            await put(engine, log, keys)
            written += keys
            latest = {key.lower(): offset for offset, key in enumerate(written)}
            assert await offsets(log) == sorted(latest.values())
        for _ in range(2):
            await age(engine, log.id, 48 * HOUR)
            await maintenance_of(engine).run()
        assert await offsets(log) == sorted(n for n in latest.values() if written[n].islower())


@pytest.mark.parametrize("keys", [400, 1600])
async def test_a_log_is_read_twice_however_many_keys_it_has(embedded_stores, monkeypatch, keys):
    async with embedded_stores.open(key_map_bytes=32_768, row_group_bytes=2000) as engine:
        log = await open_log(engine, EAGER)
        await log.append(Record(b"v", b"%d" % (n % keys)) for n in range(2 * keys))
        await compact(engine)
        [entry], get_range, read = await engine.logs.entries(log.id), engine.objects.get_range, []

        async def counted(key, start, length):
            read.append(length)
            return await get_range(key, start, length)

        monkeypatch.setattr(engine.objects, "get_range", counted)
        await maintenance_of(engine).run()
        assert entry.stored_size < sum(read) <= 2 * entry.stored_size
        assert await offsets(log) == list(range(keys, 2 * keys))


def test_two_maps_and_an_object_fit_a_gibibyte_of_scratch_space():
    options = EngineOptions()
    maps = 2 * key_map.capacity(options.key_map_bytes) * key_map._ROW_BYTES
    assert maps + options.merged_bytes < GIB - 256 * MIB


async def test_a_full_scratch_disk_only_delays_a_round(embedded_stores, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with embedded_stores.open(key_map_bytes=4000, row_group_bytes=400) as engine:
        log = await open_log(engine, EAGER)
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "TemporaryFile", full)
            with pytest.raises(OSError, match="No space"):
                await put(engine, log, [f"key {n % 50}" for n in range(150)])
        assert await offsets(log) == list(range(150))
        await maintenance_of(engine).run()
        assert await offsets(log) == list(range(100, 150))


async def test_the_reads_of_small_objects_overlap(embedded_engine, monkeypatch):
    engine = embedded_engine
    log = await open_log(engine, EAGER)
    for key in (b"a", b"b", b"c"):
        await log.append(Record(b"v", key))
        await compact(engine)
    get_range, together = engine.objects.get_range, asyncio.Barrier(3)

    async def held(*arguments):
        await asyncio.wait_for(together.wait(), DEADLINE)
        return await get_range(*arguments)

    monkeypatch.setattr(engine.objects, "get_range", held)
    await maintenance_of(engine).run()
    assert (await engine.metadata.read(load, [log.id]))[log.id].cleaned_offset == 3
