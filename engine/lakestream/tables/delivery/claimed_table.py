"""Loads and writes one table under a stream's claim, as `rebuild.decide` allows.

Invariant: offsets belong to one stream incarnation and one generation of the table.
"""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import pyarrow as pa

from lakestream.api.policy import TableIdentifier, WriteMode
from lakestream.tables import sink as sinks
from lakestream.tables.delivery import rebuild, siblings
from lakestream.tables.delivery.rebuild import Action
from lakestream.tables.sink import Change, CommitConflict, Layout, Offsets, TableUnusable
from lakestream.tables.state import Progress, digest
from lakestream.tables.toolkit.cast import Caster, cast_to_schema
from lakestream.tables.toolkit.claim import Claim, Lineage, read_claim
from lakestream.tables.toolkit.columns import kind, plain_schema
from lakestream.tables.toolkit.evolution import named_columns
from lakestream.tables.toolkit.settings import EffectivePolicy

_FORMER_TOKENS = 20


@dataclass
class ClaimedTable:
    """A stream's table or its dead-letter table. Its methods block on the sink."""

    _sink: sinks.Sink
    _name: TableIdentifier
    _layout: Layout
    _new_claim: Claim  # The one that a new table gets, but for its generation.

    def __post_init__(self) -> None:
        self._table: sinks.Table | None = None
        self._arranged = self._in_use = False
        self.found_claim: Claim | None = None  # The one that it bore once it was opened.
        self.claim: Claim | None = None  # None while the table is to be created or emptied.
        self.outdated = False  # It still has the rows from before a rebuild.
        self.committed_offsets: Offsets = {}

    @property
    def schema(self) -> pa.Schema | None:
        return plain_schema(self._table.schema) if self._table and self.claim else None

    def open(
        self,
        saved: Progress,
        policy: EffectivePolicy,
        partitions: int,
        still_writes: Callable[[Claim, TableIdentifier], bool],
        twins: Mapping[str, str],
    ) -> None:
        """Loads the table, rewrites its claim if so decided, and reads its offsets to resume.

        It empties nothing. `still_writes` is asked about the claim of another stream. `twins` are
        those of `siblings.twins_of`.
        """
        self._table = self._sink.load(self._name, self._layout)
        claim = self.found_claim = read_claim(self._table.claim) if self._table else None
        siblings.check_claim(claim, twins)
        if claim and claim.owner != self._new_claim.owner:
            self._in_use = still_writes(claim, self._name)
        decision = self.decide(saved, policy)
        if decision.action in (Action.ADOPT, Action.INHERIT):
            claim = self.found_claim = self._rewritten_claim(decision.action)
            self.loaded.set_claim(claim.text())
            decision = self.decide(saved, policy)
        if decision.action is Action.REFUSE:
            raise TableUnusable(decision.reason)
        self.outdated = decision.action is Action.REBUILD
        if claim and decision.action is Action.RESUME:
            self.claim = claim
            self._use_key(claim.key or self._new_claim.key)
            self.committed_offsets = dict(self.loaded.offsets(self.source, partitions))

    def decide(
        self,
        saved: Progress,
        policy: EffectivePolicy,
        offsets: Offsets | None = None,
        log: rebuild.LogFacts | None = None,
    ) -> rebuild.Decision:
        """Asks `rebuild.decide` about the table as it was opened. Only this method does no I/O."""
        facts = rebuild.Facts(str(self), self._table is not None, self._in_use, offsets, log)
        return rebuild.decide(saved, self.found_claim, policy, self._new_claim, facts)

    def ensure_schema(
        self,
        schema: pa.Schema,
        steps: Sequence[sinks.Step] = (),
        lineage: Lineage | None = None,
        layout: Layout | None = None,
    ) -> None:
        """Creates, empties or evolves the table so that it has these columns.

        A new or emptied table takes all of `layout`; one that keeps its rows takes only the key.
        """
        lineage, layout = lineage or Lineage(), layout or self._layout
        if self.claim is None:
            self._layout, claim = layout, self._next_generation(lineage=lineage, key=layout.key)
            if self._table:
                self._table.replace(schema, layout, claim.text())
            else:
                self._table = self._sink.create(self._name, schema, layout, claim.text())
            self.claim, self.outdated, self._arranged = claim, False, True
            return
        self._use_key(layout.key)
        if steps:
            self.loaded.evolve(steps, schema)
        claim = msgspec.structs.replace(self.claim, lineage=lineage, key=layout.key)
        if claim != self.claim:
            self.loaded.set_claim(claim.text())
            self.claim = claim
        self.arrange()

    def arrange(self) -> None:
        """Brings the table to the policy's layout, once."""
        if not self._arranged:
            self.check_columns(self.loaded.schema)
            self.loaded.arrange()
            self._arranged = True

    def check_columns(self, schema: pa.Schema, sort_key: Sequence[str] = ()) -> None:
        """Raises `TableUnusable` if the policy names a column that `schema` lacks."""
        for name in sort_key:
            if name not in schema.names or kind(schema.field(name).type):
                raise TableUnusable(f"primaryKey: the stream's records have no plain {name!r}")
        for name, field in named_columns(self._layout).items():
            if name not in schema.names and name.split(".")[0] not in schema.names:
                raise TableUnusable(f"{field}: the stream's records have no field {name!r}")

    def empty(self) -> None:
        """Empties the table for a rebuild that has no rows yet. The first will give the columns."""
        claim = self._next_generation(provisional=True)
        schema = plain_schema(self.loaded.schema)
        self.loaded.replace(schema, Layout(), claim.text())
        self.outdated = False

    def lookup(self, keys: pa.Table, schema: pa.Schema) -> pa.Table:
        """Returns the rows that have these keys, and maybe others, with the columns of `schema`."""
        rows, _ = Caster(self._sink, discard=True).table(self.loaded.lookup(keys), schema)
        return rows

    def scan(self, schema: pa.Schema, steps: Sequence[sinks.Step]) -> Iterator[pa.Table]:
        """Yields all rows, with these of the columns that the table has after `steps`."""
        renamed = {s.path[0]: s.name for s in steps if isinstance(s, sinks.RenameColumn)}
        names = [n for n in self.loaded.schema.names if renamed.get(n, n) in schema.names]
        for rows in self.loaded.scan(names):
            rows = rows.rename_columns([renamed.get(name, name) for name in rows.column_names])
            yield Caster(self._sink, discard=True).table(rows, schema)[0]

    def commit(
        self,
        rows: pa.Table,
        deletes: pa.Table | None,
        end: Offsets,
        name: str,
        version: int,
        truncate: bool = False,
    ) -> None:
        """Commits rows and offsets. `name` is shared by all tries at these rows, and no others."""
        table, source = self.loaded, self.source
        rows = cast_to_schema(rows, plain_schema(table.schema), self._sink)
        before = self.committed_offsets
        after = {**before, **{p: max(end[p], before.get(p, 0)) for p in end}}
        token = digest(source, name)
        table.commit(Change(source, before, after, rows, deletes, token, version, truncate))
        self.committed_offsets = after

    def set_lineage(self, lineage: Lineage) -> None:
        assert self.claim is not None
        self.claim = msgspec.structs.replace(self.claim, lineage=lineage)
        self.loaded.set_claim(self.claim.text())

    def rewrite(self, rewrite: sinks.Rewrite, seconds: float) -> bool:
        """Works at a rewrite for about so long. Returns whether it is complete."""
        if done := self.loaded.rewrite(rewrite, seconds):
            self.claim = read_claim(rewrite.claim)
        return done

    def upkeep(self) -> None:
        if self.claim:
            self.loaded.upkeep()

    def __str__(self) -> str:
        return f"the table {self._name.namespace}.{self._name.name}"

    @property
    def loaded(self) -> sinks.Table:
        """The sink's own table, which must exist by now."""
        assert self._table is not None
        return self._table

    @property
    def source(self) -> str:
        """Names the offsets of this stream incarnation in this generation of the table."""
        assert self.claim is not None
        return f"{self._new_claim.stream_id}-{self.claim.generation}"

    def _next_generation(self, **fields: object) -> Claim:
        generation, former = uuid.uuid4().hex[:12], self._former_tokens()
        return msgspec.structs.replace(
            self._new_claim, generation=generation, former_tokens=former, **fields
        )

    def _rewritten_claim(self, action: Action) -> Claim:
        found, token = self.found_claim, self._new_claim.rebuild_token
        if found and action is Action.INHERIT:
            former = self._former_tokens()
            return msgspec.structs.replace(found, rebuild_token=token, former_tokens=former)
        adopted = self._next_generation(adopted=True)
        # Under the same generation, a stream that wrote here before finds its offsets again.
        return msgspec.structs.replace(adopted, generation=(found or adopted).generation)

    def _former_tokens(self) -> tuple[str, ...]:
        """The rebuild tokens that this stream's table has had, but for the one it is to get."""
        old, new = self.found_claim, self._new_claim
        if old is None or old.owner != new.owner:
            return ()
        tokens = (*old.former_tokens, old.rebuild_token)
        return tuple(t for t in tokens if t not in ("", new.rebuild_token))[-_FORMER_TOKENS:]

    def _use_key(self, key: tuple[str, ...]) -> None:
        """Reloads the table with its key. Debezium's comes only from the claim or the records."""
        if key == self._layout.key or self._new_claim.write_mode == WriteMode.APPEND:
            return
        self._layout, self._arranged = replace(self._layout, key=key), False
        earlier = self.loaded.claim
        self._table = self._sink.load(self._name, self._layout)
        if self._table is None or self._table.claim != earlier:
            raise CommitConflict(f"{self} was replaced by another worker")
