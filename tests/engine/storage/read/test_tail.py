"""Readers that wait at the end of a log."""

import asyncio

from lakestream.api.logs import PartitionRead
from tests.support.logs import append, new_logs


async def test_a_waiting_reader_is_woken_by_another_process(stores):
    async with stores.open(flush_interval=0.01) as writing, stores.open() as reading:
        [log_id] = await new_logs(writing)
        assert not await reading.reader.wait({log_id: 0}, 0.01)
        waiting = asyncio.create_task(reading.reader.wait({log_id: 0}, 60))
        await append(writing, log_id, b"a")
        assert await waiting
        [fetched] = await reading.reader.fetch([PartitionRead(log_id, 0, 100)], 100)
        assert fetched.next_offset == 1
