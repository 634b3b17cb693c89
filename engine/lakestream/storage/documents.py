"""Small JSON objects, each with its format and a checksum."""

from typing import TypeVar

import google_crc32c
import msgspec

from lakestream.api.errors import DamagedObject
from lakestream.metadata.cluster import FORMAT, check_format
from lakestream.objects.store import ObjectStore

_T = TypeVar("_T")


class _Envelope(msgspec.Struct):
    format: int
    crc32c: int  # Of the bytes of `body`.
    body: msgspec.Raw


async def write_document(objects: ObjectStore, key: str, value: object) -> None:
    body = msgspec.json.encode(value)
    envelope = _Envelope(FORMAT, google_crc32c.value(body), msgspec.Raw(body))
    await objects.put(key, msgspec.json.encode(envelope))


async def read_document(objects: ObjectStore, key: str, kind: type[_T]) -> _T:
    try:
        envelope = msgspec.json.decode(await objects.get(key), type=_Envelope)
    except msgspec.DecodeError as error:
        raise DamagedObject(key, f"cannot be read ({error})") from None
    check_format(envelope.format, f"object {key}")
    if google_crc32c.value(bytes(envelope.body)) != envelope.crc32c:
        raise DamagedObject(key, "fails its checksum")
    return msgspec.json.decode(envelope.body, type=kind)
