"""Handles CreateTopics, CreatePartitions and DeleteTopics.

There are no replicas, so replication factors and assignments are checked and then ignored.
DeleteTopics names topics in `topic_names` up to v5, and in `topics`, by name or id, from v6 on.
"""

from lakestream.api import topics
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.catalog_edits import TopicEditor, edit_each
from lakestream.kafka.handlers.configs import config_values, topic_configs
from lakestream.kafka.handlers.topic_view import TopicKey
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError

_DEFAULT = -1  # As a count or a factor, it leaves the choice to the broker.


async def create_topics(context: Context, request: Message, version: int) -> Response:
    def create(editor: TopicEditor, topic: Message) -> Response:
        editor.view.require(topic.name, None)
        partitions = _partition_count(topic, editor.draft.settings.default_partitions)
        stream = editor.create_topic(topic.name, partitions, config_values(topic.configs))
        created = {
            "num_partitions": len(stream.log_ids),
            "replication_factor": 1,
            "configs": topic_configs(stream.config, creation=True),
        }
        if request.validate_only:
            return created
        return created | {"topic_id": topics.topic_id_bytes(stream.id)}

    names = [topic.name for topic in request.topics]
    outcomes = await edit_each(context, request.topics, names, create, request.validate_only)
    return {"topics": [{"name": name, **outcome} for name, outcome in outcomes.items()]}


def _partition_count(topic: Message, default: int) -> int:
    if topic.replication_factor < 1 and topic.replication_factor != _DEFAULT:
        raise KafkaError(Code.INVALID_REPLICATION_FACTOR, "a replication factor is positive, or -1")
    if not topic.assignments:
        return default if topic.num_partitions == _DEFAULT else int(topic.num_partitions)
    if (topic.num_partitions, topic.replication_factor) != (_DEFAULT, _DEFAULT):
        message = "give either replica assignments or counts, not both"
        raise KafkaError(Code.INVALID_REQUEST, message)
    indexes = sorted(assignment.partition_index for assignment in topic.assignments)
    if indexes != list(range(len(indexes))):
        raise KafkaError(Code.INVALID_REPLICA_ASSIGNMENT, "partitions must be numbered from 0")
    return len(indexes)


async def create_partitions(context: Context, request: Message, version: int) -> Response:
    def grow(editor: TopicEditor, topic: Message) -> Response:
        stream = editor.view.stream(topic.name)
        added = topic.count - len(stream.log_ids)
        if added == 0:
            raise topics.InvalidPartitions(f"{topic.name} already has {topic.count} partitions")
        if added > 0 and topic.assignments and len(topic.assignments) != added:
            message = f"there are {len(topic.assignments)} assignments for {added} new partitions"
            raise KafkaError(Code.INVALID_REPLICA_ASSIGNMENT, message)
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
    keys += (topic.topic_id if topic.name is None else topic.name for topic in request.topics)
    outcomes = await edit_each(context, keys, keys, delete)
    responses = [
        {"name": key, **each} if isinstance(key, str) else {"name": None, "topic_id": key, **each}
        for key, each in outcomes.items()
    ]
    return {"responses": responses}
