"""Finds the sink for a table catalog, gives it its secrets, and keeps them out of messages."""

import asyncio
import contextlib
import functools
import json
import os
import pkgutil
import re
import threading
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import quote, unquote

from lakestream.api.capabilities import BUILT_IN, Capabilities, refused_in_catalog, secrets_in
from lakestream.api.errors import LakestreamError
from lakestream.api.policy import CatalogType, TableCatalog
from lakestream.storage.engine import Engine
from lakestream.tables.sink import Connection, Sink, SinkError, SinkUnavailable, TableUnusable
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.sql import digest
from lakestream.tables.toolkit.files import ClusterConnection

ENTRY_POINTS = "lakestream.sinks"
_BUILT_IN: dict[str, str] = {
    CatalogType.ICEBERG: "lakestream.tables.sinks.iceberg.sink:IcebergSink",
    CatalogType.DELTA: "lakestream.tables.sinks.delta.sink:DeltaSink",
    CatalogType.DELTA_UC: "lakestream.tables.sinks.delta.unity:UnitySink",
    CatalogType.CLICKHOUSE: "lakestream.tables.sinks.clickhouse.sink:ClickHouseSink",
}
_MAX_MESSAGE = 600
_importing = threading.Lock()


@functools.cache
def sink_class(type_: str) -> type[Sink]:
    with _importing:
        if type_ in _BUILT_IN:
            found: type[Sink] = pkgutil.resolve_name(_BUILT_IN[type_])
            return found
        for entry in entry_points(group=ENTRY_POINTS, name=type_):
            found = entry.load()
            if (
                isinstance(found, type)
                and issubclass(found, Sink)
                and hasattr(found, "capabilities")
            ):
                return found
            raise TableUnusable(f"type: {entry.value} is not a Sink with capabilities")
    raise TableUnusable(f"type: no sink named {type_} is installed in the compactor's image")


async def capabilities_of(type_: str) -> Capabilities:
    return BUILT_IN.get(type_) or (await run_in_own_thread(sink_class, type_)).capabilities


@dataclass
class _Open:
    sink: Sink
    settings: str
    users: int = 0


class SinkPool:
    """The open sinks. `secrets` is a folder with one JSON object for each catalog."""

    def __init__(self, engine: Engine, secrets: Path | None) -> None:
        self._engine = engine
        self._folder = secrets
        self._open: dict[tuple[str, str], _Open] = {}
        self._secrets: set[str] = set()
        self._remember({"metadata": engine.metadata_url})
        self._remember({name: value for name, value in os.environ.items() if "AWS_" in name})

    @contextlib.asynccontextmanager
    async def using(
        self, catalog: TableCatalog, overrides: Mapping[str, str] | None = None
    ) -> AsyncIterator[Sink]:
        if refusals := refused_in_catalog(catalog, await capabilities_of(catalog.type)):
            raise TableUnusable(f"TableCatalog {catalog.name}: {'; '.join(map(str, refusals))}")
        make = await run_in_own_thread(sink_class, catalog.type)
        values = {**catalog.connection, **self._read_secrets(catalog), **(overrides or {})}
        settings = digest(catalog.type, catalog.properties, values)
        place = (catalog.name, digest(overrides or {}))
        held = earlier = self._open.get(place)
        if held is None or held.settings != settings:
            held = self._open[place] = _Open(make(self._connection(catalog, values)), settings)
        held.users += 1
        try:
            await self._release(earlier)
            yield held.sink
        finally:
            held.users -= 1
            if self._open.get(place) is not held:
                await self._release(held)

    async def close(self, keep: Collection[str] = ()) -> None:
        """Closes the sinks of all catalogs but those named."""
        for place in [place for place in self._open if place[0] not in keep]:
            await self._release(self._open.pop(place, None))

    def describe(self, error: BaseException) -> str:
        """One line that is fit for a status."""
        known = isinstance(error, SinkError | LakestreamError)
        text = self.blank(str(error) if known else f"{type(error).__name__}: {error}")
        # An object's address would make the same failure look new each time.
        text = re.sub(" at 0x[0-9a-f]+", "", text)
        printable = " ".join(text.replace("\0", " ").split()).encode(errors="replace").decode()
        return printable[:_MAX_MESSAGE] or type(error).__name__

    def blank(self, text: str) -> str:
        # Arrow's Azure errors quote a URL with its SAS token, which a catalog may have vended.
        text = re.sub(r"(?<=[?&]sig=)[^&\s'\"]+", "***", text)
        for secret in sorted(self._secrets, key=len, reverse=True):
            # Blanking a short secret inside every word would both garble and reveal it.
            edge = r"\b" if len(secret) < 6 and secret.isalnum() else ""
            text = re.sub(edge + re.escape(secret) + edge, "***", text)
        return text

    def _read_secrets(self, catalog: TableCatalog) -> dict[str, str]:
        if not catalog.secret_keys:
            return {}
        try:
            if self._folder is None:
                raise FileNotFoundError
            given = json.loads((self._folder / f"{catalog.name}.json").read_bytes())
            values = {key: str(given[key]) for key in catalog.secret_keys}
        except (OSError, ValueError, KeyError, TypeError):
            keys = ", ".join(catalog.secret_keys)
            raise SinkUnavailable(
                f"the values of connectionFrom ({keys}) have not reached this process"
            ) from None
        self._remember(values, all_secret=True)
        return values

    def _remember(self, values: Mapping[str, str], all_secret: bool = False) -> None:
        for key, value in values.items():
            found = secrets_in(key, value)
            if all_secret:
                # An OAuth2 credential is "id:secret", and is sent in halves.
                found += [value, value.strip(), *value.split(":", 1)[1:] * (key == "credential")]
            for secret in filter(str.strip, found):
                spellings = (quote(secret, safe=""), unquote(secret), repr(secret)[1:-1])
                self._secrets.update((secret, *spellings))

    def _connection(self, catalog: TableCatalog, values: dict[str, str]) -> Connection:
        if catalog.type not in _BUILT_IN:
            return Connection(catalog.name, values, catalog.properties)
        return ClusterConnection(
            catalog.name,
            values,
            catalog.properties,
            metadata=self._engine.metadata,
            objects=self._engine.objects,
            loop=asyncio.get_running_loop(),
            storage_url=self._engine.storage_url,
        )

    async def _release(self, held: _Open | None) -> None:
        if held and not held.users:
            with contextlib.suppress(Exception):
                await run_in_own_thread(held.sink.close)
