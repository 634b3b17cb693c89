"""A consumer that is behind on many uncompacted logs reads each WAL object about once."""

import asyncio
import random
from unittest.mock import Mock

import pytest

from lakestream.api.errors import MissingObject
from lakestream.api.logs import PartitionRead
from lakestream.api.units import KIB, MIB
from lakestream.metadata.log import index, rows
from lakestream.storage.read import consumers, loader
from tests.support.lagging import Java, Librdkafka, record_requests, settled
from tests.support.lifecycle import age
from tests.support.logs import append, keys_in, new_logs

LOGS, OBJECTS = 30, 40
# An object has 30 KiB. A fetch takes three, and a partition's limit reaches through half of all.
LIMITS = 20 * KIB, 100 * KIB
SMALL = {"tail_cache_bytes": 1, "replay_cache_bytes": 64 * KIB, "read_ahead_bytes": 700 * KIB}
STANDARD = {"lakestream.profile": "Standard"}


@pytest.fixture
def _all_is_old(monkeypatch):
    """No object belongs in the tail cache, and no pause of the machine makes a consumer idle."""
    monkeypatch.setattr(consumers, "IDLE_AFTER", 3600)
    monkeypatch.setattr(loader, "_TAIL_AGE_MS", -3_600_000)


async def backlog(engine, logs=LOGS, objects=OBJECTS, size=lambda place: 900):
    log_ids = await new_logs(engine, logs, STANDARD)
    choose = random.Random(1)
    sent = {
        log_id: [choose.randbytes(size(place)) for _ in range(objects)]
        for place, log_id in enumerate(log_ids)
    }
    for values in zip(*sent.values(), strict=True):
        await asyncio.gather(*map(append, [engine] * logs, log_ids, values))
    assert len(await keys_in(engine, "wal")) == objects
    return sent


def stored(sent):
    return sum(len(value) + 70 for values in sent.values() for value in values)


@pytest.mark.usefixtures("_all_is_old")
async def test_each_object_is_read_about_once(stores, monkeypatch):
    monkeypatch.setattr(consumers, "_FORGOTTEN_AFTER", 0)  # As if each round took long.
    async with stores.open(**SMALL) as engine:
        sent = await backlog(engine)
        requests = record_requests(engine, monkeypatch)
        for client in (Librdkafka, Java):
            requests.clear()
            assert await client(engine, dict.fromkeys(sent, 0), *LIMITS).read_all() == sent
            assert len(requests) <= 1.5 * OBJECTS
            assert sum(request.length for request in requests) <= 1.1 * stored(sent)
            await settled(engine)
            assert engine.loader.consumers.held == 0


@pytest.mark.usefixtures("_all_is_old")
@pytest.mark.parametrize("room", [0, 700 * KIB])
async def test_a_busy_log_keeps_the_others_with_it(embedded_stores, monkeypatch, room):
    async with embedded_stores.open(**SMALL | {"read_ahead_bytes": room}) as engine:
        sent = await backlog(engine, size=lambda place: 6000 if place == 7 else 100)
        requests = record_requests(engine, monkeypatch)
        assert await Librdkafka(engine, dict.fromkeys(sent, 0), *LIMITS).read_all() == sent
        assert len(requests) <= 1.2 * OBJECTS


@pytest.mark.usefixtures("_all_is_old")
@pytest.mark.parametrize("room", [0, 700 * KIB])
async def test_a_log_far_ahead_of_the_others_is_not_starved(embedded_stores, room):
    async with embedded_stores.open(**SMALL | {"read_ahead_bytes": room}) as engine:
        sent = await backlog(engine)
        ahead = list(sent)[-1]
        consumer = Librdkafka(engine, dict.fromkeys(sent, 0) | {ahead: OBJECTS - 2}, *LIMITS)
        while consumer.offsets[ahead] < OBJECTS:
            await consumer.poll()
            await settled(engine)  # Or a fetch takes whichever reads happen to have ended.
        assert min(consumer.offsets.values()) < OBJECTS // 2


@pytest.mark.usefixtures("_all_is_old")
async def test_consumers_at_different_places_share_the_memory(embedded_stores, monkeypatch):
    async with embedded_stores.open(**SMALL) as engine:
        sent, starts, held = await backlog(engine), (0, 0, 10, 20), []
        requests = record_requests(
            engine, monkeypatch, lambda _, data: held.append(engine.loader.consumers.held) or data
        )
        clients = [Librdkafka(engine, dict.fromkeys(sent, at), *LIMITS) for at in starts]
        found = await asyncio.gather(*(client.read_all() for client in clients))
        assert found == [{log: values[at:] for log, values in sent.items()} for at in starts]
        assert len(requests) <= 1.7 * sum(OBJECTS - at for at in starts)
        assert 0 < max(held) <= SMALL["read_ahead_bytes"]


async def test_a_consumer_of_one_log_reads_only_its_own_bytes(embedded_stores, monkeypatch):
    """The objects' names are recent, as those of copies are. Their records are not."""
    async with embedded_stores.open() as writing, embedded_stores.open() as reading:
        sent = await backlog(writing, objects=10)
        log_id = list(sent)[11]
        await age(writing, log_id, 10_000)
        requests = record_requests(reading, monkeypatch)
        own = {log_id: sent[log_id]}
        assert await Librdkafka(reading, {log_id: 0}, 2 * KIB, MIB).read_all() == own
        assert sum(request.length for request in requests) == stored(own)


async def test_tiny_inline_entries_come_by_the_thousand(engine, monkeypatch):
    [log_id] = await new_logs(engine, 1, {"lakestream.profile": "LowLatency"})
    await append(engine, log_id, b"tiny")

    def repeat(connection):
        [entry] = index.between(connection, log_id, inline=True)
        index.add(connection, (entry._replace(start=at, end=at + 1) for at in range(1, 3000)))
        row = rows.lock(connection, [log_id])[log_id]
        rows.save(connection, [row._replace(end_offset=3000)], "end_offset")

    await engine.metadata.write(repeat, watermark=False)
    monkeypatch.setattr(index, "following", following := Mock(wraps=index.following))
    consumer = Librdkafka(engine, {log_id: 0}, MIB, MIB)
    assert await consumer.read_all() == {log_id: [b"tiny"] * 3000}
    assert (consumer.fetches, following.call_count) == (1, 2)


@pytest.mark.usefixtures("_all_is_old")
async def test_a_lost_object_takes_no_other_log_s_turn(embedded_stores):
    async with embedded_stores.open(**SMALL | {"read_ahead_bytes": 0}) as engine:
        lost, *others = log_ids = await new_logs(engine, 9, STANDARD)
        await append(engine, lost, b"lost")
        await engine.objects.delete(await keys_in(engine, "wal"))
        for _ in range(10):
            await asyncio.gather(*(append(engine, log_id, bytes(900)) for log_id in others))
        offsets, failures = dict.fromkeys(log_ids, 0), 0
        for _ in range(24):
            reads = [PartitionRead(log_id, offset, KIB) for log_id, offset in offsets.items()]
            fetched = await engine.reader.fetch(reads, KIB)
            assert sum(len(each.batches) for each in fetched) <= KIB
            failures += isinstance(fetched[0].error, MissingObject)
            offsets = dict(zip(log_ids, (each.next_offset for each in fetched), strict=True))
        assert failures
        assert min(offsets[log_id] for log_id in others) >= 2
