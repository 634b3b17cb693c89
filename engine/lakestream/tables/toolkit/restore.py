"""Takes values back out of `__rescued`, for fields that get a type which may hold them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas import json_text
from lakestream.schemas.columns.half_pairs import is_cut
from lakestream.schemas.columns.hints import Hint, Hints, members_of
from lakestream.schemas.columns.names import ColumnNames, field_name
from lakestream.schemas.columns.rescue import Rescuer
from lakestream.schemas.columns.rescued import Cause, Rescued, parse_path
from lakestream.schemas.columns.rescued import step as spelled_step
from lakestream.schemas.errors import BadValue
from lakestream.schemas.json.readers import reader_of
from lakestream.schemas.json.writers import json_of
from lakestream.tables.toolkit.cast import Caster, as_array, named_as
from lakestream.tables.toolkit.columns import METADATA_NAMES, kind, members

_Steps = tuple[str | int, ...]
_Returning = dict[int, list[tuple[_Steps, str]]]  # By row: a path within the column, and its JSON.


@dataclass
class Restorer:
    """Casts columns like its `Caster`, after putting the rescued values of `fields` in place."""

    caster: Caster
    fields: Collection[str]  # Named as hints are.
    former_hints: Hints = field(default_factory=dict)  # Those under which the values were stored.
    reread: Collection[str] = ()  # Fields whose every value must be read again from its JSON.

    def columns(
        self,
        given: Mapping[str, pa.Array],
        schema: Sequence[pa.Field],
        count: int,
        rescued: Iterable[Rescued],
    ) -> tuple[list[pa.Array], list[Rescued], list[Rescued]]:
        """Return an array for each field, those of `rescued` that stay, and those of the cast."""
        by_field = {field_name(f.name): f for f in schema if f.name not in METADATA_NAMES}
        returning: dict[str, _Returning] = defaultdict(lambda: defaultdict(list))
        staying = [self._without_returning(each, by_field, returning) for each in rescued]
        arrays, found = self.caster.columns(given, schema, count)
        for index, column in enumerate(schema):
            name = field_name(column.name)
            rows = sorted(returning.get(name, ())) if column.name not in METADATA_NAMES else []
            if any(f"{each}.".startswith(f"{name}.") for each in self.reread):
                rows = list(range(count))
            if not rows:
                continue
            places = np.array(rows, np.int64)
            old = as_array(given.get(column.name, pa.nulls(count, pa.string()))).take(places)
            values, lost = self._read_again(column, old, [returning[name][row] for row in rows])
            order = np.arange(count)
            order[places] = count + np.arange(len(places))
            arrays[index] = pa.concat_arrays([as_array(arrays[index]), values]).take(order)
            found = [
                each.part(~np.isin(each.rows, places)) if each.field[:1] == (name,) else each
                for each in found
            ]
            found += (each.at(places) for each in lost)
        return arrays, staying, found

    def _without_returning(
        self, rescued: Rescued, by_field: Mapping[str, pa.Field], returning: dict[str, _Returning]
    ) -> Rescued:
        if not self.fields:
            return rescued
        paths = rescued.path_array().dictionary_encode()
        steps = [parse_path(path) for path in paths.dictionary.to_pylist()]
        wanted = np.array([self._is_wanted(path, by_field) for path in steps], bool)
        numbers = paths.indices.to_numpy()
        returns = wanted[numbers]
        returns[returns] = [not is_cut(text) for text in rescued.part(returns).texts.to_pylist()]
        chosen = rescued.part(returns)
        for row, number, text in zip(
            chosen.rows.tolist(), numbers[returns], chosen.texts.to_pylist(), strict=True
        ):
            returning[str(steps[number][0])][row].append((steps[number][1:], text))
        return rescued.part(~returns)

    def _is_wanted(self, path: _Steps, by_field: Mapping[str, pa.Field]) -> bool:
        if not path or path[0] not in by_field:
            return False
        names, type_ = [str(path[0])], by_field[str(path[0])].type
        for step in path[1:]:
            if kind(type_) == "struct":
                names.append(str(step))
                type_ = next((m.type for m in type_ if field_name(m.name) == step), pa.null())
            elif kind(type_):
                type_ = members(type_)[0].type
        return any(_nested(".".join(names), each) for each in self.fields)

    def _read_again(
        self, column: pa.Field, old: pa.Array, returning: list[list[tuple[_Steps, str]]]
    ) -> tuple[pa.Array, list[Rescued]]:
        name, caster, rescuer = field_name(column.name), self.caster, Rescuer()
        own = caster.hints.get(name)
        inner, faithful = members_of(caster.hints, (name,)), caster.faithful and own is None
        reader = reader_of(own or Hint(column.type), inner, faithful=faithful)
        texts, values = json_of(old, self.former_hints, (name,)).to_pylist(), []
        unread: list[tuple[int, str, str]] = []
        for row, (text, exact) in enumerate(zip(texts, returning, strict=True)):
            try:
                value = text and json_text.parse(text.encode())
            except BadValue:  # Under the hint `json`, a declared string may be any text.
                text = json_of(old[row : row + 1])[0].as_py()
                value = json_text.parse(text.encode())
            try:
                for path, item in sorted(exact, key=lambda each: len(each[0])):
                    value = _with(value, path, json_text.parse(item.encode()))
                values.append(rescuer.read(reader, value, row))
            except BadValue:  # Its parts were within the limits, and the whole is not.
                values.append(None)
                parts = [*exact, *([((), text)] if text else [])]
                unread += ((row, item, "".join(map(spelled_step, path))) for path, item in parts)
        found = rescuer.rescued()
        if unread:
            rows, items, paths = zip(*unread, strict=True)
            problem = "the value is too deep for its column"
            found.append(
                Rescued(np.array(rows), pa.array(items), Cause.RANGE, problem, (), pa.array(paths))
            )
        read = named_as(pa.array(values, reader.type), column.type)
        (stored,), more = replace(caster, hints={}, faithful=False).columns(
            {column.name: read}, [column], len(read)
        )
        return as_array(stored), [*(each.within(name) for each in found), *more]


def hinted_fields(rescued: Iterable[Rescued], hints: Hints, table: pa.Schema) -> list[pa.Field]:
    """Return columns that would hold the rescued values which a hint names. They may repeat."""
    found: dict[pa.Field, None] = {}
    for each in rescued if hints else ():
        is_object = pc.starts_with(each.texts, "{")
        pairs = pa.table({"path": each.path_array(), "object": is_object})
        for pair in pairs.group_by(["path", "object"]).aggregate([]).to_pylist():
            path = parse_path(pair["path"])
            for name in hints:
                if column := _column_for(path, pair["object"], name):
                    found[column] = None
    names = ColumnNames.of_table(table)
    return [names.apply(pa.struct([column])).field(0) for column in found]


def _column_for(path: _Steps, is_object: bool, hint: str) -> pa.Field | None:
    """The column that leads along `path` to the hinted field. Its hint replaces that one's type."""
    steps: list[str | int] = []
    dotted = ""
    for step in path:
        if dotted == f".{hint}":
            break
        steps.append(step)
        dotted += f".{step}" if isinstance(step, str) else ""
    if dotted != f".{hint}":
        if not (steps and is_object and f".{hint}".startswith(f"{dotted}.")):
            return None
        steps += hint[len(dotted) :].split(".")
    type_ = pa.string()
    for step in reversed(steps):
        type_ = pa.struct([(step, type_)]) if isinstance(step, str) else pa.list_(type_)
    return type_.field(0) if kind(type_) == "struct" else None


def _nested(one: str, other: str) -> bool:
    """Whether two dotted names are the same, or one is within the other."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _with(value: Any, path: _Steps, item: Any) -> Any:
    """Put an item in its place. Its parents were containers when it was rescued."""
    if not path:
        return item
    step = path[0]
    if isinstance(step, int):
        items = value if type(value) is list else []
        items += [None] * (step + 1 - len(items))
        items[step] = _with(items[step], path[1:], item)
        return items
    parent = value if type(value) is dict else {}
    parent[step] = _with(parent.get(step), path[1:], item)
    return parent
