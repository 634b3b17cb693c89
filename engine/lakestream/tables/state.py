"""What the compactor remembers about each stream's table. Values only, with no SQL.

A table's own commit is the truth about the offsets it holds. The copy in `Progress` tells a table
that went back or vanished from a new one, and holds the start while there is no table.
"""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from lakestream.api.policy import TableRetention
from lakestream.api.status import MaterializationState as State
from lakestream.api.status import RedriveStatus
from lakestream.api.values import Value
from lakestream.tables.misfits import Tally
from lakestream.tables.source_history import SourceHistory


class RecordKeys(Value, frozen=True):
    """What a stream's Debezium events have shown of their record keys, and of their source."""

    shared: bool = False  # Several rows have one key, so it names none of them.
    # Never stored. The events are a selection, in which a key may only seem to be shared.
    selected: bool = False
    # The changes of key of which the table has only one event: see `prepare.key_changes`.
    awaited: dict[str, tuple[str, ...] | None] = {}
    source: SourceHistory = SourceHistory()


class PendingBlock(Value, frozen=True):
    """A block whose commit has begun. Whoever finds it finishes exactly this block."""

    start: dict[int, int]
    end: dict[int, int]
    version: int  # See `sink.Change.version`.
    dead_letters: int = 0
    skipped: int = 0
    missed: int = 0
    gap: str = ""  # Describes the `missed` offsets, which were deleted before they were read.
    record_keys: RecordKeys = RecordKeys()
    caught_up_ms: int = 0  # If it reaches the ends of all logs: when those were read.
    rescued: int = 0
    tally: Tally = Tally()
    # The `prepare.keyless.Matches`, where the sink may have removed some of those rows already.
    matches: dict[int, tuple[int, int, int]] | None = None
    merged: bool = False  # Its logs were merged for the sake of another table that shared it.
    filtered: int = 0


class DeferredRetention(Value, frozen=True):
    """An edit of a table's retention that deletes more, while it waits for the grace period."""

    wanted: TableRetention
    until_ms: int
    stream_version: int  # With another, the policy may have gone and come back meanwhile.
    rows: int | None = None  # How many it will delete, once they have been counted.


class Removals(Value, frozen=True):
    """Where a keyed table's deletions and truncations end. A redrive need not look beyond."""

    # No record from these offsets on, and before those of `through`, has removed a row.
    below: dict[int, int] = {}
    through: dict[int, int] = {}

    def at(self, position: Mapping[int, int]) -> dict[int, int]:
        """Returns `below` for a table at `position`, which may have come there unobserved."""
        unseen = {p: offset for p, offset in position.items() if offset > self.through.get(p, 0)}
        return self.below | {p: max(end, self.below.get(p, 0)) for p, end in unseen.items()}

    def after(
        self, start: Mapping[int, int], end: Mapping[int, int], removals: Mapping[int, int]
    ) -> "Removals":
        """Adds a block between these offsets, whose own removals end at `removals`."""
        below = self.at(start)
        below |= {p: max(offset, below.get(p, 0)) for p, offset in removals.items()}
        return Removals(below, dict(end))


class Round(Value, frozen=True):
    """What one round of a redrive adds to the counts, once its letters have left their table."""

    witness: bytes  # The position of one of those letters.
    passed: int = 0
    superseded: int = 0
    rescued: int = 0


class Redrive(Value, frozen=True):
    """The last redrive of a table's dead letters: see `delivery.redrive`."""

    status: RedriveStatus = RedriveStatus(0, done=True)
    cursor: bytes = b""  # The letters up to this position have been tried.
    closing: Round | None = None  # The round whose letters were about to leave.
    unconfirmed: tuple[str, ...] = ()  # The names of its appends that may yet reach the table.


class Progress(Value, frozen=True):
    """How far a stream's table has come, and in what state it is. It is stored as JSON."""

    table: str
    target: str  # A digest of where the table is. With another, all of this starts afresh.
    rebuild_token: str = ""
    token_level: int = 0  # Who gives that token: 0 the cluster, 1 the namespace, 2 the stream.
    # An overriding token was removed, so the namespace's or the cluster's applies. The next attempt
    # writes that one into the table's claim without emptying the table.
    inheriting: bool = False
    generation: str = ""  # Of the table, once there has been one.
    key: tuple[str, ...] = ()
    start_rule: str = ""  # The start position from which `origin` was worked out.
    origin: dict[int, int] = {}  # Where to go on from while the table holds no offsets.
    offsets: dict[int, int] = {}  # Those that the table had committed when it was last seen.
    # Retention waits here until the table is opened, since a former target may be this same table.
    hold: dict[int, int] = {}
    pending: PendingBlock | None = None
    version: int = 0  # That of the last block.
    state: State = State.PENDING
    message: str = ""
    stopped_at_record: bool = False  # It is SUSPENDED at a record that the table must not pass.
    dead_letters: int = 0
    skipped: int = 0
    missed: int = 0
    gap: str = ""
    last_commit_ms: int | None = None
    first: dict[int, int] = {}  # The table has nothing from below these offsets.
    # The progress under the last token, until the rebuild has emptied the table.
    superseded: "Progress | None" = None
    rebuild_refused: bool = False
    declared_rule: str = ""  # The start position at the last attempt, even if it had no effect.
    retention: TableRetention | None = None  # As it was last applied.
    deferred: DeferredRetention | None = None
    record_keys: RecordKeys = RecordKeys()
    caught_up_ms: int = 0  # The table has every record from before this time.
    interval_ms: int = 0  # How long it then rests, as that was last applied.
    full_records: int = 0  # So many records like the last block's fill a block, which never waits.
    rewrite: str = ""  # The `delivery.rewrite.Plan` that the table must finish first.
    # Why the table refused to retype a field for its records. An edit brings another try.
    refused_retypes: dict[str, str] = {}
    rescued: int = 0
    recent: tuple[Tally, ...] = ()  # See `misfits`.
    removals: Removals = Removals()
    redrive: Redrive = Redrive()
    filtered: int = 0
    transform: str = ""  # A digest of the last block's transform,
    transform_offsets: dict[int, int] = {}  # and the offsets from which that has applied.
    unseen: tuple[str, ...] = ()  # The fields that it names, and that no record has had since.

    @property
    def position(self) -> Mapping[int, int]:
        """Where the next block starts. A partition that is not named is read from its start."""
        return self.offsets or self.origin

    def needed_from(self, partition: int) -> int:
        """The offset from which retention must keep the partition's records for this table."""
        holds = (self.hold, self.superseded.position if self.superseded else {})
        return min(each.get(partition, 0) for each in (self.position, *filter(None, holds)))

    @property
    def may_rest(self) -> bool:
        """A table that has failed or stopped does not wait for its interval."""
        return self.state not in (State.DEGRADED, State.SUSPENDED)


class CatalogCheck(NamedTuple):
    """The result of the last health check of a table catalog."""

    failure: str = ""
    since_ms: int = 0


def digest(*values: object) -> str:
    """Returns a hash of the values that is the same in every process."""
    plain = msgspec.to_builtins(values, str_keys=True)
    return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).hexdigest()[:32]
