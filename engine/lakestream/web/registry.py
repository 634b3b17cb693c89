"""Confluent's schema registry API, on the built-in registry.

What a caller may not read looks as if it were not there.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from aiohttp import web

from lakestream.api.errors import StoreUnavailable
from lakestream.api.units import MIB
from lakestream.api.users import Operation
from lakestream.registry import sql as rows
from lakestream.registry.access import SubjectAccess
from lakestream.registry.builtin import BuiltinRegistry, Candidate, Level, unknown_reference
from lakestream.registry.sql import Place, Reference, Source, Stale, Subject, Version
from lakestream.runtime.logging import warn_rate_limited
from lakestream.schemas import definitions
from lakestream.schemas.errors import IncompatibleSchema, InvalidSchema, RegistryUnavailable
from lakestream.schemas.limits import MAX_REFERENCES, MAX_SUBJECT_LENGTH
from lakestream.web.auth import access_of

if TYPE_CHECKING:
    from lakestream.storage.engine import Engine

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_CONTENT_TYPE = "application/vnd.schemaregistry.v1+json"
_READ = Operation.DESCRIBE
_LARGEST = 2**31 - 1
_PAGE = 1000
MAX_LISTING_BYTES = 4 * MIB
_ENTRY_BYTES = 64  # Besides a subject's name.


class _HttpError(Exception):
    """The code is Confluent's: an HTTP status, with two more digits where it has them."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class _SchemaBody(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[Reference] | None = None
    id: int | None = None
    version: int | None = None
    metadata: Any = None
    rule_set: Any = None


def application(engine: Engine) -> web.Application:
    registry = BuiltinRegistry(engine.metadata)
    subject, schema = "/subjects/{subject:[^/]+}", "/schemas/ids/{id}"
    version = subject + "/versions/{version}"
    routes: list[tuple[str, str, Callable[[_Call], Awaitable[Any]]]] = [
        ("GET", "/", _constant({})),
        ("GET", "/contexts", _constant(["."])),
        ("GET", "/mode", _constant({"mode": "READWRITE"})),
        ("GET", "/mode/{subject:[^/]+}", _constant({"mode": "READWRITE"})),
        ("GET", "/schemas/types", _constant(sorted(definitions.FORMATS.values()))),
        ("GET", schema, _Call.schema),
        ("GET", schema + "/schema", _Call.schema_text),
        ("GET", schema + "/subjects", _Call.schema_subjects),
        ("GET", schema + "/versions", _Call.schema_versions),
        ("GET", "/subjects", _Call.subjects),
        ("POST", subject, _Call.look_up),
        ("DELETE", subject, _Call.delete_subject),
        ("GET", subject + "/versions", _Call.versions),
        ("POST", subject + "/versions", _Call.register),
        ("GET", version, _Call.version),
        ("DELETE", version, _Call.delete_version),
        ("GET", version + "/schema", _Call.version_text),
        ("GET", version + "/referencedby", _Call.referenced_by),
        ("POST", f"/compatibility{subject}/versions", _Call.check),
        ("POST", f"/compatibility{version}", _Call.check),
        *(
            (method, path, act)
            for path in ("/config", "/config/{subject:[^/]+}")
            for method, act in [
                ("GET", _Call.level),
                ("PUT", _Call.set_level),
                ("DELETE", _Call.unset_level),
            ]
        ),
        ("*", "/{rest:.*}", _Call.unknown),
    ]

    def handler(act: Callable[[_Call], Awaitable[Any]]) -> Any:
        async def handle(request: web.Request) -> web.Response:
            return await _answer(lambda: act(_Call(engine, registry, request)))

        return handle

    app = web.Application()
    app.add_routes([web.route(method, path, handler(act)) for method, path, act in routes])
    return app


def _constant(answer: Any) -> Callable[[_Call], Awaitable[Any]]:
    return lambda _: asyncio.sleep(0, answer)


async def _answer(act: Callable[[], Awaitable[Any]]) -> web.Response:
    while True:
        try:
            result = await act()
            body = result if isinstance(result, bytes) else msgspec.json.encode(result)
            return web.Response(body=body, content_type=_CONTENT_TYPE)
        except Stale:
            continue  # another writer got there first
        except _HttpError as error:
            code, message = error.code, str(error)
        except InvalidSchema as error:
            code, message = 42201, f"Invalid schema: {error}"
        except IncompatibleSchema as error:
            code, message = 409, str(error)
        except rows.StillReferenced:
            code, message = 42206, "Another schema refers to it; delete that one first"
        except (StoreUnavailable, RegistryUnavailable) as error:
            warn_rate_limited(log, "registry", "A schema registry request failed: %s", error)
            code, message = 50301, "The broker cannot use its stores; its log has the cause"
        return web.json_response(
            {"error_code": code, "message": message},
            status=int(str(code)[:3]),
            content_type=_CONTENT_TYPE,
        )


class _Call:
    def __init__(self, engine: Engine, registry: BuiltinRegistry, request: web.Request) -> None:
        self._store = engine.metadata
        self._registry = registry
        self._request = request
        self._access = SubjectAccess(access_of(request), engine.catalog.current)

    async def schema(self) -> dict[str, Any]:
        return await self._shown(await self._schema_id())

    async def schema_text(self) -> bytes:
        return str((await self.schema())["schema"]).encode()

    async def schema_subjects(self) -> list[str]:
        return await self._listing(place.subject async for place in self._places_of_schema())

    async def schema_versions(self) -> list[dict[str, Any]]:
        found = await self._listing((p.subject, p.version) async for p in self._places_of_schema())
        return [{"subject": subject, "version": version} for subject, version in found]

    async def subjects(self) -> list[str]:
        prefix = self._request.query.get("subjectPrefix", "").removeprefix(":*:")

        def wanted(name: str, deleted: bool) -> bool:
            return name.startswith(prefix) and self._listed(deleted)

        subjects = _subjects_of(self._readable(rows.places))
        return await self._listing(name async for name, gone in subjects if wanted(name, gone))

    async def versions(self) -> list[int]:
        subject = await self._subject(_READ)
        numbers = [version.number for version in subject.versions if self._listed(version.deleted)]
        if not numbers:
            raise _no_subject(subject.name)
        return self._part(numbers)

    async def version(self) -> dict[str, Any]:
        try:
            subject = await self._subject(_READ)
        except _HttpError:
            if not await self._is_imported():
                raise
            subject = await self._stored(self._name())
        return await self._described(subject, self._version(subject, self._flag("deleted")))

    async def version_text(self) -> bytes:
        return str((await self.version())["schema"]).encode()

    async def referenced_by(self) -> list[int]:
        subject = await self._subject(_READ)
        number = self._version(subject, deleted=True).number
        places = self._readable(rows.referrers, subject.name, [number])
        return self._part(sorted({place.schema_id async for place in places if not place.deleted}))

    async def look_up(self) -> dict[str, Any]:
        subject = await self._subject(_READ)
        versions = subject.visible(self._flag("deleted"))
        if not versions:
            raise _no_subject(subject.name)
        found = (await self._candidate()).among(versions)
        if found is None:
            raise _HttpError(40403, "Schema not found")
        return await self._described(subject, found)

    async def register(self) -> dict[str, Any]:
        subject = await self._subject(Operation.WRITE)
        version = await self._registry.register(subject, await self._candidate())
        return await self._described(subject, version)

    async def check(self) -> dict[str, Any]:
        subject, against = await self._subject(_READ), None
        asked = self._request.match_info.get("version")
        if asked is not None and (subject.visible() or asked not in ("latest", "-1")):
            against = self._version(subject, deleted=False)
        problems = await self._registry.conflicts(subject, await self._candidate(), against)
        verbose = {"messages": problems} if self._flag("verbose") else {}
        return {"is_compatible": not problems, **verbose}

    async def delete_subject(self) -> list[int]:
        subject, permanent = await self._subject(Operation.DELETE), self._flag("permanent")
        if not subject.versions:
            raise _no_subject(subject.name)
        if permanent and subject.visible():
            raise _HttpError(40405, "Delete the subject without permanent=true first")
        numbers = [version.number for version in subject.visible(permanent)]
        if not numbers:
            raise _HttpError(40404, "The subject is deleted; set permanent=true to erase it")
        await self._store.write(rows.delete_versions, subject, numbers, permanent, watermark=False)
        return numbers

    async def delete_version(self) -> int:
        subject, permanent = await self._subject(Operation.DELETE), self._flag("permanent")
        latest = self._request.match_info["version"] in ("latest", "-1")
        version = self._version(subject, deleted=permanent or not latest)
        if permanent and not version.deleted:
            raise _HttpError(40407, "Delete the version without permanent=true first")
        if version.deleted and not permanent:
            raise _HttpError(40406, "The version is deleted; set permanent=true to erase it")
        await self._store.write(
            rows.delete_versions, subject, [version.number], permanent, watermark=False
        )
        return version.number

    async def level(self) -> dict[str, str]:
        if "subject" not in self._request.match_info:
            return {"compatibilityLevel": await self._registry.default_level(self._scope())}
        subject = await self._subject(_READ)
        if subject.compatibility is None and not self._flag("defaultToGlobal"):
            raise _HttpError(
                40408, f"Subject '{subject.name}' has no compatibility level of its own"
            )
        return {"compatibilityLevel": await self._registry.level(subject)}

    async def set_level(self) -> dict[str, str]:
        body = await self._body(dict[str, Any], 42203)
        level = str(body.pop("compatibility", None) or body.get("compatibilityLevel")).upper()
        for name, value in body.items():
            if value and name != "compatibilityLevel":
                raise _HttpError(42203, f"This registry has no setting {name[:80]}")
        if level not in Level.__members__:
            raise _HttpError(42203, f"The compatibility level must be one of {', '.join(Level)}")
        await self._put_level(level)
        return {"compatibility": level}

    async def unset_level(self) -> dict[str, str]:
        before = await self.level()
        await self._put_level(None)
        return before

    async def unknown(self) -> None:
        raise _HttpError(404, f"This registry has no {self._request.method} for that path")

    async def _put_level(self, level: str | None) -> None:
        if "subject" in self._request.match_info:
            await self._store.write(
                rows.set_level, await self._subject(Operation.ALTER), level, watermark=False
            )
        elif self._access.may_alter_defaults():
            await self._store.write(rows.set_default_level, self._scope(), level, watermark=False)
        else:
            raise _HttpError(40301, "Setting the namespace's default needs Alter on the topic *")

    def _scope(self) -> str:
        access = self._access.access
        return access.namespace if access.user else rows.CLUSTER_WIDE

    def _name(self) -> str:
        return _checked_name(self._request.match_info["subject"])

    async def _stored(self, name: str) -> Subject:
        stored = await self._store.read(rows.subject, name)
        return stored or Subject(name, self._access.owner_of_new(name))

    async def _subject(self, operation: Operation) -> Subject:
        subject = await self._stored(self._name())
        if self._access.allows(operation, subject.name, subject.namespace):
            return subject
        if operation is _READ:
            raise _no_subject(subject.name)
        raise _HttpError(40301, f"The user may not {operation} subject '{subject.name}'")

    async def _is_imported(self) -> bool:
        """Whoever may read a schema may read the versions that it refers to."""
        number = _number(self._request.match_info["version"])
        waiting = [(self._name(), number)] if number else []
        for name, version in waiting:
            async for place in self._paged(rows.referrers, name, [version]):
                if self._access.allows(_READ, place.subject, place.namespace):
                    return True
                above = place.subject, place.version
                if len(waiting) < MAX_REFERENCES and above not in waiting:
                    waiting.append(above)
        return False

    def _version(self, subject: Subject, deleted: bool) -> Version:
        asked, versions = self._request.match_info["version"], subject.visible(deleted)
        latest = asked in ("latest", "-1")
        if not latest and not _number(asked):
            raise _HttpError(42202, f"A version is `latest` or a number from 1 to {_LARGEST}")
        if not versions:
            raise _no_subject(subject.name)
        found = versions if latest else [v for v in versions if v.number == int(asked)]
        if not found:
            raise _HttpError(40402, f"Version {asked} not found")
        return found[-1]

    async def _schema_id(self) -> int:
        """Of the path, if the caller may read that schema."""
        schema_id = _number(self._request.match_info["id"])
        if await anext(self._readable(rows.places, [schema_id]), None) is None:
            raise _HttpError(40403, f"Schema {schema_id} not found")
        return schema_id

    async def _places_of_schema(self) -> AsyncIterator[Place]:
        async for place in self._readable(rows.places, [await self._schema_id()]):
            if self._flag("deleted") or not place.deleted:
                yield place

    def _readable(self, find: Callable[..., list[Place]], *where: object) -> AsyncIterator[Place]:
        allows = self._access.allows
        return (p async for p in self._paged(find, *where) if allows(_READ, p.subject, p.namespace))

    async def _paged(
        self, find: Callable[..., list[Place]], *where: object
    ) -> AsyncIterator[Place]:
        """By subject and version. Tenants decide how many there are."""
        after = None
        while True:
            page = await self._store.read(find, *where, after=after, limit=_PAGE)
            for place in page:
                yield place
            if len(page) < _PAGE:
                return
            after = page[-1]

    async def _listing(self, entries: AsyncIterator[_T]) -> list[_T]:
        """The part that `offset` and `limit` ask for. Equal neighbours count once."""
        offset, limit = self._range()
        kept: list[_T] = []
        skipped, size, last = 0, 0, None
        async for entry in entries:
            if entry == last:
                continue
            last = entry
            if skipped < offset:
                skipped += 1
                continue
            kept.append(entry)
            size += _ENTRY_BYTES + len(str(entry))
            if size > MAX_LISTING_BYTES:
                raise _HttpError(422, "The listing is too long: page it with `offset` and `limit`")
            if len(kept) == limit:
                break
        return kept

    async def _candidate(self) -> Candidate:
        body = await self._body(_SchemaBody, 42201)
        chosen = {"id": (body.id or 0) > 0, "version": (body.version or 0) > 0}
        for name, given in {**chosen, "metadata": body.metadata, "ruleSet": body.rule_set}.items():
            if given:
                raise InvalidSchema(f"this registry does not take `{name}`")
        source = Source(body.schema_type or "AVRO", body.schema, tuple(body.references or ()))
        if source.format not in definitions.FORMATS.values():
            raise InvalidSchema("schemaType must be AVRO, JSON or PROTOBUF")
        definitions.check_size(source.text, len(source.references))
        for reference in source.references:
            _checked_name(reference.name)
            referred = await self._stored(_checked_name(reference.subject))
            if not self._access.allows(_READ, referred.name, referred.namespace):
                raise unknown_reference(reference)
        return await self._registry.candidate(source, self._flag("normalize"))

    async def _described(self, subject: Subject, version: Version) -> dict[str, Any]:
        place = {"subject": subject.name, "version": version.number, "id": version.schema_id}
        return place | await self._shown(version.schema_id)

    async def _shown(self, schema_id: int) -> dict[str, Any]:
        source = await self._store.read(rows.source, schema_id)
        if source is None:
            raise Stale
        shown: dict[str, Any] = {"schemaType": source.format, "schema": source.text}
        if source.format == "PROTOBUF" and self._request.query.get("format") == "serialized":
            shown["schema"] = await self._registry.serialized(schema_id)
        return shown | ({"references": source.references} if source.references else {})

    async def _body(self, kind: type[_T], code: int) -> _T:
        try:
            data = (await self._request.read()).removeprefix(b"\xef\xbb\xbf")
            return msgspec.json.decode(data, type=kind)
        except (ValueError, RecursionError) as error:
            raise _HttpError(code, f"The request body is not valid: {error}") from None

    def _flag(self, name: str) -> bool:
        return self._request.query.get(name, "").lower() == "true"

    def _listed(self, deleted: bool) -> bool:
        if self._flag("deletedOnly") or self._flag("deleted_only"):  # as Python's client has it
            return deleted
        return not deleted or self._flag("deleted")

    def _part(self, numbers: list[int]) -> list[int]:
        offset, limit = self._range()
        return numbers[offset:][: limit or None]

    def _range(self) -> tuple[int, int]:
        """The offset, and the limit or 0."""
        query = self._request.query
        return _number(query.get("offset", "")), _number(query.get("limit", ""))


async def _subjects_of(places: AsyncIterator[Place]) -> AsyncIterator[tuple[str, bool]]:
    """Each subject's name, and whether all its versions are deleted."""
    name, deleted = "", True
    async for place in places:
        if name and name != place.subject:
            yield name, deleted
            deleted = True
        name, deleted = place.subject, deleted and place.deleted
    if name:
        yield name, deleted


def _number(text: str) -> int:
    """0 for all that is not a positive 32-bit number."""
    valid = text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _LARGEST
    return int(text) if valid else 0


def _checked_name(name: str) -> str:
    if not 0 < len(name) <= MAX_SUBJECT_LENGTH or not name.isprintable():
        raise _HttpError(42208, f"A name has 1 to {MAX_SUBJECT_LENGTH} printable characters")
    return name


def _no_subject(name: str) -> _HttpError:
    return _HttpError(40401, f"Subject '{name}' not found")
