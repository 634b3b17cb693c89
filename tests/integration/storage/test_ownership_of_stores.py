"""A pair of stores serves one LakestreamCluster."""

import asyncio

import pytest

from lakestream.metadata import ownership, recovery
from lakestream.storage.ownership import StoresInUse, owning
from tests.support.roles import RoleProcess

NEVER = 3600


def of(engine, owner, patience=NEVER):
    return owning(engine.metadata, owner, interval=0.02, patience=patience)


async def test_one_owners_processes_run_together_and_keep_another_out(stores):
    async with stores.open() as one, stores.open() as other, of(one, "first"), of(other, "first"):
        with pytest.raises(StoresInUse, match="in use by first"):
            async with of(other, "second"):
                pass
        assert (await one.metadata.write(ownership.claim, "first", None)).owner == "first"


async def test_a_newcomer_adopts_stores_that_were_left(engine):
    await engine.metadata.write(ownership.claim, "first", None)
    async with of(engine, "second", patience=0):
        assert (await engine.metadata.write(ownership.claim, "first", None)).owner == "second"


async def test_a_recovery_keeps_the_owner(engine):
    await engine.metadata.write(ownership.claim, "first", None)
    await engine.metadata.write(recovery.resume, {"catalog_version": 100}, {}, [])
    assert (await engine.metadata.write(ownership.claim, "second", None)).owner == "first"


async def test_a_lease_that_was_renewed_meanwhile_is_not_taken(engine):
    held = await engine.metadata.write(ownership.claim, "first", None)
    earlier = held._replace(renewed=held.renewed - 1)
    assert await engine.metadata.write(ownership.claim, "second", earlier) == held


async def test_a_process_that_wakes_to_find_another_owner_stops(stores):
    async with (
        stores.open() as one,
        stores.open() as other,
        owning(one.metadata, "first", interval=0.3),
    ):
        seen = await other.metadata.write(ownership.claim, "second", None)
        while seen.owner != "second":
            seen = await other.metadata.write(ownership.claim, "second", seen)
        async with asyncio.timeout(120):
            assert "in use by second" in str(await one.failure())


def test_a_second_clusters_broker_stops_at_its_start_and_names_the_first(embedded_stores):
    with RoleProcess("gc", embedded_stores, OWNER="LakestreamCluster data/first") as first:
        second = RoleProcess("broker", embedded_stores, OWNER="LakestreamCluster data/second")
        with pytest.raises(RuntimeError, match="exited") as ended, second:
            pass
        assert "in use by LakestreamCluster data/first" in str(ended.value)
        assert "serves Kafka" not in str(ended.value)
        assert first.answers()
