"""Reduces a keyed block to the last change of each key, and fills in Debezium's placeholders.

Changes are ordered by rank: twice the record's position for a deletion, and one more for a write.
"""

import base64
import hashlib
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.decoded import Positions
from lakestream.tables.prepare.write_modes import BlockRows
from lakestream.tables.toolkit.cast import Mask, as_array, mask_of
from lakestream.tables.toolkit.columns import METADATA_NAMES, kind

# The placeholder: what Debezium sends for an unchanged value that the source's log left out.
UNCHANGED = b"__debezium_unavailable_value"
_AS_UUID = str(uuid.UUID(bytes=hashlib.md5(UNCHANGED, usedforsecurity=False).digest(), version=3))
_AS_TEXT = pa.array(
    [UNCHANGED, base64.b64encode(UNCHANGED), b'{"%s":"%s"}' % (UNCHANGED, UNCHANGED)]
)
_IN_TABLE = -(2**62)  # The rank of what the table holds, before that of any position.

# Gives the table's rows that equal one of these in their columns, and maybe others.
Lookup = Callable[[pa.Table], pa.Table]


class MovedWrites(NamedTuple):
    """Writes whose row was under another key, where its previous values are to be found."""

    positions: Positions
    origins: BlockRows  # For each: that key, and the position before which to look.

    def among(self, positions: Positions) -> "MovedWrites":
        chosen = np.isin(self.positions, positions)
        return MovedWrites(self.positions[chosen], self.origins.part(chosen))


def last_changes(
    writes: BlockRows, deletes: BlockRows | None, key: Sequence[str]
) -> tuple[pa.Table, pa.Table | None]:
    """Returns the rows and deletions that no later record of the same key replaces."""
    parts = [writes, deletes] if deletes else [writes]
    groups = groups_of([part.rows for part in parts], key)
    ranks = np.concatenate([part.positions * 2 + (part is writes) for part in parts])
    best = np.full(len(groups), _IN_TABLE)
    np.maximum.at(best, groups, ranks)
    last, count = best[groups] == ranks, len(writes.positions)
    rows = writes.rows if last[:count].all() else writes.rows.filter(last[:count])
    return rows, deletes.rows.filter(last[count:]) if deletes and last[count:].any() else None


def keep_unchanged(
    writes: BlockRows,
    deletes: BlockRows | None,
    key: Sequence[str],
    lookup: Lookup,
    moves: Sequence[MovedWrites] = (),
) -> pa.Table:
    """Replaces each placeholder with the row's previous value, or with null if it has none.

    A record that both deletes and writes moves a row to another key, and the value moves with it.
    """
    rows = writes.rows
    marked = placeholders_in(rows, key)
    if not marked:
        return rows
    deletes = deletes or BlockRows(rows.slice(0, 0), writes.positions[:0])
    _, moved, left = np.intersect1d(writes.positions, deletes.positions, return_indices=True)
    in_need = np.logical_or.reduce(list(marked.values()))
    needy = rows.select(key).filter(in_need)
    vacated = deletes.rows.select(key).take(left).cast(needy.schema)
    stored = lookup(pa.concat_tables([needy, vacated]))
    moves = [each.among(writes.positions[in_need]) for each in moves]
    moves = [each for each in moves if len(each.positions)]
    stored = pa.concat_tables([stored, *(lookup(each.origins.rows) for each in moves)])

    # Row versions are numbered: those in the table, those written, the deletions, and "none".
    groups = groups_of([stored, rows, deletes.rows], key)
    ranks = _ranks(stored, writes, deletes)
    order = np.lexsort((ranks, groups))
    first, last, none = len(stored), len(stored) + len(rows), len(groups)
    previous = np.full(none, none)
    previous[order[1:]] = np.where(groups[order[1:]] == groups[order[:-1]], order[:-1], none)
    previous[first + moved] = previous[last + left]
    for each in moves:
        found = last_written(stored, writes, each.origins)
        places = first + np.searchsorted(writes.positions, each.positions)
        previous[places[found >= 0]] = found[found >= 0]
    for name, marks in marked.items():
        sources = np.arange(none + 1)
        sources[first:last][marks] = previous[first:last][marks]
        for _ in range(none.bit_length()):
            if np.array_equal(further := sources[sources], sources):
                break
            sources = further
        sources = sources[first:last]
        # Moves can form a circle, in which no row has a value.
        unknown = (sources >= last) | np.isin(sources, first + np.flatnonzero(marks))
        values = pa.chunked_array([*stored[name].chunks, *rows[name].chunks])
        index = rows.schema.get_field_index(name)
        filled = values.take(pa.array(sources, mask=unknown))
        rows = rows.set_column(index, rows.schema.field(index), filled)
    return rows


def last_written(stored: pa.Table, writes: BlockRows, keys: BlockRows) -> Positions:
    """Finds each key's last row before the key's position, whether deleted since or not.

    Rows are numbered through `stored` and then `writes`; -1 stands for none.
    """
    groups = groups_of([stored, writes.rows, keys.rows], keys.rows.column_names)
    ranks = _ranks(stored, writes, keys)
    order, count = np.lexsort((ranks, groups)), len(stored) + len(writes.positions)
    nearest = np.empty_like(order)
    nearest[order] = order[np.maximum.accumulate(np.where(order < count, np.arange(len(order)), 0))]
    found = nearest[count:]
    return np.where((found < count) & (groups[found] == groups[count:]), found, -1)


def placeholders_in(rows: pa.Table, key: Sequence[str]) -> dict[str, Mask]:
    """Returns, for each column that has a placeholder, the rows that have it."""
    return {
        name: marks
        for name in rows.column_names
        if name not in key and name not in METADATA_NAMES
        if (marks := _placeholders(as_array(rows[name]))).any()
    }


def groups_of(tables: Sequence[pa.Table], key: Sequence[str]) -> Positions:
    """Numbers the rows of all the tables, so that equal keys share a number below the count."""
    groups = np.zeros(sum(map(len, tables)), np.int64)
    for index, name in enumerate(key):
        chunks = [chunk for table in tables for chunk in table[name].chunks]
        codes = _codes(as_array(pa.chunked_array(chunks, tables[-1][name].type)))
        groups = _codes(pa.array(groups * len(groups) + codes)) if index else codes
    return groups


def _ranks(stored: pa.Table, writes: BlockRows, deletes: BlockRows) -> Positions:
    in_table = np.full(len(stored), _IN_TABLE)
    return np.concatenate([in_table, writes.positions * 2 + 1, deletes.positions * 2])


def _codes(values: pa.Array) -> Positions:
    return np.asarray(values.dictionary_encode("encode").indices.to_numpy(), np.int64)


def _placeholders(column: pa.Array) -> Mask:
    marks = np.zeros(len(column), bool)
    if column.type in (pa.string(), pa.binary()):
        sizes = pc.binary_length(column)
        if pc.any(pc.is_in(sizes, pc.binary_length(_AS_TEXT))).as_py():
            return mask_of(pc.is_in(column.view(pa.binary()), _AS_TEXT))
    elif kind(column.type) in ("list", "map"):
        bounds = column.offsets.to_numpy()
        items = column.values.field(0) if kind(column.type) == "map" else column.values
        sizes = np.diff(bounds) * mask_of(column.is_valid())
        if items.type == pa.date32():
            items = items.view(pa.int32())
        if pa.types.is_integer(items.type):
            rows = np.flatnonzero(sizes == len(UNCHANGED))
            for index, byte in enumerate(UNCHANGED):
                rows = rows[mask_of(pc.equal(items.take(bounds[rows] + index), byte))]
            marks[rows] = True
        elif items.type in (pa.string(), pa.binary()):
            rows = np.flatnonzero(sizes == 1)
            only = items.take(bounds[rows])
            as_uuid = mask_of(pc.equal(only.view(pa.binary()), _AS_UUID.encode()))
            marks[rows] = _placeholders(only) | as_uuid
    return marks
