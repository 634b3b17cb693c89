"""The routes of Iceberg's REST protocol, read-only, over the built-in Iceberg catalog.

A client is told where the object store is, never how to log in to it. Metadata files are passed on
as they are stored.
"""

import os
from http import HTTPStatus

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lakestream.admin.iceberg_directory import IcebergDirectory
from lakestream.api.errors import DamagedObject, StoreUnavailable
from lakestream.api.policy import TableIdentifier
from lakestream.objects.aws import s3_endpoint
from lakestream.web.auth import ACCESS
from lakestream.web.responses import HttpError, json_response

TOKEN_PATH = "/v1/oauth/tokens"
_NAMESPACES = "/namespaces"
_NAMESPACE = "/namespaces/{namespace}"
_TABLES = "/namespaces/{namespace}/tables"
_TABLE = "/namespaces/{namespace}/tables/{table}"
_ENDPOINTS = [
    *(f"GET /v1/{{prefix}}{path}" for path in (_NAMESPACES, _NAMESPACE, _TABLES, _TABLE)),
    *(f"HEAD /v1/{{prefix}}{path}" for path in (_NAMESPACE, _TABLE)),
]


def application(directory: IcebergDirectory, storage_config: dict[str, str]) -> web.Application:
    async def config(request: web.Request) -> web.Response:
        return json_response({"defaults": storage_config, "overrides": {}, "endpoints": _ENDPOINTS})

    async def list_namespaces(request: web.Request) -> web.Response:
        if parent := request.query.get("parent"):
            await tables_of(request, parent)
            return json_response({"namespaces": []})
        names = dict.fromkeys(t.namespace for t in await directory.tables(request[ACCESS]))
        return json_response({"namespaces": [[name] for name in names]})

    async def load_namespace(request: web.Request) -> web.Response:
        first, *_ = await tables_of(request, request.match_info["namespace"])
        if request.method == "HEAD":
            return web.Response(status=204)
        return json_response({"namespace": [first.namespace], "properties": {}})

    async def list_tables(request: web.Request) -> web.Response:
        tables = await tables_of(request, request.match_info["namespace"])
        identifiers = [{"namespace": [table.namespace], "name": table.name} for table in tables]
        return json_response({"identifiers": identifiers})

    async def load_table(request: web.Request) -> web.Response:
        namespace, name = (_stored_name(request.match_info[key]) for key in ("namespace", "table"))
        access, table = request[ACCESS], TableIdentifier(namespace, name)
        if request.method == "HEAD":
            if await directory.metadata_key(access, table):
                return web.Response(status=204)
        elif found := await directory.load(access, table):
            location, content = found
            result = {"metadata-location": location, "metadata": msgspec.Raw(content)}
            return json_response(result | {"config": storage_config})
        raise HttpError(404, f"Table does not exist: {namespace}.{name}", "NoSuchTable")

    async def tables_of(request: web.Request, namespace: str) -> list[TableIdentifier]:
        namespace = _stored_name(namespace)
        if tables := await directory.tables(request[ACCESS], namespace):
            return tables
        raise HttpError(404, f"Namespace does not exist: {namespace}", "NoSuchNamespace")

    app = web.Application(middlewares=[_errors])
    for path, handler in (
        ("/config", config),
        (_NAMESPACES, list_namespaces),
        (_NAMESPACE, load_namespace),
        (_TABLES, list_tables),
        (_TABLE, load_table),
    ):
        # aiohttp's default pattern would not match a name with a brace in it.
        app.router.add_get("/v1" + path.replace("}", ":[^/]+}"), handler)
    app.router.add_route("*", "/{path:.*}", _unsupported)
    return app


def storage_config(storage_url: str, external_endpoint: str | None) -> dict[str, str]:
    """Returns the Iceberg properties that tell a client where the bucket is."""
    if not storage_url.startswith("s3:"):
        return {}
    env = os.environ.get
    endpoint = external_endpoint or s3_endpoint()
    region = env("AWS_REGION") or env("AWS_DEFAULT_REGION") or ("us-east-1" if endpoint else None)
    config = {"s3.region": region, "client.region": region} if region else {}
    if endpoint:
        config |= {"s3.endpoint": endpoint, "s3.path-style-access": "true"}
    return config


def error_body(error: HttpError) -> object:
    """Words an error as Iceberg's `ErrorModel`."""
    name = "NotAuthorized" if error.status == 401 else HTTPStatus(error.status).phrase
    kind = error.kind or name.replace(" ", "")
    return {"error": {"message": str(error), "type": f"{kind}Exception", "code": error.status}}


def _stored_name(name: str) -> str:
    """Joins the levels into which a client splits a name with dots: namespaces here have one."""
    if not name.replace("\x1f", "").isprintable():
        raise HttpError(400, "A name cannot hold control characters")
    return name.replace("\x1f", ".")


async def _unsupported(request: web.Request) -> web.Response:
    if request.method in ("GET", "HEAD"):
        raise HttpError(404, "This catalog serves namespaces and tables under /v1")
    raise HttpError(403, "This catalog is read-only: its tables are written by streams")


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except HttpError as refused:
        error = refused
    except StoreUnavailable:
        error = HttpError(503, "A store is unavailable; try again")
    except (DamagedObject, msgspec.DecodeError):
        error = HttpError(500, "The table's metadata file is missing or damaged", "ServiceFailure")
    return json_response(error_body(error), error.status)
