"""Commits queued appends to the metadata store, and answers each with its offset or its error."""

import asyncio
import gc
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_client import Counter, Histogram

from lakestream.api import errors
from lakestream.api.idempotence import AppendStatus
from lakestream.api.logs import Appended
from lakestream.api.transactions import Refusal, TransactionRefused
from lakestream.metadata.cluster import formats
from lakestream.metadata.log import append
from lakestream.metadata.log.append import Append, Outcome
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.backoff import Backoff
from lakestream.storage.read.tail import Tail
from lakestream.storage.write.sequence_gaps import SequenceGaps
from lakestream.storage.write.session import WriteSession

RECORDS = Counter("lakestream_appended_records_total", "Records acknowledged.", ["tier"])
BYTES = Counter("lakestream_appended_bytes_total", "Bytes of batches acknowledged.", ["tier"])
STAGES = Histogram("lakestream_append_stage_duration_seconds", "Stages of an append.", ["stage"])

RETRY = Backoff(0.25, factor=1)
# An unknown producer is told to resend only after this, so that an earlier batch can overtake.
_OVERTAKING_PAUSE = 0.5
_OVERHEAD = 1024  # About the memory that an append takes beside its bytes.
# The last millisecond of the year 9999. A process of format 1 cannot decode a later timestamp.
LAST_TIMESTAMP_OF_FORMAT_1 = 253_402_300_799_999


@dataclass(slots=True, eq=False)
class QueuedAppend:
    """An append from the moment at which the writer takes it until it is answered."""

    append: Append
    session: WriteSession
    answer: "asyncio.Future[Appended]"
    deadline: float
    inline: bool = False
    after: "Sequence[QueuedAppend]" = ()  # It is committed with these or after them.
    done: bool = False

    @property
    def buffered(self) -> bool:
        """Whether it is in the open buffer of the object lane."""
        return not (self.inline or self.append.key)

    @property
    def memory(self) -> int:
        return len(self.append.data) + _OVERHEAD

    def fail(self, error: Exception) -> None:
        self.session.broken |= isinstance(error, errors.StoreUnavailable | errors.MustStop)
        _reject(self.answer, error)


def _reject(answer: "asyncio.Future[Appended]", error: Exception) -> None:
    if not answer.done():
        answer.set_exception(error)
        answer.exception()  # Nobody need listen: `acks=0`, or a closed connection.


def _is_far_ahead(queued: QueuedAppend) -> bool:
    return queued.append.max_timestamp > LAST_TIMESTAMP_OF_FORMAT_1


def _stored_any(outcomes: list[Outcome]) -> bool:
    return any(outcome.status == AppendStatus.STORED for outcome in outcomes)


class Committer:
    """Runs one commit at a time, and resends it until its outcome is known or its time is up."""

    def __init__(self, metadata: MetadataStore, tail: Tail, tier: str, gaps: SequenceGaps) -> None:
        self._metadata, self._tail, self._gaps = metadata, tail, gaps
        self._records, self._bytes = RECORDS.labels(tier), BYTES.labels(tier)
        self._id, self._number = uuid.uuid4().hex, 0
        self._has_format_2 = False

    async def commit(self, appends: Sequence[QueuedAppend]) -> None:
        """Answers every append, and wakes the readers of each log that moved."""
        live = []
        for queued in appends:
            if queued.session.broken:
                queued.fail(errors.NotStored("an earlier append of this connection failed"))
            elif queued.deadline < time.monotonic():
                queued.fail(errors.NotStored("the stores did not get to this append in time"))
            else:
                live.append(queued)
        if not self._has_format_2 and any(map(_is_far_ahead, live)):
            live = await self._readable_by_all(live)
        if not live:
            return
        try:
            with STAGES.labels("commit").time():
                outcomes = await self._send(live)
        except Exception as error:
            for queued in live:
                queued.session.broken = True
                queued.fail(error)
            return
        if ends := self._answer(live, outcomes):
            self._metadata.acknowledged[self._id] = self._number, time.monotonic()
            self._tail.announce(ends)

    async def _readable_by_all(self, live: list[QueuedAppend]) -> list[QueuedAppend]:
        """Raises the cluster's format for timestamps past the year 9999, or refuses those."""
        try:
            await self._metadata.write(formats.require, 2, watermark=True)
        except errors.OlderProcesses as error:
            for queued in filter(_is_far_ahead, live):
                queued.fail(errors.InvalidRecord(f"a timestamp is past the year 9999: {error}"))
            return [queued for queued in live if not _is_far_ahead(queued)]
        except Exception as error:
            for queued in live:
                queued.session.broken = True
                queued.fail(error)
            return []
        self._has_format_2 = True
        return live

    async def _send(self, live: list[QueuedAppend]) -> list[Outcome]:
        self._number += 1
        batch = self._gaps.flag_oldest([queued.append for queued in live])
        failed = False
        try:
            while True:
                try:
                    return await self._metadata.commit(
                        append.commit, self._id, self._number, batch, watermark=_stored_any
                    )
                except errors.StoreUnavailable:
                    failed = True
                    await RETRY.sleep()
                    # After the pause: a process frozen for long may have lost its writer's row.
                    if max(queued.deadline for queued in live) < time.monotonic():
                        raise
        finally:
            if failed:
                # The errors' tracebacks hold the batch in cycles, and Python's GC counts objects,
                # not bytes: a long outage would fill the pod before it ran.
                asyncio.get_running_loop().call_later(RETRY.first, gc.collect)

    def _answer(self, live: list[QueuedAppend], outcomes: list[Outcome]) -> dict[int, int]:
        ends: dict[int, int] = {}
        records = size = 0
        for queued, outcome in zip(live, outcomes, strict=True):
            append = queued.append
            if outcome.status > AppendStatus.DUPLICATE:
                error = self._error_for(append, outcome.status)
                if outcome.status == AppendStatus.UNKNOWN_PRODUCER:
                    loop = asyncio.get_running_loop()
                    loop.call_later(_OVERTAKING_PAUSE, _reject, queued.answer, error)
                else:
                    queued.fail(error)
                continue
            if outcome.status == AppendStatus.STORED:
                ends[append.log_id] = outcome.offset + append.records
                if append.transaction:
                    self._tail.hold(append.log_id, outcome.offset)
                records, size = records + append.records, size + len(append.data)
            if append.sequence:
                self._gaps.note_stored(append.log_id, append.sequence)
            if not queued.answer.done():
                appended = Appended(outcome.offset, outcome.append_time, outcome.log_start)
                queued.answer.set_result(appended)
        self._records.inc(records)
        self._bytes.inc(size)
        return ends

    def _error_for(self, append: Append, outcome: int) -> Exception:
        if outcome > max(AppendStatus):
            return TransactionRefused(Refusal(outcome))
        log, status = f"log {append.log_id}", AppendStatus(outcome)
        if status is AppendStatus.FENCED:
            return errors.LogFenced(f"{log} is fenced")
        if status is AppendStatus.MIRRORING:
            return errors.TopicIsMirrored(
                "the topic is mirrored from another cluster, and takes no writes until its "
                "StreamMirror promotes it"
            )
        if status is AppendStatus.DROPPED:
            return errors.PartitionLifecycleFenced(f"the stream of {log} was dropped")
        if status in (AppendStatus.OBJECT_REFUSED, AppendStatus.SKIPPED):
            return errors.NotStored("a WAL object took so long that it was given up")
        assert append.sequence
        producer_id, epoch, first = append.sequence
        batch = f"producer {producer_id} sent epoch {epoch}, sequence {first} to {log}"
        if status is AppendStatus.STALE_EPOCH:
            return errors.StaleProducerEpoch(f"{batch}, which has seen a newer epoch")
        if status is AppendStatus.UNKNOWN_PRODUCER:
            self._gaps.note_unknown(append.log_id, append.sequence)
            return errors.SequenceGap(f"{batch}, which does not know it yet: send it again")
        if self._gaps.may_close(append.log_id, append.sequence):
            return errors.SequenceGap(f"{batch} ahead of an earlier batch")
        return errors.OutOfOrderSequence(f"{batch}, which expects another sequence")
