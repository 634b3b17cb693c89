"""A read returns the same records whichever tier holds them."""

import asyncio

import pytest

from lakestream.api.logs import Tier
from lakestream.api.units import MIB
from lakestream.repair.verify import verify
from lakestream.roles.compactor import compaction_of, maintenance_of
from lakestream.roles.gc import apply_retention, collector_of
from tests.support.logs import append, keys_in, new_logs, read_all


@pytest.mark.parametrize("profile", ["Standard", "LowLatency"])
async def test_records_stay_the_same_through_every_tier(stores, profile):
    async with stores.open(flush_interval=0.01, row_group_bytes=4000) as engine:
        log_ids = await new_logs(engine, 2, {"lakestream.profile": profile})
        sent = []
        for round_ in range(9):
            values = [f"{round_}-{n}".encode() * 50 for n in range(30)]
            await asyncio.gather(*(append(engine, log_id, *values) for log_id in log_ids))
            sent += values
            fresh = (await engine.logs.entries(log_ids[0]))[-1]
            assert fresh.tier is (Tier.WAL if profile == "Standard" else Tier.INLINE)
            assert await read_all(engine, log_ids[0]) == list(enumerate(sent))
            await compaction_of(engine).run()
        await maintenance_of(engine).run()
        await apply_retention(engine)
        await collector_of(engine).find_orphans(0)
        await collector_of(engine).collect(0)

        assert await keys_in(engine, "wal") == []
        assert len(await keys_in(engine, "compacted")) == 2
        assert [damage async for damage in verify(engine, deep=True)] == []
        for max_bytes in (1, 3000, MIB):
            assert await read_all(engine, log_ids[1], 250, max_bytes) == list(enumerate(sent))[250:]
        table, following = await engine.reader.records(log_ids[0], 7, 200)
        assert (table["value"].to_pylist(), following) == (sent[7:200], 200)
