"""Applies an operator's changes to the catalog, and answers with what has changed."""

from collections.abc import Sequence

from lakestream.admin.declared_schemas import DeclaredSchemas
from lakestream.admin.journal import journal_status
from lakestream.admin.redrives import ask_for_redrive
from lakestream.admin.status import StatusReader
from lakestream.api import admin
from lakestream.api.catalog import Catalog, Draft
from lakestream.api.errors import OlderProcesses
from lakestream.api.overview import JournalStatus
from lakestream.metadata import mirrors
from lakestream.schemas.source import SchemaRegistry
from lakestream.storage.cluster.processes import release
from lakestream.tables import sql as table_rows

_Refusals = dict[int, admin.Refusal]  # By the position of the change in its request.


class Admin:
    """The admin API without HTTP. `web.admin` serves it, and `lakestream dev` calls it directly."""

    def __init__(self, status: StatusReader, registry: SchemaRegistry) -> None:
        self.status, self._catalog = status, status.catalog
        self._schemas = DeclaredSchemas(status.catalog, registry)

    async def state(self, known: admin.Known) -> admin.Update:
        """Returns what has changed since `known`, and the progress of every stream."""
        catalog = await self._catalog.refresh()
        self._schemas.audit()
        return await self._update(catalog, known, everything=True, refusals={})

    async def apply(
        self, changes: Sequence[admin.Change | admin.Refusal], known: admin.Known
    ) -> admin.Update:
        """Applies the changes in one transaction, in which each stands or is refused by itself."""
        refusals = {i: each for i, each in enumerate(changes) if isinstance(each, admin.Refusal)}
        read = {i: each for i, each in enumerate(changes) if not isinstance(each, admin.Refusal)}
        refusals |= await self._schemas.register(read)
        refusals |= await self._edit({i: read[i] for i in read if i not in refusals})
        # Any of these can give streams a table, or take it away.
        wide = admin.SetSettings | admin.SetBaseline | admin.SetTableCatalog
        everything = any(isinstance(change, wide) for change in changes)
        return await self._update(self._catalog.current, known, everything, refusals)

    async def journal(self) -> JournalStatus:
        return await journal_status(self.status.metadata)

    async def redrive(self, request: admin.RedriveRequest) -> admin.RedriveAsked:
        return await ask_for_redrive(self._catalog, request.stream, request.table)

    async def close(self) -> None:
        await self._schemas.close()

    async def _edit(self, changes: dict[int, admin.Change]) -> _Refusals:
        def edit(draft: Draft) -> _Refusals:
            draft.from_resources = True
            outcomes = {i: admin.apply(draft, change) for i, change in changes.items()}
            return {i: refusal for i, refusal in outcomes.items() if refusal}

        try:
            return await self._catalog.edit(edit)
        except OlderProcesses as error:
            if len(changes) == 1:
                return dict.fromkeys(changes, admin.Refusal.of(error, admin.UNSUPPORTED))
        # Only the changes that need the newer format wait for it.
        items, half = list(changes.items()), len(changes) // 2
        return await self._edit(dict(items[:half])) | await self._edit(dict(items[half:]))

    async def _update(
        self, catalog: Catalog, known: admin.Known, everything: bool, refusals: _Refusals
    ) -> admin.Update:
        cluster_id, streams = self.status.cluster_id, catalog.streams.values()
        since = known.version if known.cluster_id == cluster_id else 0
        changed = [stream for stream in streams if stream.version > since]
        return admin.Update(
            admin.Known(cluster_id, catalog.version),
            release(),
            catalog.settings,
            catalog.namespaces,
            catalog.table_catalogs,
            catalog.users,
            {stream.id: stream.version for stream in streams},
            changed,
            await self.status.progress(catalog, streams if everything else changed),
            await self.status.metadata.read(table_rows.catalog_statuses, catalog),
            refusals,
            catalog.mirrors,
            await self.status.metadata.read(mirrors.statuses, list(catalog.mirrors)),
        )
