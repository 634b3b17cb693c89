"""Applies the changes of a source table that has no key, and so may have equal rows.

The table is keyed by the position columns. An update or delete removes one row that equals its
`before`, which takes a pass over the table for each block that has any.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from msgspec import structs

from lakestream.tables.prepare.befores import Befores
from lakestream.tables.prepare.block_builder import PreparedBlock
from lakestream.tables.prepare.equal_rows import (
    Matcher,
    RowKey,
    Wanted,
    cells_of,
    digest_of,
    keys_of,
)
from lakestream.tables.prepare.write_modes import BlockRows
from lakestream.tables.source_history import Place
from lakestream.tables.toolkit.columns import POSITION

MAX_UNMATCHED = 10_000
_UNMATCHED_MS = 3_600_000  # How long an event may be ahead of the one that wrote its row.

Matches = Mapping[int, RowKey]  # By the position of an update or delete: the row that it removes.


def matches_of(prepared: PreparedBlock, table: Iterable[pa.Table]) -> Matches:
    """`table` has the rows from before the block, in pieces, with the block's types."""
    befores = _befores(prepared)
    if not (positions := befores.rows.positions.tolist()):
        return {}
    writes, _ = _without_overtaken(prepared)
    ranks = _ranks(befores)
    updates = writes.part(np.isin(writes.positions, positions))
    afters = dict(
        zip(updates.positions.tolist(), map(digest_of, cells_of(updates.rows)), strict=True)
    )
    rows = befores.rows.rows
    wanted = [
        Wanted(befores.names[position], cells, key[2], afters.get(position) == digest_of(cells))
        for position, cells, key in zip(positions, cells_of(rows), keys_of(rows), strict=True)
    ]
    respelled = any(place.binlog for place in befores.places.values())
    matcher = Matcher(rows, wanted, prepared.record_keys.source.columns, respelled=respelled)
    own = [ranks[position] for position in writes.positions.tolist()]
    matcher.look_at(writes.rows.take(np.argsort(np.array(own, np.int64))), stored=False)
    for piece in table:
        matcher.look_at(piece, stored=True)
    written = dict(zip(keys_of(writes.rows), own, strict=True))
    order = sorted(range(len(wanted)), key=lambda number: ranks[positions[number]])
    found = matcher.rows(order, lambda row, number: written[row] < ranks[positions[number]])
    return {positions[number]: row for number, row in sorted(found.items())}


def with_matches(prepared: PreparedBlock, matches: Matches) -> PreparedBlock:
    """Returns the block as the rows and deletions of a table that is keyed by position."""
    befores, (writes, unmatched) = _befores(prepared), _without_overtaken(prepared)
    removed_at = {row: position for position, row in matches.items()}
    if befores.may_overtake:
        lacking = befores.rows.part(~np.isin(befores.rows.positions, list(matches)))
        places = (befores.places[position] for position in lacking.positions.tolist())
        unmatched += zip(map(digest_of, cells_of(lacking.rows)), places, strict=True)
        pairs = zip(keys_of(writes.rows), writes.positions.tolist(), strict=True)
        writes = writes.part(np.array([removed_at.get(row, p) >= p for row, p in pairs], bool))
    newest = max((place.timestamp for place in befores.places.values()), default=0)
    awaited = [each for each in unmatched if each[1].timestamp > newest - _UNMATCHED_MS]
    known = prepared.record_keys
    history = structs.replace(known.source, unmatched=tuple(awaited[-MAX_UNMATCHED:]))

    schema = pa.schema(prepared.schema.field(name).with_nullable(False) for name in POSITION)
    numbers = np.array(list(matches.values()), np.int64).reshape(-1, len(POSITION)).T
    arrays = [pa.array(column).cast(f.type) for column, f in zip(numbers, schema, strict=True)]
    return replace(
        prepared,
        writes=writes,
        deletes=BlockRows(pa.table(arrays, schema=schema), np.array(list(matches), np.int64)),
        befores=None,
        record_keys=structs.replace(known, source=history),
    )


def _befores(prepared: PreparedBlock) -> Befores:
    assert prepared.befores is not None
    return prepared.befores


def _ranks(befores: Befores) -> dict[int, int]:
    """Numbers the events in the source's order, where partitions may have changed that."""
    places: Mapping[int, Place] = befores.places
    order: Sequence[int] = list(places)
    if befores.may_overtake and all(place.log for place in places.values()):
        order = sorted(order, key=lambda position: places[position].log)
    return {position: rank for rank, position in enumerate(order)}


def _without_overtaken(prepared: PreparedBlock) -> tuple[BlockRows, list[tuple[str, Place]]]:
    """Leaves out the writes whose rows an earlier block has removed. Returns what is still due."""
    writes, unmatched = prepared.writes, prepared.record_keys.source.unmatched
    if not unmatched:
        return writes, []
    places, gone = _befores(prepared).places, []
    waiting: dict[str, list[Place]] = {}
    for row, place in unmatched:
        waiting.setdefault(row, []).append(place)
    latest = max(place.timestamp for _, place in unmatched)
    early = [places[position].timestamp <= latest for position in writes.positions.tolist()]
    asked = writes.part(np.array(early, bool))
    for position, cells in zip(asked.positions.tolist(), cells_of(asked.rows), strict=True):
        removals = waiting.get(digest_of(cells), [])
        if removal := next(filter(places[position].precedes, removals), None):
            removals.remove(removal)
            gone.append(position)
    due = [(row, place) for row, removals in waiting.items() for place in removals]
    due.sort(key=lambda each: each[1].timestamp)
    return writes.part(~np.isin(writes.positions, gone)), due
