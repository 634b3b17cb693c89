"""What streams need of a schema registry, the built-in one or another."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from lakestream.api.streams import StreamSchema
from lakestream.schemas.definitions import FORMATS, Definition


class Registered(NamedTuple):
    definition: Definition
    version: int | None  # in the subject that was asked about


class SchemaRegistry(Protocol):
    """Each call is made for a stream's namespace, and may raise `RegistryUnavailable`.

    A soft-deleted version still counts: records that were written with it may be waiting.
    """

    async def has_subject(self, subject: str, namespace: str) -> bool: ...

    async def by_ids(
        self, ids: Collection[int], subject: str, namespace: str
    ) -> dict[int, Registered]:
        """An id that the registry certainly lacks is left out."""

    async def by_version(self, subject: str, version: int, namespace: str) -> Definition | None: ...

    async def declare(self, subject: str, namespace: str, definition: Definition) -> int:
        """Registers the schema unless the subject has it, and gives its id."""


async def register_definition(
    registry: SchemaRegistry, *, topic: str, namespace: str, schema: StreamSchema
) -> int | None:
    """Registers a Stream's own definition, if it has one.

    Raises `InvalidSchema`, `IncompatibleSchema` or `ForeignSubject` with the reason.
    """
    if schema.type not in FORMATS or schema.definition is None:
        return None
    definition = Definition(FORMATS[schema.type], schema.definition)
    return await registry.declare(value_subject(topic), namespace, definition)


def value_subject(topic: str) -> str:
    return f"{topic}-value"
