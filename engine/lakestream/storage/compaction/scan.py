"""Works through many row groups in order, while the next ones are being read."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from lakestream.api.units import MIB
from lakestream.runtime.tasks import run_cpu, stop
from lakestream.storage.read.loader import ReadUnit, ReadUnitLoader

_READ_BYTES = 4 * MIB
_HELD_BYTES = 16 * MIB
_MAX_READS = 8

_Groups = list[tuple[ReadUnit, pa.Table]]


async def scan(
    loader: ReadUnitLoader, units: Iterable[ReadUnit], visit: Callable[[ReadUnit, pa.Table], None]
) -> None:
    """Calls `visit` with each row group, one at a time and off the event loop."""
    reads: deque[tuple[asyncio.Task[_Groups], int]] = deque()

    async def read(run: list[ReadUnit]) -> _Groups:
        return [pair async for pair in loader.row_groups(run)]

    async def visit_oldest() -> None:
        for pair in await reads[0][0]:
            await run_cpu(visit, *pair)
        reads.popleft()

    try:
        for run, size in _runs(units):
            while len(reads) == _MAX_READS or (
                reads and size + sum(held for _, held in reads) > _HELD_BYTES
            ):
                await visit_oldest()
            reads.append((asyncio.create_task(read(run)), size))
        while reads:
            await visit_oldest()
    finally:
        await stop(*(task for task, _ in reads))


def _runs(units: Iterable[ReadUnit]) -> Iterator[tuple[list[ReadUnit], int]]:
    """The row groups that one request reads, and their uncompressed size."""
    run: list[ReadUnit] = []
    size = 0
    for unit in units:
        if run and (unit.entry.key != run[0].entry.key or size + unit.plain_size > _READ_BYTES):
            yield run, size
            run, size = [], 0
        run.append(unit)
        size += unit.plain_size
    if run:
        yield run, size
