"""Validates, stamps, encodes and decodes Kafka v2 record batches.

Invariants:
- What `validate` accepts, `decode` and `arrow.to_arrow` can read, and so can a Kafka client.
- A produced batch is stored as `corrected` returns it, and holds no offsets of its own: `stamp`
  writes them in on the way out, without looking at the records. The result is called "stamped".
"""

import time
from array import array
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise

from lakestream.api.errors import BatchTooLarge, InvalidRecord
from lakestream.api.records import Batch, Record
from lakestream.api.units import MIB
from lakestream.api.values import Bytes
from lakestream.records import _kernel, header
from lakestream.records.columns import Binary, Columns, decode_chunks
from lakestream.records.header import SIZE, Header, RawBatch

MAX_RECORDS = 1_000_000
MAX_HEADERS = 4_000_000
# This applies after decompression: a record is never split, and is replayed uncompressed.
MAX_RECORD_BYTES = 16 * MIB
MAX_TIMESTAMP = 2**63 - 1

_MAX_BODY_BYTES = 2**31 - 1 - SIZE
_CHUNK_BYTES = 16 * MIB


def validate(
    data: Bytes,
    *,
    max_batch_bytes: int,
    require_keys: bool = False,
    max_decompressed_bytes: int = _MAX_BODY_BYTES,
) -> list[Batch]:
    """Checks every byte of a producer's batches, and describes each batch."""
    if not data:
        raise InvalidRecord("there is no record batch")
    rules = max_batch_bytes, require_keys, max_decompressed_bytes
    return [_validate(raw, *rules) for raw in header.split_batches(data)]


def _validate(
    raw: RawBatch, max_batch_bytes: int, require_keys: bool, max_decompressed: int
) -> Batch:
    head, size = raw.header, len(raw.data)
    if size > max_batch_bytes:
        raise BatchTooLarge(f"the batch has {size} bytes; the limit is {max_batch_bytes}")
    raw.check_crc()
    _check_header(head)
    body = raw.records()
    try:
        max_timestamp, header_count, largest = _kernel.check(
            body, head.record_count, head.base_timestamp, require_keys
        )
    except ValueError as error:
        raise InvalidRecord(str(error)) from None
    if largest > MAX_RECORD_BYTES:
        raise BatchTooLarge(f"a record has {largest} bytes; the limit is {MAX_RECORD_BYTES}")
    if largest > max_decompressed and head.attributes & header.CODEC:
        raise InvalidRecord(
            f"a record has {largest} bytes; max.decompressed.message.bytes is {max_decompressed}"
        )
    if header_count > MAX_HEADERS:
        raise BatchTooLarge(f"the batch has {header_count} headers; the limit is {MAX_HEADERS}")
    return Batch(
        position=raw.position,
        size=size,
        record_count=head.record_count,
        max_timestamp=max_timestamp,
        producer_id=head.producer_id,
        producer_epoch=head.producer_epoch,
        base_sequence=head.base_sequence,
        transactional=bool(head.attributes & header.TRANSACTIONAL),
    )


def _check_header(head: Header) -> None:
    count = head.record_count
    if head.attributes & header.CONTROL:
        raise InvalidRecord("a producer may not write a control batch")
    if head.attributes & ~(header.CODEC | header.TRANSACTIONAL):
        raise InvalidRecord("a producer may set no batch attribute but the codec and transactional")
    if head.attributes & header.TRANSACTIONAL and head.producer_id < 0:
        raise InvalidRecord("the batch is transactional, but has no producer id")
    if count > MAX_RECORDS:
        raise BatchTooLarge(f"the batch has {count} records; the limit is {MAX_RECORDS}")
    if count < 1:
        raise InvalidRecord("the batch has no records")
    if head.last_offset_delta != count - 1:
        raise InvalidRecord(f"{count} records claim {head.last_offset_delta + 1} offsets")
    if head.producer_id >= 0 and min(head.producer_epoch, head.base_sequence) < 0:
        raise InvalidRecord("the batch has a producer id but no epoch or no sequence")


def corrected(data: Bytes, batches: Sequence[Batch]) -> Bytes:
    """Returns `data` with the true max timestamp in each header. Some clients leave it at -1.

    Positions and sizes stay as they are, and nothing is copied unless a header was wrong.
    """
    copy = None
    for batch in batches:
        if header.MAX_TIMESTAMP.unpack_from(data, batch.position)[0] != batch.max_timestamp:
            head = Header._make(header.LAYOUT.unpack_from(data, batch.position))
            copy = copy or bytearray(data)
            body = memoryview(data)[batch.position + SIZE : batch.position + batch.size]
            head = head._replace(max_timestamp=batch.max_timestamp)
            copy[batch.position : batch.position + SIZE] = header.seal(head, body)
    return copy or data


def stamp(data: Bytes, base_offset: int, log_append_time: int | None = None) -> bytes:
    """Gives consecutive stored batches their offsets from `base_offset` on, for a consumer."""
    parts: list[Bytes] = []
    for _, head, whole in header.split_batches(data):
        if log_append_time is None:
            parts += header.PREFIX.pack(base_offset, head.length, 0), whole[header.PREFIX.size :]
        else:
            timed = head._replace(
                base_offset=base_offset,
                leader_epoch=0,
                attributes=head.attributes | header.LOG_APPEND_TIME,
                max_timestamp=log_append_time,
            )
            parts += header.seal(timed, whole[SIZE:]), whole[SIZE:]
        base_offset += head.last_offset_delta + 1
    return b"".join(parts)


def encode(records: Sequence[Record]) -> bytes:
    """Builds one uncompressed batch, as a producer would. A missing timestamp becomes now."""
    if not records:
        raise InvalidRecord("a batch needs at least one record")
    now = time.time_ns() // 1_000_000
    timestamps = [now if record.timestamp is None else record.timestamp for record in records]
    if not all(isinstance(t, int) and -1 <= t <= MAX_TIMESTAMP for t in timestamps):
        raise InvalidRecord(f"a timestamp is -1, or milliseconds since 1970 up to {MAX_TIMESTAMP}")
    try:
        columns = _columns(records, timestamps)
    except (TypeError, AttributeError, ValueError) as error:
        raise InvalidRecord(
            "a key or value is bytes or None, a timestamp an integer, "
            f"and a header a pair of text and bytes or None: {error}"
        ) from None
    except OverflowError:
        raise BatchTooLarge("the records hold more than 2 GiB") from None
    body, count = _kernel.Encoder(*columns).encode(0, len(records), _MAX_BODY_BYTES)
    if count < len(records) or len(body) > _MAX_BODY_BYTES:
        raise BatchTooLarge("the records hold more than 2 GiB")
    head = Header(
        base_offset=0,
        last_offset_delta=count - 1,
        base_timestamp=timestamps[0],
        max_timestamp=max(timestamps),
        record_count=count,
    )
    return header.seal(head, body) + body


def _columns(records: Sequence[Record], timestamps: list[int]) -> Columns:
    pairs = [pair for record in records for pair in record.headers]
    return Columns(
        array("q", range(len(records))).tobytes(),
        array("q", timestamps).tobytes(),
        _binary([record.key for record in records]),
        _binary([record.value for record in records]),
        _offsets([len(record.headers) for record in records]),
        _binary([name.encode() for name, _ in pairs]),
        _binary([value for _, value in pairs]),
    )


def _binary(cells: Sequence[bytes | None]) -> Binary:
    filled = [b"" if cell is None else cell for cell in cells]
    offsets = _offsets([memoryview(cell).nbytes for cell in filled])
    return bytes(cell is not None for cell in cells), offsets, b"".join(filled)


def _offsets(sizes: list[int]) -> bytes:
    return array("i", accumulate(sizes, initial=0)).tobytes()


def decode(stamped: Bytes) -> list[Record]:
    """Returns the records of stamped batches, with their offsets."""
    records: list[Record] = []
    for heads, columns in decode_chunks(stamped, _CHUNK_BYTES):
        names = [(name or b"").decode() for name in _cells(columns.header_names)]
        pairs = tuple(zip(names, _cells(columns.header_values), strict=True))
        rows = zip(
            memoryview(columns.offsets).cast("q"),
            memoryview(columns.timestamps).cast("q"),
            _cells(columns.keys),
            _cells(columns.values),
            pairwise(memoryview(columns.header_offsets).cast("i")),
            strict=True,
        )
        for head in heads:
            appended = head.attributes & header.LOG_APPEND_TIME
            records += (
                Record(
                    key=key,
                    value=value,
                    headers=pairs[start:end],
                    timestamp=head.max_timestamp if appended else timestamp,
                    offset=offset,
                )
                for offset, timestamp, key, value, (start, end) in islice(rows, head.record_count)
            )
    return records


def _cells(column: Binary) -> list[bytes | None]:
    present, offsets, data = column
    whole = bytes(data)
    spans = pairwise(memoryview(offsets).cast("i"))
    return [whole[a:b] if there else None for there, (a, b) in zip(present, spans, strict=True)]
