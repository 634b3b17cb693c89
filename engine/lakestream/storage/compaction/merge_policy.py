"""Chooses which small compacted objects to merge.

No input of a merge makes up more than two thirds of it, so the object that holds a byte grows by
half each time, and the byte is rewritten only a logarithmic number of times.
"""

from collections.abc import Iterator, Sequence

from lakestream.api.logs import IndexEntry
from lakestream.api.topics import TopicSettings
from lakestream.api.units import INT64_MAX
from lakestream.storage.options import EngineOptions

# An object goes only once all of it has expired, so it may span only this share of the retention.
_RETENTION_SHARE = 8
# Objects that each have this share of the merged size are not worth uploading again, part by part.
_LARGE_SHARE = 8


def merges(
    entries: Sequence[IndexEntry], settings: TopicSettings, options: EngineOptions
) -> Iterator[Sequence[IndexEntry]]:
    """Yields the runs of neighbours to merge, among the Parquet entries of one log."""
    plain_sizes = [sum(group.plain_size for group in entry.groups) for entry in entries]
    return (entries[run] for run in runs_to_merge(entries, plain_sizes, settings, options))


def runs_to_merge(
    entries: Sequence[IndexEntry],
    plain_sizes: Sequence[int],
    settings: TopicSettings,
    options: EngineOptions,
) -> Iterator[slice]:
    """`merges` for entries whose row groups were not read."""

    def share(retention: int) -> int:
        return retention // _RETENTION_SHARE if settings.delete and retention >= 0 else INT64_MAX

    max_size, max_span = share(settings.retention_bytes), share(settings.retention_ms)
    first = 0
    while first < len(entries):
        end, size, plain = first, 0, 0
        while end < len(entries):
            size, plain = size + entries[end].size, plain + plain_sizes[end]
            span = entries[end].append_time - entries[first].first_append_time
            if plain > options.merged_bytes or size > max_size or span > max_span:
                break
            end += 1
        run = plain_sizes[first:end]
        # Small objects before a much larger one are merged among themselves.
        while run and 3 * max(run) > 2 * sum(run) and (largest := run.index(max(run))):
            run, end = run[:largest], first + largest
        # A run that the next object does not fit into will never grow.
        enough = len(run) >= (2 if end < len(entries) else options.merge_files)
        worthwhile = enough and min(run) < options.merged_bytes // _LARGE_SHARE
        if worthwhile and 3 * max(run) <= 2 * sum(run):
            yield slice(first, end)
            first = end
        else:
            first += 1
