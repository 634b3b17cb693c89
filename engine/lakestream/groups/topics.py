"""Finds the topics of a subscription in the catalog, and notices when they have changed."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from cachetools import LRUCache

from lakestream.api.access import Access
from lakestream.api.catalog import Catalog
from lakestream.api.topics import topic_id_bytes
from lakestream.api.units import MIB
from lakestream.api.users import Operation
from lakestream.groups import patterns
from lakestream.groups.classic import GroupError, GroupErrorCode
from lakestream.groups.subscriptions import Subscription, Topic, resolve

_REMEMBERED_BYTES = 16 * MIB


class Unmatched(GroupError):
    """Refuses a step until `CatalogTopics.match` has run, which is too slow for a transaction."""

    def __init__(self, pattern: str) -> None:
        super().__init__(GroupErrorCode.COORDINATOR_LOAD_IN_PROGRESS)
        self.pattern = pattern


class CatalogTopics:
    """A `TopicSource` for one request. It shows only topics that the caller may describe."""

    def __init__(self, catalog: Catalog, access: Access) -> None:
        self._catalog, self._access = catalog, access
        self.user = access.user.name if access.user else ""
        self.namespace, self.version = access.namespace, catalog.version
        self._matches: dict[str, list[str]] = {"": []}

    def unrestricted(self) -> "CatalogTopics":
        return CatalogTopics(self._catalog, Access(self.namespace))

    def match(self, pattern: str) -> None:
        visible = [name for name in self._catalog.topics if self._shows(name)]
        self._matches[pattern] = patterns.matching(pattern, visible)

    def find(self, names: Sequence[str], pattern: str) -> list[Topic]:
        if pattern not in self._matches:
            raise Unmatched(pattern)
        found = sorted({*filter(self._shows, names), *self._matches[pattern]})
        streams = ((name, self._catalog.topics[name]) for name in found)
        return [Topic(topic_id_bytes(each.id), name, each.log_ids) for name, each in streams]

    def _shows(self, name: str) -> bool:
        stream = self._catalog.topics.get(name)
        return stream is not None and self._access.topic(Operation.DESCRIBE, name, stream)


class SubscriptionWatch:
    """Remembers the subscriptions that a broker has served, to check them without the store."""

    def __init__(self) -> None:
        self._known: LRUCache[int, Subscription] = LRUCache(_REMEMBERED_BYTES, _memory_of)
        # By namespace, so that its patterns take one thread at most, and delay no other's.
        self._matching: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def remember(self, subscription: Subscription) -> None:
        if _memory_of(subscription) <= _REMEMBERED_BYTES:
            self._known[subscription.digest] = subscription

    async def match(self, source: CatalogTopics, pattern: str) -> None:
        async with self._matching[source.namespace]:
            await asyncio.to_thread(source.match, pattern)

    async def is_current(self, digest: int, source: CatalogTopics) -> bool:
        """Whether the subscription with this digest is known, and still means the same topics."""
        known = self._known.get(digest)
        if known is None or known.version >= source.version:
            return known is not None
        if known.pattern:
            async with self._matching[source.namespace]:
                # Another member with this subscription may have had its turn meanwhile.
                if (latest := self._known.get(digest)) is not known:
                    return latest is not None and latest.version >= source.version
                await asyncio.to_thread(source.match, known.pattern)
        if resolve(source, known.names, known.pattern)[0].digest != digest:
            self._known.pop(digest, None)
            return False
        self.remember(msgspec.structs.replace(known, version=source.version))
        return True


def _memory_of(subscription: Subscription) -> int:
    return 500 + 3 * subscription.size
