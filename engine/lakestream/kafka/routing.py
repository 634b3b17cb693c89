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


def zone_of(client_id: str, nodes: Sequence[Node]) -> str | None:
    """Returns the zone that the id names, if it has brokers.

    Streams and Connect append to the id, as in `-StreamThread-1-consumer`. Zones have dashes too,
    so only the known zones tell where the name ends.
    """
    if (found := _ZONE.search(client_id)) is None:
        return None
    named = (n.rack for n in nodes if n.rack and f"{found[1]}-".startswith(f"{n.rack}-"))
    return max(named, key=len, default=None)


def by_zone(nodes: Sequence[Node]) -> tuple[tuple[int, ...], ...]:
    """Groups the brokers' ids by zone. Brokers without a zone are one more group."""
    zones: dict[str | None, list[int]] = {}
    for node in nodes:
        zones.setdefault(node.rack or None, []).append(node.id)
    return tuple(map(tuple, zones.values()))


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


@cached(LRUCache(2**20, lambda replicas: len(replicas) + 40), lock=threading.Lock())
def replicas(
    topic_id: str, partitions: int, zones: tuple[tuple[int, ...], ...]
) -> tuple[tuple[int, ...], ...]:
    """Lists, for each partition, the broker that leads it for the clients of each zone."""
    shared: dict[tuple[int, ...], tuple[int, ...]] = {}  # Equal tuples take memory once.
    chosen = (tuple(choose(f"{topic_id}/{i}", ids) for ids in zones) for i in range(partitions))
    return tuple(shared.setdefault(each, each) for each in chosen)
