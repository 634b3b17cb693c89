"""Limits the bytes that one process puts through the metadata store, and shares them fairly."""

import math
import time

from prometheus_client import Counter

from lakestream.api.units import MIB
from lakestream.metadata import snapshots
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.journal.shipper import Shipper
from lakestream.storage.options import EngineOptions

MAX_QUEUED = 2 * MIB
MAX_AGE_MS = 10 * 60_000
MAX_JOURNAL_LAG: float = 10  # Seconds.
_MOST_LEFT_TO_OTHERS = 0.75
# The backlog is measured by reading every log's row, so only this often while it grows slowly.
_MEASURE_SECONDS = 10
_MEASURES_TO_FILL = 64

OVERFLOWS = Counter(
    "lakestream_inline_overflows_total", "Small requests sent to the object store.", ["limit"]
)


class InlineBudget:
    """Holds five limits: the rate, the bytes that wait for a commit, the cluster's backlog, the
    bytes written under one outside snapshot, whose space PostgreSQL cannot reuse, and the journal's
    lag, for which the database has the only copy.

    A producer must leave a part of the first four unused, and the faster it sends, the larger that
    part is. So a heavy producer gets whatever the light ones do not take, and never what they need.
    """

    def __init__(
        self,
        metadata: MetadataStore,
        clock: DatabaseClock,
        shipper: Shipper,
        options: EngineOptions,
    ) -> None:
        self._metadata, self._clock, self._shipper = metadata, clock, shipper
        self._rate, self._max_backlog = options.inline_rate, options.inline_bytes
        self._credit, self._credited_at = float(self._rate), time.monotonic()  # A second's worth.
        self._queued = self._backlog = self._unmeasured = 0
        self._max_pinned, self._pinned = options.inline_pinned_bytes, 0
        self._snapshot: str | None = None
        self._measured_at = -math.inf
        self._too_old = self._held_back = False

    def exceeded(self, size: int, producer_rate: float, now: float) -> str | None:
        """Names the limit that keeps these bytes of that producer out of the database, if any."""
        self._credit = min(self._credit + (now - self._credited_at) * self._rate, self._rate)
        self._credited_at = now
        left = min(producer_rate / max(self._rate, 1), _MOST_LEFT_TO_OTHERS)
        if self._credit - size < left * self._rate:
            return "rate"
        if self._queued + size > (1 - left) * MAX_QUEUED:
            return "queue"
        backlog = self._backlog + self._unmeasured + self._queued + size
        if self._too_old or backlog > (1 - left / 2) * self._max_backlog:
            self._held_back = True
            return "backlog"
        if self._pinned + size > (1 - left / 2) * self._max_pinned:
            self._held_back = True
            return "snapshot"
        is_late = now - self._shipper.behind_since > MAX_JOURNAL_LAG
        return "journal" if is_late or size > self._shipper.room else None

    def charge(self, size: int, memory: int) -> None:
        self._credit -= size
        self._shipper.room -= size
        self._queued += memory

    def note_finished(self, size: int, memory: int) -> None:
        self._queued -= memory
        self._unmeasured += size
        self._pinned += memory  # The rows that a tiny append leaves dead are about as large.

    async def measure_backlog(self) -> None:
        """Reads how many inline bytes the cluster has, and how old, if that may have changed."""
        waited = time.monotonic() - self._measured_at >= _MEASURE_SECONDS
        grown = self._unmeasured > (0 if waited else self._max_backlog // _MEASURES_TO_FILL)
        if grown or self._held_back:
            counted, self._held_back = self._unmeasured, False
            self._backlog, since = await self._metadata.read(logs.inline_backlog)
            snapshot = await self._metadata.read(snapshots.oldest)
            if not snapshot or snapshot != self._snapshot:
                self._pinned = 0
            self._snapshot = snapshot
            self._unmeasured -= counted
            self._measured_at = time.monotonic()
            self._too_old = bool(since and self._clock.now_ms() - since > MAX_AGE_MS)
