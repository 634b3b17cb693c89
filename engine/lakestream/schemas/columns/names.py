"""Turns the names of a schema's fields into the names of a table's columns.

A field keeps its name unless that name is empty, is reserved, differs only in case from a column
that came earlier, or ends in `__` and digits. It then gets the first free suffix of `__2`, `__3`,
and so on. Removing one such suffix always gives the field back, so the mapping can be read from
the table's columns and is stored nowhere else.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

import pyarrow as pa

_OF_RECORDS = ("__partition", "__offset", "__timestamp", "__key", "__headers")
RESCUED = "__rescued"
RESERVED = (*_OF_RECORDS, RESCUED, "__row_version", "__row_deleted")
# The member that holds the fields which a Protobuf message's schema does not declare, as they were
# encoded. No declared field can have this name.
UNKNOWN = "unknown fields"
ROW_IMAGES = ("before", "after")  # The fields of a change event that hold the table's columns.

_SUFFIX = re.compile(r"__[0-9]+\Z")


def field_name(column: str) -> str:
    return _SUFFIX.sub("", column)


def _fold_case(name: str) -> str:
    return name.upper().casefold()


class ColumnNames:
    """Assigns column names to the fields of one struct, and to the fields nested in them."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {"", *map(_fold_case, reserved)}
        self._columns: dict[str, tuple[str, ColumnNames]] = {}
        self._suffixes: dict[str, Iterable[int]] = {}

    @classmethod
    def of_table(cls, columns: pa.Schema | None) -> ColumnNames:
        names = cls(RESERVED)
        names._adopt(pa.struct(value_columns(columns)))
        return names

    def for_change_events(self) -> ColumnNames:
        names = ColumnNames(ROW_IMAGES)
        names._columns = {image: (image, self) for image in ROW_IMAGES}
        return names

    def apply(self, arrow: pa.DataType) -> pa.DataType:
        """Returns the same type with column names for its fields, assigning any that are new."""
        if not arrow.num_fields:
            return arrow
        if pa.types.is_struct(arrow):
            fields = []
            for field in arrow:
                column, below = self._columns.get(field.name) or self._assign(field.name)
                fields.append(field.with_name(column).with_type(below.apply(field.type)))
            return pa.struct(fields)
        if pa.types.is_map(arrow):
            return pa.map_(arrow.key_type, self.apply(arrow.item_type))
        if pa.types.is_list(arrow):
            return pa.list_(self.apply(arrow.value_type))
        return arrow

    def width(self) -> int:
        """The number of leaf columns that have a name."""
        return sum(below.width() or 1 for _, below in self._columns.values())

    def added_width(self, arrow: pa.DataType) -> int:
        """The number of leaf columns that `apply` would add."""
        return sum(
            self._columns[field.name][1].added_width(field.type)
            if field.name in self._columns
            else ColumnNames().added_width(field.type) or 1
            for field in _nested_fields(arrow)
        )

    def _adopt(self, arrow: pa.DataType) -> None:
        for column in _nested_fields(arrow):
            self._taken.add(_fold_case(column.name))
            name = field_name(column.name)
            _, below = self._columns.setdefault(name, (column.name, ColumnNames()))
            below._adopt(column.type)

    def _assign(self, name: str) -> tuple[str, ColumnNames]:
        column = name
        if _SUFFIX.search(name) or _fold_case(name) in self._taken:
            numbers = self._suffixes.setdefault(_fold_case(name), itertools.count(2))
            suffixed = (f"{name}__{number}" for number in numbers)
            column = next(free for free in suffixed if _fold_case(free) not in self._taken)
        self._taken.add(_fold_case(column))
        self._columns[name] = column, ColumnNames()
        return self._columns[name]


def _nested_fields(arrow: pa.DataType) -> Iterable[pa.Field]:
    if not arrow.num_fields:
        return ()
    while pa.types.is_map(arrow) or pa.types.is_list(arrow):
        arrow = arrow.item_type if pa.types.is_map(arrow) else arrow.value_type
    return arrow if pa.types.is_struct(arrow) else ()


def value_columns(columns: pa.Schema | None) -> list[pa.Field]:
    return [column for column in columns or () if column.name not in RESERVED]
