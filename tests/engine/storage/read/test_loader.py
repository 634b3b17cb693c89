"""The reads in flight hold a bounded amount of memory."""

import asyncio

from lakestream.api.logs import PartitionRead
from lakestream.api.units import MIB
from lakestream.storage.read import loader
from tests.support.logs import append, new_logs


async def test_few_of_another_brokers_objects_are_read_at_once(embedded_stores, monkeypatch):
    monkeypatch.setattr(loader, "_TAIL_AGE_MS", 3_600_000)
    async with embedded_stores.open(flush_size=1) as writing, embedded_stores.open() as reading:
        [log_id] = await new_logs(writing, 1, {"lakestream.profile": "Standard"})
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
        [fetched] = await reading.reader.fetch([PartitionRead(log_id, 0, MIB)], MIB)
    assert fetched.next_offset == len(counts) == 20
    assert max(counts) <= 8
