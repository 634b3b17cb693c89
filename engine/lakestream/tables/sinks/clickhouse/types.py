"""Converts types between Arrow and ClickHouse.

- A list, map or struct cannot be null in ClickHouse: a null one is stored empty.
- Text and bytes are both `String`, so a column's comment says which of its strings are bytes.
- A dot in a name means nesting, so it is stored as `%2E`, as ClickHouse's JSON type does.
"""

import json
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from lakestream.tables.sink import Path
from lakestream.tables.sinks.clickhouse.server import identifier
from lakestream.tables.toolkit.columns import kind, members

ESCAPED_DOT = "%2E"
TIMESTAMP = pa.timestamp("us", "UTC")

_LEAVES = {
    "Bool": pa.bool_(),
    **{f"Int{bits}": pa.type_for_alias(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UInt{bits}": pa.type_for_alias(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "Float32": pa.float32(),
    "Float64": pa.float64(),
    "String": pa.string(),
    "Date32": pa.date32(),
    "DateTime64(6, 'UTC')": TIMESTAMP,
}
_NAMES = {arrow: name for name, arrow in _LEAVES.items()} | {pa.binary(): "String"}
_BYTES = "bytes"

_LEAF = re.compile(r"Decimal\((\d+), (\d+)\)|DateTime64\(6(?:, '[^']*')?\)|\w+")
_OPENING = re.compile(r"(Nullable|LowCardinality|Array|Map|Tuple)\(\s*")
_MEMBER = re.compile(r"(?:`((?:[^`\\]|\\.)*)`|(\w+)) ", re.DOTALL)
_AFTER = re.compile(r",\s*|\)")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "0": "\0"}


def stored_name(name: str) -> str:
    return name.replace(".", ESCAPED_DOT)


def field_name(stored: str) -> str:
    return stored.replace(ESCAPED_DOT, ".")


def quoted(name: str) -> str:
    return identifier(stored_name(name))


def declaration(field: pa.Field) -> str:
    type_ = field.type
    match kind(type_):
        case "struct":
            return f"Tuple({', '.join(f'{quoted(m.name)} {declaration(m)}' for m in type_)})"
        case "list":
            return f"Array({declaration(type_.value_field)})"
        case "map":
            return f"Map({declaration(type_.key_field)}, {declaration(type_.item_field)})"
    decimal = pa.types.is_decimal(type_)
    name = f"Decimal({type_.precision}, {type_.scale})" if decimal else _NAMES[type_]
    return f"Nullable({name})" if field.nullable else name


def comment(type_: pa.DataType) -> str:
    """Return the column comment that says which of a type's strings are bytes."""
    paths = list(_bytes_paths(type_, ()))
    if not paths:
        return ""
    return _BYTES if paths == [()] else f"{_BYTES} {json.dumps(paths)}"


def _bytes_paths(type_: pa.DataType, path: Path) -> Iterator[Path]:
    if type_ == pa.binary():
        yield path
    if kind(type_) == "map":
        yield from _bytes_paths(type_.key_type, (*path, "key"))
    for member in members(type_):
        yield from _bytes_paths(member.type, (*path, member.name))


def parse(name: str, declared: str, comment: str) -> pa.Field | None:
    """Convert a column to an Arrow field, or to None if this sink never declares its type."""
    paths: set[Path] = {()} if comment == _BYTES else set()
    try:
        if comment.startswith(f"{_BYTES} [["):
            paths = set(map(tuple, json.loads(comment.removeprefix(_BYTES))))
        field, end = _parse(field_name(name), declared, 0, (), paths)
    except (LookupError, TypeError, ValueError):
        return None
    return field if end == len(declared) else None


def _parse(name: str, text: str, at: int, path: Path, binary: set[Path]) -> tuple[pa.Field, int]:
    opening = _OPENING.match(text, at)
    if opening is None:
        leaf = _match(_LEAF, text, at)
        if leaf[1]:
            type_ = pa.decimal128(int(leaf[1]), int(leaf[2]))
        elif leaf[0] == "String" and path in binary:
            type_ = pa.binary()
        else:
            type_ = TIMESTAMP if leaf[0].startswith("DateTime64(") else _LEAVES[leaf[0]]
        return pa.field(name, type_, nullable=False), leaf.end()

    form, at = opening[1], opening.end()
    parts: list[pa.Field] = []
    while True:
        member = {"Array": "element", "Map": "value" if parts else "key"}.get(form)
        if form == "Tuple":
            named = _match(_MEMBER, text, at)
            member, at = field_name(named[2] or _unescaped(named[1])), named.end()
        below = path if member is None else (*path, member)
        part, at = _parse(member or name, text, at, below, binary)
        parts.append(part)
        after = _match(_AFTER, text, at)
        at = after.end()
        if after[0] == ")":
            break
    match form:
        case "Tuple":
            return pa.field(name, pa.struct(parts)), at
        case "Array":
            return pa.field(name, pa.list_(parts[0])), at
        case "Map":
            return pa.field(name, pa.map_(*parts)), at
    return parts[0].with_nullable(parts[0].nullable or form == "Nullable"), at


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    found = pattern.match(text, at)
    if found is None:
        raise ValueError(text)
    return found


def _unescaped(name: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), name, flags=re.DOTALL)


def reshaped(array: pa.Array, type_: pa.DataType, naming: Callable[[str], str]) -> pa.Array:
    """Cast to `type_`, matching members by position, and emptying what lies under a null."""
    mask = array.is_null() if array.null_count else None
    match kind(type_):
        case "struct":
            pairs = zip(array.flatten(), type_, strict=True)
            children = [reshaped(child, member.type, naming) for child, member in pairs]
            return pa.StructArray.from_arrays(children, [naming(member.name) for member in type_])
        case "list" | "map":
            is_map = kind(type_) == "map"
            entry = pa.struct([type_.key_field, type_.item_field]) if is_map else type_.value_type
            bounds = pa.concat_arrays([array.offsets])
            lists = pa.ListArray.from_arrays(bounds, array.values, mask=mask)
            sizes = lists.value_lengths().fill_null(0).to_numpy()
            offsets = pa.array(np.append(0, np.cumsum(sizes)), pa.int32())
            entries = reshaped(lists.flatten(), entry, naming)
            if is_map:
                return pa.MapArray.from_arrays(offsets, *entries.flatten())
            return pa.ListArray.from_arrays(offsets, entries)
    return array.cast(type_)
