"""Serves the requests about consumer groups that reach one broker.

No broker owns a group: the metadata store holds them all. Invariants:

- A broker works on a group from one task at a time. Requests that arrive meanwhile share the next
  transaction, and the states that parked requests see never go backwards.
- A parked request holds no lock and no connection to the store. One poll finds which groups with
  parked requests have changed, and which groups of the whole cluster have a deadline due.
- Every request is checked against the namespace that owns its group.
"""

import asyncio
import enum
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from cachetools import LRUCache

from lakestream.api.errors import LakestreamError, OlderProcesses
from lakestream.auth.acl import BoundAccess
from lakestream.groups import metrics
from lakestream.groups.classic import GroupError, GroupErrorCode, GroupListing, authorize
from lakestream.groups.configs import GroupConfig
from lakestream.groups.mixed import AnyGroup
from lakestream.groups.offsets import Commit, Committed, Heard, MemberIdentity
from lakestream.groups.sql import configs, groups, offsets
from lakestream.groups.sql.groups import Step
from lakestream.groups.topics import SubscriptionWatch
from lakestream.metadata.cluster import formats
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.batcher import Batcher
from lakestream.runtime.logging import warn_rate_limited
from lakestream.runtime.tasks import repeat, running, stop
from lakestream.storage.cluster.fence import Fence

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Seconds between two batches: of heartbeats, of commits under load, and of idle consumers' commits.
HEARTBEAT_PAUSE, COMMIT_PAUSE, IDLE_COMMIT_PAUSE = 0.1, 0.025, 0.2
# A commit that repeats the last one this many seconds later comes from an idle consumer's timer.
_IDLE_AFTER = 1.0
_REMEMBERED_COMMITS = 8192
_REMEMBERED_MEMBERS = 16_384
BUSY_POLL, IDLE_POLL = 0.05, 0.5  # Seconds between polls, with and without parked requests.
# Groups take at most this many of the store's connections, and leave the rest to the logs.
_TRANSACTIONS = 2
_STEPS = 200  # The most in one transaction, since the store cuts off one that computes for long.
_PAGE = 1000  # Groups that a listing reads at a time.
_CONSUMER_FORMAT = 2  # The first cluster format with groups of the consumer protocol.


class NotYet(enum.Enum):
    """What a request's `respond` returns while the group's state gives it no response."""

    WAIT = enum.auto()
    REPEAT = enum.auto()  # What it waited for has come and gone: take its step again.


Respond = Callable[[AnyGroup], T | NotYet]


@dataclass(slots=True)
class _Request:
    step: Step
    respond: Respond[Any]
    future: asyncio.Future[Any]

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


@dataclass(slots=True)
class _GroupQueue:
    queued: list[_Request] = field(default_factory=list)
    parked: list[_Request] = field(default_factory=list)
    revision: int | None = None
    stale: bool = False  # Another broker has changed the group.
    due: bool = False  # One of the group's deadlines has passed.
    task: asyncio.Task[None] | None = None


class GroupCoordinator:
    """The service that the group handlers call. It works inside its `running` block."""

    def __init__(self, store: MetadataStore, fence: Fence) -> None:
        self._store, self._fence = store, fence
        self._queues: dict[str, _GroupQueue] = {}
        self._draining = self._format_raised = False
        self.subscriptions = SubscriptionWatch()
        # By connection: a hash of its last commit, and when that came.
        self._last_commits: LRUCache[int, tuple[int, float]] = LRUCache(_REMEMBERED_COMMITS)
        # Hashes of a connection and a member whose last heartbeat on it had a response.
        self.informed: LRUCache[int, bool] = LRUCache(_REMEMBERED_MEMBERS)
        self._parking = asyncio.Event()
        self._transactions = asyncio.Semaphore(_TRANSACTIONS)
        self._heartbeats: Batcher[MemberIdentity, GroupErrorCode | Heard | None] = Batcher(
            lambda batch: store.write(offsets.heartbeat, batch, watermark=False)
        )
        self._commits: Batcher[Commit, GroupErrorCode | None] = Batcher(
            lambda batch: store.write(offsets.commit, batch, watermark=False), COMMIT_PAUSE
        )

    async def heartbeat(self, identity: MemberIdentity) -> Heard | None:
        """Takes a heartbeat that brings no news. Returns None if the group is classic too."""
        result = await self._heartbeats.submit(identity, HEARTBEAT_PAUSE)
        if isinstance(result, GroupErrorCode):
            raise GroupError(result)
        return result

    async def allow_consumer_protocol(self) -> None:
        """Raises the cluster's format, or has the client retry while an older release runs."""
        if not self._format_raised:
            try:
                await self._store.write(formats.require, _CONSUMER_FORMAT, watermark=True)
            except OlderProcesses as error:
                why = f"group.protocol=consumer must wait for the upgrade to end: {error}"
                warn_rate_limited(logger, "consumer protocol", "%s", why)
                raise GroupError(GroupErrorCode.COORDINATOR_LOAD_IN_PROGRESS, why) from None
            self._format_raised = True

    async def commit(self, commit: Commit) -> None:
        self._fence.prepare()  # A broker that serves only consumers must learn of a recovery too.
        now = time.monotonic()
        content = hash((commit.identity.group, frozenset(commit.offsets.items())))
        last, last_at = self._last_commits.get(commit.connection_id, (None, now))
        self._last_commits[commit.connection_id] = content, now
        patience = 0.0
        if content == last:
            commit = replace(commit, repeated=True)
            patience = IDLE_COMMIT_PAUSE if now - last_at >= _IDLE_AFTER else 0
        if code := await self._commits.submit(commit, patience):
            raise GroupError(code)

    async def check_fetch(self, identity: MemberIdentity) -> None:
        if code := await self._store.read(offsets.fetch_error, identity):
            raise GroupError(code)

    async def fetch_offsets(
        self, access: BoundAccess, name: str, log_ids: Collection[int] | None
    ) -> dict[int, Committed]:
        """Returns the group's offsets by log id: in the given logs, or in all."""
        owner, committed = await self._store.read(offsets.fetch, name, log_ids)
        authorize(access, name, owner)
        return committed

    async def delete_offsets(
        self, access: BoundAccess, name: str, log_ids: Mapping[str, Sequence[int]]
    ) -> Collection[str]:
        """Deletes offsets, except in the topics that members consume. Returns those topics."""
        return await self._store.write(offsets.delete, access, name, log_ids, watermark=False)

    async def describe(self, access: BoundAccess, name: str) -> AnyGroup:
        group, _ = await self._store.read(groups.load, name)
        authorize(access, name, group.owner)
        return group

    async def delete(self, access: BoundAccess, name: str) -> None:
        await self._store.write(groups.delete, access, name, watermark=False)

    async def config(self, access: BoundAccess, name: str) -> GroupConfig:
        return await self._store.read(configs.read, access, name)

    async def configure(
        self, access: BoundAccess, name: str, changes: Mapping[str, str | None], validate_only: bool
    ) -> None:
        """Sets configs, and deletes those whose value is None. Members follow at a heartbeat."""
        arguments = access, name, changes, validate_only
        await self._store.write(configs.amend, *arguments, watermark=False)

    async def configured(self, namespace: str) -> list[str]:
        return await self._store.read(configs.names, namespace)

    async def listings(self, access: BoundAccess) -> AsyncIterator[GroupListing]:
        """Yields the groups that the caller may see, in name order."""
        namespace, after = None if access.unrestricted else access.namespace, ""
        while True:
            page = await self._store.read(groups.list_page, namespace, after, _PAGE)
            for group in page:
                if access.group(group.name, group.namespace):
                    yield group
            if len(page) < _PAGE:
                return
            after = page[-1].name

    async def submit(self, access: BoundAccess, name: str, step: Step, respond: Respond[T]) -> T:
        """Takes the step under the group's lock, then waits for a state that has a response."""

        def authorized_step(group: AnyGroup, now: int) -> AnyGroup | None:
            authorize(access, name, group.owner)
            return step(group, now)

        if self._draining:
            raise GroupError(GroupErrorCode.NOT_COORDINATOR)
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        queue = self._wake(name)
        queue.queued.append(_Request(authorized_step, respond, future))
        try:
            return await future
        except asyncio.CancelledError:
            # No budget counts the request once its client has left.
            queue.queued = [each for each in queue.queued if each.future is not future]
            queue.parked = [each for each in queue.parked if each.future is not future]
            raise

    def drain(self) -> None:
        """Sends parked requests to another broker. Their members keep their places."""
        self._draining = True
        for queue in self._queues.values():
            for request in queue.parked:
                request.fail(GroupError(GroupErrorCode.NOT_COORDINATOR))

    def _wake(self, name: str) -> _GroupQueue:
        queue = self._queues.setdefault(name, _GroupQueue())
        if queue.task is None:
            queue.task = asyncio.create_task(self._work(name, queue))
        return queue

    async def _work(self, name: str, queue: _GroupQueue) -> None:
        while queue.queued or queue.stale or queue.due:
            async with self._transactions:
                requests = [each for each in queue.queued[:_STEPS] if not each.future.done()]
                del queue.queued[:_STEPS]
                due, queue.stale, queue.due = queue.due, False, False
                try:
                    await self._transact(name, requests, due)
                except Exception as error:
                    if not isinstance(error, LakestreamError):
                        logger.exception("Cannot change group %r", name)
                    for request in requests:
                        request.fail(error)
        queue.task = None
        if not queue.parked:
            del self._queues[name]

    async def _transact(self, name: str, requests: list[_Request], due: bool) -> None:
        queue = self._queues[name]
        if requests or due:
            steps = [request.step for request in requests]
            change = await self._store.write(groups.change, name, steps, due, watermark=False)
            metrics.record(name, change)
            group, queue.revision = change.group, change.revision
            for request, error in zip(requests, change.errors, strict=True):
                if error:
                    request.fail(error)
        else:
            group, queue.revision = await self._store.read(groups.load, name)
        waiting, queue.parked = [*queue.parked, *requests], []
        for request in waiting:
            if not request.future.done():
                self._respond(queue, request, group)

    def _respond(self, queue: _GroupQueue, request: _Request, group: AnyGroup) -> None:
        try:
            response = request.respond(group)
        except Exception as error:
            request.fail(error)
            return
        if not isinstance(response, NotYet):
            request.future.set_result(response)
        elif self._draining:
            request.fail(GroupError(GroupErrorCode.NOT_COORDINATOR))
        elif response is NotYet.REPEAT:
            queue.queued.append(request)
        else:
            queue.parked.append(request)
            self._parking.set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        measure = partial(metrics.measure, self._store)
        try:
            async with running(
                self._heartbeats.run(),
                self._commits.run(),
                repeat("watching consumer groups", BUSY_POLL, self._watch),
                repeat("measuring groups' lag", metrics.LAG_INTERVAL, measure),
            ):
                yield
        finally:
            self.drain()
            await stop(*(queue.task for queue in self._queues.values() if queue.task))

    async def _watch(self) -> None:
        self._parking.clear()
        if not any(queue.parked for queue in self._queues.values()):
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_POLL):
                    await self._parking.wait()
        if await self._poll():
            await self._store.write(groups.tick, watermark=False)

    async def _poll(self) -> bool:
        """Wakes the groups that have work, and says whether the clock is due a tick."""
        for name, queue in list(self._queues.items()):
            queue.parked = [request for request in queue.parked if not request.future.done()]
            if not queue.parked and queue.task is None:
                del self._queues[name]
        watched = [name for name, queue in self._queues.items() if queue.parked]
        poll = await self._store.read(groups.poll, watched)
        for name in watched:
            if name in self._queues and self._queues[name].revision != poll.revisions.get(name):
                self._wake(name).stale = True
        for name in poll.due:
            self._wake(name).due = True
        return poll.tick_due
