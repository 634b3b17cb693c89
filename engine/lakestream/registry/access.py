"""Decides who may do what with a subject of the built-in registry.

A subject named `<topic>-value` or `<topic>-key` goes by the rules for that topic. Any other is open
to the users of its namespace: all may read it, and one who may do something to some topic may do
the same to it.
"""

from dataclasses import dataclass

from lakestream.api.access import Access
from lakestream.api.catalog import Catalog
from lakestream.api.streams import Stream
from lakestream.api.users import Operation


@dataclass(frozen=True)
class SubjectAccess:
    """One client's rights on subjects, under one snapshot of the catalog."""

    access: Access
    catalog: Catalog

    def allows(self, operation: Operation, subject: str, namespace: str | None) -> bool:
        """Says whether the client may do that. `namespace` is the subject's, as stored."""
        if self.access.user is None:
            return True
        topic, stream = topic_of(subject), self._stream(subject)
        owner = namespace or (stream.namespace if stream else self.catalog.settings.namespace)
        if stream and stream.namespace == owner:
            return self.access.topic(operation, str(topic), stream)
        if owner != self.access.namespace:
            return False
        if topic is not None:
            return self.access.topic(operation, topic, None)
        return operation is Operation.DESCRIBE or any(
            operation in rule.operations for rule in self.access.user.rules if rule.topic
        )

    def may_alter_defaults(self) -> bool:
        """A namespace's default reaches all its subjects, so it takes Alter on `*`."""
        return self.access.topic(Operation.ALTER, "*", None)

    def owner_of_new(self, subject: str) -> str | None:
        if stream := self._stream(subject):
            return stream.namespace
        return self.access.namespace if self.access.user else None

    def _stream(self, subject: str) -> Stream | None:
        return self.catalog.topics.get(topic_of(subject) or "")


def topic_of(subject: str) -> str | None:
    topic, _, part = subject.rpartition("-")
    return topic if topic and part in ("key", "value") else None
