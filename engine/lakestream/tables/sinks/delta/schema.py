"""Applies steps of schema evolution to a Delta table's Arrow schema."""

from collections.abc import Callable

import pyarrow as pa

from lakestream.tables.sink import AddColumn, Path, RelaxColumn, Step, TableUnusable, WidenColumn
from lakestream.tables.toolkit.columns import members, with_members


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


def _edited(field: pa.Field, path: Path, edit: Callable[[pa.Field], pa.Field]) -> pa.Field:
    if not path:
        return edit(field)
    edited = [_edited(m, path[1:], edit) if m.name == path[0] else m for m in members(field.type)]
    return field.with_type(with_members(field.type, edited))
