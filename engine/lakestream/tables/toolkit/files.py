"""What the sinks that keep Parquet files in an object store have in common."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from lakestream.metadata.store import MetadataStore
from lakestream.objects import folder_of
from lakestream.objects.store import ObjectStore
from lakestream.tables.sink import Connection, TableUnusable

FILE_SIZE = 256 * 2**20
HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
# This many files of a size become one, so that a row is rewritten log(n) times.
FAN_IN = 8
_TINY_FILE = 2**16
_NOT_IN_A_PATH = re.compile(r"[/\\?#%\x00-\x1f\x7f]|^\.*$")


def tier(count: int) -> int:
    return max(0, count.bit_length() - 1) // (FAN_IN.bit_length() - 1)


def file_tier(size: int) -> int:
    return tier(size // _TINY_FILE)


def row_cutoffs(retention_ms: int) -> tuple[int, int]:
    """In microseconds: the oldest time to keep, and the age at which a file is rewritten for it.

    Without that slack, the file at the edge would be rewritten at every upkeep.
    """
    cutoff = max(0, int(time.time() * 1000) - retention_ms)
    return cutoff * 1000, (cutoff - min(retention_ms // 10, DAY_MS)) * 1000


def check_folder_names(*names: str) -> None:
    for name in names:
        if _NOT_IN_A_PATH.search(name):
            raise TableUnusable(f"{name!r} cannot be part of a table's name: it names a folder")


def readable_url(storage_url: str) -> str:
    """A storage URL as the readers of a table spell it."""
    scheme, _, rest = storage_url.rstrip("/").partition("://")
    if scheme == "file":
        return f"file://{folder_of(storage_url).resolve()}"
    if scheme == "az" and (account := os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")):
        container, slash, path = rest.partition("/")
        return f"abfss://{container}@{account}.dfs.core.windows.net{slash}{path}"
    return f"{scheme}://{rest}"


@dataclass(frozen=True)
class ClusterConnection(Connection):
    """What the built-in sinks get: with the cluster's own stores, for a catalog that names none."""

    metadata: MetadataStore = field(repr=False)
    objects: ObjectStore = field(repr=False)
    loop: asyncio.AbstractEventLoop = field(repr=False)  # on which to await those two
    storage_url: str = field(repr=False)


class Chores:
    """When a sink last did each occasional job. A table is loaded anew too often to remember."""

    def __init__(self) -> None:
        self._done: dict[Hashable, float] = {}

    def is_due(self, job: Hashable, seconds: float) -> bool:
        return job not in self._done or time.monotonic() - self._done[job] >= seconds

    def done(self, job: Hashable) -> None:
        self._done[job] = time.monotonic()
