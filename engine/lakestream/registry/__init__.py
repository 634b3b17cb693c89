"""The schema registry that a role's settings name."""

from contextlib import AbstractAsyncContextManager

from lakestream.roles.settings import RegistrySettings
from lakestream.schemas.source import SchemaRegistry, open_registry
from lakestream.storage.engine import Engine


def registry_of(
    engine: Engine, external: RegistrySettings | None
) -> AbstractAsyncContextManager[SchemaRegistry]:
    if external is None:
        return open_registry(engine.metadata)
    return open_registry(engine.metadata, external.url, external.username, external.password)
