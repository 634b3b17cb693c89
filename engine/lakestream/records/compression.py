"""Compresses and decompresses with Kafka's four codecs, in the framing that every client reads.

Memory use follows the real output, never a claimed size.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping

import cramjam

from lakestream.api.errors import BatchTooLarge, CorruptBatch
from lakestream.api.records import Codec
from lakestream.api.units import KIB, MIB
from lakestream.api.values import Bytes
from lakestream.records import _kernel

MAX_DECOMPRESSED_BYTES = 64 * MIB

_GZIP_STEP_BYTES = 4 * MIB
_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER = _XERIAL_MAGIC + (1).to_bytes(4, "big") * 2  # Its version, and the oldest it suits.
_BLOCK_BYTES = 64 * KIB  # Snappy and LZ4 look no further back.
# At higher levels, zstd's tables take many times the size of the input.
_LARGE_ZSTD_BYTES = 2 * MIB
_LARGE_ZSTD_LEVEL = 9
_LZ4_MAGIC = b"\x04\x22\x4d\x18"
_STRONGEST_FIRST = Codec.ZSTD, Codec.GZIP, Codec.LZ4, Codec.SNAPPY
_NEGLIGIBLE_SHARE = 1 / 8


def compress(codec: Codec, data: Bytes, level: int) -> Bytes:
    """Returns the body of a batch whose attributes name `codec`. Snappy has no levels."""
    match codec:
        case Codec.NONE:
            return data
        case Codec.GZIP:
            return zlib.compress(data, level, wbits=31)
        case Codec.SNAPPY:
            parts = [_XERIAL_HEADER]
            for block in _blocks(data):
                packed = bytes(cramjam.snappy.compress_raw(block))
                parts += len(packed).to_bytes(4, "big"), packed
            return b"".join(parts)
        case Codec.LZ4:
            frame = cramjam.lz4.Compressor(level, content_checksum=False, block_linked=False)
            for block in _blocks(data):  # Each call holds the GIL.
                frame.compress(bytes(block))
            return bytes(frame.finish())
        case Codec.ZSTD:
            if len(data) > _LARGE_ZSTD_BYTES:
                level = min(level, _LARGE_ZSTD_LEVEL)
            # The frame states its content's size, without which kafka-python stops at 1 MiB.
            return bytes(cramjam.zstd.compress(data, level))


def _blocks(data: Bytes) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[at : at + _BLOCK_BYTES] for at in range(0, len(view), _BLOCK_BYTES))


def prevailing(plain_bytes: Mapping[Codec, int]) -> Codec:
    """One codec for records that came with several, given the uncompressed bytes of each.

    It is the strongest, so that the records do not grow, unless only a few of them had that.
    """
    negligible, seen = _NEGLIGIBLE_SHARE * sum(plain_bytes.values()), 0
    for codec in _STRONGEST_FIRST:
        seen += plain_bytes.get(codec, 0)
        if seen > negligible:
            return codec
    return Codec.NONE


def decompress(codec: int, data: memoryview) -> memoryview:
    """Returns the uncompressed records of a batch whose attributes name `codec`."""
    if codec == 0:
        return data
    if codec not in _CODECS:
        raise CorruptBatch(f"the batch names compression codec {codec}, which does not exist")
    name, expand = _CODECS[codec]
    try:
        return expand(data)
    except BatchTooLarge:
        raise
    except (ValueError, zlib.error, cramjam.DecompressionError) as error:
        raise CorruptBatch(f"the batch's records are not valid {name}: {error}") from error


def _too_large() -> BatchTooLarge:
    return BatchTooLarge(f"the batch decompresses to more than {MAX_DECOMPRESSED_BYTES} bytes")


def _gzip(data: memoryview) -> memoryview:
    stream = zlib.decompressobj(wbits=31)
    # zlib holds its output twice while it joins it, so a large one is taken in steps.
    step = stream.decompress(data, min(_GZIP_STEP_BYTES, MAX_DECOMPRESSED_BYTES))
    body = memoryview(step)
    if not stream.eof:
        whole, size = memoryview(_kernel.uninitialized(MAX_DECOMPRESSED_BYTES)), 0
        while step:
            if size + len(step) > len(whole):
                raise _too_large()
            whole[size : size + len(step)], size = step, size + len(step)
            if stream.eof:
                break
            step = stream.decompress(stream.unconsumed_tail, _GZIP_STEP_BYTES)
        body = whole[:size]
    if not stream.eof or stream.unused_data:
        raise ValueError("expected exactly one whole member")
    return body


def _snappy(data: memoryview) -> memoryview:
    size = sum(cramjam.snappy.decompress_raw_len(block) for block in _snappy_blocks(data))
    if size > MAX_DECOMPRESSED_BYTES:
        raise _too_large()
    body = memoryview(_kernel.uninitialized(size))
    written = 0
    for block in _snappy_blocks(data):
        written += cramjam.snappy.decompress_raw_into(block, body[written:])
    return body[:written]


def _snappy_blocks(data: memoryview) -> Iterator[memoryview]:
    """The Java client frames blocks as the xerial library does; librdkafka sends a bare one."""
    if data[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        yield data
        return
    end = len(_XERIAL_HEADER)
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "big")
        if not start < end <= len(data):
            raise ValueError("a block is empty or cut short")
        yield data[start:end]


def _lz4(data: memoryview) -> memoryview:
    """Java consumers read a single frame of independent blocks, and would stall on any other."""
    if len(data) < 7 or data[:4] != _LZ4_MAGIC:
        raise ValueError("no frame header")
    independent, block_checksums, sized, checksum = (data[4] >> bit & 1 for bit in (5, 4, 3, 2))
    if not independent:
        raise ValueError("Kafka requires independent blocks")
    position = 7 + 8 * sized
    while size := int.from_bytes(data[position : position + 4], "little"):
        position += 4 + (size & 0x7FFFFFFF) + 4 * block_checksums
    if position + 4 + 4 * checksum != len(data):
        raise ValueError("expected exactly one whole frame")
    return _expand(cramjam.lz4.decompress_into, data)


def _zstd(data: memoryview) -> memoryview:
    return _expand(cramjam.zstd.decompress_into, data)


def _expand(into: Callable[[memoryview, memoryview], int], data: memoryview) -> memoryview:
    # Try a modest buffer first: the allocator reuses it, while the largest faults on every page.
    for room in (min(16 * len(data) + 64 * KIB, MAX_DECOMPRESSED_BYTES), MAX_DECOMPRESSED_BYTES):
        body = memoryview(_kernel.uninitialized(room))
        try:
            return body[: into(data, body)]
        except cramjam.DecompressionError as error:
            if "failed to write whole buffer" not in str(error):
                raise
    raise _too_large()


_CODECS = {1: ("gzip", _gzip), 2: ("snappy", _snappy), 3: ("lz4", _lz4), 4: ("zstd", _zstd)}
