"""Parses JSON in bulk: msgspec fills typed objects, and their fields become Arrow columns."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, chain
from operator import attrgetter
from types import GenericAlias
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple

from lakestream.schemas.columns.convert import BulkUnsupported
from lakestream.schemas.columns.decoded import spans
from lakestream.schemas.columns.types import ColumnType, List, Map, Scalar, Struct, members
from lakestream.schemas.errors import BadValue

_PYTHON_TYPES = {pa.bool_(): bool, pa.int64(): int, pa.float64(): float, pa.string(): str}

# Few enough that the objects are still in the processor's cache when they become columns.
_STEP_ROWS = 1024

# Numbers that may be rounded on their way to a double: of over 17 digits, or very small.
_INEXACT_NUMBER = "|".join(
    [
        *(rf"[1-9][0-9]{{{whole - 1}}}\.[0-9]{{{18 - whole}}}" for whole in range(1, 18)),
        r"\.0*[1-9][0-9]{17}",
        r"\.0{18}",
        r"[0-9]{18}[.eE]",
        r"[0-9][eE]-0*[1-9][0-9]{2,}[\s,}\]]",
    ]
)


class _Plan(NamedTuple):
    python: Any  # The type that msgspec decodes a value to.
    to_arrow: Callable[[list[Any]], pa.Array]


def bulk_parser(row: Struct) -> Callable[[pa.Array], pa.Array] | None:
    try:
        plan = _plan(row)
    except BulkUnsupported:
        return None
    decode, has_doubles = msgspec.json.Decoder(plan.python).decode, _has_doubles(row)

    def parse_all(values: pa.Array) -> pa.Array:
        values.cast(pa.string())  # Checks UTF-8, also in the fields that msgspec skips.
        if has_doubles and _has_inexact_number(values):
            raise BadValue("a number needs a closer look")
        texts = values.to_pylist()
        parts = (texts[start : start + _STEP_ROWS] for start in range(0, len(texts), _STEP_ROWS))
        return pa.concat_arrays([plan.to_arrow(list(map(decode, part))) for part in parts])

    return parse_all


def _plan(column_type: ColumnType) -> _Plan:
    if isinstance(column_type, Scalar):
        if (arrow := column_type.bulk_type) not in _PYTHON_TYPES:
            raise BulkUnsupported
        return _Plan(_PYTHON_TYPES[arrow], partial(pa.array, type=arrow))
    plans = [_plan(member) for member in members(column_type)]
    if isinstance(column_type, List):
        return _Plan(GenericAlias(list, plans[0].python | None), partial(_lists, plans[0]))
    if isinstance(column_type, Map) and plans[0].python is str:
        return _Plan(GenericAlias(dict, (str, plans[1].python | None)), partial(_maps, plans[1]))
    if isinstance(column_type, Map) or column_type.prepare:
        raise BulkUnsupported
    try:
        python = msgspec.defstruct(
            "Object",
            [(f"f{number}", plan.python | None, None) for number, plan in enumerate(plans)],
            rename={f"f{number}": name for number, name in enumerate(column_type.by_name)},
            forbid_unknown_fields=column_type.closed,
            gc=False,
        )
    except ValueError:  # msgspec refuses a field name that needs escaping.
        raise BulkUnsupported from None
    leaves = [member for member in members(column_type) if isinstance(member, Scalar)]
    if len(leaves) == len(plans):
        arrow = pa.struct((f"f{number}", leaf.bulk_type) for number, leaf in enumerate(leaves))
        return _Plan(python, partial(_flat_structs, arrow))
    return _Plan(python, partial(_structs, plans, python()))


def _flat_structs(arrow: pa.DataType, objects: list[Any]) -> pa.Array:
    return pa.array([None if found is None else astuple(found) for found in objects], arrow)


def _structs(plans: list[_Plan], empty: Any, objects: list[Any]) -> pa.Array:
    mask = _null_mask(objects)
    if mask is not None:
        objects = [empty if found is None else found for found in objects]
    names = [f"f{number}" for number in range(len(plans))]
    columns = [
        plan.to_arrow(list(map(attrgetter(name), objects)))
        for name, plan in zip(names, plans, strict=True)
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


def _has_doubles(column_type: ColumnType) -> bool:
    return column_type.type == pa.float64() or any(map(_has_doubles, members(column_type)))


def _has_inexact_number(values: pa.Array) -> bool:
    # The pattern is slow. Most text has neither 18 of `./0-9` in a row, nor `e-` between digits.
    offsets, data = spans(values)
    text = data[offsets[0] : offsets[-1]]
    numeric = run = text - ord(".") <= ord("9") - ord(".")
    for step in 1, 2, 4, 8, 2:
        run = run[step:] & run[:-step]
    exponent = (text[1:-2] | 0x20 == ord("e")) & (text[2:-1] == ord("-"))
    if not run.any() and not (exponent & numeric[:-3] & numeric[3:]).any():
        return False
    return bool(pc.match_substring_regex(values, _INEXACT_NUMBER).true_count)
