"""Takes validated batches, chooses a lane for each, and keeps their order across the lanes.

The object lane stores appends in WAL objects, and the inline lane in the metadata store. Each has
its own committer.

An append is committed after these earlier ones to its log:

- Those of its own connection.
- Those that belong to no connection or get no response, whose sender may take them for done.
- On a new connection, unless it is idempotent, the latest in each lane. It may be a retry, and the
  first attempt must not land after the records that follow.

Nothing else is ordered, so a trickle does not wait for another producer's upload. An append never
goes inline behind one that is still in the open buffer, which a later append could join, so the
lanes cannot deadlock.
"""

import asyncio
import itertools
import time
from collections.abc import Sequence
from operator import attrgetter

from lakestream.api import errors
from lakestream.api.idempotence import ProducerSequence
from lakestream.api.logs import Appended
from lakestream.api.topics import Profile
from lakestream.api.transactions import Refusal, TransactionRefused
from lakestream.api.units import KIB
from lakestream.metadata.log.append import Append
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.records.batches import corrected
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.cluster.fence import Fence
from lakestream.storage.journal.shipper import Shipper
from lakestream.storage.options import EngineOptions
from lakestream.storage.read.caches import TailCache
from lakestream.storage.read.tail import Tail
from lakestream.storage.write.committer import Committer, QueuedAppend
from lakestream.storage.write.inline_budget import OVERFLOWS, InlineBudget
from lakestream.storage.write.inline_lane import InlineLane
from lakestream.storage.write.object_lane import ObjectLane
from lakestream.storage.write.sequence_gaps import SequenceGaps
from lakestream.storage.write.session import WriteSession
from lakestream.storage.write.validation import ValidBatches

MAX_INLINE_APPEND = 128 * KIB
MAX_INLINE_REQUEST = 512 * KIB  # In the Auto profile.
_UNAWAITED, _INLINE_LANE, _OBJECT_LANE = -1, -2, -3  # Stand for sessions, among the last appends.
_IS_BUFFERED = attrgetter("buffered")

Request = Sequence[tuple[int, ValidBatches]]  # Batches that are answered together, by log id.


class WalWriter:
    """Writes the appends of all logs in this process. The engine runs its two lanes."""

    def __init__(
        self,
        metadata: MetadataStore,
        objects: ObjectStore,
        clock: DatabaseClock,
        fence: Fence,
        shipper: Shipper,
        tail: Tail,
        cache: TailCache,
        options: EngineOptions,
    ) -> None:
        gaps = SequenceGaps(options.sequence_gap_timeout)
        inline, wal = (Committer(metadata, tail, tier, gaps) for tier in ("inline", "wal"))
        self.inline_budget = InlineBudget(metadata, clock, shipper, options)
        self.inline_lane = InlineLane(inline, self.inline_budget, fence, self._finish)
        self.object_lane = ObjectLane(wal, objects, clock, cache, options, self._finish)
        self._options = options
        self._closed = False
        # The latest unfinished append, by session and log.
        self._last: dict[tuple[int, int], QueuedAppend] = {}
        self._progress = asyncio.Event()

    async def wait_for_capacity(
        self, request: Request, session: WriteSession | None = None
    ) -> None:
        """Waits, first come first served, until the bytes fit. Append straight after it.

        A connection's request that will go inline need not wait. Without a session it must, or it
        would overtake an earlier call that waits here.
        """
        sizes = [len(valid.data) for _, valid in request]
        if self.object_lane.budget.has_room(sum(sizes)):
            return
        if session and all(self._choose_inline(request, sizes, session, time.monotonic())[0]):
            return
        self.object_lane.seal()
        await self.object_lane.budget.wait_for(sum(sizes))

    def append(
        self, request: Request, session: WriteSession | None = None, *, awaited: bool = True
    ) -> "list[asyncio.Future[Appended]]":
        """Queues the batches. Each future is done once they are committed, or are turned down.

        `awaited` is false when the producer gets no response.
        """
        orders_all = session is None or not awaited
        session, now = session or WriteSession(), time.monotonic()
        sizes = [len(valid.data) for _, valid in request]
        choices, limit = self._choose_inline(request, sizes, session, now)
        if limit:
            OVERFLOWS.labels(limit).inc()
        session.note_request(sum(sizes), now)
        loop, deadline = asyncio.get_running_loop(), now + self._options.append_timeout
        answers = []
        for (log_id, valid), inline in zip(request, choices, strict=True):
            append = _append_of(log_id, valid, session, now)
            queued = QueuedAppend(append, session, loop.create_future(), deadline)
            answers.append(queued.answer)
            if self._closed:
                queued.fail(errors.Closed("the engine is closed"))
            elif len(valid.batches) > 1 and any(b.producer_id >= 0 for b in valid.batches):
                queued.fail(errors.InvalidRecord("an idempotent append holds exactly one batch"))
            elif valid.batches[0].transactional and not valid.transaction:
                queued.fail(TransactionRefused(Refusal.FORBIDDEN))
            else:
                queued.after = self._earlier(session, log_id, valid, now)
                # Checked again, for a request that names a log twice.
                queued.inline = inline and not _any_buffered(queued.after)
                self._last[session.id, log_id] = self._last[_lane(queued), log_id] = queued
                if orders_all:
                    self._last[_UNAWAITED, log_id] = queued
                if queued.inline:
                    self.inline_lane.add(queued)
                else:
                    hurried = awaited and valid.settings.profile is not Profile.STANDARD
                    self.object_lane.add(queued, may_seal_early=hurried)
        return answers

    async def flush(self) -> None:
        """Returns once everything appended before it is stored or turned down."""
        self.object_lane.seal()
        for queued in list(self._last.values()):
            while not queued.done:
                self._progress.clear()
                await self._progress.wait()

    async def close(self) -> None:
        self._closed = True
        await self.flush()

    def _choose_inline(
        self, request: Request, sizes: list[int], session: WriteSession, now: float
    ) -> tuple[list[bool], str | None]:
        """Says which appends go inline, and names the limit if the budget turned them away."""
        small = [
            valid.settings.profile is not Profile.STANDARD and len(valid.data) <= MAX_INLINE_APPEND
            for _, valid in request
        ]
        if self.object_lane.has_buffer and any(small):
            small = [
                fits and not _any_buffered(self._earlier(session, log_id, valid, now))
                for fits, (log_id, valid) in zip(small, request, strict=True)
            ]
        if not any(small):
            return small, None
        size, rate = sum(sizes), session.rate(now)
        # Responses go out whole and in order, so one that waits for an upload gains nothing inline.
        uploading = rate > self._options.inline_rate and (session.buffered or session.sealed)
        if uploading or not all(small) or size > MAX_INLINE_REQUEST:
            small = [
                fits and valid.settings.profile is Profile.LOW_LATENCY
                for fits, (_, valid) in zip(small, request, strict=True)
            ]
            size = sum(itertools.compress(sizes, small))
        if size and (limit := self.inline_budget.exceeded(size, rate, now)):
            return [False] * len(request), limit
        return small, None

    def _earlier(
        self, session: WriteSession, log_id: int, valid: ValidBatches, now: float
    ) -> list[QueuedAppend]:
        """The unfinished appends that these batches must follow."""
        followed: tuple[int, ...] = session.id, _UNAWAITED
        if valid.batches[0].producer_id < 0 and session.is_new(now):
            followed += _INLINE_LANE, _OBJECT_LANE
        return [earlier for each in followed if (earlier := self._last.get((each, log_id)))]

    def _finish(self, appends: list[QueuedAppend]) -> None:
        for queued in appends:
            queued.done, queued.after = True, ()
            for session_id in (queued.session.id, _UNAWAITED, _lane(queued)):
                if self._last.get(key := (session_id, queued.append.log_id)) is queued:
                    del self._last[key]
        self.inline_lane.wake()
        self.object_lane.wake()
        self._progress.set()


def _any_buffered(appends: Sequence[QueuedAppend]) -> bool:
    return any(map(_IS_BUFFERED, appends))


def _lane(queued: QueuedAppend) -> int:
    return _INLINE_LANE if queued.inline else _OBJECT_LANE


def _append_of(log_id: int, valid: ValidBatches, session: WriteSession, now: float) -> Append:
    data, batches, settings, transaction = valid
    head, sequence = batches[0], None
    if head.producer_id >= 0:
        sequence = ProducerSequence(head.producer_id, head.producer_epoch, head.base_sequence)
    records, newest = head.record_count, head.max_timestamp
    for batch in batches[1:]:
        records, newest = records + batch.record_count, max(newest, batch.max_timestamp)
    return Append(
        log_id,
        corrected(data, batches),
        records,
        newest,
        settings.log_append_time,
        sequence,
        session.id,
        one_batch=len(batches) == 1,
        transaction=transaction if head.transactional else None,
        queued_at=now,
    )
