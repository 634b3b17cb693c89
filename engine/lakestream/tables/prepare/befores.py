"""Finds what the updates and deletes of a source table without a key say of their rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from lakestream.schemas.columns.decoded import DecodedRun
from lakestream.schemas.columns.names import field_name
from lakestream.tables.prepare.write_modes import BlockRows, Events, part_of
from lakestream.tables.source_history import Column, Place
from lakestream.tables.state import digest
from lakestream.tables.toolkit.cast import as_array, mask_of
from lakestream.tables.toolkit.columns import METADATA_NAMES
from lakestream.tables.toolkit.program import Program

_NOT_LOGGED = (
    "the source table has no key, and the event has no row in 'before' by which to find its row; "
    "give the table a key, or have its database log old rows (REPLICA IDENTITY FULL)"
)


class _PlainEvent(msgspec.Struct):
    before: dict[str, msgspec.Raw]


_read_plain = msgspec.json.Decoder(_PlainEvent).decode


@dataclass(frozen=True)
class Befores:
    """The rows that a block's updates and deletes remove, which are yet to be found."""

    rows: BlockRows  # With the table's columns.
    names: Mapping[int, tuple[str, ...]]  # By position: the columns that the event gives.
    places: Mapping[int, Place]  # Of all the block's events.
    may_overtake: bool  # The topic has several partitions.


def runs_of(events: Events, keyed: Sequence[int]) -> list[DecodedRun]:
    """Returns the old rows, and marks the events that have none as bad.

    The records at `keyed` are from after the source table gained a key, which an update keeps.
    """
    by_key = np.intersect1d(np.intersect1d(events.unlogged, events.updates), keyed)
    events.mark_bad(np.setdiff1d(events.unlogged, by_key).astype(np.int64), _NOT_LOGGED)
    afters = (part_of(run, np.isin(run.positions, by_key)) for run in events.writes)
    return [run for run in (*events.befores, *afters) if len(run.positions)]


def names_of(
    runs: Sequence[DecodedRun],
    events: Events,
    values: pa.ChunkedArray,
    schema: pa.Schema,
    transform: Program,
) -> dict[int, tuple[str, ...]]:
    """Returns the columns that each `before` gives. The table keeps dropped ones too."""
    names: dict[int, tuple[str, ...]] = {}
    shared: dict[tuple[str, ...], tuple[str, ...]] = {}
    columns = [name for name in schema.names if name not in METADATA_NAMES]
    columns = list(filter(transform.identifies, columns))
    computed = set(filter(transform.replaces, columns))
    lacking = {name: set(positions.tolist()) for name, positions in events.unknown.items()}
    for run in runs:
        given = [name for name in columns if not run.declared or name in run.rows.column_names]
        for position in run.positions.tolist():
            own = [name for name in given if position not in lacking.get(name, ())]
            # Plain JSON's rows do not tell an absent field from a null.
            with suppress(msgspec.DecodeError):
                if not run.declared:
                    fields = _read_plain(values[position].as_py()).before
                    own = [name for name in own if name in computed or field_name(name) in fields]
            names[position] = shared.setdefault(tuple(own), tuple(own))
    return names


def columns_after(
    known: Mapping[str, Column], runs: Sequence[DecodedRun], timestamps: pa.ChunkedArray
) -> dict[str, Column]:
    """Notes when the source table's columns came, and when they last changed their types."""
    columns = dict(known)
    for run in sorted((run for run in runs if len(run.positions)), key=lambda r: r.positions[0]):
        is_first = run.declared and not columns
        for field in run.rows.schema:
            type_, old = digest(str(field.type), field.metadata or {})[:8], columns.get(field.name)
            if old and (old.type == type_ or not run.declared):
                continue
            # A field of plain JSON shows itself with its first value.
            shown = run.positions[mask_of(as_array(run.rows[field.name].is_valid())) | run.declared]
            if len(shown) and old:
                retyped_ms = max(timestamps[shown[0]].as_py(), old.retyped_ms, 1)
                columns[field.name] = Column(type_, old.added_ms, retyped_ms)
            elif len(shown):
                added_ms = 0 if is_first else max(timestamps[shown[0]].as_py(), 1)
                columns[field.name] = Column(type_, added_ms)
        if run.declared:
            columns = {name: columns[name] for name in run.rows.column_names}
    return columns
