"""Binds a caller's access rules to the operations that one kind of request needs."""

from typing import NamedTuple

from lakestream.api.access import Access
from lakestream.api.streams import Stream
from lakestream.api.users import Operation


class RequiredAcl(NamedTuple):
    """The operation that a caller needs on each topic, group and transactional id that it names."""

    topic: Operation | None = None
    group: Operation | None = None
    auto_create: Operation | None = None  # On a missing topic, to have it created on the way.
    transactional_id: Operation | None = None


class BoundAccess:
    """Checks a caller for the operations of one `RequiredAcl`. An undeclared one is denied."""

    __slots__ = ("_access", "acl", "namespace", "unrestricted")

    def __init__(self, access: Access, acl: RequiredAcl) -> None:
        self._access, self.acl = access, acl
        self.namespace = access.namespace  # Owns what the caller creates.
        self.unrestricted = access.user is None  # Authentication is off.

    def topic(self, name: str, stream: Stream | None) -> bool:
        """`stream` is the topic's, or None while there is no such topic."""
        return self.acl.topic is not None and self._access.topic(self.acl.topic, name, stream)

    def group(self, name: str, owner: str | None) -> bool:
        """`owner` is the group's namespace, or None while there is no such group."""
        return self.acl.group is not None and self._access.group(self.acl.group, name, owner)

    def transaction(self, name: str, owner: str | None) -> bool:
        """`owner` is the transactional id's namespace, or None while there is no such id."""
        operation = self.acl.transactional_id
        return operation is not None and self._access.transaction(operation, name, owner)

    def auto_create(self, name: str) -> bool:
        operation = self.acl.auto_create
        return operation is not None and self._access.topic(operation, name, None)

    def topic_operations(self, stream: Stream) -> list[Operation]:
        """Lists all that the caller may do with a topic, for the responses that report it."""
        return [each for each in Operation if self._access.topic(each, stream.topic or "", stream)]

    def group_operations(self, name: str) -> list[Operation]:
        return [each for each in Operation if self._access.group(each, name, None)]
