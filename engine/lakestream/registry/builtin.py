"""The schema registry that lives in the metadata store.

`web.registry` serves it over HTTP, and checks each call against `registry.access`.
"""

from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from lakestream.api.errors import OlderProcesses, StoreUnavailable
from lakestream.metadata.journal.position import has_unshipped
from lakestream.metadata.store import MetadataStore
from lakestream.registry import identity, sql, values
from lakestream.registry.config import CompatibilityLevel, Config
from lakestream.registry.contracts import Contract
from lakestream.registry.identity import Candidate
from lakestream.registry.stored import StoredSchemas
from lakestream.registry.values import SchemaSource, Stale, Subject, Version
from lakestream.schemas import definitions, errors
from lakestream.schemas.definitions import Definition
from lakestream.schemas.errors import InvalidSchema, RegistryUnavailable, shorten
from lakestream.schemas.limits import MAX_VERSIONS
from lakestream.schemas.source import RegisteredSchema, SchemaOfGuid

_PAGE = 1000
_NO_CONTRACT = Contract()


class BuiltinRegistry:
    """Stores subjects and checks their compatibility. It is also the streams' `SchemaRegistry`.

    A call that changes a `Subject` raises `Stale` if that is no longer as it was read.
    """

    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata
        self.schemas = StoredSchemas(metadata)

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
            definition = self.schemas.definition
            return {i: RegisteredSchema(await definition(i), v) for i, v in versions.items()}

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
            return await self.schemas.definition(found[0].schema_id) if found else None

    async def declare(self, subject: str, namespace: str, definition: Definition) -> int:
        with _as_outage():
            while True:
                with suppress(Stale):
                    read = await self._own_subject(subject, namespace)
                    source = SchemaSource(definition.format, definition.text)
                    candidate = await self.candidate(
                        source, bool((await self.config(read)).normalize)
                    )
                    live = read.visible()
                    # With any contract: a Stream has none, and must not undo a newer version.
                    same = await self.schemas.find(candidate, _NO_CONTRACT, live, lookup=False)
                    alike = self.schemas.alike(candidate, live, lookup=False)
                    if found := same or await anext(alike, None):
                        return (await self._once_shipped(found)).schema_id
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
        definition, parsing = await self.schemas.resolve(source), self.schemas.parsing
        await parsing(definitions.validate, definition)
        as_given = content = await parsing(definitions.fingerprint, definition)
        if normalize:
            text = await parsing(definitions.normalized, definition)
            source, definition = replace(source, text=text), replace(definition, text=text)
            content = await parsing(definitions.fingerprint, definition)
        # Under a normalized Protobuf text the indexes count otherwise, so it stands alone.
        contents = (content,) if source.format == "PROTOBUF" else (as_given, content)
        settles = await parsing(definitions.settles_indexes, definition)
        return Candidate(source, definition, referred_ids, normalize, contents, settles)

    async def look_up(
        self, subject: Subject, candidate: Candidate, contract: Contract, deleted: bool
    ) -> Version | None:
        """Finds the schema with that contract, or else with the one that it would be given."""
        find = partial(self.schemas.find, candidate, versions=subject.visible(deleted), lookup=True)
        if found := await find(contract):
            return found
        completed = await self._completed(subject, await self.config(subject), contract)
        return None if completed == contract else await find(completed)

    async def register(
        self,
        subject: Subject,
        candidate: Candidate,
        contract: Contract = _NO_CONTRACT,
        number: int = 0,
    ) -> Version:
        """Returns the version that holds the schema, which is added if it is new and compatible.

        A positive `number` is the one that the version must have, and -1 asks for the latest.
        """
        config, live = await self.config(subject), subject.visible()
        completed = await self._completed(subject, config, contract)
        among = live[-1:] if number < 0 else [v for v in live if number in (0, v.number)]
        if live and await self._clears(live[-1], contract):
            among = [v for v in among if await self._has_parts(v, contract)]
        asked = [contract] if completed != contract and not config.shapes_contracts() else []
        for each in *asked, completed:
            if existing := await self.schemas.find(candidate, each, among, lookup=False):
                return await self._once_shipped(existing)
        if number > 0 and number != subject.next_number:
            raise InvalidSchema(f"its version must be {subject.next_number}, the subject's next")
        if len(subject.versions) >= MAX_VERSIONS:
            raise InvalidSchema(f"the subject has {MAX_VERSIONS} versions; delete some permanently")
        if number or completed.number or (await self._inherited(subject, contract)).number:
            completed = completed.numbered(subject.next_number)
        completed.check()
        if problems := await self.conflicts(subject, candidate, contract):
            raise errors.IncompatibleSchema(
                f"the schema is incompatible with subject {shorten(subject.name)}, whose level is"
                f" {config.compatibility_level}: {'; '.join(problems)}"
            )
        source = candidate.source
        await self.schemas.catch_up(source.format, subject.namespace)
        of = partial(identity.both_forms, source.references)
        forms = await self.schemas.parsing(of, candidate.definition)
        fingerprint = candidate.fingerprints(completed)[-1]
        new = values.NewSchema(
            source, completed, fingerprint, forms, candidate.normalize, candidate.referred_ids
        )
        version = await self._metadata.write(sql.add_version, subject, new, watermark=True)
        return await self._once_shipped(version)

    async def _once_shipped(self, version: Version) -> Version:
        """Or a record could outlive its schema. One that exists may come from a failed request."""
        if await self._metadata.read(has_unshipped, "registry_versions"):
            await self._metadata.shipped(at_once=True)
        return version

    async def delete(self, subject: Subject, numbers: list[int], erase: bool) -> None:
        """Soft-deletes or erases those versions. Raises `StillReferenced` or `Stale`."""
        await self._metadata.write(sql.delete_versions, subject, numbers, erase, watermark=False)

    async def change_config(self, subject: Subject, changes: dict[str, Any] | None) -> None:
        await self._metadata.write(sql.change_config, subject, changes, watermark=True)

    async def change_default_config(self, namespace: str, changes: dict[str, Any] | None) -> None:
        await self._metadata.write(sql.change_default_config, namespace, changes, watermark=True)

    async def conflicts(
        self,
        subject: Subject,
        candidate: Candidate,
        contract: Contract,
        against: Version | None = None,
    ) -> list[str]:
        """Says how the schema breaks the subject's level. `against` checks one version alone."""
        config, new = await self.config(subject), candidate.definition
        level = str(config.compatibility_level)
        if level == CompatibilityLevel.NONE:
            return []
        earlier = [against] if against else subject.visible()
        if key := config.compatibility_group:
            group = (await self._completed(subject, config, contract)).properties.get(key)
            earlier = [
                version
                for version in earlier
                if (await self.schemas.contract(version.schema_id)).properties.get(key) == group
            ]
        for version in reversed(earlier) if level.endswith("TRANSITIVE") else earlier[-1:]:
            old, number = await self.schemas.definition(version.schema_id), version.number
            checks = []
            if not level.startswith("FORWARD"):
                checks.append((new, old, f"it cannot read what version {number} wrote"))
            if not level.startswith("BACKWARD"):
                checks.append((old, new, f"version {number} cannot read what it writes"))
            for reader, writer, direction in checks:
                if found := await self.schemas.parsing(
                    definitions.incompatibilities, reader, writer
                ):
                    return [f"{direction} ({problem})" for problem in found[:5]]
        return []

    async def config(self, subject: Subject) -> Config:
        """Returns the config in force, which always has a level."""
        return subject.config.inheriting(await self.default_config(subject.namespace))

    async def default_config(self, namespace: str | None) -> Config:
        return await self._metadata.read(sql.default_config, namespace or values.CLUSTER_WIDE)

    async def id_of(self, guid: UUID) -> int | None:
        return (await self._metadata.read(sql.ids_of_guids, [guid])).get(guid)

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

    async def _inherited(self, subject: Subject, contract: Contract) -> Contract:
        """Takes each part that the contract lacks from the subject's latest version."""
        if not (live := subject.visible()):
            return contract
        return contract.following(await self.schemas.contract(live[-1].schema_id))

    async def _completed(self, subject: Subject, config: Config, contract: Contract) -> Contract:
        """Returns the contract that a new version would get, without an inherited number."""
        inherited = await self._inherited(subject, contract)
        merged = config.defaults.under(inherited).under(config.overrides)
        return merged if contract.number else merged.numbered(None)

    async def _clears(self, latest: Version, contract: Contract) -> bool:
        """Whether the contract has an empty part where that version has something.

        Only then does an empty part differ from none: an older version without it will not do.
        """
        if contract == (bare := contract.without_empty_parts()):
            return False
        before = (await self.schemas.contract(latest.schema_id)).without_empty_parts()
        return bare.following(before) != contract.following(before).without_empty_parts()

    async def _has_parts(self, version: Version, contract: Contract) -> bool:
        stored = await self.schemas.contract(version.schema_id)
        return stored.following(contract) == stored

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
    except (StoreUnavailable, OlderProcesses) as error:
        raise RegistryUnavailable(f"the schema registry failed: {error}") from None
    except Stale:
        raise RegistryUnavailable("a schema was deleted while it was being read") from None
