"""Handles OffsetCommit, OffsetFetch and OffsetDelete. Each checks the group and every topic."""

import asyncio
from collections.abc import Collection, Mapping, Sequence

from lakestream.api.topics import topic_id_bytes
from lakestream.groups import offsets
from lakestream.groups.classic import GroupError, GroupErrorCode
from lakestream.groups.offsets import Commit, Committed, MemberIdentity
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.groups.checks import check_name, outcome
from lakestream.kafka.handlers.groups.request_age import age_of_request
from lakestream.kafka.handlers.topic_view import TopicKey, TopicView, cached_view
from lakestream.kafka.routing import LEADER_EPOCH
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError

_NO_OFFSET = Committed(-1)
_ENTRY_BYTES = 200  # Bytes that Python spends on one partition of a response.
_FIRST_WITH_EPOCHS, _FIRST_WITH_TOPIC_IDS = 9, 10  # Versions of OffsetCommit and OffsetFetch.
_UNKNOWN = Code.UNKNOWN_TOPIC_OR_PARTITION, Code.UNKNOWN_TOPIC_ID

# For each topic of a request and each of its partitions: the log id, or why there is none.
_Targets = list[list[int | Code]]
_Asked = dict[TopicKey, dict[int, None]]  # Each topic's partitions, as an ordered set.


def _key(topic: Message, by_id: bool) -> TopicKey:
    key: TopicKey = topic.topic_id if by_id else topic.name
    return key


def _named(key: TopicKey) -> Response:
    return {"name" if isinstance(key, str) else "topic_id": key}


def _logs(view: TopicView, topic: TopicKey, partitions: Collection[int]) -> list[int | Code]:
    try:
        logs = view.stream(topic).log_ids
    except KafkaError as error:
        return [error.code] * len(partitions)
    return [logs[p] if 0 <= p < len(logs) else Code.UNKNOWN_TOPIC_OR_PARTITION for p in partitions]


async def _targets(
    context: Context, topics: Sequence[Message], member: bool, by_id: bool = False
) -> _Targets:
    """Resolves the partitions of a request, and refreshes the catalog where it may be stale.

    For a member it was refreshed when that fetched its offsets. Anyone else may mean a topic that
    was recreated through another broker a moment ago.
    """

    def resolve() -> _Targets:
        view = cached_view(context)
        return [
            _logs(view, _key(t, by_id), [p.partition_index for p in t.partitions]) for t in topics
        ]

    targets = resolve()
    if not member or any(t is code for row in targets for t in row for code in _UNKNOWN):
        await context.broker.catalog.refresh()
        targets = resolve()
    return targets


def _codes(
    topics: Sequence[Message], targets: _Targets | None, code: Code, by_id: bool = False
) -> list[Response]:
    """Builds a response's topics. A partition that has no error code of its own gets `code`."""
    rows = targets or [[code] * len(topic.partitions) for topic in topics]

    def entry(partition: Message, target: int | Code) -> Response:
        error_code = target if isinstance(target, Code) else code
        return {"partition_index": partition.partition_index, "error_code": error_code}

    return [
        {**_named(_key(topic, by_id)), "partitions": list(map(entry, topic.partitions, row))}
        for topic, row in zip(topics, rows, strict=True)
    ]


async def commit(
    context: Context, request: Message, version: int
) -> asyncio.Future[Response | None]:
    """Returns once the commit has its place in line, so that the next can share its transaction.

    A consumer may commit after each record without waiting, and its heartbeats queue behind that.
    """
    access, name = context.access, request.group_id
    generation = request.generation_id_or_member_epoch
    who = request.member_id, request.group_instance_id, generation
    identity = MemberIdentity(access, name, *who, is_classic=version < _FIRST_WITH_EPOCHS)
    by_id = version >= _FIRST_WITH_TOPIC_IDS
    age, targets, sent = age_of_request(context.client.socket), None, None
    with outcome() as result:
        check_name(access, name)
        targets = await _targets(context, request.topics, generation >= 0, by_id)
        committed = {}
        for topic, row in zip(request.topics, targets, strict=True):
            for index, (part, log) in enumerate(zip(topic.partitions, row, strict=True)):
                metadata, epoch = part.committed_metadata or "", part.committed_leader_epoch
                if isinstance(log, Code):
                    continue
                if len(metadata.encode()) > offsets.MAX_METADATA_BYTES:
                    row[index] = Code.OFFSET_METADATA_TOO_LARGE
                else:
                    committed[log] = Committed(part.committed_offset, epoch, metadata)
        if committed:
            retention = request.retention_time_ms  # Only v2 to v4 can set it.
            retention = retention if retention > 0 else offsets.RETENTION_MS
            sent = Commit(identity, committed, retention, context.client.connection_id, age)

    async def store() -> Response | None:
        with outcome() as stored:
            if sent:
                await context.broker.groups.commit(sent)
        code = result.code or stored.code
        if code is Code.GROUP_ID_NOT_FOUND and version < _FIRST_WITH_EPOCHS:
            code = Code.ILLEGAL_GENERATION
        return {"topics": _codes(request.topics, targets, code, by_id)}

    response = asyncio.create_task(store())  # Tasks start in this order.
    # Commits that wait for a slow store must leave memory for heartbeats and fetches.
    budgets = context.broker.budgets.small_request, context.broker.budgets.request
    if any(budget.used > budget.limit // 2 for budget in budgets):
        await response
    return response


async def fetch(context: Context, request: Message, version: int) -> Response:
    if version < 8:  # From v8 on, a request names many groups (KIP-709).
        return await _fetch_group(
            context, request.group_id, request, version, request.require_stable
        )
    responses = []
    for name, group in {group.group_id: group for group in request.groups}.items():
        response: Response = {"error_code": Code.COORDINATOR_LOAD_IN_PROGRESS}
        # Bounds the response. Clients ask again for the groups that are left with that code.
        if context.client.listing_reservation.size < context.broker.limits.listing_bytes:
            response = await _fetch_group(context, name, group, version, request.require_stable)
        responses.append({"group_id": name, **response})
    return {"groups": responses}


async def _fetch_group(
    context: Context, name: str, group: Message, version: int, stable: bool
) -> Response:
    topics, by_id = group.topics, version >= _FIRST_WITH_TOPIC_IDS
    asked: _Asked = {}
    for topic in topics or ():
        asked.setdefault(_key(topic, by_id), {}).update(dict.fromkeys(topic.partition_indexes))
    # Java before 3.9 and librdkafka hand COORDINATOR_NOT_AVAILABLE to the application.
    with outcome(Code.COORDINATOR_LOAD_IN_PROGRESS) as result:
        check_name(context.access, name)
        if version >= _FIRST_WITH_EPOCHS and (
            group.member_id is not None or group.member_epoch >= 0
        ):
            who = group.member_id or "", None, group.member_epoch
            await context.broker.groups.check_fetch(MemberIdentity(context.access, name, *who))
        return {
            "topics": await _offsets(
                context, name, None if topics is None else asked, by_id, stable
            )
        }
    # v1 has no top-level error code, and some clients read only the partitions' in any version.
    failed = [
        {**_named(key), "partitions": [_entry(p, None, result.code) for p in partitions]}
        for key, partitions in asked.items()
    ]
    return {"error_code": result.code, "topics": failed}


async def _offsets(
    context: Context, name: str, asked: _Asked | None, by_id: bool, stable: bool
) -> list[Response]:
    """Reads the offsets of the partitions that are asked for, or of all that have one."""
    access, broker, reservation = context.access, context.broker, context.client.listing_reservation
    # A stale catalog would say "no offset" for a new topic, and the consumer would reset.
    await broker.catalog.refresh()
    count = len(broker.catalog.current.by_log) if asked is None else sum(map(len, asked.values()))
    reserved_before = reservation.size
    metadata_bytes = min(count * offsets.MAX_METADATA_BYTES, offsets.MAX_GROUP_METADATA_BYTES)
    await context.client.reserve(count * _ENTRY_BYTES + metadata_bytes)
    view = TopicView(broker.catalog.current, access)
    wanted = None
    if asked is not None:
        logs = (log for topic in asked.items() for log in _logs(view, *topic))
        wanted = [log for log in logs if not isinstance(log, Code)]
    unstable: Collection[int] = ()
    try:
        if stable:  # KIP-447
            _, committed, unstable = await broker.transactions.stable_offsets(access, name, wanted)
        else:
            committed = await broker.groups.fetch_offsets(access, name, wanted)
    finally:
        reservation.resize(reserved_before)
    reservation.charge(sum(_ENTRY_BYTES + len(each.metadata) for each in committed.values()))
    if stable or asked is not None:  # Any other request is a tool's, and moves no consumer.
        unstable = {*unstable, *await _not_yet_copied(context, committed, stable)}

    def entry(target: tuple[int, int | Code]) -> Response:
        partition, log = target
        if log is Code.TOPIC_AUTHORIZATION_FAILED or log is Code.UNKNOWN_TOPIC_ID:
            return _entry(partition, None, log)
        if not isinstance(log, Code) and log in unstable:
            return _entry(partition, None, Code.UNSTABLE_OFFSET_COMMIT)
        return _entry(partition, None if isinstance(log, Code) else committed.get(log))

    def described(topic: TopicKey, partitions: Collection[int]) -> Response:
        targets = list(zip(partitions, _logs(view, topic, partitions), strict=True))
        return {**_named(topic), "partitions": LazyArray(targets, entry)}

    if asked is None:
        by_log = view.catalog.by_log
        streams = {s.topic: s for log in committed if (s := by_log.get(log)) and s.topic}
        asked = {
            topic_id_bytes(stream.id) if by_id else topic: dict.fromkeys(
                p for p, log in enumerate(stream.log_ids) if log in committed
            )
            for topic, stream in sorted(streams.items())
            if access.topic(topic, stream)
        }
    return [described(*topic) for topic in asked.items()]


async def _not_yet_copied(
    context: Context, committed: Mapping[int, Committed], stable: bool
) -> list[int]:
    """The mirrored logs that end before the group's offset. A consumer would reset, and skip."""
    streams = context.broker.catalog.current.by_log
    mirrored = [log for log in committed if log in streams and streams[log].is_mirroring]
    bounds = await context.broker.reader.bounds(mirrored) if mirrored else {}
    ahead = [log for log, each in bounds.items() if committed[log].offset > each.end]
    if ahead and not stable:  # Its client may not know the code for a single partition.
        raise GroupError(GroupErrorCode.COORDINATOR_LOAD_IN_PROGRESS)
    return ahead


def _entry(partition: int, committed: Committed | None, code: Code = Code.NONE) -> Response:
    offset, leader_epoch, metadata = committed or _NO_OFFSET
    return {
        "partition_index": partition,
        "committed_offset": offset,
        # A later epoch is another cluster's. Java would wait for our Metadata to reach it.
        "committed_leader_epoch": leader_epoch if leader_epoch <= LEADER_EPOCH else -1,
        "metadata": metadata,
        "error_code": code,
    }


async def delete(context: Context, request: Message, version: int) -> Response:
    access, name = context.access, request.group_id
    with outcome() as result:
        check_name(access, name)
        targets = await _targets(context, request.topics, member=False)
        logs: dict[str, list[int]] = {}
        for topic, row in zip(request.topics, targets, strict=True):
            logs.setdefault(topic.name, []).extend(t for t in row if not isinstance(t, Code))
        in_use = await context.broker.groups.delete_offsets(access, name, logs)
        for topic, row in zip(request.topics, targets, strict=True):
            if topic.name in in_use:
                row[:] = [t if isinstance(t, Code) else Code.GROUP_SUBSCRIBED_TO_TOPIC for t in row]
        return {"topics": _codes(request.topics, targets, Code.NONE)}
    return {"error_code": result.code}
