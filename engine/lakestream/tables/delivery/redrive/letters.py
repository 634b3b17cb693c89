"""Reads a dead-letter table back as records, and rewrites it. A table's reads block on the sink.

A letter is known by its *place*: its partition, offset and timestamp, as bytes that sort so.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.streams import Stream
from lakestream.api.units import MIB
from lakestream.metadata.log.scans import LogRange
from lakestream.schemas.columns.decoded import Positions
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.delivery import withheld
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.delivery.dead_letters import PAYLOAD, REASON
from lakestream.tables.prepare.block import bytes_of
from lakestream.tables.prepare.run_caster import timestamp_range
from lakestream.tables.sink import Sink
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.cast import Mask, as_array, mask_of
from lakestream.tables.toolkit.columns import HEADERS, KEY, OFFSET, PARTITION, POSITION, TIMESTAMP

_PACKED = np.dtype([(PARTITION, ">i4"), (OFFSET, ">i8"), (TIMESTAMP, ">i8")])
PLACE = pa.binary(_PACKED.itemsize)
_ROW_BYTES = 64
_OF_RECORDS = ("key", "value", "headers")
_SCAN_BYTES = 8 * MIB


class Survey(NamedTuple):
    """What one pass over a dead-letter table found."""

    total: int  # All its letters.
    places: pa.Array  # The next letters to try, in order.
    sizes: Positions  # About the bytes of each.
    complete: bool  # No letter follows those.
    has_witness: bool


def places_of(rows: pa.Table) -> pa.Array:
    packed = np.empty(len(rows), _PACKED)
    for name in POSITION:
        packed[name] = rows[name].cast(pa.int64()).fill_null(-1).to_numpy()
    return pa.Array.from_buffers(PLACE, len(rows), [None, pa.py_buffer(packed.tobytes())])


def survey(letters: ClaimedTable, after: bytes, most: int, witness: bytes | None) -> Survey:
    """Finds the first `most` letters beyond the place `after`, holding at most twice as many."""
    found = [pa.table({"place": pa.array([], PLACE), "size": pa.array([], pa.int64())})]
    count = beyond = held = 0
    has_witness = False
    for piece in letters.loaded.scan([*POSITION, KEY, HEADERS, PAYLOAD]):
        places = places_of(piece)
        has_witness |= (
            witness is not None and pc.equal(places, pa.scalar(witness, PLACE)).true_count > 0
        )
        part = pa.table({"place": places, "size": _sizes(piece)})
        found.append(part.filter(pc.greater(places, pa.scalar(after, PLACE))) if after else part)
        count, beyond, held = count + len(piece), beyond + len(found[-1]), held + len(found[-1])
        if held > 2 * most:
            found, held = [_first(found, most)], most
    first = _first(found, most)
    sizes = first["size"].to_numpy()
    return Survey(count, as_array(first["place"]), sizes, beyond <= most, has_witness)


def read(letters: ClaimedTable, places: pa.Array) -> pa.Table:
    """Returns these letters in order, with the columns of a block, `place` and `reason`."""
    rows = _at(letters, places, columns.DEAD_LETTERS.names)
    given = {
        "partition": rows[PARTITION].cast(pa.int32()),
        "offset": rows[OFFSET],
        "timestamp": pc.divide(rows[TIMESTAMP].cast(pa.int64()), 1000),
        "key": rows[KEY],
        "value": rows[PAYLOAD],
        "headers": rows[HEADERS].cast(columns.METADATA.field(HEADERS).type),
        "place": places_of(rows),
        "reason": rows[REASON],
    }
    return pa.table(given).sort_by("place")


async def with_exact_times(
    letters: pa.Table, stream: Stream, scanner: LogScanner, sink: Sink
) -> pa.Table:
    """Takes from the log, while it has them, the timestamps that the table could not hold."""
    names = ("partition", "offset", "timestamp")
    partitions, offsets, times = (letters[name].to_numpy() for name in names)
    first, last = timestamp_range(sink)
    clamped, exact = (times <= first) | (times >= last), times.copy()
    for partition in np.unique(partitions[clamped & (partitions < len(stream.log_ids))]).tolist():
        rows = np.flatnonzero(clamped & (partitions == partition))
        while len(rows):
            wanted = LogRange(
                stream.log_ids[partition], int(offsets[rows[0]]), int(offsets[rows[-1]]) + 1
            )
            found, (reached,), damage = await scanner.scan([wanted], _SCAN_BYTES, from_each=False)
            at = pc.index_in(pa.array(offsets[rows]), as_array(found["offset"]))
            logged = as_array(found["timestamp"]).take(at).fill_null(0).to_numpy()
            fits = mask_of(at.is_valid()) & ((logged < first) | (logged > last))
            exact[rows[fits]] = logged[fits]
            rows = rows[(offsets[rows] >= reached) & (damage is None and reached > wanted.start)]
    return letters.set_column(letters.column_names.index("timestamp"), "timestamp", pa.array(exact))


async def with_withheld_parts(
    letters: pa.Table, stream: Stream, scanner: LogScanner
) -> tuple[pa.Table, pa.Table]:
    """Completes from the log the letters that lack parts of their records.

    Returns those that can be tried, in order, and those whose records the log no longer has.
    """
    lacking = withheld.sizes_in(letters["headers"]) >= 0
    if not lacking.any():
        return letters, letters[:0]
    partitions, offsets = (letters[name].to_numpy() for name in ("partition", "offset"))
    parts = [letters.filter(~lacking)]
    for partition in np.unique(partitions[lacking & (partitions < len(stream.log_ids))]).tolist():
        rows = np.flatnonzero(lacking & (partitions == partition))
        while len(rows):
            first, last = int(offsets[rows[0]]), int(offsets[rows[-1]])
            wanted = LogRange(stream.log_ids[partition], first, last + 1)
            found, (reached,), damage = await scanner.scan([wanted], _SCAN_BYTES, from_each=False)
            if damage and reached <= first:
                raise damage
            read = np.searchsorted(offsets[rows], max(reached, first + 1))
            own, rows = letters.take(rows[:read]), rows[read:]
            logged = found.take(pc.index_in(own["offset"], as_array(found["offset"])))
            # A topic that was made anew has other records at these offsets.
            same = pc.equal(own["timestamp"], logged["timestamp"])
            given = {n: (logged if n in _OF_RECORDS else own)[n] for n in own.column_names}
            parts.append(pa.table(given).cast(letters.schema).filter(same))
    complete = pa.concat_tables(parts).sort_by("place")
    return complete, letters.filter(pc.invert(pc.is_in(letters["place"], complete["place"])))


def holds(table: ClaimedTable, places: pa.Array) -> Mask:
    """Says for each place whether the table has a row from it."""
    return mask_of(pc.is_in(places, places_of(_at(table, places, list(POSITION)))))


def settling(outcomes: pa.Table) -> Callable[[pa.Table], pa.Table]:
    """Returns a rewrite's conversion. Each `place` gets its `reason`, or leaves if that is null."""
    # Two topics of one name may each have left a letter at one place. Then one that stays counts.
    outcomes = outcomes.take(pc.sort_indices(outcomes["reason"].is_null()))
    places, reasons = as_array(outcomes["place"]), as_array(outcomes["reason"])

    def convert(rows: pa.Table) -> pa.Table:
        at = pc.index_in(places_of(rows), places)
        new, index = reasons.take(at), rows.schema.get_field_index(REASON)
        field = rows.schema.field(index)
        rows = rows.set_column(index, field, pc.coalesce(new.cast(field.type), rows[REASON]))
        return rows.filter(pc.or_(at.is_null(), new.is_valid()))

    return convert


def _at(table: ClaimedTable, places: pa.Array, names: list[str]) -> pa.Table:
    schema = table.schema
    assert schema is not None
    packed = np.frombuffer(b"".join(places.to_pylist()), _PACKED)
    keys = {n: pa.array(packed[n].astype(np.int64)).cast(schema.field(n).type) for n in POSITION}
    rows = table.lookup(pa.table(keys), pa.schema(map(schema.field, names)))
    return rows.filter(pc.is_in(places_of(rows), places))


def _first(parts: list[pa.Table], most: int) -> pa.Table:
    rows = pa.concat_tables(parts)
    return rows.take(pc.sort_indices(rows["place"])[:most])


def _sizes(piece: pa.Table) -> Positions:
    own = bytes_of(piece[KEY], piece[PAYLOAD], piece[HEADERS])
    return np.asarray(_ROW_BYTES + own + withheld.sizes_in(piece[HEADERS]).clip(0))
