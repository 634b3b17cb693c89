"""`lakestream status` and `lakestream show` print what a cluster and its tables hold."""

import asyncio
import base64
import contextlib
import math
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import msgspec
from rich.live import Live

from lakestream.api.catalog import Catalog
from lakestream.api.errors import LakestreamError
from lakestream.api.overview import Overview, TablePreview
from lakestream.api.streams import Stream
from lakestream.cli import display
from lakestream.cli.failure import Failure
from lakestream_operator.resources.parsing import suggestion

if TYPE_CHECKING:
    from lakestream.storage.engine import Engine

_T = TypeVar("_T")
_WATCH_INTERVAL = 2


class Target(Protocol):
    """Where the commands look: at the stores themselves, or at a cluster on Kubernetes."""

    def overview(self) -> Overview: ...

    def preview(self, stream: str, rows: int) -> TablePreview: ...


@dataclass(frozen=True)
class Stores:
    """Reads the stores themselves, whether or not any role runs. It changes nothing in them."""

    metadata: str = field(repr=False)
    storage: str
    catalog_secrets: Path | None

    def overview(self) -> Overview:
        from lakestream.roles.admin import status_reader_of

        return asyncio.run(self._read(lambda engine: status_reader_of(engine).overview()))

    def preview(self, stream: str, rows: int) -> TablePreview:
        secrets = self.catalog_secrets
        return asyncio.run(self._read(lambda engine: preview_of(engine, stream, rows, secrets)))

    async def _read(self, look: Callable[["Engine"], Awaitable[_T]]) -> _T:
        from lakestream.metadata.cluster import identity
        from lakestream.repair.recover import open_existing, paired

        async with open_existing(metadata=self.metadata, storage=self.storage) as engine:
            await paired(engine)
            row, _ = await engine.metadata.read(identity.inspect)
            engine.cluster_id = row.identity.cluster_id if row else ""
            return await look(engine)


async def preview_of(engine: "Engine", name: str, limit: int, secrets: Path | None) -> TablePreview:
    """The columns and the newest `limit` rows of the table of the stream called `name`."""
    catalog = await engine.catalog.refresh()
    stream = _stream_named(catalog, name)
    resolved = catalog.resolve(stream)
    if resolved is None or resolved.catalog.type == "NONE":
        raise Failure(f"{name} has no table; a MaterializationPolicy gives it one")
    from lakestream.roles.compactor import preview_table

    rows = await preview_table(engine, stream, limit, secrets)
    if rows is None:
        raise Failure(f"table {resolved.full_name} is not there yet; see lakestream status")
    columns = {column.name: str(column.type) for column in rows.schema}
    return TablePreview(resolved.full_name, columns, _as_json(rows.to_pylist()))


def print_status(target: Target, *, watch: bool, as_json: bool) -> None:
    console = display.console()
    if not watch:
        with display.waiting("Looking at the cluster"):
            overview = target.overview()
        if as_json:
            print(_json(overview, 2))
        else:
            console.print(display.overview_view(overview))
        return
    last: object = None
    redrawn = console.is_terminal and not as_json
    with Live(console=console, auto_refresh=False) if redrawn else contextlib.nullcontext() as live:
        while True:
            try:
                overview = target.overview()
            except LakestreamError as error:
                if last is None:
                    raise
                # A rollout or an outage is what one watches for, so it does not end the watch.
                if str(error) != last:
                    print(f"lakestream: {error}", file=sys.stderr)
                last = str(error)
            else:
                if live:
                    live.update(display.overview_view(overview), refresh=True)
                elif overview != last and as_json:
                    print(_json(overview, -1), flush=True)
                elif overview != last:
                    console.print(display.overview_view(overview), "")
                last = overview
            time.sleep(_WATCH_INTERVAL)


def print_table(target: Target, stream: str, rows: int, *, as_json: bool) -> None:
    with display.waiting(f"Reading the table of {stream}"):
        preview = target.preview(stream, rows)
    if as_json:
        print(_json(preview, 2))
    else:
        display.console().print(display.preview_view(preview))


def _stream_named(catalog: Catalog, name: str) -> Stream:
    """Finds a stream by its topic, by `<namespace>/<topic>`, or by its Stream's name."""
    listed = {f"{s.namespace}/{s.topic or s.name}": s for s in catalog.streams.values()}
    declared = [s for s in catalog.streams.values() if s.owner and s.owner.name == name]
    stream = catalog.topics.get(name) or listed.get(name) or (len(declared) == 1 and declared[0])
    if not stream:
        raise Failure(f"there is no stream {name}{suggestion(name, catalog.topics)}")
    return stream


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return f"base64:{base64.b64encode(value).decode()}"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return msgspec.to_builtins(value, enc_hook=str)


def _json(value: Overview | TablePreview, indent: int) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
