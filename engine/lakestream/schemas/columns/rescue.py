"""Reads a value that its column type refuses, keeping what fits and rescuing the rest."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from lakestream.schemas import json_text
from lakestream.schemas.columns.half_pairs import Cut
from lakestream.schemas.columns.rescued import Cause, Inexact, Rescued, step
from lakestream.schemas.columns.types import ColumnType, List, Map, Struct
from lakestream.schemas.errors import BadValue, OverLimit
from lakestream.schemas.limits import FREE_PATH_BYTES, PATH_BYTES_PER_BYTE

MISSING = "it is required, and is missing or null"
NO_COLUMN = "it has no column"
_HALF_PAIR = "the string has half a surrogate pair, which a table cannot hold"

_Field = tuple[str, ...]
_Path = tuple[str | int, ...]
_Kind = tuple[_Field, Cause, str]  # With the problem.


class Rescuer:
    """Reads values one by one, and collects what their columns cannot hold."""

    def __init__(self) -> None:
        self._found: dict[_Kind, list[tuple[int, str, str]]] = defaultdict(list)
        self._pending: list[tuple[_Kind, str, str]] = []
        # Names that have no column may be data, so the first stands for all of one struct.
        self._first_undeclared: dict[_Field, str] = {}
        self._path_bytes = math.inf

    def read(self, column_type: ColumnType, value: Any, row: int, size: float = math.inf) -> Any:
        """Like the type's own `read`, but raises only `OverLimit`, and then keeps nothing.

        `size` is the value's in bytes, which bounds the length of the paths within it.
        """
        self._begin(size)
        result = self._read(column_type, value, (), ())
        self._end(row)
        return result

    def keep_cuts(self, row_type: Struct, cuts: list[Cut], row: int, size: int) -> None:
        """Rescues the strings that `half_pairs` has replaced in a record. Raises as `read` does."""
        self._begin(size)
        for path, exact in cuts:
            self._keep((_field_at(row_type, path), Cause.FLOORED, _HALF_PAIR), path, exact)
        self._end(row)

    def _begin(self, size: float) -> None:
        self._pending.clear()
        self._path_bytes = FREE_PATH_BYTES + PATH_BYTES_PER_BYTE * size

    def _end(self, row: int) -> None:
        for kind, path, text in self._pending:
            self._found[kind].append((row, path, text))

    def rescued(self) -> list[Rescued]:
        result = []
        for (field, cause, problem), values in self._found.items():
            rows, paths, texts = zip(*values, strict=True)
            indexes = np.array(rows, np.int64)
            result.append(Rescued(indexes, pa.array(texts), cause, problem, field, pa.array(paths)))
        return result

    def _read(self, column_type: ColumnType, value: Any, field: _Field, path: _Path) -> Any:
        if value is None:
            return None
        try:
            return column_type.read(value)
        except OverLimit:
            raise
        except BadValue as error:
            refusal = error
        parts = value
        if isinstance(column_type, Struct | Map) and column_type.prepare:
            parts = None
            with suppress(BadValue):
                parts = column_type.prepare(value)
        if isinstance(column_type, Struct) and type(parts) is dict:
            return self._struct(column_type, parts, field, path)
        if isinstance(column_type, List) and type(parts) is list:
            items = enumerate(parts)
            return [self._read(column_type.item, v, field, (*path, n)) for n, v in items]
        if isinstance(column_type, Map) and type(parts) is dict:
            with suppress(BadValue):  # A key is never approximated, so the whole map is rescued.
                keys = list(map(column_type.key.read, parts))
                parts = list(zip(keys, parts.items(), strict=True))
            if type(parts) is list:
                item = column_type.item
                return [(k, self._read(item, v, field, (*path, str(n)))) for k, (n, v) in parts]
        if not isinstance(refusal, Inexact) or refusal.is_nested:
            self._keep((field, Cause.TYPE, refusal.problem), path, value)
            return None
        exact = value if refusal.exact is None else refusal.exact
        self._keep((field, refusal.cause, refusal.problem), path, exact)
        return refusal.nearest

    def _struct(self, struct: Struct, value: dict[str, Any], field: _Field, path: _Path) -> Any:
        row = []
        for member in struct.fields:
            item, name = value.get(member.name), member.name
            if item is not None:
                item = self._read(member.column_type, item, (*field, name), (*path, name))
            elif member.required:
                kind = (*field, name), Cause.MISSING, MISSING
                self._keep(kind, (*path, name), None)
            row.append(item)
        for name, item in value.items() if struct.closed else ():
            if name not in struct.by_name and item is not None:
                first = self._first_undeclared.setdefault(field, name)
                kind = (*field, first), Cause.NO_COLUMN, NO_COLUMN
                self._keep(kind, (*path, name), item)
        return tuple(row)

    def _keep(self, kind: _Kind, path: _Path, value: Any) -> None:
        spelled = "".join(map(step, path))
        self._path_bytes -= len(spelled)
        if self._path_bytes < 0:
            raise OverLimit("the paths of its rescued values are too long for a record of its size")
        self._pending.append((kind, spelled, json_text.exact(value)))


def _field_at(column_type: ColumnType, path: _Path) -> _Field:
    """The names in a path that are those of columns."""
    field = []
    for to in path:
        if isinstance(column_type, List | Map):
            column_type = column_type.item
        elif isinstance(column_type, Struct) and (member := column_type.by_name.get(str(to))):
            field.append(member.name)
            column_type = member.column_type
        else:
            break
    return tuple(field)
