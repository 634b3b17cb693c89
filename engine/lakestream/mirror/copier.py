"""Copies the records of this process's share of a mirror's partitions.

Each broker of the source has a task that fetches, and a few tasks publish. A partition's fetched
batches wait in memory until they make a good file, have waited the interval, or memory runs short.
"""

import asyncio
import contextlib
import logging
import time

from lakestream.api.errors import LakestreamError, LeaseLost, MustStop
from lakestream.api.mirrors import Mirror, matches
from lakestream.api.units import MIB
from lakestream.mirror.fetcher import Fetcher
from lakestream.mirror.partition import Partition
from lakestream.mirror.publisher import Publisher
from lakestream.mirror.schemas import SchemaCopier
from lakestream.mirror.services import Services
from lakestream.mirror.shares import Share
from lakestream.mirror.source.cluster import PartitionLeader, SourceCluster
from lakestream.mirror.source.connection import Address
from lakestream.mirror.source.errors import SourceError
from lakestream.mirror.sql import logs
from lakestream.mirror.topics import mismatch
from lakestream.runtime.logging import warn_rate_limited
from lakestream.runtime.tasks import repeat, running, stop

logger = logging.getLogger(__name__)

_FILE_BYTES = 8 * MIB
_FETCH_BYTES = 16 * MIB
_PUBLISHERS = 4
_PARTITIONS_AT_ONCE = 64
_PROMOTING_INTERVAL = 1
_LAYOUT_SECONDS = 10
_RETRY_SECONDS = 5
_IDLE_SECONDS = 0.1
_NO_LEADER = PartitionLeader(None, -1)


class Copier:
    """Runs the fetching and the publishing of one mirror."""

    def __init__(
        self, services: Services, mirror: Mirror, share: Share, schemas: SchemaCopier
    ) -> None:
        self._services, self._mirror, self._share = services, mirror, share
        self._source = SourceCluster(mirror, services.secrets)
        # Fetches wait at the source, so they have connections of their own.
        self._brokers = SourceCluster(mirror, services.secrets)
        self._partitions: dict[int, Partition] = {}
        self._retry_at: dict[int, float] = {}
        self._promoting: set[str] = set()
        self._fetching: dict[Address, asyncio.Task[None]] = {}
        self._moved, self._fetched, self._looked_at = asyncio.Event(), asyncio.Event(), 0.0
        self._publisher = Publisher(services, mirror.name, share, schemas)
        self._fetcher = Fetcher(
            self._source, services.clock, services.buffered, self._is_current, self._moved
        )

    async def run(self) -> None:
        what = f"copying for mirror {self._mirror.name}"
        try:
            async with running(*(self._keep_publishing() for _ in range(_PUBLISHERS))):
                await repeat(what, self._services.period(1), self._follow)
        finally:
            await stop(*self._fetching.values())
            self._drop(list(self._partitions.values()))
            self._source.close()
            self._brokers.close()

    def _is_current(self, partition: Partition) -> bool:
        return self._partitions.get(partition.log_id) is partition

    def _drop(self, partitions: list[Partition], pause: float = 0) -> None:
        for partition in filter(self._is_current, partitions):
            del self._partitions[partition.log_id]
            self._retry_at[partition.log_id] = time.monotonic() + pause
            self._services.buffered.refund(partition.discard())

    async def _follow(self) -> None:
        """Follows the catalog, this process's leases and the source's leaders."""
        streams, now = self._services.copying(self._mirror), time.monotonic()
        promote = self._services.latest(self._mirror).promote
        self._promoting = {topic for topic in streams if matches(promote, topic)}
        wanted = {
            log_id: (stream, index)
            for stream in streams.values()
            for index, log_id in enumerate(stream.log_ids)
            if self._share.lease_of(log_id)
        }
        self._drop([p for log_id, p in self._partitions.items() if log_id not in wanted])
        self._retry_at = {log_id: at for log_id, at in self._retry_at.items() if at > now}
        for log_id, partition in self._partitions.items():
            partition.stream = wanted[log_id][0]
        if new := wanted.keys() - self._partitions.keys() - self._retry_at.keys():
            for log_id, (row, saved) in (
                await self._services.metadata.scan(logs.load, new)
            ).items():
                stream, index = wanted[log_id]
                self._partitions[log_id] = Partition(
                    stream, index, row.end_offset, row.append_time, saved
                )
            self._moved.set()
        if self._partitions and (self._moved.is_set() or now > self._looked_at + _LAYOUT_SECONDS):
            await self._find_leaders()
        self._fetching = {at: task for at, task in self._fetching.items() if not task.done()}
        for address in {p.leader.address for p in self._partitions.values()} - set(self._fetching):
            if address:
                self._fetching[address] = asyncio.create_task(self._keep_fetching(address))

    async def _find_leaders(self) -> None:
        self._moved.clear()
        self._looked_at = time.monotonic()
        try:
            layout = await self._source.layout({p.topic for p in self._partitions.values()})
        except SourceError as error:
            self._moved.set()
            for partition in self._partitions.values():
                if partition.leader.address is None:
                    partition.pause(str(error))
            await asyncio.sleep(self._services.period(_RETRY_SECONDS))  # It may lock a user out.
            raise
        for partition in self._partitions.values():
            topic, leader = layout.topics.get(partition.topic), _NO_LEADER
            # What is amiss with the topic, the mirror's leader sees for itself and reports.
            if topic and not mismatch(partition.stream, layout.cluster_id, topic):
                leader = topic.leaders[partition.index]
            partition.lead(leader)
            if leader.address is None:
                self._looked_at = time.monotonic() - _LAYOUT_SECONDS + 1

    async def _keep_fetching(self, address: Address) -> None:
        services, broker = self._services, self._brokers.connection(address)
        while led := [p for p in self._partitions.values() if p.leader.address == address]:
            # One that has enough for a file already waits, so that a slow one cannot take it all.
            ready = [p for p in led if p.is_fetchable and p.size < 2 * _FILE_BYTES]
            if not ready:
                await asyncio.sleep(_IDLE_SECONDS)
                continue
            share = services.fetching.limit // max(len(self._fetching), 1)
            size = max(min(share, _FETCH_BYTES), MIB)
            await services.buffered.wait_for(0)
            async with services.fetching.holding(size):
                try:
                    await self._fetcher.fetch(broker, ready, size)
                except Exception:
                    logger.exception("A fetch of mirror %s failed", self._mirror.name)
                    self._drop(ready, _RETRY_SECONDS)
            self._fetched.set()

    def _due(self) -> list[Partition]:
        """The partitions to publish next, in one transaction."""
        now, interval, buffered = time.monotonic(), self._services.interval, self._services.buffered
        idle = [p for p in self._partitions.values() if not p.flushing]

        def is_due(p: Partition) -> bool:
            wait = min(interval, _PROMOTING_INTERVAL) if p.topic in self._promoting else interval
            return p.urgent or p.size >= _FILE_BYTES or now - p.since >= wait

        due = sorted(filter(is_due, idle), key=lambda p: p.since)
        waiting = sum(p.size for p in idle)
        if not due and (buffered.contended or waiting > buffered.limit * 3 // 4):
            due = sorted((p for p in idle if p.size), key=lambda p: -p.size)
        chosen, size = [], 0
        for partition in due[:_PARTITIONS_AT_ONCE]:
            chosen.append(partition)
            if (size := size + partition.size) >= _FILE_BYTES:
                break
        return chosen

    async def _keep_publishing(self) -> None:
        while True:
            if not (due := self._due()):
                self._fetched.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._fetched.wait(), self._services.period(1))
                continue
            for partition in due:
                partition.flushing = True
            pause = self._services.period(_RETRY_SECONDS)
            try:
                self._drop(await self._publisher.publish(due), pause)
            except MustStop:
                return  # The engine reports it, and ends the process.
            except LeaseLost:
                self._drop(due)
            except LakestreamError as error:
                message = "Mirror %s could not store records, and fetches them again: %s"
                warn_rate_limited(logger, "mirror", message, self._mirror.name, error)
                self._drop(due, pause)
            except Exception:
                logger.exception("Mirror %s could not store records", self._mirror.name)
                self._drop(due, pause)
            for partition in due:
                partition.flushing = False
