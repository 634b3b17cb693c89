"""Takes Debezium's placeholders out of decoded rows, before anything can take one for a value.

The placeholder is what Debezium sends for an unchanged value that the source's log left out.
"""

import base64
import hashlib
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.decoded import DecodedRun, Positions
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.rescued import parse_path
from lakestream.tables.toolkit.cast import Mask, as_array, mask_of
from lakestream.tables.toolkit.columns import METADATA_NAMES, RESCUED, kind

UNCHANGED = b"__debezium_unavailable_value"
_NAME = UNCHANGED.decode()
_AS_UUID = str(uuid.UUID(bytes=hashlib.md5(UNCHANGED, usedforsecurity=False).digest(), version=3))
_encode = msgspec.json.Encoder().encode
_TEXTS = [_NAME, base64.b64encode(UNCHANGED).decode(), _encode({_NAME: _NAME}).decode()]
_ARRAYS = [[text] for text in (*_TEXTS, _AS_UUID)] + [list(UNCHANGED)]
# How it looks in `__rescued`, and in a column whose hint is `json`.
_JSON = [_encode(value) for value in (*_TEXTS, *_ARRAYS, {_NAME: _NAME})]
_AS_JSON = pa.array(_JSON)
_AS_TEXT = pa.array([*(text.encode() for text in _TEXTS), *_JSON])
_decode_entries = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

Unchanged = Mapping[str, Positions]  # By column: the records that left its value out.
Entries = dict[str, dict[str, msgspec.Raw]]  # One row's `__rescued`, by field and then by path.


def taken_out(run: DecodedRun, key: Collection[str]) -> tuple[DecodedRun, Unchanged]:
    """Returns the run with a null for each placeholder, and where those are."""
    rows, rescued = run.rows, run.rescued
    found = {name: run.positions[marks] for name, marks in _marks_in(rows, key).items()}
    columns = {field_name(name): name for name in rows.column_names}
    for each in rescued:
        marks = mask_of(pc.is_in(each.texts.view(pa.binary()), _AS_JSON))
        if marks.any() and each.field[1:] in ((), (_NAME,)) and each.field:
            name = columns.get(each.field[0], each.field[0])
            own = np.intersect1d(each.rows[marks], run.positions)
            if name not in key and len(own):
                found[name] = np.union1d(found.get(name, own), own)
    for name, positions in found.items():
        field = (field_name(name),)
        rescued = [
            each.part(~np.isin(each.rows, positions)) if each.field[:1] == field else each
            for each in rescued
        ]
        if name in rows.column_names:
            rows = _emptied(rows, name, np.isin(run.positions, positions))
    return replace(run, rows=rows, rescued=rescued) if found else run, found


def joined(first: Unchanged, second: Unchanged) -> Unchanged:
    both = {name: np.concatenate([first[name], second[name]]) for name in first if name in second}
    return {**first, **second, **both}


def _marks_in(rows: pa.Table, key: Collection[str]) -> dict[str, Mask]:
    """Returns, for each column that has a placeholder, the rows that have it."""
    return {
        name: marks
        for name in rows.column_names
        if name not in key and name not in METADATA_NAMES
        if (marks := _placeholders(as_array(rows[name]))).any()
    }


def entries_of(text: str | None) -> Entries:
    """Parses one row's `__rescued`. What belongs to no field is under the empty name."""
    entries: Entries = {}
    try:
        members = _decode_entries(text) if text else {}
    except msgspec.DecodeError:  # A record's own field had this name before it was reserved.
        members = {}
    for path, value in members.items():
        entries.setdefault(str(next(iter(parse_path(path)), "")), {})[path] = value
    return entries


def value_of(rows: pa.Table, name: str, row: int) -> tuple[pa.Scalar | None, object]:
    """Returns one value, and what `__rescued` holds for it."""
    value, text = rows[name][row], rows[RESCUED][row].as_py() if has_rescued(rows) else None
    return value if value.is_valid else None, entries_of(text).get(field_name(name), {})


def has_rescued(rows: pa.Table) -> bool:
    return RESCUED in rows.column_names and rows[RESCUED].type == pa.string()


def with_values_of(rows: pa.Table, others: pa.Table, sources: Mapping[str, Positions]) -> pa.Table:
    """Gives rows the values of others, together with what `__rescued` holds for those values.

    `sources` has, for a column, the index among `others` for each row, or -1 if it keeps its own.
    """
    rescued: dict[int, Entries] = {}
    own: list[str | None] = rows[RESCUED].to_pylist() if has_rescued(rows) else []
    theirs: list[str | None] = others[RESCUED].to_pylist() if has_rescued(others) else []
    for name, indexes in sources.items():
        values = pa.chunked_array([*rows[name].chunks, *others[name].chunks], rows[name].type)
        values = values.take(np.where(indexes < 0, np.arange(len(rows)), len(rows) + indexes))
        number, field = rows.schema.get_field_index(name), field_name(name)
        rows = rows.set_column(number, rows.schema.field(number), values)
        for row in np.flatnonzero(indexes >= 0).tolist() if own else ():
            if own[row] or theirs[indexes[row]]:
                entries = rescued.setdefault(row, entries_of(own[row]))
                entries[field] = entries_of(theirs[indexes[row]]).get(field, {})
    if not rescued:
        return rows
    for row, entries in rescued.items():
        if entries != entries_of(own[row]):
            members = {path: value for paths in entries.values() for path, value in paths.items()}
            own[row] = _encode(members).decode() if members else None
    number = rows.schema.get_field_index(RESCUED)
    return rows.set_column(number, rows.schema.field(number), pa.array(own, pa.string()))


def _emptied(rows: pa.Table, name: str, chosen: Mask) -> pa.Table:
    index = rows.schema.get_field_index(name)
    values = as_array(rows[name]).take(pa.array(np.arange(len(rows)), mask=chosen))
    if kind(values.type) == "struct" and _NAME in values.type.names:
        # Plain JSON made a member of the key in a map's placeholder.
        kept = [n for n, member in enumerate(values.type) if member.name != _NAME]
        if not kept:
            return rows.remove_column(index)
        members, fields = [values.field(n) for n in kept], [values.type.field(n) for n in kept]
        values = pa.StructArray.from_arrays(members, fields=fields, mask=values.is_null())
    field = rows.schema.field(index).with_type(values.type).with_nullable(True)
    return rows.set_column(index, field, values)


def _placeholders(column: pa.Array) -> Mask:
    marks = np.zeros(len(column), bool)
    if column.type in (pa.string(), pa.binary()):
        sizes = pc.binary_length(column)
        if pc.any(pc.is_in(sizes, pc.binary_length(_AS_TEXT))).as_py():
            return mask_of(pc.is_in(column.view(pa.binary()), _AS_TEXT))
    elif kind(column.type) == "struct" and _NAME in column.type.names:
        return mask_of(pc.struct_field(column, [_NAME]).is_valid())
    elif kind(column.type) in ("list", "map"):
        bounds = column.offsets.to_numpy()
        items = column.values.field(0) if kind(column.type) == "map" else column.values
        sizes = np.diff(bounds) * mask_of(column.is_valid())
        if items.type == pa.date32():
            items = items.view(pa.int32())
        types = pa.types
        if any(t(items.type) for t in (types.is_integer, types.is_floating, types.is_decimal)):
            rows = np.flatnonzero(sizes == len(UNCHANGED))
            for index, byte in enumerate(UNCHANGED):
                found = items.take(bounds[rows] + index).cast(pa.float64(), safe=False)
                rows = rows[mask_of(pc.equal(found, byte))]
            marks[rows] = True
        elif items.type in (pa.string(), pa.binary()):
            rows = np.flatnonzero(sizes == 1)
            only = items.take(bounds[rows])
            as_uuid = mask_of(pc.equal(only.view(pa.binary()), _AS_UUID.encode()))
            marks[rows] = _placeholders(only) | as_uuid
    return marks
