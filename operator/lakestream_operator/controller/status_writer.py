"""Writes every resource's status, finalizer and Events. Nothing else does.

A pass only records the desired status in the cache, so a backlog of writes never delays the next
edit. Conditions and finalizers are written first, then statuses whose counters alone moved, and
Events last.
"""

import asyncio
import collections
import logging
import re
import time
from datetime import UTC, datetime

from lakestream.runtime.backoff import Backoff
from lakestream_operator.controller.cache import CachedResource, DesiredStatus, ResourceCache, Wake
from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.kube.objects import MANAGER, Body
from lakestream_operator.plan import conditions
from lakestream_operator.plan.conditions import Condition, Reason, ready_condition
from lakestream_operator.resources import API_VERSION, GROUP, Parsed

logger = logging.getLogger(__name__)

FINALIZER = f"{GROUP}/delete-data"

_WRITERS = 8
_AFTER_FAILURE = Backoff(1, factor=1)
_EVENT_BACKLOG = 500  # Older Events are dropped, since the statuses say the same.
_EVENTS_PER_SECOND = 50


class StatusWriter:
    """Queues the resources whose status is out of date, and writes them in the background."""

    def __init__(self, kube: Kube, resources: ResourceCache, wake: Wake) -> None:
        self._kube = kube
        self._resources = resources
        self._wake = wake
        self._urgent: collections.OrderedDict[CachedResource, None] = collections.OrderedDict()
        self._counters: collections.OrderedDict[CachedResource, None] = collections.OrderedDict()
        self._writing: set[CachedResource] = set()
        self._work = asyncio.Event()
        self._events: asyncio.Queue[Body] = asyncio.Queue(_EVENT_BACKLOG)

    def submit(
        self,
        cached: CachedResource,
        planned: Parsed,
        condition: Condition | None,
        holds_finalizer: bool | None = None,
    ) -> None:
        """Records a resource's desired status. `planned` is the version that the pass saw."""
        desired = DesiredStatus(condition, planned.metadata.generation, holds_finalizer)
        if desired == cached.desired and cached.in_sync:
            return
        cached.desired, cached.in_sync = desired, False
        if cached in self._writing or cached in self._urgent:
            return
        status = _new_status(cached)
        if _new_finalizers(cached) is not None or (
            status and not conditions.only_counters_differ(status, cached.status)
        ):
            self._counters.pop(cached, None)
            self._urgent[cached] = None
        elif status and not _must_wait(cached, status):
            self._counters[cached] = None
        else:
            cached.in_sync = status is None
            return
        self._work.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._post_events())
            for _ in range(_WRITERS):
                tasks.create_task(self._drain())

    async def _drain(self) -> None:
        while True:
            if not (queue := self._urgent or self._counters):
                self._work.clear()
                await self._work.wait()
                continue
            cached, _ = queue.popitem(last=False)
            self._writing.add(cached)
            try:
                await self._write(cached)
            except KubeError as error:
                if error.status not in (404, 409):
                    logger.warning("cannot write the status of %s: %s", cached.resource.key, error)
                    await _AFTER_FAILURE.sleep()
                self._wake(cached.resource.cluster_key)
            finally:
                self._writing.discard(cached)

    async def _write(self, cached: CachedResource) -> None:
        key, written = cached.resource.key, None
        # A pass may submit a new desired status during a write. Each is tried once.
        while written != cached.desired:
            written = cached.desired
            # The finalizer goes first: Ready promises that deleting will do what the spec says.
            finalizers = _new_finalizers(cached)
            if finalizers is not None and self._resources.is_current(cached):
                patch = {"metadata": {"resourceVersion": cached.version, "finalizers": finalizers}}
                self._accept(cached, await self._kube.merge(key, patch))
            status = _new_status(cached)
            if status and not _must_wait(cached, status) and self._resources.is_current(cached):
                before, condition = ready_condition(cached.status), cached.desired.condition
                warns = condition is not None and condition.warns
                steps: list[Body] = [
                    {"op": "test", "path": "/metadata/uid", "value": cached.resource.metadata.uid},
                    {"op": "add", "path": "/status", "value": status},
                ]
                self._accept(cached, await self._kube.patch_status(key, steps))
                cached.written_at = time.monotonic()
                self._record_event(cached.resource, before, ready_condition(status), warns)

    def _accept(self, cached: CachedResource, body: Body) -> None:
        if self._resources.is_current(cached):
            self._resources.changed(body)

    def _record_event(self, resource: Parsed, before: Body, after: Body, warns: bool) -> None:
        same = all(before.get(name) == after[name] for name in ("status", "reason"))
        if same and (not warns or _wording(before) == _wording(after)):
            return
        key, now = resource.key, conditions.timestamp(datetime.now(UTC))
        usual = after["status"] == "True" or after["reason"] in (
            Reason.ROLLING_OUT,
            Reason.PROMOTING,
        )
        fine = usual and not warns
        # Thousands of resources may be fine from the start.
        level = logging.DEBUG if fine and not before else logging.INFO
        logger.log(level, "%s: %s: %s", key, after["reason"], after["message"])
        if self._events.full():
            self._events.get_nowait()
        name = f"{key.name[:200].rstrip('.-')}.{time.time_ns():x}"
        subject = {"apiVersion": API_VERSION, **key._asdict(), "uid": resource.metadata.uid}
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": name, "namespace": key.namespace},
            "involvedObject": subject,
            "type": "Normal" if fine else "Warning",
            "reason": after["reason"],
            "message": (after["message"] or after["reason"])[:1024],
            "source": {"component": MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._events.put_nowait(event)

    async def _post_events(self) -> None:
        while True:
            event = await self._events.get()
            try:
                await self._kube.create(event)
            except KubeError as error:  # A namespace that is being deleted takes none.
                logger.debug("cannot post an Event: %s", error)
            await asyncio.sleep((10 if self._urgent else 1) / _EVENTS_PER_SECOND)


def _wording(ready: Body) -> str:
    """The message without its numbers, so that a count that moves makes no new Event."""
    return re.sub(r"[0-9,]+", "", ready["message"])


def _new_finalizers(cached: CachedResource) -> list[str] | None:
    wanted, metadata = cached.desired.holds_finalizer, cached.resource.metadata
    if wanted is None or wanted == (FINALIZER in cached.finalizers):
        return None
    # A later version may need the finalizer that an earlier one did not.
    if cached.desired.generation != metadata.generation:
        return None
    if wanted:
        return None if metadata.deletion_timestamp else [*cached.finalizers, FINALIZER]
    return [name for name in cached.finalizers if name != FINALIZER]


def _new_status(cached: CachedResource) -> Body | None:
    condition, generation = cached.desired.condition, cached.desired.generation
    leaving = cached.resource.metadata.deletion_timestamp and FINALIZER not in cached.finalizers
    if condition is None or leaving:
        return None
    status = conditions.status_of(condition, cached.status, generation, datetime.now(UTC))
    return None if status == cached.status else status


def _must_wait(cached: CachedResource, status: Body) -> bool:
    recent = time.monotonic() - cached.written_at < conditions.COUNTER_SECONDS
    return recent and conditions.only_counters_differ(status, cached.status)
