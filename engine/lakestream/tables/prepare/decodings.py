"""Lets the tables that share a block decode it once.

Decoding depends on a table's columns, which name the fields and give plain JSON its types. So a
table takes another's rows only where they hold the values that its own decoding would give.
"""

import asyncio
import copy
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from lakestream.schemas.columns.convert import PAYLOAD
from lakestream.schemas.columns.decoded import Decoded, DecodedRun
from lakestream.schemas.columns.hints import Rules
from lakestream.schemas.columns.names import ColumnNames, field_name, value_columns
from lakestream.schemas.decoder import StreamDecoder
from lakestream.schemas.limits import MAX_COLUMNS
from lakestream.tables.toolkit.columns import kind

_Types = dict[str, pa.DataType]


class _Decoding(NamedTuple):
    decoded: Decoded
    columns: _Types
    rules: Rules
    names: ColumnNames


class Decodings:
    """What tables have made of the slices of one block."""

    def __init__(self) -> None:
        self._done = defaultdict[object, list[_Decoding]](list)
        self._turns = defaultdict[object, asyncio.Lock](asyncio.Lock)

    async def of(
        self, decoder: StreamDecoder, records: pa.Table, start: int, table: pa.Schema
    ) -> Decoded:
        """Decodes the values of the block's records from `start` on, for a table's columns."""
        key = start, len(records), decoder.schema, decoder.envelope, decoder.default_type
        columns = {column.name: column.type for column in value_columns(table)}
        async with self._turns[key]:
            for other in self._done[key]:
                if (decoded := _taken(other, decoder, columns)) is not None:
                    return decoded
            decoded = await decoder.values(records["value"], table, records["headers"])
            assert decoder.names is not None
            names = copy.deepcopy(decoder.names)
            self._done[key].append(_Decoding(decoded, columns, decoder.rules, names))
        return _copied(decoded)


def _taken(other: _Decoding, decoder: StreamDecoder, columns: _Types) -> Decoded | None:
    """Returns the other's rows, and names the fields as `decoder.values` would. None if unfit."""
    theirs, ours, decoded = other.rules, decoder.rules, other.decoded
    same_rules = (theirs.rescue, theirs.retype) == (ours.rescue, ours.retype)
    if theirs.hints != ours.hints:
        return None
    if same_rules and list(other.columns.items()) == list(columns.items()):
        decoder.names = copy.deepcopy(other.names)
        return _copied(decoded)
    has_misfits = decoded.bad or any(run.rescued for run in decoded.runs)
    if decoder.envelope or (has_misfits and not (same_rules and ours.rescue)):
        return None
    runs = [run if run.declared else _without_unused(run) for run in decoded.runs]
    rows = [pa.struct(run.rows.schema) for run in runs]
    # Whether values are taken for bytes depends on what a table began with.
    if any(PAYLOAD in each for each in (columns, other.columns, *(row.names for row in rows))):
        return None
    names = ColumnNames.of_table(pa.schema(columns))
    if any(names.apply(row) != row for row in rows) or (decoded.bad and not columns):
        return None
    if max(names.width(), other.names.width()) >= MAX_COLUMNS:
        return None
    if not all(run.declared or _suits(run, other.columns, columns) for run in runs):
        return None
    decoder.names = names
    return _copied(replace(decoded, runs=runs))


def _suits(run: DecodedRun, theirs: _Types, ours: _Types) -> bool:
    """Whether plain JSON that was read for `theirs` has the types and the misfits of `ours`."""
    rescued = {each.field[0] for each in run.rescued if each.field}
    by_field = [{field_name(name): arrow for name, arrow in of.items()} for of in (theirs, ours)]
    if any(by_field[0].get(name) != by_field[1].get(name) for name in rescued):
        return False
    return _agrees(pa.struct(run.rows.schema), pa.struct(ours))


def _agrees(read: pa.DataType, stored: pa.DataType | None) -> bool:
    """Whether a column, if there is one, has the type as which its values were read."""
    if stored is None:
        return _is_inferred(read)
    if not kind(read) or kind(read) != kind(stored):
        return bool(read == stored)
    if kind(read) == "struct":
        members = {member.name: member.type for member in stored}
        return all(_agrees(member.type, members.get(member.name)) for member in read)
    return _agrees(_inner(read), _inner(stored))


def _is_inferred(arrow: pa.DataType) -> bool:
    """Any other type comes from a hint, or from a table that another writer made."""
    if kind(arrow) == "struct":
        return all(_is_inferred(member.type) for member in arrow)
    if kind(arrow):
        return _is_inferred(_inner(arrow))
    return arrow in (pa.bool_(), pa.int64(), pa.float64(), pa.string())


def _inner(arrow: pa.DataType) -> pa.DataType:
    return arrow.item_type if pa.types.is_map(arrow) else arrow.value_type


def _without_unused(run: DecodedRun) -> DecodedRun:
    """Leaves out the other table's columns for which these records have no value."""
    rows = run.rows
    used = [name for name in rows.column_names if rows[name].null_count < len(run.positions)]
    return replace(run, rows=rows.select(used))


def _copied(decoded: Decoded) -> Decoded:
    """Arrays never change, but a table may add to the lists."""
    return Decoded(list(decoded.runs), decoded.nulls, list(decoded.bad))
