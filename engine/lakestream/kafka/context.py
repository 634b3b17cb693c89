"""What a handler knows: the broker it runs in, and the connection it serves."""

import asyncio
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from prometheus_client import Gauge

from lakestream.kafka import routing
from lakestream.kafka.limits import SMALL_ANSWER, Limits
from lakestream.kafka.login import Login
from lakestream.kafka.routing import Node
from lakestream.kafka.wire.errors import Disconnect
from lakestream.runtime.budget import Budget, Reservation
from lakestream.storage.write.writer import WriteSession

if TYPE_CHECKING:
    from lakestream.api.access import Access
    from lakestream.auth.authenticator import Authenticator
    from lakestream.kafka.handlers.groups import GroupCoordinator
    from lakestream.storage.engine import Engine

_HELD = Gauge("lakestream_kafka_buffered_bytes", "Bytes held for Kafka clients.", ["budget"])


def _budget(name: str, limit: int) -> Budget:
    budget = Budget(limit)
    _HELD.labels(name).set_function(lambda: budget.used)
    return budget


class Broker:
    """What all the connections of one broker share."""

    def __init__(
        self,
        engine: "Engine",
        authenticator: "Authenticator",
        groups: "GroupCoordinator",
        limits: Limits,
    ) -> None:
        self.engine = engine
        self.authenticator = authenticator
        self.groups = groups
        self.limits = limits
        self.produce_budget = _budget("produce", limits.produce_memory)
        self.request_budget = _budget("request", limits.request_memory)
        self.small_request_budget = _budget("small_request", limits.small_request_memory)
        self.answer_budget = _budget("answer", limits.answer_memory)
        self.listing_budget = _budget("listing", limits.listing_memory)
        self.login_budget = _budget("login", limits.login_memory)
        self.large_buffer_connections = 0
        # A search by time decodes stored records.
        self.searches = asyncio.Semaphore(4)
        self.draining: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class Listener:
    """One port: the node it answers as, and the nodes its clients can reach."""

    def __init__(self, name: str, node: Node, live: Callable[[], Sequence[Node]]) -> None:
        self.name = name
        self.node = node
        self.live = live


class Context:
    def __init__(
        self, broker: Broker, listener: Listener, client_host: str, connected: socket.socket
    ) -> None:
        self.broker = broker
        self.engine = broker.engine
        self.groups = broker.groups
        self.listener = listener
        self.node_id = listener.node.id
        self.client_host = client_host
        self.connection_id = secrets.randbits(63)  # Unique in the cluster.
        self.socket = connected  # For its options only.
        self.client_id = ""
        self.login = Login(broker.authenticator, client_host)
        self.session = WriteSession()
        # Memory for the answer being made: a Fetch's, and any other's. It is released once sent.
        self.answer_hold = Reservation(broker.answer_budget)
        self.listing_hold = Reservation(broker.listing_budget)
        # Set to close the connection once the requests already read are answered.
        self.closing = False

    @property
    def access(self) -> "Access":
        access = self.login.access()
        if access is None:
            raise Disconnect("it is not logged in")
        return access

    async def reserve(self, size: int) -> None:
        """Waits for memory for an answer that its request's size does not bound.

        `size` is the most that making it can hold.
        """
        hold = self.listing_hold
        if hold.size + size > SMALL_ANSWER or hold.budget.used > self.broker.limits.overspent:
            await hold.wait()
        hold.charge(min(size, hold.budget.limit))

    def all_nodes(self) -> Sequence[Node]:
        """Never empty. A client knows of every zone's, so that it can outlive its own zone's."""
        return self.listener.live() or [self.listener.node]

    def nodes(self) -> Sequence[Node]:
        """The brokers that this client is sent to. Never empty."""
        return routing.in_zone(self.all_nodes(), routing.zone_of(self.client_id))

    def node_for(self, key: str) -> Node:
        nodes = {node.id: node for node in self.nodes()}
        return nodes[routing.choose(key, list(nodes))]
