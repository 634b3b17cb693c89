"""Every error that the engine raises on purpose. Each says whether trying again can help."""

import array
import itertools
from collections.abc import Iterable

MAX_NAMED_RECORDS = 1000


class LakestreamError(Exception):
    """The base of the engine's errors. `retriable` says whether the same call may later succeed."""

    retriable = False


class InvalidArgument(LakestreamError, ValueError):
    """A value that the caller gave cannot be used."""


class Closed(LakestreamError):
    """A handle was used after it was closed."""


class AlreadyExists(LakestreamError):
    """The name is taken."""


class NoSuchNamespace(LakestreamError):
    """The namespace does not exist."""


class NamespaceNotEmpty(LakestreamError):
    """The namespace still holds streams."""


class NoSuchStream(LakestreamError):
    """The stream does not exist."""


class StreamPermanentlyDeleted(NoSuchStream):
    """The stream was dropped, and its identifier can never be used again."""


class LogFenced(LakestreamError):
    """The log takes no more appends."""


class PartitionLifecycleFenced(LogFenced):
    """The log belongs to a stream that was dropped."""


class TopicIsMirrored(LogFenced):
    """A mirror fills the topic, which takes no appends until it is promoted."""


class TopicHasRecords(LakestreamError):
    """A mirror cannot take the topic, since that has records of its own."""


class OffsetOutOfRange(LakestreamError):
    """The offset lies below the log's start or beyond its end."""


class InvalidBatch(InvalidArgument):
    """A record batch was refused, and nothing of it was stored."""


class CorruptBatch(InvalidBatch):
    """The batch's lengths or checksum are wrong."""


class InvalidRecord(InvalidBatch):
    """The batch is intact, but breaks a rule of the format or of the topic."""


class BadRecords(InvalidRecord):
    """Names the first records that break a topic's rule, so that a client can resend the others."""

    def __init__(self, message: str, indexes: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.indexes = array.array("i", itertools.islice(indexes, MAX_NAMED_RECORDS))


class BadTimestamps(BadRecords):
    """Some records have timestamps that are further from now than their topic allows."""


class BatchTooLarge(InvalidBatch):
    """The batch is past a size limit."""


class UnsupportedBatch(InvalidBatch):
    """The batch has an old format."""


class SequenceGap(LakestreamError):
    """An earlier batch of this producer has not arrived; it may be in flight on another broker."""

    retriable = True


class OutOfOrderSequence(LakestreamError):
    """A sequence gap did not close in time."""


class StaleProducerEpoch(LakestreamError):
    """The producer has written with a newer epoch."""


class StoreUnavailable(LakestreamError):
    """A store did not answer, or refused the call. A write that raises it may have happened."""

    retriable = True


class NotStored(StoreUnavailable):
    """An append failed before its commit was tried, so it is certainly absent."""


class DamagedObject(LakestreamError):
    """A stored object is missing or fails its checksum."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"object {key} {cause}")
        self.key = key
        self.cause = cause


class MissingObject(DamagedObject):
    """There is no object under the key."""

    def __init__(self, key: str) -> None:
        super().__init__(key, "is missing")


class LeaseLost(LakestreamError):
    """Another worker has taken the work over."""

    retriable = True


class OlderProcesses(LakestreamError):
    """The edit needs a format that some running process cannot read."""

    retriable = True


class MustStop(LakestreamError):
    """Going on could damage the stores: the process has to stop."""


class StoresNotPaired(MustStop):
    """The database is empty, another cluster's, or older than the object store knows it to be."""


class BehindTheJournal(StoresNotPaired):
    """The bucket has a cut of the database with changes that the database lacks."""


class FormatTooNew(MustStop):
    """The stores hold a format that this release cannot read."""
