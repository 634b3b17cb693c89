"""Rewrites for tests that call a sink directly."""

import pyarrow as pa

from lakestream.tables.sink import Rewrite


def rewrite_of(table, *, name="retype", keep=lambda row: True, claim="rewritten", **columns):
    """Each of `columns` is a type, and a function that gives a row's new value of that column."""
    fields = [f.with_type(columns[f.name][0]) if f.name in columns else f for f in table.schema]
    added = [(n, kind) for n, (kind, _) in columns.items() if n not in table.schema.names]
    schema = pa.schema([*fields, *added])

    def convert(rows):
        kept = filter(keep, rows.to_pylist())
        changed = [row | {n: value(row) for n, (_, value) in columns.items()} for row in kept]
        return pa.Table.from_pylist(changed, schema)

    return Rewrite(name, schema, convert, claim)


def as_text(column):
    return pa.string(), lambda row: None if row[column] is None else str(row[column])


def finish(table, rewrite):
    assert any(table.rewrite(rewrite, 60) for _ in range(10))
