"""Word of other processes' appends. It is a hint: reconnections drop notices.

Behind PgBouncer in transaction mode nobody listens. A LISTEN would stay with the backend and not
with the listener, and PgBouncer logs a warning and drops that backend for each notice.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from lakestream.metadata.connections import libpq_settings
from lakestream.metadata.log.append import CHANNEL

if TYPE_CHECKING:
    from psycopg import AsyncConnection

log = logging.getLogger(__name__)

_PROBE_SECONDS = 5
_PROBE_AGAIN_SECONDS = 600


async def listen(url: str, heard: Callable[[dict[int, int]], None]) -> None:
    """Passes on the new end of each log, or nothing where a commit moved too many to list."""
    import psycopg

    told = False
    while True:
        pause = 1
        with contextlib.suppress(psycopg.Error, OSError):
            async with _connected(url) as connection:
                if await _gets_notices(connection, url):
                    await connection.execute(f"LISTEN {CHANNEL}")
                    async for notice in connection.notifies():
                        if notice.channel == CHANNEL:
                            pairs = (pair.split(":") for pair in notice.payload.split(",") if pair)
                            heard({int(log_id): int(end) for log_id, end in pairs})
                else:
                    if not told:
                        log.info("The database's pooler passes on no notices, so readers poll")
                    told, pause = True, _PROBE_AGAIN_SECONDS
        await asyncio.sleep(pause)


@contextlib.asynccontextmanager
async def _connected(url: str) -> AsyncIterator["AsyncConnection[Any]"]:
    from psycopg import AsyncConnection

    settings = libpq_settings(url)
    connection = await AsyncConnection.connect(autocommit=True, prepare_threshold=None, **settings)
    try:
        yield connection
    finally:
        await connection.close()


async def _gets_notices(connection: "AsyncConnection[Any]", url: str) -> bool:
    """A pooler gives its clients process ids of its own. Its mode shows only by trying."""
    backend = await (await connection.execute("SELECT pg_backend_pid()")).fetchone()
    if backend == (connection.info.backend_pid,):
        return True
    channel = f"lakestream_probe_{uuid.uuid4().hex}"
    await connection.execute(f"LISTEN {channel}")
    async with _connected(url) as other:
        await other.execute(f"NOTIFY {channel}")
    notices = connection.notifies(timeout=_PROBE_SECONDS)
    async with contextlib.aclosing(notices):
        async for notice in notices:
            if notice.channel == channel:
                return True
    return False
