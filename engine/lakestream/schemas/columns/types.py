"""Column types, each of which converts the output of a format's parser to its Arrow `type`.

`read` converts one Python value, and defines the result. `read_array` converts what a bulk parser
made of many values: it gives the same result or raises, even for values that `read` accepts. Given
a list, it may instead add to it what a `Rescuer` would have rescued.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.rescued import Rescued
from lakestream.schemas.errors import BadValue, InvalidSchema, expected, shorten

BRANCH = "branch"  # The key of the metadata that marks the members of a union's struct.


@dataclass(frozen=True, eq=False)
class Scalar:
    """A column type without members, such as a number or a string."""

    type: pa.DataType
    read: Callable[[Any], Any]
    bulk_type: pa.DataType | None = None  # What a bulk parser must give; None if it cannot.
    read_all: Callable[[pa.Array], pa.Array] | None = None  # By default, `read` on each value.
    # Takes the place of `read_all` where values may be rescued.
    rescue_all: Callable[[pa.Array], tuple[pa.Array, list[Rescued]]] | None = None
    unit: str | None = None  # What the integer counts, for a time that is encoded as one.

    def read_array(self, array: pa.Array, rescued: list[Rescued] | None = None) -> pa.Array:
        if array.type == pa.string():
            # Bulk parsers do not check UTF-8.
            if self.bulk_type == pa.binary():
                array = array.view(pa.binary())
            else:
                array.validate(full=True)
        if self.rescue_all and rescued is not None:
            array, found = self.rescue_all(array)
            rescued += found
            return array
        if self.read_all:
            return self.read_all(array)
        read = self.read
        return pa.array([None if v is None else read(v) for v in array.to_pylist()], self.type)


@dataclass(frozen=True, eq=False)
class Field:
    """A named member of a `Struct`."""

    name: str
    column_type: ColumnType
    required: bool = False
    metadata: Mapping[str, str] | None = None

    @classmethod
    def branch(cls, name: str, column_type: ColumnType) -> Field:
        return cls(name, column_type, metadata={BRANCH: ""})

    @property
    def arrow(self) -> pa.Field:
        metadata = self.metadata
        if isinstance(self.column_type, Scalar) and self.column_type.unit:
            metadata = {**(metadata or {}), "unit": self.column_type.unit}
        return pa.field(self.name, self.column_type.type, metadata=metadata)


@dataclass(frozen=True, eq=False)
class Struct:
    """A struct, read from a dict. Its Arrow fields are nullable: a null parent makes them null."""

    fields: tuple[Field, ...]
    closed: bool = False  # Whether an undeclared member is rescued. Otherwise it is passed over.
    # Turns the parser's value into the dict, where it is not one, as for a member of a union.
    prepare: Callable[[Any], Any] | None = None
    # The bulk parser's name for each field, where it may give them in another order.
    bulk_names: tuple[str, ...] = ()

    @classmethod
    def of_unique(cls, fields: list[Field]) -> Struct:
        names: set[str] = set()
        for member in fields:
            if member.name in names:
                raise InvalidSchema(f"the field {shorten(member.name)} is declared twice")
            names.add(member.name)
        return cls(tuple(fields))

    @cached_property
    def type(self) -> pa.DataType:
        return pa.struct(member.arrow for member in self.fields)

    @cached_property
    def by_name(self) -> dict[str, Field]:
        return {member.name: member for member in self.fields}

    @cached_property
    def width(self) -> int:
        return sum(width(member.column_type) for member in self.fields) or 1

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
                    item = member.column_type.read(item)
                elif member.required:
                    raise BadValue("it is required, and is missing or null")
                row.append(item)
        except BadValue as error:
            raise error.within(member.name) from None
        return tuple(row)

    def read_array(self, array: pa.Array, rescued: list[Rescued] | None = None) -> pa.Array:
        if not self.fields:
            return array
        columns, given = [], array.flatten()
        if self.bulk_names:
            by_name = dict(zip(array.type.names, given, strict=True))
            given = [by_name[name] for name in self.bulk_names]
        for member, column in zip(self.fields, given, strict=True):
            if member.required and column.null_count > array.null_count:
                raise BadValue("a required field is missing")
            with _below(rescued, partial(Rescued.within, name=member.name)) as inner:
                columns.append(member.column_type.read_array(column, inner))
        return pa.StructArray.from_arrays(columns, fields=list(self.type), mask=null_mask(array))


@dataclass(frozen=True, eq=False)
class List:
    """A list, whose items may be null."""

    item: ColumnType

    @cached_property
    def type(self) -> pa.DataType:
        return pa.list_(self.item.type)

    def read(self, value: Any) -> list[Any]:
        if type(value) is not list:
            raise expected("an array", value)
        read = self.item.read
        return [None if item is None else read(item) for item in value]

    def read_array(self, array: pa.Array, rescued: list[Rescued] | None = None) -> pa.Array:
        with _below(rescued, partial(Rescued.within_items, containers=array)) as inner:
            items = self.item.read_array(array.values, inner)
        return pa.ListArray.from_arrays(array.offsets, items, self.type, mask=null_mask(array))


@dataclass(frozen=True, eq=False)
class Map:
    """A map. It is read from a dict, so no key occurs twice, which some table readers fail on."""

    key: Scalar
    item: ColumnType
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

    def read_array(self, array: pa.Array, rescued: list[Rescued] | None = None) -> pa.Array:
        keys = self.key.read_array(array.keys)
        owners = pc.list_parent_indices(pa.ListArray.from_arrays(array.offsets, keys))
        entries = pa.table({"owner": owners, "key": keys})
        if len(entries.group_by(["owner", "key"], use_threads=False).aggregate([])) < len(keys):
            raise BadValue("a key occurs twice")
        with _below(rescued, partial(Rescued.within_items, containers=array)) as inner:
            items = self.item.read_array(array.items, inner)
        return pa.MapArray.from_arrays(array.offsets, keys, items, self.type, mask=null_mask(array))


ColumnType: TypeAlias = Scalar | Struct | List | Map


@contextmanager
def _below(
    rescued: list[Rescued] | None, lifted: Callable[[Rescued], Rescued]
) -> Iterator[list[Rescued] | None]:
    """Gives the list for what a member's values rescue, and then adds those to its parent's."""
    inner: list[Rescued] = []
    yield None if rescued is None else inner
    if rescued is not None:
        rescued += map(lifted, inner)


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def members(column_type: ColumnType) -> list[ColumnType]:
    match column_type:
        case Struct():
            return [member.column_type for member in column_type.fields]
        case List():
            return [column_type.item]
        case Map():
            return [column_type.key, column_type.item]
    return []


def width(column_type: ColumnType) -> int:
    """The number of leaf columns in the type."""
    if isinstance(column_type, Struct):
        return column_type.width
    return 1 if isinstance(column_type, Scalar) else sum(map(width, members(column_type)))
