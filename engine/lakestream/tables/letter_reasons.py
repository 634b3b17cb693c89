"""Counts the rows of a stream's dead-letter table by reason, for `lakestream dead-letters list`."""

from collections.abc import Iterable

import pyarrow as pa
from msgspec.structs import replace

from lakestream.api.errors import InvalidArgument, StoreUnavailable
from lakestream.api.overview import DeadLetterReason, DeadLetters
from lakestream.api.resolution import Resolution
from lakestream.api.streams import Stream
from lakestream.tables.delivery.dead_letters import REASON, cannot_read_back, table_name
from lakestream.tables.misfits import generalized
from lakestream.tables.sink import Layout, Sink
from lakestream.tables.sinks.pool import SinkPool, capabilities_of
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.toolkit.claim import read_claim
from lakestream.tables.toolkit.columns import OFFSET, PARTITION

MAX_REASONS = 1000
_OTHERS = "other reasons"


async def dead_letters_of(sinks: SinkPool, stream: Stream, table: Resolution) -> DeadLetters:
    name = table_name(table.table)
    full_name = replace(table, table=name).full_name
    if not (await capabilities_of(table.catalog.type)).rewrites:
        raise InvalidArgument(cannot_read_back(table))

    def read(sink: Sink) -> list[DeadLetterReason]:
        found = sink.load(name, Layout())
        claim = read_claim(found.claim) if found else None
        if (
            not found
            or not claim
            or claim.owner[1:] != (stream.namespace, stream.logical_name, True)
        ):
            return []
        return by_reason(found.scan([PARTITION, OFFSET, REASON]))

    try:
        async with sinks.using(table.catalog, table.policy.connection_overrides) as sink:
            reasons = await run_in_own_thread(read, sink)
    except Exception as error:
        cause = sinks.redactor.describe(error)
        raise StoreUnavailable(f"{full_name} cannot be read: {cause}") from None
    return DeadLetters(full_name, sum(reason.records for reason in reasons), reasons)


def by_reason(pieces: Iterable[pa.Table]) -> list[DeadLetterReason]:
    """Groups letters whose reasons differ only in particulars, the commonest first."""
    found: dict[str, DeadLetterReason] = {}
    for piece in pieces:
        ordered = piece.sort_by([(PARTITION, "ascending"), (OFFSET, "ascending")])
        wanted = [([], "count_all"), (PARTITION, "first"), (OFFSET, "first")]
        groups = ordered.group_by(REASON, use_threads=False).aggregate(wanted)
        names = [REASON, "count_all", f"{PARTITION}_first", f"{OFFSET}_first"]
        for text, count, partition, offset in zip(
            *(groups[name].to_pylist() for name in names), strict=True
        ):
            key = generalized(text or "")
            if key not in found and len(found) >= MAX_REASONS:
                key = text = _OTHERS
            new = DeadLetterReason(text or "", count, partition, offset)
            if known := found.get(key):
                first = min(known, new, key=lambda reason: (reason.partition, reason.offset))
                new = replace(first, records=known.records + count)
            found[key] = new
    return sorted(found.values(), key=lambda reason: (-reason.records, reason.reason))
