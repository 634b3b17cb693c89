"""The built-in Iceberg catalog over Iceberg's REST protocol, read-only.

A caller sees the tables of the topics it may read, and no trace of the others. It is told where
the object store is, never how to log in to it. Metadata files are passed on unparsed.
"""

import os
from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lakestream.api.errors import DamagedObject, MissingObject, StoreUnavailable
from lakestream.api.streams import Stream
from lakestream.api.users import Operation
from lakestream.objects.aws import s3_endpoint
from lakestream.storage.engine import Engine
from lakestream.tables.sinks.iceberg import sql as pointers
from lakestream.tables.sinks.iceberg.sql import Pointer
from lakestream.web.auth import access_of

_NAMESPACES = "/namespaces"
_NAMESPACE = "/namespaces/{namespace}"
_TABLES = "/namespaces/{namespace}/tables"
_TABLE = "/namespaces/{namespace}/tables/{table}"
_ENDPOINTS = [
    *(f"GET /v1/{{prefix}}{path}" for path in (_NAMESPACES, _NAMESPACE, _TABLES, _TABLE)),
    *(f"HEAD /v1/{{prefix}}{path}" for path in (_NAMESPACE, _TABLE)),
]


class _HttpError(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        self.status = status
        self.error = {"message": message, "type": f"{kind}Exception", "code": status}


class _Located(msgspec.Struct):
    location: str


def application(engine: Engine, *, external_storage_endpoint: str | None = None) -> web.Application:
    catalog = _Catalog(engine, _storage_config(engine.storage_url, external_storage_endpoint))
    app = web.Application(middlewares=[_errors])
    app.router.add_get("/v1/config", catalog.config)
    for path, handler in (
        (_NAMESPACES, catalog.namespaces),
        (_NAMESPACE, catalog.namespace),
        (_TABLES, catalog.tables),
        (_TABLE, catalog.table),
    ):
        # aiohttp's default pattern would not match a name with a brace in it.
        app.router.add_get("/v1" + path.replace("}", ":[^/]+}"), handler)
    app.router.add_route("*", "/{path:.*}", _unsupported)
    return app


def _storage_config(storage_url: str, external_endpoint: str | None) -> dict[str, str]:
    if not storage_url.startswith("s3:"):
        return {}
    env = os.environ.get
    endpoint = external_endpoint or s3_endpoint()
    region = env("AWS_REGION") or env("AWS_DEFAULT_REGION") or ("us-east-1" if endpoint else None)
    config = {"s3.region": region, "client.region": region} if region else {}
    if endpoint:
        config |= {"s3.endpoint": endpoint, "s3.path-style-access": "true"}
    return config


class _Catalog:
    def __init__(self, engine: Engine, storage_config: dict[str, str]) -> None:
        self._engine = engine
        self._storage_config = storage_config

    async def config(self, request: web.Request) -> web.Response:
        return _json({"defaults": self._storage_config, "overrides": {}, "endpoints": _ENDPOINTS})

    async def namespaces(self, request: web.Request) -> web.Response:
        if parent := request.query.get("parent"):
            await self._tables_of(request, parent)
            return _json({"namespaces": []})
        visible = self._visible(request, await self._engine.metadata.read(pointers.listed))
        return _json({"namespaces": [[n] for n in dict.fromkeys(p.namespace for p in visible)]})

    async def namespace(self, request: web.Request) -> web.Response:
        (first, *_) = await self._tables_of(request, request.match_info["namespace"])
        if request.method == "HEAD":
            return web.Response(status=204)
        return _json({"namespace": [first.namespace], "properties": {}})

    async def tables(self, request: web.Request) -> web.Response:
        tables = await self._tables_of(request, request.match_info["namespace"])
        return _json(
            {"identifiers": [{"namespace": [t.namespace], "name": t.name} for t in tables]}
        )

    async def table(self, request: web.Request) -> web.Response:
        pointer = await self._pointer(request)
        if request.method == "HEAD":
            return web.Response(status=204)
        try:
            metadata = await self._engine.objects.get(pointer.metadata_key)
        except MissingObject:  # Enough commits have passed meanwhile for it to be deleted.
            pointer = await self._pointer(request)
            metadata = await self._engine.objects.get(pointer.metadata_key)
        folder = msgspec.json.decode(metadata, type=_Located).location
        return _json(
            {
                "metadata-location": f"{folder}/metadata/{pointer.metadata_key.rpartition('/')[2]}",
                "metadata": msgspec.Raw(bytes(metadata)),
                "config": self._storage_config,
            }
        )

    async def _pointer(self, request: web.Request) -> Pointer:
        namespace = _stored_name(request.match_info["namespace"])
        name = _stored_name(request.match_info["table"])
        pointer = await self._engine.metadata.read(pointers.find, namespace, name)
        if pointer is None or not self._visible(request, [pointer]):
            raise _HttpError(404, "NoSuchTable", f"Table does not exist: {namespace}.{name}")
        return pointer

    async def _tables_of(self, request: web.Request, namespace: str) -> list[Pointer]:
        namespace = _stored_name(namespace)
        tables = self._visible(
            request, await self._engine.metadata.read(pointers.listed, namespace)
        )
        if not tables:
            raise _HttpError(404, "NoSuchNamespace", f"Namespace does not exist: {namespace}")
        return tables

    def _visible(self, request: web.Request, tables: Sequence[Pointer]) -> list[Pointer]:
        access, topics = access_of(request), self._engine.catalog.current.topics

        def may_read(table: Pointer) -> bool:
            stream = topics.get(table.topic)
            if stream is None or stream.namespace != table.stream_namespace:
                # A table outlives its topic, and stays its namespace's whoever takes the name.
                stream = Stream(namespace=table.stream_namespace, name=table.topic)
            return access.topic(Operation.READ, table.topic, stream)

        return [table for table in tables if may_read(table)]


def _stored_name(name: str) -> str:
    """Namespaces here have one level; a client splits one that has dots in it."""
    if not name.replace("\x1f", "").isprintable():
        raise _HttpError(400, "BadRequest", "A name cannot hold control characters")
    return name.replace("\x1f", ".")


async def _unsupported(request: web.Request) -> web.Response:
    if request.method in ("GET", "HEAD"):
        raise _HttpError(404, "NotFound", "This catalog serves namespaces and tables under /v1")
    raise _HttpError(
        403, "Forbidden", "This catalog is read-only: its tables are written by streams"
    )


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except _HttpError as refused:
        refusal = refused
    except StoreUnavailable:
        refusal = _HttpError(503, "ServiceUnavailable", "A store is unavailable; try again")
    except (DamagedObject, msgspec.DecodeError):
        refusal = _HttpError(
            500, "ServiceFailure", "The table's metadata file is missing or damaged"
        )
    return _json({"error": refusal.error}, refusal.status)


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )
