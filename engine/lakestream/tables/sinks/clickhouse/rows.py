"""Converts rows between the table's schema and the form that the server takes and gives."""

import pyarrow as pa

from lakestream.tables.sinks.clickhouse import types
from lakestream.tables.sinks.clickhouse.ddl import DELETED, VERSION
from lakestream.tables.toolkit.cast import as_array


def with_flag(rows: pa.Table, name: str, value: int) -> pa.Table:
    return rows.append_column(name, pa.repeat(pa.scalar(value, pa.uint8()), len(rows)))


def versioned(rows: pa.Table, deletes: pa.Table | None, version: int) -> pa.Table:
    """Add the version, and deletions as flagged rows, whose nulls become the columns' defaults."""
    parts = [with_flag(rows, DELETED, 0)]
    if deletes is not None and len(deletes):
        given = (field for field in rows.schema if field.name in deletes.column_names)
        columns = {field.name: deletes[field.name].cast(field.type) for field in given}
        parts.append(with_flag(pa.table(columns), DELETED, 1))
    both = pa.concat_tables(parts, promote_options="default")
    return both.append_column(VERSION, pa.repeat(pa.scalar(version, pa.uint64()), len(both)))


def stored(rows: pa.Table) -> pa.Table:
    arrays = [types.reshaped(as_array(c), c.type, types.stored_name) for c in rows.columns]
    return pa.table(arrays, names=[types.stored_name(name) for name in rows.column_names])


def typed(found: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast the first columns of a query's result to `schema`."""
    columns = [
        types.reshaped(as_array(column), field.type, str).cast(field.type)
        for column, field in zip(found.columns, schema, strict=False)
    ]
    return pa.Table.from_arrays(columns, schema=schema)
