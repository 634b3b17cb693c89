"""What the compactor reports about a stream's table and about a table catalog."""

from enum import StrEnum

from lakestream.api.values import Value


class MaterializationState(StrEnum):
    """The state of a stream's table, as a Stream's status shows it."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    DEGRADED = "DEGRADED"
    SUSPENDED = "SUSPENDED"
    PAUSED = "PAUSED"


class MaterializationStatus(Value, frozen=True, omit_defaults=False):
    """How a stream's table is doing, and which records it lacks."""

    state: MaterializationState
    table: str
    lag_seconds: int = 0  # How long it has lacked a record, beyond its commit interval.
    dead_letters: int = 0
    skipped: int = 0
    last_commit_ms: int | None = None
    message: str = ""
    missed: int = 0  # Offsets that were deleted from the log before they reached the table.
    rebuild_refused: bool = False


class CatalogStatus(Value, frozen=True):
    """Whether the compactor can reach a table catalog."""

    reachable: bool
    message: str = ""


class NoticeKind(StrEnum):
    """The kinds of `Notice` that this release gives."""

    TABLE_HELD = "TableHeld"
    RECORDS_EXPIRING = "RecordsExpiring"
    TABLE_EXPIRING = "TableExpiring"
    CONFINED = "Confined"
    INTERNAL_TOPIC = "InternalTopic"


class Notice(Value, frozen=True):
    """Something that the engine holds back for a stream, and what will come of it."""

    kind: str  # A NoticeKind. A later release may have more.
    message: str
