"""Defines the values that the library takes and returns. Each is a frozen snapshot."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import MaterializationPolicy
from lakestream.api.records import Record
from lakestream.api.streams import StreamSchema


class StreamIdentifier(NamedTuple):
    """The name of a stream within its cluster."""

    namespace: str
    name: str

    @property
    def full_name(self) -> str:
        """The identifier as `namespace/name`."""
        return f"{self.namespace}/{self.name}"

    @classmethod
    def of(cls, stream: "StreamIdentifier | str") -> "StreamIdentifier":
        """Returns the identifier for `namespace/name`. Raises `InvalidArgument` without a slash."""
        if not isinstance(stream, str):
            return cls(*stream)
        namespace, slash, name = stream.partition("/")
        if not slash:
            raise InvalidArgument(f"{stream[:80]!r} is not a stream identifier: use namespace/name")
        return cls(namespace, name)


class StreamPosition(NamedTuple):
    """Where a record is: its log, and its offset there."""

    log_id: int
    offset: int


@dataclass(frozen=True, slots=True)
class StreamLayout:
    """The logs of a stream, one for each partition."""

    log_ids: tuple[int, ...]  # In partition order.

    @property
    def log_count(self) -> int:
        """The number of partitions."""
        return len(self.log_ids)

    def resolve_for_write(self, routing_key: int | bytes) -> int:
        """Returns the log id for a partition, or for a key as Kafka's Java client routes it.

        Raises `InvalidArgument` for anything else.
        """
        if isinstance(routing_key, bytes | bytearray | memoryview):
            from kafka.partitioner.default import murmur2

            routing_key = (murmur2(bytes(routing_key)) & 0x7FFFFFFF) % self.log_count
        if not isinstance(routing_key, int) or not 0 <= routing_key < self.log_count:
            raise InvalidArgument(
                f"{routing_key!r:.40} is neither a key as bytes "
                f"nor a partition from 0 to {self.log_count - 1}"
            )
        return self.log_ids[routing_key]

    def position(self, log_id: int, offset: int) -> StreamPosition:
        """Returns the position, or raises `InvalidArgument` if the log is not one of these."""
        if log_id not in self.log_ids:
            raise InvalidArgument(f"log {log_id} is not part of this stream")
        return StreamPosition(log_id, offset)


@dataclass(frozen=True, slots=True)
class StreamMetadata:
    """A stream as the catalog described it at one moment."""

    identifier: StreamIdentifier
    topic: str | None  # What Kafka clients call it.
    layout: StreamLayout
    config: Mapping[str, str]
    schema: StreamSchema
    properties: Mapping[str, str]
    source_revision: int  # The last that `replace_stream_properties` applied.
    materialization: MaterializationPolicy | None
    metadata_version: int


@dataclass(frozen=True, slots=True)
class EntryMetadata:
    """Offsets that are stored together: what one flush wrote, or a compacted row group."""

    offset: int
    end: int  # Exclusive.
    record_count: int  # Less than the offsets it spans once keys are compacted.
    size: int  # Bytes as they were produced.
    timestamp: int  # When its last record was appended, in ms; never decreases along a log.


@dataclass(frozen=True, slots=True)
class LogEntry:
    """A Kafka record batch, cut to the bounds of the read. Compaction redraws batches."""

    records: tuple[Record, ...]
    offset: int  # Of its first record.

    @property
    def record_count(self) -> int:
        """The number of records."""
        return len(self.records)


@dataclass(frozen=True, slots=True)
class ReadResult:
    """What one read returned, and the offset at which the next should start."""

    entries: tuple[LogEntry, ...]
    next_offset: int

    @property
    def records(self) -> list[Record]:
        """The records of all entries, in offset order."""
        return [record for entry in self.entries for record in entry.records]
