"""Asks a source cluster about its topics: their leaders, offsets and configs."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lakestream.api.mirrors import Mirror
from lakestream.api.topics import topic_id_text
from lakestream.kafka.wire.codec import Message
from lakestream.kafka.wire.errors import Code
from lakestream.mirror.source.connection import Address, Connection
from lakestream.mirror.source.errors import SourceError, topic_problem
from lakestream.mirror.source.secrets import read_secrets

EARLIEST, LATEST = -2, -1
_TOPIC, _SET_ON_TOPIC = 2, 1  # A resource type, and a source of a config.
_CONFIGS_AT_ONCE = 200
_FIRST_WITH_TRUE_EPOCHS = (
    9  # Of Metadata. Older brokers may give a stale one, which Java ignores too.
)

TopicPartition = tuple[str, int]


class PartitionLeader(NamedTuple):
    """The broker that leads a partition, if one does, and its leader epoch or -1."""

    address: Address | None
    epoch: int


class SourceTopic(NamedTuple):
    """A topic as the source describes it."""

    id: str  # Empty before Kafka 2.8.
    leaders: tuple[PartitionLeader, ...]  # In partition order.
    problem: str = ""


class Layout(NamedTuple):
    """What one Metadata response says."""

    cluster_id: str
    brokers: list[Address]
    topics: dict[str, SourceTopic]


class SourceConfig(NamedTuple):
    """The configs that are in force for a topic, and which of them are set on the topic itself."""

    values: dict[str, str]
    own: frozenset[str]


class SourceCluster:
    """A connection to each broker of the source that has been needed."""

    def __init__(self, mirror: Mirror, secrets: Path | None) -> None:
        self._source = mirror.source
        self._secrets = partial(read_secrets, secrets, mirror, of_registry=False)
        self._connections: dict[Address, Connection] = {}
        self._candidates = mirror.source.addresses  # The one that answered last comes first.

    def connection(self, address: Address) -> Connection:
        if address not in self._connections:
            self._connections[address] = Connection(address, self._source, self._secrets)
        return self._connections[address]

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    async def layout(self, names: Collection[str] | None) -> Layout:
        """Describes the named topics, or all that the mirror's user may see."""
        topics = None if names is None else [{"name": name} for name in names]
        found = await self._ask_any("Metadata", topics=topics, allow_auto_topic_creation=False)
        brokers = {broker.node_id: (broker.host, broker.port) for broker in found.brokers}
        known = [*self._candidates[:1], *self._source.addresses, *brokers.values()]
        self._candidates = list(dict.fromkeys(known))
        version = await self.connection(known[0]).version("Metadata") or 0
        has_epochs = version >= _FIRST_WITH_TRUE_EPOCHS
        described = {topic.name: _topic(topic, brokers, has_epochs) for topic in found.topics}
        return Layout(found.cluster_id or "", list(brokers.values()), described)

    async def offsets(
        self, leaders: Mapping[TopicPartition, PartitionLeader], which: int, committed: bool = False
    ) -> dict[TopicPartition, int | str]:
        """Returns each partition's `EARLIEST` or `LATEST` offset, or why it is not known."""
        found: dict[TopicPartition, int | str] = dict.fromkeys(
            leaders, topic_problem(Code.LEADER_NOT_AVAILABLE, "")
        )
        by_broker: dict[Address, list[TopicPartition]] = defaultdict(list)
        for partition, leader in leaders.items():
            if leader.address:
                by_broker[leader.address].append(partition)

        async def ask(address: Address, partitions: list[TopicPartition]) -> None:
            asked = ((t, {"partition_index": p, "timestamp": which}) for t, p in partitions)
            try:
                answer = await self.connection(address).call(
                    "ListOffsets",
                    replica_id=-1,
                    isolation_level=int(committed),
                    topics=by_topic("name", asked),
                )
            except SourceError as error:
                found.update(dict.fromkeys(partitions, str(error)))
                return
            for topic in answer.topics:
                for part in topic.partitions:
                    problem = part.error_code and topic_problem(part.error_code, "Describe")
                    found[topic.name, part.partition_index] = problem or part.offset

        await asyncio.gather(*(ask(*each) for each in by_broker.items()))
        return found

    async def configs(self, names: list[str]) -> dict[str, SourceConfig | str]:
        """Returns each topic's configs, or why they are not known."""
        found: dict[str, SourceConfig | str] = {}
        for at in range(0, len(names), _CONFIGS_AT_ONCE):
            resources = [
                {"resource_type": _TOPIC, "resource_name": name, "configuration_keys": None}
                for name in names[at : at + _CONFIGS_AT_ONCE]
            ]
            for each in (await self._ask_any("DescribeConfigs", resources=resources)).results:
                values = {c.name: c.value for c in each.configs if c.value is not None}
                own = frozenset(c.name for c in each.configs if c.config_source == _SET_ON_TOPIC)
                problem = each.error_code and topic_problem(each.error_code, "DescribeConfigs")
                found[each.resource_name] = problem or SourceConfig(values, own)
        return found

    async def _ask_any(self, api: str, **fields: Any) -> Message:
        failures = []
        for address in self._candidates:
            try:
                answer = await self.connection(address).call(api, **fields)
            except SourceError as error:
                failures.append(error)
            else:
                self._candidates = list(dict.fromkeys([address, *self._candidates]))
                return answer
        raise failures[0]


def by_topic(field: str, parts: Iterable[tuple[object, object]]) -> list[dict[str, object]]:
    """Groups a request's partitions under their topics, which `field` names."""
    grouped = defaultdict(list)
    for topic, part in parts:
        grouped[topic].append(part)
    return [{field: topic, "partitions": partitions} for topic, partitions in grouped.items()]


def _topic(topic: Message, brokers: Mapping[int, Address], has_epochs: bool) -> SourceTopic:
    if topic.error_code or not topic.partitions:
        code = topic.error_code or Code.LEADER_NOT_AVAILABLE
        return SourceTopic("", (), topic_problem(code, "Describe"))
    known = {
        part.partition_index: PartitionLeader(
            brokers.get(part.leader_id), part.leader_epoch if has_epochs else -1
        )
        for part in topic.partitions
    }
    leaders = tuple(known.get(index, PartitionLeader(None, -1)) for index in range(len(known)))
    return SourceTopic(topic_id_text(topic.topic_id) if any(topic.topic_id) else "", leaders)
