"""Handles ListOffsets, OffsetForLeaderEpoch, DeleteRecords, DescribeProducers and DescribeLogDirs.

Each is about single partitions, and reads them from the metadata store, so any broker can serve it.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import TypeVar

from lakestream.api.errors import LakestreamError, NoSuchStream, OffsetOutOfRange, StoreUnavailable
from lakestream.api.idempotence import Producer
from lakestream.api.logs import Bounds
from lakestream.api.streams import Stream
from lakestream.api.topics import TopicSettings
from lakestream.kafka import routing
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.fetch import READ_COMMITTED
from lakestream.kafka.handlers.topic_view import TopicView, fresh_view, reserved_view
from lakestream.kafka.wire import errors
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError, partition_code_of
from lakestream.runtime.tasks import map_bounded

_LATEST, _EARLIEST, _MAX_TIMESTAMP, _EARLIEST_LOCAL = -1, -2, -3, -4  # Special timestamps.
_CONCURRENT_LOOKUPS = 4
_LOG_DIR = "lakestream"
# Bytes that Python spends on each, on the way from the store to a response.
_PARTITION_BYTES, _PRODUCER_BYTES = 300, 800

_T = TypeVar("_T")
# A partition's index, and its argument: the timestamp of ListOffsets, the offset of DeleteRecords.
_Asked = tuple[int, int]


async def _for_each_partition(
    context: Context,
    topics: Iterable[tuple[str, Iterable[_Asked]]],
    load: Callable[[Collection[int]], Awaitable[Mapping[int, _T]]],
    respond: Callable[[int, _T, int], Awaitable[Response]],
    failed: Response,
    fields: tuple[str, str] = ("name", "partition_index"),
    check: Callable[[TopicView, Stream], None] = lambda view, stream: None,
) -> Response:
    """Builds a response with one entry for each partition that is asked for.

    `load` reads all the logs at once. `respond` then gets a log id, what was loaded for it, and the
    argument. `failed` fills an entry that holds an error. `fields` are the response's names for the
    topic and the index. `check` may refuse a topic.
    """
    view = await fresh_view(context)
    name_field, index_field = fields
    results: list[Response] = []
    work: list[tuple[dict[str, object], int, int]] = []
    seen: set[int] = set()
    for name, asked in topics:
        entries: list[dict[str, object]] = []
        results.append({name_field: name, "partitions": entries})
        for index, argument in asked:
            entries.append(entry := {index_field: index, **failed})
            try:
                stream, log_id = view.partition(name, index)
                check(view, stream)
                if log_id in seen:
                    raise errors.NamedTwice
            except KafkaError as error:
                entry["error_code"] = partition_code_of(error)
            else:
                seen.add(log_id)
                work.append((entry, log_id, argument))

    del view  # Requests that wait must not each keep another snapshot alive.

    async def fill(item: tuple[dict[str, object], int, int]) -> None:
        entry, log_id, argument = item
        try:
            if log_id not in loaded:
                raise NoSuchStream("the topic was deleted")
            entry.update(await respond(log_id, loaded[log_id], argument))
        except LakestreamError as error:
            entry["error_code"] = partition_code_of(error)

    try:
        loaded = await load(seen) if seen else {}
    except (StoreUnavailable, KafkaError) as error:
        for entry, *_ in work:
            entry["error_code"] = partition_code_of(error)
    else:
        await map_bounded(work, fill, _CONCURRENT_LOOKUPS)
    return {"topics": results}


async def list_offsets(context: Context, request: Message, version: int) -> Response:
    reader, committed = context.broker.reader, request.isolation_level == READ_COMMITTED

    async def look_up(log_id: int, bounds: Bounds, timestamp: int) -> Response:
        found: tuple[int, int] | None = None  # Stays so for positions in Kafka's tiered storage.
        if timestamp in (_LATEST, _EARLIEST, _EARLIEST_LOCAL):
            end = bounds.stable if committed else bounds.end
            found = end if timestamp == _LATEST else bounds.start, -1
        elif timestamp == _MAX_TIMESTAMP:
            async with context.broker.time_searches:
                found = await reader.newest_record(log_id)
        elif timestamp >= 0:
            async with context.broker.time_searches:
                found = await reader.offset_at_time(log_id, timestamp)
        searched = timestamp >= 0 or timestamp == _MAX_TIMESTAMP
        if found is None or (committed and searched and found[0] >= bounds.stable):
            return {}
        offset, found_at = found
        return {"offset": offset, "timestamp": found_at, "leader_epoch": routing.LEADER_EPOCH}

    topics = (
        (topic.name, ((p.partition_index, p.timestamp) for p in topic.partitions))
        for topic in request.topics
    )
    return await _for_each_partition(context, topics, reader.bounds, look_up, {})


async def epoch_end(context: Context, request: Message, version: int) -> Response:
    """Handles OffsetForLeaderEpoch. There is only one epoch, so it ends where the log ends."""

    async def end(_log_id: int, bounds: Bounds, _argument: int) -> Response:
        return {"leader_epoch": routing.LEADER_EPOCH, "end_offset": bounds.end}

    topics = ((t.topic, ((p.partition, 0) for p in t.partitions)) for t in request.topics)
    bounds, fields = context.broker.reader.bounds, ("topic", "partition")
    return await _for_each_partition(context, topics, bounds, end, {}, fields)


async def delete_records(context: Context, request: Message, version: int) -> Response:
    async def trim(log_id: int, bounds: Bounds, offset: int) -> Response:
        offset = bounds.end if offset == _LATEST else offset
        if not 0 <= offset <= bounds.end:
            raise OffsetOutOfRange(f"offset {offset} is not within 0 to {bounds.end}")
        return {"low_watermark": await context.broker.logs.trim(log_id, offset)}

    topics = (
        (topic.name, ((p.partition_index, p.offset) for p in topic.partitions))
        for topic in request.topics
    )
    bounds, failed = context.broker.reader.bounds, {"low_watermark": -1}
    return await _for_each_partition(context, topics, bounds, trim, failed, check=_check_policy)


def _check_policy(view: TopicView, stream: Stream) -> None:
    if view.stale:
        raise errors.StaleCatalog  # The policy may have changed.
    settings = TopicSettings.of(stream.config)
    if settings.compact and not settings.delete:
        message = "the topic's cleanup.policy does not include delete"
        raise KafkaError(Code.POLICY_VIOLATION, message)


async def describe_producers(context: Context, request: Message, version: int) -> Response:
    size = context.broker.limits.listing_bytes
    most = size // _PRODUCER_BYTES
    open_from: dict[tuple[int, int], int] = {}

    async def load(log_ids: Collection[int]) -> dict[int, dict[int, Producer]]:
        await context.client.reserve(size)
        states = await context.broker.logs.producers(log_ids, most + 1)
        if len(states) > most:
            message = "the partitions have too many producers to list"
            raise KafkaError(Code.POLICY_VIOLATION, message)
        open_from.update(await context.broker.logs.open_transactions(log_ids, most))
        by_log: dict[int, dict[int, Producer]] = {log_id: {} for log_id in log_ids}
        for (log_id, producer_id), state in sorted(states.items()):
            by_log[log_id][producer_id] = state
        return by_log

    async def active(log_id: int, states: dict[int, Producer], _argument: int) -> Response:
        def described(item: tuple[int, Producer]) -> Response:
            return _producer(*item, open_from.get((log_id, item[0]), -1))

        return {"active_producers": LazyArray(states.items(), described)}

    topics = ((t.name, ((p, 0) for p in t.partition_indexes)) for t in request.topics)
    return await _for_each_partition(context, topics, load, active, {})


def _producer(producer_id: int, state: Producer, open_from: int) -> Response:
    return {
        "producer_id": producer_id,
        "producer_epoch": state.epoch,
        "last_sequence": state.batches[-1].last_sequence,
        "last_timestamp": state.batches[-1].append_time,
        "coordinator_epoch": -1,
        "current_txn_start_offset": open_from,
    }


async def describe_log_dirs(context: Context, request: Message, version: int) -> Response:
    """Lists only the partitions that this broker leads, so that sizes add up over the cluster."""
    wanted: dict[str | None, set[int]] = {}
    for topic in request.topics or ():
        wanted.setdefault(topic.topic, set()).update(topic.partitions)

    def response_bytes(view: TopicView) -> int:
        asked = sum(map(len, wanted.values()))
        return _PARTITION_BYTES * (len(view.catalog.by_log) if request.topics is None else asked)

    view = await reserved_view(context, response_bytes)
    node_ids, this_node = tuple(context.client.nodes()), context.client.listener.node.id

    def led_here(stream: Stream) -> list[int]:
        leaders = routing.leaders(stream.id, len(stream.log_ids), node_ids)
        asked = range(len(leaders)) if request.topics is None else wanted[stream.topic]
        return [i for i, leader in enumerate(leaders) if leader == this_node and i in asked]

    led = [
        (stream, indexes)
        for stream in view.visible()
        if (request.topics is None or stream.topic in wanted) and (indexes := led_here(stream))
    ]
    # No client retries an error here, so an outage closes the connection.
    sizes = await context.broker.logs.sizes([s.log_ids[i] for s, indexes in led for i in indexes])

    def described(stream: Stream, indexes: list[int]) -> Response:
        partitions = [
            {"partition_index": index, "partition_size": sizes[stream.log_ids[index]]}
            for index in indexes
        ]
        return {"name": stream.topic, "partitions": partitions}

    topics = LazyArray(led, lambda each: described(*each))
    return {"results": [{"log_dir": _LOG_DIR, "topics": topics}]}
