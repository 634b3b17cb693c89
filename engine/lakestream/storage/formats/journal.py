"""Writes and reads the journal's segments and checkpoints: a header, and pages of rows.

Each is one object, which is created only if its key is free. When its pages are too large for one
request, they go into a second object first, and the header names that.
"""

import re
import struct
import tempfile
import uuid
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import cramjam
import google_crc32c
import msgspec

from lakestream.api.errors import DamagedObject, MissingObject
from lakestream.api.units import KIB, MIB
from lakestream.api.values import Bytes, Value
from lakestream.metadata.cluster.identity import check_format
from lakestream.metadata.journal.tables import Page
from lakestream.objects.store import ObjectStore

_T = TypeVar("_T")

FORMAT = 1
SEGMENTS, CHECKPOINTS = "journal", "checkpoints"
MAX_OWN_PAGES = 16 * MIB  # In bytes. So much is held in memory, and the rest waits in a file.

_MAGIC = b"LSJN"
_START = struct.Struct(">4sI")  # magic, format
_FRAME = struct.Struct(">II")  # length, checksum
_MAX_HEADER = KIB
_READ_BYTES = 8 * MIB
_KEY = re.compile(
    rf"(?:{SEGMENTS}|{CHECKPOINTS})/([0-9]{{16}})(?:-[0-9]{{13}}-[0-9a-f]{{20}})?(.*)"
)


class Header(Value, frozen=True):
    """Says where a segment or a checkpoint belongs."""

    cluster_id: str
    revision: str  # Of the database's schema.
    cut: int  # A checkpoint's is the cut after which it began.
    cut_id: int
    time: int
    previous_id: int = 0  # A segment's: the id of the cut before it.
    whole_at: int = 0  # A checkpoint's: it is exact once the segments up to this cut are applied.
    size: int = 0  # Of the pages.
    pages_key: str = ""  # Empty if they follow the header.


def segment_key(cut: int) -> str:
    return f"{SEGMENTS}/{cut:016d}"


def checkpoint_key(cut: int, name: str) -> str:
    return f"{CHECKPOINTS}/{cut:016d}-{name}"


async def listed(objects: ObjectStore, folder: str, *, every: bool = False) -> dict[str, int]:
    """The cut of each segment or checkpoint, oldest first. `every` adds their other objects."""
    keys = sorted([key async for page in objects.list(folder) for key, _ in page])
    matches = filter(None, map(_KEY.fullmatch, keys))
    return {match[0]: int(match[1]) for match in matches if every or not match[2]}


class Pages:
    """Collects the pages of one segment or checkpoint. Close it after its upload."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(MAX_OWN_PAGES)  # noqa: SIM115

    def add(self, page: Page) -> None:
        self.size += self._file.write(_frame(page))

    def begin(self) -> Callable[[Page], None]:
        """Discards the pages so far, and returns `add`."""
        self.size = self._file.seek(0)
        self._file.truncate()
        return self.add

    def close(self) -> None:
        self._file.close()

    async def create(self, objects: ObjectStore, key: str, header: Header) -> bool:
        """Stores them under the header. False if the key is taken."""
        own, pages_key = b"", ""
        if self.size > MAX_OWN_PAGES:
            pages_key = f"{key}.{uuid.uuid4().hex[:20]}.pages"
            await objects.put_file(pages_key, self._file)
        else:
            self._file.seek(0)
            own = self._file.read()
        header = msgspec.structs.replace(header, size=self.size, pages_key=pages_key)
        data = b"".join([_START.pack(_MAGIC, FORMAT), _frame(header), own])
        del own
        return await objects.replace(key, data, None)


async def find_header(objects: ObjectStore, key: str) -> Header | None:
    try:
        return _header(key, await objects.get_range(key, 0, _MAX_HEADER))[0]
    except MissingObject:
        return None


async def read(objects: ObjectStore, key: str) -> tuple[Header, memoryview]:
    """Gives the header, and what follows it in its object."""
    return _header(key, await objects.get(key))


async def pages(
    objects: ObjectStore, key: str, header: Header, rest: memoryview
) -> AsyncIterator[Page]:
    """Yields the pages of what `read` gave. Damage may show only after some of them."""
    buffer, fetched, key = bytearray(rest), len(rest), header.pages_key or key
    while buffer or fetched < header.size:
        if (end := _frame_end(buffer)) <= len(buffer):
            yield _unframed(key, buffer[:end], Page)
            del buffer[:end]
            continue
        left = header.size - fetched if header.pages_key else 0
        more = await objects.get_range(key, fetched, min(left, _READ_BYTES)) if left > 0 else b""
        if not more:
            raise DamagedObject(key, "is cut short, or has a damaged length")
        buffer += more
        fetched += len(more)


def _frame(value: object) -> bytes:
    body = bytes(cramjam.zstd.compress(msgspec.msgpack.encode(value), level=1))
    return _FRAME.pack(len(body), google_crc32c.value(body)) + body


def _frame_end(data: Bytes) -> int:
    return _FRAME.size + int.from_bytes(data[:4])


def _unframed(key: str, frame: Bytes, kind: type[_T]) -> _T:
    body = bytes(frame[_FRAME.size :])
    if not body or _FRAME.unpack_from(frame) != (len(body), google_crc32c.value(body)):
        raise DamagedObject(key, "fails its checksum")
    return msgspec.msgpack.decode(memoryview(cramjam.zstd.decompress(body)), type=kind)


def _header(key: str, data: memoryview) -> tuple[Header, memoryview]:
    if len(data) < _START.size or data[:4] != _MAGIC:
        raise DamagedObject(key, "is not an object of the journal")
    check_format(_START.unpack_from(data)[1], FORMAT, f"object {key}")
    data = data[_START.size :]
    end = _frame_end(data)
    return _unframed(key, data[:end], Header), data[end:]
