"""The Kafka ports: accepting connections, watching over them, and draining them."""

import asyncio
import heapq
import socket
import time
from functools import partial

from prometheus_client import Gauge

from lakestream.kafka.context import Broker, Context, Listener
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
    def __init__(self, broker: Broker, tls: Tls | None) -> None:
        self._broker = broker
        self._tls = tls
        self._acceptors: list[Acceptor] = []
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._strangers: PreLoginConnections[Connection] = PreLoginConnections(
            broker.limits.strangers, broker.limits.stranger_seconds
        )
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        self._relief = asyncio.create_task(self._relieve())

    @property
    def has_connections(self) -> bool:
        return bool(self._connections)

    def listen(self, listening: socket.socket, listener: Listener) -> None:
        admit = partial(self._admit, listener)
        self._acceptors.append(Acceptor(listening, admit, self._strangers.admits_another))

    async def drain(self) -> None:
        """Stops accepting and reading, answers what was read, and closes every connection."""
        while self._acceptors:
            self._acceptors.pop().close()
        for connection in self._connections:
            connection.drain()
        self._broker.draining.set_result(None)
        self._broker.groups.release()
        flush = asyncio.ensure_future(self._broker.engine.writer.flush())
        try:
            await asyncio.gather(*self._connections.values())
        finally:
            self._timer.cancel()
            self._relief.cancel()
            flush.cancel()
            await asyncio.gather(flush, return_exceptions=True)  # Producers were told of failures.

    def _admit(self, listener: Listener, connected: socket.socket, client_host: str) -> None:
        limits = self._broker.limits
        # Peers that never log in must not keep out those who would.
        if stranger := self._strangers.in_the_way():
            stranger.drop("limit", f"{limits.strangers} connections have not logged in, the limit")
        elif len(self._connections) >= limits.connections:
            why = f"the broker has {limits.connections} connections, its limit"
            if (stranger := self._strangers.oldest()) is None:
                connected.close()
                report_drop(client_host, "limit", why)
                return
            stranger.drop("limit", why)
        channel = Channel(connected, self._tls)
        connection = Connection(
            channel, Context(self._broker, listener, client_host, channel.socket)
        )
        self._strangers.add(connection)
        self._connections[connection] = asyncio.create_task(self._serve(connection, listener))

    async def _serve(self, connection: Connection, listener: Listener) -> None:
        try:
            with _CONNECTIONS.labels(listener.name).track_inprogress():
                await connection.serve()
        finally:
            del self._connections[connection]
            self._strangers.discard(connection)

    async def _relieve(self) -> None:
        broker = self._broker
        if memory := broker.limits.process_memory:
            budgets = broker.produce_budget, broker.answer_budget, broker.listing_budget
            await pressure.watch_memory(
                memory, budgets, broker.engine.loader.drop_unused, self._shed
            )

    def _shed(self) -> None:
        live = [each for each in self._connections if not each.ended]
        count = min(len(live) - self._broker.limits.kept_connections, _SHED_AT_ONCE)
        for connection in heapq.nsmallest(count, live, key=lambda each: each.activity):
            connection.drop("memory", "the broker is short of memory, and it was idle longest")

    def _check(self) -> None:
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        now = time.monotonic()
        for connection in self._connections:
            connection.check(now)
