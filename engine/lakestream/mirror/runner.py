"""Starts and stops a process's mirrors as the catalog declares them."""

import asyncio
import contextlib

from lakestream.api.mirrors import Mirror
from lakestream.metadata.cluster.leases import Lease
from lakestream.mirror.copier import Copier
from lakestream.mirror.leader import Leader
from lakestream.mirror.schemas import SchemaCopier
from lakestream.mirror.services import Services
from lakestream.mirror.shares import Share
from lakestream.runtime.tasks import repeat, running, stop


async def run_mirrors(services: Services, only: str | None) -> None:
    """Runs every mirror, or the one that is named. One whose source is edited starts anew."""
    tasks: dict[object, asyncio.Task[None]] = {}

    async def follow() -> None:
        declared = services.catalog.current.mirrors.values()
        wanted = {(m.name, m.source, m.namespace): m for m in declared if only in (None, m.name)}
        await stop(*(tasks.pop(key) for key in list(tasks) if key not in wanted))
        for key, mirror in wanted.items():
            if key not in tasks:
                tasks[key] = asyncio.create_task(_run(services, mirror))

    try:
        await repeat("starting mirrors", services.period(1), follow)
    finally:
        await stop(*tasks.values())


async def _run(services: Services, mirror: Mirror) -> None:
    share, schemas = Share(services, mirror.name), SchemaCopier(services, mirror)
    led: Lease | None = None

    async def balance() -> None:
        nonlocal led
        await share.balance()
        if share.leadership != led:
            await leading.aclose()
            if led := share.leadership:
                leader = Leader(services, mirror, led, schemas)
                await leading.enter_async_context(running(leader.run()))

    async with (
        contextlib.aclosing(share),
        contextlib.AsyncExitStack() as leading,
        running(Copier(services, mirror, share, schemas).run()),
    ):
        await repeat(f"sharing out mirror {mirror.name}", services.period(1), balance)
