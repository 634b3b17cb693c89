"""Opens a pair of stores for a command, which must not initialise or migrate them by looking."""

import contextlib
from collections.abc import AsyncIterator

from lakestream.api.errors import StoresNotPaired
from lakestream.metadata.cluster import identity, processes
from lakestream.metadata.connections import sqlite_file
from lakestream.metadata.store import MetadataStore
from lakestream.objects import open_object_store
from lakestream.storage.cluster.pairing import MARKER, read_marker
from lakestream.storage.engine import Engine
from lakestream.storage.formats import journal
from lakestream.storage.options import EngineOptions


@contextlib.asynccontextmanager
async def open_unpaired(*, metadata: str, storage: str) -> AsyncIterator[Engine]:
    """Opens an engine that runs nothing in the background, and checks no pairing."""
    objects = open_object_store(storage)
    async with contextlib.aclosing(MetadataStore(metadata, allow_read_only=True)) as store:
        yield Engine(store, objects, storage, EngineOptions())


def open_existing(*, metadata: str, storage: str) -> contextlib.AbstractAsyncContextManager[Engine]:
    """`open_unpaired` for a URL that a person typed: it creates no SQLite file."""
    if (file := sqlite_file(metadata)) and not file.exists():
        raise StoresNotPaired(f"there is no database at {file}")
    return open_unpaired(metadata=metadata, storage=storage)


async def open_for_recovery(
    *, metadata: str, storage: str
) -> contextlib.AbstractAsyncContextManager[Engine]:
    """`open_existing`, except that a SQLite file is made if the bucket can fill it."""
    is_lost = await journal.listed(open_object_store(storage), journal.CHECKPOINTS)
    return (open_unpaired if is_lost else open_existing)(metadata=metadata, storage=storage)


async def paired(engine: Engine) -> None:
    """Raises unless the stores hold one cluster. Unlike a role's start, it initialises nothing."""
    marker = await read_marker(engine.objects)
    if marker is None:
        raise StoresNotPaired(f"{engine.storage_url} holds no cluster: it has no {MARKER}")
    row, _ = await engine.metadata.read(identity.inspect)
    identity.check_identity(row.identity if row else None, marker.identity)


async def has_live_roles(engine: Engine) -> bool:
    return bool(await engine.metadata.read(processes.live))
