"""Sends a consumer that sets `client.rack` to a broker of that zone (KIP-392).

Only Fetch carries the rack, so Metadata cannot name a leader by it. Metadata lists a replica in
each zone instead, and a broker of another zone answers a Fetch with that replica and no records.
"""

from lakestream.api.errors import StoreUnavailable
from lakestream.kafka import routing
from lakestream.kafka.context import Context
from lakestream.kafka.handlers import fetch
from lakestream.kafka.handlers.topic_view import FIRST_WITH_TOPIC_IDS, cached_view
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.errors import KafkaError


async def fetch_or_redirect(context: Context, request: Message, version: int) -> Response:
    if (node_ids := _nearer_nodes(context, request.rack_id)) and not request.session_id:
        try:
            if redirection := await _redirection(context, request, version, node_ids):
                return redirection
        except (KafkaError, StoreUnavailable):
            pass  # An ordinary fetch gives each partition its own error.
    return await fetch.handle(context, request, version)


def _nearer_nodes(context: Context, rack: str) -> tuple[int, ...]:
    """Returns the brokers of the consumer's rack, or none if this broker is to serve it."""
    client = context.client
    # An older broker's Metadata lists no replica there, and Java would come back for ever.
    if not rack or rack == client.listener.node.rack or not context.broker.all_upgraded():
        return ()
    nodes = client.all_nodes()
    if routing.zone_of(client.id, nodes):
        return ()
    return tuple(node.id for node in nodes if node.rack == rack)


async def _redirection(
    context: Context, request: Message, version: int, node_ids: tuple[int, ...]
) -> Response | None:
    view, key_field = cached_view(context), "topic_id"
    if version < FIRST_WITH_TOPIC_IDS:
        key_field = "topic"
    topics: list[Response] = []
    asked: list[tuple[int, int, dict[str, int]]] = []
    for topic in request.topics:
        key, partitions = getattr(topic, key_field), []
        for part in topic.partitions:
            stream, log_id = view.partition(key, part.partition)
            replica = routing.leaders(stream.id, len(stream.log_ids), node_ids)[part.partition]
            response = {"partition_index": part.partition, "preferred_read_replica": replica}
            partitions.append(response)
            asked.append((log_id, part.fetch_offset, response))
        topics.append({key_field: key, "partitions": partitions})
    del view  # Requests that wait must not each keep another snapshot alive.
    if not asked:
        return None
    bounds = await context.broker.reader.bounds({log_id for log_id, _, _ in asked})
    for log_id, offset, response in asked:
        # A consumer believes OFFSET_OUT_OF_RANGE only from the leader, so that must say it.
        if (log := bounds.get(log_id)) is None or not log.start <= offset <= log.end:
            return None
        response.update(high_watermark=log.end, log_start_offset=log.start)
    return {"responses": topics}
