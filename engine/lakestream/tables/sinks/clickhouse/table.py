"""Commits rows and offsets to a ClickHouse table, and alters the table.

There are no transactions, so exactly-once rests on these things:
- Rows are inserted under the change's token, and the server drops an insert that it has seen.
- Offsets are written after the rows, and read as a maximum, so a late writer cannot lower them.
- Every write first checks that the table is as it was loaded. That turns away a writer who is
  later than the server's memory of tokens.
- An insert names the table's fence column, so one that stalls after that check cannot land in a
  table that has taken this one's place.
- Offsets count only while the table still confirms their witness.
- A rewrite or a truncate exchanges the table with a successor, and marks its comment first. A
  commit that finds the mark drops the successor, and one that is overtaken by it writes no offsets.
"""

import base64
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from lakestream.api.policy import TableIdentifier
from lakestream.api.units import MIB
from lakestream.tables import sink
from lakestream.tables.sink import Change, CommitConflict, Layout, Offsets, TableUnusable
from lakestream.tables.sinks.clickhouse import ddl, expiry, offsets, staging, types
from lakestream.tables.sinks.clickhouse.ddl import DELETED, VERSION, Origin, TableComment
from lakestream.tables.sinks.clickhouse.definitions import Definition
from lakestream.tables.sinks.clickhouse.offsets import Witness
from lakestream.tables.sinks.clickhouse.rows import stored, typed, versioned, with_flag
from lakestream.tables.sinks.clickhouse.server import (
    Server,
    arrow_stream,
    identifier,
    literal,
    qualified,
)
from lakestream.tables.sinks.clickhouse.spares import Spares
from lakestream.tables.sinks.clickhouse.state import TableState
from lakestream.tables.toolkit.columns import OFFSET, PARTITION, POSITION, TIMESTAMP
from lakestream.tables.toolkit.evolution import named_columns
from lakestream.tables.toolkit.files import HOUR_MS
from lakestream.tables.toolkit.keys import KeySet
from lakestream.tables.toolkit.maintenance import MaintenanceSchedule, is_abandoned

# Under the server's block size: it would split more, and not the same way each time.
_ROWS_PER_INSERT = 1_000_000
_KEYS_PER_LOOKUP = 10_000
_SCANNED = {"max_block_size": 1024, "preferred_block_size_bytes": 16 * MIB}
# The server's codes for a type that does not suit an expression, a key or a TTL.
_UNSUITED_TYPE = re.compile(r"Code: (36|43|44|48|53|70|386|450|549)\b")
_REBUILD = "set a new rebuildToken to fill the table again"


@dataclass(eq=False, repr=False)
class ClickHouseTable(sink.Table):
    """A MergeTree table that receives a stream, or a ReplacingMergeTree if it has a key."""

    _server: Server
    _name: TableIdentifier
    _layout: Layout
    _properties: Mapping[str, str]  # The TableCatalog's.
    _state: TableState
    _schedule: MaintenanceSchedule

    def __post_init__(self) -> None:
        name = self._name
        self._sql = qualified(name.namespace, name.name)
        self._offsets = offsets.OffsetsTable(self._server, name)
        self._spares = Spares(self._server, name)
        self._last_witness: Witness | None = None
        self._use_state(self._state)

    def _use_state(self, state: TableState) -> None:
        self._state = state
        self._comment, self._schema = state.own_comment, state.schema
        self._ttl, self._replacing = state.ttl, state.replacing
        self._origin = self._comment.origin if self._comment else None
        names = [column.name for column in state.columns]
        self._witnesses = offsets.Witnesses(self._server, self._name, state.uuid, names)

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    @property
    def claim(self) -> str | None:
        return self._comment.claim if self._comment else None

    def set_claim(self, claim: str) -> None:
        self._check_unchanged()
        if self._comment is None:
            self._check_engine()
            self._offsets.create()
            settings = ", ".join(f"{name} = {n}" for name, n in ddl.MIN_SETTINGS.items())
            self._alter(f"MODIFY SETTING {settings}")
        self._set_comment(structs.replace(self._comment or TableComment(claim), claim=claim))

    def offsets(self, source: str, partitions: int) -> Offsets:
        committed, witness = self._offsets.read(source)
        self._check_witness(witness)
        return committed

    def _check_witness(self, witness: Witness | None) -> None:
        """Raise `TableUnusable` if committed rows are gone, and no TTL or retention explains it."""
        self._last_witness, witness = witness, self._inherited(witness)
        if witness is None or self._witnesses.confirm(witness):
            return
        # A restored table is known only by the last commit's row.
        same = witness.uuid == self._state.uuid
        latest_ms = witness.latest_ms if same else witness.timestamp_ms
        if self._ttl and not ddl.is_own_ttl(self._ttl):
            if ddl.is_plain_age(self._ttl):
                declared = next(c.type for c in self._state.columns if c.name == TIMESTAMP)
                if expiry.is_past(self._server, self._ttl, latest_ms, declared):
                    return
            elif same:
                return  # Nothing tells what such a TTL has removed.
        if latest_ms > self._expired_before_ms():
            self._check_unchanged()
            raise TableUnusable(
                "the table was truncated, or restored from an older backup, and no longer holds"
                f" rows that were committed; restore them, or {_REBUILD}"
            )

    def _inherited(self, witness: Witness | None) -> Witness | None:
        """Return the witness, or this table's own if it is of one that this table succeeded."""
        origin = self._origin
        if witness is None or origin is None or witness.uuid == self._state.uuid:
            return witness
        earlier = witness.version <= origin.version or witness.uuid == origin.replaced
        return origin.witness if earlier else witness

    def _expired_before_ms(self) -> int:
        """Return the time up to which this or an earlier retention may have removed rows."""
        comment, now = self._comment or TableComment(""), self._server.now_ms()
        ages = (comment.row_retention_ms, self._layout.row_retention_ms)
        return max([comment.expired_before_ms or -(2**63), *(now - age for age in ages if age)])

    def replace(self, schema: pa.Schema, layout: Layout, claim: str) -> None:
        """Exchange the table with an empty spare."""
        body = ddl.definition(schema, layout, claim, self._properties)
        ddl.check_partitions(layout, self._server)
        spare = self._spares.new_name()
        self._spares.drop_all()  # Or a user who may not drop tables would add one at each try.
        self._offsets.create()
        self._server.execute(f"CREATE TABLE {self._spares.sql(spare)} {body}")
        self._exchange(spare, claim)
        self._layout, self._last_witness = layout, None

    def _exchange(self, spare: str, claim: str) -> None:
        before = self._state.uuid
        try:
            self._spares.drop_all(but=spare)
            self._check_unchanged()
            self._server.execute(f"EXCHANGE TABLES {self._spares.sql(spare)} AND {self._sql}")
        except sink.SinkUnavailable:
            self._check_unchanged()
            raise
        finally:
            self._spares.drop(spare)
        if state := TableState.read(self._server, self._name):
            self._use_state(state)
        if self.claim != claim or self._state.uuid == before:
            raise CommitConflict("the table was replaced meanwhile")

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        schema = pa.schema(self._schema.field(name) for name in columns)
        query = f"SELECT {', '.join(map(types.quoted, columns))} FROM {self._current_rows}"
        for batch in self._server.batches(query, **_SCANNED):
            yield typed(pa.table(batch), schema)

    def rewrite(self, rewrite: sink.Rewrite, seconds: float) -> bool:
        self._check_unchanged()
        if self._origin and (self._origin.name, self._schema) == (rewrite.name, rewrite.schema):
            newest = self._offsets.newest_witness()
            if newest is None or newest.uuid != self._state.uuid:
                return True
        work = self._staging() if self._comment and self._comment.staging else None
        spare = work.take_over(rewrite) if work else None
        if work is None or spare is None:
            self._check_witness(self._last_witness)  # Or the copy would hide a loss.
            spare = self._begin_successor(rewrite.schema)
            work = self._staging()
            work.begin(spare, self._new_origin(rewrite.name), rewrite)
        if complete := work.work(spare, rewrite, seconds):
            self._exchange(spare, rewrite.claim)
        return complete

    def _staging(self) -> staging.Staging:
        return staging.Staging(self._server, self._name, self._state)

    def _begin_successor(self, schema: pa.Schema) -> str:
        """Create an empty successor, then mark the table. Return the successor's name."""
        definition = Definition(self._server, self._name, self._state)
        key, sorting = self._layout.key, self._state.sorting_key if self._replacing else []
        body = definition.successor(schema, key if set(key) == set(sorting) else tuple(sorting))
        group = secrets.token_hex(4)
        spare = self._spares.new_name(group + staging.NEW)
        self._spares.drop_all()
        try:
            self._server.execute(f"CREATE TABLE {self._spares.sql(spare)} {body}")
        except sink.SinkUnavailable as error:
            if not _UNSUITED_TYPE.search(str(error)):
                raise
            raise TableUnusable(
                "table.partitionBy, table.sortBy: the table's own keys, indexes or TTL do not apply"
                f" to a column's new type; keep the type with a hint in columns ({error})"
            ) from None
        self._check_unchanged()
        self._set_comment(structs.replace(self._comment or TableComment(""), staging=group))
        self._spares.drop_all(but=spare)
        return spare

    def _new_origin(self, name: str) -> Origin:
        """Describe this table to the successor that gets its rows."""
        newest, origin, uuid = self._offsets.newest_witness(), self._origin, self._state.uuid
        own = newest if newest and newest.uuid == uuid else None
        if own is None and origin and not origin.uncommitted:
            own = origin.witness
        blocks = [block for block, _ in self._witnesses.last_blocks().values()]
        # Replicas number the blocks of each partition apart, so the highest shows nothing.
        unknown = own is None or self._state.engine.startswith(("Replicated", "Shared"))
        uncommitted = bool(blocks) and (unknown or (own is not None and max(blocks) > own.block))
        return Origin(name, uuid, newest.version if newest else 0, uncommitted)

    def _cancel_successor(self) -> None:
        """Make sure that no successor, which would lack the next rows, takes the table's place."""
        if self._comment and self._comment.staging:
            self._spares.drop_all()
            self._set_comment(structs.replace(self._comment, staging=""))
            self._spares.drop_all()

    def arrange(self) -> None:
        comment, wanted = self._comment or TableComment(""), self._layout
        self._check_engine()
        for field, before, now in [
            ("table.partitionBy", comment.partition_by, wanted.partition_by),
            ("table.sortBy", comment.sort_by, wanted.sort_by),
        ]:
            if before != now:
                raise TableUnusable(f"{field}: ClickHouse cannot change it on a table; {_REBUILD}")
        ddl.check_partitions(wanted, self._server)
        if self._replacing and ddl.is_own_ttl(self._ttl):
            self._check_unchanged()
            self._alter("REMOVE TTL")  # Release 0.1.0 gave keyed tables one.
        arranged = structs.replace(
            comment, compression=wanted.compression, row_retention_ms=wanted.row_retention_ms
        )
        if arranged == comment:
            return
        self._check_unchanged()
        if wanted.compression != comment.compression:
            codec = ddl.codec(wanted.compression)
            self._alter(*(f"MODIFY COLUMN {types.quoted(n)} {codec}" for n in self._schema.names))
        if wanted.row_retention_ms != comment.row_retention_ms:
            if not self._replacing and wanted.row_retention_ms:
                self._alter(f"MODIFY {ddl.time_to_live(wanted.row_retention_ms)}")
            elif not self._replacing and self._ttl:
                self._alter("REMOVE TTL")
            if comment.row_retention_ms:
                arranged = structs.replace(arranged, expired_before_ms=self._expired_before_ms())
        self._set_comment(arranged)

    def evolve(self, steps: Sequence[sink.Step], schema: pa.Schema) -> None:
        self._check_unchanged()
        self._cancel_successor()
        self._widen_keys([step for step in steps if isinstance(step, sink.WidenColumn)])
        renames = [step for step in steps if isinstance(step, sink.RenameColumn)]
        self._alter(
            *(f"RENAME COLUMN {types.quoted(r.path[0])} TO {types.quoted(r.name)}" for r in renames)
        )
        if any(isinstance(step, sink.DropColumn) and len(step.path) > 1 for step in steps):
            # Tuples with no name in common are converted by position: add first, then drop.
            known = {field.name: field.type for field in self._schema}
            both = [ddl.with_all_members(known.get(f.name, f.type), f.type) for f in schema]
            self._alter_columns([f.with_type(type_) for f, type_ in zip(schema, both, strict=True)])
        self._alter_columns(list(schema))

    def _widen_keys(self, steps: Sequence[sink.WidenColumn]) -> None:
        """Widen by a rewrite the columns that order or partition, which cannot be altered."""
        fixed = {*self._state.sorting_key, *named_columns(self._layout)}
        wider = {s.path[0]: s.type for s in steps if len(s.path) == 1 and s.path[0] in fixed}
        if wider:
            schema = pa.schema(f.with_type(wider.get(f.name, f.type)) for f in self._schema)
            rewrite = sink.Rewrite("widen", schema, lambda r: r.cast(schema), self.claim or "")
            while not self.rewrite(rewrite, sink.TIMEOUT):
                pass

    def commit(self, change: Change) -> None:
        self._check_unchanged()
        committed, witness = self._offsets.read(change.source)
        self._check_witness(witness)
        if committed != dict(change.start):
            raise CommitConflict("another worker has moved the offsets")
        rows = change.rows
        if self._replacing and not self._layout.key:
            raise TableUnusable("framework.writeMode: the table replaces rows, so it cannot APPEND")
        self._cancel_successor()
        if self._replacing:
            rows = versioned(rows, None if change.truncate else change.deletes, change.version)
        if change.truncate:
            witness = self._truncate(rows, change)
        elif len(rows):
            origin, is_first = self._origin, witness is None or witness.uuid != self._state.uuid
            copied = bool(origin and origin.uncommitted and is_first and not self._replacing)
            self._insert(rows, change.token, copied)
            earlier, earlier_ms = self._inherited(witness), 0
            if earlier and not self._replacing:
                # A row dated far ahead may be deleted, and must not be expected for ever.
                earlier_ms = min(earlier.latest_ms, self._server.now_ms())
            witness = self._witnesses.take(rows, change.version, earlier_ms)
            self._check_witness(earlier)  # Or these rows would hide a TRUNCATE just before them.
            self._check_unchanged()  # Or a rewrite that began meanwhile may lack them.
        self._offsets.write(change, witness)
        self._last_witness = witness

    def _insert(self, rows: pa.Table, token: str, copied: bool) -> None:
        """`copied`: a rewrite may have copied some of the rows, without their token."""
        if self._state.fence is None:
            self._alter(f"ADD COLUMN {ddl.fence()}")
        assert self._state.fence is not None
        for part, part_token in _inserts(with_flag(rows, self._state.fence, 0), token):
            if len(new := self._without_held(part) if copied else part):
                self._server.insert(self._sql, stored(new), insert_deduplication_token=part_token)

    def _without_held(self, rows: pa.Table) -> pa.Table:
        spans = rows.group_by(PARTITION).aggregate([(OFFSET, "min"), (OFFSET, "max")]).to_pylist()
        within = " OR ".join(
            f"{PARTITION} = {span[PARTITION]:d} AND {OFFSET}"
            f" BETWEEN {span[f'{OFFSET}_min']:d} AND {span[f'{OFFSET}_max']:d}"
            for span in spans
        )
        found = self._server.arrow(f"SELECT {', '.join(POSITION)} FROM {self._sql} WHERE {within}")
        held = typed(found, rows.select(POSITION).schema)
        return rows.filter(pc.invert(KeySet(held).holds(rows))) if len(held) else rows

    def _truncate(self, rows: pa.Table, change: Change) -> Witness | None:
        """Exchange the table with a successor that holds only `rows`, unless this is a repeat."""
        name = f"truncate-{change.version}-{change.token}"
        if self._origin and self._origin.name == name:
            return self._origin.witness
        origin = Origin(name, self._state.uuid, change.version)
        spare = self._begin_successor(self._schema)
        sql, place = self._spares.sql(spare), structs.replace(self._name, name=spare)
        for part, token in _inserts(rows, change.token):
            self._server.insert(sql, stored(part), insert_deduplication_token=token)
        if len(rows):
            if (state := TableState.read(self._server, place)) is None:
                raise CommitConflict("another worker has taken the table over")
            witnesses = offsets.Witnesses(self._server, place, state.uuid, self._schema.names)
            origin = structs.replace(origin, witness=witnesses.take(rows, change.version, 0))
        comment = structs.replace(self._comment or TableComment(""), staging="", origin=origin)
        self._server.execute(f"ALTER TABLE {sql} MODIFY COMMENT {comment.sql()}")
        self._exchange(spare, comment.claim)
        return origin.witness

    def lookup(self, keys: pa.Table) -> pa.Table:
        fields = [self._schema.field(name) for name in keys.column_names]
        names = ", ".join(types.quoted(field.name) for field in fields)
        structure = ", ".join(f"k{n} {types.declaration(field)}" for n, field in enumerate(fields))
        keys = keys.rename_columns([f"k{number}" for number in range(len(fields))])
        found = [self._schema.empty_table()]
        for start in range(0, len(keys), _KEYS_PER_LOOKUP):
            data = base64.b64encode(arrow_stream(keys.slice(start, _KEYS_PER_LOOKUP))).decode()
            wanted = f"format(ArrowStream, {literal(structure)}, base64Decode('{data}'))"
            found.append(self._select(f"WHERE ({names}) IN (SELECT * FROM {wanted})"))
        return pa.concat_tables(found)

    def newest(self, limit: int) -> pa.Table:
        return self._select(f"ORDER BY {TIMESTAMP} DESC, {OFFSET} DESC LIMIT {limit:d}")

    def rows_before(self, timestamp_ms: int) -> int:
        older = expiry.older_than(max(0, timestamp_ms))
        ((count,),) = self._server.rows(f"SELECT count() FROM {self._current_rows} WHERE {older}")
        return int(count)

    def upkeep(self) -> None:
        """Drop spares that a crash left, and expire keyed rows. The server does the rest itself."""
        if self._rewrite_under_way():
            return  # A deletion would make it begin again.
        if self._comment and self._comment.staging:
            self._check_unchanged()
            self._cancel_successor()
        self._spares.drop_all()
        self.arrange()  # A table that gets no rows must have its retention too.
        key, retention_ms = self._layout.key, self._layout.row_retention_ms
        if key and retention_ms:
            job, pause_ms = (self._state.uuid, retention_ms), expiry.period_ms(retention_ms)
            if self._schedule.is_due(job, min(pause_ms, HOUR_MS) / 1000):
                self._schedule.mark_done(job)  # First, since a deletion that times out goes on.
                expiry.expire_rows(self._server, self._sql, key, retention_ms)

    def _rewrite_under_way(self) -> bool:
        group = self._comment.staging if self._comment else ""
        found = staging.successor(self._server, self._name, group) if group else None
        copying = found and found[1].own_comment and found[1].own_comment.copying
        return bool(copying and not is_abandoned(copying.updated_ms))

    @property
    def _current_rows(self) -> str:
        return f"{self._sql} FINAL" if self._replacing else self._sql

    def _select(self, clause: str) -> pa.Table:
        names = ", ".join(map(types.quoted, self._schema.names))
        query = f"SELECT {names} FROM {self._current_rows} {clause}"
        return typed(self._server.arrow(query), self._schema)

    def _alter_columns(self, fields: list[pa.Field]) -> None:
        before = {field.name: field for field in self._schema}
        commands, place = [], "FIRST"
        for field in fields:
            known = before.pop(field.name, None)
            if known is None:
                self._state.check_free(field.name)
                compression = self._comment.compression if self._comment else None
                commands.append(f"ADD COLUMN {ddl.column(field, compression)} {place}")
            elif not ddl.same_column(known, field):
                commands.append(f"MODIFY COLUMN {ddl.column(field, None)}")
            place = f"AFTER {types.quoted(field.name)}"
        self._alter(*commands, *(f"DROP COLUMN {types.quoted(name)}" for name in before))

    def _set_comment(self, comment: TableComment) -> None:
        self._alter(f"MODIFY COMMENT {comment.sql()}")

    def _alter(self, *commands: str) -> None:
        if commands:
            if (fence := self._state.fence) and not commands[0].startswith("MODIFY SETTING"):
                # It changes nothing, and fails on a table that has taken this one's place.
                commands = (f"COMMENT COLUMN {identifier(fence)} ''", *commands)
            self._server.execute(f"ALTER TABLE {self._sql} {', '.join(commands)}")
            state = TableState.read(self._server, self._name)
            if state is None or state.uuid != self._state.uuid:
                raise CommitConflict("the table was replaced meanwhile")
            self._use_state(state)

    def _check_unchanged(self) -> None:
        if TableState.read(self._server, self._name) != self._state:
            raise CommitConflict("the table was altered meanwhile")

    def _check_engine(self) -> None:
        """Refuse an engine that would merge rows away, or keep rows that it should replace."""
        engine = self._state.engine.removeprefix("Replicated").removeprefix("Shared")
        if not self._layout.key:
            # A CDC stream may learn its key only from its records; it is checked again then.
            if engine != "MergeTree" and not self._replacing:
                raise TableUnusable(f"adoptExisting: the table is a {engine}, not a MergeTree")
            return
        if not self._replacing or set(self._state.sorting_key) != set(self._layout.key):
            raise TableUnusable(
                f"primaryKey: the table is not a ReplacingMergeTree({VERSION}, {DELETED}) that is"
                f" ordered by {list(self._layout.key)}; {_REBUILD}"
            )


def _inserts(rows: pa.Table, token: str) -> Iterator[tuple[pa.Table, str]]:
    for start in range(0, len(rows), _ROWS_PER_INSERT):
        yield rows.slice(start, _ROWS_PER_INSERT), f"{token}-{start}"
