"""A pair of stores serves one LakestreamCluster."""

import asyncio
import urllib.error

import pytest

from lakestream.api.errors import StoreUnavailable
from lakestream.api.owners import DEV, StoresOwner
from lakestream.metadata.address import database_digest
from lakestream.metadata.cluster import owner
from lakestream.metadata.cluster.owner import StoresInUse
from lakestream.storage.cluster import fence
from lakestream.storage.cluster.owner import owning
from tests.support.recovery import SHORT_FENCE, recovered
from tests.support.roles import RoleProcess

NEVER = 10**6
FIRST = StoresOwner("LakestreamCluster data/first", "uid-1")
TWIN = StoresOwner(FIRST.name, "uid-2")
SECOND = StoresOwner("LakestreamCluster data/second", "uid-3")
HEIR = StoresOwner(SECOND.name, SECOND.uid, take_over_from="data/first")


def of(engine, owner, patience=NEVER, on_wait=print):
    return owning(engine.metadata, owner, on_wait, interval=0.02, patience=patience)


async def has_run(engine, owner):
    async with of(engine, owner, patience=1):
        pass


async def test_one_owners_processes_run_together_and_keep_another_out(stores):
    async with stores.open() as one, stores.open() as other, of(one, FIRST), of(other, FIRST):
        with pytest.raises(StoresInUse, match="in use by LakestreamCluster data/first"):
            await has_run(other, SECOND)
        assert await one.metadata.read(owner.holder) == FIRST.name


@pytest.mark.parametrize(
    "newcomer", [SECOND, StoresOwner(SECOND.name, take_over_from="data/third"), StoresOwner(DEV)]
)
async def test_another_name_does_not_get_stores_that_were_left(embedded_engine, newcomer):
    await has_run(embedded_engine, FIRST)
    with pytest.raises(StoresInUse, match=r"set spec\.takeOverFrom: data/first"):
        await has_run(embedded_engine, newcomer)


@pytest.mark.parametrize("newcomer", [HEIR, TWIN], ids=["takeOverFrom", "same name"])
async def test_a_successor_waits_for_as_long_as_the_first_renews(engine, newcomer):
    leases = {owner.LEASE: FIRST.name, owner.uid_lease(FIRST.name): FIRST.uid}
    looks = []

    class Metadata:
        """The first renews between any two of the newcomer's first ten polls."""

        async def write(self, *arguments, watermark):
            for lease, token in leases.items() if len(looks) < 10 else ():
                await engine.metadata.write(owner.claim, token, None, lease, watermark=False)
            return await engine.metadata.write(*arguments, watermark=watermark)

    async with owning(Metadata(), newcomer, looks.append, interval=0.02, patience=3):
        assert len(looks) == 10 + 3
        assert "in use by" in looks[0] and FIRST.name in looks[0]


async def test_an_outage_of_the_database_starts_the_wait_again(embedded_engine):
    await has_run(embedded_engine, FIRST)
    looks = []

    class Metadata:
        async def write(self, *arguments, watermark):
            if 3 <= len(looks) < 8:
                raise StoreUnavailable("down")
            return await embedded_engine.metadata.write(*arguments, watermark=watermark)

    async with owning(Metadata(), HEIR, looks.append, interval=0.01, patience=3):
        assert (looks[3:8], len(looks)) == (["down"] * 5, 8 + 4)


async def test_a_cluster_adopts_the_stores_that_dev_has_left(embedded_engine):
    await has_run(embedded_engine, StoresOwner(DEV))
    await has_run(embedded_engine, FIRST)
    assert await embedded_engine.metadata.read(owner.holder) == FIRST.name


async def test_an_upgraded_process_starts_at_once_beside_those_that_know_no_uid(engine):
    waits = []
    async with of(engine, StoresOwner(FIRST.name)), of(engine, FIRST, on_wait=waits.append):
        assert waits == []


async def test_a_recovery_keeps_the_owner(stores, monkeypatch):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", SHORT_FENCE)
    async with stores.open() as engine:
        await has_run(engine, FIRST)
    await recovered(stores, of_a_copy=True)
    async with stores.open() as engine:
        assert await engine.metadata.read(owner.holder) == FIRST.name
        lease = owner.uid_lease(FIRST.name)
        held = await engine.metadata.write(owner.claim, TWIN.uid, None, lease, watermark=False)
        assert held.owner == FIRST.uid


async def test_a_lease_that_was_renewed_meanwhile_is_not_taken(engine):
    held = await engine.metadata.write(owner.claim, "first", None, watermark=False)
    earlier = held._replace(renewed=held.renewed - 1)
    assert await engine.metadata.write(owner.claim, "second", earlier, watermark=False) == held


@pytest.mark.parametrize("lease", [owner.LEASE, owner.uid_lease(FIRST.name)])
async def test_a_process_that_wakes_to_find_another_owner_stops(stores, lease):
    async with (
        stores.open() as one,
        stores.open() as other,
        owning(one.metadata, FIRST, print, interval=0.3),
    ):
        seen = await other.metadata.write(owner.claim, "second", None, lease, watermark=False)
        while seen.owner != "second":
            seen = await other.metadata.write(owner.claim, "second", seen, lease, watermark=False)
        async with asyncio.timeout(120):
            assert "has taken them over" in str(await one.monitor.failure())


class Waiting(RoleProcess):
    """Counts as started once /readyz says whom it waits for."""

    def answers(self):
        try:
            self.get("/readyz")
        except urllib.error.HTTPError as error:
            self.says = error.read().decode()
            return "in use by" in self.says
        except OSError:
            return False
        raise AssertionError("it is ready")


def test_beside_a_live_cluster_another_name_stops_and_a_successor_says_that_it_waits(
    embedded_stores,
):
    with RoleProcess("gc", embedded_stores, OWNER=FIRST.name, OWNER_UID=FIRST.uid) as first:
        second = RoleProcess("broker", embedded_stores, OWNER=SECOND.name)
        with pytest.raises(RuntimeError, match="exited") as ended, second:
            pass
        assert "in use by LakestreamCluster data/first" in str(ended.value)
        assert "serves Kafka" not in str(ended.value)
        with Waiting("gc", embedded_stores, OWNER=TWIN.name, OWNER_UID=TWIN.uid) as twin:
            assert "another LakestreamCluster data/first (uid uid-1)" in twin.says
        with Waiting("gc", embedded_stores, OWNER=HEIR.name, TAKE_OVER_FROM="data/first") as heir:
            assert "this one starts when" in heir.says
        assert first.answers()


def test_a_restarted_container_refuses_another_database_than_its_pod_was_made_for(server_stores):
    made_for = database_digest(server_stores.metadata)
    with RoleProcess("gc", server_stores, METADATA_DIGEST=made_for) as gc:
        gc.variables["LAKESTREAM_METADATA"] += "_restored"
        with pytest.raises(RuntimeError, match="another database than this pod was made for"):
            gc.restart()
