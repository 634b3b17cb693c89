"""Handles ListTransactions, DescribeTransactions and WriteTxnMarkers, which tools send."""

from lakestream.api import transactions as rules
from lakestream.api.transactions import ProducerEpoch, State, Transaction
from lakestream.groups import patterns
from lakestream.groups.classic import GroupError
from lakestream.kafka.context import Context
from lakestream.kafka.handlers import transactions
from lakestream.kafka.handlers.topic_view import TopicView, cached_view
from lakestream.kafka.handlers.transactions import Targets, answering
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code
from lakestream.runtime.tasks import run_cpu
from lakestream.transactions.coordinator import Filter, Listing, caller_of

_STATES = {*State, "Dead", "PrepareEpochFence"}  # Kafka has two that no id here is ever in.
_ENTRY_BYTES, _PARTITION_BYTES = 300, 50  # That Python spends on each, besides texts.


async def list_transactions(context: Context, request: Message, version: int) -> Response:
    client, limit = context.client, context.broker.limits.listing_bytes
    states, pattern = set(request.state_filters), request.transactional_id_pattern
    wanted = Filter(
        states & _STATES if states else None,
        set(request.producer_id_filters) or None,
        request.duration_filter,
    )
    if pattern and not await run_cpu(_is_pattern, pattern):
        return {"error_code": Code.INVALID_REGULAR_EXPRESSION}
    # Clients ask each broker they know and join the responses, so each lists its own share.
    this_node = client.listener.node.id
    known_to_client = any(node.id == this_node for node in client.all_nodes())
    listed: list[Listing] = []
    size = 0
    await client.reserve(limit)
    with answering(context, outage=Code.COORDINATOR_LOAD_IN_PROGRESS) as result:
        async for page in context.broker.transactions.listings(context.access, wanted):
            own = [
                e
                for e in page
                if not known_to_client or client.coordinator_of(e.id).id == this_node
            ]
            if pattern and own:
                matches = set(await run_cpu(patterns.matching, pattern, [each.id for each in own]))
                own = [each for each in own if each.id in matches]
            listed += own
            if (size := size + sum(_ENTRY_BYTES + len(each.id) for each in own)) > limit:
                return {"error_code": Code.POLICY_VIOLATION}
        return {
            "unknown_state_filters": sorted(states - _STATES),
            "transaction_states": LazyArray(listed, _listed),
        }
    return {"error_code": result.code}


def _listed(each: Listing) -> Response:
    return {
        "transactional_id": each.id,
        "producer_id": each.producer_id,
        "transaction_state": each.state,
    }


def _is_pattern(pattern: str) -> bool:
    try:
        patterns.matching(pattern, [])
    except GroupError:
        return False
    return True


async def describe_transactions(context: Context, request: Message, version: int) -> Response:
    reservation, described = context.client.listing_reservation, []
    for name in request.transactional_ids:
        # Bounds the response. Clients ask again for the ids that are left with that code.
        state: Response = {"error_code": Code.COORDINATOR_LOAD_IN_PROGRESS}
        if reservation.size < context.broker.limits.listing_bytes:
            state = await _describe(context, name)
        described.append({"transactional_id": name, **state})
    return {"transaction_states": described}


async def _describe(context: Context, name: str) -> Response:
    reservation = context.client.listing_reservation
    reserved_before, count = reservation.size, 0
    await context.client.reserve(rules.MAX_PARTITIONS * _PARTITION_BYTES)
    try:
        with answering(context) as result:
            found = await context.broker.transactions.describe(caller_of(context.access, name))
            if found is None:
                return {"error_code": Code.TRANSACTIONAL_ID_NOT_FOUND}
            count = len(found.logs)
            if found.logs.keys() - context.broker.catalog.current.by_log.keys():
                await context.broker.catalog.refresh()
            return _described(found, cached_view(context))
        return {"error_code": result.code}
    finally:
        reservation.resize(reserved_before + count * _PARTITION_BYTES)


def _described(transaction: Transaction, view: TopicView) -> Response:
    streams = {
        s.topic: s for log in transaction.logs if (s := view.catalog.by_log.get(log)) and s.topic
    }
    topics = [
        {
            "topic": name,
            "partitions": [p for p, log in enumerate(s.log_ids) if log in transaction.logs],
        }
        for name, s in sorted(streams.items())
        if view.access.topic_operations(s)  # Any operation implies Describe.
    ]
    return {
        "transaction_state": transaction.state.value,
        "transaction_timeout_ms": transaction.timeout_ms,
        "transaction_start_time_ms": transaction.started_at,
        "producer_id": transaction.producer.producer_id,
        "producer_epoch": transaction.producer.epoch,
        "topics": topics,
    }


async def write_markers(context: Context, request: Message, version: int) -> Response:
    """An abort marker for one partition aborts the whole transaction, so that none is ever torn."""
    return {"markers": [await _abort(context, marker) for marker in request.markers]}


async def _abort(context: Context, marker: Message) -> Response:
    producer = ProducerEpoch(marker.producer_id, marker.producer_epoch)
    asked = transactions.by_topic((topic.name, topic.partition_indexes) for topic in marker.topics)
    targets: Targets = {}
    with answering(context, outage=Code.NOT_LEADER_OR_FOLLOWER) as result:
        targets = await transactions.targets_of(context, asked)
        if marker.transaction_result:
            result.code = Code.INVALID_REQUEST  # Only its producer commits a transaction.
        elif log_ids := transactions.logs_of(targets):
            await context.broker.transactions.abort_in(context.access, producer, log_ids)

    def entry(name: str, partition: int) -> Response:
        code = transactions.code_for(targets, name, partition, result.code)
        return {"partition_index": partition, "error_code": code}

    topics = [{"name": t, "partitions": [entry(t, p) for p in parts]} for t, parts in asked.items()]
    return {"producer_id": marker.producer_id, "topics": topics}
