"""Resolves the topics that a request names to streams and logs, and checks access as it does."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lakestream.api.catalog import Catalog
from lakestream.api.errors import StoreUnavailable
from lakestream.api.streams import Stream
from lakestream.api.topics import topic_id_text
from lakestream.api.users import Operation
from lakestream.auth.acl import BoundAccess
from lakestream.kafka.context import Context
from lakestream.kafka.wire.errors import Code, KafkaError, StaleCatalog

FIRST_WITH_TOPIC_IDS = 13  # From this version on, Produce and Fetch name topics by id (KIP-516).
_REFRESH_SECONDS = 10

TopicKey = str | bytes  # A topic's name, or the 16 bytes of its id.


class TopicView(NamedTuple):
    """The catalog as one request may use it. It gives out no stream that the request may not."""

    catalog: Catalog
    access: BoundAccess
    stale: bool = False  # It could not be refreshed, so a topic that it lacks may exist.

    def stream(self, key: TopicKey) -> Stream:
        """Returns the topic's stream, or raises a `KafkaError` that reveals no hidden topic.

        A denial by name is the same whether or not the topic exists. The id of a topic that the
        caller may not describe is reported as unknown.
        """
        stream = self._find(key)
        if stream and self.access.topic(stream.topic or "", stream):
            return stream
        if isinstance(key, str):
            self.require(key, stream)
            raise self._unknown(f"topic {key[:260]!r} does not exist")
        if stream and Operation.DESCRIBE in self.access.topic_operations(stream):
            self.require(stream.topic or "", stream)
        raise self._unknown("there is no topic with this id", Code.UNKNOWN_TOPIC_ID)

    def require(self, name: str, stream: Stream | None) -> None:
        if not self.access.topic(name, stream):
            message = f"no rule allows {self.access.acl.topic} on topic {name[:260]!r}"
            raise KafkaError(Code.TOPIC_AUTHORIZATION_FAILED, message)

    def partition(self, key: TopicKey, index: int) -> tuple[Stream, int]:
        """Returns the topic's stream, and the partition's log id."""
        stream = self.stream(key)
        if not 0 <= index < len(stream.log_ids):
            raise self._unknown(f"topic {stream.topic} has no partition {index}")
        return stream, stream.log_ids[index]

    def partition_count(self, key: TopicKey) -> int:
        """Counts without an access check, so it is for the broker's own use only."""
        return len(stream.log_ids) if (stream := self._find(key)) else 0

    def visible(self) -> list[Stream]:
        return [each for name, each in self.catalog.topics.items() if self.access.topic(name, each)]

    def _find(self, key: TopicKey) -> Stream | None:
        if isinstance(key, str):
            return self.catalog.topics.get(key)
        stream = self.catalog.by_id.get(topic_id_text(key))
        return stream if stream and stream.topic else None

    def _unknown(self, message: str, code: Code = Code.UNKNOWN_TOPIC_OR_PARTITION) -> KafkaError:
        return StaleCatalog() if self.stale else KafkaError(code, message)


def cached_view(context: Context, stale: bool = False) -> TopicView:
    return TopicView(context.broker.catalog.current, context.access, stale)


async def fresh_view(context: Context) -> TopicView:
    """Shows every edit that any broker has acknowledged or, in an outage, what this one knows."""
    if not context.broker.monitor.outage:
        with contextlib.suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                return TopicView(await context.broker.catalog.refresh(), context.access)
    return cached_view(context, stale=True)


async def reserved_view(context: Context, response_bytes: Callable[[TopicView], int]) -> TopicView:
    """Returns a fresh view, once memory is reserved for the response that is made from it."""
    view = await fresh_view(context)
    size, stale = response_bytes(view), view.stale
    del view  # Requests that wait must not each keep another snapshot alive.
    await context.client.reserve(size)
    return cached_view(context, stale)


async def view_of(context: Context, wanted: Iterable[tuple[TopicKey, Sequence[int]]]) -> TopicView:
    """Returns the cached view, or a fresh one if that lacks one of the topics or partitions."""
    view = cached_view(context)
    for key, indexes in wanted:
        count = view.partition_count(key)
        if not count or max(indexes, default=0) >= count:
            return await fresh_view(context)
    return view
