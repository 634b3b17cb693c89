"""Word of other processes' appends. It is a hint: PgBouncer and reconnections drop notices."""

import asyncio
import contextlib
from collections.abc import Callable

from lakestream.metadata.appends import CHANNEL
from lakestream.metadata.connections import libpq_settings


async def listen(url: str, heard: Callable[[dict[int, int]], None]) -> None:
    """Passes on the new end of each log, or nothing where a commit moved too many to list."""
    import psycopg

    while True:
        with contextlib.suppress(psycopg.Error, OSError):
            connecting = psycopg.AsyncConnection.connect(autocommit=True, **libpq_settings(url))
            connection = await connecting
            try:
                await connection.execute(f"LISTEN {CHANNEL}")
                async for notice in connection.notifies():
                    pairs = (pair.split(":") for pair in notice.payload.split(",") if pair)
                    heard({int(log_id): int(end) for log_id, end in pairs})
            finally:
                await connection.close()
        await asyncio.sleep(1)
