"""A cluster at a glance, for people."""

import enum
from typing import Any

from lakestream.api.status import MaterializationStatus, Notice
from lakestream.api.values import Value


class BrokerSummary(Value, frozen=True):
    id: int
    address: str
    zone: str | None


class StreamSummary(Value, frozen=True):
    namespace: str
    name: str  # Its topic, if it has one.
    partitions: int
    appended: int  # These four are named as in a Stream's status.
    compacted: int
    materialized: int | None
    materialization: MaterializationStatus | None
    notices: tuple[Notice, ...] = ()


class GroupState(enum.StrEnum):
    DEAD = "Dead"  # The group does not exist.
    EMPTY = "Empty"
    PREPARING = "PreparingRebalance"
    COMPLETING = "CompletingRebalance"
    STABLE = "Stable"


class GroupSummary(Value, frozen=True):
    name: str
    namespace: str
    state: GroupState
    protocol_type: str
    members: int
    lag: int  # Offsets between its commits and the ends of those partitions.


class Overview(Value, frozen=True):
    """What `lakestream status` shows."""

    cluster_id: str
    version: str
    brokers: list[BrokerSummary]
    streams: list[StreamSummary]
    groups: list[GroupSummary]


class TablePreview(Value, frozen=True):
    """What `lakestream show` shows."""

    table: str
    columns: dict[str, str]  # Each column's type, in the table's order.
    rows: list[dict[str, Any]]
