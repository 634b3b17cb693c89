"""Takes a CDC table's key from the keys of Debezium's records."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from lakestream.schemas.columns.decoded import Decoded, DecodedRun
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.decoder import StreamDecoder
from lakestream.tables.prepare.write_modes import part_of
from lakestream.tables.toolkit.cast import as_array, mask_of
from lakestream.tables.toolkit.columns import METADATA_NAMES
from lakestream.tables.toolkit.settings import EffectivePolicy

_KEYS_TO_TRY = 100


async def names_in(records: pa.Table, decoder: StreamDecoder) -> tuple[str, ...] | None:
    """The fields of the first record keys, or None if no record has a key."""
    keyed = np.flatnonzero(mask_of(as_array(records["key"].is_valid())))[:_KEYS_TO_TRY]
    first = records.select(["key", "headers"]).take(keyed)
    keys = await decoder.keys(first["key"], headers=first["headers"])
    if not keys.runs and not keys.bad:
        return None
    names = (tuple(run.rows.column_names) for run in keys.runs)
    return next((fields for fields in names if fields not in ((), ("payload",))), ())


async def completed(
    writes: list[DecodedRun], records: pa.Table, decoder: StreamDecoder, policy: EffectivePolicy
) -> list[DecodedRun]:
    """Adds the key's columns that only the record's key has, such as the one that a router adds."""
    names = [
        n for n in policy.layout.key if n not in METADATA_NAMES and n not in policy.key_members
    ]
    names = [name for name in names if not policy.transform.replaces(name)]
    runs = []
    for run in writes:
        rows, rescued = run.rows, {each.field[:1] for each in run.rescued if len(each.rows)}
        lacking = [
            name
            for name in names
            if name not in rows.column_names or rows[name].null_count == len(rows)
            if (field_name(name),) not in rescued
        ]
        if lacking:
            chosen = records.select(["key", "headers"]).take(run.positions)
            keys = await decoder.keys(chosen["key"], headers=chosen["headers"])
            runs += _with_columns(run, keys, lacking)
        else:
            runs.append(run)
    return runs


def _with_columns(run: DecodedRun, keys: Decoded, names: list[str]) -> list[DecodedRun]:
    left, runs = np.ones(len(run.positions), bool), []
    for key in keys.runs:
        if set(names) <= set(key.rows.column_names):
            # A key is never approximated.
            inexact = np.isin(key.positions, [n for each in key.rescued for n in each.rows])
            key = part_of(key, ~inexact)
            part = part_of(run, np.isin(np.arange(len(left)), key.positions))
            columns = dict(zip(part.rows.column_names, part.rows.columns, strict=True))
            fields = {field.name: field for field in part.rows.schema}
            columns |= {name: key.rows[name] for name in names}
            fields |= {name: key.rows.schema.field(name) for name in names}
            rows = pa.table(list(columns.values()), schema=pa.schema(fields.values()))
            runs.append(replace(part, rows=rows))
            left[key.positions] = False
    return [each for each in (*runs, part_of(run, left)) if len(each.positions)]
