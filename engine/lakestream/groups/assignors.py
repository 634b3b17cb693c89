"""Shares the partitions of a group's topics among its members: Kafka's two server-side assignors.

Each takes the members in a fixed order, and returns their partitions in that order, as log ids.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lakestream.groups.subscriptions import Topic

DEFAULT = "uniform"
# Balancing subscriptions that differ stops after this many looks at a member, since it runs in a
# transaction. The result is then valid but less even, and the next assignment goes on from it.
_MAX_LOOKS = 3_000_000


class Subscriber(NamedTuple):
    """What an assignor knows of a member."""

    topics: Sequence[bytes]
    previous: Sequence[int]  # Its partitions in the last assignment.


def by_range(members: Sequence[Subscriber], topics: Mapping[bytes, Topic]) -> list[list[int]]:
    """Cuts each topic into runs, so that a member has the same partitions of equal topics."""
    shares: list[list[int]] = [[] for _ in members]
    for subscribers, alike in _by_subscribers(members, topics).items():
        for topic in alike:
            size, longer = divmod(len(topic.logs), len(subscribers))
            for place, member in enumerate(subscribers[: len(topic.logs)]):
                start = place * size + min(place, longer)
                shares[member] += topic.logs[start : start + size + (place < longer)]
    return shares


def uniformly(members: Sequence[Subscriber], topics: Mapping[bytes, Topic]) -> list[list[int]]:
    """Moves few partitions, and leaves none with a member that has two more than another taker."""
    owners = {log: n for n, member in enumerate(members) for log in member.previous}
    loads = [0] * len(members)
    pools = [_Pool(*each, owners, loads) for each in _by_subscribers(members, topics).items()]
    pools.sort(key=lambda pool: len(pool.shares))  # Those with the least choice come first.
    for pool in pools:
        pool.hand_out()
    for _ in range(max(1, _MAX_LOOKS // (1 + sum(len(pool.shares) for pool in pools)))):
        if not sum(pool.even_out() for pool in pools):
            break
    shares: list[list[int]] = [[] for _ in members]
    for pool in pools:
        for member, logs in pool.shares.items():
            shares[member] += logs
    return shares


class _Pool:
    """The partitions of topics that have the same subscribers. All pools share `loads`."""

    def __init__(
        self,
        subscribers: Sequence[int],
        topics: Sequence[Topic],
        owners: Mapping[int, int],
        loads: list[int],
    ) -> None:
        self.shares: dict[int, list[int]] = {member: [] for member in subscribers}
        self._free: list[int] = []
        self._loads = loads
        # By partition number, so that what a member gives up is some of each topic.
        for _, log in sorted(each for topic in topics for each in enumerate(topic.logs)):
            self.shares.get(owners.get(log, -1), self._free).append(log)
        for member, logs in self.shares.items():
            loads[member] += len(logs)

    def hand_out(self) -> None:
        """Gives each partition that has no member to the one that has least."""
        lightest = sorted((self._loads[member], member) for member in self.shares)
        for log in sorted(self._free):
            self._give(log, lightest)

    def even_out(self) -> int:
        """Moves partitions from the members that have most, and counts the moves."""
        loads, moves = self._loads, 0
        lightest = sorted((loads[member], member) for member in self.shares)
        heaviest = sorted((-loads[member], member) for member, logs in self.shares.items() if logs)
        # A giver never falls below a later taker, so neither heap needs the other's changes.
        while heaviest and -heaviest[0][0] - lightest[0][0] > 1:
            _, giver = heapq.heappop(heaviest)
            loads[giver] -= 1
            self._give(self.shares[giver].pop(), lightest)
            if self.shares[giver]:
                heapq.heappush(heaviest, (-loads[giver], giver))
            moves += 1
        return moves

    def _give(self, log: int, lightest: list[tuple[int, int]]) -> None:
        _, taker = lightest[0]
        self.shares[taker].append(log)
        self._loads[taker] += 1
        heapq.heapreplace(lightest, (self._loads[taker], taker))


def _by_subscribers(
    members: Sequence[Subscriber], topics: Mapping[bytes, Topic]
) -> dict[tuple[int, ...], list[Topic]]:
    subscribers: dict[bytes, list[int]] = {}
    for number, member in enumerate(members):
        for topic_id in member.topics:
            subscribers.setdefault(topic_id, []).append(number)
    alike: dict[tuple[int, ...], list[Topic]] = {}
    for topic_id, numbers in subscribers.items():
        alike.setdefault(tuple(numbers), []).append(topics[topic_id])
    return alike


Assignor = Callable[[Sequence[Subscriber], Mapping[bytes, Topic]], list[list[int]]]
ASSIGNORS: dict[str, Assignor] = {"uniform": uniformly, "range": by_range}
