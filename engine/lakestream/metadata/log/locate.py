"""Looks up what a read needs: each log's bounds, and its entries from an offset on."""

from collections.abc import Sequence

import sqlalchemy as sa

from lakestream.api.logs import Bounds, IndexEntry, LogState, PartitionRead
from lakestream.metadata.log import index
from lakestream.metadata.log import rows as logs

# The entries are None for a log that was not looked up, because those before it fill the fetch.
Located = tuple[Bounds | None, list[IndexEntry] | None]

_FIRST_LOGS = 24


def bounds(connection: sa.Connection, log_ids: Sequence[int]) -> dict[int, Bounds]:
    """Returns each log's bounds, leaving out a log that is gone."""
    rows = logs.load(connection, log_ids).values()
    return {row.id: row.bounds for row in rows if row.state != LogState.PURGED}


def locate(
    connection: sa.Connection, reads: Sequence[PartitionRead], max_bytes: int, clamp_to_start: bool
) -> list[Located]:
    """Locates each read. With `clamp_to_start`, an offset below a log's start reads from there."""
    known = bounds(connection, [read.log_id for read in reads])
    asked = {}
    for place, read in enumerate(reads):
        if log := known.get(read.log_id):
            offset = max(read.offset, log.start) if clamp_to_start else read.offset
            if offset < log.end:
                asked[place] = PartitionRead(read.log_id, offset, max(read.max_bytes, 1))
    found = dict(zip(asked, _following(connection, list(asked.values()), max_bytes), strict=False))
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
        if log and entries:
            log = log._replace(end=max(log.end, log.start, entries[-1].end))
        located.append((log, entries))
    return located


def _following(
    connection: sa.Connection, reads: list[PartitionRead], max_bytes: int
) -> list[list[IndexEntry]]:
    """Looks up a few logs first: a consumer that is behind fills its fetch from those alone."""
    found = index.following(connection, reads[:_FIRST_LOGS])
    if len(found) == _FIRST_LOGS and sum(map(_available, reads, found)) < max_bytes:
        found += index.following(connection, reads[_FIRST_LOGS:])
    return found


def _available(read: PartitionRead, entries: list[IndexEntry]) -> int:
    shares = (e.size * (e.end - max(e.start, read.offset)) // (e.end - e.start) for e in entries)
    return min(sum(shares), read.max_bytes)
