"""A record, and what validation learns about a batch of them."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Record:
    """A record. `timestamp` is in milliseconds and defaults to now; a read sets `offset`."""

    value: bytes | None = None
    key: bytes | None = None
    headers: tuple[tuple[str, bytes | None], ...] = ()
    timestamp: int | None = None
    offset: int | None = None


class Codec(IntEnum):
    """How a batch's records are compressed, by the number in its attributes."""

    NONE = 0
    GZIP = 1
    SNAPPY = 2
    LZ4 = 3
    ZSTD = 4


class Batch(NamedTuple):
    """One validated batch inside the bytes that a client sent."""

    position: int
    size: int
    record_count: int
    max_timestamp: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    transactional: bool = False
