"""An engine's admin API on loopback."""

import contextlib

from lakestream.auth.authenticator import Authenticator
from lakestream.registry.connect import open_registry
from lakestream.roles.admin import admin_of
from lakestream.web.admin import application
from lakestream.web.server import listening

TOKEN = "the-admin-token"


@contextlib.asynccontextmanager
async def serving(engine, port=0):
    async with (
        open_registry(engine.metadata) as registry,
        listening(
            host="127.0.0.1",
            port=port,
            tls=None,
            admin_token=TOKEN,
            authenticator=Authenticator(engine.catalog, required=False, secret=None),
            admin=application(admin_of(engine, registry)),
        ) as bound,
    ):
        yield f"http://127.0.0.1:{bound}"
