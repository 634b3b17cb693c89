"""The broker's HTTP port: the admin API, the schema registry and the Iceberg catalog."""

from contextlib import AsyncExitStack

from lakestream.auth.authenticator import Authenticator
from lakestream.net.acceptor import binding
from lakestream.net.tls import Tls
from lakestream.registry.connect import open_registry
from lakestream.roles.admin import admin_of
from lakestream.roles.settings import BrokerSettings
from lakestream.storage.engine import Engine
from lakestream.web import admin, iceberg, registry
from lakestream.web.server import listening


async def serve_http(
    stack: AsyncExitStack,
    engine: Engine,
    settings: BrokerSettings,
    tls: Tls | None,
    authenticator: Authenticator,
) -> int:
    schemas = await stack.enter_async_context(open_registry(engine.metadata, settings.registry))
    listener = listening(
        host=settings.host,
        port=settings.http_port,
        tls=tls,
        admin_token=settings.admin_token,
        authenticator=authenticator,
        admin=admin.application(admin_of(engine, schemas)),
        registry=registry.application(engine),
        iceberg=iceberg.application(
            engine, external_storage_endpoint=settings.external_storage_endpoint
        ),
    )
    with binding(settings.host, settings.http_port, "--http-port"):
        return await stack.enter_async_context(listener)
