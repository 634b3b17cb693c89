"""The offsets that several recoveries pass are more than a batch's 32-bit deltas can span."""

import asyncio

import pytest

import lakestream as library
from lakestream import Record
from lakestream.repair.survey import INLINE_LEAP
from lakestream.roles.compactor import maintenance_of
from lakestream.storage.cluster import fence
from tests.support.brokers import ThreadBroker
from tests.support.clients import consume
from tests.support.lifecycle import HOUR, age, compact, damage
from tests.support.logs import AUTO, append, new_logs
from tests.support.recovery import emptied, recovered

RECOVERIES = 5


@pytest.mark.parametrize("policy", ["delete", "compact"])
async def test_readers_cross_billions_of_offsets_in_every_tier(
    embedded_stores, monkeypatch, policy
):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", 0.2)
    stores, values = embedded_stores, [b"%d" % n for n in range(11)]
    records = [Record(value, b"%d" % (n % 10)) for n, value in enumerate(values)]
    async with stores.open() as engine:
        [log_id] = await new_logs(engine, config=AUTO | {"cleanup.policy": policy})
        await append(engine, log_id, *records[:3])
        await engine.shipper.wait(at_once=True)
    for _ in range(RECOVERIES):
        report = await recovered(stores := emptied(stores))
    assert report.ends[log_id] == 3 + RECOVERIES * INLINE_LEAP

    def by_kafka(count, start):
        with ThreadBroker(stores) as broker:
            return consume(broker.address, "orders", count, offsets={0: start})

    async def assert_readable(wanted):
        assert await asyncio.to_thread(by_kafka, len(wanted), 0) == wanted
        assert await asyncio.to_thread(by_kafka, 1, 4) == [b"3"]
        async with library.open(metadata=stores.metadata, storage=stores.storage) as catalog:
            log = await catalog.open_log(*await catalog.list_streams("shop"))
            assert [record.value async for record in log.records()] == wanted
            cursor = await log.open_cursor(f"after {len(wanted)}")
            assert [record.value async for record in cursor] == wanted

    async with stores.open() as engine:
        await append(engine, log_id, records[3])
        await assert_readable(values[:4])
        for record in records[4:]:
            await compact(engine)
            await append(engine, log_id, record)
        await compact(engine)
        await age(engine, log_id, 2 * HOUR)
        await maintenance_of(engine).run()
        assert len(await engine.logs.entries(log_id)) == 1
        await assert_readable(values[policy == "compact" :])
        assert await damage(engine) == []
