"""Opens the schema registry that a role's settings name."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from lakestream.metadata.store import MetadataStore
from lakestream.registry.builtin import BuiltinRegistry
from lakestream.registry.external import ExternalRegistry
from lakestream.registry.settings import RegistrySettings
from lakestream.schemas.source import SchemaRegistry


@asynccontextmanager
async def open_registry(
    metadata: MetadataStore, external: RegistrySettings | None = None
) -> AsyncIterator[SchemaRegistry]:
    """Gives the external registry if there is one, and otherwise the built-in one."""
    if external is None or not external.url:
        yield BuiltinRegistry(metadata)
        return
    async with aclosing(ExternalRegistry(external)) as registry:
        yield registry
