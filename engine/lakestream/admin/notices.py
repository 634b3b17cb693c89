"""Says what the safeguards hold back for each stream, and which tables take records badly."""

import time
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime

from msgspec.structs import replace

from lakestream.admin.safeguards import offsets_behind
from lakestream.admin.sql import expiring
from lakestream.api.catalog import Catalog
from lakestream.api.logs import Bounds
from lakestream.api.policy import TableRetention, retention_of
from lakestream.api.resolution import Resolution
from lakestream.api.safeguards import awaited_tables, intended_table, intended_tables
from lakestream.api.status import Notice, NoticeKind
from lakestream.api.streams import Stream
from lakestream.api.tables import tables_of
from lakestream.api.topics import TopicSettings
from lakestream.metadata.store import MetadataStore
from lakestream.tables import sql as table_rows
from lakestream.tables.misfits import Excess
from lakestream.tables.state import Progress

# Counting reads a stream's whole index, so counts are cached and their time is limited.
_COUNT_SECONDS = 30  # How long a count is used.
_COUNTING_SECONDS = 2  # About how long one call may spend on new counts.
_REVERT = "revert the edit to keep them"


class Notices:
    """Words the notices that a Stream's status and `lakestream status` show."""

    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata
        # By stream id and version: when it was counted, and the records that will go.
        self._counts: dict[tuple[str, int], tuple[float, int]] = {}

    async def of(
        self, catalog: Catalog, streams: Collection[Stream], bounds: Mapping[int, Bounds]
    ) -> dict[str, tuple[Notice, ...]]:
        """Returns the notices of each stream, by its id. `bounds` is by log id."""
        await self._count(catalog, [stream for stream in streams if stream.deferred], bounds)
        deferring = await self._metadata.read(table_rows.deferring)
        excesses = await self._metadata.read(table_rows.excesses, catalog)
        ends = {log_id: log.end for log_id, log in bounds.items()}
        return {
            stream.id: (
                *self._of_config(stream),
                *_of_tables(catalog, stream, deferring, excesses),
                *_of_holds(catalog, stream, ends),
                *_of_no_table(catalog, stream),
            )
            for stream in streams
        }

    async def _count(
        self, catalog: Catalog, streams: list[Stream], bounds: Mapping[int, Bounds]
    ) -> None:
        self._counts = {
            (id_, version): count
            for (id_, version), count in self._counts.items()
            if id_ in catalog.by_id and catalog.by_id[id_].version == version
        }

        def counted_at(stream: Stream) -> float:
            return self._counts.get((stream.id, stream.version), (-_COUNT_SECONDS, 0))[0]

        began = time.monotonic()
        for stream in sorted(streams, key=counted_at):
            now = time.monotonic()
            if now - counted_at(stream) < _COUNT_SECONDS or now - began > _COUNTING_SECONDS:
                return
            records = await self._metadata.read(expiring, stream, bounds)
            self._counts[stream.id, stream.version] = now, records

    def _of_config(self, stream: Stream) -> Iterator[Notice]:
        counted = self._counts.get((stream.id, stream.version))
        if stream.deferred is None or counted is None or not counted[1]:
            return
        names = ", ".join(stream.deferred.former)
        bound = "up to " if TopicSettings.of(stream.config).compact else ""
        yield Notice(
            NoticeKind.RECORDS_EXPIRING,
            f"at {_moment(stream.deferred.until_ms)} the edit of {names} deletes {bound}"
            f"{counted[1]:,} of the records that topic {stream.logical_name} has now; {_REVERT}",
        )


def _of_tables(
    catalog: Catalog,
    stream: Stream,
    deferring: Mapping[str, Progress],
    excesses: Mapping[str, list[Excess]],
) -> Iterator[Notice]:
    if not (stream.additional or stream.id in deferring or stream.id in excesses):
        return
    for key, policy_name, _, table in awaited_tables(catalog, stream) or tables_of(catalog, stream):
        if key in deferring:
            yield from (
                replace(n, policy_name=policy_name) for n in _of_table(table, deferring[key])
            )
        topic = (
            f"{stream.logical_name} in {table.full_name}" if policy_name else stream.logical_name
        )
        for excess in excesses.get(key, ()):
            yield Notice(excess.kind, excess.message(topic), policy_name)


def _of_table(table: Resolution, progress: Progress) -> Iterator[Notice]:
    if (deferred := progress.deferred) is None:
        return
    wanted, former = deferred.wanted, progress.retention or TableRetention()
    if retention_of(table.policy) != wanted:
        return  # Reverted, and no compactor has seen that yet.
    losses = []
    if wanted.row_retention_ms not in (None, former.row_retention_ms) and deferred.rows != 0:
        cutoff = _moment(deferred.until_ms - (wanted.row_retention_ms or 0))
        amount = "the" if deferred.rows is None else f"{deferred.rows:,}"
        losses.append(f"{amount} rows from before {cutoff}")
    if wanted.snapshot_retention_ms != former.snapshot_retention_ms:
        age = wanted.snapshot_retention_ms
        losses.append(f"the snapshots older than {'the default' if age is None else f'{age:,} ms'}")
    if wanted.max_snapshots not in (None, former.max_snapshots):
        losses.append(f"all but the newest {wanted.max_snapshots:,} snapshots")
    if losses and (progress.generation or progress.dead_letters):
        yield Notice(
            NoticeKind.TABLE_EXPIRING,
            f"at {_moment(deferred.until_ms)} the edit of table.retention deletes "
            f"{' and '.join(losses)} in {progress.table}; {_REVERT}",
        )


def _of_holds(catalog: Catalog, stream: Stream, ends: dict[int, int]) -> Iterator[Notice]:
    for hold in stream.holds:
        if all(each.full_name != hold.table for each in intended_tables(catalog, stream).values()):
            is_behind = offsets_behind(hold, stream, ends) != 0
            kept = "the records that it lacks" if is_behind else "new records"
            yield Notice(
                NoticeKind.TABLE_HELD,
                f"no policy gives table {hold.table} any more, so retention and key compaction "
                f"keep {kept} until {_moment(hold.until_ms)}; restore the policy, or declare "
                + (
                    f"{hold.policy_name} with enabled: false"
                    if hold.policy_name
                    else "the one that the stream is to have, such as one with enabled: false"
                ),
            )


def _of_no_table(catalog: Catalog, stream: Stream) -> Iterator[Notice]:
    """Says why the namespace's or the cluster's policy gives the stream no table."""
    confinement = stream.confinement
    if not (stream.internal_to or confinement) or intended_table(catalog, stream):
        return
    if stream.internal_to:
        yield Notice(NoticeKind.INTERNAL_TOPIC, f"internal to {stream.internal_to}, so no table")
    elif confinement and intended_table(catalog, replace(stream, confinement=None)):
        kept = f"in {confinement.place.split()[0]}" if confinement.place else "out of tables"
        yield Notice(
            NoticeKind.CONFINED,
            f"a policy that is gone kept topic {stream.logical_name} {kept}, so it gets no table "
            "elsewhere; a policy with streamRef gives it one",
        )


def _moment(ms: int) -> str:
    return datetime.fromtimestamp(max(ms, 0) / 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
