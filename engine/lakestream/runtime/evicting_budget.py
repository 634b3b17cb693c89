"""Limits memory without making anyone wait: past the limit, it evicts a holder.

The victim is the holder with the most bytes times seconds, so a large request that makes progress
outlasts smaller ones that have stalled.
"""

import time
from collections.abc import Callable


class EvictingBudget:
    """The limit that a set of `Charge`s stays under together."""

    def __init__(self, limit: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit, self.used = limit, 0
        self._clock = clock
        self._charges: dict[Charge, None] = {}


class Charge:
    """One holder's part of a budget. `evict` is called with its size, and must free that memory."""

    def __init__(self, budget: EvictingBudget, evict: Callable[[int], None]) -> None:
        self._budget, self._evict = budget, evict
        self._size, self._byte_seconds, self._resized_at = 0, 0.0, 0.0

    def resize(self, size: int) -> None:
        """Sets the bytes held, and evicts until all fit. Size 0 also resets the byte-seconds."""
        budget = self._budget
        size = min(size, budget.limit // 2)  # So that even the largest holder can fit.
        now = budget._clock()
        self._byte_seconds, self._resized_at = self._byte_seconds_at(now) if size else 0, now
        budget.used, self._size = budget.used + size - self._size, size
        if not size:
            budget._charges.pop(self, None)
            return
        budget._charges[self] = None
        while budget.used > budget.limit:
            victim = max(budget._charges, key=lambda charge: charge._byte_seconds_at(now))
            held = victim._size
            victim.resize(0)
            victim._evict(held)

    def _byte_seconds_at(self, now: float) -> float:
        return self._byte_seconds + self._size * (now - self._resized_at)
