"""The metadata columns that every table has, and helpers for walking nested Arrow types."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from lakestream.schemas.columns import names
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
METADATA_NAMES = frozenset(METADATA.names)
POSITION = (PARTITION, OFFSET, TIMESTAMP)  # These identify the record that a row came from.
DEAD_LETTERS = pa.schema([*METADATA, ("payload", pa.binary()), ("failure_reason", pa.string())])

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


def leaves(type_: pa.DataType) -> Iterator[pa.DataType]:
    """Yield the primitive types within a type, except those of map keys."""
    if kind(type_) is None:
        yield type_
    for member in members(type_):
        yield from leaves(member.type)


def stored(type_: pa.DataType, sink: Sink) -> pa.DataType:
    """Return the sink's type for a new column. Members are nullable, as a parent may be null."""
    return _mapped(type_, sink.stored_type, relax=True)


def stored_schema(schema: pa.Schema, sink: Sink) -> pa.Schema:
    return pa.schema([pa.field(f.name, stored(f.type, sink), f.nullable) for f in schema])


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Return a schema without the large types, view types and metadata that readers add."""
    return pa.schema(
        pa.field(f.name, _mapped(f.type, lambda leaf: _PLAIN.get(leaf, leaf), False), f.nullable)
        for f in schema
    )


def dotted(path: Path) -> str:
    """Format a path for an error message."""
    return repr(".".join(path)[:200])


def _mapped(
    type_: pa.DataType, leaf: Callable[[pa.DataType], pa.DataType], relax: bool
) -> pa.DataType:
    if kind(type_) is None:
        return leaf(type_)
    fields = [
        pa.field(member.name, _mapped(member.type, leaf, relax), relax or member.nullable)
        for member in members(type_)
    ]
    if kind(type_) == "map":
        return pa.map_(_mapped(type_.key_type, leaf, relax), fields[0])
    return with_members(type_, fields)
