"""Says what a transform's steps read, hide and compute, without evaluating any."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from lakestream.api import transform_rules
from lakestream.api.expressions import sizes
from lakestream.api.transforms import (
    HEADERS,
    KEY,
    OF_RECORD,
    Action,
    Names,
    Step,
    is_within,
    names_of,
    overlap,
)
from lakestream.schemas.columns.names import field_name
from lakestream.tables.state import digest


@dataclass(frozen=True)
class Program:
    """The steps of a table's transform. Without any, it is false."""

    steps: tuple[Step, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.steps)

    @functools.cached_property
    def digest(self) -> str:
        return digest([(s.action.name, s.name, s.text) for s in self.steps]) if self else ""

    @functools.cached_property
    def reads(self) -> frozenset[Names]:
        """The fields of the value that any expression names."""
        return frozenset(n for step in self.steps for n in step.reads if n[0] not in OF_RECORD)

    @functools.cached_property
    def expected(self) -> frozenset[Names]:
        """The fields that the stream's own steps read or drop, and that no step has computed."""
        found, computed = set[Names](), list[Names]()
        for step in self.steps:
            named = [step.names] if step.action is Action.DROP else step.reads
            own = (n for n in named if not step.inherited and n[0] not in OF_RECORD)
            found.update(n for n in own if not any(overlap(n, each) for each in computed))
            if step.computes:
                computed.append(step.names)
        return frozenset(found)

    @functools.cached_property
    def hidden(self) -> frozenset[Names]:
        """The fields whose values must reach no file. Any computed column may be a mask."""
        return frozenset(s.names for s in self.steps if s.action in (Action.COMPUTE, Action.DROP))

    @property
    def hides_fields(self) -> bool:
        return bool(self.hidden - {(KEY,), (HEADERS,)})

    @functools.cached_property
    def bound(self) -> sizes.Size:
        """The most that the steps hold at once for one record."""
        return sizes.largest(transform_rules.sizes_after(self.steps))

    def touches(self, column: str) -> bool:
        """Whether a step computes or drops the column, a member of it, or what it lies in."""
        names = _names(column)
        return any(step.name and overlap(step.names, names) for step in self.steps)

    def replaces(self, column: str) -> bool:
        """Whether nothing is left of the record's own field of that name."""
        names = _names(column)
        return any(step.name and is_within(names, step.names) for step in self.steps)

    def last_of(self, column: str) -> Step | None:
        names = _names(column)
        return next((s for s in self.steps[::-1] if s.name and is_within(names, s.names)), None)

    def drops(self, column: str) -> bool:
        return (step := self.last_of(column)) is not None and step.action is Action.DROP

    def gives_type(self, column: str) -> bool:
        """Whether the column has its expression's type, whatever the records are."""
        step = self.last_of(column)
        return step is not None and step.computes and not step.expression.follows_input

    def identifies(self, column: str) -> bool:
        """Whether the column is the same for a row as for the `before` of the row's next event."""
        of_event = any(names[0] in OF_RECORD for names in self.sources_of([column]))
        return not of_event and not self.drops(column)

    def for_columns(self, columns: Iterable[str]) -> "Program":
        """Returns the steps on which these columns depend, which include no filter."""
        wanted, needed = set(map(_names, columns)), []
        for step in reversed(self.steps):
            if step.name and any(overlap(step.names, names) for names in wanted):
                needed.append(step)
                wanted = {n for n in wanted if not is_within(n, step.names)}.union(step.reads)
        return Program(tuple(reversed(needed)))

    def sources_of(self, columns: Iterable[str]) -> set[Names]:
        """Returns what these columns need of a record."""
        wanted = set(map(_names, columns))
        for step in reversed(self.for_columns(columns).steps):
            wanted = {n for n in wanted if not is_within(n, step.names)}.union(step.reads)
        return wanted


def _names(column: str) -> Names:
    return names_of(tuple(map(field_name, column.split("."))))
