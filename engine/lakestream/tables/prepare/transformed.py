"""Applies a policy's transform to the events of a block.

Invariants:
- A row's key is computed in the same way for a write, for a `before` and for a record's key.
- In a keyed table, a version that does not pass the filter deletes its row.
- No write and no reason that leaves here holds a value that the transform hides.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from lakestream.api.transforms import HEADERS, KEY, OF_RECORD, TOPIC, names_of, overlap
from lakestream.schemas.columns.buffers import may_contain
from lakestream.schemas.columns.decoded import Decoded, DecodedRun, Positions
from lakestream.schemas.columns.hints import hints_of
from lakestream.tables.misfits import generalized
from lakestream.tables.prepare import member_keys, placeholders, transformed_keys
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.key_changes import NEW_KEY, OLD_KEY
from lakestream.tables.prepare.run_caster import metadata_of
from lakestream.tables.prepare.transform_inputs import MAX_COMPUTED_BYTES, positions_in
from lakestream.tables.prepare.transformed_keys import complete
from lakestream.tables.prepare.write_modes import Events, part_of, without
from lakestream.tables.sink import TableUnusable
from lakestream.tables.toolkit.cast import as_array, mask_of
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import kind
from lakestream.tables.toolkit.evolution import Evolved, named_columns
from lakestream.tables.toolkit.program import Program
from lakestream.tables.toolkit.settings import EffectivePolicy
from lakestream.tables.transforms.evaluation import without_rows
from lakestream.tables.transforms.plain_sink import PLAIN
from lakestream.tables.transforms.transformer import Outcome, Transformer


def with_key_steps(
    evolved: Evolved, before: Lineage, policy: EffectivePolicy, *, is_new: bool
) -> Evolved:
    """Notes how a table's keys are computed. Raises if its rows got theirs in another way."""
    program, names = policy.transform, policy.key_fields
    if policy.keyless:  # There, a row is found by all its values.
        changed = (step.name for step in program.steps if step.name)
        names = [name for name in changed if "." in name or program.identifies(name)]
    steps = program.for_columns(names).digest
    is_open = is_new or (policy.adopted and not before.key_steps)
    if steps != before.key_steps and not is_open:
        raise TableUnusable(
            "transform.columns: the table's rows got their keys in another way, so no record would "
            "find its row; set a new rebuildToken, or undo the edit"
        )
    return replace(evolved, lineage=structs.replace(evolved.lineage, key_steps=steps))


class BlockTransform:
    """The transform of one block."""

    def __init__(self, block: Block, policy: EffectivePolicy, lineage: Lineage, topic: str) -> None:
        self.policy = policy  # Its key may become known only with the records.
        self.table: Sequence[str] = ()  # The columns so far.
        self.hints = hints_of(policy.with_hints(lineage).hints)  # Those of the records' fields.
        self._records, self._program, self._added_bytes = block.records, policy.transform, 0
        steps = self._program.steps
        named = {names[0] for step in steps for names in (*step.reads, step.names)}
        given = metadata_of(block.records, PLAIN) if named.intersection(OF_RECORD) else {}
        self._of_records = {name: as_array(given[name]) for name in given if name in named}
        if TOPIC in named:
            self._of_records[TOPIC] = pa.repeat(topic, len(block))

    @property
    def is_full(self) -> bool:
        return self._added_bytes > MAX_COMPUTED_BYTES

    def columns(self, run: DecodedRun) -> list[DecodedRun]:
        """Transforms a run without records, for the columns that it gives."""
        return self._apply(self._program, [run]).runs

    def apply(self, events: Events) -> None:
        """Transforms the events of one slice."""
        policy, program, given = self.policy, self._program, events.writes
        for name in filter(program.drops, policy.key_fields):
            raise TableUnusable(f"transform.drop: {name!r} is the key; set another primaryKey")
        if program.touches(policy.operation_field):
            events.bad = {position: generalized(why) for position, why in events.bad.items()}
        written = self._apply(program, given, events.unchanged)
        self._added_bytes += max(_bytes(written.runs) - _bytes(given), 0)
        events.writes, events.unchanged = written.runs, written.unchanged
        events.bad, events.filtered = written.bad | events.bad, written.filtered
        events.seen = [".".join(names) for names in written.seen]
        if policy.keyless:
            # A row that did not pass the filter is not in the table, so there is none to remove.
            removed = self._apply(program, events.befores, events.unknown)
            events.befores, events.unknown = removed.runs, removed.unchanged
            events.bad = removed.bad | events.bad
        elif policy.keyed:
            self._delete_filtered(events, given)

    def by_source_key(self, events: Events, names: tuple[str, ...]) -> tuple[str, ...]:
        """Computes the columns of Debezium's record key for the events that remove a row.

        Returns their names, or none if the table's columns no longer tell a record's key.
        """
        program, own = self._program, {names_of((name,)) for name in names}
        if any(map(program.drops, names)) or not program.sources_of(names) <= own:
            return ()
        if names and not self.policy.keyless:
            steps = program.for_columns(names)
            befores = self._apply(steps, events.befores).runs
            events.befores = [transformed_keys.only_as_computed(r, program, names) for r in befores]
            events.befores += complete(self._apply(steps, events.departures).runs, names)
        return names

    def keys(self, keys: Decoded, asked: Positions, source_key: Sequence[str]) -> Decoded:
        """Computes the table's key, and the source's, from the keys of the records at `asked`."""
        names = [name for name in (*self.policy.key_fields, *source_key) if name != KEY]
        if not any(map(self._program.touches, names)):
            return keys
        of_records = {name: values.take(asked) for name, values in self._of_records.items()}
        transformer = replace(self._transformer(), of_records=of_records)
        raw = as_array(self._records["key"].take(asked))
        runs = transformed_keys.of_record_keys(keys, raw, transformer, self._program, names)
        return Decoded(runs, asked[:0], [])

    def shown(self, events: Events, record_key: Sequence[str]) -> pa.Table:
        """Returns the block's records with the keys and headers that the table is to have."""
        records, program, policy = self._records, self._program, self.policy
        key = [] if policy.keyless else [name for name in policy.key_fields if name != KEY]
        # The record's key is known to hold these fields.
        held = {*program.sources_of(key), *(names_of((name,)) for name in record_key)}
        held = {names for names in held if names[0] not in OF_RECORD}
        exposes = any(overlap(names, hidden) for names in held for hidden in program.hidden)
        keys, headers = records["key"], records["headers"]
        if program.touches(KEY) and not program.drops(KEY):
            keys = self._computed_keys(events)
        elif program.drops(KEY) or (exposes and KEY not in policy.layout.key):
            keys = pa.nulls(len(records), pa.binary())
        elif program.hides_fields and KEY not in policy.layout.key:
            keys = _without_members(as_array(keys), {names[-1] for names in program.hidden})
        if program.drops(HEADERS) or exposes or program.touches(KEY):
            headers = _without_key_changes(as_array(headers), program.drops(HEADERS))
        for name, column in (("key", keys), ("headers", headers)):
            records = records.set_column(records.column_names.index(name), name, column)
        return records

    def _delete_filtered(self, events: Events, given: list[DecodedRun]) -> None:
        policy, failing = self.policy, np.array(events.filtered, np.int64)
        key = [name for name in policy.layout.key if name != KEY]
        steps = self._program.for_columns(name for name in policy.key_fields if name != KEY)
        versions = [part_of(run, np.isin(run.positions, failing)) for run in given]
        versions = [run for run in versions if len(run.positions)]
        gone = complete(self._apply(steps, versions).runs, key)
        if policy.computes_key:
            formers = complete(self._apply(steps, events.formers).runs, key)
            transformed_keys.add_formers(events, formers, [*events.writes, *gone])
            events.formers = []
        events.deletes += without(gone, positions_in(events.deletes))
        if policy.debezium:
            # An update may have changed the primaryKey too. Then the record's key finds its row.
            events.departures = without(versions, np.setdiff1d(failing, events.updates))

    def _computed_keys(self, events: Events) -> pa.Array:
        count = len(self._records)
        everything = DecodedRun(np.arange(count), pa.table({KEY: self._of_records[KEY]}))
        outcome = self._transformer().apply(self._program.for_columns([KEY]), everything)
        # Those of writes have failed already, and a block may have been cut.
        deleting = np.concatenate([positions_in(events.deletes), *events.by_key])
        failed = outcome.bad.keys() & set(deleting.tolist())
        events.bad = {position: outcome.bad[position] for position in failed} | events.bad
        parts, order = [pa.nulls(1, pa.binary())], np.zeros(count, np.int64)
        for run in (run for run in outcome.runs if KEY in run.rows.column_names):
            keys = as_array(run.rows[KEY])
            if kind(keys.type):
                raise TableUnusable(f"transform.columns: {KEY} must be text, bytes or a number")
            order[run.positions] = sum(map(len, parts)) + np.arange(len(keys))
            parts.append((keys if keys.type == pa.binary() else keys.cast("string")).cast("binary"))
        return pa.concat_arrays(parts).take(order)

    def _transformer(self) -> Transformer:
        required = named_columns(self.policy.layout).keys() - set(self.table)
        return Transformer(self._of_records, self.hints, self.table, required)

    def _apply(
        self,
        program: Program,
        runs: Iterable[DecodedRun],
        unchanged: placeholders.Unchanged | None = None,
    ) -> Outcome:
        transformer, whole = self._transformer(), Outcome()
        for run in runs:
            outcome = transformer.apply(program, run, unchanged or {})
            whole.runs += map(self._with_members, outcome.runs)
            whole.filtered += outcome.filtered
            whole.bad |= outcome.bad
            whole.seen |= outcome.seen
            whole.unchanged = dict(placeholders.joined(whole.unchanged, outcome.unchanged))
        return whole

    def _with_members(self, run: DecodedRun) -> DecodedRun:
        """Copies the key's members anew, as the transform has left them."""
        members = {c: n for c, n in self.policy.key_members.items() if self._program.touches(n)}
        rows = run.rows.drop_columns([name for name in members if name in run.rows.column_names])
        return replace(run, rows=member_keys.with_columns(rows, members)) if members else run


def _bytes(runs: Iterable[DecodedRun]) -> int:
    return sum(run.rows.get_total_buffer_size() for run in runs)


def _without_members(keys: pa.Array, names: Iterable[str]) -> pa.Array:
    """Nulls the keys that are JSON with a member of one of these names."""
    if not may_contain(keys, b'"'):
        return keys
    having = np.zeros(len(keys), bool)
    for name in names:
        having |= mask_of(pc.match_substring(keys, f'"{name}"', ignore_case=True))
    return without_rows(keys, having) if having.any() else keys


def _without_key_changes(headers: pa.Array, drop_others: bool) -> pa.Array:
    """Empties Debezium's headers that hold a record's key. Their names still mark its change."""
    names, values = headers.flatten().flatten()
    marks = pc.is_in(names, pa.array([OLD_KEY, NEW_KEY]))
    emptied = pc.if_else(marks, pa.scalar(b"", values.type), values)
    entries = pa.StructArray.from_arrays([names, emptied], fields=list(headers.type.value_type))
    kept = mask_of(marks) | (not drop_others)
    counts = np.bincount(pc.list_parent_indices(headers).to_numpy()[kept], minlength=len(headers))
    bounds = np.cumulative_sum(counts, dtype=np.int32, include_initial=True)
    absent = pa.array(counts == 0) if drop_others else headers.is_null()
    return pa.ListArray.from_arrays(bounds, entries.filter(kept), headers.type, mask=absent)
