"""Lets a Python program use streams without a broker. `lakestream` exports these names."""

from lakestream.api.errors import (
    AlreadyExists,
    BatchTooLarge,
    Closed,
    DamagedObject,
    InvalidArgument,
    InvalidRecord,
    LakestreamError,
    LogFenced,
    MustStop,
    NamespaceNotEmpty,
    NoSuchNamespace,
    NoSuchStream,
    NotStored,
    OffsetOutOfRange,
    PartitionLifecycleFenced,
    StoreUnavailable,
    StreamPermanentlyDeleted,
)
from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.records import Record
from lakestream.api.resolution import Resolution
from lakestream.api.status import MaterializationState, MaterializationStatus
from lakestream.api.streams import Namespace, SchemaType, StreamSchema
from lakestream.library.catalog import StreamCatalog, open
from lakestream.library.cursor import LogCursor
from lakestream.library.log import Log
from lakestream.library.streams import StreamReader, StreamWriter
from lakestream.library.values import (
    EntryMetadata,
    LogEntry,
    ReadResult,
    StreamIdentifier,
    StreamLayout,
    StreamMetadata,
    StreamPosition,
)

__all__ = [
    "AlreadyExists",
    "BatchTooLarge",
    "Closed",
    "DamagedObject",
    "EntryMetadata",
    "InvalidArgument",
    "InvalidRecord",
    "LakestreamError",
    "Log",
    "LogCursor",
    "LogEntry",
    "LogFenced",
    "MaterializationPolicy",
    "MaterializationState",
    "MaterializationStatus",
    "MustStop",
    "Namespace",
    "NamespaceNotEmpty",
    "NoSuchNamespace",
    "NoSuchStream",
    "NotStored",
    "OffsetOutOfRange",
    "PartitionLifecycleFenced",
    "ReadResult",
    "Record",
    "Resolution",
    "SchemaType",
    "StoreUnavailable",
    "StreamCatalog",
    "StreamIdentifier",
    "StreamLayout",
    "StreamMetadata",
    "StreamPermanentlyDeleted",
    "StreamPosition",
    "StreamReader",
    "StreamSchema",
    "StreamWriter",
    "TableCatalog",
    "open",
]
