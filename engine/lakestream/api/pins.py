"""Describes the files of zero-copy tables, and how they stand to the entries of a log's index.

A table's files of one log never overlap. They and the index change independently: the table follows
a merge later, and each keeps what the other's retention has released.
"""

import bisect
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from lakestream.api.logs import IndexEntry


class Pin(NamedTuple):
    """A compacted object that a zero-copy table keeps."""

    entry: IndexEntry  # The index need not have it any more. Its row groups are read on request.
    partition: int
    plain_size: int
    # Exact, since an engine may answer a query for a least or greatest value from them.
    min_offset: int
    max_offset: int
    min_timestamp: int
    shared: bool  # It came from the index. Otherwise it was written for the table alone.

    @property
    def key(self) -> str:
        assert self.entry.key
        return self.entry.key


class Standing(Enum):
    """What a table has of an index entry. Entries are merged only with those that stand alike."""

    HELD = auto()  # Exactly its records, in that object or in those that were merged into it.
    AHEAD = auto()  # Nothing from its start on.
    APART = auto()  # Only some of its records, or a copy of them.


class PinnedLog:
    """The files that one table has now of one log."""

    def __init__(self, pins: Iterable[Pin]) -> None:
        self.pins = sorted(pins, key=lambda pin: pin.entry.start)
        self._starts = [pin.entry.start for pin in self.pins]
        self.end = self.pins[-1].entry.end if self.pins else 0

    def holding(self, entry: IndexEntry) -> list[Pin]:
        """Returns the files that together have exactly the entry's records, if there are such."""
        first, last = (bisect.bisect_left(self._starts, at) for at in (entry.start, entry.end))
        found = self.pins[first:last]
        if not found or not all(pin.shared for pin in found):
            return []
        parts = [pin.entry for pin in found]
        totals = sum(part.records for part in parts), sum(part.size for part in parts)
        same_range = (parts[0].start, parts[-1].end) == (entry.start, entry.end)
        return found if same_range and totals == (entry.records, entry.size) else []

    def standing(self, entry: IndexEntry) -> Standing:
        if entry.start >= self.end:
            return Standing.AHEAD
        return Standing.HELD if self.holding(entry) else Standing.APART

    def has_between(self, earlier: IndexEntry, later: IndexEntry) -> bool:
        """Says whether it keeps a file between two neighbours, as after key compaction."""
        first, last = (bisect.bisect_left(self._starts, at) for at in (earlier.end, later.start))
        return first < last
