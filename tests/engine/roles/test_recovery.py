"""Roles on a database that is empty or behind: they wait, and GC recovers it only when asked."""

import asyncio
import contextlib
import dataclasses
import signal
import sys
from pathlib import Path

import pytest
import requests

from lakestream.api.owners import StoresOwner
from lakestream.metadata.cluster import identity, owner
from lakestream.roles import recovery
from lakestream.roles.recovery_state import RecoveryState, Stage
from lakestream.roles.settings import ProcessSettings
from lakestream.runtime.backoff import Backoff
from lakestream.runtime.tasks import stop
from lakestream.storage.cluster import fence
from lakestream.storage.cluster.pairing import read_marker
from lakestream.storage.formats import journal
from tests.support.logs import append, new_logs, read_all
from tests.support.recovery import SHORT_FENCE, backup, emptied, unpaired
from tests.support.roles import RoleProcess
from tests.support.stores import Stores
from tests.support.waiting import DEADLINE, eventually

VALUES = [b"first", b"second"]
DEMO = StoresOwner("LakestreamCluster data/demo", "uid")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", SHORT_FENCE)
    monkeypatch.setattr(recovery, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(recovery, "RETRY", Backoff(0.1, factor=1))


@dataclasses.dataclass
class Vigil:
    task: asyncio.Task
    said: list

    async def says(self, words):
        return await eventually(lambda: next((s for s in self.said if words in s), None))

    async def ends(self):
        await asyncio.wait_for(self.task, DEADLINE)


@contextlib.asynccontextmanager
async def waiting(stores, **settings):
    said, settings = [], ProcessSettings(stores.metadata, stores.storage, **settings)
    task = asyncio.create_task(recovery.await_recovery(settings, said.append))
    try:
        yield Vigil(task, said)
    finally:
        await stop(task)


async def written(stores, postgres=None):
    """Stores the two values. Gives a backup from between them."""
    async with stores.open() as engine:
        (log_id,) = await new_logs(engine)
        await append(engine, log_id, VALUES[0])
    earlier = backup(stores, postgres)
    async with stores.open() as engine:
        await append(engine, log_id, VALUES[1])
    return earlier


async def values_in(stores):
    async with stores.open() as engine:
        (log_id,) = engine.catalog.current.topics["orders"].log_ids
        return [value for _, value in await read_all(engine, log_id)]


async def marker_of(stores):
    async with unpaired(stores) as engine:
        return await read_marker(engine.objects)


async def token_of(stores):
    return (await marker_of(stores)).recovery_token


async def recovers(stores, token, **settings):
    async with waiting(stores, recover=token, **settings) as gc:
        await gc.ends()


def files_in(stores, folder):
    found = Path(stores.storage.removeprefix("file://"), folder).rglob("*")
    return sorted(filter(Path.is_file, found))


@pytest.mark.parametrize("loss", ["is empty", "is behind"])
async def test_the_token_recovers_the_database_and_the_other_roles_go_on(stores, postgres, loss):
    earlier = await written(stores, postgres)
    lost = emptied(stores, postgres) if loss == "is empty" else earlier
    async with waiting(lost) as broker:
        state = RecoveryState.parse(await broker.says(f"the database {loss}"))
        assert state[:2] == (await token_of(lost), Stage.NEEDED)
        await recovers(lost, state.token)
        await broker.ends()
    assert await values_in(lost) == VALUES


async def test_a_database_that_lacks_only_the_last_cut_is_behind(embedded_stores):
    async with embedded_stores.open() as engine:
        (log_id,) = await new_logs(engine)
        await engine.shipper.wait(at_once=True)
        await engine.pairing.advance()
        engine.pairing._raise_watermark = lambda *_: asyncio.sleep(0)
        earlier = backup(embedded_stores)
        await append(engine, log_id, VALUES[0])
    async with unpaired(earlier) as engine:
        row, _ = await engine.metadata.read(identity.inspect)
    assert row.identity.watermark == (await marker_of(earlier)).watermark
    await recovers(earlier, await token_of(earlier))
    assert await values_in(earlier) == VALUES[:1]


async def test_a_wrong_or_spent_token_changes_nothing(embedded_stores):
    await written(embedded_stores)
    spent = await token_of(embedded_stores)
    await recovers(emptied(embedded_stores), spent)
    lost, marker = emptied(embedded_stores), await marker_of(embedded_stores)
    assert marker.recovery_token != spent
    for token in (spent, f"{spent}-skip-damage", "00000000-2"):
        async with waiting(lost, recover=token) as gc:
            await gc.says(f"recovery {marker.recovery_token} is needed")
    assert await marker_of(lost) == marker
    async with unpaired(lost) as engine:
        assert await engine.metadata.read(identity.inspect) == (None, False)


async def test_damage_is_named_and_needs_the_object_or_the_second_token(embedded_stores):
    await written(embedded_stores)
    lost, token = emptied(embedded_stores), await token_of(embedded_stores)
    last = files_in(lost, journal.SEGMENTS)[-1]
    content, marker = last.read_bytes(), await marker_of(lost)
    last.write_bytes(content[:-1])
    async with waiting(lost, recover=token) as gc:
        assert last.name in await gc.says(f"recovery {token} has met damage")
        assert await marker_of(lost) == marker
        last.write_bytes(content)
        await gc.ends()
    assert await values_in(lost) == VALUES

    async with lost.open() as engine:
        await append(engine, engine.catalog.current.topics["orders"].log_ids[0], b"third")
        await engine.shipper.wait(at_once=True)
    files_in(lost, journal.SEGMENTS)[-1].write_bytes(b"damaged")
    lost = emptied(lost)
    await recovers(lost, f"{await token_of(lost)}-skip-damage")
    assert await values_in(lost) == VALUES


async def test_no_token_is_offered_where_a_recovery_cannot_help(embedded_stores, tmp_path):
    await written(embedded_stores)
    token, other = await token_of(embedded_stores), Stores.embedded(tmp_path)
    await written(other)
    crossed = Stores(other.metadata, embedded_stores.storage)
    async with waiting(crossed, recover=token) as gc:
        await gc.ends()
    assert (gc.said, await token_of(crossed)) == ([], token)

    for file in files_in(embedded_stores, journal.CHECKPOINTS):
        file.unlink()
    async with waiting(emptied(embedded_stores), recover=token) as gc:
        assert RecoveryState.parse(await gc.says("has no journal")) is None


async def test_a_bucket_that_another_database_writes_to_is_pointed_out(embedded_engine):
    engine = embedded_engine
    async with waiting(emptied(Stores(engine.metadata_url, engine.storage_url))) as broker:
        assert "writing" not in await broker.says("is needed")
        await new_logs(engine)
        await engine.shipper.wait(at_once=True)
        await engine.pairing.advance()
        await broker.says("processes on another database are writing to that bucket now")


async def test_only_the_owner_recovers_and_a_rebuilt_database_is_its_own(embedded_stores):
    await written(embedded_stores)
    first = emptied(embedded_stores)
    await recovers(first, await token_of(first), owner=DEMO)
    await recovers(emptied(first), await token_of(first))  # Which leaves `first` behind.
    token, other = await token_of(first), StoresOwner("LakestreamCluster data/other", "other")
    with pytest.raises(owner.StoresInUse, match="takeOverFrom: data/demo"):
        await recovers(first, token, owner=other)
    assert await token_of(first) == token
    await recovers(first, token, owner=StoresOwner(other.name, other.uid, "data/demo"))
    assert await values_in(first) == VALUES


class Pod(RoleProcess):
    """Its start does not wait for it to be ready."""

    def __init__(self, role, stores, fence_seconds=SHORT_FENCE, **variables):
        super().__init__(role, stores, **variables)
        self.variables["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
        self._fence_seconds = fence_seconds

    def command(self):
        *_, main, role = super().command()
        short = "from lakestream.storage.cluster import fence; fence.FENCE_TIMEOUT = "
        return [sys.executable, "-c", f"{short}{self._fence_seconds}{main}", role]

    def answers(self):
        return True

    async def says(self, words):
        def readiness():
            return requests.get(f"http://127.0.0.1:{self.metrics_port}/readyz", timeout=5).text

        await eventually(lambda: words in readiness(), ignoring=OSError)


async def test_pods_wait_unready_and_a_killed_recovery_is_run_again(embedded_stores):
    await written(embedded_stores)
    lost, marker = emptied(embedded_stores), await marker_of(embedded_stores)
    token = marker.recovery_token

    async def is_fenced():
        return (await marker_of(lost)).watermark > marker.watermark

    with Pod("broker", lost) as broker:
        await broker.says(f"recovery {token} is needed")
        with Pod("gc", lost, fence_seconds=600, RECOVER=token) as gc:
            await gc.says(f"recovery {token} is running: Fencing")
            await eventually(is_fenced)
            gc.end(signal.SIGKILL)
        with Pod("gc", lost, RECOVER=token) as gc:
            await gc.says("ok\n")
            await broker.says("ok\n")
            for words in ("The plan:", "Filling the database", "exact below offset 2"):
                assert words in gc.log()
    assert await values_in(lost) == VALUES
