"""Decodes stamped batches into flat buffers, the form that the kernel reads and writes."""

from collections.abc import Iterator
from typing import NamedTuple

from lakestream.api.errors import CorruptBatch
from lakestream.api.values import Bytes
from lakestream.records import _kernel
from lakestream.records.header import Header, split_batches

# A `present` byte for each row, rows + 1 int32 offsets, and the data that they point into.
Binary = tuple[Bytes, Bytes, Bytes]

# What a decoded record takes besides its own bytes: fixed-width columns and offsets.
_ROW_BYTES = 48


class Columns(NamedTuple):
    """The fields of many records, each in buffers of its own."""

    offsets: Bytes  # int64
    timestamps: Bytes  # int64, before LogAppendTime is applied
    keys: Binary
    values: Binary
    header_offsets: Bytes  # rows + 1 int32 positions in the next two
    header_names: Binary
    header_values: Binary


def decode_chunks(stamped: Bytes, max_bytes: int) -> Iterator[tuple[list[Header], Columns]]:
    """Decodes whole batches in chunks, each ending with the batch that reaches `max_bytes`."""
    chunk: list[tuple[Header, memoryview]] = []
    size = 0
    for raw in split_batches(stamped):
        raw.check_crc()
        if raw.header.record_count < 0:
            raise CorruptBatch(f"the batch at byte {raw.position} has a negative record count")
        body = raw.records()
        chunk.append((raw.header, body))
        size += len(body) + _ROW_BYTES * raw.header.record_count
        if size >= max_bytes:
            yield _decode(chunk)
            chunk, size = [], 0
    if chunk:
        yield _decode(chunk)


def _decode(chunk: list[tuple[Header, memoryview]]) -> tuple[list[Header], Columns]:
    headers = [header for header, _ in chunk]
    bodies = [(body, h.record_count, h.base_offset, h.base_timestamp) for h, body in chunk]
    try:
        return headers, Columns(*_kernel.decode(bodies))
    except ValueError as error:
        raise CorruptBatch(f"in a batch from offset {headers[0].base_offset} on, {error}") from None
