"""Finds the records of some row groups that key compaction removes, in fixed memory.

A record is known by its position among those row groups, and its key by a 128-bit keyed hash. The
hashes gather in memory and go to a scratch file in sorted runs. Equal keys then lie in the same
range of every run, so the runs are compared a range at a time.
"""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lakestream.api.units import INT64_MAX
from lakestream.records import arrow
from lakestream.runtime.tasks import run_cpu
from lakestream.storage.read.loader import ReadUnit

_Rows = NDArray[np.uint64]  # For each record: the two words of its key's hash, and its position.

_ROW_BYTES = 24
_SORT_BYTES = 128  # Of memory for each row of a run, with the copies that sorting makes.
# Two maps then take 0.6 GB. Free space does not show a pod's limit on ephemeral storage, which some
# platforms set to 1 GiB unasked, and past which the pod is evicted in every attempt at the round.
_MAX_RUNS = 16
_RANGES = 256  # By a hash's highest byte.
_RANGE_STARTS = np.arange(_RANGES, dtype=np.uint64) << np.uint64(56)
_DISK_SHARE = 8  # Of the free scratch space, for one map.


class Rules(NamedTuple):
    """What the maps of one round share."""

    secret: bytes  # Keys the hash.
    end: int  # Records from here on neither go nor supersede.
    expired_below: int  # Tombstones below it go.
    memory_bytes: int


def capacity(memory_bytes: int) -> int:
    """How many records to give one map, so that its scratch file stays modest."""
    in_memory = _run_rows(memory_bytes)
    on_disk = shutil.disk_usage(tempfile.gettempdir()).free // (_DISK_SHARE * _ROW_BYTES)
    return max(in_memory, min(_MAX_RUNS * in_memory, on_disk))


def records_of(unit: ReadUnit) -> int:
    return unit.entry.groups[unit.number].records


def _run_rows(memory_bytes: int) -> int:
    return max(memory_bytes // _SORT_BYTES, 1)


class KeyMap:
    """Give it each row group with `learn`, then `resolve` it, and it tells which records stay."""

    def __init__(self, units: Iterable[ReadUnit], rules: Rules) -> None:
        self._rules, self._run_rows = rules, _run_rows(rules.memory_bytes)
        # The bitmaps have a bit for each position, and whole bytes for each row group.
        self._bytes: dict[int, slice] = {}
        size = 0
        for unit in units:
            start, size = size, size + (records_of(unit) + 7) // 8
            self._bytes[unit.start] = slice(start, size)
        self._removed, self._tombstones = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
        self._gathered: list[_Rows] = []
        self._gathered_rows = 0
        self._runs: list[NDArray[np.intp]] = []  # For each: the file's rows where its ranges meet.
        self._rows = 0
        self._file = tempfile.SpooledTemporaryFile(rules.memory_bytes // 32 + 1)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def learn(self, unit: ReadUnit, table: pa.Table) -> None:
        keys, values = table["key"], table["value"]
        offsets, place = arrow.numbers(table["offset"]), self._bytes[unit.start]
        # A record without a key is from before the topic was compacted, and has no successor.
        counts = np.concatenate([*map(arrow.not_null, keys.chunks)]) & (offsets < self._rules.end)
        tombstones = counts & ~np.concatenate([*map(arrow.not_null, values.chunks)])
        self._tombstones[place] = _packed(tombstones)
        self._removed[place] = _packed(tombstones & (offsets < self._rules.expired_below))
        hashes = np.concatenate([arrow.fingerprints(k, self._rules.secret) for k in keys.chunks])
        positions = np.arange(len(offsets), dtype=np.uint64) + np.uint64(8 * place.start)
        self._gathered.append(np.column_stack([hashes, positions]).compress(counts, axis=0))
        self._gathered_rows += len(self._gathered[-1])
        if self._gathered_rows >= self._run_rows:
            self._write_run()

    async def resolve(self, later: "KeyMap | None" = None) -> None:
        """Removes what a later record supersedes, of this map or of the resolved map `later`."""
        await run_cpu(self._write_run)
        if not self._rows or (len(self._runs) == 1 and later is None):
            return
        total = self._rows + (later._rows if later else 0)
        step = max(_RANGES * self._run_rows // total, 1)
        for first in range(0, _RANGES, step):
            await run_cpu(self._compare, first, min(first + step, _RANGES), later)

    def removes_from(self, unit: ReadUnit) -> bool:
        return unit.start in self._bytes and bool(self._removed[self._bytes[unit.start]].any())

    def kept(self, unit: ReadUnit, table: pa.Table) -> pa.Table:
        if not self.removes_from(unit):
            return table
        bits = pa.py_buffer(~self._removed[self._bytes[unit.start]])
        return table.filter(pa.Array.from_buffers(pa.bool_(), table.num_rows, [None, bits]))

    def keeps_tombstones(self) -> bool:
        return bool((self._tombstones & ~self._removed).any())

    def _write_run(self) -> None:
        if not self._gathered_rows:
            return
        rows, self._gathered, self._gathered_rows = np.concatenate(self._gathered), [], 0
        rows = self._latest(rows)
        self._file.seek(_ROW_BYTES * self._rows)
        self._file.write(rows.data.cast("B"))
        starts = np.searchsorted(rows[:, 0], _RANGE_STARTS)
        self._runs.append(self._rows + np.append(starts, len(rows)))
        self._rows += len(rows)

    def _read(self, first: int, end: int) -> Iterator[_Rows]:
        for run in self._runs:
            self._file.seek(_ROW_BYTES * int(run[first]))
            count = int(run[end] - run[first])
            yield np.frombuffer(self._file.read(_ROW_BYTES * count), np.uint64).reshape(count, 3)

    def _compare(self, first: int, end: int, later: "KeyMap | None") -> None:
        own = int(sum(run[end] - run[first] for run in self._runs))
        if own:
            rows = np.concatenate(
                [*self._read(first, end), *(later._read(first, end) if later else ())]
            )
            rows[own:, 2] = INT64_MAX
            self._latest(rows)

    def _latest(self, rows: _Rows) -> _Rows:
        """Returns the last row of each key, sorted by hash, and marks the others as removed."""
        rows[:] = rows.take(np.argsort(rows[:, 0]), axis=0)
        differs = rows[1:, :2] != rows[:-1, :2]
        if (differs[:, 1] & ~differs[:, 0]).any():
            # Two keys share their first word, so their rows may be interleaved.
            rows[:] = rows.take(np.lexsort((rows[:, 1], rows[:, 0])), axis=0)
            differs = rows[1:, :2] != rows[:-1, :2]
        starts = np.flatnonzero(np.append(True, differs[:, 0] | differs[:, 1]))
        positions = rows[:, 2].view(np.int64)
        last = np.repeat(np.maximum.reduceat(positions, starts), np.diff(starts, append=len(rows)))
        superseded = positions < last
        gone = positions[superseded]
        np.bitwise_or.at(self._removed, gone >> 3, np.uint8(1) << (gone & 7).astype(np.uint8))
        return rows.compress(~superseded, axis=0)


def _packed(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    return np.packbits(mask, bitorder="little")
