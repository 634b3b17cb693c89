"""Converts stamped batches, which carry their offsets, to Arrow and back, a row for each record.

A round trip keeps every column. It does not keep batch boundaries or compression, but the schema's
metadata can name a codec for the table as a whole.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lakestream.api.records import Codec
from lakestream.api.units import MIB
from lakestream.api.values import Bytes
from lakestream.records import _kernel
from lakestream.records.columns import Binary, Columns, decode_chunks
from lakestream.records.compression import prevailing
from lakestream.records.header import CODEC, LOG_APPEND_TIME, SIZE, Header, seal

_PAIR = pa.struct([pa.field("name", pa.string(), nullable=False), pa.field("value", pa.binary())])

SCHEMA = pa.schema(
    [
        pa.field("offset", pa.int64(), nullable=False),
        pa.field("timestamp", pa.int64(), nullable=False),
        pa.field("key", pa.binary()),
        pa.field("value", pa.binary()),
        pa.field("headers", pa.list_(pa.field("element", _PAIR, nullable=False)), nullable=False),
        pa.field("producer_id", pa.int64(), nullable=False),
        pa.field("producer_epoch", pa.int16(), nullable=False),
        pa.field("sequence", pa.int32(), nullable=False),
        pa.field("flags", pa.int16(), nullable=False),
    ]
)

MIN_RECORD_BYTES = 7  # In a batch: a byte for each field.

_INT32_MAX = 2**31 - 1
_CHUNK_BYTES = 64 * MIB
_INTEGERS = {width: np.dtype(f"i{width}") for width in (2, 4, 8)}
_NO_CELLS: Binary = b"", bytes(4), b""
_CODEC_KEY = b"lakestream.codec"


def to_arrow(stamped: Bytes) -> pa.Table:
    """Decodes every record at once. Batches can grow a thousandfold: `chunks` bounds memory."""
    decoded = decode_chunks(stamped, _CHUNK_BYTES)
    return pa.Table.from_batches([_record_batch(*chunk) for chunk in decoded], SCHEMA)


def chunks(stamped: Bytes, *, max_bytes: int) -> Iterator[pa.Table]:
    """Yields the records in tables of about `max_bytes`, which a single batch may exceed."""
    for chunk in decode_chunks(stamped, min(max_bytes, _CHUNK_BYTES)):
        yield with_codec(pa.Table.from_batches([_record_batch(*chunk)]), _codec(*chunk))


def with_codec(table: pa.Table, codec: Codec) -> pa.Table:
    """Notes how the records were compressed. Slices and filters of the table keep the note."""
    return table.replace_schema_metadata({_CODEC_KEY: b"%d" % codec} if codec else None)


def codec_of(table: pa.Table) -> Codec:
    return Codec(int((table.schema.metadata or {}).get(_CODEC_KEY, 0)))


def _codec(batches: list[Header], columns: Columns) -> Codec:
    codecs = [header.attributes & CODEC for header in batches]
    if len(set(codecs)) == 1:
        return Codec(codecs[0])
    rows = np.cumsum([0, *(header.record_count for header in batches)])
    pairs = np.frombuffer(columns.header_offsets, np.int32)[rows]
    ends = rows * MIN_RECORD_BYTES
    for column, at in (
        (columns.keys, rows),
        (columns.values, rows),
        (columns.header_values, pairs),
    ):
        ends += np.frombuffer(column[1], np.int32)[at]
    plain_bytes: Counter[Codec] = Counter()
    for codec, size in zip(codecs, np.diff(ends).tolist(), strict=True):
        plain_bytes[Codec(codec)] += size
    return prevailing(plain_bytes)


def _record_batch(batches: list[Header], columns: Columns) -> pa.RecordBatch:
    counts = [header.record_count for header in batches]

    def each_row(field: str, dtype: type) -> NDArray[Any]:
        return np.repeat(np.array([getattr(header, field) for header in batches], dtype), counts)

    offsets = np.frombuffer(columns.offsets, np.int64)
    timestamps = np.frombuffer(columns.timestamps, np.int64)
    flags = each_row("attributes", np.int16) & ~CODEC
    if (appended := flags & LOG_APPEND_TIME).any():
        timestamps = np.where(appended, each_row("max_timestamp", np.int64), timestamps)
    bases = each_row("base_sequence", np.int32)
    sequences = (bases + (offsets - each_row("base_offset", np.int64))) & _INT32_MAX
    pairs = pa.StructArray.from_arrays(
        [_array(pa.string(), columns.header_names), _array(pa.binary(), columns.header_values)],
        fields=list(_PAIR),
    )
    headers = pa.Array.from_buffers(
        SCHEMA.field("headers").type,
        len(offsets),
        [None, pa.py_buffer(columns.header_offsets)],
        children=[pairs],
    )
    arrays = [
        _integers(offsets),
        _integers(timestamps),
        _array(pa.binary(), columns.keys),
        _array(pa.binary(), columns.values),
        headers,
        _integers(each_row("producer_id", np.int64)),
        _integers(each_row("producer_epoch", np.int16)),
        _integers(np.where(bases < 0, -1, sequences).astype(np.int32)),
        _integers(flags),
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=SCHEMA)


def _integers(values: NDArray[Any]) -> pa.Array:
    # `pa.array` would import pandas wherever that is installed.
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def _array(kind: pa.DataType, column: Binary) -> pa.Array:
    present = np.frombuffer(column[0], np.uint8)
    validity = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(kind, len(present), [validity, *map(pa.py_buffer, column[1:])])


def from_arrow(table: pa.Table, *, max_batch_bytes: int, next_offset: int | None = None) -> bytes:
    """Encodes rows of `SCHEMA`, in offset order, as stamped and uncompressed batches.

    Only a lone record exceeds the limit. With `next_offset`, the last batch reaches to the offset
    before it, so that a consumer moves past records that key compaction removed. That batch is
    empty if there is no row, or none near enough for a 32-bit offset delta.
    """
    built: list[tuple[Header, Bytes]] = []
    for chunk in table.to_batches():
        if chunk.num_rows:
            built += _encode(chunk, max_batch_bytes - SIZE)
    if next_offset is not None:
        if built and next_offset - 1 - built[-1][0].base_offset <= _INT32_MAX:
            header, body = built[-1]
            delta = max(header.last_offset_delta, next_offset - 1 - header.base_offset)
            built[-1] = header._replace(last_offset_delta=delta), body
        else:
            built.append((Header(base_offset=next_offset - 1), b""))
    return b"".join(part for header, body in built for part in (seal(header, body), body))


def _encode(chunk: pa.RecordBatch, max_body_bytes: int) -> Iterator[tuple[Header, Bytes]]:
    offsets, timestamps, flags = (numbers(chunk[name]) for name in ("offset", "timestamp", "flags"))
    producers, epochs = numbers(chunk["producer_id"]), numbers(chunk["producer_epoch"])
    sequences = numbers(chunk["sequence"])
    keys, values, headers = chunk["key"], chunk["value"], chunk["headers"]
    pairs = headers.values
    encoder = _kernel.Encoder(
        offsets.data,
        timestamps.data,
        _binary(keys),
        _binary(values),
        numbers(headers.offsets).data,
        *(map(_binary, pairs.flatten()) if len(pairs) else (_NO_CELLS, _NO_CELLS)),
    )
    # Rows share a batch while one header can describe them all.
    origins = np.where(sequences < 0, -1, (sequences - offsets) & _INT32_MAX)
    append_times = np.where(flags & LOG_APPEND_TIME, timestamps, 0)
    changes = np.zeros(len(offsets) - 1, bool)
    for column in (producers, epochs, origins, flags, append_times):
        changes |= column[1:] != column[:-1]
    for first, end in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(offsets)]):
        while first < end:
            body, following = encoder.encode(first, end, max_body_bytes)
            header = Header(
                base_offset=int(offsets[first]),
                attributes=int(flags[first]),
                last_offset_delta=int(offsets[following - 1] - offsets[first]),
                base_timestamp=int(timestamps[first]),
                max_timestamp=int(timestamps[first:following].max()),
                producer_id=int(producers[first]),
                producer_epoch=int(epochs[first]),
                base_sequence=int(sequences[first]),
                record_count=following - first,
            )
            yield header, body
            first = following


def numbers(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Non-null integers as NumPy. `to_numpy` would import pandas wherever that is installed."""
    dtype = _INTEGERS[column.type.byte_width]
    if isinstance(column, pa.Array):
        start = column.offset * dtype.itemsize
        return np.frombuffer(column.buffers()[1], dtype, len(column), start)
    parts = [numbers(chunk) for chunk in column.chunks if len(chunk)]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])


def fingerprints(keys: pa.Array, secret: bytes) -> NDArray[np.uint64]:
    """Hashes each key to two words. Without the 16-byte secret, nobody can find a collision."""
    _, offsets, data = _binary(keys)
    return np.frombuffer(_kernel.siphash128(secret, offsets, data), np.uint64).reshape(-1, 2)


def not_null(array: pa.Array) -> NDArray[np.bool_]:
    """Which cells of a binary column are not null."""
    return np.frombuffer(_binary(array)[0], np.bool_)


def _binary(array: pa.Array) -> Binary:
    validity, offsets, data = array.buffers()
    start, end = array.offset, array.offset + len(array)
    present = b"\x01" * len(array)
    if array.null_count:
        bits = np.frombuffer(validity, np.uint8)[start // 8 : end // 8 + 1]
        present = np.unpackbits(bits, bitorder="little")[start % 8 :][: len(array)].tobytes()
    return present, memoryview(offsets)[4 * start : 4 * (end + 1)], memoryview(data or b"")
