"""The types that a policy's `columns` give to fields, and the other rules for reading values."""

from collections.abc import Iterable, Mapping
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


# By the field's names, joined with dots. As in `Rescued.field`, lists and maps add no name.
Hints = Mapping[str, Hint]


@dataclass(frozen=True)
class Rules:
    """What a table's policy says about reading plain JSON, whose types nobody declares."""

    hints: Hints = field(default_factory=dict)
    rescue: bool = True  # If not, a record with a rescued value is bad, and must add no column.
    retype: bool = True  # A field may get another type than its column has.


def hints_of(columns: Iterable[ColumnHint]) -> dict[str, Hint]:
    return {
        ".".join(map(field_name, hint.name.split("."))): Hint(_arrow_type(hint.type), hint.unit)
        for hint in columns
    }


def _arrow_type(text: str) -> pa.DataType:
    name = column_types.parse(text)
    arrow = _PRIMITIVES.get(name.primitive) or pa.decimal128(name.precision, name.scale)
    for container in reversed(name.containers):
        arrow = pa.list_(arrow) if container == "list" else pa.map_(pa.string(), arrow)
    return arrow
