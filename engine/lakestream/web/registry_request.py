"""Reads what a request to the schema registry names and sends, and checks the client's rights.

What the client may not read looks as if it were not there.
"""

from collections.abc import AsyncIterator
from typing import TypeVar
from uuid import UUID

import msgspec
from aiohttp import web

from lakestream.api.catalog import Catalog
from lakestream.api.users import Operation
from lakestream.registry import values
from lakestream.registry.access import SubjectAccess
from lakestream.registry.builtin import BuiltinRegistry, unknown_reference
from lakestream.registry.contracts import Contract, Metadata, RuleSet
from lakestream.registry.identity import Candidate
from lakestream.registry.values import Subject, SubjectVersion, Version
from lakestream.schemas import definitions
from lakestream.schemas.errors import (
    InvalidSchema,
    shorten,
)
from lakestream.schemas.limits import MAX_REFERENCES, MAX_SUBJECT_LENGTH
from lakestream.web.auth import ACCESS
from lakestream.web.responses import HttpError

_T = TypeVar("_T")
READ = Operation.DESCRIBE
LATEST = "latest", "-1"  # How a path names a subject's newest version.
_INT32_MAX = 2**31 - 1


class _RequestBody(msgspec.Struct, rename="camel"):
    schema: str | None = None
    schema_type: str | None = None
    references: list[values.Reference] | None = None
    id: int | None = None
    version: int | None = None
    metadata: Metadata | None = None
    rule_set: RuleSet | None = None

    def source(self) -> values.SchemaSource:
        return values.SchemaBody(self.schema or "", self.schema_type, self.references).source()

    def contract(self) -> Contract:
        return Contract(self.metadata, self.rule_set)


class RegistryRequest:
    """One request, with its client's rights. `web.registry` adds the routes."""

    def __init__(self, registry: BuiltinRegistry, catalog: Catalog, request: web.Request) -> None:
        self._registry, self._request = registry, request
        self._access = SubjectAccess(request[ACCESS], catalog)
        self._offset = _number(request.query.get("offset", ""))
        self._limit = _number(request.query.get("limit", "")) or None

    def _scope(self) -> str:
        access = self._access.access
        return access.namespace if access.user else values.CLUSTER_WIDE

    def _name(self) -> str:
        return _checked_name(self._request.match_info["subject"])

    async def _stored(self, name: str) -> Subject:
        stored = await self._registry.subject(name)
        return stored or Subject(name, self._access.owner_of_new(name))

    async def _subject(self, operation: Operation) -> Subject:
        subject = await self._stored(self._name())
        if self._access.allows(operation, subject.name, subject.namespace):
            return subject
        if operation is READ:
            raise no_subject(subject.name)
        raise HttpError(40301, f"The user may not {operation} subject '{subject.name}'")

    async def _is_imported(self) -> bool:
        """Says whether a schema that the client may read refers, at any depth, to this version."""
        number = _number(self._request.match_info["version"])
        waiting = [(self._name(), number)] if number else []
        for name, version in waiting:
            async for row in self._registry.subject_versions(referring_to=(name, [version])):
                if self._access.allows(READ, row.subject, row.namespace):
                    return True
                above = row.subject, row.version
                if len(waiting) < MAX_REFERENCES and above not in waiting:
                    waiting.append(above)
        return False

    def _version(self, subject: Subject, deleted: bool) -> Version:
        asked, versions = self._request.match_info["version"], subject.visible(deleted)
        latest = asked in LATEST
        if not latest and not _number(asked):
            raise HttpError(42202, f"A version is `latest` or a number from 1 to {_INT32_MAX}")
        if not versions:
            raise no_subject(subject.name)
        found = versions if latest else [v for v in versions if v.number == int(asked)]
        if not found:
            raise HttpError(40402, f"Version {asked} not found")
        return found[-1]

    async def _schema_id(self) -> int:
        """Returns the id of the schema that the path names, if the client may read it."""
        path, schema_id = self._request.match_info, 0
        if "id" in path:
            schema_id = _number(path["id"])
        elif guid := _guid(path["guid"]):
            schema_id = await self._registry.id_of(guid) or 0
        if not await anext(self._readable(self._registry.subject_versions([schema_id])), None):
            raise HttpError(40403, f"Schema {shorten(path.get('id') or path['guid'])} not found")
        return schema_id

    def _readable(self, rows: AsyncIterator[SubjectVersion]) -> AsyncIterator[SubjectVersion]:
        return (row async for row in rows if self._access.allows(READ, row.subject, row.namespace))

    async def _schema_body(self) -> _RequestBody:
        body = await self._body(_RequestBody, 42201)
        if (body.id or 0) > 0:
            raise InvalidSchema("this registry does not take `id`")
        body.contract().check()
        return body

    async def _candidate(self, subject: Subject, source: values.SchemaSource) -> Candidate:
        if source.format not in definitions.FORMATS.values():
            raise InvalidSchema("schemaType must be AVRO, JSON or PROTOBUF")
        definitions.check_size(source.text, len(source.references))
        for reference in source.references:
            _checked_name(reference.name)
            referred = await self._stored(_checked_name(reference.subject))
            if not self._access.allows(READ, referred.name, referred.namespace):
                raise unknown_reference(reference)
        normalize = self._flag("normalize") or (await self._registry.config(subject)).normalize
        return await self._registry.candidate(source, bool(normalize))

    async def _body(self, kind: type[_T], code: int) -> _T:
        try:
            data = (await self._request.read()).removeprefix(b"\xef\xbb\xbf")
            return msgspec.json.decode(data, type=kind)
        except (ValueError, RecursionError) as error:
            raise HttpError(code, f"The request body is not valid: {error}") from None

    def _prefix(self) -> str:
        return self._request.query.get("subjectPrefix", "").removeprefix(":*:")

    def _flag(self, name: str) -> bool:
        return self._request.query.get(name, "").lower() == "true"


def _number(text: str) -> int:
    """Reads a positive 32-bit number, and gives 0 for anything else."""
    valid = text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _INT32_MAX
    return int(text) if valid else 0


def _guid(text: str) -> UUID | None:
    try:
        return UUID(text)
    except ValueError:
        return None


def _checked_name(name: str) -> str:
    if not 0 < len(name) <= MAX_SUBJECT_LENGTH or not name.isprintable():
        raise HttpError(42208, f"A name has 1 to {MAX_SUBJECT_LENGTH} printable characters")
    return name


def no_subject(name: str) -> HttpError:
    return HttpError(40401, f"Subject '{name}' not found")
