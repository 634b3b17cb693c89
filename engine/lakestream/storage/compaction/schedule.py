"""Decides which logs get a Parquet file now, and when the others are packed. No I/O.

An entry is loose until it is packed or becomes Parquet. A log gets a file by its own age, or by its
own size, which the pass finds out. The more logs wait, the older they get, so that the cluster
writes about one small file a second however wide it is.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from lakestream.api.catalog import Catalog
from lakestream.api.safeguards import settings_in_force
from lakestream.api.units import MIB
from lakestream.metadata.log.rows import LogRow

FEW_LOGS = 32  # So many get a file each interval, however short it is.
MAX_FILE_WAIT = 15 * 60  # In seconds, unless the interval is longer.
MAX_LOOSE_WAIT = 60  # Far below the age at which brokers stop storing batches inline.
_SECONDS_PER_FILE = 1
_INLINE_DUE_BYTES = 16 * MIB
# A log that has waited this share of its time goes along with one that is due: they share objects.
_NEARLY_DUE = 0.8
_CLOCK_SLACK = 10


class Waiting(NamedTuple):
    """A log with something to compact, and when the oldest of that was appended, if it is there."""

    row: LogRow
    since: int | None


class Plan(NamedTuple):
    """The logs that a pass works on, and those of them that get a file whatever their size."""

    rows: list[LogRow]
    due: set[int]
    may_stay_after: float  # Entries appended later may be left to the next pass.


def file_wait(interval: float, waiting_logs: int) -> float:
    """The seconds after which a small log gets its file."""
    each = min(interval / FEW_LOGS, _SECONDS_PER_FILE)
    return max(interval, min(waiting_logs * each, MAX_FILE_WAIT))


def plan(
    logs: Collection[Waiting], catalog: Catalog, now: int, interval: float, window_bytes: int
) -> Plan:
    wait, loose_wait = file_wait(interval, len(logs)), min(interval, MAX_LOOSE_WAIT)
    due, nearly_due = set(), set()
    for row, since in logs:
        age = max(_age(since, now), _age(row.waiting_since or now, now))
        own_wait = wait if wait == interval else max(interval, min(wait, _key_wait(catalog, row)))
        if age >= own_wait:
            due.add(row.id)
        elif age >= own_wait * _NEARLY_DUE:
            nearly_due.add(row.id)
    due |= nearly_due if due else set()
    others = [row for row, _ in logs if row.id not in due and _has_loose(row)]
    packing = (
        # A count of bytes without a time is wrong, and a pass corrects it.
        any(_age(row.waiting_since or None, now) >= loose_wait for row in others)
        or sum(row.waiting_bytes for row in others) >= window_bytes
        or sum(row.inline_bytes for row in others) >= _INLINE_DUE_BYTES
    )
    rows = [row for row, _ in logs if row.id in due] + (others if packing else [])
    return Plan(rows, due, now - loose_wait * 1000 if loose_wait else math.inf)


def lag(logs: Collection[Waiting], now: int, interval: float) -> float | None:
    """The age of the oldest loose entry, or the time by which a packed one is overdue."""
    longest = max(interval, MAX_FILE_WAIT) * 1000
    times = [row.waiting_since for row, _ in logs if row.waiting_since]
    overdue = [since + longest for _, since in logs if since is not None]
    return (now - min([*times, *overdue])) / 1000 if times or overdue else None


def is_as_planned(planned: LogRow, rows: Mapping[int, LogRow]) -> bool:
    """Whether no other compactor has worked on the log since the plan was made."""
    row = rows.get(planned.id)
    return (
        row is not None
        and row.compacted_offset == planned.compacted_offset
        and planned.waiting_since in (0, row.waiting_since)
    )


def _has_loose(row: LogRow) -> bool:
    return bool(row.waiting_since or row.waiting_bytes)


def _age(since: int | None, now: int) -> float:
    # A time in the future is from before the clock was set back.
    if since is None or since - now > _CLOCK_SLACK * 1000:
        return math.inf
    return max(0, now - since) / 1000


def _key_wait(catalog: Catalog, row: LogRow) -> float:
    """How long the log may wait for key compaction, which works on Parquet alone."""
    stream = catalog.by_log.get(row.id)
    settings = settings_in_force(stream) if stream else None
    return settings.max_compaction_lag_ms / 1000 if settings and settings.compact else math.inf
