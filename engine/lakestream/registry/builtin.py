"""The schema registry that lives in the metadata store.

`web.registry` serves it over HTTP, and checks each call against `registry.access`.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TypeVar
from uuid import UUID

import msgspec
from cachetools import LRUCache

from lakestream.api.errors import StoreUnavailable
from lakestream.api.units import KIB
from lakestream.metadata.store import MetadataStore
from lakestream.registry import sql, values
from lakestream.registry.references import resolve
from lakestream.registry.values import CompatibilityLevel, SchemaSource, Stale, Subject, Version
from lakestream.schemas import definitions, errors
from lakestream.schemas.definitions import Definition
from lakestream.schemas.errors import InvalidSchema, RegistryUnavailable, shorten
from lakestream.schemas.limits import MAX_SCHEMA_BYTES, MAX_VERSIONS
from lakestream.schemas.source import RegisteredSchema, SchemaOfGuid

_T = TypeVar("_T")
_SMALL_BYTES = 64 * KIB
_PAGE = 1000
_CACHED_BYTES = 8 * MAX_SCHEMA_BYTES


@dataclass(frozen=True)
class Candidate:
    """A schema that may be registered or looked up: it parses, and its references exist."""

    source: SchemaSource
    definition: Definition
    fingerprint: str
    referred_ids: list[int]
    # Differs from `fingerprint` for a Protobuf schema that gets an id of its own, because it tells
    # whether its records' message indexes count map entries.
    plain_fingerprint: str

    def among(self, versions: list[Version]) -> Version | None:
        """Returns the newest of the versions that holds this schema."""
        return _last(versions, self.fingerprint) or _last(versions, self.plain_fingerprint)


def _last(versions: list[Version], fingerprint: str) -> Version | None:
    return next((v for v in reversed(versions) if v.fingerprint == fingerprint), None)


class BuiltinRegistry:
    """Stores subjects and checks their compatibility. It is also the streams' `SchemaRegistry`.

    A call that changes a `Subject` raises `Stale` if that is no longer as it was read.
    """

    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata
        self._definitions: LRUCache[int, Definition] = LRUCache(_CACHED_BYTES, Definition.size)
        # Parsing holds the GIL and may start protoc, so few schemas are parsed at once.
        self._parsers = asyncio.Semaphore(2)
        self._large_parser = asyncio.Lock()

    async def has_subject(self, subject: str, namespace: str) -> bool:
        with _as_outage():
            return bool((await self._own_subject(subject, namespace)).versions)

    async def by_ids(
        self, ids: Collection[int], subject: str, namespace: str
    ) -> dict[int, RegisteredSchema]:
        """Leaves out another namespace's schema, because a table would show its fields."""
        versions: dict[int, int | None] = {}
        with _as_outage():
            for row in await self._metadata.read(sql.subject_versions, list(ids)):
                if row.namespace in (None, namespace):
                    versions.setdefault(row.schema_id, None)
                    if row.subject == subject:
                        versions[row.schema_id] = row.version
            return {i: RegisteredSchema(await self.definition(i), v) for i, v in versions.items()}

    async def by_guids(
        self, guids: Collection[UUID], subject: str, namespace: str
    ) -> dict[UUID, SchemaOfGuid]:
        with _as_outage():
            ids = await self._metadata.read(sql.ids_of_guids, list(guids))
        known = await self.by_ids(ids.values(), subject, namespace)
        return {guid: SchemaOfGuid(i, known[i]) for guid, i in ids.items() if i in known}

    async def by_version(self, subject: str, version: int, namespace: str) -> Definition | None:
        with _as_outage():
            stored = await self._own_subject(subject, namespace)
            found = [v for v in stored.versions if v.number == version]
            return await self.definition(found[0].schema_id) if found else None

    async def declare(self, subject: str, namespace: str, definition: Definition) -> int:
        with _as_outage():
            candidate = await self.candidate(SchemaSource(definition.format, definition.text))
            while True:
                with suppress(Stale):
                    read = await self._own_subject(subject, namespace)
                    return (await self.register(read, candidate)).schema_id

    async def candidate(self, source: SchemaSource, normalize: bool = False) -> Candidate:
        """Checks a schema or raises `InvalidSchema`. A reference to version -1 gets the latest."""
        definitions.check_size(source.text, len(source.references))
        pinned, referred_ids = [], []
        for reference in source.references:
            subject = await self.subject(reference.subject)
            live = subject.visible() if subject else []
            found = [v for v in live if reference.version in (v.number, -1)]
            if not found:
                raise unknown_reference(reference)
            pinned.append(values.Reference(reference.name, reference.subject, found[-1].number))
            referred_ids.append(found[-1].schema_id)
        source = replace(source, references=tuple(pinned))
        definition = await resolve(source, self._source_at)
        await self._parsing(definitions.validate, definition)
        if normalize:
            text = await self._parsing(definitions.normalized, definition)
            source, definition = replace(source, text=text), replace(definition, text=text)
        content = await self._parsing(definitions.fingerprint, definition)
        identity = msgspec.json.encode([source.format, content, pinned])
        plain = own = hashlib.sha256(identity).hexdigest()
        if await self._parsing(definitions.settles_indexes, definition):
            own = hashlib.sha256(identity + b"counts map entries").hexdigest()
        return Candidate(source, definition, own, referred_ids, plain)

    async def register(self, subject: Subject, candidate: Candidate) -> Version:
        """Returns the version that holds the schema, which is added if it is new and compatible."""
        if existing := _last(subject.visible(), candidate.fingerprint):
            return existing
        if len(subject.versions) >= MAX_VERSIONS:
            raise InvalidSchema(f"the subject has {MAX_VERSIONS} versions; delete some permanently")
        if problems := await self.conflicts(subject, candidate):
            raise errors.IncompatibleSchema(
                f"the schema is incompatible with subject {shorten(subject.name)}, whose level is"
                f" {await self.level(subject)}: {'; '.join(problems)}"
            )
        new = candidate.source, candidate.fingerprint, candidate.referred_ids
        return await self._metadata.write(sql.add_version, subject, *new, watermark=True)

    async def delete(self, subject: Subject, numbers: list[int], erase: bool) -> None:
        """Soft-deletes or erases those versions. Raises `StillReferenced` or `Stale`."""
        await self._metadata.write(sql.delete_versions, subject, numbers, erase, watermark=False)

    async def set_level(self, subject: Subject, level: str | None) -> None:
        await self._metadata.write(sql.set_level, subject, level, watermark=False)

    async def set_default_level(self, namespace: str, level: str | None) -> None:
        await self._metadata.write(sql.set_default_level, namespace, level, watermark=False)

    async def conflicts(
        self, subject: Subject, candidate: Candidate, against: Version | None = None
    ) -> list[str]:
        """Says how the schema breaks the subject's level. `against` checks one version alone."""
        level, new = await self.level(subject), candidate.definition
        if level is CompatibilityLevel.NONE:
            return []
        earlier = subject.visible() if level.endswith("TRANSITIVE") else subject.visible()[-1:]
        for version in [against] if against else reversed(earlier):
            old, number = await self.definition(version.schema_id), version.number
            checks = []
            if not level.startswith("FORWARD"):
                checks.append((new, old, f"it cannot read what version {number} wrote"))
            if not level.startswith("BACKWARD"):
                checks.append((old, new, f"version {number} cannot read what it writes"))
            for reader, writer, direction in checks:
                if found := await self._parsing(definitions.incompatibilities, reader, writer):
                    return [f"{direction} ({problem})" for problem in found[:5]]
        return []

    async def level(self, subject: Subject) -> CompatibilityLevel:
        level = subject.compatibility or await self.default_level(subject.namespace)
        return CompatibilityLevel(level)

    async def default_level(self, namespace: str | None) -> str:
        return await self._metadata.read(sql.default_level, namespace or values.CLUSTER_WIDE)

    async def subject(self, name: str) -> Subject | None:
        return await self._metadata.read(sql.subject, name)

    async def subject_versions(
        self, ids: list[int] | None = None, referring_to: tuple[str, list[int]] | None = None
    ) -> AsyncIterator[values.SubjectVersion]:
        """Yields `sql.subject_versions` a page at a time, as tenants decide how many there are."""
        after = None
        while True:
            page = await self._metadata.read(sql.subject_versions, ids, referring_to, after, _PAGE)
            for row in page:
                yield row
            if len(page) < _PAGE:
                return
            after = page[-1]

    async def source(self, schema_id: int) -> SchemaSource:
        """Returns a schema as it was registered. Raises `Stale` if it has just been erased."""
        if (source := await self._metadata.read(sql.source, schema_id)) is None:
            raise Stale
        return source

    async def definition(self, schema_id: int) -> Definition:
        """Returns a schema with its imports. Raises `Stale` if it has just been erased."""
        definition = self._definitions.get(schema_id)
        if definition is None:
            source = await self.source(schema_id)
            try:
                definition = self._definitions[schema_id] = await resolve(source, self._source_at)
            except InvalidSchema:
                raise Stale from None
        return definition

    async def serialized(self, schema_id: int) -> str:
        """Returns a Protobuf schema as a base64 file descriptor."""
        parsed = await self._parsing(definitions.parse, await self.definition(schema_id))
        return str(parsed.serialized())

    async def _parsing(self, act: Callable[..., _T], *given: Definition) -> _T:
        """Runs `act` in a thread. Large schemas go singly, which leaves room for small ones."""
        large = sum(definition.size() for definition in given) > _SMALL_BYTES
        async with self._large_parser if large else nullcontext(), self._parsers:
            return await asyncio.to_thread(act, *given)

    async def _source_at(self, reference: values.Reference) -> SchemaSource | None:
        return await self._metadata.read(sql.source_at, reference.subject, reference.version)

    async def _own_subject(self, name: str, namespace: str) -> Subject:
        subject = await self.subject(name) or Subject(name, namespace)
        if subject.namespace not in (None, namespace):
            raise errors.ForeignSubject(
                f"the subject {name} belongs to another namespace, which must delete it permanently"
            )
        return subject


def unknown_reference(reference: values.Reference) -> InvalidSchema:
    subject, version = shorten(reference.subject), reference.version
    return InvalidSchema(f"it refers to version {version} of {subject}, which is not there")


@contextmanager
def _as_outage() -> Iterator[None]:
    try:
        yield
    except StoreUnavailable as error:
        raise RegistryUnavailable(f"the schema registry failed: {error}") from None
    except Stale:
        raise RegistryUnavailable("a schema was deleted while it was being read") from None
