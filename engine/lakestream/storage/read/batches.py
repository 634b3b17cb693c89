"""Cuts loaded read units into the batches that a fetch sends. No I/O."""

import numpy as np
import pyarrow as pa

from lakestream.api.units import INT64_MAX, MIB
from lakestream.records import arrow, header
from lakestream.storage.formats.parquet import plain_size
from lakestream.storage.read.loader import Content, ReadUnit

Loaded = list[tuple[ReadUnit, Content]]

_MAX_REPLAYED_BATCH = MIB


def between(table: pa.Table, start: int, end: int) -> pa.Table:
    first, last = np.searchsorted(arrow.numbers(table["offset"]), [start, end]).tolist()
    return table.slice(first, last - first)


def gap_until(offset: int) -> bytes:
    """An empty batch that moves a consumer past offsets without a record."""
    return _encoded(arrow.SCHEMA.empty_table(), MIB, offset)


def _encoded(table: pa.Table, room: int, next_offset: int | None) -> bytes:
    limit = max(128, min(room, _MAX_REPLAYED_BATCH))
    return arrow.from_arrow(table, max_batch_bytes=limit, next_offset=next_offset)


def batches_of(
    loaded: Loaded, offset: int, log_start: int, room: int, first: bool
) -> tuple[bytes, int]:
    """Returns the batches from the one that holds `offset`, and the offset after the last.

    They fit into `room` bytes, except that the `first` batch of a fetch may be of any size.
    """
    parts: list[memoryview] = []
    for unit, content in loaded:
        whole = True
        if not isinstance(content, memoryview):
            rows = between(content, offset, INT64_MAX)
            most = 1 + 2 * max(room, 0) * content.num_rows // max(unit.plain_size, 1)
            whole = rows.num_rows <= most
            content = memoryview(_encoded(rows.slice(0, most), room, unit.end if whole else None))
        for _, head, part in header.split_batches(content):
            end = head.base_offset + head.last_offset_delta + 1
            if end <= offset:
                continue
            if head.base_offset < log_start:
                # It holds trimmed records: what is left of it is sent like a row group.
                rest = between(arrow.to_arrow(part), offset, INT64_MAX)
                left = unit._replace(end=end, plain_size=plain_size(rest))
                return batches_of([(left, rest)], offset, log_start, room, first)
            if len(part) > room and (parts or not first):
                return _joined(parts), offset
            parts.append(part)
            room, offset = room - len(part), end
        if not whole:
            break
    return _joined(parts), offset


def _joined(parts: list[memoryview]) -> bytes:
    """Joins the parts, without a copy if they make up one buffer, as a row group's batches do."""
    whole = parts[0].obj if parts else None
    is_whole = isinstance(whole, bytes) and len(whole) == sum(map(len, parts))
    if is_whole and all(part.obj is whole for part in parts):
        return whole  # type: ignore[return-value]
    return b"".join(parts)
