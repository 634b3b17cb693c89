"""The records that reached a WAL object after the last cut."""

import contextlib

import pytest

from lakestream.api import errors
from lakestream.metadata.log.append import Append
from lakestream.metadata.log.objects import MAX_KEY_AGE_MS, new_name
from lakestream.roles.gc import collector_of
from lakestream.storage.cluster import fence
from lakestream.storage.formats import wal
from tests.support.batches import client_batch
from tests.support.lifecycle import compact, damage
from tests.support.logs import AUTO, append, keys_in, new_logs, queue, read_all
from tests.support.recovery import emptied, recovered, stop_shipping
from tests.support.transactions import EngineProducer


@pytest.fixture(autouse=True)
def short_fence(monkeypatch):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", 0.2)


def batch(sequence, epoch=0):
    return client_batch(
        [(1, None, b"%d/%d" % (epoch, sequence), ())], producer=(7, epoch, sequence)
    )


async def upload(engine, log_id, *batches, age_ms=0):
    """An object whose commit the journal does not have."""
    data, _ = wal.encode([Append(log_id, each, 1, 1, False, None, 0) for each in batches])
    await engine.objects.put(f"wal/{new_name(engine.clock.now_ms() - age_ms)}", data)


async def values(engine, log_id):
    return [value for _, value in await read_all(engine, log_id)]


async def test_later_records_return_past_every_offset_that_was_issued(stores, postgres):
    async with stores.open() as engine:
        [plain] = await new_logs(engine)
        [fast] = await new_logs(engine, 1, AUTO, topic="fast")
        await new_logs(engine, topic="quiet")
        for log_id in (plain, fast):
            await append(engine, log_id, b"exact")
        await engine.metadata.shipped()
        stop_shipping(engine)
        await append(engine, plain, b"a", b"b")
        await append(engine, plain, b"c")
        await append(engine, fast, b"inline")
        assert (await append(engine, fast, bytes(200_000))).offset == 2
    new = emptied(stores, postgres)
    _, *lines = (await recovered(new)).lines()
    assert lines == [
        "- orders partition 0 (log 1): exact below offset 1; records salvaged: 3, at offsets 4 to "
        "6; writing goes on at 7",
        "- fast partition 0 (log 2): exact below offset 1; records salvaged: 1, at offsets "
        "1000000002 to 1000000002; later small batches, which only the database had, may be "
        "missing; writing goes on at 1000000003",
        "- quiet partition 0 (log 3): exact below offset 0",
        "- objects that the database does not know move to set-aside/: 0",
    ]
    async with new.open() as engine:
        assert (
            bytes(await engine.objects.get("recoveries/1.txt")).decode().endswith(f"{lines[-1]}\n")
        )
        for _ in ("in the WAL objects", "compacted"):
            assert await read_all(engine, plain) == [(0, b"exact"), (4, b"a"), (5, b"b"), (6, b"c")]
            assert await values(engine, fast) == [b"exact", bytes(200_000)]
            assert await damage(engine) == []
            await compact(engine)
            await collector_of(engine).collect(0)
        assert await keys_in(engine, "wal") == []


async def test_an_idempotent_producers_batches_return_once_and_in_its_order(embedded_stores):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine)
        for sequence in range(8):
            await queue(engine, log_id, batch(sequence))
        await upload(engine, log_id, batch(0, epoch=1), batch(11), age_ms=3000)
        await upload(engine, log_id, batch(9), batch(1), age_ms=2000)
        await upload(engine, log_id, batch(8), batch(9), batch(7), age_ms=1000)
    new = emptied(embedded_stores)
    await recovered(new)
    async with new.open() as engine:
        expected = [*(b"0/%d" % n for n in (*range(10), 11)), b"1/0"]
        assert await values(engine, log_id) == expected
        # The producer outlived the loss, sends its last batch again, and goes on.
        for sequence in (0, 1):
            await queue(engine, log_id, batch(sequence, epoch=1))
        assert await values(engine, log_id) == [*expected, b"1/1"]


async def test_what_cannot_be_appended_is_set_aside_and_counted(embedded_stores):
    async with embedded_stores.open() as engine:
        log_id, closed = await new_logs(engine, 2)
        await append(engine, log_id, b"exact")
        await engine.logs.fence(closed)
        await engine.metadata.shipped()
        stop_shipping(engine)
        producer = EngineProducer(engine)
        await producer.write(log_id, b"of a", b"transaction")
        await producer.end(commit=True)
        with contextlib.suppress(errors.LogFenced):
            await append(engine, closed, b"refused")
        await upload(engine, 99, batch(0))
        await upload(engine, log_id, batch(0), age_ms=MAX_KEY_AGE_MS + 60_000)
    new = emptied(embedded_stores)
    told = "\n".join((await recovered(new)).lines())
    assert (
        "(log 1): exact below offset 1; records set aside, of a transaction or a closed log: 2"
        in told
    )
    assert (
        "(log 2): exact below offset 0; records set aside, of a transaction or a closed log: 1"
        in told
    )
    assert "log 99, which no topic has: records set aside: 1" in told
    async with new.open() as engine:
        assert (await values(engine, log_id), await values(engine, closed)) == ([b"exact"], [])
        assert len(await keys_in(engine, "set-aside")) == 4
