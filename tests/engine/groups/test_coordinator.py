"""The coordinator's queues. tests/engine/kafka/handlers/groups drives it over the wire."""

import asyncio
import contextlib
import gc
import weakref

from lakestream.api.access import Access
from lakestream.api.users import Operation
from lakestream.auth.acl import BoundAccess, RequiredAcl
from lakestream.groups import coordinator as coordination
from lakestream.groups.coordinator import GroupCoordinator
from lakestream.groups.offsets import Commit, Committed, MemberIdentity
from lakestream.groups.sql import offsets
from lakestream.runtime.tasks import stop
from tests.support.waiting import eventually

ANYONE = BoundAccess(Access("default"), RequiredAcl(group=Operation.READ))


async def test_requests_whose_clients_left_are_let_go_while_the_store_is_stuck(embedded_engine):
    class Request:
        """Stands for a step, and for a part of a commit."""

    # It is not running, so nothing leaves its queue of commits.
    coordinator = GroupCoordinator(embedded_engine.metadata, embedded_engine.pairing.fence)
    requests = [Request(), Request()]
    alive = weakref.WeakSet(requests)
    async with contextlib.AsyncExitStack() as stuck:
        for _ in range(2):
            await stuck.enter_async_context(coordinator._transactions)
        callers = [
            asyncio.create_task(coordinator.submit(ANYONE, "g", requests.pop(), str)),
            asyncio.create_task(
                coordinator.commit(Commit(MemberIdentity(ANYONE, "g"), {}, age_ms=requests.pop()))
            ),
        ]
        await asyncio.sleep(0)
        await stop(*callers)
        del callers
        await eventually(lambda: gc.collect() >= 0 and not alive)
    await eventually(lambda: not coordinator._queues)


async def test_idle_consumers_commits_wait_for_one_that_has_news(embedded_engine, monkeypatch):
    batches, store = [], offsets.commit
    monkeypatch.setattr(coordination, "IDLE_COMMIT_PAUSE", 600)
    monkeypatch.setattr(coordination, "_IDLE_AFTER", 0)
    monkeypatch.setattr(
        offsets, "commit", lambda c, batch: batches.append(batch) or store(c, batch)
    )
    coordinator = GroupCoordinator(embedded_engine.metadata, embedded_engine.pairing.fence)

    def commit(number, offset):
        identity = MemberIdentity(ANYONE, f"g{number}")
        return coordinator.commit(Commit(identity, {1: Committed(offset)}, connection_id=number))

    async with coordinator.running():
        for number in range(5):
            await commit(number, 1)
        idle = []
        for number in range(4):
            idle.append(asyncio.create_task(commit(number, 1)))
            await asyncio.sleep(0.02)
        await asyncio.gather(commit(4, 2), *idle)
    repeated = [[each.repeated for each in batch] for batch in batches]
    assert repeated == [[False]] * 5 + [[True, True, True, True, False]]
