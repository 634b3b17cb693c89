"""Whether a rebuild would lose rows, because the log cannot give them back."""

from collections.abc import Mapping

from lakestream.api.logs import Bounds
from lakestream.api.policy import StartPosition, WriteMode
from lakestream.api.streams import Stream
from lakestream.metadata.log import index
from lakestream.storage.engine import Engine
from lakestream.tables.sql import Progress
from lakestream.tables.toolkit.claim import Claim
from lakestream.tables.toolkit.columns import KEY

_NAMED_PARTITIONS = 5


async def missing_rows(
    engine: Engine,
    stream: Stream,
    claim: Claim,
    progress: Progress,
    bounds: Mapping[int, Bounds],
    adopts: bool,
) -> str:
    """What the table of `claim` holds and the rebuild of `progress` would not; "" for nothing."""
    if claim.provisional:
        return ""
    if adopts if claim.adopted is None else claim.adopted:
        return "it was adopted, and the log never had the rows of its other writers"
    if claim.stream_id != stream.id:
        return f"it has rows of an earlier topic {stream.logical_name}, which was deleted"
    known = progress.superseded or Progress("", "")
    described = claim.dead_letters or known.generation == claim.generation
    # A start that comes with the token is meant to pass over rows. An older one may not be.
    rule = progress.start_rule
    moved = rule == (known.declared_rule or known.start_rule) and (
        rule != known.start_rule or rule.startswith(StartPosition.LATEST)
    )
    gaps = []
    for partition, log in bounds.items():
        first = known.first.get(partition, 0) if described else 0
        held = (known.offsets or known.origin).get(partition, 0) if described else log.end
        refilled = max(log.start, progress.origin.get(partition, 0) if moved else 0)
        if first < min(refilled, held):
            gaps.append(f"offsets {first} to {min(refilled, held) - 1} of partition {partition}")
        # Such a table has only the last record of each record key, which key compaction keeps.
        elif first < held and (claim.write_mode, claim.key) != (WriteMode.UPSERT, (KEY,)):
            log_id = stream.log_ids[partition]
            start, records = await engine.metadata.read(index.count_from, log_id, first)
            if (lost := log.end - min(start, first) - records) > 0:
                gaps.append(f"{lost} of offsets {first} to {held - 1} of partition {partition}")
    if not gaps:
        return ""
    if (more := len(gaps) - _NAMED_PARTITIONS) > 0:
        gaps[_NAMED_PARTITIONS:] = [f"offsets of {more} more partitions"]
    skips = moved and any(progress.origin.get(p, 0) > log.start for p, log in bounds.items())
    source = f"startPosition {rule.split()[0]} passes over" if skips else "the log no longer has"
    return f"{source} {', '.join(gaps)}"
