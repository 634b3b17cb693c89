"""Retypes a table's columns by rewriting it from its own rows. Its functions block on the sink.

The plan is saved before the work begins, and no block is committed until the work is done, so any
compactor can go on with it. A plan holds only for the table and the hints that it was made for.
"""

from collections.abc import Iterator

import msgspec
import pyarrow as pa

from lakestream.api.values import Value
from lakestream.schemas.columns import rescued as rescues
from lakestream.schemas.columns.hints import EXACT_NUMBER, JSON, Hint, Hints
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.rescued import Rescued
from lakestream.schemas.json.writers import text_of
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.sink import Rewrite, Sink, TableUnusable
from lakestream.tables.state import digest
from lakestream.tables.toolkit import columns, restore, type_changes
from lakestream.tables.toolkit.cast import Caster, as_array
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import RESCUED, kind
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
    for rescued in _rescued_in(table) if new_hints else ():
        found |= dict.fromkeys(restore.hinted_fields(rescued, new_hints, schema))
    schema = evolve_for_hints(schema, list(found), wanted.lineage, policy, sink)
    if RESCUED not in schema.names:
        schema = schema.append(columns.RESCUED_FIELD)
    encoded = schema.serialize().to_pybytes()
    made = Plan(_basis(table, policy), encoded, wanted.lineage, wanted.fields, wanted.declared)
    converter = _Converter(made, policy.hints(before), hints, sink)
    unchanged = list(schema)[: len(table.schema)] == list(table.schema)
    if unchanged and not found and not converter.rereads(table.schema):
        return None
    _check_keys(table, converter)
    return made


def advance(
    plan: Plan, table: ClaimedTable, policy: EffectivePolicy, sink: Sink, seconds: float
) -> bool:
    """Works at the rewrite for about so long. Returns whether it is complete."""
    assert table.claim is not None
    converter = _Converter(
        plan, policy.hints(table.claim.lineage), policy.hints(plan.lineage), sink
    )
    claim = msgspec.structs.replace(table.claim, lineage=plan.lineage)
    rewrite = Rewrite(digest(plan), converter.schema, converter.convert, claim.text())
    return table.rewrite(rewrite, seconds)


class _Converter:
    """Turns a table's rows into those of a plan."""

    def __init__(self, plan: Plan, former: Hints, hints: Hints, sink: Sink) -> None:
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
            if (name in hints and hints[name].primitive == JSON)
            or any(_changes_form(h) for n, h in former.items() if f"{n}.".startswith(f"{name}."))
        ]
        caster = Caster(sink, hints=hints, faithful=not plan.declared, units=plan.lineage.units)
        self._restorer = restore.Restorer(caster, plan.fields, former, self._reread)

    def rereads(self, table: pa.Schema) -> bool:
        """Whether it may change values of that table even where their type stays."""
        names = {field_name(name) for name in table.names}
        return any(name in names or name.split(".")[0] in names for name in self._reread)

    def convert(self, rows: pa.Table) -> pa.Table:
        arrays, rescued = self.cast(rows, list(self.schema))
        column = rescues.column_of(rescued, columns.all_rows(rows))
        arrays[self.schema.get_field_index(RESCUED)] = column
        return pa.Table.from_arrays(arrays, schema=self.schema)

    def cast(self, rows: pa.Table, to: list[pa.Field]) -> tuple[list[pa.Array], list[Rescued]]:
        rows = rows.cast(columns.plain_schema(rows.schema))
        given = dict(zip(rows.column_names, rows.columns, strict=True))
        stored = rescues.read_column(as_array(given.pop(RESCUED))) if RESCUED in given else []
        arrays, staying, found = self._restorer.columns(given, to, len(rows), stored)
        return arrays, [*staying, *found]


def _basis(table: ClaimedTable, policy: EffectivePolicy) -> str:
    schema = table.schema and table.schema.serialize().to_pybytes()
    return digest(schema, table.claim, policy.columns, sorted(policy.switches))


def _rescued_in(table: ClaimedTable) -> Iterator[list[Rescued]]:
    if table.schema is not None and RESCUED in table.schema.names:
        for rows in table.loaded.scan([RESCUED]):
            yield rescues.read_column(as_array(rows[RESCUED].cast(pa.string())))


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


def _changes_form(hint: Hint) -> bool:
    """Whether a column under this hint has its values in another form than they came in."""
    return hint.primitive == JSON or hint.unit is not None
