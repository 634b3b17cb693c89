"""From the topics that a request names to streams and logs, if the caller may use them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lakestream.api.access import Access
from lakestream.api.catalog import Catalog
from lakestream.api.errors import StoreUnavailable
from lakestream.api.streams import Stream
from lakestream.api.topics import topic_id_text
from lakestream.api.users import Operation
from lakestream.kafka.context import Context
from lakestream.kafka.wire.errors import Code, KafkaError, StaleCatalog

_REFRESH_SECONDS = 10
# Bits of Kafka's `authorized_operations`. Its DescribeConfigs and AlterConfigs follow ours.
_OPERATION_BITS = {
    Operation.READ: 1 << 3,
    Operation.WRITE: 1 << 4,
    Operation.CREATE: 1 << 5,
    Operation.DELETE: 1 << 6,
    Operation.ALTER: 1 << 7 | 1 << 11,
    Operation.DESCRIBE: 1 << 8 | 1 << 10,
}

# A topic's name, or the 16 bytes of its id.
TopicKey = str | bytes


class View(NamedTuple):
    """The catalog as one caller may see it."""

    catalog: Catalog
    access: Access
    stale: bool = False  # It could not be refreshed, so a topic that it lacks may exist.

    def find(self, key: TopicKey) -> Stream | None:
        """Without an access check."""
        if isinstance(key, str):
            return self.catalog.topics.get(key)
        stream = self.catalog.by_id.get(topic_id_text(key))
        return stream if stream and stream.topic else None

    def may(self, operation: Operation, stream: Stream) -> bool:
        return self.access.topic(operation, stream.topic or "", stream)

    def stream(self, operation: Operation, key: TopicKey) -> Stream:
        """A refusal by name is the same whether or not the topic exists. An id reveals nothing."""
        stream = self.find(key)
        if isinstance(key, str):
            self.require(operation, key, stream)
        elif stream and self.may(Operation.DESCRIBE, stream):
            self.require(operation, stream.topic or "", stream)
        else:
            raise self._unknown("there is no topic with this id", Code.UNKNOWN_TOPIC_ID)
        if stream is None:
            raise self._unknown(f"topic {key[:260]!r} does not exist")
        return stream

    def require(self, operation: Operation, name: str, stream: Stream | None) -> None:
        if not self.access.topic(operation, name, stream):
            message = f"no rule allows {operation} on topic {name[:260]!r}"
            raise KafkaError(Code.TOPIC_AUTHORIZATION_FAILED, message)

    def partition(self, operation: Operation, key: TopicKey, index: int) -> tuple[Stream, int]:
        """The topic's stream, and the partition's log id."""
        stream = self.stream(operation, key)
        if not 0 <= index < len(stream.log_ids):
            raise self._unknown(f"topic {stream.topic} has no partition {index}")
        return stream, stream.log_ids[index]

    def visible(self) -> list[Stream]:
        return [each for each in self.catalog.topics.values() if self.may(Operation.DESCRIBE, each)]

    def operations(self, stream: Stream) -> int:
        return sum(bits for each, bits in _OPERATION_BITS.items() if self.may(each, stream))

    def _unknown(self, message: str, code: Code = Code.UNKNOWN_TOPIC_OR_PARTITION) -> KafkaError:
        return StaleCatalog() if self.stale else KafkaError(code, message)


async def fresh_view(context: Context) -> View:
    """Shows what any broker has acknowledged or, in an outage, what this one last knew."""
    catalog = context.engine.catalog
    if not context.engine.monitor.outage:
        with contextlib.suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                return View(await catalog.refresh(), context.access)
    return View(catalog.current, context.access, stale=True)


async def view_with_room(context: Context, answer_bytes: Callable[[View], int]) -> View:
    """A fresh view, once there is memory for the answer that will be made from it."""
    view = await fresh_view(context)
    size, stale = answer_bytes(view), view.stale
    del view  # Waiters must not each keep another snapshot alive.
    await context.reserve(size)
    return View(context.engine.catalog.current, context.access, stale)


async def view_of(context: Context, wanted: Iterable[tuple[TopicKey, Sequence[int]]]) -> View:
    """The cached catalog, unless it lacks one of the topics or partitions."""
    view = View(context.engine.catalog.current, context.access)
    for key, indexes in wanted:
        stream = view.find(key)
        if stream is None or max(indexes, default=0) >= len(stream.log_ids):
            return await fresh_view(context)
    return view
