"""Stores appends in WAL objects: buffer, seal, upload, commit.

Uploads overlap, and objects are committed in the order in which they were sealed. The buffer is
sealed when it is full, when the flush interval is over, or early for a producer that waits.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from lakestream.api import errors
from lakestream.metadata.log.objects import new_name
from lakestream.objects.store import ObjectStore
from lakestream.runtime.budget import Budget
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.formats import wal
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.caches import TailCache
from lakestream.storage.write.committer import RETRY, STAGES, Committer, QueuedAppend
from lakestream.storage.write.session import WriteSession

logger = logging.getLogger(__name__)

_MAX_BUFFERED_APPENDS = 10_000
_FIRST_UPLOAD_TIMEOUT = 6
_QUIET_SECONDS = 0.004  # A producer sends the requests of one window closer together than this.
_EARLY_SEALS = 4  # At most, in one flush interval. It bounds what waiting producers cost in PUTs.


class _Sealed(NamedTuple):
    key: str
    data: bytes
    appends: list[QueuedAppend]
    upload: "asyncio.Task[Exception | None]"

    @property
    def ready(self) -> bool:
        return self.upload.done() and all(
            earlier.done for queued in self.appends for earlier in queued.after if earlier.inline
        )


class ObjectLane:
    """Buffers the appends of all logs, and tells `finished` of those that have their answers."""

    def __init__(
        self,
        committer: Committer,
        objects: ObjectStore,
        clock: DatabaseClock,
        cache: TailCache,
        options: EngineOptions,
        finished: Callable[[list[QueuedAppend]], None],
    ) -> None:
        self.budget = Budget(options.queued_bytes)
        self._committer, self._objects, self._clock, self._cache = committer, objects, clock, cache
        self._options, self._finished = options, finished
        self._buffer: list[QueuedAppend] = []
        self._buffered_bytes = 0
        self._window_bound: set[WriteSession] = set()  # Of the buffer's producers.
        self._timer: asyncio.TimerHandle | None = None
        self._early_timer: asyncio.TimerHandle | None = None
        self._sealed_at = -math.inf
        self._sealed: deque[_Sealed] = deque()
        self._changed = asyncio.Event()

    @property
    def has_buffer(self) -> bool:
        return bool(self._buffer)

    def add(self, queued: QueuedAppend, may_seal_early: bool) -> None:
        self._buffer.append(queued)
        self._buffered_bytes += len(queued.append.data)
        self.budget.charge(queued.memory)
        queued.session.buffered += 1
        full = self._buffered_bytes >= self._options.flush_size
        if full or len(self._buffer) >= _MAX_BUFFERED_APPENDS:
            self.seal()
            return
        if self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._options.flush_interval, self.seal)
        if may_seal_early and queued.session.window_bound:
            self._window_bound.add(queued.session)
            if not (self._early_timer or queued.session.sealed):
                self._check_later(_QUIET_SECONDS)

    def wake(self) -> None:
        """Says that appends of the other lane have finished."""
        if self._sealed:
            self._changed.set()

    def seal(self) -> None:
        for timer in filter(None, (self._timer, self._early_timer)):
            timer.cancel()
        self._timer = self._early_timer = None
        appends, self._buffer, self._buffered_bytes = self._buffer, [], 0
        self._window_bound.clear()
        if not appends:
            return
        self._sealed_at = time.monotonic()
        began = appends[0].deadline - self._options.append_timeout
        STAGES.labels("buffer").observe(self._sealed_at - began)
        appends.sort(key=lambda queued: queued.append.log_id)
        key = f"wal/{new_name(self._clock.now_ms())}"
        data, positions = wal.encode([queued.append for queued in appends])
        view = memoryview(data)
        for queued, position in zip(appends, positions, strict=True):
            inside = view[position : position + len(queued.append.data)]
            queued.append = queued.append._replace(data=inside, key=key, position=position)
            queued.session.buffered -= 1
            queued.session.sealed += 1
        upload = asyncio.create_task(self._upload(key, data))
        upload.add_done_callback(lambda _: self._changed.set())
        self._sealed.append(_Sealed(key, data, appends, upload))

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await self._commit_ready()

    def _check_later(self, seconds: float) -> None:
        self._early_timer = asyncio.get_running_loop().call_later(seconds, self._seal_if_awaited)

    def _seal_if_awaited(self) -> None:
        """Seals once a window-bound producer is quiet, and only this buffer can answer it."""
        self._early_timer = None
        if stalled := [session.active_at for session in self._window_bound if not session.sealed]:
            spaced = self._sealed_at + self._options.flush_interval / _EARLY_SEALS
            if (wait := max(min(stalled) + _QUIET_SECONDS, spaced) - time.monotonic()) > 0:
                self._check_later(max(wait, 0.001))
            else:
                self.seal()

    async def _commit_ready(self) -> None:
        group = []
        while self._sealed and self._sealed[0].ready:
            group.append(self._sealed.popleft())
        uploaded: list[QueuedAppend] = []
        for sealed in group:
            if failure := sealed.upload.result():
                logger.warning("WAL object %s was not stored: %s", sealed.key, failure)
                # The objects before it go first: they are not lost with it.
                await self._committer.commit(uploaded)
                for queued in sealed.appends:
                    queued.fail(errors.NotStored(str(failure)))
                self._finish(uploaded + sealed.appends)
                uploaded = []
            else:
                self._cache.keep(sealed.key, memoryview(sealed.data))
                uploaded += sealed.appends
        if uploaded:
            await self._committer.commit(uploaded)
            self._finish(uploaded)

    def _finish(self, appends: list[QueuedAppend]) -> None:
        now = time.monotonic()
        for queued in appends:
            queued.session.sealed -= 1
            queued.session.active_at = now
        self.budget.refund(sum(queued.memory for queued in appends))
        if self._window_bound and not self._early_timer:
            self._check_later(_QUIET_SECONDS)
        self._finished(appends)

    async def _upload(self, key: str, data: bytes) -> Exception | None:
        """Returns the failure, if any. A request that hangs is resent with twice the timeout."""
        deadline = time.monotonic() + self._options.append_timeout
        timeout = _FIRST_UPLOAD_TIMEOUT
        with STAGES.labels("upload").time():
            while True:
                try:
                    async with asyncio.timeout(min(timeout, deadline - time.monotonic())):
                        await self._objects.put(key, data)
                    return None
                except TimeoutError:
                    timeout *= 2
                    failure = errors.StoreUnavailable("the object store does not answer")
                except errors.StoreUnavailable as error:
                    # A copy: its traceback would keep this frame, and so `data`, in a cycle.
                    failure = errors.StoreUnavailable(str(error))
                except Exception as error:
                    return error
                if not await RETRY.sleep(deadline=deadline):
                    return failure
