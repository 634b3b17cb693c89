"""A log's extent and its index.

Offset ranges are half open. The entries of one log never overlap, and may leave gaps. Every entry
below `Bounds.compacted` is Parquet, and none above it is.
"""

from enum import IntEnum
from typing import NamedTuple


class Tier(IntEnum):
    WAL = 0
    INLINE = 1
    PARQUET = 2


class LogState(IntEnum):
    OPEN = 0
    FENCED = 1
    RETIRED = 2  # Its stream was dropped and its data kept.
    PURGED = 3  # Its stream was dropped, and GC erases it.


class Bounds(NamedTuple):
    start: int  # The trim marker: the lowest offset that a read may return.
    end: int  # The next offset to be assigned.
    compacted: int
    materialized: int
    state: LogState


class Extent(NamedTuple):
    """Bytes of an object."""

    position: int
    length: int


class RowGroup(NamedTuple):
    """A row group of a compacted object. It starts at the offset where the one before it ends."""

    end: int
    records: int
    size: int  # Its share of the entry's `size`.
    plain_size: int  # About what it takes as uncompressed batches.
    max_timestamp: int
    append_time: int
    position: int
    length: int
    checksum: int


class IndexEntry(NamedTuple):
    log_id: int
    start: int
    end: int
    tier: Tier
    records: int
    size: int  # Bytes as they were produced; what `retention.bytes` counts.
    max_timestamp: int
    first_append_time: int
    append_time: int  # By the database's clock; never decreases along a log.
    log_append_time: bool  # WAL and inline: the records are read with `append_time`.
    key: str | None
    extents: tuple[Extent, ...]  # WAL: the accepted batches. Parquet: the footer.
    checksum: int  # CRC32C of `extents` or of `inline`.
    groups: tuple[RowGroup, ...] = ()
    inline: bytes | None = None

    @property
    def stored_size(self) -> int:
        """The size of a Parquet entry's object."""
        return sum(self.extents[-1])


class Appended(NamedTuple):
    offset: int
    append_time: int
    log_start: int


class PartitionRead(NamedTuple):
    log_id: int
    offset: int
    max_bytes: int


class PartitionData(NamedTuple):
    bounds: Bounds | None  # None when the log is gone.
    batches: bytes
    next_offset: int
    error: Exception | None = None
