"""Runs a broker: the Kafka ports and the HTTP port, on one engine.

It registers as a live broker only when all of them serve, and deregisters before they stop.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from lakestream.api.errors import InvalidArgument
from lakestream.auth.authenticator import Authenticator
from lakestream.groups.coordinator import GroupCoordinator
from lakestream.kafka.context import Broker, Listener
from lakestream.kafka.limits import Limits
from lakestream.kafka.routing import EXTERNAL_NODE_ID, Node
from lakestream.kafka.server.server import Server
from lakestream.metadata.cluster.identity import FORMAT
from lakestream.metadata.cluster.processes import Process
from lakestream.net.acceptor import bind
from lakestream.net.tls import Tls
from lakestream.roles.http import serving_http
from lakestream.roles.settings import BrokerSettings
from lakestream.runtime.tasks import repeat, running
from lakestream.storage.cluster.upgrade import Upgrade
from lakestream.storage.engine import Engine
from lakestream.transactions.coordinator import TransactionCoordinator

logger = logging.getLogger(__name__)

_EVERY_ADDRESS = ("", "0.0.0.0", "::")


class Ports(NamedTuple):
    """The ports that a broker has bound."""

    kafka: int
    external: int | None
    http: int


@asynccontextmanager
async def running_broker(
    engine: Engine, settings: BrokerSettings, limits: Limits | None = None
) -> AsyncIterator[Ports]:
    """Serves for the length of the block. Leaving it responds to every request that was read."""
    limits = limits or Limits()
    tls = Tls(settings.tls_dir) if settings.tls_dir else None
    authenticator = Authenticator(
        engine.catalog, required=settings.authentication, secret=settings.admin_token
    )
    async with AsyncExitStack() as stack:
        http = serving_http(engine, settings, tls, authenticator)
        http_port = await stack.enter_async_context(http)
        groups = GroupCoordinator(engine.metadata, engine.pairing.fence)
        await stack.enter_async_context(groups.running())
        transactions = TransactionCoordinator(engine.metadata, engine.tail)
        await stack.enter_async_context(transactions.running())
        broker = Broker(
            cluster_id=engine.cluster_id,
            catalog=engine.catalog,
            monitor=engine.monitor,
            logs=engine.logs,
            reader=engine.reader,
            tail=engine.tail,
            writer=engine.writer,
            groups=groups,
            transactions=transactions,
            authenticator=authenticator,
            limits=limits,
            all_upgraded=lambda: all(each.format >= FORMAT for each in engine.processes.brokers),
        )
        server = Server(broker, tls, engine.loader.drop_unused)
        stack.push_async_callback(server.drain)
        node = _serve_internal(server, engine, settings)
        external_port = _serve_external(server, settings)

        async def linger() -> None:
            # Until the other brokers notice that this one has left, they send clients here.
            if server.connections and engine.processes.brokers:
                await asyncio.sleep(limits.linger_seconds)

        stack.push_async_callback(linger)
        process = Process("broker", node.id, node.host, node.port, node.rack)
        await stack.enter_async_context(engine.processes.join(process))
        upgrade = Upgrade(engine.metadata, engine.catalog)
        await stack.enter_async_context(running(repeat("raising the format", 5, upgrade.stand_in)))
        logger.info("Broker %d serves Kafka at %s:%d", node.id, node.host, node.port)
        yield Ports(node.port, external_port, http_port)


def _serve_internal(server: Server, engine: Engine, settings: BrokerSettings) -> Node:
    bound = bind(settings.host, settings.kafka_port, "--kafka-port")
    host = settings.advertised_host or settings.host
    host = socket.gethostname() if host in _EVERY_ADDRESS else host
    node = Node(settings.id, host, bound.getsockname()[1], settings.zone)

    def live() -> list[Node]:
        return [Node(p.broker_id, p.host, p.port, p.zone) for p in engine.processes.brokers]

    server.listen(bound, Listener("internal", node, live))
    return node


def _serve_external(server: Server, settings: BrokerSettings) -> int | None:
    """Here every broker presents itself as the same node, so a client may reach any of them."""
    if settings.external_port is None:
        return None
    advertised = _host_and_port(settings.external_address) if settings.external_address else None
    bound = bind(settings.host, settings.external_port, "--external-port")
    port: int = bound.getsockname()[1]
    node = Node(EXTERNAL_NODE_ID, *(advertised or ("localhost", port)))
    server.listen(bound, Listener("external", node, lambda: (node,)))
    return port


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 2**16):
        raise InvalidArgument(f"the external address {address[:300]!r} is not host:port")
    return host.strip("[]"), int(port)
