"""Keeps the committed offsets of a database's tables in its table `__lakestream_offsets`.

A TRUNCATE or the restore of an older backup removes rows and leaves the offsets. So each commit
also stores a witness, which shows later whether the table still has the committed rows.
"""

from collections.abc import Collection

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import Change, Offsets
from lakestream.tables.sinks.clickhouse.server import Server, literal, qualified
from lakestream.tables.toolkit.columns import OFFSET, PARTITION, TIMESTAMP

OWN_PREFIX = "__lakestream_"
_OFFSETS = f"{OWN_PREFIX}offsets"
_PART = f"{OWN_PREFIX}part"
# A part is named <partition>_<first block>_<last block>_<level>. Each insert gets higher block
# numbers than all before it, and a merged part spans those of its sources.
_FIRST_BLOCK, _LAST_BLOCK = (f"toInt64(splitByChar('_', {{}})[{n}])" for n in (2, 3))


class Witness(msgspec.Struct, frozen=True, rename="camel"):
    """Identifies the table's parts after a commit of rows, and that commit's last row to expire."""

    version: int
    uuid: str
    block: int
    partition: int
    offset: int
    timestamp_ms: int
    earlier_ms: int = 0  # the latest time of an earlier commit's row, unless rows are replaced

    @property
    def latest_ms(self) -> int:
        return max(self.timestamp_ms, self.earlier_ms or self.timestamp_ms)


class Witnesses:
    """Takes and checks the witnesses of one table."""

    def __init__(
        self, server: Server, name: TableIdentifier, uuid: str, columns: Collection[str]
    ) -> None:
        self._server = server
        self._table = qualified(name.namespace, name.name)
        self._uuid = uuid
        self._first_block = _FIRST_BLOCK.format("_part")
        self._parts = f"SELECT _part AS {_PART} FROM {self._table} WHERE _part_offset = 0"
        index = f"mergeTreeIndex({literal(name.namespace)}, {literal(name.name)})"
        self._all_parts = f"SELECT part_name AS {_PART} FROM {index}"
        if "_part" in columns or "_part_offset" in columns:  # A field hides the server's column.
            self._first_block = "_block_number"
            self._parts = self._all_parts

    def take(self, rows: pa.Table, version: int, earlier_ms: int) -> Witness:
        """Return the witness of `rows`, which must already be inserted."""
        times = rows[TIMESTAMP].cast(pa.int64())
        at = pc.index(times, pc.max(times)).as_py()
        last_block = _LAST_BLOCK.format(_PART)
        ((block,),) = self._server.rows(f"SELECT max({last_block}) FROM ({self._parts})")
        row = rows[PARTITION][at].as_py(), rows[OFFSET][at].as_py(), times[at].as_py() // 1000
        return Witness(version, self._uuid, int(block), *row, earlier_ms)

    def last_blocks(self) -> dict[str, tuple[int, int]]:
        """Return each partition's highest block number of an insert, and of a mutation."""
        partition, mutation = (f"splitByChar('_', {_PART})[{n}]" for n in (1, 5))
        found = self._server.rows(
            f"SELECT {partition}, max({_LAST_BLOCK.format(_PART)}), max(toInt64OrZero({mutation}))"
            f" FROM ({self._all_parts}) GROUP BY 1"
        )
        return {name: (int(block), int(mutated)) for name, block, mutated in found}

    def confirm(self, witness: Witness) -> bool:
        """Return whether the table still has some of the witness's parts, or else its row.

        So deleting some rows or partitions is no loss, and nor is the restore of a whole backup.
        """
        tests = [f"{PARTITION} = {witness.partition} AND {OFFSET} = {witness.offset}"]
        if witness.uuid == self._uuid:
            tests.insert(0, f"{self._first_block} <= {witness.block}")  # It reads no column.
        return any(
            self._server.rows(f"SELECT 1 FROM {self._table} WHERE {test} LIMIT 1") for test in tests
        )


class OffsetsTable:
    """Reads and writes one table's rows of `__lakestream_offsets`."""

    def __init__(self, server: Server, name: TableIdentifier) -> None:
        self._server = server
        self._table = name.name
        self._sql = qualified(name.namespace, _OFFSETS)
        self._takes_witnesses = False

    def create(self) -> None:
        self._server.execute(
            f"CREATE TABLE IF NOT EXISTS {self._sql}"
            " (table String, source String, partition Int32, next_offset Int64)"
            " ENGINE = ReplacingMergeTree(next_offset) ORDER BY (table, source, partition)"
            " SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"
        )

    def newest_witness(self) -> Witness | None:
        """Return the newest witness of any source."""
        return self._read("1")[1]

    def read(self, source: str) -> tuple[Offsets, Witness | None]:
        """Return a source's offsets, and the newest witness that was stored beside them."""
        return self._read(f"source = {literal(source)}")

    def _read(self, condition: str) -> tuple[Offsets, Witness | None]:
        found = self._server.rows(
            f"SELECT partition, next_offset, COLUMNS('^witness$') FROM {self._sql} FINAL"
            f" WHERE table = {literal(self._table)} AND {condition}"
        )
        texts = [text for row in found for text in row[2:]]
        self._takes_witnesses |= bool(texts)
        witnesses = [msgspec.json.decode(text, type=Witness) for text in texts if text]
        newest = max(witnesses, key=lambda witness: witness.version, default=None)
        return {row[0]: int(row[1]) for row in found}, newest

    def write(self, change: Change, witness: Witness | None) -> None:
        moved = {p: offset for p, offset in change.end.items() if change.start.get(p) != offset}
        if not moved:
            return
        if not self._takes_witnesses:
            self._server.execute(f"ALTER TABLE {self._sql} ADD COLUMN IF NOT EXISTS witness String")
            self._takes_witnesses = True
        text = msgspec.json.encode(witness).decode() if witness else ""
        same = {"table": self._table, "source": change.source, "witness": text}
        rows = [{**same, "partition": p, "next_offset": offset} for p, offset in moved.items()]
        self._server.insert(self._sql, pa.Table.from_pylist(rows))
