"""A fetch loads a bounded number of index entries."""

import asyncio
from unittest.mock import Mock

import pytest

from lakestream.api.logs import PartitionRead
from lakestream.api.units import MIB
from lakestream.metadata.log import index
from tests.support.logs import append, new_logs


@pytest.mark.parametrize(("allowed", "served"), [(1, 1), (1200, 2), (1201, 3), (10_000, 4)])
async def test_logs_past_the_entries_of_one_fetch_wait_and_skip_nothing(
    engine, monkeypatch, allowed, served
):
    monkeypatch.setattr(index, "_FOLLOWING_BYTES", allowed)
    log_ids = await new_logs(engine, 4, {"lakestream.profile": "Standard"})
    await asyncio.gather(*(append(engine, log_id, b"a") for log_id in log_ids))
    fetched = await engine.reader.fetch([PartitionRead(log_id, 0, MIB) for log_id in log_ids], MIB)
    found = [(bool(each.batches), each.next_offset, each.error) for each in fetched]
    assert found == [(True, 1, None)] * served + [(False, 0, None)] * (4 - served)


@pytest.mark.parametrize(
    ("profile", "max_bytes", "queries", "served"),
    [("LowLatency", 2500, 1, 2), ("LowLatency", MIB, 2, 30), ("Standard", 2500, 2, 2)],
)
async def test_later_logs_are_looked_up_only_when_the_first_leave_room_or_share_objects(
    engine, monkeypatch, profile, max_bytes, queries, served
):
    log_ids = await new_logs(engine, 30, {"lakestream.profile": profile})
    await asyncio.gather(*(append(engine, log_id, bytes(1000)) for log_id in log_ids))
    monkeypatch.setattr(index, "following", following := Mock(wraps=index.following))
    fetched = await engine.reader.fetch(
        [PartitionRead(log_id, 0, MIB) for log_id in log_ids], max_bytes
    )
    assert [each.next_offset for each in fetched] == [1] * served + [0] * (30 - served)
    assert following.call_count == queries
