"""Steps of evolution, applied to an Arrow schema."""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa

from lakestream.tables.sink import AddColumn, Path, RelaxColumn, Step, TableUnusable, WidenColumn


def stepped(schema: pa.Schema, step: Step) -> pa.Schema:
    """New columns come last: Delta adds nowhere else."""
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


def _edited(field: pa.Field, path: Path, edit: Callable[[pa.Field], pa.Field]) -> pa.Field:
    if not path:
        return edit(field)
    kind, rest = field.type, path[1:]
    if pa.types.is_map(kind):
        return field.with_type(pa.map_(kind.key_field, _edited(kind.item_field, rest, edit)))
    if pa.types.is_list(kind):
        return field.with_type(pa.list_(_edited(kind.value_field, rest, edit)))
    return field.with_type(
        pa.struct(_edited(f, rest, edit) if f.name == path[0] else f for f in kind)
    )
