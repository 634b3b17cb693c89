"""Reads and writes the subscriptions and assignments that classic consumers embed in requests.

A later version only adds fields at the end. A function that reads raises `ValueError`.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

PROTOCOL_TYPE = "consumer"
_NEWEST = 3

Partitions = Mapping[str, Sequence[int]]  # By topic name.


class ClassicSubscription(NamedTuple):
    """What a classic consumer says of itself when it joins."""

    version: int
    topics: tuple[str, ...]  # Sorted.
    owned: Partitions  # What it goes on reading meanwhile. An eager consumer has given up all.
    generation: int  # The one in which it got those.
    rack: str | None


def read_topics(data: bytes) -> set[str]:
    """Reads only the head of a subscription, which all versions share."""
    reader = _Reader(data)
    reader.number("h")
    return reader.names()


def read_subscription(data: bytes) -> ClassicSubscription:
    reader = _Reader(data)
    version, topics = reader.number("h"), tuple(sorted(reader.names()))
    if version < 0:
        raise ValueError("the version is negative")
    reader.sized("i")
    owned = reader.partitions() if version >= 1 else {}
    generation = reader.number("i") if version >= 2 else -1
    rack = reader.sized("h").decode() if version >= 3 else ""
    return ClassicSubscription(version, topics, owned, generation, rack or None)


def read_assignment(data: bytes) -> tuple[Partitions, bytes]:
    """Returns the partitions, and what the assignor added of its own."""
    if not data:
        return {}, b""
    reader = _Reader(data)
    reader.number("h")
    return reader.partitions(), reader.sized("i")


def write_assignment(version: int, partitions: Partitions) -> bytes:
    parts = [struct.pack(">hi", min(version, _NEWEST), len(partitions))]
    for topic, indexes in partitions.items():
        name, count = topic.encode(), len(indexes)
        parts.append(struct.pack(f">h{len(name)}si{count}i", len(name), name, count, *indexes))
    return b"".join([*parts, struct.pack(">i", -1)])


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def number(self, kind: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(kind)), signed=True)

    def sized(self, kind: str) -> bytes:
        return self._take(max(self.number(kind), 0))

    def names(self) -> set[str]:
        return {self.sized("h").decode() for _ in range(self.number("i"))}

    def partitions(self) -> Partitions:
        found: dict[str, list[int]] = {}
        for _ in range(self.number("i")):
            name, count = self.sized("h").decode(), max(self.number("i"), 0)
            found.setdefault(name, []).extend(struct.unpack(f">{count}i", self._take(4 * count)))
        return found

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > len(self._data):
            raise ValueError("it is cut short")
        return self._data[self._position - size : self._position]
