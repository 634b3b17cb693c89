"""Kafka's error codes, and which of them each of the engine's errors becomes.

Each client has its own list, for each API, of the codes that it retries. So an outage has no one
code: each handler names one that is on all of those lists, or else closes the connection.
"""

import enum
import logging

from lakestream.api import errors, topics
from lakestream.runtime.logging import warn_rate_limited

log = logging.getLogger(__name__)


class Code(enum.IntEnum):
    UNKNOWN_SERVER_ERROR = -1
    NONE = 0
    OFFSET_OUT_OF_RANGE = 1
    CORRUPT_MESSAGE = 2
    UNKNOWN_TOPIC_OR_PARTITION = 3
    LEADER_NOT_AVAILABLE = 5
    NOT_LEADER_OR_FOLLOWER = 6
    REQUEST_TIMED_OUT = 7
    MESSAGE_TOO_LARGE = 10
    OFFSET_METADATA_TOO_LARGE = 12
    COORDINATOR_LOAD_IN_PROGRESS = 14
    COORDINATOR_NOT_AVAILABLE = 15
    NOT_COORDINATOR = 16
    INVALID_TOPIC_EXCEPTION = 17
    NOT_ENOUGH_REPLICAS = 19
    INVALID_REQUIRED_ACKS = 21
    ILLEGAL_GENERATION = 22
    INCONSISTENT_GROUP_PROTOCOL = 23
    INVALID_GROUP_ID = 24
    UNKNOWN_MEMBER_ID = 25
    INVALID_SESSION_TIMEOUT = 26
    REBALANCE_IN_PROGRESS = 27
    INVALID_COMMIT_OFFSET_SIZE = 28
    TOPIC_AUTHORIZATION_FAILED = 29
    GROUP_AUTHORIZATION_FAILED = 30
    CLUSTER_AUTHORIZATION_FAILED = 31
    INVALID_TIMESTAMP = 32
    UNSUPPORTED_SASL_MECHANISM = 33
    ILLEGAL_SASL_STATE = 34
    UNSUPPORTED_VERSION = 35
    TOPIC_ALREADY_EXISTS = 36
    INVALID_PARTITIONS = 37
    INVALID_REPLICATION_FACTOR = 38
    INVALID_REPLICA_ASSIGNMENT = 39
    INVALID_CONFIG = 40
    NOT_CONTROLLER = 41
    INVALID_REQUEST = 42
    UNSUPPORTED_FOR_MESSAGE_FORMAT = 43
    POLICY_VIOLATION = 44
    OUT_OF_ORDER_SEQUENCE_NUMBER = 45
    DUPLICATE_SEQUENCE_NUMBER = 46
    INVALID_PRODUCER_EPOCH = 47
    TRANSACTIONAL_ID_AUTHORIZATION_FAILED = 53
    KAFKA_STORAGE_ERROR = 56
    SASL_AUTHENTICATION_FAILED = 58
    NON_EMPTY_GROUP = 68
    GROUP_ID_NOT_FOUND = 69
    FETCH_SESSION_ID_NOT_FOUND = 70
    UNKNOWN_LEADER_EPOCH = 75
    UNSUPPORTED_COMPRESSION_TYPE = 76
    MEMBER_ID_REQUIRED = 79
    GROUP_MAX_SIZE_REACHED = 81
    FENCED_INSTANCE_ID = 82
    GROUP_SUBSCRIBED_TO_TOPIC = 86
    INVALID_RECORD = 87
    UNKNOWN_TOPIC_ID = 100
    MISMATCHED_ENDPOINT_TYPE = 114
    UNSUPPORTED_ENDPOINT_TYPE = 115


class Disconnect(Exception):
    """Closes the connection without an answer. The message is logged."""


class KafkaError(errors.LakestreamError):
    """One topic or partition of a request gets this error code."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class StaleCatalog(KafkaError):
    """The catalog lacks a topic or partition, and could not be refreshed. It may exist."""

    def __init__(self) -> None:
        super().__init__(Code.LEADER_NOT_AVAILABLE, "the metadata store does not answer")


_OUTAGES = errors.StoreUnavailable | errors.MustStop | errors.Closed
_CODES: dict[type, Code] = {
    errors.AlreadyExists: Code.TOPIC_ALREADY_EXISTS,
    errors.BadTimestamps: Code.INVALID_TIMESTAMP,
    errors.BatchTooLarge: Code.MESSAGE_TOO_LARGE,
    errors.Closed: Code.KAFKA_STORAGE_ERROR,
    errors.CorruptBatch: Code.CORRUPT_MESSAGE,
    errors.DamagedObject: Code.CORRUPT_MESSAGE,
    errors.InvalidArgument: Code.INVALID_REQUEST,
    errors.InvalidBatch: Code.INVALID_RECORD,
    errors.LogFenced: Code.POLICY_VIOLATION,
    # It can come after a commit, so the outcome is unknown.
    errors.MustStop: Code.REQUEST_TIMED_OUT,
    errors.NoSuchStream: Code.UNKNOWN_TOPIC_OR_PARTITION,
    errors.NotStored: Code.KAFKA_STORAGE_ERROR,
    errors.OffsetOutOfRange: Code.OFFSET_OUT_OF_RANGE,
    errors.OutOfOrderSequence: Code.OUT_OF_ORDER_SEQUENCE_NUMBER,
    errors.PartitionLifecycleFenced: Code.UNKNOWN_TOPIC_OR_PARTITION,
    # Every client retries this one, and knows that the batch was not stored.
    errors.SequenceGap: Code.NOT_ENOUGH_REPLICAS,
    errors.StaleProducerEpoch: Code.INVALID_PRODUCER_EPOCH,
    # Retriable, and the outcome is unknown.
    errors.StoreUnavailable: Code.REQUEST_TIMED_OUT,
    errors.UnsupportedBatch: Code.UNSUPPORTED_FOR_MESSAGE_FORMAT,
    topics.InvalidPartitions: Code.INVALID_PARTITIONS,
    topics.InvalidTopicConfig: Code.INVALID_CONFIG,
    topics.InvalidTopicName: Code.INVALID_TOPIC_EXCEPTION,
}


def code_of(error: BaseException, outage: Code | None = None) -> Code:
    """`outage` replaces Produce's codes for a store that is down."""
    if isinstance(error, KafkaError):
        return outage if outage and isinstance(error, StaleCatalog) else error.code
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), None)
    if code is None:
        log.error("A Kafka request failed", exc_info=error)
        return Code.UNKNOWN_SERVER_ERROR
    if isinstance(error, errors.DamagedObject | errors.StoreUnavailable):
        warn_rate_limited(log, type(error).__name__, "A Kafka request failed: %s", error)
    return outage if outage and isinstance(error, _OUTAGES) else code


def partition_code_of(error: BaseException) -> Code:
    """For Fetch and the other requests to a partition's leader, apart from Produce."""
    return code_of(error, Code.NOT_LEADER_OR_FOLLOWER)


def failure(error: BaseException, outage: Code | None = None) -> dict[str, object]:
    """The error fields of a reply. What a store said is for the log, not for a tenant."""
    code = code_of(error, outage)
    hidden = isinstance(error, _OUTAGES) or code is Code.UNKNOWN_SERVER_ERROR
    message = "the broker cannot use its stores; its log has the cause" if hidden else str(error)
    return {"error_code": code, "error_message": message}
