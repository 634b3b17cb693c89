"""Keeps room on a volume for the writes that free it.

Records are refused while some room is left. Since other writers, such as a Delta table's, go on to
the last byte, a tight volume also gets a file of ballast, which is given up piece by piece.
"""

import contextlib
import os
import shutil
from pathlib import Path

from lakestream.api.errors import StoreUnavailable
from lakestream.api.units import MIB

_LARGEST = 32 * MIB
_TIGHT = 1024 * MIB
_PIECES = 8


class Reserve:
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

    def is_nearly_full(self) -> bool:
        free, reserve = self._measure()
        return free < 4 * reserve

    def keep(self) -> None:
        """Lays down the ballast on a volume that is tight, and has room for it."""
        free, reserve = self._measure()
        with contextlib.suppress(OSError):
            lacking = reserve - self._held()
            if free > 2 * _TIGHT and lacking < reserve:
                self._ballast.unlink()
            elif lacking > 0 and lacking + reserve <= free < _TIGHT:
                self._ballast.touch()
                with self._ballast.open("r+b") as file:
                    file.seek(reserve - lacking)  # Another writer may be doing the same.
                    file.write(bytes(lacking))

    def draw(self, size: int = 0) -> bool:
        """Gives up a piece of the ballast if `size` bytes fill the volume, and says whether."""
        free, reserve = self._measure()
        piece, held = reserve // _PIECES, self._held()
        if free - size >= piece or not held:
            return False
        os.truncate(self._ballast, max(held - piece, 0))
        return True

    def _held(self) -> int:
        try:
            return self._ballast.stat().st_size
        except FileNotFoundError:
            return 0

    def _measure(self) -> tuple[int, int]:
        """The free bytes and the reserve, which is 0 on a file system that states no size."""
        usage = shutil.disk_usage(next(up for up in self._ballast.parents if up.exists()))
        return usage.free, min(usage.total // 16, _LARGEST)
