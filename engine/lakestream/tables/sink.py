"""What a table format must do to receive streams.

A sink stores rows and offsets. Decoding, bad records, evolution rules, merge order and offset
arithmetic are the materializer's, so a sink never sees a record it may have to turn down.

Invariants:
- Calls are synchronous and run on threads. A `Sink` is shared by threads; a `Table` never is.
- Every network call has a timeout of about `TIMEOUT` seconds. A sink never retries a commit.
- A `Table` is one state of the table. Its own writes advance it; after any error it is dropped,
  and the table is loaded again. It may be kept for many commits.
- An exception that is not one of those below counts as `SinkUnavailable`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import pyarrow as pa

if TYPE_CHECKING:
    from lakestream.api.capabilities import Capabilities
    from lakestream.api.policy import PartitionField, SortField, TableIdentifier

TIMEOUT = 20.0

Offsets = Mapping[int, int]
"""For each partition, the first offset that the table does not hold yet."""


class SinkError(Exception):
    """The message is shown in the stream's status, with the connection's secrets blanked."""


class SinkUnavailable(SinkError):
    """An outage or refused credentials: the stream is DEGRADED, and the work is tried again."""


class CommitConflict(SinkError):
    """The table changed since it was loaded, and nothing was written: load it and look again."""


class TableUnusable(SinkError):
    """Trying again cannot help: the stream is SUSPENDED until its policy or its table changes."""


@dataclass(frozen=True)
class Connection:
    """One TableCatalog as a policy sees it."""

    catalog: str
    values: Mapping[str, str] = field(repr=False)  # connection, then secrets, then overrides
    properties: Mapping[str, str]  # set on the tables that the sink creates


@dataclass(frozen=True)
class Layout:
    """How the policy wants the rows kept. None leaves a setting to the sink."""

    key: tuple[str, ...] = ()  # UPSERT and CDC: one row for each value of these columns
    partition_by: tuple[PartitionField, ...] = ()
    sort_by: tuple[SortField, ...] = ()  # the sink sorts
    compression: str | None = None  # ZSTD, SNAPPY, GZIP, LZ4, UNCOMPRESSED
    target_file_size_bytes: int | None = None
    snapshot_retention_ms: int | None = None
    max_snapshots: int | None = None
    row_retention_ms: int | None = None  # by `__timestamp`


@dataclass(frozen=True)
class Change:
    """One commit. Both tables may be empty: then only the offsets move."""

    source: str  # names one stream incarnation in one filling of the table; [A-Za-z0-9_-]
    start: Offsets  # what `Table.offsets` gave
    end: Offsets  # has every partition of `start`
    # Has exactly `Table.schema`'s columns, in order, with plain (not large) string, binary and
    # list types. With a key: each row replaces the row of its key, and no key occurs twice.
    rows: pa.Table
    # With a key: the key columns, `__partition`, `__offset` and `__timestamp` of each deletion.
    # No key is also in `rows`. A key that the table does not hold is not an error.
    deletes: pa.Table | None = None
    # For a sink whose capabilities are not `atomic`. The range is recorded before the commit, and
    # an interrupted commit is repeated with the same range, token and version.
    token: str = ""
    version: int = 0  # higher than that of every earlier change of this table; under 2**63


# Steps of evolution. A path names a column, then its members: a struct's by name, a list's as
# "element", a map's as "value". Paths are those of the table before any of the steps.
Path = tuple[str, ...]


@dataclass(frozen=True)
class AddColumn:
    parent: Path  # () for a top-level column
    column: pa.Field  # always nullable


@dataclass(frozen=True)
class WidenColumn:
    path: Path
    type: pa.DataType


@dataclass(frozen=True)
class RelaxColumn:
    path: Path


@dataclass(frozen=True)
class DropColumn:
    path: Path


@dataclass(frozen=True)
class RenameColumn:
    path: Path
    name: str


@dataclass(frozen=True)
class ReorderColumns:
    names: tuple[str, ...]  # every top-level column, as named after the other steps


Step = AddColumn | WidenColumn | RelaxColumn | DropColumn | RenameColumn | ReorderColumns


class Table(ABC):
    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns, in types for which `Sink.stored_type` changes nothing.

        Columns that the sink keeps for itself are left out. A field is nullable if the sink
        accepts a null for it.
        """

    @property
    @abstractmethod
    def claim(self) -> str | None:
        """The text last given to `create`, `replace` or `set_claim`: who writes here, and how."""

    @abstractmethod
    def set_claim(self, claim: str) -> None:
        """Store the claim. On a table that has none, this is adoption.

        Raises `TableUnusable` if the table cannot be written under this sink's guarantees.
        """

    @abstractmethod
    def offsets(self, source: str, partitions: int) -> Offsets:
        """What the table holds of `source`. Partitions never committed are left out.

        Raises `TableUnusable` if the table was rolled back. Nothing else raises for that, so
        that such a table can still be loaded and replaced.
        """

    @abstractmethod
    def replace(self, schema: pa.Schema, layout: Layout, claim: str) -> None:
        """Empty the table and give it this schema and layout.

        Like a commit, it raises `CommitConflict` if the table changed since it was loaded: a
        worker that stalled must not empty what its successor has filled.

        The claim is stored last or atomically: an interrupted call is repeated while the old
        claim stands. Offsets may be kept or dropped; the next `source` is a new one.
        """

    def arrange(self) -> None:  # noqa: B027
        """Bring the table to the layout it was loaded with. Called before its first commit.

        Writes nothing if nothing differs. Raises `TableUnusable`, naming the policy's field, if
        the format cannot make the change on a live table.
        """

    @abstractmethod
    def evolve(self, steps: Sequence[Step], schema: pa.Schema) -> None:
        """Apply steps that the sink's capabilities allow; `schema` is the result.

        In `schema`, new columns stand before `__partition`. A sink that can only add at the end
        does so.
        """

    @abstractmethod
    def commit(self, change: Change) -> None:
        """Store the rows and `change.end` together, or raise `CommitConflict`.

        The commit asserts the state it builds on, even when it has no rows. A sink that is not
        `atomic` writes the rows under `change.token`, so that a repeat adds nothing, and then
        the offsets, in such a way that a late repeat cannot lower them.
        """

    @abstractmethod
    def lookup(self, keys: pa.Table) -> pa.Table:
        """The current rows that equal some row of `keys` in its columns. It may give more."""

    @abstractmethod
    def newest(self, limit: int) -> pa.Table:
        """The current rows with the highest `__timestamp`, then `__offset`; newest first."""

    def rows_before(self, timestamp_ms: int) -> int | None:
        """How many rows have an earlier `__timestamp`; None if the sink cannot tell.

        The status shows it while a shorter `rowRetentionMs` waits to take effect.
        """
        return None

    def upkeep(self) -> None:  # noqa: B027
        """Merge small files, expire history and old rows. Called after commits, and hourly.

        It decides for itself what is due, and is cheap when nothing is.
        """


class Sink(ABC):
    """A catalog of tables. The constructor does no I/O."""

    # Only a sink from another package sets this; those of the built-in ones are in the api.
    capabilities: ClassVar[Capabilities]

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @abstractmethod
    def check(self) -> None:
        """Raise unless the catalog answers and accepts the credentials."""

    @abstractmethod
    def load(self, name: TableIdentifier, layout: Layout) -> Table | None:
        """The table as it is now, or None. Changes nothing: readers call it too."""

    @abstractmethod
    def create(self, name: TableIdentifier, schema: pa.Schema, layout: Layout, claim: str) -> Table:
        """Create the table, and its namespace if need be; `CommitConflict` if it exists."""

    def stored_type(self, leaf: pa.DataType) -> pa.DataType:
        """The type in which values of a type without members are kept: a time as text, say.

        Records give bool, int32, int64, float32, float64, string, binary, decimal128, date32,
        time64[us] and timestamp[us], in UTC or without a zone. The materializer converts, and a
        value that would not survive exactly is a bad record.
        """
        return leaf

    def stored_range(self, leaf: pa.DataType) -> tuple[int, int] | None:
        """The least and greatest raw value of a stored date or timestamp type, if it has limits."""
        return None

    def can_widen(self, old: pa.DataType, new: pa.DataType) -> bool:
        """Whether a column of one stored type can become another without a rewrite."""
        if pa.types.is_decimal(old) and pa.types.is_decimal(new):
            return bool(old.scale == new.scale and old.precision < new.precision)
        return (old, new) in ((pa.int32(), pa.int64()), (pa.float32(), pa.float64()))

    def refuse_name(self, name: str) -> str | None:
        """Why a column or struct member cannot have this name; None if it can."""
        return None

    def refuse_rows(self, rows: pa.Table, layout: Layout) -> list[tuple[pa.ChunkedArray, str]]:
        """Masks of the rows that the format would not give back as they are, each with why."""
        return []

    def close(self) -> None:  # noqa: B027
        """Release connections."""
