"""Copies a source's registry into the built-in one, ahead of the records that need its schemas.

It takes the subjects of the mirrored topics, those that are named after no topic, and whatever
these refer to or a copied record names. Any process may run a pass: each step can be repeated.
"""

import asyncio
import hashlib
from collections.abc import Collection
from contextlib import suppress

import msgspec

from lakestream.api.mirrors import Mirror
from lakestream.mirror.files import NAMED_OTHERWISE
from lakestream.mirror.services import Services
from lakestream.mirror.source.errors import SourceError
from lakestream.mirror.source.registry import (
    RequestRefused,
    SourceRegistry,
    SourceVersion,
    source_registry,
)
from lakestream.mirror.sql import schemas
from lakestream.mirror.sql.declared import Declaration
from lakestream.mirror.sql.schemas import SCHEMA_ID_LEAP, Imported, SchemaConflict
from lakestream.registry.access import topic_of
from lakestream.registry.builtin import BuiltinRegistry
from lakestream.registry.config import UNSET, Config, InvalidConfig, read_changes
from lakestream.registry.identity import Candidate
from lakestream.registry.values import Stale
from lakestream.runtime.tasks import map_bounded
from lakestream.schemas import definitions
from lakestream.schemas.errors import InvalidSchema

_AT_ONCE = 8
_LOOKUPS = 100  # Of the unknown ids in some records, the lowest so many are asked about.
_WAITING = "its records wait for their schemas: {}"
_SETTINGS = {field.encode_name for field in msgspec.structs.fields(Config)}

_Place = tuple[str, int]  # A subject and a version number.


class SchemaCopier:
    """Copies in passes, one at a time. `failure` and `conflicts` are of the last."""

    def __init__(self, services: Services, mirror: Mirror) -> None:
        url = mirror.source.registry_url
        self.is_on = bool(url) and not services.external_registry
        self.failure = ""
        self.conflicts: dict[str, str] = {}  # By subject.
        self._services, self._mirror = services, mirror
        self._registry = BuiltinRegistry(services.metadata)
        self._copied: dict[_Place, int] = {}
        self._refused: dict[int, str] = {}  # By id.
        self._named: set[str] = set()  # Other topics' subjects, whose ids copied records have.
        self._passed_at, self._turn = 0, asyncio.Lock()
        self._unused = bool(url) and url.rstrip("/") != services.external_registry.rstrip("/")

    @property
    def count(self) -> int:
        return len(self._copied)

    @property
    def problems(self) -> list[str]:
        if not self.is_on and self._unused:
            return ["the cluster uses another external registry, into which nothing is copied"]
        return [self.failure] if self.failure else sorted(set(self.conflicts.values()))

    def conflict_of(self, topic: str) -> str:
        return self.conflicts.get(f"{topic}-value") or self.conflicts.get(f"{topic}-key", "")

    async def require(self, topic: str, ids: Collection[int], existed_at: int) -> str:
        """Copies the schemas of records that the source had by then. Says why they must wait."""
        if not self.is_on or not self._unknown(ids):
            return ""
        # Publishers must not queue behind a registry that hangs, or other topics would wait too.
        if self.failure and self._turn.locked():
            return _WAITING.format(self.failure)
        failure = self.failure
        async with self._turn:
            if self.failure and not failure:
                return _WAITING.format(self.failure)
            try:
                if self._unknown(ids) and self._passed_at <= existed_at:
                    await self._pass()
                # Binary data that only looks framed mostly names ids far above any real one.
                highest = max(self._copied.values(), default=0) + 10 * SCHEMA_ID_LEAP
                rest = self._unknown(ids) - self._refused.keys()
                if unknown := sorted(each for each in rest if 0 < each < highest):
                    await self._look_up(unknown[:_LOOKUPS])
            except SourceError as error:
                return _WAITING.format(error)
            if refused := sorted(self._unknown(ids) & self._refused.keys()):
                self._passed_at = 0  # So that the next try sees whether the conflict is gone.
                return f"its records wait for schema {refused[0]}: {self._refused[refused[0]]}"
            # Any of the missing versions may be the one that a guid or a header names.
            if NAMED_OTHERWISE in ids and (conflict := self.conflict_of(topic)):
                self._passed_at = 0
                return _WAITING.format(conflict)
        return ""

    async def copy(self) -> None:
        """Runs a pass, and keeps a failure of the source in `failure`."""
        if self.is_on:
            async with self._turn:
                with suppress(SourceError):
                    await self._pass()

    def _unknown(self, ids: Collection[int]) -> set[int]:
        return set(ids).difference(self._copied.values())

    def _is_foreign(self, subject: str) -> bool:
        """Whether it is named after a topic of another namespace."""
        stream = self._services.catalog.current.topics.get(topic_of(subject) or "")
        return stream is not None and stream.namespace != self._mirror.namespace

    def _is_wanted(self, subject: str) -> bool:
        if (topic := topic_of(subject)) is None:
            return True
        stream = self._services.catalog.current.topics.get(topic)
        is_copied = stream and stream.origin and stream.origin.mirror == self._mirror.name
        if stream and is_copied:
            return stream.is_mirroring
        return subject in self._named

    def _declaration(self, subject: str) -> Declaration | None:
        catalog, topic = self._services.catalog.current, subject.removesuffix("-value")
        stream = catalog.topics.get(topic) if topic != subject else None
        if not (stream and stream.schema.definition):
            return None
        filling = catalog.mirrors.get(stream.origin.mirror) if stream.origin else None
        url = filling.source.registry_url if filling and stream.is_mirroring else ""
        if url not in ("", self._mirror.source.registry_url):
            return None  # Its id may be that of another source.
        return Declaration(stream.schema.definition, stream.log_ids, bool(url))

    async def _pass(self) -> None:
        began = self._services.clock.now_ms()
        # Even while the source's registry is down, no new schema here may take one of its ids.
        await self._services.metadata.write(schemas.keep_above, 0, watermark=False)
        self._refused, conflicts = {}, dict[str, str]()
        try:
            async with source_registry(self._mirror, self._services.secrets) as source:
                # A subject in another context than the default one has ids of its own.
                listed = [name for name in await source.subjects() if not name.startswith(":.")]

                async def copy(subject: str) -> None:
                    try:
                        conflict = await self._copy_subject(source, subject)
                    except RequestRefused as error:
                        conflict = str(error)
                    if conflict:
                        conflicts[subject] = conflict

                await map_bounded(filter(self._is_wanted, listed), copy, _AT_ONCE)
                await self._copy_default_config(source)
        except SourceError as error:
            self.failure = str(error)
            raise
        self.failure, self.conflicts, self._passed_at = "", conflicts, began

    async def _look_up(self, ids: list[int]) -> None:
        """Copies the ids that only other subjects hold, or that replaced an erased version."""
        async with source_registry(self._mirror, self._services.secrets) as source:
            for holders in await map_bounded(ids, source.holders, _AT_ONCE):
                for holder in sorted(holders, key=lambda h: self._is_foreign(h.subject))[:1]:
                    if not self._is_foreign(holder.subject):
                        self._named.add(holder.subject)
                    self._copied.pop((holder.subject, holder.version), None)
                    if conflict := await self._copy_subject(source, holder.subject):
                        self.conflicts[holder.subject] = conflict

    async def _copy_subject(self, source: SourceRegistry, name: str) -> str:
        """Returns the subject's first conflict, if it has one."""
        numbers, conflict = await source.numbers(name), ""
        local = await self._registry.subject(name)
        present = {v.number: v for v in local.versions} if local else {}
        for number, deleted in numbers.items():
            if number not in present or present[number].schema_id != self._copied.get(
                (name, number)
            ):
                self._copied.pop((name, number), None)
                try:
                    await self._copy_version(source, (name, number), deleted, ())
                except SchemaConflict as error:
                    conflict = conflict or str(error)
        changed = {
            number: deleted
            for number, deleted in numbers.items()
            if (name, number) in self._copied
            and number in present
            and present[number].deleted != deleted
        }
        if changed:
            await self._services.metadata.write(
                schemas.mark_deleted, name, changed, watermark=False
            )
        if not conflict and (config := _config_of(await source.config(name))):
            local = await self._registry.subject(name)
            if local and local.config.changed(config) != local.config:
                with suppress(Stale):
                    await self._registry.change_config(local, config)
        return conflict

    async def _copy_version(
        self, source: SourceRegistry, place: _Place, deleted: bool, referrers: tuple[_Place, ...]
    ) -> None:
        if (version := await source.version(*place)) is None:
            if referrers:
                raise SchemaConflict("the source lacks version {1} of subject {0}".format(*place))
            return  # It has just been erased.
        write = self._services.metadata.write
        try:
            await write(schemas.keep_above, version.id, watermark=False)
            if self._is_foreign(place[0]):
                raise SchemaConflict(f"subject {place[0]} belongs to another namespace here")
            for reference in version.references or ():
                referred = reference.subject, reference.version
                if referred not in self._copied and referred not in (*referrers, place):
                    is_deleted = (await source.numbers(referred[0])).get(referred[1], False)
                    await self._copy_version(source, referred, is_deleted, (*referrers, place))
            fingerprint, contract = await self._fingerprint(version), version.contract
            new = Imported(*place, deleted, version.id, version.source(), contract, fingerprint)
            await write(
                schemas.store, self._mirror.namespace, new, self._declaration, watermark=True
            )
        except SchemaConflict as error:
            self._refused[version.id] = str(error)
            raise
        self._copied[place] = version.id

    async def _fingerprint(self, version: SourceVersion) -> str:
        """As a registration would give it, but beginning with the guid that records may name."""
        source, stored = version.source(), self._registry.schemas
        if source.format not in definitions.FORMATS.values() or "\0" in source.text:
            raise SchemaConflict(f"schema {version.id} is not Avro, JSON Schema or Protobuf text")
        try:
            definition = await stored.resolve(source)
            content = await stored.parsing(definitions.fingerprint, definition)
            settles = await stored.parsing(definitions.settles_indexes, definition)
            candidate = Candidate(source, definition, [], False, (content,), settles)
            [fingerprint] = candidate.fingerprints(version.contract)
        except InvalidSchema:  # Clients that can read it still get it by its id.
            fingerprint = hashlib.sha256(
                msgspec.json.encode([source, version.contract])
            ).hexdigest()
        return version.guid.hex + fingerprint[32:] if version.guid else fingerprint

    async def _copy_default_config(self, source: SourceRegistry) -> None:
        """It decides what producers may register after the move. One that is set here stays."""
        namespace = self._mirror.namespace
        if await self._services.metadata.read(schemas.has_default_config, namespace):
            return
        if config := _config_of(await source.config(None)):
            known = await self._registry.default_config(namespace)
            if known.changed(config) != known:
                await self._registry.change_default_config(namespace, config)


def _config_of(answer: dict[str, object]) -> dict[str, object]:
    """Those of a source's settings that the built-in registry has."""
    try:
        changes = read_changes({k: v for k, v in answer.items() if k in _SETTINGS and v})
    except (InvalidConfig, InvalidSchema):
        return {}
    return {} if UNSET.changed(changes) == UNSET else changes
