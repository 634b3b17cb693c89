"""Counts, from the index, the records that a deferred edit of topic configs will delete."""

from collections.abc import Mapping
from operator import attrgetter

import sqlalchemy as sa

from lakestream.api.logs import Bounds
from lakestream.api.safeguards import settings_in_force
from lakestream.api.streams import Stream
from lakestream.api.topics import TopicSettings
from lakestream.metadata.log import index
from lakestream.storage.gc.retention import expired_until
from lakestream.storage.read.loader import units_of

_compaction_terms = attrgetter("compact", "delete_retention_ms", "min_compaction_lag_ms")


def expiring(connection: sa.Connection, stream: Stream, bounds: Mapping[int, Bounds]) -> int:
    """Counts the records that the deferred configs would delete, and those in force would not."""
    assert stream.deferred
    wanted, in_force = TopicSettings.of(stream.config), settings_in_force(stream)
    total = 0
    for log_id in stream.log_ids:
        if (log := bounds.get(log_id)) is None or log.start == log.end:
            continue
        entries = index.between(connection, log_id, log.start)
        size, at_ms = sum(entry.size for entry in entries), stream.deferred.until_ms
        spared = expired_until(units_of(entries), size, in_force, at_ms)
        gone = expired_until(units_of(entries), size, wanted, at_ms)
        if wanted.compact and _compaction_terms(wanted) != _compaction_terms(in_force):
            gone = log.end
        for unit in units_of(entries, max(spared, log.start)):
            if unit.end <= gone:
                entry = unit.entry
                records = entry.groups[unit.number].records if entry.groups else entry.records
                total += min(records, unit.end - log.start)
    return total
