"""Reduces a keyed block to the last change of each key, and fills in Debezium's placeholders.

Changes are ordered by rank: twice the record's position for a deletion, and one more for a write.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lakestream.schemas.columns.decoded import Positions
from lakestream.tables.prepare.placeholders import with_values_of
from lakestream.tables.prepare.write_modes import BlockRows
from lakestream.tables.toolkit.cast import as_array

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
    """Gives a row its previous value wherever it had a placeholder, with what is rescued of it.

    A record that both deletes and writes moves a row to another key, and the value moves with it.
    """
    stored, origins = origins_of(writes, deletes, key, lookup, moves)
    if not origins:
        return writes.rows
    return with_values_of(writes.rows, pa.concat_tables([stored, writes.rows]), origins)


def origins_of(
    writes: BlockRows,
    deletes: BlockRows | None,
    key: Sequence[str],
    lookup: Lookup,
    moves: Sequence[MovedWrites] = (),
) -> tuple[pa.Table, dict[str, Positions]]:
    """Returns some of the table's rows and, by column, the row that has each placeholder's value.

    Rows are numbered through those of the table and then `writes`; -1 stands for none.
    """
    rows = writes.rows
    marked = writes.placeholders()
    if not marked:
        return rows.slice(0, 0), {}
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
    origins = {}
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
        origins[name] = np.where(marks & ~unknown, sources, -1)
    return stored, origins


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
