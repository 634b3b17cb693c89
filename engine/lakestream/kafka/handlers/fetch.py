"""Fetch. There are no sessions: every request names all of its partitions.

Partitions are served in the order of the request, and only the first batch of an answer may pass
the limits. Clients rotate that order, which is what keeps every partition moving.
"""

import asyncio
import time
from typing import Any, NamedTuple

from prometheus_client import Counter

from lakestream.api.errors import NoSuchStream, StoreUnavailable
from lakestream.api.logs import PartitionData, PartitionRead
from lakestream.api.topics import TopicSettings
from lakestream.api.units import MIB
from lakestream.api.users import Operation
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.spec import ApiSpec, RequiredAcl
from lakestream.kafka.handlers.topic_view import TopicKey, view_of
from lakestream.kafka.wire.codec import Message, Reply
from lakestream.kafka.wire.errors import Code, KafkaError, partition_code_of

_COPIES = 3  # While an answer is made: as stored, with its offsets, and joined.

_BYTES = Counter("lakestream_kafka_fetched_bytes_total", "Bytes of batches in Fetch answers.")


class _Plan(NamedTuple):
    wants: list[PartitionRead]
    replies: list[dict[str, object]]  # One for each want.
    largest_batch: int
    refused: bool


async def fetch(context: Context, request: Message, version: int) -> Reply:
    if request.session_id:
        return {"error_code": Code.FETCH_SESSION_ID_NOT_FOUND}
    responses, plan = await _plan(context, request, version)
    wait = min(request.max_wait_ms / 1000, context.broker.limits.fetch_wait_seconds)
    deadline = time.monotonic() + (0 if plan.refused else wait)
    while True:
        found = await _read(context, plan, request.max_bytes)
        left = deadline - time.monotonic()
        if left <= 0 or context.closing or _suffices(found, request.min_bytes):
            break
        ends = {
            want.log_id: each.bounds.end
            for want, each in zip(plan.wants, found, strict=True)
            if each.bounds and not each.error
        }
        if any(each.batches for each in found):
            found = []  # Let go during the wait; it comes from the cache afterwards.
        context.answer_hold.release()
        if not await _grown(context, ends, left) and found:
            break
    for reply, each in zip(plan.replies, found, strict=True):
        _fill(reply, each)
    size = sum(len(each.batches) for each in found)
    context.answer_hold.resize(size)
    _BYTES.inc(size)
    return {"responses": responses}


async def _plan(context: Context, request: Message, version: int) -> tuple[list[Reply], _Plan]:
    topics: list[tuple[TopicKey, list[Message]]] = [
        (topic.topic_id if version >= 13 else topic.topic, topic.partitions)
        for topic in request.topics
    ]
    view = await view_of(context, ((key, [p.partition for p in parts]) for key, parts in topics))
    responses: list[Reply] = []
    wants: dict[int, PartitionRead] = {}
    wanted = []
    largest_batch, refused = 0, False
    for key, parts in topics:
        replies: list[dict[str, object]] = []
        responses.append(
            {"topic" if isinstance(key, str) else "topic_id": key, "partitions": replies}
        )
        for part in parts:
            reply: dict[str, object] = {"partition_index": part.partition, "high_watermark": -1}
            replies.append(reply)
            try:
                stream, log_id = view.partition(Operation.READ, key, part.partition)
                if log_id in wants:
                    raise KafkaError(Code.INVALID_REQUEST, "the request names it more than once")
            except KafkaError as refusal:
                reply["error_code"], refused = partition_code_of(refusal), True
                continue
            largest_batch = max(largest_batch, TopicSettings.of(stream.config).max_batch_bytes)
            wants[log_id] = PartitionRead(
                log_id, part.fetch_offset, max(part.partition_max_bytes, 0)
            )
            wanted.append(reply)
    return responses, _Plan(list(wants.values()), wanted, largest_batch, refused)


async def _read(context: Context, plan: _Plan, max_bytes: int) -> list[PartitionData]:
    """Reserves memory first. While that is short, answers get smaller before they get later."""
    if not plan.wants:
        return []
    hold = context.answer_hold
    await hold.wait()
    allowance = min(
        max(max_bytes, 0),
        sum(want.max_bytes for want in plan.wants),
        context.broker.limits.fetch_bytes,
        max((hold.budget.limit - hold.budget.used) // 4, MIB),
    )
    # A partition's row group is loaded whole, however little of it is sent.
    loaded = max(allowance, plan.largest_batch, min(len(plan.wants), 16) * MIB // 8)
    hold.charge(_COPIES * loaded)
    try:
        return await context.engine.reader.fetch(plan.wants, allowance)
    except StoreUnavailable as error:
        return [PartitionData(None, b"", want.offset, error) for want in plan.wants]


def _suffices(found: list[PartitionData], min_bytes: int) -> bool:
    """An outage is reported only at the maximum wait, since some clients ask again at once."""
    size = sum(len(each.batches) for each in found)
    for each in found:
        if each.error:
            if not isinstance(each.error, StoreUnavailable):
                return True
        elif each.bounds is None or (size and each.next_offset < each.bounds.end):
            return True  # Waiting cannot add to an answer that a limit has cut short.
    return size >= min_bytes


async def _grown(context: Context, ends: dict[int, int], seconds: float) -> bool:
    grown = asyncio.ensure_future(context.engine.reader.wait(ends, seconds))
    either: list[asyncio.Future[Any]] = [grown, context.broker.draining]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return grown.done() and grown.result()
    finally:
        grown.cancel()


def _fill(reply: dict[str, object], found: PartitionData) -> None:
    if found.error or found.bounds is None:
        reply["error_code"] = partition_code_of(found.error or NoSuchStream())
    if found.bounds:
        reply["high_watermark"] = reply["last_stable_offset"] = found.bounds.end
        reply["log_start_offset"] = found.bounds.start
        reply["records"] = found.batches


APIS = (ApiSpec("Fetch", 4, 18, fetch, RequiredAcl.TOPIC_READ),)
