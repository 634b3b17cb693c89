"""Handles Metadata, DescribeTopicPartitions and DescribeCluster.

Metadata asks for all topics with a null list or, in v0, which has no null, with an empty one. It
may name a topic by its id (KIP-516), and have a missing topic created. DescribeTopicPartitions
gives the same in pages, in the order of the names (KIP-966).
"""

import contextlib
from collections.abc import Sequence

from lakestream.api import topics
from lakestream.api.catalog import Draft
from lakestream.api.errors import LakestreamError, StoreUnavailable
from lakestream.api.streams import Stream
from lakestream.kafka import routing
from lakestream.kafka.context import Client, Context
from lakestream.kafka.handlers.catalog_edits import MAX_CHANGES, TopicEditor
from lakestream.kafka.handlers.topic_view import TopicKey, TopicView, cached_view, reserved_view
from lakestream.kafka.handlers.users import TOPIC_OPERATIONS
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.definitions import NO_UUID
from lakestream.kafka.wire.errors import Code, KafkaError

_NOT_ASKED = -(2**31)
# Describe, DescribeConfigs and IdempotentWrite: what every user may do on the cluster.
_CLUSTER_OPERATIONS = 1 << 8 | 1 << 10 | 1 << 12
_BROKER_ENDPOINTS, _CONTROLLER_ENDPOINTS = 1, 2  # What DescribeCluster may ask for.
_TOPIC_BYTES, _PARTITION_BYTES = 100, 26  # In a response.
_REPLICA_BYTES = 8
_PAGE_PARTITIONS = 2000  # As in Kafka.


class _Placement:
    """Describes partitions to one client: its leader for each, and a replica in every zone."""

    def __init__(self, client: Client, **more_fields: object) -> None:
        self._node_ids, self._zones = tuple(client.nodes()), routing.by_zone(client.all_nodes())
        self._fields = {"leader_epoch": routing.LEADER_EPOCH, **more_fields}
        self.partition_bytes = _PARTITION_BYTES + _REPLICA_BYTES * len(self._zones)

    def partitions(self, stream: Stream, indexes: range) -> LazyArray[int]:
        count = len(stream.log_ids)
        leaders = routing.leaders(stream.id, count, self._node_ids)
        in_zones = routing.replicas(stream.id, count, self._zones) if self._zones[1:] else None

        def partition(index: int) -> Response:
            # The leader comes first, which tools call the preferred replica.
            replicas = [leader := leaders[index]]
            if in_zones:
                replicas += (node for node in in_zones[index] if node != leader)
            return {
                "partition_index": index,
                "leader_id": leader,
                "replica_nodes": replicas,
                "isr_nodes": replicas,
                **self._fields,
            }

        return LazyArray(indexes, partition)


async def handle(context: Context, request: Message, version: int) -> Response:
    everything = request.topics is None or (version == 0 and not request.topics)
    named = (t.name or ("" if t.topic_id == NO_UUID else t.topic_id) for t in request.topics or ())
    keys: list[TopicKey] = list(dict.fromkeys(named))
    partition_bytes = _Placement(context.client).partition_bytes

    def estimate(view: TopicView) -> int:
        if everything:
            catalog = view.catalog
            return _TOPIC_BYTES * len(catalog.topics) + partition_bytes * len(catalog.by_log)
        return partition_bytes * sum(map(view.partition_count, keys))

    view = await reserved_view(context, estimate) if everything or keys else cached_view(context)
    if everything:
        keys = sorted(stream.topic or "" for stream in view.visible())
    elif request.allow_auto_topic_creation and view.catalog.settings.auto_create_topics:
        view = await _create_missing(context, view, keys)
    placement = _Placement(context.client)
    described = LazyArray(keys, lambda key: _topic(view, key, placement, request))
    return {**_cluster(context, request, "node_id"), "topics": described}


async def _create_missing(context: Context, view: TopicView, keys: Sequence[TopicKey]) -> TopicView:
    missing = (key for key in keys if isinstance(key, str) and key not in view.catalog.topics)
    names = [key for key in missing if topics.is_topic_name(key) and view.access.auto_create(key)]
    if not names or view.stale:
        return view

    def create(draft: Draft) -> None:
        editor = TopicEditor(draft, view.access)
        for name in names[:MAX_CHANGES]:
            # Another client was first, or the cluster is full and the topic stays unknown.
            with contextlib.suppress(LakestreamError):
                editor.create_topic(name, draft.settings.default_partitions, {})

    try:
        await context.broker.catalog.edit(create)
    except StoreUnavailable:
        return view._replace(stale=True)
    return view._replace(catalog=context.broker.catalog.current)


def _topic(view: TopicView, key: TopicKey, placement: _Placement, request: Message) -> Response:
    try:
        stream = view.stream(key)
    except KafkaError as error:
        return _missing(key, error)
    asked = request.include_topic_authorized_operations
    return {
        "name": stream.topic,
        "topic_id": topics.topic_id_bytes(stream.id),
        "partitions": placement.partitions(stream, range(len(stream.log_ids))),
        "topic_authorized_operations": _operations(view, stream) if asked else _NOT_ASKED,
    }


def _missing(key: TopicKey, error: KafkaError) -> Response:
    if isinstance(key, bytes):
        return {"error_code": error.code, "name": None, "topic_id": key}
    code = error.code if topics.is_topic_name(key) else Code.INVALID_TOPIC_EXCEPTION
    return {"error_code": code, "name": key}


def _operations(view: TopicView, stream: Stream) -> int:
    allowed = view.access.topic_operations(stream)
    return sum(1 << bit for operation in allowed for bit in TOPIC_OPERATIONS[operation])


async def describe_topic_partitions(context: Context, request: Message, version: int) -> Response:
    named = dict.fromkeys(topic.name for topic in request.topics)
    cursor = request.cursor
    first_name, first_index = (cursor.topic_name, cursor.partition_index) if cursor else ("", 0)
    if first_index < 0 or (cursor and named and first_name not in named):
        return {"topics": [{"error_code": Code.INVALID_REQUEST, "name": name} for name in named]}
    left = max(min(request.response_partition_limit, _PAGE_PARTITIONS), 1)
    placement = _Placement(context.client, eligible_leader_replicas=(), last_known_elr=())

    def estimate(view: TopicView) -> int:
        count = sum(map(view.partition_count, named)) if named else len(view.catalog.by_log)
        return min(count, _PAGE_PARTITIONS) * (_TOPIC_BYTES + placement.partition_bytes)

    view = await reserved_view(context, estimate)
    names = named or (stream.topic or "" for stream in view.visible())
    described: list[Response] = []
    for name in sorted(name for name in names if name >= first_name):
        if not left:
            return {"topics": described, "next_cursor": {"topic_name": name}}
        try:
            stream = view.stream(name)
        except KafkaError as error:
            described.append(_missing(name, error))
            continue
        wanted = range(first_index if name == first_name else 0, len(stream.log_ids))
        described.append(
            {
                "name": name,
                "topic_id": topics.topic_id_bytes(stream.id),
                "partitions": placement.partitions(stream, wanted[:left]),
                "topic_authorized_operations": _operations(view, stream),
            }
        )
        if len(wanted) > left:
            next_cursor = {"topic_name": name, "partition_index": wanted[left]}
            return {"topics": described, "next_cursor": next_cursor}
        left -= len(wanted)
    return {"topics": described}


async def describe_cluster(context: Context, request: Message, version: int) -> Response:
    if request.endpoint_type != _BROKER_ENDPOINTS:
        known = request.endpoint_type == _CONTROLLER_ENDPOINTS
        code = Code.MISMATCHED_ENDPOINT_TYPE if known else Code.UNSUPPORTED_ENDPOINT_TYPE
        return {"error_code": code, "error_message": "the cluster has only broker endpoints"}
    return _cluster(context, request, "broker_id")


def _cluster(context: Context, request: Message, id_field: str) -> Response:
    """Builds the fields that Metadata and DescribeCluster share."""
    asked = request.include_cluster_authorized_operations
    return {
        "cluster_id": context.broker.cluster_id,
        "controller_id": context.client.controller_id(),
        "brokers": [
            {id_field: node.id, "host": node.host, "port": node.port, "rack": node.rack}
            for node in context.client.all_nodes()
        ],
        "cluster_authorized_operations": _CLUSTER_OPERATIONS if asked else _NOT_ASKED,
    }
