"""Describes a log (the storage of one partition): its offsets, and the index that locates them.

Offset ranges are half open. The entries of one log never overlap, and may leave gaps. Every entry
below `Bounds.compacted` is Parquet, and none above it is. Every record below `Bounds.stable` is
committed: those of an aborted transaction have left a gap.
"""

from enum import IntEnum
from typing import NamedTuple

from lakestream.api.errors import StreamPermanentlyDeleted

PACK_SUFFIX = ".pack"


def is_pack(key: str | None) -> bool:
    """Whether the key is that of a WAL object into which a compactor copied small entries."""
    return key is not None and key.endswith(PACK_SUFFIX)


class Tier(IntEnum):
    """Where an entry's records are: a shared WAL object, its own index row, or a Parquet object."""

    WAL = 0
    INLINE = 1
    PARQUET = 2


class LogState(IntEnum):
    """Whether a log takes appends, and if not, why. Only a mirror ever moves it back."""

    MIRRORING = -1  # Its records come from a mirror, which takes only a log with none of its own.
    OPEN = 0
    FENCED = 1
    RETIRED = 2  # Its stream was dropped and its data kept.
    PURGED = 3  # Its stream was dropped, and GC erases it.


class Bounds(NamedTuple):
    """The offsets that delimit a log, and its state."""

    start: int  # The log start offset: the lowest offset that a read may return.
    end: int  # The next offset to be assigned.
    compacted: int  # Records below it are in Parquet.
    materialized: int  # Records below it are in all of the stream's tables.
    state: LogState
    stable: int  # The last stable offset: from here on, a transaction may still be open.

    @property
    def committed(self) -> "Bounds":
        """The log as a reader of committed records sees it."""
        return self if self.stable == self.end else self._replace(end=self.stable)


class Extent(NamedTuple):
    """A range of bytes in an object."""

    position: int
    length: int

    @property
    def end(self) -> int:
        return self.position + self.length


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
    """One row of the index: where a range of a log's offsets is stored."""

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
        """Where its last extent ends. For a Parquet entry, that is the size of the object."""
        return self.extents[-1].end


class Appended(NamedTuple):
    """The answer to an append: its first offset, its time, and the log's start offset."""

    offset: int
    append_time: int
    log_start: int


class PartitionRead(NamedTuple):
    """What a fetch asks of one log."""

    log_id: int
    offset: int
    max_bytes: int


class PartitionData(NamedTuple):
    """What a fetch found in one log."""

    bounds: Bounds | None  # None when the log is gone.
    batches: bytes
    next_offset: int
    error: Exception | None = None


def dropped_error(log_id: int) -> StreamPermanentlyDeleted:
    return StreamPermanentlyDeleted(f"the stream of log {log_id} was dropped")
