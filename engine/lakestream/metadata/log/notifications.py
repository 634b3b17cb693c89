"""Tells other processes of appends through NOTIFY, and hears of theirs through LISTEN.

It is only a hint: a failure or a reconnection loses some. A payload is `log:end` pairs with commas
between them, or `log=offset` pairs for stable offsets that the end of a transaction has moved. An
empty one means that any log may have grown.

A transaction that notifies holds a lock of the whole server while it commits. So notifications
have transactions of their own, which do not wait for the disk.

Behind PgBouncer in transaction mode nobody listens. A LISTEN would stay with the backend and not
with the listener, and PgBouncer logs a warning and drops that backend for each notification.
"""

import asyncio
import contextlib
import logging
import math
import re
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import sqlalchemy as sa
from psycopg import AsyncConnection, Error

from lakestream.api.errors import LakestreamError
from lakestream.metadata.connections import libpq_settings
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.backoff import Backoff
from lakestream.runtime.logging import warn_rate_limited

logger = logging.getLogger(__name__)

CHANNEL = "lakestream_appends"

_LISTEN = f"LISTEN {CHANNEL}"
_ENDS_IN_PAYLOAD = 199  # Each takes at most 40 bytes, and PostgreSQL refuses 8000.
_SEND_PAUSE = 0.004  # Seconds after a notification, in which commits gather for the next.
# Seconds for which it is believed that others listen, and that none does.
_HEARD_SECONDS, _UNHEARD_SECONDS = 10, 1
_PROBE_SECONDS = 5
_RECONNECT = Backoff(1, factor=1)
_PROBE_AGAIN = Backoff(600, factor=1, jitter=0)

_NOTIFY = f"""
SELECT set_config('synchronous_commit', 'off', true), pg_notify('{CHANNEL}', payload)
FROM unnest(%s::text[]) AS payload
"""
# LISTEN stays a listener's last statement. A session whose statement is hidden may be one too.
_OTHERS_LISTEN = f"""
SELECT EXISTS (
    SELECT FROM pg_stat_activity
    WHERE datname = current_database() AND usesysid IS NOT NULL AND pid <> %s
    AND (query IN ('{_LISTEN}', '<insufficient privilege>') OR state = 'disabled')
)
"""


def notify(connection: sa.Connection, payloads: list[str]) -> None:
    connection.exec_driver_sql(_NOTIFY, (payloads,))


def others_listen(connection: sa.Connection, own_backend: int) -> bool:
    """Whether a session of this database, other than that of `own_backend`, may be listening."""
    return bool(connection.exec_driver_sql(_OTHERS_LISTEN, (own_backend,)).scalar_one())


class Notifications:
    """One process's end of the channel. It hears the ends and stable offsets that others send."""

    def __init__(
        self,
        metadata: MetadataStore,
        on_append: Callable[[dict[int, int]], None],
        on_stable: Callable[[dict[int, int]], None],
    ) -> None:
        self._metadata, self._on_append, self._on_stable = metadata, on_append, on_stable
        self._unsent: dict[int, int] = {}
        self._unsent_stable: dict[int, int] = {}
        self._published = asyncio.Event()
        self._sent: deque[str] = deque(maxlen=64)  # To know them when they come back.
        self._backend = 0  # The server's process id for this process's listener.
        self._heard, self._ask_at = False, -math.inf

    def publish(self, ends: Mapping[int, int], *, stable: bool = False) -> None:
        """Leaves the ends, or the `stable` offsets, for `send`, and returns at once."""
        unsent = self._unsent_stable if stable else self._unsent
        for log_id, end in ends.items():
            unsent[log_id] = max(end, unsent.get(log_id, 0))
        self._published.set()

    async def send(self) -> None:
        """Sends what is published, unless nobody else listens."""
        while True:
            await self._published.wait()
            self._published.clear()
            ends, self._unsent = self._unsent, {}
            stable, self._unsent_stable = self._unsent_stable, {}
            try:
                if await self._is_heard():
                    payloads = _payloads(ends) + (_payloads(stable, "=") if stable else [])
                    self._sent += payloads
                    await self._metadata.read(notify, payloads)
            except Exception as error:
                # Readers poll, and the store's monitor reports an outage.
                if not isinstance(error, LakestreamError):
                    warn_rate_limited(logger, "notify", "Cannot notify of appends: %s", error)
            await asyncio.sleep(_SEND_PAUSE)

    async def listen(self) -> None:
        told, url = False, self._metadata.url
        while True:
            pause = _RECONNECT
            with contextlib.suppress(Error, OSError):
                async with _connected(url) as connection:
                    cursor = await connection.execute("SELECT pg_backend_pid()")
                    [(backend,)] = await cursor.fetchall()
                    # A pooler is known by its made-up process ids, and has to be tried.
                    if backend == connection.info.backend_pid or await _probe(connection, url):
                        await self._receive(connection, backend)
                    else:
                        if not told:
                            logger.info(
                                "The database's pooler passes on no notices, so readers poll"
                            )
                        told, pause = True, _PROBE_AGAIN
            await pause.sleep()

    async def _is_heard(self) -> bool:
        if time.monotonic() >= self._ask_at:
            self._heard = await self._metadata.read(others_listen, self._backend)
            self._ask_at = time.monotonic() + (_HEARD_SECONDS if self._heard else _UNHEARD_SECONDS)
        return self._heard

    async def _receive(self, connection: AsyncConnection[Any], backend: int) -> None:
        self._backend = backend
        try:
            await connection.execute(_LISTEN)
            async for notification in connection.notifies():
                if notification.channel == CHANNEL and notification.payload not in self._sent:
                    ends = re.findall(r"(\d+)[:=](\d+)", notification.payload)
                    hear = self._on_stable if "=" in notification.payload else self._on_append
                    hear({int(log_id): int(end) for log_id, end in ends})
        finally:
            self._backend = 0


def _payloads(ends: Mapping[int, int], sign: str = ":") -> list[str]:
    pairs = [f"{log_id}{sign}{end}" for log_id, end in ends.items()]
    starts = range(0, len(pairs), _ENDS_IN_PAYLOAD)
    return [",".join(pairs[start : start + _ENDS_IN_PAYLOAD]) for start in starts]


@contextlib.asynccontextmanager
async def _connected(url: str) -> AsyncIterator[AsyncConnection[Any]]:
    settings = libpq_settings(url)
    connection = await AsyncConnection.connect(autocommit=True, prepare_threshold=None, **settings)
    try:
        yield connection
    finally:
        await connection.close()


async def _probe(connection: AsyncConnection[Any], url: str) -> bool:
    """Whether a notification reaches this connection."""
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
