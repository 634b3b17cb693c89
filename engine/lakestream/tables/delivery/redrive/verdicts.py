"""Decides which of the dead letters that now pass may be applied to a table.

Invariant: a letter never replaces or deletes a row that a later record wrote, and never writes a
row that a later record removed. Where the order cannot be known, the letter stays.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
import pyarrow as pa

from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.delivery.redrive import letters
from lakestream.tables.delivery.redrive.history import History, deletions_by
from lakestream.tables.prepare.block_builder import PreparedBlock
from lakestream.tables.prepare.last_per_key import groups_of
from lakestream.tables.prepare.write_modes import BlockRows
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.toolkit.columns import METADATA_NAMES, POSITION, kind

# PostgreSQL stores no value apart, and so logs them all, unless the row is about this long.
_TOASTED_ROW_BYTES = 2000
_STAYS = "it passes now, but was not applied: "


class Verdict(Enum):
    """What becomes of a letter that passes. Those that stay have their new reason as the value."""

    APPLY = "apply"
    APPLIED = "applied"  # The table has its row already.
    SUPERSEDED = "superseded"
    UNORDERED = _STAYS + (
        "another partition or an earlier topic has a record of its key, and it cannot be known "
        "which came last"
    )
    MAYBE_REMOVED = _STAYS + (
        "the table has no row of its key, and it cannot be known from the log whether a later "
        "record removed that row"
    )
    PARTLY_SUPERSEDED = (
        _STAYS + "it changes a row's key, and only one of the keys has a newer record"
    )
    SOLE_COPY = _STAYS + (
        "the table has a newer row of its key, but later events may have left out a large value "
        "that only this one has"
    )
    NEEDS_OLD_KEY = _STAYS + "it leaves out unchanged values, which were in a row under another key"
    UNMATCHED = _STAYS + (
        "the table has no key, so it cannot be known whether the row that it would remove is older"
    )
    TRUNCATES = _STAYS + "it truncates the table, which would remove the rows of later records too"

    @property
    def stays(self) -> bool:
        return self.value.startswith(_STAYS)


_Place = tuple[int, ...]
_Found = dict[int, set[Verdict]]  # By position: what each row under one of its keys says.


async def of_appends(table: ClaimedTable, prepared: PreparedBlock) -> dict[int, Verdict]:
    """Returns the verdicts by position, for a table that has a row for each record."""
    writes = prepared.writes
    if not len(writes.positions):
        return {}
    held = await run_in_own_thread(letters.holds, table, letters.places_of(writes.rows))
    pairs = zip(writes.positions.tolist(), held.tolist(), strict=True)
    return {position: Verdict.APPLIED if has else Verdict.APPLY for position, has in pairs}


@dataclass
class KeyedVerdicts:
    """Judges a block of letters, which are in the order of their partitions and offsets."""

    _table: ClaimedTable
    _prepared: PreparedBlock
    _history: History
    _debezium: bool

    def __post_init__(self) -> None:
        self._writes: _Found = {p: set() for p in self._prepared.writes.positions.tolist()}
        self._deletes: _Found = defaultdict(set)

    async def all(self) -> dict[int, Verdict]:
        """Returns the verdicts by position, for the letters that write or delete."""
        prepared, source = self._prepared, self._prepared.source
        keys = [prepared.key]
        if source and set(source.key) != set(prepared.key):
            keys.append(source.key)
        for names in keys:
            absent = await run_in_own_thread(self._compare, names)
            if len(absent.positions):
                removed, unknown = await self._history.of(absent.rows, names)
                for mask, verdict in (
                    (removed, Verdict.SUPERSEDED),
                    (unknown, Verdict.MAYBE_REMOVED),
                ):
                    for position in absent.positions[mask].tolist():
                        self._writes[position].add(verdict)
        verdicts = {p: self._verdict(p) for p in {*self._writes, *self._deletes}}
        for event, _ in source.changes.inserts if source else ():
            if event.unchanged and verdicts.get(event.position) is Verdict.APPLY:
                verdicts[event.position] = Verdict.NEEDS_OLD_KEY
        if prepared.befores:
            removing = prepared.befores.rows.positions.tolist()
            last = max(removing, default=0)
            earlier = (p for p, v in verdicts.items() if p < last and v is Verdict.APPLY)
            verdicts |= dict.fromkeys(earlier, Verdict.MAYBE_REMOVED)
            verdicts |= dict.fromkeys(removing, Verdict.UNMATCHED)
        return verdicts

    def _compare(self, names: Sequence[str]) -> BlockRows:
        """Compares each letter with the table's rows of its key. Returns writes that find none."""
        writes, deletes = self._prepared.writes, deletions_by(self._prepared, names)
        parts = [writes, deletes] if deletes else [writes]
        keys = pa.concat_tables([p.rows.select(names) for p in parts], promote_options="default")
        if not len(keys):
            return writes
        distinct = keys.group_by(list(names), use_threads=False).aggregate([])
        stored = self._table.lookup(distinct, self._prepared.schema)
        groups, places = groups_of([stored, keys], names).tolist(), list(_places(stored))
        rows, partitions = defaultdict(list), defaultdict(set)
        last_delete: dict[int, int] = {}
        for row, group in enumerate(groups[: len(stored)]):
            rows[group].append(row)
        own = (
            each for p in parts for each in zip(p.positions.tolist(), _places(p.rows), strict=True)
        )
        events = list(enumerate(zip(groups[len(stored) :], own, strict=True)))
        for number, (group, (position, place)) in events:
            partitions[group].add(place[0])
            if number >= len(writes.positions):
                last_delete[group] = max(position, last_delete.get(group, -1))

        absent = np.zeros(len(writes.positions), bool)
        for number, (group, (position, place)) in events:
            is_write = number < len(writes.positions)
            found = (self._writes if is_write else self._deletes)[position]
            if len(partitions[group]) > 1:
                found.add(Verdict.UNORDERED)
            elif group in rows:
                found.update(self._order(place, places[row]) for row in rows[group])
                outdated = is_write and Verdict.SUPERSEDED in found
                if outdated and self._is_sole_copy(number, stored, rows[group][0]):
                    found.add(Verdict.SOLE_COPY)
            elif is_write and last_delete.get(group, -1) > position and not self._history.mixed:
                found.add(Verdict.SUPERSEDED)
            elif is_write:
                absent[number] = True
        return writes.part(absent)

    def _order(self, letter: _Place, row: _Place) -> Verdict:
        if letter == row:
            return Verdict.APPLIED
        (partition, offset, time), (row_partition, row_offset, row_time) = letter, row
        if partition != row_partition or offset == row_offset:
            return Verdict.UNORDERED
        # Offsets begin again in a recreated topic, so there the times must agree with them.
        if self._history.mixed and (offset - row_offset) * (time - row_time) <= 0:
            return Verdict.UNORDERED
        return Verdict.APPLY if offset > row_offset else Verdict.SUPERSEDED

    def _is_sole_copy(self, number: int, stored: pa.Table, row: int) -> bool:
        """Whether a newer row may have taken an older value for Debezium's placeholder."""
        writes = self._prepared.writes
        record = self._prepared.block.records["value"][int(writes.positions[number])]
        if not self._debezium or len(record.as_py() or b"") < _TOASTED_ROW_BYTES:
            return False
        letter = writes.rows.slice(number, 1)
        long = [
            field.name
            for field in letter.schema
            if field.name not in METADATA_NAMES and letter[field.name][0].is_valid
            if kind(field.type) or field.type in (pa.string(), pa.binary())
        ]
        differs = any(not letter[name][0].equals(stored[name][row]) for name in long)
        return differs and letter.select(long).nbytes >= _TOASTED_ROW_BYTES

    def _verdict(self, position: int) -> Verdict:
        write, delete = (_one_of(found.get(position)) for found in (self._writes, self._deletes))
        if position not in self._writes:
            return delete or Verdict.APPLY
        write = write or Verdict.APPLY
        if write is Verdict.APPLIED and Verdict.APPLY in {delete, *self._writes[position]}:
            # A sink that is not atomic took the new row, but not the removal of the former one.
            return Verdict.APPLY
        if delete in (None, write) or write is Verdict.APPLIED or write.stays:
            return write
        return delete if delete and delete.stays else Verdict.PARTLY_SUPERSEDED


def _one_of(found: set[Verdict] | None) -> Verdict | None:
    if not found:
        return None
    if Verdict.APPLIED in found:
        return Verdict.APPLIED
    if staying := [verdict for verdict in Verdict if verdict.stays and verdict in found]:
        return staying[0]
    return next(iter(found)) if len(found) == 1 else Verdict.PARTLY_SUPERSEDED


def _places(rows: pa.Table) -> Iterator[_Place]:
    return zip(*(rows[name].cast(pa.int64()).to_pylist() for name in POSITION), strict=True)
