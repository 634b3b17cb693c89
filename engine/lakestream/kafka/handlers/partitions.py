"""Questions about single partitions, and DeleteRecords. Each is answered from the database."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from lakestream.api.errors import LakestreamError, NoSuchStream, OffsetOutOfRange, StoreUnavailable
from lakestream.api.idempotence import Producer
from lakestream.api.logs import Bounds
from lakestream.api.streams import Stream
from lakestream.api.topics import TopicSettings
from lakestream.api.users import Operation
from lakestream.kafka import routing
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.spec import ApiSpec, RequiredAcl
from lakestream.kafka.handlers.topic_view import View, fresh_view, view_with_room
from lakestream.kafka.routing import LEADER_EPOCH
from lakestream.kafka.wire.codec import Message, Reply, Rows
from lakestream.kafka.wire.errors import Code, KafkaError, StaleCatalog, partition_code_of
from lakestream.runtime.tasks import map_bounded

_LATEST, _EARLIEST, _NEWEST_RECORD, _EARLIEST_LOCAL = -1, -2, -3, -4
_CONCURRENT_LOOKUPS = 4
_LOG_DIR = "lakestream"
# What Python spends on each, on the way from the store to an answer.
_PARTITION_BYTES, _PRODUCER_BYTES = 300, 800

_T = TypeVar("_T")


class _Asked(NamedTuple):
    partition: int
    argument: int = 0


async def _answer_each(
    context: Context,
    operation: Operation,
    topics: Iterable[tuple[str, Iterable[_Asked]]],
    load: Callable[[Collection[int]], Awaitable[Mapping[int, _T]]],
    answer: Callable[[int, _T, int], Awaitable[Reply]],
    failed: Reply,
    fields: tuple[str, str] = ("name", "partition_index"),
    check: Callable[[View, Stream], None] = lambda view, stream: None,
) -> Reply:
    """`answer` gets a partition's log id, what `load` found for it, and its argument.

    `failed` is the rest of a reply that holds an error. `fields` names the topic and the index.
    `check` may refuse a topic.
    """
    view = await fresh_view(context)
    name_field, index_field = fields
    results: list[Reply] = []
    work: list[tuple[dict[str, object], int, int]] = []
    seen: set[int] = set()
    for name, asked in topics:
        replies: list[dict[str, object]] = []
        results.append({name_field: name, "partitions": replies})
        for index, argument in asked:
            replies.append(reply := {index_field: index, **failed})
            try:
                stream, log_id = view.partition(operation, name, index)
                check(view, stream)
                if log_id in seen:
                    raise KafkaError(Code.INVALID_REQUEST, "the request names it more than once")
            except KafkaError as refusal:
                reply["error_code"] = partition_code_of(refusal)
            else:
                seen.add(log_id)
                work.append((reply, log_id, argument))

    del view  # Requests that wait must not each keep another snapshot alive.

    async def fill(item: tuple[dict[str, object], int, int]) -> None:
        reply, log_id, argument = item
        try:
            if log_id not in loaded:
                raise NoSuchStream("the topic was deleted")
            reply.update(await answer(log_id, loaded[log_id], argument))
        except LakestreamError as error:
            reply["error_code"] = partition_code_of(error)

    try:
        loaded = await load(seen) if seen else {}
    except (StoreUnavailable, KafkaError) as error:
        for reply, *_ in work:
            reply["error_code"] = partition_code_of(error)
    else:
        await map_bounded(work, fill, _CONCURRENT_LOOKUPS)
    return {"topics": results}


async def list_offsets(context: Context, request: Message, version: int) -> Reply:
    reader = context.engine.reader

    async def look_up(log_id: int, bounds: Bounds, timestamp: int) -> Reply:
        if timestamp in (_LATEST, _EARLIEST, _EARLIEST_LOCAL):
            found: tuple[int, int] | None = bounds.end if timestamp == _LATEST else bounds.start, -1
        elif timestamp == _NEWEST_RECORD:
            async with context.broker.searches:
                found = await reader.newest_record(log_id)
        elif timestamp >= 0:
            async with context.broker.searches:
                found = await reader.offset_at_time(log_id, timestamp)
        else:  # Positions in Kafka's tiered storage.
            found = None
        if found is None:
            return {}
        return {"offset": found[0], "timestamp": found[1], "leader_epoch": LEADER_EPOCH}

    topics = (
        (topic.name, (_Asked(p.partition_index, p.timestamp) for p in topic.partitions))
        for topic in request.topics
    )
    return await _answer_each(context, Operation.DESCRIBE, topics, reader.bounds, look_up, {})


async def offset_for_leader_epoch(context: Context, request: Message, version: int) -> Reply:
    async def end(_log_id: int, bounds: Bounds, _argument: int) -> Reply:
        return {"leader_epoch": LEADER_EPOCH, "end_offset": bounds.end}

    topics = ((t.topic, (_Asked(p.partition) for p in t.partitions)) for t in request.topics)
    bounds, fields = context.engine.reader.bounds, ("topic", "partition")
    return await _answer_each(context, Operation.DESCRIBE, topics, bounds, end, {}, fields)


async def delete_records(context: Context, request: Message, version: int) -> Reply:
    async def trim(log_id: int, bounds: Bounds, offset: int) -> Reply:
        offset = bounds.end if offset == _LATEST else offset
        if not 0 <= offset <= bounds.end:
            raise OffsetOutOfRange(f"offset {offset} is not within 0 to {bounds.end}")
        return {"low_watermark": await context.engine.logs.trim(log_id, offset)}

    topics = (
        (topic.name, (_Asked(p.partition_index, p.offset) for p in topic.partitions))
        for topic in request.topics
    )
    bounds, failed = context.engine.reader.bounds, {"low_watermark": -1}
    return await _answer_each(
        context, Operation.DELETE, topics, bounds, trim, failed, check=_check_cleanup_policy
    )


def _check_cleanup_policy(view: View, stream: Stream) -> None:
    if view.stale:
        raise StaleCatalog  # The policy may have changed.
    settings = TopicSettings.of(stream.config)
    if settings.compact and not settings.delete:
        raise KafkaError(
            Code.POLICY_VIOLATION, "the topic's cleanup.policy does not include delete"
        )


async def describe_producers(context: Context, request: Message, version: int) -> Reply:
    size = context.broker.limits.listing_bytes
    most = size // _PRODUCER_BYTES

    async def load(log_ids: Collection[int]) -> dict[int, dict[int, Producer]]:
        await context.reserve(size)
        states = await context.engine.logs.producers(log_ids, most + 1)
        if len(states) > most:
            raise KafkaError(
                Code.POLICY_VIOLATION, "the partitions have too many producers to list"
            )
        by_log: dict[int, dict[int, Producer]] = {log_id: {} for log_id in log_ids}
        for (log_id, producer_id), state in sorted(states.items()):
            by_log[log_id][producer_id] = state
        return by_log

    async def active(_log_id: int, states: dict[int, Producer], _argument: int) -> Reply:
        return {"active_producers": Rows(states.items(), lambda item: _producer(*item))}

    topics = ((topic.name, map(_Asked, topic.partition_indexes)) for topic in request.topics)
    return await _answer_each(context, Operation.READ, topics, load, active, {})


def _producer(producer_id: int, state: Producer) -> Reply:
    return {
        "producer_id": producer_id,
        "producer_epoch": state.epoch,
        "last_sequence": state.batches[-1].last_sequence,
        "last_timestamp": state.batches[-1].append_time,
        "coordinator_epoch": -1,
    }


async def describe_log_dirs(context: Context, request: Message, version: int) -> Reply:
    """A broker lists the partitions that it leads, so that sizes add up over the cluster."""
    wanted: dict[str | None, set[int]] = {}
    for topic in request.topics or ():
        wanted.setdefault(topic.topic, set()).update(topic.partitions)

    def answer_bytes(view: View) -> int:
        asked = sum(map(len, wanted.values()))
        return _PARTITION_BYTES * (len(view.catalog.by_log) if request.topics is None else asked)

    view = await view_with_room(context, answer_bytes)
    node_ids = tuple(node.id for node in context.nodes())

    def led_here(stream: Stream) -> list[int]:
        leaders = routing.leaders(stream.id, len(stream.log_ids), node_ids)
        asked = range(len(leaders)) if request.topics is None else wanted[stream.topic]
        return [i for i, leader in enumerate(leaders) if leader == context.node_id and i in asked]

    led = [
        (stream, indexes)
        for stream in view.visible()
        if (request.topics is None or stream.topic in wanted) and (indexes := led_here(stream))
    ]
    # No client retries an error here, so an outage closes the connection.
    sizes = await context.engine.logs.sizes([s.log_ids[i] for s, indexes in led for i in indexes])

    def described(stream: Stream, indexes: list[int]) -> Reply:
        partitions = [
            {"partition_index": index, "partition_size": sizes[stream.log_ids[index]]}
            for index in indexes
        ]
        return {"name": stream.topic, "partitions": partitions}

    return {"results": [{"log_dir": _LOG_DIR, "topics": Rows(led, lambda each: described(*each))}]}


APIS = (
    ApiSpec("ListOffsets", 1, 11, list_offsets, RequiredAcl.TOPIC_DESCRIBE),
    ApiSpec("DeleteRecords", 0, 2, delete_records, RequiredAcl.TOPIC_DELETE),
    ApiSpec("OffsetForLeaderEpoch", 2, 4, offset_for_leader_epoch, RequiredAcl.TOPIC_DESCRIBE),
    ApiSpec("DescribeLogDirs", 1, 5, describe_log_dirs, RequiredAcl.TOPIC_DESCRIBE),
    ApiSpec("DescribeProducers", 0, 0, describe_producers, RequiredAcl.TOPIC_READ),
)
