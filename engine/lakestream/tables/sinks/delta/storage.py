"""Gives delta-rs access to a table's storage, and translates its errors into a sink's."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import deltalake
import pyarrow as pa
import pyarrow.fs
from deltalake import exceptions
from deltalake.fs import DeltaStorageHandler

from lakestream.objects import folder_of
from lakestream.objects.aws import s3_endpoint
from lakestream.tables.sink import TIMEOUT, CommitConflict, SinkUnavailable, TableUnusable

_S3_OPTIONS = {
    "s3.region": "aws_region",
    "s3.access-key-id": "aws_access_key_id",
    "s3.secret-access-key": "aws_secret_access_key",
    "s3.session-token": "aws_session_token",
}
_PARALLEL_DELETES = 8
_CONFLICT = re.compile(
    r"commit transaction: \d+$|concurrent|already exists|changed since last commit", re.IGNORECASE
)


@dataclass(frozen=True)
class TableStorage:
    """A table's location, with the storage options that delta-rs needs to reach it."""

    uri: str  # a URL, or the path of a folder
    options: dict[str, str] = field(repr=False)

    def open(self, version: int | None = None) -> deltalake.DeltaTable | None:
        with translated_errors():
            try:
                return deltalake.DeltaTable(self.uri, version, dict(self.options))
            except exceptions.TableNotFoundError:
                return None

    def below(self, folder: str) -> "TableStorage":
        return TableStorage(f"{self.uri.rstrip('/')}/{folder}", self.options)

    @functools.cached_property
    def _files(self) -> DeltaStorageHandler:
        return DeltaStorageHandler(self.uri, dict(self.options))

    def open_file(self, path: str) -> pa.NativeFile:
        """Open a file by its path below the table's folder, or by a URL, as in a shallow clone."""
        if not re.match("[a-z0-9]+:/", path):
            return self._files.open_input_file(path)
        folder, _, name = path.rpartition("/")
        return TableStorage(folder, self.options).open_file(name)

    def listed(self) -> set[str]:
        """Return the paths of all files below the table's folder."""
        selector = pa.fs.FileSelector("", allow_not_found=True, recursive=True)
        return {info.path for info in self._files.get_file_info_selector(selector) if info.is_file}

    def delete(self, paths: Iterable[str]) -> None:
        """Delete files, given by their paths below the table's folder."""
        files = self._files

        def delete_one(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                files.delete_file(path)

        with ThreadPoolExecutor(_PARALLEL_DELETES) as pool:
            list(pool.map(delete_one, paths))

    def transactions(self, first_version: int, last_version: int) -> dict[str, int] | None:
        """Read the application transactions that these versions set. None if an entry is gone."""
        found = self.actions("txn", first_version, last_version)
        return None if found is None else {txn["appId"]: txn["version"] for txn in found}

    def actions(self, kind: str, first_version: int, last_version: int) -> list[Any] | None:
        """Read these versions' actions of one kind. None if an entry is gone."""
        files, found, mark = self._files, list[Any](), f'"{kind}"'.encode()
        for version in range(first_version, last_version + 1):
            try:
                with files.open_input_file(f"_delta_log/{version:020}.json") as entry:
                    lines = entry.read().splitlines()
            except FileNotFoundError:
                return None
            found += filter(None, (json.loads(line).get(kind) for line in lines if mark in line))
        return found

    def make_durable(self, first_version: int, last_version: int) -> None:
        """Sync the files of these versions in a local folder, which delta-rs does not do."""
        if not self.uri.startswith("/"):
            return
        root, paths = Path(self.uri), []
        for version in range(first_version, last_version + 1):
            entry = root / "_delta_log" / f"{version:020}.json"
            actions = map(json.loads, entry.read_bytes().splitlines())
            paths += [root / unquote(a["add"]["path"]) for a in actions if "add" in a]
            paths += [entry, entry.with_suffix(".checkpoint.parquet")]
        top = root.parent.parent if first_version == 0 else root
        folders = {above for path in paths for above in path.parents if above.is_relative_to(top)}
        for path in (*paths, *folders):
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def storage_at(
    url: str, values: Mapping[str, str], vended: Mapping[str, str] | None = None
) -> TableStorage:
    """Combine a URL, a connection's `values` and vended credentials. AWS_* variables fill gaps."""
    if url.startswith(("/", "file:")):
        return TableStorage(str(folder_of(re.sub("^file:/+", "/", url))), {})
    if not re.match("(s3a?|gs|az|abfss?)://.", url):
        raise TableUnusable("a Delta table's location must be a file, s3, gs, az or abfss URL")
    options = {
        "connect_timeout": f"{int(TIMEOUT * 250)}ms",
        "timeout": f"{int(TIMEOUT * 1000)}ms",
        "retry_timeout": f"{int(TIMEOUT * 250)}ms",
        "max_retries": "3",
    }
    if url.startswith("s3"):
        env = os.environ.get
        options |= {option: values[key] for key, option in _S3_OPTIONS.items() if key in values}
        if endpoint := values.get("s3.endpoint") or s3_endpoint():
            # Under both names, or the variable of the other name could win.
            options |= {"aws_endpoint_url": endpoint, "aws_endpoint_url_s3": endpoint}
        options["aws_allow_http"] = str(endpoint.startswith("http:")).lower()
        if endpoint and not env("AWS_REGION"):
            options.setdefault("aws_region", env("AWS_DEFAULT_REGION") or "us-east-1")
    options |= vended or {}
    if "aws_access_key_id" in options and "AWS_SESSION_TOKEN" in os.environ:
        options.setdefault("aws_session_token", "")  # That token goes with other keys.
    return TableStorage(url, options)


@contextlib.contextmanager
def translated_errors() -> Iterator[None]:
    """Turn what delta-rs raises into `CommitConflict`, `TableUnusable` or `SinkUnavailable`."""
    try:
        yield
    except exceptions.DeltaProtocolError as error:
        raise TableUnusable(f"the Delta table cannot be written: {_cause(error)}") from None
    except (exceptions.DeltaError, OSError) as error:
        text = str(error)
        committing = isinstance(error, exceptions.CommitFailedError) or "at that location" in text
        if committing and _CONFLICT.search(text):
            raise CommitConflict("the table was changed by another writer") from None
        if committing and re.search("unsupported|append.only", text, re.IGNORECASE):
            raise TableUnusable(f"the Delta table cannot be written: {_cause(error)}") from None
        raise SinkUnavailable(_cause(error)) from None
    except BaseException as error:
        # A panic in Rust is no Exception, and would end the whole compactor.
        if type(error).__name__ != "PanicException":
            raise
        raise SinkUnavailable(f"delta-rs failed: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    """Make one line, without the signed request that S3 echoes or a query that may hold a token."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m|↳", "", str(error)).split())
    if code := re.search(r"<Code>(.*?)</Code>\s*(?:<Message>(.*?)</Message>)?", text):
        return f"the object store answered {code[1]}: {code[2] or ''}"
    return re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text)[:600]
