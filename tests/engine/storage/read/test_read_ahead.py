"""A consumer that keeps going finds its next records already read."""

import asyncio
import random

import pytest

from lakestream import Record
from lakestream.api.errors import DamagedObject, OffsetOutOfRange, StoreUnavailable
from lakestream.api.logs import PartitionRead
from lakestream.api.units import KIB, MIB
from lakestream.library.reading import LogView
from lakestream.storage.read import consumers, loader
from tests.support.lagging import Librdkafka, record_requests, settled
from tests.support.lifecycle import compact, objects_after_gc, open_log
from tests.support.logs import append, new_logs, read_all

GROUP = 20 * KIB
VALUES = [random.Random(n).randbytes(1000) for n in range(400)]
STANDARD = {"lakestream.profile": "Standard"}


@pytest.fixture(autouse=True)
def _no_pause_of_the_machine_is_idleness(monkeypatch):
    monkeypatch.setattr(consumers, "IDLE_AFTER", 3600)


async def compacted(engine):
    log = await open_log(engine, STANDARD)
    await log.append([Record(value) for value in VALUES])
    await compact(engine)
    [entry] = await engine.logs.entries(log.id)
    assert len(entry.groups) == 20
    return entry


async def fetch(engine, entry, offset):
    [fetched] = await engine.reader.fetch([PartitionRead(entry.log_id, offset, GROUP + KIB)], MIB)
    return fetched


@pytest.mark.parametrize(("room", "most"), [(MIB, 9), (70 * KIB, 21), (0, 21)])
async def test_a_replay_fetches_each_byte_once_whatever_the_room(
    embedded_stores, monkeypatch, room, most
):
    async with embedded_stores.open(row_group_bytes=GROUP, read_ahead_bytes=room) as engine:
        entry, held = await compacted(engine), []
        requests = record_requests(
            engine, monkeypatch, lambda _, data: held.append(engine.loader.consumers.held) or data
        )
        assert await read_all(engine, entry.log_id, 0, GROUP + KIB) == list(enumerate(VALUES))
        assert len(requests) <= most
        assert sum(request.length for request in requests) == entry.stored_size
        assert max(held) <= room


@pytest.mark.parametrize("logs", [1, 4])
async def test_no_later_fetch_waits_for_the_store_in_any_tier(embedded_stores, monkeypatch, logs):
    monkeypatch.setattr(loader, "_TAIL_AGE_MS", -3_600_000)
    options = {
        "row_group_bytes": GROUP,
        "tail_cache_bytes": 1,
        "read_ahead_bytes": logs * 300 * KIB,
    }
    async with embedded_stores.open(**options) as engine:
        log_ids = await new_logs(engine, logs, STANDARD)
        for at in range(0, 400, 10):
            await asyncio.gather(*(append(engine, log, *VALUES[at : at + 10]) for log in log_ids))
            if at in (70, 150, 230):
                await compact(engine)
        requests = record_requests(engine, monkeypatch)
        consumer = Librdkafka(engine, dict.fromkeys(log_ids, 0), GROUP + KIB, logs * (GROUP + KIB))
        await consumer.poll()
        await consumer.poll()
        while min(consumer.offsets.values()) < 400:
            await settled(engine)
            before = len(requests)
            await consumer.poll()
            assert len(requests) == before
        assert consumer.values == dict.fromkeys(log_ids, VALUES)


async def test_one_look_reads_nothing_ahead(embedded_stores, monkeypatch):
    async with embedded_stores.open(row_group_bytes=GROUP) as engine:
        entry = await compacted(engine)
        requests = record_requests(engine, monkeypatch)
        for group in (3, 9, 15):
            await fetch(engine, entry, entry.groups[group].end)
        await settled(engine)
        assert len(requests) == 4  # With the footer.


async def test_compaction_and_a_trim_overtake_what_was_read_ahead(embedded_stores, monkeypatch):
    monkeypatch.setattr(loader, "_TAIL_AGE_MS", -3_600_000)
    async with embedded_stores.open(row_group_bytes=GROUP, tail_cache_bytes=1) as engine:
        log = await open_log(engine, STANDARD)
        for at in range(0, 400, 25):
            await append(engine, log.id, *VALUES[at : at + 25])
        consumer = Librdkafka(engine, {log.id: 0}, 30 * KIB, MIB)
        await consumer.poll()
        await consumer.poll()
        await settled(engine)
        assert engine.loader.consumers.held
        await compact(engine)
        await objects_after_gc(engine)
        while consumer.offsets[log.id] < 200:
            await consumer.poll()
        assert consumer.values[log.id] == VALUES[: consumer.offsets[log.id]]
        await log.soft_trim(300)
        with pytest.raises(OffsetOutOfRange):
            await consumer.poll()
        await settled(engine)
        assert engine.loader.consumers.held == 0


async def test_damage_ahead_fails_only_the_read_that_gets_there(embedded_stores, monkeypatch):
    async with embedded_stores.open(row_group_bytes=GROUP) as engine:
        entry = await compacted(engine)

        def damaged(position, data):
            data, at = bytearray(data), entry.groups[5].position + 100 - position
            if 0 <= at < len(data):
                data[at] ^= 1
            return memoryview(data)

        with monkeypatch.context() as patch:
            record_requests(engine, patch, damaged)
            offset = 0
            while not (fetched := await fetch(engine, entry, offset)).error:
                offset = fetched.next_offset
        assert isinstance(fetched.error, DamagedObject)
        assert offset == entry.groups[4].end
        assert (await fetch(engine, entry, offset)).next_offset == entry.groups[5].end


async def test_a_failed_request_leaves_nobody_waiting(embedded_stores, monkeypatch):
    async with embedded_stores.open(row_group_bytes=GROUP) as engine:
        entry = await compacted(engine)
        offset = (
            await fetch(engine, entry, (await fetch(engine, entry, 0)).next_offset)
        ).next_offset

        def failing(position, data):
            raise StoreUnavailable("down")

        with monkeypatch.context() as patch:
            requests = record_requests(engine, patch, failing)
            assert isinstance((await fetch(engine, entry, offset)).error, StoreUnavailable)
            await settled(engine)
        assert len(requests) > 1
        rest = await read_all(engine, entry.log_id, offset, GROUP + KIB)
        assert rest == list(enumerate(VALUES))[offset:]


async def test_a_consumer_that_pauses_gives_up_its_room_and_does_not_waste_it_again(
    embedded_stores, monkeypatch
):
    async with embedded_stores.open(row_group_bytes=GROUP) as engine:
        entry = await compacted(engine)
        second = await fetch(engine, entry, (await fetch(engine, entry, 0)).next_offset)
        await settled(engine)
        for idle_after, is_held in ((3600, True), (-1, False)):
            monkeypatch.setattr(consumers, "IDLE_AFTER", idle_after)
            engine.loader.drop_unused()
            assert bool(engine.loader.consumers.held) == is_held
        monkeypatch.setattr(consumers, "IDLE_AFTER", 3600)
        requests = record_requests(engine, monkeypatch)
        await fetch(engine, entry, second.next_offset)
        await settled(engine)
        assert sum(r.length for r in requests) == entry.groups[2].length + entry.extents[0].length


@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize("limit", [{"max_records": 7}, {"max_bytes": 30 * KIB}])
async def test_the_library_is_read_ahead_for_though_it_takes_part_of_each_fetch(
    embedded_stores, monkeypatch, is_compacted, limit
):
    monkeypatch.setattr(loader, "_TAIL_AGE_MS", -3_600_000)
    async with embedded_stores.open(row_group_bytes=GROUP, tail_cache_bytes=1) as engine:
        log = await open_log(engine, STANDARD)
        for at in range(0, 400, 20):
            await append(engine, log.id, *VALUES[at : at + 20])
        if is_compacted:
            await compact(engine)
        stored = sum(
            e.stored_size if e.groups else e.size for e in await engine.logs.entries(log.id)
        )
        requests, view = record_requests(engine, monkeypatch), LogView(engine, log.id)
        offset, values, waits = 0, [], 0
        while offset < 400:
            before = len(requests)
            result = await view.read(offset, **limit)
            entries, offset = result.entries, result.next_offset
            values += (record.value for entry in entries for record in entry.records)
            waits += len(requests) != before
            await settled(engine)
        assert values == VALUES
        assert waits <= 4
        assert sum(request.length for request in requests) <= 1.2 * stored
