"""A cluster at a glance, for people."""

from typing import Any

from lakestream.api.status import MaterializationStatus, Notice
from lakestream.api.values import Value
from lakestream.groups.classic import GroupSummary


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
