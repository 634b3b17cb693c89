"""A stream's hold on one table: whose it is, and whether it is to be made, emptied or written.

Invariants:
- A table is written only under this stream's claim, and emptied only if it bore that claim before
  the rebuild was asked for.
- Offsets belong to one stream incarnation and one generation of the table.

Every method blocks on the sink.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
import pyarrow as pa

from lakestream.api.policy import TableIdentifier, TableRetention, WriteMode
from lakestream.tables.sink import (
    Change,
    CommitConflict,
    Layout,
    Offsets,
    Sink,
    Step,
    Table,
    TableUnusable,
)
from lakestream.tables.sql import digest
from lakestream.tables.toolkit.cast import Caster, in_schema
from lakestream.tables.toolkit.claim import Claim, Lineage, read_claim
from lakestream.tables.toolkit.columns import kind, plain_schema
from lakestream.tables.toolkit.evolution import named_columns

_FORMER_TOKENS = 20
_REFILL = "set a new rebuildToken to fill it again"


class ClaimedTable:
    """`wanted` is the claim that a new table gets, but for its generation."""

    def __init__(self, sink: Sink, name: TableIdentifier, layout: Layout, wanted: Claim) -> None:
        self._sink = sink
        self._name = name
        self._layout = layout
        self._wanted = wanted
        self._table: Table | None = None
        self._arranged = False
        self.claim: Claim | None = None  # None while the table is to be made or emptied.
        self.outdated = False  # It still has the rows from before a rebuild.
        self.held: Offsets = {}

    @property
    def schema(self) -> pa.Schema | None:
        return plain_schema(self._table.schema) if self._table and self.claim else None

    @property
    def stored_claim(self) -> Claim | None:
        """The claim that the table bears, even if it is to be emptied."""
        return read_claim(self._table.claim) if self._table else None

    def set_retention(self, retention: TableRetention) -> None:
        """For a table that is yet to be made or emptied."""
        self._layout = replace(self._layout, **msgspec.structs.asdict(retention))

    def rows_before(self, timestamp_ms: int) -> int | None:
        return self._open_table.rows_before(timestamp_ms)

    def open(
        self,
        partitions: int,
        *,
        adopt: bool,
        in_use: Callable[[Claim], bool],
        seen_before: bool = False,
        inherit: bool = False,
    ) -> None:
        """`in_use` says whether the stream of another claim still writes this table.

        With `inherit`, the table takes the wanted rebuild token and keeps its rows.
        """
        self._table = self._sink.load(self._name, self._layout)
        if self._table is None:
            if seen_before:
                raise TableUnusable(f"{self} was dropped; {_REFILL}")
            return
        claim, wanted = read_claim(self._table.claim), self._wanted
        if claim is None or _writer(claim) != _writer(wanted):
            claim = self._adopt(claim, adopt, in_use, seen_before)
            self._table.set_claim(claim.text())
        if inherit and claim.rebuild_token != wanted.rebuild_token:
            claim = msgspec.structs.replace(
                claim, rebuild_token=wanted.rebuild_token, former_tokens=self._former_tokens()
            )
            self._table.set_claim(claim.text())
        self.outdated = wanted.rebuild_token not in ("", claim.rebuild_token, *claim.former_tokens)
        if self.outdated and seen_before:
            # This token's rebuild is done, so the table went back, or another has replaced it.
            raise TableUnusable(
                f"{self} was rolled back or rebuilt elsewhere, and has another rebuildToken "
                f"({claim.rebuild_token!r}); set that one to go on with it, or {_REFILL}"
            )
        if self.outdated or claim.provisional:
            return
        if claim.write_mode != wanted.write_mode:
            raise TableUnusable(
                f"framework.writeMode: {self} was written as {claim.write_mode}; {_REFILL}"
            )
        if wanted.key and claim.key and claim.key != wanted.key:
            raise TableUnusable(f"primaryKey: {self} is keyed by {list(claim.key)}; {_REFILL}")
        self.claim = claim
        self._use_key(claim.key or wanted.key)
        self.held = dict(self._open_table.offsets(self._source, partitions))

    def prepare(
        self,
        schema: pa.Schema,
        steps: Sequence[Step] = (),
        lineage: Lineage | None = None,
        key: tuple[str, ...] = (),
    ) -> None:
        """Makes, empties or evolves the table so that it has these columns."""
        lineage = lineage or Lineage()
        if self.claim is None:
            self._layout = replace(self._layout, key=key)
            claim = self._new_claim(lineage=lineage, key=key)
            if self._table:
                self._table.replace(schema, self._layout, claim.text())
            else:
                self._table = self._sink.create(self._name, schema, self._layout, claim.text())
            self.claim, self.outdated, self._arranged = claim, False, True
            return
        self._use_key(key)
        if steps:
            self._open_table.evolve(steps, schema)
        claim = msgspec.structs.replace(self.claim, lineage=lineage, key=key)
        if claim != self.claim:
            self._open_table.set_claim(claim.text())
            self.claim = claim
        self.arrange()

    def arrange(self) -> None:
        if not self._arranged:
            self.check_columns(self._open_table.schema)
            self._open_table.arrange()
            self._arranged = True

    def check_columns(self, schema: pa.Schema, sort_key: Sequence[str] = ()) -> None:
        for name in sort_key:
            if name not in schema.names or kind(schema.field(name).type):
                raise TableUnusable(f"primaryKey: the stream's records have no plain {name!r}")
        for name, field in named_columns(self._layout).items():
            if name not in schema.names and name.split(".")[0] not in schema.names:
                raise TableUnusable(f"{field}: the stream's records have no field {name!r}")

    def empty(self) -> None:
        """For a rebuild that has no rows yet. The first of them will give the columns."""
        claim = self._new_claim(provisional=True)
        schema = plain_schema(self._open_table.schema)
        self._open_table.replace(schema, Layout(), claim.text())
        self.outdated = False

    def lookup(self, keys: pa.Table, schema: pa.Schema) -> pa.Table:
        """The rows that have these keys, and maybe others, with the columns of `schema`."""
        found = self._open_table.lookup(keys)
        given = dict(zip(found.column_names, found.columns, strict=True))
        arrays, _ = Caster(self._sink, discard=True).columns(given, schema, len(found))
        return pa.Table.from_arrays(arrays, schema=schema)

    def commit(
        self, rows: pa.Table, deletes: pa.Table | None, end: Offsets, name: str, version: int
    ) -> None:
        """`name` is the same for every attempt at these rows, and for no others."""
        table, source = self._open_table, self._source
        rows = in_schema(rows, plain_schema(table.schema), self._sink)
        token = digest(source, name)
        held = {**self.held, **{p: max(end[p], self.held.get(p, 0)) for p in end}}
        table.commit(Change(source, self.held, held, rows, deletes, token, version))
        self.held = held

    def upkeep(self) -> None:
        if self.claim:
            self._open_table.upkeep()

    def __str__(self) -> str:
        return f"the table {self._name.namespace}.{self._name.name}"

    @property
    def _open_table(self) -> Table:
        assert self._table is not None
        return self._table

    @property
    def _source(self) -> str:
        assert self.claim is not None
        return f"{self._wanted.stream_id}-{self.claim.generation}"

    def _new_claim(self, **fields: object) -> Claim:
        generation, former = uuid.uuid4().hex[:12], self._former_tokens()
        return msgspec.structs.replace(
            self._wanted, generation=generation, former_tokens=former, **fields
        )

    def _former_tokens(self) -> tuple[str, ...]:
        """Those that the table has had, if it is this stream's, but for the one it is to get."""
        old = self.stored_claim
        if old is None or _writer(old) != _writer(self._wanted):
            return ()
        tokens = (*old.former_tokens, old.rebuild_token)
        return tuple(t for t in tokens if t not in ("", self._wanted.rebuild_token))[
            -_FORMER_TOKENS:
        ]

    def _use_key(self, key: tuple[str, ...]) -> None:
        """Debezium's key is known only from the claim, or from the records."""
        if key == self._layout.key or self._wanted.write_mode == WriteMode.APPEND:
            return
        self._layout = replace(self._layout, key=key)
        self._reload()
        self._arranged = False

    def _reload(self) -> None:
        earlier = self._open_table.claim
        self._table = self._sink.load(self._name, self._layout)
        if self._table is None or self._table.claim != earlier:
            raise CommitConflict(f"{self} was replaced by another worker")

    def _adopt(
        self, claim: Claim | None, adopt: bool, in_use: Callable[[Claim], bool], seen_before: bool
    ) -> Claim:
        if claim is None:
            whose = "was not made by this cluster"
        elif claim.cluster != self._wanted.cluster:
            whose = "belongs to another cluster"
        else:
            what = "holds the dead letters of" if claim.dead_letters else "belongs to"
            whose = f"{what} the stream {claim.namespace}/{claim.topic}"
            if in_use(claim):
                raise TableUnusable(f"{self} {whose}; give this stream another tableIdentifier")
        if seen_before:
            # Taking it back would have two writers take turns for ever.
            raise TableUnusable(f"{self} was replaced, and now {whose}; choose another table")
        if not adopt:
            raise TableUnusable(f"{self} exists and {whose}; set adoptExisting to write into it")
        adopted = self._new_claim(adopted=True)
        # Under the same generation, a stream that wrote here before finds its offsets again.
        return msgspec.structs.replace(adopted, generation=(claim or adopted).generation)


def _writer(claim: Claim) -> tuple[str, str, str, bool]:
    return claim.cluster, claim.namespace, claim.topic, claim.dead_letters
