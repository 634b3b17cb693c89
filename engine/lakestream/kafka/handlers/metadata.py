"""Handles Metadata and DescribeCluster.

Metadata asks for all topics with a null list or, in v0, which has no null, with an empty one. It
may name a topic by its id (KIP-516), and have a missing topic created.
"""

import contextlib
from collections.abc import Sequence

from lakestream.api import topics
from lakestream.api.catalog import Draft
from lakestream.api.errors import LakestreamError, StoreUnavailable
from lakestream.api.users import Operation
from lakestream.kafka import routing
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.catalog_edits import MAX_CHANGES, TopicEditor
from lakestream.kafka.handlers.topic_view import TopicKey, TopicView, cached_view, reserved_view
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.definitions import NO_UUID
from lakestream.kafka.wire.errors import Code, KafkaError

_NOT_ASKED = -(2**31)
# Describe, DescribeConfigs and IdempotentWrite: what every user may do on the cluster.
_CLUSTER_OPERATIONS = 1 << 8 | 1 << 10 | 1 << 12
_BROKER_ENDPOINTS, _CONTROLLER_ENDPOINTS = 1, 2  # What DescribeCluster may ask for.
_TOPIC_BYTES, _PARTITION_BYTES = 100, 34  # In a response.
# Bits of Kafka's `authorized_operations`. Its DescribeConfigs and AlterConfigs follow ours.
_OPERATION_BITS = {
    Operation.READ: 1 << 3,
    Operation.WRITE: 1 << 4,
    Operation.CREATE: 1 << 5,
    Operation.DELETE: 1 << 6,
    Operation.ALTER: 1 << 7 | 1 << 11,
    Operation.DESCRIBE: 1 << 8 | 1 << 10,
}


async def handle(context: Context, request: Message, version: int) -> Response:
    everything = request.topics is None or (version == 0 and not request.topics)
    named = (t.name or ("" if t.topic_id == NO_UUID else t.topic_id) for t in request.topics or ())
    keys: list[TopicKey] = list(dict.fromkeys(named))

    def estimate(view: TopicView) -> int:
        if everything:
            catalog = view.catalog
            return _TOPIC_BYTES * len(catalog.topics) + _PARTITION_BYTES * len(catalog.by_log)
        return _PARTITION_BYTES * sum(map(view.partition_count, keys))

    view = await reserved_view(context, estimate) if everything or keys else cached_view(context)
    if everything:
        keys = sorted(stream.topic or "" for stream in view.visible())
    elif request.allow_auto_topic_creation and view.catalog.settings.auto_create_topics:
        view = await _create_missing(context, view, keys)
    node_ids = tuple(context.client.nodes())
    described = LazyArray(keys, lambda key: _topic(view, key, node_ids, request))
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


def _topic(view: TopicView, key: TopicKey, nodes: tuple[int, ...], request: Message) -> Response:
    try:
        stream = view.stream(key)
    except KafkaError as error:
        if isinstance(key, bytes):
            return {"error_code": error.code, "name": None, "topic_id": key}
        code = error.code if topics.is_topic_name(key) else Code.INVALID_TOPIC_EXCEPTION
        return {"error_code": code, "name": key}
    operations = _NOT_ASKED
    if request.include_topic_authorized_operations:
        operations = sum(_OPERATION_BITS[each] for each in view.access.topic_operations(stream))
    leaders = routing.leaders(stream.id, len(stream.log_ids), nodes)
    return {
        "name": stream.topic,
        "topic_id": topics.topic_id_bytes(stream.id),
        "partitions": LazyArray(range(len(leaders)), lambda i: _partition(i, leaders[i])),
        "topic_authorized_operations": operations,
    }


def _partition(index: int, leader: int) -> Response:
    return {
        "partition_index": index,
        "leader_id": leader,
        "leader_epoch": routing.LEADER_EPOCH,
        "replica_nodes": (leader,),
        "isr_nodes": (leader,),
    }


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
        "controller_id": min(context.client.nodes()),
        "brokers": [
            {id_field: node.id, "host": node.host, "port": node.port, "rack": node.rack}
            for node in context.client.all_nodes()
        ],
        "cluster_authorized_operations": _CLUSTER_OPERATIONS if asked else _NOT_ASKED,
    }
