"""What the compactor reports about a stream's table and about a table catalog."""

from enum import StrEnum

from lakestream.api.values import Value

NO_COMPACTOR = "no compactor is running, so the table stands still"


class MaterializationState(StrEnum):
    """The state of a stream's table, as a Stream's status shows it."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    DEGRADED = "DEGRADED"
    SUSPENDED = "SUSPENDED"
    PAUSED = "PAUSED"


class RedriveStatus(Value, frozen=True, omit_defaults=False):
    """How far the last redrive of a table's dead letters has come."""

    request: int  # Counts the stream's redrives.
    done: bool = False
    passed: int = 0  # The letters that were applied to the table.
    superseded: int = 0  # Those that passed, but whose row a later record has replaced or removed.
    stayed: int = 0  # Once it is done: those that the dead-letter table still has.
    failure: str = ""  # Why it ended early.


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
    rescued: int = 0  # Values that went to `__rescued`, but for those that ordinary records cause.
    redrive: RedriveStatus | None = None
    materialized: int = 0  # The offsets that it has come to, summed over the partitions.
    filtered: int = 0
    # By partition, where the last commit's transform began to apply. None if there never was one.
    transform_offsets: tuple[int, ...] | None = None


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
    BAD_RECORDS = "BadRecords"
    VALUES_RESCUED = "ValuesRescued"


class Notice(Value, frozen=True):
    """Something about a stream that may need a person, such as a deletion that is held back."""

    kind: str  # A NoticeKind. A later release may have more.
    message: str
    policy_name: str = ""  # Of the additional policy whose table it is about, if any.
