"""Decides what a client may do: anything without authentication, otherwise what a rule allows."""

from collections.abc import Collection
from dataclasses import dataclass

from lakestream.api.streams import Stream
from lakestream.api.users import Operation, User


@dataclass(frozen=True, slots=True)
class Access:
    """One client's rights. `user` is None for the admin, and where authentication is off."""

    namespace: str  # Owns what the client creates.
    user: User | None = None

    def topic(self, operation: Operation, name: str, stream: Stream | None) -> bool:
        """Says whether the client may do that. `stream` is None if there is no such topic yet."""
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
        """Says whether the client may do that. `owner` is the group's namespace, if it exists."""
        if self.user is None:
            return True
        return owner in (None, self.namespace) and any(
            _matches(rule.group, name) and _covers(rule.operations, operation)
            for rule in self.user.rules
        )

    def transaction(self, operation: Operation, name: str, owner: str | None) -> bool:
        """Says whether the client may do that. `owner` is the id's namespace, if it exists."""
        if self.user is None:
            return True
        return owner in (None, self.namespace) and any(
            _matches(rule.transactional_id, name) and _covers(rule.operations, operation)
            for rule in self.user.rules
        )


def _matches(pattern: str | None, name: str) -> bool:
    if pattern is None:
        return False
    return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern


def _covers(allowed: Collection[Operation], operation: Operation) -> bool:
    return operation in allowed or (operation is Operation.DESCRIBE and bool(allowed))
