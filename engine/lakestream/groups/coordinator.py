"""One broker's part in running groups. It owns none: the metadata store holds them all.

- A broker works on a group from one task at a time. Requests that arrive meanwhile share the next
  transaction, and the states that parked requests see never go backwards.
- A parked request holds no lock and no connection to the store. One poll finds which groups with
  parked requests have changed, and which groups of the whole cluster have a deadline due.
"""

import asyncio
import enum
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from lakestream.api.errors import LakestreamError
from lakestream.groups import metrics
from lakestream.groups.classic import Group, GroupError, GroupErrorCode
from lakestream.groups.offsets import Commit, MemberIdentity
from lakestream.groups.sql import groups, offsets
from lakestream.runtime.batcher import Batcher
from lakestream.runtime.tasks import repeat, running, stop

if TYPE_CHECKING:
    from lakestream.storage.engine import Engine

logger = logging.getLogger(__name__)

T = TypeVar("T")

HEARTBEAT_PAUSE = 0.1
COMMIT_PAUSE = 0.025
BUSY_POLL = 0.05
IDLE_POLL = 0.5
# Groups take at most this many of the store's connections, and leave the rest to the logs.
_TRANSACTIONS = 2
_STEPS = 200  # For each transaction: the store cuts one that computes for long.


class NotYet(enum.Enum):
    """What a request's `answer` returns while it has none."""

    WAIT = enum.auto()
    REPEAT = enum.auto()  # What it waited for has come and gone: take its step again.


@dataclass(slots=True)
class _Request:
    step: groups.Step
    answer: Callable[[Group], Any]
    future: asyncio.Future[Any]

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


@dataclass(slots=True)
class _GroupQueue:
    queued: list[_Request] = field(default_factory=list)
    parked: list[_Request] = field(default_factory=list)
    revision: int | None = None
    stale: bool = False
    due: bool = False
    task: asyncio.Task[None] | None = None


class GroupCoordinator:
    def __init__(self, engine: "Engine") -> None:
        self._store = engine.metadata
        self._desks: dict[str, _GroupQueue] = {}
        self._released = False
        self._ticked_at = 0.0
        self._parking = asyncio.Event()
        self._transactions = asyncio.Semaphore(_TRANSACTIONS)
        self._heartbeats: Batcher[MemberIdentity, GroupErrorCode | None] = Batcher(
            lambda claims: self._store.write(offsets.heartbeat, claims, watermark=False),
            HEARTBEAT_PAUSE,
        )
        self._commits: Batcher[Commit, GroupErrorCode | None] = Batcher(
            lambda commits: self._store.write(offsets.commit, commits, watermark=False),
            COMMIT_PAUSE,
        )

    async def heartbeat(self, claim: MemberIdentity) -> None:
        if refusal := await self._heartbeats.submit(claim):
            raise GroupError(refusal)

    async def commit(self, commit: Commit) -> None:
        if refusal := await self._commits.submit(commit):
            raise GroupError(refusal)

    async def visit(self, name: str, step: groups.Step, answer: Callable[[Group], T | NotYet]) -> T:
        """Takes the step under the group's lock, then waits for a state that has an answer."""
        if self._released:
            raise GroupError(GroupErrorCode.NOT_COORDINATOR)
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        desk = self._wake(name)
        desk.queued.append(_Request(step, answer, future))
        try:
            return await future
        except asyncio.CancelledError:
            # No budget counts the request once its client has left.
            desk.queued = [visit for visit in desk.queued if visit.future is not future]
            desk.parked = [visit for visit in desk.parked if visit.future is not future]
            raise

    def release(self) -> None:
        """Sends parked requests to another broker. Their members keep their places."""
        self._released = True
        for desk in self._desks.values():
            for visit in desk.parked:
                visit.fail(GroupError(GroupErrorCode.NOT_COORDINATOR))

    def _wake(self, name: str) -> _GroupQueue:
        desk = self._desks.setdefault(name, _GroupQueue())
        if desk.task is None:
            desk.task = asyncio.create_task(self._work(name, desk))
        return desk

    async def _work(self, name: str, desk: _GroupQueue) -> None:
        while desk.queued or desk.stale or desk.due:
            async with self._transactions:
                visits = [visit for visit in desk.queued[:_STEPS] if not visit.future.done()]
                del desk.queued[:_STEPS]
                due, desk.stale, desk.due = desk.due, False, False
                try:
                    await self._turn(name, desk, visits, due)
                except Exception as error:
                    if not isinstance(error, LakestreamError):
                        logger.exception("Cannot change group %r", name)
                    for visit in visits:
                        visit.fail(error)
        desk.task = None
        if not desk.parked:
            del self._desks[name]

    async def _turn(self, name: str, desk: _GroupQueue, visits: list[_Request], due: bool) -> None:
        if visits or due:
            steps = [visit.step for visit in visits]
            change = await self._store.write(groups.change, name, steps, due, watermark=False)
            metrics.record(name, change)
            group, desk.revision = change.group, change.revision
            for visit, refusal in zip(visits, change.refusals, strict=True):
                if refusal:
                    visit.fail(GroupError(refusal))
        else:
            group, desk.revision = await self._store.read(groups.load, name)
        waiting, desk.parked = [*desk.parked, *visits], []
        for visit in waiting:
            if not visit.future.done():
                self._answer(desk, visit, group)

    def _answer(self, desk: _GroupQueue, visit: _Request, group: Group) -> None:
        try:
            answer = visit.answer(group)
        except Exception as error:
            visit.fail(error)
            return
        if not isinstance(answer, NotYet):
            visit.future.set_result(answer)
        elif self._released:
            visit.fail(GroupError(GroupErrorCode.NOT_COORDINATOR))
        elif answer is NotYet.REPEAT:
            desk.queued.append(visit)
        else:
            desk.parked.append(visit)
            self._parking.set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with running(
                self._heartbeats.run(),
                self._commits.run(),
                repeat("watching consumer groups", BUSY_POLL, self._watch),
                repeat("measuring groups' lag", metrics.LAG_INTERVAL, self._measure),
            ):
                yield
        finally:
            self.release()
            await stop(*(desk.task for desk in self._desks.values() if desk.task))

    async def _measure(self) -> None:
        await metrics.measure(self._store)

    async def _watch(self) -> None:
        self._parking.clear()
        if not any(desk.parked for desk in self._desks.values()):
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_POLL):
                    await self._parking.wait()
        if await self._poll() and time.monotonic() - self._ticked_at >= groups.TICK_MS / 1000:
            await self._store.write(groups.tick, watermark=False)
            self._ticked_at = time.monotonic()

    async def _poll(self) -> bool:
        """Wakes the desks that have work, and says whether any group has members."""
        for name, desk in list(self._desks.items()):
            desk.parked = [visit for visit in desk.parked if not visit.future.done()]
            if not desk.parked and desk.task is None:
                del self._desks[name]
        watched = [name for name, desk in self._desks.items() if desk.parked]
        survey = await self._store.read(groups.survey, watched)
        for name in watched:
            if name in self._desks and self._desks[name].revision != survey.revisions.get(name):
                self._wake(name).stale = True
        for name in survey.due:
            self._wake(name).due = True
        return survey.has_members


@asynccontextmanager
async def running_coordinator(engine: "Engine") -> AsyncIterator[GroupCoordinator]:
    coordinator = GroupCoordinator(engine)
    async with coordinator.running():
        yield coordinator
