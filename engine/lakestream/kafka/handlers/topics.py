"""Handles CreateTopics, CreatePartitions and DeleteTopics.

No broker holds data, so replication factors and assignments are checked and then ignored.
DeleteTopics names topics in `topic_names` up to v5, and in `topics`, by name or id, from v6 on.
"""

from collections.abc import Sequence

from lakestream.api import topics
from lakestream.api.errors import AlreadyExists
from lakestream.kafka import routing
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.catalog_edits import TopicEditor, edit_each
from lakestream.kafka.handlers.configs import config_values, topic_configs
from lakestream.kafka.handlers.topic_view import TopicKey
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.definitions import NO_UUID
from lakestream.kafka.wire.errors import Code, KafkaError, failure

_DEFAULT = -1  # As a count or a factor, it leaves the choice to the broker.


async def create_topics(context: Context, request: Message, version: int) -> Response:
    def create(editor: TopicEditor, topic: Message) -> Response:
        editor.view.require(topic.name, None)
        topics.check_topic_name(topic.name)
        if topic.name in editor.draft.topics:  # Before the rest, for those who create if missing.
            raise AlreadyExists(f"topic {topic.name} already exists")
        config = topics.checked_config(config_values(topic.configs))
        partitions = _partition_count(topic, editor.draft.settings.default_partitions)
        stream = editor.create_topic(topic.name, partitions, config)
        return {
            "topic_id": topics.topic_id_bytes(stream.id),
            "num_partitions": len(stream.log_ids),
            "replication_factor": replication_factor,
            "configs": topic_configs(stream.config, creation=True),
        }

    replication_factor = len(routing.by_zone(context.client.all_nodes()))
    names = [topic.name for topic in request.topics]
    outcomes = await edit_each(context, request.topics, names, create, request.validate_only)
    return {"topics": [{"name": name, **outcome} for name, outcome in outcomes.items()]}


def _partition_count(topic: Message, default: int) -> int:
    if not topic.assignments:
        if topic.replication_factor < 1 and topic.replication_factor != _DEFAULT:
            message = "a replication factor is positive, or -1"
            raise KafkaError(Code.INVALID_REPLICATION_FACTOR, message)
        return default if topic.num_partitions == _DEFAULT else int(topic.num_partitions)
    if (topic.num_partitions, topic.replication_factor) != (_DEFAULT, _DEFAULT):
        message = "give either replica assignments or counts, not both"
        raise KafkaError(Code.INVALID_REQUEST, message)
    indexes = sorted(assignment.partition_index for assignment in topic.assignments)
    if indexes != list(range(len(indexes))):
        raise KafkaError(Code.INVALID_REPLICA_ASSIGNMENT, "partitions must be numbered from 0")
    _check_brokers(topic.assignments)
    return len(indexes)


def _check_brokers(assignments: Sequence[Message]) -> None:
    for brokers in (assignment.broker_ids for assignment in assignments):
        if not 0 < len(brokers) == len(set(brokers)):
            message = "an assignment names one or more brokers, each once"
            raise KafkaError(Code.INVALID_REPLICA_ASSIGNMENT, message)


async def create_partitions(context: Context, request: Message, version: int) -> Response:
    def grow(editor: TopicEditor, topic: Message) -> Response:
        stream = editor.view.stream(topic.name)
        added = topic.count - len(stream.log_ids)
        if added == 0:
            raise topics.InvalidPartitions(f"{topic.name} already has {topic.count} partitions")
        if added > 0 and topic.assignments is not None and len(topic.assignments) != added:
            message = f"there are {len(topic.assignments)} assignments for {added} new partitions"
            raise KafkaError(Code.INVALID_REPLICA_ASSIGNMENT, message)
        if added > 0:
            _check_brokers(topic.assignments or ())
        editor.draft.update_stream(stream, partitions=topic.count)
        return {}

    names = [topic.name for topic in request.topics]
    outcomes = await edit_each(context, request.topics, names, grow, request.validate_only)
    return {"results": [{"name": name, **outcome} for name, outcome in outcomes.items()]}


async def delete_topics(context: Context, request: Message, version: int) -> Response:
    def delete(editor: TopicEditor, key: TopicKey) -> Response:
        stream = editor.view.stream(key)
        if stream.owner:
            raise KafkaError(
                Code.POLICY_VIOLATION,
                f"topic {stream.topic} belongs to the Stream {stream.namespace}/"
                f"{stream.owner.name}; delete that resource, with deletionPolicy: Delete",
            )
        editor.draft.drop_stream(stream.namespace, stream.name, purge=True)
        return {"name": stream.topic, "topic_id": topics.topic_id_bytes(stream.id)}

    keys: list[TopicKey] = [*request.topic_names]
    responses: list[Response] = []
    for topic in request.topics:
        if (topic.name is None) == (topic.topic_id == NO_UUID):
            error = KafkaError(Code.INVALID_REQUEST, "give either a topic's name or its id")
            responses.append({"name": topic.name, "topic_id": topic.topic_id, **failure(error)})
        else:
            keys.append(topic.topic_id if topic.name is None else topic.name)
    outcomes = await edit_each(context, keys, keys, delete)
    responses += (
        {"name": key, **each} if isinstance(key, str) else {"name": None, "topic_id": key, **each}
        for key, each in outcomes.items()
    )
    return {"responses": responses}
