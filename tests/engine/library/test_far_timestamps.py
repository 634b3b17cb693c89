"""A timestamp far in the future is stored as it was sent, and holds nothing up."""

import pytest

from lakestream import Record
from lakestream.records.batches import MAX_TIMESTAMP
from lakestream.storage.gc import retention
from tests.support.lifecycle import HOUR, age

NOW = 1_767_225_600_000


@pytest.mark.parametrize("far", [NOW * 1000, NOW * 10**6, MAX_TIMESTAMP])
async def test_it_is_read_found_and_expired_like_any_other(catalog, engine, tiers, far):
    await catalog.create_stream("shop/far", config={"retention.ms": str(HOUR)})
    log = await catalog.open_log("shop/far")
    times = [NOW, far, -1, NOW + 1]
    await log.append([Record(b"v", timestamp=time) for time in times])
    async for _ in tiers():
        assert [record.timestamp async for record in log.records()] == times
        assert await engine.reader.offset_at_time(log.id, NOW + 1) == (1, far)
        assert await engine.reader.newest_record(log.id) == (1, far)
    await age(engine, log.id, 2 * HOUR)
    await retention.apply(engine.metadata, engine.catalog, None)
    assert (await engine.reader.bounds([log.id]))[log.id].start == len(times)
