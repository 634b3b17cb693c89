"""The bulk parser of JSON: msgspec fills typed objects, and their fields become Arrow columns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple

from lakestream.schemas.columns.decoded import spans
from lakestream.schemas.columns.types import List, Map, Scalar, Shape, Struct, members
from lakestream.schemas.errors import BadValue

_PYTHON_TYPES = {pa.bool_(): bool, pa.int64(): int, pa.float64(): float, pa.string(): str}

# So that the objects are still in the processor's cache when they become columns.
_AT_ONCE = 1024

# Numbers that may be rounded on their way to a double: of over 17 digits, or very small.
_DOUBTFUL_NUMBER = "|".join(
    [
        *(rf"[1-9][0-9]{{{whole - 1}}}\.[0-9]{{{18 - whole}}}" for whole in range(1, 18)),
        r"\.0*[1-9][0-9]{17}",
        r"\.0{18}",
        r"[0-9]{18}[.eE]",
        r"[0-9][eE]-0*[1-9][0-9]{2,}[\s,}\]]",
    ]
)


@dataclass(frozen=True)
class _Plan:
    python: Any  # what msgspec is to make of a value
    to_arrow: Callable[[list[Any]], pa.Array]


class _OneByOne(Exception):
    """The shape has a type that the bulk parser cannot take."""


def bulk_parser(row: Struct) -> Callable[[pa.Array], pa.Array] | None:
    try:
        plan = _plan(row)
    except _OneByOne:
        return None
    decode, has_doubles = msgspec.json.Decoder(plan.python).decode, _has_doubles(row)

    def parse_all(values: pa.Array) -> pa.Array:
        values.cast(pa.string())  # UTF-8, also in the fields that are skipped
        if has_doubles and _has_doubtful_number(values):
            raise BadValue("a number needs a closer look")
        texts = values.to_pylist()
        parts = (texts[start : start + _AT_ONCE] for start in range(0, len(texts), _AT_ONCE))
        return pa.concat_arrays([plan.to_arrow(list(map(decode, part))) for part in parts])

    return parse_all


def _plan(shape: Shape) -> _Plan:
    if isinstance(shape, Scalar):
        if shape.wire not in _PYTHON_TYPES:
            raise _OneByOne
        return _Plan(_PYTHON_TYPES[shape.wire], partial(pa.array, type=shape.wire))
    below = [_plan(member) for member in members(shape)]
    if isinstance(shape, List):
        return _Plan(list.__class_getitem__(below[0].python | None), partial(_lists, below[0]))
    if isinstance(shape, Map) and below[0].python is str:
        return _Plan(
            dict.__class_getitem__((str, below[1].python | None)), partial(_maps, below[1])
        )
    if isinstance(shape, Map) or shape.prepare:
        raise _OneByOne
    try:
        python = msgspec.defstruct(
            "Object",
            [(f"f{number}", plan.python | None, None) for number, plan in enumerate(below)],
            rename={f"f{number}": name for number, name in enumerate(shape.by_name)},
            forbid_unknown_fields=shape.closed,
            gc=False,
        )
    except ValueError:  # a name that needs escaping
        raise _OneByOne from None
    leaves = [member for member in members(shape) if isinstance(member, Scalar)]
    if len(leaves) == len(below):
        wire = pa.struct((f"f{number}", leaf.wire) for number, leaf in enumerate(leaves))
        return _Plan(python, partial(_flat_structs, wire))
    return _Plan(python, partial(_structs, below, python()))


def _flat_structs(wire: pa.DataType, objects: list[Any]) -> pa.Array:
    return pa.array([None if found is None else astuple(found) for found in objects], wire)


def _structs(below: list[_Plan], empty: Any, objects: list[Any]) -> pa.Array:
    mask = _null_mask(objects)
    if mask is not None:
        objects = [empty if found is None else found for found in objects]
    names = [f"f{number}" for number in range(len(below))]
    columns = [
        plan.to_arrow(list(map(attrgetter(name), objects)))
        for name, plan in zip(names, below, strict=True)
    ]
    return pa.StructArray.from_arrays(columns, names, mask=mask)


def _lists(item: _Plan, lists: list[Any]) -> pa.Array:
    items = item.to_arrow(list(chain.from_iterable(filter(None, lists))))
    return pa.ListArray.from_arrays(_offsets(lists), items, mask=_null_mask(lists))


def _maps(item: _Plan, maps: list[Any]) -> pa.Array:
    keys = pa.array(chain.from_iterable(filter(None, maps)), pa.string())
    items = item.to_arrow(list(chain.from_iterable(map(dict.values, filter(None, maps)))))
    return pa.MapArray.from_arrays(_offsets(maps), keys, items, mask=_null_mask(maps))


def _offsets(containers: list[Any]) -> pa.Array:
    sizes = [len(container) if container else 0 for container in containers]
    return pa.array(list(accumulate(sizes, initial=0)), pa.int32())


def _null_mask(objects: list[Any]) -> pa.Array | None:
    nulls = [found is None for found in objects]
    return pa.array(nulls, pa.bool_()) if any(nulls) else None


def _has_doubles(shape: Shape) -> bool:
    return shape.type == pa.float64() or any(map(_has_doubles, members(shape)))


def _has_doubtful_number(values: pa.Array) -> bool:
    # The pattern is slow. Most text has neither 18 of `./0-9` in a row, nor `e-` between digits.
    offsets, data = spans(values)
    text = data[offsets[0] : offsets[-1]]
    numeric = run = text - ord(".") <= ord("9") - ord(".")
    for step in 1, 2, 4, 8, 2:
        run = run[step:] & run[:-step]
    exponent = (text[1:-2] | 0x20 == ord("e")) & (text[2:-1] == ord("-"))
    if not run.any() and not (exponent & numeric[:-3] & numeric[3:]).any():
        return False
    return bool(pc.match_substring_regex(values, _DOUBTFUL_NUMBER).true_count)
