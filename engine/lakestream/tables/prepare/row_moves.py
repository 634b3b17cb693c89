"""Makes a CDC block's rows follow their source rows when keys change, by looking into the table.

A delete that comes a commit before its insert moves the row to the new key, where the insert then
finds its values. One that comes a commit after its insert hands on what the row got meanwhile.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.tables.prepare import last_per_key
from lakestream.tables.prepare.block_builder import PreparedBlock
from lakestream.tables.prepare.key_changes import OLD_KEY, Key, KeyChangeEvent, headers_named
from lakestream.tables.prepare.last_per_key import Lookup, MovedWrites, keep_unchanged, last_written
from lakestream.tables.prepare.placeholders import value_of, with_values_of
from lakestream.tables.prepare.run_caster import metadata_of
from lakestream.tables.prepare.source_rows import by_record_key
from lakestream.tables.prepare.write_modes import BlockRows
from lakestream.tables.sink import Sink
from lakestream.tables.toolkit.cast import Caster, as_array, mask_of
from lakestream.tables.toolkit.columns import HEADERS
from lakestream.tables.toolkit.keys import KeySet


def follow(prepared: PreparedBlock, table: Lookup, sink: Sink) -> tuple[pa.Table, pa.Table | None]:
    """Returns the rows and deletions to commit for change events, with no placeholder left."""
    writes, deletes, key, source = prepared.writes, prepared.deletes, prepared.key, prepared.source
    lookup = partial(_once_each, table, prepared.schema)
    if source is None or deletes is None:
        filled = replace(writes, rows=keep_unchanged(writes, deletes, key, lookup))
        return last_per_key.last_changes(filled, deletes, key)
    moves = _Moves(prepared, source.key, lookup)
    inserts = moves.inserts(source.changes.inserts)

    def apply(writes: BlockRows) -> tuple[BlockRows, pa.Table, pa.Table | None]:
        """All the writes with their values, and what is left of them and of the deletions."""
        if set(key) == set(source.key):
            filled = replace(writes, rows=keep_unchanged(writes, deletes, key, lookup, inserts))
            return filled, *last_per_key.last_changes(filled, deletes, key)
        kept, gone, updates = by_record_key(writes, deletes, source, key, lookup)
        rows = keep_unchanged(writes, deletes, key, lookup, [updates, *inserts])
        return replace(writes, rows=rows), rows.filter(kept), gone

    filled, rows, gone = apply(writes)
    if len(corrected := moves.corrected(source.changes.late_deletes, filled)):
        # They stand before the block, whose own records may take values from them.
        positions = np.concatenate([np.arange(-len(corrected), 0), writes.positions])
        rows = pa.concat_tables([corrected, writes.rows])
        filled, rows, gone = apply(BlockRows(rows, positions, writes.unchanged))
    if len(moved := moves.moved(source.changes.early_deletes, filled, sink)):
        for names in dict.fromkeys([key, source.key]):
            taken = lookup(moved.select(names))
            for occupants in (rows, _without(taken, gone, key) if gone else taken):
                moved = _without(moved, occupants, names)
            _, first = np.unique(last_per_key.groups_of([moved], names), return_index=True)
            moved = moved.take(first)
        rows = pa.concat_tables([rows, moved])
        gone = _without(gone, moved, key) if gone else None
    return rows, gone or None


def without_origin(prepared: PreparedBlock, table: Lookup) -> dict[int, str]:
    """Returns, by position, a column for whose placeholder `follow` would find no value."""
    writes, deletes, key, source = prepared.writes, prepared.deletes, prepared.key, prepared.source
    lookup, marked = partial(_once_each, table, prepared.schema), writes.placeholders()
    moves = []
    if marked and source and deletes:
        moves = _Moves(prepared, source.key, lookup).inserts(source.changes.inserts)
        if set(key) != set(source.key):
            moves.insert(0, by_record_key(writes, deletes, source, key, lookup).moves)
    _, origins = last_per_key.origins_of(writes, deletes, key, lookup, moves)
    return {
        position: name
        for name, marks in marked.items()
        for position in writes.positions[marks & (origins[name] < 0)].tolist()
    }


@dataclass
class _Moves:
    _prepared: PreparedBlock
    _names: tuple[str, ...]  # The columns of the record's key.
    _lookup: Lookup

    def inserts(self, inserts: Sequence[tuple[KeyChangeEvent, int]]) -> list[MovedWrites]:
        """The inserts whose placeholders take their values from the old key."""
        needy = [(event, before) for event, before in inserts if event.old and event.unchanged]
        if not needy:
            return []
        events, befores = zip(*needy, strict=True)
        old = BlockRows(self._keys([event.old for event in events]), np.array(befores))
        return [MovedWrites(np.array([event.position for event in events]), old)]

    def moved(self, deletes: Sequence[KeyChangeEvent], writes: BlockRows, sink: Sink) -> pa.Table:
        """The rows that these deletes remove, under their new keys."""
        schema = self._prepared.schema
        if not deletes:
            return schema.empty_table()
        rows, _ = self._departing(deletes, writes)
        records = self._prepared.block.records.take([event.position for event in deletes])
        new = self._keys([event.new for event in deletes])
        given = dict(zip(rows.column_names, rows.columns, strict=True))
        given |= metadata_of(records, sink) | dict(zip(self._names, new.columns, strict=True))
        arrays, _ = Caster(sink, discard=True).columns(given, schema, len(rows))
        found = rows[self._names[0]].is_valid()
        moved = pa.Table.from_arrays(arrays, schema=schema).filter(found)
        good = np.ones(len(moved), bool)
        for refused, _ in sink.refuse_rows(moved, self._prepared.layout):
            good &= ~mask_of(as_array(refused))
        return moved.filter(good)

    def corrected(self, deletes: Sequence[KeyChangeEvent], writes: BlockRows) -> pa.Table:
        """The table's rows whose insert took its values before the old key had its last ones."""
        deletes = [event for event in deletes if event.unchanged]
        if not deletes:
            return self._prepared.schema.empty_table()
        last, earlier = self._departing(deletes, writes)
        rows = self._stored(self._keys([event.new for event in deletes]))
        found = mask_of(as_array(pc.and_(*(t[self._names[0]].is_valid() for t in (rows, last)))))
        inserted = headers_named(rows[HEADERS], OLD_KEY)
        changed, sources = np.zeros(len(rows), bool), {}
        for name in {name for event in deletes for name in event.unchanged} & {*rows.column_names}:
            sources[name] = np.full(len(rows), -1)
            for n, event in enumerate(deletes):
                value = value_of(rows, name, n)
                # Any other value came with a later event of the new key.
                inherited = n in inserted or value in ((None, {}), value_of(earlier, name, n))
                if name in event.unchanged and inherited and value != value_of(last, name, n):
                    sources[name][n], changed[n] = n, True
        return with_values_of(rows, last, sources).filter(found & changed)

    def _departing(
        self, deletes: Sequence[KeyChangeEvent], writes: BlockRows
    ) -> tuple[pa.Table, pa.Table]:
        """For each delete, its row as it was then and as the table has it; or a row of nulls."""
        old = self._keys([event.old for event in deletes])
        stored = self._stored(old)
        positions = np.array([event.position for event in deletes])
        found = last_written(stored, writes, BlockRows(old, positions))
        return pa.concat_tables([stored, writes.rows]).take(pa.array(found, mask=found < 0)), stored

    def _stored(self, keys: pa.Table) -> pa.Table:
        stored = self._lookup(keys)
        nothing = BlockRows(stored.slice(0, 0), np.empty(0, np.int64))
        found = last_written(stored, nothing, BlockRows(keys, np.zeros(len(keys), np.int64)))
        return stored.take(pa.array(found, mask=found < 0))

    def _keys(self, keys: Sequence[Key | None]) -> pa.Table:
        schema = pa.schema(self._prepared.schema.field(name) for name in self._names)
        columns = zip(*filter(None, keys), strict=True)
        arrays = [pa.array(c, f.type) for c, f in zip(columns, schema, strict=True)]
        return pa.table(arrays, schema=schema)


def _once_each(lookup: Lookup, schema: pa.Schema, keys: pa.Table) -> pa.Table:
    if not len(keys):
        return schema.empty_table()
    return lookup(keys.group_by(keys.column_names, use_threads=False).aggregate([]))


def _without(rows: pa.Table, others: pa.Table, key: Sequence[str]) -> pa.Table:
    return rows.filter(pc.invert(KeySet(others.select(key)).holds(rows)))
