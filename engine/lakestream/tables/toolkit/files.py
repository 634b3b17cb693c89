"""Helpers for sinks that keep their tables as files in an object store or a folder."""

import asyncio
import os
import re
from dataclasses import dataclass, field

from lakestream.api.units import MIB
from lakestream.metadata.store import MetadataStore
from lakestream.objects import folder_of
from lakestream.objects.store import ObjectStore
from lakestream.tables.sink import Connection, TableUnusable

FILE_SIZE = 256 * MIB  # the default target size of a data file
HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
_NOT_IN_A_PATH = re.compile(r"[/\\?#%\x00-\x1f\x7f]|^\.*$")


def check_folder_names(*names: str) -> None:
    """Raise `TableUnusable` unless each name is safe to use as one segment of a path or URL."""
    for name in names:
        if _NOT_IN_A_PATH.search(name):
            raise TableUnusable(f"{name!r} cannot be part of a table's name: it names a folder")


def readable_url(storage_url: str) -> str:
    """Spell the cluster's storage URL as query engines expect it: absolute, and abfss for az."""
    scheme, _, rest = storage_url.rstrip("/").partition("://")
    if scheme == "file":
        return f"file://{folder_of(storage_url).resolve()}"
    if scheme == "az" and (account := os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")):
        container, slash, path = rest.partition("/")
        return f"abfss://{container}@{account}.dfs.core.windows.net{slash}{path}"
    return f"{scheme}://{rest}"


@dataclass(frozen=True)
class ClusterConnection(Connection):
    """A built-in sink's connection. It adds the cluster's stores, for a catalog that names none."""

    metadata: MetadataStore = field(repr=False)
    objects: ObjectStore = field(repr=False)
    loop: asyncio.AbstractEventLoop = field(repr=False)  # Both stores run on this loop.
    storage_url: str = field(repr=False)
