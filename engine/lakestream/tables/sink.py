"""The contract that a sink implements so that streams can be written to its table format.

Subclass `Sink` and `Table`; `lakestream.tables.toolkit` has optional helpers. A sink only stores
rows and offsets. The compactor handles decoding, bad records, evolution rules, merge order and
offset arithmetic, so a sink never sees a record that it may have to reject.

Invariants:
- Calls are synchronous and run on threads. A `Sink` is shared by threads; a `Table` never is.
- Every network call has a timeout of about `TIMEOUT` seconds. A sink never retries a commit.
- A `Table` is one state of the table. Its own writes advance it; after any error it is dropped,
  and the table is loaded again. It may be kept for many commits.
- An exception that is not one of those below counts as `SinkUnavailable`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import pyarrow as pa

from lakestream.api.capabilities import Capabilities
from lakestream.api.policy import PartitionField, SortField, TableIdentifier

TIMEOUT = 20.0

Offsets = Mapping[int, int]
"""For each partition, the first offset that the table does not hold yet."""


class SinkError(Exception):
    """Base of a sink's errors. The stream's status shows the message, with secrets blanked."""


class SinkUnavailable(SinkError):
    """Raised for an outage or refused credentials. The stream is DEGRADED, and work is retried."""


class CommitConflict(SinkError):
    """Raised when the table changed since it was loaded. Nothing was written; it is reloaded."""


class TableUnusable(SinkError):
    """Raised when no retry can help. The stream is SUSPENDED until its policy or table changes."""


@dataclass(frozen=True)
class Connection:
    """The settings with which a sink reaches one TableCatalog, with a policy's overrides."""

    catalog: str  # the TableCatalog's name
    values: Mapping[str, str] = field(repr=False)  # overrides win over secrets over `connection`
    properties: Mapping[str, str]  # set on the tables that the sink creates


@dataclass(frozen=True)
class Layout:
    """How the policy wants the table's rows stored. None leaves a setting to the sink."""

    key: tuple[str, ...] = ()  # UPSERT and CDC: one row for each value of these columns
    partition_by: tuple[PartitionField, ...] = ()
    sort_by: tuple[SortField, ...] = ()  # Rows arrive unsorted: the sink sorts them.
    compression: str | None = None  # ZSTD, SNAPPY, GZIP, LZ4, UNCOMPRESSED
    target_file_size_bytes: int | None = None
    snapshot_retention_ms: int | None = None
    max_snapshots: int | None = None
    row_retention_ms: int | None = None  # by `__timestamp`


@dataclass(frozen=True)
class Change:
    """The rows and offsets of one commit. With no rows and no deletes, only the offsets move."""

    # Whose offsets these are, in [A-Za-z0-9_-]. New for a recreated topic or a rebuild.
    source: str
    start: Offsets  # what `Table.offsets` returned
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
    # For a sink whose capabilities have `truncates`: every row that the table holds is deleted
    # first, in the same commit. Its columns, claim and history stay.
    truncate: bool = False


@dataclass(frozen=True)
class Rewrite:
    """A change of every row of a table, which may give its columns other types."""

    # Names the change, in [A-Za-z0-9_-]. Under one name, `convert` gives one result for a row.
    name: str
    # Has the table's columns in their order, and may have more, which are nullable.
    schema: pa.Schema
    # Turns some of the table's rows into rows of `schema`, in their order. It may leave rows out.
    # Keys that differ still differ afterwards.
    convert: Callable[[pa.Table], pa.Table]
    claim: str


# The steps of schema evolution follow. A path names a column, then its members: a struct's by name,
# a list's as "element", a map's as "value". Paths refer to the table before any of the steps.
Path = tuple[str, ...]


@dataclass(frozen=True)
class AddColumn:
    """Add a column, or a member of a struct."""

    parent: Path  # () for a top-level column
    column: pa.Field  # always nullable


@dataclass(frozen=True)
class WidenColumn:
    """Give a column a wider type, one that `Sink.can_widen` allowed."""

    path: Path
    type: pa.DataType


@dataclass(frozen=True)
class RelaxColumn:
    """Make a required column nullable."""

    path: Path


@dataclass(frozen=True)
class DropColumn:
    """Drop a column, or a member of a struct."""

    path: Path


@dataclass(frozen=True)
class RenameColumn:
    """Rename a column, and keep its values."""

    path: Path
    name: str


@dataclass(frozen=True)
class ReorderColumns:
    """Put the top-level columns in a new order."""

    names: tuple[str, ...]  # every top-level column, as named after the other steps


Step = AddColumn | WidenColumn | RelaxColumn | DropColumn | RenameColumn | ReorderColumns


class Table(ABC):
    """One table of a sink, in the state in which it was loaded or last written."""

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The table's columns, in types that `Sink.hinted_type` leaves unchanged.

        Columns that the sink keeps for itself are left out. A field is nullable if the sink
        accepts a null for it.
        """

    @property
    @abstractmethod
    def claim(self) -> str | None:
        """The text last given to `create`, `replace` or `set_claim`. It says who writes here."""

    @abstractmethod
    def set_claim(self, claim: str) -> None:
        """Store the claim. Storing one in a table that has none adopts that table.

        Raises `TableUnusable` if the table cannot be written under this sink's guarantees.
        """

    @abstractmethod
    def offsets(self, source: str, partitions: int) -> Offsets:
        """Return the committed offsets of `source`, leaving out partitions that have none.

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
        """Apply the layout that the table was loaded with. Called before its first commit.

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
        """Return the current rows that equal a row of `keys` in its columns, and maybe more."""

    @abstractmethod
    def newest(self, limit: int) -> pa.Table:
        """Return the current rows with the highest `__timestamp`, then `__offset`, newest first."""

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield these columns of all current rows, in pieces of bounded size and in any order.

        Only a sink whose capabilities have `rewrites` needs this method and the next.
        """
        raise NotImplementedError

    def rewrite(self, rewrite: Rewrite, seconds: float) -> bool:
        """Work at a rewrite for about so long, in bounded memory. Return whether it is complete.

        Readers see the table as it was until one commit gives it the new rows, schema and claim.
        Offsets stay as they are. What is done so far is stored, and a later call with the same
        name goes on from there, in any process. Work is begun again if the rows have changed
        meanwhile, and what was stored under another name is deleted in time.
        """
        raise NotImplementedError

    def rows_before(self, timestamp_ms: int) -> int | None:
        """Count the rows with an earlier `__timestamp`, or return None if the sink cannot.

        The status shows it while a shorter `rowRetentionMs` waits to take effect.
        """
        return None

    def upkeep(self) -> None:  # noqa: B027
        """Run table maintenance: compact small files, and expire history and old rows.

        Called after commits, and hourly. It decides what is due, and is cheap when nothing is.
        """


class Sink(ABC):
    """Loads and creates the tables of one catalog. The constructor must do no I/O."""

    # A third party's sink sets this. Those of the built-in sinks are in `api.capabilities`.
    capabilities: ClassVar[Capabilities]

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @abstractmethod
    def check(self) -> None:
        """Raise unless the catalog answers and accepts the credentials."""

    @abstractmethod
    def load(self, name: TableIdentifier, layout: Layout) -> Table | None:
        """Return the table as it is now, or None. It must change nothing: readers call it too."""

    @abstractmethod
    def create(self, name: TableIdentifier, schema: pa.Schema, layout: Layout, claim: str) -> Table:
        """Create the table, and its namespace if needed. Raise `CommitConflict` if it exists."""

    def stored_type(self, leaf: pa.DataType) -> pa.DataType:
        """Return the type in which a primitive type is stored: text for a time of day, say.

        Records give bool, int32, int64, float32, float64, string, binary, decimal128, date32,
        time64[us] and timestamp[us], in UTC or without a zone. The compactor casts, and
        rescues a value that would not survive exactly.
        """
        return leaf

    def hinted_type(self, leaf: pa.DataType) -> pa.DataType:
        """Return the type in which a primitive type is stored when the policy's `columns` name it.

        It differs from `stored_type` for a type that the format has and some readers lack.
        """
        return self.stored_type(leaf)

    def stored_range(self, leaf: pa.DataType) -> tuple[int, int] | None:
        """Return the least and greatest raw value of a stored date or timestamp type, if any."""
        return None

    def can_widen(self, old: pa.DataType, new: pa.DataType) -> bool:
        """Return whether a column can go from one stored type to another without a rewrite."""
        if pa.types.is_decimal(old) and pa.types.is_decimal(new):
            return bool(old.scale == new.scale and old.precision < new.precision)
        return (old, new) in ((pa.int32(), pa.int64()), (pa.float32(), pa.float64()))

    def refuse_name(self, name: str) -> str | None:
        """Return why a column or struct member cannot have this name, or None if it can."""
        return None

    def refuse_rows(self, rows: pa.Table, layout: Layout) -> list[tuple[pa.ChunkedArray, str]]:
        """Return masks of the rows that would not read back unchanged, each with the reason.

        They become bad records. Where one column is at fault, override `refuse_values` instead:
        this is asked after those values have been rescued, and by default repeats what is left.
        """
        return [(mask, reason) for _, mask, reason in self.refuse_values(rows, layout)]

    def refuse_values(
        self, rows: pa.Table, layout: Layout
    ) -> list[tuple[str, pa.ChunkedArray, str]]:
        """Return the values that would not read back unchanged: a column, a mask and the reason.

        The compactor rescues them, and leaves a null in their place. A mask holds no nulls.
        """
        return []

    def close(self) -> None:  # noqa: B027
        """Release connections."""
