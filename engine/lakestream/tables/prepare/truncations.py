"""Finds a block's last truncation, and the events that this or an earlier one has made void.

A truncate event has no key, so it is in any one partition, and the source's own order counts. An
event from before it may come later: from another partition, or again after a crash of Connect.

Without a key, the rows of a snapshot would not replace those that the table has. So there each
snapshot begins with a truncation.
"""

import time
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import structs

from lakestream.schemas.columns.decoded import Positions
from lakestream.tables.prepare import places
from lakestream.tables.prepare.write_modes import Events
from lakestream.tables.source_history import Place, SourceHistory

_ROUTED = (
    "the event truncates one source table, but the topic has the rows of several; give that "
    "table a topic of its own, or pass over the event with errorHandling.mode LOG"
)


class Outcome(NamedTuple):
    """What truncations mean for one block."""

    truncation: Place | None  # The table is to lose the rows from before this.
    void: Positions
    history: SourceHistory


def in_block(
    records: pa.Table, events: Events, history: SourceHistory, *, at_snapshots: bool
) -> Outcome:
    """Also marks the truncate events that are bad. With `at_snapshots`, those truncate too."""
    tables = places.tables_of(events.sources)
    first = history.table or min(tables, key=tables.__getitem__, default="")
    others = [position for table, position in tables.items() if table != first]
    routed_from = 0 if history.routed else min(others, default=len(records))
    history = structs.replace(history, table=first, routed=history.routed or bool(others))
    events.mark_bad(np.array([p for p in events.truncates if p >= routed_from], np.int64), _ROUTED)
    events.truncates = sorted(p for p in events.truncates if p < routed_from)

    last, new = history.truncation, None
    reads = [p for p in events.reads if p < routed_from] if at_snapshots else []
    if not (events.truncates or reads) and (
        last is None or places.are_newer_than(records, events.sources, last)
    ):
        return Outcome(None, np.empty(0, np.int64), history)
    by_position = places.places_of(records, events.sources)
    truncating = [*events.truncates, *(p for p in reads if by_position[p].snapshot)]
    for place in map(by_position.__getitem__, sorted(truncating)):
        if last is None or not (place.precedes(last) or place.repeats(last)):
            last = new = place
    void = [p for p, place in by_position.items() if last and place.precedes(last)]
    if new:
        # One timestamp far in the future must not make every later event void.
        last = structs.replace(new, timestamp=min(new.timestamp, int(time.time() * 1000)))
    return Outcome(new, np.array(void, np.int64), structs.replace(history, truncation=last))
