"""Defines Kafka's error codes, and maps each of the engine's errors to one of them.

Each client has its own list, for each API, of the codes that it retries. So no one code suits an
outage: each handler names one that is on all of those lists, or else closes the connection.
"""

import enum
import logging

from lakestream.api import errors, topics
from lakestream.runtime.logging import warn_rate_limited

logger = logging.getLogger(__name__)


class Code(enum.IntEnum):
    """The error codes that this broker sends, under Kafka's names."""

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
    TOPIC_AUTHORIZATION_FAILED = 29
    GROUP_AUTHORIZATION_FAILED = 30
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
    INVALID_PRODUCER_EPOCH = 47
    INVALID_TXN_STATE = 48
    INVALID_PRODUCER_ID_MAPPING = 49
    INVALID_TRANSACTION_TIMEOUT = 50
    TRANSACTIONAL_ID_AUTHORIZATION_FAILED = 53
    SECURITY_DISABLED = 54
    OPERATION_NOT_ATTEMPTED = 55
    KAFKA_STORAGE_ERROR = 56
    SASL_AUTHENTICATION_FAILED = 58
    UNKNOWN_PRODUCER_ID = 59
    DELEGATION_TOKEN_AUTH_DISABLED = 61
    DELEGATION_TOKEN_REQUEST_NOT_ALLOWED = 64
    NON_EMPTY_GROUP = 68
    GROUP_ID_NOT_FOUND = 69
    FETCH_SESSION_ID_NOT_FOUND = 70
    UNSUPPORTED_COMPRESSION_TYPE = 76
    MEMBER_ID_REQUIRED = 79
    GROUP_MAX_SIZE_REACHED = 81
    FENCED_INSTANCE_ID = 82
    ELECTION_NOT_NEEDED = 84
    NO_REASSIGNMENT_IN_PROGRESS = 85
    GROUP_SUBSCRIBED_TO_TOPIC = 86
    INVALID_RECORD = 87
    UNSTABLE_OFFSET_COMMIT = 88
    PRODUCER_FENCED = 90
    RESOURCE_NOT_FOUND = 91
    DUPLICATE_RESOURCE = 92
    UNKNOWN_TOPIC_ID = 100
    TRANSACTIONAL_ID_NOT_FOUND = 105
    FENCED_MEMBER_EPOCH = 110
    UNRELEASED_INSTANCE_ID = 111
    UNSUPPORTED_ASSIGNOR = 112
    STALE_MEMBER_EPOCH = 113
    MISMATCHED_ENDPOINT_TYPE = 114
    UNSUPPORTED_ENDPOINT_TYPE = 115
    TRANSACTION_ABORTABLE = 120
    INVALID_REGULAR_EXPRESSION = 128


class Disconnect(Exception):
    """Closes the connection without a response. The message is logged."""


class KafkaError(errors.LakestreamError):
    """Fails one topic or partition of a request with the given code."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class StaleCatalog(KafkaError):
    """The catalog lacks a topic or partition, and could not be refreshed. It may exist."""

    def __init__(self) -> None:
        super().__init__(Code.LEADER_NOT_AVAILABLE, "the metadata store does not answer")


class NamedTwice(KafkaError):
    """The request names a topic, partition or resource more than once."""

    def __init__(self) -> None:
        super().__init__(Code.INVALID_REQUEST, "the request names it more than once")


OUTAGES = errors.StoreUnavailable, errors.MustStop, errors.Closed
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
    errors.MustStop: Code.REQUEST_TIMED_OUT,  # It can follow a commit: the outcome is unknown.
    errors.NoSuchStream: Code.UNKNOWN_TOPIC_OR_PARTITION,
    errors.NotStored: Code.KAFKA_STORAGE_ERROR,
    errors.OffsetOutOfRange: Code.OFFSET_OUT_OF_RANGE,
    errors.OutOfOrderSequence: Code.OUT_OF_ORDER_SEQUENCE_NUMBER,
    errors.PartitionLifecycleFenced: Code.UNKNOWN_TOPIC_OR_PARTITION,
    # Every client retries this one, and knows that the batch was not stored.
    errors.SequenceGap: Code.NOT_ENOUGH_REPLICAS,
    errors.StaleProducerEpoch: Code.INVALID_PRODUCER_EPOCH,
    errors.StoreUnavailable: Code.REQUEST_TIMED_OUT,  # Retriable, and the outcome is unknown.
    errors.UnsupportedBatch: Code.UNSUPPORTED_FOR_MESSAGE_FORMAT,
    topics.InvalidPartitions: Code.INVALID_PARTITIONS,
    topics.InvalidTopicConfig: Code.INVALID_CONFIG,
    topics.InvalidTopicName: Code.INVALID_TOPIC_EXCEPTION,
}


def code_of(error: BaseException, outage: Code | None = None) -> Code:
    """Returns an error's code. For a store that is down, that is `outage`, or else Produce's."""
    if isinstance(error, KafkaError):
        return outage if outage and isinstance(error, StaleCatalog) else error.code
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), None)
    if code is None:
        logger.error("A Kafka request failed", exc_info=error)
        return Code.UNKNOWN_SERVER_ERROR
    if isinstance(error, errors.DamagedObject | errors.StoreUnavailable):
        warn_rate_limited(logger, type(error).__name__, "A Kafka request failed: %s", error)
    return outage if outage and isinstance(error, OUTAGES) else code


def partition_code_of(error: BaseException) -> Code:
    """Returns the code for a request to a partition's leader, such as Fetch, but not Produce."""
    return code_of(error, Code.NOT_LEADER_OR_FOLLOWER)


def refusal(why: str) -> dict[str, object]:
    """Returns the error fields for a change that is never made through Kafka's protocol."""
    return {"error_code": Code.POLICY_VIOLATION, "error_message": why}


def failure(error: BaseException, outage: Code | None = None) -> dict[str, object]:
    """Returns a response's error fields. What a store said is logged, and kept from tenants."""
    code = code_of(error, outage)
    hidden = isinstance(error, OUTAGES) or code is Code.UNKNOWN_SERVER_ERROR
    message = "the broker cannot use its stores; its log has the cause" if hidden else str(error)
    return {"error_code": code, "error_message": message}
