"""The built-in registry, served as a broker serves it."""

import contextlib

from lakestream.auth.authenticator import Authenticator
from lakestream.web import registry
from lakestream.web.server import listening


@contextlib.asynccontextmanager
async def serving_registry(engine, *, authentication=False):
    """Yields its URL."""
    async with listening(
        host="127.0.0.1",
        port=0,
        tls=None,
        admin_token=None,
        authenticator=Authenticator(engine.catalog, required=authentication, secret="test"),
        registry=registry.application(engine),
    ) as port:
        yield f"http://127.0.0.1:{port}/registry"
