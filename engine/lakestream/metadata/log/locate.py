"""What a read needs from the database: each log's bounds, and its entries from an offset on."""

from collections.abc import Sequence

import sqlalchemy as sa

from lakestream.api.logs import Bounds, IndexEntry, LogState, PartitionRead
from lakestream.metadata.log import index
from lakestream.metadata.log import rows as logs

# The entries are None for a log that was not looked at, since those before it had so many.
Located = tuple[Bounds | None, list[IndexEntry] | None]

_FIRST_LOGS = 24


def bounds(connection: sa.Connection, log_ids: Sequence[int]) -> dict[int, Bounds]:
    """Leaves out a log that is gone."""
    rows = logs.load(connection, log_ids).values()
    return {row.id: row.bounds for row in rows if row.state != LogState.PURGED}


def locate(
    connection: sa.Connection, wants: Sequence[PartitionRead], max_bytes: int, *, raised: bool
) -> list[Located]:
    """With `raised`, an offset below the trim marker reads from the marker."""
    known = bounds(connection, [want.log_id for want in wants])
    asked = {}
    for place, want in enumerate(wants):
        if log := known.get(want.log_id):
            offset = max(want.offset, log.start) if raised else want.offset
            if offset < log.end:
                asked[place] = PartitionRead(want.log_id, offset, max(want.max_bytes, 1))
    found = dict(zip(asked, _following(connection, list(asked.values()), max_bytes), strict=False))
    # What looks like a gap may be a trim that came between the two statements.
    holes = [
        asked[at].log_id for at, run in found.items() if not run or run[0].start > asked[at].offset
    ]
    if holes:
        later = bounds(connection, holes)
        for log_id in set(holes):
            if log_id in later:
                known[log_id] = known[log_id]._replace(start=later[log_id].start)
            else:
                del known[log_id]
    located: list[Located] = []
    for place, want in enumerate(wants):
        log, entries = known.get(want.log_id), found.get(place, None if place in asked else [])
        if log and entries:
            log = log._replace(end=max(log.end, log.start, entries[-1].end))
        located.append((log, entries))
    return located


def _following(
    connection: sa.Connection, wants: list[PartitionRead], max_bytes: int
) -> list[list[IndexEntry]]:
    """A consumer that is behind on many logs fills its answer from the first few."""
    found = index.following(connection, wants[:_FIRST_LOGS])
    if len(found) == _FIRST_LOGS and sum(map(_available, wants, found)) < max_bytes:
        found += index.following(connection, wants[_FIRST_LOGS:])
    return found


def _available(want: PartitionRead, entries: list[IndexEntry]) -> int:
    shares = (e.size * (e.end - max(e.start, want.offset)) // (e.end - e.start) for e in entries)
    return min(sum(shares), want.max_bytes)
