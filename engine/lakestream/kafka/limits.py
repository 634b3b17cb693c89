"""What the Kafka port accepts, and how much memory it may hold."""

from dataclasses import dataclass

from lakestream.api.units import KIB, MIB

SMALL_REQUEST = 512  # Such as a heartbeat.
SMALL_ANSWER = 64 * KIB  # Goes ahead of those that wait for memory.


@dataclass(frozen=True)
class Limits:
    produce_request_bytes: int = 32 * MIB
    other_request_bytes: int = 8 * MIB
    login_request_bytes: int = 8 * KIB
    # A Fetch answer stops here, unless its first batch alone is larger.
    fetch_bytes: int = 8 * MIB
    fetch_wait_seconds: float = 30
    # Of topics, configs, groups, offsets or producers.
    listing_bytes: int = 12 * MIB
    # Requests that one connection may have waiting for their answers.
    pipelined: int = 1024

    connections: int = 4096
    strangers: int = 256  # Connections that have not logged in or spoken yet.
    stranger_seconds: float = 3  # After which one gives way to another.
    # For each 512 MiB of `process_memory`: producers whose receive queue may grow to several MiB.
    large_buffer_connections: int = 8
    login_requests: int = 16
    login_seconds: float = 30
    idle_seconds: float = 600
    # While others wait for memory, a peer may take this long over one request or answer.
    stall_seconds: float = 10

    # The memory budget is split, so that a slow store cannot stop heartbeats and fetches, nor
    # slow consumers the producers, nor large requests the small, nor strangers anyone.
    produce_memory: int = 48 * MIB
    request_memory: int = 24 * MIB
    small_request_memory: int = 12 * MIB
    answer_memory: int = 36 * MIB
    listing_memory: int = 12 * MIB
    overspent: int = 48 * MIB  # Of `listing_memory`, by answers that went ahead.
    login_memory: int = 4 * MIB
    # What the whole process must stay within. None without a limit, or beside other roles.
    process_memory: int | None = None
    kept_connections: int = 1024  # So many are not closed for that.

    # How long a broker that has left Metadata serves on, until the others have noticed.
    linger_seconds: float = 1.5
    # How long a broker that is shutting down waits for answers to be written and read.
    drain_seconds: float = 20
