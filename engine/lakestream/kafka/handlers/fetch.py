"""Handles Fetch. It creates no fetch sessions (KIP-227): every request names all its partitions.

Partitions are served in the order of the request, and only the first batch of a response may pass
the size limits. Clients rotate that order, which is what keeps every partition moving.
"""

import asyncio
import time
from typing import Any, NamedTuple

from prometheus_client import Counter

from lakestream.api.errors import NoSuchStream, StoreUnavailable
from lakestream.api.logs import PartitionData, PartitionRead
from lakestream.api.topics import TopicSettings
from lakestream.api.units import MIB
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.topic_view import FIRST_WITH_TOPIC_IDS, TopicKey, view_of
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError, NamedTwice, partition_code_of

_COPIES = 3  # Of the batches while a response is made: as stored, with offsets set, and joined.

_BYTES = Counter("lakestream_kafka_fetched_bytes_total", "Bytes of batches in Fetch answers.")


class _Plan(NamedTuple):
    reads: list[PartitionRead]
    responses: list[dict[str, object]]  # One for each read.
    largest_batch: int
    has_error: bool  # Then the response is sent without waiting for records.


async def handle(context: Context, request: Message, version: int) -> Response:
    if request.session_id:
        return {"error_code": Code.FETCH_SESSION_ID_NOT_FOUND}
    topics, plan = await _plan(context, request, version)
    wait = min(request.max_wait_ms / 1000, context.broker.limits.fetch_wait_seconds)
    deadline = time.monotonic() + (0 if plan.has_error else wait)
    while True:
        found = await _read(context, plan, request.max_bytes)
        left = deadline - time.monotonic()
        if left <= 0 or context.client.closing or _suffices(found, request.min_bytes):
            break
        ends = {
            read.log_id: each.bounds.end
            for read, each in zip(plan.reads, found, strict=True)
            if each.bounds and not each.error
        }
        if any(each.batches for each in found):
            found = []  # Hold no batches during the wait. They come from the cache afterwards.
        context.client.fetch_reservation.release()
        if not await _wait_for_records(context, ends, left) and found:
            break
    for response, each in zip(plan.responses, found, strict=True):
        if each.error or each.bounds is None:
            response["error_code"] = partition_code_of(each.error or NoSuchStream())
        if each.bounds:
            response["high_watermark"] = response["last_stable_offset"] = each.bounds.end
            response["log_start_offset"] = each.bounds.start
            response["records"] = each.batches
    size = sum(len(each.batches) for each in found)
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
    reads: dict[int, PartitionRead] = {}
    to_fill = []
    largest_batch, has_error = 0, False
    for key, parts in topics:
        partitions: list[dict[str, object]] = []
        key_field = "topic" if isinstance(key, str) else "topic_id"
        by_topic.append({key_field: key, "partitions": partitions})
        for part in parts:
            response: dict[str, object] = {"partition_index": part.partition, "high_watermark": -1}
            partitions.append(response)
            try:
                stream, log_id = view.partition(key, part.partition)
                if log_id in reads:
                    raise NamedTwice
            except KafkaError as error:
                response["error_code"], has_error = partition_code_of(error), True
                continue
            largest_batch = max(largest_batch, TopicSettings.of(stream.config).max_batch_bytes)
            max_bytes = max(part.partition_max_bytes, 0)
            reads[log_id] = PartitionRead(log_id, part.fetch_offset, max_bytes)
            to_fill.append(response)
    return by_topic, _Plan(list(reads.values()), to_fill, largest_batch, has_error)


async def _read(context: Context, plan: _Plan, max_bytes: int) -> list[PartitionData]:
    """Reserves memory first. When that is short, responses shrink before they are delayed."""
    if not plan.reads:
        return []
    reservation = context.client.fetch_reservation
    await reservation.wait()
    allowance = min(
        max(max_bytes, 0),
        sum(read.max_bytes for read in plan.reads),
        context.broker.limits.fetch_bytes,
        max((reservation.budget.limit - reservation.budget.used) // 4, MIB),
    )
    # A partition's row group is loaded whole, however little of it is sent.
    loaded = max(allowance, plan.largest_batch, min(len(plan.reads), 16) * MIB // 8)
    reservation.charge(_COPIES * loaded)
    try:
        return await context.broker.reader.fetch(plan.reads, allowance)
    except StoreUnavailable as error:
        return [PartitionData(None, b"", read.offset, error) for read in plan.reads]


def _suffices(found: list[PartitionData], min_bytes: int) -> bool:
    """Whether to respond now. An outage waits the full time, as some clients retry at once."""
    size = sum(len(each.batches) for each in found)
    for each in found:
        if each.error:
            if not isinstance(each.error, StoreUnavailable):
                return True
        elif each.bounds is None or (size and each.next_offset < each.bounds.end):
            return True  # Waiting cannot add to a response that a limit has cut short.
    return size >= min_bytes


async def _wait_for_records(context: Context, ends: dict[int, int], seconds: float) -> bool:
    """Waits for a log to grow past its end. False at the timeout, or when the broker drains."""
    grown = asyncio.ensure_future(context.broker.reader.wait(ends, seconds))
    either: list[asyncio.Future[Any]] = [grown, context.broker.draining]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return grown.done() and grown.result()
    finally:
        grown.cancel()
