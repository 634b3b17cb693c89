"""The admin API under `/v1`: the operator's way into the engine, and `lakestream status`.

Tables are not read here: their libraries and secrets belong to the compactor.
"""

from collections.abc import Collection, Sequence

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lakestream.admin.declared_schemas import DeclaredSchemas
from lakestream.admin.notices import Notices
from lakestream.api import admin
from lakestream.api.catalog import Catalog, Draft
from lakestream.api.errors import InvalidArgument, LakestreamError, OlderProcesses
from lakestream.api.overview import BrokerSummary, Overview, StreamSummary
from lakestream.api.streams import Stream
from lakestream.groups.sql import groups
from lakestream.schemas.source import SchemaRegistry
from lakestream.storage.cluster.processes import release
from lakestream.storage.engine import Engine
from lakestream.tables import sql as materializations


class Admin:
    def __init__(self, engine: Engine, registry: SchemaRegistry) -> None:
        self._engine = engine
        self._schemas = DeclaredSchemas(engine.catalog, registry)
        self.notices = Notices(engine)

    async def state(self, known: admin.Known) -> admin.Update:
        catalog = await self._engine.catalog.refresh()
        self._schemas.audit()
        return await self._update(catalog, known, everything=True, refusals={})

    async def apply(
        self, changes: Sequence[admin.Change | admin.Refusal], known: admin.Known
    ) -> admin.Update:
        """One transaction, in which each change stands or is refused by itself."""
        refusals = {i: each for i, each in enumerate(changes) if isinstance(each, admin.Refusal)}
        read = {i: each for i, each in enumerate(changes) if not isinstance(each, admin.Refusal)}
        refusals |= await self._schemas.register(read)
        refusals |= await self._edit({i: read[i] for i in read if i not in refusals})
        # Any of these can give streams a table, or take it away.
        wide = admin.SetSettings | admin.SetBaseline | admin.SetTableCatalog
        everything = any(isinstance(change, wide) for change in changes)
        return await self._update(self._engine.catalog.current, known, everything, refusals)

    async def close(self) -> None:
        await self._schemas.close()

    async def _edit(self, changes: dict[int, admin.Change]) -> dict[int, admin.Refusal]:
        def edit(draft: Draft) -> dict[int, admin.Refusal]:
            draft.from_resources = True
            outcomes = {i: admin.apply(draft, change) for i, change in changes.items()}
            return {i: refusal for i, refusal in outcomes.items() if refusal}

        try:
            return await self._engine.catalog.edit(edit)
        except OlderProcesses as error:
            if len(changes) == 1:
                return dict.fromkeys(changes, admin.Refusal.of(error, admin.UNSUPPORTED))
        # Only the changes that need the newer format wait for it.
        items, half = list(changes.items()), len(changes) // 2
        return await self._edit(dict(items[:half])) | await self._edit(dict(items[half:]))

    async def _update(
        self,
        catalog: Catalog,
        known: admin.Known,
        everything: bool,
        refusals: dict[int, admin.Refusal],
    ) -> admin.Update:
        engine, streams = self._engine, catalog.streams.values()
        since = known.version if known.cluster_id == engine.cluster_id else 0
        changed = [stream for stream in streams if stream.version > since]
        return admin.Update(
            admin.Known(engine.cluster_id, catalog.version),
            release(),
            catalog.settings,
            catalog.namespaces,
            catalog.table_catalogs,
            catalog.users,
            {stream.id: stream.version for stream in streams},
            changed,
            await _progress(engine, self.notices, catalog, streams if everything else changed),
            await engine.metadata.read(materializations.catalog_statuses, catalog),
            refusals,
        )


async def overview(engine: Engine, notices: Notices | None = None) -> Overview:
    catalog = await engine.catalog.refresh()
    await engine.members.refresh()
    progress = await _progress(
        engine, notices or Notices(engine), catalog, catalog.streams.values()
    )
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
        )
        for stream, reached in zip(catalog.streams.values(), progress.values(), strict=True)
    ]
    return Overview(
        engine.cluster_id,
        release(),
        [BrokerSummary(b.broker_id, f"{b.host}:{b.port}", b.zone) for b in engine.members.brokers],
        sorted(streams, key=lambda stream: (stream.namespace, stream.name)),
        await engine.metadata.read(groups.summaries),
    )


def application(engine: Engine, registry: SchemaRegistry) -> web.Application:
    calls = Admin(engine, registry)

    async def state(request: web.Request) -> web.Response:
        since = msgspec.convert(request.query.get("since", "0"), int, strict=False)
        return _json(await calls.state(admin.Known(request.query.get("cluster", ""), since)))

    async def apply(request: web.Request) -> web.Response:
        return _json(await calls.apply(*admin.read_request(await request.read())))

    async def status(request: web.Request) -> web.Response:
        return _json(await overview(engine, calls.notices))

    app = web.Application(middlewares=[_errors_as_messages])
    app.add_routes(
        [web.get("/state", state), web.post("/apply", apply), web.get("/status", status)]
    )
    app.on_cleanup.append(lambda _: calls.close())
    return app


async def _progress(
    engine: Engine, notices: Notices, catalog: Catalog, streams: Collection[Stream]
) -> dict[str, admin.Progress]:
    tables = await engine.metadata.read(materializations.stream_statuses, catalog, streams)
    bounds = await engine.reader.bounds([log for stream in streams for log in stream.log_ids])
    said = await notices.of(catalog, streams, bounds)
    progress = {}
    for stream in streams:
        logs = [bounds[log_id] for log_id in stream.log_ids if log_id in bounds]
        progress[stream.id] = admin.Progress(
            sum(log.end for log in logs),
            sum(log.compacted for log in logs),
            sum(log.materialized for log in logs),
            tables.get(stream.id),
            said[stream.id],
        )
    return progress


@web.middleware
async def _errors_as_messages(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (msgspec.DecodeError, InvalidArgument, UnicodeDecodeError, RecursionError) as error:
        return _json({"message": str(error)}, 400)
    except LakestreamError as error:
        return _json({"message": str(error)}, 503)


def _json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")
