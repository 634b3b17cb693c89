"""Holds a run on its way through a transform, and finds a field wherever the run keeps it."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lakestream.api.expressions.parsing import HEADER
from lakestream.api.expressions.sizes import FieldPath
from lakestream.api.transforms import HEADERS, OF_RECORD, Names, Step, names_of
from lakestream.schemas.columns.decoded import DecodedRun, Positions
from lakestream.schemas.columns.names import ROW_IMAGES, field_name
from lakestream.schemas.columns.rescued import Rescued
from lakestream.tables.toolkit.cast import Mask, mask_of
from lakestream.tables.transforms import fields, rescued, ways
from lakestream.tables.transforms.evaluation import without_rows

# Where one of Debezium's events has the fields of its row. The last is MongoDB's.
_IN_EVENT = (("after",), ("before",), ("updatedescription", "updatedfields"))


@dataclass
class Rows:
    """A run on its way through the steps."""

    run: DecodedRun  # As it came, but for its positions.
    columns: dict[str, pa.Array]  # The value's fields, and what is read of the record.
    rescued: list[Rescued]
    unchanged: dict[str, Positions]
    has_ways: bool  # Its schema has unions or aliases.
    # They are Debezium's events, kept whole. A transform that was written for their rows, as a
    # baseline's may be, must hide as much here.
    are_events: bool
    splits: int = 0

    def __len__(self) -> int:
        return len(self.run.positions)

    def part(self, chosen: Mask) -> "Rows":
        if chosen.all():
            return replace(self)
        run, mask = replace(self.run, positions=self.run.positions[chosen]), pa.array(chosen)
        return replace(self, run=run, columns={n: c.filter(mask) for n, c in self.columns.items()})

    def ways_to(self, path: FieldPath) -> list[FieldPath]:
        if not self.has_ways:
            return [path]
        now = (pa.field(name, values.type) for name, values in self.columns.items())
        return ways.to([*self.run.rows.schema, *now], path)

    def places_of(self, names: Names, *, in_events: bool = True) -> list[Names]:
        outer = ((), *_IN_EVENT) if self.are_events and in_events else ((),)
        found = (names_of(way) for each in outer for way in self.ways_to((*each, *names)))
        return list(dict.fromkeys(found))

    def hidden_by(self, step: Step) -> list[Names]:
        """A column that reads `before` or `after` by name is no mask for what is there."""
        extracts = any(names[0] in ROW_IMAGES for names in step.reads)
        return self.places_of(step.names, in_events=not extracts)

    def has(self, names: Names) -> bool:
        members = [pa.field(name, values.type) for name, values in self.columns.items()]
        return any(fields.has(members, each) for each in self.places_of(names))

    def rescues(self, names: Names) -> bool:
        return any(rescued.may_have(each, names) for each in self.rescued)

    def at(self, path: FieldPath) -> pa.Array | None:
        return fields.first_of(fields.read(self.columns, way) for way in self.ways_to(path))

    def read(self, path: FieldPath) -> pa.Array | None:
        """In an event, a field that is not its own is its row's: a delete has that in `before`."""
        if (values := self.at(path)) is not None or not self.are_events:
            return values
        after, before = self.at(("after",)), self.at(("before", *path))
        if before is not None and after is not None:
            before = without_rows(before, mask_of(after.is_valid()))
        return fields.first_of([self.at(("after", *path)), before])

    def input(self, path: FieldPath) -> pa.Array:
        """Returns what an expression sees at the path."""
        if path[0] == HEADER:
            return fields.header(self.columns.get(HEADERS, pa.nulls(len(self))), str(path[1]))
        values = self.read(path)
        if values is not None and (self.run.declared or values.null_count < len(values)):
            return values
        if values is not None and str(path[0]).casefold() in OF_RECORD:
            return values
        for each in rescued.empty_at(self.rescued, names_of(path)):
            is_list = each.texts[0].as_py().startswith("[")
            type_ = pa.list_(pa.null()) if is_list else pa.map_(pa.string(), pa.null())
            lacking = ~np.isin(self.run.positions, each.rows)
            return pa.array([[]], type_).take(pa.array(np.zeros(len(self), np.int64), mask=lacking))
        return pa.nulls(len(self))

    def remove(self, places: list[Names]) -> None:
        self.columns = fields.without(self.columns, *places)

    def forget(self, places: list[Names]) -> None:
        """Removes what is known of a field beside its column."""
        for names in places:
            self.rescued = rescued.without(self.rescued, names, self.run.declared)
            # The policy may name a column with its suffix, which a rescued value's path lacks.
            plain = tuple(map(field_name, names))
            if plain != names and fields.read(self.columns, names) is not None:
                self.rescued = rescued.without(self.rescued, plain, self.run.declared)
        unchanged = self.unchanged.items()
        self.unchanged = {n: at for n, at in unchanged if fields.names_in(n) not in places}
