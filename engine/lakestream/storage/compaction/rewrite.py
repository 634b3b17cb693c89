"""Writes compacted objects again as one, streaming, so memory does not grow with their size."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from lakestream.api.logs import IndexEntry
from lakestream.api.units import MIB
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import compaction
from lakestream.runtime.tasks import compute
from lakestream.storage.compaction.wal_to_parquet import compacted_key
from lakestream.storage.engine import Engine
from lakestream.storage.formats import parquet
from lakestream.storage.read.loader import Piece, pieces_of

_READ_BYTES = 4 * MIB


async def row_groups(
    engine: Engine, pieces: Iterable[Piece]
) -> AsyncIterator[tuple[Piece, pa.Table]]:
    for some in _read_together(pieces):
        for pair in zip(some, await engine.pieces.read_groups(some), strict=True):
            yield pair


def _read_together(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    some: list[Piece] = []
    for piece in pieces:
        if some and (
            (piece.entry.key, piece.number) != (some[-1].entry.key, some[-1].number + 1)
            or sum(p.plain_size for p in some) + piece.plain_size > _READ_BYTES
        ):
            yield some
            some = []
        some.append(piece)
    if some:
        yield some


async def rewrite(
    engine: Engine,
    lease: Lease,
    old: Sequence[IndexEntry],
    marker: int,
    kept: Callable[[pa.Table], pa.Table] = lambda table: table,
) -> None:
    """Row groups below the trim marker are left out, and so are the rows that `kept` drops."""
    log_id, pieces = old[0].log_id, list(pieces_of(old, marker))

    def add(piece: Piece, table: pa.Table) -> None:
        rest = kept(table)
        size = piece.size * parquet.plain_size(rest) // parquet.plain_size(table)
        builder.add(rest, size, piece.append_time)

    with tempfile.SpooledTemporaryFile(16 * MIB) as file:
        builder = parquet.Builder(file, log_id, engine.options.row_group_bytes)
        try:
            async for piece, table in row_groups(engine, pieces):
                await compute(add, piece, table)
            key = compacted_key(engine, log_id)
            start = pieces[0].start if pieces else old[0].start
            new = await compute(builder.finish, key, start, old[-1].end, old[0].first_append_time)
        finally:
            await asyncio.to_thread(builder.close)
        if new:
            await engine.objects.put_file(key, file)
    await engine.metadata.write(compaction.publish_rewritten, lease, old, new)
    engine.pairing.note_change()
