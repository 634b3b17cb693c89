"""Reads a Delta table one file at a time, from any position.

The scan of delta-rs cannot be resumed, and fails on a file that lacks a member of a map's values.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lakestream.tables.sinks.delta.schema import physical_name
from lakestream.tables.sinks.delta.storage import TableStorage
from lakestream.tables.toolkit.cast import as_array
from lakestream.tables.toolkit.columns import kind, members, plain_schema, with_members


class File(NamedTuple):
    """A data file of the table."""

    path: str
    partition: dict[str, Any]  # Arrow scalars, by column
    live: pa.BooleanArray | None  # from its deletion vector


class FileReader:
    """Lists the data files of one version in a fixed order, and reads their live rows."""

    def __init__(self, handle: deltalake.DeltaTable, storage: TableStorage) -> None:
        self._storage = storage
        self._schema = pa.schema(handle.schema().to_arrow())
        adds = pa.table(handle.get_add_actions(flatten=True)).sort_by("path")
        names = handle.metadata().partition_columns
        vectors = _deletion_vectors(handle)
        self.files = [
            File(
                path,
                {name: adds[f"partition.{name}"][n] for name in names},
                vectors.get(path.rpartition("/")[2]),
            )
            for n, path in enumerate(map(unquote, adds["path"].to_pylist()))
        ]

    @property
    def digest(self) -> str:
        """Changes whenever the rows or their columns do."""
        digest = hashlib.sha256(self._schema.serialize())
        for file in self.files:
            digest.update(f"{file.path}\n{file.live and file.live.false_count}\n".encode())
        return digest.hexdigest()[:32]

    def rows(self, columns: Sequence[str], piece_bytes: int) -> Iterator[pa.Table]:
        for file in self.files:
            yield from (rows for _, rows in self.rows_from(file, 0, piece_bytes, columns))

    def rows_from(
        self, file: File, start: int, piece_bytes: int, columns: Sequence[str] = ()
    ) -> Iterator[tuple[int, pa.Table]]:
        """Yield a file's live rows from a position on, each piece after the position of its end."""
        fields = [self._schema.field(name) for name in columns or self._schema.names]
        schema = plain_schema(pa.schema(fields))
        with self._storage.open_file(file.path) as source:
            parquet = pq.ParquetFile(source, pre_buffer=False, coerce_int96_timestamp_unit="us")
            stored = _renamed(pa.struct(parquet.schema_arrow), pa.struct(self._schema))
            for end, batch in _batches(parquet, stored, schema.names, start, piece_bytes):
                arrays = [_column(batch, field, stored, file) for field in schema]
                rows = pa.Table.from_arrays(arrays, schema=schema)
                if file.live is not None:
                    mask = np.ones(len(rows), bool)  # A vector may end at its last deleted row.
                    known = file.live.slice(end - len(rows), len(rows))
                    mask[: len(known)] = known.to_numpy(zero_copy_only=False)
                    rows = rows.filter(mask)
                yield end, rows


def widened(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast rows to a schema whose types are wider, and that may have more columns and members."""
    row = as_array(rows.to_struct_array())
    return pa.Table.from_struct_array(_conformed(row, row.type, pa.struct(plain_schema(schema))))


def renamed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give columns and members the names that stand in their places in `schema`."""
    arrays = [
        _conformed(as_array(c), f.type, f.type) for c, f in zip(rows.columns, schema, strict=True)
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def _deletion_vectors(handle: deltalake.DeltaTable) -> dict[str, pa.BooleanArray]:
    """Return which rows are live, by the name of each file that has deleted ones."""
    if "deletionVectors" not in (handle.protocol().reader_features or ()):
        return {}
    return {
        unquote(path.as_py()).rpartition("/")[2]: live.values
        for batch in map(pa.record_batch, handle.deletion_vectors())
        for path, live in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }


def _batches(
    parquet: pq.ParquetFile, stored: pa.StructType, names: list[str], start: int, piece_bytes: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield those of the named columns that the file has, or else its first, to count rows by."""
    read = [n for n, field in enumerate(stored) if field.name in names] or [0]
    ends = [0, *itertools.accumulate(_leaf_count(field.type) for field in stored)]
    leaves = [leaf for n in read for leaf in range(ends[n], ends[n + 1])]
    at = 0
    for n in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(n)
        if at + group.num_rows <= start:
            at += group.num_rows
            continue
        size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        count = max(1, piece_bytes // max(size // max(1, group.num_rows), 8 * len(leaves)))
        for batch in parquet.reader.iter_batches(count, [n], leaves, use_threads=False):
            skip, at = max(0, start - at), at + batch.num_rows
            if at > start:
                yield at, batch.rename_columns([stored[n].name for n in read]).slice(skip)


def _leaf_count(type_: pa.DataType) -> int:
    keys = _leaf_count(type_.key_type) if kind(type_) == "map" else 0
    return keys + sum(_leaf_count(m.type) for m in members(type_)) if kind(type_) else 1


def _column(batch: pa.RecordBatch, field: pa.Field, stored: pa.StructType, file: File) -> pa.Array:
    if field.name in file.partition:
        return pa.repeat(file.partition[field.name].cast(field.type), batch.num_rows)
    if field.name not in batch.schema.names:
        return pa.nulls(batch.num_rows, field.type)
    return _conformed(batch[field.name], stored.field(field.name).type, field.type)


def _conformed(values: pa.Array, stored: pa.DataType, wanted: pa.DataType) -> pa.Array:
    """Cast values whose members are named as in `stored`. A member that they lack is null."""
    if values.type == stored == wanted or kind(wanted) is None:
        return values.cast(wanted)
    mask = values.is_null() if values.null_count else None
    if kind(wanted) == "struct":
        children = [
            _conformed(values.field(n), stored[n].type, member.type)
            if (n := stored.get_field_index(member.name)) >= 0
            else pa.nulls(len(values), member.type)
            for member in wanted
        ]
        return pa.StructArray.from_arrays(children, fields=list(wanted), mask=mask)
    offsets = pa.concat_arrays([values.offsets]).cast(pa.int32())
    if kind(wanted) == "list":
        items = _conformed(values.values, stored.value_type, wanted.value_type)
        return pa.ListArray.from_arrays(offsets, items, wanted, mask=mask)
    items = _conformed(values.items, stored.item_type, wanted.item_type)
    return pa.MapArray.from_arrays(
        offsets, values.keys.cast(wanted.key_type), items, wanted, mask=mask
    )


def _renamed(stored: pa.DataType, table: pa.DataType) -> pa.DataType:
    """Give a file's fields the table's names, which may be mapped, or differ in case."""
    if kind(stored) is None or kind(stored) != kind(table):
        return stored
    known = {physical_name(member).lower(): member for member in members(table)}
    known |= {physical_name(member): member for member in members(table)}
    fields = []
    for member in members(stored):
        own = known.get(member.name) or known.get(member.name.lower())
        fields.append(pa.field(own.name, _renamed(member.type, own.type)) if own else member)
    return with_members(stored, fields)
