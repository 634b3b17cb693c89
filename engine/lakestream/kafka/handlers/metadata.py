"""Metadata and DescribeCluster."""

import contextlib
from collections.abc import Sequence

from lakestream.api import topics
from lakestream.api.catalog import Draft
from lakestream.api.errors import LakestreamError, StoreUnavailable
from lakestream.api.users import Operation
from lakestream.kafka import routing
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.catalog_edits import MAX_CHANGES, Edit
from lakestream.kafka.handlers.spec import ApiSpec, RequiredAcl
from lakestream.kafka.handlers.topic_view import TopicKey, View, view_with_room
from lakestream.kafka.wire.codec import Message, Reply, Rows
from lakestream.kafka.wire.definitions import NO_UUID
from lakestream.kafka.wire.errors import Code, KafkaError

_NOT_ASKED = -(2**31)
# Describe, DescribeConfigs and IdempotentWrite: what every user may do on the cluster.
_CLUSTER_OPERATIONS = 1 << 8 | 1 << 10 | 1 << 12
_BROKER_ENDPOINTS, _CONTROLLER_ENDPOINTS = 1, 2
_TOPIC_BYTES, _PARTITION_BYTES = 100, 34  # In an answer.


async def metadata(context: Context, request: Message, version: int) -> Reply:
    everything = request.topics is None or (version == 0 and not request.topics)
    keys = list(dict.fromkeys(topic.name or _id_or_blank(topic) for topic in request.topics or ()))

    def answer_bytes(view: View) -> int:
        if everything:
            catalog = view.catalog
            return _TOPIC_BYTES * len(catalog.topics) + _PARTITION_BYTES * len(catalog.by_log)
        return _PARTITION_BYTES * sum(len(s.log_ids) for s in map(view.find, keys) if s)

    if not everything and not keys:
        view = View(context.engine.catalog.current, context.access)
    else:
        view = await view_with_room(context, answer_bytes)
    if everything:
        keys = sorted(stream.topic or "" for stream in view.visible())
    elif request.allow_auto_topic_creation and view.catalog.settings.auto_create_topics:
        view = await _create_missing(context, view, keys)
    node_ids = tuple(node.id for node in context.nodes())
    with_operations = request.include_topic_authorized_operations
    return {
        "brokers": [
            {"node_id": node.id, "host": node.host, "port": node.port, "rack": node.rack}
            for node in context.all_nodes()
        ],
        "cluster_id": context.engine.cluster_id,
        "controller_id": min(node_ids),
        "topics": Rows(keys, lambda key: _topic(view, key, node_ids, with_operations)),
        "cluster_authorized_operations": _cluster_operations(request),
    }


def _id_or_blank(topic: Message) -> TopicKey:
    topic_id: bytes = topic.topic_id
    return "" if topic_id == NO_UUID else topic_id


async def _create_missing(context: Context, view: View, keys: Sequence[TopicKey]) -> View:
    names = [
        key
        for key in keys
        if isinstance(key, str)
        and key not in view.catalog.topics
        and topics.is_topic_name(key)
        and view.access.topic(Operation.CREATE, key, None)
    ]
    if not names or view.stale:
        return view

    def create(draft: Draft) -> None:
        edit = Edit(draft, view.access)
        for name in names[:MAX_CHANGES]:
            # Another client was first, or the cluster is full and the topic stays unknown.
            with contextlib.suppress(LakestreamError):
                edit.create_topic(name, draft.settings.default_partitions, {})

    try:
        await context.engine.catalog.edit(create)
    except StoreUnavailable:
        return view._replace(stale=True)
    return view._replace(catalog=context.engine.catalog.current)


def _topic(view: View, key: TopicKey, node_ids: tuple[int, ...], with_operations: bool) -> Reply:
    try:
        stream = view.stream(Operation.DESCRIBE, key)
    except KafkaError as refusal:
        if isinstance(key, bytes):
            return {"error_code": refusal.code, "name": None, "topic_id": key}
        code = refusal.code if topics.is_topic_name(key) else Code.INVALID_TOPIC_EXCEPTION
        return {"error_code": code, "name": key}
    leaders = routing.leaders(stream.id, len(stream.log_ids), node_ids)
    return {
        "name": stream.topic,
        "topic_id": topics.topic_id_bytes(stream.id),
        "partitions": Rows(range(len(leaders)), lambda index: _partition(index, leaders[index])),
        "topic_authorized_operations": view.operations(stream) if with_operations else _NOT_ASKED,
    }


def _partition(index: int, leader: int) -> Reply:
    return {
        "partition_index": index,
        "leader_id": leader,
        "leader_epoch": routing.LEADER_EPOCH,
        "replica_nodes": (leader,),
        "isr_nodes": (leader,),
    }


def _cluster_operations(request: Message) -> int:
    return _CLUSTER_OPERATIONS if request.include_cluster_authorized_operations else _NOT_ASKED


async def describe_cluster(context: Context, request: Message, version: int) -> Reply:
    if request.endpoint_type != _BROKER_ENDPOINTS:
        known = request.endpoint_type == _CONTROLLER_ENDPOINTS
        return {
            "error_code": Code.MISMATCHED_ENDPOINT_TYPE
            if known
            else Code.UNSUPPORTED_ENDPOINT_TYPE,
            "error_message": "the cluster has only broker endpoints",
        }
    return {
        "cluster_id": context.engine.cluster_id,
        "controller_id": min(node.id for node in context.nodes()),
        "brokers": [
            {"broker_id": node.id, "host": node.host, "port": node.port, "rack": node.rack}
            for node in context.all_nodes()
        ],
        "cluster_authorized_operations": _cluster_operations(request),
    }


APIS = (
    ApiSpec("Metadata", 0, 13, metadata, RequiredAcl.TOPIC_DESCRIBE),
    ApiSpec("DescribeCluster", 0, 2, describe_cluster, RequiredAcl.LOGGED_IN),
)
