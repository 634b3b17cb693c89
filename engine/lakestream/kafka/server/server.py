"""Runs the Kafka ports: it accepts connections, enforces their limits, and drains them."""

import asyncio
import heapq
import socket
import time
from collections.abc import Callable
from functools import partial

from prometheus_client import Gauge

from lakestream.kafka.context import Broker, Client, Listener
from lakestream.kafka.server import pressure
from lakestream.kafka.server.connection import Connection, report_drop
from lakestream.net.acceptor import Acceptor
from lakestream.net.channel import Channel
from lakestream.net.prelogin import PreLoginConnections
from lakestream.net.tls import Tls

_CONNECTIONS = Gauge("lakestream_kafka_connections", "Open Kafka connections.", ["listener"])
_CHECK_SECONDS = 1
_SHED_AT_ONCE = 128


class Server:
    """Owns every Kafka connection of a broker. Under memory pressure it calls `uncache`."""

    def __init__(self, broker: Broker, tls: Tls | None, uncache: Callable[[], None]) -> None:
        self._broker, self._tls = broker, tls
        self._acceptors: list[Acceptor] = []
        self.connections: dict[Connection, asyncio.Task[None]] = {}
        self._prelogin: PreLoginConnections[Connection] = PreLoginConnections(
            broker.limits.prelogin_connections, broker.limits.prelogin_seconds
        )
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        self._memory_watch = asyncio.create_task(self._watch_memory(uncache))

    def listen(self, listening: socket.socket, listener: Listener) -> None:
        admit = partial(self._admit, listener)
        self._acceptors.append(Acceptor(listening, admit, self._prelogin.admits_another))

    async def drain(self) -> None:
        """Stops accepting and reading, responds to what was read, and closes every connection."""
        while self._acceptors:
            self._acceptors.pop().close()
        for connection in self.connections:
            connection.drain()
        self._broker.draining.set_result(None)
        self._broker.groups.drain()
        flush = asyncio.ensure_future(self._broker.writer.flush())
        try:
            await asyncio.gather(*self.connections.values())
        finally:
            self._timer.cancel()
            self._memory_watch.cancel()
            flush.cancel()
            await asyncio.gather(flush, return_exceptions=True)  # Producers were told of failures.

    def _admit(self, listener: Listener, connected: socket.socket, host: str) -> None:
        limits = self._broker.limits
        # Peers that never log in must not keep out those who would.
        if evicted := self._prelogin.next_to_evict():
            why = f"{limits.prelogin_connections} connections have not logged in, the limit"
            evicted.drop("limit", why)
        elif len(self.connections) >= limits.connections:
            why = f"the broker has {limits.connections} connections, its limit"
            if (evicted := self._prelogin.oldest()) is None:
                connected.close()
                report_drop(host, "limit", why)
                return
            evicted.drop("limit", why)
        channel = Channel(connected, self._tls)
        connection = Connection(channel, Client(self._broker, listener, host, channel.socket))
        self._prelogin.add(connection)
        self.connections[connection] = asyncio.create_task(self._serve(connection, listener))

    async def _serve(self, connection: Connection, listener: Listener) -> None:
        try:
            with _CONNECTIONS.labels(listener.name).track_inprogress():
                await connection.serve()
        finally:
            del self.connections[connection]
            self._prelogin.discard(connection)

    async def _watch_memory(self, uncache: Callable[[], None]) -> None:
        if memory := self._broker.limits.process_memory:
            budgets = self._broker.budgets
            shrinkable = budgets.produce, budgets.fetch, budgets.listing
            await pressure.watch_memory(memory, shrinkable, uncache, self._shed)

    def _shed(self) -> None:
        live = [each for each in self.connections if not each.ended]
        count = min(len(live) - self._broker.limits.kept_connections, _SHED_AT_ONCE)
        for connection in heapq.nsmallest(count, live, key=lambda each: each.activity):
            connection.drop("memory", "the broker is short of memory, and it was idle longest")

    def _check(self) -> None:
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        now = time.monotonic()
        for connection in self.connections:
            connection.check(now)
