"""Helps a sink's `Table.upkeep` decide which files to compact, and when a job is due."""

import time
from collections.abc import Hashable

from lakestream.api.units import KIB
from lakestream.tables.toolkit.files import DAY_MS

# This many files of a size become one, so that a row is rewritten log(n) times.
FAN_IN = 8
_TINY_FILE = 64 * KIB


def tier(count: int) -> int:
    return max(0, count.bit_length() - 1) // (FAN_IN.bit_length() - 1)


def file_tier(size: int) -> int:
    return tier(size // _TINY_FILE)


def row_cutoffs(retention_ms: int) -> tuple[int, int]:
    """In microseconds: the oldest time to keep, and the age at which a file is rewritten for it.

    Without that slack, the file at the edge would be rewritten at every upkeep.
    """
    cutoff = max(0, int(time.time() * 1000) - retention_ms)
    return cutoff * 1000, (cutoff - min(retention_ms // 10, DAY_MS)) * 1000


class MaintenanceSchedule:
    """When a sink last did each occasional job. A table is loaded anew too often to remember."""

    def __init__(self) -> None:
        self._done: dict[Hashable, float] = {}

    def is_due(self, job: Hashable, seconds: float) -> bool:
        return job not in self._done or time.monotonic() - self._done[job] >= seconds

    def mark_done(self, job: Hashable) -> None:
        self._done[job] = time.monotonic()
