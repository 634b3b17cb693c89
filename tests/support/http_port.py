"""A broker's HTTP port on loopback, without the rest of the broker."""

import contextlib

from lakestream.auth.authenticator import Authenticator
from lakestream.roles import http
from lakestream.roles.settings import BrokerSettings


@contextlib.asynccontextmanager
async def serving_http(engine, http_port=0, **fields):
    """Yields its URL. `fields` are those of `BrokerSettings`."""
    settings = BrokerSettings(http_port=http_port, **fields)
    authenticator = Authenticator(engine.catalog, required=settings.authentication, secret="test")
    async with http.serving_http(engine, settings, None, authenticator) as port:
        yield f"http://127.0.0.1:{port}"
