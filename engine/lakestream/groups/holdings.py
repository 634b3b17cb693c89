"""Tracks which partitions of a group are taken, while its members move to their targets."""

from collections.abc import Iterable

from lakestream.groups.subscriptions import Topic


class Holdings:
    """The partitions that some member holds, as `logs`.

    Clients read by name, so whoever holds a partition of a deleted topic may be reading the same
    partition of a new topic with that name. That one is not free either.
    """

    def __init__(self, logs: Iterable[int], topics: Iterable[Topic]) -> None:
        self.logs = set(logs)
        by_name: dict[str, list[Topic]] = {}
        for topic in topics:
            by_name.setdefault(topic.name, []).append(topic)
        self._namesakes = {
            log: [other.logs[index] for other in alike if index < len(other.logs)]
            for alike in by_name.values()
            if len(alike) > 1
            for topic in alike
            for index, log in enumerate(topic.logs)
        }

    def is_free(self, log: int) -> bool:
        return self.logs.isdisjoint(self._namesakes.get(log, (log,)))
