"""The admin API under `/v1`: the operator's way into the engine, and `lakestream status`.

Tables are not read here: their libraries and secrets belong to the compactor.
"""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lakestream.api import admin
from lakestream.api.catalog import Catalog
from lakestream.api.errors import InvalidArgument, LakestreamError
from lakestream.api.overview import BrokerSummary, Overview, StreamSummary
from lakestream.api.streams import Stream
from lakestream.metadata import groups, materializations
from lakestream.schemas.registry import SchemaRegistry, register_definition
from lakestream.storage.background import stop
from lakestream.storage.engine import Engine
from lakestream.storage.members import release

logger = logging.getLogger(__name__)

# So many declared schemas are looked for in the registry at a time, and then none for so long.
_AUDIT_SIZE, _AUDIT_PAUSE = 50, 10
# How long the other changes of a request wait for a schema's registration.
_REGISTRATION_WAIT = 0.5
_REGISTERING = admin.Refusal("RegisteringSchema", "waiting for the schema registry", retriable=True)


@dataclass
class _Registration:
    stream: Stream
    attempt: "asyncio.Task[admin.Refusal | None]"
    last: admin.Refusal = _REGISTERING


class Admin:
    def __init__(self, engine: Engine, registry: SchemaRegistry) -> None:
        self._engine, self._registry = engine, registry
        self._registrations: dict[tuple[str, str | None], _Registration] = {}
        self._turns = asyncio.Semaphore(4)
        self._audit: asyncio.Task[None] | None = None
        self._unaudited: list[str] = []  # Stream ids.

    async def state(self, known: admin.Known) -> admin.Update:
        catalog = await self._engine.catalog.refresh()
        if self._audit is None or self._audit.done():
            self._unaudited = self._unaudited or [
                stream.id for stream in catalog.streams.values() if _declares_schema(stream)
            ]
            self._audit = asyncio.create_task(self._restore_schemas()) if self._unaudited else None
        return await self._update(catalog, known, everything=True, refusals={})

    async def apply(self, request: admin.ApplyRequest) -> admin.Update:
        """One transaction, in which each change stands or is refused by itself."""
        if len(request.changes) > admin.MAX_CHANGES:
            raise InvalidArgument(f"a request holds at most {admin.MAX_CHANGES} changes")
        refusals = await self._register_schemas(request.changes)
        changes = [entry for entry in enumerate(request.changes) if entry[0] not in refusals]
        refusals |= await self._engine.catalog.edit(lambda draft: admin.apply_all(draft, changes))
        # Any of these can give streams a table, or take it away.
        wide = admin.SetSettings | admin.SetBaseline | admin.SetTableCatalog
        everything = any(isinstance(change, wide) for change in request.changes)
        return await self._update(self._engine.catalog.current, request.known, everything, refusals)

    async def close(self) -> None:
        attempts = (registration.attempt for registration in self._registrations.values())
        await stop(*attempts, *filter(None, [self._audit]))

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
            await _progress(engine, catalog, streams if everything else changed),
            await engine.metadata.read(materializations.catalog_statuses, catalog),
            refusals,
            tuple(member.host for member in engine.members.live if member.role == "broker"),
        )

    async def _restore_schemas(self) -> None:
        """Registers again what was deleted from the registry, or is new to another registry."""
        ids, self._unaudited = self._unaudited[:_AUDIT_SIZE], self._unaudited[_AUDIT_SIZE:]
        for id_ in ids:
            stream = self._engine.catalog.current.by_id.get(id_)
            if stream and _declares_schema(stream) and (refusal := await self._attempt(stream)):
                logger.warning(
                    "topic %s: cannot confirm that its Stream's schema is registered: %s",
                    stream.topic,
                    refusal.message,
                )
                if refusal.retriable:
                    break
        await asyncio.sleep(_AUDIT_PAUSE)

    async def _register_schemas(self, changes: list[admin.Change]) -> dict[int, admin.Refusal]:
        """A slow registry holds back only the streams that need it: it is called in the background,
        and a later request finds the result."""
        topics = (await self._engine.catalog.refresh()).topics
        needed, started = {}, []
        for position, change in enumerate(changes):
            if not isinstance(change, admin.SetStream) or not change.stream.schema.definition:
                continue
            stream, current = change.stream, topics.get(change.stream.topic or "")
            if current and (current.schema == stream.schema or current.id != stream.id):
                continue
            needed[position] = key = stream.namespace, stream.topic
            earlier = self._registrations.get(key)
            if earlier is None or earlier.stream.schema != stream.schema:
                if earlier:
                    earlier.attempt.cancel()
                self._registrations[key] = _Registration(stream, self._attempt(stream))
                started.append(self._registrations[key].attempt)
        if started:
            await asyncio.wait(started, timeout=_REGISTRATION_WAIT)
        outcomes = {position: self._outcome(key) for position, key in needed.items()}
        return {position: refusal for position, refusal in outcomes.items() if refusal}

    def _outcome(self, key: tuple[str, str | None]) -> admin.Refusal | None:
        registration = self._registrations.get(key)
        if registration is None:  # Another request has just taken its result.
            return _REGISTERING
        if registration.attempt.done():
            refusal = registration.attempt.result()
            if refusal is None:
                del self._registrations[key]
                return None
            # Even a refusal can pass: the subject's compatibility level may be changed.
            registration.last, registration.attempt = refusal, self._attempt(registration.stream)
        return registration.last

    def _attempt(self, stream: Stream) -> "asyncio.Task[admin.Refusal | None]":
        async def register() -> admin.Refusal | None:
            try:
                async with self._turns:
                    await register_definition(
                        self._registry,
                        topic=stream.topic or "",
                        namespace=stream.namespace,
                        schema=stream.schema,
                    )
            except LakestreamError as error:
                return admin.Refusal.of(error)
            return None

        return asyncio.create_task(register())


def _declares_schema(stream: Stream) -> bool:
    return bool(stream.schema.definition and stream.owner and "schema" in stream.owner.fields)


async def overview(engine: Engine) -> Overview:
    catalog = await engine.catalog.refresh()
    await engine.members.refresh()
    progress = await _progress(engine, catalog, catalog.streams.values())
    streams = [
        StreamSummary(
            stream.namespace,
            stream.topic or stream.name,
            len(stream.log_ids),
            reached.appended,
            reached.compacted,
            reached.materialized if reached.table else None,
            reached.table,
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
        body = msgspec.json.decode(await request.read(), type=admin.ApplyRequest)
        return _json(await calls.apply(body))

    async def status(request: web.Request) -> web.Response:
        return _json(await overview(engine))

    app = web.Application(middlewares=[_errors_as_messages])
    app.add_routes(
        [web.get("/state", state), web.post("/apply", apply), web.get("/status", status)]
    )
    app.on_cleanup.append(lambda _: calls.close())
    return app


async def _progress(
    engine: Engine, catalog: Catalog, streams: Collection[Stream]
) -> dict[str, admin.Progress]:
    tables = await engine.metadata.read(materializations.stream_statuses, catalog, streams)
    bounds = await engine.reader.bounds([log for stream in streams for log in stream.log_ids])
    progress = {}
    for stream in streams:
        logs = [bounds[log_id] for log_id in stream.log_ids if log_id in bounds]
        progress[stream.id] = admin.Progress(
            sum(log.end for log in logs),
            sum(log.compacted for log in logs),
            sum(log.materialized for log in logs),
            tables.get(stream.id),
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
