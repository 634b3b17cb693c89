"""Opens a stream's table and its dead-letter table, and gets them ready for a rebuild."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from lakestream.api.logs import Bounds
from lakestream.api.policy import TableIdentifier, WriteMode, retention_of
from lakestream.api.tables import tables_of
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.tables.delivery import dead_letters, rebuild, siblings
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.delivery.progress import ProgressTracker
from lakestream.tables.sink import Sink, TableUnusable
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.toolkit.claim import Claim
from lakestream.tables.toolkit.settings import EffectivePolicy


@dataclass
class StreamTables:
    """A stream's table and its dead-letter table, for one delivery attempt."""

    cluster_id: str
    catalog: CatalogCache
    tracker: ProgressTracker
    policy: EffectivePolicy
    sink: Sink

    def __post_init__(self) -> None:
        stream, policy, saved = self.tracker.stream, self.policy, self.tracker.progress
        self._stream, self._resolution = stream, self.tracker.table
        self._new_claim = Claim(
            cluster=self.cluster_id,
            namespace=stream.namespace,
            topic=stream.logical_name,
            generation="",
            stream_id=stream.id,
            rebuild_token=saved.rebuild_token,
            write_mode=policy.mode,
            key=policy.layout.key,
            adopted=False,
            zero_copy=bool(self._resolution.policy.zero_copy),
        )
        layout = policy.with_key(policy.layout.key or (saved.key if policy.debezium else ())).layout
        self.table = ClaimedTable(self.sink, self._resolution.table, layout, self._new_claim)
        self.dead_letters: ClaimedTable | None = None  # Until it is opened.

    async def open(self, bounds: Mapping[int, Bounds]) -> None:
        """Loads the table, and brings the progress into line with it."""
        tracker, table, saved = self.tracker, self.table, self.tracker.progress
        catalog = self.catalog.current
        twins = await siblings.twins_of(tracker.metadata, catalog, tracker.declared, saved)
        await run_in_own_thread(
            table.open, saved, self.policy, len(bounds), self._still_writes, twins
        )
        tracker.update(hold={})
        if table.claim and saved.rebuild_token in table.claim.former_tokens:
            # The dead letters go by the same token as the table.
            token = table.claim.rebuild_token
            self._new_claim = msgspec.structs.replace(self._new_claim, rebuild_token=token)
        if saved.inheriting:
            await self._own_dead_letters()
            tracker.update(inheriting=False)
        if table.claim is None:
            await self._start_afresh()
            return
        decision = table.decide(saved, self.policy, offsets=table.committed_offsets)
        if decision.action is rebuild.Action.REFUSE:
            raise TableUnusable(decision.reason)
        if table.claim.stream_id != self._stream.id and not saved.generation:
            # The start position was used up by an earlier topic; a recreated one goes in whole.
            tracker.update(origin={partition: log.start for partition, log in bounds.items()})
        tracker.update(
            generation=table.claim.generation,
            key=table.claim.key,
            offsets=dict(table.committed_offsets),
            superseded=None,
            rebuild_refused=False,
        )
        await self._count_expiring()

    def applied_policy(self) -> EffectivePolicy:
        """The policy, with what the table's claim settles."""
        claim, policy = self.table.claim, self.policy
        if claim is None:
            return policy
        policy = replace(
            policy.with_key(claim.key or policy.layout.key),
            adopted=bool(claim.adopted),
            refused_retypes=self.tracker.progress.refused_retypes,
        )
        if self.tracker.progress.pending and not policy.atomic:
            # Part of the block may be in the table already, so it is repeated under the same types.
            return replace(policy, columns=(), rewrites=False)
        return policy

    async def open_dead_letters(self, may_adopt: bool = True) -> ClaimedTable:
        """Loads the dead-letter table, once. It need not exist yet."""
        if self.dead_letters is None:
            name = dead_letters.table_name(self._resolution.table)
            layout = replace(self.policy.layout, key=(), partition_by=(), sort_by=())
            claim = msgspec.structs.replace(
                self._new_claim,
                dead_letters=True,
                write_mode=WriteMode.APPEND,
                key=(),
                zero_copy=False,
            )
            table = ClaimedTable(self.sink, name, layout, claim)
            policy = replace(self.policy, adopt=may_adopt and self.policy.adopt)
            saved, partitions = self.tracker.progress, len(self._stream.log_ids)
            await run_in_own_thread(table.open, saved, policy, partitions, self._still_writes, {})
            self.dead_letters = table
        return self.dead_letters

    async def _start_afresh(self) -> None:
        """Gets ready for the first commit to a table that is yet to be created or emptied."""
        tracker, table = self.tracker, self.table
        tracker.update(offsets={})
        letters = await self._own_dead_letters() if tracker.progress.rebuild_token else None
        if table.outdated:
            await self._confirm_rebuild(table)
        elif letters and letters.outdated and rebuild.guards_dead_letters(tracker.progress):
            await self._confirm_rebuild(letters)
        if letters and letters.outdated:
            await run_in_own_thread(letters.empty)  # A rebuild judges every record anew.
        if not table.outdated:
            tracker.update(superseded=None)
        if not tracker.progress.dead_letters:
            # There are no rows yet that a mistyped retention could delete.
            retention = retention_of(self._resolution.policy)
            self.policy = self.policy.with_retention(retention)
            tracker.update(retention=retention, deferred=None, first=dict(tracker.position))

    async def _confirm_rebuild(self, table: ClaimedTable) -> None:
        saved = self.tracker.progress
        decision = table.decide(saved, self.policy)
        if decision.tentative:
            assert table.found_claim is not None
            log = await self.tracker.log_facts(table.found_claim)
            decision = table.decide(saved, self.policy, log=log)
        refused = decision.action is not rebuild.Action.REBUILD
        self.tracker.update(rebuild_refused=refused)
        if refused:
            raise TableUnusable(decision.reason)

    async def _count_expiring(self) -> None:
        """Counts, once, the rows that a deferred edit of the retention will delete."""
        deferred = self.tracker.progress.deferred
        if deferred and deferred.rows is None and (age := deferred.wanted.row_retention_ms):
            cutoff_ms = max(deferred.until_ms - age, 0)
            rows = await run_in_own_thread(self.table.loaded.rows_before, cutoff_ms)
            self.tracker.update(deferred=msgspec.structs.replace(deferred, rows=rows))

    async def _own_dead_letters(self) -> ClaimedTable | None:
        """Opens the dead-letter table without adopting it. None if it is not this stream's."""
        with contextlib.suppress(TableUnusable):
            await self.open_dead_letters(may_adopt=False)
        return self.dead_letters

    def _still_writes(self, claim: Claim, name: TableIdentifier) -> bool:
        """Whether the stream that made this claim still writes the table of that name."""
        catalog, ours = self.catalog.current, self._resolution
        for other in catalog.streams.values():
            if (other.namespace, other.logical_name) != (claim.namespace, claim.topic):
                continue
            for *_, table in tables_of(catalog, other):
                # Two TableCatalogs may lead to one place, as all that use the built-in catalog do.
                place, our_place = ((r.catalog.type, r.connection) for r in (table, ours))
                is_near = table.catalog.name == ours.catalog.name or place == our_place
                letters = dead_letters.table_name(table.table)
                if is_near and name == (letters if claim.dead_letters else table.table):
                    return True
        return False
