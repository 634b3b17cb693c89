"""Turns a partition's fetched batches into a compacted object, at the source's offsets."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lakestream.api.errors import BatchTooLarge, InvalidBatch
from lakestream.api.logs import IndexEntry
from lakestream.api.units import MIB
from lakestream.api.values import Bytes
from lakestream.records import arrow, header
from lakestream.records.arrow import SCHEMA, numbers
from lakestream.records.batches import MAX_RECORD_BYTES
from lakestream.storage.formats import parquet

NAMED_OTHERWISE = -1  # Among schema ids: some record names its schema by a guid, or in a header.
_CHUNK_BYTES = 2 * MIB
_MOST_IDS = 1000  # Binary keys and values can look like any number of ids.


class Job(NamedTuple):
    """The batches of a range of one log."""

    log_id: int
    key: str
    start: int
    end: int
    parts: Sequence[bytes]
    append_time: int  # The earliest that its records may get.
    now: int
    group_bytes: int
    finds_schemas: bool


class Built(NamedTuple):
    """A file with the job's records below `end`. If that is early, `problem` says why."""

    end: int
    entry: IndexEntry | None
    data: bytes
    last: tuple[int, int] | None  # The offset and timestamp of its last record.
    schema_ids: set[int]
    problem: str


def build(job: Job) -> Built:
    file, end, problem, ids = io.BytesIO(), job.end, "", set[int]()
    builder = parquet.Builder(file, job.log_id, job.group_bytes)
    first: tuple[int, int] | None = None
    last, append_time = None, job.append_time
    try:
        for table, size in _tables(job):
            offsets, times = numbers(table["offset"]), numbers(table["timestamp"])
            # Retention goes by append times. With today's, history would outlive its retention.
            newest = int(times.max())
            append_time = max(append_time, job.now if newest < 0 else min(newest, job.now))
            first = first or (int(offsets[0]), append_time)
            last = int(offsets[-1]), int(times[-1])
            if job.finds_schemas and len(ids) < _MOST_IDS:
                ids |= _schema_ids(table)
            builder.add(_without_producers(table), size, append_time)
    except _Unstorable as error:
        end, problem = error.offset, str(error)
    entry = builder.finish(job.key, first[0], end, first[1]) if first else None
    builder.close()
    return Built(end, entry, file.getvalue(), last, ids, problem)


class _Unstorable(Exception):
    def __init__(self, offset: int, cause: InvalidBatch) -> None:
        super().__init__(f"the batch at offset {offset} cannot be stored: {cause}")
        self.offset = offset


def _tables(job: Job) -> Iterator[tuple[pa.Table, int]]:
    """Yields the records from the job's start on, with their share of the bytes as fetched."""
    done = job.start
    for part in _joined(job.parts):
        try:
            for table, size in _decoded(part, done):
                done = int(numbers(table["offset"])[-1]) + 1
                yield table, size
        except InvalidBatch:  # Then all that lies before the bad batch is still copied.
            for batch in header.split_batches(part):
                try:
                    yield from _decoded(batch.data, done)
                except InvalidBatch as error:
                    raise _Unstorable(max(batch.header.base_offset, done), error) from None


def _joined(parts: Sequence[bytes]) -> Iterator[bytes]:
    """Joins small parts, since each conversion to Arrow has a fixed cost."""
    first = size = 0
    for end, part in enumerate(parts, 1):
        size += len(part)
        if size >= _CHUNK_BYTES or end == len(parts):
            yield b"".join(parts[first:end])
            first, size = end, 0


def _decoded(data: Bytes, start: int) -> Iterator[tuple[pa.Table, int]]:
    records, size = sum(b.header.record_count for b in header.split_batches(data)), len(data)
    for table in arrow.chunks(data, max_bytes=_CHUNK_BYTES):
        if table.nbytes > MAX_RECORD_BYTES and (largest := _largest(table)) > MAX_RECORD_BYTES:
            raise BatchTooLarge(f"a record has {largest} bytes; the limit is {MAX_RECORD_BYTES}")
        wanted = table.slice(int(np.searchsorted(numbers(table["offset"]), start)))
        share = size * wanted.num_rows // records
        records, size = records - wanted.num_rows, size - share
        if wanted.num_rows:
            yield wanted, share


def _ends(cells: pa.Array) -> NDArray[np.int32]:
    """Where each cell of a binary or list column begins, and where the last ends."""
    return np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)


def _largest(table: pa.Table) -> int:
    keys, values, headers = (table[name].chunk(0) for name in ("key", "value", "headers"))
    ends = _ends(keys).astype(np.int64) + _ends(values)
    for cells in headers.values.flatten():
        ends += _ends(cells)[_ends(headers)]
    return int(np.diff(ends).max())


def _without_producers(table: pa.Table) -> pa.Table:
    """The source's producer ids would collide with this cluster's. Its transactions are over."""
    cleared = {
        name: np.full(table.num_rows, -1, numbers(table[name]).dtype)
        for name in ("producer_id", "producer_epoch", "sequence")
    }
    cleared["flags"] = numbers(table["flags"]) & np.int16(header.LOG_APPEND_TIME)
    for name, values in cleared.items():
        field = SCHEMA.field(name)
        column = pa.Array.from_buffers(field.type, len(values), [None, pa.py_buffer(values)])
        table = table.set_column(SCHEMA.get_field_index(name), field, column)
    return table


def _schema_ids(table: pa.Table) -> set[int]:
    """What the keys and values would name if they had Confluent's framing."""
    found = set()
    for cells in (table[name].chunk(0) for name in ("key", "value")):
        ends, data = _ends(cells), np.frombuffer(cells.buffers()[2] or b"", np.uint8)
        starts, sizes = ends[:-1], np.diff(ends)
        if (data[starts[sizes >= 17]] == 1).any():
            found.add(NAMED_OTHERWISE)
        framed = starts[sizes >= 5]
        framed = framed[data[framed] == 0]
        ids = np.unique(data[framed[:, None] + np.arange(1, 5)].view(">i4"))
        found.update(ids[ids > 0][:_MOST_IDS].tolist())
    names = table["headers"].chunk(0).values.field("name").buffers()[2]
    if names and b"_schema_id" in names.to_pybytes():
        found.add(NAMED_OTHERWISE)
    return found
