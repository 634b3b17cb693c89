"""Finds the events that Connect sends again after a crash, for a table without a key.

In a table with a key they do no harm. Here an insert would add its row twice, and a delete would
remove a second of equal rows. Only in a topic of one partition does an event from the source's past
prove that the table has it: records without a key go to any partition, and may have been lost.
"""

from collections.abc import Callable, Collection, Mapping

from msgspec import structs

from lakestream.tables.source_history import LastEvent, Place

RUN_ID = "__debezium.context.runId"
# Transactions read the clock a moment before they take their turns in the log. A much later time
# with an earlier place is from a database that has started its log anew.
_CLOCK_SLACK_MS = 1000


def among(
    places: Mapping[int, Place],
    inserts: Collection[int],
    runs: Mapping[int, bytes],
    row_of: Callable[[int], str],
    last: LastEvent | None,
) -> tuple[list[int], LastEvent | None]:
    """Returns the positions of the events that came before, and the newest event after them all.

    `runs` has the header `RUN_ID`, and `row_of` gives a digest of the rows that an event has.
    """
    resent, newest = [], None
    for position, place in places.items():
        # A redrive brings records from below the newest one's offset.
        if not place.log or (last and place.offset <= last.place.offset):
            continue
        run = runs.get(position, b"").decode(errors="replace")[:64]
        restarted = last is not None and (not run or run != last.run)
        if last and place.repeats(last.place):
            repeated = last.repeated
            # Without a run's id, an equal insert may be the next row of a bulk insert.
            may_be_it = restarted and last.count == 1 and (run or position not in inserts)
            if repeated is None and may_be_it:
                row = last.row if newest is None else row_of(newest)
                repeated = 0 if row_of(position) == row else None
            if repeated is not None and repeated < last.count:
                resent.append(position)
                last = structs.replace(last, repeated=repeated + 1)
                continue
            last, newest = LastEvent(place, run, last.count + 1), position
        elif last and restarted and _was_sent_before(place, last.place):
            resent.append(position)
            last = structs.replace(last, repeated=0)
        else:
            last, newest = LastEvent(place, run), position
    if last and newest is not None:
        last = structs.replace(last, row=row_of(newest))
    return resent, last


def _was_sent_before(place: Place, last: Place) -> bool:
    if place.source_ms > last.logged_ms + _CLOCK_SLACK_MS:
        return False
    if place.transaction == last.transaction:
        return place.log < last.log
    return (place.last_commit, place.log) < (last.last_commit, last.log)
