"""Gives a `primaryKey` that names a struct's member, such as `meta.k`, a column of its own.

Sinks then need to know only top-level keys. The member stays in its struct too.
"""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.decoded import Decoded, DecodedRun
from lakestream.schemas.columns.names import ROW_IMAGES
from lakestream.schemas.columns.types import null_mask
from lakestream.tables.toolkit.cast import as_array
from lakestream.tables.toolkit.columns import kind
from lakestream.tables.toolkit.settings import EffectivePolicy, key_column


def resolved(policy: EffectivePolicy, decoded: Decoded) -> EffectivePolicy:
    """Decides, by a new table's first records, which dotted names of its key are members."""
    names: set[str] = set()
    for run in decoded.runs:
        images = (run.rows.schema.field(n).type for n in ROW_IMAGES if n in run.rows.column_names)
        for row in images if policy.debezium else [pa.struct(run.rows.schema)]:
            names.update(row.names if kind(row) == "struct" else ())
    return policy.with_key(
        tuple(
            key_column(name) if name not in names and name.split(".")[0] in names else name
            for name in policy.layout.key
        )
    )


def in_values(decoded: Decoded, policy: EffectivePolicy) -> Decoded:
    """Adds the key's columns to the rows, or to the row images of change events."""
    members = policy.key_members
    if not members:
        return decoded

    def rows_of(run: DecodedRun) -> pa.Table:
        rows = run.rows
        if not policy.debezium:
            return with_columns(rows, members)
        for name in ROW_IMAGES:
            if name in rows.column_names and kind(rows[name].type) == "struct":
                image = as_array(rows[name])
                fields = pa.Table.from_arrays(image.flatten(), schema=pa.schema(list(image.type)))
                fields = with_columns(fields, members)
                arrays = [as_array(column) for column in fields.columns]
                image = pa.StructArray.from_arrays(
                    arrays, fields=list(fields.schema), mask=null_mask(image)
                )
                rows = rows.set_column(rows.column_names.index(name), name, image)
        return rows

    return replace(decoded, runs=[replace(run, rows=rows_of(run)) for run in decoded.runs])


def in_keys(decoded: Decoded, members: Mapping[str, str]) -> Decoded:
    """Adds the key's columns to record keys, which may have `meta.k` as such or as `k`."""
    short = {column: name.rpartition(".")[2] for column, name in members.items()}
    return replace(
        decoded,
        runs=[
            replace(run, rows=with_columns(with_columns(run.rows, short), members))
            for run in decoded.runs
        ],
    )


def with_columns(rows: pa.Table, members: Mapping[str, str]) -> pa.Table:
    for column, name in members.items():
        if (values := _member(rows, name.split("."))) is not None:
            rows = rows.drop_columns([column] if column in rows.column_names else [])
            rows = rows.append_column(column, values)
    return rows


def _member(rows: pa.Table, path: list[str]) -> pa.ChunkedArray | None:
    if path[0] not in rows.column_names:
        return None
    values = rows[path[0]]
    for name in path[1:]:
        if kind(values.type) != "struct" or name not in values.type.names:
            return None
        values = pc.struct_field(values, [name])
    return values


def text_of(key: bytes) -> str | None:
    """Reads a record's key that is one bare value, as text or as a JSON scalar."""
    try:
        text = key.decode()
    except UnicodeDecodeError:
        return None
    if text.startswith('"'):
        with contextlib.suppress(ValueError):
            unquoted: str = json.loads(key)
            return unquoted.encode().decode()
    return None if text.startswith(("{", "\0")) else text
