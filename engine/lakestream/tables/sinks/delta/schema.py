"""Derives a Delta table's next schema, from steps of evolution or for a rewrite."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import deltalake
import pyarrow as pa

from lakestream.tables.sink import AddColumn, Path, RelaxColumn, Step, TableUnusable, WidenColumn
from lakestream.tables.toolkit.columns import kind, members, with_members

_ID, _PHYSICAL_NAME = b"delta.columnMapping.id", b"delta.columnMapping.physicalName"
_LAST_ID = "delta.columnMapping.maxColumnId"


def apply_step(schema: pa.Schema, step: Step) -> pa.Schema:
    """Return the schema after one step. New columns come last, as Delta adds nowhere else."""
    row = pa.field("", pa.struct(schema))
    if isinstance(step, AddColumn):
        row = _edited(row, step.parent, lambda f: f.with_type(pa.struct([*f.type, step.column])))
    elif isinstance(step, WidenColumn):
        row = _edited(row, step.path, lambda f: f.with_type(step.type))
    elif isinstance(step, RelaxColumn):
        row = _edited(row, step.path, lambda f: f.with_nullable(True))
    else:
        raise TableUnusable(f"a Delta table cannot take the change {type(step).__name__}")
    return pa.schema(row.type)


def is_in_a_map(schema: pa.Schema, parent: Path) -> bool:
    """Return whether the path leads through a map's values."""
    type_ = pa.struct(schema)
    for name in parent:
        if kind(type_) == "map":
            return True
        type_ = next(member.type for member in members(type_) if member.name == name)
    return False


def with_metadata(
    new: pa.Schema, old: pa.Schema, properties: Mapping[str, str]
) -> tuple[pa.Schema, dict[str, str]]:
    """Return `new`, with what `old` says of the fields of the same names, such as comments.

    Under column mapping, each new field gets an id. Also returns the properties to set for that.
    """
    mapped = properties.get("delta.columnMapping.mode", "none") != "none"
    last_id = first_id = int(properties.get(_LAST_ID, 0))

    def merged(field: pa.Field, was: pa.Field | None, named: bool) -> pa.Field:
        nonlocal last_id
        metadata = was.metadata if was else None
        if was is None and mapped and named:
            last_id += 1
            metadata = {_ID: str(last_id), _PHYSICAL_NAME: f"col-lakestream-{last_id}"}
        if nested := kind(field.type):
            before = (
                {m.name: m for m in members(was.type)} if was and kind(was.type) == nested else {}
            )
            inner = [merged(m, before.get(m.name), nested == "struct") for m in members(field.type)]
            field = field.with_type(with_members(field.type, inner))
        return field.with_metadata(metadata or {})

    row = merged(pa.field("", pa.struct(new)), pa.field("", pa.struct(old)), False)
    return pa.schema(row.type), {_LAST_ID: str(last_id)} if last_id > first_id else {}


def to_delta(schema: pa.Schema, old: deltalake.Schema) -> deltalake.Schema:
    """Convert a schema to Delta's. Arrow made text of what was not text in `old`'s metadata."""
    typed = {_ID.decode()}

    def note(node: dict[str, Any]) -> dict[str, Any]:
        if "name" in node and isinstance(metadata := node.get("metadata"), dict):
            typed.update(key for key, value in metadata.items() if not isinstance(value, str))
        return node

    def restore(node: dict[str, Any]) -> dict[str, Any]:
        if "name" in node and isinstance(metadata := node.get("metadata"), dict):
            metadata |= {key: json.loads(metadata[key]) for key in typed & metadata.keys()}
        return node

    json.loads(old.to_json(), object_hook=note)
    restored = json.loads(deltalake.Schema.from_arrow(schema).to_json(), object_hook=restore)
    return deltalake.Schema.from_json(json.dumps(restored))


def physical_name(field: pa.Field) -> str:
    """Return the name that a field has in files, which differs under column mapping."""
    return str((field.metadata or {}).get(_PHYSICAL_NAME, b"").decode() or field.name)


def physical(field: pa.Field) -> pa.Field:
    """Return a field as files hold it: under its physical name, and with its id if it has one."""
    type_, number = field.type, (field.metadata or {}).get(_ID)
    if kind(type_):
        type_ = with_members(type_, [physical(member) for member in members(type_)])
    metadata = {"PARQUET:field_id": number} if number else None
    return pa.field(physical_name(field), type_, field.nullable, metadata)


def _edited(field: pa.Field, path: Path, edit: Callable[[pa.Field], pa.Field]) -> pa.Field:
    if not path:
        return edit(field)
    edited = [_edited(m, path[1:], edit) if m.name == path[0] else m for m in members(field.type)]
    return field.with_type(with_members(field.type, edited))
