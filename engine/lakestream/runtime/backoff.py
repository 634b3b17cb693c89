"""Says how long to wait before trying again, with growing pauses and jitter."""

import asyncio
import math
import random
import time
from dataclasses import dataclass

_MAX_EXPONENT = 64  # Far past any cap, and far below the overflow of a float.


@dataclass(frozen=True)
class Backoff:
    """Pauses, in seconds, that start at `first` and grow by `factor` up to `cap`.

    Each is shortened by a random share of at most `jitter`, so that processes which failed together
    do not retry together.
    """

    first: float
    factor: float = 2
    cap: float = math.inf
    jitter: float = 0.2

    def delay(self, failures: int = 1) -> float:
        """The pause after that many failures in a row."""
        longest = min(self.first * self.factor ** min(failures - 1, _MAX_EXPONENT), self.cap)
        return longest * (1 - self.jitter * random.random())

    async def sleep(self, failures: int = 1, deadline: float = math.inf) -> bool:
        """Pauses, unless that would pass `deadline` (monotonic). Says whether time is left."""
        delay = self.delay(failures)
        if time.monotonic() + delay >= deadline:
            return False
        await asyncio.sleep(delay)
        return time.monotonic() < deadline  # The process may have been frozen meanwhile.
