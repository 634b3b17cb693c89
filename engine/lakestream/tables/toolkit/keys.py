"""Finds the rows whose key is in a given set, as `Table.lookup` must. Null equals null."""

import pyarrow as pa
import pyarrow.compute as pc


def comparable(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Unwrap an extension type such as UUID, which Arrow can neither hash nor sort."""
    if isinstance(values.type, pa.BaseExtensionType):
        return pa.chunked_array([c.storage for c in values.chunks], values.type.storage_type)
    return values


class KeySet:
    """A set of keys, given as a table of one or more columns, against which rows are tested.

    Each column's distinct values are numbered, and the numbers are combined one column at a time.
    """

    def __init__(self, keys: pa.Table) -> None:
        self._columns = {name: comparable(keys[name]) for name in keys.column_names}
        self._steps: list[tuple[str, pa.Array, pa.Array]] = []
        self._first, *others = keys.column_names
        if others:
            codes = self._codes(keys)
            for name in others:
                distinct = self._columns[name].unique()
                pairs = _pair(codes, self._columns[name], distinct)
                self._steps.append((name, distinct, pairs.unique()))
                codes = pc.index_in(pairs, self._steps[-1][2])

    def _codes(self, rows: pa.Table) -> pa.ChunkedArray:
        codes = pc.index_in(comparable(rows[self._first]), self._columns[self._first])
        for name, distinct, pairs in self._steps:
            codes = pc.index_in(_pair(codes, comparable(rows[name]), distinct), pairs)
        return codes

    def holds(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return, for each row, whether its key is in the set."""
        return self._codes(rows).is_valid()


def _pair(codes: pa.ChunkedArray, values: pa.ChunkedArray, distinct: pa.Array) -> pa.ChunkedArray:
    return pc.add(pc.multiply(codes.cast(pa.int64()), len(distinct)), pc.index_in(values, distinct))
