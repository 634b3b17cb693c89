"""Whether a rebuild would lose rows, because the log cannot give them back."""

from collections.abc import Mapping

from lakestream.api.claims import Claim
from lakestream.api.logs import Bounds
from lakestream.api.policy import WriteMode
from lakestream.api.streams import Stream
from lakestream.metadata import index
from lakestream.metadata.materializations import Progress
from lakestream.storage.engine import Engine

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
    # LATEST was set for the table's beginning. For its rebuild it means a later offset.
    moved = known.start_rule == progress.start_rule and known.start_rule.startswith("LATEST")
    gaps = []
    for partition, log in bounds.items():
        first = known.first.get(partition, 0) if described else 0
        held = (known.offsets or known.origin).get(partition, 0) if described else log.end
        refilled = max(log.start, progress.origin.get(partition, 0) if moved else 0)
        if first < min(refilled, held):
            gaps.append(f"offsets {first} to {min(refilled, held) - 1} of partition {partition}")
        # An upsert table has only each key's last record, which key compaction keeps.
        elif first < held and claim.write_mode != WriteMode.UPSERT:
            log_id = stream.log_ids[partition]
            start, records = await engine.metadata.read(index.count_from, log_id, first)
            if (lost := log.end - min(start, first) - records) > 0:
                gaps.append(f"{lost} of offsets {first} to {held - 1} of partition {partition}")
    if not gaps:
        return ""
    if (more := len(gaps) - _NAMED_PARTITIONS) > 0:
        gaps[_NAMED_PARTITIONS:] = [f"offsets of {more} more partitions"]
    source = "startPosition LATEST passes over" if moved else "the log no longer has"
    return f"{source} {', '.join(gaps)}"
