"""Handles Fetch. It creates no fetch sessions (KIP-227): every request names all its partitions.

Only one batch of a response may pass the size limits. The reader chooses which partitions fill it,
and keeps every one moving.

A partition that is at the end of its log is not read. Its response comes from a poll that the
waiting fetches share, and that began after the request arrived, so it misses no acknowledged
record. Records, and errors about a log, come only from the reader.

An abort removes its records, so no response lists aborted transactions.
"""

import time
from collections.abc import Collection
from typing import NamedTuple

from prometheus_client import Counter

from lakestream.api.errors import NoSuchStream, StoreUnavailable
from lakestream.api.logs import Bounds, LogState, PartitionData, PartitionRead
from lakestream.api.records import Codec
from lakestream.api.topics import TopicSettings
from lakestream.api.units import MIB
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.topic_view import FIRST_WITH_TOPIC_IDS, TopicKey, view_of
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError, NamedTwice, partition_code_of
from lakestream.storage.read.tail import Polled, Watch

_COPIES = 3  # Of the batches while a response is made: as stored, with offsets set, and joined.
# A read takes this many logs along that are at their ends, which is cheaper than a poll for them.
_TAKEN_ALONG = 32
_FIRST_WITH_ZSTD = 10
READ_COMMITTED = 1  # An isolation level.

_BYTES = Counter("lakestream_kafka_fetched_bytes_total", "Bytes of batches in Fetch answers.")

_Found = dict[int, PartitionData]  # By log id.


class _Plan(NamedTuple):
    """What a request asks for. Each dictionary is by log id, in the order of the request."""

    offsets: dict[int, int]
    parts: dict[int, Message]
    responses: dict[int, dict[str, object]]
    largest_batch: int
    has_error: bool  # Then the response is sent without waiting for records.
    committed: bool  # Each log ends at its stable offset.


async def handle(context: Context, request: Message, version: int) -> Response:
    if request.session_id and request.session_epoch > 0:  # Any other epoch ends the session.
        return {"error_code": Code.FETCH_SESSION_ID_NOT_FOUND}
    topics, plan = await _plan(context, request, version)
    with context.broker.tail.watch(plan.offsets, plan.committed) as watch:
        found, polled = await _gather(context, plan, request, watch)
    for log_id, response in plan.responses.items():
        if (each := found.get(log_id)) is None:
            response["log_start_offset"], end, stable = polled[log_id]
            response["high_watermark"], response["last_stable_offset"] = end, stable
            response["records"] = b""
            continue
        if each.error or each.bounds is None:
            response["error_code"] = partition_code_of(each.error or NoSuchStream())
        if each.bounds:
            response["high_watermark"] = each.bounds.end
            response["last_stable_offset"] = each.bounds.stable
            response["log_start_offset"] = each.bounds.start
            response["records"] = each.batches
    size = sum(len(each.batches) for each in found.values())
    context.client.fetch_reservation.resize(size)
    _BYTES.inc(size)
    return {"responses": topics}


async def _plan(context: Context, request: Message, version: int) -> tuple[list[Response], _Plan]:
    topics: list[tuple[TopicKey, list[Message]]] = [
        (topic.topic_id if version >= FIRST_WITH_TOPIC_IDS else topic.topic, topic.partitions)
        for topic in request.topics
    ]
    view = await view_of(context, ((key, [p.partition for p in parts]) for key, parts in topics))
    by_topic: list[Response] = []
    asked: dict[int, Message] = {}
    to_fill = {}
    largest_batch, has_error = 0, False
    for key, parts in topics:
        partitions: list[dict[str, object]] = []
        key_field = "topic" if isinstance(key, str) else "topic_id"
        by_topic.append({key_field: key, "partitions": partitions})
        log_ids: tuple[int, ...] = ()  # Empty until the topic has passed its checks.
        for part in parts:
            index = part.partition
            response: dict[str, object] = {"partition_index": index, "high_watermark": -1}
            partitions.append(response)
            try:
                if not 0 <= index < len(log_ids):
                    stream, _ = view.partition(key, index)
                    settings = TopicSettings.of(stream.config)
                    if version < _FIRST_WITH_ZSTD and settings.codec is Codec.ZSTD:
                        raise KafkaError(Code.UNSUPPORTED_COMPRESSION_TYPE, "zstd needs Fetch v10")
                    log_ids = stream.log_ids
                    largest_batch = max(largest_batch, settings.max_batch_bytes)
                if (log_id := log_ids[index]) in asked:
                    raise NamedTwice
            except KafkaError as error:
                response["error_code"], has_error = partition_code_of(error), True
                continue
            asked[log_id], to_fill[log_id] = part, response
    offsets = {log_id: part.fetch_offset for log_id, part in asked.items()}
    return by_topic, _Plan(
        offsets, asked, to_fill, largest_batch, has_error, request.isolation_level == READ_COMMITTED
    )


async def _gather(
    context: Context, plan: _Plan, request: Message, watch: Watch
) -> tuple[_Found, Polled]:
    """Waits until there is enough to respond with. A log that was not read is in the poll."""
    wait = min(request.max_wait_ms / 1000, context.broker.limits.fetch_wait_seconds)
    deadline = time.monotonic() + (0 if plan.has_error or request.min_bytes <= 0 else wait)
    ends, last = plan.offsets, False
    while True:
        last = last or time.monotonic() >= deadline or context.client.closing
        response = None
        if (due := context.broker.tail.not_at_end(plan.offsets, plan.committed)) or last:
            found, _ = response = await _look(context, plan, request.max_bytes, watch, due)
            if (
                last
                or time.monotonic() >= deadline
                or _suffices(plan, found.values(), request.min_bytes)
            ):
                return response
            ends = _ends_seen(plan, found)
            if any(each.batches for each in found.values()):
                # Hold no batches during the wait. They come from the cache afterwards.
                found, response = {}, None
            context.client.fetch_reservation.release()
        last = not await _wait(context, watch, ends, deadline - time.monotonic())
        if last and response:
            return response


async def _look(
    context: Context, plan: _Plan, max_bytes: int, watch: Watch, due: Collection[int]
) -> tuple[_Found, Polled]:
    """Reads the logs that are due, and any other that no poll shows to be at its end."""
    offsets, polled = plan.offsets, watch.polled or {}
    end = 2 if plan.committed else 1  # Its place in a poll.
    try:
        if len(offsets) - len(due) > (_TAKEN_ALONG if due else 0):
            polled = await watch.confirm()
        log_ids = [
            log_id
            for log_id, offset in offsets.items()
            if log_id in due or log_id not in polled or polled[log_id][end] != offset
        ]
        return await _read(context, plan, log_ids, max_bytes) if log_ids else {}, polled
    except StoreUnavailable as error:
        return {i: PartitionData(None, b"", offset, error) for i, offset in offsets.items()}, {}


async def _read(context: Context, plan: _Plan, log_ids: list[int], max_bytes: int) -> _Found:
    """Reserves memory first. When that is short, responses shrink before they are delayed."""
    reads = [
        PartitionRead(log_id, plan.offsets[log_id], max(plan.parts[log_id].partition_max_bytes, 0))
        for log_id in log_ids
    ]
    reservation = context.client.fetch_reservation
    await reservation.wait()
    allowance = min(
        max(max_bytes, 0),
        sum(read.max_bytes for read in reads),
        context.broker.limits.fetch_bytes,
        max((reservation.budget.limit - reservation.budget.used) // 4, MIB),
    )
    # A partition's row group is loaded whole, however little of it is sent.
    loaded = max(allowance, plan.largest_batch, min(len(reads), 16) * MIB // 8)
    reservation.charge(_COPIES * loaded)
    fetched = await context.broker.reader.fetch(reads, allowance, plan.committed)
    found = dict(zip(log_ids, fetched, strict=True))
    bounds = ((log_id, each.bounds) for log_id, each in found.items())
    live = {log_id: b for log_id, b in bounds if b and b.state < LogState.RETIRED}
    if plan.committed:  # Any other read may have raised an end past a stable offset that lags.
        context.broker.tail.learn_stable(live)
    context.broker.tail.learn({log_id: b.end for log_id, b in live.items()})
    return found


def _suffices(plan: _Plan, found: Collection[PartitionData], min_bytes: int) -> bool:
    """Whether to respond now. An outage waits the full time, as some clients retry at once."""
    size = sum(len(each.batches) for each in found)
    for each in found:
        if each.error:
            if not isinstance(each.error, StoreUnavailable):
                return True
        elif each.bounds is None or (size and each.next_offset < _end(plan, each.bounds)):
            return True  # Waiting cannot add to a response that a limit has cut short.
    return size >= min_bytes


def _end(plan: _Plan, bounds: Bounds) -> int:
    return bounds.stable if plan.committed else bounds.end


def _ends_seen(plan: _Plan, found: _Found) -> dict[int, int]:
    """The ends to wait at. A log that failed has none."""
    ends = {log_id: offset for log_id, offset in plan.offsets.items() if log_id not in found}
    for log_id, each in found.items():
        if each.bounds and not each.error:
            ends[log_id] = _end(plan, each.bounds)
    return ends


async def _wait(context: Context, watch: Watch, ends: dict[int, int], seconds: float) -> bool:
    """Waits for a log to grow past its end. False at the timeout, or when the broker drains."""

    def interrupt(_: object) -> None:
        watch.wake(False)

    if context.client.closing:
        return False
    context.broker.draining.add_done_callback(interrupt)
    try:
        return await watch.wait(ends, max(seconds, 0))
    finally:
        context.broker.draining.remove_done_callback(interrupt)
