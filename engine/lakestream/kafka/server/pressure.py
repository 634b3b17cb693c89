"""Keeps the process as a whole within its container's memory limit.

Each budget is sized for its own load at full speed. All of them together, with the caches and
thousands of connections, would pass 512 MiB. So near the limit the budgets shrink, and nearer still
idle connections are closed. What stays free is for decompressing a batch and for socket buffers.
"""

import asyncio
import contextlib
import ctypes
import gc
import itertools
import logging
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path

from lakestream.api.units import MIB
from lakestream.runtime.budget import Budget
from lakestream.runtime.logging import warn_rate_limited

logger = logging.getLogger(__name__)

DESIGNED_FOR = 512 * MIB  # Under a lower limit the two margins shrink in proportion.
TIGHTEN_AT_FREE = 192 * MIB
SHED_AT_FREE = 176 * MIB
_TIGHTENED = 1 / 6  # The share of its size that a budget shrinks to.
_CHECK_SECONDS = 0.1
_TRIM_EVERY, _COLLECT_EVERY = 5, 15  # In checks.
_PAGES = Path("/proc/self/statm")
_CGROUP_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")  # Versions 2 and 1.
_UNLIMITED = 2**60
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


async def watch_memory(
    limit: int, budgets: Sequence[Budget], uncache: Callable[[], None], shed: Callable[[], None]
) -> None:
    """Runs until cancelled. `uncache` drops unused cache entries; `shed` closes connections."""
    full = {budget: budget.limit for budget in budgets}
    share = min(limit / DESIGNED_FOR, 1)
    tighten_at, shed_at = share * TIGHTEN_AT_FREE, share * SHED_AT_FREE
    for check in itertools.count():
        free = limit - resident_bytes()
        if check % _TRIM_EVERY == 0 and free < tighten_at:
            uncache()
            if check % _COLLECT_EVERY == 0:
                gc.collect()  # Closed connections leave cycles.
            if _trim:
                _trim(0)  # The allocator keeps what was freed in the middle of its heap.
            free = limit - resident_bytes()
        if free < tighten_at:
            advice = "Serving more slowly, near the memory limit of %d MiB; raise the limit"
            warn_rate_limited(logger, "memory", advice, limit // MIB)
        for budget, size in full.items():
            budget.set_limit(int(size * _TIGHTENED) if free < tighten_at else size)
        if free < shed_at:
            shed()
        await asyncio.sleep(_CHECK_SECONDS)


def resident_bytes() -> int:
    """Returns the process's resident size, or 0 where the system does not tell."""
    try:
        return int(_PAGES.read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def container_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    for name in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limit = int((cgroup / name).read_text())
            return limit if limit < _UNLIMITED else None
    return None
