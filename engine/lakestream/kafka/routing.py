"""Chooses the broker that a client is sent to, for a partition or a group.

Any broker serves any request. A leader is named only so that the readers and writers of a
partition meet at one cache.
"""

import hashlib
import re
import threading
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache, cached

# Clients accept a new leader at an equal epoch, so it never has to change.
LEADER_EPOCH = 0
EXTERNAL_NODE_ID = 0  # The one node that every broker is on its external port.

_ZONE = re.compile(r"zone_id=([^,;\s]+)")


class Node(NamedTuple):
    """A broker as Metadata shows it. Its rack is its zone."""

    id: int
    host: str
    port: int
    rack: str | None = None


def zone_of(client_id: str) -> str | None:
    found = _ZONE.search(client_id)
    return found[1] if found else None


def in_zone(nodes: Sequence[Node], zone: str | None) -> Sequence[Node]:
    """Returns the zone's brokers, or all of them when it has none."""
    return [node for node in nodes if zone and node.rack == zone] or nodes


def choose(key: str, node_ids: Sequence[int]) -> int:
    """Picks by rendezvous hashing, so when a broker comes or goes only its own keys move."""
    if len(node_ids) == 1:
        return node_ids[0]
    return max(node_ids, key=lambda node: hashlib.blake2s(f"{node}/{key}".encode()).digest())


# The cache counts partitions, since topics of any size come and go.
@cached(LRUCache(2**20, lambda leaders: len(leaders) + 40), lock=threading.Lock())
def leaders(topic_id: str, partitions: int, node_ids: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(choose(f"{topic_id}/{index}", node_ids) for index in range(partitions))
