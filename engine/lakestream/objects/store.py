"""Defines the interface that the engine needs of an object store."""

from collections.abc import AsyncIterator, Sequence
from typing import IO, Any, NamedTuple, Protocol

from lakestream.api.errors import InvalidArgument
from lakestream.api.values import Bytes


class ObjectInfo(NamedTuple):
    """One object in a listing."""

    key: str
    size: int


class Versioned(NamedTuple):
    """An object's content, and the version that `replace` compares."""

    data: memoryview
    version: Any  # Means something only to the store that gave it.


class ObjectStore(Protocol):
    """Objects by key. A put is atomic, and durable and undamaged once it returns.

    Only the store's own answer raises `MissingObject`. Any other failure is `StoreUnavailable`.
    """

    async def put(self, key: str, data: Bytes) -> None: ...

    async def put_file(self, key: str, file: IO[bytes]) -> None:
        """Uploads the whole file without holding it in memory."""

    async def replace(self, key: str, data: bytes, seen: Versioned | None) -> bool:
        """Writes a small object if it is still as `seen`, or absent for None. True if it did.

        A store that has no conditional writes always writes.
        """

    async def get(self, key: str) -> memoryview: ...

    async def get_versioned(self, key: str) -> Versioned: ...

    async def get_range(self, key: str, position: int, length: int) -> memoryview:
        """Returns fewer bytes where the object ends sooner."""

    async def size(self, key: str) -> int: ...

    def list(self, folder: str) -> AsyncIterator[Sequence[ObjectInfo]]:
        """Yields pages of the objects below the folder, in no order."""

    async def delete(self, keys: Sequence[str]) -> None:
        """A key that is already gone is no error."""


def checked_key(key: str) -> str:
    if "\0" in key or "\\" in key or {"", ".", ".."} & set(key.split("/")):
        raise InvalidArgument(f"{key!r} is not a key inside the storage prefix")
    return key
