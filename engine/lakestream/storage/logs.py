"""Offers the calls on a log that are not reads of its records: append, trim, fence and look up."""

import asyncio
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from lakestream.api.errors import PartitionLifecycleFenced
from lakestream.api.idempotence import Producer
from lakestream.api.logs import Appended, IndexEntry, LogState
from lakestream.api.records import Record
from lakestream.api.topics import TopicSettings
from lakestream.api.units import INT64_MAX
from lakestream.metadata.cluster import identity
from lakestream.metadata.log import index, producers, trim
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore
from lakestream.records import batches
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.write.validation import validate
from lakestream.storage.write.writer import WalWriter

_PRODUCER_ID_BLOCK = 100


class StoredBatch(NamedTuple):
    """Where `append_records` put a batch, and its size in bytes."""

    appended: Appended
    size: int


class Logs:
    """Lets everything above storage change and inspect logs without any SQL."""

    def __init__(self, metadata: MetadataStore, catalog: CatalogCache, writer: WalWriter) -> None:
        self._metadata, self._catalog, self._writer = metadata, catalog, writer
        self._producer_ids: Iterator[int] = iter(())

    async def append_records(
        self, appends: Sequence[tuple[int, Sequence[Record]]], *, waive_rules: bool = False
    ) -> list[StoredBatch]:
        """Appends one batch for each pair of log id and records. If any is invalid, none is stored.

        `waive_rules` lifts the topics' rules on size, keys and timestamps. It is for dead letters,
        whose sender is long gone and cannot mend them.
        """
        valid = [
            (log_id, validate(batches.encode(records), self._settings(log_id, waive_rules)))
            for log_id, records in appends
        ]
        sizes = [len(batch.data) for _, batch in valid]
        # Never the LowLatency shortcut: it would let a small append overtake one that waits here.
        await self._writer.wait_for_capacity(sum(sizes))
        answers = [self._writer.append(log_id, batch) for log_id, batch in valid]
        await asyncio.gather(*answers, return_exceptions=True)
        return [StoredBatch(a.result(), size) for a, size in zip(answers, sizes, strict=True)]

    async def new_producer_id(self) -> int:
        """An id that no other producer of the cluster has had."""
        reserve = partial(identity.advance, next_producer_id=_PRODUCER_ID_BLOCK)
        while (producer_id := next(self._producer_ids, None)) is None:
            end = (await self._metadata.write(reserve, watermark=True)).next_producer_id
            self._producer_ids = iter(range(end - _PRODUCER_ID_BLOCK, end))
        return producer_id

    async def producers(
        self, log_ids: Collection[int], limit: int
    ) -> dict[tuple[int, int], Producer]:
        """The idempotent producers that the logs remember, at most `limit` of them."""
        return await self._metadata.read(producers.of_logs, log_ids, limit)

    async def trim(self, log_id: int, offset: int, *, erase: bool = True) -> int:
        """Hides the records below `offset`, and gives the new start.

        Without `erase` their entries stay until the next retention pass.
        """
        transaction = partial(trim.trim, erase=erase)
        return await self._metadata.write(transaction, log_id, offset, watermark=True)

    async def fence(self, log_id: int) -> None:
        await self._metadata.write(logs.close, [log_id], LogState.FENCED, watermark=True)

    async def entries(
        self, log_id: int, start: int = 0, end: int = INT64_MAX, limit: int | None = None
    ) -> list[IndexEntry]:
        """The entries that overlap the range, trimmed or not, without their inline bytes."""
        return await self._metadata.read(index.between, log_id, start, end, limit)

    async def sizes(self, log_ids: Collection[int]) -> dict[int, int]:
        return await self._metadata.read(index.sizes, log_ids)

    def _settings(self, log_id: int, waive_rules: bool) -> TopicSettings:
        stream = self._catalog.current.by_log.get(log_id)
        if stream is None:
            raise PartitionLifecycleFenced(f"log {log_id} belongs to a stream that was dropped")
        settings = TopicSettings.of(stream.config)
        if not waive_rules:
            return settings
        return dataclasses.replace(
            settings,
            compact=False,
            max_batch_bytes=INT64_MAX,
            max_past_ms=INT64_MAX,
            max_future_ms=INT64_MAX,
        )
