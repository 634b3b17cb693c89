"""What reads and failed commits may hold."""

import asyncio
import gc
import weakref
from unittest.mock import Mock

import pytest

from lakestream.api.errors import StoreUnavailable
from lakestream.api.logs import PartitionRead
from lakestream.metadata.log import index
from lakestream.storage.read import loader
from tests.support.logs import append, new_logs
from tests.support.waiting import eventually


@pytest.mark.parametrize(("allowed", "served"), [(1, 1), (1200, 2), (1201, 3), (10_000, 4)])
async def test_logs_past_the_entries_of_one_fetch_wait_and_skip_nothing(
    engine, monkeypatch, allowed, served
):
    monkeypatch.setattr(index, "_FOLLOWING_BYTES", allowed)
    log_ids = await new_logs(engine, 4)
    await asyncio.gather(*(append(engine, log_id, b"a") for log_id in log_ids))
    fetched = await engine.reader.fetch(
        [PartitionRead(log_id, 0, 2**20) for log_id in log_ids], 2**20
    )
    found = [(bool(each.batches), each.next_offset, each.error) for each in fetched]
    assert found == [(True, 1, None)] * served + [(False, 0, None)] * (4 - served)


async def test_few_of_another_brokers_objects_are_read_at_once(embedded_stores, monkeypatch):
    monkeypatch.setattr(loader, "_TAIL_AGE_MS", 3_600_000)
    async with embedded_stores.open(flush_size=1) as writing, embedded_stores.open() as reading:
        [log_id] = await new_logs(writing)
        await asyncio.gather(*(append(writing, log_id, b"a") for _ in range(20)))
        get, under_way, counts = reading.objects.get, set(), []

        async def counted(key):
            if key.startswith("wal/"):
                under_way.add(key)
                counts.append(len(under_way))
            try:
                return await get(key)
            finally:
                under_way.discard(key)

        monkeypatch.setattr(reading.objects, "get", counted)
        [fetched] = await reading.reader.fetch([PartitionRead(log_id, 0, 2**20)], 2**20)
    assert fetched.next_offset == len(counts) == 20
    assert max(counts) <= 8


async def test_what_a_failed_commit_left_in_a_cycle_is_freed(embedded_engine, monkeypatch):
    commit, errors = embedded_engine.metadata.commit, []

    async def failing_once(*arguments, **options):
        if errors:
            return await commit(*arguments, **options)
        error = StoreUnavailable("down")  # Its traceback holds this frame, which holds it.
        errors.append(weakref.ref(error))
        raise error

    [log_id] = await new_logs(embedded_engine)
    monkeypatch.setattr(embedded_engine.metadata, "commit", failing_once)
    gc.disable()
    try:
        await append(embedded_engine, log_id, b"a")
        await eventually(lambda: errors[0]() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize(("max_bytes", "queries", "served"), [(2500, 1, 2), (2**20, 2, 30)])
async def test_later_logs_are_looked_up_only_when_the_first_leave_room(
    engine, monkeypatch, max_bytes, queries, served
):
    log_ids = await new_logs(engine, 30)
    await asyncio.gather(*(append(engine, log_id, bytes(1000)) for log_id in log_ids))
    monkeypatch.setattr(index, "following", following := Mock(wraps=index.following))
    fetched = await engine.reader.fetch(
        [PartitionRead(log_id, 0, 2**20) for log_id in log_ids], max_bytes
    )
    assert [each.next_offset for each in fetched] == [1] * served + [0] * (30 - served)
    assert following.call_count == queries
