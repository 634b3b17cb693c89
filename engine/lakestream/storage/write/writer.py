"""Takes validated batches, and makes them durable: buffer, upload, commit, answer.

An append takes one of two paths, each with its own committer. On the WAL path it is buffered, and
the buffer is sealed into an object. Uploads overlap, and objects are committed in the order in
which they were sealed. On the inline path, for LowLatency topics, the bytes go into the database,
and whatever gathered during one commit makes the next.

A log's appends are committed in call order across both paths: each waits for the one before it. An
append never goes inline while its log has another in the open buffer, so there is no deadlock.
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
from lakestream.storage.write.committer import RETRY, STAGES, Committer, QueuedAppend, WriteSession
from lakestream.storage.write.sequence_gaps import SequenceGaps
from lakestream.storage.write.validation import ValidBatches

logger = logging.getLogger(__name__)

MAX_INLINE_APPEND = 128 * KIB
MAX_INLINE_QUEUED = 2 * MIB
MAX_INLINE_AGE_MS = 10 * 60_000
_OVERHEAD = 1024  # About the memory that an append takes beside its bytes.
_MAX_BUFFERED_APPENDS = 10_000
_FIRST_UPLOAD_TIMEOUT = 6


class _Sealed(NamedTuple):
    key: str
    data: bytes
    appends: list[QueuedAppend]
    upload: "asyncio.Task[Exception | None]"


class WalWriter:
    """Writes the appends of all logs in this process. The engine runs its two commit loops."""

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
        self._last: dict[int, QueuedAppend] = {}  # Each log's latest unfinished append.
        self._budget = Budget(options.queued_bytes)
        self._progress = asyncio.Event()

        self._buffer: list[QueuedAppend] = []
        self._buffered_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._sealed: deque[_Sealed] = deque()

        self._inline: list[QueuedAppend] = []
        self._inline_queued = 0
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
        sequence = None
        if head.producer_id >= 0:
            sequence = ProducerSequence(head.producer_id, head.producer_epoch, head.base_sequence)
        append = Append(
            log_id,
            corrected(data, batches),
            sum(batch.record_count for batch in batches),
            max(batch.max_timestamp for batch in batches),
            settings.log_append_time,
            sequence,
            session.id,
        )
        previous = self._last.get(log_id)
        in_buffer = previous and not previous.inline and not previous.append.key
        self._inline_wanted |= settings.low_latency
        inline = settings.low_latency and not in_buffer and self._fits_inline(len(data))
        deadline = time.monotonic() + self._options.append_timeout
        queued = QueuedAppend(append, session, answer, deadline, inline)
        if self._closed:
            queued.fail(errors.Closed("the engine is closed"))
        elif len(batches) > 1 and any(batch.producer_id >= 0 for batch in batches):
            queued.fail(errors.InvalidRecord("an idempotent append holds exactly one batch"))
        else:
            queued.after = previous if previous and previous.inline != inline else None
            self._last[log_id] = queued
            self._queue(queued)
        return answer

    async def flush(self) -> None:
        """Returns once everything appended before it is stored or turned down."""
        self._seal()
        last = list(self._last.values())
        await self._until(lambda: all(queued.done for queued in last))

    async def close(self) -> None:
        self._closed = True
        await self.flush()

    async def check_inline_backlog(self) -> None:
        """Measures the cluster's inline bytes. While too many or too old, appends go to the WAL."""
        if self._inline_wanted:
            self._inline_wanted = False
            self._inline_stored, since = await self._metadata.read(logs.inline_backlog)
            age = self._clock.now_ms() - since if since else 0
            self._inline_stale = age > MAX_INLINE_AGE_MS

    async def commit_objects(self) -> None:
        committer = Committer(self._metadata, "wal", self._gaps)
        while True:
            await self._until(lambda: bool(self._sealed) and _ready(self._sealed[0]))
            group = []
            while self._sealed and _ready(self._sealed[0]):
                group.append(self._sealed.popleft())
            uploaded: list[QueuedAppend] = []
            for sealed in group:
                if failure := sealed.upload.result():
                    logger.warning("WAL object %s was not stored: %s", sealed.key, failure)
                    # The objects before it go first: they are not lost with it.
                    await self._commit(committer, uploaded)
                    uploaded = []
                    for queued in sealed.appends:
                        queued.fail(errors.NotStored(str(failure)))
                    self._finish(sealed.appends)
                else:
                    self._cache.keep(sealed.key, memoryview(sealed.data))
                    uploaded += sealed.appends
            await self._commit(committer, uploaded)

    async def commit_inline(self) -> None:
        committer = Committer(self._metadata, "inline", self._gaps)
        while True:
            ready, waiting, blocked_logs = [], [], set()
            for queued in self._inline:
                if queued.blocked or queued.append.log_id in blocked_logs:
                    blocked_logs.add(queued.append.log_id)
                    waiting.append(queued)
                else:
                    ready.append(queued)
            self._inline = waiting
            if ready:
                await self._commit(committer, ready)
            else:
                await self._progress.wait()

    def _fits_inline(self, size: int) -> bool:
        return (
            size <= MAX_INLINE_APPEND
            and self._inline_queued + size <= MAX_INLINE_QUEUED
            and self._inline_stored + self._inline_queued + size <= self._options.inline_bytes
            and not self._inline_stale
        )

    def _queue(self, queued: QueuedAppend) -> None:
        size = len(queued.append.data)
        if queued.inline:
            self._fence.stay_prepared()
            self._inline.append(queued)
            self._inline_queued += size + _OVERHEAD
            self._wake()
            return
        self._buffer.append(queued)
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
        appends, self._buffer, self._buffered_bytes, self._timer = self._buffer, [], 0, None
        if not appends:
            return
        waited = time.monotonic() - (appends[0].deadline - self._options.append_timeout)
        STAGES.labels("buffer").observe(waited)
        appends.sort(key=lambda queued: queued.append.log_id)
        key = f"wal/{new_name(self._clock.now_ms())}"
        data, positions = wal.encode([queued.append for queued in appends])
        view = memoryview(data)
        for queued, position in zip(appends, positions, strict=True):
            inside = view[position : position + len(queued.append.data)]
            queued.append = queued.append._replace(data=inside, key=key, position=position)
        upload = asyncio.create_task(self._upload(key, data))
        upload.add_done_callback(lambda _: self._wake())
        self._sealed.append(_Sealed(key, data, appends, upload))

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

    async def _commit(self, committer: Committer, appends: list[QueuedAppend]) -> None:
        if ends := await committer.commit(appends):
            self._tail.announce(ends)
        self._finish(appends)

    def _finish(self, appends: list[QueuedAppend]) -> None:
        for queued in appends:
            queued.done, queued.after = True, None
            size = len(queued.append.data)
            if queued.inline:
                self._inline_queued -= size + _OVERHEAD
                self._inline_stored += size
            else:
                self._budget.refund(size + _OVERHEAD)
            if self._last.get(queued.append.log_id) is queued:
                del self._last[queued.append.log_id]
        self._wake()

    def _wake(self) -> None:
        self._progress.set()
        self._progress = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._progress.wait()


def _ready(sealed: _Sealed) -> bool:
    return sealed.upload.done() and not any(queued.blocked for queued in sealed.appends)
