"""What the compactor reports about a stream's table and about a table catalog."""

from enum import StrEnum

from lakestream.api.values import Value


class MaterializationState(StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    DEGRADED = "DEGRADED"
    SUSPENDED = "SUSPENDED"
    PAUSED = "PAUSED"


class MaterializationStatus(Value, frozen=True):
    state: MaterializationState
    table: str
    lag_seconds: int = 0
    dead_letters: int = 0
    skipped: int = 0
    last_commit_ms: int | None = None
    message: str = ""


class CatalogStatus(Value, frozen=True):
    reachable: bool
    message: str = ""
