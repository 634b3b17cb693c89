"""Reads and writes a table's files, in the cluster's object store or where its catalog says.

A write is durable when it returns, also in a local folder.
"""

import asyncio
import contextlib
import io
import os
import shutil
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import pyarrow as pa
import pyarrow.fs
from pyiceberg.io import FileIO, InputFile, InputStream, OutputFile, OutputStream
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.typedef import Properties

from lakestream.api.units import MIB
from lakestream.objects.aws import s3_endpoint
from lakestream.objects.folder import write_durably
from lakestream.tables.sink import TIMEOUT, SinkUnavailable, TableUnusable
from lakestream.tables.toolkit.files import ClusterConnection, readable_url

_T = TypeVar("_T")

PREFIX = "tables/iceberg/"
SMALL_BYTES = MIB  # A file up to this size is read with one request.
SPOOL_BYTES = 16 * MIB  # A larger file is written through a temporary file.
_AZURE = ("abfs", "abfss", "wasb", "wasbs")
_AZURE_LOGINS = ("adls.account-key", "adls.client-id", "adls.client-secret", "adls.tenant-id")


class Files(FileIO):
    """A table's storage. PyIceberg uses it as a `FileIO` of whole files, which suits metadata."""

    @abstractmethod
    def read(self, location: str) -> bytes: ...

    def open(self, location: str, size: int) -> pa.NativeFile:
        """Open a file of known size for random access."""
        if size <= SMALL_BYTES:
            return pa.BufferReader(self.read(location))
        return self._open_large(location, size)

    @abstractmethod
    def _open_large(self, location: str, size: int) -> pa.NativeFile: ...

    @abstractmethod
    def write(self, location: str, content: IO[bytes]) -> None: ...

    @abstractmethod
    def list(self, folder: str) -> Iterator[str]: ...

    @abstractmethod
    def remove(self, locations: Sequence[str]) -> None:
        """Delete the files. One that is already gone is no error."""

    def new_input(self, location: str) -> InputFile:
        return _WholeFile(self, location)

    def new_output(self, location: str) -> OutputFile:
        return _WholeFile(self, location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        self.remove([location if isinstance(location, str) else location.location])


class _WholeFile(InputFile, OutputFile):
    """A file that is read in one piece, or written to a buffer and stored when it is closed."""

    def __init__(self, files: Files, location: str) -> None:
        super().__init__(location)
        self._files = files
        self._written: int | None = None

    def __len__(self) -> int:
        return len(self._files.read(self.location)) if self._written is None else self._written

    def exists(self) -> bool:
        try:
            return len(self) >= 0
        except FileNotFoundError:
            return False

    def open(self, seekable: bool = True) -> InputStream:
        return io.BytesIO(self._files.read(self.location))

    def to_input_file(self) -> InputFile:
        return self

    def create(self, overwrite: bool = False) -> OutputStream:
        """Every name has a random part, so nothing is ever overwritten."""
        self._buffer = io.BytesIO()
        return self

    def write(self, b: bytes) -> int:
        return self._buffer.write(b)

    def tell(self) -> int:
        return self._buffer.tell()

    def close(self) -> None:
        content = self._buffer.getvalue()
        self._files.write(self.location, io.BytesIO(content))
        self._written = len(content)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exctype: object, excinst: object, exctb: object) -> None:
        if exctype is None:
            self.close()


def wait_on(loop: asyncio.AbstractEventLoop, call: Coroutine[Any, Any, _T]) -> _T:
    """Run a call of the cluster's stores from a sink's thread. The stores have their timeouts."""
    future = asyncio.run_coroutine_threadsafe(call, loop)
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(timeout=1)
        if not future.done() and not loop.is_running():
            raise SinkUnavailable("the process is stopping")
    return future.result()


class ClusterFiles(Files):
    """The built-in catalog's storage: the cluster's object store, and only under `PREFIX`."""

    def __init__(self, connection: ClusterConnection) -> None:
        super().__init__()
        self._metadata, self._objects = connection.metadata, connection.objects
        self._loop = connection.loop
        self._root = readable_url(connection.storage_url) + "/"

    def location(self, key: str) -> str:
        return self._root + key

    def key(self, location: str) -> str:
        if not location.startswith(self._root + PREFIX):
            raise TableUnusable(
                f"the table has files at {location}, and the built-in catalog keeps its tables "
                f"under {self._root}{PREFIX}"
            )
        return location.removeprefix(self._root)

    def read(self, location: str) -> bytes:
        return bytes(wait_on(self._loop, self._objects.get(self.key(location))))

    def _open_large(self, location: str, size: int) -> pa.NativeFile:
        get = partial(self._objects.get_range, self.key(location))
        return pa.PythonFile(_RangeReader(lambda *at: wait_on(self._loop, get(*at)), size), "r")

    def write(self, location: str, content: IO[bytes]) -> None:
        size = content.seek(0, os.SEEK_END)
        content.seek(0)
        if size > SPOOL_BYTES:
            wait_on(self._loop, self._objects.put_file(self.key(location), content))
        else:
            wait_on(self._loop, self._objects.put(self.key(location), content.read()))

    def list(self, folder: str) -> Iterator[str]:
        async def keys() -> Sequence[str]:
            pages = self._objects.list(self.key(folder))
            return [item.key async for page in pages for item in page]

        return map(self.location, wait_on(self._loop, keys()))

    def remove(self, locations: Sequence[str]) -> None:
        # A rebuilt database has the journal's pointer. The catalog can replace a metadata file that
        # is gone by a later one, but no other file.
        if not all(location.endswith(".metadata.json") for location in locations):
            wait_on(self._loop, self._metadata.shipped())
        if locations:
            wait_on(self._loop, self._objects.delete([self.key(path) for path in locations]))


class _RangeReader(io.RawIOBase):
    def __init__(self, fetch: Callable[[int, int], memoryview], size: int) -> None:
        self._fetch, self._size = fetch, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        size = left if size < 0 else min(size, left)
        data = bytes(self._fetch(self._position, size)) if size > 0 else b""
        self._position += len(data)
        return data


class CatalogFiles(Files):
    """An external catalog's storage, set by PyIceberg's properties, such as `s3.endpoint`."""

    def __init__(self, properties: Properties) -> None:
        super().__init__(properties)
        self._arrow = PyArrowFileIO(_with_defaults(properties))
        self._accounts: dict[str, PyArrowFileIO] = {}  # Azure storage accounts, by host

    def _find(self, location: str) -> tuple[pa.fs.FileSystem, str]:
        scheme, host, path = self._arrow.parse_location(location, self._arrow.properties)
        if scheme not in _AZURE or "@" not in host:
            return self._arrow.fs_by_scheme(scheme, host), path
        # PyIceberg would take all of container@account.dfs.core.windows.net for the container.
        path = path.removeprefix(host)
        container, _, host = host.partition("@")
        if host not in self._accounts:
            self._accounts[host] = PyArrowFileIO(_for_account(self._arrow.properties, host))
        return self._accounts[host].fs_by_scheme(scheme, host), container + path

    def read(self, location: str) -> bytes:
        system, path = self._find(location)
        with system.open_input_stream(path, compression=None) as file:
            return bytes(file.read())

    def _open_large(self, location: str, size: int) -> pa.NativeFile:
        system, path = self._find(location)
        return system.open_input_file(path)

    def write(self, location: str, content: IO[bytes]) -> None:
        system, path = self._find(location)
        content.seek(0)
        if system.type_name == "local":
            write_durably(Path(path), lambda out: shutil.copyfileobj(content, out))
        else:
            with system.open_output_stream(path, compression=None) as out:
                shutil.copyfileobj(content, out, SMALL_BYTES)

    def list(self, folder: str) -> Iterator[str]:
        system, path = self._find(folder)
        for info in system.get_file_info(pa.fs.FileSelector(path, allow_not_found=True)):
            if info.is_file:
                yield f"{folder}/{info.base_name}"

    def remove(self, locations: Sequence[str]) -> None:
        for location in locations:
            system, path = self._find(location)
            with contextlib.suppress(FileNotFoundError):
                system.delete_file(path)


def _for_account(properties: Properties, host: str) -> Properties:
    """Catalogs name a vended SAS token for the account's host, or for the account alone."""
    account = host.partition(".")[0]
    named = (f"adls.sas-token.{host}", f"adls.sas-token.{account}", "adls.sas-token")
    merged = {**properties, "adls.account-name": account}
    if token := next((properties[name] for name in named if properties.get(name)), None):
        # Arrow takes one kind of credential, and appends a token to the URL as it is.
        merged = {name: value for name, value in merged.items() if name not in _AZURE_LOGINS}
        merged["adls.sas-token"] = "?" + token.removeprefix("?")
    return merged


def _with_defaults(properties: Properties) -> Properties:
    """Add timeouts. A catalog without S3 keys uses the endpoint in the AWS_* variables."""
    defaults = {"s3.connect-timeout": str(TIMEOUT / 4), "s3.request-timeout": str(TIMEOUT / 3)}
    if not {"s3.access-key-id", "client.access-key-id"} & properties.keys():
        defaults["s3.endpoint"] = s3_endpoint()
    merged = {**{k: v for k, v in defaults.items() if v}, **properties}
    # Given no region, PyIceberg asks Amazon for it, whatever the endpoint.
    if "s3.endpoint" in merged and "client.region" not in merged:
        merged.setdefault("s3.region", os.environ.get("AWS_REGION") or "us-east-1")
    # A table's properties arrive here too, and must not name code to load.
    return {name: value for name, value in merged.items() if not name.endswith("impl")}
