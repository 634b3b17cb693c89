"""Holds what a handler knows: the broker it runs in, the client it serves, and what that may do."""

import asyncio
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lakestream.auth.acl import BoundAccess, RequiredAcl
from lakestream.auth.authenticator import Authenticator
from lakestream.groups.coordinator import GroupCoordinator
from lakestream.kafka import routing
from lakestream.kafka.limits import SMALL_RESPONSE, Budgets, Limits
from lakestream.kafka.login import Login
from lakestream.kafka.routing import Node
from lakestream.kafka.wire.errors import Disconnect
from lakestream.runtime.budget import Reservation
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.monitor import StoreMonitor
from lakestream.storage.logs import Logs
from lakestream.storage.read.reader import LogReader
from lakestream.storage.read.tail import Tail
from lakestream.storage.write.session import WriteSession
from lakestream.storage.write.writer import WalWriter
from lakestream.transactions.coordinator import TransactionCoordinator


@dataclass(kw_only=True)
class Broker:
    """The services and the memory that all the connections of one broker share."""

    cluster_id: str
    catalog: CatalogCache
    monitor: StoreMonitor
    logs: Logs
    reader: LogReader
    tail: Tail
    writer: WalWriter
    groups: GroupCoordinator
    transactions: TransactionCoordinator
    authenticator: Authenticator
    limits: Limits
    all_upgraded: Callable[[], bool]  # False while a live broker runs a release of an older format.

    def __post_init__(self) -> None:
        self.budgets = Budgets(self.limits)
        self.large_buffer_connections = 0  # How many now hold one of the slots in `Limits`.
        self.time_searches = asyncio.Semaphore(4)  # Few at once, as each decodes stored records.
        self.conversions = asyncio.Lock()  # For a Produce whose batches may grow in another codec.
        self.draining: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class Listener(NamedTuple):
    """One Kafka port: the node that it presents itself as, and the nodes its clients can reach."""

    name: str
    node: Node
    live_nodes: Callable[[], Sequence[Node]]


class Client:
    """The state that one connection keeps from request to request."""

    def __init__(self, broker: Broker, listener: Listener, host: str, sock: socket.socket) -> None:
        self.broker, self.listener, self.host = broker, listener, host
        self.socket = sock  # Only to read its options.
        self.id = ""  # The `client.id` of its latest request.
        self.connection_id = secrets.randbits(63)  # Unique in the cluster.
        self.login = Login(broker.authenticator, host)
        self.logged_in = False  # Stays set even if the login ends later.
        self.session = WriteSession()
        # Memory for the response being made, a Fetch's or any other's. It is released once sent.
        self.fetch_reservation = Reservation(broker.budgets.fetch)
        self.listing_reservation = Reservation(broker.budgets.listing)
        self.closing = False  # Set it to close once the requests already read have responses.

    async def reserve(self, size: int) -> None:
        """Waits for memory to make a response that can be far larger than its request."""
        reservation, budget = self.listing_reservation, self.broker.budgets.listing
        small = reservation.size + size <= SMALL_RESPONSE
        if not small or budget.used > self.broker.limits.listing_overdraft:
            await reservation.wait()
        reservation.charge(min(size, budget.limit))

    def all_nodes(self) -> Sequence[Node]:
        """Lists the brokers of every zone, so that a client outlives its own zone. Never empty."""
        return self.listener.live_nodes() or [self.listener.node]

    def nodes(self) -> dict[int, Node]:
        """Returns, by id, the brokers that this client is sent to: its zone's, if it has any."""
        nodes = self.all_nodes()
        return {node.id: node for node in routing.in_zone(nodes, routing.zone_of(self.id, nodes))}

    def controller_id(self) -> int:
        return min(self.nodes())

    def coordinator_of(self, group: str) -> Node:
        nodes = self.nodes()
        return nodes[routing.choose(group, list(nodes))]


class Context:
    """What the dispatcher hands to a handler, for one request."""

    __slots__ = ("_acl", "broker", "client")

    def __init__(self, client: Client, acl: RequiredAcl) -> None:
        self.broker, self.client, self._acl = client.broker, client, acl

    @property
    def access(self) -> BoundAccess:
        """The caller's rules as of now, bound to the operations on the API's row of the table."""
        access = self.client.login.access()
        if access is None:
            raise Disconnect("it is not logged in")
        return BoundAccess(access, self._acl)
