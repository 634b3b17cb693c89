"""Defines what members of the consumer protocol subscribe to, and the topics that this means.

Field names are stored.
"""

import hashlib
from collections.abc import Sequence
from typing import Protocol

import msgspec

_ENTRY_BYTES = 20  # What a name or a topic id costs in a stored subscription, besides its text.


class Topic(msgspec.Struct, frozen=True):
    """One incarnation of a topic. Its partitions only grow in number."""

    id: bytes
    name: str
    logs: tuple[int, ...]  # A group knows each partition by its log id.


class TopicSource(Protocol):
    """The topics that one user may describe, as of one version of the catalog."""

    user: str
    version: int

    def find(self, names: Sequence[str], pattern: str) -> list[Topic]:
        """Returns the topics that are named or that match, in name order."""


class Subscription(msgspec.Struct, frozen=True):
    """Names and a pattern, with the topics that they meant to one user at one catalog version.

    The members of one user that ask for the same share it, so a new topic rebalances them once.
    """

    names: tuple[str, ...] = ()
    pattern: str = ""
    topics: tuple[bytes, ...] = ()
    version: int = -1
    digest: int = 0  # Changes with the user, the topics and their numbers of partitions.
    size: int = 0

    def asks_the_same(self, other: "Subscription") -> bool:
        return (self.names, self.pattern, self.topics) == (other.names, other.pattern, other.topics)


def key_of(source: TopicSource, names: Sequence[str], pattern: str) -> int:
    """Identifies a subscription within its group, whatever topics it means."""
    return _hash(source.user, names, pattern)


def resolve(
    source: TopicSource, names: tuple[str, ...], pattern: str
) -> tuple[Subscription, list[Topic]]:
    topics = source.find(names, pattern)
    ids = tuple(topic.id for topic in topics)
    digest = _hash(source.user, names, pattern, ids, [len(topic.logs) for topic in topics])
    size = len(pattern) + sum(map(len, names)) + _ENTRY_BYTES * (len(names) + len(ids))
    return Subscription(names, pattern, ids, source.version, digest, size), topics


def _hash(*values: object) -> int:
    digest = hashlib.blake2b(msgspec.msgpack.encode(values), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
