"""Bounds the records that all tables together hold in memory, without making any of them wait.

A table that hangs in a commit keeps its share, and the others go on with smaller blocks.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from lakestream.api.units import MIB

# A block takes several times its size while it is decoded and written.
_TOTAL = 96 * MIB
_LEAST = 2 * MIB
FULL_BLOCK_BYTES = _TOTAL // 2


@dataclass(eq=False)
class Share:
    """The bytes of records that one block may hold."""

    size: int  # Its holder corrects it once the block is read.


class BlockBudget:
    """Gives each new block half of the bytes that are free, and never less than a minimum."""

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
        """Returns Arrow's unused memory to the OS. Between blocks it would only fault back in."""
        if self._used_much:
            self._used_much = False
            pa.default_memory_pool().release_unused()
