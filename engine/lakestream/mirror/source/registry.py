"""Reads a source's schema registry, through the routes that every Confluent-style one has."""

import asyncio
import base64
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote
from uuid import UUID

import aiohttp
import msgspec
from yarl import URL

from lakestream.api import mirrors
from lakestream.api.mirrors import Mirror
from lakestream.api.units import MIB
from lakestream.mirror.source.connection import MAX_SILENCE_SECONDS
from lakestream.mirror.source.errors import SourceError
from lakestream.mirror.source.secrets import read_secrets, tls_context
from lakestream.registry.contracts import Contract, Metadata, RuleSet
from lakestream.registry.values import SchemaBody
from lakestream.runtime.backoff import Backoff

_T = TypeVar("_T")
MAX_SOURCE_SUBJECTS = 200_000
_MAX_ANSWER_BYTES = 16 * MIB
_THROTTLED = Backoff(0.1, cap=2)
_REFUSALS = 400, 403, 422  # Of one request, whereas the registry works and knows the login.


class RequestRefused(SourceError):
    """The registry will not give this subject or schema. It may give others."""


class SourceVersion(SchemaBody, kw_only=True):
    """One version of a subject, as the source has it."""

    id: int
    guid: UUID | None = None
    metadata: Metadata | None = None
    rule_set: RuleSet | None = None

    @property
    def contract(self) -> Contract:
        return Contract(self.metadata, self.rule_set)


class Holder(msgspec.Struct):
    """A version that holds some schema."""

    subject: str
    version: int


class SourceRegistry:
    """Sends only GET requests. Any failure is a `SourceError`."""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url, self._session = url.rstrip("/"), session

    async def subjects(self) -> list[str]:
        """A registry may cut its list short without saying so, or ignore `offset`."""
        found: dict[str, None] = {}
        while len(found) <= MAX_SOURCE_SUBJECTS:
            page = await self._get(f"/subjects?deleted=true&offset={len(found)}", list[str])
            if page is None:
                raise self._failure("it has no /subjects: check the URL")
            if found.keys() >= set(page):
                return list(found)
            found |= dict.fromkeys(page)
        raise self._failure(f"it has over {MAX_SOURCE_SUBJECTS:,} subjects")

    async def numbers(self, subject: str) -> dict[int, bool]:
        """Says of each version of the subject whether it is soft-deleted."""
        path = f"/subjects/{quote(subject, safe='')}/versions"
        every = await self._get(f"{path}?deleted=true", list[int]) or []
        live = await self._get(path, list[int]) or []
        return {number: number not in live for number in sorted({*every, *live})}

    async def version(self, subject: str, number: int) -> SourceVersion | None:
        path = f"/subjects/{quote(subject, safe='')}/versions/{number}?deleted=true"
        return await self._get(path, SourceVersion)

    async def holders(self, schema_id: int) -> list[Holder]:
        path = f"/schemas/ids/{schema_id}/versions?deleted=true"
        return await self._get(path, list[Holder]) or []

    async def config(self, subject: str | None) -> dict[str, Any]:
        """The subject's own config or the default one. It is empty if the user may not read it."""
        path = "/config" if subject is None else f"/config/{quote(subject, safe='')}"
        return await self._get(path, dict[str, Any], absent=(403, 404)) or {}

    async def _get(self, path: str, kind: type[_T], absent: tuple[int, ...] = (404,)) -> _T | None:
        deadline = time.monotonic() + MAX_SILENCE_SECONDS
        for tries in itertools.count(1):
            status, data = await self._answer(path)
            if status != 429 or not await _THROTTLED.sleep(tries, deadline):
                break
        if status in absent:
            return None
        if status != 200:
            advice = "; check its credentials" if status in (401, 403) else ""
            failure = self._failure(f"it answered {status} for {path[:300]}{advice}")
            raise RequestRefused(str(failure)) if status in _REFUSALS else failure
        try:
            return msgspec.json.decode(data, type=kind)
        except (ValueError, RecursionError):
            failure = self._failure(f"its answer for {path[:300]} is not a registry's")
            raise RequestRefused(str(failure)) from None

    async def _answer(self, path: str) -> tuple[int, bytearray]:
        data = bytearray()
        try:
            url = URL(str(URL(self._url)).rstrip("/") + path, encoded=True)
            async with self._session.get(url, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > _MAX_ANSWER_BYTES:
                        raise self._failure(f"an answer is over {_MAX_ANSWER_BYTES} bytes")
        except aiohttp.ClientConnectorError as error:
            raise self._failure(str(error)) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The text of some of these has the request's headers, and so the login.
            raise self._failure(f"it gave no answer ({type(error).__name__})") from None
        return response.status, data

    def _failure(self, cause: str) -> SourceError:
        return SourceError(f"the source's registry at {self._url} failed: {cause}")


@contextlib.asynccontextmanager
async def source_registry(mirror: Mirror, folder: Path | None) -> AsyncIterator[SourceRegistry]:
    secrets, url = read_secrets(folder, mirror, of_registry=True), mirror.source.registry_url
    headers = {"Accept": "application/vnd.schemaregistry.v1+json, application/json"}
    if mirrors.USERNAME in secrets:
        login = f"{secrets[mirrors.USERNAME]}:{secrets.get(mirrors.PASSWORD, '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    context = await asyncio.to_thread(tls_context, secrets) if url.startswith("https") else None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=context or True),
        headers=headers,
        timeout=aiohttp.ClientTimeout(total=MAX_SILENCE_SECONDS),
    ) as session:
        yield SourceRegistry(url, session)
