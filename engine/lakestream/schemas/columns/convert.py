"""Converts many values of one schema to rows: in bulk where that works, otherwise one by one.

Only the one-by-one path declares a record bad. A slice of the values on which the bulk path fails,
for whatever reason, is split until it is short enough to go one by one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from lakestream.schemas.columns.decoded import BadRecord, Positions, RawValues
from lakestream.schemas.columns.half_pairs import mended
from lakestream.schemas.columns.rescue import Rescuer
from lakestream.schemas.columns.rescued import Rescued, among
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Struct, members, width
from lakestream.schemas.errors import BadValue, InvalidSchema, OverLimit
from lakestream.schemas.json_text import HalfPair
from lakestream.schemas.limits import CELLS_PER_BYTE, FREE_CELLS, MAX_COLUMNS, TOO_MANY_COLUMNS

PAYLOAD = "payload"  # The one column of a value that has no fields.
_SLICE_SIZES = (8192, 512, 32)


class BulkUnsupported(Exception):
    """The schema has a type that its format's bulk parser cannot read."""


@dataclass
class Codec:
    """One schema's row type and parsers."""

    row_type: Struct
    # Parses one value for `row_type.read`, or to None if it is null. Raises `BadValue`.
    parse: Callable[[bytes], Any]
    # The bulk parser, if any. It gives `row_type.read_array` one row for each value.
    parse_all: Callable[[pa.Array], pa.Array] | None = None
    # Takes the place of `convert`, for a format that reads even its dirty values in bulk.
    convert_all: Callable[[RawValues], list["DecodedSlice"]] | None = None
    value_path: tuple[str, ...] = ()  # Where in the row the parsed value is.


@dataclass(frozen=True)
class DecodedSlice:
    """The outcome of one slice of the values: its rows, its nulls and its bad records."""

    row_type: Struct
    positions: Positions
    rows: pa.Array  # One struct for each position.
    nulls: list[int] = field(default_factory=list)
    bad: list[BadRecord] = field(default_factory=list)
    rescued: list[Rescued] = field(default_factory=list)  # By position.


def checked_row(row: Struct) -> Struct:
    if row.width > MAX_COLUMNS:
        raise InvalidSchema(TOO_MANY_COLUMNS)
    return row


def payload_codec(column_type: ColumnType, parse: Callable[[bytes], Any]) -> Codec:
    row = Struct((Field(PAYLOAD, column_type),), prepare=lambda value: {PAYLOAD: value})
    return Codec(checked_row(row), parse, value_path=(PAYLOAD,))


def convert(codec: Codec, values: RawValues, level: int = 0) -> list[DecodedSlice]:
    if codec.convert_all:
        return codec.convert_all(values)
    size, parts = _SLICE_SIZES[level], []
    for start in range(0, len(values), size):
        data, positions = values.data.slice(start, size), values.positions[start : start + size]
        parse_all = None if can_outgrow(codec.row_type) else codec.parse_all
        if parse_all and (part := _in_bulk(codec.row_type, parse_all, data, positions)):
            parts.append(part)
        elif level + 1 < len(_SLICE_SIZES) and (parse_all or level == 0):
            parts += convert(codec, RawValues(data, positions), level + 1)
        else:
            parts.append(_one_by_one(codec, data, positions))
    return parts


def _in_bulk(
    row: Struct, parse_all: Callable[[pa.Array], pa.Array], values: pa.Array, positions: Positions
) -> DecodedSlice | None:
    rescued: list[Rescued] = []
    try:
        rows = row.read_array(parse_all(values), rescued)
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException:  # A panic in Rust is not an Exception.
        return None
    if len(rows) != len(values):
        return None
    return DecodedSlice(row, positions, rows, rescued=[each.at(positions) for each in rescued])


def _one_by_one(codec: Codec, values: pa.Array, positions: Positions) -> DecodedSlice:
    parsed, nulls, bad, of_cuts = [], [], [], Rescuer()
    for index, data in enumerate(values.to_pylist()):
        try:
            try:
                value = codec.parse(data)
            except HalfPair as half:
                value, cuts = mended(half.value)
                cuts = [((*codec.value_path, *path), exact) for path, exact in cuts]
                of_cuts.keep_cuts(codec.row_type, cuts, int(positions[index]), len(data))
        except BadValue as error:
            bad.append(BadRecord(int(positions[index]), str(error)))
            continue
        if value is None:
            nulls.append(int(positions[index]))
        else:
            parsed.append((index, value, len(data)))
    row_type, kept, rows = codec.row_type, [], []
    may_outgrow, rescuer = can_outgrow(row_type), Rescuer()
    for index, value, size in parsed:
        try:
            if may_outgrow:
                check_cells(row_type, value, size)
            row = rescuer.read(row_type, value, int(positions[index]), size)
            rows.append(row or (None,) * len(row_type.fields))
            kept.append(index)
        except BadValue as error:
            bad.append(BadRecord(int(positions[index]), str(error)))
    array = pa.array(rows, row_type.type)
    rescued = among(of_cuts.rescued(), positions[kept]) + rescuer.rescued()  # The first is exact.
    return DecodedSlice(row_type, positions[kept], array, nulls, bad, rescued)


def can_outgrow(column_type: ColumnType) -> bool:
    """Whether a list or map element of one byte can fill more than `CELLS_PER_BYTE` cells."""
    if isinstance(column_type, List | Map):
        return width(column_type.item) > CELLS_PER_BYTE
    return any(map(can_outgrow, members(column_type)))


def check_cells(row: Struct, value: Any, size: int) -> None:
    if _cells(row, value) > FREE_CELLS + CELLS_PER_BYTE * size:
        raise OverLimit("its arrays hold too many absent fields for a record of its size")


def _cells(column_type: ColumnType, value: Any) -> int:
    """Counts the cells that the value's lists and maps would fill, without allocating them."""
    if isinstance(column_type, Struct | Map) and column_type.prepare and value is not None:
        try:
            value = column_type.prepare(value)
        except BadValue:  # It is rescued whole.
            return 0
    if isinstance(column_type, Struct) and type(value) is dict:
        known = column_type.by_name
        return sum(_cells(known[name].column_type, v) for name, v in value.items() if name in known)
    if isinstance(column_type, List | Map) and type(value) in (list, dict):
        item_type, items = column_type.item, value.values() if type(value) is dict else value
        return len(value) * width(item_type) + sum(_cells(item_type, item) for item in items)
    return 0
