"""Lays out a cluster's state and a table's rows for a terminal."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from lakestream.api.mirrors import MirrorStatus
from lakestream.api.overview import (
    DeadLetters,
    JournalStatus,
    Overview,
    StreamSummary,
    TablePreview,
)
from lakestream.api.status import MaterializationStatus, RedriveStatus
from lakestream.cli.failure import printable

_STYLES = {"RUNNING": "green", "DEGRADED": "yellow", "SUSPENDED": "red"}
_CELL_LENGTH = 60
_UNBOUNDED = 10_000


def console() -> Console:
    """Returns a console for standard output. What goes to a pipe is never wrapped."""
    return Console(width=None if sys.stdout.isatty() else _UNBOUNDED, markup=False, highlight=False)


def waiting(what: str) -> AbstractContextManager[object]:
    """Shows a spinner on a terminal for as long as the block runs."""
    terminal = Console(stderr=True)
    return terminal.status(_text(what)) if terminal.is_terminal else nullcontext()


def overview_view(overview: Overview) -> RenderableType:
    brokers = [(b.id, b.address, b.zone) for b in overview.brokers]
    groups = [(g.name, g.namespace, g.state.value, g.members, g.lag) for g in overview.groups]
    streams, group_headings = overview.streams, ("Group", "Namespace", "State", "Members", "Lag")
    return Group(
        _text(f"Cluster {overview.cluster_id}, Lakestream {overview.version}"),
        _text(_journal_note(overview.journal)),
        "",
        _table(("Broker", "Address", "Zone"), brokers) if brokers else "No broker is running.",
        "",
        _streams_view(streams) if streams else "No streams.",
        *(_text(note) for stream in streams for note in _notes(stream)),
        *(_text(f"{s.namespace}/{s.name}: {n.message}") for s in streams for n in s.notices),
        "",
        _table(group_headings, groups) if groups else "No consumer groups.",
        *(_mirror_view(name, status) for name, status in sorted(overview.mirrors.items())),
    )


def _mirror_view(name: str, status: MirrorStatus) -> RenderableType:
    rows = [(t.name, str(t.state), t.partitions, t.lag, t.lag_seconds) for t in status.topics]
    notes = status.message, status.groups_message, status.schemas_message
    return Group(
        "",
        _text(f"Mirror {name}, groups: {status.groups:,}, schemas: {status.schemas:,}"),
        *(_text(note) for note in notes if note),
        _table(("Topic", "State", "Partitions", "Lag", "Seconds"), rows) if rows else "No topics.",
        *(_text(f"{topic.name}: {topic.message}") for topic in status.topics if topic.message),
    )


def preview_view(preview: TablePreview) -> RenderableType:
    return Group(
        _text(f"Table {preview.table}"),
        "",
        _table(("Column", "Type"), preview.columns.items()),
        "",
        rows_view(list(preview.columns), preview.rows) if preview.rows else "No rows.",
    )


def dead_letters_view(letters: DeadLetters) -> RenderableType:
    if not letters.reasons:
        return _text(f"Table {letters.table} has no dead letters.")
    rows = [(r.records, r.partition, r.offset, r.reason) for r in letters.reasons]
    return Group(
        _text(f"Table {letters.table}, dead letters: {letters.records:,}"),
        "",
        _table(("Records", "First: partition", "offset", "Reason"), rows),
    )


def redrive_note(redrive: RedriveStatus) -> str:
    counts = f"{redrive.passed:,} passed, {redrive.superseded:,} superseded by later records"
    if not redrive.done:
        return f"redrive under way: {counts}"
    if redrive.failure:
        return f"redrive failed: {redrive.failure}"
    return f"redrive done: {counts}, {redrive.stayed:,} stayed"


def rows_view(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> RenderableType:
    """Lays out a line for each row or, where that is too wide, a line for each value."""
    cells = [[_cell(row[name]) for name in columns] for row in rows]
    upright = _table(("Column", "Value"), ())
    for row in cells:
        for name, cell in zip(columns, row, strict=True):
            upright.add_row(_text(name), _text(cell))
        upright.add_section()
    return _FirstThatFits(_table(columns, cells), upright)


class _FirstThatFits:
    """Shows the first of several layouts that the terminal need not wrap, or else the last."""

    def __init__(self, *layouts: Table) -> None:
        self._layouts = layouts

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        *wider, last = self._layouts
        unbounded = options.update_width(_UNBOUNDED)
        fitting = (
            t for t in wider if console.measure(t, options=unbounded).maximum <= options.max_width
        )
        yield next(fitting, last)


def _journal_note(journal: JournalStatus) -> str:
    times = {"last cut": journal.last_cut_ms, "checkpoint": journal.last_checkpoint_ms}
    facts = [
        f"{what} {datetime.fromtimestamp(ms / 1000, UTC):%Y-%m-%d %H:%M:%S}Z"
        for what, ms in times.items()
        if ms
    ]
    if facts or journal.lag_seconds:
        facts.append(f"lag {journal.lag_seconds}s")
    return f"Journal: {'; '.join(filter(None, [', '.join(facts), journal.message]))}"


def _streams_view(streams: Sequence[StreamSummary]) -> RenderableType:
    """Lays out the streams. A narrow terminal goes without the last columns."""
    essential = ("Stream", "Acknowledged", "Compacted", "In table", "Lag", "State")
    headings = (*essential, "Partitions", "Table")
    rows = [row for stream in streams for row in _stream_rows(stream)]
    return _FirstThatFits(*(_table(headings[:n], (row[:n] for row in rows)) for n in (8, 7, 6)))


def _stream_rows(stream: StreamSummary) -> Iterator[list[object]]:
    """A row for the stream with its main table, and one for each additional table."""

    def of(status: MaterializationStatus | None, partitions: object) -> list[object]:
        if status is None:
            return [None, None, partitions, None]
        state = Text(status.state.value, _STYLES.get(status.state.value, ""))
        return [f"{status.lag_seconds}s", state, partitions, status.table]

    own = [f"{stream.namespace}/{stream.name}", stream.appended, stream.compacted]
    yield [*own, stream.materialized, *of(stream.materialization, stream.partitions)]
    for name, status in stream.additional.items():
        yield [f"  + {name}", "", "", status.materialized, *of(status, "")]


def _notes(stream: StreamSummary) -> Iterator[str]:
    name = f"{stream.namespace}/{stream.name}"
    tables = {f"{name} + {policy}": status for policy, status in stream.additional.items()}
    for label, status in {name: stream.materialization, **tables}.items():
        if status and (note := _note(status)):
            yield f"{label}: {note}"


def _note(status: MaterializationStatus) -> str:
    """Says what a table lacks, and why."""
    counts = {
        "dead letters": status.dead_letters,
        "rescued values": status.rescued,
        "filtered": status.filtered,
        "skipped": status.skipped,
        "missed": status.missed,
    }
    facts = [f"{what}: {count:,}" for what, count in counts.items() if count]
    if any(offsets := status.transform_offsets or ()):
        shown = ", ".join(map(str, offsets[:8])) + ", ..." * (len(offsets) > 8)
        facts.append(f"the transform applies from offsets {shown}")
    if status.redrive and (status.redrive.failure or not status.redrive.done):
        facts.append(redrive_note(status.redrive))
    return "; ".join(filter(None, [*facts, status.message]))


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
