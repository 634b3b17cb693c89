"""The Kafka ports: accepting connections, watching over them, and draining them."""

import asyncio
import logging
import socket
import ssl
import time

from prometheus_client import Gauge

from lakestream.kafka.channel import Channel
from lakestream.kafka.connection import Connection, report_drop
from lakestream.kafka.context import Broker, Context, Listener
from lakestream.kafka.errors import complain

log = logging.getLogger(__name__)

_CONNECTIONS = Gauge("lakestream_kafka_connections", "Open Kafka connections.", ["listener"])
_BACKLOG = 1024
_CHECK_SECONDS = 1
_ACCEPT_PAUSE_SECONDS = 0.1


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. `::` takes IPv4 clients too."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listening = socket.create_server(
        (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
    )
    listening.setblocking(False)
    return listening


class Server:
    def __init__(self, broker: Broker, tls: ssl.SSLContext | None) -> None:
        self._broker = broker
        self._tls = tls
        self._sockets: list[socket.socket] = []
        self._connections: dict[Connection, asyncio.Task[None]] = {}  # Oldest first.
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)

    @property
    def has_connections(self) -> bool:
        return bool(self._connections)

    def listen(self, listening: socket.socket, listener: Listener) -> None:
        self._sockets.append(listening)
        self._watch(listening, listener)

    async def drain(self) -> None:
        """Stops accepting and reading, answers what was read, and closes every connection."""
        while self._sockets:
            with self._sockets.pop() as listening:
                self._loop.remove_reader(listening.fileno())
        for connection in self._connections:
            connection.drain()
        self._broker.draining.set_result(None)
        self._broker.groups.release()
        flush = asyncio.ensure_future(self._broker.engine.writer.flush())
        try:
            await asyncio.gather(*self._connections.values())
        finally:
            self._timer.cancel()
            flush.cancel()
            await asyncio.gather(flush, return_exceptions=True)  # Producers were told of failures.

    def _watch(self, listening: socket.socket, listener: Listener) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening.fileno(), self._accept, listening, listener)

    def _accept(self, listening: socket.socket, listener: Listener) -> None:
        for _ in range(64):
            try:
                connected, address = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                complain(log, "accept", "Cannot accept Kafka connections: %s", error)
                self._loop.remove_reader(listening.fileno())
                self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._watch, listening, listener)
                return
            self._admit(connected, address[0].removeprefix("::ffff:"), listener)

    def _admit(self, connected: socket.socket, client_host: str, listener: Listener) -> None:
        limit = self._broker.limits.connections
        if len(self._connections) >= limit:
            # Peers that never log in must not keep out those who would.
            detail = f"the broker has {limit} connections, its limit"
            stranger = next((each for each in self._connections if each.evictable), None)
            if stranger is None:
                connected.close()
                report_drop(client_host, "limit", detail)
                return
            stranger.drop("limit", detail)
        try:
            channel = Channel(connected, self._tls)
        except OSError:  # The peer has already left.
            connected.close()
            return
        connection = Connection(
            channel, Context(self._broker, listener, client_host, channel.socket)
        )
        self._connections[connection] = asyncio.create_task(self._serve(connection, listener))

    async def _serve(self, connection: Connection, listener: Listener) -> None:
        try:
            with _CONNECTIONS.labels(listener.name).track_inprogress():
                await connection.serve()
        finally:
            del self._connections[connection]

    def _check(self) -> None:
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        now = time.monotonic()
        for connection in self._connections:
            connection.check(now)
