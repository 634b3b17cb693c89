"""An engine's admin API on loopback."""

import contextlib

from lakestream.kafka.login import Authenticator
from lakestream.schemas.source import open_registry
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
            authenticator=Authenticator(engine, required=False, secret=None),
            admin=application(engine, registry),
        ) as bound,
    ):
        yield f"http://127.0.0.1:{bound}"
