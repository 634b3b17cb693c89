"""The registry that lives in the metadata store. Its HTTP API, and who may call it, are in web/."""

import asyncio
import hashlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

import msgspec
from cachetools import LRUCache

from lakestream.api.errors import StoreUnavailable
from lakestream.metadata.store import MetadataStore
from lakestream.registry import sql as rows
from lakestream.registry.references import resolve
from lakestream.registry.sql import CLUSTER_WIDE, Reference, Source, Stale, Subject, Version
from lakestream.schemas import definitions
from lakestream.schemas.definitions import Definition
from lakestream.schemas.errors import (
    ForeignSubject,
    IncompatibleSchema,
    InvalidSchema,
    RegistryUnavailable,
    shorten,
)
from lakestream.schemas.limits import MAX_SCHEMA_BYTES, MAX_VERSIONS
from lakestream.schemas.source import Registered

_T = TypeVar("_T")
_SMALL_BYTES = 64 << 10
_CACHED_BYTES = 8 * MAX_SCHEMA_BYTES


class Level(StrEnum):
    NONE = "NONE"
    BACKWARD = "BACKWARD"
    BACKWARD_TRANSITIVE = "BACKWARD_TRANSITIVE"
    FORWARD = "FORWARD"
    FORWARD_TRANSITIVE = "FORWARD_TRANSITIVE"
    FULL = "FULL"
    FULL_TRANSITIVE = "FULL_TRANSITIVE"


@dataclass(frozen=True)
class Candidate:
    """A schema that parses, and whose references exist."""

    source: Source
    definition: Definition
    fingerprint: str
    referred_ids: list[int]
    # Differs from `fingerprint` where an id of its own tells how Protobuf messages are counted.
    plain_fingerprint: str

    def among(self, versions: list[Version]) -> Version | None:
        """The version that a lookup finds."""
        return _last(versions, self.fingerprint) or _last(versions, self.plain_fingerprint)


def _last(versions: list[Version], fingerprint: str) -> Version | None:
    return next((v for v in reversed(versions) if v.fingerprint == fingerprint), None)


class BuiltinRegistry:
    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata
        self._known: LRUCache[int, Definition] = LRUCache(_CACHED_BYTES, Definition.size)
        # Parsing holds the interpreter and may start protoc: a flood of schemas takes turns.
        self._parsers = asyncio.Semaphore(2)
        self._large_parser = asyncio.Lock()

    async def has_subject(self, subject: str, namespace: str) -> bool:
        with _as_outage():
            return bool((await self._own(subject, namespace)).versions)

    async def by_ids(
        self, ids: Collection[int], subject: str, namespace: str
    ) -> dict[int, Registered]:
        """Another namespace's schema is left out: a table would show its fields."""
        versions: dict[int, int | None] = {}
        with _as_outage():
            for place in await self._metadata.read(rows.places, list(ids)):
                if place.namespace in (None, namespace):
                    versions.setdefault(place.schema_id, None)
                    if place.subject == subject:
                        versions[place.schema_id] = place.version
            return {i: Registered(await self.definition(i), v) for i, v in versions.items()}

    async def by_version(self, subject: str, version: int, namespace: str) -> Definition | None:
        with _as_outage():
            found = [
                v for v in (await self._own(subject, namespace)).versions if v.number == version
            ]
            return await self.definition(found[0].schema_id) if found else None

    async def declare(self, subject: str, namespace: str, definition: Definition) -> int:
        with _as_outage():
            candidate = await self.candidate(Source(definition.format, definition.text))
            while True:
                try:
                    read = await self._own(subject, namespace)
                    return (await self.register(read, candidate)).schema_id
                except Stale:
                    continue

    async def candidate(self, source: Source, normalize: bool = False) -> Candidate:
        """Raises `InvalidSchema`. A reference to version -1 is pinned to the latest."""
        definitions.check_size(source.text, len(source.references))
        pinned, referred_ids = [], []
        for reference in source.references:
            subject = await self._metadata.read(rows.subject, reference.subject)
            live = subject.visible() if subject else []
            found = [v for v in live if reference.version in (v.number, -1)]
            if not found:
                raise unknown_reference(reference)
            pinned.append(Reference(reference.name, reference.subject, found[-1].number))
            referred_ids.append(found[-1].schema_id)
        source = replace(source, references=tuple(pinned))
        definition = await resolve(source, self._source_at)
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
        """Raises `Stale` if the subject is no longer as it was read."""
        if existing := _last(subject.visible(), candidate.fingerprint):
            return existing
        if len(subject.versions) >= MAX_VERSIONS:
            raise InvalidSchema(f"the subject has {MAX_VERSIONS} versions; delete some permanently")
        if problems := await self.conflicts(subject, candidate):
            raise IncompatibleSchema(
                f"the schema is incompatible with subject {shorten(subject.name)}, whose level is"
                f" {await self.level(subject)}: {'; '.join(problems)}"
            )
        return await self._metadata.write(
            rows.add_version,
            subject,
            candidate.source,
            candidate.fingerprint,
            candidate.referred_ids,
            watermark=True,
        )

    async def conflicts(
        self, subject: Subject, candidate: Candidate, against: Version | None = None
    ) -> list[str]:
        """What the subject's level has against it; with `against`, in that version alone."""
        level, new = await self.level(subject), candidate.definition
        if level is Level.NONE:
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
                if found := await self._parsing(definitions.unreadable, reader, writer):
                    return [f"{direction} ({problem})" for problem in found[:5]]
        return []

    async def level(self, subject: Subject) -> Level:
        return Level(subject.compatibility or await self.default_level(subject.namespace))

    async def default_level(self, namespace: str | None) -> Level:
        levels = await self._metadata.read(rows.default_levels, namespace)
        return Level(levels.get(namespace or CLUSTER_WIDE) or levels.get(CLUSTER_WIDE, "BACKWARD"))

    async def definition(self, schema_id: int) -> Definition:
        """Raises `Stale` if the schema has just been erased."""
        definition = self._known.get(schema_id)
        if definition is None:
            source = await self._metadata.read(rows.source, schema_id)
            if source is None:
                raise Stale
            try:
                definition = self._known[schema_id] = await resolve(source, self._source_at)
            except InvalidSchema:
                raise Stale from None
        return definition

    async def serialized(self, schema_id: int) -> str:
        """A Protobuf schema as a base64 descriptor."""
        parsed = await self._parsing(definitions.parse, await self.definition(schema_id))
        return str(parsed.serialized())

    async def _parsing(self, act: Callable[..., _T], *given: Definition) -> _T:
        """Large schemas go one at a time, which bounds memory and leaves a turn to small ones."""
        large = sum(definition.size() for definition in given) > _SMALL_BYTES
        async with self._large_parser if large else nullcontext(), self._parsers:
            return await asyncio.to_thread(act, *given)

    async def _source_at(self, reference: Reference) -> Source | None:
        return await self._metadata.read(rows.source_at, reference.subject, reference.version)

    async def _own(self, name: str, namespace: str) -> Subject:
        subject = await self._metadata.read(rows.subject, name) or Subject(name, namespace)
        if subject.namespace not in (None, namespace):
            raise ForeignSubject(
                f"the subject {name} belongs to another namespace, which must delete it permanently"
            )
        return subject


def unknown_reference(reference: Reference) -> InvalidSchema:
    subject = shorten(reference.subject)
    return InvalidSchema(
        f"it refers to version {reference.version} of {subject}, which is not there"
    )


@contextmanager
def _as_outage() -> Iterator[None]:
    try:
        yield
    except StoreUnavailable as error:
        raise RegistryUnavailable(f"the schema registry failed: {error}") from None
    except Stale:
        raise RegistryUnavailable("a schema was deleted while it was being read") from None
