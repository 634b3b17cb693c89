"""The folder in which `lakestream dev` keeps a whole cluster."""

import fcntl
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lakestream.cli.failure import Failure
from lakestream_operator.plan.workloads.credentials import json_files

DEFAULT_PATH = Path(".lakestream")


@dataclass(frozen=True)
class DataFolder:
    """Holds the database, the objects, and the values that Kubernetes would keep in Secrets."""

    path: Path

    @property
    def database(self) -> Path:
        return self.path.absolute() / "metadata.db"

    @property
    def metadata_url(self) -> str:
        return f"sqlite:///{self.database}"

    @property
    def storage_url(self) -> str:
        return (self.path.absolute() / "objects").as_uri()

    @property
    def catalog_secrets(self) -> Path:
        return self.path / "secrets" / "catalogs"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Creates the folder and locks it against other processes. The lock ends with this one."""
        try:
            (self.path / "secrets").mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (self.path / "lock").open("w")
        except OSError as error:
            message = f"cannot use {self.path}: {error.strerror}; give another --data-dir"
            raise Failure(message) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                advice = "stop it, or give --data-dir"
                raise Failure(f"another lakestream dev is using {self.path}; {advice}") from None
            yield

    def secret(self, name: str) -> Path:
        """The folder that stands in for a Secret, with a file for each key."""
        return self.path / "secrets" / name

    def read(self, name: str) -> dict[str, bytes]:
        return {file.name: file.read_bytes() for file in self.secret(name).glob("[!.]*")}

    def write(self, name: str, values: Mapping[str, bytes]) -> None:
        """Replaces a Secret's values. Each file changes atomically, as running roles read them."""
        folder, current = self.secret(name), self.read(name)
        folder.mkdir(parents=True, exist_ok=True)
        for key, value in values.items():
            if current.get(key) != value:
                (folder / ".new").write_bytes(value)
                os.replace(folder / ".new", folder / key)
        for key in current.keys() - values.keys():
            (folder / key).unlink()

    def generated(self, name: str, key: str) -> bytes:
        """A random value that lasts as long as the folder."""
        value = self.read(name).get(key) or secrets.token_hex(24).encode()
        self.write(name, {key: value})
        return value

    def write_mirror_secrets(self, mirrors: Mapping[str, Mapping[str, str] | None]) -> None:
        self.write("mirrors", json_files(mirrors, self.read("mirrors")))

    def write_catalog_secrets(self, catalogs: Mapping[str, Mapping[str, str] | None]) -> None:
        self.write("catalogs", json_files(catalogs, self.read("catalogs")))
