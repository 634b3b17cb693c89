"""Sorts and merges rows, for sinks that write their own files. NaN sorts above every number."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.tables.toolkit.columns import OFFSET, TIMESTAMP
from lakestream.tables.toolkit.keys import comparable


class SortKey(NamedTuple):
    """One term of a sort order."""

    path: tuple[int, ...]  # the position of a column, then of its struct members
    descending: bool
    nulls_first: bool


def member(rows: pa.Table, path: Sequence[int]) -> pa.ChunkedArray:
    """Return the column or struct member that these positions lead to."""
    column = rows.column(path[0])
    return pc.struct_field(column, list(path[1:])) if path[1:] else column


def _sort_indices(rows: pa.Table, keys: Sequence[SortKey]) -> pa.Array:
    terms: list[tuple[pa.ChunkedArray, bool]] = []
    for key in keys:
        values = comparable(member(rows, key.path))
        if values.null_count:
            terms.append((values.is_null(), key.nulls_first))
        if pa.types.is_floating(values.type):
            terms.append((pc.is_nan(values), key.descending))
        terms.append((values, key.descending))
    return pc.sort_indices(
        pa.table({str(n): values for n, (values, _) in enumerate(terms)}),
        [(str(n), "descending" if down else "ascending") for n, (_, down) in enumerate(terms)],
    )


def sort_rows(rows: pa.Table, keys: Sequence[SortKey]) -> pa.Table:
    return rows.take(_sort_indices(rows, keys)) if keys else rows


def merge_sorted(runs: Sequence[Iterator[pa.Table]], keys: Sequence[SortKey]) -> Iterator[pa.Table]:
    """Merge sorted runs into one, holding little more than one piece of each in memory."""
    waiting: dict[int, pa.Table] = {}
    low = list(range(len(runs)))
    while True:
        for run in low:
            if (piece := next((p for p in runs[run] if p.num_rows), None)) is not None:
                waiting[run] = pa.concat_tables([waiting[run], piece]) if run in waiting else piece
        if not waiting:
            return
        rows = pa.concat_tables(waiting.values())
        ends = np.cumsum([piece.num_rows for piece in waiting.values()])
        order = _sort_indices(rows, keys).to_numpy().astype(np.int64)
        # Past the first row that ends a piece, that run's next piece might belong in between.
        ready = order[: np.isin(order, ends - 1).argmax() + 1]
        yield rows.take(ready)
        taken = np.bincount(np.searchsorted(ends, ready, side="right"), minlength=len(ends))
        pieces = list(zip(waiting.items(), taken, strict=True))
        low = [run for (run, piece), n in pieces if 2 * n > piece.num_rows]
        waiting = {run: piece.slice(n) for (run, piece), n in pieces if n < piece.num_rows}


def newest_rows(best: pa.Table, pieces: Iterable[pa.Table], limit: int) -> pa.Table:
    """Return the `limit` newest rows of `best` and `pieces`, in the order of `Table.newest`."""
    names = best.column_names
    keys = [SortKey((names.index(n),), True, False) for n in (TIMESTAMP, OFFSET) if n in names]
    for piece in pieces:
        rows = pa.concat_tables([best, piece])
        best = rows.take(_sort_indices(rows, keys)[:limit]) if keys else rows.slice(0, limit)
    return best
