"""The one rule that turns a field's name into a column's.

A field keeps its name unless that name is empty, is reserved, differs only in case from a column
that came earlier, or ends in `__` and digits. It then gets the first free suffix of `__2`, `__3`,
and so on. Removing one such suffix always gives the field back, so the table's own columns are
the only record that is needed.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

import pyarrow as pa

RESERVED = (
    "__partition",
    "__offset",
    "__timestamp",
    "__key",
    "__headers",
    "__row_version",
    "__row_deleted",
)
ROW_IMAGES = ("before", "after")  # the members of a change event that hold the table's columns

_SUFFIX = re.compile(r"__[0-9]+\Z")


def field_name(column: str) -> str:
    return _SUFFIX.sub("", column)


def _folded(name: str) -> str:
    return name.upper().casefold()


class Names:
    """The names that are given out among the members of one struct, and below them."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {"", *map(_folded, reserved)}
        self._columns: dict[str, tuple[str, Names]] = {}
        self._suffixes: dict[str, Iterable[int]] = {}

    @classmethod
    def of_table(cls, columns: pa.Schema | None) -> Names:
        names = cls(RESERVED)
        names._adopt(pa.struct(value_columns(columns)))
        return names

    def enveloped(self) -> Names:
        names = Names(ROW_IMAGES)
        names._columns = {image: (image, self) for image in ROW_IMAGES}
        return names

    def apply(self, arrow: pa.DataType) -> pa.DataType:
        """The same type with its fields named as columns."""
        if pa.types.is_struct(arrow):
            fields = []
            for field in arrow:
                column, below = self._columns.get(field.name) or self._give(field.name)
                fields.append(field.with_name(column).with_type(below.apply(field.type)))
            return pa.struct(fields)
        if pa.types.is_map(arrow):
            return pa.map_(arrow.key_type, self.apply(arrow.item_type))
        if pa.types.is_list(arrow):
            return pa.list_(self.apply(arrow.value_type))
        return arrow

    def width(self) -> int:
        """How many of the names are those of columns without members."""
        return sum(below.width() or 1 for _, below in self._columns.values())

    def unnamed(self, arrow: pa.DataType) -> int:
        """How many columns without members `apply` would name."""
        if pa.types.is_map(arrow):
            return self.unnamed(arrow.item_type)
        if pa.types.is_list(arrow):
            return self.unnamed(arrow.value_type)
        return sum(
            self._columns[field.name][1].unnamed(field.type)
            if field.name in self._columns
            else Names().unnamed(field.type) or 1
            for field in (arrow if pa.types.is_struct(arrow) else ())
        )

    def _adopt(self, arrow: pa.DataType) -> None:
        if pa.types.is_struct(arrow):
            for column in arrow:
                self._taken.add(_folded(column.name))
                _, below = self._columns.setdefault(field_name(column.name), (column.name, Names()))
                below._adopt(column.type)
        elif pa.types.is_map(arrow):
            self._adopt(arrow.item_type)
        elif pa.types.is_list(arrow):
            self._adopt(arrow.value_type)

    def _give(self, name: str) -> tuple[str, Names]:
        column = name
        if _SUFFIX.search(name) or _folded(name) in self._taken:
            numbers = self._suffixes.setdefault(_folded(name), itertools.count(2))
            suffixed = (f"{name}__{number}" for number in numbers)
            column = next(free for free in suffixed if _folded(free) not in self._taken)
        self._taken.add(_folded(column))
        self._columns[name] = column, Names()
        return self._columns[name]


def value_columns(columns: pa.Schema | None) -> list[pa.Field]:
    return [column for column in columns or () if column.name not in RESERVED]
