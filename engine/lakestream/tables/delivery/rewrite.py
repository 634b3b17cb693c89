"""Retypes a table's columns by rewriting it from its own rows. Its functions block on the sink.

The plan is saved before the work begins, and no block is committed until the work is done, so any
compactor can go on with it. A plan holds only for the table and the hints that it was made for.
"""

import re
from collections.abc import Iterator

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.values import Value
from lakestream.schemas.columns import rescued as rescues
from lakestream.schemas.columns.hints import EXACT_NUMBER, JSON, Hint, Hints
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.rescued import Cause, Rescued
from lakestream.schemas.json.writers import text_of
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.sink import Rewrite, Sink, TableUnusable
from lakestream.tables.state import digest
from lakestream.tables.toolkit import columns, restore, type_changes
from lakestream.tables.toolkit.cast import Caster, as_array, rescued_where
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import METADATA_NAMES, RESCUED, kind
from lakestream.tables.toolkit.evolution import Retyping, evolve_for_hints
from lakestream.tables.toolkit.settings import EffectivePolicy


class Plan(Value, frozen=True):
    """A rewrite that has begun. `Progress.rewrite` holds it as JSON."""

    basis: str  # A digest of the table and the hints that it was made for.
    schema: bytes  # In Arrow's own format.
    lineage: Lineage
    fields: tuple[str, ...]  # Those that it retypes, named as hints are.
    declared: bool

    def text(self) -> str:
        return msgspec.json.encode(self).decode()


def saved_plan(text: str, table: ClaimedTable, policy: EffectivePolicy) -> Plan | None:
    """Returns the saved plan, unless it has been carried out or no longer holds."""
    plan = msgspec.json.decode(text, type=Plan) if text else None
    return plan if plan and plan.basis == _basis(table, policy) else None


def plan(wanted: Retyping, table: ClaimedTable, policy: EffectivePolicy, sink: Sink) -> Plan | None:
    """Reads what the table's rows say about a retyping. Returns None if it changes no row.

    Raises `TableUnusable` if a key would not survive it.
    """
    assert table.schema is not None and table.claim is not None
    schema, before, hints = wanted.schema, table.claim.lineage, policy.hints(wanted.lineage)
    for path in wanted.to_doubles:
        pieces = (columns.values_at(rows, path) for rows in table.loaded.scan(path[:1]))
        if any(map(type_changes.outgrow_a_double, pieces)):
            schema = columns.with_type_at(schema, path, EXACT_NUMBER)
    new_hints = {name: hints[name] for name in wanted.fields if name in hints}
    found: dict[pa.Field, None] = {}
    for rescued in _rescued_in(table, new_hints) if new_hints else ():
        found |= dict.fromkeys(restore.hinted_fields(rescued, new_hints, schema))
    schema = evolve_for_hints(schema, list(found), wanted.lineage, policy, sink)
    unchanged = schema.types == table.schema.types
    if RESCUED not in schema.names:
        schema = schema.append(columns.RESCUED_FIELD)
    schema = schema.set(schema.get_field_index(RESCUED), columns.RESCUED_FIELD)
    encoded = schema.serialize().to_pybytes()
    made = Plan(_basis(table, policy), encoded, wanted.lineage, wanted.fields, wanted.declared)
    converter = _Converter(made, before, policy, sink)
    if unchanged and not found and not converter.rereads(table.schema):
        return None
    _check_keys(table, converter)
    return made


def advance(
    plan: Plan, table: ClaimedTable, policy: EffectivePolicy, sink: Sink, seconds: float
) -> bool:
    """Works at the rewrite for about so long. Returns whether it is complete."""
    assert table.claim is not None
    converter = _Converter(plan, table.claim.lineage, policy, sink)
    claim = msgspec.structs.replace(table.claim, lineage=plan.lineage)
    rewrite = Rewrite(digest(plan), converter.schema, converter.convert, claim.text())
    return table.rewrite(rewrite, seconds)


class _Converter:
    """Turns a table's rows into those of a plan."""

    def __init__(self, plan: Plan, before: Lineage, policy: EffectivePolicy, sink: Sink) -> None:
        self._sink, self._layout = sink, policy.layout
        former, hints = policy.hints(before), policy.hints(plan.lineage)
        self.schema = pa.ipc.read_schema(pa.py_buffer(plan.schema))
        if plan.declared:  # There, text under the hint `json` is taken as it is.
            former, hints = (
                {n: h.with_json_as_text() for n, h in x.items()} for x in (former, hints)
            )
        # A hint without a unit reads a time from its text only.
        former = {
            name: Hint(hint.type) if _is_time_without_unit(hints.get(name)) else hint
            for name, hint in former.items()
        }
        self._reread = [
            name
            for name in plan.fields
            if (name in hints and _is_kept_as_text(hints[name], sink))
            or any(_changes_form(h) for n, h in former.items() if f"{n}.".startswith(f"{name}."))
        ]
        caster = Caster(sink, hints=hints, faithful=not plan.declared, units=plan.lineage.units)
        self._restorer = restore.Restorer(caster, plan.fields, former, self._reread)

    def rereads(self, table: pa.Schema) -> bool:
        """Whether it may change values of that table even where their type stays."""
        own = [field for field in table if field.name not in METADATA_NAMES]
        return not set(self._reread).isdisjoint(_field_names(pa.struct(own), ()))

    def convert(self, rows: pa.Table) -> pa.Table:
        arrays, rescued = self.cast(rows, list(self.schema))
        cast = pa.Table.from_arrays(arrays, schema=self.schema)
        for name, mask, reason in self._sink.refuse_values(cast, self._layout):
            index = self.schema.get_field_index(name)
            found = rescued_where(mask, cast[name], Cause.RANGE, reason)
            rescued += (each.within(field_name(name)) for each in found)
            arrays[index] = pc.if_else(mask, pa.scalar(None, cast[name].type), arrays[index])
        column = rescues.column_of(rescued, columns.all_rows(rows))
        arrays[self.schema.get_field_index(RESCUED)] = column
        return pa.Table.from_arrays(arrays, schema=self.schema)

    def cast(self, rows: pa.Table, to: list[pa.Field]) -> tuple[list[pa.Array], list[Rescued]]:
        rows = rows.cast(columns.plain_schema(rows.schema))
        given = dict(zip(rows.column_names, rows.columns, strict=True))
        stored = _stored(as_array(given.pop(RESCUED))) if RESCUED in given else []
        arrays, staying, found = self._restorer.columns(given, to, len(rows), stored)
        return arrays, [*staying, *found]


def _basis(table: ClaimedTable, policy: EffectivePolicy) -> str:
    schema = table.schema and table.schema.serialize().to_pybytes()
    return digest(schema, table.claim, policy.columns, sorted(policy.switches))


def _stored(column: pa.Array) -> list[Rescued]:
    """Reads `__rescued`. It has another type if a field had that name before it was reserved."""
    if column.type == pa.string():
        return rescues.read_column(column)
    return [
        each.within(RESCUED) for each in rescued_where(column.is_valid(), column, Cause.TYPE, "")
    ]


def _rescued_in(table: ClaimedTable, hints: Hints) -> Iterator[list[Rescued]]:
    """Yields what is rescued in the rows that may have a hinted field, and parses no others."""
    schema = table.schema
    if schema is None or RESCUED not in schema.names or schema.field(RESCUED).type != pa.string():
        return
    # A name's first letters and digits are spelled alike in every path.
    words = {re.split("[^A-Za-z0-9_]", name)[0] for name in hints}
    pattern = '"(?:' + "|".join(sorted(f"{word}\\b" if word else "" for word in words)) + ")"
    for rows in table.loaded.scan([RESCUED]):
        texts = as_array(rows[RESCUED].cast(pa.string()))
        yield rescues.read_column(texts.filter(pc.match_substring_regex(texts, pattern)))


def _field_names(type_: pa.DataType, at: columns.Names) -> Iterator[str]:
    """Yields the fields within a type, named as hints are."""
    for member in columns.members(type_):
        names = columns.names_below(at, type_, member)
        yield ".".join(names)
        yield from _field_names(member.type, names)


def _check_keys(table: ClaimedTable, converter: _Converter) -> None:
    assert table.schema is not None and table.claim is not None
    for name in table.claim.key:
        old, new = table.schema.field(name), converter.schema.field(name)
        if old.type == new.type and not converter.rereads(pa.schema([old])):
            continue
        for rows in table.loaded.scan([name]):
            (keys,), rescued = converter.cast(rows, [new])
            lost = kind(new.type) or any(len(each.rows) for each in rescued)
            if not lost and old.type == pa.string() and new.type not in (old.type, pa.binary()):
                # Two spellings of one value would become one key.
                lost = not text_of(as_array(keys)).equals(as_array(rows[name].cast(old.type)))
            if lost:
                raise TableUnusable(
                    f"columns: the key {name!r} has values that {new.type} cannot hold as they "
                    "are; give it another type, or set a new rebuildToken"
                )


def _is_time_without_unit(hint: Hint | None) -> bool:
    return hint is not None and pa.types.is_temporal(hint.primitive) and hint.unit is None


def _is_kept_as_text(hint: Hint, sink: Sink) -> bool:
    """Whether its column is a string, but spells values in a way of its own."""
    leaf = hint.primitive
    return bool(leaf == JSON or (leaf != pa.string() and sink.hinted_type(leaf) == pa.string()))


def _changes_form(hint: Hint) -> bool:
    """Whether a column under this hint has its values in another form than they came in."""
    return hint.primitive == JSON or hint.unit is not None
