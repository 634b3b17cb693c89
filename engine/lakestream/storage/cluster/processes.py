"""This process's roles among the cluster's live ones."""

import contextlib
import functools
import importlib.metadata
import logging
import uuid
from collections.abc import AsyncIterator

import sqlalchemy as sa
from msgspec.structs import replace
from prometheus_client import Gauge

from lakestream.api.errors import LakestreamError
from lakestream.metadata.cluster import processes
from lakestream.metadata.cluster.identity import FORMAT
from lakestream.metadata.cluster.processes import Process
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.tasks import repeat, running

log = logging.getLogger(__name__)

_BEAT_INTERVAL = 1

ROLE = Gauge("lakestream_role_info", "1 for each role that this process runs.", ["role", "version"])


@functools.cache
def release() -> str:
    return importlib.metadata.version("lakestream-operator")


class LiveProcesses:
    def __init__(self, metadata: MetadataStore, lifetime: float) -> None:
        self.live: list[Process] = []  # As of the last beat or refresh.
        self._metadata, self._lifetime_ms = metadata, int(lifetime * 1000)

    @property
    def brokers(self) -> list[Process]:
        """In id order. A restarted broker replaces the one that had its id."""
        newest = {member.broker_id: member for member in self.live if member.role == "broker"}
        return [newest[broker_id] for broker_id in sorted(newest)]

    async def refresh(self) -> list[Process]:
        self.live = list((await self._metadata.read(processes.live)).values())
        return self.live

    @contextlib.asynccontextmanager
    async def join(self, member: Process) -> AsyncIterator[None]:
        member_id, member = uuid.uuid4().hex, replace(member, version=release(), format=FORMAT)

        shared_beats = 0

        def renew(connection: sa.Connection) -> list[Process]:
            processes.beat(connection, member_id, member, self._lifetime_ms)
            return list(processes.live(connection).values())

        async def beat() -> None:
            nonlocal shared_beats
            self.live = await self._metadata.write(renew, watermark=False)
            twins = [m for m in self.live if m.role == "broker" and m.broker_id == member.broker_id]
            shared_beats = shared_beats + 1 if len(twins) > 1 else 0
            # A predecessor that was killed is still listed for its lifetime.
            if shared_beats == self._lifetime_ms // (1000 * _BEAT_INTERVAL) + 2:
                log.warning(
                    "Another live broker has id %d: give each its own --id", member.broker_id
                )

        await beat()
        ROLE.labels(member.role, member.version).set(1)
        try:
            async with running(repeat(f"the {member.role}'s heartbeat", _BEAT_INTERVAL, beat)):
                yield
        finally:
            self.live = [other for other in self.live if other != member]
            with contextlib.suppress(LakestreamError):
                await self._metadata.write(processes.leave, member_id, watermark=False)
