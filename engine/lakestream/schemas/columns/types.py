"""A column's type, and the way to it from what a format's parser gives.

Every shape has two ways: `read` takes one Python value, and `read_array` takes what a bulk parser
made of many. `read` is the definition. `read_array` gives the same result or raises, and it may
raise for values that `read` accepts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.errors import BadValue, InvalidSchema, shorten
from lakestream.schemas.limits import MAX_COLUMN_DEPTH, MAX_COLUMNS

PAYLOAD = "payload"

_KINDS = {bool: "a boolean", str: "a string", list: "an array", dict: "an object", bytes: "bytes"}


def expected(kind: str, value: object) -> BadValue:
    """Names the kind of the value and not the value: reasons are shown in status and logs."""
    return BadValue(f"expected {kind}, found {_KINDS.get(type(value), 'a number')}")


@dataclass(frozen=True, eq=False)
class Scalar:
    type: pa.DataType
    read: Callable[[Any], Any]
    wire: pa.DataType | None = None  # what a bulk parser must give; None if it cannot
    read_all: Callable[[pa.Array], pa.Array] | None = None  # default: `read` for each value

    def read_array(self, array: pa.Array) -> pa.Array:
        if array.type == pa.string():
            # Bulk parsers do not check UTF-8.
            if self.wire == pa.binary():
                array = array.view(pa.binary())
            else:
                array.validate(full=True)
        if self.read_all:
            return self.read_all(array)
        read = self.read
        return pa.array([None if v is None else read(v) for v in array.to_pylist()], self.type)


@dataclass(frozen=True, eq=False)
class Field:
    name: str
    shape: Shape
    required: bool = False
    metadata: Mapping[str, str] | None = None


@dataclass(frozen=True, eq=False)
class Struct:
    """Read from a dict. Its Arrow fields are all nullable, as they are null under a null parent."""

    fields: tuple[Field, ...]
    closed: bool = False  # an undeclared member is an error
    # Turns the parser's value into the dict, where it is not one: a member of a union, say.
    prepare: Callable[[Any], Any] | None = None
    # The bulk parser's name for each field, where it may give them in another order.
    bulk_names: tuple[str, ...] = ()

    @cached_property
    def type(self) -> pa.DataType:
        return pa.struct(pa.field(f.name, f.shape.type, metadata=f.metadata) for f in self.fields)

    @cached_property
    def by_name(self) -> dict[str, Field]:
        return {member.name: member for member in self.fields}

    @cached_property
    def width(self) -> int:
        return sum(width(member.shape) for member in self.fields) or 1

    def read(self, value: Any) -> tuple[Any, ...]:
        if self.prepare:
            value = self.prepare(value)
        if type(value) is not dict:
            raise expected("an object", value)
        if self.closed and not value.keys() <= self.by_name.keys():
            extra = next(name for name in value if name not in self.by_name)
            raise BadValue("the schema does not allow it").within(extra)
        row = []
        try:
            for member in self.fields:
                item = value.get(member.name)
                if item is not None:
                    item = member.shape.read(item)
                elif member.required:
                    raise BadValue("it is required, and is missing or null")
                row.append(item)
        except BadValue as error:
            raise error.within(member.name) from None
        return tuple(row)

    def read_array(self, array: pa.Array) -> pa.Array:
        if not self.fields:
            return array
        columns, given = [], array.flatten()
        if self.bulk_names:
            by_name = dict(zip(array.type.names, given, strict=True))
            given = [by_name[name] for name in self.bulk_names]
        for member, column in zip(self.fields, given, strict=True):
            if member.required and column.null_count > array.null_count:
                raise BadValue("a required field is missing")
            columns.append(member.shape.read_array(column))
        return pa.StructArray.from_arrays(columns, fields=list(self.type), mask=null_mask(array))


@dataclass(frozen=True, eq=False)
class List:
    item: Shape

    @cached_property
    def type(self) -> pa.DataType:
        return pa.list_(self.item.type)

    def read(self, value: Any) -> list[Any]:
        if type(value) is not list:
            raise expected("an array", value)
        read = self.item.read
        return [None if item is None else read(item) for item in value]

    def read_array(self, array: pa.Array) -> pa.Array:
        items = self.item.read_array(array.values)
        return pa.ListArray.from_arrays(array.offsets, items, self.type, mask=null_mask(array))


@dataclass(frozen=True, eq=False)
class Map:
    """Read from a dict, so no key occurs twice: some readers of tables fail on one that does."""

    key: Scalar
    item: Shape
    prepare: Callable[[Any], Any] | None = None

    @cached_property
    def type(self) -> pa.DataType:
        return pa.map_(self.key.type, self.item.type)

    def read(self, value: Any) -> list[tuple[Any, Any]]:
        if self.prepare:
            value = self.prepare(value)
        if type(value) is not dict:
            raise expected("an object", value)
        key, item = self.key.read, self.item.read
        return [(key(k), None if v is None else item(v)) for k, v in value.items()]

    def read_array(self, array: pa.Array) -> pa.Array:
        keys = self.key.read_array(array.keys)
        owners = pc.list_parent_indices(pa.ListArray.from_arrays(array.offsets, keys))
        entries = pa.table({"owner": owners, "key": keys})
        if len(entries.group_by(["owner", "key"], use_threads=False).aggregate([])) < len(keys):
            raise BadValue("a key occurs twice")
        items = self.item.read_array(array.items)
        return pa.MapArray.from_arrays(array.offsets, keys, items, self.type, mask=null_mask(array))


Shape: TypeAlias = Scalar | Struct | List | Map


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def members(shape: Shape) -> list[Shape]:
    match shape:
        case Struct():
            return [member.shape for member in shape.fields]
        case List():
            return [shape.item]
        case Map():
            return [shape.key, shape.item]
    return []


def width(shape: Shape) -> int:
    """How many columns without members it has."""
    if isinstance(shape, Scalar):
        return 1
    return shape.width if isinstance(shape, Struct) else sum(map(width, members(shape)))


@dataclass
class ColumnBudget:
    """Stops a small schema from unfolding into a huge one by reusing its named types."""

    steps: int = 8 * MAX_COLUMNS

    def step(self, depth: int) -> None:
        self.steps -= 1
        if self.steps < 0:
            raise _too_wide()
        if depth > MAX_COLUMN_DEPTH:
            raise InvalidSchema(f"its columns are nested more than {MAX_COLUMN_DEPTH} deep")


def checked_row(row: Struct) -> Struct:
    if width(row) > MAX_COLUMNS:
        raise _too_wide()
    return row


def unique_fields(fields: list[Field]) -> tuple[Field, ...]:
    names: set[str] = set()
    for member in fields:
        if member.name in names:
            raise InvalidSchema(f"the field {shorten(member.name)} is declared twice")
        names.add(member.name)
    return tuple(fields)


def _too_wide() -> InvalidSchema:
    return InvalidSchema(f"it has more than {MAX_COLUMNS} columns, nested ones included")
