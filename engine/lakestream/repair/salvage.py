"""Finds the records that reached a WAL object after the journal's last cut, and gives them offsets.

Such an object says neither where its batches went, nor whether they were accepted. So they go to
the end of their logs: an idempotent producer's once and in its order, and the others as they came.

A missing batch was either acknowledged inline, or is going to be sent again. In the second case the
batches after it come again too, and must follow it. So they are left out unless that is ruled out.
"""

import contextlib
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import google_crc32c

from lakestream.api import idempotence
from lakestream.api.catalog import Catalog
from lakestream.api.errors import DamagedObject
from lakestream.api.idempotence import (
    REMEMBERED_BATCHES,
    AppendStatus,
    ProducerSequence,
    RecentBatch,
)
from lakestream.api.logs import Extent, IndexEntry, Tier
from lakestream.api.topics import Profile, TopicSettings
from lakestream.metadata.log.producers import States
from lakestream.objects.store import ObjectStore
from lakestream.records.header import TRANSACTIONAL, split_batches
from lakestream.storage.formats import wal

_SEQUENCES = 1 << 31


class Section(NamedTuple):
    """One append in a WAL object that the database does not know. They sort as they came."""

    key: str
    extent: Extent
    log_id: int
    records: int
    max_timestamp: int
    checksum: int
    sequence: ProducerSequence | None
    transactional: bool


@dataclass
class Salvage:
    """What becomes of the sections."""

    entries: dict[int, list[IndexEntry]] = field(default_factory=dict)  # By log, in order.
    producers: States = field(default_factory=dict)
    left: Counter[int] = field(default_factory=Counter)  # Records that only `set-aside/` has.
    early: Counter[int] = field(default_factory=Counter)  # The same, after a missing batch.
    with_records_left: set[str] = field(default_factory=set)

    @property
    def keys(self) -> set[str]:
        return {entry.key for entries in self.entries.values() for entry in entries if entry.key}


async def sections_of(objects: ObjectStore, key: str) -> list[Section]:
    found = []
    # One that is damaged was never uploaded whole, and so never committed.
    with contextlib.suppress(DamagedObject):
        data = await objects.get(key)
        directory = wal.sections(key, data)
        position = wal.first_position(len(directory))
        for log_id, length, records in directory:
            content = data[position : position + length]
            first, *_ = headers = [batch.header for batch in split_batches(content)]
            sequence = ProducerSequence(
                first.producer_id, first.producer_epoch, first.base_sequence
            )
            found.append(
                Section(
                    *(key, Extent(position, length), log_id, records),
                    max_timestamp=max(header.max_timestamp for header in headers),
                    checksum=google_crc32c.value(content),
                    sequence=sequence if first.producer_id >= 0 else None,
                    transactional=bool(first.attributes & TRANSACTIONAL),
                )
            )
            position += length
    return found


def choose(
    sections: Iterable[Section],
    catalog: Catalog,
    ends: Mapping[int, int],
    producers: States,
    now_ms: int,
) -> Salvage:
    """Appends the sections at `ends`, which has the logs that still take records."""
    salvage, ends = Salvage(), dict(ends)
    ordered = _in_producers_order(sorted(sections))
    early = _after_open_gaps(ordered, catalog, producers)
    for section in ordered:
        log_id, sequence = section.log_id, section.sequence
        stream = catalog.by_log.get(log_id)
        # Whether a transaction was committed went with the database.
        if section.transactional or stream is None or log_id not in ends:
            salvage.left[log_id] += section.records
            salvage.with_records_left.add(section.key)
            continue
        if sequence and (log_id, sequence) in early:
            salvage.early[log_id] += early[log_id, sequence]
            early[log_id, sequence] = 0  # A retry is not counted.
            salvage.with_records_left.add(section.key)
            continue
        if sequence:
            name = log_id, sequence.producer_id
            known = salvage.producers.get(name) or producers.get(name)
            if known and not _is_new(known, sequence):
                continue
            batch = RecentBatch(sequence.first_sequence, section.records, ends[log_id], now_ms)
            salvage.producers[name] = idempotence.remember(known, sequence.epoch, batch)
        stamped = TopicSettings.of(stream.config).log_append_time
        salvage.entries.setdefault(log_id, []).append(
            _entry(section, ends[log_id], now_ms, stamped)
        )
        ends[log_id] += section.records
    return salvage


def _after_open_gaps(
    sections: list[Section], catalog: Catalog, producers: States
) -> dict[tuple[int, ProducerSequence], int]:
    """The batches that follow one which may yet come, with their numbers of records."""
    known = dict(producers)
    # Each producer's last batches in its last epoch, which may be in flight. None is a gap.
    windows: dict[tuple[int, int], deque[Section | None]] = {}
    for section in sections:
        sequence, stream = section.sequence, catalog.by_log.get(section.log_id)
        if sequence is None or stream is None or section.transactional:
            continue
        before = known.get(name := (section.log_id, sequence.producer_id))
        if before and not _is_new(before, sequence):
            continue
        if name not in windows or (before and before.epoch < sequence.epoch):
            windows[name] = deque(maxlen=REMEMBERED_BATCHES)
        status = idempotence.check_sequence(before, sequence, section.records)
        # A producer that the log has forgotten may begin anywhere, and be acknowledged.
        may_inline = TopicSettings.of(stream.config).profile is not Profile.STANDARD
        if status is AppendStatus.GAP or (may_inline and status is not AppendStatus.STORED):
            windows[name].append(None)
        windows[name].append(section)
        batch = RecentBatch(sequence.first_sequence, section.records, 0, 0)
        known[name] = idempotence.remember(before, sequence.epoch, batch)
    return {
        (section.log_id, section.sequence): section.records
        for window in windows.values()
        for section in itertools.dropwhile(bool, window)
        if section and section.sequence
    }


def _is_new(known: idempotence.Producer, sequence: ProducerSequence) -> bool:
    """It may leave a gap, since the batches between may have been inline."""
    last = sequence._replace(epoch=known.epoch, first_sequence=known.batches[-1].last_sequence)
    return sequence.epoch > known.epoch or idempotence.precedes(last, sequence)


def _in_producers_order(sections: list[Section]) -> list[Section]:
    """Sorts each producer's batches for a log, which several brokers may have taken, in place."""
    places: dict[tuple[int, int], list[tuple[int, int, int]]] = defaultdict(list)
    firsts: dict[tuple[int, int, int], int] = {}
    for place, section in enumerate(sections):
        if section.sequence:
            producer_id, epoch, number = section.sequence
            first = firsts.setdefault((section.log_id, producer_id, epoch), number)
            unwrapped = (number - first + _SEQUENCES // 2) % _SEQUENCES
            places[section.log_id, producer_id].append((epoch, unwrapped, place))
    ordered = list(sections)
    for own in places.values():
        for (*_, target), (*_, source) in zip(own, sorted(own), strict=True):
            ordered[target] = sections[source]
    return ordered


def _entry(section: Section, start: int, now_ms: int, log_append_time: bool) -> IndexEntry:
    return IndexEntry(
        log_id=section.log_id,
        start=start,
        end=start + section.records,
        tier=Tier.WAL,
        records=section.records,
        size=section.extent.length,
        max_timestamp=now_ms if log_append_time else section.max_timestamp,
        first_append_time=now_ms,
        append_time=now_ms,
        log_append_time=log_append_time,
        key=section.key,
        extents=(section.extent,),
        checksum=section.checksum,
    )
