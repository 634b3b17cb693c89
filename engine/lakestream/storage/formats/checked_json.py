"""Reads and writes small JSON objects, such as `cluster.json`, with a format and a checksum."""

from typing import TypeVar

import google_crc32c
import msgspec

from lakestream.api.errors import DamagedObject, MissingObject
from lakestream.metadata.cluster.identity import check_format
from lakestream.objects.store import ObjectStore, Versioned

FORMAT = 1
_T = TypeVar("_T")


class _Envelope(msgspec.Struct):
    format: int
    crc32c: int  # Of the bytes of `body`.
    body: msgspec.Raw


async def write_document(objects: ObjectStore, key: str, value: object) -> None:
    await objects.put(key, _encode(value))


async def replace_document(
    objects: ObjectStore, key: str, value: object, seen: Versioned | None
) -> bool:
    """Writes it and returns True, unless it has changed since `find_document` gave `seen`."""
    return await objects.replace(key, _encode(value), seen)


async def read_document(objects: ObjectStore, key: str, kind: type[_T]) -> _T:
    return decode_document(key, await objects.get(key), kind)


async def find_document(objects: ObjectStore, key: str) -> Versioned | None:
    try:
        return await objects.get_versioned(key)
    except MissingObject:
        return None


def _encode(value: object) -> bytes:
    body = msgspec.json.encode(value)
    return msgspec.json.encode(_Envelope(FORMAT, google_crc32c.value(body), msgspec.Raw(body)))


def decode_document(key: str, data: memoryview, kind: type[_T]) -> _T:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
    except msgspec.DecodeError as error:
        raise DamagedObject(key, f"cannot be read ({error})") from None
    check_format(envelope.format, FORMAT, f"object {key}")
    if google_crc32c.value(bytes(envelope.body)) != envelope.crc32c:
        raise DamagedObject(key, "fails its checksum")
    return msgspec.json.decode(envelope.body, type=kind)
