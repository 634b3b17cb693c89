"""Reads records that a table already has, to learn what they did to it."""

from collections.abc import Sequence

from lakestream.api.units import MIB
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.prepare.block import Block, read_block
from lakestream.tables.prepare.former_schemas import Decoders

_BLOCK_BYTES = 8 * MIB
_BLOCK_RECORDS = 32_768


async def read_again(
    scanner: LogScanner,
    log_ids: Sequence[int],
    decoders: Decoders,
    partition: int,
    start: int,
    end: int,
) -> Block:
    """Returns a small block of one partition from `start`, all of it for one decoder."""
    first = {partition: start}
    goal = decoders.clip(first, {partition: end})
    return await read_block(
        scanner,
        log_ids,
        first,
        goal,
        max_bytes=_BLOCK_BYTES,
        max_records=_BLOCK_RECORDS,
        merged=False,
    )
