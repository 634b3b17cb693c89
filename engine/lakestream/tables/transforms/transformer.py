"""Takes runs of decoded rows through a program's steps."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from lakestream.api.expressions.parsing import HEADER
from lakestream.api.transforms import OF_RECORD, Action, Names, Step, names_of, overlap
from lakestream.schemas.columns.decoded import DecodedRun, Positions
from lakestream.schemas.columns.hints import Hints
from lakestream.schemas.columns.names import ROW_IMAGES
from lakestream.schemas.columns.rescued import Cause, among, spelled
from lakestream.schemas.errors import shorten
from lakestream.tables.sink import TableUnusable
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.cast import Caster, Mask, as_array, mask_of, rescued_where
from lakestream.tables.toolkit.program import Program
from lakestream.tables.toolkit.restore import Restorer
from lakestream.tables.toolkit.retyping import with_hinted_types
from lakestream.tables.transforms import fields, rescued, ways
from lakestream.tables.transforms.evaluation import Mistyped, TooSlow, evaluate, without_rows
from lakestream.tables.transforms.plain_sink import PLAIN
from lakestream.tables.transforms.rows import Rows

_NOWHERE: Positions = np.empty(0, np.int64)
_MAX_SPLITS = 4  # Of a run, by which of its records have an input. Each doubles the work.
_SURE_TYPES = (pa.string(), pa.bool_(), pa.date32())  # Even of an expression over nulls.
_LEFT_OUT = (
    "it needs a value that the change event left out as unchanged; have the source log whole rows "
    "(REPLICA IDENTITY FULL)"
)


@dataclass
class Outcome:
    """What a program made of some records. Each is in a run, filtered or bad."""

    runs: list[DecodedRun] = field(default_factory=list)
    filtered: list[int] = field(default_factory=list)
    bad: dict[int, str] = field(default_factory=dict)
    # By column, the records whose value is to stay as the table has it.
    unchanged: dict[str, Positions] = field(default_factory=dict)
    seen: set[Names] = field(default_factory=set)  # Those of `Program.expected` that were there.
    # Only for a run without records: the policy's fields that do not suit its columns, and why.
    problems: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Transformer:
    """Transforms the runs of one block."""

    of_records: Mapping[str, pa.Array]  # Those of `OF_RECORD` that are read, by position.
    hints: Hints
    table: Collection[str] = ()  # The table's columns, whose spelling a computed one takes.
    required: Collection[str] = ()  # Those that the table needs even while they have no value.

    def apply(
        self, program: Program, run: DecodedRun, unchanged: Mapping[str, Positions] = {}
    ) -> Outcome:
        first = self._begin(program, run, unchanged)
        outcome = Outcome(seen={n for n in program.expected if first.has(n) or first.rescues(n)})
        pending = [(first, 0)]
        while pending:
            rows, done = pending.pop()
            if done == len(program.steps):
                self._finish(rows, outcome)
            elif len(rows) or not len(run.positions):
                pending += self._step(program.steps[done], rows, outcome, done)
        return outcome

    def _begin(self, program: Program, run: DecodedRun, unchanged: Mapping[str, Positions]) -> Rows:
        given = dict(zip(run.rows.column_names, map(as_array, run.rows.columns), strict=True))
        found = among(run.rescued, run.positions)
        if run.declared and self.hints:
            # Plain JSON was read by its hints. Here they would otherwise apply only afterwards.
            roots = {names[0] for names in program.reads}
            read = [f for f in run.rows.schema if fields.names_in(f.name)[0] in roots]
            pairs = zip(with_hinted_types(read, self.hints, PLAIN), read, strict=True)
            if hinted := [new.with_nullable(True) for new, old in pairs if new.type != old.type]:
                hints = {name: hint.with_json_as_text() for name, hint in self.hints.items()}
                restorer = Restorer(Caster(PLAIN, discard=True, hints=hints), list(hints))
                local = [replace(r, rows=np.searchsorted(run.positions, r.rows)) for r in found]
                arrays, staying, more = restorer.columns(given, hinted, len(run.positions), local)
                given |= {f.name: as_array(a) for f, a in zip(hinted, arrays, strict=True)}
                found = [each.at(run.positions) for each in (*staying, *more)]
        for name, values in self.of_records.items():
            given[name] = values.take(run.positions)
        has_ways = run.declared and ways.are_several(run.rows.schema)
        are_events = {"op", "source"} <= given.keys() and not given.keys().isdisjoint(ROW_IMAGES)
        return Rows(run, given, found, dict(unchanged), has_ways, are_events)

    def _step(self, step: Step, rows: Rows, outcome: Outcome, done: int) -> list[tuple[Rows, int]]:
        """Returns the rows that go on, each with the number of steps that they have taken."""
        # A baseline is for many streams, and hides a field in those that have it.
        if not len(rows) and not step.inherited:
            outcome.problems += _unknown_names(step, rows)
        if step.action is Action.DROP:
            places = rows.hidden_by(step)
            rows.forget(places)
            rows.remove(places)
            return [(rows, done + 1)]
        inputs = [rows.input(path) for path in step.expression.inputs]
        try:
            values, failures = evaluate(step.expression, inputs, len(rows))
            has_values = values.null_count < len(values) or not len(values)
            if step.action is Action.FILTER and values.type != pa.bool_() and has_values:
                raise Mistyped(
                    f"it gives {columns.kind(values.type) or values.type}, not a boolean"
                )
        except TooSlow as error:
            raise TableUnusable(f"{_named(step)}: {error}") from None
        except Mistyped as error:
            if not len(rows):
                outcome.problems.append((step.expression_at, str(error)))
                return []
            # A record that lacks a field does not fail for the type that others gave it.
            partial = [each for each in inputs if 0 < each.null_count < len(each)]
            if partial and not rows.run.declared and rows.splits < _MAX_SPLITS:
                lacking, rows.splits = mask_of(partial[0].is_null()), rows.splits + 1
                return [(rows.part(lacking), done), (rows.part(~lacking), done)]
            reason = f"{_named(step)}: {error}"
            outcome.bad |= dict.fromkeys(rows.run.positions.tolist(), reason)
            return []
        positions = rows.run.positions
        stays, unknown = _left_out(step, rows)
        failures = [(mask & ~stays, cause) for mask, cause in failures]
        failures.append((unknown, _LEFT_OUT))
        read = (place for names in step.reads for place in rows.places_of(names, in_events=False))
        for each in (each for names in read for each in rescued.touching(rows.rescued, names)):
            where = shorten(each.field[0]) if each.field else "the value"
            failures.append((np.isin(positions, each.rows), f"it reads {where}: {each.problem}"))
        good = np.ones(len(rows), bool)
        for mask, cause in failures:
            outcome.bad |= dict.fromkeys(positions[mask].tolist(), f"{_named(step)}: {cause}")
            good &= ~mask
        if step.action is Action.FILTER:
            passed = mask_of(values) if values.type == pa.bool_() else np.zeros(len(rows), bool)
            outcome.filtered += positions[good & ~passed].tolist()
            good &= passed
        else:
            self._set(step, rows, without_rows(values, stays) if stays.any() else values, inputs)
            if stays.any():
                rows.unchanged[self._spelled(step)[0]] = positions[stays]
        return [(rows.part(good), done + 1)]

    def _spelled(self, step: Step) -> list[str]:
        first, *rest = step.name.split(".")
        alike = (name for name in self.table if name.casefold() == first.casefold())
        return [next(alike, first), *rest]

    def _set(self, step: Step, rows: Rows, values: pa.Array, inputs: list[pa.Array]) -> None:
        path, expression = self._spelled(step), step.expression
        places = rows.hidden_by(step)
        rows.forget(places)
        if rows.has_ways and (same := [e.type for e in inputs if e.type == values.type]):
            values = values.view(same[0])  # DuckDB has lost the marks of its unions.
        untyped = any(pa.null() in columns.leaves(each.type) for each in inputs)
        if untyped and columns.kind(values.type) and expression.follows_input:
            empty = rescued_where(values.is_valid(), values, Cause.EMPTY, "it shows no type")
            for name in reversed(path):
                empty = [each.within(name) for each in empty]
            rows.rescued += (each.at(rows.run.positions) for each in empty)
            values = pa.nulls(len(values))
        shows_nothing = values.null_count == len(values) and not expression.is_cast
        is_guess = values.type not in _SURE_TYPES or path[0] in self.table
        if shows_nothing and is_guess and (untyped or not inputs):
            # DuckDB takes any null for an integer. A field gets its column with its first value.
            if step.name not in self.required:
                rows.remove(places)
                return
            if expression.follows_input or values.type == pa.null():
                values = pa.nulls(len(values), pa.string())
        if values.type == pa.int32() and not expression.is_cast and not rows.run.declared:
            values = values.cast(pa.int64())  # As plain JSON's own integers are.
        # A member is set in each branch of a union that has it.
        others = rows.ways_to(tuple(path))[1:] if len(path) > 1 else []
        others = [way for way in others if names_of(way) != step.names]
        if rows.are_events and len(path) > 1 and ("after", *step.names) in places:
            others += rows.ways_to(("after", *path))
        targets = [way for way in others if fields.read(rows.columns, way) is not None]
        targets = targets or [tuple(path)]
        rows.remove([each for each in places if each not in map(names_of, targets)])
        for target in targets:
            rows.columns = fields.with_field(rows.columns, list(map(str, target)), values)

    def _finish(self, rows: Rows, outcome: Outcome) -> None:
        run, old = rows.run, {field.name: field for field in rows.run.rows.schema}
        own = {n: c for n, c in rows.columns.items() if n not in OF_RECORD or n in old}
        schema = pa.schema(
            old[n].with_nullable(old[n].nullable or c.null_count > 0)
            if n in old and old[n].type == c.type
            else pa.field(n, c.type)
            for n, c in own.items()
        )
        table = pa.Table.from_arrays(list(own.values()), schema=schema)
        if len(rows) or (not outcome.filtered and not outcome.bad):
            outcome.runs.append(replace(run, rows=table, rescued=rows.rescued))
        for name, positions in rows.unchanged.items():
            own_positions = np.intersect1d(positions, run.positions)
            outcome.unchanged[name] = np.union1d(
                outcome.unchanged.get(name, _NOWHERE), own_positions
            )


def _named(step: Step) -> str:
    return f"{step.at} ({shorten(step.name)})" if step.name else step.at


def _unknown_names(step: Step, rows: Rows) -> Iterator[tuple[str, str]]:
    must_exist = step.action is Action.DROP or len(step.names) > 1
    if must_exist and not rows.has(step.names[: -1 if step.computes else None]):
        yield step.name_at, f"the schema has no field {step.name!r}"
    for path in step.expression.inputs if step.text else ():
        if path[0] != HEADER and rows.read(path) is None:
            yield step.expression_at, f"the schema has no field {spelled(path)!r}"


def _left_out(step: Step, rows: Rows) -> tuple[Mask, Mask]:
    """Finds the rows whose value stays as it was, since Debezium left out all that it is made of,
    and those for which it cannot be known."""
    some, each_one = np.zeros(len(rows), bool), np.ones(len(rows), bool)
    for names in step.reads if rows.unchanged else ():
        at = [at for name, at in rows.unchanged.items() if overlap(fields.names_in(name), names)]
        left_out = np.isin(rows.run.positions, np.concatenate([_NOWHERE, *at]))
        some, each_one = some | left_out, each_one & left_out
    is_member_of_input = len(step.names) > 1 and all(n[0] == step.names[0] for n in step.reads)
    stays = some & each_one & (step.computes and (len(step.names) == 1 or is_member_of_input))
    return stays, some & ~stays
