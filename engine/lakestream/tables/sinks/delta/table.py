"""Commits rows and offsets to a Delta table, through delta-rs.

Invariants:
- Offsets are application transactions, one for each partition. They are read from the handle that
  then commits, with retries off, so the commit succeeds only on the version that was checked.
  delta-rs does not check them itself, and some of its calls move a handle to the newest version.
- One more transaction holds the version of the last such commit. The log is read from around
  that version for commits that were undone, and what is found is noted in the table's properties,
  which outlive the log's entries.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import TableFeatures, write_deltalake
from msgspec import structs

from lakestream.api.units import MIB
from lakestream.tables import sink
from lakestream.tables.sink import Change, CommitConflict, Layout, Offsets, Step, TableUnusable
from lakestream.tables.sinks.delta import layout as layouts
from lakestream.tables.sinks.delta import maintenance, retention, staging
from lakestream.tables.sinks.delta.history import EMPTIED, CommitChain, rolled_back
from lakestream.tables.sinks.delta.layout import CLAIM
from lakestream.tables.sinks.delta.reader import FileReader, widened
from lakestream.tables.sinks.delta.schema import apply_step, is_in_a_map, to_delta, with_metadata
from lakestream.tables.sinks.delta.staging import REWRITTEN, Plan, Staging
from lakestream.tables.sinks.delta.storage import TableStorage, translated_errors
from lakestream.tables.toolkit.columns import OFFSET, PARTITION, plain_schema
from lakestream.tables.toolkit.keys import KeySet
from lakestream.tables.toolkit.maintenance import MaintenanceSchedule
from lakestream.tables.toolkit.ordering import newest_rows

LAST_COMMIT = "lakestream/version"
_RESTORED = "lakestream.restored"
_OVERWRITTEN = "lakestream.overwritten"
_DELETED = "__lakestream_deleted"
_PIECE_BYTES = 16 * MIB
_STEP_SECONDS = 60  # Storage credentials are renewed between the steps of a rewrite.


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@dataclass(eq=False, repr=False)
class DeltaTable(sink.Table):
    """A Delta table that receives a stream."""

    _locate: Callable[[], TableStorage]  # Gives credentials that will last a while.
    _handle: deltalake.DeltaTable
    _layout: Layout
    _catalog_properties: Mapping[str, str]
    _schedule: MaintenanceSchedule

    def __post_init__(self) -> None:
        self._storage = self._locate()
        self._transactions: dict[tuple[int, str], int | None] = {}  # by version and name
        with translated_errors():
            self._claim = self._stored_claim()

    def _stored_claim(self) -> str | None:
        plan = self._unsettled()
        return plan.claim if plan else self.properties.get(CLAIM)

    def _unsettled(self) -> Plan | None:
        """Return the plan of a rewrite that is committed, and whose claim is not yet in place."""
        plan = Plan.read(self.properties)
        pending = plan is not None and plan.claim is not None
        return plan if plan and pending and self._transaction(REWRITTEN) == plan.id else None

    def _settle(self) -> None:
        if (plan := self._unsettled()) and plan.claim is not None:
            over = structs.replace(plan, claim=None, version=self._transaction(LAST_COMMIT))
            self._commit_properties({CLAIM: plan.claim, **over.properties()})

    @property
    def properties(self) -> Mapping[str, str]:
        return self._handle.metadata().configuration

    @property
    def partition_columns(self) -> list[str]:
        return self._handle.metadata().partition_columns

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._handle.schema().to_arrow())

    @property
    def claim(self) -> str | None:
        return self._claim

    def set_claim(self, claim: str) -> None:
        self.set_properties({CLAIM: claim})
        self._claim = claim

    def set_properties(self, properties: dict[str, str]) -> None:
        with self._writing():
            self._commit_properties(properties)

    def _commit_properties(
        self, properties: dict[str, str], transactions: Mapping[str, int] | None = None
    ) -> None:
        with self._chain.commit(self._handle, transactions) as options:
            self._handle.alter.set_table_properties(properties, False, **options)

    def replace(self, schema: pa.Schema, layout: Layout, claim: str) -> None:
        self.replace_with(schema, layout, {CLAIM: claim})

    def replace_with(self, schema: pa.Schema, layout: Layout, own: Mapping[str, str]) -> None:
        """Empty the table, then set `own`. In one commit, delta-rs would ignore any conflict."""
        properties = layouts.initial_properties(self.properties, layout, self._catalog_properties)
        properties |= {name: "" for name in (_RESTORED, _OVERWRITTEN) if name in self.properties}
        properties |= own
        partitions = layouts.partition_columns(layout, schema)
        self._chain = CommitChain()
        with self._writing() as handle:
            with self._chain.commit(handle, metadata={EMPTIED: "true"}) as options:
                write_deltalake(
                    handle,
                    schema.empty_table(),
                    mode="overwrite",
                    schema_mode="overwrite",
                    partition_by=partitions,
                    **options,
                )
            self._commit_properties(properties, {LAST_COMMIT: handle.version() + 1})
        self._layout, self._claim = layout, properties[CLAIM]

    def arrange(self) -> None:
        partitions, catalog = self.partition_columns, self._catalog_properties
        if changed := layouts.layout_updates(self.properties, partitions, self._layout, catalog):
            self.set_properties(changed)

    def offsets(self, source: str, partitions: int) -> Offsets:
        with self._reading():
            if loss := self._data_loss():
                raise TableUnusable(loss)
            names = [f"lakestream/{source}/{n}" for n in range(partitions)]
            self._read_together(names)
            held = dict(enumerate(map(self._transaction, names)))
        return {partition: offset for partition, offset in held.items() if offset is not None}

    def _read_together(self, names: Sequence[str]) -> None:
        """Note the transactions since the last commit of rows, which set those of all partitions.

        delta-rs gives only one at a time, and reads the log again for each.
        """
        version, first = self._handle.version(), self._transaction(LAST_COMMIT)
        unknown = [name for name in names if (version, name) not in self._transactions]
        if first is None or not 0 < version - first + 1 < len(unknown):
            return
        if (found := self._storage.transactions(first, version)) is not None:
            known = unknown if first == 0 else found.keys() & unknown
            self._transactions |= {(version, name): found.get(name) for name in known}

    def _transaction(self, name: str) -> int | None:
        key = (self._handle.version(), name)
        if key not in self._transactions:
            self._transactions[key] = self._handle.transaction_version(name)
        return self._transactions[key]

    @functools.cached_property
    def _chain(self) -> CommitChain:
        return CommitChain.read(self._handle, self._transaction(LAST_COMMIT))

    def _data_loss(self) -> str | None:
        """Return a message, with the remedy, if the table has lost rows that were committed."""
        last_commit = self._transaction(LAST_COMMIT)
        if (overwritten := self._chain.overwritten) is not None:
            self._chain = CommitChain()  # From here on, only the property tells of the loss.
            self.set_properties({_OVERWRITTEN: str(overwritten)})
        if version := self.properties.get(_OVERWRITTEN):
            return (
                f"another writer overwrote version {version} of the table's log, so rows may be "
                "missing or doubled: set a new rebuildToken, or remove the table property "
                f"{_OVERWRITTEN} to go on with the table as it is"
            )
        restored = last_commit is not None and rolled_back(self._handle, last_commit)
        noted = self.properties.get(_RESTORED) == str(last_commit)
        if restored is None:
            restored = noted
        if restored != noted:
            self.set_properties({_RESTORED: str(last_commit) if restored else ""})
        if restored:
            return (
                "the table was rolled back, and no longer holds rows that were committed: "
                f"restore version {last_commit}, or set a new rebuildToken"
            )
        return None

    def evolve(self, steps: Sequence[Step], schema: pa.Schema) -> None:
        added = wanted = self.schema
        for step in steps:
            wanted = apply_step(wanted, step)
            if isinstance(step, sink.AddColumn):
                added = apply_step(added, step)
        # delta-rs has no type widening, and cannot read older files once a map's values have grown.
        if any(_needs_rewrite(self.schema, step) for step in steps):
            self._recast(wanted)
            return
        with self._writing() as handle:
            before = list(self.schema)
            if grown := [field for field in added if field not in before]:
                fields = deltalake.Schema.from_arrow(pa.schema(grown)).fields
                with self._chain.commit(handle) as options:
                    handle.alter.add_columns(fields, **options)
            for step in steps:
                if isinstance(step, sink.RelaxColumn):
                    with self._chain.commit(handle) as options:
                        handle.alter.drop_column_not_null(step.path[0], **options)

    def _recast(self, schema: pa.Schema) -> None:
        """Write every file again in a schema that holds the same values."""
        name = "recast-" + hashlib.sha256(schema.serialize()).hexdigest()[:16]
        rewrite = sink.Rewrite(name, schema, lambda rows: widened(rows, schema), self.claim or "")
        while not self._rewrite(rewrite, _STEP_SECONDS):
            pass

    def _mending(self, write: Callable[[], None]) -> None:
        """Write, after mending a table whose maps gained members that its older files lack."""
        try:
            write()
        except Exception as error:
            if not _lacks_members(error):
                raise
            self._recast(self.schema)
            write()

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        with self._reading() as handle:
            yield from FileReader(handle, self._storage).rows(columns, _PIECE_BYTES)

    def rewrite(self, rewrite: sink.Rewrite, seconds: float) -> bool:
        with self._writing():
            plan, last_commit = Plan.read(self.properties), self._transaction(LAST_COMMIT)
        is_last = plan is not None and plan.version is not None and plan.version == last_commit
        if plan and is_last and (plan.name, self.schema) == (rewrite.name, rewrite.schema):
            return True
        return self._rewrite(rewrite, seconds)

    def _rewrite(self, rewrite: sink.Rewrite, seconds: float) -> bool:
        with self._reading():
            if loss := self._data_loss():
                raise TableUnusable(loss)
        with self._writing() as handle:
            reader = FileReader(handle, self._storage)
            schema, ids = with_metadata(plain_schema(rewrite.schema), self.schema, self.properties)
            work = self._staging(rewrite, schema, reader.digest)
            size = layouts.file_size(self.properties)
            if not work.work(reader, rewrite, self._layout, size, seconds):
                return False
            if (files := work.files()) is None:
                self._commit_properties({staging.PLAN: ""})
                return False
            features = handle.protocol().reader_features or ()
            if "timestampNtz" in work.features and "timestampNtz" not in features:
                with self._chain.commit(handle) as options:
                    handle.alter.add_feature(
                        TableFeatures.TimestampWithoutTimezone, True, **options
                    )
            if ids:
                self._commit_properties(ids)
            version = handle.version() + 1
            marks = {LAST_COMMIT: version, REWRITTEN: work.plan.id}
            with self._chain.commit(handle, marks) as options:
                new, partitions = to_delta(schema, handle.schema()), self.partition_columns
                handle.create_write_transaction([*files], "overwrite", new, partitions, **options)
                handle.load_as_version(version)
            if partitions:
                # Readers parse the partition values of replaced files too, by the new types.
                handle.create_checkpoint()
            self._claim = rewrite.claim
            self._settle()
            work.drop_log()
        return True

    def _staging(self, rewrite: sink.Rewrite, schema: pa.Schema, source: str) -> Staging:
        """Go on with the rows that are staged for this rewrite of these rows, or else begin."""
        plan, work = Plan.read(self.properties), None
        if plan and plan.claim is not None and (plan.name, plan.source) == (rewrite.name, source):
            work = Staging.resume(structs.replace(plan, claim=rewrite.claim), self._storage, schema)
        work = work or Staging.begin(Plan.new(rewrite, source), self._storage, self._handle, schema)
        if work.plan != plan:
            self._commit_properties(work.plan.properties())
        return work

    def commit(self, change: Change) -> None:
        if self.offsets(change.source, max(change.end, default=-1) + 1) != change.start:
            raise CommitConflict("the table's offsets were moved by another writer")
        self._mending(lambda: self._commit(change))

    def _commit(self, change: Change) -> None:
        with self._writing() as handle:
            version = handle.version() + 1
            moved = {f"lakestream/{change.source}/{n}": end for n, end in change.end.items()}
            moved[LAST_COMMIT] = version
            with self._chain.commit(handle, moved) as options:
                if change.truncate:
                    self._write(change.rows, options, mode="overwrite")
                elif self._layout.key and (change.rows.num_rows or change.deletes is not None):
                    self._merge(change, options)
                # A merge that changes nothing commits nothing, and the offsets must still move.
                if handle.version() < version:
                    rows = change.rows.slice(0, 0) if self._layout.key else change.rows
                    self._write(rows, options, mode="append")
            self._transactions = {(version, name): n for name, n in moved.items()}

    def _write(self, rows: pa.Table, options: dict[str, Any], **mode: Any) -> None:
        write_deltalake(
            self._handle,
            rows,
            partition_by=self.partition_columns or None,
            target_file_size=layouts.file_size(self.properties),
            writer_properties=layouts.writer_properties(self._layout),
            **mode,
            **options,
        )

    def _merge(self, change: Change, options: dict[str, Any]) -> None:
        parts = [(change.rows, False)]
        if change.deletes is not None:
            parts.append((change.deletes.select(self._layout.key), True))
        source = pa.concat_tables(
            [rows.append_column(_DELETED, pa.repeat(gone, rows.num_rows)) for rows, gone in parts],
            promote_options="default",
        )
        nullable = pa.schema(field.with_nullable(True) for field in source.schema)
        schema = self.schema
        equals = {True: "IS NOT DISTINCT FROM", False: "="}
        same_key = " AND ".join(
            f"(target.{_quoted(name)} {equals[schema.field(name).nullable]} source.{_quoted(name)})"
            for name in self._layout.key
        )
        columns = {_quoted(name): f"source.{_quoted(name)}" for name in schema.names}
        (
            self._handle.merge(
                pa.table(source.columns, schema=nullable),
                same_key,
                source_alias="source",
                target_alias="target",
                streamed_exec=False,  # Lets the range of the keys rule files out.
                writer_properties=layouts.writer_properties(self._layout),
                **options,
            )
            .when_matched_delete(f"source.{_DELETED}")
            .when_matched_update(columns)
            .when_not_matched_insert(columns, f"NOT source.{_DELETED}")
            .execute()
        )

    def lookup(self, keys: pa.Table) -> pa.Table:
        wanted, schema = KeySet(keys), self.schema

        def matching(pieces: Iterator[pa.Table]) -> pa.Table:
            found = (piece.filter(wanted.holds(piece)) for piece in pieces)
            return pa.concat_tables([schema.empty_table(), *found])

        return self._read(matching, _spanning(keys))

    def newest(self, limit: int) -> pa.Table:
        with self._reading() as handle:
            predicate = maintenance.newest_predicate(handle, limit)
        return self._read(
            lambda rows: newest_rows(self.schema.empty_table(), rows, limit), predicate
        )

    def _read(
        self, reduce: Callable[[Iterator[pa.Table]], pa.Table], predicate: str | None = None
    ) -> pa.Table:
        """Reduce the rows that satisfy the predicate, and maybe more."""
        schema = self.schema
        try:
            with self._reading() as handle:
                batches = handle.scan(predicate=predicate)
                return reduce(pa.table(b).select(schema.names).cast(schema) for b in batches)
        except Exception as error:
            if not _lacks_members(error):
                raise
        return reduce(rows.cast(schema) for rows in self.scan(schema.names))

    def rows_before(self, timestamp_ms: int) -> int:
        with self._reading() as handle:
            return maintenance.count_before(handle, timestamp_ms * 1000)

    def upkeep(self) -> None:
        with self._reading():
            if self._data_loss():
                return  # A vacuum would delete the files of the version to restore.
        self.arrange()  # A table that gets no rows must have its retention too.
        with self._writing() as handle:
            if (plan := Plan.read(self.properties)) and plan.claim is not None:
                if staging.under_way(plan, handle, self._storage):
                    return  # A merge would make it begin again, and a vacuum take its files.
                self._commit_properties({staging.PLAN: ""})
        self._mending(self._maintain)

    def _maintain(self) -> None:
        with self._writing() as handle:
            maintenance.maintain(handle, self._storage, self._layout, self._schedule, self._chain)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[deltalake.DeltaTable]:
        if (storage := self._locate()) != self._storage:
            if (handle := storage.open(self._handle.version())) is None:
                raise CommitConflict("the table was dropped")
            self._storage, self._handle = storage, handle
        with translated_errors():
            yield self._handle

    @contextlib.contextmanager
    def _writing(self) -> Iterator[deltalake.DeltaTable]:
        with self._reading() as handle:
            if self._stored_claim() != self._claim:
                raise CommitConflict("the table was claimed anew")
            layouts.check_writable(self.properties)
            before = handle.version()
            # First, since the checkpoint after any commit drops tombstones by these durations.
            if durations := retention.normalized(self.properties):
                self._commit_properties(durations)
            self._settle()
            yield handle
            self._storage.make_durable(before + 1, handle.version())


def _spanning(keys: pa.Table) -> str | None:
    """Return a predicate that spares a lookup by offset the files of all other offsets."""
    names = [n for n in (PARTITION, OFFSET) if n in keys.column_names and not keys[n].null_count]
    spans = {name: pc.min_max(keys[name]).as_py() for name in names if len(keys)}
    terms = (f"{n} >= {span['min']:d} AND {n} <= {span['max']:d}" for n, span in spans.items())
    return " AND ".join(terms) or None


def _needs_rewrite(schema: pa.Schema, step: Step) -> bool:
    if isinstance(step, sink.AddColumn):
        return is_in_a_map(schema, step.parent)
    return not (isinstance(step, sink.RelaxColumn) and len(step.path) == 1)


def _lacks_members(error: Exception) -> bool:
    return "Cannot cast column" in str(error)
