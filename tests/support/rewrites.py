"""Rewrites, and a table to make them on, for tests that call a sink directly."""

import contextlib
import dataclasses
from unittest import mock

import pyarrow as pa

from lakestream.tables.sink import Layout, Rewrite
from lakestream.tables.sinks.pool import sink_class
from tests.support.commits import NAME, NOW, ORDERS, SOURCE, change_for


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


class Tables:
    """One table of a harness. Each load is by a new sink, as in another process."""

    def __init__(self, harness, connection, stack):
        self.type, self._read = harness.type, harness.read
        self._connection, self._stack = connection, stack
        self._version = 0
        # Each new ClickHouse sink would open twelve connections, to see that there is one server.
        stack.enter_context(mock.patch("lakestream.tables.sinks.clickhouse.server._PROBES", 1))

    def sink(self):
        return self._stack.enter_context(
            contextlib.closing(sink_class(self.type)(self._connection))
        )

    def create(self, schema=ORDERS, **layout):
        self.layout = Layout(**layout)
        return self.sink().create(NAME, schema, self.layout, "claim")

    def load(self):
        return self.sink().load(NAME, self.layout)

    def change(self, table, rows=(), deletes=None, **fields):
        self._version += 1
        change = change_for(table, rows, deletes)
        token = f"token-{self._version}"
        return dataclasses.replace(change, token=token, version=self._version, **fields)

    def commit(self, table, rows=(), deletes=None, **fields):
        table.commit(self.change(table, rows, deletes, **fields))

    def delete(self, table, *ids):
        now = {"__partition": 0, "__offset": table.offsets(SOURCE, 1)[0], "__timestamp": NOW}
        self.commit(table, deletes=[{"id": n} | now for n in ids])

    def values(self, *columns):
        rows = sorted(self._read(NAME.namespace, NAME.name), key=lambda row: row["__offset"])
        return [tuple(row[c] for c in columns) if columns[1:] else row[columns[0]] for row in rows]
