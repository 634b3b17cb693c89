"""A fetch loads a bounded number of index entries."""

import asyncio
import itertools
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


@pytest.mark.parametrize("logs", [1, 2])
async def test_a_lookup_visits_only_what_it_asks_for_when_statistics_are_stale(server_engine, logs):
    [log_id] = await new_logs(server_engine, 1, {"lakestream.profile": "LowLatency"})
    await append(server_engine, log_id, b"tiny")

    def visited(connection):
        [entry] = index.between(connection, log_id, inline=True)
        run = connection.exec_driver_sql

        def add(log_ids, offsets):
            copies = itertools.product(offsets, log_ids)
            index.add(connection, (entry._replace(log_id=i, start=n, end=n + 1) for n, i in copies))

        add(range(log_id, log_id + 100), range(1, 40))
        run("ANALYZE log_index")
        add([log_id], range(40, 3000))
        count = "SELECT pg_stat_get_xact_tuples_returned('log_index_pkey'::regclass)"
        before = run(count).scalar()
        found = index.following(connection, [PartitionRead(log_id, 0, MIB)] * logs, 1000)
        assert list(map(len, found)) == [1000] * logs
        return run(count).scalar() - before

    assert 1000 * logs <= await server_engine.metadata.write(visited, watermark=False) < 1100 * logs
