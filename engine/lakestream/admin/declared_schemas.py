"""Keeps the schemas that Streams declare in the registry.

The registry is called in the background, so a slow one holds back only the streams that need it.
A later request finds the result.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from lakestream.api import admin
from lakestream.api.errors import LakestreamError
from lakestream.api.streams import Stream
from lakestream.runtime.tasks import stop
from lakestream.schemas.source import SchemaRegistry, register_definition
from lakestream.storage.cluster.catalog_cache import CatalogCache

logger = logging.getLogger(__name__)

# An audit checks this many declared schemas, and the next one starts this many seconds later.
_AUDIT_SIZE, _AUDIT_PAUSE = 50, 10
# How many seconds the other changes of a request wait for a schema's registration.
_REGISTRATION_WAIT = 0.5
_REGISTERING = admin.Refusal("waiting for the schema registry", retriable=True)


@dataclass
class _Registration:
    stream: Stream
    attempt: "asyncio.Task[admin.Refusal | None]"
    last: admin.Refusal = _REGISTERING


class DeclaredSchemas:
    """Registers a Stream's schema before the change that declares it is applied."""

    def __init__(self, catalog: CatalogCache, registry: SchemaRegistry) -> None:
        self._catalog, self._registry = catalog, registry
        self._registrations: dict[tuple[str, str | None], _Registration] = {}
        self._slots = asyncio.Semaphore(4)
        self._audit: asyncio.Task[None] | None = None
        self._unaudited: list[str] = []  # Stream ids.

    async def register(self, changes: Mapping[int, admin.Change]) -> dict[int, admin.Refusal]:
        """Starts what the changes need. Returns those that cannot go ahead yet, by position."""
        topics = (await self._catalog.refresh()).topics
        needed, started = {}, []
        for position, change in changes.items():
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
                started.append(attempt := asyncio.create_task(self._register(stream)))
                self._registrations[key] = _Registration(stream, attempt)
        if started:
            await asyncio.wait(started, timeout=_REGISTRATION_WAIT)
        outcomes = {position: self._outcome(key) for position, key in needed.items()}
        return {position: refusal for position, refusal in outcomes.items() if refusal}

    def audit(self) -> None:
        """Starts to register again some schemas, which the registry may have lost or never had."""
        if self._audit is None or self._audit.done():
            streams = self._catalog.current.streams.values()
            self._unaudited = self._unaudited or [s.id for s in streams if _declares_schema(s)]
            self._audit = asyncio.create_task(self._audit_some()) if self._unaudited else None

    async def close(self) -> None:
        attempts = (registration.attempt for registration in self._registrations.values())
        await stop(*attempts, *filter(None, [self._audit]))

    async def _audit_some(self) -> None:
        ids, self._unaudited = self._unaudited[:_AUDIT_SIZE], self._unaudited[_AUDIT_SIZE:]
        for id_ in ids:
            stream = self._catalog.current.by_id.get(id_)
            if stream and _declares_schema(stream) and (refusal := await self._register(stream)):
                problem = "topic %s: cannot confirm that its Stream's schema is registered: %s"
                logger.warning(problem, stream.topic, refusal.message)
                if refusal.retriable:
                    break
        await asyncio.sleep(_AUDIT_PAUSE)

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
            registration.last = refusal
            registration.attempt = asyncio.create_task(self._register(registration.stream))
        return registration.last

    async def _register(self, stream: Stream) -> admin.Refusal | None:
        topic, namespace, schema = stream.topic or "", stream.namespace, stream.schema
        try:
            async with self._slots:
                await register_definition(
                    self._registry, topic=topic, namespace=namespace, schema=schema
                )
        except LakestreamError as error:
            return admin.Refusal.of(error, admin.SCHEMA)
        return None


def _declares_schema(stream: Stream) -> bool:
    return bool(stream.schema.definition and stream.owner and "schema" in stream.owner.fields)
