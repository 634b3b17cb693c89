"""Finds what each decoded record asks of a table, by write mode: a row, a deletion or none."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.policy import WriteMode
from lakestream.schemas.columns.decoded import Decoded, DecodedRun, Positions
from lakestream.tables.prepare import placeholders, places
from lakestream.tables.prepare.placeholders import Unchanged
from lakestream.tables.toolkit.cast import Mask, as_array, mask_of
from lakestream.tables.toolkit.columns import KEY, kind
from lakestream.tables.toolkit.settings import EffectivePolicy

_WRITE, _READ, _UPDATE, _DELETE, _TRUNCATE, _MESSAGE, _UNKNOWN = range(7)
_OPERATIONS = {
    **dict.fromkeys(("c", "create", "i", "insert", "upsert"), _WRITE),
    **dict.fromkeys(("r", "read"), _READ),
    **dict.fromkeys(("u", "update"), _UPDATE),
    **dict.fromkeys(("d", "delete"), _DELETE),
    **dict.fromkeys(("t", "truncate"), _TRUNCATE),
    **dict.fromkeys(("m", "message"), _MESSAGE),  # What a client wrote to the log. It has no row.
    # As in the field __deleted, which Debezium adds when it flattens events.
    "false": _WRITE,
    "true": _DELETE,
}


@dataclass(frozen=True)
class BlockRows:
    """Rows, each with the position of its record in the block."""

    rows: pa.Table
    positions: Positions
    unchanged: Unchanged = field(default_factory=dict)  # It may name positions of no row here.

    def part(self, chosen: Mask) -> "BlockRows":
        if chosen.all():
            return self
        return BlockRows(self.rows.filter(chosen), self.positions[chosen], self.unchanged)

    def placeholders(self) -> dict[str, Mask]:
        """Returns, for each column that had a placeholder, the rows that had it."""
        marked = {name: np.isin(self.positions, at) for name, at in self.unchanged.items()}
        return {
            n: marks for n, marks in marked.items() if marks.any() and n in self.rows.schema.names
        }


@dataclass
class Events:
    """What a block's records ask for, by position. Within a record, a deletion comes first."""

    writes: list[DecodedRun] = field(default_factory=list)
    deletes: list[DecodedRun] = field(default_factory=list)  # With the key's fields, if they can.
    # Deletions of the row that the record's key names.
    by_key: list[Positions] = field(default_factory=list)
    # Those of `by_key` that only repeat a deletion, and so need not name a row.
    repeats: list[int] = field(default_factory=list)
    updates: list[int] = field(default_factory=list)
    in_place: list[int] = field(default_factory=list)  # Writes that keep the key of `before`.
    # All of `before` for Debezium's deletes, and in a table without a key for its updates too.
    befores: list[DecodedRun] = field(default_factory=list)
    unlogged: list[int] = field(default_factory=list)  # Those that have none, in such a table.
    reads: list[int] = field(default_factory=list)  # The rows of a snapshot.
    truncates: list[int] = field(default_factory=list)
    sources: list[DecodedRun] = field(default_factory=list)  # Of each event: see `places`.
    # The placeholders that were taken out of `writes`, and out of `befores`.
    unchanged: Unchanged = field(default_factory=dict)
    unknown: Unchanged = field(default_factory=dict)
    filtered: list[int] = field(default_factory=list)  # The writes that did not pass the filter.
    departures: list[DecodedRun] = field(default_factory=list)  # The updates among them.
    seen: list[str] = field(default_factory=list)  # The fields that the transform found.
    # Where the key is computed: each `before`, in place of `deletes` and `in_place`.
    formers: list[DecodedRun] = field(default_factory=list)
    bad: dict[int, str] = field(default_factory=dict)  # With the reason for each.

    def mark_bad(self, positions: Positions, reason: str) -> None:
        """Marks records as bad. One that is bad already keeps its first reason."""
        for position in positions.tolist():
            self.bad.setdefault(position, reason)

    def extend(self, later: "Events") -> None:
        for name, items in vars(later).items():
            if isinstance(items, list):
                getattr(self, name).extend(items)
        self.unchanged = placeholders.joined(self.unchanged, later.unchanged)
        self.unknown = placeholders.joined(self.unknown, later.unknown)
        self.bad |= later.bad

    def leave_out(self, void: Positions) -> None:
        """Makes these events change nothing."""
        self.writes, self.deletes, self.befores = (
            without(runs, void) for runs in (self.writes, self.deletes, self.befores)
        )
        self.by_key = [rest for each in self.by_key if len(rest := each[~np.isin(each, void)])]
        self.unlogged = np.setdiff1d(np.array(self.unlogged, np.int64), void).tolist()


def events_of(decoded: Decoded, policy: EffectivePolicy, start: int) -> Events:
    """Sorts decoded records into events. `start` is the position of the first in the block."""
    events = Events(bad={start + position: reason for position, reason in decoded.bad})
    base = policy.base_version or 0
    for decoded_run in decoded.runs:
        rescued = [replace(each, rows=each.rows + start) for each in decoded_run.rescued]
        run = replace(decoded_run, positions=decoded_run.positions + start, rescued=rescued)
        if (run.version or base) < base:
            reason = f"its schema version {run.version} is below baseSchemaVersion {base}"
            events.mark_bad(run.positions, reason)
        elif policy.mode == WriteMode.CDC:
            _read_changes(run, policy, events)
        else:
            events.writes.append(run)
    if len(nulls := decoded.nulls + start) and not policy.keyless:
        if policy.keyed:
            events.by_key.append(nulls)
        else:
            events.writes.append(DecodedRun(nulls, pa.table({})))
        if policy.debezium:
            events.repeats += nulls.tolist()
    if policy.keyed and not policy.layout.key:
        for run in events.writes:
            events.mark_bad(run.positions, "the record's key has no fields; set primaryKey")
        return Events(bad=events.bad, truncates=events.truncates, sources=events.sources)
    return events


def row_schema(envelope: pa.Schema) -> pa.Schema:
    """Returns the columns of the rows in Debezium events of this schema."""
    if "after" in envelope.names and kind(envelope.field("after").type) == "struct":
        return pa.schema(list(envelope.field("after").type))
    return pa.schema([])


def part_of(run: DecodedRun, chosen: Mask) -> DecodedRun:
    if chosen.all():
        return run
    rows = run.rows.filter(chosen) if run.rows.num_columns else run.rows
    return replace(run, positions=run.positions[chosen], rows=rows)


def without(runs: list[DecodedRun], positions: Positions) -> list[DecodedRun]:
    parts = (part_of(run, ~np.isin(run.positions, positions)) for run in runs)
    return [part for part in parts if len(part.positions)]


def _read_changes(run: DecodedRun, policy: EffectivePolicy, events: Events) -> None:
    operations = _operations(run, policy.operation_field, events)
    events.truncates += run.positions[operations == _TRUNCATE].tolist()
    events.updates += run.positions[operations == _UPDATE].tolist()
    events.reads += run.positions[operations == _READ].tolist()
    writes, deletes = np.isin(operations, (_WRITE, _READ, _UPDATE)), operations == _DELETE
    key = [name for name in policy.layout.key if name != KEY]
    if policy.debezium:
        (before, has_before), (after, has_after) = _image(run, "before"), _image(run, "after")
        reason = "the change event has no row in 'after'"
        events.mark_bad(run.positions[writes & ~has_after], reason)
        writes &= has_after
        events.sources.append(places.source_of(run))
    else:
        before = after = run
        events.sources.append(DecodedRun(run.positions, pa.table({})))
    if writes.any():
        written, unchanged = placeholders.taken_out(part_of(after, writes), key)
        events.writes.append(written)
        events.unchanged = placeholders.joined(events.unchanged, unchanged)
    if policy.keyless:
        removes = deletes | (operations == _UPDATE)
        events.unlogged += run.positions[removes & ~has_before].tolist()
        if (chosen := removes & has_before).any():
            removed, unknown = placeholders.taken_out(part_of(before, chosen), ())
            events.befores.append(removed)
            events.unknown = placeholders.joined(events.unknown, unknown)
        return
    if deletes.any():
        events.befores.append(part_of(before, deletes))
    if policy.computes_key:
        if (chosen := (deletes | writes) & has_before if policy.debezium else deletes).any():
            events.formers.append(part_of(before, chosen))
        events.by_key += [run.positions[deletes]] if deletes.any() else []
        return

    named = np.full(len(run.positions), set(key) <= set(before.rows.column_names))
    moved = np.zeros_like(named)
    for name in key if named.any() else ():
        named &= mask_of(as_array(before.rows[name]).is_valid())
        if policy.debezium and name in after.rows.column_names and not kind(after.rows[name].type):
            moved |= mask_of(as_array(pc.not_equal(before.rows[name], after.rows[name])))
    if policy.debezium:
        events.in_place += run.positions[named & writes & ~moved].tolist()
    # An update that changes the key leaves no row under the old one.
    if (chosen := named & (deletes | (writes & moved))).any():
        events.deletes.append(part_of(replace(before, rows=before.rows.select(key)), chosen))
    if (chosen := deletes & ~named).any():
        events.by_key.append(run.positions[chosen])


def _operations(run: DecodedRun, name: str, events: Events) -> Positions:
    operations = np.full(len(run.positions), _UNKNOWN)
    column = as_array(run.rows[name]) if name in run.rows.column_names else None
    if column is not None and column.type in (pa.string(), pa.bool_()):
        codes = column.cast(pa.string()).fill_null("").dictionary_encode()
        texts, indices = codes.dictionary.to_pylist(), codes.indices.to_numpy()
        meanings = [_OPERATIONS.get(text.strip().lower(), _UNKNOWN) for text in texts]
        operations = np.array(meanings)[indices]
        for row in np.flatnonzero(operations == _UNKNOWN):
            if text := texts[indices[row]]:
                reason = f"the field {name!r} holds the unknown operation {text[:40]!r}"
                events.bad.setdefault(int(run.positions[row]), reason)
    reason = f"the record has no operation in the field {name!r} (framework.cdc.operationField)"
    events.mark_bad(run.positions[operations == _UNKNOWN], reason)
    return operations


def _image(run: DecodedRun, name: str) -> tuple[DecodedRun, Mask]:
    """The rows in `before` or `after`, and which records have one."""
    run = replace(run, rescued=[found for each in run.rescued if (found := each.below(name))])
    if name not in run.rows.column_names or kind(run.rows[name].type) != "struct":
        return replace(run, rows=pa.table({})), np.zeros(len(run.positions), bool)
    image = as_array(run.rows[name])
    rows = pa.Table.from_arrays(image.flatten(), schema=pa.schema(list(image.type)))
    return replace(run, rows=rows), mask_of(image.is_valid())
