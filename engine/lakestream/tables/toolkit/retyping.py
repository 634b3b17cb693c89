"""Chooses the types of a table's columns when its records or its hints give other ones.

Invariants:
- Choosing again for the same records changes nothing.
- Without a hint, a key column only goes to a type that holds all its values exactly.
- A column that keeps changing comes to rest on a type that holds them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from lakestream.api.policy import TimeUnit
from lakestream.schemas.columns.decoded import DecodedRun
from lakestream.schemas.columns.hints import JSON, Hint, Hints, unit_of
from lakestream.tables.sink import Path, Sink
from lakestream.tables.toolkit import columns, type_changes
from lakestream.tables.toolkit.columns import Names, kind, members, with_members
from lakestream.tables.toolkit.schema_order import SchemaOrder
from lakestream.tables.toolkit.settings import EffectivePolicy
from lakestream.tables.toolkit.type_changes import common_type, holds, is_number

MAX_RETYPES = 16  # Of one field. After that its type only widens.

Fields = list[pa.Field]


class _Given(NamedTuple):
    """The type that one run has for a field."""

    run: DecodedRun
    type: pa.DataType
    unit: TimeUnit | None = None  # In which a time is encoded.


@dataclass
class TypeChooser:
    """Chooses types for one block, and notes which of the table's fields it retypes."""

    policy: EffectivePolicy
    sink: Sink
    order: SchemaOrder
    hints: Hints
    # Gives a run's type as the table would store it, or None if it cannot.
    new_type: Callable[[pa.DataType, Path], pa.DataType | None]
    refused: dict[Path, str]
    retyped: dict[Path, Names] = field(default_factory=dict)  # Those that take a rewrite.
    units: dict[str, TimeUnit | None] = field(default_factory=dict)  # Changes of `Lineage.units`.

    def following(self, fields: Fields, runs: Sequence[DecodedRun]) -> Fields:
        """Return the fields with the types that the runs call for."""
        self._newest = self.order.newest(runs)
        given = [_Given(run, pa.struct(run.rows.schema)) for run in runs]
        return self._members(pa.struct(fields), given, (), ())

    def hinted(self, fields: Fields) -> Fields:
        """Return the fields with the types that their hints give."""
        return with_hinted_types(fields, self.hints, self.sink) if self.hints else fields

    def allowed(
        self,
        old: Fields,
        new: Fields,
        parent: pa.DataType | None = None,
        at: tuple[Path, Names] = ((), ()),
    ) -> Fields:
        """Return `new` with the types of `old` wherever the policy or the sink forbids a change."""
        known, result = {member.name: member.type for member in old}, []
        for member in new:
            before, after = known.get(member.name, member.type), member.type
            if before == after:
                result.append(member)
                continue
            path, names = (*at[0], member.name), columns.names_below(at[1], parent, member)
            if _same_shape(before, after) and ".".join(names) not in self.hints:
                inner = self.allowed(members(before), members(after), after, (path, names))
                after = with_members(after, inner)
            elif why := self._refusal(before, after, ".".join(names)):
                self.refused[path], after = why, before
            elif not self._widens(before, after):
                self.retyped[path] = names
            result.append(member.with_type(after))
        return result

    def _refusal(self, before: pa.DataType, after: pa.DataType, name: str) -> str | None:
        hinted = name in self.hints
        if not hinted and "widenType" not in self.policy.switches:
            return "evolution.widenType is off"
        if self._widens(before, after):
            return None
        if not self.policy.rewrites:
            return "the sink cannot change the column's type"
        if hinted:
            return None
        if self.policy.adopted:
            return "only a hint retypes an adopted table"
        return self.policy.refused_retypes.get(name)

    def _widens(self, before: pa.DataType, after: pa.DataType) -> bool:
        able = "widenType" in self.policy.switches and not kind(before) and not kind(after)
        return able and self.sink.can_widen(before, after)

    def _members(
        self, parent: pa.DataType, given: list[_Given], path: Path, names: Names
    ) -> Fields:
        theirs = [
            (each.run, {member.name: member for member in members(each.type)})
            for each in given
            if kind(each.type) == kind(parent)
        ]
        result = []
        for member in members(parent):
            name, type_ = member.name, member.type
            same = [(run, fields[name]) for run, fields in theirs if name in fields]
            if not _has_times(type_) and all(each.type == type_ for _, each in same):
                result.append(member)
                continue
            at, below = (*path, name), columns.names_below(names, parent, member)
            found = [_Given(run, each.type, unit_of(each)) for run, each in same]
            if ".".join(below) not in self.hints:
                type_ = self._choose(type_, found, at, below)
                if kind(type_):
                    type_ = with_members(type_, self._members(type_, found, at, below))
            result.append(member.with_type(type_))
        return result

    def _choose(
        self, column: pa.DataType, given: list[_Given], path: Path, names: Names
    ) -> pa.DataType:
        is_key = path[0] in self.policy.layout.key
        name, before = ".".join(names), self.order.before
        may_follow = not is_key and before.retypes.get(name, 0) < MAX_RETYPES
        followed, counts = False, before.units.get(name)
        for run, theirs, unit in sorted(given, key=lambda each: each.run is not self._newest):
            stored = theirs if kind(theirs) else self.sink.stored_type(theirs)
            if run.declared and self.order.is_outdated(run):
                continue
            # A source database converts its rows by rules of its own.
            counted = not self.order.change_events and _is_count(column, theirs, unit or counts)
            if counted and unit and (pa.types.is_integer(column) or not counts):
                counts = unit
            elif column == stored and pa.types.is_timestamp(column):
                counts = counts or (None if self.order.change_events else unit)
            alike = (is_number(column) and is_number(stored)) or (kind(column) and kind(stored))
            if may_follow and not alike and self.policy.transform.gives_type(name):
                chosen = stored
            elif run is self._newest and may_follow and self.order.is_new(run):
                chosen, followed = self._followed(column, theirs, stored), True
            elif column == theirs or holds(column, stored) or (is_key and counted):
                continue
            elif is_number(column) and is_number(stored):
                if followed and self.order.change_events:
                    continue
                # Tables are not partitioned by doubles.
                exact = is_key or any(p.column == name for p in self.policy.layout.partition_by)
                exact = exact or pa.types.is_decimal(column) or _has_large_integers(given, path)
                chosen = common_type(column, stored, exact=exact)
            elif run.declared and not followed:
                chosen = common_type(column, stored)
            elif (kind(column), kind(theirs), run.declared) == ("struct", "map", False):
                chosen = theirs
            else:
                continue
            if chosen != column:
                counts = counts if counted and chosen == stored else None
                column = (self.new_type(chosen, path) if kind(chosen) else chosen) or column
        if counts != before.units.get(name):
            self.units[name] = counts
        return column

    def _followed(
        self, column: pa.DataType, theirs: pa.DataType, stored: pa.DataType
    ) -> pa.DataType:
        """The type of a column whose schema has changed. A wider one stays, unless a source
        database has rounded its rows to the narrower."""
        mirrors = self.order.change_events
        if column == theirs:
            return column
        if holds(column, stored):
            return stored if mirrors and type_changes.rounds(column, stored) else column
        to_exact = pa.types.is_floating(column) and pa.types.is_decimal(stored)
        if mirrors or to_exact or not (is_number(column) and is_number(stored)):
            return stored
        both = common_type(column, stored)
        return both if is_number(both) else stored


def with_hinted_types(
    fields: Fields, hints: Hints, sink: Sink, parent: pa.DataType | None = None, at: Names = ()
) -> Fields:
    result = []
    for member in fields:
        names, type_ = columns.names_below(at, parent, member), member.type
        if hint := hints.get(".".join(names)):
            type_ = stored_hint(hint, sink)
        elif kind(type_):
            type_ = with_members(
                type_, with_hinted_types(members(type_), hints, sink, type_, names)
            )
        result.append(member.with_type(type_))
    return result


def stored_hint(hint: Hint, sink: Sink) -> pa.DataType:
    """Return the type of a hinted field's column."""
    return columns.mapped(hint.type, lambda t: pa.string() if t == JSON else sink.hinted_type(t))


def _has_times(type_: pa.DataType) -> bool:
    return any(map(pa.types.is_timestamp, columns.leaves(type_)))


def _is_count(one: pa.DataType, other: pa.DataType, unit: TimeUnit | None) -> bool:
    """Whether one type is an integer, and the other a date or time that it is known to count."""
    return any(
        pa.types.is_integer(a) and (pa.types.is_date(b) or (pa.types.is_temporal(b) and bool(unit)))
        for a, b in ((one, other), (other, one))
    )


def _same_shape(one: pa.DataType, other: pa.DataType) -> bool:
    """Whether two types differ at most in their members."""
    if kind(one) == kind(other) == "map":
        return bool(one.key_type == other.key_type)
    return kind(one) is not None and kind(one) == kind(other) and holds(one, other)


def _has_large_integers(given: list[_Given], path: Path) -> bool:
    return any(
        type_changes.outgrow_a_double(columns.values_at(each.run.rows, path))
        for each in given
        if each.type == pa.int64() and not each.run.declared
    )
