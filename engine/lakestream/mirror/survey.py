"""Looks at a source's topics, and makes the catalog follow them."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from lakestream.api.catalog import Catalog, Draft
from lakestream.api.errors import InvalidArgument
from lakestream.api.mirrors import Mirror
from lakestream.api.streams import Stream
from lakestream.api.topics import is_topic_name
from lakestream.kafka.wire.errors import Code
from lakestream.metadata.log import rows as logs
from lakestream.metadata.mirrors import has_own_records
from lakestream.mirror import topics
from lakestream.mirror.progress import SourceOffsets
from lakestream.mirror.services import Services
from lakestream.mirror.source.cluster import EARLIEST, LATEST, SourceCluster, SourceTopic
from lakestream.mirror.source.errors import SourceError, topic_problem

_CONFIG_SECONDS = 20
_GONE = SourceTopic("", (), topic_problem(Code.UNKNOWN_TOPIC_OR_PARTITION, ""))


@dataclass
class Seen:
    """What one survey found of one topic."""

    source: SourceTopic
    stream: Stream | None = None  # Set if it is the mirror's: being copied, or promoted.
    is_same: bool = False  # The source's topic is the one that the stream is a copy of.
    conflict: str = ""
    problem: str = ""
    dropped_configs: tuple[str, ...] = ()
    offsets: SourceOffsets | None = None

    @property
    def is_promoted(self) -> bool:
        return bool(self.stream and self.stream.origin and self.stream.origin.promoted)


@dataclass
class Surveyor:
    """Surveys one mirror's source. It raises `SourceError` only if no broker answers."""

    services: Services
    source: SourceCluster
    cluster_id: str = ""
    # By topic: its id, when it was asked about, and its configs or why they are not known.
    _configs: dict[str, tuple[str, float, topics.Translated | str]] = field(default_factory=dict)

    async def survey(self, mirror: Mirror, only: Collection[str] | None = None) -> dict[str, Seen]:
        """With `only`, it looks at just these topics, and asks for their configs anew."""
        found = await self._topics(mirror, only)
        catalog = self.services.catalog.current
        await self._classify(mirror, catalog, found)
        followed = {
            name: seen
            for name, seen in found.items()
            if not (seen.conflict or seen.problem) and (not seen.stream or seen.stream.is_mirroring)
        }
        await self._read_configs(followed, anew=only is not None)
        await self._follow(mirror, catalog, {n: s for n, s in followed.items() if not s.problem})
        await self._read_offsets({n: s for n, s in found.items() if s.is_same or s.is_promoted})
        if only is None:
            self._configs = {name: each for name, each in self._configs.items() if name in found}
        return found

    async def _topics(self, mirror: Mirror, only: Collection[str] | None) -> dict[str, Seen]:
        layout = await self.source.layout(only)
        if layout.cluster_id == self.services.cluster_id:
            raise SourceError("the source is this cluster itself")
        self.cluster_id, listed = layout.cluster_id, layout.topics
        if only is not None:
            return {name: Seen(listed.get(name, _GONE)) for name in only}
        local = self.services.catalog.current.topics.items()
        names = {name for name, stream in local if self._is_own(mirror, stream)}
        named = (name for name in mirror.topics.include if is_topic_name(name))
        names.update(filter(mirror.copies, (*listed, *named)))
        # A listing leaves out what the user may not see. Asked by name, the source says so.
        if unlisted := names - listed.keys():
            listed |= (await self.source.layout(unlisted)).topics
        return {name: Seen(listed.get(name, _GONE)) for name in sorted(names)}

    def _is_own(self, mirror: Mirror, stream: Stream) -> bool:
        if (origin := stream.origin) is None:
            return False
        if origin.promoted and origin.cluster_id == self.cluster_id:
            return mirror.copies(stream.topic or "")
        return origin.copying and origin.mirror == mirror.name

    async def _classify(self, mirror: Mirror, catalog: Catalog, found: dict[str, Seen]) -> None:
        others = {}
        for name, seen in found.items():
            stream, seen.problem = catalog.topics.get(name), seen.source.problem
            if stream and self._is_own(mirror, stream):
                seen.stream = stream
                seen.problem = topics.mismatch(stream, self.cluster_id, seen.source)
                seen.is_same = not seen.problem
            elif stream and not seen.problem:
                others[name] = stream
        log_ids = [log_id for stream in others.values() for log_id in stream.log_ids]
        rows = await self.services.metadata.read(logs.load, log_ids) if others else {}
        for name, stream in others.items():
            written = has_own_records(stream, [rows[i] for i in stream.log_ids if i in rows])
            source = found[name].source
            found[name].conflict = topics.conflict(mirror, stream, self.cluster_id, source, written)

    async def _read_configs(self, found: dict[str, Seen], anew: bool) -> None:
        now, lifetime = time.monotonic(), self.services.period(_CONFIG_SECONDS)

        def is_known(name: str) -> bool:
            topic_id, asked_at, config = self._configs.get(name, ("", 0, ""))
            is_fresh = not anew and now - asked_at < lifetime and not isinstance(config, str)
            return is_fresh and topic_id == found[name].source.id

        asked = [name for name in found if not is_known(name)]
        answers = await self.source.configs(asked)
        for name in asked:
            answer = answers.get(name, "the source does not describe its configs")
            config = answer if isinstance(answer, str) else topics.translate(answer)
            self._configs[name] = found[name].source.id, now, config
        for name, seen in found.items():
            if isinstance(config := self._configs[name][2], str):
                seen.problem = config
            else:
                seen.dropped_configs = config.dropped

    async def _follow(self, mirror: Mirror, base: Catalog, found: dict[str, Seen]) -> None:
        def edit(draft: Draft) -> dict[str, str]:
            refusals = {}
            for name, seen in found.items() if draft.mirrors.get(mirror.name) == mirror else ():
                config = self._configs[name][2]
                assert isinstance(config, topics.Translated)
                try:
                    if draft.topics.get(name) == base.topics.get(name):  # Or the next survey will.
                        topics.follow(draft, mirror, self.cluster_id, name, seen.source, config)
                except InvalidArgument as error:
                    refusals[name] = str(error)
            return refusals

        refusals = edit(trial := Draft(base))
        if trial.changes:
            refusals = await self.services.catalog.edit(edit)
        streams = self.services.copying(mirror)
        for name, seen in found.items():
            seen.stream, seen.problem = streams.get(name), refusals.get(name, "")
            seen.is_same = bool(
                seen.stream and not topics.mismatch(seen.stream, self.cluster_id, seen.source)
            )

    async def _read_offsets(self, found: dict[str, Seen]) -> None:
        leaders = {
            (name, index): leader
            for name, seen in found.items()
            for index, leader in enumerate(seen.source.leaders)
        }
        # The stable offsets before the ends, so that the two are equal only if nothing was open.
        answers = [
            await self.source.offsets(leaders, EARLIEST),
            await self.source.offsets(leaders, LATEST, committed=True),
            await self.source.offsets(leaders, LATEST),
        ]
        for name, seen in found.items():
            indexes = range(len(seen.source.leaders))
            rows = [[answer[name, index] for index in indexes] for answer in answers]
            unknown = ((p, each) for row in rows for p, each in enumerate(row) if type(each) is str)
            if first := next(unknown, None):
                seen.problem = seen.problem or "partition {}: {}".format(*first)
            else:
                seen.offsets = SourceOffsets(*(tuple(map(int, row)) for row in rows))
