"""Makes a keyed block's rows and deletions follow their source rows, with the table's help.

A delete that comes a commit before its insert moves the row to the new key, where the insert then
finds its values. One that comes a commit after its insert hands on what the row got meanwhile.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.tables.prepare.key_changes import OLD_KEY, Half, Key, headers_named
from lakestream.tables.prepare.last_per_key import (
    Heirs,
    Lookup,
    groups_of,
    keep_unchanged,
    last_changes,
    last_written,
)
from lakestream.tables.prepare.prepare import PreparedBlock, metadata_of
from lakestream.tables.prepare.source_rows import by_record_key
from lakestream.tables.prepare.write_modes import RowsWithPositions
from lakestream.tables.sink import Sink
from lakestream.tables.toolkit.cast import Caster, mask_of, whole
from lakestream.tables.toolkit.columns import HEADERS
from lakestream.tables.toolkit.keys import KeySet


def follow(shaped: PreparedBlock, table: Lookup, sink: Sink) -> tuple[pa.Table, pa.Table | None]:
    """The rows and deletions to commit for change events. No placeholder is left in them."""
    writes, deletes, key, source = shaped.writes, shaped.deletes, shaped.key, shaped.source
    lookup = partial(_once_each, table, shaped.schema)
    if source is None or deletes is None:
        filled = replace(writes, rows=keep_unchanged(writes, deletes, key, lookup))
        return last_changes(filled, deletes, key)
    moves = _Moves(shaped, source.key, lookup)
    heirs = moves.heirs(source.changes.inserts)

    def play(writes: RowsWithPositions) -> tuple[RowsWithPositions, pa.Table, pa.Table | None]:
        """All the writes with their values, and what is left of them and of the deletions."""
        if set(key) == set(source.key):
            filled = replace(writes, rows=keep_unchanged(writes, deletes, key, lookup, heirs))
            return filled, *last_changes(filled, deletes, key)
        kept, gone, updates = by_record_key(writes, deletes, source, key, lookup)
        rows = keep_unchanged(writes, deletes, key, lookup, [updates, *heirs])
        return replace(writes, rows=rows), rows.filter(kept), gone

    filled, rows, gone = play(writes)
    if len(mended := moves.mended(source.changes.late_deletes, filled)):
        # They stand before the block, whose own records may take values from them.
        positions = np.concatenate([np.arange(-len(mended), 0), writes.positions])
        filled, rows, gone = play(
            RowsWithPositions(pa.concat_tables([mended, writes.rows]), positions)
        )
    if len(moved := moves.moved(source.changes.early_deletes, filled, sink)):
        for names in dict.fromkeys([key, source.key]):
            taken = lookup(moved.select(names))
            for occupants in (rows, _without(taken, gone, key) if gone else taken):
                moved = _without(moved, occupants, names)
            moved = moved.take(np.unique(groups_of([moved], names), return_index=True)[1])
        rows = pa.concat_tables([rows, moved])
        gone = _without(gone, moved, key) if gone else None
    return rows, gone or None


class _Moves:
    def __init__(self, shaped: PreparedBlock, source_key: tuple[str, ...], lookup: Lookup) -> None:
        self._shaped = shaped
        self._names = source_key
        self._lookup = lookup

    def heirs(self, inserts: Sequence[tuple[Half, int]]) -> list[Heirs]:
        needy = [(half, before) for half, before in inserts if half.old and half.unchanged]
        if not needy:
            return []
        old = RowsWithPositions(
            self._keys([half.old for half, _ in needy]), np.array([n for _, n in needy])
        )
        return [Heirs(np.array([half.position for half, _ in needy]), old)]

    def moved(self, deletes: Sequence[Half], writes: RowsWithPositions, sink: Sink) -> pa.Table:
        """The rows that these deletes remove, under their new keys."""
        schema = self._shaped.schema
        if not deletes:
            return schema.empty_table()
        rows, _ = self._departing(deletes, writes)
        records = self._shaped.block.records.take([half.position for half in deletes])
        new = self._keys([half.new for half in deletes])
        given = dict(zip(rows.column_names, rows.columns, strict=True))
        given |= metadata_of(records) | dict(zip(self._names, new.columns, strict=True))
        arrays, _ = Caster(sink, discard=True).columns(given, schema, len(rows))
        found = rows[self._names[0]].is_valid()
        moved = pa.Table.from_arrays(arrays, schema=schema).filter(found)
        good = np.ones(len(moved), bool)
        for refused, _ in sink.refuse_rows(moved, self._shaped.layout):
            good &= ~mask_of(whole(refused))
        return moved.filter(good)

    def mended(self, deletes: Sequence[Half], writes: RowsWithPositions) -> pa.Table:
        """The table's rows whose insert took its values before the old key had its last ones."""
        deletes = [half for half in deletes if half.unchanged]
        if not deletes:
            return self._shaped.schema.empty_table()
        last, earlier = self._departing(deletes, writes)
        rows = self._held(self._keys([half.new for half in deletes]))
        found = mask_of(whole(pc.and_(*(t[self._names[0]].is_valid() for t in (rows, last)))))
        inserted = headers_named(rows[HEADERS], OLD_KEY)
        changed = np.zeros(len(rows), bool)
        for name in {name for half in deletes for name in half.unchanged} & {*rows.column_names}:
            sources = np.arange(len(rows))
            for n, half in enumerate(deletes):
                value = rows[name][n]
                # Any other value came with a later event of the new key.
                inherited = n in inserted or not value.is_valid or value.equals(earlier[name][n])
                if name in half.unchanged and inherited and not value.equals(last[name][n]):
                    sources[n], changed[n] = len(rows) + n, True
            values = pa.chunked_array([*rows[name].chunks, *last[name].chunks]).take(sources)
            index = rows.schema.get_field_index(name)
            rows = rows.set_column(index, rows.schema.field(index), values)
        return rows.filter(found & changed)

    def _departing(
        self, deletes: Sequence[Half], writes: RowsWithPositions
    ) -> tuple[pa.Table, pa.Table]:
        """For each delete, its row as it was then and as the table has it; or a row of nulls."""
        old = self._keys([half.old for half in deletes])
        held = self._held(old)
        found = last_written(
            held, writes, RowsWithPositions(old, np.array([h.position for h in deletes]))
        )
        return pa.concat_tables([held, writes.rows]).take(pa.array(found, mask=found < 0)), held

    def _held(self, keys: pa.Table) -> pa.Table:
        held = self._lookup(keys)
        nothing = RowsWithPositions(held.slice(0, 0), np.empty(0, np.int64))
        found = last_written(held, nothing, RowsWithPositions(keys, np.zeros(len(keys), np.int64)))
        return held.take(pa.array(found, mask=found < 0))

    def _keys(self, keys: Sequence[Key | None]) -> pa.Table:
        schema = pa.schema(self._shaped.schema.field(name) for name in self._names)
        columns = zip(*filter(None, keys), strict=True)
        return pa.table(
            [pa.array(c, f.type) for c, f in zip(columns, schema, strict=True)], schema=schema
        )


def _once_each(lookup: Lookup, schema: pa.Schema, keys: pa.Table) -> pa.Table:
    if not len(keys):
        return schema.empty_table()
    return lookup(keys.group_by(keys.column_names, use_threads=False).aggregate([]))


def _without(rows: pa.Table, others: pa.Table, key: Sequence[str]) -> pa.Table:
    return rows.filter(pc.invert(KeySet(others.select(key)).holds(rows)))
