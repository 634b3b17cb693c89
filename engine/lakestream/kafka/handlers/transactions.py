"""Handles the requests of a transactional producer, other than Produce.

From v5 on, EndTxn and TxnOffsetCommit follow KIP-890. AddPartitionsToTxn stops at v3, since only
Kafka's brokers send the later versions. An outage gets a code that every client retries, because
the step may have been taken.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lakestream.api.errors import OlderProcesses
from lakestream.api.transactions import ProducerEpoch, Refusal, TransactionRefused
from lakestream.groups.offsets import MAX_METADATA_BYTES, Commit, Committed, MemberIdentity
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.groups.checks import Outcome, check_name, outcome
from lakestream.kafka.handlers.groups.request_age import age_of_request
from lakestream.kafka.handlers.topic_view import TopicView, view_of
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError, StaleCatalog
from lakestream.runtime.logging import warn_rate_limited
from lakestream.transactions.coordinator import caller_of

logger = logging.getLogger(__name__)

_FIRST_OF_KIP_890 = 5
_CODES = {
    Refusal.FORBIDDEN: Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    Refusal.UNKNOWN_PRODUCER: Code.INVALID_PRODUCER_ID_MAPPING,
    Refusal.FENCED: Code.INVALID_PRODUCER_EPOCH,
    Refusal.STILL_ABORTING: Code.NOT_ENOUGH_REPLICAS,  # Only a Produce meets it, and is retried.
    Refusal.NOT_ADDED: Code.INVALID_TXN_STATE,
    Refusal.TOO_LARGE: Code.POLICY_VIOLATION,
    Refusal.WRONG_STATE: Code.INVALID_TXN_STATE,
    Refusal.BAD_ID: Code.INVALID_REQUEST,
    Refusal.BAD_TIMEOUT: Code.INVALID_TRANSACTION_TIMEOUT,
    Refusal.TOO_MANY_IDS: Code.POLICY_VIOLATION,
    Refusal.LATE: Code.NOT_COORDINATOR,
    Refusal.LATE_BATCH: Code.NOT_ENOUGH_REPLICAS,
    Refusal.REUSED_SEQUENCE: Code.UNKNOWN_PRODUCER_ID,  # Clients abort, and take a new epoch.
}
# Later versions of an API have a more exact code for one of these.
_NEWER_CODES = {Refusal.FENCED: Code.PRODUCER_FENCED, Refusal.NOT_ADDED: Code.TRANSACTION_ABORTABLE}
# Their responses have no room for a message, so the broker's log names the limit.
_LIMITS = (Refusal.TOO_LARGE, Refusal.BAD_ID, Refusal.BAD_TIMEOUT, Refusal.TOO_MANY_IDS)

Targets = dict[str, dict[int, int | Code]]  # For each partition: its log id, or why it has none.


def code_of_refusal(refusal: Refusal, exact: Refusal | None = None) -> Code:
    """`exact` is the refusal for which the request's version knows the newer code, if any."""
    return _NEWER_CODES[refusal] if refusal is exact else _CODES[refusal]


@contextmanager
def answering(
    context: Context, exact: Refusal | None = None, outage: Code = Code.COORDINATOR_NOT_AVAILABLE
) -> Iterator[Outcome]:
    """Ends the block at a refusal, a group's error or an outage, and keeps the error code."""
    with outcome(outage) as result:
        try:
            yield result
        except TransactionRefused as error:
            result.code = code_of_refusal(error.refusal, exact)
            context.client.closing |= error.refusal is Refusal.LATE
            if error.refusal in _LIMITS:
                message = "Refused a transactional request of %s: %s"
                warn_rate_limited(logger, error.refusal.name, message, context.client.host, error)
        except OlderProcesses as error:
            result.code = Code.COORDINATOR_LOAD_IN_PROGRESS
            warn_rate_limited(logger, "format", "Transactions wait for the upgrade: %s", error)
        except StaleCatalog:
            result.code = outage


async def targets_of(context: Context, asked: Mapping[str, list[int]]) -> Targets:
    view = await view_of(context, asked.items())
    return {name: {p: _target(view, name, p) for p in parts} for name, parts in asked.items()}


def _target(view: TopicView, topic: str, partition: int) -> int | Code:
    try:
        return view.partition(topic, partition)[1]
    except StaleCatalog:
        raise
    except KafkaError as error:
        return error.code


def logs_of(targets: Targets) -> list[int]:
    return [log for row in targets.values() for log in row.values() if not isinstance(log, Code)]


def code_for(targets: Targets, topic: str, partition: int, otherwise: Code) -> Code:
    """A partition's own error code, if it has one."""
    target = targets.get(topic, {}).get(partition)
    return target if isinstance(target, Code) else otherwise


def by_topic(named: Iterator[tuple[str, list[int]]]) -> dict[str, list[int]]:
    """Joins the partitions of a topic that a request names twice."""
    asked: dict[str, list[int]] = {}
    for name, partitions in named:
        asked.setdefault(name, []).extend(partitions)
    return asked


async def init_producer_id(context: Context, request: Message, version: int) -> Response:
    """Without a transactional id, one that asks for a new epoch gets a new id, as from Kafka."""
    known = ProducerEpoch(request.producer_id, request.producer_epoch)
    name, exact = request.transactional_id, Refusal.FENCED if version >= 4 else None
    with answering(context, exact, Code.COORDINATOR_LOAD_IN_PROGRESS) as result:
        caller = None if name is None else caller_of(context.access, name)
        if known.count(-1) == 1:
            return {"error_code": Code.INVALID_REQUEST, "producer_epoch": -1}
        if caller is None:
            return {"producer_id": await context.broker.logs.new_producer_id()}
        producer = await context.broker.transactions.initialise(
            caller,
            context.access.namespace,
            None if -1 in known else known,
            request.transaction_timeout_ms,
        )
        return {"producer_id": producer.producer_id, "producer_epoch": producer.epoch}
    return {"error_code": result.code, "producer_epoch": -1}


async def add_partitions(context: Context, request: Message, version: int) -> Response:
    """Adds all of the partitions, or none."""
    producer = ProducerEpoch(request.v3_and_below_producer_id, request.v3_and_below_producer_epoch)
    asked = by_topic((topic.name, topic.partitions) for topic in request.v3_and_below_topics)
    targets: Targets = {}
    with answering(context, Refusal.FENCED if version >= 2 else None) as result:
        caller = caller_of(context.access, request.v3_and_below_transactional_id)
        targets = await targets_of(context, asked)
        if len(log_ids := logs_of(targets)) < sum(map(len, targets.values())):
            result.code = Code.OPERATION_NOT_ATTEMPTED
        else:
            connection_id = context.client.connection_id
            await context.broker.transactions.add(caller, producer, log_ids, (), connection_id)

    def entry(name: str, partition: int) -> Response:
        code = code_for(targets, name, partition, result.code)
        return {"partition_index": partition, "partition_error_code": code}

    topics = [
        {"name": name, "results_by_partition": [entry(name, p) for p in dict.fromkeys(partitions)]}
        for name, partitions in asked.items()
    ]
    return {"results_by_topic_v3_and_below": topics}


async def add_offsets(context: Context, request: Message, version: int) -> Response:
    producer, group = ProducerEpoch(request.producer_id, request.producer_epoch), request.group_id
    with answering(context, Refusal.FENCED if version >= 2 else None) as result:
        caller = caller_of(context.access, request.transactional_id)
        check_name(context.access, group)
        connection_id = context.client.connection_id
        await context.broker.transactions.add(caller, producer, (), [group], connection_id)
    return {"error_code": result.code}


async def commit_offsets(context: Context, request: Message, version: int) -> Response:
    """Handles TxnOffsetCommit."""
    access, client, group = context.access, context.client, request.group_id
    producer = ProducerEpoch(request.producer_id, request.producer_epoch)
    who = request.member_id, request.group_instance_id, request.generation_id
    age = age_of_request(client.socket)
    asked = by_topic((t.name, [p.partition_index for p in t.partitions]) for t in request.topics)
    targets: Targets = {}
    with answering(context, Refusal.NOT_ADDED if version >= 4 else None) as result:
        caller = caller_of(access, request.transactional_id, version >= _FIRST_OF_KIP_890)
        check_name(access, group)
        targets = await targets_of(context, asked)
        if offsets := _offsets(request, targets):
            identity = MemberIdentity(access, group, *who, is_classic=False)
            commit = Commit(identity, offsets, connection_id=client.connection_id, age_ms=age)
            await context.broker.transactions.stage(caller, producer, commit)

    def entry(name: str, partition: int) -> Response:
        code = code_for(targets, name, partition, result.code)
        return {"partition_index": partition, "error_code": code}

    topics = [{"name": t, "partitions": [entry(t, p) for p in parts]} for t, parts in asked.items()]
    return {"topics": topics}


def _offsets(request: Message, targets: Targets) -> dict[int, Committed]:
    """The offsets to stage, by log id. One with too much metadata gets its code in `targets`."""
    offsets: dict[int, Committed] = {}
    for topic in request.topics:
        for part in topic.partitions:
            log, metadata = targets[topic.name][part.partition_index], part.committed_metadata or ""
            if isinstance(log, Code):
                continue
            if len(metadata.encode()) > MAX_METADATA_BYTES:
                targets[topic.name][part.partition_index] = Code.OFFSET_METADATA_TOO_LARGE
                offsets.pop(log, None)
            else:
                offsets[log] = Committed(
                    part.committed_offset, part.committed_leader_epoch, metadata
                )
    return offsets


async def end(context: Context, request: Message, version: int) -> Response:
    client, producer = context.client, ProducerEpoch(request.producer_id, request.producer_epoch)
    age = age_of_request(client.socket)
    with answering(context, Refusal.FENCED if version >= 2 else None) as result:
        caller = caller_of(context.access, request.transactional_id, version >= _FIRST_OF_KIP_890)
        following = await context.broker.transactions.end(
            caller, producer, request.committed, client.connection_id, age
        )
        return {"producer_id": following.producer_id, "producer_epoch": following.epoch}
    return {"error_code": result.code}
