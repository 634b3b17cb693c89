"""A cluster's state and a table's rows, laid out for a terminal."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from lakestream.api.overview import Overview, StreamSummary, TablePreview
from lakestream_operator.cli.failure import printable

_STYLES = {"RUNNING": "green", "DEGRADED": "yellow", "SUSPENDED": "red"}
_CELL_LENGTH = 60


def console() -> Console:
    """Only a terminal has a width; what goes to a pipe is never wrapped."""
    return Console(width=None if sys.stdout.isatty() else 10_000, markup=False, highlight=False)


def waiting(what: str) -> AbstractContextManager[object]:
    """A spinner, for as long as the block runs."""
    terminal = Console(stderr=True)
    return terminal.status(_text(what)) if terminal.is_terminal else nullcontext()


def overview_view(overview: Overview) -> RenderableType:
    brokers = [(b.id, b.address, b.zone) for b in overview.brokers]
    groups = [(g.name, g.namespace, g.state.value, g.members, g.lag) for g in overview.groups]
    headings = "Stream", "Partitions", "Acknowledged", "Compacted", "In table", "Lag", "State"
    notes = [
        _text(f"{stream.namespace}/{stream.name}: {stream.table.message}")
        for stream in overview.streams
        if stream.table and stream.table.message
    ]
    return Group(
        _text(f"Cluster {overview.cluster_id}, Lakestream {overview.release}"),
        "",
        _table(("Broker", "Address", "Zone"), brokers) if brokers else "No broker is running.",
        "",
        _table((*headings, "Dead letters", "Table"), map(_stream_row, overview.streams))
        if overview.streams
        else "No streams.",
        *notes,
        "",
        _table(("Group", "Namespace", "State", "Members", "Lag"), groups)
        if groups
        else "No consumer groups.",
    )


def preview_view(preview: TablePreview) -> RenderableType:
    return Group(
        _text(f"Table {preview.table}"),
        "",
        _table(("Column", "Type"), preview.columns.items()),
        "",
        rows_view(list(preview.columns), preview.rows) if preview.rows else "No rows.",
    )


def rows_view(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> RenderableType:
    return _table(columns, ([_cell(row[name]) for name in columns] for row in rows))


def _stream_row(stream: StreamSummary) -> list[object]:
    name, table = f"{stream.namespace}/{stream.name}", stream.table
    row = [name, stream.partitions, stream.acknowledged, stream.compacted, stream.materialized]
    if table is None:
        return [*row, None, None, None, None]
    state = Text(table.state.value, _STYLES.get(table.state.value, ""))
    return [*row, f"{table.lag_seconds}s", state, table.dead_letters, table.table]


def _cell(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CELL_LENGTH else text[: _CELL_LENGTH - 3] + "..."


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(_text(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(value: object) -> Text:
    if isinstance(value, Text):
        return value
    plain = "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
    return Text(printable(plain))
