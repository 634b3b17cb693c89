"""The coordinator's queues. tests/engine/kafka/handlers/groups drives it over the wire."""

import asyncio
import contextlib
import gc
import weakref

from lakestream.api.access import Access
from lakestream.api.users import Operation
from lakestream.auth.acl import BoundAccess, RequiredAcl
from lakestream.groups.coordinator import GroupCoordinator
from lakestream.runtime.tasks import stop
from tests.support.waiting import eventually

ANYONE = BoundAccess(Access("default"), RequiredAcl(group=Operation.READ))


async def test_requests_whose_clients_left_are_let_go_while_the_store_is_stuck(embedded_engine):
    class Request:
        """Stands for a step, and for a commit."""

    # It is not running, so nothing leaves its queue of commits.
    coordinator = GroupCoordinator(embedded_engine.metadata, embedded_engine.pairing.fence)
    requests = [Request(), Request()]
    alive = weakref.WeakSet(requests)
    async with contextlib.AsyncExitStack() as stuck:
        for _ in range(2):
            await stuck.enter_async_context(coordinator._transactions)
        callers = [
            asyncio.create_task(coordinator.submit(ANYONE, "g", requests.pop(), str)),
            asyncio.create_task(coordinator.commit(requests.pop())),
        ]
        await asyncio.sleep(0)
        await stop(*callers)
        del callers
        await eventually(lambda: gc.collect() >= 0 and not alive)
    await eventually(lambda: not coordinator._queues)
