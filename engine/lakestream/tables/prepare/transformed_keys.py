"""Computes a table's key from what deletions give: a `before`, or only the record's key."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.transforms import OF_RECORD, Names, overlap
from lakestream.schemas.columns.convert import PAYLOAD
from lakestream.schemas.columns.decoded import Decoded, DecodedRun, Positions
from lakestream.tables.prepare import member_keys
from lakestream.tables.prepare.transform_inputs import positions_in
from lakestream.tables.prepare.write_modes import Events, part_of, without
from lakestream.tables.toolkit.cast import as_array, mask_of
from lakestream.tables.toolkit.columns import kind
from lakestream.tables.toolkit.program import Program
from lakestream.tables.transforms import fields
from lakestream.tables.transforms.transformer import Transformer


def of_record_keys(
    keys: Decoded, raw: pa.Array, transformer: Transformer, program: Program, names: Sequence[str]
) -> list[DecodedRun]:
    """Gives each key those of the columns `names` for which it has all that they take."""
    needs = {n: {s for s in program.sources_of([n]) if s[0] not in OF_RECORD} for n in names}
    needed = set().union(*needs.values())

    def computed(run: DecodedRun) -> tuple[list[DecodedRun], Positions]:
        run = _as_row(run, needed)
        given = list(map(fields.names_in, run.rows.column_names))
        known = [n for n in names if all(any(overlap(s, g) for g in given) for s in needs[n])]
        outcome = transformer.apply(program.for_columns(known), run)
        runs = [only_as_computed(each, program, known) for each in outcome.runs]
        return runs, np.array(sorted(outcome.bad), np.int64)

    # A JSON scalar has no fields, so it was rescued whole.
    whole = [each.rows for run in keys.runs for each in run.rescued if not each.field]
    runs = without(keys.runs, np.concatenate([positions_in([]), *whole]))
    runs = [run for run in runs if run.rows.num_columns]
    found = [each for run in runs for each in computed(run)[0]]
    rest = np.setdiff1d(np.arange(len(raw)), positions_in(runs))
    if len(rest) and len(needed) < 2:
        given = (key and member_keys.text_of(key) for key in raw.take(rest).to_pylist())
        texts = pa.array(given, pa.string())
        bare = DecodedRun(rest, pa.table({PAYLOAD: texts}))
        as_text, failed = computed(part_of(bare, mask_of(texts.is_valid())) if needed else bare)
        # A bare key does not say whether it is text. It is a number if the expression needs one.
        is_number = mask_of(pc.match_substring_regex(texts, "^-?[0-9]{1,18}$"))
        numbers = part_of(bare, is_number & np.isin(rest, failed))
        found += as_text
        if len(numbers.positions):
            typed = numbers.rows.cast(pa.schema([(PAYLOAD, pa.int64())]))
            found += computed(replace(numbers, rows=typed))[0]
    return [run for run in found if len(run.positions)]


def only_as_computed(run: DecodedRun, program: Program, computed: Sequence[str]) -> DecodedRun:
    """Leaves out the columns that the table has in another form, but for the `computed` ones."""
    roots = {fields.names_in(name)[0] for name in computed}
    names = run.rows.column_names
    stale = [n for n in names if program.touches(n) and fields.names_in(n)[0] not in roots]
    return replace(run, rows=run.rows.drop_columns(stale))


def complete(runs: Iterable[DecodedRun], key: Sequence[str]) -> list[DecodedRun]:
    """Returns only the key's columns, of the rows that have them all."""
    found = []
    for run in (run for run in runs if set(key) <= set(run.rows.column_names)):
        chosen = np.ones(len(run.positions), bool)
        for name in key:
            chosen &= mask_of(as_array(run.rows[name].is_valid()))
        found.append(part_of(replace(run, rows=run.rows.select(key)), chosen))
    return [run for run in found if len(run.positions)]


def add_formers(events: Events, formers: list[DecodedRun], versions: list[DecodedRun]) -> None:
    """Deletes the key of each `before`, unless the event's new version has that same key."""
    stayed = []
    for old in formers:
        for new in complete(versions, old.rows.column_names):
            both, ours, theirs = np.intersect1d(old.positions, new.positions, return_indices=True)
            same = np.full(len(both), old.rows.schema.types == new.rows.schema.types)
            for one, other in zip(old.rows.columns, new.rows.columns, strict=True):
                if same.any() and not kind(one.type):
                    same &= mask_of(as_array(pc.equal(one.take(ours), other.take(theirs))))
            stayed += both[same].tolist()
    events.in_place += stayed
    events.deletes += without(formers, np.array(stayed, np.int64))
    named = positions_in(formers)
    events.by_key = [rest for each in events.by_key if len(rest := np.setdiff1d(each, named))]


def _as_row(run: DecodedRun, needed: set[Names]) -> DecodedRun:
    """Gives a key that is one bare value, or a member by itself, the place of the field it is."""
    names, given = next(iter(needed), ()), run.rows.column_names
    if len(needed) != 1 or len(given) != 1 or given[0].casefold() not in (PAYLOAD, names[-1]):
        return run
    values = as_array(run.rows[0])
    for name in reversed(names[1:]):
        values = pa.StructArray.from_arrays([values], [name])
    return replace(run, rows=pa.table({names[0]: values}))
