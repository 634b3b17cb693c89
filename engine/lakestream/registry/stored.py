"""Reads and parses the built-in registry's schemas, and finds one among a subject's versions."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TypeVar

from cachetools import LRUCache

from lakestream.api.errors import StoreUnavailable
from lakestream.api.units import KIB
from lakestream.metadata.store import MetadataStore
from lakestream.registry import identity, sql
from lakestream.registry.contracts import Contract
from lakestream.registry.identity import Candidate
from lakestream.registry.references import resolve
from lakestream.registry.values import Forms, Reference, SchemaSource, Stale, StoredSchema, Version
from lakestream.schemas import definitions
from lakestream.schemas.definitions import Definition
from lakestream.schemas.errors import InvalidSchema, RegistryUnavailable
from lakestream.schemas.limits import MAX_SCHEMA_BYTES

_T = TypeVar("_T")
_SMALL_BYTES = 64 * KIB
_CACHED_BYTES = 8 * MAX_SCHEMA_BYTES
_CATCH_UP_SECONDS = 1
_CATCH_UP_SCHEMAS = 1000
_NO_FORMS = Forms("", "")  # Of a stored schema that does not parse. Its fingerprint still finds it.


class StoredSchemas:
    """The schemas by id. Any call raises `Stale` if its schema has just been erased."""

    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata
        self._definitions = LRUCache[tuple[int, str | None], Definition](
            _CACHED_BYTES, Definition.size
        )
        # Parsing holds the GIL and may start protoc, so few schemas are parsed at once.
        self._parsers = asyncio.Semaphore(2)
        self._large_parser = asyncio.Lock()

    async def get(self, schema_id: int) -> StoredSchema:
        if (stored := await self._metadata.read(sql.schema, schema_id)) is None:
            raise Stale
        return stored

    async def contract(self, schema_id: int) -> Contract:
        if (contract := await self._metadata.read(sql.contract, schema_id)) is None:
            raise Stale
        return contract

    async def definition(self, schema_id: int) -> Definition:
        """Returns a schema with its imports."""
        # A mirror may have stored another schema under the id of one that was erased.
        key = schema_id, await self._metadata.read(sql.fingerprint_of, schema_id)
        definition = self._definitions.get(key)
        if definition is None:
            source = (await self.get(schema_id)).source
            try:
                definition = self._definitions[key] = await self.resolve(source)
            except InvalidSchema:
                raise Stale from None
        return definition

    async def serialized(self, schema_id: int) -> str:
        """Returns a Protobuf schema as a base64 file descriptor."""
        parsed = await self.parsing(definitions.parse, await self.definition(schema_id))
        return str(parsed.serialized())

    async def resolve(self, source: SchemaSource) -> Definition:
        async def source_at(reference: Reference) -> SchemaSource | None:
            return await self._metadata.read(sql.source_at, reference.subject, reference.version)

        return await resolve(source, source_at)

    async def parsing(self, act: Callable[..., _T], *given: Definition) -> _T:
        """Runs `act` in a thread. Large schemas go singly, which leaves room for small ones."""
        large = sum(definition.size() for definition in given) > _SMALL_BYTES
        async with self._large_parser if large else nullcontext(), self._parsers:
            return await asyncio.to_thread(act, *given)

    async def find(
        self, candidate: Candidate, contract: Contract, versions: list[Version], lookup: bool
    ) -> Version | None:
        """Returns the version that holds the schema with that contract.

        The same spelling goes first, so that a client keeps the id that it has always had. Next is
        the newest. A `lookup` also takes a schema that counts message indexes in another way.
        """
        newest = {version.fingerprint: version for version in versions}
        for plain in (False, True) if lookup else (False,):
            for each in contract, contract.without_empty_parts():
                for fingerprint in candidate.fingerprints(each, plain):
                    if fingerprint in newest:
                        return newest[fingerprint]
        async for version in self.alike(candidate, versions, lookup):
            if contract.finds(await self.contract(version.schema_id), version.number):
                return version
        return None

    async def alike(
        self, candidate: Candidate, versions: list[Version], lookup: bool
    ) -> AsyncIterator[Version]:
        """Yields the versions that hold the schema in any spelling and with any contract."""
        if not versions:
            return
        of = partial(identity.form, candidate.source.references, candidate.normalize)
        form = await self.parsing(of, candidate.definition)
        known = await self._forms({version.schema_id for version in versions}, candidate.normalize)
        wanted = [("own", form)]
        if lookup and candidate.settles_indexes:
            plain = await self.parsing(partial(of, plain=True), candidate.definition)
            wanted.append(("own", plain))
        elif lookup or candidate.source.format == "AVRO":
            wanted.append(("printed", form))
        for kind, value in wanted:
            for version in reversed(versions):
                if getattr(known[version.schema_id], kind) == value:
                    yield version

    async def catch_up(self, format: str, namespace: str | None) -> None:
        """Gives forms to schemas that were stored without, so that other subjects can share them.

        It stops after a moment, and the next registration goes on. Until then another spelling
        under another subject gets an id of its own, which harms no record.
        """
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        for schema_id in await self._metadata.read(
            sql.without_forms, format, namespace, _CATCH_UP_SCHEMAS
        ):
            with suppress(Stale, RegistryUnavailable):  # It is not the caller's schema.
                await self._add_forms(schema_id)
            if time.monotonic() > deadline:
                return

    async def _forms(self, ids: set[int], normalize: bool) -> dict[int, Forms]:
        known = await self._metadata.read(sql.forms_of, ids, normalize)
        for schema_id in ids - known.keys():
            known[schema_id] = (await self._add_forms(schema_id))[normalize]
        return known

    async def _add_forms(self, schema_id: int) -> tuple[Forms, Forms]:
        of = partial(identity.both_forms, (await self.get(schema_id)).source.references)
        try:
            both = await self.parsing(of, await self.definition(schema_id))
        except InvalidSchema:
            both = _NO_FORMS, _NO_FORMS
        with suppress(StoreUnavailable):  # A lookup must work while the database takes no writes.
            await self._metadata.write(sql.add_forms, schema_id, both, watermark=False)
        return both
