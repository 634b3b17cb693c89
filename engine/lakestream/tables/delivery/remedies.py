"""Works out, from rescued values, the entry of a policy's `columns` under which they would fit."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from lakestream.api import column_types
from lakestream.api.policy import ColumnHint, TimeUnit
from lakestream.schemas import json_text
from lakestream.schemas.columns.hints import hints_of
from lakestream.schemas.columns.names import RESERVED, field_name
from lakestream.schemas.columns.rescued import Cause, Rescued, parse_path
from lakestream.schemas.errors import BadValue
from lakestream.schemas.json.readers import reader_of
from lakestream.tables.toolkit.columns import kind, members

_PARTS, _SAMPLE = 10, 100  # So many values are tried, of each of so many `Rescued`.
_LONGEST_TEXT = 10_000
_EXACT = "decimal(38,18)"
# By the type of a column: those that hold its values too, the closest first.
_WIDER = {
    pa.bool_(): ("boolean",),
    pa.int32(): ("int", "long", "double", _EXACT),
    pa.int64(): ("long", "decimal(38,0)", _EXACT),
    pa.float32(): ("double", _EXACT),
    pa.float64(): ("double", _EXACT),
}
_ANY = ("boolean", "long", "double", _EXACT, "string")


def mendable_field(rescued: Rescued) -> tuple[str, ...]:
    """The field that a hint would name. A member that has no column may be named by data."""
    nested = rescued.cause == Cause.NO_COLUMN and len(rescued.field) > 1
    return rescued.field[:-1] if nested else rescued.field


def hint_for(group: Sequence[Rescued], schema: pa.Schema) -> ColumnHint | None:
    """Returns a hint that holds a sample of these values of one field, and what its column has."""
    first = group[0]
    field = mendable_field(first)
    can_be_named = all(name and "." not in name and field_name(name) == name for name in field)
    if first.cause == Cause.MISSING or not field or field[0] in RESERVED or not can_be_named:
        return None
    name = ".".join(field)
    path = first.paths if isinstance(first.paths, str) else first.paths[0].as_py()
    containers, column = _column_at(schema, parse_path(path))
    if field != first.field or (column is not None and kind(column)):
        return ColumnHint(name, "json")
    values = [value for each in group[:_PARTS] for value in _sample(each.texts)]
    for primitive, unit in _candidates(column, values, first.cause):
        if _holds(ColumnHint(name, primitive, unit), values):
            opening = "".join("list<" if each == "list" else "map<string," for each in containers)
            return ColumnHint(name, opening + primitive + ">" * len(containers), unit)
    return ColumnHint(name, "json")


def _column_at(
    schema: pa.Schema, path: Sequence[str | int]
) -> tuple[list[str], pa.DataType | None]:
    """The type at a value's path, if any, and the lists and maps between it and its field."""
    found: pa.DataType = pa.struct(schema)
    containers: list[str] = []
    for step in path:
        match kind(found):
            case "struct":
                member = next((m for m in found if field_name(m.name) == step), None)
                if member is None:
                    return [], None
                found, containers = member.type, []
            case "list" | "map" as container:
                found, containers = members(found)[0].type, [*containers, container]
    return containers, found


def _sample(texts: pa.Array) -> Iterator[Any]:
    for text in texts[:: math.ceil(len(texts) / _SAMPLE) or 1].to_pylist():
        # The first letter of a long text says enough: only a string column or JSON holds it.
        long = len(text) > _LONGEST_TEXT
        yield ("text" if text[0] == '"' else {}) if long else json_text.parse(text.encode())


def _candidates(
    column: pa.DataType | None, values: list[Any], cause: Cause
) -> Iterator[tuple[str, TimeUnit | None]]:
    if any(isinstance(value, dict | list) for value in values):
        return
    if column is None:
        yield from ((name, None) for name in _ANY)
        return
    if pa.types.is_decimal(column):
        scales = range(
            column.scale, column_types.MAX_PRECISION - column.precision + column.scale + 1
        )
        yield from ((f"decimal(38,{scale})", None) for scale in scales)
    elif pa.types.is_temporal(column):
        if cause == Cause.TYPE:  # A time that is out of range is so in any unit.
            yield from ((name, _unit_of(values)) for name in _times(column))
    else:
        yield from ((name, None) for name in _WIDER.get(column, ()))
    yield "string", None


def _times(column: pa.DataType) -> tuple[str, ...]:
    if pa.types.is_timestamp(column):
        return ("timestamptz",) if column.tz else ("timestamp", "timestamptz")
    return ("date", "timestamp", "timestamptz") if pa.types.is_date(column) else ()


def _unit_of(values: list[Any]) -> TimeUnit | None:
    """The coarsest unit in which all the numbers are times before about the year 5000."""
    sizes = [abs(value) for value in values if type(value) in (int, Decimal)]
    fitting = (unit for n, unit in enumerate(TimeUnit) if max(sizes) < 10 ** (11 + 3 * n))
    return next(fitting, None) if sizes else None


def _holds(hint: ColumnHint, values: list[Any]) -> bool:
    (parsed,) = hints_of((hint,)).values()
    read = reader_of(parsed).read
    try:
        for value in values:
            if value is not None:
                read(value)
    except BadValue:
        return False
    return True
