"""Writes and checks WAL objects: a header, a directory, the producers' batches and a checksum."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import google_crc32c

from lakestream.api.errors import DamagedObject
from lakestream.api.values import Bytes
from lakestream.metadata.cluster.identity import check_format
from lakestream.metadata.log.append import Append

FORMAT = 1
_MAGIC = b"LSWL"
_HEADER = struct.Struct(">4sII")  # magic, format, sections
_SECTION = struct.Struct(">qII")  # log id, length, records
_CHECKSUM = struct.Struct(">I")


class Section(NamedTuple):
    """The directory's record of one append."""

    log_id: int
    length: int
    records: int


def encode(appends: Sequence[Append]) -> tuple[bytes, list[int]]:
    """The object, and the position of each append in it."""
    head = _HEADER.pack(_MAGIC, FORMAT, len(appends))
    head += b"".join(_SECTION.pack(a.log_id, len(a.data), a.records) for a in appends)
    parts: list[Bytes] = [head, *(append.data for append in appends)]
    checksum = google_crc32c.value(head)
    for append in appends:
        checksum = append.extend_checksum(checksum)
    return b"".join([*parts, _CHECKSUM.pack(checksum)]), list(accumulate(map(len, parts[:-1])))


def first_position(section_count: int) -> int:
    return _HEADER.size + section_count * _SECTION.size


def sections(key: str, data: Bytes) -> list[Section]:
    """Checks a whole object, and gives its directory."""
    if len(data) < _HEADER.size + _CHECKSUM.size or data[:4] != _MAGIC:
        raise DamagedObject(key, "is not a WAL object")
    body = memoryview(data)[: -_CHECKSUM.size]
    if (google_crc32c.value(body),) != _CHECKSUM.unpack(data[-_CHECKSUM.size :]):
        raise DamagedObject(key, "fails its checksum")
    _, version, count = _HEADER.unpack_from(body)
    check_format(version, FORMAT, f"object {key}")
    directory = body[_HEADER.size :][: count * _SECTION.size]
    if len(directory) == count * _SECTION.size:
        found = list(map(Section._make, _SECTION.iter_unpack(directory)))
        if _HEADER.size + len(directory) + sum(s.length for s in found) == len(body):
            return found
    raise DamagedObject(key, "has a directory that does not match its size")
