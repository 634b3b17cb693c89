"""What a read takes: which pieces fill its limits, and the batches that they give. No I/O."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lakestream.api.logs import IndexEntry, PartitionRead
from lakestream.api.units import INT64_MAX, MIB
from lakestream.metadata.log.locate import Located
from lakestream.records import arrow, batches
from lakestream.records.arrow import numbers
from lakestream.storage.formats.parquet import plain_size
from lakestream.storage.read.loader import ReadUnit, units_of

Loaded = list[tuple[ReadUnit, "memoryview | pa.Table"]]

_MAX_REPLAYED_BATCH = MIB
# A piece is loaded whole, however little of it a fetch takes.
_SPARE_BYTES = 4 * MIB


def _size_from(piece: ReadUnit, offset: int) -> int:
    return piece.plain_size * (piece.end - max(offset, piece.start)) // (piece.end - piece.start)


def plan_fetch(
    wants: Sequence[PartitionRead], located: Sequence[Located], max_bytes: int
) -> list[list[ReadUnit]]:
    """The pieces to load for each want, in order, until the answer is full."""
    plans: list[list[ReadUnit]] = []
    planned = held = 0
    for want, (bounds, entries) in zip(wants, located, strict=True):
        room = min(want.max_bytes, max_bytes - planned)
        has_room = not held or (room > 0 and held < max_bytes + _SPARE_BYTES)
        in_range = bounds and want.offset >= bounds.start
        plan = plan_log(entries or [], want.offset, room) if has_room and in_range else []
        sizes = [_size_from(piece, want.offset) for piece in plan]
        # A row group that would fit a later answer is not cut up to fill this one.
        if plan and plan[0].entry.groups and room < sizes[0] <= min(want.max_bytes, max_bytes):
            plan, sizes = [], []
        plans.append(plan)
        held += sum(piece.plain_size for piece in plan)
        planned += min(sum(sizes), max(room, 0))
    return plans


def plan_log(entries: list[IndexEntry], offset: int, room: int) -> list[ReadUnit]:
    """The pieces that fill `room`, and at least one. No other row group is opened in part."""
    plan: list[ReadUnit] = []
    size = 0
    for piece in units_of(entries, offset):
        if plan and size + (piece.plain_size if piece.entry.groups else 1) > room:
            break
        plan.append(piece)
        size += _size_from(piece, offset)
    return plan


def between(table: pa.Table, start: int, end: int) -> pa.Table:
    first, last = np.searchsorted(numbers(table["offset"]), [start, end]).tolist()
    return table.slice(first, last - first)


def gap_until(offset: int) -> bytes:
    """An empty batch that moves a consumer past offsets without a record."""
    return _encoded(arrow.SCHEMA.empty_table(), MIB, offset)


def _encoded(table: pa.Table, room: int, next_offset: int | None) -> bytes:
    limit = max(128, min(room, _MAX_REPLAYED_BATCH))
    return arrow.from_arrow(table, max_batch_bytes=limit, next_offset=next_offset)


def batches_of(
    loaded: Loaded, offset: int, marker: int, room: int, first: bool
) -> tuple[bytes, int]:
    """The batches from the one that holds `offset`, and the offset after the last."""
    parts: list[memoryview] = []
    for piece, content in loaded:
        whole = True
        if not isinstance(content, memoryview):
            rows = between(content, offset, INT64_MAX)
            most = 1 + 2 * max(room, 0) * content.num_rows // max(piece.plain_size, 1)
            whole = rows.num_rows <= most
            content = memoryview(_encoded(rows.slice(0, most), room, piece.end if whole else None))
        for batch in batches.headers(content):
            if batch.last_offset < offset:
                continue
            part = content[batch.position : batch.position + batch.size]
            if batch.base_offset < marker:
                # It holds trimmed records: what is left of it is sent like a row group.
                rest = between(arrow.to_arrow(part), offset, INT64_MAX)
                left = piece._replace(end=batch.last_offset + 1, plain_size=plain_size(rest))
                return batches_of([(left, rest)], offset, marker, room, first)
            if len(part) > room and (parts or not first):
                return _joined(parts), offset
            parts.append(part)
            room, offset = room - len(part), batch.last_offset + 1
        if not whole:
            break
    return _joined(parts), offset


def _joined(parts: list[memoryview]) -> bytes:
    """Without a copy when the parts are all of one buffer, as a row group's batches are."""
    whole = parts[0].obj if parts else None
    is_whole = isinstance(whole, bytes) and len(whole) == sum(map(len, parts))
    if is_whole and all(part.obj is whole for part in parts):
        return whole  # type: ignore[return-value]
    return b"".join(parts)
