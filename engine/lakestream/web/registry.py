"""The routes of Confluent's schema registry API, over the built-in registry.

What a client may not read looks as if it were not there.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from lakestream.api.catalog import Catalog
from lakestream.api.errors import StoreUnavailable
from lakestream.api.units import MIB
from lakestream.api.users import Operation
from lakestream.registry import values
from lakestream.registry.access import SubjectAccess
from lakestream.registry.builtin import BuiltinRegistry, Candidate, unknown_reference
from lakestream.registry.values import CompatibilityLevel, Subject, SubjectVersion, Version
from lakestream.runtime.logging import warn_rate_limited
from lakestream.schemas import definitions
from lakestream.schemas.errors import IncompatibleSchema, InvalidSchema, RegistryUnavailable
from lakestream.schemas.limits import MAX_REFERENCES, MAX_SUBJECT_LENGTH
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.web.auth import ACCESS
from lakestream.web.responses import HttpError

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_Route = Callable[["_Request"], Awaitable[Any]]
_CONTENT_TYPE = "application/vnd.schemaregistry.v1+json"
_READ = Operation.DESCRIBE
_LATEST = "latest", "-1"  # How a path names a subject's newest version.
_INT32_MAX = 2**31 - 1
MAX_LISTING_BYTES = 4 * MIB
_ENTRY_BYTES = 64  # What an entry of a listing counts as, besides its subject's name.


class _RequestBody(values.SchemaBody):
    id: int | None = None
    version: int | None = None
    metadata: Any = None
    rule_set: Any = None


def application(registry: BuiltinRegistry, catalog: CatalogCache) -> web.Application:
    subject, schema = "/subjects/{subject:[^/]+}", "/schemas/ids/{id}"
    version, config = subject + "/versions/{version}", "/config/{subject:[^/]+}"
    routes: list[tuple[str, str, _Route]] = [
        ("GET", "/", _constant({})),
        ("GET", "/contexts", _constant(["."])),
        ("GET", "/mode", _constant({"mode": "READWRITE"})),
        ("GET", "/mode/{subject:[^/]+}", _constant({"mode": "READWRITE"})),
        ("GET", "/schemas/types", _constant(sorted(definitions.FORMATS.values()))),
        ("GET", schema, _Request.schema),
        ("GET", schema + "/schema", _Request.schema_text),
        ("GET", schema + "/subjects", _Request.schema_subjects),
        ("GET", schema + "/versions", _Request.schema_versions),
        ("GET", "/subjects", _Request.subjects),
        ("POST", subject, _Request.look_up),
        ("DELETE", subject, _Request.delete_subject),
        ("GET", subject + "/versions", _Request.versions),
        ("POST", subject + "/versions", _Request.register),
        ("GET", version, _Request.version),
        ("DELETE", version, _Request.delete_version),
        ("GET", version + "/schema", _Request.version_text),
        ("GET", version + "/referencedby", _Request.referenced_by),
        ("POST", f"/compatibility{subject}/versions", _Request.check),
        ("POST", f"/compatibility{version}", _Request.check),
        ("GET", "/config", _Request.level),
        ("PUT", "/config", _Request.set_level),
        ("DELETE", "/config", _Request.unset_level),
        ("GET", config, _Request.level),
        ("PUT", config, _Request.set_level),
        ("DELETE", config, _Request.unset_level),
        ("*", "/{rest:.*}", _Request.unknown),
    ]

    async def handle(act: _Route, request: web.Request) -> web.Response:
        return await _respond(lambda: act(_Request(registry, catalog.current, request)))

    app = web.Application()
    app.add_routes(web.route(method, path, partial(handle, act)) for method, path, act in routes)
    return app


def error_body(error: HttpError) -> object:
    """Words an error as Confluent's registry does."""
    return {"error_code": error.code, "message": str(error)}


def _constant(result: Any) -> _Route:
    return lambda _: asyncio.sleep(0, result)


async def _respond(act: Callable[[], Awaitable[Any]]) -> web.Response:
    """Runs a route and encodes its result or error. It starts over if another writer came first."""
    while True:
        try:
            result = await act()
            body = result if isinstance(result, bytes) else msgspec.json.encode(result)
            return web.Response(body=body, content_type=_CONTENT_TYPE)
        except values.Stale:
            continue
        except HttpError as refused:
            error = HttpError(refused.code, str(refused))  # Keeping its frames would form a cycle.
        except InvalidSchema as cause:
            error = HttpError(42201, f"Invalid schema: {cause}")
        except IncompatibleSchema as cause:
            error = HttpError(409, str(cause))
        except values.StillReferenced:
            error = HttpError(42206, "Another schema refers to it; delete that one first")
        except (StoreUnavailable, RegistryUnavailable) as cause:
            warn_rate_limited(logger, "registry", "A schema registry request failed: %s", cause)
            error = HttpError(50301, "The broker cannot use its stores; its log has the cause")
        return web.json_response(error_body(error), status=error.status, content_type=_CONTENT_TYPE)


class _Request:
    """One request, with a public method for each route."""

    def __init__(self, registry: BuiltinRegistry, catalog: Catalog, request: web.Request) -> None:
        self._registry, self._request = registry, request
        self._access = SubjectAccess(request[ACCESS], catalog)
        self._offset = _number(request.query.get("offset", ""))
        self._limit = _number(request.query.get("limit", "")) or None

    async def schema(self) -> dict[str, Any]:
        return await self._schema_json(await self._schema_id())

    async def schema_text(self) -> bytes:
        return str((await self.schema())["schema"]).encode()

    async def schema_subjects(self) -> list[str]:
        return await self._listing(row.subject async for row in self._versions_of_schema())

    async def schema_versions(self) -> list[dict[str, Any]]:
        rows = self._versions_of_schema()
        found = await self._listing((row.subject, row.version) async for row in rows)
        return [{"subject": subject, "version": version} for subject, version in found]

    async def subjects(self) -> list[str]:
        prefix = self._request.query.get("subjectPrefix", "").removeprefix(":*:")
        subjects = _subjects_of(self._readable(self._registry.subject_versions()))
        listed = (name async for name, deleted in subjects if self._listed(deleted))
        return await self._listing(name async for name in listed if name.startswith(prefix))

    async def versions(self) -> list[int]:
        subject = await self._subject(_READ)
        numbers = [version.number for version in subject.versions if self._listed(version.deleted)]
        if not numbers:
            raise _no_subject(subject.name)
        return numbers[self._offset :][: self._limit]

    async def version(self) -> dict[str, Any]:
        try:
            subject = await self._subject(_READ)
        except HttpError:
            if not await self._is_imported():
                raise
            subject = await self._stored(self._name())
        return await self._version_json(subject, self._version(subject, self._flag("deleted")))

    async def version_text(self) -> bytes:
        return str((await self.version())["schema"]).encode()

    async def referenced_by(self) -> list[int]:
        subject = await self._subject(_READ)
        number = self._version(subject, deleted=True).number
        rows = self._registry.subject_versions(referring_to=(subject.name, [number]))
        ids = sorted({row.schema_id async for row in self._readable(rows) if not row.deleted})
        return ids[self._offset :][: self._limit]

    async def look_up(self) -> dict[str, Any]:
        subject = await self._subject(_READ)
        versions = subject.visible(self._flag("deleted"))
        if not versions:
            raise _no_subject(subject.name)
        found = (await self._candidate()).among(versions)
        if found is None:
            raise HttpError(40403, "Schema not found")
        return await self._version_json(subject, found)

    async def register(self) -> dict[str, Any]:
        subject = await self._subject(Operation.WRITE)
        version = await self._registry.register(subject, await self._candidate())
        return await self._version_json(subject, version)

    async def check(self) -> dict[str, Any]:
        subject, against = await self._subject(_READ), None
        asked = self._request.match_info.get("version")
        if asked is not None and (subject.visible() or asked not in _LATEST):
            against = self._version(subject, deleted=False)
        problems = await self._registry.conflicts(subject, await self._candidate(), against)
        verbose = {"messages": problems} if self._flag("verbose") else {}
        return {"is_compatible": not problems, **verbose}

    async def delete_subject(self) -> list[int]:
        subject, permanent = await self._subject(Operation.DELETE), self._flag("permanent")
        if not subject.versions:
            raise _no_subject(subject.name)
        if permanent and subject.visible():
            raise HttpError(40405, "Delete the subject without permanent=true first")
        numbers = [version.number for version in subject.visible(permanent)]
        if not numbers:
            raise HttpError(40404, "The subject is deleted; set permanent=true to erase it")
        await self._registry.delete(subject, numbers, permanent)
        return numbers

    async def delete_version(self) -> int:
        subject, permanent = await self._subject(Operation.DELETE), self._flag("permanent")
        latest = self._request.match_info["version"] in _LATEST
        version = self._version(subject, deleted=permanent or not latest)
        if permanent and not version.deleted:
            raise HttpError(40407, "Delete the version without permanent=true first")
        if version.deleted and not permanent:
            raise HttpError(40406, "The version is deleted; set permanent=true to erase it")
        await self._registry.delete(subject, [version.number], permanent)
        return version.number

    async def level(self) -> dict[str, str]:
        if "subject" not in self._request.match_info:
            return {"compatibilityLevel": await self._registry.default_level(self._scope())}
        subject = await self._subject(_READ)
        if subject.compatibility is None and not self._flag("defaultToGlobal"):
            why = f"Subject '{subject.name}' has no compatibility level of its own"
            raise HttpError(40408, why)
        return {"compatibilityLevel": await self._registry.level(subject)}

    async def set_level(self) -> dict[str, str]:
        body = await self._body(dict[str, Any], 42203)
        level = str(body.pop("compatibility", None) or body.get("compatibilityLevel")).upper()
        for name, value in body.items():
            if value and name != "compatibilityLevel":
                raise HttpError(42203, f"This registry has no setting {name[:80]}")
        if level not in CompatibilityLevel.__members__:
            known = ", ".join(CompatibilityLevel)
            raise HttpError(42203, f"The compatibility level must be one of {known}")
        await self._put_level(level)
        return {"compatibility": level}

    async def unset_level(self) -> dict[str, str]:
        before = await self.level()
        await self._put_level(None)
        return before

    async def unknown(self) -> None:
        raise HttpError(404, f"This registry has no {self._request.method} for that path")

    async def _put_level(self, level: str | None) -> None:
        if "subject" in self._request.match_info:
            await self._registry.set_level(await self._subject(Operation.ALTER), level)
        elif self._access.may_alter_defaults():
            await self._registry.set_default_level(self._scope(), level)
        else:
            raise HttpError(40301, "Setting the namespace's default needs Alter on the topic *")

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
        if operation is _READ:
            raise _no_subject(subject.name)
        raise HttpError(40301, f"The user may not {operation} subject '{subject.name}'")

    async def _is_imported(self) -> bool:
        """Says whether a schema that the client may read refers, at any depth, to this version."""
        number = _number(self._request.match_info["version"])
        waiting = [(self._name(), number)] if number else []
        for name, version in waiting:
            async for row in self._registry.subject_versions(referring_to=(name, [version])):
                if self._access.allows(_READ, row.subject, row.namespace):
                    return True
                above = row.subject, row.version
                if len(waiting) < MAX_REFERENCES and above not in waiting:
                    waiting.append(above)
        return False

    def _version(self, subject: Subject, deleted: bool) -> Version:
        asked, versions = self._request.match_info["version"], subject.visible(deleted)
        latest = asked in _LATEST
        if not latest and not _number(asked):
            raise HttpError(42202, f"A version is `latest` or a number from 1 to {_INT32_MAX}")
        if not versions:
            raise _no_subject(subject.name)
        found = versions if latest else [v for v in versions if v.number == int(asked)]
        if not found:
            raise HttpError(40402, f"Version {asked} not found")
        return found[-1]

    async def _schema_id(self) -> int:
        """Returns the path's schema id, if the client may read that schema."""
        schema_id = _number(self._request.match_info["id"])
        if not await anext(self._readable(self._registry.subject_versions([schema_id])), None):
            raise HttpError(40403, f"Schema {schema_id} not found")
        return schema_id

    async def _versions_of_schema(self) -> AsyncIterator[SubjectVersion]:
        async for row in self._readable(self._registry.subject_versions([await self._schema_id()])):
            if self._flag("deleted") or not row.deleted:
                yield row

    def _readable(self, rows: AsyncIterator[SubjectVersion]) -> AsyncIterator[SubjectVersion]:
        return (row async for row in rows if self._access.allows(_READ, row.subject, row.namespace))

    async def _listing(self, entries: AsyncIterator[_T]) -> list[_T]:
        """Returns the part that `offset` and `limit` ask for. Equal neighbours count once."""
        kept: list[_T] = []
        skipped, size, last = 0, 0, None
        async for entry in entries:
            if entry == last:
                continue
            last = entry
            if skipped < self._offset:
                skipped += 1
                continue
            kept.append(entry)
            size += _ENTRY_BYTES + len(str(entry))
            if size > MAX_LISTING_BYTES:
                raise HttpError(422, "The listing is too long: page it with `offset` and `limit`")
            if len(kept) == self._limit:
                break
        return kept

    async def _candidate(self) -> Candidate:
        body = await self._body(_RequestBody, 42201)
        chosen = {"id": (body.id or 0) > 0, "version": (body.version or 0) > 0}
        for name, given in {**chosen, "metadata": body.metadata, "ruleSet": body.rule_set}.items():
            if given:
                raise InvalidSchema(f"this registry does not take `{name}`")
        source = body.source()
        if source.format not in definitions.FORMATS.values():
            raise InvalidSchema("schemaType must be AVRO, JSON or PROTOBUF")
        definitions.check_size(source.text, len(source.references))
        for reference in source.references:
            _checked_name(reference.name)
            referred = await self._stored(_checked_name(reference.subject))
            if not self._access.allows(_READ, referred.name, referred.namespace):
                raise unknown_reference(reference)
        return await self._registry.candidate(source, self._flag("normalize"))

    async def _version_json(self, subject: Subject, version: Version) -> dict[str, Any]:
        names = {"subject": subject.name, "version": version.number, "id": version.schema_id}
        return names | await self._schema_json(version.schema_id)

    async def _schema_json(self, schema_id: int) -> dict[str, Any]:
        source = await self._registry.source(schema_id)
        shown: dict[str, Any] = {"schemaType": source.format, "schema": source.text}
        if source.format == "PROTOBUF" and self._request.query.get("format") == "serialized":
            shown["schema"] = await self._registry.serialized(schema_id)
        return shown | ({"references": source.references} if source.references else {})

    async def _body(self, kind: type[_T], code: int) -> _T:
        try:
            data = (await self._request.read()).removeprefix(b"\xef\xbb\xbf")
            return msgspec.json.decode(data, type=kind)
        except (ValueError, RecursionError) as error:
            raise HttpError(code, f"The request body is not valid: {error}") from None

    def _flag(self, name: str) -> bool:
        return self._request.query.get(name, "").lower() == "true"

    def _listed(self, deleted: bool) -> bool:
        if self._flag("deletedOnly") or self._flag("deleted_only"):  # The Python client's spelling.
            return deleted
        return not deleted or self._flag("deleted")


async def _subjects_of(rows: AsyncIterator[SubjectVersion]) -> AsyncIterator[tuple[str, bool]]:
    """Yields each subject's name, and whether all its versions are deleted."""
    name, deleted = "", True
    async for row in rows:
        if name and name != row.subject:
            yield name, deleted
            deleted = True
        name, deleted = row.subject, deleted and row.deleted
    if name:
        yield name, deleted


def _number(text: str) -> int:
    """Reads a positive 32-bit number, and gives 0 for anything else."""
    valid = text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _INT32_MAX
    return int(text) if valid else 0


def _checked_name(name: str) -> str:
    if not 0 < len(name) <= MAX_SUBJECT_LENGTH or not name.isprintable():
        raise HttpError(42208, f"A name has 1 to {MAX_SUBJECT_LENGTH} printable characters")
    return name


def _no_subject(name: str) -> HttpError:
    return HttpError(40401, f"Subject '{name}' not found")
