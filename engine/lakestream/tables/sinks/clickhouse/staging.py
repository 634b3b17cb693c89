"""Copies a table's rows into its successor, a piece at a time, converting them on the way.

- The rows are read from a frozen table, which shares the table's parts and never merges them. So a
  part and an offset in it name the same rows in every process.
- A keyed table's parts hold versions of rows. One FINAL lists the places of the current ones, since
  a FINAL for each piece would read every part that has keys in its range, which may be all.
- Each piece is inserted under a token, and then noted in the successor's comment.
- A worker renames the successor before it works on it, which turns every other worker away.
"""

import hashlib
import time
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from msgspec import structs

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import Rewrite
from lakestream.tables.sinks.clickhouse import rows as stored_rows
from lakestream.tables.sinks.clickhouse import types
from lakestream.tables.sinks.clickhouse.ddl import Copying, Origin, TableComment
from lakestream.tables.sinks.clickhouse.definitions import Definition, as_default
from lakestream.tables.sinks.clickhouse.offsets import Witnesses
from lakestream.tables.sinks.clickhouse.server import Server, identifier, literal, qualified
from lakestream.tables.sinks.clickhouse.spares import Spares
from lakestream.tables.sinks.clickhouse.state import TableState
from lakestream.tables.toolkit import maintenance
from lakestream.tables.toolkit.columns import POSITION

NEW, _FROZEN, _CURRENT = "_new_", "_frozen", "_current"
_MAX_ROWS = 500_000  # of a piece; under the server's block size, so that a repeat is the same
_CONVERSIONS_PER_PIECE = 4


def successor(server: Server, name: TableIdentifier, group: str) -> tuple[str, TableState] | None:
    """Return the name and state of the successor in this group of spares, if it has been begun."""
    for spare in Spares(server, name).names(group + NEW):
        state = TableState.read(server, structs.replace(name, name=spare))
        if state and state.own_comment and state.own_comment.copying:
            return spare, state
    return None


class Staging:
    """The copy of one table, in the group of spares that the table's comment names."""

    def __init__(self, server: Server, name: TableIdentifier, state: TableState) -> None:
        assert state.own_comment is not None
        self._server, self._name, self._state = server, name, state
        self._comment: TableComment = state.own_comment
        self._definition = Definition(server, name, state)
        self._spares, self._group = Spares(server, name), self._comment.staging
        self._frozen = self._spares.prefix + self._group + _FROZEN
        self._current = self._spares.prefix + self._group + _CURRENT
        # A field named `_part` hides the server's column.
        hidden = any(column.name == "_part" for column in state.columns)
        self._part = "toString(_part_starting_offset)" if hidden else "_part"

    def begin(self, spare: str, origin: Origin, rewrite: Rewrite) -> None:
        """Freeze the table's rows, to be copied into the empty `spare`."""
        source, frozen = self._source_digest(rewrite), self._spares.sql(self._frozen)
        table = qualified(self._name.namespace, self._name.name)
        self._modify(spare, map(as_default, self._definition.materialized(rewrite.schema)))
        self._server.execute(f"CREATE TABLE {frozen} {self._definition.frozen}")
        self._server.execute(f"ALTER TABLE {frozen} ATTACH PARTITION ALL FROM {table}")
        if self._state.replacing:
            self._list_current_rows()
        ((rows, size),) = self._server.rows(
            "SELECT total_rows, total_bytes_uncompressed FROM system.tables"
            f" WHERE database = {literal(self._name.namespace)} AND name = {literal(self._frozen)}"
        )
        most = _piece_bytes() * int(rows or 1) // max(1, int(size or 0))
        copying = Copying(source, self._frozen_digest(), min(max(most, 1), _MAX_ROWS))
        self._save(spare, origin, copying, rewrite)

    def take_over(self, rewrite: Rewrite) -> str | None:
        """Rename the successor, and return its name. None if it is not of this rewrite and rows."""
        found = successor(self._server, self._name, self._group)
        needed = {self._frozen, self._current} if self._state.replacing else {self._frozen}
        if found is None or not needed <= set(self._spares.names(self._group)):
            return None
        spare = self._spares.new_name(self._group + NEW)
        copying = found[1].own_comment and found[1].own_comment.copying
        if not copying or not self.is_current(copying, rewrite):
            return None
        self._server.execute(
            f"RENAME TABLE {self._spares.sql(found[0])} TO {self._spares.sql(spare)}"
        )
        return spare

    def is_current(self, copying: Copying, rewrite: Rewrite) -> bool:
        """Return whether the table and the frozen one are as they were when the copy began."""
        now = self._source_digest(rewrite), self._frozen_digest()
        return (copying.source, copying.parts) == now

    def work(self, spare: str, rewrite: Rewrite, seconds: float) -> bool:
        """Copy more pieces, at least one. Return whether `spare` can take the table's place."""
        deadline, name = time.monotonic() + seconds, structs.replace(self._name, name=spare)
        state = TableState.read(self._server, name)
        if state is None or not (comment := state.own_comment):
            return False
        origin, copying = comment.origin, comment.copying
        assert origin is not None and copying is not None
        witnesses = Witnesses(self._server, name, state.uuid, [c.name for c in state.columns])
        parts = self._parts()
        for start, end, condition in self._pieces(parts, copying):
            rows = self._copy(condition, spare, rewrite, "piece-{}-{}".format(*start))
            if len(rows) and set(POSITION) <= set(rows.column_names):
                witness = witnesses.take(rows, origin.version, 0)
                if origin.witness and origin.witness.timestamp_ms > witness.timestamp_ms:
                    witness = structs.replace(origin.witness, block=witness.block)
                origin = structs.replace(origin, witness=witness)
            copying = structs.replace(copying, next_part=end[0], next_row=end[1])
            self._save(spare, origin, copying, rewrite)
            if time.monotonic() >= deadline and end[0] < len(parts):
                return False
        self._modify(spare, self._definition.materialized(rewrite.schema))
        self._save(spare, origin, copying, rewrite)  # It has this rewrite's claim.
        return self.is_current(copying, rewrite)

    def _list_current_rows(self) -> None:
        current = self._spares.sql(self._current)
        self._server.execute(
            f"CREATE TABLE {current} (part LowCardinality(String), place UInt64)"
            " ENGINE = MergeTree ORDER BY (part, place) SETTINGS index_granularity = 1024"
        )
        self._server.execute(
            f"INSERT INTO {current}"
            f" SELECT {self._part}, _part_offset FROM {self._spares.sql(self._frozen)} FINAL"
        )

    def _frozen_digest(self) -> str:
        """Digest what the copy reads, so that a crash of the server cannot cut it short unseen."""
        if not self._state.replacing:
            return _digest(self._parts())
        listed = self._server.rows(f"SELECT count() FROM {self._spares.sql(self._current)}")
        return _digest([self._parts(), listed])

    def _modify(self, spare: str, columns: Iterable[str]) -> None:
        for column in columns:
            self._server.execute(f"ALTER TABLE {self._spares.sql(spare)} MODIFY COLUMN {column}")

    def _save(self, spare: str, origin: Origin, copying: Copying, rewrite: Rewrite) -> None:
        copying = structs.replace(copying, updated_ms=int(time.time() * 1000))
        comment = structs.replace(
            self._comment, claim=rewrite.claim, staging="", origin=origin, copying=copying
        )
        self._server.execute(
            f"ALTER TABLE {self._spares.sql(spare)} MODIFY COMMENT {comment.sql()}"
        )

    def _source_digest(self, rewrite: Rewrite) -> str:
        """Digest the rewrite, and what inserts and deletes change but merges do not."""
        state = self._state
        names = [column.name for column in state.columns]
        blocks = Witnesses(self._server, self._name, state.uuid, names).last_blocks()
        facts: list[object] = [rewrite.name, rewrite.schema.serialize().to_pybytes()]
        facts += self._definition.text, state.uuid
        if state.ttl and not state.engine.startswith(("Replicated", "Shared")):
            # Expiry drops partitions. These engines number the blocks of all partitions together.
            return _digest([*facts, max((max(numbers) for numbers in blocks.values()), default=0)])
        if not state.ttl and not state.replacing:
            table = qualified(self._name.namespace, self._name.name)
            facts += self._server.rows(f"SELECT count() FROM {table}")
        return _digest([*facts, sorted(blocks.items())])

    def _parts(self) -> list[tuple[str, int]]:
        """Return each frozen part's name, and where it ends."""
        found = self._server.rows(
            f"SELECT {self._part}, max(_part_offset) + 1 FROM {self._spares.sql(self._frozen)}"
            " GROUP BY 1 ORDER BY 1"
        )
        return [(part, int(end)) for part, end in found]

    def _pieces(
        self, parts: list[tuple[str, int]], copying: Copying
    ) -> Iterator[tuple[tuple[int, int], tuple[int, int], str]]:
        """Yield each remaining piece: its place, the place after it, and its rows' condition."""
        columns = ", ".join(map(types.quoted, self._state.schema.names))
        frozen = self._spares.sql(self._frozen)
        for n, (part, count) in enumerate(parts[copying.next_part :], copying.next_part):
            row = copying.next_row if n == copying.next_part else 0
            while row < count:
                condition = f"{self._part} = {literal(part)} AND _part_offset >= {row}"
                end = min(count, row + copying.piece_rows)
                sizes = self._server.arrow(
                    f"SELECT _part_offset, byteSize({columns}) FROM {frozen}"
                    f" WHERE {condition} AND _part_offset < {end} ORDER BY 1"
                )
                # Where rows are larger than most, the piece ends sooner.
                fitting = np.searchsorted(np.cumsum(sizes.column(1).to_numpy()), _piece_bytes()) + 1
                if fitting < len(sizes):
                    end = sizes.column(0)[int(fitting)].as_py()
                following = (n, end) if end < count else (n + 1, 0)
                condition += f" AND _part_offset < {end}"
                if self._state.replacing:
                    condition += (
                        f" AND _part_offset IN (SELECT place FROM {self._spares.sql(self._current)}"
                        f" WHERE part = {literal(part)} AND place >= {row} AND place < {end})"
                    )
                yield (n, row), following, condition
                row = end

    def _copy(self, condition: str, spare: str, rewrite: Rewrite, token: str) -> pa.Table:
        """Convert and insert the rows of a piece. Return the converted rows."""
        state, frozen = self._state, self._spares.sql(self._frozen)
        carried = self._definition.carried(rewrite.schema)
        names = ", ".join([*map(types.quoted, state.schema.names), *map(identifier, carried)])
        query = f"SELECT {names} FROM {frozen} WHERE {condition} ORDER BY _part_offset"
        found = self._server.arrow(query)
        rows, kept = _converted(stored_rows.typed(found, state.schema), rewrite, bool(carried))
        if len(rows):
            # Every later change of a row has a higher version than 0.
            out = stored_rows.stored(
                stored_rows.versioned(rows, None, 0) if state.replacing else rows
            )
            for name, values in zip(carried, found.columns[len(state.schema) :], strict=True):
                out = out.append_column(name, values.take(kept))
            self._server.insert(self._spares.sql(spare), out, insert_deduplication_token=token)
        return rows


def _converted(rows: pa.Table, rewrite: Rewrite, tracing: bool) -> tuple[pa.Table, list[int]]:
    """Return the converted rows and, with `tracing`, the position that each had in `rows`."""
    step = max(1, len(rows) * maintenance.CONVERTED_BYTES // max(1, rows.nbytes))
    spans = [(start, min(start + step, len(rows))) for start in range(0, len(rows), step)][::-1]
    pieces, kept = list[pa.Table](), list[int]()
    while spans:
        start, end = spans.pop()
        piece = rewrite.convert(rows.slice(start, end - start))
        if tracing and 0 < len(piece) < end - start:  # Halve the span, to see which were left out.
            spans += ((start + end) // 2, end), (start, (start + end) // 2)
        elif len(piece):
            pieces.append(piece)
            kept += range(start, end) if tracing else ()
    return pa.concat_tables(pieces) if pieces else rewrite.schema.empty_table(), kept


def _piece_bytes() -> int:
    return _CONVERSIONS_PER_PIECE * maintenance.CONVERTED_BYTES


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
