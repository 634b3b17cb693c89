"""Leads a mirror: follows the source's topics, groups and schemas, promotes, and reports."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from lakestream.api.catalog import Draft
from lakestream.api.mirrors import Mirror, MirrorStatus, TopicState, TopicStatus, matches
from lakestream.api.safeguards import deletable_below, waits_for_table
from lakestream.api.streams import Stream
from lakestream.metadata import mirrors
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import trim
from lakestream.mirror import progress
from lakestream.mirror.groups import GroupCopier
from lakestream.mirror.metrics import StatusGauges
from lakestream.mirror.progress import Copied, Growth
from lakestream.mirror.schemas import SchemaCopier
from lakestream.mirror.services import Services
from lakestream.mirror.source.cluster import SourceCluster
from lakestream.mirror.source.errors import SourceError
from lakestream.mirror.sql import logs
from lakestream.mirror.survey import Seen, Surveyor
from lakestream.runtime.tasks import repeat, running

logger = logging.getLogger(__name__)

QUIET_SECONDS: float = 10  # For so long the source must stand still before a promotion.
_SURVEY_SECONDS, _GROUPS_SECONDS, _SCHEMAS_SECONDS, _REPORT_SECONDS = 2, 5, 20, 5
_NAMED_PROBLEMS = 3


class Leader:
    """Runs while this process holds the mirror's leader lease."""

    def __init__(
        self, services: Services, mirror: Mirror, lease: Lease, schemas: SchemaCopier
    ) -> None:
        self._services, self._mirror, self._lease, self._schemas = services, mirror, lease, schemas
        self._surveyor = Surveyor(services, SourceCluster(mirror, services.secrets))
        self._groups, self._gauges = GroupCopier(services, mirror, lease), StatusGauges(mirror.name)
        self._seen: dict[str, Seen] = {}
        self._growth: dict[str, Growth] = defaultdict(Growth)
        self._status: MirrorStatus | None = None
        self._reported: tuple[MirrorStatus | None, float] = None, 0

    async def run(self) -> None:
        name, period = f"mirror {self._mirror.name}", self._services.period
        try:
            async with running(
                repeat(f"copying the groups of {name}", period(_GROUPS_SECONDS), self._copy_groups),
                repeat(
                    f"copying the schemas of {name}", period(_SCHEMAS_SECONDS), self._copy_schemas
                ),
                repeat(f"reporting on {name}", period(1), self._report),
            ):
                await repeat(f"following the source of {name}", period(_SURVEY_SECONDS), self._step)
        finally:
            self._gauges.show(None)
            self._surveyor.source.close()
            self._groups.source.close()

    def _followed(self) -> dict[str, Stream]:
        """The streams being filled whose topic is still the same at the source."""
        copying = self._services.copying(self._mirror)
        return {n: copying[n] for n, seen in self._seen.items() if seen.is_same and n in copying}

    async def _copy_groups(self) -> None:
        await self._groups.copy(self._followed())

    async def _copy_schemas(self) -> None:
        if self._services.copying(self._mirror):
            await self._schemas.copy()

    async def _step(self) -> None:
        await self._services.catalog.refresh()
        mirror, had = self._services.latest(self._mirror), self._followed().keys()
        try:
            self._seen = await self._surveyor.survey(mirror)
        except SourceError as error:
            await self._note_outage(str(error))
            raise
        self._growth = defaultdict(Growth, {n: self._growth[n] for n in self._seen})
        for name, seen in self._seen.items():
            if seen.offsets:
                self._growth[name].see(seen.offsets.ends)
        if self._followed().keys() - had:
            await self._copy_groups()
            await self._copy_schemas()
        copied = await self._copied(self._seen)
        waits = await self._promote(mirror, copied)
        topics = [self._status_of(n, s, copied[n], waits.get(n)) for n, s in self._seen.items()]
        topics += (
            TopicStatus(name, TopicState.FAILED, message="promote names it, but it is not mirrored")
            for name in set(mirror.promote) - self._seen.keys()
            if "*" not in name
        )
        self._set_status(True, "", topics)
        await self._trim(copied)

    async def _note_outage(self, cause: str) -> None:
        """Keeps what was last known of each topic, by this process or by the one before it."""
        name, catalog = self._mirror.name, self._services.catalog.current
        last = self._status or (await self._services.metadata.read(mirrors.statuses, [name]))[name]
        copied, topics = await self._copied(self._seen), []
        for topic in last.topics:
            if topic.state == TopicState.PROMOTING:
                topic = replace(topic, message="waiting for the source to answer")
            stream = catalog.topics.get(topic.name)
            if stream and stream.is_mirroring and copied.get(topic.name):
                lag, seconds = self._growth[topic.name].lag(copied[topic.name])
                topic = replace(topic, lag=lag, lag_seconds=seconds)
            topics.append(topic)
        self._surveyor.cluster_id = self._surveyor.cluster_id or last.source_cluster_id
        self._set_status(False, cause, topics)

    def _set_status(self, reachable: bool, message: str, topics: list[TopicStatus]) -> None:
        by_name = tuple(sorted(topics, key=lambda topic: topic.name))
        self._status = MirrorStatus(True, reachable, message, self._surveyor.cluster_id, by_name)

    async def _copied(self, found: Mapping[str, Seen]) -> dict[str, Copied]:
        ids = {name: seen.stream.log_ids if seen.stream else () for name, seen in found.items()}
        every = [log_id for log_ids in ids.values() for log_id in log_ids]
        rows = await self._services.metadata.read(logs.load, every)
        return {name: [rows[i] for i in log_ids if i in rows] for name, log_ids in ids.items()}

    def _waits_for(self, name: str, seen: Seen, copied: Copied) -> str:
        if seen.problem or progress.problem_of(copied) or seen.offsets is None:
            return "its problem to be solved"
        self._growth[name].see(seen.offsets.ends)
        return progress.waits_for(seen.offsets, self._growth[name], copied, QUIET_SECONDS)

    async def _promote(self, mirror: Mirror, copied: dict[str, Copied]) -> dict[str, str]:
        """Promotes the topics that are ready, and says for what each of the others waits."""
        asked = [name for name in self._followed() if matches(mirror.promote, name)]
        waits = {name: self._waits_for(name, self._seen[name], copied[name]) for name in asked}

        def ready() -> list[str]:
            return [name for name in asked if not waits[name]]

        if ready():
            waits |= await self._groups.finish(self._followed(), ready(), QUIET_SECONDS)
        if ready():
            await self._schemas.copy()
            for name in ready():
                if problem := self._schemas.failure or self._schemas.conflict_of(name):
                    waits[name] = f"its schemas: {problem}"
        if not ready():
            return waits
        # All that took time, in which the source may have changed.
        again = await self._surveyor.survey(mirror, ready())
        self._seen |= again
        copied |= await self._copied(again)
        waits |= {name: self._waits_for(name, seen, copied[name]) for name, seen in again.items()}
        streams = [stream for name in ready() if (stream := again[name].stream)]
        for stream in await self._services.catalog.edit(partial(_promoted, mirror, streams)):
            logger.info("Mirror %s has promoted topic %s", mirror.name, stream.topic)
            self._seen[stream.topic or ""].stream = self._services.catalog.current.by_id[stream.id]
        return waits

    def _status_of(self, name: str, seen: Seen, copied: Copied, wait: str | None) -> TopicStatus:
        stream, missed = seen.stream, sum(state.missed for _, state in copied)
        count = len(stream.log_ids if stream else seen.source.leaders)
        status = TopicStatus(name, TopicState.MIRRORING, count, missed=missed)
        if seen.conflict:
            return replace(status, state=TopicState.CONFLICT, message=seen.conflict)
        if stream and stream.origin and seen.is_promoted:
            # A producer that was left behind may have had the source create the topic again.
            at_promotion = dict(enumerate(stream.origin.ends if seen.is_same else ()))
            ends = enumerate(self._growth[name].ends)
            grown = sum(max(end - at_promotion.get(p, 0), 0) for p, end in ends)
            message = grown and (
                f"the source has grown by {grown:,} offsets since the promotion, and those are not "
                "copied: some producer still writes there"
            )
            promoted = replace(status, state=TopicState.PROMOTED, grown_after_promotion=grown)
            return replace(promoted, message=message or "")
        if stream:
            lag, seconds = self._growth[name].lag(copied)
            status = replace(status, lag=lag, lag_seconds=seconds)
        if problem := seen.problem or progress.problem_of(copied):
            return replace(status, state=TopicState.FAILED, message=problem)
        notes = [f"waiting for {wait}"] if wait else []
        if missed:
            notes.append(
                f"the source's retention deleted {missed:,} offsets before they were copied"
            )
        if seen.dropped_configs:
            notes.append(f"these configs are not copied: {', '.join(seen.dropped_configs)[:500]}")
        state = TopicState.MIRRORING if wait is None else TopicState.PROMOTING
        return replace(
            status, state=state if stream else TopicState.PENDING, message="; ".join(notes)
        )

    async def _trim(self, copied: dict[str, Copied]) -> None:
        """Hides what the source has deleted, once the table has it. GC then erases it."""
        catalog = self._services.catalog.current
        for name, stream in self._followed().items():
            offsets = self._seen[name].offsets
            if catalog.settings.gc_paused or not (offsets and stream.expires_with_source):
                continue
            for_table = waits_for_table(catalog, stream)
            hide = partial(trim.trim, erase=False, for_table=for_table, lease=self._lease)
            for start, (row, state) in zip(offsets.starts, copied[name], strict=False):
                start = min(start, deletable_below(catalog, stream, row.id, row.bounds))
                if start > row.start_offset and not state.problem:
                    await self._services.metadata.write(hide, row.id, start, watermark=False)

    async def _report(self) -> None:
        if self._status is None:
            return
        status = replace(
            self._status,
            groups=self._groups.count,
            groups_message=_summary(self._groups.problems),
            schemas=self._schemas.count,
            schemas_message=_summary(self._schemas.problems),
        )
        self._gauges.show(status)
        last, at = self._reported
        if status != last or time.monotonic() - at > _REPORT_SECONDS:
            write = self._services.metadata.write
            await write(mirrors.report, self._lease, self._mirror.name, status, watermark=False)
            self._reported = status, time.monotonic()


def _promoted(mirror: Mirror, streams: list[Stream], draft: Draft) -> list[Stream]:
    """Promotes those of the streams that are as they were checked, under the same mirror."""
    if draft.mirrors.get(mirror.name) != mirror:
        return []
    return [
        draft.update_stream(stream, origin=replace(stream.origin, copying=False, promoted=True))
        for stream in streams
        if stream.origin and draft.by_id.get(stream.id) == stream
    ]


def _summary(problems: list[str]) -> str:
    more = [f"and {len(problems) - _NAMED_PROBLEMS} more"] if problems[_NAMED_PROBLEMS:] else []
    return "; ".join([*problems[:_NAMED_PROBLEMS], *more])
