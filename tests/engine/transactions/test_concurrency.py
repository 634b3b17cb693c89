"""Producers, compaction and a reader at once, on PostgreSQL, where their transactions overlap."""

import asyncio
import random

from lakestream.api.logs import PartitionRead
from lakestream.api.units import MIB
from lakestream.metadata.log import rows as logs
from lakestream.roles.compactor import compaction_of
from tests.support.logs import AUTO, append, new_logs, read_all, records_of
from tests.support.stores import Stores
from tests.support.transactions import EngineProducer


async def test_a_reader_gets_exactly_what_was_committed(postgres_url, embedded_stores):
    stores = Stores(postgres_url, embedded_stores.storage)
    async with stores.open() as one, stores.open() as other:
        log_ids = await new_logs(one, 3, AUTO)
        await other.catalog.refresh()
        committed, finished = {log_id: set() for log_id in log_ids}, asyncio.Event()

        async def produce(seed):
            choose, engine = random.Random(seed), (one, other)[seed % 2]
            producer = EngineProducer(engine, f"t{seed}")
            for number in range(12):
                value, chosen = b"%d-%d" % (seed, number), choose.sample(log_ids, 2)
                for log_id in chosen:
                    await producer.write(log_id, value)
                await append(engine, chosen[0], value + b" plain")
                committed[chosen[0]].add(value + b" plain")
                await producer.end(commit := choose.random() < 0.5)
                for log_id in chosen if commit else ():
                    committed[log_id].add(value)

        async def compact():
            while not finished.is_set():
                await compaction_of(one).run()

        async def follow(log_id):
            values, offset = [], 0
            while True:
                last = finished.is_set()
                [found] = await other.reader.fetch([PartitionRead(log_id, offset, MIB)], MIB, True)
                assert found.error is None
                values += [r.value for r in records_of(found.batches) if r.offset >= offset]
                if (offset := found.next_offset) == found.bounds.end and last:
                    return values
                await other.reader.wait({log_id: offset}, 0.02)

        beside = asyncio.gather(compact(), *map(follow, log_ids))
        try:
            await asyncio.gather(*map(produce, range(4)))
        finally:
            finished.set()
        _, *followed = await beside
        await compaction_of(one).run()
        for log_id, values in zip(log_ids, followed, strict=True):
            assert sorted(values) == sorted(committed[log_id])
            assert [value for _, value in await read_all(one, log_id)] == values
        rows = (await one.metadata.read(logs.load)).values()
        assert {(row.waiting_bytes, row.inline_bytes) for row in rows} == {(0, 0)}
