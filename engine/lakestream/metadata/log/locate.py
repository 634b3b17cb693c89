"""Looks up what a read needs: each log's bounds, and its entries from an offset on."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import sqlalchemy as sa

from lakestream.api.logs import Bounds, IndexEntry, LogState, PartitionRead, Tier
from lakestream.api.units import INT64_MAX
from lakestream.metadata.log import index
from lakestream.metadata.log import rows as logs

# The entries are None for a log that was not looked up, as when those before it fill the fetch.
Located = tuple[Bounds | None, list[IndexEntry] | None]

_FIRST_LOGS = 24
_ROWS = 4096  # About the most entries that one statement looks at, for all its logs.
_LEAST_ROWS, _FIRST_ROWS = 4, 64  # For each log.
_DEEPER_LOOKUPS = 2


def bounds(connection: sa.Connection, log_ids: Sequence[int]) -> dict[int, Bounds]:
    """Returns each log's bounds, leaving out a log that is gone."""
    rows = logs.load_offsets(connection, log_ids)
    return {row.id: row.bounds for row in rows if row.state != LogState.PURGED}


def locate(connection: sa.Connection, read: PartitionRead) -> Located:
    """Locates one read of committed records. An offset below the log's start reads from there."""
    return _locate(
        connection, [read], True, lambda reads, _: index.following(connection, reads), True
    )[0]


def locate_together(
    connection: sa.Connection,
    reads: Sequence[PartitionRead],
    max_bytes: int,
    left_out: Collection[int] = (),
    committed: bool = False,
) -> list[Located]:
    """Locates the oldest `max_bytes` of all the reads. Logs that are `left_out` get only bounds.

    With `committed`, the entries stop at the stable offset.
    """
    return _locate(
        connection, reads, False, partial(_together, connection, max_bytes), committed, left_out
    )


def _locate(
    connection: sa.Connection,
    reads: Sequence[PartitionRead],
    clamp_to_start: bool,
    look_up: Callable[[list[PartitionRead], dict[int, Bounds]], list[list[IndexEntry]]],
    committed: bool,
    left_out: Collection[int] = (),
) -> list[Located]:
    # Bounds come first: an abort removes its entries before the stable offset passes them.
    known = bounds(connection, [read.log_id for read in reads])
    asked = {}
    for place, read in enumerate(reads):
        if log := known.get(read.log_id):
            offset = max(read.offset, log.start) if clamp_to_start else read.offset
            if offset < (log.stable if committed else log.end):
                asked[place] = PartitionRead(read.log_id, offset, max(read.max_bytes, 1))
    wanted = [place for place, read in asked.items() if read.log_id not in left_out]
    found = dict(zip(wanted, look_up([asked[place] for place in wanted], known), strict=False))
    # What looks like a gap may be a trim that came between the two statements.
    holes = [
        asked[at].log_id for at, run in found.items() if not run or run[0].start > asked[at].offset
    ]
    later = bounds(connection, holes) if holes else {}
    for log_id in set(holes):
        if log_id in later:
            known[log_id] = known[log_id]._replace(start=later[log_id].start)
        else:
            del known[log_id]
    located: list[Located] = []
    for place, read in enumerate(reads):
        log, entries = known.get(read.log_id), found.get(place, None if place in asked else [])
        if log and entries and committed and entries[-1].end > log.stable:
            entries = [entry for entry in entries if entry.start < log.stable]
            if entries:
                # One that reaches further was compacted meanwhile, so all of it is committed.
                log = log._replace(stable=max(log.stable, entries[-1].end))
        if log and entries:
            log = log._replace(end=max(log.end, log.start, entries[-1].end))
        located.append((log, entries))
    return located


def _together(
    connection: sa.Connection, max_bytes: int, reads: list[PartitionRead], known: dict[int, Bounds]
) -> list[list[IndexEntry]]:
    """Looks up an equal share of each log, and then more of those that hold the others back."""
    if not reads:
        return []
    share = max(max_bytes // len(reads), 1)
    shares = [read._replace(max_bytes=min(read.max_bytes, share)) for read in reads]
    rows = min(max(_ROWS // len(reads), _LEAST_ROWS), _FIRST_ROWS)
    found = index.following(connection, shares[:_FIRST_LOGS], rows)
    # The later logs can wait for their turn, unless they share objects with these.
    shared = any(entries[0].tier is Tier.WAL for entries in found if entries)
    if len(found) == _FIRST_LOGS and (shared or sum(map(_available, reads, found)) < max_bytes):
        found += index.following(connection, shares[_FIRST_LOGS:], rows)
    for _ in range(_DEEPER_LOOKUPS):
        if index.fill_memory(found) or not _deepen(connection, max_bytes, reads, known, found):
            break
    return found


def _deepen(
    connection: sa.Connection,
    max_bytes: int,
    reads: list[PartitionRead],
    known: dict[int, Bounds],
    found: list[list[IndexEntry]],
) -> bool:
    """Adds to the logs whose entries end before the oldest `max_bytes` do. False if none does."""
    short = [
        (read, entries, available)
        for read, entries in zip(reads, found, strict=False)
        if entries and entries[-1].end < known[read.log_id].end
        if (available := _available(read, entries)) < min(read.max_bytes, max_bytes)
    ]
    full_at = _time_of_filling(reads, found, max_bytes) if short else 0
    short = [each for each in short if each[1][-1].append_time < full_at]
    if not short or len(short) * _LEAST_ROWS > _ROWS:
        return False
    more, rows = [], 1
    for read, entries, available in short:
        budget = min(read.max_bytes - available, max(max_bytes // len(short), 1))
        more.append(PartitionRead(read.log_id, entries[-1].end, budget))
        rows = max(rows, 2 + budget * len(entries) // max(available, 1))
    later = index.following(connection, more, min(rows, _ROWS // len(short)))
    for (_, entries, _), run in zip(short, later, strict=False):
        # Between the statements, compaction or a trim may have changed the entries.
        if run and run[0].start == entries[-1].end:
            entries += run
    return sum(map(len, found)) < _ROWS


def _time_of_filling(
    reads: list[PartitionRead], found: list[list[IndexEntry]], max_bytes: int
) -> int:
    """The append time up to which the entries add up to `max_bytes`."""
    parts = []
    for read, entries in zip(reads, found, strict=False):
        room = read.max_bytes
        for entry in entries:
            size = min(_size_from(entry, read.offset), room)
            parts.append((entry.append_time, size))
            room -= size
    for time, size in sorted(parts):
        if (max_bytes := max_bytes - size) <= 0:
            return time
    return INT64_MAX


def _available(read: PartitionRead, entries: list[IndexEntry]) -> int:
    return min(sum(_size_from(entry, read.offset) for entry in entries), read.max_bytes)


def _size_from(entry: IndexEntry, offset: int) -> int:
    return entry.size * (entry.end - max(entry.start, offset)) // (entry.end - entry.start)
