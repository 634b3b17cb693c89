"""Hides what PostgreSQL and SQLite spell differently. Nothing here costs a round trip per row."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from cachetools import cached
from sqlalchemy.dialects import postgresql, sqlite

_T = TypeVar("_T")
NOW_MS = {
    "postgresql": "(extract(epoch FROM clock_timestamp()) * 1000)::bigint",
    "sqlite": "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
}


def is_postgresql(connection: sa.Connection) -> bool:
    return connection.dialect.name == "postgresql"


def state_of(error: sa.exc.DBAPIError) -> str | None:
    """PostgreSQL's SQLSTATE for the error."""
    return getattr(error.orig, "sqlstate", None)


def now(connection: sa.Connection) -> sa.ColumnElement[int]:
    """The database's clock in milliseconds, as an expression."""
    return sa.literal_column(NOW_MS[connection.dialect.name], sa.BigInteger)


def now_ms(connection: sa.Connection) -> int:
    query = f"SELECT {NOW_MS[connection.dialect.name]}"
    return int(connection.exec_driver_sql(query).scalar_one())


def insert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if is_postgresql(connection) else sqlite.insert(table)


def among(
    connection: sa.Connection, column: sa.ColumnElement[Any], values: Collection[Any]
) -> sa.ColumnElement[bool]:
    """`column IN values` with one parameter, however many integers or strings there are."""
    kind = postgresql.ARRAY(column.type) if is_postgresql(connection) else sa.JSON()
    parameter = sa.bindparam(None, list(values), type_=kind)
    if is_postgresql(connection):
        return column == sa.any_(parameter)
    return column.in_(sa.select(sa.func.json_each(parameter).table_valued("value").c.value))


def built_once(build: Callable[[sa.Connection], _T]) -> Callable[[sa.Connection], _T]:
    """Caches a statement per dialect. On hot paths, building one costs more than running it."""
    return cached({}, key=lambda connection: connection.dialect.name)(build)


def put_rows(
    connection: sa.Connection,
    table: sa.Table,
    columns: tuple[str, ...],
    rows: Sequence[Sequence[Any]],
    *,
    replace: bool = False,
) -> None:
    """Inserts the rows; with `replace`, one whose primary key exists overwrites those columns."""
    if not rows:
        return
    statement = _put_statement(connection.dialect.name, table, columns, replace)
    if is_postgresql(connection):
        connection.exec_driver_sql(statement, tuple(map(list, zip(*rows, strict=True))))
    else:
        connection.exec_driver_sql(statement, [tuple(row) for row in rows])


@functools.cache
def _put_statement(dialect: str, table: sa.Table, columns: tuple[str, ...], replace: bool) -> str:
    if dialect == "postgresql":
        compiler = postgresql.dialect()  # type: ignore[no-untyped-call]
        arrays = (f"%b::{table.c[name].type.compile(compiler)}[]" for name in columns)
        source = f"SELECT * FROM unnest({', '.join(arrays)})"
    else:
        source = f"VALUES ({', '.join('?' * len(columns))})"
    statement = f"INSERT INTO {table.name} ({', '.join(columns)}) {source}"
    if replace:
        keys = [column.name for column in table.primary_key]
        updates = (f"{name} = excluded.{name}" for name in columns if name not in keys)
        statement += f" ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {', '.join(updates)}"
    return statement
