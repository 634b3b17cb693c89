"""Which row of the source table each Debezium event is about.

The record's key names it. The policy's primaryKey may have other columns, whose old values
PostgreSQL does not log by default: an update then has no `before`, and a delete's has zeros and
defaults. `message.key.columns` can make keys that several rows share; those name nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.rows import Positions
from lakestream.tables import key_changes
from lakestream.tables.columns import HEADERS, KEY, POSITION
from lakestream.tables.events import Events, Placed
from lakestream.tables.fitting import Mask, mask_of, whole
from lakestream.tables.key_changes import NEW_KEY, OLD_KEY, Awaited, Half, KeyChanges, headers_named
from lakestream.tables.matching import KeySet
from lakestream.tables.merging import Heirs, Lookup, groups_of, placeholders_in

_NONE = -1


@dataclass(frozen=True)
class SourceRows:
    key: tuple[str, ...]  # The columns of the record's key.
    removals: Placed  # Those columns and the position columns of deletes that may be partial.
    updates: Positions  # Writes that may have changed the primaryKey without saying so.
    changes: KeyChanges
    awaiting: bool  # Whether the table may have a row that waits for its insert.


def reaches_beyond(key: Sequence[str], record_key: Sequence[str]) -> bool:
    return not set(key) <= {*record_key, KEY}


def keys_are_shared(
    writes: Placed, events: Events, removals: Placed, key: Sequence[str], source: Sequence[str]
) -> bool:
    """Whether different rows were inserted under a record key that has no other event."""
    if not len(writes.positions):
        return False
    owners, count = groups_of([writes.rows, removals.rows], source), len(writes.positions)
    updated = np.isin(writes.positions, events.updates)
    quiet = ~np.isin(owners[:count], np.concatenate([owners[:count][updated], owners[count:]]))
    pairs = groups_of([writes.rows], list(dict.fromkeys([*source, *key])))
    return len(np.unique(pairs[quiet])) > len(np.unique(owners[:count][quiet]))


def key_changes_of(
    headers: Callable[[str], dict[int, bytes]],
    writes: Placed,
    removals: Placed,
    source: tuple[str, ...],
    lsns: Sequence[Placed],
    awaited: Awaited,
) -> tuple[KeyChanges, Awaited]:
    """Also gives the halves that are awaited after this block."""
    if not headers(OLD_KEY) and not headers(NEW_KEY):
        return KeyChanges(), awaited
    lsn_at = {
        position: lsn
        for part in lsns
        for position, lsn in zip(part.positions.tolist(), part.rows[0].to_pylist(), strict=True)
    }

    def halves(placed: Placed, header: str) -> list[Half]:
        found, texts = [], headers(header)
        chosen = placed.part(np.isin(placed.positions, list(texts)))
        marked = placeholders_in(chosen.rows, source)
        keys = zip(*(whole(chosen.rows[name]) for name in source), strict=True)
        for row, (position, own) in enumerate(zip(chosen.positions.tolist(), keys, strict=True)):
            other = key_changes.key_in_header(texts[position], source, own)
            old, new = (own, other) if header == NEW_KEY else (other, own)
            unchanged = tuple(name for name, marks in marked.items() if marks[row])
            if other or lsn_at.get(position) is not None:
                found.append(key_changes.half(position, old, new, lsn_at.get(position), unchanged))
        return found

    return key_changes.pair(halves(removals, NEW_KEY), halves(writes, OLD_KEY), awaited)


class Outcome(NamedTuple):
    kept: Mask  # The writes that stand at the block's end.
    deletes: pa.Table
    heirs: Heirs  # Each update, with the record key and primaryKey that its row had.


def by_record_key(
    writes: Placed, deletes: Placed, source: SourceRows, key: Sequence[str], lookup: Lookup
) -> Outcome:
    """Plays a block through for a primaryKey that is not the record's key."""
    removals, updating = source.removals, np.isin(writes.positions, source.updates)
    blank = _blank(removals.rows, source.key)
    updates = writes.part(updating).rows
    # Any write may come under a key to which a row was moved, while its insert is awaited.
    asking = writes.rows if source.awaiting else updates
    held = lookup(_stacked([asking, removals.rows], source.key))
    unowned = deletes.part(np.isin(deletes.positions, removals.positions[blank]))
    others = _stacked([updates, unowned.rows], key)
    if len(others := others.filter(pc.invert(KeySet(held.select(key)).holds(others)))):
        held = pa.concat_tables([held, lookup(others)])

    # Record keys are numbered as owners, primaryKeys as rows, and versions through these tables.
    named, owning = [held, writes.rows, deletes.rows], [held, writes.rows, removals.rows]
    held_rows, written, deleted = _split(groups_of(named, key), named)
    held_owners, writers, removers = _split(groups_of(owning, source.key), owning)
    arrived = (held_owners[version] for version in headers_named(held[HEADERS], OLD_KEY))
    rows = _Rows({*writers, *removers, *arrived}, set(headers_named(held[HEADERS], NEW_KEY)))
    for version, (row, owner) in enumerate(zip(held_rows, held_owners, strict=True)):
        rows.add(row, owner, version)
    beyond = [name for name in key if name not in (*source.key, KEY)]
    claims = _by_position(deletes, deleted, _blank(deletes.rows, beyond).tolist())
    writing = _by_position(writes, written, writers, updating.tolist(), range(len(written)))
    removing = _by_position(removals, removers, blank.tolist())

    gone: dict[int, int] = {}  # The position of each row's last deletion.
    heirs: dict[int, int] = {}
    for position in sorted({*claims, *writing, *removing}):
        claimed, vague = claims.get(position, (_NONE, True))
        row, writer, update, number = writing.get(position, (_NONE, _NONE, False, 0))
        if position in removing:
            owner, blank_key = removing[position]
            lost = rows.delete(owner, blank_key, claimed, vague)
        elif update:
            lost = rows.update(writer, row, claimed)
            if lost:
                (heirs[position],) = lost.values()
        else:
            lost = rows.clear(claimed)
        if row != _NONE:
            lost |= rows.drop_stand_ins(writer)
            rows.add(row, writer, len(held) + number)
        gone |= dict.fromkeys(lost, position)

    standing = rows.standing()
    gone = {row: position for row, position in gone.items() if row not in standing}
    somewhere = {row: index for index, row in enumerate([*held_rows, *written, *deleted])}
    events = [writes, deletes, removals]
    at = {p: n for n, p in enumerate(np.concatenate([e.positions for e in events]).tolist())}
    keys = _stacked(named, key).take(_indexes(somewhere[row] for row in gone))
    places = _stacked([e.rows for e in events], POSITION).take(_indexes(map(at.get, gone.values())))
    both = list(dict.fromkeys([*source.key, *key]))
    former = _stacked([held, writes.rows], both).take(_indexes(heirs.values()))
    return Outcome(
        np.isin(np.arange(len(written)) + len(held), list(standing.values())),
        pa.Table.from_arrays([*keys.columns, *places.columns], schema=deletes.rows.schema),
        Heirs(_indexes(heirs), Placed(former, _indexes(heirs))),
    )


class _Rows:
    """The rows that each record key has at one point of a block, with their versions.

    Partitions overtake each other, so two record keys may have one row for a while. An event
    claims the row that its `before` names, and is vague if that looks filled in. What removes
    rows gives them back with their versions.
    """

    def __init__(self, active: set[int], stand_ins: set[int]) -> None:
        self._active = active  # The record keys with events in the block, or new from a change.
        self._stand_ins = stand_ins  # Versions that an early delete moved to their key.
        self._rows: dict[int, dict[int, int]] = defaultdict(dict)
        self._owners: dict[int, set[int]] = defaultdict(set)

    def add(self, row: int, owner: int, version: int) -> None:
        self._rows[owner][row] = version
        self._owners[row].add(owner)

    def standing(self) -> dict[int, int]:
        """The newest version of each row."""
        return {
            row: max(self._rows[owner][row] for owner in owners)
            for row, owners in self._owners.items()
            if owners
        }

    def clear(self, row: int) -> dict[int, int]:
        for owner in list(self._owners[row]):
            self._remove(owner, [row])
        return {} if row == _NONE else {row: _NONE}

    def delete(self, owner: int, blank_key: bool, claimed: int, vague: bool) -> dict[int, int]:
        own = self._rows[owner]
        if claimed in own:
            return self._remove(owner, [claimed])
        if blank_key and not vague and self._owners[claimed]:
            # A replica identity that is another index leaves the record's key blank instead.
            return self.clear(claimed)
        return self._remove(owner, list(own) if vague or len(own) == 1 else [])

    def update(self, owner: int, row: int, claimed: int) -> dict[int, int]:
        own = self._rows[owner]
        if claimed in own or row in own:
            return self._remove(owner, [claimed if claimed in own else row])
        # If the row stands under a record key that is not in play, it is that key which changed.
        moved = len(own) == 1 and self._owners[row] <= self._active
        return self._remove(owner, list(own) if moved else [])

    def drop_stand_ins(self, owner: int) -> dict[int, int]:
        own = self._rows[owner].items()
        return self._remove(owner, [row for row, version in own if version in self._stand_ins])

    def _remove(self, owner: int, rows: list[int]) -> dict[int, int]:
        for row in rows:
            self._owners[row].remove(owner)
        return {row: self._rows[owner].pop(row) for row in rows}


def _indexes(numbers: Iterable[Any]) -> Positions:
    return np.fromiter(numbers, np.int64)


def _split(numbers: Positions, tables: Sequence[pa.Table]) -> list[list[int]]:
    return [part.tolist() for part in np.split(numbers, np.cumsum([len(t) for t in tables[:-1]]))]


def _by_position(placed: Placed, *values: Sequence[Any]) -> dict[int, Any]:
    return dict(zip(placed.positions.tolist(), zip(*values, strict=True), strict=True))


def _stacked(tables: Sequence[pa.Table], names: Sequence[str]) -> pa.Table:
    return pa.concat_tables([t.select(names) for t in tables], promote_options="default")


def _blank(rows: pa.Table, names: Sequence[str]) -> Mask:
    """Which rows have in all these columns what Debezium gives for a value that was not logged."""
    blank = np.ones(len(rows), bool)
    for name in names:
        values = whole(rows[name])
        if pa.types.is_temporal(values.type):
            values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
        blank &= mask_of(pa.array([not value for value in values.to_pylist()], pa.bool_()))
    return blank
