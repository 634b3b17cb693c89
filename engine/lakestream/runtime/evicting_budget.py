"""Memory that is taken without waiting, and taken back from those who have hoarded most.

Hoarding is bytes times seconds, so a large request that moves along outlasts smaller ones that
have stalled.
"""

import time
from collections.abc import Callable


class EvictingBudget:
    def __init__(self, limit: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit, self.used = limit, 0
        self._clock = clock
        self._shares: dict[Share, None] = {}


class Share:
    """`evict` gets the share's size, and has to free what it stands for."""

    def __init__(self, pool: EvictingBudget, evict: Callable[[int], None]) -> None:
        self._pool, self._evict = pool, evict
        self._size, self._hoarded, self._resized_at = 0, 0.0, 0.0

    def resize(self, size: int) -> None:
        """Size 0 also forgives the past."""
        pool = self._pool
        size = min(size, pool.limit // 2)  # No share is too large to be had.
        now = pool._clock()
        self._hoarded, self._resized_at = self._hoarded_by(now) if size else 0, now
        pool.used, self._size = pool.used + size - self._size, size
        if not size:
            pool._shares.pop(self, None)
            return
        pool._shares[self] = None
        while pool.used > pool.limit:
            hoarder = max(pool._shares, key=lambda share: share._hoarded_by(now))
            held = hoarder._size
            hoarder.resize(0)
            hoarder._evict(held)

    def _hoarded_by(self, now: float) -> float:
        return self._hoarded + self._size * (now - self._resized_at)
