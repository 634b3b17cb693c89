"""Handles the APIs that elect leaders and move replicas. No broker holds data, so none has work.

They are ElectLeaders, ListPartitionReassignments, AlterPartitionReassignments and
AlterReplicaLogDirs.
"""

from collections.abc import Sequence

from lakestream.kafka.context import Context
from lakestream.kafka.handlers.topic_view import TopicView, fresh_view, reserved_view
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError, refusal

_PREFERRED, _UNCLEAN = 0, 1  # Types of election.
_TOPIC_BYTES = 100  # In a response.
_NO_MOVES = refusal("replicas cannot be moved: no broker holds data, and each serves any partition")


def _code(view: TopicView, topic: str, index: int, otherwise: Code) -> Code:
    try:
        view.partition(topic, index)
    except KafkaError as error:
        return error.code
    return otherwise


async def elect_leaders(context: Context, request: Message, version: int) -> Response:
    known_type = request.election_type in (_PREFERRED, _UNCLEAN)
    asked: Sequence[Message] | None = request.topic_partitions
    if asked is None and known_type:  # Then partitions that need no election are left out.
        view = await reserved_view(context, lambda view: _TOPIC_BYTES * len(view.catalog.topics))
        every_topic = LazyArray(view.visible(), lambda stream: {"topic": stream.topic})
        return {"replica_election_results": every_topic}
    view = await fresh_view(context)

    def result(topic: str, index: int) -> Response:
        code = _code(view, topic, index, Code.ELECTION_NOT_NEEDED)
        code = code if known_type else Code.INVALID_REQUEST
        return {"partition_id": index, "error_code": code, "error_message": None}

    return {
        "error_code": Code.NONE if known_type else Code.INVALID_REQUEST,
        "replica_election_results": [
            {"topic": t.topic, "partition_result": [result(t.topic, p) for p in t.partitions]}
            for t in asked or ()
        ],
    }


async def list_reassignments(context: Context, request: Message, version: int) -> Response:
    return {"error_message": None}


async def alter_reassignments(context: Context, request: Message, version: int) -> Response:
    view = await fresh_view(context)

    def result(topic: str, partition: Message) -> Response:
        index, cancels = partition.partition_index, partition.replicas is None
        code = _code(view, topic, index, Code.NO_REASSIGNMENT_IN_PROGRESS)
        if code is Code.NO_REASSIGNMENT_IN_PROGRESS and not cancels:
            return {"partition_index": index, **_NO_MOVES}
        return {"partition_index": index, "error_code": code, "error_message": None}

    return {
        "allow_replication_factor_change": request.allow_replication_factor_change,
        "error_message": None,
        "responses": [
            {"name": t.name, "partitions": [result(t.name, p) for p in t.partitions]}
            for t in request.topics
        ],
    }


async def alter_log_dirs(context: Context, request: Message, version: int) -> Response:
    refused = Code.POLICY_VIOLATION
    results = [
        {
            "topic_name": topic.name,
            "partitions": [{"partition_index": p, "error_code": refused} for p in topic.partitions],
        }
        for directory in request.dirs
        for topic in directory.topics
    ]
    return {"results": results}
