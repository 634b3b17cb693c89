"""The types that a policy's `columns` give to fields, and the other rules for reading values."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from lakestream.api import column_types
from lakestream.api.policy import ColumnHint, TimeUnit
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.scalars import LOCAL_TIMESTAMP, UTC_TIMESTAMP

JSON = pa.json_()  # Only in a hint. Its column is a string.
# Holds every long, and so takes the place of a double where that would round an integer.
EXACT_NUMBER = pa.decimal128(38, 18)

DIGITS = dict(zip(TimeUnit, (0, 3, 6, 9), strict=True))  # Of a second, after the point.

_PRIMITIVES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": LOCAL_TIMESTAMP,
    "timestamptz": UTC_TIMESTAMP,
    "json": JSON,
}


class Hint(NamedTuple):
    """The type that a field is to have, and the unit in which a number counts time."""

    type: pa.DataType
    unit: TimeUnit | None = None

    @property
    def primitive(self) -> pa.DataType:
        """The type inside its lists and maps."""
        arrow = self.type
        while pa.types.is_list(arrow) or pa.types.is_map(arrow):
            arrow = arrow.item_type if pa.types.is_map(arrow) else arrow.value_type
        return arrow

    def with_json_as_text(self) -> "Hint":
        """The hint for values that have a schema, where a string already is the JSON text."""
        return self._replace(type=_as_text(self.type))


# By the field's names, joined with dots. As in `Rescued.field`, lists and maps add no name.
Hints = Mapping[str, Hint]


@dataclass(frozen=True)
class Rules:
    """What a table's policy says about reading plain JSON, whose types nobody declares."""

    hints: Hints = field(default_factory=dict)
    rescue: bool = True  # If not, a record with a rescued value is bad, and must add no column.
    retype: bool = True  # A field may get another type than its column has.
    partial: bool = False  # Records usually have fields for which the table has no column.


@functools.lru_cache(maxsize=256)
def hints_of(columns: tuple[ColumnHint, ...]) -> Hints:
    return {field_of(hint.name): Hint(_arrow_type(hint.type), hint.unit) for hint in columns}


def field_of(name: str) -> str:
    """Turns a policy's dotted name, which has the names of columns, into a key of `Hints`."""
    return ".".join(map(field_name, name.split(".")))


def members_of(hints: Hints, names: tuple[str, ...]) -> Hints:
    """Returns the hints within a field, by their names from there."""
    prefix = ".".join(names) + "."
    return {n.removeprefix(prefix): hint for n, hint in hints.items() if n.startswith(prefix)}


def unit_of(given: pa.Field) -> TimeUnit | None:
    """Returns the unit in which a decoded field's schema counts its time, if it does."""
    unit = (given.metadata or {}).get(b"unit")
    return TimeUnit(unit.decode()) if unit else None


def _as_text(arrow: pa.DataType) -> pa.DataType:
    if pa.types.is_map(arrow):
        return pa.map_(arrow.key_type, _as_text(arrow.item_type))
    if pa.types.is_list(arrow):
        return pa.list_(_as_text(arrow.value_type))
    return pa.string() if arrow == JSON else arrow


def _arrow_type(text: str) -> pa.DataType:
    name = column_types.parse(text)
    arrow = _PRIMITIVES.get(name.primitive) or pa.decimal128(name.precision, name.scale)
    for container in reversed(name.containers):
        arrow = pa.list_(arrow) if container == "list" else pa.map_(pa.string(), arrow)
    return arrow
