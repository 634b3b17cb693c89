"""Plans the schema changes that a block of records needs, within the policy's evolution switches.

The compactor calls `evolve`, and a sink receives the steps in `Table.evolve`. A change of type that
is no such step takes a rewrite of the table first.

Invariants:
- Only the newest schema drops, renames or reorders, so records of older versions can
  keep arriving without undoing it.
- A column that the policy names (key, partition, sort) is never dropped or renamed, and a key
  column is never made nullable. A hinted column is not renamed, since it would lose its hint.
- Planning twice gives no further steps: a crash after the table evolved is harmless.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa

from lakestream.api.policy import WriteMode
from lakestream.schemas.columns.decoded import DecodedRun, Positions
from lakestream.schemas.columns.names import field_name
from lakestream.tables import sink as contract
from lakestream.tables.sink import Layout, Path, Sink, Step
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import (
    METADATA,
    METADATA_NAMES,
    RESCUED,
    kind,
    members,
    with_members,
)
from lakestream.tables.toolkit.restore import hinted_fields
from lakestream.tables.toolkit.retyping import TypeChooser
from lakestream.tables.toolkit.schema_order import SchemaOrder
from lakestream.tables.toolkit.settings import EffectivePolicy
from lakestream.tables.toolkit.type_changes import holds, union_member

Fields = list[pa.Field]


@dataclass(frozen=True)
class Retyping:
    """What a rewrite is to make of a table."""

    schema: pa.Schema
    lineage: Lineage
    fields: tuple[str, ...]  # Those that get another type or hint, named as hints are.
    to_doubles: tuple[Path, ...]  # Longs of plain JSON, unless a double would round one.
    declared: bool  # The table's types come from schemas, and not from plain JSON.
    # If there are any, only they are due, and lead to `schema`. Then the block is planned again.
    renames: tuple[Step, ...] = ()


@dataclass(frozen=True)
class Evolved:
    """The result of `evolve`: the new schema, and the steps that lead to it."""

    schema: pa.Schema
    steps: list[Step]
    lineage: Lineage
    runs: list[DecodedRun]  # With their columns named as in `schema`.
    refused: dict[Path, str]  # Why a change that the records need was not made.
    order: SchemaOrder
    retyping: Retyping | None = None  # If set, it comes first, and then the block is planned again.


def named_columns(layout: Layout) -> dict[str, str]:
    """Return the columns that a layout needs, each with the policy field that names it."""
    return {
        **{field.column: "table.sortBy" for field in layout.sort_by},
        **{field.column: "table.partitionBy" for field in layout.partition_by},
        **dict.fromkeys(layout.key, "primaryKey"),
    }


def evolve(
    table: pa.Schema | None,
    lineage: Lineage,
    runs: Sequence[DecodedRun],
    timestamps: Positions,
    policy: EffectivePolicy,
    sink: Sink,
) -> Evolved:
    """Plan how the table's schema must change for `runs`. `table` is None for a new table."""
    planner = _Planner(table is None, policy, sink)
    before, seen = list(table or ()), lineage
    existing = {field.name for field in before}
    lineage, renames = planner.advance_lineage(policy.with_hints(seen), runs, existing)
    order = SchemaOrder(seen, lineage, timestamps, policy.mode == WriteMode.CDC)
    runs = [_renamed(run, lineage) for run in runs]
    named = [field.with_name(renames.get(field.name, field.name)) for field in before]
    hints, newest = policy.hints(lineage), order.newest(runs)
    chooser = TypeChooser(policy, sink, order, hints, planner.stored, planner.refused)

    planner.reserve([*named, *METADATA])
    own = [field for field in named if field.name not in METADATA_NAMES]
    fields = planner.grow_for(own, runs, order)
    may_follow = own or "widenType" in policy.switches  # `allowed` guards only `own`.
    if may_follow and (followed := chooser.following(fields, runs)) != fields:
        fields = planner.grow_for(followed, runs, order)
    units = {name: unit for name, unit in (lineage.units | chooser.units).items() if unit}
    lineage = msgspec.structs.replace(lineage, units=units)
    rescued = (each for run in runs if run.declared for each in run.rescued)
    fields = planner.grow(fields, hinted_fields(rescued, hints, pa.schema(fields)), (), True)
    if newest and "dropColumn" in policy.switches and order.may_drop(newest):
        fields = planner.shrink(fields, newest.rows.schema, lineage)
    fields = chooser.allowed(own, chooser.hinted(fields))
    fields = [planner.relax(field, runs) for field in fields]
    reordered = newest is not None and newest.version and "reorderColumns" in policy.switches
    if newest and reordered:
        rank = {name: index for index, name in enumerate(newest.rows.column_names)}
        fields.sort(key=lambda field: rank.get(field.name, len(rank)))

    known = {field.name: field for field in named}
    for field in columns.stored_schema(METADATA, sink):
        fields.append(known.get(field.name, field.with_nullable(field.nullable or bool(before))))
    if RESCUED in known or (table is None and policy.rescue):
        fields.append(known.get(RESCUED, columns.RESCUED_FIELD))
    changed = msgspec.structs.replace(lineage, since_ms=order.since_ms(newest))
    if table is None:
        fields = [f.with_nullable(f.nullable and f.name not in policy.layout.key) for f in fields]
        return Evolved(pa.schema(fields), [], changed, runs, planner.refused, order)

    steps: list[Step] = [contract.RenameColumn((old,), new) for old, new in renames.items()]
    if policy.rewrites and (chooser.retyped or lineage.hints != seen.hints):
        if steps:  # Hints and units go by the new names.
            renamed = msgspec.structs.replace(seen, renamed=lineage.renamed)
            retyping = Retyping(pa.schema(named), renamed, (), (), False, tuple(steps))
        else:
            retyping = _retyping(before, fields, chooser, changed)
        return Evolved(pa.schema(fields), [], lineage, runs, planner.refused, order, retyping)
    steps += _steps(named, fields, (), {new: old for old, new in renames.items()})
    names = [field.name for field in fields]
    if reordered and (steps or names != list(known)):
        steps.append(contract.ReorderColumns(tuple(names)))
    lineage = changed if steps else lineage
    return Evolved(pa.schema(fields), steps, lineage, runs, planner.refused, order)


def evolve_for_hints(
    table: pa.Schema, added: Fields, lineage: Lineage, policy: EffectivePolicy, sink: Sink
) -> pa.Schema:
    """Return the schema with these fields too, and with every hinted one in its hint's type."""
    planner = _Planner(False, policy, sink)
    planner.reserve(list(table))
    order = SchemaOrder(lineage, lineage, np.empty(0, np.int64), False)
    chooser = TypeChooser(policy, sink, order, policy.hints(lineage), planner.stored, {})
    fields = planner.grow(list(table), added, (), True)
    # A record's field `__key` has the column `__key__2`, and only that one takes its hint.
    pairs = zip(fields, chooser.hinted(fields), strict=True)
    return pa.schema(old if old.name in METADATA_NAMES else new for old, new in pairs)


def _retyping(table: Fields, wanted: Fields, chooser: TypeChooser, after: Lineage) -> Retyping:
    """Take from `wanted` only the types that need a rewrite."""
    policy, seen = chooser.policy, chooser.order.before
    declared = bool(after.declared or after.version)
    old_hints, retypes = policy.hints(seen), dict(seen.retypes)
    fields = [name for name, hint in chooser.hints.items() if old_hints.get(name) != hint]
    schema, to_doubles = pa.schema(table), []
    for path, names in chooser.retyped.items():
        old, new = columns.type_at(table, path), columns.type_at(wanted, path)
        schema, name = columns.with_type_at(schema, path, new), ".".join(names)
        fields.append(name)
        if name not in chooser.hints:
            retypes[name] = retypes.get(name, 0) + 1
            if not declared and (old, new) == (pa.int64(), pa.float64()):
                to_doubles.append(path)
    # A value that does not fit its new type leaves a null behind.
    fixed = {*policy.layout.key, *METADATA_NAMES}
    schema = pa.schema(
        f.with_nullable(True) if field_name(f.name) in fields and f.name not in fixed else f
        for f in schema
    )
    lineage = msgspec.structs.replace(
        seen, hints=after.hints, retypes=retypes, units=after.units, since_ms=after.since_ms
    )
    declared |= bool(fields) and all(map(policy.transform.gives_type, fields))
    return Retyping(schema, lineage, tuple(dict.fromkeys(fields)), tuple(to_doubles), declared)


class _Planner:
    def __init__(self, creating: bool, policy: EffectivePolicy, sink: Sink) -> None:
        self._creating, self._policy, self._sink = creating, policy, sink
        self._switches = policy.switches
        names = named_columns(policy.layout)
        self._pinned = {*names, *(name.split(".")[0] for name in names)}
        self._dotted_paths: dict[str, Path] = {}
        self.refused: dict[Path, str] = {}

    def reserve(self, fields: Fields, path: Path = ()) -> None:
        """Record existing dotted paths, so that no new field is spelled like one of them."""
        for field in fields:
            at = self._dotted_paths[".".join((*path, field.name))] = (*path, field.name)
            self.reserve(members(field.type), at)

    def advance_lineage(
        self, lineage: Lineage, runs: Sequence[DecodedRun], existing: set[str]
    ) -> tuple[Lineage, dict[str, str]]:
        """Return the lineage after these runs, and the columns to rename."""
        version, schema_id = lineage.version, lineage.schema_id
        fields, renamed = dict(lineage.fields), dict(lineage.renamed)
        hinted = {hint.name.split(".")[0] for hint in lineage.hints} & existing
        for run in sorted((r for r in runs if r.version), key=lambda r: r.version or 0):
            latest = (run.version or 0) >= version
            version = max(version, run.version or 0)
            schema_id = max(schema_id, run.schema_id or 0)
            names = set(run.rows.column_names)
            for field in run.rows.schema:
                metadata = field.metadata or {}
                number = metadata.get(b"number", b"").decode()
                if "renameColumn" in self._switches:
                    aliases = json.loads(metadata.get(b"aliases", b"[]"))
                    if number and field.name not in fields:
                        aliases += [name for name, known in fields.items() if known == number]
                    formers = [alias for alias in aliases if alias not in names]
                    self._record_rename(field.name, formers, latest, renamed, hinted)
                fields[field.name] = number
        renames: dict[str, str] = {}
        for old, new in renamed.items():
            if old in existing and new not in existing and new not in renames.values():
                renames[old] = new
        for run in runs if self._policy.mode == WriteMode.CDC else ():
            if run.declared and not run.version and "dropColumn" in self._switches:
                fields |= {name: "" for name in run.rows.column_names if name not in fields}
        changes = {"version": version, "schema_id": schema_id, "fields": fields, "renamed": renamed}
        declared = lineage.declared or any(run.declared for run in runs)
        return msgspec.structs.replace(lineage, declared=declared, **changes), renames

    def _record_rename(
        self, name: str, formers: list[str], latest: bool, renamed: dict[str, str], hinted: set[str]
    ) -> None:
        staying = self._pinned | hinted if formers or name in renamed else ()
        if latest and renamed.get(name) not in staying:
            renamed.pop(name, None)
        for former in formers:
            column = renamed.get(former, former)
            if name in (column, *renamed):
                continue
            if latest and column not in staying and not self._sink.refuse_name(name):
                renamed.update({old: name for old, new in renamed.items() if new == column})
                renamed[column] = name
            elif name not in self._pinned and (column in staying or not latest):
                renamed[name] = column

    def grow_for(self, fields: Fields, runs: Sequence[DecodedRun], order: SchemaOrder) -> Fields:
        for run in runs:
            adding = not ("dropColumn" in self._switches and order.is_dropped(run))
            fields = self.grow(fields, list(run.rows.schema), (), adding)
        return fields

    def stored(self, type_: pa.DataType, path: Path) -> pa.DataType | None:
        """Return the type in which the field at `path` would be stored if it were new."""
        return self._new_type(pa.field(path[-1], type_), path)

    def grow(self, fields: Fields, incoming: Fields, path: Path, adding: bool) -> Fields:
        # A table's first columns are not an evolution, so no switch applies to them.
        first = not path and not fields
        grown = {field.name: field for field in fields}
        for field in incoming:
            at = (*path, field.name)
            if (known := grown.get(field.name)) is not None:
                grown[field.name] = known.with_type(self._type(known.type, field.type, at, adding))
                continue
            switch = "addNullableColumn" if field.nullable else "addColumn"
            if not adding:
                continue
            if not first and switch not in self._switches:
                self.refused[at] = f"evolution.{switch} is off"
            elif (type_ := self._new_type(field, at)) is not None:
                required = first and self._creating and self._policy.mode != WriteMode.CDC
                grown[field.name] = pa.field(field.name, type_, field.nullable or not required)
        return list(grown.values())

    def _new_type(self, field: pa.Field, path: Path) -> pa.DataType | None:
        """Return None if the sink refuses the field's name, or the names of all its members."""
        why = self._sink.refuse_name(field.name)
        if self._dotted_paths.setdefault(".".join(path), path) != path:
            why = "a nested field and a name with dots would be spelled alike"
        if why:
            self.refused[path] = why
            return None
        if kind(field.type) is None:
            return columns.stored(field.type, self._sink)
        kept = [
            pa.field(member.name, type_)
            for member in members(field.type)
            if (type_ := self._new_type(member, (*path, member.name))) is not None
        ]
        if not kept:
            self.refused[path] = next(reversed(self.refused.values()))
            return None
        return with_members(columns.stored(field.type, self._sink), kept)

    def _type(self, old: pa.DataType, new: pa.DataType, path: Path, adding: bool) -> pa.DataType:
        if old == new or kind(old) != kind(new):
            return old
        if union_member(old, new) or union_member(new, old):
            return old  # The record's fields belong in that member, and not beside it.
        if kind(old):
            return with_members(old, self.grow(members(old), members(new), path, adding))
        new = self._sink.stored_type(new)
        if old == new or not self._sink.can_widen(old, new):
            return old
        if "widenType" in self._switches:
            return new
        self.refused[path] = "evolution.widenType is off"
        return old

    def shrink(self, fields: Fields, newest: pa.Schema, lineage: Lineage) -> Fields:
        """Drop what the newest schema lacks, but no column that a registered schema never had."""
        kept = []
        for field in fields:
            if field.name in self._pinned or field.name not in lineage.fields:
                kept.append(field)
            elif field.name in newest.names:
                kept.append(field.with_type(_shrunk(field.type, newest.field(field.name).type)))
        return kept

    def relax(self, field: pa.Field, runs: Sequence[DecodedRun]) -> pa.Field:
        if field.nullable:
            return field
        if field.name in self._policy.layout.key:
            self.refused[field.name,] = "it is in the primaryKey"
            return field
        if all(self._always_fills(field, run.rows.schema) for run in runs):
            return field
        if "nullabilityRelax" in self._switches:
            return field.with_nullable(True)
        self.refused[field.name,] = "evolution.nullabilityRelax is off"
        return field

    def _always_fills(self, column: pa.Field, given: pa.Schema) -> bool:
        if column.name not in given.names or (field := given.field(column.name)).nullable:
            return False
        stored = field.type if kind(field.type) else self._sink.stored_type(field.type)
        return column.type == field.type or holds(column.type, stored)


def _renamed(run: DecodedRun, lineage: Lineage) -> DecodedRun:
    names = run.rows.column_names
    if run.version is None or not lineage.renamed.keys() & set(names):
        return run
    rescued = run.rescued
    for index, name in enumerate(names):
        if lineage.renamed.get(name, name) not in names:
            names[index] = lineage.renamed[name]
            old, new = field_name(name), field_name(names[index])
            rescued = [(m.within(new) if (m := each.below(old)) else each) for each in rescued]
    return replace(run, rows=run.rows.rename_columns(names), rescued=rescued)


def _shrunk(old: pa.DataType, new: pa.DataType) -> pa.DataType:
    if kind(old) is None or kind(old) != kind(new):
        return old
    types = {member.name: member.type for member in members(new)}
    kept = [m.with_type(_shrunk(m.type, types[m.name])) for m in members(old) if m.name in types]
    return with_members(old, kept) if kept else old


def _steps(old: Fields, new: Fields, path: Path, former: dict[str, str]) -> Iterator[Step]:
    before = {field.name: field for field in old}
    for field in new:
        known = before.pop(field.name, None)
        if known is None:
            yield contract.AddColumn(path, field)
            continue
        at = (*path, former.get(field.name, field.name))
        if field.nullable and not known.nullable:
            yield contract.RelaxColumn(at)
        if kind(field.type):
            yield from _steps(members(known.type), members(field.type), at, {})
        elif field.type != known.type:
            yield contract.WidenColumn(at, field.type)
    for name in before:
        yield contract.DropColumn((*path, former.get(name, name)))
