"""Bounds the records that all tables together hold in memory, without making any of them wait.

A table that hangs in a commit keeps its share, and the others go on with smaller blocks.
"""

import contextlib
from collections.abc import Iterator

import pyarrow as pa

# A block takes several times its size while it is decoded and written.
_TOTAL = 96 << 20
_LEAST = 2 << 20


class Share:
    def __init__(self, size: int) -> None:
        self.size = size  # Its holder corrects it once the block is read.


class BlockBudget:
    def __init__(self) -> None:
        self._shares: set[Share] = set()
        self._used_much = False

    @contextlib.contextmanager
    def share(self) -> Iterator[Share]:
        free = _TOTAL - sum(share.size for share in self._shares)
        share = Share(max(free // 2, _LEAST))
        self._shares.add(share)
        try:
            yield share
        finally:
            self._shares.remove(share)
            self._used_much |= share.size > _LEAST

    def release(self) -> None:
        """Gives freed memory back. After every block, the next would have to fault it in again."""
        if self._used_much:
            self._used_much = False
            pa.default_memory_pool().release_unused()
