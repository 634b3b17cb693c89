"""Keeps enough disk space free for the writes that deleting data needs.

Records are refused before the volume is full. Other writers, such as a Delta table's, go on to the
last byte, so a volume that is low on space also gets a ballast file, which is released in steps.
"""

import contextlib
import math
import os
import shutil
from pathlib import Path

from lakestream.api.errors import StoreUnavailable
from lakestream.api.units import GIB, MIB

_MAX_RESERVE = 32 * MIB
_LOW_SPACE = GIB
_RELEASE_STEPS = 8
_WORTHWHILE = 1 / 16  # Of the free space.


class DiskReserve:
    """The space that is held back on the volume of the `ballast` file."""

    def __init__(self, ballast: Path) -> None:
        self._ballast = ballast

    def require_room(self, size: int, share: float = 1) -> None:
        """Raises unless that share of the reserve stays free after `size` more bytes."""
        free, reserve = self._measure()
        if reserve and free - size < reserve * share:
            raise StoreUnavailable(
                f"the volume of {self._ballast.parent} is full ({free // MIB} MiB are left, for "
                "the metadata): enlarge it, delete a topic or shorten a retention"
            )

    def worth_freeing(self) -> float:
        """The fewest unused bytes that are worth giving back. Infinite while space is ample.

        It has no step at which one holder's return would let another keep a large share.
        """
        free, reserve = self._measure()
        return max(free * _WORTHWHILE, MIB) if reserve and free < _LOW_SPACE else math.inf

    def allowance(self) -> float:
        """How many bytes may wait to be written here, and still fit once records are refused."""
        free, reserve = self._measure()
        return reserve / 4 if reserve and free < _LOW_SPACE else math.inf

    def keep(self) -> None:
        """Writes the ballast if space is low but suffices, and removes it once space is ample."""
        free, reserve = self._measure()
        with contextlib.suppress(OSError):
            missing = reserve - self._held()
            if free > 2 * _LOW_SPACE and missing < reserve:
                self._ballast.unlink()
            elif missing > 0 and missing + reserve <= free < _LOW_SPACE:
                self._ballast.touch()
                with self._ballast.open("r+b") as file:
                    file.seek(reserve - missing)  # Another writer may be doing the same.
                    file.write(bytes(missing))

    def draw(self, size: int = 0) -> bool:
        """Releases a step of the ballast if `size` bytes fill the volume. True if it did."""
        free, reserve = self._measure()
        step, held = reserve // _RELEASE_STEPS, self._held()
        if free - size >= step or not held:
            return False
        os.truncate(self._ballast, max(held - step, 0))
        return True

    def _held(self) -> int:
        try:
            return self._ballast.stat().st_size
        except FileNotFoundError:
            return 0

    def _measure(self) -> tuple[int, int]:
        """The free bytes and the reserve, which is 0 on a file system that states no size."""
        usage = shutil.disk_usage(next(up for up in self._ballast.parents if up.exists()))
        return usage.free, min(usage.total // 16, _MAX_RESERVE)
