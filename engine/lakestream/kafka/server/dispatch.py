"""Turns a request's frame into a call of its handler, as the table of APIs says.

Here the login and the version are checked, and the caller's access is bound to the API's ACL.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import Histogram

from lakestream.api.units import KIB
from lakestream.api.values import Bytes
from lakestream.kafka.context import Client, Context
from lakestream.kafka.handlers import apis
from lakestream.kafka.wire import codec
from lakestream.kafka.wire.errors import Disconnect
from lakestream.runtime.budget import Reservation

# Bytes that Python spends on a request, and on each array element with its part of the response.
_REQUEST_COST, _ELEMENT_COST = 2 * KIB, 384
_CLIENT_ID_BYTES = KIB  # The id stays with the connection, where no budget counts it.

_SECONDS = Histogram(
    "lakestream_kafka_request_duration_seconds",
    "Time from a Kafka request's last byte to its answer.",
    ["api"],
    buckets=(0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)
_SECONDS_BY_KEY = {key: _SECONDS.labels(api.name) for key, api in apis.BY_KEY.items()}


class Call(NamedTuple):
    """A request that has been read, and whose response is yet to be sent."""

    reservation: Reservation
    respond: Callable[[], Awaitable[deque[Bytes]]]
    started: asyncio.Future[Any] | None = None  # Set when it is pipelined.
    key: int | None = None  # Its API's.

    def overlaps(self, key: int) -> bool:
        """Whether a request with this API key may start before this one has its response."""
        return self.started is not None and self.key == key


async def dispatch(client: Client, frame: memoryview, reservation: Reservation) -> Call:
    """Starts a pipelined request at once. Any other runs when its `respond` is called."""
    received_at = time.monotonic()
    if client.login.handshake_version == 0 and client.login.expects_token:
        return Call(reservation, partial(_exchange_bare_token, client, bytes(frame)))
    header = codec.read_header(frame)
    api = apis.BY_KEY.get(header.key)
    if api is None:
        raise Disconnect(f"it sent API key {header.key}, which is not supported")
    if client.login.ended or not (client.logged_in or api.before_login):
        raise Disconnect(f"it sent {api.name} without being logged in")
    if api.min_version <= header.version <= api.max_version:
        request, elements = codec.decode(f"{api.name}Request", header.version, frame, header.end)
        # A login has no arrays: its elements are tagged fields, which are not kept.
        reservation.charge(_REQUEST_COST + (0 if api.before_login else elements * _ELEMENT_COST))
    elif api.name == "ApiVersions":  # It gets its error in v0, which every client can read.
        header, request = header._replace(version=0), None
    else:
        raise Disconnect(f"it sent {api.name} v{header.version}, which is not supported")
    client.id = header.client_id[:_CLIENT_ID_BYTES].decode(errors="replace")
    work: Any = partial(api.handler, Context(client, api.acl), request, header.version)
    started = None
    if api.pipelined:
        started = work = await work()  # From here on nothing keeps the frame alive.
    return Call(reservation, partial(_respond, api, header, received_at, work), started, api.key)


async def _respond(
    api: apis.ApiSpec, header: codec.Header, received_at: float, work: Any
) -> deque[Bytes]:
    """`work` is the future of a pipelined request's response, or else the call of its handler."""
    if api.pipelined:
        response = work.result() if work.done() else await asyncio.shield(work)
    else:
        response = await work()
    _SECONDS_BY_KEY[header.key].observe(time.monotonic() - received_at)
    return deque(() if response is None else codec.encode_response(api.name, header, response))


async def _exchange_bare_token(client: Client, token: bytes) -> deque[Bytes]:
    response = await client.login.exchange(token)
    if response is None:
        raise Disconnect("its login failed")
    return deque([len(response).to_bytes(4) + response])
