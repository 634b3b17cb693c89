"""The GC role: retention, and the deletion of what nothing points to."""

import contextlib
import time
from collections.abc import AsyncIterator

from prometheus_client import Gauge

from lakestream.groups.sql import offsets
from lakestream.metadata.cluster.processes import Member
from lakestream.roles.settings import GcSettings
from lakestream.runtime.tasks import repeat, running
from lakestream.storage.engine import Engine
from lakestream.storage.gc.collector import collect, find_orphans
from lakestream.storage.gc.retention import apply_retention
from lakestream.storage.gc.safeguards import publish_grace_period

LAST_PASS = Gauge("lakestream_gc_last_pass_timestamp_seconds", "When GC last finished a pass.")


@contextlib.asynccontextmanager
async def running_gc(engine: Engine, settings: GcSettings) -> AsyncIterator[None]:
    # However short the grace period, an upload that is still within its deadline is no orphan.
    orphan_age = max(settings.grace_period, engine.options.append_timeout)
    next_listing, published = 0.0, False

    async def one_pass() -> None:
        nonlocal next_listing, published
        if not published:
            await publish_grace_period(engine, settings.grace_period)
            published = True
        if (await engine.catalog.refresh()).settings.gc_paused:
            return
        async with engine.leases.hold("gc") as lease:
            if lease is None:
                return
            await apply_retention(engine, lease)
            await engine.metadata.write(offsets.expire)
            if time.monotonic() >= next_listing:
                await find_orphans(engine, orphan_age)
                next_listing = time.monotonic() + settings.grace_period / 2
            await collect(engine, settings.grace_period)
            LAST_PASS.set_to_current_time()

    async with (
        engine.members.join(Member("gc")),
        running(repeat("garbage collection", settings.interval, one_pass)),
    ):
        yield
