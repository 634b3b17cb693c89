"""Tightens the budgets while the process as a whole is large.

Each budget suits its own load at full speed. Together with the caches and thousands of connections
they would pass a pod's 512 MiB, so above a mark throughput gives way.
"""

import asyncio
import ctypes
import itertools
import mmap
from collections.abc import Sequence
from pathlib import Path

from lakestream.kafka.budget import Budget

_CHECK_SECONDS = 0.1
_TIGHTENED = 1 / 6
_TRIM_EVERY = 5  # Checks.
_PAGES = Path("/proc/self/statm")
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Pressure:
    def __init__(self, mark: int, budgets: Sequence[Budget]) -> None:
        self._mark = mark
        self._limits = {budget: budget.limit for budget in budgets}

    async def watch(self) -> None:
        for check in itertools.count():
            if _trim and check % _TRIM_EVERY == 0 and resident_bytes() > self._mark:
                _trim(0)  # The allocator keeps what was freed in the middle of its heap.
            share = _TIGHTENED if resident_bytes() > self._mark else 1
            for budget, limit in self._limits.items():
                budget.set_limit(int(limit * share))
            await asyncio.sleep(_CHECK_SECONDS)


def resident_bytes() -> int:
    """0 where the system does not tell."""
    try:
        return int(_PAGES.read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
