"""OffsetCommit, OffsetFetch and OffsetDelete."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from lakestream.api.access import Access
from lakestream.api.catalog import Catalog
from lakestream.api.users import Operation
from lakestream.groups.offsets import (
    MAX_GROUP_METADATA_BYTES,
    MAX_METADATA_BYTES,
    RETENTION_MS,
    Commit,
    Committed,
    MemberIdentity,
)
from lakestream.groups.sql import offsets
from lakestream.kafka.handlers.groups.checks import check_name, check_owner, outcome
from lakestream.kafka.handlers.groups.request_age import age_of_request
from lakestream.kafka.routing import LEADER_EPOCH
from lakestream.kafka.wire.codec import Message, Reply, Rows
from lakestream.kafka.wire.errors import Code

if TYPE_CHECKING:
    from lakestream.kafka.context import Context

_NO_OFFSET = Committed(-1)
_ENTRY_BYTES = 200  # What Python spends on one partition of an answer.

# For each topic of a request and each of its partitions: the log, or why there is none.
_Targets = list[list[int | Code]]
# Each topic's partitions, once and in order.
_Asked = dict[str, dict[int, None]]


def _log(
    catalog: Catalog, access: Access, operation: Operation, topic: str, partitions: Collection[int]
) -> list[int | Code]:
    stream = catalog.topics.get(topic)
    if not access.topic(operation, topic, stream):
        return [Code.TOPIC_AUTHORIZATION_FAILED] * len(partitions)
    logs = stream.log_ids if stream else ()
    return [logs[p] if 0 <= p < len(logs) else Code.UNKNOWN_TOPIC_OR_PARTITION for p in partitions]


async def _targets(context: "Context", topics: Sequence[Message], member: bool) -> _Targets:
    """Only a member has had the catalog refreshed for it, when it fetched its offsets.

    Anyone else may mean a topic that was recreated through another broker a moment ago.
    """

    def resolve() -> _Targets:
        catalog, access = context.engine.catalog.current, context.access
        return [
            _log(catalog, access, Operation.READ, t.name, [p.partition_index for p in t.partitions])
            for t in topics
        ]

    targets = resolve()
    if not member or any(Code.UNKNOWN_TOPIC_OR_PARTITION is t for row in targets for t in row):
        await context.engine.catalog.refresh()
        targets = resolve()
    return targets


def _codes(topics: Sequence[Message], targets: _Targets | None, code: Code) -> list[Reply]:
    """Partitions that have no code of their own get `code`."""
    rows = targets or [[code] * len(topic.partitions) for topic in topics]
    return [
        {
            "name": topic.name,
            "partitions": [
                {
                    "partition_index": partition.partition_index,
                    "error_code": target if isinstance(target, Code) else code,
                }
                for partition, target in zip(topic.partitions, row, strict=True)
            ],
        }
        for topic, row in zip(topics, rows, strict=True)
    ]


async def offset_commit(context: "Context", request: Message, version: int) -> Reply:
    access, name = context.access, request.group_id
    generation = request.generation_id_or_member_epoch
    claim = MemberIdentity(access, name, request.member_id, request.group_instance_id, generation)
    age, targets = age_of_request(context.socket), None
    with outcome() as result:
        check_name(access, Operation.READ, name)
        targets = await _targets(context, request.topics, member=generation >= 0)
        committed = {}
        for topic, row in zip(request.topics, targets, strict=True):
            for index, partition in enumerate(topic.partitions):
                metadata = partition.committed_metadata or ""
                if isinstance(row[index], Code):
                    continue
                if len(metadata.encode()) > MAX_METADATA_BYTES:
                    row[index] = Code.OFFSET_METADATA_TOO_LARGE
                    continue
                epoch = partition.committed_leader_epoch
                committed[row[index]] = Committed(partition.committed_offset, epoch, metadata)
        if committed:
            # A broker that serves only consumers must learn of a recovery too. Nothing waits here.
            context.engine.pairing.fence.prepare()
            retention = request.retention_time_ms if request.retention_time_ms > 0 else RETENTION_MS
            await context.groups.commit(
                Commit(claim, committed, retention, context.connection_id, age)
            )
    return {"topics": _codes(request.topics, targets, result.code)}


async def offset_fetch(context: "Context", request: Message, version: int) -> Reply:
    if version < 8:
        return await _fetch(context, request.group_id, request.topics)
    answers = []
    for name, topics in {group.group_id: group.topics for group in request.groups}.items():
        answer: Reply = {"error_code": Code.COORDINATOR_LOAD_IN_PROGRESS}
        # Bounds the answer. Clients ask again for the groups that are left with that code.
        if context.listing_hold.size < context.broker.limits.listing_bytes:
            answer = await _fetch(context, name, topics)
        answers.append({"group_id": name, **answer})
    return {"groups": answers}


async def _fetch(context: "Context", name: str, topics: Sequence[Message] | None) -> Reply:
    asked: _Asked = {}
    for topic in topics or ():
        asked.setdefault(topic.name, {}).update(dict.fromkeys(topic.partition_indexes))
    # Java before 3.9 and librdkafka hand COORDINATOR_NOT_AVAILABLE to the application.
    with outcome(Code.COORDINATOR_LOAD_IN_PROGRESS) as result:
        check_name(context.access, Operation.DESCRIBE, name)
        return {"topics": await _offsets(context, name, None if topics is None else asked)}
    # Version 1 has no error of its own, and some clients read only the partitions' in any version.
    failed = [
        {"name": topic_name, "partitions": [_entry(p, None, result.code) for p in partitions]}
        for topic_name, partitions in asked.items()
    ]
    return {"error_code": result.code, "topics": failed}


async def _offsets(context: "Context", name: str, asked: _Asked | None) -> list[Reply]:
    """Of the partitions that are asked for, or of all that have one."""
    access, engine, hold = context.access, context.engine, context.listing_hold
    # A stale catalog would say "no offset" for a new topic, and the consumer would reset.
    await engine.catalog.refresh()
    count = len(engine.catalog.current.by_log) if asked is None else sum(map(len, asked.values()))
    held = hold.size
    notes = min(count * MAX_METADATA_BYTES, MAX_GROUP_METADATA_BYTES)
    await context.reserve(count * _ENTRY_BYTES + notes)
    catalog = engine.catalog.current

    def logs_of(topic: str, partitions: Collection[int]) -> list[int | Code]:
        return _log(catalog, access, Operation.DESCRIBE, topic, partitions)

    def answer(topic: str, partitions: Collection[int]) -> Reply:
        def entry(target: tuple[int, int | Code]) -> Reply:
            partition, log = target
            if log is Code.TOPIC_AUTHORIZATION_FAILED:
                return _entry(partition, None, log)
            return _entry(partition, None if isinstance(log, Code) else committed.get(log))

        targets = list(zip(partitions, logs_of(topic, partitions), strict=True))
        return {"name": topic, "partitions": Rows(targets, entry)}

    wanted = None
    if asked is not None:
        logs = (log for topic in asked.items() for log in logs_of(*topic))
        wanted = [log for log in logs if not isinstance(log, Code)]
    try:
        owner, committed = await engine.metadata.read(offsets.fetch, name, wanted)
    finally:
        hold.resize(held)
    check_owner(access, Operation.DESCRIBE, name, owner)
    hold.charge(sum(_ENTRY_BYTES + len(each.metadata) for each in committed.values()))
    if asked is None:
        asked = _committed_partitions(catalog, access, committed)
    return [answer(*topic) for topic in asked.items()]


def _committed_partitions(
    catalog: Catalog, access: Access, committed: dict[int, Committed]
) -> _Asked:
    streams = {s.topic: s for log in committed if (s := catalog.by_log.get(log)) and s.topic}
    return {
        topic: dict.fromkeys(p for p, log in enumerate(stream.log_ids) if log in committed)
        for topic, stream in sorted(streams.items())
        if access.topic(Operation.DESCRIBE, topic, stream)
    }


def _entry(partition: int, committed: Committed | None, code: Code = Code.NONE) -> Reply:
    offset, leader_epoch, metadata = committed or _NO_OFFSET
    return {
        "partition_index": partition,
        "committed_offset": offset,
        # A later epoch is another cluster's. Java would wait for our Metadata to reach it.
        "committed_leader_epoch": leader_epoch if leader_epoch <= LEADER_EPOCH else -1,
        "metadata": metadata,
        "error_code": code,
    }


async def offset_delete(context: "Context", request: Message, version: int) -> Reply:
    access, name = context.access, request.group_id
    with outcome() as result:
        check_name(access, Operation.DELETE, name)
        targets = await _targets(context, request.topics, member=False)
        logs: dict[str, list[int]] = {}
        for topic, row in zip(request.topics, targets, strict=True):
            logs.setdefault(topic.name, []).extend(t for t in row if not isinstance(t, Code))
        in_use = await context.engine.metadata.write(
            offsets.delete, access, name, logs, watermark=False
        )
        for topic, row in zip(request.topics, targets, strict=True):
            if topic.name in in_use:
                row[:] = [t if isinstance(t, Code) else Code.GROUP_SUBSCRIBED_TO_TOPIC for t in row]
        return {"topics": _codes(request.topics, targets, Code.NONE)}
    return {"error_code": result.code}
