"""Stores objects as files. Each is synced and renamed into place, then its folder is synced."""

import asyncio
import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from lakestream.api.errors import MissingObject, StoreUnavailable
from lakestream.api.values import Bytes
from lakestream.objects.metrics import measured
from lakestream.objects.space import DiskReserve
from lakestream.objects.store import ObjectInfo, Versioned, checked_key

_T = TypeVar("_T")
_PAGE = 1000


class FolderStore:
    """An `ObjectStore` in a local folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.reserve = DiskReserve(root / ".reserve")

    async def put(self, key: str, data: Bytes) -> None:
        await self._call("put", key, partial(self._write, len(data), lambda out: out.write(data)))

    async def put_file(self, key: str, file: IO[bytes]) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        await self._call("put", key, partial(self._write, size, partial(shutil.copyfileobj, file)))

    async def replace(self, key: str, data: bytes, seen: Versioned | None) -> bool:
        return await self._call("put", key, lambda path: self._replace(path, data, seen))

    async def get(self, key: str) -> memoryview:
        return memoryview(await self._call("get", key, Path.read_bytes))

    async def get_versioned(self, key: str) -> Versioned:
        return Versioned(await self.get(key), None)

    async def get_range(self, key: str, position: int, length: int) -> memoryview:
        def read(path: Path) -> bytes:
            with path.open("rb") as file:
                file.seek(position)
                return file.read(length)

        return memoryview(await self._call("get", key, read))

    async def size(self, key: str) -> int:
        return (await self._call("head", key, Path.stat)).st_size

    async def list(self, folder: str) -> AsyncIterator[Sequence[ObjectInfo]]:
        files = self._walk(self.root / checked_key(folder))
        while page := await self._call("list", folder, lambda _: [*itertools.islice(files, _PAGE)]):
            yield page

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            await self._call("delete", key, lambda path: path.unlink(missing_ok=True))

    def _write(self, size: int, write: Callable[[IO[bytes]], object], path: Path) -> None:
        _make_folder(self.root)
        self.reserve.keep()
        self.reserve.require_room(size)
        write_durably(path, write)

    def _replace(self, path: Path, data: bytes, seen: Versioned | None) -> bool:
        """May use up the ballast, because GC frees no space until it has written its documents."""
        _make_folder(path.parent)
        self.reserve.keep()
        with locked(path.parent):
            if (path.read_bytes() if path.exists() else None) != (seen.data if seen else None):
                return False
            while True:
                try:
                    write_durably(path, lambda out: out.write(data))
                    return True
                except OSError as error:
                    if error.errno != errno.ENOSPC or not self.reserve.draw(len(data)):
                        raise

    def _walk(self, top: Path) -> Iterator[ObjectInfo]:
        for folder, _, names in os.walk(top):
            for name in names:
                path = Path(folder, name)
                with contextlib.suppress(FileNotFoundError):
                    yield ObjectInfo(path.relative_to(self.root).as_posix(), path.stat().st_size)

    async def _call(self, call: str, key: str, act: Callable[[Path], _T]) -> _T:
        path = self.root / checked_key(key)
        with measured(call):
            try:
                return await asyncio.to_thread(act, path)
            except OSError as error:
                if isinstance(error, FileNotFoundError) and call in ("get", "head"):
                    raise MissingObject(key) from None
                raise StoreUnavailable(f"cannot {call} {path}: {error.strerror}") from error


def write_durably(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    _make_folder(path.parent)
    # The name begins like the object's, so GC sweeps what a crash leaves as it would the object.
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync(path.parent)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds an exclusive lock on the folder, between processes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
