"""The interface through which streams use a schema registry, built-in or external."""

from collections.abc import Collection
from typing import NamedTuple, Protocol
from uuid import UUID

from lakestream.api.streams import StreamSchema
from lakestream.schemas.definitions import FORMATS, Definition


class RegisteredSchema(NamedTuple):
    """A schema as a registry knows it."""

    definition: Definition
    version: int | None  # Its version in the subject that was asked about, if it has one.


class SchemaOfGuid(NamedTuple):
    """The schema that a guid stands for."""

    schema_id: int | None  # None if an external registry has the schema only in another context.
    schema: RegisteredSchema


class SchemaRegistry(Protocol):
    """Looks up and registers schemas for a namespace. Any call may raise `RegistryUnavailable`.

    A soft-deleted version still counts: records written with it may not have been decoded yet.
    """

    async def has_subject(self, subject: str, namespace: str) -> bool: ...

    async def by_ids(
        self, ids: Collection[int], subject: str, namespace: str
    ) -> dict[int, RegisteredSchema]:
        """Leaves out an id only if the registry certainly lacks it."""

    async def by_guids(
        self, guids: Collection[UUID], subject: str, namespace: str
    ) -> dict[UUID, SchemaOfGuid]:
        """Leaves out a guid only if the registry certainly lacks it."""

    async def by_version(self, subject: str, version: int, namespace: str) -> Definition | None: ...

    async def declare(self, subject: str, namespace: str, definition: Definition) -> int:
        """Registers the schema unless the subject has it, and returns its id."""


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
