"""Offers the calls on a log that are not reads of its records: append, trim, fence and look up."""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from lakestream.api.errors import PartitionLifecycleFenced
from lakestream.api.logs import Appended, IndexEntry, LogState
from lakestream.api.records import Record
from lakestream.api.topics import TopicSettings
from lakestream.api.units import INT64_MAX
from lakestream.metadata.cluster import identity
from lakestream.metadata.log import index, producers, trim, undecided
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.producers import States
from lakestream.metadata.store import MetadataStore
from lakestream.records import batches
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.write.validation import ValidBatches, validate
from lakestream.storage.write.writer import WalWriter

_PRODUCER_ID_BLOCK = 100


def _encoded(records: Sequence[Record], settings: TopicSettings, waive_rules: bool) -> ValidBatches:
    return validate(batches.encode(records), settings, waive_rules)


class Logs:
    """Lets everything above storage change and inspect logs without any SQL."""

    def __init__(self, metadata: MetadataStore, catalog: CatalogCache, writer: WalWriter) -> None:
        self._metadata, self._catalog, self._writer = metadata, catalog, writer
        self._producer_ids: Iterator[int] = iter(())

    async def append_records(
        self, appends: Sequence[tuple[int, Sequence[Record]]], *, waive_rules: bool = False
    ) -> list[tuple[Appended, int]]:
        """Appends a batch to each log, or none if any is invalid. Gives each one's place and size.

        `waive_rules` is for dead letters, whose sender is gone and cannot mend them. They come in
        bulk and are encoded on a thread. Other records are not, so that calls keep their order.
        """
        valid = []
        for log_id, records in appends:
            if (stream := self._catalog.current.by_log.get(log_id)) is None:
                raise PartitionLifecycleFenced(f"log {log_id} belongs to a stream that was dropped")
            encode = partial(_encoded, records, TopicSettings.of(stream.config), waive_rules)
            valid.append((log_id, await asyncio.to_thread(encode) if waive_rules else encode()))
        sizes = [len(batch.data) for _, batch in valid]
        await self._writer.wait_for_capacity(valid)
        answers = self._writer.append(valid)
        await asyncio.gather(*answers, return_exceptions=True)
        return [(answer.result(), size) for answer, size in zip(answers, sizes, strict=True)]

    async def new_producer_id(self) -> int:
        """An id that no other producer of the cluster has had."""
        reserve = partial(identity.advance, next_producer_id=_PRODUCER_ID_BLOCK)
        while (producer_id := next(self._producer_ids, None)) is None:
            end = (await self._metadata.write(reserve, watermark=True)).next_producer_id
            self._producer_ids = iter(range(end - _PRODUCER_ID_BLOCK, end))
        return producer_id

    async def producers(self, log_ids: Collection[int], limit: int) -> States:
        """The idempotent producers that the logs remember, at most `limit` of them."""
        return await self._metadata.read(producers.of_logs, log_ids, limit)

    async def open_transactions(
        self, log_ids: Collection[int], limit: int
    ) -> dict[tuple[int, int], int]:
        """The first offsets of at most `limit` open transactions, by log id and producer id."""
        return await self._metadata.read(undecided.first_offsets, log_ids, limit)

    async def trim(self, log_id: int, offset: int, *, erase: bool = True) -> int:
        """Hides the records below `offset`, and gives the new start. `erase` unindexes them now."""
        transaction = partial(trim.trim, erase=erase)
        return await self._metadata.write(transaction, log_id, offset, watermark=True)

    async def fence(self, log_id: int) -> None:
        """Refuses all later appends to the log. It has nothing to do with a recovery's `Fence`."""
        await self._metadata.write(logs.close, [log_id], LogState.FENCED, watermark=True)

    async def entries(
        self, log_id: int, start: int = 0, end: int = INT64_MAX, limit: int | None = None
    ) -> list[IndexEntry]:
        """The entries that overlap the range, trimmed or not, without their inline bytes."""
        return await self._metadata.read(index.between, log_id, start, end, limit)

    async def sizes(self, log_ids: Collection[int]) -> dict[int, int]:
        return await self._metadata.read(index.sizes, log_ids)
