"""Pairs the delete and the insert that Debezium sends when a source row's key changes.

Each has the other's key in a header. They may be in different partitions, and so in different
blocks in either order: the one that comes first is remembered until its partner does.
"""

import base64
import json
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.decoded import DecodedRun
from lakestream.schemas.columns.hints import Hint, unit_of
from lakestream.schemas.errors import BadValue
from lakestream.schemas.json.connect import VARIABLE_DECIMAL
from lakestream.schemas.json.readers import reader_of
from lakestream.tables.state import digest
from lakestream.tables.toolkit.cast import as_array
from lakestream.tables.toolkit.columns import kind

OLD_KEY, NEW_KEY = "__debezium.oldkey", "__debezium.newkey"
_REMEMBERED = 1000  # A compacted topic has events whose partners never come.

Key = tuple[pa.Scalar, ...]
_Reader = Callable[[Any], pa.Scalar]
# By the name of a change: the columns that its insert left unchanged, or None for its delete.
Awaited = Mapping[str, tuple[str, ...] | None]


class KeyChangeEvent(NamedTuple):
    """The delete or the insert of one change of key."""

    position: int
    name: str  # The same for both events of one change.
    old: Key | None  # None where the header cannot be read.
    new: Key | None
    unchanged: tuple[str, ...] = ()  # The columns in which the insert has a placeholder.


@dataclass
class KeyChanges:
    """A block's key change events, sorted by where their partners are."""

    # Inserts, each with the position before which the old key has the row's previous values.
    inserts: list[tuple[KeyChangeEvent, int]] = field(default_factory=list)
    # Deletes whose insert is yet to come, and the inserts of such earlier deletes.
    early_deletes: list[KeyChangeEvent] = field(default_factory=list)
    late_inserts: list[int] = field(default_factory=list)
    # Deletes whose insert the table already has, with that insert's unchanged columns.
    late_deletes: list[KeyChangeEvent] = field(default_factory=list)


def headers_named(headers: pa.ChunkedArray, name: str) -> dict[int, bytes]:
    """Returns the value of that header, by the position of each record that has one."""
    lists = as_array(headers)
    names, values = lists.flatten().flatten()
    chosen = pc.and_(pc.equal(names, name), values.is_valid())
    if not chosen.true_count:
        return {}
    positions = pc.list_parent_indices(lists).filter(chosen)
    return dict(zip(positions.to_pylist(), values.filter(chosen).to_pylist(), strict=True))


def keys_in_headers(
    headers: Mapping[int, bytes], run: DecodedRun, names: tuple[str, ...], hinted: Container[str]
) -> list[DecodedRun]:
    """Returns the keys that can be read in the run's headers, typed as the run's own keys are.

    A header has no schema, and the table's columns do not say what its numbers count.
    """
    chosen = np.isin(run.positions, list(headers))
    rows = run.rows.select(names).filter(chosen)
    # Plain JSON's hinted values are read as they come, and the cast to the table converts them.
    readers = [
        pa.scalar if not run.declared and each.name in hinted else _reader(each)
        for each in rows.schema
    ]
    by_types: dict[tuple[pa.DataType, ...], dict[int, Key]] = defaultdict(dict)
    owns = zip(*map(as_array, rows.columns), strict=True)
    for position, own in zip(run.positions[chosen].tolist(), owns, strict=True):
        if key := _key_in(headers[position], names, readers, own):
            by_types[tuple(value.type for value in key)][position] = key
    runs = []
    for types, keys in by_types.items():
        arrays = list(map(pa.array, zip(*keys.values(), strict=True), types))
        found = pa.table(arrays, names=list(names))
        runs.append(replace(run, positions=np.array(list(keys)), rows=found, rescued=()))
    return runs


def _key_in(header: bytes, names: tuple[str, ...], readers: list[_Reader], own: Key) -> Key | None:
    """Parses a key from Connect's default header converter or JsonConverter."""
    try:
        given = json.loads(header, strict=False, parse_float=Decimal)
        if given.keys() == {"schema", "payload"}:
            given = given["payload"]
        if given.keys().isdisjoint(names):
            return None
        # The field that a router adds to a key is not in the header, and stays as it is.
        parts = zip(names, readers, own, strict=True)
        key = tuple(read(given[name]) if name in given else same for name, read, same in parts)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return None
    except (BadValue, pa.ArrowException):
        return None
    return key if all(value.is_valid and not kind(value.type) for value in key) else None


def event_of(
    position: int, old: Key | None, new: Key | None, lsn: int | None, unchanged: tuple[str, ...]
) -> KeyChangeEvent:
    """Names an event. PostgreSQL's `lsn` tells apart changes between the same two keys."""
    keys = [str(value.as_py()) for value in (*old, *new)] if old and new else []
    return KeyChangeEvent(position, digest(keys, lsn)[:16], old, new, unchanged)


def pair(
    deletes: list[KeyChangeEvent], inserts: list[KeyChangeEvent], awaited: Awaited
) -> tuple[KeyChanges, Awaited]:
    """Pairs events, which may come twice. Also returns what is awaited after this block."""
    changes, later = KeyChanges(), dict(awaited)
    by_name = defaultdict(list)
    for delete in deletes:
        by_name[delete.name].append(delete)
    for insert in inserts:
        if partners := by_name.get(insert.name):
            nearest = min(partners, key=lambda delete: abs(delete.position - insert.position))
            changes.inserts.append((insert._replace(old=nearest.old), nearest.position))
            later.pop(insert.name, None)
        elif awaited.get(insert.name, ()) is None:
            changes.late_inserts.append(insert.position)
            later.pop(insert.name, None)
        else:
            changes.inserts.append((insert, insert.position))
            later[insert.name] = insert.unchanged
    paired = {insert.name for insert in inserts}
    for name, (delete, *_) in by_name.items():
        if name in paired or delete.new is None:
            continue
        if (unchanged := awaited.get(name)) is None:
            changes.early_deletes.append(delete)
            later[name] = None
        else:
            changes.late_deletes.append(delete._replace(unchanged=unchanged))
            del later[name]
    return changes, dict(list(later.items())[-_REMEMBERED:])


def _reader(column: pa.Field) -> _Reader:
    if not pa.types.is_temporal(column.type):
        return partial(_typed, column.type)
    read = reader_of(Hint(column.type, unit_of(column))).read
    return lambda value: pa.scalar(read(value), column.type)


def _typed(type_: pa.DataType, value: Any) -> pa.Scalar:
    types = pa.types
    if type(value) is dict:
        value = VARIABLE_DECIMAL.read(value)
    elif type(value) is str and types.is_binary(type_):
        value = base64.b64decode(value, validate=True)
    elif type(value) is str and types.is_decimal(type_):
        digits = int.from_bytes(base64.b64decode(value, validate=True), signed=True)
        value = Decimal(f"{digits}e{-type_.scale}")
    elif types.is_floating(type_):
        value = float(value)
    if type(value) is Decimal and not types.is_decimal(type_):
        raise ValueError
    return pa.scalar(value, type_)
