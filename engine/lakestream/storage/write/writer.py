"""The write path: buffer, upload, commit, answer.

An append takes one of two lanes. In the WAL lane uploads overlap, and objects are committed in the
order in which they were sealed. In the inline lane whatever gathered during one commit makes the
next. A log's appends are committed in call order across both: each waits for the one before it, and
an append never leaves the WAL lane while its log has another in the open buffer, so no two wait for
each other.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from lakestream.api import errors
from lakestream.api.idempotence import ProducerSequence
from lakestream.api.logs import Appended
from lakestream.api.units import KIB, MIB
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.append import Append
from lakestream.metadata.log.objects import new_name
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.records.batches import corrected
from lakestream.runtime.budget import Budget
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.cluster.fence import Fence
from lakestream.storage.formats import wal
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.caches import TailCache
from lakestream.storage.read.tail import Tail
from lakestream.storage.write.committer import (
    RETRY,
    STAGES,
    Committer,
    QueuedAppend,
    WriteSession,
)
from lakestream.storage.write.sequence_gaps import SequenceGaps
from lakestream.storage.write.validation import ValidBatches

__all__ = ["WalWriter", "WriteSession"]

log = logging.getLogger(__name__)

MAX_INLINE_APPEND = 128 * KIB
MAX_INLINE_PENDING = 2 * MIB
MAX_INLINE_AGE_MS = 10 * 60_000
_OVERHEAD = 1024  # About the memory that an append takes beside its bytes.
_MAX_BUFFERED_APPENDS = 10_000
_FIRST_UPLOAD_TIMEOUT = 6


class _Sealed(NamedTuple):
    key: str
    data: bytes
    queued: list[QueuedAppend]
    upload: "asyncio.Task[Exception | None]"


class WalWriter:
    def __init__(
        self,
        metadata: MetadataStore,
        objects: ObjectStore,
        clock: DatabaseClock,
        fence: Fence,
        tail: Tail,
        cache: TailCache,
        options: EngineOptions,
    ) -> None:
        self._metadata, self._objects, self._clock, self._fence = metadata, objects, clock, fence
        self._tail, self._cache, self._options = tail, cache, options
        self._gaps = SequenceGaps(options.sequence_gap_timeout)
        self._closed = False
        self._last: dict[int, QueuedAppend] = {}
        self._budget = Budget(options.pending_bytes)
        self._progress = asyncio.Event()

        self._buffer: list[QueuedAppend] = []
        self._buffered_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._sealed: deque[_Sealed] = deque()

        self._inline: list[QueuedAppend] = []
        self._inline_pending = 0
        self._inline_stored = 0
        self._inline_stale = self._inline_wanted = False

    async def wait_for_capacity(self, size: int, *, low_latency: bool = False) -> None:
        """Waits, first come first served, until the bytes fit. Append straight after it."""
        if (low_latency and self._fits_inline(size)) or self._budget.has_room(size):
            return
        self._seal()
        await self._budget.wait_for(size)

    def append(
        self, log_id: int, valid: ValidBatches, session: WriteSession | None = None
    ) -> "asyncio.Future[Appended]":
        """Queues the batches. The future is done once they are committed, or are turned down."""
        data, batches, settings = valid
        session = session or WriteSession()
        answer: asyncio.Future[Appended] = asyncio.get_running_loop().create_future()
        head = batches[0]
        turn = ProducerSequence(*head[4:7]) if head.producer_id >= 0 else None
        append = Append(
            log_id,
            corrected(data, batches),
            sum(batch.record_count for batch in batches),
            max(batch.max_timestamp for batch in batches),
            settings.log_append_time,
            turn,
            session.id,
        )
        previous = self._last.get(log_id)
        in_buffer = previous and not previous.inline and not previous.append.key
        self._inline_wanted |= settings.low_latency
        inline = settings.low_latency and not in_buffer and self._fits_inline(len(data))
        deadline = time.monotonic() + self._options.append_timeout
        pending = QueuedAppend(append, session, answer, deadline, inline)
        if self._closed:
            pending.fail(errors.Closed("the engine is closed"))
        elif len(batches) > 1 and any(batch.producer_id >= 0 for batch in batches):
            pending.fail(errors.InvalidRecord("an idempotent append holds exactly one batch"))
        else:
            pending.after = previous if previous and previous.inline != inline else None
            self._last[log_id] = pending
            self._queue(pending)
        return answer

    async def flush(self) -> None:
        """Returns once everything appended before it is stored or turned down."""
        self._seal()
        last = list(self._last.values())
        await self._until(lambda: all(pending.done for pending in last))

    async def close(self) -> None:
        self._closed = True
        await self.flush()

    async def check_inline_backlog(self) -> None:
        if self._inline_wanted:
            self._inline_wanted = False
            self._inline_stored, since = await self._metadata.read(logs.inline_backlog)
            age = self._clock.now_ms() - since if since else 0
            self._inline_stale = age > MAX_INLINE_AGE_MS

    async def commit_objects(self) -> None:
        lane = Committer(self._metadata, "wal", self._gaps)
        while True:
            await self._until(lambda: bool(self._sealed) and _ready(self._sealed[0]))
            group = []
            while self._sealed and _ready(self._sealed[0]):
                group.append(self._sealed.popleft())
            uploaded: list[QueuedAppend] = []
            for sealed in group:
                if failure := sealed.upload.result():
                    log.warning("WAL object %s was not stored: %s", sealed.key, failure)
                    # The objects before it go first: they are not lost with it.
                    await self._commit(lane, uploaded)
                    uploaded = []
                    for pending in sealed.queued:
                        pending.fail(errors.NotStored(str(failure)))
                    self._finish(sealed.queued)
                else:
                    self._cache.keep(sealed.key, memoryview(sealed.data))
                    uploaded += sealed.queued
            await self._commit(lane, uploaded)

    async def commit_inline(self) -> None:
        lane = Committer(self._metadata, "inline", self._gaps)
        while True:
            ready, waiting, blocked_logs = [], [], set()
            for pending in self._inline:
                if pending.blocked or pending.append.log_id in blocked_logs:
                    blocked_logs.add(pending.append.log_id)
                    waiting.append(pending)
                else:
                    ready.append(pending)
            self._inline = waiting
            if ready:
                await self._commit(lane, ready)
            else:
                await self._progress.wait()

    def _fits_inline(self, size: int) -> bool:
        return (
            size <= MAX_INLINE_APPEND
            and self._inline_pending + size <= MAX_INLINE_PENDING
            and self._inline_stored + self._inline_pending + size <= self._options.inline_bytes
            and not self._inline_stale
        )

    def _queue(self, pending: QueuedAppend) -> None:
        size = len(pending.append.data)
        if pending.inline:
            self._fence.prepare_for_good()
            self._inline.append(pending)
            self._inline_pending += size + _OVERHEAD
            self._wake()
            return
        self._buffer.append(pending)
        self._buffered_bytes += size
        self._budget.charge(size + _OVERHEAD)
        full = self._buffered_bytes >= self._options.flush_size
        if full or len(self._buffer) >= _MAX_BUFFERED_APPENDS:
            self._seal()
        elif self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._options.flush_interval, self._seal)

    def _seal(self) -> None:
        if self._timer:
            self._timer.cancel()
        queued, self._buffer, self._buffered_bytes, self._timer = self._buffer, [], 0, None
        if not queued:
            return
        waited = time.monotonic() - (queued[0].deadline - self._options.append_timeout)
        STAGES.labels("buffer").observe(waited)
        queued.sort(key=lambda pending: pending.append.log_id)
        key = f"wal/{new_name(self._clock.now_ms())}"
        data, positions = wal.encode([pending.append for pending in queued])
        view = memoryview(data)
        for pending, position in zip(queued, positions, strict=True):
            inside = view[position : position + len(pending.append.data)]
            pending.append = pending.append._replace(data=inside, key=key, position=position)
        upload = asyncio.create_task(self._upload(key, data))
        upload.add_done_callback(lambda _: self._wake())
        self._sealed.append(_Sealed(key, data, queued, upload))

    async def _upload(self, key: str, data: bytes) -> Exception | None:
        """A request that hangs is sent again, with twice the patience."""
        deadline = time.monotonic() + self._options.append_timeout
        patience = _FIRST_UPLOAD_TIMEOUT
        with STAGES.labels("upload").time():
            while True:
                try:
                    async with asyncio.timeout(min(patience, deadline - time.monotonic())):
                        await self._objects.put(key, data)
                    return None
                except TimeoutError:
                    patience *= 2
                    failure = errors.StoreUnavailable("the object store does not answer")
                except errors.StoreUnavailable as error:
                    # A copy: its traceback would keep this frame, and so `data`, in a cycle.
                    failure = errors.StoreUnavailable(str(error))
                except Exception as error:
                    return error
                if not await RETRY.sleep(deadline=deadline):
                    return failure

    async def _commit(self, lane: Committer, queued: list[QueuedAppend]) -> None:
        if ends := await lane.commit(queued):
            self._tail.heard(ends)
        self._finish(queued)

    def _finish(self, queued: list[QueuedAppend]) -> None:
        for pending in queued:
            pending.done, pending.after = True, None
            size = len(pending.append.data)
            if pending.inline:
                self._inline_pending -= size + _OVERHEAD
                self._inline_stored += size
            else:
                self._budget.refund(size + _OVERHEAD)
            if self._last.get(pending.append.log_id) is pending:
                del self._last[pending.append.log_id]
        self._wake()

    def _wake(self) -> None:
        self._progress.set()
        self._progress = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._progress.wait()


def _ready(sealed: _Sealed) -> bool:
    return sealed.upload.done() and not any(pending.blocked for pending in sealed.queued)
