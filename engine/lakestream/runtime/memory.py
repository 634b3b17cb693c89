"""Tunes the C allocator and Python's garbage collector for a long-running process."""

import ctypes
import gc
import os

from lakestream.api.units import MIB

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def tune_allocators() -> None:
    """Gives the process a single heap. Call it before pyarrow is imported.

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
    """Exempts what start-up made from the search for cycles, which stalls the event loop."""
    gc.freeze()
    gc.set_threshold(20_000)
