"""What the sinks that keep Parquet files in an object store have in common."""

import asyncio
import os
import re
from dataclasses import dataclass, field

from lakestream.api.units import MIB
from lakestream.metadata.store import MetadataStore
from lakestream.objects import folder_of
from lakestream.objects.store import ObjectStore
from lakestream.tables.sink import Connection, TableUnusable

FILE_SIZE = 256 * MIB
HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
_NOT_IN_A_PATH = re.compile(r"[/\\?#%\x00-\x1f\x7f]|^\.*$")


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
