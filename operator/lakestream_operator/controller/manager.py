"""Runs one reconciler for each cluster, and starts a *pass* of it when a watch reports a change."""

import asyncio
import collections
import contextlib
import logging
import random
import time
from collections.abc import Callable
from functools import partial

from prometheus_client import Counter, Gauge, Histogram

from lakestream.runtime.backoff import Backoff
from lakestream_operator.controller.annotator import VOLUME, Annotator
from lakestream_operator.controller.cache import WATCHED, ResourceCache
from lakestream_operator.controller.reconciler import Dependencies, Reconciler, Result, Settings
from lakestream_operator.controller.status_writer import StatusWriter
from lakestream_operator.kube.client import Credentials, Kube, KubeError
from lakestream_operator.kube.objects import Body
from lakestream_operator.kube.watch import Watches
from lakestream_operator.plan.conditions import is_ready
from lakestream_operator.plan.workloads.naming import INSTANCE
from lakestream_operator.resources import KINDS, Key, LakestreamCluster

logger = logging.getLogger(__name__)

_LONGEST_PASS_SECONDS = 600

_PASSES = Counter("lakestream_operator_reconciles_total", "Passes over a cluster", ["outcome"])
_PASS_SECONDS = Histogram(
    "lakestream_operator_reconcile_duration_seconds", "The duration of a pass"
)
_RESOURCES = Gauge("lakestream_operator_resources", "Resources by Ready", ["kind", "ready"])


class _Queue:
    """Schedules one cluster's passes. However often it is woken during one, one more follows."""

    def __init__(self, key: Key, dependencies: Dependencies) -> None:
        self._key, self._resources = key, dependencies.resources
        self._intervals = dependencies.settings.intervals
        self.due = asyncio.Event()
        self.reconciler = Reconciler(key, dependencies, self.due.set)

    async def run(self, leave: Callable[[], object]) -> None:
        intervals, retries = self._intervals, 0
        backoff = Backoff(intervals.retry, factor=1.3, cap=intervals.poll, jitter=0)
        next_poll, next_resync = 0.0, _jittered_deadline(intervals.resync)
        try:
            while self._resources.has_cluster(self._key):
                self.due.clear()
                started = time.monotonic()
                if started >= next_resync:
                    self.reconciler.objects.forget()
                    next_resync = _jittered_deadline(intervals.resync)
                if refresh := started >= next_poll:
                    next_poll = _jittered_deadline(intervals.poll)
                if (await self._pass(refresh)).requeue:
                    next_poll = min(next_poll, _jittered_deadline(backoff.delay(retries + 1)))
                    retries += refresh  # A pass that an event brought forward is no retry.
                else:
                    retries = 0
                # A flood of edits is gathered into few passes, which leaves time to write statuses.
                await asyncio.sleep(min(0.02 + time.monotonic() - started, 0.5))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(next_poll - time.monotonic()):
                        await self.due.wait()
        finally:
            leave()
            await self.reconciler.close()

    async def _pass(self, refresh: bool) -> Result:
        outcome = "error"
        try:
            with _PASS_SECONDS.time():
                async with asyncio.timeout(_LONGEST_PASS_SECONDS):
                    result = await self.reconciler.reconcile(refresh=refresh)
            outcome = "success"
            return result
        except KubeError as error:
            level = logging.DEBUG if error.status == 409 else logging.WARNING
            logger.log(level, "%s: a pass failed and will be repeated: %s", self._key, error)
        except Exception:
            logger.exception("%s: a pass failed and will be repeated", self._key)
        finally:
            _PASSES.labels(outcome).inc()
        return Result(requeue=True)


def _jittered_deadline(seconds: float) -> float:
    return time.monotonic() + seconds * random.uniform(0.8, 1.2)


class Manager:
    """Everything that the leader runs. No pass starts until every kind has been listed."""

    def __init__(self, credentials: Credentials, kube: Kube, settings: Settings) -> None:
        self._intervals = settings.intervals
        self._resources = resources = ResourceCache(self._wake)
        statuses = StatusWriter(kube, resources, self._wake)
        self._dependencies = Dependencies(kube, resources, statuses, settings)
        self._annotator = Annotator(kube)
        self._queues: dict[Key, _Queue] = {}
        self._unstarted: asyncio.Queue[Key] = asyncio.Queue()
        self.watches = Watches(
            credentials, WATCHED, settings.namespaces, self, self._intervals.silence
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.watches.run())
            tasks.create_task(self._annotator.copy_zones())
            tasks.create_task(self._annotator.protect_volumes())
            await self.watches.complete.wait()
            tasks.create_task(self._dependencies.statuses.run())
            tasks.create_task(self._count())
            while True:
                key = await self._unstarted.get()
                tasks.create_task(self._queues[key].run(partial(self._queues.pop, key)))

    def listed(self, kind: str, namespace: str | None, bodies: list[Body], version: str) -> None:
        if kind in KINDS:
            self._resources.listed(kind, namespace, bodies, version)
        else:
            for queue in self._queues.values():
                queue.reconciler.objects.relisted(kind)
        if kind == VOLUME:
            self._annotator.volumes_listed(namespace)

    def changed(self, kind: str, body: Body, deleted: bool) -> None:
        if kind in KINDS:
            self._resources.changed(body, deleted)
            return
        metadata = body["metadata"]
        key, queues = Key(kind, metadata["namespace"], metadata["name"]), self._queues
        if kind == "Pod":
            if not deleted:
                self._annotator.pod_changed(key, metadata)
            owner = Key(LakestreamCluster.kind, key.namespace, metadata["labels"].get(INSTANCE))
            queues = {owner: queues[owner]} if owner in queues else {}
        for queue in queues.values():
            queue.reconciler.objects.changed(key, None if deleted else metadata["resourceVersion"])

    def _wake(self, key: Key) -> None:
        if key not in self._queues:
            self._queues[key] = _Queue(key, self._dependencies)
            self._unstarted.put_nowait(key)
        self._queues[key].due.set()

    async def _count(self) -> None:
        try:
            while True:
                counts = collections.Counter(
                    (each.resource.key.kind, is_ready(each.status)) for each in self._resources
                )
                for kind in KINDS:
                    for ready in (True, False):
                        _RESOURCES.labels(kind, str(ready).lower()).set(counts[kind, ready])
                await asyncio.sleep(self._intervals.poll)
        finally:
            _RESOURCES.clear()
