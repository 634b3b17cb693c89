"""Lets the tables of one stream that are in step share a block.

Invariant: a table waits for another only while that one does the very work that it needs. A block
is kept no longer than some table is busy with it.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace

from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.decodings import Decodings
from lakestream.tables.sink import Offsets


@dataclass
class SharedBlock:
    """The block that begins at some offsets, once a table has read it."""

    users: int = 0
    _block: Block | None = None
    _reading: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def read(self, goal: Offsets, most: int, read: Callable[[], Awaitable[Block]]) -> Block:
        """Returns at most so many records, up to `goal`. `read` does that for this table alone."""
        async with self._reading:
            if self._block is None:
                self._block = replace(await read(), decodings=Decodings())
        if any(end > goal[partition] for partition, end in self._block.end.items()):
            return await read()
        return self._block.head(most)


class SharedBlocks:
    """The blocks that a compactor's tables are busy with."""

    def __init__(self) -> None:
        self._blocks: dict[Hashable, SharedBlock] = {}

    @contextlib.contextmanager
    def using(self, name: Hashable) -> Iterator[SharedBlock]:
        """`name` is equal for the tables that would read the same block."""
        block = self._blocks.setdefault(name, SharedBlock())
        block.users += 1
        try:
            yield block
        finally:
            block.users -= 1
            if not block.users:
                del self._blocks[name]
