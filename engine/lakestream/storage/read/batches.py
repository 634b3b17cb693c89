"""Cuts loaded read units into the batches that a fetch sends. No I/O."""

import numpy as np
import pyarrow as pa

from lakestream.api.records import Codec
from lakestream.api.units import INT64_MAX, MIB
from lakestream.records import arrow, header
from lakestream.records.compression import compress
from lakestream.storage.formats.parquet import plain_size
from lakestream.storage.read.loader import Content, ReadUnit

Loaded = list[tuple[ReadUnit, Content]]

_MAX_REPLAYED_BATCH = MIB
_MIN_COMPRESSED_BODY = 64  # A codec's framing takes what a smaller one could save.
# The second level is for a batch that the first leaves `_GROWTH` times as large as it was produced.
_LEVELS = {Codec.GZIP: (1, 6), Codec.SNAPPY: (0,), Codec.LZ4: (0, 6), Codec.ZSTD: (3, 9)}
_GROWTH = 1.35
# A record of 16 bytes: its key is version 0 and type 1, and its value version 0 and epoch 0.
_COMMIT_MARKER = bytes.fromhex("20 000000 08 00000001 0c 000000000000 00")


def between(table: pa.Table, start: int, end: int) -> pa.Table:
    first, last = np.searchsorted(arrow.numbers(table["offset"]), [start, end]).tolist()
    return table.slice(first, last - first)


def gap_until(offset: int) -> bytes:
    """A control batch that moves a consumer past offsets without a record.

    An empty batch would do for some clients. But librdkafka takes it for a sign that its fetches
    are too small, in the end reports an error, and commits no offset beyond its last record.
    """
    head = header.Header(
        base_offset=offset - 1,
        attributes=header.TRANSACTIONAL | header.CONTROL,
        producer_id=0,  # No producer has it.
        producer_epoch=0,
        record_count=1,
    )
    return header.seal(head, _COMMIT_MARKER) + _COMMIT_MARKER


def _encoded(table: pa.Table, room: int, next_offset: int | None) -> bytes:
    limit = max(128, min(room, _MAX_REPLAYED_BATCH))
    return arrow.from_arrow(table, max_batch_bytes=limit, next_offset=next_offset)


def compresses(loaded: Loaded) -> bool:
    """Whether `batches_of` has row groups to compress, which takes too long for the event loop."""
    return any(not isinstance(each, memoryview) and arrow.codec_of(each) for _, each in loaded)


def _compressed(raw: header.RawBatch, codec: Codec, unit: ReadUnit) -> memoryview:
    """The batch in `codec`, unless that is no smaller. So it fits wherever it did before."""
    plain = raw.data[header.SIZE :]
    if len(plain) < _MIN_COMPRESSED_BODY:
        return raw.data
    for level in _LEVELS[codec]:
        body = compress(codec, plain, level)
        if len(body) * unit.plain_size <= _GROWTH * len(plain) * unit.size:
            break
    if len(body) >= len(plain):
        return raw.data
    return memoryview(header.with_body(raw.header, codec, body))


def batches_of(
    loaded: Loaded, offset: int, log_start: int, room: int, first: bool
) -> tuple[bytes, int]:
    """Returns the batches from the one that holds `offset`, and the offset after the last.

    They fit into `room` bytes, except that the `first` batch of a fetch may be of any size.
    """
    parts: list[memoryview] = []
    for unit, content in loaded:
        whole, codec = True, Codec.NONE
        if not isinstance(content, memoryview):
            rows, codec = between(content, offset, INT64_MAX), arrow.codec_of(content)
            most = 1 + 2 * max(room, 0) * content.num_rows // max(unit.plain_size, 1)
            whole = rows.num_rows <= most
            reach = unit.end if whole else None
            content = memoryview(
                _encoded(rows.slice(0, most), room, reach) if rows.num_rows else gap_until(unit.end)
            )
        for raw in header.split_batches(content):
            _, head, part = raw
            end = head.base_offset + head.last_offset_delta + 1
            if end <= offset:
                continue
            if head.base_offset < log_start:
                # It holds trimmed records: what is left of it is sent like a row group.
                rest = between(arrow.to_arrow(part), offset, INT64_MAX)
                rest = arrow.with_codec(rest, Codec(head.attributes & header.CODEC))
                left = unit._replace(end=end, size=len(part), plain_size=plain_size(rest))
                data, offset = batches_of([(left, rest)], offset, log_start, room, first)
                if offset < end:
                    return data, offset
                parts.append(memoryview(data))
                room -= len(data)
                continue
            if codec:
                part = _compressed(raw, codec, unit)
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
