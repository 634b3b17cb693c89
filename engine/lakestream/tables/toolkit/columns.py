"""The metadata columns that every table has, and helpers for walking nested Arrow types."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns import names
from lakestream.schemas.columns.decoded import Positions
from lakestream.tables.sink import Path, Sink

PARTITION = "__partition"
OFFSET = "__offset"
TIMESTAMP = "__timestamp"
KEY = "__key"
HEADERS = "__headers"
RESCUED = names.RESCUED

METADATA = pa.schema(
    [
        pa.field(PARTITION, pa.int32(), nullable=False),
        pa.field(OFFSET, pa.int64(), nullable=False),
        pa.field(TIMESTAMP, pa.timestamp("us", "UTC"), nullable=False),
        pa.field(KEY, pa.binary()),
        pa.field(HEADERS, pa.list_(pa.struct([("name", pa.string()), ("value", pa.binary())]))),
    ]
)
RESCUED_FIELD = pa.field(RESCUED, pa.string())
METADATA_NAMES = frozenset([*METADATA.names, RESCUED])
POSITION = (PARTITION, OFFSET, TIMESTAMP)  # These identify the record that a row came from.
DEAD_LETTERS = pa.schema([*METADATA, ("payload", pa.binary()), ("failure_reason", pa.string())])

Names = tuple[
    str, ...
]  # The fields that lead to a value. Unlike in a `Path`, lists and maps add none.

_PLAIN = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}


def kind(type_: pa.DataType) -> str | None:
    """Return "struct", "list" or "map" for a nested type, and None for a primitive one."""
    if pa.types.is_struct(type_):
        return "struct"
    if pa.types.is_map(type_):
        return "map"
    return "list" if pa.types.is_list(type_) or pa.types.is_large_list(type_) else None


def members(type_: pa.DataType) -> list[pa.Field]:
    """Return a type's members under the names that a `Path` uses. A map's key is left out."""
    match kind(type_):
        case "struct":
            return list(type_)
        case "map":
            return [type_.item_field.with_name("value")]
        case "list":
            return [type_.value_field.with_name("element")]
    return []


def with_members(type_: pa.DataType, fields: list[pa.Field]) -> pa.DataType:
    """Return a nested type of the same kind with other members: the inverse of `members`."""
    match kind(type_):
        case "struct":
            return pa.struct(fields)
        case "map":
            return pa.map_(type_.key_type, fields[0])
    return pa.list_(fields[0])


def names_below(at: Names, parent: pa.DataType | None, member: pa.Field) -> Names:
    """Return the names of a member of the field `at`. A column has no parent."""
    is_named = parent is None or kind(parent) == "struct"
    return (*at, names.field_name(member.name)) if is_named else at


def values_at(rows: pa.Table, path: Path) -> pa.ChunkedArray:
    """Return all the values that rows have at a path."""
    values = rows[path[0]]
    for name in path[1:]:
        if kind(values.type) == "map":
            entries = values.cast(pa.list_(values.type.field(0)))
            values = pc.struct_field(pc.list_flatten(entries), [1])
        elif kind(values.type) == "list":
            values = pc.list_flatten(values)
        else:
            values = pc.struct_field(values, [name])
    return values


def with_type_at(schema: pa.Schema, path: Path, type_: pa.DataType) -> pa.Schema:
    def changed(fields: list[pa.Field], path: Path) -> list[pa.Field]:
        index = [field.name for field in fields].index(path[0])
        old = fields[index].type
        new = with_members(old, changed(members(old), path[1:])) if path[1:] else type_
        return [*fields[:index], fields[index].with_type(new), *fields[index + 1 :]]

    return pa.schema(changed(list(schema), path))


def type_at(fields: list[pa.Field], path: Path) -> pa.DataType:
    type_ = next(field.type for field in fields if field.name == path[0])
    return type_at(members(type_), path[1:]) if path[1:] else type_


def all_rows(rows: pa.Table) -> Positions:
    return np.arange(len(rows), dtype=np.int64)


def leaves(type_: pa.DataType) -> Iterator[pa.DataType]:
    """Yield the primitive types within a type, except those of map keys."""
    if kind(type_) is None:
        yield type_
    for member in members(type_):
        yield from leaves(member.type)


def stored(type_: pa.DataType, sink: Sink) -> pa.DataType:
    """Return the sink's type for a new column. Members are nullable, as a parent may be null."""
    return mapped(type_, sink.stored_type, relax=True)


def stored_schema(schema: pa.Schema, sink: Sink) -> pa.Schema:
    return pa.schema([pa.field(f.name, stored(f.type, sink), f.nullable) for f in schema])


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Return a schema without the large types, view types and metadata that readers add."""
    return pa.schema(
        pa.field(f.name, mapped(f.type, lambda leaf: _PLAIN.get(leaf, leaf), False), f.nullable)
        for f in schema
    )


def dotted(path: Path) -> str:
    """Format a path for an error message."""
    return repr(".".join(path)[:200])


def mapped(
    type_: pa.DataType, leaf: Callable[[pa.DataType], pa.DataType], relax: bool = True
) -> pa.DataType:
    """Return a type with other primitive types. With `relax`, its members are all nullable."""
    if kind(type_) is None:
        return leaf(type_)
    fields = [
        pa.field(member.name, mapped(member.type, leaf, relax), relax or member.nullable)
        for member in members(type_)
    ]
    if kind(type_) == "map":
        return pa.map_(mapped(type_.key_type, leaf, relax), fields[0])
    return with_members(type_, fields)
