"""Builds the typed parser for a row type, and loosens it for the fields that are often dirty.

A typed parser is the fastest, but refuses a record with any value of another kind, or any name that
it does not know. So it learns which fields to take as they come, and which other names to expect.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import GenericAlias
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw

from lakestream.schemas.columns.buffers import spans
from lakestream.schemas.columns.types import ColumnType, List, Map, Scalar, Struct
from lakestream.schemas.json.parsed import PRIMITIVES, Shape

_KINDS = {arrow: kind for kind, arrow in PRIMITIVES.items()}
_MAX_EXTRA_NAMES = 16  # Of one struct. With more, its objects are parsed as they come.
_MAX_LESSONS = 8
_NULL = Raw(b"null")
_tiny_exponent = re.compile(rb"[eE]-[0-9]{3,}[\s,}\]]").match

_Path = tuple[str | None, ...]  # None stands for the items of a list or a map.


class TypedParser:
    """Parses the records of one call. `depth` is the most that a value may be nested."""

    def __init__(self, row: Struct, depth: int) -> None:
        self._row, self._depth = row, depth
        self._loose: set[_Path] = set()
        self._extra: dict[_Path, dict[str, None]] = defaultdict(dict)
        self._lessons = 0
        self._has_doubles = False
        self._doubles_as_text = False

    @cached_property
    def _built(self) -> tuple[Shape, Callable[[bytes], Any]]:
        shape = self._shape(self._row, ())
        return shape, msgspec.json.Decoder(shape.python, float_hook=Raw).decode

    @property
    def is_useful(self) -> bool:
        return bool(self._built[0].members)

    def parse(self, values: pa.Array) -> tuple[list[Any], Shape, list[int]]:
        """Returns the records that it takes, their shape, and the indexes of the others."""
        if self.is_useful and self._has_doubles and _may_have_long_numbers(values):
            self.keep_texts_of_doubles()
        shape, decode = self._built
        texts = iter(values.to_pylist())
        records: list[Any] = []
        refused: list[int] = []
        while True:
            try:
                records.extend(map(decode, texts))  # It keeps those before a refusal.
            except (ValueError, RecursionError):
                refused.append(len(records) + len(refused))
            else:
                return records, shape, refused

    def keep_texts_of_doubles(self) -> None:
        if not self._doubles_as_text:
            self._doubles_as_text, self._has_doubles = True, False
            vars(self).pop("_built", None)

    def learn(self, records: list[Any]) -> None:
        """Takes records like these from now on."""
        self._lessons += 1
        if self._lessons > _MAX_LESSONS:
            self._loose.add(())
        for record in records:
            if type(record) is dict:
                self._learn(self._built[0], record, ())
        vars(self).pop("_built", None)

    def _learn(self, shape: Shape, value: Any, path: _Path) -> None:
        kind = type(value)
        if value is None or shape.kind in (None, Raw):
            return
        if kind is not shape.kind:
            if shape.kind is not float or kind not in (int, Raw):
                self._loose.add(path)
        elif shape.item:
            for item in value.values() if kind is dict else value:
                self._learn(shape.item, item, (*path, None))
        elif shape.members:
            for name, item in value.items():
                if name in shape.members:
                    self._learn(shape.members[name], item, (*path, name))
                elif shape.python.__struct_config__.forbid_unknown_fields:
                    self._extra[path][name] = None

    def _shape(self, column_type: ColumnType, path: _Path) -> Shape:
        loose = self._loose_shape(path)
        if path in self._loose or len(self._extra.get(path, ())) > _MAX_EXTRA_NAMES:
            return loose
        if isinstance(column_type, Scalar):
            kind = _KINDS.get(column_type.bulk_type)
            if kind is float and self._doubles_as_text:
                # Only a struct's member can be passed over and still be null.
                return loose if path[-1] is None else Shape(Raw, Raw, depth=loose.depth)
            self._has_doubles |= kind is float
            return Shape(kind, kind) if kind else loose
        if not is_read_in_bulk(column_type):
            return loose
        if isinstance(column_type, Struct):
            return self._struct(column_type, path)
        item = self._shape(column_type.item, (*path, None))
        if isinstance(column_type, List):
            return Shape(GenericAlias(list, _or_null(item)), list, item=item)
        return Shape(GenericAlias(dict, (str, _or_null(item))), dict, item=item)

    def _struct(self, struct: Struct, path: _Path) -> Shape:
        members = {f.name: self._shape(f.column_type, (*path, f.name)) for f in struct.fields}
        members |= {name: self._loose_shape((*path, name)) for name in self._extra.get(path, ())}
        types = tuple((name, _or_null(shape)) for name, shape in members.items())
        try:
            python = _struct_class(types, struct.closed)
        except ValueError:  # msgspec refuses a name that needs escaping.
            return self._loose_shape(path)
        return Shape(python, dict, members) if members else self._loose_shape(path)

    def _loose_shape(self, path: _Path) -> Shape:
        return Shape(Any, depth=self._depth - len(path))


def is_read_in_bulk(container: Struct | List | Map) -> bool:
    """Whether a value for it is simply an array, or an object, of values for its members."""
    if isinstance(container, Map) and container.key.bulk_type != container.key.type:
        return False
    if isinstance(container, Map) and container.key.type != pa.string():
        return False
    return isinstance(container, List) or container.prepare is None


@lru_cache(maxsize=256)
def _struct_class(members: tuple[tuple[str, Any], ...], closed: bool) -> type:
    """To define a class and its decoder takes as long as to parse hundreds of records."""
    names = {f"f{number}": name for number, (name, _) in enumerate(members)}
    fields = [
        (f"f{number}", python, _NULL if python is Raw else None)
        for number, (_, python) in enumerate(members)
    ]
    return msgspec.defstruct("Object", fields, rename=names, forbid_unknown_fields=closed, gc=False)


def _or_null(shape: Shape) -> Any:
    return shape.python if shape.python in (Any, Raw) else shape.python | None


def _may_have_long_numbers(values: pa.Array) -> bool:
    """Whether the text has 18 of `./0-9` in a row, or an exponent of -100 or below."""
    offsets, data = spans(values)
    text = data[offsets[0] : offsets[-1]]
    numeric = text - ord(".") <= ord("9") - ord(".")
    run = digits = _bits(numeric)
    for step in 1, 2, 4, 8, 2:
        run &= run >> step
    if run:
        return True
    is_minus = text == ord("-")
    if not _bits(is_minus) & digits << 2 & ~digits << 1 & digits >> 1 & digits >> 2 & digits >> 3:
        return False
    at = np.flatnonzero(is_minus[1:] & (text[:-1] | 0x20 == ord("e")))
    return any(_tiny_exponent(text.data, start) for start in at.tolist())


def _bits(flags: Any) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
