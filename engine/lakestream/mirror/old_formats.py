"""Reads the message formats before Kafka 0.11, which the log of an upgraded broker may hold.

A message is an offset, a length, a CRC-32, the magic, attributes, in v1 a timestamp, a key and a
value. The value of a compressed one is a set of messages.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from lakestream.api.errors import CorruptBatch
from lakestream.api.records import Codec, Record
from lakestream.records import batches, header
from lakestream.records.compression import decompress
from lakestream.records.header import CODEC, LOG_APPEND_TIME, Header

_HEAD = struct.Struct(">qiIbb")
_MAGIC_AT = 16
# In v0, Kafka gave an LZ4 frame's header a wrong checksum. This one says the same, and is right.
_LZ4_HEADER = b"\x04\x22\x4d\x18\x60\x70\x73"


class _Message(NamedTuple):
    offset: int
    magic: int
    attributes: int
    timestamp: int
    key: bytes | None
    value: bytes | None


def converted(data: memoryview) -> Iterator[tuple[Header, bytes]]:
    """Gives a v2 batch for each record of one whole message."""
    [outer] = inner = list(_messages(data))
    shift, is_stamped = 0, outer.attributes & LOG_APPEND_TIME if outer.magic else 0
    if codec := outer.attributes & CODEC:
        packed = outer.value or b""
        if (outer.magic, codec) == (0, Codec.LZ4) and packed.startswith(_LZ4_HEADER[:5]):
            packed = _LZ4_HEADER + packed[len(_LZ4_HEADER) :]
        inner = list(_messages(decompress(codec, memoryview(packed))))
        # In v1 the inner offsets are relative, and the outer one is that of the last record.
        shift = outer.offset - inner[-1].offset if inner and outer.magic else 0
    for each in inner:
        timestamp = outer.timestamp if is_stamped else each.timestamp
        new = batches.encode([Record(key=each.key, value=each.value, timestamp=timestamp)])
        head, body = Header._make(header.LAYOUT.unpack_from(new)), new[header.SIZE :]
        head = head._replace(
            base_offset=each.offset + shift, leader_epoch=-1, attributes=is_stamped
        )
        yield head, header.seal(head, body) + body


def _messages(data: memoryview) -> Iterator[_Message]:
    while data:
        if len(data) < _HEAD.size:
            raise CorruptBatch("a message is cut short")
        offset, length, crc, magic, attributes = _HEAD.unpack_from(data)
        whole, data = data[: 12 + max(length, 0)], data[12 + max(length, 0) :]
        if len(whole) < _HEAD.size or zlib.crc32(whole[_MAGIC_AT:]) != crc:
            raise CorruptBatch("a message does not match its CRC")
        rest, timestamp = whole[_HEAD.size :], -1
        if magic:
            rest, timestamp = rest[8:], int.from_bytes(rest[:8], signed=True)
        key, rest = _sized(rest)
        yield _Message(offset, magic, attributes, timestamp, key, _sized(rest)[0])


def _sized(data: memoryview) -> tuple[bytes | None, memoryview]:
    size = int.from_bytes(data[:4], signed=True)
    return (None, data[4:]) if size < 0 else (bytes(data[4 : 4 + size]), data[4 + size :])
