"""Decides which files a zero-copy table takes, swaps, merges and lets go. No I/O."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lakestream.api.logs import Bounds, IndexEntry
from lakestream.api.pins import Pin, PinnedLog
from lakestream.api.topics import TopicSettings
from lakestream.storage.compaction.merge_policy import runs_to_merge
from lakestream.storage.options import EngineOptions

MAX_FILES = 1000  # That one commit adds.


class Intake(NamedTuple):
    """What a table takes next from one log."""

    entries: Sequence[IndexEntry]
    start: int  # The first entry may also have records below it, which the table must not get.
    end: int  # The table's offset afterwards.
    missed: range  # The offsets that were deleted from the log before the table had them.


def by_log(pins: Iterable[Pin]) -> dict[int, PinnedLog]:
    found: dict[int, list[Pin]] = defaultdict(list)
    for pin in pins:
        found[pin.entry.log_id].append(pin)
    return {log_id: PinnedLog(each) for log_id, each in found.items()}


def intake(position: int, log: Bounds, entries: Sequence[IndexEntry], most: int) -> Intake:
    """Takes up to `most` of the Parquet entries, which must have been read after the bounds."""
    start = max(position, log.start)
    ahead = [entry for entry in entries if entry.end > start]
    taken = ahead[:most]
    end = taken[-1].end if taken else start
    if len(taken) == len(ahead):
        end = max(end, log.compacted)  # Aborted transactions leave offsets that no file has.
    return Intake(taken, start, end, range(position, start))


def merged_in_index(
    entries: Iterable[IndexEntry], log: PinnedLog
) -> Iterator[tuple[IndexEntry, list[Pin]]]:
    """Yields each entry that a merge has made of the table's files, with those files."""
    for entry in entries:
        if (held := log.holding(entry)) and held[0].key != entry.key:
            yield entry, held


def own_merges(
    pinned: Mapping[int, PinnedLog],
    indexed: Mapping[int, Sequence[IndexEntry]],
    row_retention_ms: int | None,
    options: EngineOptions,
) -> Iterator[Sequence[Pin]]:
    """Yields the runs to merge among the files that the topic does not share."""
    settings = TopicSettings.of({"retention.ms": str(row_retention_ms or -1)})
    for log_id, log in pinned.items():
        held = {pin.key for entry in indexed.get(log_id, ()) for pin in log.holding(entry)}
        for own in _between(log.pins, held):
            entries, sizes = [pin.entry for pin in own], [pin.plain_size for pin in own]
            yield from (own[run] for run in runs_to_merge(entries, sizes, settings, options))


def _between(pins: Iterable[Pin], keys: Container[str]) -> list[list[Pin]]:
    """The stretches of neighbours that have none of the keys."""
    stretches = itertools.groupby(pins, lambda pin: pin.key in keys)
    return [list(stretch) for is_named, stretch in stretches if not is_named]
