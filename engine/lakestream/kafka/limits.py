"""Sets what the Kafka ports accept, and how much memory requests and responses may hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import Gauge

from lakestream.api.units import KIB, MIB
from lakestream.runtime.budget import Budget

SMALL_REQUEST = 512  # Up to this size a request, such as a heartbeat, has a budget of its own.
SMALL_RESPONSE = 64 * KIB  # Up to this size a response does not queue for `listing_memory`.

_USED = Gauge("lakestream_kafka_buffered_bytes", "Bytes held for Kafka clients.", ["budget"])


@dataclass(frozen=True)
class Limits:
    """The sizes, counts and times that one broker holds its Kafka clients to."""

    produce_request_bytes: int = 32 * MIB
    other_request_bytes: int = 8 * MIB
    login_request_bytes: int = 8 * KIB
    fetch_bytes: int = 8 * MIB  # A Fetch response stops here, unless its first batch is larger.
    fetch_wait_seconds: float = 30
    listing_bytes: int = 12 * MIB  # One response that lists configs, groups, offsets or producers.
    pipelined: int = 1024  # Requests that one connection may have waiting for their responses.

    connections: int = 4096
    prelogin_connections: int = 256  # Those that have not logged in, or have sent nothing yet.
    prelogin_seconds: float = 3  # After this, such a connection may be closed to admit another.
    # Producers whose receive buffer may grow to several MiB, for each 512 MiB of `process_memory`.
    large_buffer_connections: int = 8
    login_requests: int = 16
    login_seconds: float = 30
    idle_seconds: float = 600
    # While others wait for memory, a peer may take this long over one request or response.
    stall_seconds: float = 10

    produce_memory: int = 48 * MIB
    request_memory: int = 24 * MIB
    small_request_memory: int = 12 * MIB
    fetch_memory: int = 36 * MIB
    listing_memory: int = 12 * MIB  # For the responses of every API but Fetch.
    # Small responses skip the wait for `listing_memory`. Once its use passes this, they wait too.
    listing_overdraft: int = 48 * MIB
    login_memory: int = 4 * MIB
    # What the whole process must stay within. None without a limit, or beside other roles.
    process_memory: int | None = None
    kept_connections: int = 1024  # Memory pressure never leaves fewer connections than this.

    # How long a broker that has left Metadata keeps serving, so that the others notice first.
    linger_seconds: float = 1.5
    # How long a broker that is shutting down waits for responses to be written and read.
    drain_seconds: float = 20


class Budgets:
    """One broker's memory for requests and responses, split so that no load starves another.

    A slow store cannot stop heartbeats and fetches, slow consumers cannot stop producers, large
    requests cannot stop small ones, and peers that have not logged in cannot stop anyone.
    """

    def __init__(self, limits: Limits) -> None:
        self.produce = _budget("produce", limits.produce_memory)
        self.request = _budget("request", limits.request_memory)
        self.small_request = _budget("small_request", limits.small_request_memory)
        self.fetch = _budget("answer", limits.fetch_memory)  # Its label in the metric.
        self.listing = _budget("listing", limits.listing_memory)
        self.login = _budget("login", limits.login_memory)


def _budget(label: str, limit: int) -> Budget:
    budget = Budget(limit)
    _USED.labels(label).set_function(lambda: budget.used)
    return budget


class RequestClass(NamedTuple):
    """Says how large a request may be, and which budget holds a request of a given size."""

    label: str  # Names the limit in the log.
    max_bytes: Callable[[Limits], int]
    budget: Callable[[Budgets, int], Budget]


BEFORE_LOGIN = RequestClass(
    "before login", lambda limits: limits.login_request_bytes, lambda budgets, _: budgets.login
)
PRODUCE = RequestClass(
    "for Produce", lambda limits: limits.produce_request_bytes, lambda budgets, _: budgets.produce
)
ORDINARY = RequestClass(
    "for this API",
    lambda limits: limits.other_request_bytes,
    lambda budgets, size: budgets.request if size > SMALL_REQUEST else budgets.small_request,
)
