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
from lakestream.schemas.columns.decoded import Decoded, DecodedRun, Positions
from lakestream.schemas.columns.hints import Rules
from lakestream.schemas.columns.rescued import Rescued, among, column_of
from lakestream.schemas.decoder import StreamDecoder
from lakestream.tables.prepare import member_keys, source_rows, write_modes
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.key_changes import NEW_KEY, OLD_KEY, headers_named
from lakestream.tables.prepare.run_caster import RunCaster
from lakestream.tables.prepare.source_rows import SourceRows
from lakestream.tables.prepare.write_modes import BlockRows, Events, part_of
from lakestream.tables.sink import AddColumn, Layout, ReorderColumns, Sink, Step, TableUnusable
from lakestream.tables.state import RecordKeys
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.cast import Mask, as_array, cast_or_null, mask_of
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import KEY, METADATA_NAMES, POSITION, RESCUED, kind
from lakestream.tables.toolkit.evolution import Evolved, Retyping, evolve
from lakestream.tables.toolkit.settings import EffectivePolicy

_NO_POSITIONS: Positions = np.empty(0, np.int64)
_KEYS_TO_TRY = 100
_MAX_ALTERATIONS = 64  # In one block. With more, several sources write with different schemas.
_MAX_CELLS = 16_000_000
SLICE = 32_768
# Where Debezium's transform that flattens events puts the operation.
_FLATTENED = ("__op", "__deleted")


@dataclass(frozen=True)
class PreparedBlock:
    """A block as rows and deletions, with the schema that its table must have to take them."""

    block: Block
    schema: pa.Schema
    steps: list[Step]  # Those that evolve the table to `schema`.
    lineage: Lineage
    layout: Layout
    writes: BlockRows  # In the block's order.
    deletes: BlockRows | None
    bad: dict[int, str]  # The reason, by position.
    truncate: int | None  # The position of the first event that truncates the source table.
    source: SourceRows | None  # Where the record's key says more than the primaryKey does.
    record_keys: RecordKeys  # What is known once this block is committed.
    rescued: Sequence[Rescued] = ()  # What `__rescued` holds in `writes`, by position.
    retyping: Retyping | None = None  # If set, the table needs it first, and nothing else holds.

    @property
    def key(self) -> tuple[str, ...]:
        return self.layout.key


async def prepare(
    block: Block,
    decoder: StreamDecoder,
    table: pa.Schema | None,
    lineage: Lineage,
    policy: EffectivePolicy,
    sink: Sink,
    *,
    may_cut: bool,
    record_keys: RecordKeys = RecordKeys(),  # noqa: B008
) -> PreparedBlock:
    """Decodes a block for a table of the schema `table`, or for a new table if that is None.

    Records are decoded a slice at a time, each with the columns that those before it gave. With
    `may_cut`, the block ends where its rows would take too much memory.
    """
    if table is not None and RESCUED in table.names and table.field(RESCUED).type != pa.string():
        policy = replace(policy, rescue=False)  # A field had that name before it was reserved.
    hints, timestamps = (
        policy.hints(policy.with_hints(lineage)),
        block.records["timestamp"].to_numpy(),
    )
    retypes = "widenType" in policy.switches and policy.rewrites and not policy.adopted
    decoder.rules = Rules(hints, policy.rescue, retypes)
    base = await _base_run(decoder, policy) if table is None else None
    events = Events(writes=[base] if base else [])
    evolved = evolve(table, lineage, events.writes, timestamps, policy, sink)
    for start in range(0, len(block), SLICE):
        values = block.records["value"].slice(start, SLICE)
        fields = pa.schema(f for f in evolved.schema if f.name not in policy.key_members)
        decoded = await decoder.values(values, columns=fields)
        if policy.debezium and not policy.layout.key:
            key = await _key_fields(block.records["key"][start:], decoder)
            policy = policy.with_key(key)
        if policy.keyed and not set(policy.layout.key) <= set(table.names if table else ()):
            policy = member_keys.resolved(policy, decoded)
        decoded = member_keys.in_values(decoded, policy)
        more = await asyncio.to_thread(write_modes.events_of, decoded, policy, start)
        grown = evolve(table, lineage, [*events.writes, *more.writes], timestamps, policy, sink)
        if may_cut and start and start + len(values) > most_rows(grown.schema):
            block = block.head(start)
            break
        events.extend(more)
        evolved = grown
    if may_cut and policy.mode == WriteMode.CDC and (end := _first_alteration(events, policy)):
        head = block.head(end)
        return await prepare(
            head, decoder, table, lineage, policy, sink, may_cut=False, record_keys=record_keys
        )
    if evolved.retyping:
        nothing = BlockRows(evolved.schema.empty_table(), _NO_POSITIONS)
        return PreparedBlock(
            block,
            evolved.schema,
            [],
            lineage,
            policy.layout,
            nothing,
            None,
            {},
            None,
            None,
            record_keys,
            retyping=evolved.retyping,
        )

    source_key: tuple[str, ...] = ()
    flattened = policy.mode == WriteMode.CDC and policy.operation_field in _FLATTENED
    if (policy.debezium or flattened) and not record_keys.shared:
        source_key = await _source_key(block, decoder, evolved.schema)
    keys = None
    if events.by_key and (source_key or policy.layout.key != (KEY,)):
        chosen = block.records["key"].take(np.concatenate(events.by_key))
        names = (*policy.layout.key, *source_key)
        # A hinted key is read as it comes, and is then converted as the rows' values are.
        typed = pa.schema(f for f in evolved.schema if f.name in names and f.name not in hints)
        keys = member_keys.in_keys(await decoder.keys(chosen, columns=typed), policy.key_members)
    builder = _BlockBuilder(block, events, evolved, policy, sink)
    return await asyncio.to_thread(builder.build, keys, source_key, record_keys)


def most_rows(schema: pa.Schema) -> int:
    """Limits a block's rows, since sparse records take far more room as columns than as bytes."""
    return _MAX_CELLS // sum(1 for field in schema for _ in columns.leaves(field.type))


def _first_alteration(events: Events, policy: EffectivePolicy) -> int | None:
    """Finds the first row that a source table wrote after it was altered, if that changed rows.

    The table then goes through each alteration in turn, as the source's own rows did.
    """
    runs = [run for run in events.writes if run.declared and len(run.positions)]
    shapes = [frozenset((field.name, field.type) for field in run.rows.schema) for run in runs]
    numbers = {shape: number for number, shape in enumerate(dict.fromkeys(shapes))}
    fields = frozenset().union(*numbers)
    retyped = len(fields) > len({name for name, _ in fields})
    if len(numbers) < 2 or not (retyped or "dropColumn" in policy.switches):
        return None
    positions = np.concatenate([run.positions for run in runs])
    of_rows = np.repeat([numbers[shape] for shape in shapes], [len(run.positions) for run in runs])
    order = np.argsort(positions)
    changes = np.flatnonzero(np.diff(of_rows[order]))
    return int(positions[order[changes[0] + 1]]) if len(changes) <= _MAX_ALTERATIONS else None


async def _source_key(block: Block, decoder: StreamDecoder, schema: pa.Schema) -> tuple[str, ...]:
    """The columns of Debezium's record key, if they name a row."""
    names = await _key_fields(block.records["key"], decoder)
    plain = all(name in schema.names and not kind(schema.field(name).type) for name in names)
    return names if plain else ()


async def _base_run(decoder: StreamDecoder, policy: EffectivePolicy) -> DecodedRun | None:
    """A run without records, which gives a new table the base version's columns."""
    if (version := policy.base_version) is None:
        return None
    if (schema := await decoder.columns_at(version)) is None:
        raise TableUnusable(f"baseSchemaVersion: the stream's subject has no version {version}")
    schema = write_modes.row_schema(schema) if policy.debezium else schema
    return DecodedRun(_NO_POSITIONS, schema.empty_table(), version=version)


async def _key_fields(column: pa.ChunkedArray, decoder: StreamDecoder) -> tuple[str, ...]:
    keys = await decoder.keys(column.drop_null()[:_KEYS_TO_TRY])
    names = (tuple(run.rows.column_names) for run in keys.runs)
    return next((fields for fields in names if fields not in ((), ("payload",))), ())


@dataclass
class _BlockBuilder:
    """Casts a block's events to the evolved schema, and marks the records that do not fit."""

    _block: Block
    _events: Events
    _evolved: Evolved
    _policy: EffectivePolicy
    _sink: Sink

    def __post_init__(self) -> None:
        self._schema, self._key = self._evolved.schema, self._policy.layout.key
        self._caster = RunCaster(self._block, self._evolved, self._policy, self._sink)
        headers = self._block.records["headers"]
        self._headers = functools.cache(functools.partial(headers_named, headers))

    def build(
        self, keys: Decoded | None, source_key: tuple[str, ...], known: RecordKeys
    ) -> PreparedBlock:
        evolved, events, layout = self._evolved, self._events, self._policy.layout
        for name in self._key:
            if name in self._schema.names and kind(self._schema.field(name).type):
                raise TableUnusable(f"primaryKey: {name!r} has members, so it cannot be a key")
        runs, deletes, source, steps = evolved.runs, None, None, evolved.steps
        if missing := [name for name in self._key if name not in self._schema.names]:
            # No row has ever had this key, so there is nothing to delete either.
            for run in runs:
                events.mark_bad(run.positions, f"the record lacks the primaryKey's {missing[0]!r}")
            runs = []
        elif self._key:
            named, unnamed = self._named_by(keys)
            deletes, _ = self._gather([*events.deletes, *named], self._deletion_schema(self._key))
        writes, rescued = self._gather(runs, self._schema)
        for rows, reason in self._sink.refuse_rows(writes.rows, layout):
            events.mark_bad(writes.positions[mask_of(as_array(rows))], reason)
        # A record that both deletes and writes does neither if one of them fails.
        writes = self._without_bad(writes)
        deletes = deletes and self._without_bad(deletes)
        if rescued := among(rescued, writes.positions):
            if RESCUED not in self._schema.names:
                self._schema = self._schema.append(columns.RESCUED_FIELD)
                steps = _with_rescued(steps)
            column = column_of(rescued, writes.positions)
            arrays = [
                column if name == RESCUED else writes.rows[name] for name in self._schema.names
            ]
            writes = replace(writes, rows=pa.Table.from_arrays(arrays, schema=self._schema))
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
            events.mark_bad(
                unnamed,
                f"the record deletes a row, but its key does not give {fields}; "
                "key records by the primaryKey, or use primaryKey [__key]",
            )
        for position in events.repeats:
            events.bad.pop(position, None)
        return PreparedBlock(
            self._block,
            self._schema,
            steps,
            evolved.lineage,
            layout,
            writes,
            deletes,
            events.bad,
            events.truncate,
            source,
            known,
            rescued,
        )

    def _source_rows(
        self, writes: BlockRows, keys: Decoded | None, names: tuple[str, ...], known: RecordKeys
    ) -> tuple[SourceRows | None, RecordKeys]:
        events, beyond = self._events, source_rows.columns_beyond(self._key, names)
        if not beyond and not self._headers(OLD_KEY) and not self._headers(NEW_KEY):
            return None, known
        removals = self._removals(keys, names)
        writes = writes.part(_complete(writes.rows, names))
        if beyond and source_rows.keys_are_shared(writes, events, removals, self._key, names):
            return None, RecordKeys(shared=True)
        changes, awaited = source_rows.key_changes_of(
            self._headers, writes, removals, names, events.lsns, known.awaited
        )
        if beyond:
            updates = source_rows.may_have_moved(writes, events, self._key, names)
        else:
            updates = _NO_POSITIONS
            removals = removals.part(np.isin(removals.positions, list(self._headers(NEW_KEY))))
        updating = np.intersect1d([*updates, *changes.late_inserts], writes.positions)
        awaiting = None in known.awaited.values()
        source = SourceRows(names, removals, events.befores, updating, changes, awaiting)
        return source, RecordKeys(awaited=dict(awaited))

    def _removals(self, keys: Decoded | None, names: tuple[str, ...]) -> BlockRows:
        """The record key of each delete that has one: from `before`, or else as it was sent."""
        events, schema = self._events, self._deletion_schema(names)
        runs, parts = list(events.befores), [BlockRows(schema.empty_table(), _NO_POSITIONS)]
        if keys:
            asked = np.concatenate(events.by_key)
            runs += (_ascending(_key_run(run, asked)) for run in keys.runs)
        for run in runs:
            if set(names) <= set(run.rows.column_names):
                cast, _, refused = self._caster.cast(
                    replace(run, rows=run.rows.select(names)), schema
                )
                unusable = [*events.repeats, *events.bad, *(n for r in refused for n in r.rows)]
                parts.append(cast.part(~np.isin(run.positions, unusable)))
        positions = np.concatenate([part.positions for part in parts])
        positions, first = np.unique(positions, return_index=True)
        return BlockRows(pa.concat_tables(part.rows for part in parts).take(first), positions)

    def _deletion_schema(self, key: tuple[str, ...]) -> pa.Schema:
        return pa.schema(self._schema.field(n).with_nullable(False) for n in (*key, *POSITION))

    def _gather(self, runs: list[DecodedRun], schema: pa.Schema) -> tuple[BlockRows, list[Rescued]]:
        """Joins runs in block order. Bad records are still in, perhaps with forbidden nulls."""
        parts, rescued = [], []
        for run in (run for run in runs if len(run.positions)):
            part, kept, refused = self._caster.cast(run, schema)
            parts.append(part)
            rescued += kept
            for each in refused:
                self._events.mark_bad(each.rows, each.reason)
        if len(parts) < 2:
            return parts[0] if parts else BlockRows(schema.empty_table(), _NO_POSITIONS), rescued
        positions = np.concatenate([part.positions for part in parts])
        rows = pa.concat_tables(part.rows for part in parts)
        if (np.diff(positions) >= 0).all():
            return BlockRows(rows, positions), rescued
        order = np.argsort(positions, kind="stable")
        return BlockRows(rows.take(order), positions[order]), rescued

    def _without_bad(self, rows: BlockRows) -> BlockRows:
        if not self._events.bad:
            return rows
        return rows.part(~np.isin(rows.positions, np.fromiter(self._events.bad, np.int64)))

    def _named_by(self, keys: Decoded | None) -> tuple[list[DecodedRun], Positions]:
        """The deletions that only their record's key describes, and those that it does not."""
        if not self._events.by_key:
            return [], _NO_POSITIONS
        asked = np.concatenate(self._events.by_key)
        fields = [name for name in self._key if name not in METADATA_NAMES]
        if keys is None or self._key == (KEY,):
            return [DecodedRun(np.sort(asked), pa.table({}))], _NO_POSITIONS
        runs, plain = [], [position for position, _ in keys.bad]
        # The text `null` decodes as no key at all.
        has_key = mask_of(as_array(self._block.records["key"].is_valid()))
        plain += keys.nulls[has_key[asked[keys.nulls]]].tolist()
        for run in keys.runs:
            rows, run = run.rows, _key_run(run, asked)
            # A JSON scalar has no fields, so it was rescued whole.
            whole = [n for each in run.rescued if not each.field for n in each.rows.tolist()]
            plain += np.flatnonzero(np.isin(asked, whole)).tolist() if not run.declared else []
            if len(fields) == 1 and rows.column_names == ["payload"]:
                if rows["payload"].type == pa.binary():
                    runs.append(self._plain_keys(run.positions, rows["payload"], fields[0]))
                    continue
                rows = rows.rename_columns(fields)
                inner = (each.below("payload") for each in run.rescued)
                run = replace(run, rescued=[each.within(fields[0]) for each in inner if each])
            if set(fields) <= set(rows.column_names):
                found = replace(run, rows=rows.select(fields))
                runs.append(part_of(found, _complete(rows, fields)))
        if len(fields) == 1 and plain:
            texts = self._block.records["key"].take(asked[plain])
            runs.append(self._plain_keys(asked[plain], texts, fields[0]))
        named = np.concatenate([_NO_POSITIONS, *(run.positions for run in runs)])
        return [_ascending(run) for run in runs], np.setdiff1d(asked, named)

    def _plain_keys(self, positions: Positions, given: pa.ChunkedArray, name: str) -> DecodedRun:
        """Keys that are the value of the one key column, as text or as a JSON scalar."""
        keys, type_ = as_array(given), self._schema.field(name).type
        if type_ != pa.binary():
            keys = pa.array(map(_text, keys.to_pylist()), pa.string())
            keys = keys if name in self._caster.hints else cast_or_null(keys, type_)
        return part_of(DecodedRun(positions, pa.table({name: keys})), mask_of(pc.is_valid(keys)))


def _key_run(run: DecodedRun, asked: Positions) -> DecodedRun:
    """Decoded keys, at the positions of their records."""
    rescued = [each.at(asked) for each in run.rescued]
    return DecodedRun(asked[run.positions], run.rows, rescued=rescued, declared=run.declared)


def _with_rescued(steps: list[Step]) -> list[Step]:
    """Adds the step that gives an older table the column `__rescued`."""
    orders = [ReorderColumns((*s.names, RESCUED)) for s in steps if isinstance(s, ReorderColumns)]
    others = [step for step in steps if not isinstance(step, ReorderColumns)]
    return [*others, AddColumn((), columns.RESCUED_FIELD), *orders]


def _complete(rows: pa.Table, names: Sequence[str]) -> Mask:
    complete = np.ones(len(rows), bool)
    for name in names:
        complete &= mask_of(as_array(rows[name].is_valid()))
    return complete


def _ascending(run: DecodedRun) -> DecodedRun:
    order = np.argsort(run.positions)
    return replace(run, positions=run.positions[order], rows=run.rows.take(order))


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
