"""Finds which row of the source table each Debezium event is about.

The record's key names it. The policy's primaryKey may have other columns, whose old values
PostgreSQL does not log by default: an update then has no `before`, and a delete's has zeros and
defaults. `message.key.columns` can make keys that several rows share; those name nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.decoded import DecodedRun, Positions
from lakestream.tables.prepare import key_changes
from lakestream.tables.prepare.key_changes import NEW_KEY, OLD_KEY, KeyChanges, headers_named
from lakestream.tables.prepare.last_per_key import Lookup, MovedWrites, groups_of
from lakestream.tables.prepare.write_modes import BlockRows, Events
from lakestream.tables.toolkit.cast import Mask, as_array
from lakestream.tables.toolkit.columns import HEADERS, KEY, METADATA_NAMES, POSITION, kind
from lakestream.tables.toolkit.keys import KeySet

_NONE = -1


@dataclass(frozen=True)
class SourceRows:
    """What a block's record keys say of its rows, beyond what the primaryKey does."""

    key: tuple[str, ...]  # The columns of the record's key.
    # Those columns and the position columns of the deletes whose `before` may be incomplete.
    removals: BlockRows
    befores: Sequence[DecodedRun]  # All that deletes say of their rows.
    updates: Positions  # Writes that may have changed the primaryKey without saying so.
    changes: KeyChanges
    awaiting: bool  # Whether the table may have a row that waits for its insert.


def columns_beyond(key: Sequence[str], record_key: Sequence[str]) -> list[str]:
    """Returns the primaryKey's columns that the record's key does not give."""
    return [name for name in key if name not in (*record_key, KEY)]


def may_have_moved(
    writes: BlockRows, events: Events, key: Sequence[str], record_key: Sequence[str]
) -> Positions:
    """Returns the updates whose `before` does not show that the primaryKey stayed as it was."""
    stayed = writes.part(np.isin(writes.positions, events.in_place))
    logged = ~_blank(stayed.rows, columns_beyond(key, record_key))
    return np.setdiff1d(_indexes(events.updates), stayed.positions[logged])


def keys_are_shared(
    writes: BlockRows,
    events: Events,
    removals: BlockRows,
    key: Sequence[str],
    record_key: Sequence[str],
) -> bool:
    """Whether different rows were inserted under a record key that has no other event."""
    if not len(writes.positions):
        return False
    owners, count = groups_of([writes.rows, removals.rows], record_key), len(writes.positions)
    updated = np.isin(writes.positions, events.updates)
    quiet = ~np.isin(owners[:count], np.concatenate([owners[:count][updated], owners[count:]]))
    pairs = groups_of([writes.rows], list(dict.fromkeys([*record_key, *key])))
    return len(np.unique(pairs[quiet])) > len(np.unique(owners[:count][quiet]))


def key_changes_of(
    headers: Callable[[str], dict[int, bytes]],
    keys_in: Callable[[str], dict[int, key_changes.Key]],
    writes: BlockRows,
    removals: BlockRows,
    record_key: tuple[str, ...],
    sources: Sequence[DecodedRun],
    awaited: key_changes.Awaited,
) -> tuple[KeyChanges, key_changes.Awaited]:
    """Finds and pairs the block's key changes. Also returns what is awaited after the block."""
    if not headers(OLD_KEY) and not headers(NEW_KEY):
        return KeyChanges(), awaited
    lsn_at = {
        position: lsn
        for run in sources
        if "lsn" in run.rows.column_names
        for position, lsn in zip(run.positions.tolist(), run.rows["lsn"].to_pylist(), strict=True)
    }

    def events_in(rows: BlockRows, header: str) -> list[key_changes.KeyChangeEvent]:
        found, others = [], keys_in(header)
        chosen = rows.part(np.isin(rows.positions, list(headers(header))))
        marked = chosen.placeholders()
        keys = zip(*(as_array(chosen.rows[name]) for name in record_key), strict=True)
        for row, (position, own) in enumerate(zip(chosen.positions.tolist(), keys, strict=True)):
            other = others.get(position)
            old, new = (own, other) if header == NEW_KEY else (other, own)
            unchanged = tuple(name for name, marks in marked.items() if marks[row])
            if (lsn := lsn_at.get(position)) is not None or other:
                found.append(key_changes.event_of(position, old, new, lsn, unchanged))
        return found

    return key_changes.pair(events_in(removals, NEW_KEY), events_in(writes, OLD_KEY), awaited)


class NetChanges(NamedTuple):
    """What is left of a block once all its events have been applied in order."""

    kept: Mask  # The writes that stand at the block's end.
    deletes: pa.Table
    moves: MovedWrites  # Each update, with the record key and primaryKey that its row had.


def by_record_key(
    writes: BlockRows, deletes: BlockRows, source: SourceRows, key: Sequence[str], lookup: Lookup
) -> NetChanges:
    """Applies a block's events one by one, for a primaryKey that is not the record's key."""
    removals, updating = source.removals, np.isin(writes.positions, source.updates)
    blank = _blank(removals.rows, source.key)
    updates = writes.part(updating).rows
    # Any write may come under a key to which a row was moved, while its insert is awaited.
    asking = writes.rows if source.awaiting else updates
    stored = lookup(_stacked([asking, removals.rows], source.key))
    unowned = deletes.part(np.isin(deletes.positions, removals.positions[blank]))
    others = _stacked([updates, unowned.rows], key)
    if len(others := others.filter(pc.invert(KeySet(stored.select(key)).holds(others)))):
        stored = pa.concat_tables([stored, lookup(others)])

    # From here on, numbers: an owner is a record key, a row is a primaryKey, and a version is an
    # index into the stored rows followed by the written ones.
    keyed, owning = [stored, writes.rows, deletes.rows], [stored, writes.rows, removals.rows]
    stored_rows, written, deleted = _split(groups_of(keyed, key), keyed)
    stored_owners, writers, removers = _split(groups_of(owning, source.key), owning)
    arrived = (stored_owners[version] for version in headers_named(stored[HEADERS], OLD_KEY))
    rows = _Rows({*writers, *removers, *arrived}, set(headers_named(stored[HEADERS], NEW_KEY)))
    for version, (row, owner) in enumerate(zip(stored_rows, stored_owners, strict=True)):
        rows.add(row, owner, version)
    defaulted = _blank(deletes.rows, columns_beyond(key, source.key))
    named_rows = _by_position(deletes, deleted, defaulted.tolist())
    befores = _Befores(source.befores, stored, writes.rows, {*key, *source.key})
    late = set(source.changes.late_inserts)
    writing = _by_position(writes, written, writers, updating.tolist(), range(len(written)))
    removing = _by_position(removals, removers, blank.tolist())

    gone: dict[int, int] = {}  # The position of each row's last deletion.
    moves: dict[int, int] = {}
    for position in sorted({*named_rows, *writing, *removing}):
        named, vague = named_rows.get(position, (_NONE, True))
        row, writer, update, number = writing.get(position, (_NONE, _NONE, False, 0))
        if position in removing:
            owner, blank_key = removing[position]
            in_full = partial(befores.in_full, position)
            lost = rows.delete(owner, blank_key, named, vague, in_full)
        elif update:
            lost = rows.update(writer, row, named, exact=position in late or not vague)
            if lost:
                (moves[position],) = lost.values()
        else:
            lost = rows.clear(named)
        if row != _NONE:
            lost |= rows.drop_stand_ins(writer)
            rows.add(row, writer, len(stored) + number)
        gone |= dict.fromkeys(lost, position)

    standing = rows.standing()
    gone = {row: position for row, position in gone.items() if row not in standing}
    somewhere = {row: index for index, row in enumerate([*stored_rows, *written, *deleted])}
    events = [writes, deletes, removals]
    at = {p: n for n, p in enumerate(np.concatenate([e.positions for e in events]).tolist())}
    keys = _stacked(keyed, key).take(_indexes(somewhere[row] for row in gone))
    places = _stacked([e.rows for e in events], POSITION).take(_indexes(map(at.get, gone.values())))
    both = list(dict.fromkeys([*source.key, *key]))
    former = _stacked([stored, writes.rows], both).take(_indexes(moves.values()))
    return NetChanges(
        np.isin(np.arange(len(written)) + len(stored), list(standing.values())),
        pa.Table.from_arrays([*keys.columns, *places.columns], schema=deletes.rows.schema),
        MovedWrites(_indexes(moves), BlockRows(former, _indexes(moves))),
    )


class _Befores:
    """Tells a `before` that the source logged from one that Debezium filled with defaults."""

    def __init__(
        self, runs: Sequence[DecodedRun], stored: pa.Table, written: pa.Table, keys: set[str]
    ) -> None:
        self._places = {p: (r.rows, n) for r in runs for n, p in enumerate(r.positions.tolist())}
        self._stored, self._written = stored, written
        # False is too common a value to be a sign of anything.
        plain = (f.name for f in written.schema if f.type != pa.bool_())
        self._names = [name for name in plain if name not in keys and name not in METADATA_NAMES]

    def in_full(self, position: int, version: int) -> bool:
        """Whether the event's `before` has more values than it lacks of that version's."""
        if position not in self._places:
            return False
        before, at = self._places[position]
        stored = len(self._stored)
        rows, n = (self._stored, version) if version < stored else (self._written, version - stored)
        surplus = 0
        for name in self._names:
            if name in before.column_names and not _is_blank(before[name][at]):
                surplus += 1
            elif not _is_blank(rows[name][n]):
                surplus -= 1
        return surplus > 0


class _Rows:
    """The rows that each record key has at one point of a block, with their versions.

    Partitions overtake each other, so two record keys may have one row for a while. An event's
    `named` row is the one in its `before`, and it is `vague` if that looks filled with defaults.
    A method that removes rows returns them with their versions.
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

    def delete(
        self, owner: int, blank_key: bool, named: int, vague: bool, in_full: Callable[[int], bool]
    ) -> dict[int, int]:
        own = self._rows[owner]
        if named in own:
            return self._remove(owner, [named])
        if blank_key and not vague and self._owners[named]:
            # A replica identity that is another index leaves the record's key blank instead.
            return self.clear(named)
        if vague and len(own) == 1:
            return self._remove(owner, list(own))
        # A `before` that was logged in full is of a row that is gone, and these are its siblings.
        unnamed = (vague or len(own) == 1) and not any(map(in_full, own.values()))
        return self._remove(owner, list(own) if unnamed else [])

    def update(self, owner: int, row: int, named: int, *, exact: bool) -> dict[int, int]:
        """`exact`: the event says where its row was, so the only other candidate is a stand-in."""
        own = self._rows[owner]
        if named in own or row in own:
            return self._remove(owner, [named if named in own else row])
        # If the row stands under a record key that is not in play, it is that key which changed.
        moved = len(own) == 1 and self._owners[row] <= self._active
        if exact and self._stand_ins.isdisjoint(own.values()):
            moved = False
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


def _by_position(part: BlockRows, *values: Sequence[Any]) -> dict[int, Any]:
    return dict(zip(part.positions.tolist(), zip(*values, strict=True), strict=True))


def _stacked(tables: Sequence[pa.Table], names: Sequence[str]) -> pa.Table:
    return pa.concat_tables([t.select(names) for t in tables], promote_options="default")


def _blank(rows: pa.Table, names: Sequence[str]) -> Mask:
    """Which rows have in all these columns what Debezium gives for a value that was not logged."""
    blank = np.ones(len(rows), bool)
    for name in names:
        blank &= np.fromiter(map(_is_blank, as_array(rows[name])), bool, len(rows))
    return blank


def _is_blank(value: pa.Scalar) -> bool:
    if pa.types.is_temporal(value.type):
        return not value.value
    # Nested values may hold times that Python has no type for.
    return not value.is_valid or not (len(value) if kind(value.type) else value.as_py())
