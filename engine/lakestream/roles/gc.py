"""The GC role, which applies retention and deletes the objects that nothing points to."""

import contextlib
import time
from collections.abc import AsyncIterator

from prometheus_client import Gauge

from lakestream.admin.safeguards import publish_grace_period, release_safeguards
from lakestream.groups.sql import offsets
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.cluster.processes import Process
from lakestream.roles.settings import GcSettings
from lakestream.runtime.tasks import repeat, running
from lakestream.storage.cluster.upgrade import Upgrade
from lakestream.storage.engine import Engine
from lakestream.storage.gc import retention
from lakestream.storage.gc.collector import Collector

LAST_PASS = Gauge("lakestream_gc_last_pass_timestamp_seconds", "When GC last finished a pass.")


def collector_of(engine: Engine) -> Collector:
    return Collector(engine.metadata, engine.objects, engine.pairing)


async def apply_retention(engine: Engine, lease: Lease | None = None) -> None:
    """Ends the safeguards that have served, and then trims the logs."""
    await release_safeguards(engine.metadata, engine.catalog)
    await retention.apply(engine.metadata, engine.catalog, lease)


@contextlib.asynccontextmanager
async def running_gc(engine: Engine, settings: GcSettings) -> AsyncIterator[None]:
    """Runs passes until the block ends. Of several GC processes, the one with the lease works."""
    # However short the grace period, an upload that is still within its deadline is no orphan.
    orphan_age = max(settings.grace_period, engine.options.append_timeout)
    collector, next_listing, published = collector_of(engine), 0.0, False

    engine.shipper.preferred = True

    async def one_pass() -> None:
        nonlocal next_listing, published
        if not published:
            await publish_grace_period(engine.catalog, settings.grace_period)
            published = True
        if (await engine.catalog.refresh()).settings.gc_paused:
            return
        async with engine.leases.hold("gc") as lease:
            if lease is None:
                return
            await apply_retention(engine, lease)
            await engine.metadata.write(offsets.expire, watermark=False)
            if time.monotonic() >= next_listing:
                await collector.find_orphans(orphan_age)
                next_listing = time.monotonic() + settings.grace_period / 2
            await collector.collect(settings.grace_period)
            LAST_PASS.set_to_current_time()

    async with (
        engine.processes.join(Process("gc")),
        running(
            repeat("garbage collection", settings.interval, one_pass),
            repeat("completing an upgrade", 5, Upgrade(engine.metadata, engine.catalog).step),
        ),
    ):
        yield
