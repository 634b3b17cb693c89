"""The client of an external schema registry that has Confluent's API.

Only two answers are taken as facts: a schema that parses, and the registry's own error code for
"not found". All else is an outage. Only schemas are cached, since no id or guid changes meaning.
"""

import asyncio
import base64
import ssl
from collections.abc import Collection
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit
from uuid import UUID

import aiohttp
import msgspec
from cachetools import LRUCache
from prometheus_client import Counter
from yarl import URL

from lakestream.registry.references import resolve
from lakestream.registry.settings import RegistrySettings
from lakestream.registry.values import Reference, SchemaBody, SchemaSource
from lakestream.runtime.tasks import map_bounded
from lakestream.schemas import definitions
from lakestream.schemas.definitions import FORMATS, Definition
from lakestream.schemas.errors import IncompatibleSchema, InvalidSchema, RegistryUnavailable
from lakestream.schemas.limits import MAX_SCHEMA_BYTES
from lakestream.schemas.source import RegisteredSchema, SchemaOfGuid

_T = TypeVar("_T")
_TIMEOUT_SECONDS = 20
_AT_ONCE = 8
_MAX_ANSWER_BYTES = 8 * MAX_SCHEMA_BYTES
_CACHED_BYTES = 32 * MAX_SCHEMA_BYTES
_NOT_FOUND = (40401, 40402, 40403)  # Of a subject, a version and a schema.

FAILURES = Counter(
    "lakestream_external_registry_failures_total",
    "Calls to an external registry with no usable answer.",
)


class _Version(msgspec.Struct):
    subject: str
    version: int


class _Id(msgspec.Struct):
    id: int


class _Error(msgspec.Struct):
    error_code: int
    message: str = ""


class ExternalRegistry:
    """A `SchemaRegistry` over HTTP. It knows no namespaces: all streams share its subjects."""

    def __init__(self, settings: RegistrySettings) -> None:
        url = urlsplit(settings.url)  # It may hold the login too. No error message shows that.
        username = settings.username or unquote(url.username or "")
        password = settings.password or unquote(url.password or "")
        headers = {"Accept": "application/vnd.schemaregistry.v1+json, application/json"}
        self._secrets = []
        if username or password:
            token = base64.b64encode(f"{username}:{password}".encode()).decode()
            headers["Authorization"] = f"Basic {token}"
            self._secrets = [token, password]
        self._url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
        # aiohttp's own context is made on import, perhaps before the cluster's CAs are trusted.
        connector = aiohttp.TCPConnector(ssl=url.scheme != "https" or ssl.create_default_context())
        self._session = aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout)
        self._definitions = LRUCache[int | UUID, Definition](_CACHED_BYTES, Definition.size)

    async def aclose(self) -> None:
        await self._session.close()

    async def has_subject(self, subject: str, namespace: str) -> bool:
        return bool(await self._get(f"{_path(subject)}/versions?deleted=true", list[int]))

    async def by_ids(
        self, ids: Collection[int], subject: str, namespace: str
    ) -> dict[int, RegisteredSchema]:
        found: dict[int, RegisteredSchema] = {}

        async def find(schema_id: int) -> None:
            if definition := await self._by_id(schema_id):
                version = await self._version_in(subject, schema_id)
                found[schema_id] = RegisteredSchema(definition, version)

        await map_bounded(ids, find, _AT_ONCE)
        return found

    async def by_guids(
        self, guids: Collection[UUID], subject: str, namespace: str
    ) -> dict[UUID, SchemaOfGuid]:
        found: dict[UUID, SchemaOfGuid] = {}

        async def find(guid: UUID) -> None:
            if definition := await self._by_guid(guid):
                schema_id = await self._id_of(guid, definition)
                version = await self._version_in(subject, schema_id) if schema_id else None
                found[guid] = SchemaOfGuid(schema_id, RegisteredSchema(definition, version))

        await map_bounded(guids, find, _AT_ONCE)
        return found

    async def by_version(self, subject: str, version: int, namespace: str) -> Definition | None:
        source = await self._source(Reference("", subject, version))
        return await self._checked(source, f"version {version} of {subject}") if source else None

    async def declare(self, subject: str, namespace: str, definition: Definition) -> int:
        await asyncio.to_thread(definitions.validate, definition)
        body = {"schema": definition.text, "schemaType": definition.format}
        # A lookup first: it needs no right to write.
        for path in _path(subject), f"{_path(subject)}/versions":
            status, answer = await self._call("POST", path, _Id, body)
            if isinstance(answer, _Id):
                return answer.id
            if status == 409:
                raise IncompatibleSchema(self._redacted(answer.message))
            if answer.error_code == 42201:
                raise InvalidSchema(self._redacted(answer.message))
            if answer.error_code not in _NOT_FOUND:
                raise self._unavailable(f"it answered {status}: {answer.message}")
        raise self._unavailable("it has no place to register a schema")

    async def _by_id(self, schema_id: int) -> Definition | None:
        if schema_id in self._definitions:
            return self._definitions[schema_id]
        if (found := await self._get(f"/schemas/ids/{schema_id}", SchemaBody)) is None:
            return None
        definition = await self._checked(found.source(), f"schema {schema_id}")
        self._definitions[schema_id] = definition
        return definition

    async def _by_guid(self, guid: UUID) -> Definition | None:
        if guid in self._definitions:
            return self._definitions[guid]
        if (found := await self._get_if_routed(f"/schemas/guids/{guid}", SchemaBody)) is None:
            return None
        definition = await self._checked(found.source(), f"schema {guid}")
        self._definitions[guid] = definition
        return definition

    async def _id_of(self, guid: UUID, definition: Definition) -> int | None:
        """A guid has an id in each context. Returns the one that means the same at this URL."""
        for each in await self._get_if_routed(f"/schemas/guids/{guid}/ids", list[_Id]) or ():
            if await self._by_id(each.id) == definition:
                return each.id
        return None

    async def _version_in(self, subject: str, schema_id: int) -> int | None:
        listed = await self._get(f"/schemas/ids/{schema_id}/versions?deleted=true", list[_Version])
        return max((each.version for each in listed or () if each.subject == subject), default=None)

    async def _source(self, reference: Reference) -> SchemaSource | None:
        path = f"{_path(reference.subject)}/versions/{reference.version}?deleted=true"
        found = await self._get(path, SchemaBody)
        return found.source() if found else None

    async def _checked(self, source: SchemaSource, name: str) -> Definition:
        try:
            if source.format not in FORMATS.values():
                raise InvalidSchema("its type is unknown")
            definition = await resolve(source, self._source)
            await asyncio.to_thread(definitions.parse, definition)
        except InvalidSchema as error:
            raise self._unavailable(f"its {name} cannot be used: {error}") from None
        return definition

    async def _get(self, path: str, kind: type[_T]) -> _T | None:
        status, answer = await self._call("GET", path, kind)
        if not isinstance(answer, _Error):
            return answer
        if status == 404 and answer.error_code in _NOT_FOUND:
            return None
        raise self._unavailable(f"it answered {status}: {answer.message}")

    async def _get_if_routed(self, path: str, kind: type[_T]) -> _T | None:
        """Like `_get`, for a route that older registries lack."""
        status, answer = await self._call("GET", path, kind)
        if not isinstance(answer, _Error):
            return answer
        # A wrong URL also gives a plain 404, but then for every path.
        if status == 404:
            if answer.error_code not in _NOT_FOUND:
                await self._get("/schemas/types", list[str])
            return None
        raise self._unavailable(f"it answered {status}: {answer.message}")

    async def _call(
        self, method: str, path: str, kind: type[_T], body: Any = None
    ) -> tuple[int, _T | _Error]:
        data = bytearray()
        try:
            url = URL(str(URL(self._url)).rstrip("/") + path, encoded=True)
            async with self._session.request(method, url, json=body) as response:
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > _MAX_ANSWER_BYTES:
                        raise self._unavailable(f"an answer is over {_MAX_ANSWER_BYTES} bytes")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise self._unavailable(str(error) or "no answer in time") from None
        if response.status in (401, 403):
            raise self._unavailable(f"it answered {response.status}; check its credentials")
        try:
            if response.status == 200:
                return 200, msgspec.json.decode(data, type=kind)
            return response.status, msgspec.json.decode(data, type=_Error)
        except (ValueError, RecursionError):
            cause = f"it answered {response.status} with something that a registry would not say"
            raise self._unavailable(cause) from None

    def _unavailable(self, cause: str) -> RegistryUnavailable:
        FAILURES.inc()
        cause = self._redacted(cause)
        return RegistryUnavailable(f"the schema registry at {self._url} failed: {cause}")

    def _redacted(self, message: str) -> str:
        for secret in filter(None, self._secrets):
            message = message.replace(secret, "***")
        return message[:1000]


def _path(subject: str) -> str:
    return f"/subjects/{quote(subject, safe='')}"
