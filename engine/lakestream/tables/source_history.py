"""What a CDC table's progress remembers of its source. Values only."""

from lakestream.api.values import Value


class Place(Value, frozen=True):
    """Where a change event stands in its topic and, as far as it says, in its source's log."""

    partition: int
    offset: int
    timestamp: int  # The record's.
    table: str = ""
    log: tuple[int, ...] = ()  # Orders the changes of one row, and any change against a truncation.
    transaction: int = 0
    last_commit: int = 0  # Orders PostgreSQL's transactions, whose changes mingle in its log.
    source_ms: int = 0  # When the source made the change,
    sent_ms: int = 0  # and when the connector read it. An event that is sent again has a later one.
    snapshot: bool = False  # It is a row of a snapshot of the whole table, which `source_ms` names.
    binlog: bool = False  # The source is MySQL or MariaDB.
    began: bool = False  # `source_ms` is when its statement began, perhaps long before its turn.

    @property
    def logged_ms(self) -> int:
        """No change that the source's log has before this one has a later `source_ms`."""
        return max(self.source_ms, self.sent_ms) if self.began else self.source_ms

    def precedes(self, other: "Place") -> bool:
        """Whether the source made this change before the other."""
        if self.table and other.table and self.table != other.table:
            return False
        if other.snapshot:
            return self._was_sent_before(other) and not self.repeats(other)
        if self.log and other.log and self.log != other.log:
            return self.log < other.log and self.is_no_newer_than(other)
        if self.partition == other.partition:
            return self.offset < other.offset
        if self.source_ms and other.source_ms and self.source_ms != other.source_ms:
            return self.source_ms < other.source_ms
        return (self.timestamp, self.partition) < (other.timestamp, other.partition)

    def is_no_newer_than(self, other: "Place") -> bool:
        """By the clocks. A database that was restored or replaced starts its log anew."""
        if self.sent_ms and self.sent_ms <= other.sent_ms:
            return True
        return self.source_ms <= other.logged_ms

    def repeats(self, other: "Place") -> bool:
        """Whether both have one place in the source's log, as the rows of one snapshot do."""
        if self.snapshot and other.snapshot:
            return (self.table, self.source_ms) == (other.table, other.source_ms)
        same = (self.table, self.log, self.source_ms) == (other.table, other.log, other.source_ms)
        return same and bool(self.log)

    def _was_sent_before(self, other: "Place") -> bool:
        """A snapshot lacks the transactions that were open at its place in the log."""
        if self.partition == other.partition:
            return self.offset < other.offset
        return self.timestamp < other.timestamp and self.sent_ms <= other.sent_ms


class LastEvent(Value, frozen=True):
    """The newest event of a table without a key, by which those that come again are known."""

    place: Place
    run: str = ""  # Debezium's id of the connector's run that sent it.
    count: int = 1  # Of the events at that place, which the rows of a bulk insert share.
    row: str = ""  # A digest of its row.
    # While events come again: how many of those at `place` have done so.
    repeated: int | None = None


class Column(Value, frozen=True):
    """A column of a source table without a key. The times are records' timestamps."""

    type: str
    added_ms: int = 0
    retyped_ms: int = 0


class SourceHistory(Value, frozen=True):
    """What a stream's change events have shown of their source."""

    table: str = ""  # That of the first event.
    routed: bool = False  # The topic has the events of other tables too.
    truncation: Place | None = None  # The last. Without a key, a snapshot counts as one.
    looks_up_documents: bool = False  # A MongoDB update has come with its whole document.
    # The rest is for a table without a key.
    last_event: LastEvent | None = None
    columns: dict[str, Column] = {}
    # Updates and deletes that found no row, with a digest of it. They may have overtaken it.
    unmatched: tuple[tuple[str, Place], ...] = ()
