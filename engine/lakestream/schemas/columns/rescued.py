"""Holds the values that do not fit their columns, and writes and reads the column `__rescued`.

That column has a JSON object, or null. Each key is the path of a value in its record, such as
`items[2].price` or `scores["a.b"]`, and `$` stands for the whole record. Paths have the names of
fields, not those of columns. Where one path leads through another, the longer one is the exact one.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.buffers import concatenated, may_contain
from lakestream.schemas.errors import BadValue, shorten

Positions: TypeAlias = npt.NDArray[np.int64]
WHOLE_RECORD = "$"
RECORD_TIMESTAMP = "$timestamp"  # The path of a timestamp that `__timestamp` cannot hold.
_PUNCTUATION = '.[]"$'
_NEEDS_BRACKETS = f"^$|[{re.escape(_PUNCTUATION)}]"
_ESCAPED = b'"\\' + bytes(range(0x20))  # In a JSON string.
_needs_brackets = re.compile(_NEEDS_BRACKETS).search
_STEP = re.compile(r'\.?([^.\[\]"$]+)|\[([0-9]+|"(?:[^"\\]|\\.)*")\]', re.DOTALL)
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Cause(StrEnum):
    """Why a value was rescued."""

    TYPE = "type"  # It is of another type than its column.
    RANGE = "range"  # It is too large, too early or too precise for its column.
    NO_COLUMN = "no column"
    MISSING = "missing"  # Its schema requires it, and it is absent or null.
    FLOORED = "floored"  # A time's digits below the microsecond, or half a surrogate pair.
    EMPTY = "empty"  # An array or object that shows no type yet, and so has no column.

    @property
    def is_expected(self) -> bool:
        """Whether ordinary records cause it, so that there is nothing for a user to mend."""
        return self in (Cause.FLOORED, Cause.EMPTY)


class Inexact(BadValue):
    """Raised by a column type that can hold only something near the value, or that knows a better
    form for it than its parser's. `exact` is what `__rescued` gets; by default the value itself."""

    def __init__(self, problem: str, cause: Cause, nearest: Any = None, exact: Any = None) -> None:
        super().__init__(problem)
        self.cause, self.nearest, self.exact = cause, nearest, exact


@dataclass(frozen=True)
class Rescued:
    """Values of one field that were rescued for one reason. A row may have several, in a list."""

    rows: Positions  # Indexes into the array that they came from. In a run: the records' positions.
    texts: pa.Array  # Each value as JSON.
    cause: Cause
    problem: str  # It never quotes a value, since it is shown in status and logs.
    field: tuple[str, ...] = ()  # The names that lead to it, without list indexes or map keys.
    # The way to each from the array's values, in which every step begins with `.` or `[`.
    paths: pa.Array | str = ""

    @property
    def reason(self) -> str:
        where = ".".join(map(shorten, self.field))
        return f"field {where}: {self.problem}" if self.field else self.problem

    def within(self, name: str) -> Self:
        """The same values, as seen from the struct whose member `name` they are in."""
        return replace(self, field=(name, *self.field), paths=concatenated(step(name), self.paths))

    def within_items(self, containers: pa.Array) -> Self:
        """The same values, as seen from the lists or maps in whose `values` they are."""
        offsets = containers.offsets.to_numpy()
        owners = np.searchsorted(offsets, self.rows, side="right") - 1
        if pa.types.is_map(containers.type):
            steps = steps_of(containers.keys.take(self.rows))
        else:
            steps = concatenated("[", pa.array(self.rows - offsets[owners]).cast(pa.string()), "]")
        # A slice shares its `values` with rows outside it, and a null may have some too.
        inside = (owners >= 0) & (owners < len(containers))
        inside[inside] = containers.is_valid().to_numpy(zero_copy_only=False)[owners[inside]]
        return replace(self, rows=owners, paths=concatenated(steps, self.paths)).part(inside)

    def below(self, name: str) -> Self | None:
        """The inverse of `within`, or None if the values are elsewhere."""
        if self.field[:1] != (name,):
            return None
        skip = len(step(name))
        paths = self.paths
        rest = paths[skip:] if isinstance(paths, str) else pc.utf8_slice_codeunits(paths, skip)
        return replace(self, field=self.field[1:], paths=rest)

    def because(self, problem: str) -> Self:
        return replace(self, problem=problem)

    def path_array(self) -> pa.Array:
        paths = self.paths
        return pa.repeat(paths, len(self.rows)) if isinstance(paths, str) else paths

    def at(self, positions: Positions) -> Self:
        """The same values, given the position of each row."""
        return replace(self, rows=positions[self.rows])

    def part(self, chosen: npt.NDArray[np.bool_]) -> Self:
        if chosen.all():
            return self
        paths = self.paths if isinstance(self.paths, str) else self.paths.filter(chosen)
        return replace(self, rows=self.rows[chosen], texts=self.texts.filter(chosen), paths=paths)


def among(rescued: Iterable[Rescued], positions: Positions) -> list[Rescued]:
    """Returns the values of these positions."""
    if not (rescued := list(rescued)):
        return []
    rows = [each.rows for each in rescued]
    masks = np.split(np.isin(np.concatenate(rows), positions), np.cumsum(list(map(len, rows))))
    parts = map(Rescued.part, rescued, masks)
    return [part for part in parts if len(part.rows)]


def step(to: str | int) -> str:
    """Spells one step of a path: to a member or a map's key, or to a list's index."""
    if isinstance(to, str) and not _needs_brackets(to):
        return f".{to}"
    return f"[{_encode(to).decode()}]"


def steps_of(keys: pa.Array) -> pa.Array:
    if keys.type != pa.string():
        keys = pa.array(map(str, keys.to_pylist()), pa.string())
    if not may_contain(keys, _PUNCTUATION.encode()) and pc.binary_length(keys).to_numpy().all():
        return concatenated(".", keys)
    odd = pc.match_substring_regex(keys, _NEEDS_BRACKETS)
    return pc.if_else(odd, concatenated("[", quoted(keys), "]"), concatenated(".", keys))


def spelled(path: Iterable[str | int]) -> str:
    return "".join(map(step, path)).removeprefix(".") or WHOLE_RECORD


def parse_path(text: str) -> tuple[str | int, ...]:
    """The inverse of `spelled`. What is no field of the record's value has an empty path."""
    if text.startswith(WHOLE_RECORD):
        return ()
    return tuple(name or json.loads(inner) for name, inner in _STEP.findall(text))


def quoted(texts: pa.Array) -> pa.Array:
    """Returns each text as a JSON string."""
    if not may_contain(texts, _ESCAPED):
        return concatenated('"', texts, '"')
    return pa.array([t if t is None else _encode(t) for t in texts.to_pylist()], pa.string())


def column_of(rescued: Sequence[Rescued], positions: Positions) -> pa.Array:
    """Returns `__rescued` for the rows at these ascending positions.

    Of two values under one path the first is kept, since the second was made from its nearest.
    """
    if not (rescued := among(rescued, positions)):
        return pa.nulls(len(positions), pa.string())
    rows = np.searchsorted(positions, np.concatenate([each.rows for each in rescued]))
    members = pa.concat_arrays([_members(each) for each in rescued])
    if (np.diff(rows) <= 0).any():
        keys = pa.concat_arrays([_keys(each.path_array()) for each in rescued])
        names = keys.dictionary_encode().indices.to_numpy()
        order = np.unique(rows * len(keys) + names, return_index=True)[1]
        rows, members = rows[order], members.take(order)
    counts = np.bincount(rows, minlength=len(positions))
    offsets = np.cumulative_sum(counts, dtype=np.int32, include_initial=True)
    lists = pa.ListArray.from_arrays(offsets, members, mask=pa.array(counts == 0))
    return concatenated("{", pc.binary_join(lists, ","), "}")


def read_column(texts: pa.Array) -> list[Rescued]:
    """The inverse of `column_of`, but for the fields and causes, which are not stored."""
    rows: list[int] = []
    paths: list[str] = []
    values: list[bytes] = []
    present = pc.indices_nonzero(texts.is_valid())
    for row, text in zip(present.to_pylist(), texts.drop_null().to_pylist(), strict=True):
        try:
            found = _decode(text)
        except msgspec.DecodeError:  # A record's own field had this name before it was reserved.
            found = {"__rescued": msgspec.Raw(_encode(text))}
        rows += [row] * len(found)
        paths += found
        values += map(bytes, found.values())
    arrays = pa.array(values, pa.string()), pa.array(paths, pa.string())
    return [Rescued(np.array(rows, np.int64), arrays[0], Cause.TYPE, "", (), arrays[1])]


def _members(rescued: Rescued) -> pa.Array:
    """Each value as a member of a JSON object."""
    return concatenated(_keys(rescued.paths), ":", rescued.texts)


def _keys(paths: pa.Array | str) -> pa.Array | str:
    if isinstance(paths, str):
        return _encode(paths.removeprefix(".") or WHOLE_RECORD).decode()
    paths = pc.ascii_ltrim(paths, ".")
    is_whole = pc.equal(pc.binary_length(paths), 0)
    return quoted(pc.if_else(is_whole, WHOLE_RECORD, paths) if is_whole.true_count else paths)
