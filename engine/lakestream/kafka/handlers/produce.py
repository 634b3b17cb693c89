"""Produce and InitProducerId.

A partition's batch is validated whole before anything of it is queued, and answered only once the
writer has committed it. A request's batches are queued without a pause between them, so they keep
their place among the connection's other requests.
"""

import asyncio
import math
import struct
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from prometheus_client import Counter

from lakestream.api.errors import (
    MAX_NAMED_RECORDS,
    BadRecords,
    InvalidRecord,
    LakestreamError,
    StoreUnavailable,
)
from lakestream.api.logs import Appended
from lakestream.api.topics import TopicSettings
from lakestream.api.units import MIB
from lakestream.api.users import Operation
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.spec import ApiSpec, RequiredAcl
from lakestream.kafka.handlers.topic_view import TopicKey, View, view_of
from lakestream.kafka.wire.codec import Message, Reply, Rows
from lakestream.kafka.wire.errors import Code, KafkaError, code_of, failure
from lakestream.storage.write.validation import ValidBatches, validate

# A batch's length, magic and attributes.
_PEEK = struct.Struct(">8xi4xb4xh")
# How far each codec can expand its input. Validation that may have more than `_INLINE_BYTES` to
# read leaves the event loop; requests take turns on one thread, so one batch is inflated at a time.
_EXPANSION = {0: 1, 1: 1032, 2: 22, 3: 255}
_WORST_EXPANSION = 2**15
_INLINE_BYTES = 8 * MIB
_VALIDATOR = ThreadPoolExecutor(1, thread_name_prefix="validate")
_TURN_SECONDS = 0.02
_NOTHING = memoryview(b"")
_NO_TRANSACTIONS = Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED

_ERRORS = Counter("lakestream_kafka_produce_errors_total", "Batches that got an error.", ["error"])


@dataclass(slots=True)
class _Append:
    """One partition of a request, and the part of the reply that it fills in."""

    reply: dict[str, object]
    log_id: int
    settings: TopicSettings
    data: memoryview
    valid: ValidBatches | None = None

    def validate(self) -> None:
        if len(self.data) >= _PEEK.size:
            length, magic, _ = _PEEK.unpack_from(self.data)
            if magic == 2 and 0 < length < len(self.data) - 12:
                raise InvalidRecord("a partition takes exactly one batch in a request")
        self.valid = validate(self.data, self.settings)

    def work(self) -> int:
        if len(self.data) < _PEEK.size:
            return 0
        codec: int = _PEEK.unpack_from(self.data)[2] & 7
        return len(self.data) * _EXPANSION.get(codec, _WORST_EXPANSION)


def _refuse(reply: dict[str, object], error: BaseException) -> None:
    reply.update(failure(error))
    _ERRORS.labels(code_of(error).name).inc()


async def _validate_all(appends: list[_Append]) -> None:
    # A response names only so many records, since each takes memory until it is sent.
    queue, allowance = deque(appends), MAX_NAMED_RECORDS

    def take_turn(until: float) -> None:
        nonlocal allowance
        while queue:
            append = queue.popleft()
            try:
                append.validate()
            except LakestreamError as error:
                _refuse(append.reply, error)
                if isinstance(error, BadRecords):
                    named = error.indexes[:allowance]
                    append.reply["record_errors"] = Rows(
                        named, lambda index: {"batch_index": index}
                    )
                    allowance -= len(named)
            if time.monotonic() > until:
                return

    if sum(append.work() for append in appends) <= _INLINE_BYTES:
        take_turn(math.inf)
    while queue:
        await asyncio.get_running_loop().run_in_executor(
            _VALIDATOR, lambda: take_turn(time.monotonic() + _TURN_SECONDS)
        )


async def produce(context: Context, request: Message, version: int) -> asyncio.Future[Reply | None]:
    topics: list[tuple[TopicKey, list[Message]]] = [
        (topic.topic_id if version >= 13 else topic.name, topic.partition_data)
        for topic in request.topic_data
    ]
    view = await view_of(context, ((key, [p.index for p in parts]) for key, parts in topics))
    appends: list[_Append] = []
    responses = [
        {
            "name" if isinstance(key, str) else "topic_id": key,
            "partition_responses": [_route(view, request, key, part, appends) for part in parts],
        }
        for key, parts in topics
    ]
    await _validate_all(appends)
    valid = [append for append in appends if append.valid]
    if valid:
        await context.engine.writer.wait_for_capacity(
            sum(len(append.data) for append in valid),
            low_latency=all(append.settings.low_latency for append in valid),
        )
    if request.acks == 0 and len(valid) < sum(len(parts) for _, parts in topics):
        context.closing = True  # As in Kafka: it is the only way to tell the producer.
    return _commit(context, valid, {"responses": responses} if request.acks else None)


def _route(
    view: View, request: Message, key: TopicKey, part: Message, appends: list[_Append]
) -> Reply:
    reply: dict[str, object] = {"index": part.index, "base_offset": -1}
    try:
        if request.acks not in (-1, 0, 1):
            raise KafkaError(Code.INVALID_REQUIRED_ACKS, "acks must be all, 1 or 0")
        if request.transactional_id:
            raise KafkaError(_NO_TRANSACTIONS, "transactions are not supported")
        stream, log_id = view.partition(Operation.WRITE, key, part.index)
    except KafkaError as refusal:
        _refuse(reply, refusal)
    else:
        data = part.records or _NOTHING
        appends.append(_Append(reply, log_id, TopicSettings.of(stream.config), data))
    return reply


def _commit(
    context: Context, appends: list[_Append], reply: Reply | None
) -> asyncio.Future[Reply | None]:
    """Queues the batches. The future gets `reply` once each has its outcome."""
    done: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
    left = len(appends)

    def settle(append: _Append, outcome: asyncio.Future[Appended]) -> None:
        nonlocal left
        error = outcome.exception()
        if error is None:
            offset, append_time, log_start = outcome.result()
            append.reply.update(base_offset=offset, log_start_offset=log_start)
            if append.settings.log_append_time:
                append.reply["log_append_time_ms"] = append_time
        else:
            _refuse(append.reply, error)
            context.closing |= reply is None or context.session.broken
        left -= 1
        if not left:
            done.set_result(reply)

    for append in appends:
        assert append.valid
        answer = context.engine.writer.append(append.log_id, append.valid, context.session)
        answer.add_done_callback(partial(settle, append))
        append.data, append.valid = _NOTHING, None  # The frame can go once the writer has its copy.
    if not appends:
        done.set_result(reply)
    return done


async def init_producer_id(context: Context, request: Message, version: int) -> Reply:
    """A producer that asks for a new epoch gets a new id instead, as it does from Kafka."""
    if request.transactional_id is not None:
        return {"error_code": _NO_TRANSACTIONS, "producer_epoch": -1}
    try:
        return {"producer_id": await context.engine.logs.new_producer_id()}
    except StoreUnavailable:
        return {"error_code": Code.COORDINATOR_LOAD_IN_PROGRESS, "producer_epoch": -1}


# Versions 0 to 2 carry the old record formats, which are refused. They are advertised because
# librdkafka before 2.11.1 turns compression off unless it sees version 0.
PRODUCE = ApiSpec("Produce", 0, 13, produce, RequiredAcl.TOPIC_WRITE, pipelined=True)
APIS = (PRODUCE, ApiSpec("InitProducerId", 0, 5, init_producer_id, RequiredAcl.LOGGED_IN))
