"""Announces this process's roles to the cluster, and learns of the other live processes."""

import contextlib
import functools
import importlib.metadata
import logging
import uuid
from collections.abc import AsyncIterator

from msgspec.structs import replace
from prometheus_client import Gauge

from lakestream.api.errors import LakestreamError
from lakestream.metadata.cluster import processes
from lakestream.metadata.cluster.identity import FORMAT
from lakestream.metadata.cluster.processes import Process
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.tasks import repeat, running

logger = logging.getLogger(__name__)

_BEAT_INTERVAL = 1

ROLE = Gauge("lakestream_role_info", "1 for each role that this process runs.", ["role", "version"])


@functools.cache
def release() -> str:
    return importlib.metadata.version("lakestream-operator")


class LiveProcesses:
    """This process's view of which brokers, compactors and collectors are running."""

    def __init__(self, metadata: MetadataStore, lifetime: float) -> None:
        self.live: list[Process] = []  # As of the last beat or refresh.
        self._metadata, self._lifetime_ms = metadata, int(lifetime * 1000)

    @property
    def brokers(self) -> list[Process]:
        """The live brokers in id order. A restarted broker replaces the one that had its id."""
        newest = {process.broker_id: process for process in self.live if process.role == "broker"}
        return [newest[broker_id] for broker_id in sorted(newest)]

    async def refresh(self) -> list[Process]:
        self.live = await self._metadata.read(processes.live)
        return self.live

    @contextlib.asynccontextmanager
    async def join(self, process: Process) -> AsyncIterator[None]:
        """Lists the role as live for the length of the block, by sending heartbeats."""
        process_id, process = uuid.uuid4().hex, replace(process, version=release(), format=FORMAT)
        heartbeat = process_id, process, self._lifetime_ms
        shared_beats = 0

        async def beat() -> None:
            nonlocal shared_beats
            self.live = await self._metadata.write(processes.beat, *heartbeat, watermark=False)
            broker_ids = [other.broker_id for other in self.live if other.role == "broker"]
            shared_beats = shared_beats + 1 if broker_ids.count(process.broker_id) > 1 else 0
            # A predecessor that was killed is still listed for its lifetime.
            if shared_beats == self._lifetime_ms // (1000 * _BEAT_INTERVAL) + 2:
                logger.warning(
                    "Another live broker has id %d: give each its own --id", process.broker_id
                )

        await beat()
        ROLE.labels(process.role, process.version).set(1)
        try:
            async with running(repeat(f"the {process.role}'s heartbeat", _BEAT_INTERVAL, beat)):
                yield
        finally:
            self.live = [other for other in self.live if other != process]
            with contextlib.suppress(LakestreamError):
                await self._metadata.write(processes.leave, process_id, watermark=False)
