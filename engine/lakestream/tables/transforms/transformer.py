"""Takes runs of decoded rows through a program's steps."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from lakestream.api.expressions.parsing import HEADER
from lakestream.api.expressions.sizes import FieldPath
from lakestream.api.transforms import HEADERS, OF_RECORD, Action, Names, Step, names_of, overlap
from lakestream.schemas.columns.decoded import DecodedRun, Positions
from lakestream.schemas.columns.hints import Hints
from lakestream.schemas.columns.rescued import Cause, Rescued, among, spelled
from lakestream.schemas.errors import shorten
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.cast import Caster, Mask, as_array, mask_of, rescued_where
from lakestream.tables.toolkit.program import Program
from lakestream.tables.toolkit.restore import Restorer
from lakestream.tables.toolkit.retyping import with_hinted_types
from lakestream.tables.transforms import fields, rescued
from lakestream.tables.transforms.evaluation import Mistyped, evaluate, without_rows
from lakestream.tables.transforms.plain_sink import PLAIN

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
    # Only for a run without records: the policy's fields that do not suit its columns, and why.
    problems: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class _Rows:
    """A run on its way through the steps."""

    run: DecodedRun  # As it came, but for its positions.
    columns: dict[str, pa.Array]  # The value's fields, and what is read of the record.
    rescued: list[Rescued]
    unchanged: dict[str, Positions]
    splits: int = 0

    def __len__(self) -> int:
        return len(self.run.positions)

    def part(self, chosen: Mask) -> "_Rows":
        if chosen.all():
            return replace(self)
        run, mask = replace(self.run, positions=self.run.positions[chosen]), pa.array(chosen)
        return replace(self, run=run, columns={n: c.filter(mask) for n, c in self.columns.items()})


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
        outcome = Outcome()
        pending = [(self._begin(program, run, unchanged), 0)]
        while pending:
            rows, done = pending.pop()
            if done == len(program.steps):
                self._finish(rows, outcome)
            elif len(rows) or not len(run.positions):
                pending += self._step(program.steps[done], rows, outcome, done)
        return outcome

    def _begin(
        self, program: Program, run: DecodedRun, unchanged: Mapping[str, Positions]
    ) -> _Rows:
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
        return _Rows(run, given, found, dict(unchanged))

    def _step(
        self, step: Step, rows: _Rows, outcome: Outcome, done: int
    ) -> list[tuple[_Rows, int]]:
        """Returns the rows that go on, each with the number of steps that they have taken."""
        # A baseline is for many streams, and hides a field in those that have it.
        if not len(rows) and not step.inherited:
            outcome.problems += _unknown_names(step, rows.columns)
        if step.action is Action.DROP:
            _forget(rows, step.names)
            rows.columns = fields.without(rows.columns, step.names)
            return [(rows, done + 1)]
        inputs = [_input(rows, path) for path in step.expression.inputs]
        try:
            values, failures = evaluate(step.expression, inputs, len(rows))
            has_values = values.null_count < len(values) or not len(values)
            if step.action is Action.FILTER and values.type != pa.bool_() and has_values:
                raise Mistyped(
                    f"it gives {columns.kind(values.type) or values.type}, not a boolean"
                )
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
        for each in (
            each for names in step.reads for each in rescued.touching(rows.rescued, names)
        ):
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

    def _set(self, step: Step, rows: _Rows, values: pa.Array, inputs: list[pa.Array]) -> None:
        path, expression = self._spelled(step), step.expression
        _forget(rows, step.names)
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
                rows.columns = fields.without(rows.columns, step.names)
                return
            if expression.follows_input or values.type == pa.null():
                values = pa.nulls(len(values), pa.string())
        if values.type == pa.int32() and not expression.is_cast and not rows.run.declared:
            values = values.cast(pa.int64())  # As plain JSON's own integers are.
        rows.columns = fields.with_field(rows.columns, path, values)

    def _finish(self, rows: _Rows, outcome: Outcome) -> None:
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


def _unknown_names(step: Step, given: fields.Columns) -> Iterator[tuple[str, str]]:
    members = [pa.field(name, values.type) for name, values in given.items()]
    must_exist = step.action is Action.DROP or len(step.names) > 1
    if must_exist and not fields.has(members, step.names[: -1 if step.computes else None]):
        yield step.name_at, f"the schema has no field {step.name!r}"
    for path in step.expression.inputs if step.text else ():
        if path[0] != HEADER and fields.read(given, path) is None:
            yield step.expression_at, f"the schema has no field {spelled(path)!r}"


def _forget(rows: _Rows, names: Names) -> None:
    """Removes what is known of a field beside its column."""
    rows.rescued = rescued.without(rows.rescued, names, rows.run.declared)
    rows.unchanged = {n: at for n, at in rows.unchanged.items() if fields.names_in(n) != names}


def _input(rows: _Rows, path: FieldPath) -> pa.Array:
    if path[0] == HEADER:
        return fields.header(rows.columns.get(HEADERS, pa.nulls(len(rows))), str(path[1]))
    values = fields.read(rows.columns, path)
    if values is not None and (rows.run.declared or values.null_count < len(values)):
        return values
    if values is not None and str(path[0]).casefold() in OF_RECORD:
        return values
    for each in rescued.empty_at(rows.rescued, names_of(path)):
        is_list = each.texts[0].as_py().startswith("[")
        empty = pa.array([[]], pa.list_(pa.null()) if is_list else pa.map_(pa.string(), pa.null()))
        lacking = ~np.isin(rows.run.positions, each.rows)
        return empty.take(pa.array(np.zeros(len(rows), np.int64), mask=lacking))
    return pa.nulls(len(rows))


def _left_out(step: Step, rows: _Rows) -> tuple[Mask, Mask]:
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
