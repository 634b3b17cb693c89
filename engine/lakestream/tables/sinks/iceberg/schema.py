"""Converts schemas between Arrow and Iceberg, and projects old files onto the current schema.

Fields are matched by id, never by a dotted name: a user's column may itself hold a dot.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyiceberg import types
from pyiceberg.schema import Schema
from pyiceberg.types import IcebergType, ListType, MapType, NestedField, StructType

from lakestream.tables.sink import DropColumn, Path, RenameColumn, Step, TableUnusable
from lakestream.tables.toolkit import columns

_TO_ARROW: dict[IcebergType, pa.DataType] = {
    types.BooleanType(): pa.bool_(),
    types.IntegerType(): pa.int32(),
    types.LongType(): pa.int64(),
    types.FloatType(): pa.float32(),
    types.DoubleType(): pa.float64(),
    types.DateType(): pa.date32(),
    types.TimeType(): pa.time64("us"),
    types.TimestampType(): pa.timestamp("us"),
    types.TimestamptzType(): pa.timestamp("us", "UTC"),
    types.StringType(): pa.string(),
    types.BinaryType(): pa.binary(),
    types.UUIDType(): pa.uuid(),
}


def to_arrow(schema: Schema, *, ids: bool = False) -> pa.Schema:
    """Convert a schema to Arrow. With `ids`, fields carry their ids, as a Parquet file needs."""
    return pa.schema([_arrow_field(field, ids) for field in schema.fields])


def _arrow_field(field: NestedField, ids: bool, name: str | None = None) -> pa.Field:
    metadata = {"PARQUET:field_id": str(field.field_id)} if ids else None
    return pa.field(name or field.name, arrow_type(field.field_type, ids), field.optional, metadata)


def arrow_type(kind: IcebergType, ids: bool = False) -> pa.DataType:
    if isinstance(kind, StructType):
        return pa.struct([_arrow_field(field, ids) for field in kind.fields])
    if isinstance(kind, ListType):
        return pa.list_(_arrow_field(kind.element_field, ids, "element" if ids else "item"))
    if isinstance(kind, MapType):
        return pa.map_(_arrow_field(kind.key_field, ids), _arrow_field(kind.value_field, ids))
    if isinstance(kind, types.DecimalType):
        return pa.decimal128(kind.precision, kind.scale)
    if isinstance(kind, types.FixedType):
        return pa.binary(len(kind))
    if kind not in _TO_ARROW:
        raise TableUnusable(f"the table has a column of type {kind}, which cannot be written")
    return _TO_ARROW[kind]


def _primitive(kind: pa.DataType, path: Path) -> IcebergType:
    if pa.types.is_decimal(kind):
        return types.DecimalType(kind.precision, kind.scale)
    if pa.types.is_fixed_size_binary(kind):
        return types.FixedType(kind.byte_width)
    for iceberg, arrow in _TO_ARROW.items():
        if arrow == kind:
            return iceberg
    raise TableUnusable(f"Iceberg has no type for column {'.'.join(path)!r}, which is {kind}")


def _members(kind: IcebergType | None) -> Mapping[str, NestedField]:
    if isinstance(kind, StructType):
        return {field.name: field for field in kind.fields}
    if isinstance(kind, ListType):
        return {"element": kind.element_field}
    if isinstance(kind, MapType):
        return {"key": kind.key_field, "value": kind.value_field}
    return {}


def leaf_count(kind: IcebergType) -> int:
    """Return how many Parquet columns a value of this type takes."""
    if kind.is_primitive:
        return 1
    return sum(leaf_count(member.field_type) for member in _members(kind).values())


class _FieldIds:
    """Gives each field of a new schema the id it had in the old one, or an unused id."""

    def __init__(self, unused: Iterator[int], steps: Sequence[Step]) -> None:
        self._unused = unused
        self._gone = {s.path for s in steps if isinstance(s, DropColumn | RenameColumn)}
        self._renamed = {
            (*s.path[:-1], s.name): s.path[-1] for s in steps if isinstance(s, RenameColumn)
        }

    def fields(
        self, wanted: Sequence[pa.Field], parent: IcebergType | None, path: Path
    ) -> list[NestedField]:
        members, fields = _members(parent), []
        for field in wanted:
            at = (*path, field.name)
            name = self._renamed.get(at, None if at in self._gone else field.name)
            old = None if name is None else members.get(name)
            fields.append(
                NestedField(
                    old.field_id if old else next(self._unused),
                    field.name,
                    self._type(field.type, old, (*path, old.name) if old else at),
                    required=not field.nullable,
                    doc=old.doc if old else None,
                )
            )
        return fields

    def _type(self, kind: pa.DataType, old: NestedField | None, path: Path) -> IcebergType:
        was = old.field_type if old else None
        if pa.types.is_struct(kind):
            return StructType(*self.fields(list(kind), was, path))
        if pa.types.is_map(kind):
            entry = [kind.key_field.with_name("key"), kind.item_field.with_name("value")]
            key, value = self.fields(entry, was, path)
            return MapType(
                key.field_id, key.field_type, value.field_id, value.field_type, value.required
            )
        if pa.types.is_list(kind):
            (element,) = self.fields([kind.value_field.with_name("element")], was, path)
            return ListType(element.field_id, element.field_type, element.required)
        return _primitive(kind, path)


def to_iceberg(
    wanted: pa.Schema,
    key: Sequence[str],
    old: Schema | None = None,
    last_id: int = 0,
    steps: Sequence[Step] = (),
) -> Schema:
    """Convert a schema to Iceberg. Fields keep their ids from `old`, which `steps` lead from."""
    field_ids = _FieldIds(itertools.count(last_id + 1), steps)
    fields = field_ids.fields(list(wanted), old.as_struct() if old else None, ())
    kept = old.identifier_field_ids if old and not key else ()
    identifiers = [field for field in fields if field.name in key or field.field_id in kept]
    # Iceberg lets only required fields of exact types identify a row.
    valid = all(
        f.required and f.field_type.is_primitive and not is_floating(f) for f in identifiers
    )
    ids = [field.field_id for field in identifiers] if valid else []
    try:
        return Schema(*fields, identifier_field_ids=ids)
    except ValueError as error:  # A column "a.b" beside a struct "a" with a member "b".
        raise TableUnusable(f"Iceberg cannot hold these columns: {error}") from None


def retyped(wanted: pa.Schema, key: Sequence[str], old: Schema, last_id: int) -> Schema:
    """Convert the schema of a rewrite. A field whose type changes gets a new id."""
    changed = _changed(pa.struct(to_arrow(old)), pa.struct(wanted), ())
    key = key or [f.name for f in old.fields if f.field_id in old.identifier_field_ids]
    return to_iceberg(wanted, key, old, last_id, [DropColumn(path) for path in changed])


def _changed(old: pa.DataType, new: pa.DataType, path: Path) -> list[Path]:
    """Return the paths of the fields that files written with `old` cannot be read as in `new`."""
    nested = columns.kind(old)
    if nested is None or nested != columns.kind(new):
        return [] if old == new else [path]
    if nested == "map" and old.key_type != new.key_type:
        return [path]
    before, found = {member.name: member for member in columns.members(old)}, list[Path]()
    for member in columns.members(new):
        if (was := before.get(member.name)) is not None:
            at = (*path, member.name)
            tightened = was.nullable and not member.nullable
            inner = [at] if tightened else _changed(was.type, member.type, at)
            if nested != "struct" and inner == [at]:  # An element cannot be dropped alone.
                return [path]
            found += inner
    return found


def is_floating(field: NestedField) -> bool:
    return isinstance(field.field_type, types.FloatType | types.DoubleType)


def floating_ids(fields: Sequence[NestedField]) -> Iterator[int]:
    """Yield the ids of floating-point fields. Those in lists and maps get no metrics."""
    for field in fields:
        if is_floating(field):
            yield field.field_id
        elif isinstance(field.field_type, StructType):
            yield from floating_ids(field.field_type.fields)


def find_column(schema: Schema, name: str) -> NestedField | None:
    """Return the column of that name, or else the struct member that its dots lead to."""
    kind: IcebergType = schema.as_struct()
    found = _members(kind).get(name)
    if found is None:
        for part in name.split("."):
            found = _members(kind).get(part) if isinstance(kind, StructType) else None
            if found is None:
                return None
            kind = found.field_type
    return found


def position_of(fields: Sequence[NestedField], field_id: int) -> tuple[int, ...]:
    """Return the positions that lead through structs to a field, or () if none do."""
    for position, field in enumerate(fields):
        if field.field_id == field_id:
            return (position,)
        kind = field.field_type
        if isinstance(kind, StructType) and (rest := position_of(kind.fields, field_id)):
            return (position, *rest)
    return ()


def project(
    values: pa.Array, stored: IcebergType, wanted: IcebergType, constants: Mapping[int, Any]
) -> pa.Array:
    """Convert values from an older file to the table's current type.

    PyIceberg's own projection turns a null list of structs into an empty one.
    """
    kind = arrow_type(wanted)
    if isinstance(wanted, StructType) and isinstance(stored, StructType):
        at = {field.field_id: n for n, field in enumerate(stored.fields)}
        children = [
            project(values.field(n), stored.fields[n].field_type, field.field_type, constants)
            if (n := at.get(field.field_id)) is not None
            else _filled(constants.get(field.field_id), arrow_type(field.field_type), len(values))
            for field in wanted.fields
        ]
        mask = values.is_null() if values.null_count else None
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=mask)
    if isinstance(wanted, ListType) and isinstance(stored, ListType):
        child = project(values.values, stored.element_type, wanted.element_type, constants)
        own = pa.large_list(kind.value_field) if pa.types.is_large_list(values.type) else kind
    elif isinstance(wanted, MapType) and isinstance(stored, MapType):
        entries = [StructType(m.key_field, m.value_field) for m in (stored, wanted)]
        child, own = project(values.values, entries[0], entries[1], constants), kind
    else:
        return values.cast(kind)
    buffers = values.buffers()[:2]
    rebuilt = pa.Array.from_buffers(own, len(values), buffers, -1, values.offset, [child])
    return rebuilt if own == kind else rebuilt.cast(kind)


def _filled(value: Any, kind: pa.DataType, length: int) -> pa.Array:
    return pa.nulls(length, kind) if value is None else pa.repeat(pa.scalar(value, kind), length)
