"""Decompresses Kafka's four codecs. Memory use follows the real output, never a claimed size."""

import zlib
from collections.abc import Callable, Iterator

import cramjam

from lakestream.api.errors import BatchTooLarge, CorruptBatch
from lakestream.api.units import KIB, MIB
from lakestream.records import _kernel

MAX_DECOMPRESSED_BYTES = 64 * MIB

_GZIP_STEP_BYTES = 4 * MIB
_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER_SIZE = 16
_LZ4_MAGIC = b"\x04\x22\x4d\x18"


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
    end = _XERIAL_HEADER_SIZE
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
