"""The mirror role, which copies topics, group offsets and schemas from other Kafka clusters."""

import contextlib
from collections.abc import AsyncIterator

from lakestream.metadata.cluster.processes import Process
from lakestream.mirror.runner import run_mirrors
from lakestream.mirror.services import Services
from lakestream.roles.settings import MirrorSettings
from lakestream.runtime.tasks import running
from lakestream.storage.engine import Engine


@contextlib.asynccontextmanager
async def running_mirrors(engine: Engine, settings: MirrorSettings) -> AsyncIterator[None]:
    """Runs the catalog's mirrors in the background for as long as the context is open."""
    services = Services(
        engine.cluster_id,
        engine.metadata,
        engine.objects,
        engine.clock,
        engine.catalog,
        engine.leases,
        engine.options,
        settings.secrets,
        settings.interval,
        settings.registry.url if settings.registry else "",
    )
    async with (
        engine.processes.join(Process("mirror")),
        running(run_mirrors(services, settings.name)),
    ):
        yield
