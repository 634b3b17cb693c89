"""What a caller may do. Without authentication, anything; with it, only what a rule allows."""

from collections.abc import Collection
from dataclasses import dataclass

from lakestream.api.streams import Stream
from lakestream.api.users import Operation, User


@dataclass(frozen=True, slots=True)
class Access:
    namespace: str  # Owns what the caller creates.
    user: User | None = None

    def topic(self, operation: Operation, name: str, stream: Stream | None) -> bool:
        """`stream` is the topic's, or None while there is no such topic."""
        if self.user is None:
            return True
        foreign = stream is not None and stream.namespace != self.namespace
        if stream and foreign and not _covers(stream.grants.get(self.namespace, ()), operation):
            return False
        return any(
            _matches(rule.topic, name) and _covers(rule.operations, operation)
            for rule in self.user.rules
        )

    def group(self, operation: Operation, name: str, owner: str | None) -> bool:
        """`owner` is the group's namespace, or None while there is no such group."""
        if self.user is None:
            return True
        return owner in (None, self.namespace) and any(
            _matches(rule.group, name) and _covers(rule.operations, operation)
            for rule in self.user.rules
        )


def _matches(pattern: str | None, name: str) -> bool:
    if pattern is None:
        return False
    return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern


def _covers(allowed: Collection[Operation], operation: Operation) -> bool:
    return operation in allowed or (operation is Operation.DESCRIBE and bool(allowed))
