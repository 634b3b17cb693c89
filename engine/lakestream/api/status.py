"""What the compactor reports about a stream's table and about a table catalog."""

from enum import StrEnum

from lakestream.api.values import Value


class MaterializationState(StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    DEGRADED = "DEGRADED"
    SUSPENDED = "SUSPENDED"
    PAUSED = "PAUSED"


class MaterializationStatus(Value, frozen=True, omit_defaults=False):
    state: MaterializationState
    table: str
    lag_seconds: int = 0  # The age of the oldest record that the table lacks.
    dead_letters: int = 0
    skipped: int = 0
    last_commit_ms: int | None = None
    message: str = ""
    missed: int = 0  # Offsets that were deleted from the log before they reached the table.


class CatalogStatus(Value, frozen=True):
    reachable: bool
    message: str = ""
