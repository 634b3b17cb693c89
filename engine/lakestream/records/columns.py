"""Stamped batches as flat buffers: the form that the kernel reads and writes."""

from collections.abc import Iterator
from typing import NamedTuple

from lakestream.api.errors import CorruptBatch
from lakestream.api.values import Bytes
from lakestream.records import _kernel
from lakestream.records.header import Header, frames

# A `present` byte for each row, rows + 1 int32 offsets, and the data that they point into.
Binary = tuple[Bytes, Bytes, Bytes]

# What a decoded record takes besides its own bytes: fixed-width columns and offsets.
_ROW_BYTES = 48


class Columns(NamedTuple):
    offsets: Bytes  # int64
    timestamps: Bytes  # int64, before LogAppendTime is applied
    keys: Binary
    values: Binary
    header_offsets: Bytes  # rows + 1 int32 positions in the next two
    header_names: Binary
    header_values: Binary


def decode_runs(stamped: Bytes, max_bytes: int) -> Iterator[tuple[list[Header], Columns]]:
    """Decodes runs of whole batches; a run ends with the batch that takes it past `max_bytes`."""
    run: list[tuple[Header, memoryview]] = []
    size = 0
    for frame in frames(stamped):
        frame.check_crc()
        if frame.header.record_count < 0:
            raise CorruptBatch(f"the batch at byte {frame.position} has a negative record count")
        body = frame.records()
        run.append((frame.header, body))
        size += len(body) + _ROW_BYTES * frame.header.record_count
        if size >= max_bytes:
            yield _decode(run)
            run, size = [], 0
    if run:
        yield _decode(run)


def _decode(run: list[tuple[Header, memoryview]]) -> tuple[list[Header], Columns]:
    bodies = [(body, h.record_count, h.base_offset, h.base_timestamp) for h, body in run]
    try:
        return [header for header, _ in run], Columns(*_kernel.decode(bodies))
    except ValueError as error:
        raise CorruptBatch(f"in a batch from offset {run[0][0].base_offset} on, {error}") from None
