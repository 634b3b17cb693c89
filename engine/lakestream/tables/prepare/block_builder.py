"""Builds a block's rows and deletions from its events, in the types of the evolved table."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from lakestream.schemas.columns.decoded import Decoded, DecodedRun, Positions
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.rescued import Cause, Rescued, among, column_of
from lakestream.tables.prepare import befores, member_keys, places, resends, source_rows
from lakestream.tables.prepare.befores import Befores
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.equal_rows import cells_of, digest_of
from lakestream.tables.prepare.key_changes import (
    NEW_KEY,
    OLD_KEY,
    Key,
    headers_named,
    keys_in_headers,
)
from lakestream.tables.prepare.run_caster import RunCaster
from lakestream.tables.prepare.source_rows import SourceRows
from lakestream.tables.prepare.write_modes import BlockRows, Events, part_of
from lakestream.tables.sink import (
    AddColumn,
    Layout,
    RelaxColumn,
    ReorderColumns,
    Sink,
    Step,
    TableUnusable,
)
from lakestream.tables.source_history import Place
from lakestream.tables.state import RecordKeys
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.cast import Mask, as_array, cast_or_null, mask_of, rescued_where
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import KEY, METADATA_NAMES, POSITION, RESCUED, kind
from lakestream.tables.toolkit.evolution import Evolved, Retyping
from lakestream.tables.toolkit.settings import EffectivePolicy

NO_POSITIONS: Positions = np.empty(0, np.int64)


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
    refused: Sequence[Rescued] = ()  # The values that made their records bad.
    truncation: Place | None = None  # The table first loses its rows from before this.
    # For a table without a key. Until `keyless` has found their rows, `deletes` names none.
    befores: Befores | None = None
    filtered: Sequence[int] = ()  # The records that did not pass the transform's filter.
    seen: Sequence[str] = ()  # The fields that the transform names, and that a record had.

    @property
    def key(self) -> tuple[str, ...]:
        return self.layout.key


@dataclass
class BlockBuilder:
    """Casts a block's events to the evolved schema, and marks the records that do not fit."""

    _block: Block
    _events: Events
    _evolved: Evolved
    _policy: EffectivePolicy
    _sink: Sink
    _shown: pa.Table  # The block's records, with the keys and headers that the table is to have.

    def __post_init__(self) -> None:
        self._schema, self._key = self._evolved.schema, self._policy.layout.key
        self._steps = list(self._evolved.steps)
        self._caster = RunCaster(self._shown, self._evolved, self._policy, self._sink)
        self._refused: list[Rescued] = []
        headers = self._block.records["headers"]
        self._headers = functools.cache(functools.partial(headers_named, headers))

    def build(
        self, keys: Decoded | None, source_key: tuple[str, ...], known: RecordKeys
    ) -> PreparedBlock:
        evolved, events, layout = self._evolved, self._events, self._policy.layout
        for name in self._key:
            if name in self._schema.names and kind(self._schema.field(name).type):
                raise TableUnusable(f"primaryKey: {name!r} has members, so it cannot be a key")
        runs, deletes, source = evolved.runs, None, None
        if missing := [name for name in self._key if name not in self._schema.names]:
            # No row has ever had this key, so there is nothing to delete either.
            for run in runs:
                events.mark_bad(run.positions, f"the record lacks the primaryKey's {missing[0]!r}")
            runs = []
        elif self._key and not self._policy.keyless:
            named, unnamed = self._named_by(keys)
            deletes, _ = self._gather([*events.deletes, *named], self._deletion_schema(self._key))
        writes, rescued = self._gather(runs, self._schema)
        writes = self._without_refused_values(writes, rescued)
        for rows, reason in self._sink.refuse_rows(writes.rows, layout):
            events.mark_bad(writes.positions[mask_of(as_array(rows))], reason)
        renamed = evolved.lineage.renamed
        unchanged = {renamed.get(name, name): at for name, at in events.unchanged.items()}
        writes, removed = replace(writes, unchanged={**events.unchanged, **unchanged}), None
        if self._policy.keyless:
            writes, removed, known = self._without_a_key(writes, source_key, known)
        # A record that both deletes and writes does neither if one of them fails.
        writes = self._without_bad(writes)
        deletes = deletes and self._without_bad(deletes)
        if rescued := among(rescued, writes.positions):
            writes = self._with_rescued(writes, rescued)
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
        if removed:
            deletes = BlockRows(removed.rows.rows.select(POSITION), removed.rows.positions)
        # A record that is filtered need not name a row either.
        for position in (*events.repeats, *(() if removed else events.filtered)):
            events.bad.pop(position, None)
        return PreparedBlock(
            self._block,
            self._schema,
            self._steps,
            evolved.lineage,
            layout,
            writes,
            deletes,
            events.bad,
            min(events.truncates, default=None),
            source,
            known,
            rescued,
            refused=self._refused,
            befores=removed,
            filtered=[position for position in events.filtered if position not in events.bad],
            seen=events.seen,
        )

    def _without_a_key(
        self, writes: BlockRows, source_key: tuple[str, ...], known: RecordKeys
    ) -> tuple[BlockRows, Befores, RecordKeys]:
        """Casts the rows that updates and deletes remove, and leaves out repeated events."""
        events, records, history = self._events, self._block.records, known.source
        keyed = np.flatnonzero(mask_of(as_array(records["key"].is_valid())) & bool(source_key))
        runs = befores.runs_of(events, keyed.tolist())
        removed, rescued = self._gather(runs, self._schema)
        removed = self._without_refused_values(removed, rescued)
        if RESCUED in self._schema.names and self._policy.rescue:
            index = self._schema.get_field_index(RESCUED)
            column = column_of(rescued, removed.positions)
            removed = replace(removed, rows=removed.rows.set_column(index, RESCUED, column))
        names = befores.names_of(
            runs, events, records["value"], self._schema, self._policy.transform
        )
        names |= dict.fromkeys(keyed.tolist(), source_key)
        by_position = places.places_of(records, events.sources)

        def row_of(position: int) -> str:
            parts = (part.part(part.positions == position).rows for part in (removed, writes))
            return "/".join("".join(map(digest_of, cells_of(rows))) for rows in parts)

        last, alone = None, len(self._block.start) == 1
        if alone and not history.routed and not known.selected:
            reads = set(events.reads)
            changes = {p: place for p, place in by_position.items() if p not in reads}
            inserts = set(np.setdiff1d(writes.positions, removed.positions).tolist())
            run_ids = self._headers(resends.RUN_ID)
            resent, last = resends.among(changes, inserts, run_ids, row_of, history.last_event)
            writes, removed = (
                part.part(~np.isin(part.positions, resent)) for part in (writes, removed)
            )
        seen = befores.columns_after(history.columns, [*events.writes, *runs], records["timestamp"])
        history = structs.replace(history, last_event=last, columns=seen)
        found = Befores(self._without_bad(removed), names, by_position, not alone)
        return writes, found, structs.replace(known, source=history)

    def _without_refused_values(self, writes: BlockRows, rescued: list[Rescued]) -> BlockRows:
        """Moves the values that the sink would not give back unchanged to `rescued`."""
        policy, rows = self._policy, writes.rows
        for name, mask, reason in self._sink.refuse_values(rows, policy.layout):
            column, index = rows.schema.field(name), rows.schema.get_field_index(name)
            found = rescued_where(mask, rows[name], Cause.RANGE, reason)
            found = [each.within(field_name(name)).at(writes.positions) for each in found]
            may_be_null = column.nullable or "nullabilityRelax" in policy.switches
            if not policy.rescue or name in self._key or not may_be_null:
                self._events.mark_bad(writes.positions[mask_of(as_array(mask))], reason)
            elif found:
                if not column.nullable:
                    self._schema = self._schema.set(index, column.with_nullable(True))
                    self._steps.insert(0, RelaxColumn((name,)))
                emptied = pc.if_else(mask, pa.scalar(None, column.type), rows[name])
                rows = rows.set_column(index, self._schema.field(index), emptied)
                rescued += found
        return replace(writes, rows=rows)

    def _with_rescued(self, writes: BlockRows, rescued: list[Rescued]) -> BlockRows:
        """Fills `__rescued`. A table that lacks the column gains it now."""
        if RESCUED not in self._schema.names:
            self._schema = self._schema.append(columns.RESCUED_FIELD)
            added: list[Step] = [AddColumn((), columns.RESCUED_FIELD)]
            if self._steps and isinstance(self._steps[-1], ReorderColumns):
                added.append(ReorderColumns(tuple(self._schema.names)))
                self._steps.pop()
            self._steps += added
        column = column_of(rescued, writes.positions)
        arrays = [column if name == RESCUED else writes.rows[name] for name in self._schema.names]
        return replace(writes, rows=pa.Table.from_arrays(arrays, schema=self._schema))

    def _source_rows(
        self, writes: BlockRows, keys: Decoded | None, names: tuple[str, ...], known: RecordKeys
    ) -> tuple[SourceRows | None, RecordKeys]:
        events, beyond = self._events, source_rows.columns_beyond(self._key, names)
        if not beyond and not self._headers(OLD_KEY) and not self._headers(NEW_KEY):
            return None, known
        deleting = self._deleting_runs(keys)
        removals = self._removals(deleting, names)
        writes = writes.part(_complete(writes.rows, names))
        if (
            beyond
            and not known.selected
            and source_rows.keys_are_shared(writes, events, removals, self._key, names)
        ):
            return None, RecordKeys(shared=True, source=known.source)
        keys_in = functools.partial(self._keys_in, [*self._evolved.runs, *deleting], names)
        changes, awaited = source_rows.key_changes_of(
            self._headers, keys_in, writes, removals, names, events.sources, known.awaited
        )
        if beyond:
            updates = source_rows.may_have_moved(writes, events, self._key, names)
        else:
            updates = NO_POSITIONS
            removals = removals.part(np.isin(removals.positions, list(self._headers(NEW_KEY))))
        updating = np.intersect1d([*updates, *changes.late_inserts], writes.positions)
        awaiting = None in known.awaited.values()
        source = SourceRows(names, removals, events.befores, updating, changes, awaiting)
        return source, RecordKeys(awaited=dict(awaited), source=known.source)

    def _deleting_runs(self, keys: Decoded | None) -> list[DecodedRun]:
        """What deletes say of their rows: in `before`, and then in the record's key."""
        runs = list(self._events.befores)
        if keys and keys.runs:
            asked = np.concatenate(self._events.by_key)
            runs += (_ascending(_key_run(run, asked)) for run in keys.runs)
        return runs

    def _keys_in(
        self, runs: list[DecodedRun], names: tuple[str, ...], header: str
    ) -> dict[int, Key]:
        """The key in each record's header, cast to the table's columns as the record's own is."""
        schema, texts = self._deletion_schema(names), self._headers(header)
        found: dict[int, Key] = {}
        if any(map(self._policy.transform.touches, names)):
            return found  # A header has the key as it was before the transform.
        for run in (run for run in runs if texts and set(names) <= set(run.rows.column_names)):
            for given in keys_in_headers(texts, run, names, self._caster.hints):
                cast, _, refused = self._caster.cast(given, schema)
                cast = cast.part(~np.isin(cast.positions, [n for r in refused for n in r.rows]))
                keys = zip(*(as_array(cast.rows[name]) for name in names), strict=True)
                for position, key in zip(cast.positions.tolist(), keys, strict=True):
                    found.setdefault(position, key)
        return found

    def _removals(self, runs: list[DecodedRun], names: tuple[str, ...]) -> BlockRows:
        """The record key of each delete that has one, from the first of the runs that gives it."""
        events, schema = self._events, self._deletion_schema(names)
        parts = [BlockRows(schema.empty_table(), NO_POSITIONS)]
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
            self._refused += refused
            for each in refused:
                self._events.mark_bad(each.rows, each.reason)
        if len(parts) < 2:
            return parts[0] if parts else BlockRows(schema.empty_table(), NO_POSITIONS), rescued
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
            return [], NO_POSITIONS
        asked = np.concatenate(self._events.by_key)
        fields = [name for name in self._key if name not in METADATA_NAMES]
        if keys is None or self._key == (KEY,):
            return [DecodedRun(np.sort(asked), pa.table({}))], NO_POSITIONS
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
            given = [name for name in rows.column_names if rows[name].null_count < len(rows)]
            if fields == ["_id"] and given == ["id"]:
                # That is what Debezium calls a MongoDB document's `_id` in a record's key.
                rows = rows.select(given).rename_columns(fields)
                inner = (each.below("id") for each in run.rescued)
                run = replace(run, rescued=[each.within("_id") for each in inner if each])
            if set(fields) <= set(rows.column_names):
                found = replace(run, rows=rows.select(fields))
                runs.append(part_of(found, _complete(rows, fields)))
        if len(fields) == 1 and plain:
            texts = self._block.records["key"].take(asked[plain])
            runs.append(self._plain_keys(asked[plain], texts, fields[0]))
        named = np.concatenate([NO_POSITIONS, *(run.positions for run in runs)])
        return [_ascending(run) for run in runs], np.setdiff1d(asked, named)

    def _plain_keys(self, positions: Positions, given: pa.ChunkedArray, name: str) -> DecodedRun:
        """Keys that are the value of the one key column, as text or as a JSON scalar."""
        keys, type_ = as_array(given), self._schema.field(name).type
        if type_ != pa.binary():
            keys = pa.array(map(member_keys.text_of, keys.to_pylist()), pa.string())
            keys = keys if name in self._caster.hints else cast_or_null(keys, type_)
        return part_of(DecodedRun(positions, pa.table({name: keys})), mask_of(pc.is_valid(keys)))


def _key_run(run: DecodedRun, asked: Positions) -> DecodedRun:
    """Decoded keys, at the positions of their records."""
    rescued = [each.at(asked) for each in run.rescued]
    return DecodedRun(asked[run.positions], run.rows, rescued=rescued, declared=run.declared)


def _complete(rows: pa.Table, names: Sequence[str]) -> Mask:
    complete = np.ones(len(rows), bool)
    for name in names:
        complete &= mask_of(as_array(rows[name].is_valid()))
    return complete


def _ascending(run: DecodedRun) -> DecodedRun:
    order = np.argsort(run.positions)
    return replace(run, positions=run.positions[order], rows=run.rows.take(order))
