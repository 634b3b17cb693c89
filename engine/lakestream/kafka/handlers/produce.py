"""Handles Produce.

A partition's batch is validated whole, by `storage/write/validation.py`, before any of it is
queued, and it is acknowledged only once the writer has committed it. A connection's next request is
not read until this one's batches are queued, so they keep their order.

Produce v0 to v2 carry the old record formats, which are refused. They are advertised because
librdkafka before 2.11.1 turns compression off unless it sees v0. From v12 on, a transactional batch
adds its partition to the transaction (KIP-890).
"""

import asyncio
import contextlib
import math
import struct
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from prometheus_client import Counter

from lakestream.api import errors
from lakestream.api.logs import Appended
from lakestream.api.topics import TopicSettings
from lakestream.api.transactions import Caller, Refusal, TransactionRefused
from lakestream.api.units import MIB
from lakestream.kafka.context import Client, Context
from lakestream.kafka.handlers.topic_view import FIRST_WITH_TOPIC_IDS, TopicKey, view_of
from lakestream.kafka.handlers.transactions import code_of_refusal
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError, code_of, failure
from lakestream.storage.write.validation import ValidBatches, validate
from lakestream.storage.write.writer import Request
from lakestream.transactions.coordinator import caller_of

_PEEK = struct.Struct(">8xi4xb4xh")  # A batch's length, magic and attributes.
# How far each compression codec can expand its input. Validation that may have to read more than
# `_INLINE_BYTES` leaves the event loop. Requests share one thread for it, in time slices, so only
# one batch is decompressed at a time.
_EXPANSION = {0: 1, 1: 1032, 2: 22, 3: 255}
_WORST_EXPANSION = 2**15
_INLINE_BYTES = 8 * MIB
_VALIDATOR = ThreadPoolExecutor(1, thread_name_prefix="validate")
_SLICE_SECONDS = 0.02
# A compressed batch can grow a thousandfold in its topic's codec, and no budget counts that until
# it is queued. So such requests take turns, and queue what they have once it has grown by this.
_MAX_GROWTH = 16 * MIB
_NO_TURN = contextlib.nullcontext()
_NOTHING = memoryview(b"")
_FIRST_WITH_ABORTABLE, _FIRST_THAT_JOINS = 11, 12

FutureResponse = asyncio.Future[Response | None]  # None sends no response, as for acks=0.

_ERRORS = Counter("lakestream_kafka_produce_errors_total", "Batches that got an error.", ["error"])


@dataclass(slots=True)
class _Append:
    """One partition of a request, and the part of the response that it fills in."""

    response: dict[str, object]
    log_id: int
    settings: TopicSettings
    data: memoryview
    version: int
    transaction: Caller | None
    valid: ValidBatches | None = None

    def validate(self) -> ValidBatches:
        if len(self.data) >= _PEEK.size:
            length, magic, _ = _PEEK.unpack_from(self.data)
            if magic == 2 and 0 < length < len(self.data) - 12:
                raise errors.InvalidRecord("a partition takes exactly one batch in a request")
        self.valid = validate(self.data, self.settings)
        if self.transaction:
            self.valid = self.valid._replace(transaction=self.transaction)
        return self.valid

    def codec(self) -> int:
        return _PEEK.unpack_from(self.data)[2] & 7 if len(self.data) >= _PEEK.size else 0

    def converts(self) -> bool:
        return self.settings.codec is not None and self.settings.codec != self.codec()

    def max_expanded_bytes(self) -> float:
        if self.converts():
            return math.inf  # At a high level, compressing even a small batch is slow.
        return len(self.data) * _EXPANSION.get(self.codec(), _WORST_EXPANSION)


def _fail(response: dict[str, object], error: BaseException, version: int = 0) -> None:
    if isinstance(error, TransactionRefused):
        exact = Refusal.NOT_ADDED if version >= _FIRST_WITH_ABORTABLE else None
        error = KafkaError(code_of_refusal(error.refusal, exact), str(error))
    response.update(failure(error))
    _ERRORS.labels(code_of(error).name).inc()


class _Validation:
    """Validates a request's batches in order. A part ends once it has grown by `_MAX_GROWTH`."""

    def __init__(self, appends: list[_Append]) -> None:
        self.left = deque(appends)
        self.passed = 0
        self.may_grow = any(append.converts() and append.codec() for append in appends)
        self._quick = sum(append.max_expanded_bytes() for append in appends) <= _INLINE_BYTES
        # A response names only so many records, since each takes memory until it is sent.
        self._allowance = errors.MAX_NAMED_RECORDS
        self._growth = 0

    async def next_part(self) -> list[_Append]:
        valid: list[_Append] = []
        self._growth = 0
        if self._quick:
            self._run_slice(valid, math.inf)
        while self.left and self._growth < _MAX_GROWTH:
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(_VALIDATOR, self._run_slice, valid, _SLICE_SECONDS)
        self.passed += len(valid)
        return valid

    def _run_slice(self, valid: list[_Append], seconds: float) -> None:
        until = time.monotonic() + seconds
        while self.left and self._growth < _MAX_GROWTH:
            append = self.left.popleft()
            try:
                self._growth += len(append.validate().data) - len(append.data)
                valid.append(append)
            except errors.LakestreamError as error:
                _fail(append.response, error)
                if isinstance(error, errors.BadRecords):
                    named = error.indexes[: self._allowance]
                    entries = LazyArray(named, lambda index: {"batch_index": index})
                    append.response["record_errors"] = entries
                    self._allowance -= len(named)
            if time.monotonic() > until:
                return


async def handle(context: Context, request: Message, version: int) -> FutureResponse:
    """Returns once the batches are queued, with the future of the response."""
    topics: list[tuple[TopicKey, list[Message]]] = [
        (topic.topic_id if version >= FIRST_WITH_TOPIC_IDS else topic.name, topic.partition_data)
        for topic in request.topic_data
    ]
    view = await view_of(context, ((key, [p.index for p in parts]) for key, parts in topics))
    appends: list[_Append] = []
    transaction = _caller(context, request, version) if request.transactional_id else None

    def resolve(key: TopicKey, part: Message) -> Response:
        response: dict[str, object] = {"index": part.index, "base_offset": -1}
        try:
            if request.acks not in (-1, 0, 1):
                raise KafkaError(Code.INVALID_REQUIRED_ACKS, "acks must be all, 1 or 0")
            stream, log_id = view.partition(key, part.index)
        except KafkaError as error:
            _fail(response, error)
        else:
            data = part.records or _NOTHING
            settings = TopicSettings.of(stream.config)
            appends.append(_Append(response, log_id, settings, data, version, transaction))
        return response

    by_topic = [
        {
            "name" if isinstance(key, str) else "topic_id": key,
            "partition_responses": [resolve(key, part) for part in parts],
        }
        for key, parts in topics
    ]
    response = {"responses": by_topic} if request.acks else None
    validation = _Validation(appends)
    done = await _queue_part(context, validation, response)
    while validation.left:
        done = _after_both(done, await _queue_part(context, validation, response))
    if request.acks == 0 and validation.passed < sum(len(parts) for _, parts in topics):
        context.client.closing = True  # As in Kafka: nothing else can tell the producer.
    return done


def _caller(context: Context, request: Message, version: int) -> Caller | None:
    """None if the id may not be used, and then the writer refuses each transactional batch."""
    context.broker.transactions.note_use()
    with contextlib.suppress(TransactionRefused):
        return caller_of(context.access, request.transactional_id, version >= _FIRST_THAT_JOINS)
    return None


async def _queue_part(
    context: Context, validation: _Validation, response: Response | None
) -> FutureResponse:
    async with context.broker.conversions if validation.may_grow else _NO_TURN:
        valid = await validation.next_part()
        batches = [(append.log_id, append.valid) for append in valid if append.valid]
        if batches:
            await context.broker.writer.wait_for_capacity(batches, context.client.session)
    return _commit(context.client, valid, batches, response)


def _after_both(first: FutureResponse, second: FutureResponse) -> FutureResponse:
    done: FutureResponse = asyncio.get_running_loop().create_future()
    asyncio.gather(first, second).add_done_callback(lambda _: done.set_result(second.result()))
    return done


def _commit(
    client: Client, appends: list[_Append], batches: Request, response: Response | None
) -> FutureResponse:
    """Queues the batches. The future gets `response` once each has its outcome."""
    done: FutureResponse = asyncio.get_running_loop().create_future()
    left = len(appends)

    def record(append: _Append, outcome: asyncio.Future[Appended]) -> None:
        nonlocal left
        error = outcome.exception()
        if error is None:
            appended = outcome.result()
            append.response.update(base_offset=appended.offset, log_start_offset=appended.log_start)
            if append.settings.log_append_time:
                append.response["log_append_time_ms"] = appended.append_time
        else:
            _fail(append.response, error, append.version)
            client.closing |= response is None or client.session.broken
        left -= 1
        if not left:
            done.set_result(response)

    outcomes = client.broker.writer.append(batches, client.session, awaited=response is not None)
    for append, outcome in zip(appends, outcomes, strict=True):
        outcome.add_done_callback(partial(record, append))
        append.data, append.valid = _NOTHING, None  # The frame can go once the writer has its copy.
    if not appends:
        done.set_result(response)
    return done
