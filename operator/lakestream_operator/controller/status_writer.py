"""The one writer of statuses, finalizers and Events.

A pass leaves its conclusions on each entry and goes on, so a backlog of writes never delays the
next edit. News is written before counters, and Events last.
"""

import asyncio
import collections
import logging
import re
import time
from datetime import UTC, datetime

from lakestream_operator.controller.cache import Conclusion, Entry, Resources, Wake
from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.plan.conditions import (
    COUNTER_SECONDS,
    Reason,
    Verdict,
    only_counters_differ,
    status_of,
    timestamp,
)
from lakestream_operator.plan.workloads.naming import MANAGER, Body
from lakestream_operator.resources import API_VERSION, GROUP, Invalid, Resource

logger = logging.getLogger(__name__)

FINALIZER = f"{GROUP}/delete-data"

_WRITERS = 8
_EVENT_BACKLOG = 500  # older ones are dropped: the statuses say the same
_EVENTS_PER_SECOND = 50


class StatusWriter:
    def __init__(self, kube: Kube, resources: Resources, wake: Wake) -> None:
        self._kube = kube
        self._resources = resources
        self._wake = wake
        self._news: collections.OrderedDict[Entry, None] = collections.OrderedDict()
        self._counters: collections.OrderedDict[Entry, None] = collections.OrderedDict()
        self._writing: set[Entry] = set()
        self._work = asyncio.Event()
        self._events: asyncio.Queue[Body] = asyncio.Queue(_EVENT_BACKLOG)

    def submit(
        self,
        entry: Entry,
        planned: Resource | Invalid,
        verdict: Verdict | None,
        holds_finalizer: bool | None = None,
    ) -> None:
        """`planned` is the version of the resource that was judged."""
        conclusion = Conclusion(verdict, planned.metadata.generation, holds_finalizer)
        if conclusion == entry.conclusion and entry.settled:
            return
        entry.conclusion, entry.settled = conclusion, False
        if entry in self._writing or entry in self._news:
            return
        status = _new_status(entry)
        if _new_finalizers(entry) is not None or (
            status and not only_counters_differ(status, entry.status)
        ):
            self._counters.pop(entry, None)
            self._news[entry] = None
        elif status and not _must_wait(entry, status):
            self._counters[entry] = None
        else:
            entry.settled = status is None
            return
        self._work.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._post_events())
            for _ in range(_WRITERS):
                tasks.create_task(self._drain())

    async def _drain(self) -> None:
        while True:
            if not (queue := self._news or self._counters):
                self._work.clear()
                await self._work.wait()
                continue
            entry, _ = queue.popitem(last=False)
            self._writing.add(entry)
            try:
                await self._write(entry)
            except KubeError as error:
                if error.status not in (404, 409):
                    logger.warning("cannot write the status of %s: %s", entry.resource.key, error)
                    await asyncio.sleep(1)
                self._wake(entry.resource.cluster_key)
            finally:
                self._writing.discard(entry)

    async def _write(self, entry: Entry) -> None:
        key, written = entry.resource.key, None
        # A pass may leave new conclusions during a write. Each is tried once.
        while written != entry.conclusion:
            written = entry.conclusion
            # The finalizer goes first: Ready promises that deleting will do what the spec says.
            finalizers = _new_finalizers(entry)
            if finalizers is not None and self._resources.is_current(entry):
                patch = {"metadata": {"resourceVersion": entry.version, "finalizers": finalizers}}
                self._accept(entry, await self._kube.merge(key, patch))
            status = _new_status(entry)
            if status and not _must_wait(entry, status) and self._resources.is_current(entry):
                before, verdict = ready_condition(entry.status), entry.conclusion.verdict
                warns = verdict is not None and verdict.warns
                steps: list[Body] = [
                    {"op": "test", "path": "/metadata/uid", "value": entry.resource.metadata.uid},
                    {"op": "add", "path": "/status", "value": status},
                ]
                self._accept(entry, await self._kube.patch_status(key, steps))
                entry.written_at = time.monotonic()
                self._announce(entry.resource, before, ready_condition(status), warns)

    def _accept(self, entry: Entry, body: Body) -> None:
        if self._resources.is_current(entry):
            self._resources.changed(body)

    def _announce(
        self, resource: Resource | Invalid, before: Body, after: Body, warns: bool
    ) -> None:
        same = all(before.get(name) == after[name] for name in ("status", "reason"))
        if same and not (warns and _gist(before["message"]) != _gist(after["message"])):
            return
        key, now = resource.key, timestamp(datetime.now(UTC))
        fine = (after["status"] == "True" and not warns) or after["reason"] == Reason.ROLLING_OUT
        # Thousands of resources may be fine from the start.
        level = logging.DEBUG if fine and not before else logging.INFO
        logger.log(level, "%s: %s: %s", key, after["reason"], after["message"])
        if self._events.full():
            self._events.get_nowait()
        self._events.put_nowait(
            {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {
                    "name": f"{key.name[:200].rstrip('.-')}.{time.time_ns():x}",
                    "namespace": key.namespace,
                },
                "involvedObject": {
                    "apiVersion": API_VERSION,
                    **key._asdict(),
                    "uid": resource.metadata.uid,
                },
                "type": "Normal" if fine else "Warning",
                "reason": after["reason"],
                "message": (after["message"] or after["reason"])[:1024],
                "source": {"component": MANAGER},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )

    async def _post_events(self) -> None:
        while True:
            event = await self._events.get()
            try:
                await self._kube.create(event)
            except KubeError as error:  # a namespace that is being deleted takes none
                logger.debug("cannot post an Event: %s", error)
            await asyncio.sleep((10 if self._news else 1) / _EVENTS_PER_SECOND)


def ready_condition(status: Body) -> Body:
    return next((each for each in status.get("conditions", ()) if each["type"] == "Ready"), {})


def _gist(message: str) -> str:
    """A count that moves is no news."""
    return re.sub(r"[0-9,]+", "", message)


def _new_finalizers(entry: Entry) -> list[str] | None:
    (_, generation, wanted), metadata = entry.conclusion, entry.resource.metadata
    if wanted is None or wanted == (FINALIZER in entry.finalizers):
        return None
    # A later version may need the finalizer that an earlier one did not.
    if generation != metadata.generation:
        return None
    if wanted:
        return None if metadata.deletion_timestamp else [*entry.finalizers, FINALIZER]
    return [name for name in entry.finalizers if name != FINALIZER]


def _new_status(entry: Entry) -> Body | None:
    verdict, generation, _ = entry.conclusion
    leaving = entry.resource.metadata.deletion_timestamp and FINALIZER not in entry.finalizers
    if verdict is None or leaving:
        return None
    status = status_of(verdict, entry.status, generation, datetime.now(UTC))
    return None if status == entry.status else status


def _must_wait(entry: Entry, status: Body) -> bool:
    recent = time.monotonic() - entry.written_at < COUNTER_SECONDS
    return recent and only_counters_differ(status, entry.status)
