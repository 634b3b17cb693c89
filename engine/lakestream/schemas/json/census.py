"""Counts what the values of one call show of each field, in bounded memory."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, Flag, auto
from typing import Any

import pyarrow as pa
from msgspec import Raw

from lakestream.schemas.columns.hints import EXACT_NUMBER, Rules
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.scalars import MAX_PRECISION
from lakestream.schemas.json.numbers import WHOLE_DOUBLES
from lakestream.schemas.json.parsed import NotFinite, Values, for_reading
from lakestream.schemas.limits import MAX_INFERRED_COLUMNS

_MAX_FIELDS = 100_000  # That one call counts. The values of further ones are rescued.
# Of each sort of name in one object that cannot become a map, but for names that keep coming.
_MAX_NAMES, _KEEPS_COMING = 2 * MAX_INFERRED_COLUMNS, 8
_FEW = 32  # So few values are looked at faster by Python than by Arrow.
_EXACT_BELOW = 10 ** (EXACT_NUMBER.precision - EXACT_NUMBER.scale)

is_word = re.compile(r"[^\W\d]*").fullmatch


class Kind(Enum):
    """The kinds of JSON value, but for null."""

    BOOLEAN = auto()
    NUMBER = auto()
    STRING = auto()
    ARRAY = auto()
    OBJECT = auto()


class Seen(Flag):
    """What there is among a field's numbers."""

    POINT = auto()  # A number that is not written as an integer.
    FRACTION = auto()  # One that a double holds and the field's integer column does not.
    OVER_INT = auto()
    OVER_LONG = auto()  # An integer that only `EXACT_NUMBER` holds.
    OVER_EXACT = auto()  # A longer one, of up to 38 digits.
    NO_DOUBLE = auto()  # An integer for `EXACT_NUMBER` that is not the value of a double,
    NO_PRINT = auto()  # nor what JavaScript and Go print for one.


_KINDS: dict[type, Kind] = {
    **dict.fromkeys((int, float, Raw, NotFinite), Kind.NUMBER),
    bool: Kind.BOOLEAN,
    str: Kind.STRING,
    list: Kind.ARRAY,
    dict: Kind.OBJECT,
}
_NOTHING = Seen(0)


@dataclass
class Scope:
    """What the fields of one row share."""

    rules: Rules
    fields_left: int = _MAX_FIELDS


class Census:
    """The count for one field. Its column, if it has one, counts as one more value."""

    __slots__ = (
        *("_names", "entries", "hint", "items", "kinds", "members", "objects"),
        *("path", "scope", "seen", "stored"),
    )

    def __init__(self, scope: Scope, path: tuple[str, ...], stored: pa.DataType | None) -> None:
        self.scope, self.path, self.stored = scope, path, stored
        hints = scope.rules.hints
        self.hint = hints.get(".".join(path)) if hints and path else None
        self.kinds: dict[Kind, int] = defaultdict(int)  # In the order in which they came.
        self.seen = _NOTHING
        self.objects = 0  # Of this call.
        self.members: dict[str, Census] = {}
        self.entries: Census | None = None  # Instead of `members`, once it is known to be a map.
        self.items: Census | None = None
        self._names = [0, 0]  # How many of `members` are not words, and how many are.
        scope.fields_left -= 1
        if stored is not None:
            self._count_column(stored)

    def _count_column(self, arrow: pa.DataType) -> None:
        types, kind = pa.types, Kind.STRING
        if types.is_struct(arrow):
            kind = Kind.OBJECT
            for column in arrow:
                if (name := field_name(column.name)) not in self.members:
                    self.members[name] = Census(self.scope, (*self.path, name), column.type)
        elif types.is_map(arrow):
            kind, self.entries = Kind.OBJECT, Census(self.scope, self.path, arrow.item_type)
        elif types.is_list(arrow):
            kind, self.items = Kind.ARRAY, Census(self.scope, self.path, arrow.value_type)
        elif types.is_boolean(arrow):
            kind = Kind.BOOLEAN
        elif types.is_decimal(arrow):
            kind, self.seen = Kind.NUMBER, Seen.POINT | Seen.NO_DOUBLE | Seen.NO_PRINT
        elif types.is_floating(arrow):
            kind, self.seen = Kind.NUMBER, Seen.POINT
        elif types.is_integer(arrow):
            kind = Kind.NUMBER
        self.kinds[kind] = 1

    @property
    def values(self) -> int:
        """How many values this call has."""
        return sum(self.kinds.values()) - (self.stored is not None)

    @property
    def kind(self) -> Kind | None:
        """That of its column, or else of most of its values, and of those the first to come."""
        if self.stored is not None:
            return next(iter(self.kinds))
        return max(self.kinds, key=self.kinds.__getitem__, default=None)

    def may_be_map(self, more_names: Collection[str] = ()) -> bool:
        if not self.path or (self.stored is not None and not self.scope.rules.retype):
            return False
        return not any(n in self.members or n in more_names for n in self.hinted_members())

    def hinted_members(self) -> list[str]:
        """The names with which a hint goes on from this field."""
        prefix = "".join(f"{name}." for name in self.path)
        hinted = (name for name in self.scope.rules.hints if name.startswith(prefix))
        return [name.removeprefix(prefix).partition(".")[0] for name in hinted]

    def add(self, values: Values) -> None:
        if len(values) > _FEW and (array := values.array) is not None:
            if count := len(array) - array.null_count:
                (kind,) = values.kinds
                self.kinds[_KINDS[kind]] += count
                self._add_scalars(kind, values)
            return
        for kind, (_, part) in values.parts.items():
            is_stray = self.stored is not None and _KINDS[kind] is not self.kind
            self.kinds[_KINDS[kind]] += len(part)
            if self.hint or is_stray:
                continue
            if kind is dict:
                self._add_objects(part)
            elif kind is list:
                self.items = self.items or Census(self.scope, self.path, None)
                self.items.add(part.elements)
            else:
                self._add_scalars(kind, part)

    def _add_scalars(self, kind: type, values: Values) -> None:
        is_integer = self.stored is not None and pa.types.is_integer(self.stored)
        if _KINDS[kind] is not Kind.NUMBER or not (is_integer or self.stored is None):
            return
        if kind is int:
            self._add_integers(values)
            return
        self.seen |= Seen.POINT
        if is_integer and Seen.FRACTION not in self.seen and any(map(_needs_double, values.items)):
            self.seen |= Seen.FRACTION

    def _add_integers(self, values: Values) -> None:
        array = values.array if len(values) > _FEW else None
        bounds: Any = values.items if array is None else array.drop_null().to_numpy()
        low, high = (min(bounds), max(bounds)) if array is None else (bounds.min(), bounds.max())
        if low < -(2**31) or high >= 2**31:
            self.seen |= Seen.OVER_INT
        if low >= -WHOLE_DOUBLES and high <= WHOLE_DOUBLES:
            return
        if array is None:
            for number in values.items:
                if not -(2**63) <= number < 2**63 and abs(number) < 10**MAX_PRECISION:
                    self.seen |= Seen.OVER_LONG if abs(number) < _EXACT_BELOW else Seen.OVER_EXACT
        for number in filter(None, values.items) if Seen.NO_PRINT not in self.seen else ():
            if abs(number) < _EXACT_BELOW and (double := float(number)) != number:
                self.seen |= Seen.NO_DOUBLE
                if Decimal(repr(double)) != number:
                    self.seen |= Seen.NO_PRINT
                    break

    def _add_objects(self, objects: Values) -> None:
        self.objects += len(objects)
        if self.entries is None and not objects.shape.members:
            new = sum(name not in self.members for name in objects.names)
            is_full = new and len(self.members) + new >= MAX_INFERRED_COLUMNS
            if is_full and self.may_be_map(objects.names):
                self.entries, self.members = self.merged_members(), {}
        for name in objects.names if objects.shape.members or self.entries is None else ():
            if member := self.entries or self.member(name, objects):
                member.add(objects.member(name).values)
        if self.entries and not objects.shape.members:
            self.entries.add(objects.elements)

    def member(self, name: str, objects: Values) -> Census | None:
        """Returns the count for a member of these objects, or None if there are too many."""
        if known := self.members.get(name):
            return known
        sort = is_word(name) is not None
        is_crowded = self._names[sort] >= _MAX_NAMES and not objects.shape.members
        if is_crowded and objects.counts[name] < _KEEPS_COMING:
            return None
        if self.scope.fields_left <= 0:
            return None
        self._names[sort] += 1
        return self.members.setdefault(name, Census(self.scope, (*self.path, name), None))

    def merged_members(self) -> Census:
        """The count for the values of a map that has this object's members."""
        merged = Census(Scope(self.scope.rules, self.scope.fields_left), self.path, None)
        for member in self.members.values():
            merged._absorb(member)
        merged._share(self.scope)
        return merged

    def _share(self, scope: Scope) -> None:
        self.scope = scope
        for below in (*self.members.values(), self.entries, self.items):
            if below:
                below._share(scope)

    def _absorb(self, other: Census) -> None:
        for kind, count in other.kinds.items():
            self.kinds[kind] += count
        self.seen |= other.seen
        self.objects += other.objects
        if other.items:
            self.items = self.items or Census(self.scope, self.path, None)
            self.items._absorb(other.items)
        if other.entries:
            self.entries, self.members = self.entries or self.merged_members(), {}
            self.entries._absorb(other.entries)
        for name, member in other.members.items():
            if self.entries is None and name not in self.members:
                self.members[name] = Census(self.scope, (*self.path, name), None)
            (self.entries or self.members[name])._absorb(member)

    def leaves(self) -> int:
        """The columns that the field's values would take, of whatever kind they are."""
        below = (*self.members.values(), self.entries, self.items)
        return sum(each.leaves() for each in below if each) or bool(self.kinds)


def _needs_double(value: Any) -> bool:
    with suppress(ArithmeticError):
        number = for_reading(value)
        if type(number) is float:
            return True
        is_long = -(2**63) <= number < 2**63 and number == int(number)
        return not is_long and 0 < abs(float(number)) < math.inf
    return False
