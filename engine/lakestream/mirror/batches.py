"""Sifts the batches of a source's Fetch response, by their headers alone.

Markers and the batches of aborted transactions are left out, as a `read_committed` consumer does.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lakestream.api.errors import CorruptBatch, InvalidBatch
from lakestream.api.records import Record
from lakestream.api.values import Bytes
from lakestream.mirror import old_formats
from lakestream.records import batches, header
from lakestream.records.header import CONTROL, MAGIC, TRANSACTIONAL, Header

_START = struct.Struct(">qi4xb")  # The offset, the length and the magic, in every format.
_ABORT = b"\0\0"  # A marker's type, which follows the version in its key.


class Sifted(NamedTuple):
    """What one partition's part of a response adds to the copy."""

    data: bytes  # Whole v2 batches. The first may begin before the offset that was asked for.
    end: int  # The offset to fetch next.
    leader_epoch: int  # Of the last batch.
    has_holes: bool  # Some offsets have no record, and no marker or abort explains that.


def sift(records: memoryview, start: int, aborted: Iterable[tuple[int, int]]) -> Sifted:
    """`aborted` has the first offset and the producer id of each aborted transaction.

    It stops before a batch that cannot be read, and raises `InvalidBatch` if that is the first.
    """
    coming, aborting = sorted(aborted, reverse=True), set[int]()
    kept: list[Bytes] = []
    end, epoch, has_holes = start, -1, False
    try:
        for head, batch in _whole_batches(records):
            following = head.base_offset + head.last_offset_delta + 1
            while coming and coming[-1][0] < following:
                aborting.add(coming.pop()[1])
            if head.attributes & CONTROL:
                if head.producer_id in aborting and _is_abort(batch):
                    aborting.remove(head.producer_id)
            elif following > end:
                has_holes |= head.record_count <= head.last_offset_delta
                is_aborted = head.attributes & TRANSACTIONAL and head.producer_id in aborting
                if head.record_count and not is_aborted:
                    kept.append(batch)
            if following > end:
                has_holes |= head.base_offset > end
                end, epoch = following, head.leader_epoch
    except InvalidBatch:
        if end == start:
            raise
    return Sifted(b"".join(kept), end, epoch, has_holes)


def record_from(records: memoryview, offset: int) -> tuple[bool, Record | None]:
    """Says whether the batches reach the offset, and returns the record that is there."""
    for head, batch in _whole_batches(records):
        if head.base_offset + head.last_offset_delta >= offset:
            found = () if head.attributes & CONTROL else batches.decode(batch)
            return True, next((record for record in found if record.offset == offset), None)
    return False, None


def _is_abort(marker: Bytes) -> bool:
    return any((record.key or b"")[2:4] == _ABORT for record in batches.decode(marker))


def _whole_batches(records: memoryview) -> Iterator[tuple[Header, Bytes]]:
    """A broker cuts its response at a size, which may be in the middle of a batch."""
    at = 0
    while len(records) - at >= _START.size:
        _, length, magic = _START.unpack_from(records, at)
        if (end := at + 12 + length) > len(records):
            return
        if magic in (0, 1) and length > 0:
            yield from old_formats.converted(records[at:end])
        elif magic == MAGIC and end - at >= header.SIZE:
            yield Header._make(header.LAYOUT.unpack_from(records, at)), records[at:end]
        else:
            raise CorruptBatch(f"a batch has the format {magic} and {length} bytes")
        at = end
