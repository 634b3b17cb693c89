"""Turns a block into what one commit needs: columns, rows, deletions and bad records.

Invariant: each record is a row, a deletion or a bad record. Nothing here writes anywhere.
"""

import asyncio
import contextlib
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.policy import WriteMode
from lakestream.schemas.columns.decoded import Decoded, Positions, Run
from lakestream.schemas.decoder import StreamDecoder
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.key_changes import NEW_KEY, OLD_KEY, headers_named
from lakestream.tables.prepare.source_rows import (
    SourceRows,
    key_changes_of,
    keys_are_shared,
    may_have_moved,
    reaches_beyond,
)
from lakestream.tables.prepare.write_modes import (
    Events,
    RowsWithPositions,
    events_of,
    part_of,
    row_schema,
)
from lakestream.tables.sink import Layout, Sink, Step, TableUnusable
from lakestream.tables.sql import RecordKeys
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.cast import Caster, CastError, Mask, cast_or_null, mask_of, whole
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import KEY, METADATA_NAMES, POSITION, kind
from lakestream.tables.toolkit.evolution import Evolved, evolve, superseded
from lakestream.tables.toolkit.settings import EffectivePolicy

_NO_POSITIONS: Positions = np.empty(0, np.int64)
_KEYS_TO_TRY = 100
_MAX_CELLS = 16_000_000
SLICE = 32_768
# Where Debezium's transform that flattens events puts the operation.
_FLATTENED = ("__op", "__deleted")


@dataclass(frozen=True)
class PreparedBlock:
    block: Block
    schema: pa.Schema
    steps: list[Step]
    lineage: Lineage
    layout: Layout
    writes: RowsWithPositions  # In the block's order.
    deletes: RowsWithPositions | None
    bad: dict[int, str]
    truncate: int | None
    source: SourceRows | None  # Where the record's key says more than the primaryKey does.
    record_keys: RecordKeys  # What is known once this block is committed.

    @property
    def key(self) -> tuple[str, ...]:
        return self.layout.key


async def prepare(
    block: Block,
    decoder: StreamDecoder,
    table: pa.Schema | None,
    lineage: Lineage,
    wanted: EffectivePolicy,
    sink: Sink,
    *,
    may_cut: bool,
    record_keys: RecordKeys = RecordKeys(),  # noqa: B008
) -> PreparedBlock:
    """`table` is None while there is no table to keep.

    Records are decoded a slice at a time, each with the columns that those before it gave. With
    `may_cut`, the block ends where its rows would take too much memory.
    """
    base = await _base_run(decoder, wanted) if table is None else None
    events = Events(writes=[base] if base else [])
    evolved = evolve(table, lineage, events.writes, wanted, sink)
    for start in range(0, len(block), SLICE):
        values = block.records["value"].slice(start, SLICE)
        decoded = await decoder.values(values, columns=evolved.schema)
        if wanted.debezium and not wanted.layout.key:
            key = await _key_fields(block.records["key"][start:], decoder)
            wanted = replace(wanted, layout=replace(wanted.layout, key=key))
        more = await asyncio.to_thread(events_of, decoded, wanted, start)
        grown = evolve(table, lineage, [*events.writes, *more.writes], wanted, sink)
        if may_cut and start and start + len(values) > most_rows(grown.schema):
            block = block.head(start)
            break
        events.extend(more)
        evolved = grown

    keys, source_key = None, await _source_key(block, decoder, evolved.schema, wanted, record_keys)
    if events.by_key and (source_key or wanted.layout.key != (KEY,)):
        chosen = block.records["key"].take(np.concatenate(events.by_key))
        names = (*wanted.layout.key, *source_key)
        typed = pa.schema(field for field in evolved.schema if field.name in names)
        keys = await decoder.keys(chosen, columns=typed)
    shaper = _Shaper(block, events, evolved, wanted, sink)
    return await asyncio.to_thread(shaper.shape, keys, source_key, record_keys)


def most_rows(schema: pa.Schema) -> int:
    """Sparse records take far more room as columns than as bytes."""
    return _MAX_CELLS // sum(1 for field in schema for _ in columns.leaves(field.type))


async def _source_key(
    block: Block,
    decoder: StreamDecoder,
    schema: pa.Schema,
    wanted: EffectivePolicy,
    known: RecordKeys,
) -> tuple[str, ...]:
    """The columns of Debezium's record key, if they name a row."""
    flattened = wanted.mode == WriteMode.CDC and wanted.operation_field in _FLATTENED
    if known.shared or not (wanted.debezium or flattened):
        return ()
    names = await _key_fields(block.records["key"], decoder)
    plain = all(name in schema.names and not kind(schema.field(name).type) for name in names)
    return names if plain else ()


def metadata_of(records: pa.Table) -> dict[str, pa.ChunkedArray]:
    times = records["timestamp"].cast(pa.timestamp("ms", "UTC")).cast(pa.timestamp("us", "UTC"))
    given = (records["partition"], records["offset"], times, records["key"], records["headers"])
    return dict(zip(columns.METADATA.names, given, strict=True))


async def _base_run(decoder: StreamDecoder, wanted: EffectivePolicy) -> Run | None:
    """A run without records, which gives a new table the base version's columns."""
    if wanted.base_version is None:
        return None
    schema = await decoder.columns_at(wanted.base_version)
    if schema is None:
        raise TableUnusable(
            f"baseSchemaVersion: the stream's subject has no version {wanted.base_version}"
        )
    schema = row_schema(schema) if wanted.debezium else schema
    return Run(_NO_POSITIONS, schema.empty_table(), version=wanted.base_version)


async def _key_fields(column: pa.ChunkedArray, decoder: StreamDecoder) -> tuple[str, ...]:
    keys = await decoder.keys(column.drop_null()[:_KEYS_TO_TRY])
    names = (tuple(run.rows.column_names) for run in keys.runs)
    return next((fields for fields in names if fields not in ((), ("payload",))), ())


class _Shaper:
    def __init__(
        self, block: Block, events: Events, evolved: Evolved, wanted: EffectivePolicy, sink: Sink
    ) -> None:
        self._block = block
        self._events = events
        self._evolved = evolved
        self._schema = evolved.schema
        self._layout = wanted.layout
        self._key = wanted.layout.key
        self._dropping = "dropColumn" in wanted.switches
        self._sink = sink
        self._headers = functools.cache(functools.partial(headers_named, block.records["headers"]))

    def shape(
        self, keys: Decoded | None, source_key: tuple[str, ...], known: RecordKeys
    ) -> PreparedBlock:
        evolved, events = self._evolved, self._events
        for name in self._key:
            if name in self._schema.names and kind(self._schema.field(name).type):
                raise TableUnusable(f"primaryKey: {name!r} has members, so it cannot be a key")
        runs, deletes, source = evolved.runs, None, None
        if missing := [name for name in self._key if name not in self._schema.names]:
            # No row has ever had this key, so there is nothing to delete either.
            for run in runs:
                events.blame(run.positions, f"the record lacks the primaryKey's {missing[0]!r}")
            runs = []
        elif self._key:
            named, unnamed = self._named_by(keys)
            deletes = self._place([*events.deletes, *named], self._deletion_schema(self._key))
        writes = self._place(runs, self._schema)
        for rows, reason in self._sink.refuse_rows(writes.rows, self._layout):
            events.blame(writes.positions[mask_of(whole(rows))], reason)
        # A record that both deletes and writes does neither if one of them fails.
        writes = self._without_bad(writes)
        deletes = deletes and self._without_bad(deletes)
        if deletes and source_key:
            source, known = self._source_rows(writes, keys, source_key, known)
        if deletes and source:
            unnamed = np.setdiff1d(unnamed, source.removals.positions)
            if set(source_key) != set(self._key):
                # After a change of the record's key, the primaryKey may name the same live row.
                repeats = np.intersect1d(events.repeats, list(self._headers(NEW_KEY)))
                deletes = deletes.part(~np.isin(deletes.positions, repeats))
        if deletes:
            fields = ", ".join(repr(name) for name in self._key if name not in METADATA_NAMES)
            events.blame(
                unnamed,
                f"the record deletes a row, but its key does not give {fields}; "
                "key records by the primaryKey, or use primaryKey [__key]",
            )
        for position in events.repeats:
            events.bad.pop(position, None)
        return PreparedBlock(
            self._block,
            self._schema,
            evolved.steps,
            evolved.lineage,
            self._layout,
            writes,
            deletes,
            events.bad,
            events.truncate,
            source,
            known,
        )

    def _source_rows(
        self,
        writes: RowsWithPositions,
        keys: Decoded | None,
        names: tuple[str, ...],
        known: RecordKeys,
    ) -> tuple[SourceRows | None, RecordKeys]:
        events, partial = self._events, reaches_beyond(self._key, names)
        if not partial and not self._headers(OLD_KEY) and not self._headers(NEW_KEY):
            return None, known
        removals = self._removals(keys, names)
        writes = writes.part(_complete(writes.rows, names))
        if partial and keys_are_shared(writes, events, removals, self._key, names):
            return None, RecordKeys(shared=True)
        changes, awaited = key_changes_of(
            self._headers, writes, removals, names, events.lsns, known.awaited
        )
        updates = may_have_moved(writes, events, self._key, names) if partial else _NO_POSITIONS
        if not partial:
            removals = removals.part(np.isin(removals.positions, list(self._headers(NEW_KEY))))
        updating = np.intersect1d([*updates, *changes.late_inserts], writes.positions)
        awaiting = None in known.awaited.values()
        source = SourceRows(names, removals, events.befores, updating, changes, awaiting)
        return source, RecordKeys(awaited=dict(awaited))

    def _removals(self, keys: Decoded | None, names: tuple[str, ...]) -> RowsWithPositions:
        """The record key of each delete that has one: from `before`, or else as it was sent."""
        events, schema = self._events, self._deletion_schema(names)
        runs, parts = list(events.befores), [RowsWithPositions(schema.empty_table(), _NO_POSITIONS)]
        if keys:
            asked = np.concatenate(events.by_key)
            runs += (_ascending(Run(asked[run.positions], run.rows)) for run in keys.runs)
        for run in runs:
            if set(names) <= set(run.rows.column_names):
                placed, faults = self._fitted(Run(run.positions, run.rows.select(names)), schema)
                good = ~np.isin(run.positions, [*events.repeats, *events.bad])
                parts.append(placed.part(np.logical_and.reduce([good, *(~f.rows for f in faults)])))
        positions = np.concatenate([part.positions for part in parts])
        positions, first = np.unique(positions, return_index=True)
        return RowsWithPositions(
            pa.concat_tables(part.rows for part in parts).take(first), positions
        )

    def _deletion_schema(self, key: tuple[str, ...]) -> pa.Schema:
        return pa.schema(self._schema.field(n).with_nullable(False) for n in (*key, *POSITION))

    def _place(self, runs: list[Run], schema: pa.Schema) -> RowsWithPositions:
        """The rows of bad records are still in it, so it may hold nulls where `schema` has none."""
        parts = [self._fit(run, schema) for run in runs if len(run.positions)]
        if len(parts) < 2:
            return parts[0] if parts else RowsWithPositions(schema.empty_table(), _NO_POSITIONS)
        positions = np.concatenate([part.positions for part in parts])
        rows = pa.concat_tables(part.rows for part in parts)
        if (np.diff(positions) >= 0).all():
            return RowsWithPositions(rows, positions)
        order = np.argsort(positions, kind="stable")
        return RowsWithPositions(rows.take(order), positions[order])

    def _fit(self, run: Run, schema: pa.Schema) -> RowsWithPositions:
        placed, faults = self._fitted(run, schema)
        for rows, reason in faults:
            self._events.blame(run.positions[rows], reason)
        return placed

    def _fitted(self, run: Run, schema: pa.Schema) -> tuple[RowsWithPositions, list[CastError]]:
        records = self._block.records.drop_columns("value")
        first, last = int(run.positions.min()), int(run.positions.max())
        records = records.slice(first, last + 1 - first)
        if not np.array_equal(run.positions, np.arange(first, last + 1)):
            records = records.take(run.positions - first)
        given = {name: c for name, c in metadata_of(records).items() if name in schema.names}
        given |= dict(zip(run.rows.column_names, run.rows.columns, strict=True))
        discard = self._dropping and superseded(run, self._evolved.lineage)
        fitter = Caster(self._sink, self._evolved.refused, discard)
        # A sink may report a key column as nullable; a row still needs its key.
        fields = [f.with_nullable(f.nullable and f.name not in self._key) for f in schema]
        arrays, faults = fitter.columns(given, fields, len(run.positions))
        return RowsWithPositions(pa.Table.from_arrays(arrays, schema=schema), run.positions), faults

    def _without_bad(self, placed: RowsWithPositions) -> RowsWithPositions:
        if not self._events.bad:
            return placed
        return placed.part(~np.isin(placed.positions, np.fromiter(self._events.bad, np.int64)))

    def _named_by(self, keys: Decoded | None) -> tuple[list[Run], Positions]:
        """The deletions that only their record's key describes, and those that it does not."""
        if not self._events.by_key:
            return [], _NO_POSITIONS
        asked = np.concatenate(self._events.by_key)
        fields = [name for name in self._key if name not in METADATA_NAMES]
        if keys is None or self._key == (KEY,):
            return [Run(np.sort(asked), pa.table({}))], _NO_POSITIONS
        runs, plain = [], [position for position, _ in keys.bad]
        # The text `null` decodes as no key at all.
        has_key = mask_of(whole(self._block.records["key"].is_valid()))
        plain += keys.nulls[has_key[asked[keys.nulls]]].tolist()
        for run in keys.runs:
            rows = run.rows
            if len(fields) == 1 and rows.column_names == ["payload"]:
                if rows["payload"].type == pa.binary():
                    field = self._schema.field(fields[0])
                    runs.append(_plain_keys(asked[run.positions], rows["payload"], field))
                    continue
                rows = rows.rename_columns(fields)
            if set(fields) <= set(rows.column_names):
                found = Run(asked[run.positions], rows.select(fields))
                runs.append(part_of(found, _complete(rows, fields)))
        if len(fields) == 1 and plain:
            texts = self._block.records["key"].take(asked[plain])
            runs.append(_plain_keys(asked[plain], texts, self._schema.field(fields[0])))
        named = np.concatenate([_NO_POSITIONS, *(run.positions for run in runs)])
        return [_ascending(run) for run in runs], np.setdiff1d(asked, named)


def _plain_keys(positions: Positions, given: pa.ChunkedArray, field: pa.Field) -> Run:
    """Keys that are the value of the one key column, as text or as a JSON scalar."""
    keys = whole(given)
    if field.type != pa.binary():
        keys = cast_or_null(pa.array(map(_text, keys.to_pylist()), pa.string()), field.type)
    return part_of(Run(positions, pa.table({field.name: keys})), mask_of(pc.is_valid(keys)))


def _complete(rows: pa.Table, names: Sequence[str]) -> Mask:
    complete = np.ones(len(rows), bool)
    for name in names:
        complete &= mask_of(whole(rows[name].is_valid()))
    return complete


def _ascending(run: Run) -> Run:
    order = np.argsort(run.positions)
    return Run(run.positions[order], run.rows.take(order))


def _text(key: bytes) -> str | None:
    try:
        text = key.decode()
    except UnicodeDecodeError:
        return None
    if text.startswith('"'):
        with contextlib.suppress(ValueError):
            unquoted: str = json.loads(key)
            return unquoted.encode().decode()
    return None if text.startswith(("{", "\0")) else text
