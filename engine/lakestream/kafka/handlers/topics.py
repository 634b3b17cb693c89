"""CreateTopics, CreatePartitions and DeleteTopics."""

from lakestream.api import topics
from lakestream.api.users import Operation
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.catalog_edits import Edit, edit_each
from lakestream.kafka.handlers.configs import config_values, describe
from lakestream.kafka.handlers.spec import ApiSpec, RequiredAcl
from lakestream.kafka.handlers.topic_view import TopicKey
from lakestream.kafka.wire.codec import Message, Reply
from lakestream.kafka.wire.errors import Code, KafkaError

_DEFAULT = -1


async def create_topics(context: Context, request: Message, version: int) -> Reply:
    def create(edit: Edit, topic: Message) -> Reply:
        edit.view.require(Operation.CREATE, topic.name, None)
        stream = edit.create_topic(
            topic.name,
            _partition_count(topic, edit.draft.settings.default_partitions),
            config_values(topic.configs),
        )
        created = {
            "num_partitions": len(stream.log_ids),
            "replication_factor": 1,
            "configs": describe(stream.config, creation=True),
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
        raise KafkaError(
            Code.INVALID_REQUEST, "give either replica assignments or counts, not both"
        )
    indexes = sorted(assignment.partition_index for assignment in topic.assignments)
    if indexes != list(range(len(indexes))):
        raise KafkaError(Code.INVALID_REPLICA_ASSIGNMENT, "partitions must be numbered from 0")
    return len(indexes)


async def create_partitions(context: Context, request: Message, version: int) -> Reply:
    def grow(edit: Edit, topic: Message) -> Reply:
        stream = edit.view.stream(Operation.ALTER, topic.name)
        added = topic.count - len(stream.log_ids)
        if added == 0:
            raise topics.InvalidPartitions(f"{topic.name} already has {topic.count} partitions")
        if added > 0 and topic.assignments and len(topic.assignments) != added:
            message = f"there are {len(topic.assignments)} assignments for {added} new partitions"
            raise KafkaError(Code.INVALID_REPLICA_ASSIGNMENT, message)
        edit.draft.update_stream(stream, partitions=topic.count)
        return {}

    names = [topic.name for topic in request.topics]
    outcomes = await edit_each(context, request.topics, names, grow, request.validate_only)
    return {"results": [{"name": name, **outcome} for name, outcome in outcomes.items()]}


async def delete_topics(context: Context, request: Message, version: int) -> Reply:
    def delete(edit: Edit, key: TopicKey) -> Reply:
        stream = edit.view.stream(Operation.DELETE, key)
        if stream.owner:
            raise KafkaError(
                Code.POLICY_VIOLATION,
                f"topic {stream.topic} belongs to the Stream {stream.namespace}/"
                f"{stream.owner.name}; delete that resource, with deletionPolicy: Delete",
            )
        edit.draft.drop_stream(stream.namespace, stream.name, purge=True)
        return {"name": stream.topic, "topic_id": topics.topic_id_bytes(stream.id)}

    keys: list[TopicKey] = [*request.topic_names]
    keys += (topic.topic_id if topic.name is None else topic.name for topic in request.topics)
    outcomes = await edit_each(context, keys, keys, delete)
    return {
        "responses": [
            ({"name": key} if isinstance(key, str) else {"name": None, "topic_id": key})
            | {**outcome}
            for key, outcome in outcomes.items()
        ]
    }


APIS = (
    ApiSpec("CreateTopics", 2, 7, create_topics, RequiredAcl.TOPIC_CREATE),
    ApiSpec("DeleteTopics", 1, 6, delete_topics, RequiredAcl.TOPIC_DELETE),
    ApiSpec("CreatePartitions", 0, 3, create_partitions, RequiredAcl.TOPIC_ALTER),
)
