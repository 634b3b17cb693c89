"""Compares a topic's offsets at the source with those of its copy, and words the result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lakestream.metadata.log.rows import LogRow
from lakestream.mirror.partition import AFRESH
from lakestream.mirror.sql.logs import MirrorLog

_SAMPLES = 64

Copied = Sequence[tuple[LogRow, MirrorLog]]  # In partition order.


class SourceOffsets(NamedTuple):
    """Where each partition of a topic begins and ends at the source."""

    starts: tuple[int, ...]
    stable: tuple[int, ...]
    ends: tuple[int, ...]


@dataclass
class Growth:
    """When a topic's ends at the source were first seen, back to the oldest that the copy lacks."""

    ends: tuple[int, ...] = ()
    grew_at: float = 0
    _samples: list[tuple[float, tuple[int, ...]]] = field(default_factory=list)

    def see(self, ends: tuple[int, ...]) -> None:
        if ends != self.ends:
            self.ends, self.grew_at = ends, time.monotonic()
            if len(self._samples) >= _SAMPLES:
                del self._samples[1::2]
            self._samples.append((self.grew_at, ends))

    def lag(self, copied: Copied) -> tuple[int, int]:
        """The offsets that the copy lacks, and the seconds for which it has lacked the oldest."""
        while self._samples and not behind(self._samples[0][1], copied):
            del self._samples[0]
        seconds = time.monotonic() - self._samples[0][0] if self._samples else 0
        return behind(self.ends, copied), int(seconds)


def behind(ends: Sequence[int], copied: Copied) -> int:
    have = {partition: row.end_offset for partition, (row, _) in enumerate(copied)}
    return sum(max(end - have.get(partition, 0), 0) for partition, end in enumerate(ends))


def problem_of(copied: Copied) -> str:
    """What the processes that copy the topic's partitions have found wrong."""
    problems = [(p, state.problem) for p, (_, state) in enumerate(copied) if state.problem]
    if problems:
        others = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        return f"partition {problems[0][0]}{others}: {problems[0][1]}"
    if any(state.may_lack_tombstones for _, state in copied):
        return (
            "the copy fell behind by more than delete.retention.ms, so it may keep keys that the "
            f"source has deleted; raise that config at the source, and {AFRESH}"
        )
    return ""


def waits_for(offsets: SourceOffsets, growth: Growth, copied: Copied, quiet: float) -> str:
    """Says what keeps the topic's records from being final and all here, if anything does."""
    if time.monotonic() - growth.grew_at < quiet:
        return f"the source to stop growing for {quiet:g} s: stop its producers"
    for partition, (stable, end) in enumerate(zip(offsets.stable, offsets.ends, strict=True)):
        if stable < end:
            return (
                f"the transaction that is open at offset {stable} of partition {partition} to end"
            )
    if lag := behind(offsets.ends, copied):
        return f"the last {lag:,} offsets to be copied"
    if offsets.ends != tuple(row.end_offset for row, _ in copied):
        return "the source's partitions to match the copy's"
    return ""
