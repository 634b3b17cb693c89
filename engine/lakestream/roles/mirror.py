"""The mirror role, which copies topics, group offsets and schemas from other Kafka clusters."""

import contextlib
from collections.abc import AsyncIterator

from lakestream.metadata.cluster.processes import Process
from lakestream.roles.settings import MirrorSettings
from lakestream.storage.engine import Engine


@contextlib.asynccontextmanager
async def running_mirrors(engine: Engine, settings: MirrorSettings) -> AsyncIterator[None]:
    """Runs the catalog's mirrors in the background for as long as the context is open."""
    async with engine.processes.join(Process("mirror")):
        yield
