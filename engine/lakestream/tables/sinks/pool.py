"""Finds the sink for each table catalog, opens it with its secrets, and shares it."""

import asyncio
import contextlib
import functools
import json
import os
import pkgutil
import threading
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

from lakestream.api.capabilities import BUILT_IN, Capabilities, refused_in_catalog
from lakestream.api.policy import CatalogType, TableCatalog
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.tables.sink import Connection, Sink, SinkUnavailable, TableUnusable
from lakestream.tables.sinks.redaction import Redactor
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.state import digest
from lakestream.tables.toolkit.files import ClusterConnection

ENTRY_POINTS = "lakestream.sinks"
_BUILT_IN: dict[str, str] = {
    CatalogType.ICEBERG: "lakestream.tables.sinks.iceberg.sink:IcebergSink",
    CatalogType.DELTA: "lakestream.tables.sinks.delta.sink:DeltaSink",
    CatalogType.DELTA_UC: "lakestream.tables.sinks.delta.unity:UnitySink",
    CatalogType.CLICKHOUSE: "lakestream.tables.sinks.clickhouse.sink:ClickHouseSink",
}
_importing = threading.Lock()


@functools.cache
def sink_class(type_: str) -> type[Sink]:
    """Imports the sink for a catalog type: a built-in one, or one that has an entry point."""
    with _importing:
        if type_ in _BUILT_IN:
            found: type[Sink] = pkgutil.resolve_name(_BUILT_IN[type_])
            return found
        for entry in entry_points(group=ENTRY_POINTS, name=type_):
            found = entry.load()
            declared = hasattr(found, "capabilities")
            if isinstance(found, type) and issubclass(found, Sink) and declared:
                return found
            raise TableUnusable(f"type: {entry.value} is not a Sink with capabilities")
    raise TableUnusable(f"type: no sink named {type_} is installed in the compactor's image")


async def capabilities_of(type_: str) -> Capabilities:
    return BUILT_IN.get(type_) or (await run_in_own_thread(sink_class, type_)).capabilities


@dataclass
class _OpenSink:
    sink: Sink
    settings: str
    users: int = 0


@dataclass(repr=False)
class SinkPool:
    """Keeps one sink open for each table catalog and set of connection overrides."""

    _metadata: MetadataStore  # These are the cluster's own stores.
    _objects: ObjectStore
    _storage_url: str
    _secrets: Path | None  # A folder with one JSON object for each catalog.

    def __post_init__(self) -> None:
        self._open: dict[tuple[str, str], _OpenSink] = {}
        self.redactor = Redactor()
        aws = {name: value for name, value in os.environ.items() if "AWS_" in name}
        self.redactor.remember({"metadata": self._metadata.url, **aws})

    @contextlib.asynccontextmanager
    async def using(
        self, catalog: TableCatalog, overrides: Mapping[str, str] | None = None
    ) -> AsyncIterator[Sink]:
        """Lends the sink. Changed settings open a new one; the old closes after its last user."""
        if refusals := refused_in_catalog(catalog, await capabilities_of(catalog.type)):
            raise TableUnusable(f"TableCatalog {catalog.name}: {'; '.join(map(str, refusals))}")
        make = await run_in_own_thread(sink_class, catalog.type)
        values = {**catalog.connection, **self._read_secrets(catalog), **(overrides or {})}
        settings = digest(catalog.type, catalog.properties, values)
        key = (catalog.name, digest(overrides or {}))
        entry = earlier = self._open.get(key)
        if entry is None or entry.settings != settings:
            entry = self._open[key] = _OpenSink(make(self._connection(catalog, values)), settings)
        entry.users += 1
        try:
            await self._release(earlier)
            yield entry.sink
        finally:
            entry.users -= 1
            if self._open.get(key) is not entry:
                await self._release(entry)

    async def close(self, keep: Collection[str] = ()) -> None:
        """Closes the sinks of all catalogs but those named."""
        for name, overrides in list(self._open):
            if name not in keep:
                await self._release(self._open.pop((name, overrides), None))

    def _read_secrets(self, catalog: TableCatalog) -> dict[str, str]:
        if not catalog.secret_keys:
            return {}
        try:
            if self._secrets is None:
                raise FileNotFoundError
            given = json.loads((self._secrets / f"{catalog.name}.json").read_bytes())
            values = {key: str(given[key]) for key in catalog.secret_keys}
        except (OSError, ValueError, KeyError, TypeError):
            keys = ", ".join(catalog.secret_keys)
            raise SinkUnavailable(
                f"the values of connectionFrom ({keys}) have not reached this process"
            ) from None
        self.redactor.remember(values, all_secret=True)
        return values

    def _connection(self, catalog: TableCatalog, values: dict[str, str]) -> Connection:
        if catalog.type not in _BUILT_IN:
            return Connection(catalog.name, values, catalog.properties)
        stores = self._metadata, self._objects, asyncio.get_running_loop(), self._storage_url
        return ClusterConnection(catalog.name, values, catalog.properties, *stores)

    async def _release(self, entry: _OpenSink | None) -> None:
        if entry and not entry.users:
            with contextlib.suppress(Exception):
                await run_in_own_thread(entry.sink.close)
