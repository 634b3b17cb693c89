"""How a role's process manages its memory."""

import ctypes
import gc
import os

from lakestream.api.units import MIB

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def tune_allocators() -> None:
    """Call it before pyarrow is imported.

    One heap for every thread and for Arrow keeps the peak near what is in use. Buffers of a few MiB
    come from that heap too, since mapping each afresh costs a page fault for every 4 KiB.
    """
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_ARENA_MAX, 1)
        mallopt(_MMAP_THRESHOLD, 16 * MIB)
        mallopt(_TRIM_THRESHOLD, 64 * MIB)


def freeze_gc() -> None:
    """Start-up is over: what it made need never be searched for cycles, which stalls the loop."""
    gc.freeze()
    gc.set_threshold(20_000)
