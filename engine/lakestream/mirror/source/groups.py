"""Reads a source's consumer groups as a tool does: it joins none, and commits nothing."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from lakestream.groups import embedded
from lakestream.groups.offsets import Committed
from lakestream.kafka.wire.errors import Code
from lakestream.mirror.source.cluster import SourceCluster, TopicPartition
from lakestream.mirror.source.connection import Address, Connection
from lakestream.mirror.source.errors import SourceError, code_name

# A group whose consumers choose their own partitions has no protocol type.
_WITH_OFFSETS = ("", embedded.PROTOCOL_TYPE, "streams")


class GroupOffsets(NamedTuple):
    """A group's committed offsets, and the topics in which some could not be read just now."""

    committed: dict[TopicPartition, Committed]
    unsettled: set[str]


async def list_groups(
    cluster: SourceCluster, brokers: list[Address], chosen: Callable[[str], bool]
) -> tuple[dict[str, Connection], list[str]]:
    """Returns each group's coordinator, and why some brokers' groups are not among them."""
    found: dict[str, Connection] = {}
    problems = []

    async def ask(connection: Connection) -> None:
        try:
            answer = await connection.call("ListGroups")
        except SourceError as error:
            problems.append(str(error))
            return
        if answer.error_code:
            problems.append(f"the source does not list its groups: {code_name(answer.error_code)}")
        for group in answer.groups:
            if group.protocol_type in _WITH_OFFSETS and chosen(group.group_id):
                found[group.group_id] = connection

    await asyncio.gather(*(ask(cluster.connection(address)) for address in brokers))
    return found, problems


async def offsets_of(coordinator: Connection, group: str) -> GroupOffsets:
    """Leaves the source's leader epochs out: a Java consumer would wait for ours to reach them."""
    answer = await coordinator.call("OffsetFetch", group_id=group, topics=None, require_stable=True)
    if answer.error_code not in (Code.NONE, Code.GROUP_ID_NOT_FOUND):
        raise _refused(group, answer.error_code)
    found = GroupOffsets({}, set())
    for topic in answer.topics:
        for part in topic.partitions:
            if part.error_code:
                found.unsettled.add(topic.name)
            elif part.committed_offset >= 0:
                committed = Committed(part.committed_offset, -1, part.metadata or "")
                found.committed[topic.name, part.partition_index] = committed
    return found


async def topics_in_use(coordinator: Connection, group: str) -> set[str] | None:
    """The topics that the group's members read, or None if it has members that do not say."""
    [described] = (await coordinator.call("DescribeGroups", groups=[group])).groups
    if described.error_code not in (Code.NONE, Code.GROUP_ID_NOT_FOUND):
        raise _refused(group, described.error_code)
    if described.members:
        try:
            return {t for m in described.members for t in embedded.read_topics(m.member_metadata)}
        except ValueError:
            return None  # As during a rebalance.
    if await coordinator.version("ConsumerGroupDescribe") is None:
        return set()
    [described] = (await coordinator.call("ConsumerGroupDescribe", group_ids=[group])).groups
    if described.error_code == Code.TOPIC_AUTHORIZATION_FAILED:
        return None  # It has members, and they also read a topic that the mirror may not see.
    if described.error_code not in (Code.NONE, Code.GROUP_ID_NOT_FOUND, Code.UNSUPPORTED_VERSION):
        raise _refused(group, described.error_code)
    members = described.members
    assigned = {each.topic_name for m in members for each in m.assignment.topic_partitions}
    return assigned.union(*(member.subscribed_topic_names for member in members))


def _refused(group: str, code: int) -> SourceError:
    return SourceError(f"the source answers {code_name(code)} for group {group}")
