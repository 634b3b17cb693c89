"""Many values of one schema to rows: in bulk where that works, and one by one where it does not.

Only the one-by-one path calls a record bad. A stretch that the bulk path fails on, for whatever
reason, is split until it is short enough to go one by one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from lakestream.schemas.columns.decoded import BadRecord, Positions
from lakestream.schemas.columns.types import List, Map, Shape, Struct, members, width
from lakestream.schemas.errors import BadValue
from lakestream.schemas.limits import CELLS_PER_BYTE, FREE_CELLS

_STRETCHES = (8192, 512, 32)


class Codec(Protocol):
    """One schema's parsers. `shape` may change in `parse`, and nowhere else."""

    @property
    def shape(self) -> Struct: ...

    @property
    def parse(self) -> Callable[[bytes], Any]:
        """Gives what `shape.read` takes, or None for a null value. Raises `BadValue`."""

    @property
    def parse_all(self) -> Callable[[pa.Array], pa.Array] | None:
        """Gives what `shape.read_array` takes, one row for each value."""


@dataclass(frozen=True)
class FixedCodec:
    shape: Struct
    parse: Callable[[bytes], Any]
    parse_all: Callable[[pa.Array], pa.Array] | None = None


@dataclass(frozen=True)
class Piece:
    shape: Struct
    positions: Positions
    rows: pa.Array  # a struct for each position
    nulls: list[int] = field(default_factory=list)
    bad: list[BadRecord] = field(default_factory=list)


def convert(codec: Codec, values: pa.Array, positions: Positions) -> list[Piece]:
    return list(_stretches(codec, values, positions, 0))


def _stretches(codec: Codec, values: pa.Array, positions: Positions, level: int) -> Iterator[Piece]:
    size = _STRETCHES[level]
    for start in range(0, len(values), size):
        stretch, places = values.slice(start, size), positions[start : start + size]
        parse_all = None if _can_swell(codec.shape) else codec.parse_all
        if parse_all and (rows := _in_bulk(codec.shape, parse_all, stretch)) is not None:
            yield Piece(codec.shape, places, rows)
        elif level + 1 < len(_STRETCHES) and (parse_all or level == 0):
            yield from _stretches(codec, stretch, places, level + 1)
        else:
            yield _one_by_one(codec, stretch, places)


def _in_bulk(shape: Struct, parse_all: Callable[[pa.Array], pa.Array], values: pa.Array) -> Any:
    try:
        rows = shape.read_array(parse_all(values))
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException:  # a panic in Rust is not an Exception
        return None
    return rows if len(rows) == len(values) else None


def _one_by_one(codec: Codec, values: pa.Array, positions: Positions) -> Piece:
    parsed, nulls, bad = [], [], []
    for index, data in enumerate(values.to_pylist()):
        try:
            value = codec.parse(data)
        except BadValue as error:
            bad.append(BadRecord(int(positions[index]), str(error)))
            continue
        if value is None:
            nulls.append(int(positions[index]))
        else:
            parsed.append((index, value, len(data)))
    shape, kept, rows = codec.shape, [], []
    can_swell = _can_swell(shape)
    for index, value, size in parsed:
        try:
            if can_swell and _cells(shape, value) > FREE_CELLS + CELLS_PER_BYTE * size:
                raise BadValue("its arrays hold too many absent fields for a record of its size")
            rows.append(shape.read(value))
            kept.append(index)
        except BadValue as error:
            bad.append(BadRecord(int(positions[index]), str(error)))
    return Piece(shape, positions[kept], pa.array(rows, shape.type), nulls, bad)


def _can_swell(shape: Shape) -> bool:
    """Whether an element of one byte can fill more cells than a byte is allowed."""
    if isinstance(shape, List | Map):
        return width(shape.item) > CELLS_PER_BYTE
    return any(map(_can_swell, members(shape)))


def _cells(shape: Shape, value: Any) -> int:
    """The cells of the value's lists and maps, counted before any is made."""
    if isinstance(shape, Struct | Map) and shape.prepare and value is not None:
        value = shape.prepare(value)
    if isinstance(shape, Struct) and type(value) is dict:
        known = shape.by_name
        return sum(_cells(known[name].shape, v) for name, v in value.items() if name in known)
    if isinstance(shape, List | Map) and type(value) in (list, dict):
        items = value.values() if type(value) is dict else value
        return len(value) * width(shape.item) + sum(_cells(shape.item, item) for item in items)
    return 0
