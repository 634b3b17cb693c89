"""Plans the schema changes that a block of records needs, within the policy's evolution switches.

The compactor calls `evolve`, and a sink receives the steps in `Table.evolve`.

Invariants:
- Only the newest registered schema drops, renames or reorders, so records of older versions can
  keep arriving without undoing it.
- A column that the policy names (key, partition, sort) is never dropped or renamed, and a key
  column is never made nullable.
- Planning twice gives no further steps: a crash after the table evolved is harmless.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from lakestream.api.policy import WriteMode
from lakestream.schemas.columns.decoded import DecodedRun
from lakestream.tables import sink as contract
from lakestream.tables.sink import Layout, Path, Sink, Step
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import METADATA, METADATA_NAMES, kind, members, with_members
from lakestream.tables.toolkit.settings import EffectivePolicy

Fields = list[pa.Field]


@dataclass(frozen=True)
class Evolved:
    """The result of `evolve`: the new schema, and the steps that lead to it."""

    schema: pa.Schema
    steps: list[Step]
    lineage: Lineage
    runs: list[DecodedRun]  # With their columns named as in `schema`.
    refused: dict[Path, str]  # Why a change that the records need was not made.


def named_columns(layout: Layout) -> dict[str, str]:
    """Return the columns that a layout needs, each with the policy field that names it."""
    return {
        **{field.column: "table.sortBy" for field in layout.sort_by},
        **{field.column: "table.partitionBy" for field in layout.partition_by},
        **dict.fromkeys(layout.key, "primaryKey"),
    }


def superseded(run: DecodedRun, lineage: Lineage) -> bool:
    """Return whether a run was written with an older schema than the table has already seen."""
    # Versions start again when a subject is deleted for good; ids do not.
    older = run.version is not None and run.version < lineage.version
    return older and (run.schema_id or 0) <= lineage.schema_id


def evolve(
    table: pa.Schema | None,
    lineage: Lineage,
    runs: Sequence[DecodedRun],
    policy: EffectivePolicy,
    sink: Sink,
) -> Evolved:
    """Plan how the table's schema must change for `runs`. `table` is None for a new table."""
    planner = _Planner(table is None, policy, sink)
    before = list(table or ())
    lineage, renames = planner.advance_lineage(lineage, runs, {field.name for field in before})
    runs = [_renamed(run, lineage) for run in runs]
    named = [field.with_name(renames.get(field.name, field.name)) for field in before]

    planner.reserve([*named, *METADATA])
    fields = [field for field in named if field.name not in METADATA_NAMES]
    for run in runs:
        adding = not ("dropColumn" in policy.switches and superseded(run, lineage))
        fields = planner.grow(fields, list(run.rows.schema), (), adding)
    newest = next((run for run in runs if run.version == lineage.version), None)
    if newest and "dropColumn" in policy.switches:
        fields = planner.shrink(fields, newest.rows.schema, lineage)
    fields = [planner.relax(field, runs) for field in fields]
    reordered = newest is not None and "reorderColumns" in policy.switches
    if newest and reordered:
        rank = {name: index for index, name in enumerate(newest.rows.column_names)}
        fields.sort(key=lambda field: rank.get(field.name, len(rank)))

    known = {field.name: field for field in named}
    for field in columns.stored_schema(METADATA, sink):
        fields.append(known.get(field.name, field.with_nullable(field.nullable or bool(before))))
    if table is None:
        fields = [f.with_nullable(f.nullable and f.name not in policy.layout.key) for f in fields]
        return Evolved(pa.schema(fields), [], lineage, runs, planner.refused)

    former = {new: old for old, new in renames.items()}
    steps: list[Step] = [contract.RenameColumn((old,), new) for old, new in renames.items()]
    steps += _steps(named, fields, (), former)
    order = [field.name for field in fields]
    if reordered and (steps or order != list(known)):
        steps.append(contract.ReorderColumns(tuple(order)))
    return Evolved(pa.schema(fields), steps, lineage, runs, planner.refused)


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
                    self._record_rename(field.name, formers, latest, renamed)
                fields[field.name] = number
        renames: dict[str, str] = {}
        for old, new in renamed.items():
            if old in existing and new not in existing and new not in renames.values():
                renames[old] = new
        return Lineage(version, schema_id, fields, renamed), renames

    def _record_rename(
        self, name: str, formers: list[str], latest: bool, renamed: dict[str, str]
    ) -> None:
        if latest and renamed.get(name) not in self._pinned:
            renamed.pop(name, None)
        for former in formers:
            column = renamed.get(former, former)
            if name in (column, *renamed):
                continue
            if latest and column not in self._pinned and not self._sink.refuse_name(name):
                renamed.update({old: name for old, new in renamed.items() if new == column})
                renamed[column] = name
            elif name not in self._pinned and (column in self._pinned or not latest):
                renamed[name] = column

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
        if kind(old) != kind(new):
            return old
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
        schemas = (run.rows.schema for run in runs)
        if all(field.name in s.names and not s.field(field.name).nullable for s in schemas):
            return field
        if "nullabilityRelax" in self._switches:
            return field.with_nullable(True)
        self.refused[field.name,] = "evolution.nullabilityRelax is off"
        return field


def _renamed(run: DecodedRun, lineage: Lineage) -> DecodedRun:
    names = run.rows.column_names
    if run.version is None or not lineage.renamed.keys() & set(names):
        return run
    for index, name in enumerate(names):
        if lineage.renamed.get(name, name) not in names:
            names[index] = lineage.renamed[name]
    return replace(run, rows=run.rows.rename_columns(names))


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
