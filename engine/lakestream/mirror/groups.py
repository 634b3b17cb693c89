"""Keeps the offsets of a source's groups up to date here, in the topics that are mirrored."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from lakestream.api.errors import InvalidArgument
from lakestream.api.mirrors import Mirror
from lakestream.api.streams import Stream
from lakestream.groups.classic import is_name
from lakestream.groups.offsets import Committed
from lakestream.metadata.cluster.leases import Lease
from lakestream.mirror.services import Services
from lakestream.mirror.source import groups as source_groups
from lakestream.mirror.source.cluster import SourceCluster
from lakestream.mirror.source.connection import Connection
from lakestream.mirror.source.errors import SourceError
from lakestream.mirror.sql import groups
from lakestream.mirror.sql.groups import Use
from lakestream.runtime.tasks import map_bounded

_AT_ONCE = 8
_REFRESH_SECONDS = 60  # An idle group's offsets are compared again, or they would expire.
_TRIED = "group {}, whose offsets here are not the source's: delete them here, or exclude the group"


@dataclass
class _Group:
    """What was last read of one group, by topic and log id."""

    offsets: dict[str, dict[int, Committed]] = field(default_factory=dict)
    stored_at: float = -math.inf
    moved_at: dict[str, float] = field(default_factory=dict)
    left: dict[str, Use] = field(default_factory=dict)  # The topics in which it is in use here.
    diverged: set[str] = field(default_factory=set)  # Those in which the source has moved since.


class GroupCopier:
    """Copies in passes, one at a time. `problems` and `count` are of the last."""

    def __init__(self, services: Services, mirror: Mirror, lease: Lease) -> None:
        self.source = SourceCluster(mirror, services.secrets)
        self.problems: list[str] = []
        self.count = 0
        self._services, self._mirror, self._lease = services, mirror, lease
        self._groups: dict[str, _Group] = {}
        self._turn = asyncio.Lock()

    async def copy(self, streams: dict[str, Stream]) -> None:
        async with self._turn:
            await self._pass(streams, ())

    async def finish(
        self, streams: dict[str, Stream], topics: Collection[str], quiet: float
    ) -> dict[str, str]:
        """Copies the final offsets in these topics, and says for what each must still wait."""
        async with self._turn:
            waits = await self._pass(streams, topics)
        for name, group in sorted(self._groups.items()):
            for topic, moved_at in group.moved_at.items():
                if topic in topics and time.monotonic() - moved_at < quiet:
                    waits.setdefault(topic, f"group {name} to stop committing at the source")
        return waits

    async def _pass(self, streams: dict[str, Stream], final: Collection[str]) -> dict[str, str]:
        selection, waits = self._services.latest(self._mirror).groups, dict[str, str]()
        found: dict[str, Connection] = {}
        problems: list[str] = []
        if selection.include and streams:
            try:
                brokers = (await self.source.layout(())).brokers
                found, problems = await source_groups.list_groups(
                    self.source, brokers, lambda name: selection.has(name) and is_name(name)
                )
            except SourceError as error:
                problems = [str(error)]
        if problems:
            waits = dict.fromkeys(final, f"the groups' offsets: {problems[0]}")
        else:
            self._groups = {name: group for name, group in self._groups.items() if name in found}

        async def copy(name: str) -> None:
            try:
                for topic, why in (await self._copy(name, found[name], streams, final)).items():
                    waits.setdefault(topic, why)
            except (SourceError, InvalidArgument) as error:
                problems.append(str(error))
                # Unless the group could be read, it may have offsets in any topic.
                held = self._groups[name].offsets if isinstance(error, InvalidArgument) else final
                for topic in set(held) & set(final):
                    waits.setdefault(topic, f"the offsets of group {name}: {error}")

        await map_bounded(sorted(found), copy, _AT_ONCE)
        problems += (
            f"group {name} has joined or committed here, so its offsets in {topic} are no longer "
            "copied, and yet they move at the source; stop it here and delete them to go on"
            for name, group in self._groups.items()
            for topic in sorted(group.diverged & streams.keys())
        )
        self.problems = sorted(set(problems))
        self.count = sum(bool(group.offsets.keys() - group.left) for group in self._groups.values())
        return waits

    async def _copy(
        self, name: str, coordinator: Connection, streams: dict[str, Stream], final: Collection[str]
    ) -> dict[str, str]:
        # Members first: the offsets that are read after the last has left are the final ones.
        in_use = await source_groups.topics_in_use(coordinator, name) if final else set()
        committed, unsettled = await source_groups.offsets_of(coordinator, name)
        offsets: dict[str, dict[int, Committed]] = defaultdict(dict)
        for (topic, index), each in committed.items():
            if topic in streams and 0 <= index < len(streams[topic].log_ids):
                offsets[topic][streams[topic].log_ids[index]] = each
        group, now = self._groups.setdefault(name, _Group()), time.monotonic()
        changed = {topic for topic in offsets if offsets[topic] != group.offsets.get(topic)}
        moved = changed & group.offsets.keys()
        group.moved_at |= dict.fromkeys(moved, now)
        group.offsets = dict(offsets)
        is_stale = now - group.stored_at > _REFRESH_SECONDS
        if due := {t for t in offsets if is_stale or t in changed or t in final or t in group.left}:
            topics = {t: groups.TopicOffsets(streams[t].log_ids, offsets[t]) for t in due}
            stored_at, group.stored_at = group.stored_at, -math.inf  # In case it fails.
            group.left = await self._services.metadata.write(
                groups.store, self._lease, name, self._mirror.namespace, topics, watermark=False
            )
            group.stored_at = now if is_stale else stored_at
            group.diverged = (group.diverged | moved) & group.left.keys()
        reading = offsets.keys() if in_use is None else in_use
        # What a trial run has left here would make the real group repeat records, or skip some.
        waits = {
            topic: _TRIED.format(name)
            for topic, use in group.left.items()
            if use is Use.BEHIND or (use is Use.COMMITTED and topic in group.diverged)
        }
        waits |= dict.fromkeys(unsettled, f"the offsets of group {name} to settle at the source")
        waits |= dict.fromkeys(reading, f"the members of group {name} to stop at the source")
        return {topic: why for topic, why in waits.items() if topic in final}
