"""Builds the broker's HTTP port. A new HTTP API is one more entry in `mounts_of`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from lakestream.admin.iceberg_directory import IcebergDirectory
from lakestream.auth.authenticator import Authenticator
from lakestream.net.tls import Tls
from lakestream.registry.builtin import BuiltinRegistry
from lakestream.registry.connect import open_registry
from lakestream.roles.admin import admin_of
from lakestream.roles.settings import BrokerSettings
from lakestream.schemas.source import SchemaRegistry
from lakestream.storage.engine import Engine
from lakestream.web import admin, iceberg, registry
from lakestream.web.auth import AdminLogin, UserLogin
from lakestream.web.server import Mount, listening


def mounts_of(
    engine: Engine, settings: BrokerSettings, authenticator: Authenticator, schemas: SchemaRegistry
) -> list[Mount]:
    """Lists the APIs. `schemas` takes what Streams declare; `/registry` is always the built-in."""
    admins, users = AdminLogin(authenticator, settings.admin_token), UserLogin(authenticator)
    registry_app = registry.application(BuiltinRegistry(engine.metadata), engine.catalog)
    iceberg_app = iceberg.application(
        IcebergDirectory(engine.metadata, engine.objects, engine.catalog),
        iceberg.storage_config(engine.storage_url, settings.external_storage_endpoint),
    )
    return [
        Mount("/v1", admin.application(admin_of(engine, schemas)), admins),
        Mount("/registry", registry_app, users, registry.error_body),
        Mount("/iceberg", iceberg_app, users, iceberg.error_body, iceberg.TOKEN_PATH),
    ]


@asynccontextmanager
async def serving_http(
    engine: Engine, settings: BrokerSettings, tls: Tls | None, authenticator: Authenticator
) -> AsyncIterator[int]:
    """Serves until the block ends, and yields the port."""
    async with open_registry(engine.metadata, settings.registry) as schemas:
        mounts = mounts_of(engine, settings, authenticator, schemas)
        async with listening(mounts, settings.host, settings.http_port, tls) as port:
            yield port
