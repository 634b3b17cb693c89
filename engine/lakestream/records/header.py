"""Reads and writes the 61-byte header of a v2 record batch."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import google_crc32c

from lakestream.api.errors import CorruptBatch, UnsupportedBatch
from lakestream.api.records import Codec
from lakestream.api.values import Bytes
from lakestream.records import _kernel
from lakestream.records.compression import decompress

LAYOUT = struct.Struct(">qiibIhiqqqhii")
SIZE = LAYOUT.size
PREFIX = struct.Struct(">qii")  # Base offset, length and leader epoch: the CRC covers none of them.
MAX_TIMESTAMP = struct.Struct(">35xq")
MAGIC = 2

CODEC = 0x07
LOG_APPEND_TIME = 0x08
TRANSACTIONAL = 0x10
CONTROL = 0x20

_LENGTH_END = 12  # `length` counts the bytes after itself.
_MAGIC_POSITION = 16
_CRC_END = 21  # `crc` covers the bytes after itself.


class Header(NamedTuple):
    """The fields of a batch's header, in wire order."""

    base_offset: int
    length: int = 0
    leader_epoch: int = 0
    magic: int = MAGIC
    crc: int = 0
    attributes: int = 0
    last_offset_delta: int = 0
    base_timestamp: int = -1
    max_timestamp: int = -1
    producer_id: int = -1
    producer_epoch: int = -1
    base_sequence: int = -1
    record_count: int = 0


class RawBatch(NamedTuple):
    """One undecoded batch, header included, and its byte position in its buffer."""

    position: int
    header: Header
    data: memoryview

    def check_crc(self) -> None:
        if google_crc32c.value(self.data[_CRC_END:]) != self.header.crc:
            raise CorruptBatch(f"the batch at byte {self.position} does not match its CRC")

    def records(self) -> memoryview:
        return decompress(self.header.attributes & CODEC, self.data[SIZE:])


def split_batches(data: Bytes) -> Iterator[RawBatch]:
    """Splits a buffer of whole batches into its batches, without copying."""
    view = memoryview(data)
    position = 0
    while left := len(view) - position:
        # Older formats keep their magic byte in the same place, and may be shorter than a header.
        if left > _MAGIC_POSITION and (magic := view[position + _MAGIC_POSITION]) != MAGIC:
            if magic < MAGIC:
                raise UnsupportedBatch(f"message format v{magic} is not supported: use v2")
            raise CorruptBatch(f"the batch at byte {position} has the unknown format {magic}")
        if left < SIZE:
            raise CorruptBatch(f"the batch at byte {position} is cut short")
        header = Header._make(LAYOUT.unpack_from(view, position))
        size = _LENGTH_END + header.length
        if not SIZE <= size <= left:
            raise CorruptBatch(f"the batch at byte {position} claims {size} bytes, and has {left}")
        yield RawBatch(position, header, view[position : position + size])
        position += size


def extend_checksum(checksum: int, batch: Bytes) -> int:
    """Extends a CRC-32C over one batch whose own CRC is right, without reading its records."""
    before = bytes(batch[:_CRC_END])
    own = int.from_bytes(before[-4:])
    return _kernel.crc32c_join(google_crc32c.extend(checksum, before), own, len(batch) - _CRC_END)


def with_body(header: Header, codec: Codec, body: Bytes) -> bytes:
    """The whole batch, with its records replaced by a `body` that `codec` compressed."""
    return seal(header._replace(attributes=header.attributes & ~CODEC | codec), body) + body


def seal(header: Header, body: Bytes) -> bytes:
    """Packs the header, with the length and CRC that go with `body`."""
    crc = google_crc32c.extend(google_crc32c.value(LAYOUT.pack(*header)[_CRC_END:]), body)
    return LAYOUT.pack(*header._replace(length=SIZE - _LENGTH_END + len(body), crc=crc))
