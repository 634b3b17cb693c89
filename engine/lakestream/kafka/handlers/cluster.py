"""Handles DescribeQuorum, UpdateFeatures and UnregisterBroker, which Kafka's controllers serve."""

from lakestream.kafka import routing
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.topic_view import fresh_view
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.errors import Code, refusal

_METADATA_LOG = "__cluster_metadata", 0


async def describe_quorum(context: Context, request: Message, version: int) -> Response:
    """Shows the catalog as the log, and as its voters the brokers, of which any may change it.

    An error would not do: admin UIs then show the whole cluster as offline.
    """
    asked = [(t.topic_name, p.partition_index) for t in request.topics for p in t.partitions]
    if asked != [_METADATA_LOG]:
        unknown = {"error_code": Code.UNKNOWN_TOPIC_OR_PARTITION, "error_message": None}
        return {"error_message": None, "topics": [_topic(*each, unknown) for each in asked]}
    end = (await fresh_view(context)).catalog.version
    client, nodes = context.client, context.client.all_nodes()
    quorum = {
        "error_message": None,
        "leader_id": client.controller_id(),
        "leader_epoch": routing.LEADER_EPOCH,
        "high_watermark": end,
        "current_voters": [{"replica_id": node.id, "log_end_offset": end} for node in nodes],
    }
    name = client.listener.name.upper()
    return {
        "error_message": None,
        "topics": [_topic(*_METADATA_LOG, quorum)],
        "nodes": [
            {"node_id": n.id, "listeners": [{"name": name, "host": n.host, "port": n.port}]}
            for n in nodes
        ],
    }


def _topic(name: str, index: int, partition: Response) -> Response:
    return {"topic_name": name, "partitions": [{"partition_index": index, **partition}]}


async def update_features(context: Context, request: Message, version: int) -> Response:
    return refusal("feature levels come with the Lakestream release, and cannot be changed")


async def unregister_broker(context: Context, request: Message, version: int) -> Response:
    return refusal("a broker leaves the cluster when it stops; see the LakestreamCluster")
