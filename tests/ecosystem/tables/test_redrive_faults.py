"""Redrives through crashes and races on every sink, and of many random changes."""

import pytest

from lakestream.tables.delivery.claimed_table import ClaimedTable
from tests.engine.tables.delivery.test_redrive import (
    APPEND,
    DEAD,
    UPSERT,
    ask,
    crashes_at_each_step,
    follows_random_changes,
    result,
    row,
    started,
)
from tests.support.lake_fixtures import harness, iceberg, iceberg_harness, lake
from tests.support.stalling import stalled_worker

__all__ = ["harness", "iceberg", "iceberg_harness", "lake"]
pytestmark = pytest.mark.long


@pytest.mark.parametrize("policy", [APPEND, UPSERT], ids=["append", "upsert"])
async def test_a_crash_at_each_step_of_a_redrive(lake, policy):
    await crashes_at_each_step(lake, policy)


@pytest.mark.parametrize("stalls_in", ["commit", "rewrite"])
async def test_two_workers_do_one_redrive(lake, embedded_stores, stalls_in):
    await started(lake, APPEND)
    await lake.deliver(row(1, DEAD), b"{")
    await ask(lake, APPEND)
    async with stalled_worker(lake, embedded_stores, ClaimedTable, stalls_in):
        await lake.deliver(row(2, 2), b"[")
    assert await result(lake) == (1, 0, 2)
    assert await lake.column("id") == [0, 1, 2]


@pytest.mark.parametrize("key", [["id"], ["code"]], ids=["the source's key", "another key"])
@pytest.mark.parametrize("seed", range(8))
async def test_random_changes_end_as_their_source_does(iceberg, key, seed):
    await follows_random_changes(iceberg, key, seed)
