"""Hears of other processes' appends through LISTEN. It is only a hint: reconnecting loses some.

Behind PgBouncer in transaction mode nobody listens. A LISTEN would stay with the backend and not
with the listener, and PgBouncer logs a warning and drops that backend for each notification.
"""

import contextlib
import logging
import re
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from psycopg import AsyncConnection, Error

from lakestream.metadata.connections import libpq_settings
from lakestream.metadata.log.append import CHANNEL
from lakestream.runtime.backoff import Backoff

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 5
_RECONNECT = Backoff(1, factor=1)
_PROBE_AGAIN = Backoff(600, factor=1, jitter=0)


async def listen(url: str, on_append: Callable[[dict[int, int]], None]) -> None:
    """Calls `on_append` with each log's new end, or with nothing if a commit moved too many."""
    told = False
    while True:
        pause = _RECONNECT
        with contextlib.suppress(Error, OSError):
            async with _connected(url) as connection:
                if await _gets_notifications(connection, url):
                    await connection.execute(f"LISTEN {CHANNEL}")
                    async for notification in connection.notifies():
                        if notification.channel == CHANNEL:
                            ends = re.findall(r"(\d+):(\d+)", notification.payload)
                            on_append({int(log_id): int(end) for log_id, end in ends})
                else:
                    if not told:
                        logger.info("The database's pooler passes on no notices, so readers poll")
                    told, pause = True, _PROBE_AGAIN
        await pause.sleep()


@contextlib.asynccontextmanager
async def _connected(url: str) -> AsyncIterator[AsyncConnection[Any]]:
    settings = libpq_settings(url)
    connection = await AsyncConnection.connect(autocommit=True, prepare_threshold=None, **settings)
    try:
        yield connection
    finally:
        await connection.close()


async def _gets_notifications(connection: AsyncConnection[Any], url: str) -> bool:
    """Whether LISTEN works. A pooler, known by its made-up process ids, has to be tried."""
    backend = await (await connection.execute("SELECT pg_backend_pid()")).fetchone()
    if backend == (connection.info.backend_pid,):
        return True
    channel = f"lakestream_probe_{uuid.uuid4().hex}"
    await connection.execute(f"LISTEN {channel}")
    async with _connected(url) as other:
        await other.execute(f"NOTIFY {channel}")
    received = connection.notifies(timeout=_PROBE_SECONDS)
    async with contextlib.aclosing(received):
        async for notification in received:
            if notification.channel == channel:
                return True
    return False
