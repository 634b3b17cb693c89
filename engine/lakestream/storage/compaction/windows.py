"""Cuts ranges of many logs into windows, each of which a compactor can hold in memory."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lakestream.api.units import KIB
from lakestream.metadata.log import compaction
from lakestream.metadata.log.compaction import Head, Packed
from lakestream.metadata.log.ranges import Ranges
from lakestream.metadata.store import MetadataStore

_ENTRY_COST = 2 * KIB  # About the memory that an entry takes beside its bytes.
_INLINE_COPIES = 3  # PostgreSQL sends the bytes as hex, and both are held while they are decoded.
_MAX_HEADS = 100_000
_MIN_HEADS_PER_LOG = 8
_MAX_DIVISOR = 256


@dataclass
class Windows:
    """Makes windows of `max_bytes`, or less after a failure: a large one may always time out."""

    metadata: MetadataStore
    max_bytes: int
    _divisor: int = field(default=1, init=False)

    def shrink(self) -> None:
        self._divisor = min(self._divisor * 4, _MAX_DIVISOR)

    async def by_time(
        self, ranges: Ranges, may_stay_after: float = math.inf
    ) -> AsyncIterator[tuple[Ranges, bool]]:
        """Yields each window, and whether it is the last.

        Every log is cut at the same append time, so that a WAL object is read once for all of its
        logs. What is left after a full window stays, if it was all appended after `may_stay_after`.
        """
        left = dict(ranges)
        while left:
            each = max(_MAX_HEADS // len(left), _MIN_HEADS_PER_LOG)
            heads = await self.metadata.read(compaction.heads, left, each)
            counts = Counter(head.log_id for head in heads)
            cut_short = {log_id for log_id, count in counts.items() if count == each}
            done = 0
            while done < len(heads):
                stop, full = self._fill(heads, done)
                if done and not full and (cut_short or heads[done].append_time > may_stay_after):
                    break
                ends = {head.log_id: head.end for head in heads[done:stop]}
                window = {log_id: (left[log_id][0], end) for log_id, end in ends.items()}
                yield window, stop == len(heads) and not cut_short
                self._divisor = max(self._divisor // 2, 1)
                left |= {log_id: (end, left[log_id][1]) for log_id, end in ends.items()}
                done = stop
            if not cut_short:
                return
            left = {i: left[i] for i in cut_short | {head.log_id for head in heads[done:]}}

    def by_log(self, packed: Mapping[int, Packed]) -> Iterator[Ranges]:
        """Groups logs to fit a window whole. Neighbours stay together, as they are in the packs."""
        group: dict[int, tuple[int, int]] = {}
        total = 0
        for log_id, each in sorted(packed.items()):
            cost = each.size + each.entries * _ENTRY_COST
            if group and total + cost > self._room:
                yield group
                group, total = {}, 0
            group[log_id] = each.start, each.end
            total += cost
        if group:
            yield group

    @property
    def _room(self) -> int:
        return math.ceil(self.max_bytes / self._divisor)

    def _fill(self, heads: Sequence[Head], first: int) -> tuple[int, bool]:
        """Where the window that begins at `first` stops, and whether it is full."""
        stop, room = first, self._room
        while stop < len(heads) and room > 0:
            head = heads[stop]
            room -= head.size * (_INLINE_COPIES if head.inline else 1) + _ENTRY_COST
            stop += 1
        return stop, room <= 0
