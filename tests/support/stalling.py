"""A second compactor that freezes in the middle of its work on a table."""

import asyncio
import contextlib
import threading
from unittest import mock

from lakestream.metadata.schema import leases
from lakestream.roles.compactor import materializer_of
from tests.support.scheduling import step_until_idle
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def stalled_worker(lake, stores, owner, method, when=lambda *_: True):
    """It stalls before the first such call, loses its lease, and wakes at the end of the block."""
    stalled, wake, act = threading.Event(), threading.Event(), getattr(owner, method)

    def stalling(*args, **keywords):
        if when(*args) and not stalled.is_set():
            stalled.set()
            wake.wait()
        return act(*args, **keywords)

    await lake.compact()
    async with (
        stores.open() as engine,
        contextlib.aclosing(
            materializer_of(engine, lake.registry, interval=1, secrets=lake.secrets)
        ) as slow,
    ):
        with mock.patch.object(owner, method, stalling):
            sleeper = asyncio.create_task(step_until_idle(engine, slow))
            try:
                await eventually(stalled.is_set)
                await engine.metadata.write(
                    lambda connection: connection.execute(leases.delete()), watermark=False
                )
                yield
            finally:
                wake.set()
                await sleeper
