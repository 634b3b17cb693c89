"""For the tests of the consumer protocol: topics without a catalog, and a classic client's bytes.

The bytes are written and read by kafka-python, which shares no code with the broker.
"""

import itertools
import re

from kafka.protocol.consumer.metadata import (
    ConsumerProtocolAssignment,
    ConsumerProtocolSubscription,
)

from lakestream.groups.subscriptions import Topic


class Topics:
    """A `TopicSource`. Keywords give the topics' numbers of partitions."""

    user = ""

    def __init__(self, **partitions):
        self.version, self.by_name, self._logs = 0, {}, itertools.count()
        for name, count in partitions.items():
            self.grow(name, count)

    def grow(self, name, count):
        self.version += 1
        old = self.by_name.get(name) or Topic(b"%016d" % self.version, name, ())
        self.by_name[name] = Topic(old.id, name, (*old.logs, *itertools.islice(self._logs, count)))

    def delete(self, name):
        self.version += 1
        self.by_name.pop(name, None)

    def find(self, names, pattern):
        topics = sorted(self.by_name.items())
        return [topic for name, topic in topics if name in names or re.fullmatch(pattern, name)]


def _by_topic(partitions):
    names = sorted({name for name, _ in partitions})
    return [(name, sorted(index for each, index in partitions if each == name)) for name in names]


def _flat(by_topic):
    return {(each.topic, index) for each in by_topic for index in each.partitions}


def subscription(topics, owned=(), generation=-1):
    """`owned` has pairs of a topic's name and a partition, as an assignment does."""
    fields = {"owned_partitions": _by_topic(owned), "generation_id": generation}
    return bytes(ConsumerProtocolSubscription(version=3, topics=list(topics), **fields).encode())


def read_subscription(data):
    read = ConsumerProtocolSubscription.decode(data)
    return read.topics, _flat(read.owned_partitions)


def assignment(partitions, user_data=None):
    fields = {"assigned_partitions": _by_topic(partitions), "user_data": user_data}
    return bytes(ConsumerProtocolAssignment(version=3, **fields).encode())


def read_assignment(data):
    return _flat(ConsumerProtocolAssignment.decode(data).assigned_partitions) if data else set()
