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

from lakestream.api.admin import RedriveAsked
from lakestream.api.catalog import Catalog
from lakestream.api.errors import LakestreamError
from lakestream.api.overview import DeadLetters, Overview, TablePreview
from lakestream.api.resolution import Resolution
from lakestream.api.streams import Stream
from lakestream.api.tables import chosen_table
from lakestream.api.values import Value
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

    def preview(self, stream: str, rows: int, table: str = "") -> TablePreview: ...

    def dead_letters(self, stream: str, table: str = "") -> DeadLetters: ...

    def redrive(self, stream: str, table: str = "") -> RedriveAsked: ...


@dataclass(frozen=True)
class Stores:
    """Uses the stores themselves, whether or not any role runs. Only `redrive` writes to them."""

    metadata: str = field(repr=False)
    storage: str
    catalog_secrets: Path | None

    def overview(self) -> Overview:
        from lakestream.roles.admin import status_reader_of

        return asyncio.run(self._with_engine(lambda engine: status_reader_of(engine).overview()))

    def preview(self, stream: str, rows: int, table: str = "") -> TablePreview:
        secrets = self.catalog_secrets
        return asyncio.run(
            self._with_engine(lambda engine: preview_of(engine, stream, rows, secrets, table))
        )

    def dead_letters(self, stream: str, table: str = "") -> DeadLetters:
        from lakestream.roles.compactor import list_dead_letters

        async def look(engine: "Engine") -> DeadLetters:
            found = _table_named(await engine.catalog.refresh(), stream, table)
            return await list_dead_letters(engine, *found, self.catalog_secrets)

        return asyncio.run(self._with_engine(look))

    def redrive(self, stream: str, table: str = "") -> RedriveAsked:
        from lakestream.admin.redrives import ask_for_redrive

        async def ask(engine: "Engine") -> RedriveAsked:
            _table_named(await engine.catalog.refresh(), stream, table)
            return await ask_for_redrive(engine.catalog, stream, table)

        return asyncio.run(self._with_engine(ask))

    async def _with_engine(self, look: Callable[["Engine"], Awaitable[_T]]) -> _T:
        from lakestream.metadata.cluster import identity
        from lakestream.repair.stores import open_existing, paired

        async with open_existing(metadata=self.metadata, storage=self.storage) as engine:
            await paired(engine)
            row, _ = await engine.metadata.read(identity.inspect)
            engine.cluster_id = row.identity.cluster_id if row else ""
            return await look(engine)


async def preview_of(
    engine: "Engine", name: str, limit: int, secrets: Path | None, table: str = ""
) -> TablePreview:
    """The columns and the newest `limit` rows of a table of the stream called `name`."""
    stream, resolved = _table_named(await engine.catalog.refresh(), name, table)
    from lakestream.roles.compactor import preview_table

    rows = await preview_table(engine, stream, limit, secrets, table)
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
            print(json_of(overview, 2))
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
                    print(json_of(overview, -1), flush=True)
                elif overview != last:
                    console.print(display.overview_view(overview), "")
                last = overview
            time.sleep(_WATCH_INTERVAL)


def print_table(target: Target, stream: str, table: str, rows: int, *, as_json: bool) -> None:
    with display.waiting(f"Reading the table of {stream}"):
        preview = target.preview(stream, rows, table)
    if as_json:
        print(json_of(preview, 2))
    else:
        display.console().print(display.preview_view(preview))


def _table_named(catalog: Catalog, name: str, table: str) -> tuple[Stream, Resolution]:
    if (stream := catalog.named(name)) is None:
        raise Failure(f"there is no stream {name}{suggestion(name, catalog.topics)}")
    return stream, chosen_table(catalog, stream, table).resolution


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


def json_of(value: Value, indent: int) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
