"""Says how two column types relate: whether one holds the other's values, and what holds both."""

import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.hints import EXACT_NUMBER
from lakestream.schemas.columns.scalars import MAX_PRECISION, UTC_TIMESTAMP
from lakestream.tables.toolkit.columns import kind

_DOUBLE_BITS = 53
_INTEGER_DIGITS = {8: 3, 16: 5, 32: 10, 64: 19}
# What the decoders call the members of a union that have no name of their own.
_UNION_MEMBERS = frozenset(
    ["boolean", "int", "long", "float", "double", "string", "bytes", "array", "map"]
) | {"integer", "number"}


def holds(column: pa.DataType, value: pa.DataType) -> bool:
    """Whether a column takes every value of another type as it is. Members are not compared."""
    types = pa.types
    if kind(column) or kind(value):
        if kind(column) == kind(value) == "map":
            return holds(column.key_type, value.key_type)
        if kind(column) == kind(value):
            return union_member(value, column) is None
        return union_member(column, value) is not None
    if types.is_floating(column) and (types.is_floating(value) or types.is_integer(value)):
        return bool(column == value or value.bit_width < column.bit_width)
    if types.is_integer(column) and types.is_integer(value):
        return bool(value.bit_width <= column.bit_width)
    if types.is_decimal(column) and (digits := _digits(value)):
        return bool(digits[0] <= column.precision - column.scale and digits[1] <= column.scale)
    return bool(column == value)


def rounds(old: pa.DataType, new: pa.DataType) -> bool:
    """Whether a database changes its stored values when a column goes to this narrower type."""
    if before := _digits(old):
        return bool((after := _digits(new)) and after[1] < before[1])
    return bool(pa.types.is_floating(old) and old != new)


def common_type(one: pa.DataType, other: pa.DataType, *, exact: bool = False) -> pa.DataType:
    """Return a type for the values of both, which at the last is text.

    A long and a double give a double, or `EXACT_NUMBER` if no integer may be rounded.
    """
    types, both = pa.types, (one, other)
    for first, second in both, both[::-1]:
        if holds(first, second):
            return first
    digits = [found for found in map(_digits, both) if found]
    if len(digits) == 2:
        whole, scale = map(max, zip(*digits, strict=True))
        if whole + scale <= MAX_PRECISION:
            return pa.decimal128(whole + scale, scale)
    elif len(digits) + sum(map(types.is_floating, both)) == 2:
        if pa.int64() in both and exact:
            return EXACT_NUMBER
        return next(filter(types.is_decimal, both), pa.float64()) if exact else pa.float64()
    elif set(both) == {pa.string(), pa.binary()}:
        return pa.binary()
    elif all(types.is_timestamp(each) or types.is_date(each) for each in both):
        return UTC_TIMESTAMP if UTC_TIMESTAMP in both else next(filter(types.is_timestamp, both))
    return pa.string()


def is_number(type_: pa.DataType) -> bool:
    return bool(_digits(type_) or pa.types.is_floating(type_))


def outgrow_a_double(integers: pa.ChunkedArray | pa.Array) -> bool:
    bounds = pc.min_max(integers).as_py()
    return any(abs(bound or 0) > 2**_DOUBLE_BITS for bound in bounds.values())


def union_member(union: pa.DataType, value: pa.DataType) -> str | None:
    """Return the member in which a union's struct keeps values of this type, if it is one."""
    if kind(union) != "struct" or not _is_union(union):
        return None
    members = [m for m in union if (kind(m.type) == "struct") == (kind(value) == "struct")]
    if kind(value) == "struct":
        # Nor does it keep a record's name, so the record is told by its fields.
        names = set(value.names)
        alike = [str(m.name) for m in members if names <= set(m.type.names)]
        return alike[0] if len(alike) == 1 and names.isdisjoint(union.names) else None
    members.sort(key=lambda member: (member.type != value, member.name not in _UNION_MEMBERS))
    for fits in holds, _is_promoted:
        for member in members:
            if fits(member.type, value):
                return str(member.name)
    return None


def _is_union(struct: pa.DataType) -> bool:
    """A table does not mark its unions, but their members are named for types: `long`, or a
    record's `Card`. So `{lat, long}` and `{street, number}` are none."""
    named = [member for member in struct if member.name not in _UNION_MEMBERS]
    if len(struct) < 2 or any(member.name[:1].islower() for member in named):
        return False
    return len(named) < len(struct) or all(kind(member.type) == "struct" for member in named)


def _is_promoted(column: pa.DataType, value: pa.DataType) -> bool:
    return (is_number(column) and is_number(value)) or {column, value} == {pa.string(), pa.binary()}


def _digits(type_: pa.DataType) -> tuple[int, int] | None:
    """The digits of an exact number's type, before the point and after it."""
    if pa.types.is_integer(type_):
        return _INTEGER_DIGITS[type_.bit_width], 0
    return (type_.precision - type_.scale, type_.scale) if pa.types.is_decimal(type_) else None
