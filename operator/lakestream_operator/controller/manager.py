"""Routes what the watches report to one queue for each cluster."""

import asyncio
import collections
import contextlib
import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from prometheus_client import Counter, Gauge, Histogram

from lakestream_operator.controller.brokers import Address
from lakestream_operator.controller.cache import ResourceCache
from lakestream_operator.controller.reconciler import Dependencies, Reconciler
from lakestream_operator.controller.status_writer import StatusWriter, ready_condition
from lakestream_operator.controller.volumes import Volumes
from lakestream_operator.controller.zones import Zones
from lakestream_operator.kube.client import Credentials, Kube, KubeError
from lakestream_operator.kube.watch import Watches
from lakestream_operator.plan.workloads.naming import INSTANCE, Body, Installation
from lakestream_operator.resources import KINDS, Key, LakestreamCluster

logger = logging.getLogger(__name__)

_LONGEST_PASS_SECONDS = 600

_PASSES = Counter("lakestream_operator_reconciles_total", "Passes over a cluster", ["outcome"])
_PASS_SECONDS = Histogram(
    "lakestream_operator_reconcile_duration_seconds", "The duration of a pass"
)
_RESOURCES = Gauge("lakestream_operator_resources", "ResourceCache by Ready", ["kind", "ready"])


@dataclass(frozen=True)
class Intervals:
    """Seconds."""

    poll: float = 10  # between looks at a cluster's engine, for drift and counters
    retry: float = 1  # the first wait after a failure, or for a cluster that is not ready
    resync: float = 600  # between fresh reads of every child
    silence: float = 70  # after which a watch counts as dead; bookmarks come every 60
    request: float = 30  # the longest wait for the API server
    lease: float = 15


@dataclass(frozen=True)
class Settings:
    installation: Installation
    namespaces: Sequence[str] = ()  # none: all
    admin_address: Address | None = None
    intervals: Intervals = Intervals()


class _Queue:
    """However often a cluster is woken during a pass, one more pass follows."""

    def __init__(self, key: Key, dependencies: Dependencies, intervals: Intervals) -> None:
        self._key = key
        self._dependencies = dependencies
        self._intervals = intervals
        self.due = asyncio.Event()
        self.reconciler = Reconciler(key, dependencies, self.due.set)

    async def run(self, leave: Callable[[], object]) -> None:
        intervals, patience = self._intervals, self._intervals.retry
        next_poll, next_resync = 0.0, _jittered_deadline(intervals.resync)
        try:
            while self._dependencies.resources.has_cluster(self._key):
                self.due.clear()
                started = time.monotonic()
                if started >= next_resync:
                    self.reconciler.objects.forget()
                    next_resync = _jittered_deadline(intervals.resync)
                if refresh := started >= next_poll:
                    next_poll = _jittered_deadline(intervals.poll)
                if await self._pass(refresh):
                    next_poll = min(next_poll, _jittered_deadline(patience))
                    patience = min(patience * (1.3 if refresh else 1), intervals.poll)
                else:
                    patience = intervals.retry
                # A flood of edits is gathered into few passes, which leaves time to write statuses.
                await asyncio.sleep(min(0.02 + time.monotonic() - started, 0.5))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(next_poll - time.monotonic()):
                        await self.due.wait()
        finally:
            leave()
            await self.reconciler.close()

    async def _pass(self, refresh: bool) -> bool:
        """Returns whether to look again soon."""
        outcome = "error"
        try:
            with _PASS_SECONDS.time():
                async with asyncio.timeout(_LONGEST_PASS_SECONDS):
                    waiting = await self.reconciler.reconcile(refresh=refresh)
            outcome = "success"
            return waiting
        except KubeError as error:
            level = logging.DEBUG if error.status == 409 else logging.WARNING
            logger.log(level, "%s: a pass failed and will be repeated: %s", self._key, error)
        except Exception:
            logger.exception("%s: a pass failed and will be repeated", self._key)
        finally:
            _PASSES.labels(outcome).inc()
        return True


def _jittered_deadline(seconds: float) -> float:
    return time.monotonic() + seconds * random.uniform(0.8, 1.2)


class Manager:
    """All that a leader does. It starts from nothing, and acts once it has seen everything."""

    def __init__(self, credentials: Credentials, kube: Kube, settings: Settings) -> None:
        self._intervals = settings.intervals
        self._resources = resources = ResourceCache(self._wake)
        self._dependencies = Dependencies(
            kube,
            resources,
            StatusWriter(kube, resources, self._wake),
            settings.installation,
            settings.namespaces,
            settings.admin_address,
        )
        self._zones = Zones(kube)
        self._volumes = Volumes(kube)
        self._queues: dict[Key, _Queue] = {}
        self._unstarted: asyncio.Queue[Key] = asyncio.Queue()
        self.watches = Watches(credentials, settings.namespaces, self, settings.intervals.silence)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.watches.run())
            tasks.create_task(self._zones.run())
            tasks.create_task(self._volumes.run())
            await self.watches.complete.wait()
            tasks.create_task(self._dependencies.statuses.run())
            tasks.create_task(self._count())
            while True:
                key = await self._unstarted.get()
                tasks.create_task(self._queues[key].run(partial(self._queues.pop, key)))

    def listed(
        self, kind: str, namespace: str | None, bodies: Sequence[Body], version: str
    ) -> None:
        if kind in KINDS:
            self._resources.listed(kind, namespace, bodies, version)
        else:
            for queue in self._queues.values():
                queue.reconciler.objects.relisted(kind)
        if kind == "PersistentVolumeClaim":
            self._volumes.notice(namespace)

    def changed(self, kind: str, body: Body, deleted: bool) -> None:
        if kind in KINDS:
            self._resources.changed(body, deleted)
            return
        metadata = body["metadata"]
        key, queues = Key(kind, metadata["namespace"], metadata["name"]), self._queues
        if kind == "Pod":
            if not deleted:
                self._zones.notice(key, metadata)
            owner = Key(LakestreamCluster.kind, key.namespace, metadata["labels"].get(INSTANCE))
            queues = {owner: queues[owner]} if owner in queues else {}
        for queue in queues.values():
            queue.reconciler.objects.changed(key, None if deleted else metadata["resourceVersion"])

    def _wake(self, key: Key) -> None:
        if key not in self._queues:
            self._queues[key] = _Queue(key, self._dependencies, self._intervals)
            self._unstarted.put_nowait(key)
        self._queues[key].due.set()

    async def _count(self) -> None:
        try:
            while True:
                counts = collections.Counter(
                    (
                        cached.resource.key.kind,
                        ready_condition(cached.status).get("status") == "True",
                    )
                    for cached in self._resources
                )
                for kind in KINDS:
                    for ready in (True, False):
                        _RESOURCES.labels(kind, str(ready).lower()).set(counts[kind, ready])
                await asyncio.sleep(self._intervals.poll)
        finally:
            _RESOURCES.clear()
