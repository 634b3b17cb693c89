"""Reports how far each stream has come, for its resource's status and for people."""

from collections.abc import Collection
from dataclasses import dataclass

from lakestream.admin.journal import journal_status
from lakestream.admin.notices import Notices
from lakestream.api import admin
from lakestream.api.catalog import Catalog
from lakestream.api.overview import BrokerSummary, Overview, StreamSummary
from lakestream.api.streams import Stream
from lakestream.api.tables import MAIN
from lakestream.groups.sql import groups
from lakestream.metadata import mirrors
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.processes import LiveProcesses, release
from lakestream.storage.read.reader import LogReader
from lakestream.tables import sql as table_rows
from lakestream.tables.status import needs_compactor, without_compactor


@dataclass
class StatusReader:
    """Reads the state of a cluster. It changes nothing."""

    cluster_id: str
    metadata: MetadataStore
    catalog: CatalogCache
    reader: LogReader
    processes: LiveProcesses

    def __post_init__(self) -> None:
        self._notices = Notices(self.metadata)

    async def overview(self) -> Overview:
        catalog = await self.catalog.refresh()
        await self.processes.refresh()
        progress = await self.progress(catalog, catalog.streams.values())
        streams = [
            StreamSummary(
                stream.namespace,
                stream.topic or stream.name,
                len(stream.log_ids),
                reached.appended,
                reached.compacted,
                reached.materialized if reached.table else None,
                reached.table,
                reached.notices,
                reached.additional,
            )
            for stream, reached in zip(catalog.streams.values(), progress.values(), strict=True)
        ]
        brokers = self.processes.brokers
        return Overview(
            self.cluster_id,
            release(),
            [BrokerSummary(b.broker_id, f"{b.host}:{b.port}", b.zone) for b in brokers],
            sorted(streams, key=lambda stream: (stream.namespace, stream.name)),
            await self.metadata.read(groups.summaries),
            await journal_status(self.metadata),
            await self.metadata.read(mirrors.statuses, list(catalog.mirrors)),
        )

    async def progress(
        self, catalog: Catalog, streams: Collection[Stream]
    ) -> dict[str, admin.Progress]:
        tables = await self.metadata.read(table_rows.statuses, catalog, streams)
        waiting = [(of, n) for of in tables.values() for n in of if needs_compactor(of[n])]
        if waiting and not any(p.role == "compactor" for p in await self.processes.refresh()):
            for of, name in waiting:
                of[name] = without_compactor(of[name])
        bounds = await self.reader.bounds([log for stream in streams for log in stream.log_ids])
        notices = await self._notices.of(catalog, streams, bounds)
        progress = {}
        for stream in streams:
            logs = [bounds[log_id] for log_id in stream.log_ids if log_id in bounds]
            additional = tables.get(stream.id, {})
            main = additional.pop(MAIN, None)
            slowest = sum(log.materialized for log in logs)
            progress[stream.id] = admin.Progress(
                sum(log.end for log in logs),
                sum(log.compacted for log in logs),
                main.materialized if main and stream.additional else slowest,
                main,
                notices[stream.id],
                additional,
            )
        return progress
