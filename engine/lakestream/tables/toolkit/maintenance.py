"""Helps a sink's `Table.upkeep` decide which files to compact, and when a job is due."""

import time
from collections.abc import Hashable

from lakestream.api.units import KIB, MIB
from lakestream.tables.toolkit.files import DAY_MS, HOUR_MS

# Compact this many files of one size tier at a time, so that a row is rewritten log(n) times.
FAN_IN = 8
_TINY_FILE = 64 * KIB
CONVERTED_BYTES = 4 * MIB  # of rows for one call of `Rewrite.convert`, which may need far more
STAGED_BYTES = 48 * MIB  # Converted rows are stored once there are so many.
ABANDONED_AFTER_MS = 6 * HOUR_MS


def is_abandoned(updated_ms: int) -> bool:
    """Return whether a rewrite has made no progress for so long that its work may be deleted."""
    return time.time() * 1000 - updated_ms > ABANDONED_AFTER_MS


def tier(count: int) -> int:
    """Return the size tier of a count. Each tier is `FAN_IN` times as large as the last."""
    return max(0, count.bit_length() - 1) // (FAN_IN.bit_length() - 1)


def file_tier(size: int) -> int:
    return tier(size // _TINY_FILE)


def row_cutoffs(retention_ms: int) -> tuple[int, int]:
    """Return the times, in microseconds, before which rows have expired and are overdue.

    Only an overdue row gets its file rewritten, or each run would rewrite the file at the cutoff.
    """
    cutoff = max(0, int(time.time() * 1000) - retention_ms)
    return cutoff * 1000, (cutoff - min(retention_ms // 10, DAY_MS)) * 1000


class MaintenanceSchedule:
    """Remembers when each periodic job last ran. Keep it on the `Sink`, as tables get reloaded."""

    def __init__(self) -> None:
        self._done: dict[Hashable, float] = {}

    def is_due(self, job: Hashable, seconds: float) -> bool:
        """Return whether the job has never run in this process, or last ran `seconds` ago."""
        return job not in self._done or time.monotonic() - self._done[job] >= seconds

    def mark_done(self, job: Hashable) -> None:
        self._done[job] = time.monotonic()
