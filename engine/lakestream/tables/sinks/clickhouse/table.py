"""Commits rows and offsets to a ClickHouse table, and alters the table.

There are no transactions, so exactly-once rests on these things:
- Rows are inserted under the change's token, and the server drops an insert that it has seen.
- Offsets are written after the rows, and read as a maximum, so a late writer cannot lower them.
- Every write first checks that the table is as it was loaded. That turns away a writer who is
  later than the server's memory of tokens.
- An insert names the table's fence column, so one that stalls after that check cannot land in a
  table that has taken this one's place.
- Offsets count only while the table still confirms their witness.
"""

import base64
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple, Self

import pyarrow as pa
from msgspec import structs

from lakestream.api.policy import TableIdentifier
from lakestream.tables import sink
from lakestream.tables.sink import Change, CommitConflict, Layout, Offsets, TableUnusable
from lakestream.tables.sinks.clickhouse import ddl, expiry, offsets, types
from lakestream.tables.sinks.clickhouse.ddl import DELETED, VERSION, TableComment
from lakestream.tables.sinks.clickhouse.offsets import OWN_PREFIX, Witness
from lakestream.tables.sinks.clickhouse.server import Server, arrow_stream, literal, qualified
from lakestream.tables.toolkit.cast import as_array
from lakestream.tables.toolkit.columns import OFFSET, TIMESTAMP
from lakestream.tables.toolkit.files import HOUR_MS
from lakestream.tables.toolkit.maintenance import MaintenanceSchedule

# Under the server's block size: it would split more, and not the same way each time.
_ROWS_PER_INSERT = 1_000_000
_KEYS_PER_LOOKUP = 10_000
_REBUILD = "set a new rebuildToken to fill the table again"


class Column(NamedTuple):
    """A row of `system.columns`."""

    name: str
    type: str
    comment: str
    default_kind: str
    is_in_sorting_key: str  # "1" or "0"


class TableState(NamedTuple):
    """A table as the server describes it."""

    uuid: str
    engine: str
    engine_full: str
    comment: str
    columns: list[Column]

    @classmethod
    def read(cls, server: Server, name: TableIdentifier) -> Self | None:
        database, table = literal(name.namespace), literal(name.name)
        found = server.rows(
            "SELECT uuid, engine, engine_full, comment, ("
            " SELECT arrayMap(c -> c.2, arraySort(groupArray((position,"
            " [name, type, comment, default_kind, toString(is_in_sorting_key)]))))"
            f" FROM system.columns WHERE database = {database} AND table = {table}"
            f") FROM system.tables WHERE database = {database} AND name = {table}"
        )
        if not found:
            return None
        uuid, engine, engine_full, comment, columns = found[0]
        return cls(uuid, engine, engine_full, comment, [Column(*column) for column in columns])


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
        self._spare_prefix = f"{OWN_PREFIX}spare_{sha256(name.name.encode()).hexdigest()[:24]}_"
        self._use_state(self._state)

    def _use_state(self, state: TableState) -> None:
        self._state = state
        self._comment = TableComment.read(state.comment)
        names = [column.name for column in state.columns]
        self._witnesses = offsets.Witnesses(self._server, self._name, state.uuid, names)
        self._ttl = ddl.ttl_of(state.engine_full)
        versioned = f"{VERSION}, {DELETED})" in state.engine_full
        self._replacing = versioned and state.engine.endswith("ReplacingMergeTree")
        ephemeral = (column.name for column in state.columns if column.default_kind == "EPHEMERAL")
        self._fence = next((name for name in ephemeral if name.startswith(ddl.FENCE_PREFIX)), None)
        # A column that the server computes, or whose type has no equal here, keeps its default.
        fields = [
            types.parse(column.name, column.type, column.comment)
            for column in state.columns
            if column.name not in (VERSION, DELETED) and column.default_kind in ("", "DEFAULT")
        ]
        self._schema = pa.schema(field for field in fields if field is not None)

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

    def _expired_before_ms(self) -> int:
        """Return the time up to which this or an earlier retention may have removed rows."""
        comment, now = self._comment or TableComment(""), self._server.now_ms()
        ages = (comment.row_retention_ms, self._layout.row_retention_ms)
        return max([comment.expired_before_ms or -(2**63), *(now - age for age in ages if age)])

    def replace(self, schema: pa.Schema, layout: Layout, claim: str) -> None:
        """Exchange the table with an empty spare table, which also serves as a lock.

        Each worker makes its spare, drops those of all others, and only then checks the table.
        So one that stalls after its check has lost its spare before a successor can go on.
        """
        body = ddl.definition(schema, layout, claim, self._properties)
        ddl.check_partitions(layout, self._server)
        name = self._spare_prefix + secrets.token_hex(8)
        spare = qualified(self._name.namespace, name)
        self._drop_spares()  # Or a user who may not drop tables would add one at each try.
        self._offsets.create()
        self._server.execute(f"CREATE TABLE {spare} {body}")
        try:
            self._drop_spares(but=name)
            self._check_unchanged()
            self._server.execute(f"EXCHANGE TABLES {spare} AND {self._sql}")
        except sink.SinkUnavailable:
            self._check_unchanged()
            raise
        finally:
            self._drop(name)
        self._layout = layout
        if state := TableState.read(self._server, self._name):
            self._use_state(state)
        if self.claim != claim:
            raise CommitConflict("the table was replaced meanwhile")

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

    def commit(self, change: Change) -> None:
        self._check_unchanged()
        committed, witness = self._offsets.read(change.source)
        self._check_witness(witness)
        if committed != dict(change.start):
            raise CommitConflict("another worker has moved the offsets")
        rows = change.rows
        if self._replacing and not self._layout.key:
            raise TableUnusable("framework.writeMode: the table replaces rows, so it cannot APPEND")
        if self._replacing:
            rows = _versioned(rows, change.deletes, change.version)
        if len(rows):
            self._insert(rows, change.token)
            earlier, earlier_ms = witness, 0
            if earlier and not self._replacing:
                # A row dated far ahead may be deleted, and must not be expected for ever.
                earlier_ms = min(earlier.latest_ms, self._server.now_ms())
            witness = self._witnesses.take(rows, change.version, earlier_ms)
            self._check_witness(earlier)  # Or these rows would hide a TRUNCATE just before them.
        self._offsets.write(change, witness)

    def _insert(self, rows: pa.Table, token: str) -> None:
        if self._fence is None:
            self._alter(f"ADD COLUMN {ddl.fence()}")
        assert self._fence is not None
        rows = _with_flag(rows, self._fence, 0)
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            stored = _stored(rows.slice(start, _ROWS_PER_INSERT))
            self._server.insert(self._sql, stored, insert_deduplication_token=f"{token}-{start}")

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
        self._drop_spares()
        self.arrange()  # A table that gets no rows must have its retention too.
        key, retention_ms = self._layout.key, self._layout.row_retention_ms
        if key and retention_ms:
            job, pause_ms = (self._state.uuid, retention_ms), expiry.period_ms(retention_ms)
            if self._schedule.is_due(job, min(pause_ms, HOUR_MS) / 1000):
                self._schedule.mark_done(job)  # First, since a deletion that times out goes on.
                expiry.expire_rows(self._server, self._sql, key, retention_ms)

    def _drop_spares(self, but: str = "") -> None:
        for (name,) in self._server.rows(
            f"SELECT name FROM system.tables WHERE database = {literal(self._name.namespace)}"
            f" AND startsWith(name, {literal(self._spare_prefix)}) AND name != {literal(but)}"
        ):
            self._drop(name)

    def _drop(self, spare: str) -> None:
        statement = f"DROP TABLE IF EXISTS {qualified(self._name.namespace, spare)}"
        self._server.execute(statement, max_table_size_to_drop=0)

    @property
    def _current_rows(self) -> str:
        return f"{self._sql} FINAL" if self._replacing else self._sql

    def _select(self, clause: str) -> pa.Table:
        names = ", ".join(map(types.quoted, self._schema.names))
        found = self._server.arrow(f"SELECT {names} FROM {self._current_rows} {clause}")
        columns = [
            types.reshaped(as_array(column), field.type, str).cast(field.type)
            for column, field in zip(found.columns, self._schema, strict=True)
        ]
        return pa.Table.from_arrays(columns, schema=self._schema)

    def _alter_columns(self, fields: list[pa.Field]) -> None:
        before = {field.name: field for field in self._schema}
        taken = {types.field_name(column.name) for column in self._state.columns}
        commands, place = [], "FIRST"
        for field in fields:
            known = before.pop(field.name, None)
            if known is None and field.name in taken:
                raise TableUnusable(
                    f"the column {field.name!r} is computed, or of a type that cannot be written"
                )
            if known is None:
                compression = self._comment.compression if self._comment else None
                commands.append(f"ADD COLUMN {ddl.column(field, compression)} {place}")
            elif ddl.column(known, None) != ddl.column(field, None):
                commands.append(f"MODIFY COLUMN {ddl.column(field, None)}")
            place = f"AFTER {types.quoted(field.name)}"
        self._alter(*commands, *(f"DROP COLUMN {types.quoted(name)}" for name in before))

    def _set_comment(self, comment: TableComment) -> None:
        self._alter(f"MODIFY COMMENT {comment.sql()}")

    def _alter(self, *commands: str) -> None:
        if commands:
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
        sorting = (column for column in self._state.columns if column.is_in_sorting_key == "1")
        order = {types.field_name(column.name) for column in sorting}
        if not self._replacing or order != set(self._layout.key):
            raise TableUnusable(
                f"primaryKey: the table is not a ReplacingMergeTree({VERSION}, {DELETED}) that is"
                f" ordered by {list(self._layout.key)}; {_REBUILD}"
            )


def _with_flag(rows: pa.Table, name: str, value: int) -> pa.Table:
    return rows.append_column(name, pa.repeat(pa.scalar(value, pa.uint8()), len(rows)))


def _versioned(rows: pa.Table, deletes: pa.Table | None, version: int) -> pa.Table:
    """Add the version, and deletions as flagged rows, whose nulls become the columns' defaults."""
    parts = [_with_flag(rows, DELETED, 0)]
    if deletes is not None and len(deletes):
        given = (field for field in rows.schema if field.name in deletes.column_names)
        columns = {field.name: deletes[field.name].cast(field.type) for field in given}
        parts.append(_with_flag(pa.table(columns), DELETED, 1))
    both = pa.concat_tables(parts, promote_options="default")
    return both.append_column(VERSION, pa.repeat(pa.scalar(version, pa.uint64()), len(both)))


def _stored(rows: pa.Table) -> pa.Table:
    arrays = [types.reshaped(as_array(c), c.type, types.stored_name) for c in rows.columns]
    return pa.table(arrays, names=[types.stored_name(name) for name in rows.column_names])
