"""What `lakestream status`, `show` and `dead-letters list` print. This module is public."""

import enum
from typing import Any

from lakestream.api.mirrors import MirrorStatus
from lakestream.api.status import MaterializationStatus, Notice
from lakestream.api.values import Value


class BrokerSummary(Value, frozen=True):
    """A live broker, and where its Kafka clients reach it."""

    id: int
    address: str
    zone: str | None


class StreamSummary(Value, frozen=True):
    """A stream, with its offsets summed over its partitions, and the state of its table."""

    namespace: str
    name: str  # Its topic, if it has one.
    partitions: int
    appended: int  # This and the next three are named as in a Stream's status.
    compacted: int
    materialized: int | None
    materialization: MaterializationStatus | None
    notices: tuple[Notice, ...] = ()
    additional: dict[str, MaterializationStatus] = {}  # By the name of the table's policy.


class GroupState(enum.StrEnum):
    """The states of a consumer group, as Kafka names them."""

    DEAD = "Dead"  # The group does not exist.
    EMPTY = "Empty"
    PREPARING = "PreparingRebalance"
    COMPLETING = "CompletingRebalance"
    ASSIGNING = "Assigning"  # This and the next are only in the consumer protocol.
    RECONCILING = "Reconciling"
    STABLE = "Stable"


class GroupSummary(Value, frozen=True):
    """A consumer group, and how far it is behind."""

    name: str
    namespace: str
    state: GroupState
    protocol_type: str
    members: int
    lag: int  # Offsets between its commits and the ends of those partitions.


class JournalStatus(Value, frozen=True, omit_defaults=False):
    """How new the bucket's copy of the database is. An idle cluster's last cut may be old."""

    last_cut_ms: int | None = None
    last_checkpoint_ms: int | None = None
    lag_seconds: int = 0  # How long a change has been in the database alone.
    message: str = ""  # What is amiss, if anything.
    next_recovery: str = ""  # The token of the cluster's next recovery.


NO_JOURNAL = JournalStatus(message="not begun: the brokers' release has none")


class Overview(Value, frozen=True):
    """A cluster at a glance, as `lakestream status` shows it."""

    cluster_id: str
    version: str
    brokers: list[BrokerSummary]
    streams: list[StreamSummary]
    groups: list[GroupSummary]
    journal: JournalStatus = NO_JOURNAL
    mirrors: dict[str, MirrorStatus] = {}


class TablePreview(Value, frozen=True):
    """A table's columns and some of its rows, as `lakestream show` shows them."""

    table: str
    columns: dict[str, str]  # Each column's type, in the table's order.
    rows: list[dict[str, Any]]


class DeadLetterReason(Value, frozen=True):
    """The dead letters that have one reason, and the place of the first. `reason` is that one's."""

    reason: str
    records: int
    partition: int
    offset: int


class DeadLetters(Value, frozen=True):
    """A dead-letter table's rows by reason, as `lakestream dead-letters list` shows them."""

    table: str
    records: int
    reasons: list[DeadLetterReason]
